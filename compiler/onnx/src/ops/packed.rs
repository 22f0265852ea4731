//! onnxruntime's operators on weights that are quantised in blocks, with several codes in a byte.

use einfuse_core::{Affine, DType, Dim, Encoding, Scalar, Tensor};
use einfuse_ir::{Builder, Error, Result, Value, ensure};

use super::quantise::in_blocks;
use super::{Operator, one};
use crate::attribute::Attributes;
use crate::call::{Call, axis, expect_rank_from};
use crate::expr::e;

const DOMAIN: &str = "com.microsoft";
/// The `accuracy_level` that allows a product to round its input to 8-bit integers.
const INTEGER_ACCURACY: i64 = 4;
/// What the codes of bitsandbytes stand for. FP4's highest bit is its sign, and NF4 has quantiles of a normal law.
const FP4: [f32; 8] = [0.0, 1.0 / 192.0, 2.0 / 3.0, 1.0, 1.0 / 3.0, 0.5, 1.0 / 6.0, 0.25];
#[rustfmt::skip]
const NF4: [f32; 16] = [
    -1.0, -0.696_192_8, -0.525_073_05, -0.394_917_5, -0.284_441_38, -0.184_773_43, -0.091_050_036, 0.0,
    0.079_580_3, 0.160_930_2, 0.246_112_3, 0.337_915_24, 0.440_709_83, 0.562_617, 0.722_956_84, 1.0,
];

pub(super) const OPERATORS: &[Operator] = &[
    one("MatMulNBits", 3..=6, "K N accuracy_level bits block_size weight_prepacked", matmul).domain(DOMAIN).note(
        "2, 4 or 8 bits, without `g_idx`. With an `accuracy_level` of 4, the CPU rounds its input to 8 bits in blocks.",
    ),
    one("MatMulBnb4", 3..=3, "K N block_size quant_type training_mode transB", matmul_of_levels)
        .domain(DOMAIN)
        .note("FP4 or NF4. Its levels are not evenly spaced, so the weight is unpacked at load."),
    one("GatherBlockQuantized", 3..=4, "bits block_size gather_axis quantize_axis", gather)
        .domain(DOMAIN)
        .note("Integers of 2, 4 or 8 bits. An index out of range is an error, as in `Gather`."),
];

/// The first `count` codes in each row of bytes. A byte's low bits come first.
pub(crate) fn unpack(builder: &mut Builder, bytes: &Value, bits: i64, count: &Dim) -> Result<Value> {
    ensure!(bytes.dtype == DType::U8, "packed codes must be u8, not {}", bytes.dtype);
    expect_rank_from("packed codes", bytes, 1)?;
    let (mut codes, last) = (bytes.clone(), bytes.rank() - 1);
    if bits < 8 {
        let spaced = builder.reshape(bytes, &[&bytes.shape[..], &[Dim::ONE]].concat())?;
        let shifts = builder.index(&[Dim::new(8 / bits)], &Affine::new(0, [(0, bits.into())]))?;
        codes = ((e(spaced) >> e(shifts).cast(DType::U8)) & ((1 << bits) - 1) as f64).lower(builder)?;
        codes =
            builder.reshape(&codes, &[&bytes.shape[..last], &[&bytes.shape[last] * (8 / bits)]].concat())?;
    }
    builder.slice(&codes, last, &Dim::ZERO, count, 1)
}

fn bits(c: &Call) -> Result<i64> {
    let bits = c.attrs.int_or("bits", 4)?;
    ensure!([2, 4, 8].contains(&bits), "attribute `bits` must be 2, 4 or 8, not {bits}");
    Ok(bits)
}

fn block_size(block: i64) -> Result<i64> {
    ensure!((1..1 << 31).contains(&block), "attribute `block_size` must be from 1 to 2^31, not {block}");
    Ok(block)
}

fn matmul(c: &mut Call) -> Result<Value> {
    let [x, bytes, scales] = c.inputs()?;
    if c.optional(4)?.is_some() || c.attrs.int_or("weight_prepacked", 0)? != 0 {
        return Err(Error::Unsupported("`g_idx` and `weight_prepacked` are not supported".into()));
    }
    let [depth, columns, block] =
        ["K", "N", "block_size"].map(|name| c.attrs.required(name, Attributes::int));
    let (depth, columns, block, bits) = (Dim::new(depth?), Dim::new(columns?), block_size(block?)?, bits(c)?);
    let blocks = c.div_ceil(&depth, block)?;
    let (width, by_block) = (&blocks * block, [columns.clone(), blocks.clone()]);
    let in_rows = |c: &mut Call, bytes: &Value, count: &Dim| {
        let each = c.divide(&bytes.size(), &columns)?;
        let rows = c.reshape(bytes, &[columns.clone(), each])?;
        unpack(c, &rows, bits, count)
    };
    let zeros = match c.optional(3)? {
        None => None,
        Some(zeros) if zeros.dtype.is_float() => {
            let zeros = c.reshape(zeros, &by_block)?;
            Some(c.cast(&zeros, DType::F32)?)
        }
        Some(zeros) => Some(in_rows(c, zeros, &blocks)?),
    };
    let scales = c.reshape(scales, &by_block)?;

    // Only an encoding can say that the input may be rounded. Any other weight is arithmetic, like all the rest.
    let may_round = c.attrs.int_or("accuracy_level", 0)? == INTEGER_ACCURACY;
    let encoding = Encoding { bits: bits as usize, block: block as usize, may_round };
    let parts: Vec<Value> = [bytes.clone(), scales.clone()].into_iter().chain(zeros.clone()).collect();
    let weights = match c.decode(encoding, &parts, x.dtype) {
        Some(weights) => c.reshape(&weights, &[columns.clone(), width])?,
        None => {
            let codes = in_rows(c, bytes, &width)?;
            let zeros = zeros.unwrap_or_else(|| c.scalar(DType::U8, encoding.middle().into()));
            in_blocks(c, &codes, &scales, Some(&zeros), (1, block), x.dtype)?
        }
    };
    let weights = c.slice(&weights, 1, &Dim::ZERO, &depth, 1)?;
    let weights = c.transpose(&weights, &[1, 0])?;
    let product = c.matmul(x, &weights)?;
    c.optional(5)?.map_or(Ok(product.clone()), |bias| c.eval(e(product) + bias))
}

/// Each code picks one of 16 levels. Blocks run on from one row of the weight to the next.
fn matmul_of_levels(c: &mut Call) -> Result<Value> {
    let [x, bytes, scales] = c.inputs()?;
    let [depth, columns, block, kind] =
        ["K", "N", "block_size", "quant_type"].map(|name| c.attrs.required(name, Attributes::int));
    let (depth, columns, block) = (Dim::new(depth?), Dim::new(columns?), block_size(block?)?);
    let levels = match kind? {
        0 => [FP4, FP4.map(|level| -level)].concat(),
        1 => NF4.to_vec(),
        kind => return Err(Error::Invalid(format!("attribute `quant_type` must be 0 or 1, not {kind}"))),
    };
    let levels = levels.into_iter().map(|level| Scalar::Float(level.into()));
    let levels = c.constant(&Tensor::from_scalars(DType::F32, levels));

    let (count, bytes) = (&depth * &columns, c.reshape(bytes, &[bytes.size(), Dim::ONE])?);
    let blocks = c.div_ceil(&count, block)?;
    c.expect_shape("the scales", scales, &[blocks])?;
    // Here a byte's high bits come first.
    let codes = unpack(c, &bytes, 4, &Dim::new(2))?;
    let codes = c.flip(&codes, 1)?;
    let codes = c.merge(&codes, 0)?;
    ensure!(c.is_at_most(&count, &codes.size()), "the weight has fewer codes than `K` and `N` need");
    let codes = c.slice(&codes, 0, &Dim::ZERO, &count, 1)?;
    let codes = c.cast(&codes, DType::I64)?;
    let weights = c.take(&levels, 0, &codes)?;
    let scales = c.repeat(scales, 0, &block.into())?;
    let scales = c.slice(&scales, 0, &Dim::ZERO, &count, 1)?;
    let weights = c.eval_as(x.dtype, e(weights) * e(scales).cast(DType::F32))?;
    let mut weights = c.reshape(&weights, &[columns, depth])?;
    if c.attrs.flag("transB", true)? {
        weights = c.transpose(&weights, &[1, 0])?;
    }
    c.matmul(x, &weights)
}

/// Spelled as a lookup in the dequantised table, which the compiler turns into lookups of its parts.
fn gather(c: &mut Call) -> Result<Value> {
    let (data, indices, scales) = (c.codes(0)?, c.input(1)?, c.input(2)?);
    expect_rank_from("the table", data, 1)?;
    let [gathered, quantised] = [("gather_axis", 0), ("quantize_axis", 1)]
        .map(|(name, default)| axis(c.attrs.int_or(name, default)?, data.rank()));
    let blocks = (quantised?, block_size(c.attrs.int_or("block_size", 128)?)?);
    let (mut codes, mut zeros) = (data.clone(), c.optional_codes(3)?.cloned());
    if !c.has_four_bits(0) {
        let (bits, last) = (bits(c)?, data.rank() - 1);
        ensure!(
            scales.rank() == data.rank(),
            "the scales must have rank {}, not {}",
            data.rank(),
            scales.rank()
        );
        codes = unpack(c, data, bits, &(&data.shape[last] * (8 / bits)))?;
        zeros = Some(match zeros {
            Some(zeros) => unpack(c, &zeros, bits, &scales.shape[last])?,
            None => c.scalar(DType::U8, f64::from(1 << (bits - 1))),
        });
    }
    let table = in_blocks(c, &codes, scales, zeros.as_ref(), blocks, scales.dtype)?;
    c.take(&table, gathered?, indices)
}

//! `DequantizePacked`: GGML's formats. A block holds its codes, and the scales of equal groups of them.
//!
//! Every format is read as `(code − zero) · scale`, which the compiler keeps packed.

use einfuse_core::{DType, Dim, Tensor};
use einfuse_ir::{Error, Result, Value, ensure};

use super::bit_cast::float_of_bits;
use crate::attribute::Attributes;
use crate::call::Call;
use crate::expr::{Expr, e};

/// Each format's name, the elements and the bytes of its block, and its reader.
type Format = (&'static str, i64, i64, fn(&mut Blocks) -> Result<Value>);

const FORMATS: &[Format] = &[
    ("gguf:q1_0", 128, 18, |b| {
        let (signs, scale) = (b.planes(2, 16, 1, 1)?, b.half(0)?);
        b.scaled(&signs, 0.5, scale * 2.0)
    }),
    ("gguf:q2_0", 64, 18, |b| b.planes(2, 16, 2, 1).and_then(|codes| b.scaled_by_half(&codes, 1.0, 0))),
    ("gguf:q4_0", 32, 18, |b| b.planes(2, 16, 4, 16).and_then(|codes| b.scaled_by_half(&codes, 8.0, 0))),
    ("gguf:q5_0", 32, 22, |b| five_bits(b, 2).and_then(|codes| b.scaled_by_half(&codes, 16.0, 0))),
    ("gguf:q4_1", 32, 20, |b| b.planes(4, 16, 4, 16).and_then(|codes| with_minimum(b, &codes, 4))),
    ("gguf:q5_1", 32, 24, |b| five_bits(b, 4).and_then(|codes| with_minimum(b, &codes, 5))),
    ("gguf:q8_0", 32, 34, |b| b.signed(2, 32).and_then(|codes| b.scaled_by_half(&codes, 0.0, 0))),
    ("gguf:q8_1", 32, 36, |b| b.signed(4, 32).and_then(|codes| b.scaled_by_half(&codes, 0.0, 0))),
    ("gguf:q2_k", 256, 84, |b| {
        let (codes, pairs) = (b.planes(16, 64, 2, 32)?, e(b.bytes(0, 16)?));
        let (scales, offsets) = (b.half(80)? * float(&pairs & 15.0), b.half(82)? * float(pairs >> 4.0));
        b.shifted(&codes, 2, scales, offsets)
    }),
    ("gguf:q3_k", 256, 110, |b| {
        let codes = b.joined((32, 64, 2, 32), (0, 32, 1, 32))?;
        let scales = (float(b.joined((96, 8, 4, 8), (104, 4, 2, 4))?) - 32.0) * b.half(108)?;
        b.scaled(&codes, 4.0, scales)
    }),
    ("gguf:q4_k", 256, 144, |b| b.planes(16, 128, 4, 32).and_then(|codes| with_minima(b, &codes, 4))),
    ("gguf:q5_k", 256, 176, |b| {
        b.joined((48, 128, 4, 32), (16, 32, 1, 32)).and_then(|codes| with_minima(b, &codes, 5))
    }),
    ("gguf:q6_k", 256, 210, |b| {
        let codes = b.joined((0, 128, 4, 64), (128, 64, 2, 32))?;
        let scales = float(b.signed(192, 16)?) * b.half(208)?;
        b.scaled(&codes, 32.0, scales)
    }),
    ("gguf:q8_k", 256, 292, |b| {
        let (codes, scale) = (b.signed(4, 256)?, b.number(0, DType::F32)?);
        b.scaled(&codes, 0.0, scale)
    }),
    ("gguf:iq4_nl", 32, 18, |b| b.levels(IQ4, 2, 16, 16).and_then(|codes| b.scaled_by_half(&codes, 0.0, 0))),
    ("gguf:iq4_xs", 256, 136, |b| {
        let codes = b.levels(IQ4, 8, 128, 16)?;
        let scales = (float(b.joined((4, 4, 4, 1), (2, 2, 2, 1))?) - 32.0) * b.half(0)?;
        b.scaled(&codes, 0.0, scales)
    }),
    ("gguf:tq1_0", 256, 54, |b| {
        let runs = [trits(b, 0, 32, 5)?, trits(b, 32, 16, 5)?, trits(b, 48, 4, 4)?];
        b.c.concat(&runs, 1).and_then(|codes| b.scaled_by_half(&codes, 1.0, 52))
    }),
    ("gguf:tq2_0", 256, 66, |b| b.planes(0, 64, 2, 32).and_then(|codes| b.scaled_by_half(&codes, 1.0, 64))),
    ("gguf:mxfp4", 32, 17, |b| {
        let codes = b.levels(FP4, 1, 16, 16)?;
        let scale = b.tabled(1, |byte| 2_f64.powi(byte - 128))?;
        b.scaled(&codes, 0.0, scale)
    }),
    ("gguf:nvfp4", 64, 36, |b| {
        let codes = b.levels(FP4, 4, 32, 8)?;
        // A scale is half of an unsigned E4M3 float, whose NaN counts as 0.
        let scales = b.tabled(4, |byte| match (byte >> 3 & 15, f64::from(byte & 7)) {
            _ if byte == 127 => 0.0,
            (0, fraction) => fraction / 1024.0,
            (exponent, fraction) => (8.0 + fraction) * 2_f64.powi(exponent - 11),
        })?;
        b.scaled(&codes, 0.0, scales)
    }),
];

const IQ4: [i8; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];
/// Twice the values of E2M1 floats.
const FP4: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];

pub(super) fn dequantize(c: &mut Call) -> Result<Value> {
    let (x, name) = (c.input(0)?, c.attrs.required("format", Attributes::text)?);
    let format = FORMATS.iter().find(|format| format.0 == name);
    let &(_, elements, bytes, read) =
        format.ok_or_else(|| Error::Unsupported(format!("the format `{name}` is not supported")))?;
    let dtype = c.attrs.dtype("output_dtype")?.unwrap_or(DType::F32);
    ensure!(x.dtype == DType::U8 && dtype.is_float(), "it makes floats of u8, not {dtype} of {}", x.dtype);
    let stated = c.attrs.required("shape", Attributes::ints)?;
    ensure!(
        stated.last().is_some_and(|last| last % elements == 0),
        "the shape {stated:?} must end in a multiple of {elements}"
    );
    let shape: Vec<Dim> = stated.into_iter().map(Dim::new).collect();
    // Making a tensor of the shape checks it, before its lengths are multiplied.
    let size = c.full(DType::Bool, false.into(), &shape)?.size();
    let count = c.divide(&size, &elements.into())?;
    c.expect_shape("the payload", x, &[&count * bytes])?;
    let rows = c.reshape(x, &[count, bytes.into()])?;
    let floats = read(&mut Blocks { c, rows })?;
    let floats = c.reshape(&floats, &shape)?;
    c.cast(&floats, dtype)
}

fn float(x: impl Into<Expr>) -> Expr {
    e(x).cast(DType::F32)
}

/// A run of 32 fifth bits, and then the nibbles below them.
fn five_bits(b: &mut Blocks, start: i64) -> Result<Value> {
    b.joined((start + 4, 16, 4, 16), (start, 4, 1, 1))
}

/// The block starts with its scale and its least value.
fn with_minimum(b: &mut Blocks, codes: &Value, bits: i64) -> Result<Value> {
    let (scale, minimum) = (b.half(0)?, b.half(2)?);
    b.shifted(codes, bits, scale, -minimum)
}

/// The block starts with two floats, which multiply eight scales and eight offsets of 6 bits. The first four of each have
/// bytes of their own, whose spare bits complete the nibbles of the last four.
fn with_minima(b: &mut Blocks, codes: &Value, bits: i64) -> Result<Value> {
    let nibbles = e(b.bytes(12, 4)?);
    let mut six_bits = |factor: i64, start: i64, low: Expr| -> Result<Expr> {
        let own = e(b.bytes(start, 4)?);
        let halves = [b.c.eval(&own & 63.0)?, b.c.eval(low | (own >> 6.0 << 4.0))?];
        Ok(float(b.c.concat(&halves, 1)?) * b.half(factor)?)
    };
    let (scales, offsets) = (six_bits(0, 4, &nibbles & 15.0)?, six_bits(2, 8, nibbles >> 4.0)?);
    b.shifted(codes, bits, scales, offsets)
}

/// Each byte is a fraction of 256, whose first digits in base 3 are codes. All the first digits come first.
fn trits(b: &mut Blocks, start: i64, count: i64, digits: u32) -> Result<Value> {
    let bytes = b.bytes(start, count)?;
    let powers = b.c.constant(&Tensor::vector((0..digits).map(|n| 3_i32.pow(n)).collect::<Vec<_>>()));
    let (bytes, powers) = (b.c.unsqueeze(&bytes, 1)?, b.c.unsqueeze(&powers, 1)?);
    let fractions = (e(bytes).cast(DType::I32) * powers) & 255.0;
    let codes = b.c.eval(((fractions * 3.0) >> 8.0).cast(DType::U8) & 3.0)?;
    b.c.merge(&codes, 1)
}

/// Reads the same part of every block. Each result is a matrix with a row for each block.
struct Blocks<'c, 'a, 'r> {
    c: &'c mut Call<'a, 'r>,
    rows: Value,
}

/// The arguments of [`Blocks::planes`].
type Planes = (i64, i64, i64, i64);

impl Blocks<'_, '_, '_> {
    fn bytes(&mut self, start: i64, count: i64) -> Result<Value> {
        self.c.slice(&self.rows, 1, &start.into(), &count.into(), 1)
    }

    fn signed(&mut self, start: i64, count: i64) -> Result<Value> {
        self.bytes(start, count).and_then(|bytes| self.c.cast(&bytes, DType::I8))
    }

    fn number(&mut self, start: i64, dtype: DType) -> Result<Expr> {
        let byte = |n: i64| Ok(e(self.bytes(start + n, 1)?).cast(DType::I64) << (8 * n) as f64);
        let bits = Expr::sum((0..dtype.size() as i64).map(byte).collect::<Result<_>>()?);
        float_of_bits(self.c, &bits, dtype).map(float)
    }

    fn half(&mut self, start: i64) -> Result<Expr> {
        self.number(start, DType::F16)
    }

    /// What the first `count` bytes stand for.
    fn tabled(&mut self, count: i64, value: fn(i32) -> f64) -> Result<Expr> {
        let table =
            self.c.constant(&Tensor::vector((0..256).map(|byte| value(byte) as f32).collect::<Vec<_>>()));
        self.bytes(0, count).and_then(|bytes| self.c.take(&table, 0, &bytes)).map(e)
    }

    /// The codes of `bits` bits in `count` bytes. Each `run` of bytes gives its lowest codes, then its next, and so on.
    fn planes(&mut self, start: i64, count: i64, bits: i64, run: i64) -> Result<Value> {
        let (bytes, blocks) = (self.bytes(start, count)?, self.rows.shape[0].clone());
        let runs = self.c.reshape(&bytes, &[blocks.clone(), (count / run).into(), Dim::ONE, run.into()])?;
        let shifts = (e(self.c.positions(&(8 / bits).into(), 2, 4)?) * bits as f64).cast(DType::U8);
        let codes = self.c.eval((e(runs) >> shifts) & mask(bits))?;
        self.c.reshape(&codes, &[blocks, (count * 8 / bits).into()])
    }

    /// Codes whose low and high bits lie apart.
    fn joined(&mut self, low: Planes, high: Planes) -> Result<Value> {
        let [below, above] =
            [low, high].map(|(start, count, bits, run)| self.planes(start, count, bits, run));
        self.c.eval((e(below?) | (e(above?) << low.2 as f64)) & mask(low.2 + high.2))
    }

    /// The levels that nibbles pick.
    fn levels(&mut self, levels: [i8; 16], start: i64, count: i64, run: i64) -> Result<Value> {
        let (table, nibbles) =
            (self.c.constant(&Tensor::vector(levels.to_vec())), self.planes(start, count, 4, run)?);
        self.c.take(&table, 0, &nibbles)
    }

    /// The codes as `[block, group, code]`, and a number for each group that broadcasts against them.
    fn grouped(&mut self, codes: &Value, numbers: Expr) -> Result<(Expr, Expr)> {
        let numbers = self.c.eval(numbers)?;
        let codes = self.c.unflatten(codes, 1, &numbers.shape[1])?;
        Ok((e(codes), e(self.c.unsqueeze(&numbers, 2)?)))
    }

    fn scaled(&mut self, codes: &Value, zero: f64, scales: Expr) -> Result<Value> {
        let (codes, scales) = self.grouped(codes, scales)?;
        self.c.eval((float(codes) - zero) * scales)
    }

    fn scaled_by_half(&mut self, codes: &Value, zero: f64, start: i64) -> Result<Value> {
        self.half(start).and_then(|scale| self.scaled(codes, zero, scale))
    }

    /// `code · scale − offset`.
    fn shifted(&mut self, codes: &Value, bits: i64, scales: Expr, offsets: Expr) -> Result<Value> {
        let ((_, offsets), (codes, scales)) = (self.grouped(codes, offsets)?, self.grouped(codes, scales)?);
        if self.c.depends_on_input(&self.rows) {
            return self.c.eval(float(codes) * scales - offsets);
        }
        // A weight stays packed if its offset is a zero point. A group with a scale of 0 is its offset alone.
        let is_flat = scales.eq(0.0);
        let (codes, scales) = (is_flat.select(0.0, codes) & mask(bits), is_flat.select(1.0, scales));
        self.c.eval((float(codes) - offsets / &scales) * scales)
    }
}

fn mask(bits: i64) -> f64 {
    f64::from((1 << bits) - 1)
}

//! Products of floats by a quantised weight, which becomes a `Decode`.

use std::sync::Arc;

use einfuse_ir::{Contraction, Facts, Graph, NodeId, Op, Read};
use einfuse_plan::{Affine, Axis, Bound, DType, Dim, Encoding, Func, Scalar};

use super::dequantised::{Dequantised, range};
use super::terms::{Element, Terms, as_number, with_number};
use crate::rebuild::Rebuild;

type Refusal = &'static str;

const OTHER_FORM: Refusal = "it is not (code - zero) * scale, with codes of up to 8 bits";
const SMALL_BLOCKS: Refusal =
    "its scales do not each cover a multiple of 16 neighbours along the product's depth";
/// The largest block that a depth may end inside.
const LARGEST_CUT_BLOCK: i64 = 1024;

/// The product with its second operand encoded, and the encoding.
pub fn product(
    graph: &mut Graph,
    facts: &Facts,
    product: &Contraction,
    [a, b]: [NodeId; 2],
    dtype: DType,
) -> Result<(NodeId, Encoding), Refusal> {
    if dtype == DType::F64 {
        return Err("the product is in f64");
    }
    let mut terms = Terms::new(graph, facts, &product.extents);
    let weight = terms.at(b, &product.reads[1].index);
    let depth: Vec<Axis> = (product.kept..product.extents.len()).collect();
    let (decoded, index) = match terms.graph[weight.node].op {
        _ if !product.reads[1].bounds.is_empty() => return Err(OTHER_FORM),
        Op::Decode(_) => {
            let start = terms.space.normal(&(weight.index - &terms.space.position(&depth)));
            let is_along_depth = !terms.space.leaves(&depth).iter().any(|&leaf| start.varies_along(leaf));
            is_along_depth.then(|| (b, product.reads[1].index.clone())).ok_or(SMALL_BLOCKS)?
        }
        _ => encode(&mut terms, product, &weight, dtype).or_else(|refusal| {
            let mut longer = lengthened(&terms, product, &weight).into_iter();
            let attempt = |extents: Vec<Dim>| {
                encode(&mut Terms::new(terms.graph, facts, &extents), product, &weight, dtype).ok()
            };
            longer.find_map(attempt).ok_or(refusal)
        })?,
    };
    let mut source = decoded;
    let encoding = loop {
        match graph[source].op {
            Op::Decode(encoding) => break encoding,
            _ => source = graph[source].args[0],
        }
    };
    let len = product.extents[..product.kept].iter().product();
    let product = Contraction { reads: [product.reads[0].clone(), Read::new(index)], ..product.clone() };
    Ok((graph.add(Op::Contract(Arc::new(product)), &[a, decoded], dtype, len), encoding))
}

/// The product's extents with the depth rounded up to each size of block, as far as the weight has elements there. A
/// depth that ends inside a block is a slice of such a weight.
fn lengthened(terms: &Terms, product: &Contraction, weight: &Element) -> Vec<Vec<Dim>> {
    let ([depth], true) =
        (&product.extents[product.kept..], weight.index.axes().all(|digit| digit <= product.kept))
    else {
        return Vec::new();
    };
    let blocks = (Encoding::SMALLEST_BLOCK.ilog2()..=LARGEST_CUT_BLOCK.ilog2()).map(|power| 1 << power);
    let rounded = blocks.map(|block| Dim::new((depth.generous() as u64).next_multiple_of(block) as i64));
    let extents = rounded.map(|depth| [&product.extents[..product.kept], &[depth]].concat());
    let len = &terms.graph[weight.node].len;
    extents.filter(|extents| terms.graph.space(extents).proves_within(&weight.index, len)).collect()
}

/// The weight as a row of whole blocks for each channel, and where the product reads that.
fn encode(
    terms: &mut Terms,
    product: &Contraction,
    weight: &Element,
    dtype: DType,
) -> Result<(NodeId, Affine), Refusal> {
    let parts = Dequantised::of(terms, weight).ok_or(OTHER_FORM)?;
    let (mut channels, depth): (Vec<Axis>, Vec<Axis>) =
        terms.digits.iter().partition(|&&digit| digit < product.kept);
    channels.retain(|&digit| terms.varies_along(weight, &[digit]));
    let [Some(rows), Some(width)] = [&channels, &depth].map(|digits| terms.space.size(digits).as_const())
    else {
        return Err("the part of it that is read depends on the sizes");
    };

    // The digits of the depth that number its blocks.
    let mut blocks = terms.space.leaves(&depth);
    while blocks.last().is_some_and(|&leaf| !parts.parameters().any(|x| terms.varies_along(x, &[leaf]))) {
        blocks.pop();
    }
    let (smallest, shared) =
        (Encoding::SMALLEST_BLOCK, (width / terms.space.size(&blocks).generous()) as usize);
    if shared < smallest || (!blocks.is_empty() && !shared.is_multiple_of(smallest)) {
        return Err(SMALL_BLOCKS);
    }
    let (least, greatest) = range(terms.graph, parts.codes.node).ok_or(OTHER_FORM)?;
    let (bits, shift) = match (least, greatest) {
        (0.., ..16) => (4, 0),
        (-8.., ..8) => (4, 8),
        _ => (8, if terms.dtype(&parts.codes) == DType::I8 { 128 } else { 0 }),
    };
    let encoding = Encoding { bits, block: shared.next_multiple_of(smallest), may_round: false };
    let pitch = if blocks.is_empty() { encoding.block as i64 } else { width };

    let codes = terms.lay_out(&parts.codes, &[&channels[..], &depth].concat());
    let by_block = [&channels[..], &blocks].concat();
    let scale = match &parts.scales[..] {
        [(Func::Mul, scale)] if terms.dtype(scale) != DType::F64 => scale.clone(),
        _ => {
            let one = terms.number(DType::F32, 1.0);
            parts.scaled(terms, one)
        }
    };
    let mut args =
        vec![packed(terms.graph, codes, shift, bits, [rows, width, pitch]), terms.lay_out(&scale, &by_block)];
    let zero = zero_point(terms, &parts, shift, bits);
    if as_number(terms.graph, zero.node) != Some(encoding.middle().into()) {
        args.push(terms.lay_out(&zero, &by_block));
    }
    let decoded = terms.graph.add(Op::Decode(encoding), &args, dtype, Dim::new(rows * pitch));
    terms.graph.name_of(weight.node).into_iter().for_each(|name| terms.graph.name(decoded, name));
    Ok((decoded, &terms.space.position(&channels) * pitch + &terms.space.position(&depth)))
}

/// The zero point of codes that have been moved by `shift`. It is a `u8` if it is itself a code.
fn zero_point(terms: &mut Terms, parts: &Dequantised, shift: i64, bits: usize) -> Element {
    if let Some(zero) = parts.whole_zero(terms, shift, 0..=(1 << bits) - 1) {
        return terms.cast(&zero, DType::U8);
    }
    let zero = parts.zero.clone().unwrap_or_else(|| terms.number(DType::F32, 0.0));
    let (zero, shift) = (terms.cast(&zero, DType::F32), terms.number(DType::F32, shift as f64));
    terms.apply(Func::Add, &[&zero, &shift])
}

/// Rows of `width` codes, moved by `shift` so that none is negative, padded to `pitch` and packed into bytes.
fn packed(
    graph: &mut Graph,
    mut codes: NodeId,
    shift: i64,
    bits: usize,
    [rows, width, pitch]: [i64; 3],
) -> NodeId {
    if pitch > width {
        let bounds = vec![Bound { coordinate: Affine::axis(1), limit: width.into() }];
        let index = Affine::new(0, [(0, width.into()), (1, Dim::ONE)]);
        let space = graph.space(&[rows.into(), pitch.into()]);
        codes = graph.view(codes, space.padded_access(&[0, 1], &index, bounds, Scalar::Int(0)));
    }
    if graph[codes].dtype != DType::U8 {
        codes = graph.map(Func::Cast(DType::U8), &[codes]);
    }
    if shift != 0 {
        codes = with_number(graph, Func::Add, codes, shift as f64);
    }
    if bits == 8 {
        return codes;
    }
    let pairs = [Dim::new(rows * pitch / 2)];
    let [low, high] =
        [0, 1].map(|first| graph.view_over(codes, &pairs, &[0], &Affine::new(first, [(0, 2.into())])));
    let high = with_number(graph, Func::Mul, high, 16.0);
    graph.map(Func::Add, &[low, high])
}

/// An encoded weight that a product reads whole, a row for each column. Several that are alike can be joined.
pub struct PackedRows {
    decoded: NodeId,
    /// The encoding, the elements in a row, and the types of the result and of the parts.
    pub layout: (Op, Dim, Vec<DType>),
}

impl PackedRows {
    /// For a product whose last kept digit is its columns. It is an error if `b` is encoded, but read in another way.
    pub fn of(graph: &Graph, product: &Contraction, b: NodeId) -> Result<Option<Self>, ()> {
        let mut space = graph.space(&product.extents);
        let (decoded, index) = graph.look_through(&mut space, b, product.reads[1].index.clone());
        let node = &graph[decoded];
        let Op::Decode(encoding) = node.op else { return Ok(None) };
        let pitch = node.len.div_exact(&product.extents[product.kept - 1]).ok_or(())?;
        let is_whole = pitch.generous() % encoding.block as i64 == 0
            && space.equal(&index, &Self::index(product, &pitch));
        let types = [decoded].iter().chain(&node.args).map(|&id| graph[id].dtype).collect();
        if is_whole { Ok(Some(Self { decoded, layout: (node.op.clone(), pitch, types) })) } else { Err(()) }
    }

    /// The weights' rows end to end, in the new graph, and where `product` reads them.
    pub fn join(rebuild: &mut Rebuild, weights: &[&Self], product: &Contraction) -> (NodeId, Read) {
        let moved: Vec<NodeId> = weights.iter().map(|weight| rebuild.of(weight.decoded)).collect();
        let (graph, (op, pitch, types)) = (&mut rebuild.new, &weights[0].layout);
        let total = |graph: &Graph, nodes: &[NodeId]| nodes.iter().map(|&id| &graph[id].len).sum::<Dim>();
        let parts = types[1..].iter().enumerate().map(|(part, &dtype)| {
            let pieces: Vec<NodeId> = moved.iter().map(|&decoded| graph[decoded].args[part]).collect();
            graph.add(Op::Concat(Dim::ONE), &pieces, dtype, total(graph, &pieces))
        });
        let parts: Vec<NodeId> = parts.collect();
        (
            graph.add(op.clone(), &parts, types[0], total(graph, &moved)),
            Read::new(Self::index(product, pitch)),
        )
    }

    fn index(product: &Contraction, pitch: &Dim) -> Affine {
        let depth = Affine::row_major(product.extents.iter().enumerate().skip(product.kept));
        &Affine::axis(product.kept - 1) * pitch + &depth
    }
}

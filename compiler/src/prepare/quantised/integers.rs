//! Products and convolutions of two quantised operands, as products of `u8` by `i8`.
//!
//! With `n` terms, `Σ (a − y)(b − z) = Σ a·b − y·(Σ b − n·z) − z·Σ a`. For a weight and fixed zero points, the middle
//! term is one more weight, and the last is usually 0.

use std::sync::Arc;

use einfuse_ir::{Access, Contraction, Facts, Fold, Graph, NodeId, Op, Read};
use einfuse_plan::{Affine, Axis, Bound, ConvPass, DType, Dim, Form, Func, Scalar, Stored, Tensor};

use super::dequantised::Dequantised;
use super::terms::{Element, Terms, as_number, recentred};

/// No sum of this many terms leaves `i32`.
const DEEPEST: i64 = i32::MAX as i64 / (255 * 255);

/// An operand whose zero point and scales are the same all along the depth.
struct Side {
    /// Laid out as the operand was, and of the type that the product wants.
    codes: NodeId,
    /// The zero point of those codes, as an `i32`.
    zero: Element,
    parts: Dequantised,
}

/// What a product of type `dtype` becomes, if both its operands are quantised in a way that integers can sum.
pub fn product(
    graph: &mut Graph,
    facts: &Facts,
    product: &Contraction,
    args: [NodeId; 2],
    dtype: DType,
    b_is_constant: bool,
) -> Option<NodeId> {
    let terms = &mut Terms::new(graph, facts, &product.extents);
    let (kept, depth): (Vec<Axis>, Vec<Axis>) = terms.digits.iter().partition(|&&digit| digit < product.kept);
    let count = terms.space.size(&depth);
    let wraps_too = dtype.is_integer() && dtype.size() <= 4;
    let is_exact =
        wraps_too || (dtype != DType::F64 && count.as_const().is_some_and(|count| count <= DEEPEST));
    (is_exact && !depth.is_empty() && product.reads[1].bounds.is_empty()).then_some(())?;
    let mut a = side(terms, args[0], &product.reads[0], DType::U8, &depth)?;
    let b = side(terms, args[1], &product.reads[1], DType::I8, &depth)?;

    let mut product = product.clone();
    let is_zero = |terms: &Terms, x: &Element| as_number(terms.graph, x.node) == Some(0.0);
    if !product.reads[0].bounds.is_empty() && !is_zero(terms, &a.zero) {
        a.codes = pad_image(terms, &mut product, &a)?;
    }
    // All that the epilogue reads is made before the product, or it could not join that step.
    let mut corrections = Vec::new();
    if !is_zero(terms, &a.zero) {
        let mut centred = total(terms, b.codes, &product.reads[1], &kept, &depth);
        if !is_zero(terms, &b.zero) {
            let count = length(terms, &count);
            let shift = terms.apply(Func::Mul, &[&count, &b.zero]);
            centred = terms.apply(Func::Sub, &[&centred, &shift]);
        }
        // A zero point that is data is applied at each result, where once for each column would take a step.
        corrections.push(match as_number(terms.graph, a.zero.node) {
            Some(_) => terms.apply(Func::Mul, &[&a.zero, &centred]),
            None => terms.apply_over(&kept, Func::Mul, &[&a.zero, &centred]),
        });
    }
    if !is_zero(terms, &b.zero) {
        let total = match b_is_constant {
            true => product_with_ones(terms, a.codes, &product, &depth),
            false => total(terms, a.codes, &product.reads[0], &kept, &depth),
        };
        corrections.push(terms.apply(Func::Mul, &[&b.zero, &total]));
    }
    let one = terms.number(DType::F32, 1.0);
    let scale = [&a, &b].iter().fold(one, |scale, side| side.parts.scaled(terms, scale));

    let len = terms.space.size(&kept);
    let node = terms.graph.add(Op::Contract(Arc::new(product)), &[a.codes, b.codes], DType::I32, len);
    let raw = Element { node, index: terms.space.position(&kept) };
    let mut sum = corrections.iter().fold(raw, |sum, term| terms.apply(Func::Sub, &[&sum, term]));
    if dtype.is_float() {
        let unscaled = terms.cast(&sum, DType::F32);
        sum = terms.apply(Func::Mul, &[&unscaled, &scale]);
    }
    let result = terms.cast(&sum, dtype);
    Some(terms.lay_out(&result, &kept))
}

fn side(terms: &mut Terms, operand: NodeId, read: &Read, wanted: DType, depth: &[Axis]) -> Option<Side> {
    // A window may lie outside the operand, so its views are looked through in the operand's own order.
    let len = terms.graph[operand].len.clone();
    let own = &mut Terms::new(terms.graph, terms.space.facts(), &[len]);
    let mut parts = Dequantised::of(own, &Element { node: operand, index: Affine::axis(0) })?;
    let given = own.dtype(&parts.codes);
    let codes = Element { node: recentred(own.graph, parts.codes.node, wanted), ..parts.codes.clone() };
    let codes = own.lay_out(&codes, &[0]);
    let spread: Vec<_> =
        parts.parameters().map(|x| own.varies_along(x, &[0]).then(|| own.lay_out(x, &[0]))).collect();

    for (parameter, spread) in parts.parameters_mut().zip(spread) {
        *parameter = match spread {
            Some(_) if !read.bounds.is_empty() => return None,
            Some(node) => terms.at(node, &read.index),
            None => Element { node: parameter.node, index: Affine::constant(&parameter.index.offset) },
        };
        (!terms.varies_along(parameter, depth)).then_some(())?;
    }
    let [(least, greatest), (given_least, _)] = [wanted, given].map(DType::range);
    let zero =
        parts.whole_zero(terms, least.to_i64() - given_least.to_i64(), least.to_i64()..=greatest.to_i64())?;
    Some(Side { codes, zero, parts })
}

/// A length as an `i32`.
fn length(terms: &mut Terms, length: &Dim) -> Element {
    let op = Op::Index(Access::new(Vec::new(), Affine::constant(length)));
    Element { node: terms.graph.add(op, &[], DType::I32, Dim::ONE), index: Affine::default() }
}

/// The sum of an operand's codes along the depth.
fn total(terms: &mut Terms, codes: NodeId, read: &Read, kept: &[Axis], depth: &[Axis]) -> Element {
    let own: Vec<Axis> = kept.iter().copied().filter(|&digit| read.varies_along(digit)).collect();
    let mut summed = depth.to_vec();
    summed.sort_by_key(|&digit| std::cmp::Reverse(read.index.stride(digit).generous().unsigned_abs()));
    let rows = terms.space.padded_access(
        &[&own[..], &summed].concat(),
        &read.index,
        read.bounds.clone(),
        Scalar::Int(0),
    );
    let rows = terms.graph.view(codes, rows);
    let wide = terms.graph.map(Func::Cast(DType::I32), &[rows]);
    let op = Op::Reduce(Fold::SUM, terms.space.size(depth));
    Element {
        node: terms.graph.add(op, &[wide], DType::I32, terms.space.size(&own)),
        index: terms.space.position(&own),
    }
}

/// The same for the first operand, by the kernel that does the product itself, which is much faster over windows.
fn product_with_ones(terms: &mut Terms, codes: NodeId, product: &Contraction, depth: &[Axis]) -> Element {
    let [first, second] = &product.reads;
    let own: Vec<Axis> = (0..product.kept).filter(|&digit| first.varies_along(digit)).collect();
    let shared: Vec<Axis> =
        own.iter().filter(|&&digit| second.varies_along(digit)).chain(depth).copied().collect();
    let len = terms.space.size(&shared);
    let ones = Op::Const(Stored(Tensor::vector(vec![1_i8; len.generous() as usize])));
    let ones = terms.graph.add(ones, &[], DType::I8, len);

    let mut reads = [first.clone(), Read::new(terms.space.position(&shared))];
    let mut affines: Vec<_> = reads.iter_mut().flat_map(Read::affines_mut).collect();
    let digits = terms.space.compact([&own, depth], &mut affines, true);
    let sums = Contraction { kept: digits.roles[0].len(), extents: digits.extents, reads, form: Form::Plain };
    let node =
        terms.graph.add(Op::Contract(Arc::new(sums)), &[codes, ones], DType::I32, terms.space.size(&own));
    Element { node, index: terms.space.position(&own) }
}

/// A copy of a convolution's image, channels last, in a border of its zero point. The product is changed to read it.
fn pad_image(terms: &mut Terms, product: &mut Contraction, image: &Side) -> Option<NodeId> {
    let (Form::Conv(conv), [read, filter]) = (&mut product.form, &mut product.reads) else { return None };
    (conv.pass == ConvPass::Forward).then_some(())?;
    let is_moving = |digit: Axis| conv.windows.iter().any(|w| [w.output, w.tap].contains(&Some(digit)));
    let fixed = terms.digits.iter().copied().filter(|&digit| read.varies_along(digit) && !is_moving(digit));
    let (images, channels): (Vec<Axis>, Vec<Axis>) = fixed.partition(|&digit| !filter.varies_along(digit));

    // Each window gets a digit that counts its pixels from the start of the border.
    let mut space = terms.graph.space(&product.extents);
    let mut index = read.index.renumber(|digit| (!is_moving(digit)).then_some(digit));
    let (mut pixels, mut positions, mut bounds) = (Vec::new(), Vec::new(), Vec::new());
    for window in &conv.windows {
        let moves = [(window.output, window.stride), (window.tap, window.dilation)];
        let position = Affine::new(0, moves.into_iter().filter_map(|(digit, by)| Some((digit?, by.into()))));
        let pixel = space.add(space.range(&position)?.1 + 1);
        index.add_term(pixel, window.pitch.clone());
        let inside = |at: Affine| Bound {
            coordinate: at - &Affine::constant(&window.padding),
            limit: window.pixels.clone(),
        };
        bounds.extend(read.bounds.contains(&inside(position.clone())).then(|| inside(Affine::axis(pixel))));
        pixels.push(pixel);
        positions.push(position);
    }
    (bounds.len() == read.bounds.len()).then_some(())?;
    let order = [&images[..], &pixels, &channels].concat();
    let layout = space.position(&order);
    for (window, &pixel) in conv.windows.iter_mut().zip(&pixels) {
        (window.padding, window.pixels, window.pitch) =
            (Dim::ZERO, space.extent(pixel).clone(), layout.stride(pixel));
    }
    let position_of = |digit| pixels.iter().position(|&pixel| pixel == digit).map(|n| positions[n].clone());
    *read = Read::new(layout.substitute(|digit| position_of(digit).unwrap_or(Affine::axis(digit))));

    let fill = as_number(terms.graph, image.zero.node);
    let border = space.padded_access(&order, &index, bounds, Scalar::Int(fill.unwrap_or(0.0) as i64));
    if fill.is_some() {
        return Some(terms.graph.view(image.codes, border));
    }
    // A view is filled with a number. Exclusive or, before and after, turns 0 into a zero point that is data.
    let zero = terms.cast(&image.zero, DType::U8);
    let flip = |graph: &mut Graph, codes: NodeId| {
        let zero = graph.view_over(zero.node, &[graph[codes].len.clone()], &[0], &zero.index);
        graph.map(Func::Xor, &[codes, zero])
    };
    let flipped = flip(terms.graph, image.codes);
    let padded = terms.graph.view(flipped, border);
    Some(flip(terms.graph, padded))
}

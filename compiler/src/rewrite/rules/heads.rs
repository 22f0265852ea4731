//! Rules that find per-head matrix products.

use einfuse_ir::Op;
use einfuse_plan::{Affine, Axis, Dim, Form};

use crate::rewrite::matcher::{At, Found, Matcher, Product};
use crate::rewrite::rule::{Miss, OrMiss, Outcome, Rule, either_side, is_plain_product};

pub static HEAD_MATMUL: Rule = Rule::new(
    "head-matmul",
    "contract(xₕ, wₕ) for each h → head_matmul(x, w)",
    |op| is_plain_product(op) || matches!(op, Op::View(view) if view.extents.len() > 2 && !view.broadcasts()),
    recognise,
);

fn recognise(m: &mut Matcher, root: &Found) -> Outcome {
    // From a view, the product is taken in the view's order: it may be what interleaves the heads.
    let form = match root.op() {
        Op::View(view) => {
            let source = m.egraph.member(m.egraph.class(root.member.args[0]).members[0]);
            let (index, _) = m.space.pull(&root.index, view).filter(|_| !view.is_padded()).or_miss()?;
            (is_plain_product(&source.operation.op)
                && m.space.as_permutation(&index, &source.operation.len).is_some())
            .or_miss()?;
            Found { member: source, index }
        }
        _ => root.clone(),
    };
    let Product { summed, operands } = m.open(&form, None).or_miss()?;
    let mut operands = operands.map(|operand| m.base(&operand));
    let indices = operands.each_ref().map(|operand| m.space.normal(&operand.index));
    let (heads, free): (Vec<Axis>, Vec<Axis>) = m
        .space
        .leaves(&[m.whole])
        .iter()
        .partition(|&&digit| indices.iter().all(|index| index.varies_along(digit)));
    (!heads.is_empty() && !m.space.leaves(&summed).is_empty()).or_miss()?;

    let interleaves = |index: &Affine| {
        m.space.by_stride(index).iter().skip_while(|d| heads.contains(d)).any(|d| heads.contains(d))
    };
    let has_own_digit = indices.each_ref().map(|index| free.iter().any(|&digit| index.varies_along(digit)));
    let is_weight = [0, 1].map(|side| m.egraph.class(operands[side].class).is_fixed && has_own_digit[side]);
    let is_interleaved = indices.each_ref().map(interleaves);
    if !is_weight.contains(&true) {
        (has_own_digit == [true; 2]).or_miss()?;
        if !is_interleaved.contains(&true) && !interleaves(&root.index) {
            let reason = "its batches lie one after another and neither operand is a weight, so it is a plain batched product";
            return Err(Miss::Near { subject: form.member.id, reason: reason.into() });
        }
    }
    if is_weight == [true, false] || (!is_weight[1] && is_interleaved == [false, true]) {
        operands.swap(0, 1);
    }
    Ok(m.contract(&[m.whole], &Product { summed, operands }, Form::PerHead))
}

pub static BLOCK_DIAGONAL: Rule = Rule::new(
    "block-diagonal",
    "contract(x, diag(w₁, …, wₙ)) → contract(xₕ, wₕ) for each h",
    is_plain_product,
    block_diagonal,
);

fn block_diagonal(m: &mut Matcher, root: &Found) -> Outcome {
    let product = m.open(root, None).or_miss()?;
    either_side(|side| {
        let (weight, other) = (m.base(&product.operands[side]), m.base(&product.operands[1 - side]));
        let oldest = m.egraph.member(m.egraph.class(weight.class).members[0]);
        let Op::Const(stored) = &oldest.operation.op else { return Err(Miss::NotThePattern) };
        let (index, depth) = (m.space.normal(&weight.index), m.space.leaves(&product.summed));
        let columns: Vec<Axis> = index.axes().filter(|digit| !depth.contains(digit)).collect();
        (!m.varies_along(&other, &columns)).or_miss()?;
        let (depth, k, down) = matrix_axis(m, &index, &depth).or_miss()?;
        let (columns, n, across) = matrix_axis(m, &index, &columns).or_miss()?;
        let offset = index.offset.as_const().or_miss()?;
        let is_zero = |row: i64, column: i64| {
            stored.0.get((offset + row * down + column * across) as usize).to_f64() == 0.0
        };
        let heads = count_blocks(k, n, is_zero).map_err(|stray| match stray {
            Some((heads, row, column)) => Miss::Near {
                subject: root.member.id,
                reason: format!("its weight would be {heads} blocks on a diagonal, but row {row}, column {column} is not zero"),
            },
            None => Miss::NotThePattern,
        })?;

        // Only the block in a column's own head is summed over.
        let (head, _) = m.space.divide(&m.space.position(&columns), &Dim::new(n / heads)).or_miss()?;
        let within = m.space.add(Dim::new(k / heads));
        let extents: Vec<Dim> = depth.iter().map(|&digit| m.space.extent(digit).clone()).collect();
        let row = m.space.split(&(&head * (k / heads) + &Affine::axis(within)), &extents).or_miss()?;
        let coordinate =
            |digit| depth.iter().position(|&d| d == digit).map_or(Affine::axis(digit), |n| row[n].clone());
        let restrict = |at: &At| m.space.normal(&at.index).substitute(coordinate);
        let operands = [&other, &weight].map(|at| At { class: at.class, index: restrict(at) });
        Ok(m.contract(&[m.whole], &Product { summed: vec![within], operands }, Form::Plain))
    })
}

/// Digits that together run along one axis of a matrix: their order, and the axis's length and stride.
fn matrix_axis(m: &Matcher, index: &Affine, digits: &[Axis]) -> Option<(Vec<Axis>, i64, i64)> {
    let part = Affine::new(0, digits.iter().map(|&digit| (digit, index.stride(digit))));
    let order = m.space.by_stride(&part);
    let stride = part.stride(*order.last()?).as_const()?;
    let is_axis = order.len() == digits.len() && part == &m.space.position(&order) * stride;
    is_axis
        .then_some((m.space.size(&order).as_const()?, stride))
        .map(|(length, stride)| (order, length, stride))
}

/// The greatest number of equal blocks on the diagonal of a `k × n` matrix that hold all its non-zeros.
/// Failing that, a number of blocks that only a few entries spoil, and the first of them.
fn count_blocks(k: i64, n: i64, is_zero: impl Fn(i64, i64) -> bool) -> Result<i64, Option<(i64, i64, i64)>> {
    const FEW: usize = 3;
    // Spares a dense weight from being read.
    if !is_zero(0, n - 1) && !is_zero(k - 1, 0) {
        return Err(None);
    }
    let mut nearly = None;
    for heads in (2..=k.min(n) / 2).rev().filter(|heads| k % heads == 0 && n % heads == 0) {
        let entries = (0..k).flat_map(|row| (0..n).map(move |column| (row, column)));
        let outside = entries.filter(|(row, column)| row / (k / heads) != column / (n / heads));
        let strays: Vec<_> = outside.filter(|&(row, column)| !is_zero(row, column)).take(FEW + 1).collect();
        match strays[..] {
            [] => return Ok(heads),
            [(row, column), ..] if strays.len() <= FEW => nearly = nearly.or(Some((heads, row, column))),
            _ => {}
        }
    }
    Err(nearly)
}

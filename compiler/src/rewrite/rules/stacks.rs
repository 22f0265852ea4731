//! Rules that roll up loops: pieces that were concatenated, or summed, become one more digit.

use egg::Id;
use einfuse_ir::limits::Limit;
use einfuse_ir::{Fold, Op};
use einfuse_plan::{Affine, Axis, Dim, Form, Func};

use crate::rewrite::matcher::{At, Found, Matcher, Product};
use crate::rewrite::rule::{Miss, OrMiss, Outcome, Rule, either_side, is_plain_product};

const PIECES: Limit = Limit::new(128, "pieces of nested concatenations", "join the pieces all at once");

pub static CONCAT_DOWN: Rule = Rule::new(
    "concat-down",
    "concat(f(x₁), …, f(xₙ)) → f(concat(x₁, …, xₙ)); concat of slices → one view",
    |op| matches!(op, Op::Concat(_)),
    concat_down,
);

fn concat_down(m: &mut Matcher, root: &Found) -> Outcome {
    let (Op::Concat(rows), args) = (root.op(), &root.member.args) else { return Err(Miss::NotThePattern) };
    let widths = widths(m, root).or_miss()?;
    let narrowest = widths.iter().min_by_key(|width| width.generous()).or_miss()?;
    let counts = widths.iter().map(|width| usize::try_from(width.div_exact(narrowest)?.as_const()?).ok());
    let counts: Vec<usize> = counts.collect::<Option<_>>().or_miss()?;
    let is_nested = |class: &Id| {
        m.egraph.behind_views(*class).iter().any(|&id| matches!(m.egraph.operation(id).op, Op::Concat(_)))
    };
    args.iter().zip(&counts).all(|(class, &count)| count == 1 || is_nested(class)).or_miss()?;
    if counts.iter().any(|&count| count > 1 && count.max(args.len()) > PIECES.most) {
        return Err(Miss::at_limit(m.root, PIECES));
    }
    let extents = [rows.clone(), Dim::new(counts.iter().sum::<usize>() as i64), narrowest.clone()];
    let digits @ [row, piece, column] = extents.map(|extent| m.space.add(extent));

    // A result that is built up piece by piece has its earlier pieces inside one wide operand.
    let mut pieces = Vec::new();
    for ((&class, width), count) in args.iter().zip(&widths).zip(counts) {
        for part in 0..count {
            let index = Affine::new(narrowest * part as i64, [(row, width.clone()), (column, Dim::ONE)]);
            let outer = At { class, index };
            // Each step inwards reads a whole list of operands, which would be quadratic for a long one.
            let inner = if args.len() <= PIECES.most { innermost(m, &outer)? } else { None };
            pieces.push(inner.or((count == 1).then_some(outer)).or_miss()?);
        }
    }

    let stacked = m.as_slices(&pieces, piece).or_else(|| m.as_padded_slices(&pieces, piece)).or_else(|| {
        let mut forms: Vec<Vec<Found>> = pieces.iter().map(|piece| m.forms(piece)).collect();
        // The newest form of a log-sum-exp may be read from its piece's attention, and would keep that alive.
        forms[0].sort_by_key(|form| !matches!(form.op(), Op::Reduce(Fold::LogSumExp, _)));
        forms[0].iter().find_map(|first| {
            let alike = forms.iter().map(|forms| forms.iter().find(|form| is_alike(m, first, form)));
            let alike: Vec<&Found> = alike.collect::<Option<_>>()?;
            stack_operands(m, &alike, piece, &digits)
        })
    });
    Ok(At { class: m.lay_out(&stacked.or_miss()?, &digits), index: root.index.clone() })
}

/// The same element in the innermost of nested concatenations' pieces, if it lies in any.
fn innermost(m: &mut Matcher, at: &At) -> Result<Option<At>, Miss> {
    let mut path: Vec<At> = Vec::new();
    // A concatenation that equals what it was cut from leads back to its own piece.
    while let Some(next) = within_piece(m, path.last().unwrap_or(at)).filter(|next| !path.contains(next)) {
        PIECES.check(path.len() + 1).map_err(|_| Miss::at_limit(m.root, PIECES))?;
        path.push(next);
    }
    Ok(path.pop())
}

/// The length of a row of each piece of a concatenation.
pub fn widths(m: &Matcher, concat: &Found) -> Option<Vec<Dim>> {
    let Op::Concat(rows) = concat.op() else { return None };
    concat.member.args.iter().map(|&arg| m.egraph.operation(arg).len.div_exact(rows)).collect()
}

/// The same element in a piece, if it is of a concatenation and always lies in one piece.
pub fn within_piece(m: &mut Matcher, at: &At) -> Option<At> {
    let concat = m.forms(at).into_iter().rfind(|form| matches!(form.op(), Op::Concat(_)))?;
    let widths = widths(m, &concat)?;
    let (row, mut column) = m.space.divide(&concat.index, &widths.iter().sum())?;
    concat.member.args.iter().zip(widths).find_map(|(&class, width)| {
        let found = m.space.proves_within(&column, &width).then(|| &row * &width + &column);
        column.offset = &column.offset - width;
        Some(At { class, index: found? })
    })
}

fn is_alike(m: &Matcher, a: &Found, b: &Found) -> bool {
    let types =
        |form: &Found| form.member.args.iter().map(|&arg| m.egraph.operation(arg).dtype).collect::<Vec<_>>();
    match (a.op(), b.op()) {
        (Op::Contract(_), _) => is_plain_product(a.op()) && is_plain_product(b.op()),
        (Op::Map(f), Op::Map(g)) => f == g && types(a) == types(b),
        (Op::Softmax(_) | Op::Reduce(..), _) => {
            a.member.operation == b.member.operation && m.space.equal(&a.index, &b.index)
        }
        _ => false,
    }
}

/// One operation on stacked operands, in place of the same operation on each piece.
fn stack_operands(m: &mut Matcher, forms: &[&Found], piece: Axis, digits: &[Axis]) -> Option<At> {
    match forms[0].op() {
        Op::Map(func) => {
            let operand = |position: usize| forms.iter().map(|form| form.arg(position)).collect::<Vec<_>>();
            let args: Vec<At> =
                (0..func.arity()).map(|position| m.stack(&operand(position), piece)).collect();
            Some(m.apply(*func, &args))
        }
        Op::Contract(_) => {
            let summed = m.open(forms[0], None)?.summed;
            let products: Vec<Product> =
                forms.iter().map(|form| m.open(form, Some(&summed))).collect::<Option<_>>()?;
            let product = stack_products(m, &products, piece);
            Some(m.contract(digits, &product, Form::Plain))
        }
        row_operation => {
            let (first, count) = (&forms[0].member, m.space.extent(piece).clone());
            let args: Vec<_> = forms.iter().map(|form| form.member.args[0]).collect();
            let stacked = m.add(
                Op::Concat(Dim::ONE),
                &args,
                first.operation.dtype,
                &m.egraph.operation(args[0]).len * &count,
            );
            let class =
                m.add(row_operation.clone(), &[stacked], first.operation.dtype, &first.operation.len * count);
            Some(At { class, index: &Affine::axis(piece) * &first.operation.len + &forms[0].index })
        }
    }
}

fn stack_products(m: &mut Matcher, products: &[Product], piece: Axis) -> Product {
    let operands = [0, 1].map(|side| {
        let pieces: Vec<At> = products.iter().map(|product| product.operands[side].clone()).collect();
        m.stack(&pieces, piece)
    });
    Product { summed: products[0].summed.clone(), operands }
}

pub static SHIFTED_SUM: Rule = Rule::new(
    "shifted-sum",
    "x[i + a]·w₁ + x[i + b]·w₂ + … → contract(windows of x, w), each · a product or a contraction",
    |op| *op == Op::Map(Func::Add),
    shifted_sum,
);

fn shifted_sum(m: &mut Matcher, root: &Found) -> Outcome {
    // Starting only from whole sums keeps the work linear along a residual stream.
    let history = m.egraph.history(root.member.id);
    (!history.is_partial_sum && history.parent.is_none()).or_miss()?;
    let terms = terms(m, root);
    let mut summed: Option<Vec<Axis>> = None;
    let mut products: Vec<(usize, Product)> = Vec::new();
    for (position, term) in terms.iter().enumerate() {
        if let Some(mut product) = as_product(m, term, summed.as_deref()) {
            summed.get_or_insert_with(|| product.summed.clone());
            product.operands = product.operands.map(|operand| m.base(&operand));
            products.push((position, product));
        }
    }
    let first = products.first().or_miss()?.1.clone();
    // Slices of the larger operand are tried first, as the other may be cut from one class too.
    let larger = usize::from(m.support(&first.operands[1]).len() > m.support(&first.operands[0]).len());
    either_side(|attempt| {
        let (image, strides) = m.unpadded(&first.operands[larger ^ attempt]);
        let mut taps = Vec::new();
        for (position, product) in &products {
            let slice = [0, 1].into_iter().find_map(|side| {
                let (class, read) = m.unpadded(&product.operands[side]);
                (class == image && read.index.terms() == m.space.normal(&strides.index).terms())
                    .then(|| (side, read.index.offset.generous()))
            });
            if let Some((side, offset)) = slice {
                let operands = [side, 1 - side].map(|side| product.operands[side].clone());
                taps.push((offset, *position, Product { summed: product.summed.clone(), operands }));
            }
        }
        taps.sort_by_key(|tap| tap.0);
        (taps.len() > 1 && taps[0].0 != taps[1].0).or_miss()?;
        let (used, taps): (Vec<usize>, Vec<Product>) =
            taps.into_iter().map(|(_, position, tap)| (position, tap)).unzip();
        let slices: Vec<At> = taps.iter().map(|tap| tap.operands[0].clone()).collect();
        let tap = m.space.add(Dim::new(taps.len() as i64));
        m.as_slices(&slices, tap).or_else(|| m.as_padded_slices(&slices, tap)).or_miss()?;

        let mut product = stack_products(m, &taps, tap);
        product.summed.insert(0, tap);
        let sum = m.contract(&[m.whole], &product, Form::Plain);
        let rest = terms.iter().enumerate().filter(|(position, _)| !used.contains(position));
        Ok(rest.fold(sum, |sum, (_, term)| m.combine(Func::Add, &sum, term)))
    })
}

/// The terms of a sum, through the additions that nothing else reads.
fn terms(m: &mut Matcher, root: &Found) -> Vec<At> {
    let (mut terms, mut pending) = (Vec::new(), vec![root.arg(1), root.arg(0)]);
    while let Some(term) = pending.pop() {
        let base = m.base(&term);
        let oldest = m.egraph.class(base.class).members[0];
        if m.egraph.history(oldest).is_partial_sum {
            let sum = Found { member: m.egraph.member(oldest), index: base.index };
            pending.extend([sum.arg(1), sum.arg(0)]);
        } else {
            terms.push(term);
        }
    }
    terms
}

/// A contraction, or a multiplication as one that sums nothing.
fn as_product(m: &mut Matcher, term: &At, summed: Option<&[Axis]>) -> Option<Product> {
    if m.egraph.class(term.class).is_fixed {
        return None;
    }
    m.forms(term).iter().rev().find_map(|form| m.open(form, summed)).or_else(|| {
        let operands = m.as_map(Func::Mul, term).filter(|_| summed.is_none_or(<[Axis]>::is_empty))?;
        Some(Product { summed: Vec::new(), operands })
    })
}

//! Reads scores that are concatenated or padded along the keys as those of one product, whose keys are joined instead.
//!
//! `concat(f(q·k₁), g(q·k₂), x) = where(j in the first, f(p), where(j in the second, g(p), x))`, where `p` is
//! `q·concat(k₁, k₂, 0)` and `x` is the same along its part of a row.

use egg::Id;
use einfuse_ir::limits::Limit;
use einfuse_ir::{Access, Op};
use einfuse_plan::{Affine, Axis, DType, Dim, Form, Func};

use super::scores::{Scores, Sought};
use crate::rewrite::matcher::{At, Found, Matcher, Product};
use crate::rewrite::streaming::leads_to_product;

const PIECES: Limit = Limit::new(8, "concatenated parts of the scores", "concatenate the keys instead");
const MASK_DEPTH: Limit = Limit::new(12, "operations on the mask of a part", "mask the whole row instead");

/// The columns of a row that one piece takes.
struct Span {
    start: Dim,
    /// Runs over the piece's own columns.
    own: Axis,
}

struct Joining {
    row: Axis,
    column: Axis,
    spans: Vec<Span>,
}

/// A class that equals a concatenation or a padded view, and is a pointwise function of one product.
pub fn as_one_product(m: &mut Matcher, form: &Found, depth: usize) -> Option<Id> {
    let is_large =
        |&arg: &Id| leads_to_product(m.egraph, arg, |product| m.egraph.streaming.may_pay(product, None));
    (form.member.args.len() <= PIECES.most && form.member.args.iter().any(is_large)).then_some(())?;
    let (rows, classes) = pieces(m, form)?;
    let (row, mut spans, mut elements, mut end) =
        (m.space.add(rows.clone()), Vec::new(), Vec::new(), Dim::ZERO);
    for class in classes {
        let width = m.egraph.operation(class).len.div_exact(&rows)?;
        let own = m.space.add(width.clone());
        elements.push(At { class, index: m.space.position(&[row, own]) });
        spans.push(Span { start: end.clone(), own });
        end = end + width;
    }
    let joining = Joining { row, column: m.space.add(end), spans };

    let (mut first, mut traces, mut keys) = (None::<Product>, Vec::new(), Vec::new());
    for (element, Span { own, .. }) in elements.iter().zip(&joining.spans) {
        if !m.varies_along(element, &[*own]) {
            traces.push(None);
            keys.push(None);
            continue;
        }
        let mut scores = Scores::over(&[*own], Sought::Fold);
        let result = scores.trace(m, element, depth)?;
        let (at, product) = scores.product.clone()?;
        let Product { summed, operands: [q, _] } = &*first.get_or_insert(product);
        let form = m.form(&at, |op| matches!(op, Op::Contract(_)))?;
        let operands = m.open(&form, Some(summed))?.operands;
        let side = (0..2).find(|&side| m.is_identical(&operands[side], q))?;
        (!m.varies_along(q, &[*own]) && m.dtype(&operands[1 - side]) == m.dtype(q)).then_some(())?;
        traces.push(Some((scores, result)));
        keys.push(Some(operands[1 - side].clone()));
    }
    let Product { summed, operands: [q, _] } = first?;
    let k = joining.concatenated(m, &keys, &summed)?;
    let digits = [row, joining.column];
    let product = m.contract(&digits, &Product { summed, operands: [q, k] }, Form::Plain);

    let mut joined: Option<At> = None;
    for (n, (element, traced)) in elements.into_iter().zip(traces).enumerate() {
        let is_inside = joining.is_inside(m, n);
        let piece = match traced {
            None => element,
            Some((scores, result)) => {
                let operands = scores.operands.iter().map(|operand| {
                    let spread = joining.spread(m, n, operand, 0)?;
                    Some(confined(m, &is_inside, spread))
                });
                let operands: Vec<At> = operands.collect::<Option<_>>()?;
                let product = confined(m, &is_inside, product.clone());
                scores.rebuild(m, result, &product, &operands)?
            }
        };
        let piece = m.convert(&piece, form.member.operation.dtype);
        joined = Some(match joined {
            Some(earlier) => m.apply(Func::Select, &[is_inside, piece, earlier]),
            None => piece,
        });
    }
    Some(m.lay_out(&joined?, &digits))
}

/// How many rows there are, and the classes that each has a piece from.
fn pieces(m: &mut Matcher, form: &Found) -> Option<(Dim, Vec<Id>)> {
    let view = match form.op() {
        Op::Concat(rows) => return Some((rows.clone(), form.member.args.to_vec())),
        Op::View(view) => view,
        _ => return None,
    };
    let [bound] = &view.bounds[..] else { return None };
    let last = view.extents.len().checked_sub(1)?;
    let before = Dim::ZERO - &bound.coordinate.offset;
    let after = &view.extents[last] - &before - &bound.limit;
    let is_padding = bound.coordinate.terms() == [(last, Dim::ONE)]
        && [&before, &after].iter().all(|width| m.space.facts().proves_non_negative(width));
    is_padding.then_some(())?;
    let (rows, dtype) = (view.extents[..last].iter().product::<Dim>(), form.member.operation.dtype);
    let start = Affine::constant(&before * &view.index.stride(last));
    let extents = [&view.extents[..last], std::slice::from_ref(&bound.limit)].concat();
    let inside = Op::View(Access::new(extents, start + &view.index));
    let mut classes = vec![m.add(inside, &form.member.args, dtype, &rows * &bound.limit)];
    let fill = m.number(dtype, view.fill.to_f64());
    for (width, position) in [(after, 1), (before, 0)].into_iter().filter(|(width, _)| !width.is_zero()) {
        let digit = m.space.add(&rows * &width);
        classes.insert(position, m.lay_out(&fill, &[digit]));
    }
    Some((rows, classes))
}

/// An element that passes a gradient only inside its piece, since a derivative elsewhere may be NaN.
fn confined(m: &mut Matcher, is_inside: &At, at: At) -> At {
    if !m.egraph.is_for_gradients || !m.dtype(&at).is_float() || m.egraph.class(at.class).is_fixed {
        return at;
    }
    let one = m.number(m.dtype(&at), 1.0);
    m.apply(Func::Select, &[is_inside.clone(), at, one])
}

impl Joining {
    fn is_inside(&self, m: &mut Matcher, piece: usize) -> At {
        let Span { start, own } = &self.spans[piece];
        let end = start + m.space.extent(*own);
        let [column, start, end] =
            [Affine::axis(self.column), Affine::constant(start), Affine::constant(end)].map(|x| m.index(&x));
        let tests = [m.apply(Func::Le, &[start, column.clone()]), m.apply(Func::Lt, &[column, end])];
        m.apply(Func::And, &tests)
    }

    /// One element that runs over all the columns, and is zero in the pieces that have none.
    fn concatenated(&self, m: &mut Matcher, elements: &[Option<At>], inner: &[Axis]) -> Option<At> {
        let given: Vec<At> = elements.iter().flatten().cloned().collect();
        let (dtype, support) = (m.dtype(given.first()?), m.joint_support(&given));
        let mut outer = m.space.leaves(&[self.row]);
        outer.retain(|digit| support.contains(digit));
        let zero = m.number(dtype, 0.0);
        let over = |columns: Axis| [&outer[..], &[columns], inner].concat();
        let pieces = elements.iter().zip(&self.spans);
        let args: Vec<Id> =
            pieces.map(|(at, span)| m.lay_out(at.as_ref().unwrap_or(&zero), &over(span.own))).collect();
        let class = m.add(Op::Concat(m.space.size(&outer)), &args, dtype, m.space.size(&over(self.column)));
        Some(At { class, index: m.space.position(&over(self.column)) })
    }

    /// An operand of one piece, over all the columns. A matrix is made again from its vectors.
    fn spread(&self, m: &mut Matcher, piece: usize, at: &At, depth: usize) -> Option<At> {
        let own = self.spans[piece].own;
        if !m.varies_along(at, &[own]) {
            return Some(at.clone());
        }
        if let Some(value) = m.as_index(at).filter(|_| m.dtype(at) == DType::I64)
            && m.space.leaves(&[own]) == [own]
        {
            let moved = Affine::new(Dim::ZERO - &self.spans[piece].start, [(self.column, Dim::ONE)]);
            let value =
                m.space.normal(&value).substitute(|d| if d == own { moved.clone() } else { Affine::axis(d) });
            return Some(m.index(&value));
        }
        if m.varies_along(at, &[self.row])
            && let Some(form) = m.form(at, |op| matches!(op, Op::Map(_)))
            && let Op::Map(func) = *form.op()
            && (func != Func::Div || m.dtype(at).is_float())
            && let Some(depth) = m.deeper(depth, MASK_DEPTH)
        {
            let args = form.args().into_iter().map(|arg| self.spread(m, piece, &arg, depth));
            let args: Vec<At> = args.collect::<Option<_>>()?;
            return Some(m.apply(func, &args));
        }
        let elements: Vec<_> = (0..self.spans.len()).map(|n| (n == piece).then(|| at.clone())).collect();
        self.concatenated(m, &elements, &[])
    }
}

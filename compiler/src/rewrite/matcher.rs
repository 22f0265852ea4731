//! Looking at the e-graph one element at a time, through any views.
//!
//! A rule never sees a layout. It holds an [`At`], a class with an index into it, and asks what that element
//! is. Indices are affine in the digits of one [`Space`], which views refine as they are passed through.

use egg::Id;
use einfuse_ir::limits::Limit;
use einfuse_ir::{Facts, Fold, Op, Read, Space};
use einfuse_plan::{Affine, Axis, DType, Dim, Form, Func, Scalar};
use smallvec::SmallVec;

use super::egraph::{EGraph, Member};

const COMPARED: Limit =
    Limit::new(6, "operations to see that two values are equal", "compute the value once, and use it twice");
const CONVERSIONS: Limit = Limit::new(6, "conversions in a row", "convert once");

/// The element of a class at an index.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct At {
    pub class: Id,
    pub index: Affine,
}

/// The element of one e-node at an index.
#[derive(Clone, Debug)]
pub struct Found {
    pub member: Member,
    pub index: Affine,
}

impl Found {
    pub fn op(&self) -> &Op {
        &self.member.operation.op
    }

    pub fn at(&self) -> At {
        At { class: self.member.id, index: self.index.clone() }
    }

    /// An operand at the same index, which is what a pointwise operation reads.
    pub fn arg(&self, position: usize) -> At {
        At { class: self.member.args[position], index: self.index.clone() }
    }

    pub fn args(&self) -> Vec<At> {
        (0..self.member.args.len()).map(|position| self.arg(position)).collect()
    }
}

/// The elements that one element of a reduction folds.
#[derive(Clone, Debug)]
pub struct Row {
    /// The element at the coordinate of `digit`.
    pub element: At,
    pub digit: Axis,
    /// The index of the first element.
    pub start: Affine,
}

/// One element of a contraction.
#[derive(Clone, Debug)]
pub struct Product {
    pub summed: Vec<Axis>,
    pub operands: [At; 2],
}

pub struct Matcher<'a> {
    pub egraph: &'a mut EGraph,
    pub space: Space<'a>,
    /// The e-node that the rule is being applied to.
    pub root: Id,
    /// The digit that runs over the root's elements.
    pub whole: Axis,
    /// Whether the result is less safe than the root, so that other rules may use it but no plan may.
    pub is_only_for_matching: bool,
    /// The last limit that a look-through has come to.
    pub limit_met: Option<Limit>,
    /// How many steps may still be taken past the limits. `explain` allows some, to learn whether a limit matters.
    pub spare_steps: usize,
}

impl<'a> Matcher<'a> {
    /// Starts a match, and gives the root's element.
    pub fn new(egraph: &'a mut EGraph, facts: &'a Facts, root: Id) -> (Self, Found) {
        let (member, mut space) = (egraph.member(root), Space::new(facts));
        let whole = space.add(member.operation.len.clone());
        (
            Self { egraph, space, root, whole, is_only_for_matching: false, limit_met: None, spare_steps: 0 },
            Found { member, index: Affine::axis(whole) },
        )
    }

    /// The next depth of a look-through that started at 0, unless that is past its limit.
    pub fn deeper(&mut self, depth: usize, limit: Limit) -> Option<usize> {
        if depth >= limit.most {
            self.limit_met = Some(limit);
            self.spare_steps = self.spare_steps.checked_sub(1)?;
        }
        Some(depth + 1)
    }

    pub fn dtype(&self, at: &At) -> DType {
        self.egraph.operation(at.class).dtype
    }

    /// The same element in every class that it is a view of, itself first.
    pub fn aliases(&mut self, at: &At) -> SmallVec<[At; 4]> {
        let mut aliases =
            SmallVec::from_iter([At { class: self.egraph.find(at.class), index: at.index.clone() }]);
        let mut next = 0;
        while let Some(At { class, index }) = aliases.get(next).cloned() {
            for &id in &self.egraph.class(class).members {
                if let Op::View(access) = &self.egraph.operation(id).op
                    && !self.egraph.history(id).is_terminal
                    && let class = self.egraph.member(id).args[0]
                    && !access.is_padded()
                    && aliases.iter().all(|alias| alias.class != class)
                    && let Some((index, _)) = self.space.pull(&index, access)
                {
                    aliases.push(At { class, index });
                }
            }
            next += 1;
        }
        aliases
    }

    /// The element where it is first computed, rather than in a view, or in a concatenation that is one.
    pub fn base(&mut self, at: &At) -> At {
        let aliases = self.aliases(at);
        let is_view = |alias: &&At| {
            let oldest = self.egraph.class(alias.class).members[0];
            match &self.egraph.operation(oldest).op {
                Op::View(access) => !access.is_padded(),
                op => matches!(op, Op::Concat(_)),
            }
        };
        aliases.iter().find(|alias| !is_view(alias)).unwrap_or(&aliases[aliases.len() - 1]).clone()
    }

    /// The element before any padding with zeros, which becomes bounds on the read. All is in normal form.
    pub fn unpadded(&mut self, at: &At) -> (Id, Read) {
        let base = self.base(at);
        let inside = self.forms(&base).into_iter().find_map(|form| {
            let Op::View(view) = form.op() else { return None };
            let (index, bounds) = self.space.pull(&form.index, view).filter(|_| view.fill.to_f64() == 0.0)?;
            Some((form.member.args[0], Read { index, bounds }))
        });
        let (class, read) = inside.unwrap_or((base.class, Read::new(base.index)));
        (class, read.map(|affine| self.space.normal(affine)))
    }

    /// Every way that the element is known to be computed. Newest come first: rules work towards kernels.
    pub fn forms(&mut self, at: &At) -> Vec<Found> {
        let mut forms = Vec::new();
        for At { class, index } in self.aliases(at) {
            let members =
                self.egraph.class(class).members.iter().filter(|&&id| !self.egraph.history(id).is_terminal);
            let members = members.map(|&id| self.egraph.member(id));
            let computed =
                members.filter(|member| !matches!(&member.operation.op, Op::View(view) if !view.is_padded()));
            forms.extend(computed.map(|member| Found { member, index: index.clone() }));
        }
        forms.sort_by_key(|form| std::cmp::Reverse(form.member.id));
        forms
    }

    /// The newest of the element's forms whose operation is wanted.
    pub fn form(&mut self, at: &At, is_wanted: impl Fn(&Op) -> bool) -> Option<Found> {
        // Most questions are answered no, and that needs no index to be pulled through a view.
        let candidates = self.egraph.behind_views(at.class);
        candidates.iter().find(|&&id| is_wanted(&self.egraph.operation(id).op))?;
        self.forms(at).into_iter().find(|form| is_wanted(form.op()))
    }

    /// The operands, if the element is `func` of some.
    pub fn as_map<const N: usize>(&mut self, func: Func, at: &At) -> Option<[At; N]> {
        self.form(at, |op| *op == Op::Map(func))?.args().try_into().ok()
    }

    /// The element before any conversions between float types, which only round.
    pub fn uncast(&mut self, at: &At) -> At {
        let (mut at, mut depth) = (at.clone(), 0);
        while let Some(cast) = self.form(&at, |op| matches!(op, Op::Map(Func::Cast(to)) if to.is_float()))
            && self.dtype(&cast.arg(0)).is_float()
            && let Some(next) = self.deeper(depth, CONVERSIONS)
        {
            (at, depth) = (cast.arg(0), next);
        }
        at
    }

    /// The number, if every element is that one.
    pub fn as_number(&self, at: &At) -> Option<f64> {
        self.egraph.as_number(at.class)
    }

    /// The element as a function of the coordinates, if it is a range or a whole number.
    pub fn as_index(&mut self, at: &At) -> Option<Affine> {
        self.forms(at).into_iter().find_map(|form| match form.op() {
            Op::Index(access) => Some(self.space.pull(&form.index, access)?.0),
            Op::Scalar(Scalar::Int(number)) => Some(Affine::constant(*number)),
            _ => None,
        })
    }

    /// Whether every element is one value that depends on no input, such as a number or a length.
    pub fn is_scalar(&mut self, at: &At) -> bool {
        self.egraph.class(at.class).is_fixed && self.support(at).is_empty()
    }

    /// The leaf digits that the element varies along.
    pub fn support(&mut self, at: &At) -> Vec<Axis> {
        let base = self.base(at);
        self.space.normal(&base.index).axes().collect()
    }

    pub fn varies_along(&mut self, at: &At, digits: &[Axis]) -> bool {
        let support = self.support(at);
        self.space.leaves(digits).iter().any(|digit| support.contains(digit))
    }

    /// `(a, b)` if the element is `a − b`, `a + (−b)` or `(−b) + a`.
    pub fn as_difference(&mut self, at: &At) -> Option<[At; 2]> {
        self.as_map(Func::Sub, at).or_else(|| self.with_inverse(Func::Add, at, Self::as_negation))
    }

    /// `(a, b)` if the element is `a / b`, or `a` times the reciprocal of `b`.
    pub fn as_quotient(&mut self, at: &At) -> Option<[At; 2]> {
        self.as_map(Func::Div, at).or_else(|| self.with_inverse(Func::Mul, at, Self::as_reciprocal))
    }

    fn with_inverse(
        &mut self,
        func: Func,
        at: &At,
        inverse: fn(&mut Self, &At) -> Option<At>,
    ) -> Option<[At; 2]> {
        let [a, b] = self.as_map(func, at)?;
        [[&a, &b], [&b, &a]].into_iter().find_map(|[kept, other]| Some([kept.clone(), inverse(self, other)?]))
    }

    pub fn as_negation(&mut self, at: &At) -> Option<At> {
        let negated = self.as_map(Func::Neg, at).map(|[x]| x);
        negated
            .or_else(|| self.beside(Func::Mul, at, 0, -1.0))
            .or_else(|| self.beside(Func::Mul, at, 1, -1.0))
            .or_else(|| self.beside(Func::Sub, at, 0, 0.0))
    }

    fn as_reciprocal(&mut self, at: &At) -> Option<At> {
        let at = self.uncast(at);
        self.beside(Func::Div, &at, 0, 1.0).or_else(|| self.beside(Func::Pow, &at, 1, -1.0))
    }

    /// The other operand of a binary function whose operand at `position` is `number`.
    pub fn beside(&mut self, func: Func, at: &At, position: usize, number: f64) -> Option<At> {
        let operands: [At; 2] = self.as_map(func, at)?;
        (self.as_number(&operands[position]) == Some(number)).then(|| operands[1 - position].clone())
    }

    /// The row, if the element is this fold of one.
    pub fn as_fold(&mut self, fold: Fold, at: &At) -> Option<Row> {
        let at = self.uncast(at);
        let form = self.form(&at, |op| matches!(op, Op::Reduce(own, _) if *own == fold))?;
        self.row_of(&form)
    }

    pub fn row_of(&mut self, form: &Found) -> Option<Row> {
        let Op::Reduce(_, length) = form.op() else { return None };
        let (digit, start) = (self.space.add(length.clone()), &form.index * length);
        Some(Row {
            element: At { class: form.member.args[0], index: start.clone() + &Affine::axis(digit) },
            digit,
            start,
        })
    }

    /// The element of a plain contraction. It sums over the digits given, or else new ones.
    pub fn open(&mut self, form: &Found, summed: Option<&[Axis]>) -> Option<Product> {
        let Op::Contract(product) = form.op() else { return None };
        let (kept, inner) = product.extents.split_at(product.kept);
        if product.form != Form::Plain
            || summed.is_some_and(|digits| self.space.size(digits) != inner.iter().product())
        {
            return None;
        }
        let summed = summed.map_or_else(|| self.space.add_all(inner), <[Axis]>::to_vec);
        let mut coordinates = self.space.split(&form.index, kept)?;
        coordinates.extend(self.space.split(&self.space.position(&summed), inner)?);
        let operands = [0, 1].map(|side| {
            let index = product.reads[side].index.substitute(|digit| coordinates[digit].clone());
            At { class: form.member.args[side], index }
        });
        Some(Product { summed, operands })
    }

    /// Whether two elements are the same value everywhere.
    pub fn same(&mut self, a: &At, b: &At) -> bool {
        let mut pairs = Vec::new();
        self.align(a, b, 0, &mut pairs) && pairs.iter().all(|(a, b)| self.space.equal(a, b))
    }

    /// As [`same`](Self::same), without looking through conversions, which round.
    pub fn is_identical(&mut self, a: &At, b: &At) -> bool {
        let (a, b) = (self.base(a), self.base(b));
        a.class == b.class && self.space.equal(&a.index, &b.index)
    }

    /// Where in `row` the element `needle` stands, as an index into the row's class.
    pub fn locate(&mut self, needle: &At, row: &Row) -> Option<Affine> {
        let mut pairs = Vec::new();
        self.align(needle, &row.element, 0, &mut pairs).then_some(())?;
        let unknown = self.space.leaves(&[row.digit]);
        let mut solved: Vec<(Axis, Affine)> = Vec::new();
        let assign = |affine: &Affine, solved: &[(Axis, Affine)]| {
            affine.substitute(|digit| match solved.iter().find(|entry| entry.0 == digit) {
                Some((_, coordinate)) => coordinate.clone(),
                None if unknown.contains(&digit) => Affine::default(),
                None => Affine::axis(digit),
            })
        };
        for (wanted, along) in &pairs {
            let along = self.space.normal(along);
            let mut rest = self.space.normal(&(wanted.clone() - &assign(&along, &solved)));
            for digit in self.space.by_stride(&along) {
                if unknown.contains(&digit) && solved.iter().all(|entry| entry.0 != digit) {
                    let stride = Some(along.stride(digit)).filter(Dim::is_non_negative)?;
                    let (coordinate, remainder) = self.space.divide(&rest, &stride)?;
                    self.space.proves_within(&coordinate, self.space.extent(digit)).then_some(())?;
                    solved.push((digit, coordinate));
                    rest = remainder;
                }
            }
            self.space.equal(&rest, &Affine::default()).then_some(())?;
        }
        Some(row.start.clone() + &assign(&self.space.position(&unknown), &solved))
    }

    /// Whether `a` and `b` are one expression of the same classes; collects the indices that must then agree.
    fn align(&mut self, a: &At, b: &At, depth: usize, pairs: &mut Vec<(Affine, Affine)>) -> bool {
        let (a, b) = (self.uncast(a), self.uncast(b));
        let (left, right) = (self.aliases(&a), self.aliases(&b));
        // The deepest common class, where broadcasts have been seen through.
        let common = left.iter().rev().find_map(|a| Some((a, right.iter().find(|b| b.class == a.class)?)));
        if let Some((a, b)) = common {
            pairs.push((a.index.clone(), b.index.clone()));
            return true;
        }
        let (left, right, start) = (self.forms(&a), self.forms(&b), pairs.len());
        left.iter().flat_map(|a| right.iter().map(move |b| (a, b))).any(|(a, b)| {
            pairs.truncate(start);
            match (a.op(), b.op()) {
                (Op::Index(x), Op::Index(y)) => {
                    let values = self.space.pull(&a.index, x).zip(self.space.pull(&b.index, y));
                    values.map(|(x, y)| pairs.push((x.0, y.0))).is_some()
                }
                (Op::Map(f), Op::Map(g))
                    if f == g
                        && let Some(depth) = self.deeper(depth, COMPARED) =>
                {
                    a.args().iter().zip(&b.args()).all(|(a, b)| self.align(a, b, depth, pairs))
                }
                _ => false,
            }
        })
    }
}

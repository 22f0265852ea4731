//! The transpose of a read: sends each element's gradient back to where it was read from.
//!
//! Repeats are summed, and a one-to-one read is undone by a padded view. Only overlapping windows and the like
//! need a scatter.

use einfuse_ir::{Access, Addressing, NodeId, Op, Read, Space};
use einfuse_plan::{Affine, Axis, Bound, DType, Dim, Func, Reduction, Scalar};

use super::Tape;
use super::partials::Algebra;

/// At each point of `digits`, the element of `gradient` at `at` belongs to the element that `read` names.
#[derive(Clone)]
pub struct Backflow {
    pub extents: Vec<Dim>,
    pub digits: Vec<Axis>,
    pub gradient: NodeId,
    pub at: Affine,
    pub read: Read,
}

impl Backflow {
    /// For a gradient that runs over `digits` in row-major order.
    pub fn new(extents: &[Dim], digits: &[Axis], gradient: NodeId, read: Read) -> Self {
        Self {
            extents: extents.to_vec(),
            digits: digits.to_vec(),
            gradient,
            at: position(extents, digits),
            read,
        }
    }

    pub fn of_view(access: &Access, gradient: NodeId) -> Self {
        let read = Read { index: access.index.clone(), bounds: access.bounds.clone() };
        Self::new(&access.extents, &Vec::from_iter(0..access.extents.len()), gradient, read)
    }

    /// Replaces a digit's coordinate by a function of itself.
    fn remap(&mut self, digit: Axis, coordinate: &Affine) {
        let replace = |affine: &Affine| {
            affine.substitute(|other| if other == digit { coordinate.clone() } else { Affine::axis(other) })
        };
        (self.at, self.read) = (replace(&self.at), self.read.map(replace));
    }
}

pub fn position(extents: &[Dim], digits: &[Axis]) -> Affine {
    Affine::row_major(digits.iter().map(|&digit| (digit, &extents[digit])))
}

pub fn size(extents: &[Dim], digits: &[Axis]) -> Dim {
    digits.iter().map(|&digit| &extents[digit]).product()
}

impl Tape<'_> {
    /// Adds a flow to the gradient of `source`, if anything wants that.
    pub(super) fn send_back(&mut self, source: NodeId, flow: impl FnOnce(&mut Self) -> Backflow) {
        if !self.is_wanted[source] {
            return;
        }
        let mut flow = flow(self);
        flow.digits.retain(|&digit| !flow.extents[digit].is_one());
        let (kept, repeats): (Vec<Axis>, Vec<Axis>) =
            flow.digits.iter().partition(|&&digit| flow.read.varies_along(digit));
        if !repeats.is_empty() {
            let rows =
                self.graph.view_over(flow.gradient, &flow.extents, &[&kept[..], &repeats].concat(), &flow.at);
            let sums = self.fold_rows(Reduction::Sum, rows, &size(&flow.extents, &repeats));
            flow = Backflow::new(&flow.extents, &kept, sums, flow.read);
        }
        match self.as_slice(&flow, source) {
            Some(slice) => self.slices.entry(source).or_default().push(slice),
            None => self.accumulate(source, |tape| tape.unread(&flow, source)),
        }
    }

    /// The elements of a flow that has no repeats, where `source` has them, and zeros elsewhere.
    pub(super) fn unread(&mut self, flow: &Backflow, source: NodeId) -> NodeId {
        match self.crop(flow.clone()).and_then(|cropped| self.invert(cropped, &self.graph[source].len)) {
            Some(access) if !access.is_padded() => self.graph.view(flow.gradient, access),
            Some(access) => self.graph.view(flow.gradient, Access { fill: Scalar::Float(0.0), ..access }),
            None => self.scatter_back(flow, source),
        }
    }

    /// Turns the bounds into shorter digits, and makes all strides positive.
    fn crop(&self, mut flow: Backflow) -> Option<Backflow> {
        let facts = &self.graph.facts;
        let least = |a: Dim, b: Dim| match (
            facts.proves_non_negative(&(&b - &a)),
            facts.proves_non_negative(&(&a - &b)),
        ) {
            (false, false) => None,
            (a_is_least, _) => Some(if a_is_least { a } else { b }),
        };
        while let Some(Bound { coordinate, limit }) = flow.read.bounds.pop() {
            let [(digit, stride)] = coordinate.terms() else { return None };
            let start = -least(coordinate.offset.clone(), Dim::ZERO).filter(|_| stride.is_one())?;
            let end = least(limit - &coordinate.offset, flow.extents[*digit].clone())?;
            flow.extents[*digit] = facts.proves_less(&start, &end).then(|| end - &start)?;
            flow.remap(*digit, &Affine::new(start, [(*digit, Dim::ONE)]));
        }
        for (digit, stride) in flow.read.index.terms().to_vec() {
            if !facts.proves_non_negative(&stride) {
                facts.proves_non_negative(&-stride).then_some(())?;
                flow.remap(digit, &Affine::new(&flow.extents[digit] - 1, [(digit, Dim::new(-1))]));
            }
        }
        Some(flow)
    }

    /// Writes a position in the source in the mixed radix of the read's strides, with a last digit for what lies
    /// between them. An element was read if each digit is in range.
    fn invert(&self, flow: Backflow, len: &Dim) -> Option<Access> {
        let read = self.graph.space(&flow.extents);
        let (index, at) = (read.normal(&flow.read.index), read.normal(&flow.at));
        let digits = read.by_stride(&index);
        (digits.len() == read.leaves(&flow.digits).len()).then_some(())?;
        let mut space = Space::new(&self.graph.facts);
        let (mut order, mut bounds, mut result) = (Vec::new(), Vec::new(), Affine::constant(&at.offset));
        let (mut outer, mut offset) = (len.clone(), index.offset.clone());
        let levels =
            digits.iter().map(|&digit| (index.stride(digit), flow.extents[digit].clone(), at.stride(digit)));
        for (stride, extent, step) in levels.chain([(Dim::ONE, Dim::ONE, Dim::ZERO)]) {
            let (radix, (start, rest)) = (outer.div_exact(&stride)?, offset.div_rem(&stride));
            [&start, &rest, &(&radix - &start - &extent)]
                .iter()
                .all(|dim| self.graph.facts.proves_non_negative(dim))
                .then_some(())?;
            order.push(space.add(radix));
            let coordinate = Affine::new(-start, [(order[order.len() - 1], Dim::ONE)]);
            result.add_scaled(&coordinate, &step);
            if !space.proves_within(&coordinate, &extent) {
                bounds.push(Bound { coordinate, limit: extent });
            }
            (outer, offset) = (stride, rest);
        }
        Some(space.padded_access(&order, &result, bounds, Scalar::Float(0.0)))
    }

    fn scatter_back(&mut self, flow: &Backflow, source: NodeId) -> NodeId {
        let count = size(&flow.extents, &flow.digits);
        let index = |tape: &mut Self, affine: &Affine| {
            let access = tape.graph.space(&flow.extents).access(&flow.digits, affine);
            tape.graph.add(Op::Index(access), &[], DType::I64, count.clone())
        };
        let mut operands = [
            self.graph.view_over(flow.gradient, &flow.extents, &flow.digits, &flow.at),
            index(self, &flow.read.index),
        ];
        // What was read from the padding adds nothing, to element 0.
        for Bound { coordinate, limit } in &flow.read.bounds {
            let [least, coordinate, limit] =
                [&Affine::default(), coordinate, &Affine::constant(limit)].map(|affine| index(self, affine));
            let tests =
                [self.apply(Func::Le, &[least, coordinate]), self.apply(Func::Lt, &[coordinate, limit])];
            let inside = self.apply(Func::And, &tests);
            operands = operands.map(|operand| {
                let zero = self.number(operand, 0.0);
                self.apply(Func::Select, &[inside, operand, zero])
            });
        }
        let addressing =
            Addressing { base: Access::splat(count), axes: vec![(self.graph[source].len.clone(), Dim::ONE)] };
        let zeros = self.number(source, 0.0);
        self.add_like(
            source,
            Op::Scatter(addressing, Some(Reduction::Sum)),
            &[zeros, operands[0], operands[1]],
        )
    }
}

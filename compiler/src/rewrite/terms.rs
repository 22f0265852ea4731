//! Building the right-hand side of a rule, one element at a time.

use std::sync::Arc;

use egg::Id;
use einfuse_ir::{Contraction, Fold, Op, Read, fit_digits};
use einfuse_plan::{Affine, Axis, Bound, DType, Dim, Form, Func, Scalar};

use super::egraph::Operation;
use super::matcher::{At, Matcher, Product};

impl Matcher<'_> {
    pub fn add(&mut self, op: Op, args: &[Id], dtype: DType, len: Dim) -> Id {
        self.egraph.add(Operation { op, dtype, len }, args, self.root)
    }

    /// The class that holds an element at each point of `digits`, in row-major order.
    pub fn lay_out(&mut self, at: &At, digits: &[Axis]) -> Id {
        let base = self.base(at);
        let access = self.space.access(digits, &base.index);
        if access.is_identity(&self.egraph.operation(base.class).len) {
            return base.class;
        }
        let len = access.len();
        self.add(Op::View(access), &[base.class], self.dtype(at), len)
    }

    pub fn number(&mut self, dtype: DType, value: f64) -> At {
        let class = self.add(Op::Scalar(Scalar::of(dtype.computed(), value)), &[], dtype, Dim::ONE);
        At { class, index: Affine::default() }
    }

    /// A function of the coordinates, as an `i64`.
    pub fn index(&mut self, value: &Affine) -> At {
        let digits = self.space.by_stride(value);
        let class =
            self.add(Op::Index(self.space.access(&digits, value)), &[], DType::I64, self.space.size(&digits));
        At { class, index: self.space.position(&digits) }
    }

    /// The digits that any of the elements varies along, in the memory order of the one that has most.
    pub fn joint_support(&mut self, elements: &[At]) -> Vec<Axis> {
        let bases: Vec<At> = elements.iter().map(|at| self.base(at)).collect();
        let mut orders: Vec<Vec<Axis>> = bases.iter().map(|base| self.space.by_stride(&base.index)).collect();
        orders.sort_by_key(|order| std::cmp::Reverse(order.len()));
        let mut digits = Vec::new();
        for digit in orders.into_iter().flatten() {
            if !digits.contains(&digit) {
                digits.push(digit);
            }
        }
        digits
    }

    pub fn apply(&mut self, func: Func, args: &[At]) -> At {
        let digits = self.joint_support(args);
        let classes: Vec<Id> = args.iter().map(|arg| self.lay_out(arg, &digits)).collect();
        let dtype = func.result_type(self.dtype(&args[args.len() - 1]));
        let class = self.add(Op::Map(func), &classes, dtype, self.space.size(&digits));
        At { class, index: self.space.position(&digits) }
    }

    pub fn convert(&mut self, at: &At, dtype: DType) -> At {
        if self.dtype(at) == dtype {
            at.clone()
        } else {
            self.apply(Func::Cast(dtype), std::slice::from_ref(at))
        }
    }

    /// `func(a, b)` in the type of `a`.
    pub fn combine(&mut self, func: Func, a: &At, b: &At) -> At {
        let b = self.convert(b, self.dtype(a));
        self.apply(func, &[a.clone(), b])
    }

    /// The fold of an element over `digits`.
    pub fn fold(&mut self, fold: Fold, element: &At, digits: &[Axis]) -> At {
        let mut rows = self.joint_support(std::slice::from_ref(element));
        let columns = self.space.leaves(digits);
        if columns.is_empty() {
            return element.clone();
        }
        rows.retain(|digit| !columns.contains(digit));
        let arg = self.lay_out(element, &[&rows[..], &columns].concat());
        let op = Op::Reduce(fold, self.space.size(&columns));
        let class = self.add(op, &[arg], self.dtype(element), self.space.size(&rows));
        At { class, index: self.space.position(&rows) }
    }

    /// A contraction whose result lies in the order of `outer`, which holds all its digits that are not summed.
    pub fn contract(&mut self, outer: &[Axis], product: &Product, form: Form) -> At {
        let operands = product.operands.each_ref().map(|operand| self.base(operand));
        let mut reads = operands.each_ref().map(|operand| Read::new(self.space.normal(&operand.index)));
        let mut kept = self.space.leaves(outer);
        kept.retain(|&digit| reads.iter().any(|read| read.varies_along(digit)));
        let [a, b] = &mut reads;
        let digits = self.space.compact([&kept, &product.summed], &mut [&mut a.index, &mut b.index], true);
        let contraction = Contraction { kept: digits.roles[0].len(), extents: digits.extents, reads, form };
        let (dtype, len) = (self.dtype(&operands[0]), self.space.size(&kept));
        let class =
            self.add(Op::Contract(Arc::new(contraction)), &operands.map(|operand| operand.class), dtype, len);
        At { class, index: self.space.position(&kept) }
    }

    /// The `n`th piece as one element that varies along `digit`, if the pieces are evenly spaced in one class.
    pub fn as_slices(&mut self, pieces: &[At], digit: Axis) -> Option<At> {
        let bases: Vec<At> = pieces.iter().map(|piece| self.base(piece)).collect();
        let indices: Vec<Affine> = bases.iter().map(|base| self.space.normal(&base.index)).collect();
        let alike = |n: usize| bases[n].class == bases[0].class && indices[n].terms() == indices[0].terms();
        (1..pieces.len()).all(alike).then_some(())?;
        let offsets = fit_digits(pieces.len(), |n| &indices[n].offset - &indices[0].offset)?;
        let (offset, _) = self.space.pull(&Affine::axis(digit), &offsets)?;
        Some(At { class: bases[0].class, index: offset + &indices[0] })
    }

    /// As [`as_slices`](Self::as_slices), for shifts of one class that were each padded with zeros by themselves.
    pub fn as_padded_slices(&mut self, pieces: &[At], digit: Axis) -> Option<At> {
        pieces.iter().for_each(|piece| drop(self.unpadded(piece)));
        let (classes, reads): (Vec<Id>, Vec<Read>) = pieces.iter().map(|piece| self.unpadded(piece)).unzip();
        (1..pieces.len())
            .all(|n| classes[n] == classes[0] && reads[n].index.terms() == reads[0].index.terms())
            .then_some(())?;
        let offsets = fit_digits(pieces.len(), |n| &reads[n].index.offset - &reads[0].index.offset)?;
        let (shift, _) = self.space.pull(&Affine::axis(digit), &offsets)?;
        let shift = self.space.normal(&shift);

        let mut bounds: Vec<Bound> = Vec::new();
        let is_like =
            |a: &Bound, b: &Bound| a.limit == b.limit && a.coordinate.terms() == b.coordinate.terms();
        let mut stated: Vec<(usize, &Bound)> = Vec::new();
        for (n, bound) in
            reads.iter().enumerate().flat_map(|(n, read)| read.bounds.iter().map(move |bound| (n, bound)))
        {
            if !stated.iter().any(|(_, other)| is_like(bound, other)) {
                stated.push((n, bound));
            }
        }
        let taps = self.space.leaves(&[digit]);
        let at_piece = |affine: &Affine, n: usize| {
            let position = self.space.position(&taps);
            let coordinate =
                |tap: Axis| n as i64 / position.stride(tap).generous() % self.space.extent(tap).generous();
            affine.substitute(|d| {
                if taps.contains(&d) { Affine::constant(coordinate(d)) } else { Affine::axis(d) }
            })
        };
        for (first, bound) in stated {
            // A piece drops a bound that cannot fail, so each choice of taps that might move this one is tried.
            let (axis, step) = bound.coordinate.terms().first()?;
            let pitch = reads[0].index.stride(*axis).div_exact(step)?;
            let mut candidates = (0..1_u32 << taps.len().min(4)).filter_map(|chosen| {
                let moving = taps.iter().enumerate().filter(|(n, _)| chosen >> n & 1 == 1);
                let steps = moving.map(|(_, &tap)| Some((tap, shift.stride(tap).div_exact(&pitch)?)));
                let moves = Affine::new(0, steps.collect::<Option<Vec<_>>>()?);
                Some(bound.coordinate.clone() - &at_piece(&moves, first) + &moves)
            });
            let coordinate = candidates.find(|coordinate| {
                reads.iter().enumerate().all(|(n, read)| {
                    let mut own = read.bounds.iter().filter(|other| is_like(bound, other)).peekable();
                    let here = at_piece(coordinate, n);
                    if own.peek().is_some() {
                        own.all(|own| own.coordinate == here)
                    } else {
                        self.space.proves_within(&here, &bound.limit)
                    }
                })
            })?;
            bounds.push(Bound { coordinate, limit: bound.limit.clone() });
        }
        let read = Read { index: shift + &reads[0].index, bounds };
        let mut digits = self.joint_support(pieces);
        digits.extend(taps);
        let access = self.space.padded_access(
            &digits,
            &read.index,
            read.bounds,
            Scalar::of(self.dtype(&pieces[0]), 0.0),
        );
        let class =
            self.add(Op::View(access), &classes[..1], self.dtype(&pieces[0]), self.space.size(&digits));
        Some(At { class, index: self.space.position(&digits) })
    }

    /// The `n`th piece as one element that varies along `digit`.
    pub fn stack(&mut self, pieces: &[At], digit: Axis) -> At {
        self.as_slices(pieces, digit).or_else(|| self.as_padded_slices(pieces, digit)).unwrap_or_else(|| {
            let digits = self.joint_support(pieces);
            let args: Vec<Id> = pieces.iter().map(|piece| self.lay_out(piece, &digits)).collect();
            let all = [&[digit], &digits[..]].concat();
            let class = self.add(Op::Concat(Dim::ONE), &args, self.dtype(&pieces[0]), self.space.size(&all));
            At { class, index: self.space.position(&all) }
        })
    }
}

//! Puts a streamed fold together, for the passes that make or change one.

use std::cmp::Reverse;

use einfuse_ir::{Access, Attention, Graph, NodeId, Part, ScoreOp, Space};
use einfuse_plan::{Affine, Axis, DType, Dim, Func, Scalar};

/// A kernel keeps a depth or a width of up to this in registers.
pub const NARROW: i64 = 256;

/// A fold and its operands, which are nodes or e-classes. Equal operations of its code are one.
#[derive(Clone)]
pub struct Draft<N> {
    pub fold: Attention,
    pub args: Vec<N>,
}

impl<N: Copy + Eq> Draft<N> {
    pub fn new(fold: &Attention, args: &[N]) -> Self {
        Self { fold: fold.clone(), args: args.to_vec() }
    }

    /// The fold with no code, and no operands but its matrices.
    pub fn bare(fold: &Attention, args: &[N]) -> Self {
        let (reads, args) = (fold.reads[..fold.matrices()].to_vec(), args[..fold.matrices()].to_vec());
        Self { fold: Attention { reads, code: Vec::new(), sums: Vec::new(), ..fold.clone() }, args }
    }

    pub fn push(&mut self, op: ScoreOp, dtype: DType) -> usize {
        let (code, entry) = (&mut self.fold.code, (op, dtype));
        code.iter().position(|other| *other == entry).unwrap_or_else(|| {
            code.push(entry);
            code.len() - 1
        })
    }

    pub fn apply(&mut self, func: Func, args: &[usize]) -> usize {
        let dtype = self.fold.code[args[args.len() - 1]].1;
        // A 16-bit value is held as an `f32` already.
        if func == Func::Cast(DType::F32) && dtype.is_half() {
            return args[0];
        }
        self.push(ScoreOp::Apply(func, args.into()), func.result_type(dtype))
    }

    pub fn number(&mut self, dtype: DType, value: f64) -> usize {
        self.push(ScoreOp::Number(Scalar::of(dtype.computed(), value)), dtype)
    }

    /// Adds an operand, and gives its position.
    pub fn add_operand(&mut self, node: N, read: Affine) -> usize {
        self.args.push(node);
        self.fold.reads.push(read);
        self.args.len() - 1
    }

    /// The operation that reads `node` at `read`.
    pub fn read(&mut self, node: N, read: Affine, dtype: DType) -> usize {
        let is_same = |(op, _): &(ScoreOp, DType)| matches!(*op, ScoreOp::Operand(n) if self.args[n] == node && self.fold.reads[n] == read);
        self.fold.code.iter().position(is_same).unwrap_or_else(|| {
            let position = self.add_operand(node, read);
            self.push(ScoreOp::Operand(position), dtype)
        })
    }

    /// Copies code that has no lookups, and gives the new position of each operation. `operand` stands in for each read.
    pub fn import(
        &mut self,
        code: &[(ScoreOp, DType)],
        mut operand: impl FnMut(&mut Self, usize, DType) -> usize,
    ) -> Vec<usize> {
        let mut moved: Vec<usize> = Vec::with_capacity(code.len());
        for (op, dtype) in code {
            moved.push(match op {
                ScoreOp::Operand(n) => operand(self, *n, *dtype),
                ScoreOp::Apply(func, args) => {
                    self.apply(*func, &args.iter().map(|&arg| moved[arg]).collect::<Vec<_>>())
                }
                ScoreOp::Product | ScoreOp::Number(_) => self.push(op.clone(), *dtype),
                ScoreOp::Lookup(..) => unreachable!("lookups are absorbed last"),
            });
        }
        moved
    }

    /// Moves the fold from the digits of `space` to its own, and gives each its role from which operands vary along it.
    /// The output runs over `kept`, and `row` varies along those of them that are not width.
    pub fn assign_roles(&mut self, space: &Space, [kept, keys, depth]: [&[Axis]; 3], mut row: Affine) {
        let fold = &mut self.fold;
        let mut affines: Vec<_> = fold.reads.iter_mut().chain([&mut row]).collect();
        let digits = space.compact([kept, keys, depth], &mut affines, true);
        let [kept, keys, depth] = digits.roles;
        let (rows, width): (Vec<Axis>, Vec<Axis>) = kept.iter().partition(|&&digit| row.varies_along(digit));
        let of_keys = &fold.reads[1..fold.matrices()];
        (fold.batch, fold.queries) =
            rows.iter().partition(|&&digit| of_keys.iter().any(|read| read.varies_along(digit)));
        (fold.extents, fold.width, fold.keys, fold.depth) = (digits.extents, width, keys, depth);
    }
}

/// A fold with the code of another, of the same product, beside its own.
pub struct Overlay {
    /// Its score and its sums are yet to be set.
    pub draft: Draft<NodeId>,
    /// Where each operation of the host's code, and of the guest's, has gone.
    pub moved: [Vec<usize>; 2],
    /// The host's rows in the guest's order.
    pub guest_rows: Access,
}

impl Overlay {
    /// `None` unless the two have the same queries and keys.
    pub fn of(graph: &Graph, host: &Draft<NodeId>, guest: &Draft<NodeId>) -> Option<Self> {
        let (own, other) = (&host.fold, &guest.fold);
        (host.args[..2] == guest.args[..2]).then_some(())?;
        let mut space = graph.space(&own.extents);
        let coordinates = align(&mut space, own, other)?;
        let on_host = |affine: &Affine| space.normal(&affine.substitute(|digit| coordinates[digit].clone()));
        (0..2).all(|n| space.equal(&own.reads[n], &on_host(&other.reads[n]))).then_some(())?;

        let mut draft = Draft::bare(own, &host.args);
        let moved = [
            draft.import(&own.code, |draft, n, dtype| {
                draft.read(host.args[n], space.normal(&own.reads[n]), dtype)
            }),
            draft.import(&other.code, |draft, n, dtype| {
                draft.read(guest.args[n], on_host(&other.reads[n]), dtype)
            }),
        ];
        let (row, rows) = (space.position(&own.digits_of(Part::RowMax)), other.digits_of(Part::RowMax));
        let of_guest = Affine::row_major(rows.iter().map(|&digit| (digit, &other.extents[digit])));
        let guest_rows = space.access(&space.as_permutation(&on_host(&of_guest), &other.size(&rows))?, &row);
        draft.assign_roles(&space, [&own.digits_of(Part::Output), &own.keys, &own.depth], row);
        Some(Self { draft, moved, guest_rows })
    }
}

/// Each of the guest's digits as a function of the host's, if their roles have the same sizes.
fn align(space: &mut Space, host: &Attention, guest: &Attention) -> Option<Vec<Affine>> {
    // Two folds may lay their rows out differently, but not the queries and keys that those come from.
    let roles = |fold: &Attention| {
        let mut rows = fold.digits_of(Part::RowMax);
        rows.sort_by_key(|&digit| Reverse([0, 1].map(|n| fold.reads[n].stride(digit).generous())));
        [rows, fold.keys.clone(), fold.depth.clone()]
    };
    let mut coordinates = vec![Affine::default(); guest.extents.len()];
    for (own, other) in roles(host).into_iter().zip(roles(guest)) {
        (host.size(&own) == guest.size(&other)).then_some(())?;
        let extents: Vec<Dim> = other.iter().map(|&digit| guest.extents[digit].clone()).collect();
        let split = space.split(&space.position(&own), &extents)?;
        other.into_iter().zip(split).for_each(|(digit, coordinate)| coordinates[digit] = coordinate);
    }
    Some(coordinates)
}

/// Whether an operand of this length is a table that the fold reads in overlapping runs, as at `query − key`.
pub fn reads_overlap(fold: &Attention, operand: usize, len: &Dim) -> bool {
    let touched = fold.size(&fold.reads[operand].axes().collect::<Vec<_>>());
    fold.sides_of(operand) == [true; 2] && len.generous() < touched.generous()
}

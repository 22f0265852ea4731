//! The axis that is cut into blocks, and the temporaries that the steps of a block share.

use einfuse_plan::{
    Affine, Attention, Axis, Buffer, BufferId, DType, Dim, Form, Func, Kernel, Matmul, Op, Operand, Place,
    Plan, Program, Reg, Scalar, Sizes, Step, Store,
};

use crate::steps::without_steps;

/// Blocks start at multiples of this, and so keep the alignment of whatever they cut.
pub(super) const GRANULE: i64 = 128;

/// The named dimensions of a block's steps: its first granule, how many granules it has, and how many blocks come
/// before and after it. The others are the number of blocks, and of the positions after the last whole granule.
pub(super) const FIRST: &str = "block's first";
pub(super) const LENGTH: &str = "block's length";
pub(super) const EARLIER: &str = "earlier blocks";
pub(super) const LATER: &str = "later blocks";
pub(super) const COUNT: &str = "all blocks";
pub(super) const REST: &str = "after the granules";

pub(super) struct Cut {
    pub axis: Axis,
    /// The fold's, and then that of one more axis, which counts the blocks.
    extents: Vec<Dim>,
    /// Has no steps. Its buffers are the real plan's, and then the temporaries.
    pub scope: Plan,
    first_own: BufferId,
    /// Of the temporaries that have an element for each score of a block.
    block_bytes: Dim,
}

impl Cut {
    /// The gradient of the side that is not cut is summed over the blocks, and so should be the smaller. The keys are
    /// cut, unless in a gradient the queries are known to be more.
    pub fn new(plan: &Plan, step: &Step) -> Option<Self> {
        let fold = step.kernel.attention()?;
        let [queries, keys] = [&fold.queries, &fold.keys].map(|side| step.extent(side).as_const());
        let has_more_queries = queries.zip(keys).is_some_and(|(queries, keys)| queries > keys);
        let side = if has_more_queries && matches!(step.kernel, Kernel::AttentionGrad(_)) {
            &fold.queries
        } else {
            &fold.keys
        };
        Some(Self {
            axis: side.iter().copied().max_by_key(|&axis| step.extents[axis].generous())?,
            extents: step.extents.iter().cloned().chain([Dim::named(COUNT.into())]).collect(),
            scope: Plan { dims: plan.dims.clone(), ..without_steps(plan.target, plan.buffers.clone()) },
            first_own: plan.buffers.len(),
            block_bytes: Dim::ZERO,
        })
    }

    pub fn extent(&self) -> &Dim {
        &self.extents[self.axis]
    }

    /// The axis along which the results of the blocks are merged.
    pub fn across_blocks(&self) -> Axis {
        self.extents.len() - 1
    }

    /// The step of a kernel, for a block of so many positions.
    pub fn step(&self, kernel: &Kernel, length: &Dim) -> Step {
        let mut extents = self.extents.clone();
        extents[self.axis] = length.clone();
        Step { extents, kernel: kernel.clone(), sources: Vec::new() }
    }

    fn shift(&self, affine: &mut Affine) {
        affine.offset = &affine.offset + &(affine.stride(self.axis) * Dim::named(FIRST.into()) * GRANULE);
    }

    /// A fold as seen from the start of a block.
    pub fn shifted(&self, kernel: &Kernel) -> Kernel {
        let mut kernel = kernel.clone();
        kernel.affines_mut().into_iter().for_each(|affine| self.shift(affine));
        let band = kernel.attention_mut().into_iter().flat_map(|fold| &mut fold.band);
        band.flat_map(|band| band.first.iter_mut().chain(&mut band.last)).for_each(|end| self.shift(end));
        kernel
    }

    fn row_major(&self, axes: &[Axis]) -> Affine {
        Affine::row_major(axes.iter().map(|&axis| (axis, &self.extents[axis])))
    }

    /// A key's position among all the keys.
    pub fn key(&self, fold: &Attention) -> Affine {
        let mut position = self.row_major(&fold.keys);
        self.shift(&mut position);
        position
    }

    /// A temporary that is row-major along some axes.
    pub fn temporary(&mut self, dtype: DType, axes: &[Axis]) -> Operand {
        self.laid_out(dtype, &axes.iter().map(|&axis| (axis, self.extents[axis].clone())).collect::<Vec<_>>())
    }

    fn laid_out(&mut self, dtype: DType, axes: &[(Axis, Dim)]) -> Operand {
        let len = axes.iter().map(|(_, extent)| extent).product();
        self.scope.buffers.push(Buffer { name: "block".into(), dtype, len, place: Place::Arena });
        let index = Affine::row_major(axes.iter().map(|(axis, extent)| (*axis, extent)));
        Operand::new(self.scope.buffers.len() - 1, index)
    }

    /// Stores a value at each score of a block, in aligned rows.
    pub fn keep(&mut self, fold: &Attention, program: &mut Program, value: Reg, dtype: DType) -> Operand {
        let room = |&axis: &Axis| match self.extents[axis].as_const() {
            _ if axis == self.axis => (axis, Dim::named(LENGTH.into()) * GRANULE),
            Some(extent) if fold.keys.last() == Some(&axis) => (axis, Dim::new((extent + 7) / 8 * 8)),
            _ => (axis, self.extents[axis].clone()),
        };
        let axes: Vec<_> = fold.batch.iter().chain(&fold.queries).chain(&fold.keys).map(room).collect();
        let kept = self.laid_out(dtype, &axes);
        self.block_bytes = &self.block_bytes + &(&self.scope.buffers[kept.buffer].len * dtype.size() as i64);
        store(program, value, &kept);
        kept
    }

    /// Stores a block's part of a result for each of `rows`, none of which is cut, and loads it in `merge`.
    pub fn pass_on(&mut self, rows: &[Axis], program: &mut Program, value: Reg, merge: &mut Program) -> Reg {
        let (dtype, blocks) = (program.insts[value].dtype, self.across_blocks());
        let parts = self.temporary(dtype, &[&[blocks], rows].concat());
        let own = |axis| {
            if axis == blocks { Affine::constant(Dim::named(EARLIER.into())) } else { Affine::axis(axis) }
        };
        store(program, value, &Operand::new(parts.buffer, parts.index.substitute(own)));
        merge.push(dtype, Op::load(dtype, parts))
    }

    pub fn bytes_of_a_granule(&self, sizes: &Sizes) -> i64 {
        self.block_bytes.eval_with(|name| sizes.get(name).unwrap_or(1))
    }

    /// Each temporary, with its bytes.
    pub fn temporaries(&self, sizes: &Sizes) -> impl Iterator<Item = (BufferId, usize)> {
        let own = self.scope.buffers.iter().enumerate().skip(self.first_own);
        own.map(|(id, buffer)| (id, buffer.bytes(sizes)))
    }

    /// Adds one of a fold's programs to another, and gives a value of it, or `outside` where the band hides the key.
    pub fn inline(
        &self,
        fold: &Attention,
        into: &mut Program,
        product: Reg,
        (program, value): (&Program, Reg),
        outside: f64,
    ) -> Reg {
        let mut moved = Vec::new();
        for inst in &program.insts[..=value] {
            let mut op = inst.op.clone();
            op.args_mut().into_iter().for_each(|arg| *arg = moved[*arg]);
            moved.push(if op == Op::Product { product } else { into.push(inst.dtype, op) });
        }
        let Some(band) = &fold.band else { return moved[value] };
        let before = band.first.iter().map(|first| first.clone() - &self.key(fold));
        let excesses = before.chain(band.last.iter().map(|last| self.key(fold) - last));
        excesses.fold(moved[value], |value, excess| {
            let excess = into.push(DType::I64, Op::Index(excess));
            let (zero, outside) = (like(into, excess, 0.0), like(into, value, outside));
            let is_inside = into.apply(Func::Le, &[excess, zero]);
            into.apply(Func::Select, &[is_inside, value, outside])
        })
    }
}

/// A program with its last value.
pub(super) fn last(program: &Program) -> (&Program, Reg) {
    (program, program.insts.len() - 1)
}

/// A constant of the same type as a value.
pub(super) fn like(program: &mut Program, value: Reg, number: f64) -> Reg {
    let dtype = program.insts[value].dtype;
    program.push(dtype, Op::Const(Scalar::of(dtype, number)))
}

pub(super) fn store(program: &mut Program, value: Reg, to: &Operand) {
    program.stores.push(Store::new(value, to.buffer, to.index.clone()));
}

/// A product in a fold's arithmetic and on its batch. The roles are the rows, columns and depth.
pub(super) fn product(
    fold: &Attention,
    roles: [&[Axis]; 3],
    [a, b]: [&Operand; 2],
    epilogue: Program,
) -> Kernel {
    let ([rows, columns, depth], [a, b]) = (roles.map(Vec::from), [a, b].map(Operand::clone));
    let (batch, math) = (fold.batch.clone(), fold.math);
    Kernel::Matmul(Box::new(Matmul {
        batch,
        rows,
        columns,
        depth,
        a,
        b,
        paired: None,
        groups: None,
        math,
        epilogue,
        form: Form::Plain,
    }))
}

/// The product of a block's queries and keys.
pub(super) fn scores(fold: &Attention, epilogue: Program) -> Kernel {
    product(fold, [&fold.queries, &fold.keys, &fold.depth], [&fold.q, &fold.k], epilogue)
}

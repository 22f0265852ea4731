//! Scalar programs: pointwise work, row kernels, score modifiers and epilogues are all this one type.

use smallvec::SmallVec;

use crate::{Affine, Axis, Bound, BufferId, DType, Dim, Func, Matmul, Reduction, Scalar};

/// The position in [`Program::insts`] of the instruction that makes a value.
pub type Reg = usize;

/// A buffer as seen from a step's axes.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Operand {
    pub buffer: BufferId,
    pub index: Affine,
    /// Where one of these fails, `index` means nothing and memory must not be touched.
    pub bounds: Vec<Bound>,
}

impl Operand {
    pub fn new(buffer: BufferId, index: Affine) -> Self {
        Self { buffer, index, bounds: Vec::new() }
    }

    pub fn affines(&self) -> impl Iterator<Item = &Affine> {
        std::iter::once(&self.index).chain(self.bounds.iter().map(|bound| &bound.coordinate))
    }

    pub fn affines_mut(&mut self) -> impl Iterator<Item = &mut Affine> {
        std::iter::once(&mut self.index).chain(self.bounds.iter_mut().map(|bound| &mut bound.coordinate))
    }

    pub fn varies_along(&self, axis: Axis) -> bool {
        self.affines().any(|affine| affine.varies_along(axis))
    }
}

/// A part of an address that is known only at run time: `position · stride`.
///
/// A position in `-extent..0` counts from the end. One outside `-extent..extent` touches no memory, and makes
/// the run fail.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Lookup {
    /// An `i64`.
    pub position: Reg,
    pub extent: Dim,
    pub stride: Dim,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Op {
    Const(Scalar),
    /// An `i64` made from coordinates and dimensions.
    Index(Affine),
    /// An element of a buffer, widened to its computed type, or `fill` where a bound fails. A load has bounds
    /// or lookups, never both.
    Load {
        from: Operand,
        lookups: Vec<Lookup>,
        fill: Scalar,
    },
    Apply(Func, SmallVec<[Reg; 3]>),
    /// The accumulator: the product in an epilogue, or `q·k` in a score modifier.
    Product,
    /// In an epilogue, the sum for [`Matmul::paired`].
    PairedProduct,
    /// The fold of a value over the columns of a [`Loop`](crate::Loop).
    Reduce(Reduction, Reg),
    /// `Σ exp(x − max)` over the columns, where `max` is always `Reduce(Max, x)`, so the two can be found in
    /// one online pass. It is 0 if `max` is −∞, 1 if it is +∞, and NaN if it is NaN.
    SumExp {
        x: Reg,
        max: Reg,
    },
}

impl Op {
    /// Loads an element of a `dtype`, or 0 outside the operand's bounds.
    pub fn load(dtype: DType, from: Operand) -> Self {
        Self::Load { from, lookups: Vec::new(), fill: Scalar::of(dtype.computed(), 0.0) }
    }

    /// The values that this reads.
    pub fn args(&self) -> SmallVec<[Reg; 3]> {
        match self {
            Self::Const(_) | Self::Index(_) | Self::Product | Self::PairedProduct => SmallVec::new(),
            Self::Load { lookups, .. } => lookups.iter().map(|lookup| lookup.position).collect(),
            Self::Apply(_, args) => args.clone(),
            Self::Reduce(_, x) => [*x].into_iter().collect(),
            Self::SumExp { x, max } => [*x, *max].into_iter().collect(),
        }
    }

    pub fn args_mut(&mut self) -> Vec<&mut Reg> {
        match self {
            Self::Const(_) | Self::Index(_) | Self::Product | Self::PairedProduct => Vec::new(),
            Self::Load { lookups, .. } => lookups.iter_mut().map(|lookup| &mut lookup.position).collect(),
            Self::Apply(_, args) => args.iter_mut().collect(),
            Self::Reduce(_, x) => vec![x],
            Self::SumExp { x, max } => vec![x, max],
        }
    }

    pub fn is_reduction(&self) -> bool {
        matches!(self, Self::Reduce(..) | Self::SumExp { .. })
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Inst {
    pub op: Op,
    /// Always a [computed](DType::computed) type.
    pub dtype: DType,
}

/// Writes a value at every point of the step's axes, rounding it if the buffer holds 16-bit floats.
///
/// In a [`Loop`](crate::Loop) with columns, a store whose index does not vary along them writes a per-row
/// value, once a row. Apart from that, only a store with lookups (a scatter) can meet one address twice.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Store {
    pub value: Reg,
    pub buffer: BufferId,
    pub index: Affine,
    /// Where one of these fails, nothing is written. Found only in a product's epilogue for a GPU.
    pub bounds: Vec<Bound>,
    /// Found in a loop without columns, and in a product's epilogue for a GPU if the plan is not deterministic.
    pub lookups: Vec<Lookup>,
    /// Folds the value into what the buffer holds, instead of replacing it. Found only with lookups.
    pub combine: Option<Reduction>,
}

impl Store {
    pub fn new(value: Reg, buffer: BufferId, index: Affine) -> Self {
        Self { value, buffer, index, bounds: Vec::new(), lookups: Vec::new(), combine: None }
    }

    pub fn affines_mut(&mut self) -> impl Iterator<Item = &mut Affine> {
        std::iter::once(&mut self.index).chain(self.bounds.iter_mut().map(|bound| &mut bound.coordinate))
    }

    /// For a total: whether it keeps one sum for each row, rather than for each of these columns.
    pub fn is_per_row(&self, columns: &[Axis]) -> bool {
        !columns.is_empty() && !columns.iter().any(|&axis| self.index.varies_along(axis))
    }
}

/// Straight-line code, run at each point of a step's axes. It never loads from a buffer that it stores to.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Program {
    /// Each instruction reads only earlier ones.
    pub insts: Vec<Inst>,
    pub stores: Vec<Store>,
    /// Each stores the sum of an `f32` over all the rows, for each column, as a bias's gradient is. A product's may
    /// instead be over all the columns, for each row, as a norm's statistic is. The terms are added in a fixed order.
    /// None has bounds or lookups.
    pub totals: Vec<Store>,
}

impl Program {
    pub fn push(&mut self, dtype: DType, op: Op) -> Reg {
        self.insts.push(Inst { op, dtype });
        self.insts.len() - 1
    }

    pub fn apply(&mut self, func: Func, args: &[Reg]) -> Reg {
        let dtype = func.result_type(self.insts[args[args.len() - 1]].dtype);
        self.push(dtype, Op::Apply(func, args.into()))
    }

    /// The epilogue that stores the accumulator, multiplied by `factor` if there is one.
    pub fn store_product(dtype: DType, factor: Option<Scalar>, to: &Operand) -> Self {
        let mut program = Self::default();
        let mut value = program.push(dtype, Op::Product);
        if let Some(factor) = factor {
            let factor = program.push(dtype, Op::Const(factor));
            value = program.apply(Func::Mul, &[value, factor]);
        }
        program.stores.push(Store::new(value, to.buffer, to.index.clone()));
        program
    }

    /// Continues this program with an epilogue, whose accumulator is `product`.
    pub fn append_epilogue(&mut self, epilogue: &Program, product: Reg) {
        let mut moved = Vec::new();
        for inst in &epilogue.insts {
            let mut op = inst.op.clone();
            op.args_mut().into_iter().for_each(|arg| *arg = moved[*arg]);
            moved.push(if op == Op::Product { product } else { self.push(inst.dtype, op) });
        }
        let stores = epilogue.stores.iter().map(|store| Store { value: moved[store.value], ..store.clone() });
        self.stores.extend(stores);
    }

    /// `x` and `c`, if the value is `func(x, c)` for a constant `c`, or `func(c, x)` where that is the same.
    pub fn with_constant(&self, func: Func, value: Reg) -> Option<(Reg, Scalar)> {
        let args = match &self.insts[value].op {
            Op::Apply(own, args) if *own == func => args,
            _ => return None,
        };
        let commutes = matches!(func, Func::Add | Func::Mul | Func::Max | Func::Min);
        (usize::from(!commutes)..2).rev().find_map(|side| match self.insts[args[side]].op {
            Op::Const(constant) => Some((args[1 - side], constant)),
            _ => None,
        })
    }

    /// Looks through casts that change nothing, for a value that will be rounded to `dtype`.
    pub fn unrounded(&self, value: Reg, dtype: DType) -> Reg {
        match &self.insts[value].op {
            Op::Apply(Func::Cast(to), args)
                if [dtype, DType::F32].contains(to) && self.insts[args[0]].dtype == DType::F32 =>
            {
                self.unrounded(args[0], dtype)
            }
            _ => value,
        }
    }

    /// For each value, whether it changes along any of `axes`. The accumulator is taken to, and a reduction
    /// is taken not to, so for a loop pass its columns.
    pub fn varies_along(&self, axes: &[Axis]) -> Vec<bool> {
        let mut varies = Vec::with_capacity(self.insts.len());
        for Inst { op, .. } in &self.insts {
            let directly = match op {
                Op::Index(index) => axes.iter().any(|&axis| index.varies_along(axis)),
                Op::Load { from, .. } => axes.iter().any(|&axis| from.varies_along(axis)),
                _ => matches!(op, Op::Product | Op::PairedProduct),
            };
            varies.push(!op.is_reduction() && (directly || op.args().iter().any(|&arg| varies[arg])));
        }
        varies
    }

    /// The stores and the totals.
    pub fn writes(&self) -> impl Iterator<Item = &Store> {
        self.stores.iter().chain(&self.totals)
    }

    pub fn loads(&self) -> impl Iterator<Item = &Operand> {
        self.insts.iter().filter_map(|inst| match &inst.op {
            Op::Load { from, .. } => Some(from),
            _ => None,
        })
    }

    pub(crate) fn buffers_mut(&mut self) -> impl Iterator<Item = &mut BufferId> {
        let loaded = self.insts.iter_mut().filter_map(|inst| match &mut inst.op {
            Op::Load { from, .. } => Some(&mut from.buffer),
            _ => None,
        });
        loaded.chain(self.stores.iter_mut().chain(&mut self.totals).map(|store| &mut store.buffer))
    }

    /// Every function of the axes in the program.
    pub fn affines_mut(&mut self) -> Vec<&mut Affine> {
        let stores = self.stores.iter_mut().chain(&mut self.totals);
        let mut affines: Vec<_> = stores.flat_map(Store::affines_mut).collect();
        for inst in &mut self.insts {
            match &mut inst.op {
                Op::Index(index) => affines.push(index),
                Op::Load { from, .. } => affines.extend(from.affines_mut()),
                _ => {}
            }
        }
        affines
    }
}

impl Matmul {
    /// The program of a [`Loop`](crate::Loop) over the depth that does the same work, with `b` as its B.
    pub fn dot_program(&self, b: &Operand) -> Program {
        let (mut program, dtype) = (Program::default(), self.math.accumulator());
        let [of_a, of_b] = self.math.operands();
        let factors = [(&self.a, of_a), (b, of_b)].map(|(from, own)| {
            let factor = program.push(own, Op::load(own, from.clone()));
            if own == dtype { factor } else { program.apply(Func::Cast(dtype), &[factor]) }
        });
        let mut product = program.apply(Func::Mul, &factors);
        if !self.depth.is_empty() {
            product = program.push(dtype, Op::Reduce(Reduction::Sum, product));
        }
        program.append_epilogue(&self.epilogue, product);
        program
    }
}

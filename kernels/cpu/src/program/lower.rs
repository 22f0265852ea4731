//! Turns a program into kernel calls.

use std::marker::PhantomData;
use std::sync::Arc;

use einfuse_plan::{
    Affine, Buffer, DType, Func, Inst, Lookup, Op, Operand, Program, Reduction, Reg, Scalar, Store, Tensor,
};
use rustc_hash::FxHashMap;

use super::fold::{self, Direction};
use super::kernel::{Kernel, held};
use super::{Action, Code, Combine, Function, Node, Site, Value, convert, pointwise, schedule};
use crate::simd::{Isa, Vector, dispatch};
use crate::view::copier;

/// What running the code on a tile achieves.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Ending {
    /// The stores are made. A tile holds all that a reduction runs over.
    Stores,
    /// The stores are made after several passes over the tiles of long rows.
    StoresAfterPasses,
    /// The last value replaces the product.
    Yields,
}

pub(crate) fn lower(program: &Program, buffers: &[Buffer], isa: Isa, ending: Ending) -> Arc<Code> {
    lower_keeping(program, &[], buffers, isa, ending)
}

/// Code that also leaves each of some values in a [tile of its own](super::Routine::kept).
pub(crate) fn lower_keeping(
    program: &Program,
    kept: &[Reg],
    buffers: &[Buffer],
    isa: Isa,
    ending: Ending,
) -> Arc<Code> {
    let kernels = dispatch!(isa, V => &Kernels::<V>(PhantomData) as &dyn KernelSet);
    let code = Code {
        nodes: Vec::new(),
        passes: Vec::new(),
        slots: 0,
        sites: Vec::new(),
        indices: Vec::new(),
        totals: program.totals.len(),
        kept: kept.len(),
    };
    let mut lowering = Lowering {
        program,
        buffers,
        isa,
        kernels,
        ending,
        code,
        values: Vec::new(),
        known: FxHashMap::default(),
    };
    // For each value, how many passes must end before it is known.
    let mut levels: Vec<usize> = Vec::new();
    for inst in &program.insts {
        let level = match inst.op {
            Op::SumExp { x, .. } => levels[x],
            _ => inst.op.args().iter().map(|&arg| levels[arg]).max().unwrap_or(0),
        };
        let value = lowering.inst(inst, level);
        for (number, _) in kept.iter().enumerate().filter(|kept| *kept.1 == levels.len()) {
            lowering.push(Action::Keep { number }, &[value], lowering.code.nodes[value].dtype);
        }
        lowering.values.push(value);
        levels.push(level + usize::from(inst.op.is_reduction()));
    }
    program.stores.iter().for_each(|store| lowering.store(store));
    for (number, total) in program.totals.iter().enumerate() {
        let fold = kernels.fold(Reduction::Sum, DType::F32, Direction::Across);
        lowering.push(Action::Total { number, fold }, &[lowering.values[total.value]], DType::F32);
    }
    if let Some(&last) = lowering.values.last().filter(|_| ending == Ending::Yields) {
        lowering.push(Action::Yield, &[last], lowering.code.nodes[last].dtype);
    }
    schedule::schedule(&mut lowering.code);
    Arc::new(lowering.code)
}

/// One instruction set's kernels, behind a pointer so that the lowering is compiled once.
trait KernelSet {
    fn pointwise(&self, func: Func, dtype: DType) -> (Kernel, bool);
    fn widen(&self, from: DType) -> Option<Kernel>;
    fn narrow(&self, to: DType) -> Option<Kernel>;
    fn cast(&self, from: DType, to: DType) -> (Option<Kernel>, DType);
    fn fold(&self, reduction: Reduction, dtype: DType, direction: Direction) -> Kernel;
}

struct Kernels<V>(PhantomData<V>);

impl<V: Vector> KernelSet for Kernels<V> {
    fn pointwise(&self, func: Func, dtype: DType) -> (Kernel, bool) {
        pointwise::kernel::<V>(func, dtype)
    }

    fn widen(&self, from: DType) -> Option<Kernel> {
        convert::widen::<V>(from)
    }

    fn narrow(&self, to: DType) -> Option<Kernel> {
        convert::narrow::<V>(to)
    }

    fn cast(&self, from: DType, to: DType) -> (Option<Kernel>, DType) {
        convert::cast::<V>(from, to)
    }

    fn fold(&self, reduction: Reduction, dtype: DType, direction: Direction) -> Kernel {
        fold::kernel::<V>(reduction, dtype, direction)
    }
}

pub(super) struct Lowering<'a> {
    pub program: &'a Program,
    buffers: &'a [Buffer],
    pub isa: Isa,
    kernels: &'a dyn KernelSet,
    ending: Ending,
    pub code: Code,
    /// The value that each register of the program became.
    pub values: Vec<Value>,
    /// The functions already applied, so that a softmax finds the exponentials of its `SumExp`.
    known: FxHashMap<(Func, DType, Vec<Value>), Value>,
}

/// The bytes of a value as a buffer of this type stores it, if it can.
fn stored(value: Scalar, dtype: DType) -> Option<[u8; 8]> {
    let tensor = Tensor::from_scalars(dtype, [value]);
    let mut bytes = [0; 8];
    bytes[..dtype.size()].copy_from_slice(tensor.bytes());
    let exact =
        dtype == dtype.computed() || value.to_f64().is_nan() || tensor.get(0).to_f64() == value.to_f64();
    exact.then_some(bytes)
}

impl Lowering<'_> {
    pub fn push(&mut self, action: Action, args: &[Value], dtype: DType) -> Value {
        self.code.nodes.push(Node { action, args: args.into(), dtype, copy: copier(self.isa, dtype.size()) });
        self.code.nodes.len() - 1
    }

    fn inst(&mut self, Inst { op, dtype }: &Inst, level: usize) -> Value {
        let dtype = *dtype;
        match op {
            Op::Const(value) => self.constant(*value, dtype),
            Op::Product => {
                let product = self.push(Action::Product, &[], dtype);
                self.convert(self.kernels.widen(dtype), product, held(dtype))
            }
            Op::PairedProduct => unreachable!("products are paired only for a GPU"),
            Op::Index(index) => self.index(index),
            Op::Load { from, lookups, fill } => self.load(from, lookups, *fill),
            Op::Apply(func, args) => self.apply_to_registers(*func, args),
            Op::Reduce(reduction, x) => self.reduce(*reduction, self.values[*x], dtype, level),
            Op::SumExp { x, max } => self.sum_exp(self.values[*x], self.values[*max], dtype, level),
        }
    }

    pub fn constant(&mut self, value: Scalar, dtype: DType) -> Value {
        self.push(Action::Const(stored(value, held(dtype)).unwrap_or_default()), &[], held(dtype))
    }

    fn index(&mut self, index: &Affine) -> Value {
        self.code.indices.push(index.clone());
        self.push(Action::Index(self.code.indices.len() - 1), &[], DType::I64)
    }

    /// A new site, and the positions of its lookups.
    fn site(&mut self, operand: Operand, lookups: &[Lookup]) -> (usize, Vec<Value>) {
        let dims = lookups.iter().map(|lookup| (lookup.extent.clone(), lookup.stride.clone())).collect();
        self.code.sites.push(Site { operand, lookups: dims });
        (self.code.sites.len() - 1, lookups.iter().map(|lookup| self.values[lookup.position]).collect())
    }

    fn load(&mut self, from: &Operand, lookups: &[Lookup], fill: Scalar) -> Value {
        let dtype = self.buffers[from.buffer].dtype;
        let (site, positions) = self.site(from.clone(), lookups);
        let bytes = stored(fill, dtype);
        let action = match lookups {
            [] => Action::Load { site, fill: bytes.unwrap_or_default() },
            _ => Action::Gather { site },
        };
        let loaded = self.push(action, &positions, dtype);
        let mut value = self.convert(self.kernels.widen(dtype), loaded, held(dtype));
        // A fill that 16 bits cannot hold, such as the lowest `f32`, goes in after the widening.
        for bound in from.bounds.iter().filter(|_| bytes.is_none()) {
            let [coordinate, limit] =
                [&bound.coordinate, &Affine::constant(&bound.limit)].map(|index| self.index(index));
            let args =
                [self.apply(Func::Lt, DType::U64, &[coordinate, limit]), value, self.constant(fill, dtype)];
            value = self.apply(Func::Select, held(dtype), &args);
        }
        value
    }

    fn store(&mut self, store: &Store) {
        let (from, to) = (self.program.insts[store.value].dtype, self.buffers[store.buffer].dtype);
        let value = self.values[store.value];
        let (site, mut args) = self.site(Operand::new(store.buffer, store.index.clone()), &store.lookups);
        let combine = store.combine.map(|reduction| Combine {
            widen: self.kernels.widen(to),
            function: self.function(reduction.func(), to.computed()),
            narrow: self.kernels.narrow(to),
        });
        args.insert(
            0,
            if combine.is_some() {
                self.cast(value, from, to.computed())
            } else {
                self.cast_to_stored(value, from, to)
            },
        );
        self.push(
            if store.lookups.is_empty() { Action::Store { site } } else { Action::Scatter { site, combine } },
            &args,
            to,
        );
    }

    pub fn convert(&mut self, kernel: Option<Kernel>, value: Value, to: DType) -> Value {
        let Some(kernel) = kernel else { return value };
        let meaning = (Func::Cast(to), self.code.nodes[value].dtype);
        self.push(Action::Apply(Function { kernel, meaning, broadcasts: false }), &[value], to)
    }

    pub fn cast_to_stored(&mut self, value: Value, from: DType, to: DType) -> Value {
        if let Some(stored) = self.cast_directly(value, to) {
            return stored;
        }
        let (kernel, reached) = self.kernels.cast(from, to);
        let value = self.convert(kernel, value, reached);
        if reached == to { value } else { self.convert(self.kernels.narrow(to), value, to) }
    }

    /// Also wraps an integer to its own type.
    fn cast(&mut self, value: Value, from: DType, to: DType) -> Value {
        let stored = self.cast_to_stored(value, from, to);
        self.convert(self.kernels.widen(to), stored, held(to))
    }

    fn function(&self, func: Func, dtype: DType) -> Function {
        // Booleans have no arithmetic, but may be summed.
        let func = match (func, dtype) {
            (Func::Add, DType::Bool) => Func::Or,
            (Func::Mul, DType::Bool) => Func::And,
            _ => func,
        };
        let (kernel, broadcasts) = self.kernels.pointwise(func, dtype);
        Function { kernel, meaning: (func, dtype), broadcasts }
    }

    fn apply(&mut self, func: Func, dtype: DType, args: &[Value]) -> Value {
        let key = (func, dtype, args.to_vec());
        if let Some(&value) = self.known.get(&key) {
            return value;
        }
        let value = if let Func::Cast(to) = func {
            self.cast(args[0], dtype, to)
        } else {
            let value =
                self.push(Action::Apply(self.function(func, dtype)), args, held(func.result_type(dtype)));
            let may_overflow = matches!(func, Func::Neg | Func::Abs | Func::Add | Func::Sub | Func::Mul);
            if may_overflow { self.cast(value, dtype, dtype) } else { value }
        };
        self.known.insert(key, value);
        value
    }

    fn apply_to_registers(&mut self, func: Func, registers: &[Reg]) -> Value {
        let last = &self.program.insts[registers[registers.len() - 1]];
        let args: Vec<_> = registers.iter().map(|&register| self.values[register]).collect();
        match (func, &last.op) {
            (Func::Pow, Op::Const(power)) if [2.0, 3.0].contains(&power.to_f64()) => {
                let square = self.apply(Func::Mul, last.dtype, &[args[0], args[0]]);
                if power.to_f64() == 2.0 {
                    square
                } else {
                    self.apply(Func::Mul, last.dtype, &[square, args[0]])
                }
            }
            (Func::Select, _) if let Some(value) = self.select_by_sign(registers) => value,
            _ if let Some(value) = self.apply_narrowly(func, registers) => value,
            _ => self.apply(func, last.dtype, &args),
        }
    }

    /// A choice between two `f32` by the sign of a third, as in a leaky ReLU, with no mask of bytes between them.
    fn select_by_sign(&mut self, registers: &[Reg]) -> Option<Value> {
        let insts = &self.program.insts;
        let Op::Apply(Func::Lt, sides) = &insts[registers[0]].op else { return None };
        let zero =
            sides.iter().position(|&side| matches!(insts[side].op, Op::Const(c) if c.to_f64() == 0.0))?;
        let operands = [sides[1 - zero], registers[1], registers[2]];
        operands.iter().all(|&operand| insts[operand].dtype == DType::F32).then(|| {
            let kernel = dispatch!(self.isa, V => pointwise::select_by_sign::<V>(zero == 1));
            let function = Function { kernel, meaning: (Func::Select, DType::F32), broadcasts: false };
            self.push(Action::Apply(function), &operands.map(|operand| self.values[operand]), DType::F32)
        })
    }

    fn fold(&mut self, reduction: Reduction, x: Value, dtype: DType) -> Value {
        let [along, across] =
            [Direction::Along, Direction::Across].map(|way| self.kernels.fold(reduction, dtype, way));
        self.push(Action::Fold { along, across }, &[x], held(dtype))
    }

    fn reduce(&mut self, reduction: Reduction, x: Value, dtype: DType, pass: usize) -> Value {
        let mut value = self.fold(reduction, x, dtype);
        let mut carried = dtype;
        if self.ending == Ending::StoresAfterPasses {
            // Adding the tiles in `f64` keeps a sum of any length as accurate as one tile's.
            if (reduction, dtype) == (Reduction::Sum, DType::F32) {
                (value, carried) = (self.cast(value, dtype, DType::F64), DType::F64);
            }
            let function = self.function(reduction.func(), carried);
            value = self.push(Action::Carry { function, pass }, &[value], held(carried));
        }
        self.cast(value, carried, dtype)
    }

    fn sum_exp(&mut self, x: Value, max: Value, dtype: DType, pass: usize) -> Value {
        let shifted = self.apply(Func::Sub, dtype, &[x, max]);
        let terms = self.apply(Func::Exp, dtype, &[shifted]);
        let mut sum = self.fold(Reduction::Sum, terms, dtype);
        if self.ending == Ending::StoresAfterPasses {
            let args = [sum, max].map(|value| self.cast(value, dtype, DType::F64));
            let carried = self.push(Action::CarrySumExp { pass }, &args, DType::F64);
            sum = self.cast(carried, DType::F64, dtype);
        }
        for (infinity, result) in [(f64::NEG_INFINITY, 0.0), (f64::INFINITY, 1.0)] {
            let [infinity, result] =
                [infinity, result].map(|value| self.constant(Scalar::Float(value), dtype));
            let reached = self.apply(Func::Eq, dtype, &[max, infinity]);
            sum = self.apply(Func::Select, dtype, &[reached, result, sum]);
        }
        sum
    }
}

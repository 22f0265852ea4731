//! Builds scalar programs, sharing equal values and simplifying as it goes.

use einfuse_plan::{Affine, DType, Func, Inst, Op, Program, Reduction, Reg, Scalar, Store};
use indexmap::IndexSet;
use rustc_hash::FxBuildHasher;

/// A step takes no more work once its program is this long.
pub const PROGRAM_LIMIT: usize = 192;

#[derive(Clone, Debug, Default)]
pub struct Code {
    insts: IndexSet<Inst, FxBuildHasher>,
}

impl Code {
    pub fn len(&self) -> usize {
        self.insts.len()
    }

    /// The number of instructions that do not just round, so that rounding a value does not move it to another step.
    pub fn work(&self) -> usize {
        self.insts
            .iter()
            .filter(|inst| !matches!(inst.op, Op::Apply(Func::Cast(to), _) if to.is_half()))
            .count()
    }

    pub fn op(&self, reg: Reg) -> &Op {
        &self.insts[reg].op
    }

    pub fn dtype(&self, reg: Reg) -> DType {
        self.insts[reg].dtype
    }

    /// Copies a program's instructions, and gives the new register of each.
    pub fn import(&mut self, program: &Program) -> Vec<Reg> {
        self.import_with(program, |code, dtype, op| Some(code.push(dtype, op))).expect("none is refused")
    }

    /// The same, where `push` adds each instruction, or something in its place, or refuses it.
    pub fn import_with(
        &mut self,
        program: &Program,
        mut push: impl FnMut(&mut Self, DType, Op) -> Option<Reg>,
    ) -> Option<Vec<Reg>> {
        let mut regs = Vec::with_capacity(program.insts.len());
        for Inst { mut op, dtype } in program.insts.iter().cloned() {
            op.args_mut().into_iter().for_each(|arg| *arg = regs[*arg]);
            regs.push(push(self, dtype, op)?);
        }
        Some(regs)
    }

    /// The program that makes the writes of one that was imported into these registers.
    pub fn program_like(&self, imported: &Program, regs: &[Reg]) -> Program {
        let moved = |stores: &[Store]| stores.iter().map(|store| renumbered(store, regs)).collect();
        self.with_totals(moved(&imported.stores), moved(&imported.totals))
    }

    pub fn with_totals(&self, stores: Vec<Store>, totals: Vec<Store>) -> Program {
        let count = stores.len();
        let mut program = self.program([stores, totals].concat(), None);
        program.totals = program.stores.split_off(count);
        program
    }

    /// The instructions that the stores need, and `result`, which then comes last.
    pub fn program(&self, stores: Vec<Store>, result: Option<Reg>) -> Program {
        let mut is_live = vec![false; self.len()];
        let stored = stores
            .iter()
            .flat_map(|store| store.lookups.iter().map(|lookup| lookup.position).chain([store.value]));
        stored.chain(result).for_each(|reg| is_live[reg] = true);
        for reg in (0..self.len()).rev() {
            if is_live[reg] {
                self.op(reg).args().into_iter().for_each(|arg| is_live[arg] = true);
            }
        }
        let (mut program, mut regs) = (Program::default(), vec![0; self.len()]);
        for reg in (0..self.len()).filter(|&reg| is_live[reg]) {
            let Inst { mut op, dtype } = self.insts[reg].clone();
            op.args_mut().into_iter().for_each(|arg| *arg = regs[*arg]);
            regs[reg] = program.push(dtype, op);
        }
        Program { stores: stores.iter().map(|store| renumbered(store, &regs)).collect(), ..program }
    }

    pub fn push(&mut self, dtype: DType, op: Op) -> Reg {
        let simpler = match &op {
            Op::Index(index) if index.is_constant() => {
                index.offset.as_const().map(|n| self.constant(dtype, Scalar::Int(n)))
            }
            Op::Apply(func, args) => self.simplify(*func, args, dtype),
            Op::Reduce(Reduction::Sum, x) => {
                self.as_apply(Func::Exp, *x).and_then(|[x]| self.sum_of_shifted(x))
            }
            _ => None,
        };
        simpler.unwrap_or_else(|| self.insts.insert_full(Inst { op, dtype }).0)
    }

    pub fn constant(&mut self, dtype: DType, value: Scalar) -> Reg {
        let dtype = dtype.computed();
        self.push(dtype, Op::Const(value.cast(dtype, dtype)))
    }

    pub fn number(&mut self, dtype: DType, value: f64) -> Reg {
        self.constant(dtype, Scalar::of(dtype, value))
    }

    pub fn index(&mut self, index: Affine) -> Reg {
        self.push(DType::I64, Op::Index(index))
    }

    pub fn apply(&mut self, func: Func, args: &[Reg]) -> Reg {
        let dtype = func.result_type(self.dtype(args[args.len() - 1])).computed();
        self.push(dtype, Op::Apply(func, args.into()))
    }

    pub fn reduce(&mut self, reduction: Reduction, x: Reg) -> Reg {
        self.push(self.dtype(x), Op::Reduce(reduction, x))
    }

    pub fn log_sum_exp(&mut self, x: Reg) -> Reg {
        if let Some(sum) = self.sum_of_shifted(x) {
            return self.apply(Func::Log, &[sum]);
        }
        let max = self.reduce(Reduction::Max, x);
        let sum = self.push(self.dtype(x), Op::SumExp { x, max });
        let log_sum = self.apply(Func::Log, &[sum]);
        self.apply(Func::Add, &[max, log_sum])
    }

    /// Over rows of one element there is nothing to reduce, but an infinity must still give NaN.
    pub fn softmax(&mut self, x: Reg, has_columns: bool) -> Reg {
        let max = if has_columns { self.reduce(Reduction::Max, x) } else { x };
        let shifted = self.apply(Func::Sub, &[x, max]);
        let exponential = self.apply(Func::Exp, &[shifted]);
        if !has_columns {
            return exponential;
        }
        let (one, sum) = (self.number(self.dtype(x), 1.0), self.reduce(Reduction::Sum, exponential));
        let scale = self.apply(Func::Div, &[one, sum]);
        self.apply(Func::Mul, &[exponential, scale])
    }

    pub fn as_const(&self, reg: Reg) -> Option<Scalar> {
        if let Op::Const(value) = self.op(reg) { Some(*value) } else { None }
    }

    pub fn as_apply<const N: usize>(&self, func: Func, reg: Reg) -> Option<[Reg; N]> {
        match self.op(reg) {
            Op::Apply(own, args) if *own == func => args[..].try_into().ok(),
            _ => None,
        }
    }

    /// An integer as a function of the axes.
    pub fn as_affine(&self, reg: Reg) -> Option<Affine> {
        match self.op(reg) {
            Op::Index(index) => Some(index.clone()),
            Op::Const(Scalar::Int(value))
                if self.dtype(reg) != DType::U64 && value.unsigned_abs() < 1 << 31 =>
            {
                Some(Affine::constant(*value))
            }
            _ => None,
        }
    }

    /// `Σ exp x` in one online pass, if `x` is a value less its maximum.
    fn sum_of_shifted(&mut self, x: Reg) -> Option<Reg> {
        let [x, max] =
            self.as_apply(Func::Sub, x).filter(|&[x, max]| *self.op(max) == Op::Reduce(Reduction::Max, x))?;
        let sum = self.push(self.dtype(x), Op::SumExp { x, max });
        // Zero, or the NaN that shifting by an infinite maximum gives.
        let nan_or_zero = self.apply(Func::Sub, &[max, max]);
        Some(self.apply(Func::Add, &[sum, nan_or_zero]))
    }

    fn simplify(&mut self, func: Func, args: &[Reg], dtype: DType) -> Option<Reg> {
        let operand = self.dtype(args[args.len() - 1]);
        let constants: Vec<Option<Scalar>> = args.iter().map(|&arg| self.as_const(arg)).collect();
        if let Some(values) = constants.iter().copied().collect::<Option<Vec<_>>>() {
            return Some(self.constant(dtype, func.eval(operand, &values)));
        }
        let number = |position: usize| constants[position].map(Scalar::to_f64);
        match (func, args) {
            (Func::Cast(to), &[x]) if to == operand => Some(x),
            (Func::Cast(_), &[x]) if self.as_apply::<1>(func, x).is_some() => Some(x),
            (Func::Detach, &[x]) => Some(x),
            (Func::Not, &[x]) if let Some([inner]) = self.as_apply(Func::Not, x) => Some(inner),
            (Func::Select, &[_, a, b]) if let Some(truth) = number(0) => {
                Some(if truth != 0.0 { a } else { b })
            }
            (Func::Select, &[condition, a, b]) if dtype == DType::Bool => {
                self.select_as_logic(condition, a, b)
            }
            (Func::Pow, &[x, _]) if operand.is_float() && matches!(number(1), Some(2.0 | 3.0)) => {
                let square = self.apply(Func::Mul, &[x, x]);
                Some(if number(1) == Some(2.0) { square } else { self.apply(Func::Mul, &[square, x]) })
            }
            // Only for a power of two is the reciprocal exact.
            (Func::Div, &[x, _])
                if operand.is_float()
                    && let Some(divisor) = number(1).filter(|&n| is_power_of_two(n)) =>
            {
                let reciprocal = self.number(dtype, 1.0 / divisor);
                Some(self.apply(Func::Mul, &[x, reciprocal]))
            }
            (Func::Add | Func::Sub, &[a, b])
                if dtype == DType::I64
                    && let (Some(a), Some(b)) = (self.as_affine(a), self.as_affine(b)) =>
            {
                Some(self.index(if func == Func::Add { a + &b } else { a - &b }))
            }
            _ => self.through_choice(func, args, &constants, dtype),
        }
    }

    fn select_as_logic(&mut self, condition: Reg, a: Reg, b: Reg) -> Option<Reg> {
        let truth = |reg: Reg| self.as_const(reg).map(|value| value.to_i64() != 0);
        let (negated, func, other) = match (truth(a), truth(b)) {
            (Some(true), Some(false)) => return Some(condition),
            (Some(false), Some(true)) => return Some(self.apply(Func::Not, &[condition])),
            (_, Some(constant)) => (constant, if constant { Func::Or } else { Func::And }, a),
            (Some(constant), _) => (!constant, if constant { Func::Or } else { Func::And }, b),
            (None, None) => return None,
        };
        let condition = if negated { self.apply(Func::Not, &[condition]) } else { condition };
        Some(self.apply(func, &[condition, other]))
    }

    /// `f(c ? a : b) → c ? f(a) : f(b)` when all else is constant, which turns mask arithmetic back into a choice.
    fn through_choice(
        &mut self,
        func: Func,
        args: &[Reg],
        constants: &[Option<Scalar>],
        dtype: DType,
    ) -> Option<Reg> {
        let [position] =
            (0..args.len()).filter(|&n| constants[n].is_none()).collect::<Vec<_>>().try_into().ok()?;
        let choice = args[position];
        let (condition, values) = match self.op(choice) {
            Op::Apply(Func::Select, parts) => {
                (parts[0], [self.as_const(parts[1])?, self.as_const(parts[2])?])
            }
            Op::Apply(Func::Cast(to), parts) if self.dtype(parts[0]) == DType::Bool => {
                (parts[0], [1.0, 0.0].map(|n| Scalar::of(*to, n)))
            }
            _ => return None,
        };
        let operand = self.dtype(args[args.len() - 1]);
        let [a, b] = values.map(|value| {
            let operands: Vec<Scalar> = constants.iter().map(|constant| constant.unwrap_or(value)).collect();
            self.constant(dtype, func.eval(operand, &operands))
        });
        Some(self.apply(Func::Select, &[condition, a, b]))
    }
}

/// The program with equal values shared, and without those that nothing needs.
pub fn shared(program: &Program) -> Program {
    let mut code = Code::default();
    let regs = code.import(program);
    code.program_like(program, &regs)
}

/// A store whose values have moved to other registers.
pub fn renumbered(store: &Store, regs: &[Reg]) -> Store {
    let mut store = Store { value: regs[store.value], ..store.clone() };
    store.lookups.iter_mut().for_each(|lookup| lookup.position = regs[lookup.position]);
    store
}

fn is_power_of_two(value: f64) -> bool {
    (1e-30..1e30).contains(&value.abs()) && value.to_bits().trailing_zeros() >= 52
}

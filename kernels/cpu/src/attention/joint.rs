//! Joins a fold's programs into one, so that what they share is computed once for a tile.

use std::sync::Arc;

use einfuse_plan::{Buffer, Func, Inst, Op, Program, Reg, Scalar};

use crate::program::{Code, Ending, lower_keeping};
use crate::simd::Isa;

pub(super) struct Joint {
    program: Program,
    kept: Vec<Reg>,
    /// The factor that a tile's products have taken already.
    scale: f64,
}

/// `x` and `c`, if a value is the float `x` times a constant `c`.
pub(super) fn as_multiple(program: &Program, value: Reg) -> Option<(Reg, f64)> {
    let quotient = || program.with_constant(Func::Div, value).map(|(x, by)| (x, by.to_f64().recip()));
    let multiple = program.with_constant(Func::Mul, value).map(|(x, by)| (x, by.to_f64())).or_else(quotient);
    multiple.filter(|_| program.insts[value].dtype.is_float())
}

impl Joint {
    pub fn new(scale: f64) -> Self {
        Self { program: Program::default(), kept: Vec::new(), scale }
    }

    /// Adds a program of the bare product, and gives the registers that its own have become.
    pub fn add(&mut self, program: &Program) -> Vec<Reg> {
        self.append(program, self.scale.recip())
    }

    /// Keeps a value in a tile of its own, and gives that tile's number.
    pub fn keep(&mut self, value: Reg) -> usize {
        self.kept.push(value);
        self.kept.len() - 1
    }

    /// Adds a program of the bare product, and keeps its last value.
    pub fn keep_last(&mut self, program: &Program) -> usize {
        let values = self.add(program);
        self.keep(values[values.len() - 1])
    }

    /// The code, if it has any work. The last value of `yielded`, a program of the scaled product, replaces that.
    pub fn lower(mut self, yielded: Option<&Program>, buffers: &[Buffer], isa: Isa) -> Option<Arc<Code>> {
        let last = yielded.and_then(|program| self.append(program, 1.0).pop());
        if let Some(last) = last.filter(|last| last + 1 < self.program.insts.len()) {
            self.program.insts.push(self.program.insts[last].clone());
        }
        let ending = if last.is_some() { Ending::Yields } else { Ending::Stores };
        (!self.program.insts.is_empty())
            .then(|| lower_keeping(&self.program, &self.kept, buffers, isa, ending))
    }

    fn append(&mut self, program: &Program, factor: f64) -> Vec<Reg> {
        let mut moved: Vec<Reg> = Vec::new();
        for (reg, inst) in program.insts.iter().enumerate() {
            let (mut own, dtype) = (inst.clone(), inst.dtype);
            own.op.args_mut().into_iter().for_each(|arg| *arg = moved[*arg]);
            let product = Inst { op: Op::Product, dtype };
            moved.push(match as_multiple(program, reg) {
                Some((x, 1.0)) => moved[x],
                Some((x, by)) if factor != 1.0 && by == self.scale && program.insts[x] == product => {
                    self.intern(product)
                }
                _ if *inst == product && factor != 1.0 => {
                    let args = [product, Inst { op: Op::Const(Scalar::of(dtype, factor)), dtype }]
                        .map(|arg| self.intern(arg));
                    self.intern(Inst { op: Op::Apply(Func::Mul, args[..].into()), dtype })
                }
                _ => self.intern(own),
            });
        }
        moved
    }

    fn intern(&mut self, inst: Inst) -> Reg {
        let known = self.program.insts.iter().position(|known| *known == inst);
        known.unwrap_or_else(|| self.program.push(inst.dtype, inst.op))
    }
}

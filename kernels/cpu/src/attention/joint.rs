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
        for inst in &program.insts {
            let (mut own, dtype) = (inst.clone(), inst.dtype);
            own.op.args_mut().into_iter().for_each(|arg| *arg = moved[*arg]);
            let mut value = self.intern(own);
            if inst.op == Op::Product && factor != 1.0 {
                let factor = self.intern(Inst { op: Op::Const(Scalar::of(dtype, factor)), dtype });
                value = self.intern(Inst { op: Op::Apply(Func::Mul, [value, factor][..].into()), dtype });
            }
            moved.push(value);
        }
        moved
    }

    fn intern(&mut self, inst: Inst) -> Reg {
        let known = self.program.insts.iter().position(|known| *known == inst);
        known.unwrap_or_else(|| self.program.push(inst.dtype, inst.op))
    }
}

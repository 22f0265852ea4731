//! Sees a row step that only sums as [totals](Program::totals), which can join a step with other rows.

use einfuse_ir::{Graph, NodeId};
use einfuse_plan::{DType, Kernel, Op, Program, Reduction, Reg, Step, Store};

use crate::lower::code::Code;

pub struct Sums {
    /// The step's work, with a total of the terms in place of each store.
    pub program: Program,
    pub formulas: Vec<Formula>,
}

/// What a step did to a sum before it stored it, such as `1 / √(sum / n + ε)`. The readers do that instead.
pub struct Formula {
    pub buffer: NodeId,
    /// Its last value is the result, and its [`Op::Product`] is the sum.
    program: Program,
}

impl Sums {
    /// `None` unless each value that the step stores is a function of one sum along its columns.
    pub fn of(step: &Step) -> Option<Self> {
        let Kernel::Loop(kernel) = &step.kernel else { return None };
        let Program { insts, stores, totals } = &kernel.program;
        (!kernel.columns.is_empty() && totals.is_empty()).then_some(())?;
        let mut code = Code::default();
        let regs = code.import(&kernel.program);
        let (mut totals, mut formulas) = (Vec::new(), Vec::new());
        for store in stores {
            let result = regs[store.value];
            let (sum, terms) = sole_sum(&code, result).filter(|_| store.is_per_row(&kernel.columns))?;
            (insts[store.value].dtype == DType::F32 && code.dtype(sum) == DType::F32).then_some(())?;
            totals.push(Store { value: terms, ..store.clone() });
            if sum != result {
                let mut program = code.program(Vec::new(), Some(result));
                program
                    .insts
                    .iter_mut()
                    .filter(|inst| inst.op.is_reduction())
                    .for_each(|inst| inst.op = Op::Product);
                let mut formula = Code::default();
                let result = *formula.import(&program).last()?;
                formulas.push(Formula {
                    buffer: store.buffer,
                    program: formula.program(Vec::new(), Some(result)),
                });
            }
        }
        let Program { insts, stores: totals, .. } = code.program(totals, None);
        let is_single_pass = !insts.iter().any(|inst| inst.op.is_reduction());
        is_single_pass.then_some(Self { program: Program { insts, stores: Vec::new(), totals }, formulas })
    }
}

/// The sum and its terms, if a value is made from that one sum and from numbers.
fn sole_sum(code: &Code, value: Reg) -> Option<(Reg, Reg)> {
    let (mut pending, mut found) = (std::collections::BTreeSet::from([value]), None);
    while let Some(reg) = pending.pop_last() {
        match code.op(reg) {
            Op::Reduce(Reduction::Sum, terms) if found.is_none() => found = Some((reg, *terms)),
            Op::Apply(_, args) => pending.extend(args),
            Op::Const(_) => {}
            Op::Index(index) if index.is_constant() => {}
            _ => return None,
        }
    }
    found
}

/// The program of a loop, or a product's epilogue.
pub fn program_mut(step: &mut Step) -> Option<&mut Program> {
    match &mut step.kernel {
        Kernel::Loop(kernel) => Some(&mut kernel.program),
        Kernel::Matmul(kernel) => Some(&mut kernel.epilogue),
        _ => None,
    }
}

impl Formula {
    /// Whether the buffer can hold the sum itself.
    pub fn suits(&self, graph: &Graph) -> bool {
        graph[self.buffer].dtype == DType::F32
    }

    /// Whether a step reads the buffer only in an epilogue, where the product hides the cost of repeating the formula.
    pub fn can_apply_in(&self, step: &Step) -> bool {
        let Kernel::Matmul(product) = &step.kernel else { return false };
        [&product.a, &product.b]
            .into_iter()
            .chain(&product.paired)
            .all(|operand| operand.buffer != self.buffer)
            && product.epilogue.loads().all(|load| load.buffer != self.buffer || load.bounds.is_empty())
    }

    pub fn apply_in(&self, program: &mut Program) {
        let mut code = Code::default();
        let regs = code.import_with(program, |code, dtype, op| {
            let is_sum = matches!(&op, Op::Load { from, .. } if from.buffer == self.buffer);
            let value = code.push(dtype, op);
            if !is_sum {
                return Some(value);
            }
            let bind = |code: &mut Code, dtype, op| {
                Some(if op == Op::Product { value } else { code.push(dtype, op) })
            };
            code.import_with(&self.program, bind)?.pop()
        });
        *program = code.program_like(program, &regs.expect("no instruction is refused"));
    }
}

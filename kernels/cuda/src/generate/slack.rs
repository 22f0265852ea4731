//! Which values of a program may come from the cheap functions in `approximate.cuh`: those that end only in 16 bits.

use einfuse_plan::{DType, Func, Op, Program, Reduction, Reg};

use super::writer::Scope;

/// The error that a value's readers can bear, from the least to the most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Slack {
    /// It reaches a wider store, a comparison, a whole number or a function that magnifies errors.
    None,
    /// It ends in 16 bits, but a sum on the way may cancel, so it must be about as good as any `f32`.
    LastPlaces,
    /// It ends in 16 bits, and nothing on the way makes its relative error grow.
    Rounding,
}

/// The slack of each value. One that reaches neither a store nor the `result`, which comes with its slack, has none.
pub(super) fn slacks(scope: &Scope, program: &Program, result: Option<(Reg, Slack)>) -> Vec<Slack> {
    let own = |reg| result.filter(|result| result.0 == reg).map(|result| result.1);
    let mut slacks: Vec<Option<Slack>> = (0..program.insts.len()).map(own).collect();
    let limit =
        |slack: &mut Option<Slack>, most: Slack| *slack = Some(slack.map_or(most, |own| own.min(most)));
    for store in &program.stores {
        let rounds = matches!(scope.dtype(store.buffer), DType::F16 | DType::Bf16) && store.combine.is_none();
        limit(&mut slacks[store.value], if rounds { Slack::Rounding } else { Slack::None });
        store.lookups.iter().for_each(|lookup| limit(&mut slacks[lookup.position], Slack::None));
    }
    // A later step could have taken the total of a stored value from what was stored.
    for total in &program.totals {
        let is_stored = program.stores.iter().any(|store| store.value == total.value);
        limit(&mut slacks[total.value], if is_stored { Slack::LastPlaces } else { Slack::None });
    }
    for (reg, inst) in program.insts.iter().enumerate().rev() {
        let own = slacks[reg].filter(|_| inst.dtype == DType::F32).unwrap_or(Slack::None);
        slacks[reg] = Some(own);
        let passed = own.min(most_for_arguments(&inst.op));
        inst.op.args().iter().for_each(|&arg| limit(&mut slacks[arg], passed));
    }
    slacks.into_iter().flatten().collect()
}

fn most_for_arguments(op: &Op) -> Slack {
    use Func::*;
    match op {
        Op::Apply(Mul | Div | Neg | Abs | Sqrt | Min | Max | Select | Detach | Cast(_), _) => Slack::Rounding,
        Op::Apply(Add | Sub | Exp | Log | Log1p | Log2 | Erf | Tanh | Sigmoid | Gelu | GeluTanh, _)
        | Op::Reduce(Reduction::Sum | Reduction::Max | Reduction::Min, _)
        | Op::SumExp { .. } => Slack::LastPlaces,
        _ => Slack::None,
    }
}

/// The cheap function that gives a value with this much slack, if there is one, and its arguments.
pub(super) fn approximation(program: &Program, reg: Reg, slack: Slack) -> Option<(String, Vec<Reg>)> {
    let Op::Apply(func, args) = &program.insts[reg].op else { return None };
    match (func, slack) {
        (_, Slack::None) => None,
        (Func::Exp | Func::Tanh | Func::Sigmoid | Func::Gelu | Func::GeluTanh, _)
        | (Func::Div | Func::Sqrt | Func::Erf, Slack::Rounding) => {
            Some((format!("approx::{}", func.name()), args.to_vec()))
        }
        // These sums are the tails of GELUs and of their gradients, which have forms that do not cancel.
        (Func::Add, _) => {
            let (term, _) = program.with_constant(Func::Add, reg).filter(|(_, one)| one.to_f64() == 1.0)?;
            let Op::Apply(func @ (Func::Erf | Func::Tanh), args) = &program.insts[term].op else {
                return None;
            };
            Some((format!("approx::one_plus_{}", func.name()), args.to_vec()))
        }
        _ => None,
    }
}

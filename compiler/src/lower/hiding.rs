//! Finds the conditions under which a fold's score is hidden, wherever in its code they stand.
//!
//! Each is tried in turn: the code is run on what that condition alone makes known. So a mask is found before a sigmoid as
//! it is after one, or as a factor of a decay.

use einfuse_ir::Space;
use einfuse_plan::{Attention, Band, DType, Func, Op, Program, Reg, Scalar};

use super::code::Code;
use super::masks::narrow;

/// Each condition that does not depend on the product, with the truth that it must have for `score` not to be `hidden`.
pub fn visible_when(code: &Code, score: Reg, hidden: f64) -> Vec<(Reg, bool)> {
    let mut has_product: Vec<bool> = Vec::new();
    for reg in 0..=score {
        has_product
            .push(*code.op(reg) == Op::Product || code.op(reg).args().iter().any(|&arg| has_product[arg]));
    }
    let conditions = (0..score).filter(|&reg| code.dtype(reg) == DType::Bool && !has_product[reg]);
    let cases =
        conditions.filter(|&reg| code.as_const(reg).is_none()).flat_map(|reg| [(reg, true), (reg, false)]);
    cases
        .filter(|&(reg, truth)| value_if(code, score, reg, !truth).map(Scalar::to_f64) == Some(hidden))
        .collect()
}

/// A value, if one condition's truth decides it. What is not known is taken to be finite.
fn value_if(code: &Code, value: Reg, condition: Reg, truth: bool) -> Option<Scalar> {
    let mut known: Vec<Option<Scalar>> = Vec::with_capacity(value + 1);
    for reg in 0..=value {
        known.push(match code.op(reg) {
            _ if reg == condition => Some(truth.into()),
            Op::Const(number) => Some(*number),
            Op::Apply(func, args) => {
                let operands: Vec<Option<Scalar>> = args.iter().map(|&arg| known[arg]).collect();
                apply(*func, code.dtype(args[args.len() - 1]), &operands)
            }
            _ => None,
        });
    }
    known[value]
}

fn apply(func: Func, dtype: DType, operands: &[Option<Scalar>]) -> Option<Scalar> {
    if let Some(all) = operands.iter().copied().collect::<Option<Vec<_>>>() {
        return Some(func.eval(dtype, &all));
    }
    let (absorbing, sides) = match func {
        Func::Select => return operands[if operands[0]?.to_i64() != 0 { 1 } else { 2 }],
        Func::Mul | Func::And => (0.0, 2),
        Func::Div => (0.0, 1),
        Func::Add => (f64::NEG_INFINITY, 2),
        Func::Sub => (f64::NEG_INFINITY, 1),
        Func::Or if dtype == DType::Bool => (1.0, 2),
        _ => return None,
    };
    operands[..sides].iter().flatten().copied().find(|operand| operand.to_f64() == absorbing)
}

/// Moves the masks that are linear in the key's position into the band, and out of the score and the other programs.
pub fn find_band(kernel: &mut Attention, others: Vec<&mut Program>, space: &Space) {
    let [key] = space.leaves(&kernel.keys)[..] else { return };
    let mut programs: Vec<&mut Program> = [&mut kernel.score].into_iter().chain(others).collect();
    programs
        .iter_mut()
        .flat_map(|program| program.affines_mut())
        .for_each(|affine| *affine = space.normal(affine));
    let mut code = Code::default();
    let score = code.import(programs[0])[programs[0].insts.len() - 1];
    let mut band = Band { first: None, last: None };
    let mut in_band = visible_when(&code, score, kernel.fold.hidden());
    in_band.retain(|&(reg, truth)| {
        matches!(code.op(reg), Op::Apply(Func::Lt | Func::Le, _)) && narrow(&code, reg, truth, key, &mut band)
    });
    kernel.band = (band.first.is_some() || band.last.is_some()).then_some(band);

    for program in programs.into_iter().filter(|program| !program.insts.is_empty()) {
        let regs = code.import_with(program, |code, dtype, op| {
            let reg = code.push(dtype, op);
            let known = in_band.iter().find(|known| known.0 == reg);
            Some(known.map_or(reg, |&(_, truth)| code.constant(DType::Bool, truth.into())))
        });
        let regs = regs.expect("none is refused");
        *program = match program.writes().count() {
            1.. => code.program_like(program, &regs),
            0 => code.program(Vec::new(), regs.last().copied()),
        };
    }
}

/// The condition that a key must meet not to be hidden, if there is one.
pub fn visibility(code: &mut Code, kernel: &Attention) -> Option<Reg> {
    let score = code.import(&kernel.score)[kernel.score.insts.len() - 1];
    let mut cases = visible_when(code, score, kernel.fold.hidden());
    // A condition that follows from a later one, as a part of a conjunction does, adds nothing.
    let all = cases.clone();
    cases.retain(|&(reg, truth)| {
        !all.iter()
            .any(|&(later, own)| later > reg && value_if(code, later, reg, !truth) == Some((!own).into()))
    });
    let met = cases.into_iter().map(|(reg, truth)| if truth { reg } else { code.apply(Func::Not, &[reg]) });
    met.collect::<Vec<Reg>>().into_iter().reduce(|a, b| code.apply(Func::And, &[a, b]))
}

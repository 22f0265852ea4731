//! Recognises GELU's tanh form, however it is spelled. The erf form differs by up to 5·10⁻⁴, and is not it.

use std::f64::consts::FRAC_2_PI;

use einfuse_plan::{DType, Func, Op, Program, Reg, Scalar};

/// Allows for constants that are written to five or six digits.
const TOLERANCE: f64 = 2e-6;

/// `x`, if the value is `gelu(x)`.
///
/// Only smooth functions are followed, with no clamp or selection that could hide between the points compared.
pub(super) fn operand(program: &Program, value: Reg) -> Option<Reg> {
    let points = || (-32..=48).map(|step| (f64::from(step) / 4.0).exp2()).flat_map(|x| [x, -x]);
    let is_gelu_of = |&reg: &Reg| {
        let agrees = |x: f64, y: f64| (y - gelu(x)).abs() <= TOLERANCE * x.abs();
        points().all(|x| evaluate(program, value, reg, x).is_some_and(|y| agrees(x, y)))
    };
    (0..value).rev().find(is_gelu_of)
}

fn gelu(x: f64) -> f64 {
    0.5 * x * (1.0 + (FRAC_2_PI.sqrt() * (x + 0.044715 * x.powi(3))).tanh())
}

/// The value when `given` holds `x`; `None` unless that and constants decide it.
fn evaluate(program: &Program, value: Reg, given: Reg, x: f64) -> Option<f64> {
    use Func::{Add, Div, GeluTanh, Mul, Neg, Pow, Sigmoid, Sub, Tanh};
    let mut values: Vec<Option<Scalar>> = Vec::new();
    for (reg, inst) in program.insts[..=value].iter().enumerate() {
        values.push(match &inst.op {
            _ if inst.dtype != DType::F32 => None,
            _ if reg == given => Some(Scalar::Float(x)),
            Op::Const(constant) => Some(*constant),
            Op::Apply(func @ (Add | Sub | Mul | Div | Neg | Pow | Tanh | Sigmoid | GeluTanh), args) => {
                let args: Option<Vec<_>> = args.iter().map(|&arg| values[arg]).collect();
                args.map(|args| func.eval(DType::F32, &args))
            }
            _ => None,
        });
    }
    values[value].map(Scalar::to_f64)
}

//! The epilogues that hand-written kernels and libraries have built in: a bias, a residual and an activation.

use crate::{Axis, DType, Func, Op, Operand, Program, Reg, Scalar};

/// A product, a residual, and a bias for each.
const MOST_TERMS: usize = 4;

/// A value of the form `activation(α·product + Σ β·addend)`.
pub struct LinearEpilogue<'a> {
    /// The type of all its arithmetic.
    pub dtype: DType,
    pub alpha: f64,
    /// Each β with its addend, which is a constant or a load with no lookups, innermost first.
    pub addends: Vec<(f64, &'a Op)>,
    /// Whether the program just adds the addends to the product, one after another. Otherwise this form rounds
    /// differently from the program.
    pub is_running_sum: bool,
    pub activation: Option<Activation>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activation {
    /// `min(max(x, floor), ceiling)`.
    Clamp { floor: Option<Scalar>, ceiling: Option<Scalar> },
    /// A function of one operand, such as a GELU.
    Function(Func),
}

/// A sum in the form that cuBLASLt and cuDNN take: `α·product + β·residual + bias`.
pub struct BiasAndResidual<'a> {
    /// α, β and the residual. Without a residual, α is 1.
    pub blend: Option<(f32, f32, &'a Operand)>,
    /// The terms of the bias. Each is a constant, or a load that varies along the channels alone.
    pub bias: Vec<&'a Op>,
}

impl Activation {
    pub const RELU: Self = Self::Clamp { floor: Some(Scalar::Float(0.0)), ceiling: None };

    /// The activation that makes a value, and its operand.
    fn of(program: &Program, value: Reg) -> Option<(Self, Reg)> {
        let limit =
            |func, value| program.with_constant(func, value).map_or((value, None), |(x, c)| (x, Some(c)));
        let (floored, ceiling) = limit(Func::Min, value);
        let (x, floor) = limit(Func::Max, floored);
        match &program.insts[value].op {
            _ if x != value => Some((Self::Clamp { floor, ceiling }, x)),
            Op::Apply(Func::Cast(_), _) => None,
            Op::Apply(func, args) if args.len() == 1 => Some((Self::Function(*func), args[0])),
            _ => None,
        }
    }
}

impl<'a> LinearEpilogue<'a> {
    /// Matches a value of an epilogue that will be stored as a `stored`.
    pub fn of(program: &'a Program, value: Reg, stored: DType) -> Option<Self> {
        let value = program.unrounded(value, stored);
        let (activation, sum) = Activation::of(program, value).unzip();
        let dtype = program.insts[value].dtype;
        let mut found = Self { dtype, alpha: 1.0, addends: Vec::new(), is_running_sum: true, activation };
        found.add_terms(program, sum.unwrap_or(value), 1.0)?;
        let product = found.addends.iter().position(|term| *term.1 == Op::Product)?;
        found.alpha = found.addends.remove(product).0;
        // Only the innermost addition has two terms for operands.
        found.is_running_sum &= product <= 1;
        found.addends.iter().all(|term| *term.1 != Op::Product).then_some(found)
    }

    /// Spreads `factor · value` into terms, among which the product still is.
    fn add_terms(&mut self, program: &'a Program, value: Reg, factor: f64) -> Option<()> {
        let value = program.unrounded(value, DType::F32);
        let inst = &program.insts[value];
        (inst.dtype == self.dtype && self.addends.len() < MOST_TERMS).then_some(())?;
        match &inst.op {
            Op::Apply(func @ (Func::Add | Func::Sub), args) => {
                let is_term = |side: usize| !matches!(program.insts[args[side]].op, Op::Apply(..));
                self.is_running_sum &= *func == Func::Add && (is_term(0) || is_term(1));
                let mut sides =
                    [(args[0], factor), (args[1], if *func == Func::Sub { -factor } else { factor })];
                if is_term(0) && !is_term(1) {
                    sides.reverse();
                }
                sides.into_iter().try_for_each(|(side, factor)| self.add_terms(program, side, factor))
            }
            Op::Apply(Func::Mul, _) => {
                let (x, constant) = program.with_constant(Func::Mul, value)?;
                self.is_running_sum = false;
                self.add_terms(program, x, factor * constant.to_f64())
            }
            op @ (Op::Product | Op::Const(_) | Op::Load { .. }) if op.args().is_empty() => {
                self.addends.push((factor, op));
                Some(())
            }
            _ => None,
        }
    }

    /// Sorts the addends into a bias and at most one residual. `rows` are the axes that are not channels.
    pub fn bias_and_residual(&self, rows: &[Axis]) -> Option<BiasAndResidual<'a>> {
        let (alpha, mut blend, mut bias) = (self.alpha as f32, None, Vec::new());
        for &(beta, op) in &self.addends {
            match op {
                Op::Load { from, .. } if rows.iter().any(|&axis| from.varies_along(axis)) => {
                    blend.replace((alpha, beta as f32, from)).is_none().then_some(())?;
                }
                _ => bias.push((beta == 1.0).then_some(op)?),
            }
        }
        // A library does not read an operand whose factor is 0, and so would lose its NaNs.
        let are_usable = blend.map_or(alpha == 1.0, |(alpha, beta, _)| alpha.is_normal() && beta.is_normal());
        (self.dtype == DType::F32 && are_usable).then_some(BiasAndResidual { blend, bias })
    }
}

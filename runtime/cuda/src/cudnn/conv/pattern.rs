//! Recognises the epilogues that cuDNN has precompiled kernels for: `relu(α·conv + β·z + bias)`, or parts of it.

use einfuse_plan::{Axis, DType, Func, Op, Operand, Program, Reg};

pub(crate) struct Pattern<'a> {
    /// α, β and z.
    pub blend: Option<(f32, f32, &'a Operand)>,
    /// The terms of the bias. Each is a constant, or a load that varies along the channels alone.
    pub bias: Vec<&'a Op>,
    pub has_relu: bool,
}

impl<'a> Pattern<'a> {
    /// `value` is stored as a `dtype`. `rows` are the axes that are not channels.
    pub fn find(program: &'a Program, value: Reg, dtype: DType, rows: &[Axis]) -> Option<Self> {
        let value = unrounded(program, value, dtype);
        let rectified = relu_operand(program, value);
        let mut terms = Vec::new();
        add_terms(program, rectified.unwrap_or(value), 1.0, &mut terms)?;

        let (mut alpha, mut residual, mut bias) = (None, None, Vec::new());
        for (scale, op) in terms {
            let is_taken = match op {
                Op::Product => alpha.replace(scale).is_none(),
                Op::Load { lookups, .. } if !lookups.is_empty() => false,
                Op::Load { from, .. } if rows.iter().any(|&axis| from.varies_along(axis)) => {
                    residual.replace((scale, from)).is_none()
                }
                Op::Load { .. } | Op::Const(_) => {
                    bias.push(op);
                    scale == 1.0
                }
                _ => false,
            };
            // With a scale of 0, cuDNN would not read the operand, and so lose its NaNs.
            (is_taken && scale.is_normal()).then_some(())?;
        }
        let alpha = alpha.filter(|&alpha| alpha == 1.0 || residual.is_some())?;
        Some(Self { blend: residual.map(|(beta, z)| (alpha, beta, z)), bias, has_relu: rectified.is_some() })
    }

    pub fn is_empty(&self) -> bool {
        self.blend.is_none() && self.bias.is_empty() && !self.has_relu
    }
}

/// A pattern has a product, a residual, and a bias for each.
const MOST_TERMS: usize = 4;

/// Spreads `scale · value` into a sum of scaled terms.
fn add_terms<'a>(program: &'a Program, value: Reg, scale: f32, terms: &mut Vec<(f32, &'a Op)>) -> Option<()> {
    let inst = &program.insts[unrounded(program, value, DType::F32)];
    if inst.dtype != DType::F32 || terms.len() == MOST_TERMS {
        return None;
    }
    match &inst.op {
        Op::Apply(func @ (Func::Add | Func::Sub), args) => {
            add_terms(program, args[0], scale, terms)?;
            add_terms(program, args[1], if *func == Func::Sub { -scale } else { scale }, terms)
        }
        Op::Apply(Func::Mul, args) => {
            let (factor, other) = constant_operand(program, args)?;
            add_terms(program, other, scale * factor, terms)
        }
        op => {
            terms.push((scale, op));
            Some(())
        }
    }
}

/// Looks through casts that change nothing, for a value that will be rounded to `dtype`.
pub(crate) fn unrounded(program: &Program, value: Reg, dtype: DType) -> Reg {
    match &program.insts[value].op {
        Op::Apply(Func::Cast(to), args)
            if [dtype, DType::F32].contains(to) && program.insts[args[0]].dtype == DType::F32 =>
        {
            unrounded(program, args[0], dtype)
        }
        _ => value,
    }
}

/// `x`, if the value is `max(x, 0)`.
pub(super) fn relu_operand(program: &Program, value: Reg) -> Option<Reg> {
    let Op::Apply(Func::Max, args) = &program.insts[value].op else { return None };
    constant_operand(program, args).filter(|&(floor, _)| floor == 0.0).map(|(_, x)| x)
}

/// Of two operands, one that is a constant, and the other.
pub(crate) fn constant_operand(program: &Program, args: &[Reg]) -> Option<(f32, Reg)> {
    [0, 1].into_iter().find_map(|side| match program.insts[args[side]].op {
        Op::Const(constant) => Some((constant.to_f64() as f32, args[1 - side])),
        _ => None,
    })
}

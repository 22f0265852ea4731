//! The scalar functions and reductions, and their meaning, which every back end must share.

use std::cmp::Ordering;
use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use crate::{DType, Scalar};

/// A function of one to three scalars of one type (but for the condition of `Select`).
///
/// Integer arithmetic wraps and never traps. Booleans take only logic, comparisons, `Min`, `Max`, `Cast` and
/// `Select`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Func {
    /// As [`Scalar::cast`]. A cast to a 16-bit float rounds to it, though the result is held as `f32`.
    Cast(DType),
    Neg,
    Abs,
    /// Logical on booleans and bitwise on integers, as are `And`, `Or` and `Xor`.
    Not,

    // Of floats only.
    IsNan,
    /// The operand itself, through which no gradient passes.
    Detach,
    Floor,
    Ceil,
    /// Halves go to the even neighbour.
    Round,
    Sqrt,
    Exp,
    Expm1,
    Log,
    Log1p,
    /// Exact at the powers of its base, as is `Log10`.
    Log2,
    Log10,
    Erf,
    /// `x/2 · (1 + erf(x/√2))`. Like that product it is NaN at −∞, as is the next.
    Gelu,
    /// `x/2 · (1 + tanh(√(2/π) · (x + 0.044715·x³)))`, which is up to 5·10⁻⁴ away from `Gelu`.
    GeluTanh,
    Sigmoid,
    Sin,
    Cos,
    Tan,
    Asin,
    Acos,
    Atan,
    Sinh,
    Cosh,
    Tanh,
    Asinh,
    Acosh,
    Atanh,

    Add,
    Sub,
    Mul,
    /// Integers divide towards zero, and give 0 for a zero divisor.
    Div,
    /// Has the dividend's sign, as C's `%` and `fmod`. Integers give 0 for a zero divisor.
    Rem,
    /// An integer to a negative power is the true result truncated: 0 unless the base is ±1.
    Pow,
    /// NaN if either operand is, as is `Min`.
    Max,
    Min,
    And,
    Or,
    Xor,
    /// A shift by the type's width or more, or by a negative amount, shifts every bit out.
    Shl,
    /// Arithmetic on signed types.
    Shr,
    Eq,
    Lt,
    Le,

    /// `condition ? first : second`.
    Select,
}

impl Func {
    /// The coefficients of x and of x³ under the tanh of `GeluTanh`.
    pub const GELU_CUBIC: [f64; 2] =
        [FRAC_2_SQRT_PI * FRAC_1_SQRT_2, FRAC_2_SQRT_PI * FRAC_1_SQRT_2 * 0.044715];

    pub fn arity(self) -> usize {
        match self {
            Self::Select => 3,
            _ if self >= Self::Add => 2,
            _ => 1,
        }
    }

    /// Whether the function is defined on operands of this type.
    pub fn accepts(self, operand: DType) -> bool {
        match self {
            Self::Cast(_) | Self::Select | Self::Max | Self::Min | Self::Eq | Self::Lt | Self::Le => true,
            Self::Not | Self::And | Self::Or | Self::Xor => !operand.is_float(),
            Self::Shl | Self::Shr => operand.is_integer(),
            _ if (Self::IsNan..=Self::Atanh).contains(&self) => operand.is_float(),
            _ => operand != DType::Bool,
        }
    }

    /// Whether the result jumps as a float operand changes, so that the operand's last bit can show.
    pub fn is_discontinuous(self) -> bool {
        match self {
            Self::Cast(to) => !to.is_float(),
            Self::Floor | Self::Ceil | Self::Round | Self::Rem => true,
            _ => matches!(self, Self::IsNan | Self::Eq | Self::Lt | Self::Le),
        }
    }

    /// The result's type, given that of the last operand.
    pub fn result_type(self, operand: DType) -> DType {
        match self {
            Self::Cast(to) => to,
            Self::IsNan | Self::Eq | Self::Lt | Self::Le => DType::Bool,
            _ => operand,
        }
    }

    /// Applies the function to operands of type `operand`. Floats are computed in `f64` and left unrounded.
    pub fn eval(self, operand: DType, args: &[Scalar]) -> Scalar {
        let (a, b) = (args[0], args[args.len() - 1]);
        let order = || match (a, b) {
            (Scalar::Int(a), Scalar::Int(b)) if operand == DType::U64 => Some((a as u64).cmp(&(b as u64))),
            (Scalar::Int(a), Scalar::Int(b)) => Some(a.cmp(&b)),
            _ => a.to_f64().partial_cmp(&b.to_f64()),
        };
        match self {
            // Widening must not round a value that is held more precisely than its type.
            Self::Cast(to) if operand.is_float() && to.is_float() && to.size() > operand.size() => a,
            Self::Cast(to) => a.cast(operand, to),
            Self::Select => args[if a.to_i64() != 0 { 1 } else { 2 }],
            Self::IsNan => a.to_f64().is_nan().into(),
            Self::Eq => order().is_some_and(Ordering::is_eq).into(),
            Self::Lt => order().is_some_and(Ordering::is_lt).into(),
            Self::Le => order().is_some_and(Ordering::is_le).into(),
            Self::Max | Self::Min => match order() {
                None => Scalar::Float(f64::NAN),
                Some(order) if order.is_ge() == (self == Self::Max) => a,
                Some(_) => b,
            },
            Self::Not if operand == DType::Bool => (a.to_i64() == 0).into(),
            _ if operand.is_float() => Scalar::Float(self.on_floats(a.to_f64(), b.to_f64())),
            _ => Scalar::Int(operand.wrap(self.on_integers(operand, a.to_i64(), b.to_i64()))),
        }
    }

    fn on_floats(self, a: f64, b: f64) -> f64 {
        match self {
            Self::Detach => a,
            Self::Neg => -a,
            Self::Abs => a.abs(),
            Self::Floor => a.floor(),
            Self::Ceil => a.ceil(),
            Self::Round => a.round_ties_even(),
            Self::Sqrt => a.sqrt(),
            Self::Exp => a.exp(),
            Self::Expm1 => a.exp_m1(),
            Self::Log => a.ln(),
            Self::Log1p => a.ln_1p(),
            Self::Log2 => a.log2(),
            Self::Log10 => a.log10(),
            Self::Erf => libm::erf(a),
            Self::Gelu => 0.5 * a * (1.0 + libm::erf(a * FRAC_1_SQRT_2)),
            Self::GeluTanh => {
                let [linear, cubic] = Self::GELU_CUBIC;
                0.5 * a * (1.0 + (a * (linear + cubic * a * a)).tanh())
            }
            Self::Sigmoid => 1.0 / (1.0 + (-a).exp()),
            Self::Sin => a.sin(),
            Self::Cos => a.cos(),
            Self::Tan => a.tan(),
            Self::Asin => a.asin(),
            Self::Acos => a.acos(),
            Self::Atan => a.atan(),
            Self::Sinh => a.sinh(),
            Self::Cosh => a.cosh(),
            Self::Tanh => a.tanh(),
            Self::Asinh => libm::asinh(a),
            Self::Acosh => libm::acosh(a),
            Self::Atanh => libm::atanh(a),
            Self::Add => a + b,
            Self::Sub => a - b,
            Self::Mul => a * b,
            Self::Div => a / b,
            Self::Rem => a % b,
            Self::Pow => a.powf(b),
            _ => unreachable!("{self:?} does not accept floats"),
        }
    }

    fn on_integers(self, dtype: DType, a: i64, b: i64) -> i64 {
        let unsigned = dtype.is_unsigned();
        let shift = u32::try_from(b).unwrap_or(u32::MAX);
        match self {
            Self::Neg => a.wrapping_neg(),
            Self::Abs if unsigned => a,
            Self::Abs => a.wrapping_abs(),
            Self::Not => !a,
            Self::Add => a.wrapping_add(b),
            Self::Sub => a.wrapping_sub(b),
            Self::Mul => a.wrapping_mul(b),
            Self::Div | Self::Rem if b == 0 => 0,
            Self::Div if unsigned => (a as u64 / b as u64) as i64,
            Self::Div => a.wrapping_div(b),
            Self::Rem if unsigned => (a as u64 % b as u64) as i64,
            Self::Rem => a.wrapping_rem(b),
            Self::Pow if b < 0 && !unsigned && a.unsigned_abs() != 1 => 0,
            Self::Pow => (0..64).rev().fold(1, |power: i64, bit| {
                power.wrapping_mul(power).wrapping_mul(if b >> bit & 1 == 1 { a } else { 1 })
            }),
            Self::And => a & b,
            Self::Or => a | b,
            Self::Xor => a ^ b,
            Self::Shl => a.unbounded_shl(shift),
            Self::Shr if unsigned => (a as u64).unbounded_shr(shift) as i64,
            Self::Shr => a.unbounded_shr(shift),
            _ => unreachable!("{self:?} does not accept integers"),
        }
    }

    pub fn name(self) -> String {
        match self {
            Self::Cast(to) => to.to_string(),
            Self::GeluTanh => "gelu_tanh".into(),
            _ => format!("{self:?}").to_lowercase(),
        }
    }
}

/// A way to fold many values into one, in any order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Reduction {
    Sum,
    Product,
    Max,
    Min,
}

impl Reduction {
    pub fn func(self) -> Func {
        match self {
            Self::Sum => Func::Add,
            Self::Product => Func::Mul,
            Self::Max => Func::Max,
            Self::Min => Func::Min,
        }
    }

    /// The result of folding no values.
    pub fn identity(self, dtype: DType) -> Scalar {
        match self {
            Self::Sum => Scalar::of(dtype, 0.0),
            Self::Product => Scalar::of(dtype, 1.0),
            Self::Max => dtype.range().0,
            Self::Min => dtype.range().1,
        }
    }

    pub fn name(self) -> &'static str {
        ["sum", "product", "max", "min"][self as usize]
    }
}

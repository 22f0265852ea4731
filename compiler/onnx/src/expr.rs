//! Elementwise formulas, so that a lowering reads like its definition.

use std::ops;

use einfuse_core::{DType, Dim, Func, Scalar};
use einfuse_ir::{Builder, Result, Value};

#[derive(Clone)]
pub(crate) enum Expr {
    Value(Value),
    /// Takes the type of the operand beside it, as does `Length`.
    Number(f64),
    Length(Dim),
    Apply(Func, Vec<Expr>),
}

/// Starts a formula.
pub(crate) fn e(operand: impl Into<Expr>) -> Expr {
    operand.into()
}

impl From<&Value> for Expr {
    fn from(value: &Value) -> Self {
        Self::Value(value.clone())
    }
}

impl From<Value> for Expr {
    fn from(value: Value) -> Self {
        Self::Value(value)
    }
}

impl From<&Expr> for Expr {
    fn from(expr: &Expr) -> Self {
        expr.clone()
    }
}

impl From<f64> for Expr {
    fn from(number: f64) -> Self {
        Self::Number(number)
    }
}

impl From<&Dim> for Expr {
    fn from(length: &Dim) -> Self {
        Self::Length(length.clone())
    }
}

impl From<Dim> for Expr {
    fn from(length: Dim) -> Self {
        Self::Length(length)
    }
}

macro_rules! unary {
    ($($name:ident: $func:ident),*) => {$(
        pub fn $name(&self) -> Self {
            self.apply(Func::$func)
        }
    )*};
}

macro_rules! binary {
    ($($name:ident: $func:ident),*) => {$(
        pub fn $name(&self, other: impl Into<Self>) -> Self {
            self.with(Func::$func, other)
        }
    )*};
}

impl Expr {
    unary!(abs: Abs, sqrt: Sqrt, exp: Exp, expm1: Expm1, log: Log, log1p: Log1p, tanh: Tanh);
    unary!(gelu: Gelu, gelu_tanh: GeluTanh);
    unary!(sigmoid: Sigmoid, floor: Floor, ceil: Ceil, round: Round, is_nan: IsNan, cos: Cos);
    binary!(max: Max, min: Min, pow: Pow, eq: Eq, lt: Lt, le: Le);

    pub fn apply(&self, func: Func) -> Self {
        Self::Apply(func, vec![self.clone()])
    }

    pub fn with(&self, func: Func, other: impl Into<Self>) -> Self {
        Self::Apply(func, vec![self.clone(), other.into()])
    }

    pub fn gt(&self, other: impl Into<Self>) -> Self {
        other.into().lt(self)
    }

    pub fn ge(&self, other: impl Into<Self>) -> Self {
        other.into().le(self)
    }

    pub fn clamp(&self, low: impl Into<Self>, high: impl Into<Self>) -> Self {
        self.max(low).min(high)
    }

    /// Converts floats to an integer type, holding them within its range.
    pub fn saturate(&self, to: DType) -> Self {
        let (least, greatest) = to.range();
        let float = |limit: Scalar| limit.cast(to, DType::F64).to_f64();
        self.clamp(float(least), float(greatest)).cast(to)
    }

    pub fn sum(terms: Vec<Self>) -> Self {
        terms.into_iter().reduce(ops::Add::add).unwrap_or(Self::Number(0.0))
    }

    pub fn cast(&self, to: DType) -> Self {
        self.apply(Func::Cast(to))
    }

    pub fn select(&self, if_true: impl Into<Self>, if_false: impl Into<Self>) -> Self {
        Self::Apply(Func::Select, vec![self.clone(), if_true.into(), if_false.into()])
    }

    /// The remainder with the divisor's sign.
    pub fn modulo(&self, divisor: impl Into<Self>) -> Self {
        let divisor = divisor.into();
        let rest = self % &divisor;
        let has_other_sign = !rest.eq(0.0) & (rest.lt(0.0) ^ divisor.lt(0.0));
        has_other_sign.select(&rest + divisor, &rest)
    }

    pub fn lower(&self, builder: &mut Builder) -> Result<Value> {
        self.lower_as(builder, DType::F64)
    }

    /// `None` where only numbers and lengths are involved.
    fn dtype(&self) -> Option<DType> {
        match self {
            Self::Value(value) => Some(value.dtype),
            Self::Number(_) | Self::Length(_) => None,
            Self::Apply(Func::Cast(to), _) => Some(*to),
            Self::Apply(Func::IsNan | Func::Eq | Func::Lt | Func::Le, _) => Some(DType::Bool),
            Self::Apply(func, operands) => operand_type(*func, operands),
        }
    }

    fn lower_as(&self, builder: &mut Builder, wanted: DType) -> Result<Value> {
        match self {
            Self::Value(value) => Ok(value.clone()),
            Self::Number(number) => Ok(builder.scalar(wanted, *number)),
            Self::Length(length) => {
                let length = builder.length(length);
                builder.cast(&length, wanted)
            }
            Self::Apply(func, operands) => {
                let untyped = match func {
                    Func::Cast(to) => *to,
                    Func::IsNan | Func::Eq | Func::Lt | Func::Le => DType::F64,
                    _ => wanted,
                };
                let dtype = operand_type(*func, operands).unwrap_or(untyped);
                let values = operands.iter().map(|operand| operand.lower_as(builder, dtype));
                let values: Vec<Value> = values.collect::<Result<_>>()?;
                builder.map(*func, &values.iter().collect::<Vec<_>>())
            }
        }
    }
}

fn operand_type(func: Func, operands: &[Expr]) -> Option<DType> {
    operands.iter().skip(usize::from(func == Func::Select)).find_map(Expr::dtype)
}

macro_rules! operators {
    ($left:ty) => {
        operators!($left; Add add Add, Sub sub Sub, Mul mul Mul, Div div Div, Rem rem Rem);
        operators!($left; BitAnd bitand And, BitOr bitor Or, BitXor bitxor Xor, Shl shl Shl, Shr shr Shr);

        impl ops::Neg for $left {
            type Output = Expr;
            fn neg(self) -> Expr {
                Expr::Apply(Func::Neg, vec![self.into()])
            }
        }

        impl ops::Not for $left {
            type Output = Expr;
            fn not(self) -> Expr {
                Expr::Apply(Func::Not, vec![self.into()])
            }
        }
    };
    ($left:ty; $($trait:ident $method:ident $func:ident),*) => {$(
        impl<T: Into<Expr>> ops::$trait<T> for $left {
            type Output = Expr;
            fn $method(self, other: T) -> Expr {
                Expr::Apply(Func::$func, vec![self.into(), other.into()])
            }
        }
    )*};
}
operators!(Expr);
operators!(&Expr);

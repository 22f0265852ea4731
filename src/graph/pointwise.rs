//! Elementwise operations.

use std::ops;

use einfuse_ir::{self as ir, ensure};
use einfuse_plan::{Func, Scalar};

use super::{Graph, Value};
use crate::{DType, lock};

/// A [`Value`], a reference to one, or a plain number, which takes the type of the other operands.
#[derive(Clone, Debug)]
pub struct Operand(Kind);

#[derive(Clone, Debug)]
enum Kind {
    Value(Value),
    Number(Scalar),
}

macro_rules! operands {
    ($($from:ty: $x:ident => $kind:expr),* $(,)?) => {$(
        impl From<$from> for Operand {
            fn from($x: $from) -> Self {
                Self($kind)
            }
        }
    )*};
}
operands! {
    Value: x => Kind::Value(x),
    &Value: x => Kind::Value(x.clone()),
    f64: x => Kind::Number(Scalar::Float(x)),
    f32: x => Kind::Number(Scalar::Float(x.into())),
    i64: x => Kind::Number(Scalar::Int(x)),
    i32: x => Kind::Number(Scalar::Int(x.into())),
}

/// A number as a `dtype`, which for an integer type must hold it exactly.
pub(super) fn typed(number: Scalar, dtype: DType) -> ir::Result<Scalar> {
    let held = number.cast(DType::I64, dtype.computed());
    ensure!(
        dtype.is_float() || held.to_f64() == number.to_f64(),
        "{dtype} cannot hold {number}; cast the tensor first"
    );
    Ok(held)
}

impl Graph {
    #[track_caller]
    fn map<const N: usize>(&self, operator: &'static str, func: Func, operands: [Operand; N]) -> Value {
        let numbers =
            operands.each_ref().map(|x| if let Kind::Number(number) = x.0 { Some(number) } else { None });
        let values =
            operands.iter().filter_map(|x| if let Kind::Value(value) = &x.0 { Some(value) } else { None });
        self.record(operator, &values.collect::<Vec<_>>(), move |builder, values| {
            let typed_by = &values[usize::from(func == Func::Select)..];
            let dtype = typed_by.first().map_or(DType::F32, |value| value.dtype);
            let (mut values, mut operands) = (values.iter(), Vec::new());
            for number in numbers {
                match number {
                    Some(number) => operands.push(builder.full(dtype, typed(number, dtype)?, &[])?),
                    None => operands.extend(values.next().map(|&value| value.clone())),
                }
            }
            if func == Func::Div {
                operands[1] = builder.divisor(&operands[1])?;
            }
            builder.map(func, &operands.iter().collect::<Vec<_>>())
        })
    }
}

macro_rules! functions {
    ($($(#[$doc:meta])* $name:ident => $func:ident,)*) => {$(
        $(#[$doc])*
        #[track_caller]
        pub fn $name(&self) -> Self {
            self.graph.map(stringify!($name), Func::$func, [self.into()])
        }
    )*};
}

macro_rules! binary_functions {
    ($($(#[$doc:meta])* $name:ident($a:ident, $b:ident) => $func:ident $operands:tt,)*) => {$(
        $(#[$doc])*
        #[track_caller]
        pub fn $name(&self, other: impl Into<Operand>) -> Self {
            let ($a, $b) = (Operand::from(self), other.into());
            self.graph.map(stringify!($name), Func::$func, $operands)
        }
    )*};
}

impl Value {
    functions! {
        /// The magnitude.
        abs => Abs,
        /// eˣ.
        exp => Exp,
        /// The natural logarithm.
        log => Log,
        /// The square root.
        sqrt => Sqrt,
        /// The sine, of radians.
        sin => Sin,
        /// The cosine, of radians.
        cos => Cos,
        /// The hyperbolic tangent.
        tanh => Tanh,
        /// The error function.
        erf => Erf,
        /// The exact GELU, x·(1 + erf(x/√2))/2.
        gelu => Gelu,
        /// 1 / (1 + e⁻ˣ).
        sigmoid => Sigmoid,
        /// Rounds down.
        floor => Floor,
        /// Rounds up.
        ceil => Ceil,
        /// Rounds to the nearest integer, and halves to the even one.
        round => Round,
        /// Whether each element is NaN.
        is_nan => IsNan,
    }

    binary_functions! {
        /// Raises to a power.
        pow(a, b) => Pow [a, b],
        /// The greater of the two; NaN if either is.
        maximum(a, b) => Max [a, b],
        /// The lesser of the two; NaN if either is.
        minimum(a, b) => Min [a, b],
        /// `self == other`, as booleans.
        equal(a, b) => Eq [a, b],
        /// `self < other`, as booleans.
        less(a, b) => Lt [a, b],
        /// `self <= other`, as booleans.
        less_equal(a, b) => Le [a, b],
        /// `self > other`, as booleans.
        greater(a, b) => Lt [b, a],
        /// `self >= other`, as booleans.
        greater_equal(a, b) => Le [b, a],
    }

    /// Chooses by a boolean tensor, as NumPy's `where` does. Two plain numbers give `f32`.
    #[track_caller]
    pub fn select(&self, if_true: impl Into<Operand>, if_false: impl Into<Operand>) -> Self {
        self.graph.map("select", Func::Select, [self.into(), if_true.into(), if_false.into()])
    }

    /// Converts each element, as [`Tensor::cast`](crate::Tensor::cast) does.
    #[track_caller]
    pub fn cast(&self, to: DType) -> Self {
        self.unary("cast", move |builder, x| builder.cast(x, to))
    }

    /// Zeroes each element with this probability, and scales the rest to keep the mean. Each run draws a new
    /// mask, which is never stored: see [`SessionOptions::seed`](crate::SessionOptions::seed).
    #[track_caller]
    pub fn dropout(&self, probability: f64) -> Self {
        let stream = lock(&self.graph.0).stream();
        self.unary("dropout", move |builder, x| builder.dropout(x, probability, stream))
    }

    /// The greater of x and 0.
    #[track_caller]
    pub fn relu(&self) -> Self {
        self.graph.map("relu", Func::Max, [self.into(), 0.into()])
    }

    /// x·sigmoid(x).
    #[track_caller]
    pub fn silu(&self) -> Self {
        self * self.sigmoid()
    }
}

macro_rules! operators {
    ($value:ty) => {
        operators!($value: Add add Add, Sub sub Sub, Mul mul Mul, Div div Div, BitAnd bitand And, BitOr bitor Or);
        operators!(f64, $value: Add add, Sub sub, Mul mul, Div div);
        operators!(prefix $value: Neg neg, Not not);
    };
    (f64, $value:ty: $($trait:ident $method:ident),*) => {$(
        impl ops::$trait<$value> for f64 {
            type Output = Value;
            #[track_caller]
            fn $method(self, other: $value) -> Value {
                other.graph.map(stringify!($method), Func::$trait, [self.into(), Value::clone(&other).into()])
            }
        }
    )*};
    (prefix $value:ty: $($trait:ident $method:ident),*) => {$(
        impl ops::$trait for $value {
            type Output = Value;
            #[track_caller]
            fn $method(self) -> Value {
                self.graph.map(stringify!($method), Func::$trait, [Value::clone(&self).into()])
            }
        }
    )*};
    ($value:ty: $($trait:ident $method:ident $func:ident),*) => {$(
        impl<T: Into<Operand>> ops::$trait<T> for $value {
            type Output = Value;
            #[track_caller]
            fn $method(self, other: T) -> Value {
                self.graph.map(stringify!($method), Func::$func, [Value::clone(&self).into(), other.into()])
            }
        }
    )*};
}
operators!(Value);
operators!(&Value);

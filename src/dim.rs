//! Lengths that may mention named dimensions.

use std::{fmt, ops};

use einfuse_plan::Symbol;

/// The length of an axis: a number, a named dimension, or sums, products and rounded quotients of those.
///
/// ```
/// use einfuse::{Dim, shape};
///
/// let [rows, columns] = shape!["batch", Dim::from("heads") * 64];
/// assert_eq!((rows.size(), columns.to_string()), (None, "64*heads".into()));
/// assert_eq!(((Dim::from("width") + 1) / 2).to_string(), "(width + 1)//2");
/// ```
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Dim(pub(crate) einfuse_plan::Dim);

/// An array of [`Dim`]s, for a shape that mixes names and numbers: `shape!["batch", 384]`.
#[macro_export]
macro_rules! shape {
    ($($length:expr),* $(,)?) => {
        ::core::convert::identity::<[$crate::Dim; _]>([$($crate::Dim::from($length)),*])
    };
}

impl Dim {
    /// The length as a number, unless it mentions a dimension.
    pub fn size(&self) -> Option<usize> {
        self.0.as_const()?.try_into().ok()
    }
}

impl From<&str> for Dim {
    fn from(name: &str) -> Self {
        Self(einfuse_plan::Dim::named(Symbol::new(name)))
    }
}

impl From<&Dim> for Dim {
    fn from(dim: &Dim) -> Self {
        dim.clone()
    }
}

macro_rules! from_integers {
    ($($integer:ty),*) => {$(
        impl From<$integer> for Dim {
            fn from(size: $integer) -> Self {
                Self(einfuse_plan::Dim::new(i64::try_from(size).unwrap_or(i64::MAX)))
            }
        }
    )*};
}
from_integers!(i32, i64, usize);

macro_rules! operators {
    ($($trait:ident $method:ident),*) => {$(
        impl<T: Into<Dim>> ops::$trait<T> for Dim {
            type Output = Dim;
            fn $method(self, other: T) -> Dim {
                Dim(self.0.$method(other.into().0))
            }
        }
    )*};
}
operators!(Add add, Sub sub, Mul mul);

/// Rounds down. As with integers, it panics if the divisor is 0.
impl ops::Div<u32> for Dim {
    type Output = Dim;
    fn div(self, divisor: u32) -> Dim {
        Dim(self.0.div_floor(divisor.into()))
    }
}

impl fmt::Display for Dim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl fmt::Debug for Dim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

//! Floating-point arithmetic in every format and rounding mode.

use super::decoder::Decoder;
use super::rounding::{Exact, Format, Rounding};
use super::unknown;
use crate::fault::Result;
use crate::machine::Op;
use crate::ptx::Type;

/// How an instruction reads and writes numbers of one format.
#[derive(Clone, Copy)]
pub(super) struct Style {
    pub format: Format,
    pub mode: Rounding,
    pub flushes: bool,
    pub saturates: bool,
    pub rectifies: bool,
}

impl Style {
    pub fn plain(format: Format) -> Self {
        Self { format, mode: Rounding::NearestEven, flushes: false, saturates: false, rectifies: false }
    }

    pub fn read(self, bits: u64) -> f64 {
        self.format.value(if self.flushes { self.format.flush(bits) } else { bits })
    }

    pub fn write(self, exact: Exact) -> u64 {
        let bits = self.format.round(exact, self.mode);
        let bits = if self.flushes { self.format.flush(bits) } else { bits };
        if !self.saturates && !self.rectifies {
            return bits;
        }
        match self.format.value(bits) {
            value if value <= 0.0 || value.is_nan() && self.saturates => 0,
            value if value > 1.0 && self.saturates => self.format.nearest(1.0),
            _ => bits,
        }
    }
}

pub(super) fn is_packed(ty: Type) -> bool {
    matches!(ty, Type::F16x2 | Type::Bf16x2)
}

/// The lesser or greater of two numbers. A lone NaN is passed over, and -0 is less than +0.
pub(super) fn extreme(a: f64, b: f64, greater: bool) -> f64 {
    if a.is_nan() || !b.is_nan() && b.total_cmp(&a).is_gt() == greater { b } else { a }
}

type Function = fn([f64; 3], Rounding) -> Exact;

impl Decoder<'_> {
    pub(super) fn float(&mut self, name: &str) -> Result<Op> {
        let ty = self.take_type()?;
        let Some(format) = Format::of(ty) else { return unknown() };
        let style = Style {
            format,
            mode: self.take_parsed(Rounding::named).unwrap_or(Rounding::NearestEven),
            flushes: self.take("ftz"),
            saturates: self.take("sat"),
            rectifies: self.take("relu"),
        };
        let (arity, function) = self.float_function(name, ty)?;
        let half = move |[a, b, c, _]: [u64; 4]| {
            style.write(function([style.read(a), style.read(b), style.read(c)], style.mode))
        };
        if is_packed(ty) {
            self.lanewise(ty, &[ty; 3][..arity], move |values| {
                half(values) | half(values.map(|v| v >> 16)) << 16
            })
        } else {
            self.lanewise(ty, &[ty; 3][..arity], half)
        }
    }

    /// The approximations that kernels lean on are as far off as the manual lets them be, or nearly.
    fn float_function(&mut self, name: &str, ty: Type) -> Result<(usize, Function)> {
        let approximate = self.take("approx");
        Ok(match (name, approximate) {
            ("add", false) => (2, |[a, b, _], mode| Exact::fma(a, 1.0, b, mode)),
            ("sub", false) => (2, |[a, b, _], mode| Exact::fma(a, 1.0, -b, mode)),
            ("mul", false) => (2, |[a, b, _], _| Exact::product(a, b)),
            ("fma" | "mad", false) => (3, |[a, b, c], mode| Exact::fma(a, b, c, mode)),
            ("div", true) => (2, |[a, b, _], _| {
                (a * if b.abs() > 2f64.powi(126) { 0.0 / b } else { reciprocal(b) }).into()
            }),
            ("div", false) if self.take("full") => (2, |[a, b, _], _| (a * reciprocal(b)).into()),
            ("div", false) => (2, |[a, b, _], _| Exact::quotient(a, b)),
            ("rcp", true) if ty == Type::F64 => (1, |[a, ..], _| high_word(1.0 / high_word(a)).into()),
            ("rcp", true) => (1, |[a, ..], _| truncate::<24>(1.0 / a).into()),
            ("rcp", false) => (1, |[a, ..], _| Exact::quotient(1.0, a)),
            ("sqrt", _) => (1, |[a, ..], _| Exact::root(a)),
            ("rsqrt", true) => (1, |[a, ..], _| (1.0 / a.sqrt()).into()),
            ("ex2", true) => (1, |[a, ..], _| truncate::<23>(a.exp2()).into()),
            ("lg2", true) => (1, |[a, ..], _| a.log2().into()),
            ("sin", true) => (1, |[a, ..], _| a.sin().into()),
            ("cos", true) => (1, |[a, ..], _| a.cos().into()),
            ("tanh", true) => (1, |[a, ..], _| round::<11>(a.tanh()).into()),
            ("neg", false) => (1, |[a, ..], _| (-a).into()),
            ("abs", false) => (1, |[a, ..], _| a.abs().into()),
            ("copysign", false) => (2, |[a, b, _], _| b.copysign(a).into()),
            ("min", false) if self.take("NaN") => (2, |[a, b, _], _| keep_nan(a, b, false).into()),
            ("max", false) if self.take("NaN") => (2, |[a, b, _], _| keep_nan(a, b, true).into()),
            ("min", false) => (2, |[a, b, _], _| extreme(a, b, false).into()),
            ("max", false) => (2, |[a, b, _], _| extreme(a, b, true).into()),
            _ => return unknown(),
        })
    }
}

fn keep_nan(a: f64, b: f64, greater: bool) -> f64 {
    if a.is_nan() || b.is_nan() { f64::NAN } else { extreme(a, b, greater) }
}

/// Keeps so many significant bits.
#[inline(always)]
pub(super) fn truncate<const BITS: u32>(value: f64) -> f64 {
    f64::from_bits(value.to_bits() >> (53 - BITS) << (53 - BITS))
}

/// The same to the nearest.
#[inline(always)]
pub(super) fn round<const BITS: u32>(value: f64) -> f64 {
    if value.is_nan() {
        value
    } else {
        truncate::<BITS>(f64::from_bits(value.to_bits() + (1 << (52 - BITS))))
    }
}

/// A fast division multiplies by this, and so rounds twice.
#[inline(always)]
pub(super) fn reciprocal(value: f64) -> f64 {
    round::<24>(1.0 / value)
}

fn high_word(value: f64) -> f64 {
    if value.is_nan() { f64::NAN } else { f64::from_bits(value.to_bits() >> 32 << 32) }
}

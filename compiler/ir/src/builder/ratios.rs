//! Follows a length through floating-point arithmetic and back, as in `int(ceil(width / 7) * 7)`.
//!
//! A float is followed only while it provably rounds to the same whole numbers as a ratio of lengths does. That needs
//! the lengths to be small, which is guarded only if the float becomes an integer again.

use einfuse_core::{DType, Dim, Func, Scalar};

use super::Builder;
use super::fold::{Known, is_moderate};

const LARGEST_DENOMINATOR: i64 = 1 << 16;
/// A factor such as 0.7 is taken for a fraction with a denominator up to this.
const LARGEST_GUESS: i64 = 1 << 10;
const MOST_MARGINS: usize = 32;

/// A float that stands for `numerator / denominator`.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Ratio {
    numerator: Dim,
    denominator: i64,
    accuracy: Accuracy,
    /// Lengths that must not be negative for that to be so.
    margins: Vec<Dim>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Accuracy {
    Exact,
    /// It is exact where the ratio is whole, and otherwise lies between the same whole numbers.
    Rounded,
    /// The same, but it may be slightly above a whole ratio.
    Above,
    /// As `Rounded`, after a second rounding that leaves no bits to spare for a third.
    Shifted,
}

impl Ratio {
    fn exact(numerator: Dim, denominator: i64) -> Self {
        Self { numerator, denominator, accuracy: Accuracy::Exact, margins: Vec::new() }
    }

    pub(super) fn of_length(length: Dim, dtype: DType) -> Option<Self> {
        Self::exact(length, 1).held_in(dtype, [])
    }

    /// An operand, if the float is exactly its ratio.
    fn of_operand(known: &Known) -> Option<Self> {
        match known {
            Known::Ratio(ratio) => (ratio.accuracy == Accuracy::Exact).then(|| Self::clone(ratio)),
            Known::Number(number) => {
                let mut powers = (0..=LARGEST_DENOMINATOR.ilog2()).map(|exponent| 1_i64 << exponent);
                let scaled = |denominator: i64| number.to_f64() * denominator as f64;
                let denominator = powers.find(|&power| scaled(power).fract() == 0.0)?;
                Some(Self::exact(Dim::new(scaled(denominator) as i64), denominator))
                    .filter(|ratio| is_moderate(&ratio.numerator))
            }
            Known::Length(_) => None,
        }
    }

    /// The simple fraction that a positive factor was rounded from, with the accuracy of a product by it.
    fn of_factor(factor: f64, dtype: DType) -> Option<Self> {
        let unit = 1.0 / (1_i64 << mantissa_bits(dtype)?) as f64;
        (1..=LARGEST_GUESS).find_map(|denominator| {
            let numerator = Some((factor * denominator as f64).round()).filter(|n| (1.0..1e9).contains(n))?;
            // Within half a unit, a product that should be whole rounds back to that whole number.
            let accuracy = match factor.mul_add(denominator as f64, -numerator) / numerator {
                error if error.abs() <= unit / 2.0 => Accuracy::Rounded,
                error if (0.0..=unit).contains(&error) => Accuracy::Above,
                _ => return None,
            };
            Some(Self { accuracy, ..Self::exact(Dim::new(numerator as i64), denominator) })
        })
    }

    /// Adds the conditions under which a float of this type has the stated accuracy, and those of its operands.
    fn held_in<const N: usize>(mut self, dtype: DType, operands: [&Self; N]) -> Option<Self> {
        // Two bits to spare keep an error of rounding below the distance to the next whole number.
        let limit =
            Dim::new(1 << (mantissa_bits(dtype)? - if self.accuracy == Accuracy::Exact { 0 } else { 2 }));
        let own = [&limit - &self.numerator, limit + &self.numerator];
        for margin in operands.iter().flat_map(|operand| &operand.margins).chain(&own) {
            if !margin.is_non_negative() && !self.margins.contains(margin) {
                self.margins.push(margin.clone());
            }
        }
        let is_small = self.denominator <= LARGEST_DENOMINATOR && self.margins.len() <= MOST_MARGINS;
        (is_small && is_moderate(&self.numerator)).then_some(self)
    }
}

fn mantissa_bits(dtype: DType) -> Option<u32> {
    match dtype {
        DType::F32 => Some(f32::MANTISSA_DIGITS),
        DType::F64 => Some(f64::MANTISSA_DIGITS),
        _ => None,
    }
}

impl Builder<'_> {
    /// A function of floats, of which some are ratios.
    pub(super) fn apply_to_ratios(&mut self, func: Func, dtype: DType, args: &[Known]) -> Option<Known> {
        let ratio = match (func, args) {
            (Func::Cast(DType::I32 | DType::I64), [Known::Ratio(x)]) => {
                return self.truncated(x).map(Known::from);
            }
            (Func::Cast(to), [x]) => Ratio::of_operand(x)?.held_in(to, [])?,
            (Func::Floor | Func::Ceil, [Known::Ratio(x)]) => self.rounded(x, func == Func::Ceil)?,
            (Func::Mul, [x, Known::Number(factor)] | [Known::Number(factor), x]) => {
                let exact = Ratio::of_operand(&Known::Number(*factor));
                let factor = exact.or_else(|| Ratio::of_factor(factor.to_f64(), dtype))?;
                product(&Ratio::of_operand(x)?, &factor, dtype)?
            }
            (Func::Neg, [_]) => {
                return self.apply_to_ratios(Func::Sub, dtype, &[Scalar::Float(0.0).into(), args[0].clone()]);
            }
            (Func::Add | Func::Sub, [Known::Ratio(x), Known::Number(whole)])
                if x.accuracy == Accuracy::Rounded && whole.to_f64().fract() == 0.0 =>
            {
                let shift = Ratio::of_operand(&args[1])?.numerator * x.denominator;
                let numerator = &x.numerator + if func == Func::Add { shift } else { -shift };
                Ratio { accuracy: Accuracy::Shifted, ..Ratio::exact(numerator, x.denominator) }
                    .held_in(dtype, [x])?
            }
            (_, [a, b]) => self.combined(func, &Ratio::of_operand(a)?, &Ratio::of_operand(b)?, dtype)?,
            _ => return None,
        };
        Some(Known::Ratio(Box::new(ratio)))
    }

    fn combined(&self, func: Func, a: &Ratio, b: &Ratio, dtype: DType) -> Option<Ratio> {
        // The denominators of exact ratios are powers of two.
        let common = a.denominator.max(b.denominator);
        let [x, y] = [a, b].map(|ratio| &ratio.numerator * (common / ratio.denominator));
        let result = match func {
            Func::Add => Ratio::exact(x + y, common),
            Func::Sub => Ratio::exact(x - y, common),
            Func::Max | Func::Min => Ratio::exact(self.proved_extreme(func, &x, &y)?, common),
            Func::Mul => return product(a, b, dtype),
            Func::Div => {
                let divisor = y.as_const().filter(|&divisor| divisor > 0)?;
                let accuracy = if divisor.count_ones() == 1 { Accuracy::Exact } else { Accuracy::Rounded };
                Ratio { accuracy, ..Ratio::exact(x, divisor) }
            }
            _ => return None,
        };
        result.held_in(dtype, [a, b])
    }

    fn rounded(&self, x: &Ratio, up: bool) -> Option<Ratio> {
        (!up || x.accuracy != Accuracy::Above).then_some(())?;
        let whole = self.quotient(&(&x.numerator + if up { x.denominator - 1 } else { 0 }), x.denominator)?;
        Some(Ratio { margins: x.margins.clone(), ..Ratio::exact(whole, 1) })
    }

    fn truncated(&mut self, x: &Ratio) -> Option<Dim> {
        let Ratio { numerator, mut margins, .. } = self.rounded(x, false)?;
        margins.extend((x.denominator > 1).then(|| x.numerator.clone()));
        margins.iter().all(|margin| self.size_of(margin) >= 0).then_some(())?;
        for margin in &margins {
            self.is_at_most(&Dim::ZERO, margin);
        }
        Some(numerator)
    }
}

/// The product of an exact ratio and a factor, whose accuracy it takes.
fn product(x: &Ratio, factor: &Ratio, dtype: DType) -> Option<Ratio> {
    let numerator = &x.numerator * &factor.numerator;
    // An error that is upwards in a positive product is downwards in a negative one.
    let margins = Vec::from_iter((factor.accuracy == Accuracy::Above).then(|| numerator.clone()));
    let denominator = x.denominator * factor.denominator;
    Ratio { numerator, denominator, accuracy: factor.accuracy, margins }.held_in(dtype, [x, factor])
}

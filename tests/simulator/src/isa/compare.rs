//! Comparisons and selection.

use std::cmp::Ordering;

use super::decoder::Decoder;
use super::float::{Style, is_packed};
use super::operands::per_lane;
use super::rounding::Format;
use super::unknown;
use crate::fault::Result;
use crate::machine::Op;
use crate::machine::registers::{Register, Value};
use crate::ptx::Type;

/// The outcomes for which a comparison holds.
#[derive(Clone, Copy)]
pub(super) struct Relation {
    less: bool,
    equal: bool,
    greater: bool,
    unordered: bool,
}

impl Relation {
    pub fn named(word: &str) -> Option<Self> {
        let (stem, unordered) = word.strip_suffix('u').map_or((word, word == "nan"), |stem| (stem, true));
        let (less, equal, greater) = match stem {
            "eq" => (false, true, false),
            "ne" => (true, false, true),
            "lt" | "lo" => (true, false, false),
            "le" | "ls" => (true, true, false),
            "gt" | "hi" => (false, false, true),
            "ge" | "hs" => (false, true, true),
            "num" => (true, true, true),
            "nan" => (false, false, false),
            _ => return None,
        };
        Some(Self { less, equal, greater, unordered })
    }

    /// Written without branches, so that a loop over lanes vectorises.
    #[inline(always)]
    pub fn holds<T: PartialOrd>(self, a: T, b: T) -> bool {
        let (less, equal, greater) = (a < b, a == b, a > b);
        less & self.less
            | equal & self.equal
            | greater & self.greater
            | !(less | equal | greater) & self.unordered
    }
}

impl Decoder<'_> {
    pub(super) fn compare(&mut self, to_predicate: bool) -> Result<Op> {
        let result = if to_predicate { Type::Pred } else { self.take_type()? };
        let ty = self.take_type()?;
        let Some(relation) = self.take_parsed(Relation::named).filter(|_| !is_packed(ty)) else {
            return unknown();
        };
        let style = Format::of(ty).map(|format| Style { flushes: self.take("ftz"), ..Style::plain(format) });
        let truth = Format::of(result).map_or(u64::MAX, |format| format.nearest(1.0));
        let mut sources = self.sources(&[ty; 2])?;
        let mut negated = false;
        let join = self.take_one(&["and", "or", "xor"]);
        if join.is_some() {
            let condition = self.condition(3)?;
            sources.push(Register { slot: condition.slot, bits: 32 });
            negated = condition.negated;
        }
        let join: fn(bool, bool) -> bool = match join {
            Some("and") => |a, b| a & b,
            Some("xor") => |a, b| a ^ b,
            _ => |a, b| a | b,
        };
        let function = move |[a, b, c, _]: [u64; 4]| {
            let holds = match style {
                Some(style) => relation.holds(style.read(a), style.read(b)),
                None => relation.holds(ty.integer(a), ty.integer(b)),
            };
            [holds, !holds].map(|holds| join(holds, bool::from_raw(c) != negated).to_raw() & truth)
        };
        Ok(per_lane(self.destination_and_predicate(result)?.to_vec(), sources, Box::new(function)))
    }

    pub(super) fn select(&mut self) -> Result<Op> {
        let ty = self.take_type()?;
        self.lanewise(ty, &[ty, ty, Type::Pred], |[a, b, c, _]| if bool::from_raw(c) { a } else { b })
    }

    pub(super) fn test_class(&mut self) -> Result<Op> {
        let ty = self.take_type()?;
        let test = self.take_parsed(|word| -> Option<fn(f64, f64) -> bool> {
            Some(match word {
                "finite" => |value, _| value.is_finite(),
                "infinite" => |value, _| value.is_infinite(),
                "number" => |value, _| !value.is_nan(),
                "notanumber" => |value, _| value.is_nan(),
                "normal" => |value, flushed| value.is_finite() && value == flushed,
                "subnormal" => |value, flushed| value.partial_cmp(&flushed).is_some_and(Ordering::is_ne),
                _ => return None,
            })
        });
        let (Some(format), Some(test)) = (Format::of(ty), test) else { return unknown() };
        self.lanewise(Type::Pred, &[ty], move |[a, ..]| {
            test(format.value(a), format.value(format.flush(a))).to_raw()
        })
    }
}

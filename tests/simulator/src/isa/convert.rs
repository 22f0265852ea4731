//! `cvt`, between any two types.

use super::decoder::Decoder;
use super::float::{Style, is_packed};
use super::rounding::{Exact, Format, Rounding};
use super::unknown;
use crate::fault::Result;
use crate::machine::Op;

impl Decoder<'_> {
    pub(super) fn convert(&mut self) -> Result<Op> {
        let (to, from) = (self.take_type()?, self.take_type()?);
        let whole = self.take_parsed(|word| Rounding::named(word.strip_suffix('i')?));
        let mode = self.take_parsed(Rounding::named).unwrap_or(Rounding::NearestEven);
        let (flushes, saturates, rectifies) = (self.take("ftz"), self.take("sat"), self.take("relu"));
        let style =
            |format| Style { format, mode, flushes: flushes && format == Format::F32, saturates, rectifies };
        match (Format::of(to).map(style), Format::of(from).map(style)) {
            _ if is_packed(from) => unknown(),
            (None, None) => self.lanewise(to, &[from], move |[a, ..]| {
                let value = from.integer(a);
                (if saturates { to.saturate(value) } else { to.integer(value as u64) }) as u64
            }),
            (Some(output), None) => {
                self.lanewise(to, &[from], move |[a, ..]| output.write(Exact::integer(from.integer(a))))
            }
            (None, Some(input)) => {
                let Some(whole) = whole else { return unknown() };
                // A NaN gives zero, except where either side has 64 bits.
                let nan = if to.bits() == 64 || from.bits() == 64 { 1 << (to.bits() - 1) } else { 0 };
                self.lanewise(to, &[from], move |[a, ..]| match input.read(a) {
                    value if value.is_nan() => to.integer(nan) as u64,
                    value => to.saturate(whole.to_integer(value) as i128) as u64,
                })
            }
            (Some(output), Some(input)) => {
                let (format, stays_finite) = (output.format, self.take("satfinite"));
                let one = move |bits: u64| {
                    let value = input.read(bits);
                    let bits = output.write(whole.map_or(value, |whole| whole.to_integer(value)).into());
                    let clamps = stays_finite && format.value(bits).is_infinite();
                    if clamps { bits & format.sign_bit() | format.largest() } else { bits }
                };
                if is_packed(to) {
                    self.lanewise(to, &[from; 2], move |[high, low, ..]| one(high) << 16 | one(low))
                } else {
                    self.lanewise(to, &[from], move |[a, ..]| one(a))
                }
            }
        }
    }
}

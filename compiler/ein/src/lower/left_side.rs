//! The left side of a definition, which must name each element exactly once and so gives the shape.

use einfuse_core::{Affine, Axis, Dim};
use einfuse_ir::Value;

use super::Lowering;
use super::subscripts::Digits;
use crate::diagnostic::{At, Result, Span};
use crate::syntax::Definition;

impl Lowering<'_, '_> {
    /// Lays out the right side's value as the tensor that the definition names.
    pub(super) fn arrange(&mut self, definition: &Definition, value: &Value) -> Result<Value> {
        let Definition { name, span, subscripts, .. } = definition;
        let indices = self.shape_where(|_| true);
        let Some(digits) = self.digits(&indices, subscripts)? else {
            // An index may yet divide evenly at the requested sizes.
            indices.iter().try_for_each(|extent| self.builder.pin(extent).map(drop)).at(*span)?;
            let error = span.error(format!("the left side must cover each element of `{name}` exactly once"));
            return Err(error.help("it can read no tensor, and its `//` and `%` must divide an index evenly"));
        };
        let Digits { extents, owners, coordinates } = &digits;
        for (digit, &owner) in owners.iter().enumerate() {
            let index = self.scope[owner].name;
            let message = match coordinates.iter().filter(|coordinate| coordinate.varies_along(digit)).count()
            {
                1 => continue,
                0 => format!("several values of `{index}` write the same element of `{name}`"),
                _ => format!(
                    "`{index}` is in several subscripts, so some elements of `{name}` are never written"
                ),
            };
            return Err(span
                .error(message)
                .help("give each axis an index of its own; `where(i == j, x, 0)` makes a diagonal"));
        }

        let (mut shape, mut order, mut sources) =
            (Vec::new(), Vec::new(), vec![Affine::default(); extents.len()]);
        for (coordinate, subscript) in coordinates.iter().zip(subscripts) {
            let places = self.places(coordinate, &digits, subscript.span)?;
            shape.push(places.iter().map(|&(digit, _)| &extents[digit]).product());
            for (digit, reversed) in places {
                let place = Affine::axis(order.len());
                sources[digit] =
                    if reversed { Affine::constant(&extents[digit] - 1) - &place } else { place };
                order.push(extents[digit].clone());
            }
        }
        let spread = self.builder.broadcast(value, &indices).at(*span)?;
        let split = self.builder.reshape(&spread, extents).at(*span)?;
        let ordered = self.builder.reindex(&split, &order, &sources, None).at(*span)?;
        self.builder.reshape(&ordered, &shape).at(*span)
    }

    /// Reads a subscript as a mixed-radix number: its digits, outermost first, and whether each counts down.
    fn places(&mut self, coordinate: &Affine, digits: &Digits, span: Span) -> Result<Vec<(Axis, bool)>> {
        let mut terms = coordinate.terms().to_vec();
        let (mut places, mut place_value, mut least) = (Vec::new(), Dim::ONE, coordinate.offset.clone());
        loop {
            let size = |stride: &Dim| self.builder.size_of(stride).unsigned_abs();
            let exact = terms.iter().position(|(_, stride)| *stride == place_value || -stride == place_value);
            let Some(next) = exact.or_else(|| (0..terms.len()).min_by_key(|&n| size(&terms[n].1))) else {
                break;
            };
            let (digit, stride) = terms.remove(next);
            let (extent, reversed) = (&digits.extents[digit], self.builder.size_of(&stride) < 0);
            let step = if reversed { -stride } else { stride };
            if !self.builder.equate(&step, &place_value).at(span)? {
                let index = self.scope[digits.owners[digit]].name;
                let overlaps = self.builder.size_of(&step) < self.builder.size_of(&place_value);
                let fault =
                    if overlaps { "writes some elements more than once" } else { "skips some elements" };
                let help =
                    format!("to cover each element once, `{index}` must step by {place_value}, not {step}");
                return Err(span.error(format!("this subscript {fault}")).help(help));
            }
            if reversed {
                least = least - step * (extent - 1);
            }
            place_value = place_value * extent;
            places.insert(0, (digit, reversed));
        }
        if !self.builder.equate(&least, &Dim::ZERO).at(span)? {
            let error =
                span.error(format!("this subscript starts at {}, not at 0", self.builder.size_of(&least)));
            return Err(
                error.help("the left side covers the whole tensor; shift the read on the right side instead")
            );
        }
        Ok(places)
    }
}

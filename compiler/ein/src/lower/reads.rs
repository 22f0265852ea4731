//! Reads of a tensor: a view where the subscripts allow one, and otherwise a gather.

use einfuse_core::{Affine, DType, Dim, Func, Scalar};
use einfuse_ir::{Coordinate, Value};

use super::subscripts::Digits;
use super::{Lowering, Named, Term};
use crate::diagnostic::{At, Result, Span};
use crate::syntax::Expr;

impl Lowering<'_, '_> {
    pub(super) fn read(&mut self, tensor: &Named, subscripts: &[Expr], span: Span) -> Result<Term> {
        let table = &tensor.term.value;
        let shape = self.shape_where(|index| subscripts.iter().any(|subscript| subscript.mentions(index)));
        let nothing_to_read = shape.iter().any(Dim::is_zero) || (table.is_empty() && tensor.pad.is_some());
        let value = if nothing_to_read {
            self.builder
                .full(table.dtype, tensor.pad.unwrap_or(Scalar::of(table.dtype, 0.0)), &shape)
                .at(span)?
        } else if let Some(Digits { extents, coordinates, .. }) = self.digits(&shape, subscripts)? {
            for (axis, (coordinate, subscript)) in coordinates.iter().zip(subscripts).enumerate() {
                self.check_reach(tensor, axis, self.reach(coordinate, &extents), subscript.span)?;
            }
            let view = self.builder.reindex(table, &extents, &coordinates, tensor.pad).at(span)?;
            self.builder.reshape(&view, &shape).at(span)?
        } else {
            self.gather(tensor, subscripts, &shape, span)?
        };
        Ok(Term { value, weak: tensor.term.weak })
    }

    fn gather(&mut self, tensor: &Named, subscripts: &[Expr], shape: &[Dim], span: Span) -> Result<Value> {
        let table = &tensor.term.value;
        let (mut coordinates, mut conditions) = (Vec::new(), Vec::new());
        for (axis, (subscript, extent)) in subscripts.iter().zip(&table.shape).enumerate() {
            if let Some(affine) = self.within_axis(subscript, shape, extent)? {
                coordinates.push(Coordinate::Affine(affine));
                continue;
            }
            let positions = self.term(subscript)?.value;
            if !positions.dtype.is_integer() {
                let error =
                    subscript.span.error(format!("a subscript must be an integer, not {}", positions.dtype));
                return Err(error.help("define the positions as a tensor of their own, with `i64(...)`"));
            }
            let positions = self.builder.cast(&positions, DType::I64).at(subscript.span)?;
            let positions = if tensor.pad.is_some() {
                let (clamped, inside) = self.clamp(&positions, extent).at(subscript.span)?;
                conditions.push(inside);
                clamped
            } else {
                self.check_positions(tensor, axis, &positions, subscript.span)?
            };
            coordinates.push(Coordinate::Lookup(positions));
        }
        let gathered = self.builder.gather(table, shape, &coordinates).at(span)?;
        let Some(pad) = tensor.pad else { return Ok(gathered) };
        let pad = self.builder.full(table.dtype, pad, &[]).at(span)?;
        conditions
            .iter()
            .try_fold(gathered, |value, inside| self.builder.select(inside, &value, &pad))
            .at(span)
    }

    /// The subscript as a function of whole indices, if it is one and stays below `extent`.
    fn within_axis(&mut self, subscript: &Expr, shape: &[Dim], extent: &Dim) -> Result<Option<Affine>> {
        let digits = self.digits(shape, std::slice::from_ref(subscript))?;
        Ok(digits.and_then(|Digits { extents, owners, coordinates }| {
            let (least, greatest) = self.reach(&coordinates[0], &extents);
            let whole = owners.is_sorted_by(|a, b| a < b);
            (whole && least >= 0 && greatest < self.builder.size_of(extent))
                .then(|| coordinates[0].renumber(|digit| Some(owners[digit])))
        }))
    }

    /// The positions held within an axis, and whether each already was.
    fn clamp(&mut self, positions: &Value, extent: &Dim) -> einfuse_ir::Result<(Value, Value)> {
        let last = self.builder.length(&(extent - 1));
        let raised = self.builder.with_scalar(Func::Max, positions, 0.0)?;
        let clamped = self.builder.binary(Func::Min, &raised, &last)?;
        let inside = self.builder.binary(Func::Eq, &clamped, positions)?;
        Ok((clamped, inside))
    }

    /// Holds positions that are not data to the same rule as affine ones.
    fn check_positions(
        &mut self,
        tensor: &Named,
        axis: usize,
        positions: &Value,
        span: Span,
    ) -> Result<Value> {
        if self.builder.depends_on_input(positions) {
            return Ok(positions.clone());
        }
        // The run checks those that are too many to check now.
        if let Some(values) = self.builder.preview(positions).at(span)? {
            let values = values.iter().map(|position| position.to_i64());
            let reach = (values.clone().min().unwrap_or(0), values.max().unwrap_or(0));
            self.check_reach(tensor, axis, reach, span)?;
        }
        // The plan serves other sizes too, where a negative position must fail rather than count from the end.
        let past_end = self.builder.length(&tensor.term.value.shape[axis]);
        let negative = self.builder.with_scalar(Func::Lt, positions, 0.0).at(span)?;
        self.builder.select(&negative, &past_end, positions).at(span)
    }

    fn check_reach(
        &self,
        tensor: &Named,
        axis: usize,
        (least, greatest): (i64, i64),
        span: Span,
    ) -> Result<()> {
        let (name, length) = (tensor.name, self.builder.size_of(&tensor.term.value.shape[axis]));
        if tensor.pad.is_some() || (least >= 0 && greatest < length) {
            return Ok(());
        }
        let message = format!(
            "this subscript runs from {least} to {greatest}, but axis {axis} of `{name}` has length {length}"
        );
        Err(span.error(message).help(if tensor.is_input {
            format!("narrow the indices, or add `pad 0` to the declaration of `{name}` to read 0 outside it")
        } else {
            "narrow the indices; only an input can be declared with `pad`".into()
        }))
    }
}

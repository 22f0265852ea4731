//! Lays a weight out again, so that a kernel can read it 16 bytes at a time.
//!
//! The new layout is itself a weight, whose recipe is a copy. So it is made once, and shared like any other.

use einfuse_plan::{Affine, Axis, Buffer, DType, Operand, Place};

use super::writer::Scope;
use crate::steps::{copy, derived_weight, pointwise};

/// `operand` as a `dtype`, row-major along `order`. `None` unless it is a weight, seen the same at every size.
pub(super) fn repack(scope: &mut Scope, operand: &Operand, order: &[Axis], dtype: DType) -> Option<Operand> {
    let original = scope.buffer(operand.buffer).clone();
    let axes: Vec<_> = order.iter().copied().filter(|&axis| operand.varies_along(axis)).collect();
    let extents: Vec<_> = axes.iter().map(|&axis| scope.extents[axis].clone()).collect();
    let limits = operand.bounds.iter().map(|bound| &bound.limit);
    let mut dims = operand.affines().flat_map(Affine::dims).chain(limits).chain(&extents);
    if !matches!(original.place, Place::Weight(_)) || dims.any(|dim| dim.as_const().is_none()) {
        return None;
    }
    // Overlapping windows would each get a copy.
    let len = scope.extent(&axes);
    if len.generous() > original.len.generous() || dtype.computed() != original.dtype.computed() {
        return None;
    }

    let index = Affine::row_major(axes.iter().copied().zip(&extents));
    let program = copy(dtype, &Operand { buffer: 1, ..operand.clone() }, &Operand::new(0, index.clone()));
    let weight = derived_weight(dtype, &len, vec![original], pointwise(program, scope.extents, &axes));
    Some(Operand::new(
        scope.add(Buffer { name: "packed".into(), dtype, len, place: Place::Weight(weight) }),
        index,
    ))
}

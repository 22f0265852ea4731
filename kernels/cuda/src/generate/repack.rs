//! Lays a weight out again, so that a kernel can read it 16 bytes at a time.
//!
//! The new layout is itself a weight, whose recipe is a copy. So it is made once, and shared like any other.

use std::sync::Arc;

use einfuse_plan::{
    Affine, Axis, Buffer, DType, Kernel, Loop, Op, Operand, Place, Plan, Port, Program, Scalar, Step, Store,
    Target, Weight,
};

use super::writer::Scope;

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

    let mut from = Operand { buffer: 0, ..operand.clone() };
    for affine in from.affines_mut() {
        *affine = affine.renumber(|axis| axes.iter().position(|&other| other == axis));
    }
    let mut program = Program::default();
    let fill = Scalar::of(dtype, 0.0);
    let value = program.push(dtype.computed(), Op::Load { from, lookups: Vec::new(), fill });
    program.stores.push(Store::new(value, 1, Affine::row_major(extents.iter().enumerate())));
    let copy = Kernel::Loop(Loop { rows: (0..axes.len()).collect(), columns: Vec::new(), program });
    let packed = |place| Buffer { name: "packed".into(), dtype, len: len.clone(), place };
    let recipe = Plan {
        target: Target::Cpu,
        is_deterministic: false,
        dims: Vec::new(),
        guards: Vec::new(),
        inputs: Vec::new(),
        outputs: vec![Port { name: "packed".into(), shape: vec![len.clone()], buffer: 1 }],
        buffers: vec![Buffer { name: "weight".into(), ..original }, packed(Place::Output(0))],
        steps: vec![Step { extents: extents.clone(), kernel: copy, sources: Vec::new() }],
    };
    let index = Affine::row_major(axes.iter().copied().zip(&extents));
    Some(Operand::new(scope.add(packed(Place::Weight(Weight::Derived(Arc::new(recipe))))), index))
}

//! Small steps that are made here rather than by the compiler: copies that pack an operand, and leftover epilogues.

use std::sync::Arc;

use einfuse_plan::{
    Axis, Buffer, DType, Dim, Kernel, Loop, Matmul, Op, Operand, Place, Plan, Port, Program, Step, Store,
    Target, Weight,
};

/// The step that runs a program at each point of some axes, and at the start of the others.
pub(crate) fn pointwise(mut program: Program, extents: &[Dim], axes: &[Axis]) -> Step {
    for affine in program.affines_mut() {
        *affine = affine.renumber(|axis| axes.iter().position(|&other| other == axis));
    }
    Step {
        extents: axes.iter().map(|&axis| extents[axis].clone()).collect(),
        kernel: Kernel::Loop(Loop { rows: (0..axes.len()).collect(), columns: Vec::new(), program }),
        sources: Vec::new(),
    }
}

/// Whether a product has no groups, and one sum at each point, which it only stores, everywhere and at addresses known beforehand. No
/// library does more, and nor does a loop over the depth.
pub(crate) fn is_ordinary(product: &Matmul) -> bool {
    let Program { stores, totals, .. } = &product.epilogue;
    product.paired.is_none()
        && product.groups.is_none()
        && totals.is_empty()
        && stores.iter().all(|store| store.bounds.is_empty() && store.lookups.is_empty())
}

pub(crate) fn copy(dtype: DType, from: &Operand, to: &Operand) -> Program {
    let mut program = Program::default();
    let value = program.push(dtype.computed(), Op::load(dtype, from.clone()));
    program.stores.push(Store::new(value, to.buffer, to.index.clone()));
    program
}

/// The weight that `step` writes to buffer 0, from the `weights` that are numbered after it. Their names are left out,
/// so that plans which pack alike get equal weights, and share one on the device.
pub(crate) fn derived_weight(dtype: DType, len: &Dim, weights: Vec<Buffer>, step: Step) -> Weight {
    let packed = Buffer { name: "packed".into(), dtype, len: len.clone(), place: Place::Output(0) };
    let outputs = vec![Port::new(packed.name, vec![len.clone()], 0)];
    let weights = weights.into_iter().map(|weight| Buffer { name: "weight".into(), ..weight });
    let buffers = [packed].into_iter().chain(weights).collect();
    Weight::Derived(Arc::new(Plan { outputs, steps: vec![step], ..without_steps(Target::Cpu, buffers) }))
}

pub(crate) fn without_steps(target: Target, buffers: Vec<Buffer>) -> Plan {
    let (dims, guards, inputs, outputs, steps) = Default::default();
    Plan { target, is_deterministic: false, dims, guards, inputs, outputs, buffers, steps }
}

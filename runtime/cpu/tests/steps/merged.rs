//! Plans for a GPU, whose steps are merged in ways that the CPU does not run, by the definition of their steps.

use einfuse_compiler::{Compiled, Options, compile_with};
use einfuse_ir::{Builder, Result};
use einfuse_plan::{Affine, Buffer, Dim, Place, Scalar, Sizes, Step, Target, Tensor};
use einfuse_testkit::{check_run, random_graph, random_inputs, request, respell};

use crate::definition::Memory;

fn at_sizes(step: &Step, sizes: &Sizes) -> Step {
    let (mut step, number) = (step.clone(), |dim: &Dim| Dim::new(dim.eval(sizes)));
    step.extents.iter_mut().for_each(|extent| *extent = number(extent));
    for affine in step.kernel.affines_mut() {
        *affine = Affine::new(
            number(&affine.offset),
            affine.terms().iter().map(|(axis, stride)| (*axis, number(stride))),
        );
    }
    step
}

/// Compiles at one length, and checks the plan at `length`.
fn checked(generate: fn(&mut Builder, u64) -> Result<()>, seed: u64, length: i64, pins: bool) -> Compiled {
    let (mut first, sizes) = (request(3), request(length).sizes);
    first.pinned.extend(sizes.iter().map(|(name, _)| name).filter(|_| pins));
    let compiled = compile_with(&first, &Options::new(Target::Cuda(90)), |b| generate(b, seed)).unwrap();
    let (plan, inputs) = (&compiled.plan, random_inputs(&compiled.graph, &sizes, seed));
    let contents = |buffer: &Buffer| match &buffer.place {
        Place::Input(port) => inputs[*port].1.scalars().collect(),
        Place::Weight(weight) => einfuse_cpu::evaluate(weight).unwrap().scalars().collect(),
        _ => vec![Scalar::of(buffer.dtype, f64::NAN); buffer.len.eval(&sizes) as usize],
    };
    let mut memory =
        Memory { buffers: plan.buffers.iter().map(|buffer| (buffer.dtype, contents(buffer))).collect() };
    plan.steps.iter().for_each(|step| memory.run(&at_sizes(step, &sizes)));
    let outcome = check_run(&compiled.graph, plan, &sizes, &inputs, 1e-4, |_, outputs| {
        for (port, bytes) in plan.outputs.iter().zip(outputs) {
            let (dtype, values) = &memory.buffers[port.buffer];
            bytes.copy_from_slice(Tensor::from_scalars(*dtype, values.iter().copied()).bytes());
        }
        Ok(())
    });
    assert_eq!(outcome, Ok(()), "seed {seed}\n{}", plan.to_text(&sizes));
    compiled
}

#[test]
fn norms_gates_rotations_and_appends_join_their_products() {
    for seed in 0..200 {
        let plan = checked(respell::projections, seed, 4, false).plan;
        let is_computed = |&buffer: &usize| plan.buffers[buffer].place == Place::Arena;
        let reads_products = |step: &&Step| step.kind() != "matmul" && step.reads().iter().any(is_computed);
        assert_eq!(
            plan.steps.iter().filter(reads_products).count(),
            0,
            "seed {seed}\n{}",
            plan.to_text(&request(4).sizes)
        );
        let products = plan.steps.iter().filter(|step| step.kind() == "matmul").count();
        assert!(products == 2 || seed % 4 == 2, "seed {seed} has {products} products");
    }
}

#[test]
fn sums_over_all_the_rows_need_no_step_of_their_own() {
    for seed in 0..40 {
        let plan = checked(respell::column_sums, seed, 4, false).plan;
        assert_eq!(plan.steps.len(), 2, "seed {seed}\n{}", plan.to_text(&request(4).sizes));
    }
}

#[test]
fn merging_keeps_the_meaning_of_any_graph() {
    for seed in 0..600 {
        checked(random_graph, seed, 3, true);
    }
}

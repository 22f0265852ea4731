//! Grouped products and their gradients, through the compiler, against the float64 reference.

use einfuse_compiler::{Compiled, Options, compile_gradients_with};
use einfuse_plan::{DType, Symbol, Target};
use einfuse_simulator::control::count;
use einfuse_testkit::{Experts, check_run, request};

use crate::harness::{Implementations, assemble_plan, engine_as, options, run};

fn compiled(layer: Experts, target: Target, wrt: &[Symbol]) -> Compiled {
    compile_gradients_with(&request(7), &Options::new(target), wrt, |b| layer.emit(b)).unwrap()
}

/// Runs every routing of each number of tokens, and gives the reasons for the launches that did so.
fn check(arch: &str, multiprocessors: u32, layer: Experts, wrt: &[Symbol], lengths: &[i64]) -> String {
    let (engine, tolerance) =
        (engine_as(arch, multiprocessors), if layer.dtype.is_half() { 3e-2 } else { 1e-4 });
    let Compiled { plan, graph, .. } = compiled(layer, engine.target(), wrt);
    let (executable, mut reasons) = (engine.load(plan.clone()).unwrap(), String::new());
    for &tokens in lengths {
        let sizes = &request(tokens).sizes;
        for ends in layer.routings(tokens) {
            let outcome = check_run(
                &graph,
                &plan,
                sizes,
                &layer.inputs(&graph, sizes, &ends),
                tolerance,
                |from, to| executable.run(sizes, from, to).map_err(|error| error.to_string()),
            );
            assert_eq!(outcome, Ok(()), "{layer:?} with {ends:?} of {tokens}\n{}", plan.to_text(sizes));
        }
        reasons.extend(executable.implementations(sizes).unwrap().iter().map(|launch| format!("{launch}\n")));
    }
    reasons
}

#[test]
#[ignore = "needs NVRTC"]
fn experts_and_their_gradients_take_their_own_tokens() {
    let layer = Experts { dtype: DType::Bf16, count: 3, width: 24, hidden: 16 };
    let reasons = check("sm_80", 2, layer, &Experts::floats(), &[1, 7, 40, 300]);
    for tile in ["1x", "16x", "64x", "128x"] {
        assert!(reasons.contains(&format!("grouped_gemm: {tile}")), "{reasons}");
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn more_experts_than_lanes_need_no_alignment() {
    check("sm_80", 2, Experts { dtype: DType::F32, count: 35, width: 7, hidden: 5 }, &[], &[3, 50]);
}

#[test]
#[ignore = "needs NVRTC"]
fn hopper_takes_grouped_rows() {
    let (layer, before) = (Experts { dtype: DType::Bf16, count: 3, width: 72, hidden: 64 }, count("wgmma"));
    let reasons = check("sm_90", 2, layer, &[], &[4, 150]);
    assert!(reasons.contains("paired") && count("wgmma") > before, "{reasons}");
}

#[test]
#[ignore = "needs NVRTC"]
fn blocks_share_the_depth_of_few_groups() {
    let layer = Experts { dtype: DType::F32, count: 2, width: 520, hidden: 2 };
    let reasons = check("sm_80", 12, layer, &[], &[2, 20]);
    assert_eq!(reasons.matches("depth split").count(), 2, "{reasons}");
}

#[test]
#[ignore = "needs NVRTC"]
fn one_token_reads_one_expert_in_two_launches() {
    let (layer, engine) =
        (Experts { dtype: DType::Bf16, count: 3, width: 72, hidden: 64 }, engine_as("sm_90", 2));
    let (Compiled { plan, graph, .. }, sizes) = (compiled(layer, engine.target(), &[]), request(1).sizes);
    let inputs: Vec<_> = layer.inputs(&graph, &sizes, &[0, 1, 1]).into_iter().map(|input| input.1).collect();
    let executable = engine.load(plan).unwrap();
    let before = ["launches", "global_bytes_read"].map(count);
    run(&executable, &sizes, &inputs).unwrap();
    let one_expert = (3 * layer.width * layer.hidden * 2) as u64;
    assert_eq!(count("launches") - before[0], 2);
    assert!((one_expert..one_expert * 3 / 2).contains(&(count("global_bytes_read") - before[1])));
}

#[test]
#[ignore = "needs NVRTC"]
fn a_real_layer_keeps_to_its_registers() {
    options(1);
    let layer = Experts { dtype: DType::Bf16, count: 128, width: 2048, hidden: 768 };
    for kernel in assemble_plan(&compiled(layer, Target::Cuda(90), &["up".into()]).plan, 90).unwrap() {
        assert!(kernel.spill_bytes == 0 && !kernel.is_serialised, "{}", kernel.source);
    }
}

//! Recurrences in one block, in teams of blocks, and in teams of which only some blocks run at once.

use einfuse_compiler::{Options, compile_with};
use einfuse_ir::Request;
use einfuse_plan::{DType, DeltaRule, Place, Routine, Target};
use einfuse_simulator::control;
use einfuse_testkit::{Recurrent, check_run, random_inputs};

use crate::harness::{Implementations, assemble_plan, engine_as};
use crate::sketch::Sketch;

fn request(sizes: [i64; 2]) -> Request {
    Request { sizes: Recurrent::sizes(sizes), ..Request::default() }
}

/// Gives the reason for the launch.
fn check(layer: Recurrent, (arch, multiprocessors): (&str, u32), all_sizes: &[[i64; 2]]) -> String {
    let engine = engine_as(arch, multiprocessors);
    let compiled =
        compile_with(&request(all_sizes[0]), &Options::new(engine.target()), |b| layer.build(b)).unwrap();
    let executable = engine.load(compiled.plan.clone()).unwrap();
    let tolerance = if layer.dtype == DType::F64 { 1e-12 } else { 2e-5 };
    for sizes in all_sizes.iter().copied().map(Recurrent::sizes) {
        let inputs = random_inputs(&compiled.graph, &sizes, 0);
        let outcome =
            check_run(&compiled.graph, &compiled.plan, &sizes, &inputs, tolerance, |inputs, outputs| {
                executable.run(&sizes, inputs, outputs).map_err(|error| error.to_string())
            });
        assert_eq!(outcome, Ok(()), "{layer:?} at {sizes:?}");
    }
    executable.implementations(&Recurrent::sizes(all_sizes[0])).unwrap().pop().unwrap().reason
}

#[test]
#[ignore = "needs NVRTC"]
fn small_weights_stay_in_one_block() {
    let halves =
        Recurrent { dtype: DType::F16, has_two_stages: true, has_lengths: true, ..Recurrent::new(40) };
    let doubles = Recurrent { dtype: DType::F64, directions: 1, is_fed_weights: true, ..Recurrent::new(7) };
    for (layer, arch) in [(halves, "sm_90"), (doubles, "sm_80")] {
        let reason = check(layer, (arch, 4), &[[4, 3], [1, 1], [3, 13]]);
        assert!(reason.contains("each block keeps"), "{reason}");
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn a_team_divides_its_work_among_the_blocks_that_run_at_once() {
    let layer = Recurrent { has_two_stages: true, has_lengths: true, ..Recurrent::new(100) };
    for resident in ["", "4", "1"] {
        control::set("RESIDENT", resident);
        let reason = check(layer, ("sm_86", 6), &[[3, 2], [2, 5]]);
        assert!(reason.contains("teams of 3 blocks keep a direction's"), "{reason}");
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn directions_take_turns_and_weights_overflow_where_room_is_short() {
    let reason = check(Recurrent::new(170), ("sm_86", 2), &[[3, 1], [1, 3]]);
    assert!(reason.contains("teams of 2 blocks keep 73 of each 85"), "{reason}");
}

#[test]
#[ignore = "needs NVRTC"]
fn a_wide_layer_spills_no_registers() {
    let layer = Recurrent { dtype: DType::Bf16, has_two_stages: true, ..Recurrent::new(512) };
    let compiled =
        compile_with(&request([2, 2]), &Options::new(Target::Cuda(90)), |b| layer.build(b)).unwrap();
    let spills =
        Vec::from_iter(assemble_plan(&compiled.plan, 90).unwrap().iter().map(|kernel| kernel.spill_bytes));
    assert_eq!(spills, [0, 0]);
}

#[test]
#[ignore = "needs NVRTC"]
fn linear_attention_carries_its_state_through_chunks() {
    for (axes, recalls) in [("h=2 n=?3 t=8 d=12 w=40", true), ("h=?3 n=?4 t=1 d=5 w=3", false)] {
        let mut s = Sketch::new(axes);
        let layouts = ["hdw", "hnd", "hntd", "hntw", "hntd"];
        let inputs = Vec::from_iter(
            layouts[..4 + usize::from(recalls)].iter().map(|of| s.input(DType::F32, of).buffer),
        );
        let [heads, chunks, tokens, depth, width] = ["h", "n", "t", "d", "w"].map(|axis| s.extent(axis));
        let rule = Routine::DeltaRule(DeltaRule { heads, chunks, tokens, depth, width, recalls });
        let output = s.buffer(DType::F32, rule.result(DType::F32).1, Place::Output(0));
        s.routine(rule, &inputs, output);
        crate::harness::check(&s, 4, 1e-4, axes);
    }
}

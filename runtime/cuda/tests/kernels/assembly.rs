//! What can be known of the kernels' speed without a GPU: the assembler's report, and their memory traffic.

use einfuse_plan::{DType, Math};
use einfuse_simulator::control::count;

use crate::attention::{attention, band, bias};
use crate::fused::{Case, Second};
use crate::harness::{assemble_plan, check, options, tolerance};
use crate::loops::{gather, norm_and_softmax};
use crate::matmul::{convolution, plain};
use crate::rows::{cross_entropy, norm_gradient};
use crate::sketch::Sketch;

fn usual_steps() -> Vec<(String, Sketch)> {
    let mut steps = vec![("gather".into(), gather([0; 3], ""))];
    for axes in ["r=?1 c=768", "r=?1 c=8192", "r=?1 c=?1", "r=512 c=49"] {
        steps.push((
            format!("rows {axes}"),
            norm_and_softmax(axes, DType::F32, if axes.ends_with("49") { "cr" } else { "rc" }),
        ));
    }
    for axes in ["r=?1 c=768", "r=?1 c=8192"] {
        steps.push((format!("norm's gradient {axes}"), norm_gradient(axes, DType::Bf16, "rc", true)));
    }
    steps.push(("cross-entropy".into(), cross_entropy("r=?1 c=50257")));
    steps.push(("gate and up".into(), Case::new("m=4096 h=1 n=4096 k=1024", Second::Weight, "yc").sketch()));
    for math in [Math::Bf16, Math::Tf32, Math::F32, Math::F64] {
        for b in ["kn", "nk"] {
            steps.push((format!("{math:?} mk·{b}"), plain("m=?1 n=3072 k=768", math, ["mk", b, "mn"])));
        }
    }
    for math in [Math::F16, Math::Tf32, Math::F32] {
        for axes in ["y=28 x=28 n=128 c=128", "y=112 x=112 n=64 c=3", "y=28 x=28 g=96"] {
            steps.push((format!("{math:?} convolution {axes}"), convolution(&format!("m=?1 {axes}"), math)));
        }
    }
    let heads: [(_, &[_]); 4] = [
        (Math::F16, &[32, 64, 80, 96, 128, 256]),
        (Math::Tf32, &[64, 128]),
        (Math::F32, &[64, 128]),
        (Math::F64, &[64]),
    ];
    for (math, head) in heads.into_iter().flat_map(|(math, heads)| heads.iter().map(move |head| (math, head)))
    {
        let axes = format!("b=?1 g=4 i=?1 j=?1 d={head} e={head}");
        steps.push((
            format!("{math:?} causal {head}"),
            attention(&axes, math, |s, kernel| band(s, kernel, None, Some(0))),
        ));
        if *head % 64 == 0 {
            steps.push((
                format!("{math:?} biased {head}"),
                attention(&axes, math, |s, kernel| bias(s, kernel, |_, _| 0.0)),
            ));
        }
    }
    steps
}

#[test]
#[ignore = "needs NVRTC"]
fn the_usual_kernels_assemble_without_spills() {
    options(1);
    let mut spilling = Vec::new();
    for (case, sketch) in usual_steps() {
        for capability in [80, 90] {
            for kernel in
                assemble_plan(&sketch.plan(), capability).unwrap_or_else(|error| panic!("{case}: {error}"))
            {
                assert!(kernel.registers > 0 && kernel.cubin.starts_with(b"\x7fELF"), "{case}");
                if capability == 90 {
                    assert!(kernel.ptx.contains("griddepcontrol.wait"), "{case}: {}", kernel.name);
                }
                if kernel.spill_bytes > 0 {
                    spilling.push(format!(
                        "{case}: {} spills {} bytes on sm_{capability}",
                        kernel.name, kernel.spill_bytes
                    ));
                }
            }
        }
    }
    assert!(spilling.is_empty(), "{spilling:#?}");
}

#[test]
#[ignore = "needs NVRTC"]
fn the_widest_tiles_fit_the_smallest_shared_memory() {
    options(1);
    for math in [Math::F16, Math::F32, Math::F64] {
        let s = attention("i=64 j=64 d=256 e=256", math, |_, _| {});
        assert!(assemble_plan(&s.plan(), 86).unwrap().iter().all(|kernel| kernel.shared_bytes <= 99 << 10));
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn main_loops_have_no_bank_conflicts_and_waste_no_sector() {
    let mut cases = Vec::new();
    for math in [Math::F16, Math::Tf32, Math::F32] {
        for layouts in [["mk", "kn", "mn"], ["km", "nk", "mn"]] {
            for (rows, multiprocessors) in [(16, 1), (128, 108), (128, 1)] {
                let case = format!("{math:?} {layouts:?} m={rows} on {multiprocessors}");
                cases.push((
                    case,
                    math,
                    plain(&format!("m={rows} n=128 k=256"), math, layouts),
                    multiprocessors,
                ));
            }
        }
        // In tf32 the weights pass through shared memory, and writing them takes two passes.
        for head in [32, 64, 96, 128].into_iter().filter(|_| math != Math::Tf32) {
            let s = attention(&format!("i=128 j=128 d={head} e={head}"), math, |_, _| {});
            cases.push((format!("{math:?} heads of {head}"), math, s, 1));
        }
    }
    let mut wasteful = Vec::new();
    for (case, math, sketch, multiprocessors) in cases {
        let waste = || ["bank_conflicts_in_loops", "uncoalesced_sectors"].map(count);
        let before = waste();
        check(&sketch, multiprocessors, 2.0 * tolerance(math), &case);
        if waste() != before {
            wasteful.push(format!(
                "{case}: {} conflicts, {} sectors",
                waste()[0] - before[0],
                waste()[1] - before[1]
            ));
        }
    }
    assert!(wasteful.is_empty(), "{wasteful:#?}");
}

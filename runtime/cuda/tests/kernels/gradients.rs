//! The gradients of attention, each after its forward pass, and dropout in both.

use einfuse_compiler::{Compiled, Options, compile_gradients_with};
use einfuse_cuda::Assembled;
use einfuse_ir::{Builder, build_with, reference};
use einfuse_plan::*;
use einfuse_simulator::control::count;
use einfuse_testkit::{check_run, random_inputs, request, respell};

use crate::attention::{attention_kernel, band, bias, extreme_rows};
use crate::harness::{
    Implementations, assemble_plan, assert_close, call, check, engine, inputs, options, run, tolerance,
};
use crate::sketch::{Sketch, apply, with_constant};

/// Attention and both launches of its gradient. `adjust` changes the first, and `regrade` the launch for queries
/// and the gradients for keys.
pub fn gradients(
    axes: &str,
    math: Math,
    adjust: impl FnOnce(&mut Sketch, &mut Attention),
    regrade: impl FnOnce(&mut Sketch, &mut AttentionGrad, &mut [Option<&str>; 3]),
) -> Sketch {
    let (mut s, mut forward) = attention_kernel(axes, math);
    adjust(&mut s, &mut forward);
    s.step(Kernel::Attention(Box::new(forward.clone())));
    let (mut slope, sum) = (Program::default(), math.accumulator());
    slope.push(sum, Op::Const(Scalar::Float(0.6)));
    let mut kernel = AttentionGrad {
        slope,
        output_grad: Some(s.input(math.storage(), "bige")),
        row_max: forward.row_max.take(),
        row_log_sum: forward.row_log_sum.take(),
        row_dot: Some(s.input(sum, "bgi")),
        reductions: Program::default(),
        output: None,
        forward: Attention { epilogue: Program::default(), ..forward },
        grads: Grads::Queries { q: None, operands: Vec::new() },
    };
    let mut layouts = ["bigd", "bjld", "bjle"].map(Some);
    regrade(&mut s, &mut kernel, &mut layouts);
    let [q, k, v] = layouts.map(|layout| layout.map(|layout| s.output(math.storage(), layout)));
    if let Grads::Queries { operands, .. } = kernel.grads.clone()
        && (q.is_some() || !operands.is_empty())
    {
        let grads = Grads::Queries { q, operands };
        s.step(Kernel::AttentionGrad(Box::new(AttentionGrad { grads, ..kernel.clone() })));
    }
    if k.is_some() || v.is_some() {
        (kernel.forward.batch, kernel.forward.queries) = (s.axes("b"), s.axes("gi"));
        s.step(Kernel::AttentionGrad(Box::new(AttentionGrad { grads: Grads::Keys { k, v }, ..kernel })));
    }
    s
}

fn plain(axes: &str, math: Math) -> Sketch {
    gradients(axes, math, |_, _| {}, |_, _, _| {})
}

fn banded(axes: &str, math: Math, first: Option<i64>, last: Option<i64>) -> Sketch {
    let adjust = |s: &mut Sketch, kernel: &mut Attention| {
        band(s, kernel, first, last);
        kernel.cleared = ClearedRows::Nan;
    };
    gradients(axes, math, adjust, |_, _, _| {})
}

/// With a bias and its gradient, a soft cap, and dropout.
fn modified(axes: &str, math: Math, wanted: [bool; 3]) -> Sketch {
    let adjust = |s: &mut Sketch, kernel: &mut Attention| {
        bias(s, kernel, |i, j| ((3 * i + j) % 7) as f64 / 7.0);
        let biased = kernel.score.insts.len() - 1;
        apply(&mut kernel.score, Func::Tanh, &[biased]);
        let kept =
            s.input_of(math.accumulator(), "bgijl", |at| Scalar::Float(if at % 5 == 0 { 0.0 } else { 1.25 }));
        s.load(kernel.dropout.insert(Program::default()), &kept);
    };
    gradients(axes, math, adjust, |s, kernel, layouts| {
        let mut slope = kernel.forward.score.clone();
        let capped = slope.insts.len() - 1;
        let square = apply(&mut slope, Func::Mul, &[capped, capped]);
        let negated = apply(&mut slope, Func::Neg, &[square]);
        let by_bias = with_constant(&mut slope, Func::Add, negated, 1.0);
        let operands = vec![(slope.clone(), s.output(math.accumulator(), "bgijl"))];
        with_constant(&mut slope, Func::Mul, by_bias, 0.6);
        (kernel.slope, kernel.grads) = (slope, Grads::Queries { q: None, operands });
        *layouts = std::array::from_fn(|i| layouts[i].filter(|_| wanted[i]));
    })
}

fn with_dropout(b: &mut Builder, [heads, queries, keys, head]: [i64; 4]) -> einfuse_ir::Result<()> {
    let mut input = |name: &str, shape: [i64; 3]| b.input(name.into(), DType::F32, &shape.map(Dim::new));
    let q = input("q", [heads, queries, head])?;
    let (k, v) = (input("k", [heads, head, keys])?, input("v", [heads, keys, head])?);
    let scores = b.matmul(&q, &k)?;
    let probabilities = b.softmax(&scores, &[2])?;
    let dropped = b.dropout(&probabilities, 0.25, 3)?;
    b.matmul(&dropped, &v).map(|y| b.output("y".into(), &y))
}

#[test]
#[ignore = "needs NVRTC"]
fn both_tiles_are_right_in_every_type() {
    for math in [Math::F16, Math::Bf16, Math::Tf32, Math::F32, Math::F64] {
        for multiprocessors in [1, 108] {
            let ran =
                check(&plain("i=141 j=150 d=32 e=32", math), multiprocessors, tolerance(math), math.name());
            assert_eq!(ran.contains("128 keys"), multiprocessors == 1 && math != Math::F64, "{ran}");
        }
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn heads_of_any_size_are_right() {
    for (math, head, remark) in [
        (Math::F16, "d=80 e=96", "cores"),
        (Math::F16, "d=128 e=128", "cores"),
        (Math::F16, "d=256 e=256", "together"),
        (Math::F16, "d=13 e=7", "cores"),
        (Math::F16, "", "cores"),
        (Math::F16, "d=264 e=130", "size"),
        (Math::F16, "d=?70 e=?140", "size"),
        (Math::F32, "d=256 e=256", "together"),
        (Math::Tf32, "d=48 e=40", "cores"),
        (Math::Tf32, "d=?70 e=3", "size"),
        (Math::F64, "d=70 e=130", "size"),
    ] {
        let ran = check(&plain(&format!("i=70 j=75 {head}"), math), 1, 2.0 * tolerance(math), head);
        assert!(ran.ends_with(remark), "{head}: {ran}");
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn operands_and_gradients_have_any_strides() {
    for (math, stored) in
        [(Math::F16, DType::F16), (Math::Tf32, DType::F32), (Math::F32, DType::F32), (Math::Bf16, DType::F32)]
    {
        let s = gradients(
            "b=2 g=3 i=24 j=5 l=16 d=16 e=32",
            math,
            |s, kernel| {
                let [q, k, v] = ["gbdi", "jbdl", "bejl"].map(|layout| s.input(stored, layout));
                (kernel.q, kernel.k, kernel.v) = (q, k, Some(v));
            },
            |s, kernel, layouts| {
                kernel.output_grad = Some(s.input(stored, "ebgi"));
                *layouts = ["dgbi", "bdjl", "lebj"].map(Some);
            },
        );
        check(&s, 108, tolerance(math), math.name());
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn bands_mask_their_edges_and_skip_the_rest_in_each_group() {
    let ends = [(None, None), (None, Some(0)), (Some(-20), Some(9)), (Some(150), None), (None, Some(-70))];
    let work = ends.map(|(first, last)| {
        let before = count("mma");
        let s = banded("g=2 i=250 j=250 d=16 e=16", Math::F16, first, last);
        check(&s, 108, tolerance(Math::F16), &format!("{first:?} to {last:?}"));
        (count("mma") - before) as f64
    });
    assert!(work[1..].iter().all(|part| part / work[0] <= 10.0 / 16.0), "{work:?}");
    for math in [Math::Bf16, Math::F32] {
        check(
            &banded("b=2 g=2 i=?200 j=?333 d=16 e=16", math, Some(3), Some(133)),
            1,
            tolerance(math),
            "large",
        );
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn a_key_range_skips_tiles() {
    let work = [false, true].map(|ranged| {
        let adjust = |s: &mut Sketch, kernel: &mut Attention| {
            bias(s, kernel, |i, j| if (70..=100 + i).contains(&j) { 0.0 } else { f32::MIN.into() });
            let first = s.input_of(DType::I32, "", |_| Scalar::Int(70));
            let last = s.input_of(DType::I32, "i", |i| Scalar::Int(100 + i as i64));
            kernel.key_range = ranged.then_some(KeyRange { first, last });
        };
        let before = count("mma");
        check(
            &gradients("i=20 j=250 d=16 e=16", Math::F16, adjust, |_, _, _| {}),
            108,
            tolerance(Math::F16),
            "",
        );
        count("mma") - before
    });
    assert_eq!(work[0], 4 * work[1]);
}

#[test]
#[ignore = "needs NVRTC"]
fn modifiers_and_dropout_serve_any_choice_of_gradients() {
    for (math, axes, wanted) in [
        (Math::F16, "b=2 g=2 i=70 j=131 d=32 e=16", [true; 3]),
        (Math::F16, "g=2 i=3 j=?300 d=16 e=16", [false, false, true]),
        (Math::F32, "i=70 j=40 d=16 e=16", [false, true, false]),
        (Math::F64, "g=2 i=20 j=20 d=?40 e=16", [true; 3]),
    ] {
        check(&modified(axes, math, wanted), 108, tolerance(math), axes);
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn rows_with_no_softmax_give_nan_or_nothing() {
    for (math, cleared) in [Math::F16, Math::F16, Math::F32].into_iter().zip(ClearedRows::ALL) {
        let adjust = |s: &mut Sketch, kernel: &mut Attention| {
            bias(s, kernel, extreme_rows);
            kernel.cleared = cleared;
        };
        check(&gradients("i=8 j=300 d=16 e=16", math, adjust, |_, _, _| {}), 1, tolerance(math), math.name());
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn every_run_gives_the_same_bits_without_atomics() {
    let s = banded("g=2 i=250 j=250 d=16 e=16", Math::F16, None, Some(0));
    let executable = engine(108).load(s.plan()).unwrap();
    let [first, second] = [(); 2].map(|()| run(&executable, &s.sizes, &inputs(&s, &s.sizes)).unwrap());
    assert!(first.iter().zip(&second).all(|(a, b)| a.bytes() == b.bytes()));
    for kernel in assemble_plan(&s.plan(), 80).unwrap() {
        assert!(!kernel.ptx.contains("atom.") && !kernel.ptx.contains("\tred."), "{}", kernel.name);
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn the_usual_kernels_assemble_without_spills() {
    options(1);
    let axes = |head| format!("b=?1 g=4 i=?1 j=?1 d={head} e={head}");
    let heads = [32, 64, 96, 128, 256].map(|head| (Math::F16, head));
    let heads =
        heads.into_iter().chain([(Math::Tf32, 64), (Math::Tf32, 128), (Math::F32, 64), (Math::F32, 128)]);
    let mut plans: Vec<_> =
        heads.map(|(math, head)| (math, head, banded(&axes(head), math, None, Some(0)).plan())).collect();
    for head in [64, 128] {
        plans.push((Math::Bf16, head, modified(&axes(head), Math::Bf16, [true; 3]).plan()));
        let options = Options { precision: Some(Math::F16), ..Options::new(Target::Cuda(80)) };
        let emit = |b: &mut Builder| with_dropout(b, [64, 1024, 1000, head]);
        let compiled = compile_gradients_with(&request(2), &options, &["q", "k", "v"].map(Symbol::new), emit);
        plans.push((Math::F16, head, compiled.unwrap().plan));
    }
    let mut spilling = Vec::new();
    for (case, (math, head, plan)) in plans.iter().enumerate() {
        for capability in [80, 90] {
            let kernels = assemble_plan(plan, capability).unwrap_or_else(|error| panic!("{error}"));
            let portable = kernels.iter().filter(|kernel| !kernel.source.contains("hopper/"));
            for Assembled { name, spill_bytes, .. } in portable.filter(|kernel| kernel.spill_bytes > 0) {
                spilling
                    .push(format!("{case}, {math:?} {head}: {name} spills {spill_bytes} on sm_{capability}"));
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
        let kernels = assemble_plan(&plain("i=64 j=64 d=256 e=256", math).plan(), 86).unwrap();
        assert!(kernels.iter().all(|kernel| kernel.shared_bytes <= 99 << 10));
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn main_loops_have_no_bank_conflicts_and_waste_no_sector() {
    for (math, head) in [(Math::F16, 64), (Math::F16, 96), (Math::F16, 128), (Math::F32, 64)] {
        let waste = || ["bank_conflicts_in_loops", "uncoalesced_sectors"].map(count);
        let before = waste();
        check(&plain(&format!("i=128 j=128 d={head} e={head}"), math), 1, 2.0 * tolerance(math), math.name());
        // Only an epilogue that takes 8 sums at once reads each line of its three tiles twice.
        let in_epilogues = if math == Math::F16 { 3 * 4 * head } else { 0 };
        assert_eq!(waste(), [before[0] + in_epilogues, before[1]], "{math:?} heads of {head}");
    }
}

/// Differentiates by every float input, and compares with the float64 reference. Gives the kernels that ran.
pub fn check_compiled(seed: u64, emit: impl Fn(&mut Builder) -> einfuse_ir::Result<()>) -> Vec<&'static str> {
    let (engine, request) = (engine(4), request(2 + seed as i64 % 11));
    let (forward, sizes) = (build_with(&request, &emit).unwrap(), &request.sizes);
    let live = forward.live();
    let variables = forward
        .inputs
        .iter()
        .filter(|input| forward[input.node].dtype.is_float() && live.contains(&input.node));
    let wrt: Vec<_> = variables.map(|input| input.name).collect();
    let Compiled { plan, graph, .. } =
        compile_gradients_with(&request, &Options::new(engine.target()), &wrt, &emit).unwrap();
    let (executable, inputs) = (engine.load(plan.clone()).unwrap(), random_inputs(&graph, sizes, seed));
    // The reference lets a NaN back through a row that the forward pass zeroed, so then the CPU is the judge.
    let expected = reference::run(&graph, sizes, &inputs).unwrap();
    if expected.iter().any(|(_, tensor)| tensor.scalars().any(|value| value.to_f64().is_nan())) {
        let fed = plan.inputs.iter().map(|port| &inputs.iter().find(|input| input.0 == port.name).unwrap().1);
        let (fed, cpu): (Vec<_>, _) =
            (fed.cloned().collect(), einfuse_cpu::Engine::new(1).load(plan.clone()).unwrap());
        let expected = call(&plan, sizes, &fed, |inputs, outputs| cpu.run(sizes, inputs, outputs)).unwrap();
        assert_close(&run(&executable, sizes, &fed).unwrap(), &expected, 2e-4, &format!("seed {seed}"));
    } else {
        let result = check_run(&graph, &plan, sizes, &inputs, 2e-4, |inputs, outputs| {
            executable.run(sizes, inputs, outputs).map_err(|error| error.to_string())
        });
        assert_eq!(result, Ok(()), "seed {seed}\n{}", plan.to_text(sizes));
    }
    executable.implementations(sizes).unwrap().iter().map(|step| step.name).collect()
}

#[test]
#[ignore = "needs NVRTC"]
fn respelled_attentions_have_the_gradients_of_the_reference() {
    for seed in crate::random::seeds() {
        let kernels = check_compiled(seed, |builder| respell::attention(builder, seed));
        assert!(kernels.contains(&"flash_attention_dkv"), "seed {seed}: {kernels:?}");
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn all_three_kernels_draw_the_same_dropout_mask() {
    let kernels = check_compiled(0, |b| with_dropout(b, [2, 70, 90, 8]));
    assert_eq!(kernels.iter().filter(|name| name.starts_with("flash_attention")).count(), 3, "{kernels:?}");
}

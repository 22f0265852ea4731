//! What a decoder runs for each token: products of few rows, and attention with few queries.

use einfuse_cuda::Error;
use einfuse_cuda_kernels::{Call, Launch, Libraries, Tuning, select};
use einfuse_plan::*;
use einfuse_simulator::control::count;

use crate::attention::{attention, bias};
use crate::fused::{Case, Second};
use crate::harness::{assemble_plan, check, check_on, engine, inputs, options, run, tolerance};
use crate::matmul::{plain, product};
use crate::sketch::{Sketch, apply, reduce};

/// The launches of a sketch on an H100.
pub fn launches(sketch: &Sketch) -> Vec<Launch> {
    let hardware = Hardware::typical(Target::Cuda(90));
    let schedule =
        select(&sketch.plan(), &hardware, &Libraries::default(), &sketch.sizes, &Tuning::default());
    schedule.unwrap().steps.into_iter().flat_map(|mut alternatives| alternatives.remove(0).launches).collect()
}

pub fn bytes_read(work: impl FnOnce()) -> u64 {
    let before = count("global_bytes_read");
    work();
    count("global_bytes_read") - before
}

#[test]
#[ignore = "needs NVRTC"]
fn few_rows_are_right_in_every_type_and_layout() {
    for (math, [a, b], axes, layouts, multiprocessors) in [
        (Math::F16, [DType::F16; 2], "m=1 n=72 k=2504", ["mk", "nk", "mn"], 1),
        (Math::Bf16, [DType::Bf16; 2], "b=2 m=16 n=40 k=?600", ["bkm", "bkn", "bnm"], 40),
        (Math::Bf16, [DType::Bf16, DType::F32], "m=3 n=33 k=601", ["mk", "nk", "mn"], 12),
        (Math::F16, [DType::F32, DType::F16], "m=9 n=16 k=136", ["mk", "kn", "mn"], 1),
        (Math::Tf32, [DType::F32, DType::Bf16], "m=2 n=48 k=136", ["mk", "kn", "mn"], 1),
        (Math::F32, [DType::F32; 2], "m=11 n=64 k=400", ["mk", "nk", "mn"], 1),
        (Math::F32, [DType::F32, DType::F16], "m=1 n=64 k=2000", ["mk", "kn", "mn"], 24),
    ] {
        let mut s = Sketch::new(axes);
        let operands = [s.input(a, layouts[0]), s.input(b, layouts[1])];
        product(&mut s, math, operands, layouts[2], Form::Plain);
        let ran = check(&s, multiprocessors, 4.0 * tolerance(math), &format!("{math:?} {axes}"));
        assert!(ran.contains("few rows") && ran.contains("depth split") == (multiprocessors > 1), "{ran}");
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn few_rows_take_one_launch_whatever_their_epilogue() {
    for (case, arch, multiprocessors) in [
        (Case::new("m=1 h=3 n=32 k=520", Second::Halves, "s"), "sm_90", 20),
        (Case { depth_major: false, ..Case::new("m=5 h=1 n=72 k=520", Second::Weight, "yrc") }, "sm_90", 6),
        (Case::new("m=1 h=1 n=136 k=520", Second::None, "yr"), "sm_86", 20),
        (Case { math: Math::F32, ..Case::new("m=16 h=2 n=12 k=72", Second::Odd, "t") }, "sm_80", 1),
    ] {
        let (ran, launches) = case.check(arch, multiprocessors);
        assert!(ran.contains("few rows") && launches == 1, "{case:?} on {arch}: {ran}");
    }
}

/// The simulator refuses a read that comes before the wait, if a launch ahead writes there.
#[test]
#[ignore = "needs NVRTC"]
fn only_what_no_step_writes_is_fetched_before_the_wait() {
    let mut s = Sketch::new("m=1 n=32 k=256");
    let [a, b] = ["mk", "nk"].map(|layout| {
        let (from, to) = (s.input(DType::F16, layout), s.temporary(DType::F16, layout));
        let mut copy = Program::default();
        let value = s.load(&mut copy, &from);
        copy.stores.push(Store::new(value, to.buffer, to.index.clone()));
        s.run_loop(layout, "", copy);
        to
    });
    for b in [s.weight(DType::F16, "nk"), s.input(DType::F16, "nk"), b] {
        product(&mut s, Math::F16, [a.clone(), b], "mn", Form::Plain);
    }
    let early = launches(&s).into_iter().map(|launch| launch.reason.contains("before the launch ahead"));
    assert_eq!(Vec::from_iter(early), [false, false, true, true, false]);
    let before = count("dependent_launches");
    check_on("sm_90", &s, 4, tolerance(Math::F16), "a chain");
    assert_eq!(count("dependent_launches") - before, 4);
}

/// A product of a copied input, a softmax of its rows, and then pointwise work on that, which may put each row at a
/// position from an input.
fn followed_by_loops(axes: &str, positions: Option<&[i64]>) -> Sketch {
    let (mut s, f32) = (Sketch::new(axes), DType::F32);
    let (given, b) = (s.input(f32, "mk"), s.weight(f32, "nk"));
    let [a, sums, weights] = ["mk", "mn", "mn"].map(|layout| s.temporary(f32, layout));
    let [mut copy, mut softmax, mut last] = <[Program; 3]>::default();
    let value = s.load(&mut copy, &given);
    copy.stores.push(Store::new(value, a.buffer, a.index.clone()));
    s.run_loop("mk", "", copy);
    let [batch, rows, columns, depth] = ["", "m", "n", "k"].map(|role| s.axes(role));
    let (epilogue, math, form) = (Program::store_product(f32, None, &sums), Math::F32, Form::Plain);
    s.step(Kernel::Matmul(Box::new(Matmul {
        batch,
        rows,
        columns,
        depth,
        a,
        b,
        paired: None,
        groups: None,
        math,
        epilogue,
        form,
    })));

    let x = s.load(&mut softmax, &sums);
    let max = reduce(&mut softmax, Reduction::Max, x);
    let centred = apply(&mut softmax, Func::Sub, &[x, max]);
    let power = apply(&mut softmax, Func::Exp, &[centred]);
    let total = reduce(&mut softmax, Reduction::Sum, power);
    let weight = apply(&mut softmax, Func::Div, &[power, total]);
    softmax.stores.push(Store::new(weight, weights.buffer, weights.index.clone()));
    s.emit(&mut softmax, total, f32, "m");
    // A scatter needs a table that has been written.
    let table = s.output(f32, "mn");
    softmax.stores.extend(positions.map(|_| Store::new(weight, table.buffer, table.index.clone())));
    s.run_loop("m", "n", softmax);
    let weight = s.load(&mut last, &weights);
    let root = apply(&mut last, Func::Sqrt, &[weight]);
    last.stores.push(Store::new(root, table.buffer, table.index));
    if let Some(positions) = positions {
        let positions = s.input_of(DType::I64, "m", |at| Scalar::Int(positions[at]));
        let lookup =
            Lookup { position: s.load(&mut last, &positions), extent: s.extent("m"), stride: s.extent("n") };
        (last.stores[0].index, last.stores[0].lookups) = (s.index("n"), vec![lookup]);
    }
    s.run_loop("mn", "", last);
    s
}

/// The softmax's results take the memory of the product's `a`, where that is large enough.
#[test]
#[ignore = "needs NVRTC"]
fn small_loops_run_in_the_last_block_of_the_product_before_them() {
    for (arch, axes, expected) in [
        ("sm_90", "m=?1 n=576 k=576", 2),
        ("sm_90", "m=?3 n=576 k=576", 2),
        ("sm_90", "m=?5 n=576 k=576", 4),
        ("sm_80", "m=13 n=50 k=200", 2),
    ] {
        let before = count("launches");
        check_on(arch, &followed_by_loops(axes, None), 24, 1e-4, axes);
        assert_eq!(count("launches") - before, expected, "{axes}");
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn a_scatter_in_the_last_block_reports_a_bad_position_as_its_own() {
    let [good, bad] = [[-1, 0], [0, 2]].map(|positions| followed_by_loops("m=2 n=48 k=64", Some(&positions)));
    let before = count("launches");
    check(&good, 24, 1e-4, "a scatter");
    assert_eq!(count("launches") - before, 2);
    let mut plan = Plan::clone(&bad.plan());
    plan.steps[3].sources = vec![Symbol::new("append")];
    assert_eq!(
        run(&engine(24).load(plan.into()).unwrap(), &bad.sizes, &inputs(&bad, &bad.sizes)),
        Err(Error::IndexOutOfRange { position: 2, extent: 2, place: "`append`".into() })
    );
}

#[test]
fn a_shallow_product_leaves_no_parts_in_memory() {
    let found = launches(&plain("m=1 n=256 k=384", Math::Bf16, ["mk", "kn", "mn"]));
    assert!(!found[0].reason.contains("depth split"), "{}", found[0].reason);
}

#[test]
fn few_rows_occupy_the_multiprocessors_and_leave_room_for_the_next_launch() {
    for (n, k) in [(576, 576), (576, 1536), (2048, 2048), (3072, 2048), (2048, 8192), (50_304, 768)] {
        for (rows, b) in [(1, "nk"), (1, "kn"), (16, "nk")] {
            let found = launches(&plain(&format!("m=?{rows} n={n} k={k}"), Math::Bf16, ["mk", b, "mn"]));
            let [Launch { call: Call::Kernel { blocks, source, .. }, reason, .. }] = &found[..] else {
                panic!("{found:?}")
            };
            assert!(
                *blocks >= 118 && source.shared_bytes <= 113 << 10,
                "{n} by {k}: {blocks} blocks of {reason}"
            );
        }
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn a_row_reads_little_but_its_weights() {
    for (b, multiprocessors) in [("nk", 8), ("kn", 8)] {
        let s = plain("m=1 n=64 k=1024", Math::Bf16, ["mk", b, "mn"]);
        let read = bytes_read(|| _ = check(&s, multiprocessors, 4.0 * tolerance(Math::Bf16), b));
        assert!(read <= 64 * 1024 * 2 * 11 / 10, "{b}: {read} bytes");
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn a_decoder_s_kernels_assemble_without_spills() {
    options(1);
    let products =
        [("m=1 h=48 n=32 k=2048", Second::Halves, "s"), ("m=16 h=1 n=2048 k=8192", Second::Weight, "yr")];
    let products = products.map(|(axes, second, results)| Case::new(axes, second, results));
    let products =
        products.iter().flat_map(|&case| [Math::Bf16, Math::F32].map(|math| Case { math, ..case }.sketch()));
    for sketch in products.chain([cached(Math::Bf16, DType::F32, "j=?1 d=128 e=128", 0)]) {
        for kernel in assemble_plan(&sketch.plan(), 90).unwrap() {
            assert_eq!(kernel.spill_bytes, 0, "{:?}", launches(&sketch)[0].reason);
        }
    }
}

/// One query for each of 2 × 4 heads, over the start of a cache with room for `c` keys. A mask hides the last `empty`.
fn cached(math: Math, stored: DType, axes: &str, empty: usize) -> Sketch {
    attention(&format!("b=2 g=4 i=1 c=?1100 {axes}"), math, |s, kernel| {
        for (operand, layout) in [(&mut kernel.k, "bcd"), (kernel.v.as_mut().unwrap(), "bce")] {
            let (cache, [slot, key]) = (s.input(stored, layout), ["c", "j"].map(|axis| s.axis(axis)));
            *operand = Operand::new(
                cache.buffer,
                cache.index.renumber(|axis| Some(if axis == slot { key } else { axis })),
            );
        }
        let used = s.extent("j").eval(&s.sizes) as usize - empty;
        bias(s, kernel, |_, key| if key < used { 0.0 } else { f64::NEG_INFINITY });
        let [first, last] = [0, used as i64 - 1].map(|end| s.input_of(DType::I32, "", |_| Scalar::Int(end)));
        kernel.key_range = Some(KeyRange { first, last });
    })
}

#[test]
#[ignore = "needs NVRTC"]
fn a_cache_is_read_once_where_it_lies_and_its_empty_slots_never() {
    for (arch, math, stored, empty) in [
        ("sm_90", Math::Bf16, DType::F32, 0),
        ("sm_90", Math::Bf16, DType::F32, 840),
        ("sm_90", Math::F16, DType::F16, 450),
        ("sm_86", Math::F32, DType::Bf16, 72),
    ] {
        let (s, case) = (cached(math, stored, "j=?1096 d=64 e=64", empty), format!("{math:?} over {stored}"));
        let (before, in_use) = (count("launches"), 2 * 2 * 64 * (1096 - empty) * stored.size());
        let read = bytes_read(|| _ = check_on(arch, &s, 10, tolerance(math), &case));
        assert!(
            count("launches") - before == 1 && read as usize <= in_use * 5 / 4,
            "{case}: {read} of {in_use} bytes"
        );
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn few_queries_take_heads_of_any_size() {
    for (math, head) in [(Math::F16, "d=264 e=300"), (Math::F32, "d=?21 e=7"), (Math::F64, "d=256 e=70")] {
        let s = attention(&format!("g=3 i=3 j=150 {head}"), math, |_, _| {});
        assert!(check_on("sm_86", &s, 8, tolerance(math), head).contains("keys split"));
    }
}

#[test]
fn a_longer_cache_changes_only_the_grid_and_the_arguments() {
    let kernel = |keys: i64| {
        let found = launches(&cached(Math::Bf16, DType::F32, &format!("j=?{keys} d=64 e=64"), 0));
        let [Launch { call: Call::Kernel { source, blocks, .. }, .. }] = &found[..] else {
            panic!("{found:?}")
        };
        (source.text.clone(), *blocks)
    };
    let all = [1, 100, 1000, 100_000].map(kernel);
    assert!(all.windows(2).all(|pair| pair[0].0 == pair[1].0 && pair[0].1 < pair[1].1));
}

//! Pointwise kernels, row kernels, gathers, scatters and scans.

use einfuse_cuda::Error;
use einfuse_plan::*;
use einfuse_simulator::control::count;

use crate::harness::{Implementations, assert_close, check, engine, inputs, on_cpu, run};
use crate::sketch::{Sketch, apply, reduce, with_constant};

const REDUCTIONS: [Reduction; 4] = [Reduction::Sum, Reduction::Product, Reduction::Max, Reduction::Min];

/// Values at which functions and casts tend to go wrong.
fn corners(dtype: DType) -> Vec<Scalar> {
    let (least, greatest) = dtype.range();
    let more: Vec<_> = if dtype.is_float() {
        let values =
            [0.0, -0.0, 0.3, 0.5, -1.0, 1.0, -1.5, 2.0, 2.5, 3.0, -200.7, 65520.0, 3e9, -1e30, f64::NAN];
        values.map(|value| Scalar::of(dtype, value)).into()
    } else {
        [0, 1, -1, 2, -2, 3, 7, 8, 31, 32, 63, 64, -100, 2049, 16_777_217]
            .map(|n| Scalar::Int(dtype.wrap(n)))
            .into()
    };
    [least, greatest].into_iter().chain(more).collect()
}

#[test]
#[ignore = "needs NVRTC"]
fn every_function_means_what_the_plan_says_in_every_type() {
    use Func::*;
    #[rustfmt::skip]
    let funcs = [
        Neg, Abs, Not, IsNan, Floor, Ceil, Round, Sqrt, Exp, Expm1, Log, Log1p, Log2, Log10, Erf, Sigmoid, Sin, Cos, Tan, Asin, Acos,
        Atan, Sinh, Cosh, Tanh, Asinh, Acosh, Atanh, Add, Sub, Mul, Div, Rem, Pow, Max, Min, And, Or, Xor, Shl, Shr, Eq,
        Lt, Le, Select, Gelu, GeluTanh,
    ];
    for stored in DType::ALL {
        let (values, dtype) = (corners(stored), stored.computed());
        let mut s = Sketch::new("a=17 b=17");
        let mut program = Program::default();
        let [x, y] = ["a", "b"].map(|layout| s.input_of(stored, layout, |at| values[at]));
        let condition = s.input_of(DType::Bool, "b", |at| (at % 2 == 0).into());
        let [x, y, condition] = [x, y, condition].map(|operand| s.load(&mut program, &operand));
        let mut expected = Vec::new();
        let applicable = funcs.into_iter().filter(|func| func.accepts(dtype) && dtype == stored);
        for func in applicable.chain(DType::ALL.map(Cast)) {
            let (first, result) = (3 - func.arity(), func.result_type(dtype));
            let value = apply(&mut program, func, &[condition, x, y][first..]);
            s.emit(&mut program, value, result, "ab");
            let at = |at: usize| {
                func.eval(
                    dtype,
                    &[(at % 17).is_multiple_of(2).into(), values[at / 17], values[at % 17]][first..],
                )
            };
            expected.push((func, Tensor::from_scalars(result, (0..17 * 17).map(at))));
        }
        s.run_loop("ab", "", program);
        let actual = run(&engine(108).load(s.plan()).unwrap(), &s.sizes, &inputs(&s, &s.sizes)).unwrap();
        for (actual, (func, expected)) in actual.into_iter().zip(expected) {
            let tolerance = if matches!(func, Cast(_)) {
                0.0
            } else if dtype == DType::F64 {
                1e-14
            } else {
                1e-6
            };
            assert_close(&[actual], &[expected], tolerance, &format!("{func:?} of {stored}"));
        }
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn pointwise_runs_are_as_long_as_alignment_allows() {
    for (axes, stored, expected) in [
        ("a=?1003", DType::F16, "runs of 8"),
        ("a=?5 b=24", DType::F32, "runs of 4"),
        ("a=5 b=6", DType::Bf16, "runs of 2"),
        ("a=5 b=?16", DType::F32, "runs of 1"),
        ("", DType::F32, "runs of 1"),
    ] {
        let mut s = Sketch::new(axes);
        let mut program = Program::default();
        let position = program.push(DType::I64, Op::Index(s.index("ba")));
        let mut value = apply(&mut program, Func::Cast(DType::F32), &[position]);
        let mut shifted = s.input(stored, "ab");
        shifted.index.offset = Dim::new(-3);
        shifted.bounds.push(Bound { coordinate: shifted.index.clone(), limit: s.extent("ab") - 5 });
        for operand in [s.input(stored, "ab"), s.input(stored, "ba"), s.input(stored, "b"), shifted] {
            let term = s.load(&mut program, &operand);
            value = apply(&mut program, Func::Sub, &[term, value]);
        }
        s.emit(&mut program, value, stored, "ab");
        s.run_loop("ba", "", program);
        assert_eq!(check(&s, 108, 1e-6, axes), format!("pointwise: {expected}"));
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn stores_of_the_even_and_the_odd_elements_are_made_together() {
    let (mut s, mut p) = (Sketch::new("a=9 b=24 c=2"), Program::default());
    let (x, to) = (s.input(DType::F32, "ab"), s.output(DType::Bf16, "abc"));
    let x = s.load(&mut p, &x);
    for (offset, value) in [(1, apply(&mut p, Func::Neg, &[x])), (0, x)] {
        p.stores.push(Store::new(value, to.buffer, &s.index("ab") * 2 + &Affine::constant(offset)));
    }
    s.run_loop("ab", "", p);
    let before = count("global_bytes_written");
    check(&s, 108, 0.0, "interleaved");
    assert_eq!(count("global_bytes_written") - before, 9 * 24 * 2 * 2);
}

#[test]
#[ignore = "needs NVRTC"]
fn a_transposing_copy_wastes_no_sector() {
    for (axes, aligned) in [("a=?2 b=72 c=40", true), ("a=3 b=?67 c=9", false)] {
        let (mut s, mut program) = (Sketch::new(axes), Program::default());
        let x = s.input(DType::F32, "abc");
        let x = s.load(&mut program, &x);
        s.emit(&mut program, x, DType::F32, "acb");
        s.run_loop("abc", "", program);
        let before = count("uncoalesced_sectors");
        assert!(check(&s, 108, 0.0, axes).contains("transposed"));
        assert_eq!(count("uncoalesced_sectors") == before, aligned);
    }
}

/// A layer norm, a softmax of it and their statistics, over the columns `cd`.
pub fn norm_and_softmax(axes: &str, dtype: DType, layout: &str) -> Sketch {
    let (mut s, mut p, computed) = (Sketch::new(axes), Program::default(), dtype.computed());
    let [x, gain] = [layout, "cd"].map(|layout| s.input(dtype, layout));
    let [x, gain] = [x, gain].map(|operand| s.load(&mut p, &operand));
    let one = p.push(computed, Op::Const(Scalar::Float(1.0)));
    let [total, count] = [x, one].map(|term| reduce(&mut p, Reduction::Sum, term));
    let mean = apply(&mut p, Func::Div, &[total, count]);
    let centred = apply(&mut p, Func::Sub, &[x, mean]);
    let scaled = apply(&mut p, Func::Mul, &[centred, gain]);
    let max = reduce(&mut p, Reduction::Max, scaled);
    let sum = p.push(computed, Op::SumExp { x: scaled, max });
    let shifted = apply(&mut p, Func::Sub, &[scaled, max]);
    let weight = apply(&mut p, Func::Exp, &[shifted]);
    let share = apply(&mut p, Func::Div, &[weight, sum]);
    let share = apply(&mut p, Func::Mul, &[share, count]);
    s.emit(&mut p, share, dtype, layout);
    s.emit(&mut p, mean, computed, "qr");
    s.run_loop("qr", "cd", p);
    s
}

#[test]
#[ignore = "needs NVRTC"]
fn rows_of_every_length_and_layout_are_right() {
    for (axes, dtype, layout, expected) in [
        ("r=?19 c=384", DType::F32, "rc", "teams of 32, runs of 4 along the columns, held"),
        ("r=3 c=4104", DType::F16, "rc", "teams of 512, runs of 8 along the columns, held"),
        ("q=7 r=11 c=10", DType::F64, "qrc", "teams of 8, runs of 2 along the columns, held"),
        ("r=5 c=3 d=37", DType::F32, "crd", "teams of 32, runs of 1 along the columns, held"),
        ("r=70 c=?9", DType::F32, "rc", "teams of 8, skewed runs of 4 along the columns"),
        ("c=?5001", DType::Bf16, "c", "teams of 256, skewed runs of 8 along the columns"),
        ("r=2 c=20000", DType::F32, "rc", "teams of 1024, runs of 4 along the columns"),
        ("q=2 r=40 c=?300", DType::F32, "qcr", "teams of 32, runs of 4 along the rows"),
        ("r=301 c=3", DType::F32, "rc", "teams of 1, runs of 1 along the rows"),
    ] {
        let ran = check(
            &norm_and_softmax(axes, dtype, layout),
            108,
            if dtype == DType::F64 { 1e-13 } else { 1e-5 },
            axes,
        );
        assert!(ran.contains(expected), "{axes}: {ran}");
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn a_few_long_rows_are_shared_among_blocks() {
    for (axes, dtype, layout, splits) in [
        ("c=?70001", DType::F32, "c", true),
        ("c=?70", DType::F32, "c", false),
        ("r=2 c=140000", DType::F32, "rc", true),
        ("r=44 c=?3001", DType::F32, "cr", true),
        ("r=?5 c=2000", DType::F64, "cr", true),
    ] {
        let (mut s, mut p) = (Sketch::new(axes), Program::default());
        let x = s.input(dtype, layout);
        let x = s.load(&mut p, &x);
        let negative = with_constant(&mut p, Func::Le, x, 0.0);
        let negative = apply(&mut p, Func::Cast(DType::I32), &[negative]);
        let (count, max) = (reduce(&mut p, Reduction::Sum, negative), reduce(&mut p, Reduction::Max, x));
        let sum = p.push(dtype, Op::SumExp { x, max });
        let log = apply(&mut p, Func::Log, &[sum]);
        let total = apply(&mut p, Func::Add, &[max, log]);
        s.emit(&mut p, total, dtype, "r");
        s.emit(&mut p, count, DType::I32, "r");
        s.run_loop("r", "c", p);
        let ran = check(&s, 108, 2e-6, axes);
        assert_eq!(ran.contains("split"), splits, "{axes}: {ran}");
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn sums_of_exponentials_survive_infinities() {
    for axes in ["r=5 c=100", "r=5 c=?100"] {
        let (mut s, mut p) = (Sketch::new(axes), Program::default());
        let special = [f64::NEG_INFINITY, f64::INFINITY, f64::NAN, 3.0, f64::NEG_INFINITY];
        let ordinary = [f64::NEG_INFINITY, 1.0, 1.0, f64::NEG_INFINITY, f32::MIN.into()];
        let x = s.input_of(DType::F32, "rc", |at| {
            Scalar::Float(if at % 50 == 41 { special } else { ordinary }[at / 100])
        });
        let x = s.load(&mut p, &x);
        let max = reduce(&mut p, Reduction::Max, x);
        let sum = p.push(DType::F32, Op::SumExp { x, max });
        [max, sum].into_iter().for_each(|value| s.emit(&mut p, value, DType::F32, "r"));
        s.run_loop("r", "c", p);
        check(&s, 108, 1e-6, axes);
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn a_huge_product_does_not_exceed_its_own_maximum() {
    for axes in ["r=9 c=32", "r=9 c=?32"] {
        let (mut s, mut p) = (Sketch::new(axes), Program::default());
        let x = s.input(DType::F32, "rc");
        let x = s.load(&mut p, &x);
        let x = with_constant(&mut p, Func::Mul, x, 1.234e12);
        let max = reduce(&mut p, Reduction::Max, x);
        let sum = p.push(DType::F32, Op::SumExp { x, max });
        let shifted = apply(&mut p, Func::Sub, &[x, max]);
        let weight = apply(&mut p, Func::Exp, &[shifted]);
        s.emit(&mut p, weight, DType::F32, "rc");
        s.emit(&mut p, sum, DType::F32, "r");
        s.run_loop("r", "c", p);
        check(&s, 108, 0.0, axes);
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn every_reduction_and_scan_is_right_in_every_size_of_type() {
    for dtype in [DType::Bool, DType::I8, DType::U16, DType::I64, DType::F32, DType::F64] {
        let (mut s, mut p) = (Sketch::new("r=3 c=?1100"), Program::default());
        let input = s.input(dtype, "rc");
        let x = s.load(&mut p, &input);
        for reduction in REDUCTIONS.into_iter().filter(|reduction| reduction.func().accepts(dtype)) {
            let folded = reduce(&mut p, reduction, x);
            s.emit(&mut p, folded, dtype, "r");
            let output = s.output(dtype, "rc").buffer;
            let scan = Scan { reduction, rows: s.extent("r"), columns: s.extent("c") };
            s.routine(Routine::Scan(scan), &[input.buffer], output);
        }
        s.run_loop("r", "c", p);
        check(&s, 108, 1e-4, dtype.name());
    }
}

/// Rows of a table of 10, at the positions given.
pub fn gather(positions: [i64; 3], columns: &str) -> Sketch {
    let (mut s, mut p) = (Sketch::new("r=3 c=16"), Program::default());
    let positions = s.input_of(DType::I64, "r", |at| Scalar::Int(positions[at]));
    let lookups =
        vec![Lookup { position: s.load(&mut p, &positions), extent: Dim::new(10), stride: Dim::new(16) }];
    let from = Operand::new(s.buffer(DType::F16, Dim::new(160), Place::Input(0)), s.index("c"));
    let row = p.push(DType::F32, Op::Load { from, lookups, fill: Scalar::Float(0.0) });
    s.emit(&mut p, row, DType::F32, "rc");
    s.run_loop(if columns.is_empty() { "rc" } else { "r" }, columns, p);
    s
}

#[test]
#[ignore = "needs NVRTC"]
fn a_position_out_of_range_fails_that_run_alone() {
    for columns in ["", "c"] {
        let good = gather([9, -10, -1], columns);
        check(&good, 108, 0.0, "gather");
        let executable = engine(108).load(good.plan()).unwrap();
        for position in [10, -11, i64::MIN] {
            let error =
                run(&executable, &good.sizes, &inputs(&gather([0, position, 1], columns), &good.sizes));
            assert_eq!(
                error,
                Err(Error::IndexOutOfRange { position, extent: 10, place: "`the node`".into() })
            );
            assert!(run(&executable, &good.sizes, &inputs(&good, &good.sizes)).is_ok());
        }
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn one_of_the_updates_that_collide_is_kept() {
    for columns in [1, 2, 8] {
        let (mut s, mut p) = (Sketch::new(&format!("r=7 c={columns}")), Program::default());
        let new = s.input_of(DType::F16, "rc", |at| Scalar::Float((at / columns + 1) as f64));
        let positions = s.input_of(DType::I64, "r", |_| Scalar::Int(0));
        let (new, position) = (s.load(&mut p, &new), s.load(&mut p, &positions));
        s.emit(&mut p, new, DType::F16, "c");
        p.stores[0].lookups.push(Lookup { position, extent: Dim::ONE, stride: Dim::new(columns as i64) });
        s.run_loop("rc", "", p);
        let kept = run(&engine(108).load(s.plan()).unwrap(), &s.sizes, &inputs(&s, &s.sizes)).unwrap();
        assert!(kept[0].scalars().all(|value| (1.0..=7.0).contains(&value.to_f64())));
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn scatters_replace_or_fold() {
    for dtype in [DType::I8, DType::I16, DType::F16, DType::I32, DType::F32, DType::U64, DType::F64] {
        let (mut s, mut copy, mut p) = (Sketch::new("r=7 c=4"), Program::default(), Program::default());
        let [old, new] =
            [0, 1].map(|phase| s.input_of(dtype, "rc", |at| Scalar::of(dtype, ((at + phase) % 5) as f64)));
        let (old, new) = (s.load(&mut copy, &old), s.load(&mut p, &new));
        let distinct = s.input_of(DType::I64, "r", |at| Scalar::Int(at as i64 * 3 % 7 - 7));
        let distinct = s.load(&mut p, &distinct);
        let repeated = with_constant(&mut p, Func::Div, distinct, 3.0);
        for combine in REDUCTIONS.map(Some).into_iter().chain([None]) {
            s.emit(&mut copy, old, dtype, "rc");
            let position = if combine.is_some() { repeated } else { distinct };
            let lookups = vec![Lookup { position, extent: Dim::new(7), stride: Dim::new(4) }];
            let buffer = copy.stores[copy.stores.len() - 1].buffer;
            p.stores.push(Store { lookups, combine, ..Store::new(new, buffer, s.index("c")) });
        }
        s.run_loop("rc", "", copy);
        s.run_loop("rc", "", p);
        let kernel = if dtype.size() == 1 { "ordered_scatter" } else { "scatter" };
        assert!(check(&s, 108, 0.0, dtype.name()).starts_with(kernel));
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn a_deterministic_scatter_gives_the_bits_of_the_cpu() {
    // Whole rows of several lengths are looked up, and then each element by itself.
    for (columns, by) in [("c=96", "r"), ("c=512", "r"), ("c=?6", "r"), ("c=5", "rc")] {
        let mut s = Sketch::new(&format!("t=9 r=?150 {columns}"));
        let (mut copy, mut p) = (Program::default(), Program::default());
        let (old, new) = (s.input(DType::F32, "tc"), s.input(DType::F32, "rc"));
        let positions = s.input_of(DType::I64, by, |at| Scalar::Int((at * at % 17) as i64 - 9));
        let (old, new, position) =
            (s.load(&mut copy, &old), s.load(&mut p, &new), s.load(&mut p, &positions));
        for combine in [Some(Reduction::Sum), None] {
            s.emit(&mut copy, old, DType::F32, "tc");
            let lookups = vec![Lookup { position, extent: s.extent("t"), stride: s.extent("c") }];
            let buffer = copy.stores[copy.stores.len() - 1].buffer;
            p.stores.push(Store { lookups, combine, ..Store::new(new, buffer, s.index("c")) });
        }
        s.run_loop("tc", "", copy);
        s.run_loop("rc", "", p);
        let (plan, expected) = (Plan { is_deterministic: true, ..(*s.plan()).clone() }, on_cpu(&s, &s.sizes));
        for multiprocessors in [1, 108] {
            let executable = engine(multiprocessors).load(plan.clone().into()).unwrap();
            assert_eq!(executable.implementations(&s.sizes).unwrap()[1].name, "ordered_scatter");
            let outputs = run(&executable, &s.sizes, &inputs(&s, &s.sizes)).unwrap();
            assert!(outputs.iter().map(Tensor::bytes).eq(expected.iter().map(Tensor::bytes)), "{columns}");
        }
    }
}

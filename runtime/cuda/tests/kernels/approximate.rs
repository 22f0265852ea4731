//! The cheap functions that serve results of 16 bits.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use einfuse_plan::*;

use crate::harness::{assemble_plan, disassemble, engine, inputs, options, run};
use crate::sketch::{Sketch, apply, with_constant};

type Formula = fn(&mut Program, Reg) -> Reg;

fn eval(func: Func, x: f64) -> f64 {
    func.eval(DType::F64, &[Scalar::Float(x)]).to_f64()
}

/// `1 + erf` cancels in the tail even in `f64`, so there it is Laplace's continued fraction.
fn normal_cdf(x: f64) -> f64 {
    match x < -4.0 {
        true => density(x) / (1..60).rev().fold(-x, |rest, n| f64::from(n) / rest - x),
        false => (1.0 + eval(Func::Erf, x * FRAC_1_SQRT_2)) / 2.0,
    }
}

fn density(x: f64) -> f64 {
    (-x * x / 2.0).exp() * FRAC_1_SQRT_2 * FRAC_2_SQRT_PI / 2.0
}

fn silu(p: &mut Program, x: Reg) -> Reg {
    let gate = apply(p, Func::Sigmoid, &[x]);
    apply(p, Func::Mul, &[x, gate])
}

fn gelu_gradient(p: &mut Program, x: Reg) -> Reg {
    let scaled = with_constant(p, Func::Mul, x, FRAC_1_SQRT_2);
    let erf = apply(p, Func::Erf, &[scaled]);
    let twice = with_constant(p, Func::Add, erf, 1.0);
    let cumulative = with_constant(p, Func::Mul, twice, 0.5);
    let square = apply(p, Func::Mul, &[x, x]);
    let exponent = with_constant(p, Func::Mul, square, -0.5);
    let bell = apply(p, Func::Exp, &[exponent]);
    let height = with_constant(p, Func::Mul, bell, density(0.0));
    let slope = apply(p, Func::Mul, &[x, height]);
    apply(p, Func::Add, &[cumulative, slope])
}

/// What is left of a function once its argument is taken away.
fn less_its_argument(p: &mut Program, func: Func, x: Reg) -> Reg {
    let y = apply(p, func, &[x]);
    apply(p, Func::Sub, &[y, x])
}

#[test]
#[ignore = "needs NVRTC"]
fn cheap_functions_are_well_within_the_rounding_of_their_results() {
    let [linear, cubic] = Func::GELU_CUBIC;
    let gelu_tanh = |x: f64| x / (1.0 + (-2.0 * x * (linear + cubic * x * x)).exp());
    // Each has the part of its argument that the rounding of an f32 may add to its error.
    type Case<'a> = (&'a str, Formula, &'a dyn Fn(f64) -> f64, f64);
    let cases: [Case; 11] = [
        ("gelu", |p, x| apply(p, Func::Gelu, &[x]), &|x| x * normal_cdf(x), 0.0),
        ("gelu by tanh", |p, x| apply(p, Func::GeluTanh, &[x]), &gelu_tanh, 0.0),
        ("gelu's gradient", gelu_gradient, &|x| normal_cdf(x) + x * density(x), 0.0),
        ("silu", silu, &|x| x / (1.0 + (-x).exp()), 0.0),
        ("erf", |p, x| apply(p, Func::Erf, &[x]), &|x| eval(Func::Erf, x), 0.0),
        ("tanh", |p, x| apply(p, Func::Tanh, &[x]), &f64::tanh, 0.0),
        ("exp", |p, x| apply(p, Func::Exp, &[x]), &f64::exp, 0.0),
        ("sqrt", |p, x| apply(p, Func::Sqrt, &[x]), &f64::sqrt, 0.0),
        ("quotient", |p, x| with_constant(p, Func::Div, x, 3e38), &|x| x / 3e38, 0.0),
        ("tanh less x", |p, x| less_its_argument(p, Func::Tanh, x), &|x| x.tanh() - x, 3e-7),
        ("erf less x", |p, x| less_its_argument(p, Func::Erf, x), &|x| eval(Func::Erf, x) - x, 3e-7),
    ];
    let small = (1..60).flat_map(|n| [-1.0, 1.0].map(|sign| sign * 0.6f64.powi(n)));
    let extreme = [1e4, 1e20, 3e38, f64::INFINITY].into_iter().flat_map(|x| [-x, x]).chain([f64::NAN]);
    let points = (-900..900).map(|n| f64::from(n) / 64.0).chain(small).chain(extreme);
    let points = Vec::from_iter(points.map(|x| f64::from(x as f32)));

    // Half a last place, and the least value that keeps all its places.
    for (dtype, rounding, least) in
        [(DType::F16, 2f64.powi(-11), 2f64.powi(-14)), (DType::Bf16, 2f64.powi(-8), 1e-34)]
    {
        let (mut s, mut p) = (Sketch::new(&format!("a={}", points.len())), Program::default());
        let x = s.input_of(DType::F32, "a", |at| Scalar::Float(points[at]));
        let x = s.load(&mut p, &x);
        for (_, formula, ..) in cases {
            let y = formula(&mut p, x);
            s.emit(&mut p, y, dtype, "a");
        }
        s.run_loop("a", "", p);
        let outputs = run(&engine(108).load(s.plan()).unwrap(), &s.sizes, &inputs(&s, &s.sizes)).unwrap();
        for ((name, _, exact, cancelled), output) in cases.iter().zip(outputs) {
            for (&x, got) in points.iter().zip(output.scalars().map(|y| y.to_f64())) {
                let (wanted, rounded) =
                    (exact(x), Tensor::from_scalars(dtype, [Scalar::Float(exact(x))]).get(0).to_f64());
                let allowed = 1.2 * rounding * wanted.abs().max(least) + cancelled * x.abs().min(1.0);
                let agrees = match rounded.is_finite() {
                    true => (got - wanted).abs() <= allowed || wanted.abs() + got.abs() < 1e-36,
                    false => got == rounded || (got.is_nan() && wanted.is_nan()),
                };
                assert!(agrees, "{name} of {x} is {got:e} in {dtype}, not {wanted:e}");
            }
        }
    }
}

/// A loop that stores a formula's result in each of these types, 8 elements to a thread.
fn pointwise(formula: Formula, stored: &[DType]) -> Sketch {
    let (mut s, mut p) = (Sketch::new("a=4096"), Program::default());
    let x = s.input(DType::Bf16, "a");
    let x = s.load(&mut p, &x);
    let y = formula(&mut p, x);
    stored.iter().for_each(|&dtype| s.emit(&mut p, y, dtype, "a"));
    s.run_loop("a", "", p);
    s
}

#[test]
#[ignore = "needs NVRTC"]
fn a_gelu_takes_at_most_16_machine_instructions() {
    options(1);
    let instructions = |formula| {
        let code = disassemble(&assemble_plan(&pointwise(formula, &[DType::Bf16]).plan(), 90).unwrap()[0]);
        code.lines()
            .filter(|line| {
                line.trim_start().starts_with("/*") && line.ends_with(';') && !line.contains("NOP")
            })
            .count()
    };
    let bare = instructions(|p, x| apply(p, Func::Neg, &[x]));
    let cases: [(_, Formula, _); 4] = [
        ("gelu", |p, x| apply(p, Func::Gelu, &[x]), 16),
        ("gelu by tanh", |p, x| apply(p, Func::GeluTanh, &[x]), 8),
        ("silu", silu, 6),
        ("gelu's gradient", gelu_gradient, 28),
    ];
    for (name, formula, most) in cases {
        // The negation is one instruction.
        let each = (instructions(formula) - bare) as f64 / 8.0 + 1.0;
        assert!(each <= f64::from(most), "{name} takes {each} instructions");
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn a_value_that_is_seen_in_more_than_16_bits_stays_exact() {
    options(1);
    let third: Formula = |p, x| with_constant(p, Func::Div, x, 3.0);
    let floored: Formula = |p, x| {
        let third = with_constant(p, Func::Div, x, 3.0);
        apply(p, Func::Floor, &[third])
    };
    let is_exact = |s: Sketch| assemble_plan(&s.plan(), 80).unwrap()[0].ptx.contains("div.rn.f32");
    assert!(!is_exact(pointwise(third, &[DType::Bf16])));
    assert!(is_exact(pointwise(third, &[DType::Bf16, DType::F32])));
    assert!(is_exact(pointwise(floored, &[DType::Bf16])));
}

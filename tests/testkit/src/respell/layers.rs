//! GELUs and norms, over tokens `t` and channels `c`.

use std::f64::consts::FRAC_1_SQRT_2;

use einfuse_ir::{Builder, Result};
use einfuse_plan::{DType, Func, Reduction};

use crate::draw::{Draw, Named};

/// By erf if the seed is even, and else by tanh. It may stand between two products, as in a transformer.
pub fn gelu(builder: &mut Builder, seed: u64) -> Result<()> {
    let draw = &mut Draw::new(builder, seed);
    let mut x = tokens(draw)?;
    draw.declare('k', &[3]);
    if draw.rng.bool() {
        let (input, w) = (draw.input("u", DType::F32, "tk")?, draw.operand("w", "kc")?);
        x = draw.product(&input, &w, "k")?;
    }
    let x = draw.scale(&x, 4.0)?;
    let one = draw.number(DType::F32, 1.0);
    let y = if seed.is_multiple_of(2) {
        let (sign, func) = draw.pick(&[(1.0, Func::Add), (1.0, Func::Add), (-1.0, Func::Sub)]);
        let argument = draw.scale(&x, sign * f64::from(FRAC_1_SQRT_2 as f32))?;
        let erf = draw.map(Func::Erf, &[&argument])?;
        let gate = draw.map(func, &[&one, &erf])?;
        multiply(draw, 0.5, &[&x, &gate])?
    } else if draw.one_in(4) {
        let argument = cubic(draw, &x, 1.595769)?;
        let gate = draw.map(Func::Sigmoid, &[&argument])?;
        multiply(draw, 1.0, &[&x, &gate])?
    } else {
        let argument = cubic(draw, &x, 0.797885)?;
        let tanh = draw.map(Func::Tanh, &[&argument])?;
        let gate = draw.map(Func::Add, &[&one, &tanh])?;
        if draw.one_in(3) {
            let terms = [draw.scale(&x, 0.5)?, multiply(draw, 0.5, &[&x, &tanh])?];
            draw.map(Func::Add, &terms.each_ref())?
        } else {
            multiply(draw, 0.5, &[&x, &gate])?
        }
    };
    let w = draw.operand("next", "ck")?;
    let y = if draw.rng.bool() { draw.product(&y, &w, "c")? } else { y };
    draw.output("y", &y)
}

/// `factor · (x + 0.044715·x³)`.
fn cubic(draw: &mut Draw, x: &Named, factor: f64) -> Result<Named> {
    if draw.rng.bool() {
        let square = multiply(draw, 0.044715, &[x, x])?;
        let sum = draw.with_number(Func::Add, &square, 1.0)?;
        return multiply(draw, factor, &[x, &sum]);
    }
    let power = draw.with_number(Func::Pow, x, 3.0)?;
    let factors = if draw.rng.bool() { vec![&power] } else { vec![x; 3] };
    let cube = multiply(draw, 0.044715, &factors)?;
    let sum = draw.map(Func::Add, &[x, &cube])?;
    draw.scale(&sum, factor)
}

/// A product in any order and grouping.
fn multiply(draw: &mut Draw, number: f64, factors: &[&Named]) -> Result<Named> {
    let mut factors: Vec<Named> = factors.iter().copied().cloned().collect();
    factors.push(draw.number(DType::F32, number));
    while factors.len() > 1 {
        draw.rng.shuffle(&mut factors);
        let pair = factors.split_off(factors.len() - 2);
        factors.push(draw.map(Func::Mul, &[&pair[0], &pair[1]])?);
    }
    Ok(factors.remove(0))
}

/// An RMS norm if the seed is even, and else a layer norm. It should need no product.
pub fn norm(builder: &mut Builder, seed: u64) -> Result<()> {
    let draw = &mut Draw::new(builder, seed);
    let mut x = tokens(draw)?;
    if !seed.is_multiple_of(2) {
        let mean = draw.fold(&x, "c", |b, x, axes| b.mean(x, axes))?;
        x = draw.subtract(&x, &mean)?;
    }
    let sum = if draw.rng.bool() {
        let squares = draw.with_number(Func::Pow, &x, 2.0)?;
        draw.reduce(Reduction::Sum, &squares, "c")?
    } else {
        draw.product(&x, &x, "c")?
    };
    let variance = draw.scale(&sum, 1.0 / draw.size("c").generous() as f64)?;
    let padded = draw.with_number(Func::Add, &variance, 1e-2)?;
    let normalised = if draw.one_in(4) {
        let inverse = draw.with_number(Func::Pow, &padded, -0.5)?;
        draw.map(Func::Mul, &[&x, &inverse])?
    } else {
        let deviation = draw.map(Func::Sqrt, &[&padded])?;
        draw.divide(&x, &deviation)?
    };
    let gain = draw.operand("gain", "c")?;
    let y = draw.product(&normalised, &gain, "")?;
    draw.output("y", &y)
}

fn tokens(draw: &mut Draw) -> Result<Named> {
    draw.declare('t', &[1, 5, 0]);
    draw.declare('c', &[4, 7]);
    draw.input("x", DType::F32, "tc")
}

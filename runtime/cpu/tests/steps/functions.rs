//! Every function on every type, at the values where they go wrong.

use einfuse_plan::{DType, Func, Scalar, Tensor};

use crate::case::Case;

const FUNCTIONS: [Func; 44] = {
    use Func::*;
    [
        Neg, Abs, Not, IsNan, Floor, Ceil, Round, Sqrt, Exp, Expm1, Log, Log1p, Log2, Log10, Erf, Sigmoid,
        Sin, Cos, Tan, Asin, Acos, Atan, Sinh, Cosh, Tanh, Asinh, Acosh, Atanh, Add, Sub, Mul, Div, Rem, Pow,
        Max, Min, And, Or, Xor, Shl, Shr, Eq, Lt, Le,
    ]
};

fn awkward_values(dtype: DType) -> Vec<Scalar> {
    let floats = [
        0.0,
        1e-42,
        1e-20,
        0.3,
        0.5,
        1.0,
        1.5,
        2.5,
        7.0,
        88.5,
        100.0,
        300.7,
        7e4,
        3e38,
        f64::INFINITY,
        f64::NAN,
    ];
    let integers = [0, 1, 2, 3, 7, 8, 31, 64, 127, 200, 40_000, 1 << 31, 1 << 40, i64::MAX];
    let values: Vec<_> = if dtype.is_float() {
        floats.into_iter().flat_map(|x| [x, -x]).map(Scalar::Float).collect()
    } else {
        integers.into_iter().flat_map(|x| [x, !x]).map(Scalar::Int).collect()
    };
    Tensor::from_scalars(dtype, values).scalars().collect()
}

#[test]
fn every_function_and_cast_of_every_type() {
    for dtype in DType::ALL {
        let (mut case, values) = (Case::new(0), awkward_values(dtype));
        let count = values.len() as i64;
        let axes = case.axes(&[count, count]);
        // One operand is the same along a row, and the other along a column.
        let [a, b] = [0, 1].map(|i| {
            let from = case.table(dtype, &[&axes[i..=i]], |position| values[position as usize]);
            case.load(from)
        });
        for func in FUNCTIONS.into_iter().filter(|func| func.accepts(dtype)).chain(DType::ALL.map(Func::Cast))
        {
            for args in [[b, a], [a, b], [b, b]] {
                let value = case.apply(func, &args[..func.arity()]);
                case.store(value, func.result_type(dtype), &[&axes]);
            }
        }
        let zero = case.constant(dtype.computed(), 0.0);
        for sides in [[a, b], [a, zero], [zero, b]] {
            let less = case.apply(Func::Lt, &sides);
            let chosen = case.apply(Func::Select, &[less, a, b]);
            case.store(chosen, dtype, &[&axes]);
        }
        case.loop_step(&axes, &[]);
        // An `f32` widened to `f64` is exact, so the tighter limit for `f64` holds for it too.
        case.check(6e-7, 2e-45);
    }
}

#[test]
fn vector_functions_are_right_to_a_few_units_over_all_of_f32() {
    let mut case = Case::new(0);
    let axes = case.axes(&[120_000]);
    let value = |i: i64| match i {
        ..60_000 => f64::from(f32::from_bits(i as u32 * 71_582)),
        60_000..100_000 => (i - 80_000) as f64 / 2_000.0,
        _ => (i - 110_000) as f64 / 95.0,
    };
    let from = case.table(DType::F32, &[&axes], |i| Scalar::Float(value(i)));
    let x = case.load(from);
    use Func::*;
    for func in [Exp, Expm1, Log, Log1p, Log2, Log10, Erf, Sigmoid, Tanh, Sin, Cos, Tan, Atan] {
        let value = case.apply(func, &[x]);
        case.store(value, DType::F32, &[&axes]);
    }
    case.loop_step(&axes, &[]);
    case.check(6e-7, 3e-45);
}

#[test]
fn angles_keep_their_digits_beside_every_multiple_of_a_right_angle() {
    let mut case = Case::new(0);
    let axes = case.axes(&[30_000]);
    // These turns go past the widest angle that vectors reduce, and such lanes lie among the others.
    let angle = |i: i64| ((i * 7919) % 1_500_000 - 100_000) as f64 * std::f64::consts::FRAC_PI_2;
    let from = case.table(DType::F32, &[&axes], |i| Scalar::Float(angle(i)));
    let x = case.load(from);
    for func in [Func::Sin, Func::Cos, Func::Tan] {
        let value = case.apply(func, &[x]);
        case.store(value, DType::F32, &[&axes]);
    }
    case.loop_step(&axes, &[]);
    case.check(6e-7, 0.0);
}

#[test]
fn both_gelus_are_right_to_a_few_units_of_their_operand() {
    let (mut case, mut values) = (Case::new(0), awkward_values(DType::F32));
    values.extend((-1_000..1_000).map(|i| Scalar::Float(f64::from(i) / 128.0)));
    let axes = case.axes(&[values.len() as i64]);
    let from = case.table(DType::F32, &[&axes], |i| values[i as usize]);
    let x = case.load(from);
    for func in [Func::Gelu, Func::GeluTanh] {
        let value = case.apply(func, &[x]);
        case.store(value, DType::F32, &[&axes]);
    }
    case.loop_step(&axes, &[]);
    case.check(6e-7, 1e-6);
}

#[test]
fn small_whole_powers_are_multiplied_out() {
    for dtype in [DType::F32, DType::I8] {
        let mut case = Case::new(0);
        let axes = case.axes(&[50]);
        let x = case.load_input(dtype, &[&axes]);
        for power in [2.0, 3.0] {
            let power = case.constant(dtype, power);
            let value = case.apply(Func::Pow, &[x, power]);
            case.store(value, dtype, &[&axes]);
        }
        case.loop_step(&axes, &[]);
        case.check(3e-7, 0.0);
    }
}

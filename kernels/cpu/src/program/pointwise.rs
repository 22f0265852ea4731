//! The kernel for each function and type.

use einfuse_plan::{DType, Func, Scalar};

use super::kernel::{Call, Kernel, elementwise, held, light_rows, vector, vectors};
use crate::simd::{Vector, inlined, math};

/// The kernel for `func` on held values of type `dtype`, and whether it takes operands with a column stride
/// of 0. An integer result still has to be wrapped to its type.
pub(crate) fn kernel<V: Vector>(func: Func, dtype: DType) -> (Kernel, bool) {
    if let Some(kernel) = on_vectors::<V>(func).filter(|_| dtype == DType::F32) {
        return (kernel, true);
    }
    let kernel = match (func, held(dtype)) {
        (Func::Select, DType::Bool) => Some(select::<V, u8>()),
        (Func::Select, DType::F32) => Some(select::<V, u32>()),
        (Func::Select, _) => Some(select::<V, u64>()),
        (_, DType::Bool) => on_booleans::<V>(func),
        (Func::Round, DType::F32) => Some(elementwise!(V, |a: f32| a.round_ties_even())),
        (Func::Pow, DType::F32) => Some(elementwise!(V, |a: f32, b: f32| a.powf(b))),
        (Func::Rem, DType::F32) => Some(elementwise!(V, |a: f32, b: f32| a % b)),
        (_, DType::F32) => comparison::<V, f32>(func),
        (_, DType::F64) => on_doubles::<V>(func),
        // Dropout's generator is made of these.
        (Func::Shr, _) if dtype == DType::U64 => {
            Some(elementwise!(V, |a: u64, b: u64| if b < 64 { a >> b } else { 0 }))
        }
        (Func::Lt | Func::Le, _) if dtype == DType::U64 => comparison::<V, u64>(func),
        (Func::Max | Func::Min | Func::Abs | Func::Div | Func::Rem, _) if dtype == DType::U64 => None,
        _ => on_integers::<V>(func),
    };
    (kernel.unwrap_or(by_definition), false)
}

fn on_vectors<V: Vector>(func: Func) -> Option<Kernel> {
    macro_rules! of_one {
        ($function:expr) => {
            // SAFETY: the kernel's caller vouches for the call.
            |call| unsafe { vector::<V>(call, inlined!(|a: V| $function(a))) }
        };
    }
    macro_rules! of_two {
        ($function:expr) => {
            // SAFETY: the kernel's caller vouches for the call.
            |call| unsafe { vectors::<V>(call, inlined!(|a: V, b: V| $function(a, b))) }
        };
    }
    Some(match func {
        Func::Neg => of_one!(negate),
        Func::Abs => of_one!(V::abs),
        Func::Floor => of_one!(V::floor),
        Func::Ceil => of_one!(V::ceil),
        Func::Sqrt => of_one!(V::sqrt),
        Func::Exp => of_one!(math::exp),
        Func::Expm1 => of_one!(math::expm1),
        Func::Log => of_one!(math::log),
        Func::Log1p => of_one!(math::log1p),
        Func::Log2 => of_one!(math::log2),
        Func::Log10 => of_one!(math::log10),
        Func::Erf => of_one!(math::erf),
        Func::Gelu => of_one!(math::gelu),
        Func::GeluTanh => of_one!(math::gelu_tanh),
        Func::Sigmoid => of_one!(math::sigmoid),
        Func::Tanh => of_one!(math::tanh),
        Func::Sin if V::FUSED => of_one!(math::sin),
        Func::Cos if V::FUSED => of_one!(math::cos),
        Func::Tan if V::FUSED => of_one!(math::tan),
        Func::Atan => of_one!(math::atan),
        Func::Add => of_two!(V::add),
        Func::Sub => of_two!(V::sub),
        Func::Mul => of_two!(V::mul),
        Func::Div => divide::<V>,
        Func::Max => of_two!(V::max),
        Func::Min => of_two!(V::min),
        _ => return None,
    })
}

/// Norms and softmaxes divide by one value for each row.
unsafe fn divide<V: Vector>(call: &Call) {
    let [a, b, _] = call.args;
    // SAFETY: the caller vouches for the call.
    unsafe {
        let divisor = |row| b.at::<f32>(row, 0).read_unaligned();
        let ordinary = || (0..call.rows).all(|row| (1e-9..1e9).contains(&divisor(row)));
        if !(V::FUSED && (a.column, b.column) == (1, 0) && ordinary()) {
            return vectors::<V>(call, inlined!(|a: V, b: V| a.div(b)));
        }
        // The reciprocal does not change along a row, so the compiler takes it out of the loop.
        let quotient = inlined!(|a: V, b: V| math::divide_by_reciprocal(a, b, V::splat(1.0).div(b)));
        V::enable(inlined!(move || light_rows::<V, true, false>(call, quotient)));
    }
}

#[inline(always)]
fn negate<V: Vector>(a: V) -> V {
    V::splat(-0.0).sub(a)
}

fn select<V: Vector, T: Copy + Default>() -> Kernel {
    elementwise!(V, |condition: u8, yes: T, no: T| std::hint::select_unpredictable(condition != 0, yes, no))
}

/// The kernel that takes `x`, `yes` and `no`, and chooses by whether `x` is below 0, or else by whether it is above.
pub(super) fn select_by_sign<V: Vector>(is_below: bool) -> Kernel {
    use std::hint::select_unpredictable;
    if is_below {
        elementwise!(V, |x: f32, yes: f32, no: f32| select_unpredictable(x < 0.0, yes, no))
    } else {
        elementwise!(V, |x: f32, yes: f32, no: f32| select_unpredictable(x > 0.0, yes, no))
    }
}

fn comparison<V: Vector, T: Copy + PartialOrd>(func: Func) -> Option<Kernel> {
    Some(match func {
        Func::IsNan => elementwise!(V, |a: T| u8::from(a.partial_cmp(&a).is_none())),
        Func::Eq => elementwise!(V, |a: T, b: T| u8::from(a == b)),
        Func::Lt => elementwise!(V, |a: T, b: T| u8::from(a < b)),
        Func::Le => elementwise!(V, |a: T, b: T| u8::from(a <= b)),
        _ => return None,
    })
}

fn on_booleans<V: Vector>(func: Func) -> Option<Kernel> {
    Some(match func {
        Func::Not => elementwise!(V, |a: u8| u8::from(a == 0)),
        Func::And | Func::Min => elementwise!(V, |a: u8, b: u8| a & b),
        Func::Or | Func::Max => elementwise!(V, |a: u8, b: u8| a | b),
        Func::Xor => elementwise!(V, |a: u8, b: u8| a ^ b),
        _ => return comparison::<V, u8>(func),
    })
}

fn on_doubles<V: Vector>(func: Func) -> Option<Kernel> {
    Some(match func {
        Func::Neg => elementwise!(V, |a: f64| -a),
        Func::Abs => elementwise!(V, |a: f64| a.abs()),
        Func::Floor => elementwise!(V, |a: f64| a.floor()),
        Func::Ceil => elementwise!(V, |a: f64| a.ceil()),
        Func::Round => elementwise!(V, |a: f64| a.round_ties_even()),
        Func::Sqrt => elementwise!(V, |a: f64| a.sqrt()),
        Func::Max => elementwise!(V, |a: f64, b: f64| if b > a || b.is_nan() { b } else { a }),
        Func::Min => elementwise!(V, |a: f64, b: f64| if b < a || b.is_nan() { b } else { a }),
        Func::Add => elementwise!(V, |a: f64, b: f64| a + b),
        Func::Sub => elementwise!(V, |a: f64, b: f64| a - b),
        Func::Mul => elementwise!(V, |a: f64, b: f64| a * b),
        Func::Div => elementwise!(V, |a: f64, b: f64| a / b),
        _ => return comparison::<V, f64>(func),
    })
}

fn on_integers<V: Vector>(func: Func) -> Option<Kernel> {
    Some(match func {
        Func::Neg => elementwise!(V, |a: i64| a.wrapping_neg()),
        Func::Abs => elementwise!(V, |a: i64| a.wrapping_abs()),
        Func::Add => elementwise!(V, |a: i64, b: i64| a.wrapping_add(b)),
        Func::Sub => elementwise!(V, |a: i64, b: i64| a.wrapping_sub(b)),
        Func::Mul => elementwise!(V, |a: i64, b: i64| a.wrapping_mul(b)),
        Func::Div => elementwise!(V, |a: i64, b: i64| if b == 0 { 0 } else { a.wrapping_div(b) }),
        Func::Rem => elementwise!(V, |a: i64, b: i64| a.checked_rem(b).unwrap_or(0)),
        Func::Max => elementwise!(V, |a: i64, b: i64| a.max(b)),
        Func::Min => elementwise!(V, |a: i64, b: i64| a.min(b)),
        Func::And => elementwise!(V, |a: i64, b: i64| a & b),
        Func::Or => elementwise!(V, |a: i64, b: i64| a | b),
        Func::Xor => elementwise!(V, |a: i64, b: i64| a ^ b),
        _ => return comparison::<V, i64>(func),
    })
}

/// The functions that are rare in models, an element at a time, by the definition that all back ends share.
unsafe fn by_definition(call: &Call) {
    let (func, dtype) = call.meaning;
    for (row, column) in (0..call.rows).flat_map(|row| (0..call.columns).map(move |column| (row, column))) {
        // SAFETY: the caller vouches for the call. No function of booleans comes here.
        unsafe {
            let args = [call.args[0], call.args[1]].map(|arg| match dtype {
                DType::F32 => Scalar::Float(arg.at::<f32>(row, column).read_unaligned().into()),
                DType::F64 => Scalar::Float(arg.at::<f64>(row, column).read_unaligned()),
                _ => Scalar::Int(arg.at::<i64>(row, column).read_unaligned()),
            });
            let value = func.eval(dtype, &args[..func.arity()]);
            match held(func.result_type(dtype)) {
                DType::Bool => call.out.at::<u8>(row, column).write(value.to_i64() as u8),
                DType::F32 => call.out.at::<f32>(row, column).write_unaligned(value.to_f64() as f32),
                DType::F64 => call.out.at::<f64>(row, column).write_unaligned(value.to_f64()),
                _ => call.out.at::<i64>(row, column).write_unaligned(value.to_i64()),
            }
        }
    }
}

//! Kernels that change a value's type.

use einfuse_plan::DType;
use half::{bf16, f16};

use super::kernel::{Call, Kernel, elementwise, held};
use crate::simd::{MAX_LANES, Vector, inlined};

/// From what a buffer stores to what is [`held`], if they differ.
pub(crate) fn widen<V: Vector>(from: DType) -> Option<Kernel> {
    Some(match from {
        DType::U8 => elementwise!(V, |a: u8| i64::from(a)),
        DType::U16 => elementwise!(V, |a: u16| i64::from(a)),
        DType::U32 => elementwise!(V, |a: u32| i64::from(a)),
        DType::I8 => elementwise!(V, |a: i8| i64::from(a)),
        DType::I16 => elementwise!(V, |a: i16| i64::from(a)),
        DType::I32 => elementwise!(V, |a: i32| i64::from(a)),
        DType::F16 => widen_f16::<V>,
        DType::Bf16 => elementwise!(V, |a: u16| u32::from(a) << 16),
        DType::Bool | DType::U64 | DType::I64 | DType::F32 | DType::F64 => return None,
    })
}

/// From what is [`held`] to what a buffer stores, if they differ.
pub(crate) fn narrow<V: Vector>(to: DType) -> Option<Kernel> {
    Some(match to {
        DType::U8 | DType::I8 => elementwise!(V, |a: i64| a as u8),
        DType::U16 | DType::I16 => elementwise!(V, |a: i64| a as u16),
        DType::U32 | DType::I32 => elementwise!(V, |a: i64| a as u32),
        DType::F16 => narrow_f16::<V>,
        DType::Bf16 => elementwise!(V, |a: f32| bf16::from_f32_const(a).to_bits()),
        DType::Bool | DType::U64 | DType::I64 | DType::F32 | DType::F64 => return None,
    })
}

/// From what one buffer stores to what another does, for the pairs that quantised models convert between.
pub(crate) fn direct<V: Vector>(from: DType, to: DType) -> Option<Kernel> {
    use DType::{F32, I8, I32, U8};
    Some(match (from, to) {
        (U8, F32) => elementwise!(V, |a: u8| f32::from(a)),
        (I8, F32) => elementwise!(V, |a: i8| f32::from(a)),
        (I32, F32) => elementwise!(V, |a: i32| a as f32),
        (U8, I32) => elementwise!(V, |a: u8| i32::from(a)),
        (I8, I32) => elementwise!(V, |a: i8| i32::from(a)),
        (F32, U8 | I8) => elementwise!(V, |a: f32| low_byte(a)),
        (I32, U8 | I8) => elementwise!(V, |a: i32| a as u8),
        (U8, I8) | (I8, U8) => elementwise!(V, |a: u8| a),
        _ => return None,
    })
}

/// The kernel that starts a cast of a held value, and the type that it gives: `to`, or what that is held in.
pub(crate) fn cast<V: Vector>(from: DType, to: DType) -> (Option<Kernel>, DType) {
    use DType::{Bf16, Bool, F16, F32, F64, I64, U64};
    let unsigned_or_held = |dtype| if dtype == U64 { U64 } else { held(dtype) };
    let kernel = match (unsigned_or_held(from), unsigned_or_held(to)) {
        // By way of `f32` it would be rounded twice.
        (F64, _) if to == F16 => return (Some(elementwise!(V, |a: f64| f16::from_f64(a).to_bits())), to),
        (F64, _) if to == Bf16 => return (Some(elementwise!(V, |a: f64| bf16::from_f64(a).to_bits())), to),
        (Bool, F32) => elementwise!(V, |a: u8| f32::from(a)),
        (Bool, F64) => elementwise!(V, |a: u8| f64::from(a)),
        (Bool, I64 | U64) => elementwise!(V, |a: u8| i64::from(a)),
        (I64 | U64, Bool) => elementwise!(V, |a: i64| u8::from(a != 0)),
        (I64, F32) => elementwise!(V, |a: i64| a as f32),
        (I64, F64) => elementwise!(V, |a: i64| a as f64),
        (U64, F32) => elementwise!(V, |a: u64| a as f32),
        (U64, F64) => elementwise!(V, |a: u64| a as f64),
        (F32, Bool) => elementwise!(V, |a: f32| u8::from(a != 0.0)),
        (F32, I64) => elementwise!(V, |a: f32| a as i64),
        (F32, U64) => elementwise!(V, |a: f32| to_unsigned(a.into())),
        (F32, F64) => elementwise!(V, |a: f32| f64::from(a)),
        (F64, Bool) => elementwise!(V, |a: f64| u8::from(a != 0.0)),
        (F64, I64) => elementwise!(V, |a: f64| a as i64),
        (F64, U64) => elementwise!(V, |a: f64| to_unsigned(a)),
        (F64, F32) => elementwise!(V, |a: f64| a as f32),
        _ => return (None, held(to)),
    };
    (Some(kernel), held(to))
}

/// `value as i64 as u8`, in a form that can be vectorised. A float too large for `i32` is a multiple of 256.
#[inline(always)]
fn low_byte(value: f32) -> u8 {
    let beyond = if value >= i64::MAX as f32 { 255.0 } else { 0.0 };
    let small = if value.abs() < i32::MAX as f32 { value } else { beyond };
    // SAFETY: it is a number within the range of `i32`.
    unsafe { small.to_int_unchecked::<i32>() as u8 }
}

fn to_unsigned(value: f64) -> u64 {
    if value >= 0.0 { value as u64 } else { value as i64 as u64 }
}

unsafe fn widen_f16<V: Vector>(call: &Call) {
    let (whole, rest) = (call.columns - call.columns % V::LANES, call.columns % V::LANES);
    // SAFETY: the caller vouches for the call.
    V::enable(inlined!(move || unsafe {
        for row in 0..call.rows {
            let (out, halves) = (call.out.at::<f32>(row, 0), call.args[0].at::<u16>(row, 0));
            for i in (0..whole).step_by(V::LANES) {
                V::load_f16(halves.add(i)).store(out.add(i));
            }
            if rest > 0 {
                let mut last = [0u16; MAX_LANES];
                halves.add(whole).cast::<u8>().copy_to_nonoverlapping(last.as_mut_ptr().cast(), 2 * rest);
                V::load_f16(last.as_ptr()).store_first(out.add(whole), rest);
            }
        }
    }))
}

unsafe fn narrow_f16<V: Vector>(call: &Call) {
    let (whole, rest) = (call.columns - call.columns % V::LANES, call.columns % V::LANES);
    // SAFETY: the caller vouches for the call.
    V::enable(inlined!(move || unsafe {
        for row in 0..call.rows {
            let (out, singles) = (call.out.at::<u16>(row, 0), call.args[0].at::<f32>(row, 0));
            for i in (0..whole).step_by(V::LANES) {
                V::load(singles.add(i)).store_f16(out.add(i));
            }
            if rest > 0 {
                let mut last = [0u16; MAX_LANES];
                V::load_first(singles.add(whole), rest).store_f16(last.as_mut_ptr());
                out.add(whole).cast::<u8>().copy_from_nonoverlapping(last.as_ptr().cast(), 2 * rest);
            }
        }
    }))
}

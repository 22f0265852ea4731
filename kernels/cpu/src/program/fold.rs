//! Kernels that reduce a tile to one value for each row or column, and running folds.

use einfuse_plan::{DType, Reduction};

use super::kernel::{Call, Kernel, held};
use crate::simd::{Vector, inlined};

/// Which way a tile is folded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Direction {
    /// Each row becomes one value.
    Along,
    /// Each column does, so that lanes never meet.
    Across,
}

/// Evaluates `$with!(type, function)` for a reduction of held values.
macro_rules! scalar_fold {
    ($with:ident, $reduction:expr, $dtype:expr) => {
        match ($reduction, if $dtype == DType::U64 { DType::U64 } else { held($dtype) }) {
            (Reduction::Sum | Reduction::Max, DType::Bool) => $with!(u8, |a, b| a | b),
            (_, DType::Bool) => $with!(u8, |a, b| a & b),
            (Reduction::Sum, DType::I64 | DType::U64) => $with!(i64, i64::wrapping_add),
            (Reduction::Product, DType::I64 | DType::U64) => $with!(i64, i64::wrapping_mul),
            (Reduction::Max, DType::I64) => $with!(i64, i64::max),
            (Reduction::Min, DType::I64) => $with!(i64, i64::min),
            (Reduction::Max, DType::U64) => $with!(u64, u64::max),
            (Reduction::Min, DType::U64) => $with!(u64, u64::min),
            (Reduction::Sum, _) => $with!(f64, |a, b| a + b),
            (Reduction::Product, _) => $with!(f64, |a, b| a * b),
            (Reduction::Max, _) => $with!(f64, |a, b| if b > a || b.is_nan() { b } else { a }),
            (Reduction::Min, _) => $with!(f64, |a, b| if b < a || b.is_nan() { b } else { a }),
        }
    };
}

/// The kernel that folds its first operand into a contiguous run of results.
pub(crate) fn kernel<V: Vector>(reduction: Reduction, dtype: DType, direction: Direction) -> Kernel {
    macro_rules! of_vectors {
        ($identity:expr, $method:ident) => {
            match direction {
                Direction::Along => |call| {
                    // SAFETY: the kernel's caller vouches for the call.
                    unsafe { along(call, $identity, inlined!(|a: V, b: V| a.$method(b))) }
                },
                // SAFETY: as above.
                Direction::Across => |call| unsafe { across(call, inlined!(|a: V, b: V| a.$method(b))) },
            }
        };
    }
    match (reduction, dtype) {
        (Reduction::Sum, DType::F32) => of_vectors!(0.0, add),
        (Reduction::Product, DType::F32) => of_vectors!(1.0, mul),
        (Reduction::Max, DType::F32) => of_vectors!(f32::NEG_INFINITY, max),
        (Reduction::Min, DType::F32) => of_vectors!(f32::INFINITY, min),
        _ => scalar_kernel(reduction, dtype, direction),
    }
}

fn scalar_kernel(reduction: Reduction, dtype: DType, direction: Direction) -> Kernel {
    macro_rules! of_scalars {
        ($type:ty, $fold:expr) => {
            match direction {
                // SAFETY: the kernel's caller vouches for the call.
                Direction::Along => |call| unsafe { scalars_along::<$type>(call, $fold) },
                // SAFETY: as above.
                Direction::Across => |call| unsafe { scalars_across::<$type>(call, $fold) },
            }
        };
    }
    scalar_fold!(of_scalars, reduction, dtype)
}

/// `scan(values, count)` replaces each value by the fold of it and those before it. Floats are `f64`.
pub(crate) type Scanner = unsafe fn(*mut u8, usize);

pub(crate) fn scanner(reduction: Reduction, dtype: DType) -> Scanner {
    macro_rules! running {
        ($type:ty, $fold:expr) => {
            |values, count| {
                // SAFETY: the scanner's caller vouches for the values.
                scan::<$type>(unsafe { std::slice::from_raw_parts_mut(values.cast(), count) }, $fold)
            }
        };
    }
    scalar_fold!(running, reduction, dtype)
}

fn scan<T: Copy>(values: &mut [T], fold: impl Fn(T, T) -> T) {
    (1..values.len()).for_each(|i| values[i] = fold(values[i - 1], values[i]));
}

#[inline(always)]
unsafe fn along<V: Vector>(call: &Call, identity: f32, fold: impl Fn(V, V) -> V) {
    const LANE_NUMBERS: [f32; 16] = [0., 1., 2., 3., 4., 5., 6., 7., 8., 9., 10., 11., 12., 13., 14., 15.];
    let columns = call.columns;
    // SAFETY: the caller vouches for the call, and the arrays are long enough for any vector.
    V::enable(inlined!(move || unsafe {
        let (identity, rest) = (V::splat(identity), columns % V::LANES);
        let in_rest = V::load(LANE_NUMBERS.as_ptr()).lt(V::splat(rest as f32));
        for row in 0..call.rows {
            let values = call.args[0].at::<f32>(row, 0);
            // Four chains hide the latency, and shorten each sum.
            let mut totals = [identity; 4];
            let mut i = 0;
            while i + 4 * V::LANES <= columns {
                for total in &mut totals {
                    *total = fold(*total, V::load(values.add(i)));
                    i += V::LANES;
                }
            }
            let mut total = fold(fold(totals[0], totals[1]), fold(totals[2], totals[3]));
            while i + V::LANES <= columns {
                total = fold(total, V::load(values.add(i)));
                i += V::LANES;
            }
            total = fold(total, V::select(in_rest, V::load_first(values.add(i), rest), identity));
            call.out.start.cast::<f32>().add(row).write(total.fold(&fold));
        }
    }))
}

#[inline(always)]
unsafe fn across<V: Vector>(call: &Call, fold: impl Fn(V, V) -> V) {
    // SAFETY: the caller vouches for the call.
    V::enable(inlined!(move || unsafe {
        for column in (0..call.columns).step_by(V::LANES) {
            let count = V::LANES.min(call.columns - column);
            let mut total = V::load_first(call.args[0].at(0, column), count);
            for row in 1..call.rows {
                total = fold(total, V::load_first(call.args[0].at(row, column), count));
            }
            total.store_first(call.out.start.cast::<f32>().add(column), count);
        }
    }))
}

unsafe fn scalars_along<T: Copy>(call: &Call, fold: impl Fn(T, T) -> T) {
    for row in 0..call.rows {
        // SAFETY: the caller vouches for the call.
        unsafe {
            let value = |column| call.args[0].at::<T>(row, 0).add(column).read_unaligned();
            call.out.start.cast::<T>().add(row).write((1..call.columns).map(value).fold(value(0), &fold));
        }
    }
}

unsafe fn scalars_across<T: Copy>(call: &Call, fold: impl Fn(T, T) -> T) {
    for column in 0..call.columns {
        // SAFETY: the caller vouches for the call.
        unsafe {
            let value = |row| call.args[0].at::<T>(row, column).read_unaligned();
            call.out.start.cast::<T>().add(column).write((1..call.rows).map(value).fold(value(0), &fold));
        }
    }
}

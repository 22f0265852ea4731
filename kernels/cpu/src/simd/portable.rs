//! Four lanes, which `wide` turns into SSE2, NEON or plain arithmetic. They also serve `f64` and `i64`.

use std::ops::Add;

use einfuse_plan::Scalar;
use half::f16;
use wide::{f32x4, f64x4, i64x4, u32x4};

use super::{Lanes, MAX_LANES, Vector};

const LANES: usize = 4;
/// Elsewhere the baseline has no fused multiply-add, and half as many registers.
const IS_ARM: bool = cfg!(target_arch = "aarch64");

/// A type that products are summed in.
pub(crate) trait Ring: Copy + Default + PartialOrd + Send + Sync + 'static {
    type Four: Copy + Add<Output = Self::Four> + From<[Self; LANES]> + Into<[Self; LANES]>;

    /// `None` for NaN.
    fn number(value: Scalar) -> Option<Self>;
    fn times_plus(self, factor: Self, term: Self) -> Self;
    fn mul_add(a: Self::Four, factor: Self::Four, term: Self::Four) -> Self::Four;
    /// `if a < b { yes } else { no }` in each lane.
    fn if_less(a: Self::Four, b: Self::Four, yes: Self::Four, no: Self::Four) -> Self::Four;
}

macro_rules! float_ring {
    ($($float:ty: $four:ty),*) => {$(
        impl Ring for $float {
            type Four = $four;

            fn number(value: Scalar) -> Option<Self> {
                Some(value.to_f64() as Self).filter(|value| !value.is_nan())
            }

            #[inline(always)]
            fn times_plus(self, factor: Self, term: Self) -> Self {
                self * factor + term
            }

            #[inline(always)]
            fn mul_add(a: $four, factor: $four, term: $four) -> $four {
                if IS_ARM { a.mul_add(factor, term) } else { a * factor + term }
            }

            #[inline(always)]
            fn if_less(a: $four, b: $four, yes: $four, no: $four) -> $four {
                a.simd_lt(b).select(yes, no)
            }
        }
    )*};
}
float_ring!(f32: f32x4, f64: f64x4);

impl Ring for i64 {
    type Four = i64x4;

    fn number(value: Scalar) -> Option<Self> {
        Some(value.to_i64())
    }

    #[inline(always)]
    fn times_plus(self, factor: Self, term: Self) -> Self {
        self.wrapping_mul(factor).wrapping_add(term)
    }

    #[inline(always)]
    fn mul_add(a: i64x4, factor: i64x4, term: i64x4) -> i64x4 {
        a * factor + term
    }

    #[inline(always)]
    fn if_less(a: i64x4, b: i64x4, yes: i64x4, no: i64x4) -> i64x4 {
        a.simd_lt(b).select(yes, no)
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Portable<T: Ring>(pub(super) T::Four);

/// Defines methods that are one expression.
macro_rules! methods {
    ($($($keyword:ident)+ ($($parameters:tt)*) -> $result:ty $body:block)*) => {$(
        #[inline(always)]
        $($keyword)+ ($($parameters)*) -> $result $body
    )*};
}
pub(super) use methods;

impl<T: Ring> Lanes for Portable<T> {
    type Element = T;
    const LANES: usize = LANES;
    const TILE_VECTORS: usize = if IS_ARM { 16 } else { 8 } / size_of::<T>();

    #[inline(always)]
    fn enable<R>(mut kernel: impl FnMut() -> R) -> R {
        kernel()
    }

    methods! {
        fn splat(value: T) -> Self { Self([value; LANES].into()) }
        fn add(self, other: Self) -> Self { Self(self.0 + other.0) }
        fn mul_add(self, factor: Self, term: Self) -> Self { Self(T::mul_add(self.0, factor.0, term.0)) }
        fn at_least(self, limit: Self) -> Self { Self(T::if_less(self.0, limit.0, limit.0, self.0)) }
        fn at_most(self, limit: Self) -> Self { Self(T::if_less(limit.0, self.0, limit.0, self.0)) }
    }

    #[inline(always)]
    unsafe fn load(from: *const T) -> Self {
        // SAFETY: the caller vouches for the pointer, and the vector is laid out as an array.
        Self(unsafe { from.cast::<T::Four>().read_unaligned() })
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut T) {
        // SAFETY: as for a load.
        unsafe { to.cast::<T::Four>().write_unaligned(self.0) }
    }

    #[inline(always)]
    unsafe fn load_first(from: *const T, count: usize) -> Self {
        // SAFETY: the caller vouches for `count` elements.
        unsafe {
            let lane = |i| if i < count { from.add(i).read_unaligned() } else { T::default() };
            if count == LANES {
                Self::load(from)
            } else {
                Self([lane(0), lane(1), lane(2), T::default()].into())
            }
        }
    }

    #[inline(always)]
    unsafe fn store_first(self, to: *mut T, count: usize) {
        for (i, value) in self.0.into().into_iter().enumerate() {
            if i < count {
                // SAFETY: the caller vouches for `count` elements.
                unsafe { to.add(i).write_unaligned(value) };
            }
        }
    }
}

impl Vector for Portable<f32> {
    type Mask = f32x4;
    const FUSED: bool = IS_ARM;

    methods! {
        fn sub(self, other: Self) -> Self { Self(self.0 - other.0) }
        fn mul(self, other: Self) -> Self { Self(self.0 * other.0) }
        fn div(self, other: Self) -> Self { Self(self.0 / other.0) }
        fn sqrt(self) -> Self { Self(self.0.sqrt()) }
        fn abs(self) -> Self { Self(self.0.abs()) }
        fn floor(self) -> Self { Self(self.0.floor()) }
        fn ceil(self) -> Self { Self(self.0.ceil()) }
        // A true mask is a NaN.
        fn max(self, other: Self) -> Self { Self(self.at_least(other).0 | other.0.is_nan()) }
        fn min(self, other: Self) -> Self { Self(self.at_most(other).0 | other.0.is_nan()) }
        fn lt(self, other: Self) -> f32x4 { self.0.simd_lt(other.0) }
        fn eq(self, other: Self) -> f32x4 { self.0.simd_eq(other.0) }
        fn select(mask: f32x4, yes: Self, no: Self) -> Self { Self(mask.select(yes.0, no.0)) }
        fn any(mask: f32x4) -> bool { mask.any() }
        // Adding 2^23 leaves the biased exponent in the low bits.
        fn scale(self, power: Self) -> Self {
            Self(self.0 * f32x4::from_bits((power.0 + (8_388_608.0 + 127.0)).to_bits() << 23))
        }
        fn split(self) -> (Self, Self) {
            let bits = self.0.to_bits();
            let mantissa = f32x4::from_bits(bits & u32x4::splat(0x007f_ffff)) | f32x4::ONE;
            (Self(mantissa), Self(f32x4::from_i32x4((bits >> 23u32).cast_signed()) - 127.0))
        }
        fn fold(self, fold: &impl Fn(Self, Self) -> Self) -> f32 {
            let two = (*fold)(self, Self(self.0.shuffle_consts::<2, 3, 0, 1>()));
            (*fold)(two, Self(two.0.shuffle_consts::<1, 0, 3, 2>())).0.to_array()[0]
        }
    }

    #[inline(always)]
    unsafe fn load_f16(from: *const u16) -> Self {
        // SAFETY: the caller vouches for the pointer.
        Self(unsafe { from.cast::<[f16; LANES]>().read_unaligned() }.map(f16::to_f32).into())
    }

    #[inline(always)]
    unsafe fn store_f16(self, to: *mut u16) {
        // SAFETY: the caller vouches for the pointer.
        unsafe { to.cast::<[f16; LANES]>().write_unaligned(self.0.to_array().map(f16::from_f32)) }
    }

    #[inline(always)]
    fn transpose(square: &mut [Self; MAX_LANES]) {
        let rows = [square[0].0, square[1].0, square[2].0, square[3].0];
        square[..LANES].copy_from_slice(&f32x4::transpose(rows).map(Self));
    }
}

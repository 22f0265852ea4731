//! Sixteen lanes, with AVX-512.

use std::arch::x86_64::*;

use super::{Lanes, MAX_LANES, Vector, intrinsics};

#[derive(Clone, Copy)]
pub(crate) struct Avx512(pub(super) __m512);

pub(super) fn is_available() -> bool {
    super::avx2::is_available()
        && is_x86_feature_detected!("avx512f")
        && is_x86_feature_detected!("avx512bw")
        && is_x86_feature_detected!("avx512dq")
        && is_x86_feature_detected!("avx512vl")
}

#[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx2,fma,f16c")]
fn enabled<R>(mut kernel: impl FnMut() -> R) -> R {
    kernel()
}

#[inline(always)]
fn first(count: usize) -> __mmask16 {
    ((1u32 << count) - 1) as __mmask16
}

impl Lanes for Avx512 {
    type Element = f32;
    const LANES: usize = 16;
    const TILE_VECTORS: usize = 4;

    #[inline(always)]
    fn enable<R>(kernel: impl FnMut() -> R) -> R {
        // SAFETY: the type is in use only where the machine has its instructions.
        unsafe { enabled(kernel) }
    }

    intrinsics! {
        fn splat(value: f32) -> Self { Self(_mm512_set1_ps(value)) }
        unsafe fn load(from: *const f32) -> Self { Self(_mm512_loadu_ps(from)) }
        unsafe fn store(self, to: *mut f32) { _mm512_storeu_ps(to, self.0) }
        unsafe fn load_first(from: *const f32, count: usize) -> Self {
            Self(_mm512_maskz_loadu_ps(first(count), from))
        }
        unsafe fn store_first(self, to: *mut f32, count: usize) {
            _mm512_mask_storeu_ps(to, first(count), self.0)
        }
        fn add(self, other: Self) -> Self { Self(_mm512_add_ps(self.0, other.0)) }
        fn at_least(self, limit: Self) -> Self { Self(_mm512_max_ps(limit.0, self.0)) }
        fn at_most(self, limit: Self) -> Self { Self(_mm512_min_ps(limit.0, self.0)) }
        fn mul_add(self, factor: Self, term: Self) -> Self { Self(_mm512_fmadd_ps(self.0, factor.0, term.0)) }
    }
}

impl Vector for Avx512 {
    type Mask = __mmask16;

    intrinsics! {
        fn sub(self, other: Self) -> Self { Self(_mm512_sub_ps(self.0, other.0)) }
        fn mul(self, other: Self) -> Self { Self(_mm512_mul_ps(self.0, other.0)) }
        fn div(self, other: Self) -> Self { Self(_mm512_div_ps(self.0, other.0)) }
        fn sqrt(self) -> Self { Self(_mm512_sqrt_ps(self.0)) }
        fn abs(self) -> Self { Self(_mm512_abs_ps(self.0)) }
        fn floor(self) -> Self { Self(_mm512_roundscale_ps::<_MM_FROUND_FLOOR>(self.0)) }
        fn ceil(self) -> Self { Self(_mm512_roundscale_ps::<_MM_FROUND_CEIL>(self.0)) }
        // The instructions give their second operand if either is NaN.
        fn max(self, other: Self) -> Self {
            Self(_mm512_mask_max_ps(other.0, other.eq(other), other.0, self.0))
        }
        fn min(self, other: Self) -> Self {
            Self(_mm512_mask_min_ps(other.0, other.eq(other), other.0, self.0))
        }
        fn lt(self, other: Self) -> __mmask16 { _mm512_cmp_ps_mask::<_CMP_LT_OQ>(self.0, other.0) }
        fn eq(self, other: Self) -> __mmask16 { _mm512_cmp_ps_mask::<_CMP_EQ_OQ>(self.0, other.0) }
        fn select(mask: __mmask16, yes: Self, no: Self) -> Self { Self(_mm512_mask_blend_ps(mask, no.0, yes.0)) }
        fn any(mask: __mmask16) -> bool { _kortestz_mask16_u8(mask, mask) == 0 }
        fn scale(self, power: Self) -> Self { Self(_mm512_scalef_ps(self.0, power.0)) }
        fn split(self) -> (Self, Self) {
            let mantissa = _mm512_getmant_ps::<_MM_MANT_NORM_1_2, _MM_MANT_SIGN_ZERO>(self.0);
            (Self(mantissa), Self(_mm512_getexp_ps(self.0)))
        }
        fn fold(self, fold: &impl Fn(Self, Self) -> Self) -> f32 {
            let eight = (*fold)(self, Self(_mm512_shuffle_f32x4::<0b0100_1110>(self.0, self.0)));
            let four = (*fold)(eight, Self(_mm512_shuffle_f32x4::<0b1011_0001>(eight.0, eight.0)));
            let two = (*fold)(four, Self(_mm512_permute_ps::<0b0100_1110>(four.0)));
            _mm512_cvtss_f32((*fold)(two, Self(_mm512_permute_ps::<0b1011_0001>(two.0))).0)
        }
        unsafe fn load_f16(from: *const u16) -> Self { Self(_mm512_cvtph_ps(_mm256_loadu_si256(from.cast()))) }
        unsafe fn store_f16(self, to: *mut u16) {
            _mm256_storeu_si256(to.cast(), _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(self.0))
        }
        // Each round interleaves the first half of the rows with the second, which rotates an element's
        // (row, lane) bits by one.
        fn transpose(square: &mut [Self; MAX_LANES]) {
            let low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
            let high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
            for _ in 0..4 {
                let old = *square;
                for i in 0..8 {
                    square[2 * i] = Self(_mm512_permutex2var_ps(old[i].0, low, old[i + 8].0));
                    square[2 * i + 1] = Self(_mm512_permutex2var_ps(old[i].0, high, old[i + 8].0));
                }
            }
        }
    }
}

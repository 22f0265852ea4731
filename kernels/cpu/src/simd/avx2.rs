//! Eight lanes, with AVX2 and FMA.

use std::arch::x86_64::*;

use super::{Lanes, MAX_LANES, Vector, intrinsics};

#[derive(Clone, Copy)]
pub(crate) struct Avx2(pub(super) __m256);

pub(super) fn is_available() -> bool {
    is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c")
}

#[target_feature(enable = "avx2,fma,f16c")]
fn enabled<R>(mut kernel: impl FnMut() -> R) -> R {
    kernel()
}

intrinsics! {
    fn first(count: usize) -> __m256i {
        _mm256_cmpgt_epi32(_mm256_set1_epi32(count as i32), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7))
    }
}

impl Lanes for Avx2 {
    type Element = f32;
    const LANES: usize = 8;
    const TILE_VECTORS: usize = 2;

    #[inline(always)]
    fn enable<R>(kernel: impl FnMut() -> R) -> R {
        // SAFETY: the type is in use only where the machine has its instructions.
        unsafe { enabled(kernel) }
    }

    intrinsics! {
        fn splat(value: f32) -> Self { Self(_mm256_set1_ps(value)) }
        unsafe fn load(from: *const f32) -> Self { Self(_mm256_loadu_ps(from)) }
        unsafe fn store(self, to: *mut f32) { _mm256_storeu_ps(to, self.0) }
        unsafe fn load_first(from: *const f32, count: usize) -> Self {
            Self(_mm256_maskload_ps(from, first(count)))
        }
        // A masked store is dozens of micro-operations on AMD's cores, so this stores by halves.
        unsafe fn store_first(self, to: *mut f32, count: usize) {
            if count == Self::LANES {
                return self.store(to);
            }
            let (mut rest, mut to) = (_mm256_castps256_ps128(self.0), to);
            if count & 4 != 0 {
                _mm_storeu_ps(to, rest);
                (rest, to) = (_mm256_extractf128_ps::<1>(self.0), to.add(4));
            }
            if count & 2 != 0 {
                _mm_storeu_si64(to.cast(), _mm_castps_si128(rest));
                (rest, to) = (_mm_movehl_ps(rest, rest), to.add(2));
            }
            if count & 1 != 0 {
                to.write_unaligned(_mm_cvtss_f32(rest));
            }
        }
        fn add(self, other: Self) -> Self { Self(_mm256_add_ps(self.0, other.0)) }
        fn at_least(self, limit: Self) -> Self { Self(_mm256_max_ps(limit.0, self.0)) }
        fn at_most(self, limit: Self) -> Self { Self(_mm256_min_ps(limit.0, self.0)) }
        fn mul_add(self, factor: Self, term: Self) -> Self { Self(_mm256_fmadd_ps(self.0, factor.0, term.0)) }
    }
}

impl Vector for Avx2 {
    type Mask = __m256;

    intrinsics! {
        fn sub(self, other: Self) -> Self { Self(_mm256_sub_ps(self.0, other.0)) }
        fn mul(self, other: Self) -> Self { Self(_mm256_mul_ps(self.0, other.0)) }
        fn div(self, other: Self) -> Self { Self(_mm256_div_ps(self.0, other.0)) }
        fn sqrt(self) -> Self { Self(_mm256_sqrt_ps(self.0)) }
        fn abs(self) -> Self { Self(_mm256_andnot_ps(_mm256_set1_ps(-0.0), self.0)) }
        fn floor(self) -> Self { Self(_mm256_floor_ps(self.0)) }
        fn ceil(self) -> Self { Self(_mm256_ceil_ps(self.0)) }
        // The instructions give their second operand if either is NaN, and a true mask is a NaN.
        fn max(self, other: Self) -> Self {
            Self(_mm256_or_ps(_mm256_max_ps(other.0, self.0), _mm256_cmp_ps::<_CMP_UNORD_Q>(other.0, other.0)))
        }
        fn min(self, other: Self) -> Self {
            Self(_mm256_or_ps(_mm256_min_ps(other.0, self.0), _mm256_cmp_ps::<_CMP_UNORD_Q>(other.0, other.0)))
        }
        fn lt(self, other: Self) -> __m256 { _mm256_cmp_ps::<_CMP_LT_OQ>(self.0, other.0) }
        fn eq(self, other: Self) -> __m256 { _mm256_cmp_ps::<_CMP_EQ_OQ>(self.0, other.0) }
        fn select(mask: __m256, yes: Self, no: Self) -> Self { Self(_mm256_blendv_ps(no.0, yes.0, mask)) }
        fn any(mask: __m256) -> bool { _mm256_movemask_ps(mask) != 0 }
        // Adding 2^23 leaves the biased exponent in the low bits.
        fn scale(self, power: Self) -> Self {
            let biased = _mm256_castps_si256(power.add(Self::splat(8_388_608.0 + 127.0)).0);
            self.mul(Self(_mm256_castsi256_ps(_mm256_slli_epi32::<23>(biased))))
        }
        fn split(self) -> (Self, Self) {
            let fraction = _mm256_and_ps(self.0, _mm256_castsi256_ps(_mm256_set1_epi32(0x007f_ffff)));
            let biased = _mm256_cvtepi32_ps(_mm256_srli_epi32::<23>(_mm256_castps_si256(self.0)));
            (Self(_mm256_or_ps(fraction, _mm256_set1_ps(1.0))), Self(biased).sub(Self::splat(127.0)))
        }
        fn fold(self, fold: &impl Fn(Self, Self) -> Self) -> f32 {
            let four = (*fold)(self, Self(_mm256_permute2f128_ps::<1>(self.0, self.0)));
            let two = (*fold)(four, Self(_mm256_permute_ps::<0b0100_1110>(four.0)));
            _mm256_cvtss_f32((*fold)(two, Self(_mm256_permute_ps::<0b1011_0001>(two.0))).0)
        }
        unsafe fn load_f16(from: *const u16) -> Self { Self(_mm256_cvtph_ps(_mm_loadu_si128(from.cast()))) }
        unsafe fn store_f16(self, to: *mut u16) {
            _mm_storeu_si128(to.cast(), _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(self.0))
        }
        // Two rounds of interleaving transpose each 4 × 4 quarter, and then two quarters change places.
        fn transpose(square: &mut [Self; MAX_LANES]) {
            for _ in 0..2 {
                let old = *square;
                for (from, to) in [(0, 0), (1, 2), (4, 4), (5, 6)] {
                    square[to] = Self(_mm256_unpacklo_ps(old[from].0, old[from + 2].0));
                    square[to + 1] = Self(_mm256_unpackhi_ps(old[from].0, old[from + 2].0));
                }
            }
            for i in 0..4 {
                let (top, bottom) = (square[i].0, square[i + 4].0);
                square[i] = Self(_mm256_permute2f128_ps::<0x20>(top, bottom));
                square[i + 4] = Self(_mm256_permute2f128_ps::<0x31>(top, bottom));
            }
        }
    }
}

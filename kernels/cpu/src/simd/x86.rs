//! Words on x86. With VNNI a dot product of bytes is one instruction. Without, `vpmaddubsw` adds pairs of products
//! in 16 bits, where they could saturate, and `vpmaddwd` adds the pairs.

use std::arch::x86_64::*;

use super::avx2::Avx2;
use super::avx512::Avx512;
use super::words::Words;
use super::{Lanes, intrinsics};

/// Defines a vector from the names that its instructions have at one width.
macro_rules! words {
    (
        $name:ident($vector:ty), $floats:ident, $features:literal, rows: $rows:literal,
        $splat:ident, $load:ident, $store:ident, $shift:ident, $and:ident, $xor:ident, $abs:ident,
        $convert:ident, $round:ident,
        $add:ident, $add_halves:ident, $multiply_bytes:ident, $multiply_halves:ident, $dot:ident,
        load_bytes: |$from:ident| $load_bytes:expr,
        store_bytes: |$words:ident, $to:ident| $store_bytes:expr,
        negated_where_negative: |$x:ident, $by:ident| $negated:expr $(,)?
    ) => {
        #[derive(Clone, Copy)]
        pub(crate) struct $name<const VNNI: bool>($vector);

        impl<const VNNI: bool> Words for $name<VNNI> {
            type Floats = $floats;
            const SATURATES: bool = !VNNI;
            const TILE_ROWS: usize = if VNNI { 6 } else { $rows };

            #[inline(always)]
            fn enable<R>(kernel: impl FnMut() -> R) -> R {
                #[target_feature(enable = $features)]
                fn with_vnni<R>(mut kernel: impl FnMut() -> R) -> R {
                    kernel()
                }
                // SAFETY: the type is in use only where the machine has its instructions.
                if VNNI { unsafe { with_vnni(kernel) } } else { $floats::enable(kernel) }
            }

            intrinsics! {
                fn splat(value: i32) -> Self { Self($splat(value)) }
                unsafe fn load(from: *const u8) -> Self { Self($load(from.cast())) }
                unsafe fn load_bytes($from: *const u8) -> Self { Self($load_bytes) }
                unsafe fn store(self, to: *mut i32) { $store(to.cast(), self.0) }
                unsafe fn store_bytes(self, $to: *mut u8) {
                    let $words = self.0;
                    $store_bytes
                }
                fn add(self, other: Self) -> Self { Self($add(self.0, other.0)) }
                fn round(floats: $floats) -> Self { Self($round(floats.0)) }
                fn bits(self, shift: usize, mask: i32) -> Self {
                    Self($and($shift(self.0, _mm_cvtsi32_si128(shift as i32)), $splat(mask)))
                }
                fn to_floats(self) -> $floats { $floats($convert(self.0)) }
                fn add_product(self, unsigned: Self, signed: Self) -> Self {
                    Self($add(self.0, $multiply_halves(unsigned.0, signed.0)))
                }
                fn add_dots(self, count: usize, factors: impl Fn(usize) -> (Self, Self)) -> Self {
                    let (mut sum, mut halves) = (self.0, $splat(0));
                    for n in 0..count {
                        let (unsigned, signed) = factors(n);
                        match VNNI {
                            true => sum = $dot(sum, unsigned.0, signed.0),
                            false => halves = $add_halves(halves, $multiply_bytes(unsigned.0, signed.0)),
                        }
                    }
                    Self(if VNNI { sum } else { $add(sum, $multiply_halves(halves, $splat(0x0001_0001))) })
                }
                // With the sign moved to the other factor, two products come to at most 2 · 128 · 127.
                fn add_centred_dot(self, unsigned: Self, signed: Self) -> Self {
                    let ($x, $by) = (signed.0, $xor(unsigned.0, $splat(0x8080_8080_u32 as i32)));
                    let factors = (Self($abs($by)), Self($negated));
                    self.add_dots(1, |_| factors)
                }
            }
        }
    };
}

words! {
    Avx2Words(__m256i), Avx2, "avxvnni,avx2,fma,f16c", rows: 3,
    _mm256_set1_epi32, _mm256_loadu_si256, _mm256_storeu_si256, _mm256_srl_epi32, _mm256_and_si256,
    _mm256_xor_si256, _mm256_abs_epi8, _mm256_cvtepi32_ps, _mm256_cvtps_epi32,
    _mm256_add_epi32, _mm256_add_epi16, _mm256_maddubs_epi16, _mm256_madd_epi16, _mm256_dpbusd_avx_epi32,
    load_bytes: |from| _mm256_cvtepu8_epi32(_mm_loadl_epi64(from.cast())),
    store_bytes: |words, to| {
        let halves = _mm_packus_epi32(_mm256_castsi256_si128(words), _mm256_extracti128_si256::<1>(words));
        _mm_storeu_si64(to, _mm_packus_epi16(halves, halves))
    },
    negated_where_negative: |x, by| _mm256_sign_epi8(x, by),
}

words! {
    Avx512Words(__m512i), Avx512, "avx512vnni,avx512f,avx512bw,avx512dq,avx512vl,avx2,fma,f16c", rows: 6,
    _mm512_set1_epi32, _mm512_loadu_si512, _mm512_storeu_si512, _mm512_srl_epi32, _mm512_and_si512,
    _mm512_xor_si512, _mm512_abs_epi8, _mm512_cvtepi32_ps, _mm512_cvtps_epi32,
    _mm512_add_epi32, _mm512_add_epi16, _mm512_maddubs_epi16, _mm512_madd_epi16, _mm512_dpbusd_epi32,
    load_bytes: |from| _mm512_cvtepu8_epi32(_mm_loadu_si128(from.cast())),
    store_bytes: |words, to| _mm_storeu_si128(to.cast(), _mm512_cvtepi32_epi8(words)),
    negated_where_negative: |x, by| _mm512_mask_sub_epi8(x, _mm512_movepi8_mask(by), _mm512_setzero_si512(), x),
}

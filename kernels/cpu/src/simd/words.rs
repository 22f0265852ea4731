//! Vectors of 32-bit words, each an `i32` or four bytes, and the dot products of their bytes.
//!
//! A kernel gets its type from [`dispatch_words!`], and follows the rules for any other vector.

use wide::bytemuck::cast;
use wide::{f32x4, i16x8, i32x4};

use super::Vector;
use super::portable::Portable;

pub(crate) trait Words: Copy + 'static {
    /// Has as many lanes.
    type Floats: Vector;
    /// Whether [`add_dots`](Self::add_dots) passes through 16 bits.
    const SATURATES: bool;
    /// The rows of a register tile that is two vectors wide.
    const TILE_ROWS: usize;

    fn enable<R>(kernel: impl FnMut() -> R) -> R;
    fn splat(value: i32) -> Self;
    unsafe fn load(from: *const u8) -> Self;
    /// A byte for each lane, taken as unsigned.
    unsafe fn load_bytes(from: *const u8) -> Self;
    unsafe fn store(self, to: *mut i32);
    /// Each lane, which must be from 0 to 255, as a byte.
    unsafe fn store_bytes(self, to: *mut u8);
    fn add(self, other: Self) -> Self;
    /// The nearest integers, with halves to the even one. They must be within range.
    fn round(floats: Self::Floats) -> Self;
    /// `self >> shift & mask`, where the mask keeps none of the bits that are shifted in.
    fn bits(self, shift: usize, mask: i32) -> Self;
    fn to_floats(self) -> Self::Floats;
    /// Adds the product of an unsigned byte and a signed one, each of which has been widened to a word.
    fn add_product(self, unsigned: Self, signed: Self) -> Self;
    /// Adds `count` dot products, of the unsigned bytes and the signed bytes that `factors` gives.
    ///
    /// If the type saturates, then in each half of a word the products, summed over all `count`, must fit an `i16`.
    fn add_dots(self, count: usize, factors: impl Fn(usize) -> (Self, Self)) -> Self;
    /// Adds the dot product of unsigned bytes, each less 128, and signed bytes that are not −128. It never saturates.
    fn add_centred_dot(self, unsigned: Self, signed: Self) -> Self;

    /// The same four bytes in every lane.
    #[inline(always)]
    unsafe fn broadcast(from: *const u8) -> Self {
        // SAFETY: the caller vouches for the bytes.
        Self::splat(unsafe { from.cast::<i32>().read_unaligned() })
    }
}

/// `dispatch_words!(isa, W => expression)` evaluates the expression with `W` as that set's vector of words.
macro_rules! dispatch_words {
    ($isa:expr, $words:ident => $body:expr) => {
        dispatch_words!(@match $isa, $words => $body,
            #[cfg(target_arch = "x86_64")] (Avx512, true) => x86::Avx512Words<true>,
            #[cfg(target_arch = "x86_64")] (Avx512, false) => x86::Avx512Words<false>,
            #[cfg(target_arch = "x86_64")] (Avx2, true) => x86::Avx2Words<true>,
            #[cfg(target_arch = "x86_64")] (Avx2, false) => x86::Avx2Words<false>,
            (Portable, _) => words::PortableWords,
        )
    };
    (@match $isa:expr, $words:ident => $body:expr,
     $($(#[$only:meta])? ($level:ident, $vnni:pat) => $module:ident::$name:ident $(<$argument:literal>)?,)*) => {
        match ($isa.0, $isa.has_vnni()) {
            $($(#[$only])? ($crate::simd::Level::$level, $vnni) => {
                type $words = $crate::simd::$module::$name $(<$argument>)?;
                $body
            })*
        }
    };
}
pub(crate) use dispatch_words;

#[derive(Clone, Copy)]
pub(crate) struct PortableWords(i32x4);

impl PortableWords {
    /// The dot product of unsigned bytes less `zero` and signed bytes, by way of the even ones and the odd ones.
    #[inline(always)]
    fn dot(unsigned: Self, zero: i16, signed: Self) -> i32x4 {
        let (a, b): (i16x8, i16x8) = (cast(unsigned.0), cast(signed.0));
        let low = |a: i16x8| (a & i16x8::splat(0xff)) - i16x8::splat(zero);
        low(a).dot((b << 8_u32) >> 8_u32) + low(a >> 8_u32).dot(b >> 8_u32)
    }
}

impl Words for PortableWords {
    type Floats = Portable<f32>;
    const SATURATES: bool = false;
    const TILE_ROWS: usize = 4;

    #[inline(always)]
    fn enable<R>(mut kernel: impl FnMut() -> R) -> R {
        kernel()
    }

    #[inline(always)]
    unsafe fn load(from: *const u8) -> Self {
        // SAFETY: the caller vouches for the pointer.
        Self(unsafe { from.cast::<i32x4>().read_unaligned() })
    }

    #[inline(always)]
    unsafe fn load_bytes(from: *const u8) -> Self {
        // SAFETY: the caller vouches for the pointer.
        Self(unsafe { from.cast::<[u8; 4]>().read() }.map(i32::from).into())
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut i32) {
        // SAFETY: the caller vouches for the pointer.
        unsafe { to.cast::<i32x4>().write_unaligned(self.0) }
    }

    #[inline(always)]
    unsafe fn store_bytes(self, to: *mut u8) {
        // SAFETY: the caller vouches for the pointer.
        unsafe { to.cast::<[u8; 4]>().write(self.0.to_array().map(|lane| lane as u8)) }
    }

    #[inline(always)]
    fn add_dots(self, count: usize, factors: impl Fn(usize) -> (Self, Self)) -> Self {
        Self(
            (0..count)
                .map(factors)
                .fold(self.0, |sum, (unsigned, signed)| sum + Self::dot(unsigned, 0, signed)),
        )
    }

    super::portable::methods! {
        fn splat(value: i32) -> Self { Self(i32x4::splat(value)) }
        fn add(self, other: Self) -> Self { Self(self.0 + other.0) }
        fn round(floats: Portable<f32>) -> Self { Self(floats.0.round_ties_even().fast_trunc_int()) }
        fn bits(self, shift: usize, mask: i32) -> Self { Self((self.0 >> shift as u32) & i32x4::splat(mask)) }
        fn to_floats(self) -> Portable<f32> { Portable(f32x4::from_i32x4(self.0)) }
        fn add_product(self, unsigned: Self, signed: Self) -> Self {
            Self(self.0 + cast::<_, i16x8>(unsigned.0).dot(cast(signed.0)))
        }
        fn add_centred_dot(self, unsigned: Self, signed: Self) -> Self {
            Self(self.0 + Self::dot(unsigned, 128, signed))
        }
    }
}

//! Vectors, and the choice among instruction sets.
//!
//! A kernel is generic over [`Lanes`] or [`Vector`] and wraps its body in [`Lanes::enable`]. It gets its type
//! from [`dispatch!`], given an [`Isa`] that the machine has, and that is why arithmetic on vectors is safe.
//! All that a kernel calls must be `#[inline(always)]`, or it is compiled without the instruction set.
//!
//! No pointer here need be aligned, even to its element: weights lie anywhere in a mapped file.

#[cfg(target_arch = "x86_64")]
pub(crate) mod avx2;
#[cfg(target_arch = "x86_64")]
pub(crate) mod avx512;
pub(crate) mod math;
pub(crate) mod portable;
pub(crate) mod words;
#[cfg(target_arch = "x86_64")]
pub(crate) mod x86;

use std::fmt;

/// A set of vector instructions that this machine has, and whether they include dot products of bytes (VNNI).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Isa(pub(crate) Level, bool);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Level {
    #[cfg(target_arch = "x86_64")]
    Avx512,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    Portable,
}

impl Isa {
    /// Every set that the machine has, best first. The portable one is always there.
    pub fn available() -> Vec<Self> {
        let levels = [
            #[cfg(target_arch = "x86_64")]
            (Self(Level::Avx512, is_x86_feature_detected!("avx512vnni")), avx512::is_available()),
            #[cfg(target_arch = "x86_64")]
            (Self(Level::Avx2, is_x86_feature_detected!("avxvnni")), avx2::is_available()),
            (Self(Level::Portable, false), true),
        ];
        levels.into_iter().filter_map(|(isa, available)| available.then_some(isa)).collect()
    }

    pub fn best() -> Self {
        Self::available()[0]
    }

    pub fn has_vnni(self) -> bool {
        self.1
    }

    pub fn without_vnni(self) -> Self {
        Self(self.0, false)
    }
}

impl fmt::Display for Isa {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self.0 {
            #[cfg(target_arch = "x86_64")]
            Level::Avx512 => {
                if self.has_vnni() {
                    "AVX-512 with VNNI"
                } else {
                    "AVX-512"
                }
            }
            #[cfg(target_arch = "x86_64")]
            Level::Avx2 => {
                if self.has_vnni() {
                    "AVX2 with VNNI"
                } else {
                    "AVX2"
                }
            }
            Level::Portable => "portable",
        })
    }
}

/// `dispatch!(isa, V => expression)` evaluates the expression with `V` as that set's vector of `f32`.
macro_rules! dispatch {
    ($isa:expr, $vector:ident => $body:expr) => {
        match $isa.0 {
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Level::Avx512 => {
                type $vector = $crate::simd::avx512::Avx512;
                $body
            }
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Level::Avx2 => {
                type $vector = $crate::simd::avx2::Avx2;
                $body
            }
            $crate::simd::Level::Portable => {
                type $vector = $crate::simd::portable::Portable<f32>;
                $body
            }
        }
    };
}
pub(crate) use dispatch;

/// `inlined!(|x| body)` is a closure that is compiled with its caller's instruction set.
macro_rules! inlined {
    ($closure:expr) => {
        std::convert::identity(
            #[inline(always)]
            $closure,
        )
    };
}
pub(crate) use inlined;

/// The most lanes that any vector has.
pub(crate) const MAX_LANES: usize = 16;

/// What a matrix product needs of a vector. A pointer must be valid for the lanes that are moved.
pub(crate) trait Lanes: Copy + 'static {
    type Element: Copy + Default;
    const LANES: usize;
    /// The width in vectors of the accumulator tile that fills the register file.
    const TILE_VECTORS: usize;

    /// Runs a kernel with the instruction set switched on.
    fn enable<R>(kernel: impl FnMut() -> R) -> R;
    fn splat(value: Self::Element) -> Self;
    unsafe fn load(from: *const Self::Element) -> Self;
    unsafe fn store(self, to: *mut Self::Element);
    /// Loads `count ≤ LANES` elements, and zeros after them.
    unsafe fn load_first(from: *const Self::Element, count: usize) -> Self;
    unsafe fn store_first(self, to: *mut Self::Element, count: usize);
    fn add(self, other: Self) -> Self;
    /// `self · factor + term`.
    fn mul_add(self, factor: Self, term: Self) -> Self;
    /// Keeps a NaN in `self`; the limit must not be one.
    fn at_least(self, limit: Self) -> Self;
    fn at_most(self, limit: Self) -> Self;

    #[inline(always)]
    fn zero() -> Self {
        Self::splat(Self::Element::default())
    }
}

/// A vector of `f32`.
pub(crate) trait Vector: Lanes<Element = f32> {
    type Mask: Copy;
    /// Whether `mul_add` rounds only once.
    const FUSED: bool = true;

    fn sub(self, other: Self) -> Self;
    fn mul(self, other: Self) -> Self;
    fn div(self, other: Self) -> Self;
    fn sqrt(self) -> Self;
    fn abs(self) -> Self;
    fn floor(self) -> Self;
    fn ceil(self) -> Self;
    /// NaN if either is.
    fn max(self, other: Self) -> Self;
    fn min(self, other: Self) -> Self;

    fn lt(self, other: Self) -> Self::Mask;
    fn eq(self, other: Self) -> Self::Mask;
    fn select(mask: Self::Mask, yes: Self, no: Self) -> Self;
    fn any(mask: Self::Mask) -> bool;
    /// `self · 2^power`, for a whole power in `-126..=127`.
    fn scale(self, power: Self) -> Self;
    /// `(m, e)` with `self = m · 2^e` and `1 ≤ m < 2`, for a positive normal number.
    fn split(self) -> (Self, Self);
    /// Folds the lanes into one value, as a tree.
    fn fold(self, fold: &impl Fn(Self, Self) -> Self) -> f32;
    unsafe fn load_f16(from: *const u16) -> Self;
    unsafe fn store_f16(self, to: *mut u16);
    /// Transposes a square of `LANES` vectors.
    fn transpose(square: &mut [Self; MAX_LANES]);
}

/// Asks for a cache line to be brought near. Any address will do.
#[inline(always)]
pub(crate) fn prefetch(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and every x86-64 has it.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(address.cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}

/// Hides where an index came from, at no cost. Otherwise the compiler gives each address that an unrolled loop
/// forms from it a register of its own, and runs out.
#[inline(always)]
pub(crate) fn opaque(index: isize) -> isize {
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    let mut index = index;
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    // SAFETY: there is no instruction.
    unsafe {
        std::arch::asm!("/* {0} */", inout(reg) index, options(nomem, nostack, preserves_flags));
    }
    index
}

/// Defines methods whose bodies are intrinsics.
#[cfg(target_arch = "x86_64")]
macro_rules! intrinsics {
    ($($($keyword:ident)+ ($($parameters:tt)*) $(-> $result:ty)? $body:block)*) => {$(
        #[inline(always)]
        $($keyword)+ ($($parameters)*) $(-> $result)? {
            // SAFETY: the type is in use only where the machine has its instructions, and callers vouch for
            // their pointers.
            unsafe { $body }
        }
    )*};
}
#[cfg(target_arch = "x86_64")]
use intrinsics;

//! A warp's registers: one array of 32 lanes for each word, so that an instruction is a short vector loop.
//!
//! Constants and special registers have slots too, which leaves one kind of operand. A 64-bit value takes
//! two slots, low word first. The bits above a narrow value mean nothing.

use std::ops::{Index, IndexMut};

/// One bit for each lane.
pub type Mask = u32;
pub const ALL_LANES: Mask = u32::MAX;

pub type Slot = u32;

pub fn lanes(mut mask: Mask) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lane = (mask != 0).then(|| mask.trailing_zeros() as usize % 32);
        mask &= mask.wrapping_sub(1);
        lane
    })
}

#[derive(Clone, Copy)]
#[repr(align(64))]
struct Word([u32; 32]);

pub struct Registers(Vec<Word>);

/// What an undefined value reads as: a NaN in every float type, and an index far out of bounds.
pub const POISON: u32 = 0x7fff_7fff;

/// A type that a lane can hold.
pub trait Value: Copy + Default + 'static {
    const WIDE: bool;
    fn from_raw(bits: u64) -> Self;
    fn to_raw(self) -> u64;
}

macro_rules! values {
    ($($ty:ty, $wide:literal, $from:expr, $to:expr;)+) => {$(
        impl Value for $ty {
            const WIDE: bool = $wide;

            #[inline(always)]
            fn from_raw(bits: u64) -> Self {
                $from(bits)
            }

            #[inline(always)]
            fn to_raw(self) -> u64 {
                $to(self)
            }
        }
    )+};
}

values! {
    bool, false, |bits| bits as u32 != 0, |value| if value { u64::MAX } else { 0 };
    u32, false, |bits| bits as u32, u64::from;
    i32, false, |bits| bits as i32, |value| value as u64;
    f32, false, |bits| f32::from_bits(bits as u32), |value: f32| u64::from(value.to_bits());
    u64, true, std::convert::identity, std::convert::identity;
    i64, true, |bits| bits as i64, |value| value as u64;
    f64, true, f64::from_bits, f64::to_bits;
}

/// `std::array::from_fn`, in a form that is always inlined and so takes on its caller's vector features.
#[inline(always)]
pub fn each_lane<T: Copy + Default>(mut value: impl FnMut(usize) -> T) -> [T; 32] {
    let mut values = [T::default(); 32];
    for (lane, slot) in values.iter_mut().enumerate() {
        *slot = value(lane);
    }
    values
}

impl Registers {
    pub fn new(slots: u32) -> Self {
        Self(vec![Word([POISON; 32]); slots as usize])
    }

    #[inline(always)]
    pub fn get<T: Value>(&self, slot: Slot) -> [T; 32] {
        let low = &self[slot];
        if T::WIDE {
            let high = &self[slot + 1];
            each_lane(|lane| T::from_raw(u64::from(high[lane]) << 32 | u64::from(low[lane])))
        } else {
            each_lane(|lane| T::from_raw(u64::from(low[lane])))
        }
    }

    #[inline(always)]
    pub fn set<T: Value>(&mut self, slot: Slot, mask: Mask, values: [T; 32]) {
        self.blend(slot, mask, each_lane(|lane| values[lane].to_raw() as u32));
        if T::WIDE {
            self.blend(slot + 1, mask, each_lane(|lane| (values[lane].to_raw() >> 32) as u32));
        }
    }

    #[inline(always)]
    fn blend(&mut self, slot: Slot, mask: Mask, values: [u32; 32]) {
        let old = &mut self[slot];
        if mask == ALL_LANES {
            *old = values;
        } else {
            *old = each_lane(|lane| {
                let taken = if mask & 1 << lane != 0 { u32::MAX } else { 0 };
                values[lane] & taken | old[lane] & !taken
            });
        }
    }

    /// The lanes in which a predicate holds.
    #[inline]
    pub fn holds(&self, slot: Slot) -> Mask {
        let values = &self[slot];
        (0..32).fold(0, |mask, lane| mask | values[lane] & 1 << lane)
    }
}

impl Index<Slot> for Registers {
    type Output = [u32; 32];

    #[inline(always)]
    fn index(&self, slot: Slot) -> &[u32; 32] {
        &self.0[slot as usize].0
    }
}

impl IndexMut<Slot> for Registers {
    #[inline(always)]
    fn index_mut(&mut self, slot: Slot) -> &mut [u32; 32] {
        &mut self.0[slot as usize].0
    }
}

/// A register whose width is known only at run time.
#[derive(Clone, Copy, Debug)]
pub struct Register {
    pub slot: Slot,
    pub bits: u32,
}

impl Register {
    pub fn read(self, registers: &Registers) -> [u64; 32] {
        if self.bits == 64 {
            registers.get(self.slot)
        } else {
            each_lane(|lane| registers[self.slot][lane].into())
        }
    }

    pub fn write(self, registers: &mut Registers, mask: Mask, values: [u64; 32]) {
        if self.bits == 64 {
            registers.set(self.slot, mask, values);
        } else {
            registers.set(self.slot, mask, each_lane(|lane| values[lane] as u32));
        }
    }
}

/// Runs `work` compiled for AVX2 and FMA where the host has them. Mark the closure `#[inline(always)]`.
#[inline(always)]
pub fn vectorised<T>(work: impl FnOnce() -> T) -> T {
    #[cfg(target_arch = "x86_64")]
    {
        #[target_feature(enable = "avx2,fma")]
        fn with_avx2<T>(work: impl FnOnce() -> T) -> T {
            work()
        }

        #[inline(never)]
        fn without<T>(work: impl FnOnce() -> T) -> T {
            work()
        }

        if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") {
            // SAFETY: the host has both features.
            unsafe { with_avx2(work) }
        } else {
            without(work)
        }
    }
    #[cfg(not(target_arch = "x86_64"))]
    work()
}

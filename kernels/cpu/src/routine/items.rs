//! Elements as items that sort as plain integers, and the ways to put those in order.
//!
//! An item is an element's key above its position. No two are equal, so every way of sorting them is stable.

use einfuse_plan::DType;

/// Below this many items, a radix sort's tables cost more than comparisons do.
const LEAST_FOR_RADIX: usize = 384;

pub(super) trait Item: Copy + Ord + Send + Sync + 'static {
    type Key: Copy + Ord;
    /// It comes after every element's item.
    const LAST: Self;

    fn key_of<const SIZE: usize>(element: [u8; SIZE], keys: Keys) -> Self::Key;
    fn new(key: Self::Key, position: usize) -> Self;
    fn key(self) -> Self::Key;
    fn position(self) -> u32;
    fn key_byte(self, byte: usize) -> usize;
    /// The least item after `self`, of some that have one. What comes after `LAST` is the least of all.
    fn successor(self, items: &[Self]) -> Self;
}

macro_rules! item {
    ($type:ty, $key:ty) => {
        impl Item for $type {
            type Key = $key;
            const LAST: Self = Self::MAX;

            #[inline(always)]
            fn key_of<const SIZE: usize>(element: [u8; SIZE], keys: Keys) -> $key {
                let mut bytes = [0; 8];
                bytes[..SIZE].copy_from_slice(&element);
                let (bits, sign) = (u64::from_le_bytes(bytes) as $key, 1 << (8 * SIZE - 1));
                let all = sign | (sign - 1);
                // A negative float's key is the top bit less its magnitude, so the two zeros meet.
                let key =
                    if bits & keys.float_sign as $key == 0 { bits ^ sign } else { bits.wrapping_neg() & all };
                (if bits & !sign > keys.greatest as $key { all } else { key }) ^ keys.inverted as $key
            }

            #[inline(always)]
            fn new(key: $key, position: usize) -> Self {
                Self::from(key) << 32 | position as Self
            }

            #[inline(always)]
            fn key(self) -> $key {
                (self >> 32) as $key
            }

            #[inline(always)]
            fn position(self) -> u32 {
                self as u32
            }

            #[inline(always)]
            fn key_byte(self, byte: usize) -> usize {
                usize::from((self >> (32 + 8 * byte)) as u8)
            }

            #[inline(always)]
            fn successor(self, items: &[Self]) -> Self {
                // The subtraction wraps the earlier items round to the top.
                let origin = self.wrapping_add(1);
                items
                    .iter()
                    .fold(Self::MAX, |least, item| least.min(item.wrapping_sub(origin)))
                    .wrapping_add(origin)
            }
        }
    };
}
item!(u64, u32);
item!(u128, u64);

/// Turns elements' bits into unsigned keys that rise in the wanted order.
#[derive(Clone, Copy)]
pub(super) struct Keys {
    /// The sign bit of a float, and 0 for an integer.
    float_sign: u64,
    /// A greater magnitude than this is NaN.
    greatest: u64,
    inverted: u64,
}

impl Keys {
    pub fn new(dtype: DType, is_descending: bool) -> Self {
        let all = u64::MAX >> (64 - 8 * dtype.size());
        let sign_if = |condition| if condition { all / 2 + 1 } else { 0 };
        let greatest = match dtype {
            DType::F16 => 0x7c00,
            DType::Bf16 => 0x7f80,
            DType::F32 => f32::INFINITY.to_bits().into(),
            DType::F64 => f64::INFINITY.to_bits(),
            _ => all,
        };
        let inverted = sign_if(dtype.is_unsigned()) ^ if is_descending { all } else { 0 };
        Self { float_sign: sign_if(dtype.is_float()), greatest, inverted }
    }

    #[inline(always)]
    pub fn item<const SIZE: usize, I: Item>(self, element: [u8; SIZE], position: usize) -> I {
        I::new(I::key_of(element, self), position)
    }

    /// Fills `items` from as many elements, of which the first is at the position `first`.
    #[inline(always)]
    pub fn encode<const SIZE: usize, I: Item>(self, elements: &[[u8; SIZE]], first: usize, items: &mut [I]) {
        for (offset, (item, &element)) in items.iter_mut().zip(elements).enumerate() {
            *item = self.item(element, first.wrapping_add(offset));
        }
    }
}

/// Sorts the first `len` items, which are in the order of their positions. There is room for as many again.
pub(super) fn sort<I: Item>(room: &mut [I], len: usize) -> &[I] {
    let (mut from, mut to) = room[..2 * len].split_at_mut(len);
    if len < LEAST_FOR_RADIX {
        from.sort_unstable();
        return from;
    }
    let mut counts = [[0_u32; 256]; 8];
    for &item in &*from {
        (0..size_of::<I::Key>()).for_each(|byte| counts[byte][item.key_byte(byte)] += 1);
    }
    for (byte, next) in counts[..size_of::<I::Key>()].iter_mut().enumerate() {
        if next[from[0].key_byte(byte)] as usize == len {
            continue;
        }
        next.iter_mut().fold(0, |start, count| start + std::mem::replace(count, start));
        let mut place = |item: I| {
            let next = &mut next[item.key_byte(byte)];
            std::mem::replace(next, *next + 1) as usize
        };
        // A processor may hold a load back until it knows the address of every earlier store, so the stores come in fours.
        let (fours, rest) = from.as_chunks::<4>();
        for &four in fours {
            four.map(&mut place).into_iter().zip(four).for_each(|(place, item)| to[place] = item);
        }
        rest.iter().for_each(|&item| to[place(item)] = item);
        std::mem::swap(&mut from, &mut to);
    }
    from
}

/// The items of two sorted runs in order, without the first `skipped`, and then `LAST` for ever.
pub(super) fn merged<'a, I: Item>(a: &'a [I], b: &'a [I], skipped: usize) -> impl Iterator<Item = I> + 'a {
    // A binary search finds how many of the skipped come from `a`.
    let (mut low, mut high) = (skipped.saturating_sub(b.len()), skipped.min(a.len()));
    while low < high {
        let middle = low.midpoint(high);
        if a[middle] < b[skipped - middle - 1] { low = middle + 1 } else { high = middle }
    }
    let (mut in_a, mut in_b) = (low, skipped - low);
    std::iter::repeat_with(move || {
        let [x, y] = [a.get(in_a), b.get(in_b)].map(|item| *item.unwrap_or(&I::LAST));
        in_a += usize::from(x < y);
        in_b += usize::from(x >= y);
        x.min(y)
    })
}

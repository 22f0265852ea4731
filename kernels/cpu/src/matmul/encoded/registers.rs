//! Kernels that unpack an encoded weight in registers, and use each piece for all the rows before the next.
//!
//! They take `A` as groups of the depth, each with its rows together, and add to sums that stay in the first-level
//! cache. Several distant strips are read in turn, since a core reads memory fastest in a few long streams.

#![expect(clippy::needless_range_loop, reason = "the indices are register numbers")]

use std::marker::PhantomData;

use super::strips::{OCTET, Shape, centred};
use crate::scratch::CACHE_LINE;
use crate::simd::words::Words;
use crate::simd::{Lanes, Vector, inlined, prefetch};
use crate::view::View;

const STREAMS: usize = 4;
/// How far ahead each stream is fetched, in bytes.
const LOOKAHEAD: usize = 1024;

/// `sums += a · strips`.
pub(super) struct Product {
    pub shape: Shape,
    pub first_strip: *const u8,
    pub strips: usize,
    pub rows: usize,
    /// The first row's first group, and the number of groups from one part of the depth to the next.
    pub a: (*const u8, usize),
    pub sums: View,
}

/// One way to multiply, with the form of `A` that it needs.
#[derive(Clone, Copy)]
pub(super) struct Multiplier {
    /// The depth in a group, which divides a block, and the bytes that one takes.
    pub depth: usize,
    pub bytes: usize,
    /// Turns a row of floats, which is whole groups long, into groups that are so many groups apart.
    pub prepare: unsafe fn(&[f32], *mut u8, usize),
    pub multiply: unsafe fn(&Product),
}

impl Multiplier {
    pub fn new<W: Words>(shape: Shape, rounds: bool) -> Self {
        match (shape.encoding.bits, rounds, shape.encoding.block.is_multiple_of(32)) {
            (4, false, _) => Self::of::<W, Floats<W, 4>>(),
            (_, false, _) => Self::of::<W, Floats<W, 8>>(),
            (4, true, true) => Self::of::<W, Rounded<W, 4, 32>>(),
            (4, true, false) => Self::of::<W, Rounded<W, 4, 16>>(),
            (_, true, true) => Self::of::<W, Rounded<W, 8, 32>>(),
            (_, true, false) => Self::of::<W, Rounded<W, 8, 16>>(),
        }
    }

    fn of<W: Words, G: Group<W>>() -> Self {
        Self { depth: G::DEPTH, bytes: size_of::<G>(), prepare: prepare::<W, G>, multiply: multiply::<W, G> }
    }
}

/// A part of one row of `A`.
trait Group<W: Words>: Sized {
    const DEPTH: usize;
    const BITS: usize;
    /// The same part of a strip, in registers.
    type Weights;

    fn new(values: &[f32]) -> Self;
    unsafe fn unpack(codes: *const u8, zeros: W::Floats) -> Self::Weights;
    /// Adds the group's product with the weights, which have these scales and zero points.
    fn add_to(
        &self,
        sums: W::Floats,
        weights: &Self::Weights,
        parameters: (W::Floats, W::Floats),
    ) -> W::Floats;
}

unsafe fn prepare<W: Words, G: Group<W>>(row: &[f32], to: *mut u8, pitch: usize) {
    W::enable(inlined!(move || {
        for (number, values) in row.chunks_exact(G::DEPTH).enumerate() {
            // SAFETY: the caller vouches for the room.
            unsafe { to.cast::<G>().add(number * pitch).write(G::new(values)) };
        }
    }))
}

unsafe fn multiply<W: Words, G: Group<W>>(product: &Product) {
    // SAFETY: the caller vouches for the product. A row by itself is the commonest case, and then has no loop.
    W::enable(inlined!(move || unsafe {
        if product.rows == 1 { sweep::<W, G>(product, 1) } else { sweep::<W, G>(product, product.rows) }
    }))
}

#[inline(always)]
unsafe fn sweep<W: Words, G: Group<W>>(product: &Product, rows: usize) {
    let &Product { shape, first_strip, strips, a: (a, pitch), sums, .. } = product;
    let (length, groups) = (strips.div_ceil(STREAMS), shape.encoding.block / G::DEPTH);
    let group_bytes = G::DEPTH * G::BITS / 32 * size_of::<W>();
    let apart = length * shape.strip_bytes();
    for first in 0..length {
        let streams = (strips - first).div_ceil(length);
        // SAFETY: the caller vouches for the product.
        unsafe {
            let (mut a, mut block) = (a.cast::<G>(), first_strip.add(first * shape.strip_bytes()));
            for _ in 0..shape.blocks {
                for group in 0..groups {
                    for stream in 0..streams {
                        let own = block.add(stream * apart);
                        let codes = own.add(shape.header_bytes() + group * group_bytes);
                        for line in 0..=group_bytes / CACHE_LINE {
                            prefetch(codes.wrapping_add(LOOKAHEAD + line * CACHE_LINE));
                        }
                        let parameters = shape.parameters::<W::Floats>(own);
                        let weights = G::unpack(codes, parameters.1);
                        let mut at =
                            sums.start.cast::<f32>().add((first + stream * length) * W::Floats::LANES);
                        for row in 0..rows {
                            (*a.add(row)).add_to(W::Floats::load(at), &weights, parameters).store(at);
                            at = at.wrapping_offset(sums.row);
                        }
                    }
                    a = a.wrapping_add(pitch);
                }
                block = block.add(shape.block_bytes());
            }
        }
    }
}

/// Floats, as they are.
struct Floats<W, const BITS: usize>([f32; OCTET], PhantomData<W>);

impl<W: Words, const BITS: usize> Group<W> for Floats<W, BITS> {
    const DEPTH: usize = OCTET;
    const BITS: usize = BITS;
    type Weights = [W::Floats; OCTET];

    #[inline(always)]
    fn new(values: &[f32]) -> Self {
        Self(std::array::from_fn(|depth| values[depth]), PhantomData)
    }

    #[inline(always)]
    unsafe fn unpack(codes: *const u8, zeros: W::Floats) -> Self::Weights {
        // SAFETY: the caller vouches for the codes.
        unsafe { centred::<W, BITS>(codes, zeros) }
    }

    #[inline(always)]
    fn add_to(
        &self,
        sums: W::Floats,
        weights: &Self::Weights,
        (scales, _): (W::Floats, W::Floats),
    ) -> W::Floats {
        let mut part = weights[0].mul(W::Floats::splat(self.0[0]));
        for depth in 1..OCTET {
            part = weights[depth].mul_add(W::Floats::splat(self.0[depth]), part);
        }
        part.mul_add(scales, sums)
    }
}

/// Floats as a scale times codes from −127 to 127. Their dot products with a weight's codes are exact.
#[repr(C)]
struct Rounded<W, const BITS: usize, const DEPTH: usize> {
    /// For 4-bit weights, each octet has its even depths first, which meet the low halves of a word's bytes.
    codes: [i8; DEPTH],
    scale: f32,
    /// Less the sum of the codes, which the weight's zero point multiplies.
    negated_sum: f32,
    words: PhantomData<W>,
}

impl<W: Words, const BITS: usize, const DEPTH: usize> Group<W> for Rounded<W, BITS, DEPTH> {
    const DEPTH: usize = DEPTH;
    const BITS: usize = BITS;
    /// Each has a byte for each of four depths.
    type Weights = [W; 8];

    #[inline(always)]
    fn new(values: &[f32]) -> Self {
        /// Adding this leaves a small number in the low bits, rounded to the nearest integer.
        const ROUNDER: f32 = (3 << 22) as f32;
        let values = &values[..DEPTH];
        // As bits, NaN is the greatest size, and so it reaches the scale.
        let size = f32::from_bits(values.iter().fold(0, |most, value| most.max(value.abs().to_bits())));
        let (factor, mut whole) = ((127.0 / size).min(f32::MAX), [0; DEPTH]);
        for depth in 0..DEPTH {
            whole[depth] =
                (values[depth] * factor + ROUNDER).to_bits().wrapping_sub(ROUNDER.to_bits()) as i32;
        }
        let mut codes = [0; DEPTH];
        for place in 0..DEPTH {
            let within = if BITS == 4 { place % 4 * 2 + place / 4 % 2 } else { place % OCTET };
            codes[place] = whole[place / OCTET * OCTET + within] as i8;
        }
        let sum = whole.iter().fold(0_i32, |sum, &code| sum.wrapping_add(code));
        Self { codes, scale: size / 127.0, negated_sum: -(sum as f32), words: PhantomData }
    }

    #[inline(always)]
    unsafe fn unpack(codes: *const u8, _: W::Floats) -> Self::Weights {
        let mut quads = [W::splat(0); 8];
        for quad in 0..DEPTH / 4 {
            // SAFETY: the caller vouches for the codes.
            let word = unsafe { W::load(codes.add(quad * BITS / 8 * size_of::<W>())) };
            quads[quad] = if BITS == 4 { word.bits(quad % 2 * 4, 0x0f0f_0f0f) } else { word };
        }
        quads
    }

    #[inline(always)]
    fn add_to(
        &self,
        sums: W::Floats,
        weights: &Self::Weights,
        (scales, mut zeros): (W::Floats, W::Floats),
    ) -> W::Floats {
        // SAFETY: the quad is among the codes.
        let own = inlined!(|quad: usize| unsafe { W::broadcast(self.codes.as_ptr().add(4 * quad).cast()) });
        let mut dot = W::splat(0);
        if BITS == 4 {
            // The sixteen products in half a word come to at most 16 · 15 · 127, which fits.
            dot = dot.add_dots(DEPTH / 4, inlined!(|quad: usize| (weights[quad], own(quad))));
        } else {
            zeros = zeros.sub(W::Floats::splat(128.0));
            for quad in 0..DEPTH / 4 {
                dot = dot.add_centred_dot(weights[quad], own(quad));
            }
        }
        let centred = zeros.mul_add(W::Floats::splat(self.negated_sum), dot.to_floats());
        centred.mul_add(scales.mul(W::Floats::splat(self.scale)), sums)
    }
}

//! Some columns of `i8` weights, packed so that their products with `u8` are exact and fast.
//!
//! Without VNNI, neighbouring products are added in 16 bits. That is safe for any `u8` if the positive weights among
//! them come to at most 128, and so do the negative ones. Most weights are far from their type's limits, so each is
//! packed with as much of its value as is safe, and the few remainders become extra steps of the product.

use wide::{i16x8, i32x4};

use crate::scratch::CACHE_LINE;

/// The depth in a word.
pub(super) const QUAD: usize = 4;
/// The depth in one turn of the kernel's loop.
pub(super) const OCTET: usize = 2 * QUAD;
/// The most columns in a panel.
const WIDEST: usize = 32;
const SAFE_TOTAL: u8 = (i16::MAX / u8::MAX as i16) as u8;

pub(super) type Octet = [i8; OCTET];

/// The start of a packed panel. Then come its rows, each a word for each column: one row for each quad of the depth,
/// and one for each extra step. Last, as `u32`, is the depth at which each extra step starts.
#[derive(Clone, Copy)]
#[repr(C, align(64))]
pub(super) struct Header {
    pub extras: usize,
    /// Whether both quads of an octet can be added in 16 bits, which saves a quarter of the multiplications.
    pub joins_quads: bool,
}

/// The bytes in a packed panel.
pub(super) fn bytes(width: usize, octets: usize, extras: usize) -> usize {
    let rows = (2 * octets + extras) * width * QUAD;
    (size_of::<Header>() + rows + extras * size_of::<u32>()).next_multiple_of(CACHE_LINE)
}

/// No panel has more extra steps than this.
pub(super) fn most_extras(octets: usize) -> usize {
    2 * octets
}

/// A panel's weights, a column at a time.
pub(super) struct Columns<'a> {
    pub weights: &'a [Octet],
    pub octets: usize,
    pub saturates: bool,
}

impl Columns<'_> {
    pub fn header(&self) -> Header {
        // Each octet that is not safe takes from one to four extra steps, which soon outweigh what joining saves.
        let unsafe_octets = (0..self.octets).filter(|&octet| !self.is_safe(octet, true)).count();
        let mut header = Header { extras: 0, joins_quads: 3 * unsafe_octets <= self.octets };
        self.each_extra(header.joins_quads, |_, _| header.extras += 1);
        header
    }

    /// `to` must be aligned for a header, with room for the [`bytes`] that the panel takes.
    pub unsafe fn pack(&self, to: *mut u8) {
        let (header, width) = (self.header(), self.weights.len() / self.octets);
        // SAFETY: the caller vouches for the room.
        unsafe {
            to.cast::<Header>().write(header);
            let rows = to.add(size_of::<Header>()).cast::<[i8; QUAD]>();
            for (column, weights) in self.weights.chunks(self.octets).enumerate() {
                for (octet, &weights) in weights.iter().enumerate() {
                    let is_whole = !self.saturates || is_safe(weights, header.joins_quads);
                    let part = if is_whole { weights } else { parts(weights, header.joins_quads)[0] };
                    for (half, &quad) in part.as_chunks().0.iter().enumerate() {
                        rows.add((2 * octet + half) * width + column).write(quad);
                    }
                }
            }
            let mut row = rows.add(2 * self.octets * width);
            let mut start = row.add(header.extras * width).cast::<u32>();
            self.each_extra(header.joins_quads, |depth, quads| {
                row.copy_from_nonoverlapping(quads.as_ptr(), width);
                start.write(depth as u32);
                (row, start) = (row.add(width), start.add(1));
            });
        }
    }

    fn across(&self, octet: usize) -> impl Iterator<Item = Octet> {
        self.weights[octet..].iter().step_by(self.octets).copied()
    }

    fn is_safe(&self, octet: usize, joins_quads: bool) -> bool {
        !self.saturates || self.across(octet).all(|weights| is_safe(weights, joins_quads))
    }

    /// Visits each extra step's depth and row.
    fn each_extra(&self, joins_quads: bool, mut visit: impl FnMut(usize, &[[i8; QUAD]; WIDEST])) {
        for octet in (0..self.octets).filter(|&octet| !self.is_safe(octet, joins_quads)) {
            let mut rows = [[[0; QUAD]; WIDEST]; 4];
            for (column, weights) in self.across(octet).enumerate().filter(|x| !is_safe(x.1, joins_quads)) {
                let parts = parts(weights, joins_quads);
                let quads = parts[1..].as_flattened().as_chunks().0;
                rows.iter_mut().zip(quads).for_each(|(row, &quad)| row[column] = quad);
            }
            for (number, row) in rows.iter().enumerate().filter(|(_, row)| **row != [[0; QUAD]; WIDEST]) {
                visit(octet * OCTET + number % 2 * QUAD, row);
            }
        }
    }
}

/// Which 16-bit sum the weight at a position of an octet goes into.
fn sum_of(position: usize, joins_quads: bool) -> usize {
    if joins_quads { position % QUAD / 2 } else { position / 2 }
}

#[inline(always)]
fn is_safe(weights: Octet, joins_quads: bool) -> bool {
    let (weights, zero) = (i16x8::from(weights.map(i16::from)), i16x8::splat(0));
    let is_safe = |sizes: i16x8| {
        let pairs = sizes.max(zero).dot(i16x8::splat(1));
        let sums = if joins_quads { pairs + pairs.shuffle_consts::<2, 3, 0, 1>() } else { pairs };
        !sums.simd_gt(i32x4::splat(SAFE_TOTAL.into())).any()
    };
    is_safe(weights) & is_safe(-weights)
}

/// Safe parts that add up to the weights. Only the first may have its quads joined.
fn parts(mut rest: Octet, joins_quads: bool) -> [Octet; 3] {
    [joins_quads, false, false].map(|joins_quads| {
        let mut room = [[SAFE_TOTAL; 2]; 4];
        std::array::from_fn(|position| {
            let weight = rest[position];
            let room = &mut room[sum_of(position, joins_quads)][usize::from(weight < 0)];
            let size = weight.unsigned_abs().min(*room);
            let part = (i16::from(size) * i16::from(weight.signum())) as i8;
            (*room, rest[position]) = (*room - size, weight - part);
            part
        })
    })
}

//! The register tiles of a product of `u8` by `i8`.

#![expect(clippy::needless_range_loop, reason = "the indices are register numbers")]

use super::panel::{Header, OCTET, QUAD};
use crate::simd::words::Words;
use crate::simd::{Lanes, inlined, opaque, prefetch};
use crate::view::View;

/// The width of a panel.
pub(super) const VECTORS: usize = 2;

/// `sums = a · panel`.
pub(super) struct Product {
    pub rows: usize,
    /// The depth. Each row of `a` is contiguous, and can be read to the end of its last octet.
    pub octets: usize,
    pub a: View,
    pub panel: *const u8,
    pub sums: View,
    /// The panel that is needed next, which is fetched meanwhile.
    pub next: *const u8,
}

pub(super) unsafe fn multiply<W: Words>(product: &Product) {
    // SAFETY: the caller vouches for the product, of which each tile is a part.
    W::enable(inlined!(move || unsafe {
        let (header, tiles) = (product.panel.cast::<Header>().read(), product.rows.div_ceil(W::TILE_ROWS));
        // Tiles of nearly equal height, because a last one of one row would wait on its loads.
        let (height, taller) = (product.rows / tiles, product.rows % tiles);
        let pace = (OCTET * VECTORS * W::Floats::LANES).div_ceil(tiles);
        let mut row = 0;
        for number in 0..tiles {
            let (rows, ahead) = (height + usize::from(number < taller), number * pace * product.octets);
            let ahead = (product.next.wrapping_add(ahead), pace);
            match rows {
                1 => tile::<W, 1>(product, header, row, ahead),
                2 => tile::<W, 2>(product, header, row, ahead),
                4 if W::TILE_ROWS > 3 => tile::<W, 4>(product, header, row, ahead),
                5 if W::TILE_ROWS > 4 => tile::<W, 5>(product, header, row, ahead),
                6 if W::TILE_ROWS > 4 => tile::<W, 6>(product, header, row, ahead),
                _ => tile::<W, 3>(product, header, row, ahead),
            }
            row += rows;
        }
    }))
}

#[inline(always)]
unsafe fn tile<W: Words, const ROWS: usize>(
    product: &Product,
    header: Header,
    row: usize,
    (mut ahead, pace): (*const u8, usize),
) {
    let row_bytes = VECTORS * size_of::<W>();
    let a: [_; ROWS] = std::array::from_fn(|r| product.a.at::<u8>(row + r, 0).cast_const());
    let (mut sums, mut depth) = ([[W::splat(0); VECTORS]; ROWS], 0);
    // SAFETY: the caller vouches for the product, and the panel is laid out as its header says.
    unsafe {
        let mut b = product.panel.add(size_of::<Header>());
        let end = b.add(2 * product.octets * row_bytes);
        while W::SATURATES && header.joins_quads && b != end {
            prefetch(ahead);
            step::<W, ROWS, 2>(&mut sums, &a, depth, b);
            (depth, b, ahead) =
                (opaque(depth + OCTET as isize), b.add(2 * row_bytes), ahead.wrapping_add(pace));
        }
        while b != end {
            prefetch(ahead);
            step::<W, ROWS, 1>(&mut sums, &a, depth, b);
            step::<W, ROWS, 1>(&mut sums, &a, depth + QUAD as isize, b.add(row_bytes));
            (depth, b, ahead) =
                (opaque(depth + OCTET as isize), b.add(2 * row_bytes), ahead.wrapping_add(pace));
        }
        let depths = b.add(header.extras * row_bytes).cast::<u32>();
        for extra in 0..if W::SATURATES { header.extras } else { 0 } {
            step::<W, ROWS, 1>(&mut sums, &a, depths.add(extra).read() as isize, b.add(extra * row_bytes));
        }
        for r in 0..ROWS {
            for v in 0..VECTORS {
                sums[r][v].store(product.sums.at::<i32>(row + r, 0).add(v * W::Floats::LANES));
            }
        }
    }
}

/// Adds the products of some quads of the depth, whose rows of the panel start at `b`.
#[inline(always)]
unsafe fn step<W: Words, const ROWS: usize, const QUADS: usize>(
    sums: &mut [[W; VECTORS]; ROWS],
    a: &[*const u8; ROWS],
    depth: isize,
    b: *const u8,
) {
    let mut weights = [[W::splat(0); VECTORS]; QUADS];
    // SAFETY: the caller vouches for the quads.
    unsafe {
        for n in 0..QUADS * VECTORS {
            weights[n / VECTORS][n % VECTORS] = W::load(b.add(n * size_of::<W>()));
        }
        for r in 0..ROWS {
            let mut quads = [W::splat(0); QUADS];
            for q in 0..QUADS {
                quads[q] = W::broadcast(a[r].offset(depth).add(q * QUAD));
            }
            for v in 0..VECTORS {
                sums[r][v] = sums[r][v].add_dots(QUADS, inlined!(|q: usize| (quads[q], weights[q][v])));
            }
        }
    }
}

//! The register tiles: the innermost loops of every product.

#![expect(clippy::needless_range_loop, reason = "the indices are register numbers")]

use std::ops::Range;

use super::{Before, Fetch, Finish, Left, Order, Product, Sweep, TILE_ROWS, UNROLL, is_wide};
use crate::scratch::CACHE_LINE;
use crate::simd::{Lanes, inlined, opaque, prefetch};
use crate::view::View;

/// A tile takes only a few hundred cycles when the product is shallow, so all that is done between tiles counts.
pub(super) unsafe fn sweep<V: Lanes, const ROWS: usize, const VECTORS: usize>(
    product: &Product<V::Element>,
    sweep: &Sweep,
) {
    assert!(const { VECTORS <= V::TILE_VECTORS });
    // SAFETY: the caller vouches for the product.
    V::enable(inlined!(move || unsafe {
        let (mut row, mut fetch) = (sweep.rows.start, sweep.fetch);
        while row < sweep.rows.end {
            let sums = accumulate::<V, ROWS, VECTORS>(product, row, &sweep.order, fetch);
            finish(product, row, sums);
            (row, fetch) = (row + ROWS, fetch.after(1));
        }
    }))
}

/// Fetches some rows of a tile that comes after the one at `row`.
#[inline(always)]
fn fetch_soon<V: Lanes, const ROWS: usize, const VECTORS: usize>(
    product: &Product<V::Element>,
    row: usize,
    rows: Range<usize>,
) {
    // For a wide tile that is the next one down. A narrow one is done too soon, and looks to the next panel.
    let panel = V::TILE_VECTORS * V::LANES;
    let (row, column) = match is_wide(VECTORS * size_of::<V>()) {
        true if row + ROWS < product.rows => (row + ROWS, 0),
        true => (0, panel),
        false => (row, panel),
    };
    for view in product.soon {
        let corner = view.at::<V::Element>(row, 0).wrapping_add(column);
        for r in rows.clone() {
            let start = corner.wrapping_offset(r as isize * view.row).cast::<u8>();
            for line in 0..(VECTORS * size_of::<V>()).div_ceil(CACHE_LINE) {
                prefetch(start.wrapping_add(line * CACHE_LINE));
            }
        }
    }
}

#[inline(always)]
unsafe fn accumulate<V: Lanes, const ROWS: usize, const VECTORS: usize>(
    product: &Product<V::Element>,
    row: usize,
    order: &Order,
    fetch: Fetch,
) -> [[V; VECTORS]; ROWS] {
    let wide = const { is_wide(VECTORS * size_of::<V>()) };
    if !wide {
        fetch_soon::<V, ROWS, VECTORS>(product, row, 0..ROWS);
    }
    let (mut ahead, ahead_step) =
        if fetch.tiles > 0 { (fetch.start, fetch.by_step) } else { (product.b.start.cast_const(), 0) };
    let mut sums = [[V::zero(); VECTORS]; ROWS];
    let mut a = [std::ptr::null(); ROWS];
    if let Left::Strided { start, row: pitch, .. } | Left::Interleaved { start, row: pitch, .. } = product.a {
        for r in 0..ROWS {
            a[r] = start.wrapping_offset((row + r) as isize * pitch);
        }
    }
    // SAFETY: the caller vouches for the product, of which the tile is a part.
    unsafe {
        for run in 0..order.runs {
            if wide {
                let end = if run + 1 == order.runs { TILE_ROWS } else { TILE_ROWS.min(run + 1) };
                fetch_soon::<V, ROWS, VECTORS>(product, row, run..end);
            }
            if let Left::Table { pointers, .. } = product.a {
                a = pointers.add(run * product.rows + row).cast::<[*const V::Element; ROWS]>().read();
            }
            let mut offset = run as isize * order.a_by_run;
            let mut b = product.b.start.cast::<V::Element>().offset(run as isize * order.b_by_run);
            let mut steps = order.steps;
            // A narrow tile spends a fifth of its instructions on the loop, which shows when a core is shared.
            if !wide && order.unrolls {
                for _ in 0..steps / UNROLL {
                    prefetch(ahead);
                    for i in 0..UNROLL {
                        step(&mut sums, &a, offset + i as isize, b.add(i * VECTORS * V::LANES));
                    }
                    (offset, b) = (opaque(offset + UNROLL as isize), b.add(UNROLL * VECTORS * V::LANES));
                    ahead = ahead.wrapping_offset(UNROLL as isize * ahead_step);
                }
                steps %= UNROLL;
            }
            for _ in 0..steps {
                prefetch(ahead);
                // Two short tiles must between them fetch a whole row of the next `B`.
                if VECTORS > 2 && (3..=4).contains(&ROWS) {
                    prefetch(ahead.wrapping_add(CACHE_LINE));
                }
                step(&mut sums, &a, offset, b);
                (offset, b, ahead) = (
                    offset + order.a_by_step,
                    b.wrapping_offset(order.b_by_step),
                    ahead.wrapping_offset(ahead_step),
                );
            }
        }
    }
    sums
}

/// Adds the product of one column of `A` and one row of `B`.
#[inline(always)]
pub(crate) unsafe fn step<V: Lanes, const ROWS: usize, const VECTORS: usize>(
    sums: &mut [[V; VECTORS]; ROWS],
    a: &[*const V::Element; ROWS],
    offset: isize,
    b: *const V::Element,
) {
    let mut b_row = [V::zero(); VECTORS];
    // SAFETY: the caller vouches for the column and the row.
    unsafe {
        for v in 0..VECTORS {
            b_row[v] = V::load(b.add(v * V::LANES));
        }
        for r in 0..ROWS {
            let a = V::splat(a[r].offset(offset).read_unaligned());
            for v in 0..VECTORS {
                sums[r][v] = a.mul_add(b_row[v], sums[r][v]);
            }
        }
    }
}

#[inline(always)]
unsafe fn finish<V: Lanes, const ROWS: usize, const VECTORS: usize>(
    product: &Product<V::Element>,
    row: usize,
    mut sums: [[V; VECTORS]; ROWS],
) {
    macro_rules! each_sum {
        ($view:expr, |$sum:ident, $at:ident, $v:ident| $body:expr) => {{
            let view: View = $view;
            let mut start = view.at::<V::Element>(row, 0);
            for r in 0..ROWS {
                for $v in 0..VECTORS {
                    let ($sum, $at) = (sums[r][$v], start.add($v * V::LANES));
                    sums[r][$v] = $body;
                }
                start = start.wrapping_offset(view.row);
            }
        }};
    }
    let Finish { addends, floor, ceiling, to } = &product.finish;
    // SAFETY: the caller vouches for the product, of which the tile is a part.
    unsafe {
        match product.before {
            Before::Nothing => {}
            Before::Sums(view) => each_sum!(view, |sum, at, v| V::load(at).add(sum)),
            Before::Scaled(view, by) => {
                each_sum!(view, |sum, at, v| V::load(at).mul_add(V::load(by.add(v * V::LANES)), sum))
            }
        }
        if let Some(addend) = addends[0] {
            each_sum!(addend, |sum, at, v| sum.add(V::load(at)));
        }
        if let Some(addend) = addends[1] {
            each_sum!(addend, |sum, at, v| sum.add(V::load(at)));
        }
        if let &Some(floor) = floor {
            each_sum!(*to, |sum, _at, v| sum.at_least(V::splat(floor)));
        }
        if let &Some(ceiling) = ceiling {
            each_sum!(*to, |sum, _at, v| sum.at_most(V::splat(ceiling)));
        }
        each_sum!(*to, |sum, at, v| {
            sum.store(at);
            sum
        });
    }
}

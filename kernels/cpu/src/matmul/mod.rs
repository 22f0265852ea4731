//! Matrix products and convolutions.

pub(crate) mod depthwise;
pub(crate) mod encoded;
mod fused;
pub(crate) mod gemm;
mod grid;
pub(crate) mod integer;
pub(crate) mod packed;
mod requantise;
pub(crate) mod streamed;
pub(crate) mod winograd;

use einfuse_plan::{Loop, Matmul};

use crate::access::{Access, Piece, Tile};

/// The most depth in one product of register tiles, and the most channels in a depthwise one.
const MAX_RUN: usize = 1024;
/// What padding is read from.
static ZEROS: [u64; MAX_RUN] = [0; MAX_RUN];

/// The same work as a row kernel.
pub(crate) fn as_loop(kernel: &Matmul) -> Loop {
    let program = kernel.dot_program(&kernel.b);
    Loop { rows: [&kernel.batch[..], &kernel.rows].concat(), columns: kernel.depth.clone(), program }
}

/// Fills `pointers[run · tile.rows + row]` with where each run of a tile's depth starts, or with zeros for one
/// that is padding. A run that is only partly padding is put together in `spare`, which has room for the tile.
unsafe fn point_at_runs<T: Copy + Default>(
    a: &Access,
    base: *mut u8,
    tile: Tile,
    run: usize,
    pointers: *mut *const T,
    spare: *mut T,
) {
    // SAFETY: the caller vouches for the table, the spare room and the tile.
    a.pieces(base, tile, &mut |Piece { rows, columns, view }| unsafe {
        let first = columns.start / run;
        let entries = |number: usize| {
            std::slice::from_raw_parts_mut(pointers.add(number * tile.rows + rows.start), rows.len())
        };
        if columns.len() < run {
            for (row, entry) in entries(first).iter_mut().enumerate() {
                let to = spare.add((rows.start + row) * tile.columns);
                for (i, column) in columns.clone().enumerate() {
                    to.add(column)
                        .write(view.map_or(T::default(), |view| view.at::<T>(row, i).read_unaligned()));
                }
                *entry = to.add(first * run);
            }
            return;
        }
        for number in 0..columns.len() / run {
            let (start, pitch) = view.map_or((ZEROS.as_ptr().cast(), 0), |view| {
                (view.at::<T>(0, number * run).cast_const(), view.row)
            });
            for (row, entry) in entries(first + number).iter_mut().enumerate() {
                *entry = start.wrapping_offset(row as isize * pitch);
            }
        }
    });
}

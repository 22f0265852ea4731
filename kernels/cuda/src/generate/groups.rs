//! A product's groups, as `place.cuh` reads them.

use einfuse_plan::{Grouped, Matmul};

use super::index::{Run, role};
use super::launch::tiles;
use super::writer::{Writer, emit};

/// Adds `GROUPED`, and any functions that it calls for.
pub(super) fn write_groups(out: &mut Writer, kernel: &Matmul) {
    let along = match kernel.grouped() {
        None => "NONE",
        Some(Grouped::Rows) => "ROWS",
        Some(Grouped::Depth) => "DEPTH",
    };
    emit!(out, "static constexpr Grouped GROUPED = Grouped::{along};");
    if let Some(groups) = &kernel.groups {
        out.extent_function("groups", &kernel.batch);
        let index = out.affine(&groups.ends.index, &[role("batch", &kernel.batch)], Run::SINGLE);
        emit!(
            out,
            "DEVICE i64 group_end(int batch) const {{ return {}[{index}]; }}",
            out.source(groups.ends.buffer)
        );
    }
}

/// The most tiles of a height that the rows of all the batches can take.
pub(super) fn row_tiles(grouped: Option<Grouped>, batches: i64, rows: i64, height: usize) -> i64 {
    if grouped != Some(Grouped::Rows) {
        return batches.saturating_mul(tiles(rows, height));
    }
    // Each group, and the rows after the last, may start a tile with one row. Any further tile takes a whole height.
    let started = rows.min(batches.saturating_add(1));
    started + (rows - started) / height as i64
}

//! Pointwise loops that read along one axis and write along another.
//!
//! A warp covers a patch: a few runs along the written axis, by several positions along the read one. So both sides
//! use whole 32-byte sectors, with no trip through shared memory.

use einfuse_plan::{Axis, Program};

use super::index::role;
use super::launch::{BlockPerTile, Kernels};
use super::program::{Printer, best_run};
use super::writer::{Entry, Scope, Writer, emit};

const THREADS: usize = 256;
/// A shorter axis would leave most of a patch empty.
const SHORTEST_SIDE: i64 = 8;

/// `axes` are in the order of the results. Gives another of them along which the operands are contiguous, if most
/// of those that cover the whole loop are.
pub(super) fn read_axis(scope: &Scope, program: &Program, axes: &[Axis]) -> Option<Axis> {
    let (&written, others) = axes.split_last()?;
    let long = |axis: Axis| scope.extents[axis].generous() >= SHORTEST_SIDE;
    let readers = |axis: Axis| {
        let whole = program.loads().filter(|load| axes.iter().all(|&axis| load.varies_along(axis)));
        whole.filter(|load| load.index.stride(axis).is_one()).count()
    };
    let read = others.iter().copied().filter(|&axis| long(axis)).max_by_key(|&axis| readers(axis))?;
    (long(written) && readers(read) >= readers(written).max(1)).then_some(read)
}

pub(super) fn kernels(scope: &Scope, program: &Program, axes: &[Axis], read: Axis) -> Kernels<BlockPerTile> {
    let (others, columns) = axes.split_at(axes.len() - 1);
    let rows: Vec<_> = others.iter().copied().filter(|&axis| axis != read).chain([read]).collect();
    let run = best_run(scope, program, columns);
    let across = if run.length == 1 { 8 } else { 4 };
    let (down, width) = (THREADS / across, across * run.length);
    let (row_count, column_count) = (scope.extent(&rows), scope.extent(columns));

    let mut out = Writer::new(scope);
    out.line("DEVICE void run() const {");
    emit!(out, "const i64 rows = {}, columns = {};", out.dim(&row_count), out.dim(&column_count));
    emit!(out, "const u32 patches = (columns + {width} - 1) / {width};");
    emit!(
        out,
        "const {} row = i64(blockIdx.x / patches) * {down} + threadIdx.y;",
        scope.position_type(&rows)
    );
    let first = format!("i64(blockIdx.x % patches) * {width}");
    emit!(out, "const {} column = {first} + threadIdx.x * {};", scope.position_type(columns), run.length);
    out.line("if (row >= rows || column >= columns) return;");
    Printer::new(program, &[role("row", &rows), role("column", columns)], run).all(&mut out);
    out.line("}");
    let (name, headers) = ("pointwise", &["fold.cuh", "index.cuh"]);
    let source =
        out.finish(Entry { name, headers, call: "step.run()", launch_bounds: (THREADS, 1), shared_bytes: 0 });

    let (extents, reason) =
        ([row_count, column_count], format!("runs of {}, transposed in patches", run.length));
    let geometry = BlockPerTile { extents, tile: [down, width], threads: [across, down], reason };
    Kernels { sources: vec![source], limits: Vec::new(), geometry }
}

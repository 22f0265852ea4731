//! Loops without columns: pointwise work, copies, gathers and scatters. A thread takes one run.

use einfuse_plan::{Dim, Loop};

use super::index::{Run, ordered_by, role};
use super::launch::{BlockPerTile, Kernels};
use super::program::{Printer, best_run, best_run_length};
use super::transpose;
use super::writer::{Entry, Scope, Writer, emit};

const THREADS: usize = 256;

pub(super) fn kernels(scope: &Scope, kernel: &Loop) -> Kernels<BlockPerTile> {
    let program = &kernel.program;
    let scatters = program.stores.iter().any(|store| !store.lookups.is_empty());
    let name = if scatters { "scatter" } else { "pointwise" };
    let axes = match program.stores.first() {
        Some(store) if !scatters => ordered_by(&kernel.rows, &store.index),
        _ => kernel.rows.clone(),
    };
    if let Some(read) = transpose::read_axis(scope, program, &axes).filter(|_| !scatters) {
        return transpose::kernels(scope, program, &axes, read);
    }
    let run = match axes[..] {
        // Only the last run of a single axis can be cut short, so its extent need not divide.
        [axis] => Run::new(axis, best_run_length(scope, program, axis)),
        _ => best_run(scope, program, &axes),
    };
    let (points, length, position) = (scope.extent(&axes), run.length, scope.position_type(&axes));

    let mut out = Writer::new(scope);
    let mut function = |name: &str, run: Run| {
        emit!(out, "DEVICE void {name}({position} point) const {{");
        Printer::new(program, &[role("point", &axes)], run).all(&mut out);
        out.line("}");
    };
    let ragged = !points.is_multiple_of(length as i64);
    function("whole_run", run);
    if ragged {
        function("one_point", Run::SINGLE);
    }
    out.line("DEVICE void run() const {");
    emit!(out, "const {position} points = {};", out.dim(&points));
    emit!(out, "{position} point = ({position}(blockIdx.x) * {THREADS} + threadIdx.x) * {length};");
    emit!(out, "if (point + {length} <= points) whole_run(point);");
    if ragged {
        out.line("else ROLLED for (; point < points; ++point) one_point(point);");
    }
    out.line("}");
    let headers = &["fold.cuh", "index.cuh"];
    let source =
        out.finish(Entry { name, headers, call: "step.run()", launch_bounds: (THREADS, 1), shared_bytes: 0 });

    let (extents, tile) = ([Dim::ONE, points], [1, THREADS * length]);
    let geometry = BlockPerTile { extents, tile, threads: [THREADS, 1], reason: format!("runs of {length}") };
    Kernels { sources: vec![source], limits: Vec::new(), geometry }
}

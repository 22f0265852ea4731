//! Running folds.

use einfuse_plan::Scan;

use super::scalar::{constant, fold};
use super::writer::{Entry, Scope, Writer, emit};
use super::{Kernels, Launch, Schedule, power_of_two};

const MOST_THREADS: usize = 1024;

pub(super) fn kernels(scope: &Scope, kernel: &Scan) -> Kernels {
    let (rows, columns) = (scope.extents[0].clone(), scope.extents[1].clone());
    let dtype = scope.dtype(kernel.output).computed();
    let identity = constant(kernel.reduction.identity(dtype), dtype);

    let mut out = Writer::new(scope);
    let arguments =
        [out.source(kernel.input), out.target(kernel.output), out.dim(&columns), identity].join(", ");
    emit!(out, "DEVICE void run() const {{ scan_row({arguments}, {}); }}", fold(kernel.reduction));
    let launch_bounds = (MOST_THREADS, 1);
    let source = out.finish(Entry {
        name: "scan",
        headers: &["scan.cuh"],
        call: "step.run()",
        launch_bounds,
        shared_bytes: 0,
    });

    let schedule = move |sizes: &_| {
        let threads = power_of_two(columns.eval(sizes), 32, MOST_THREADS) as u32;
        let launch = Launch { source: 0, blocks: rows.eval(sizes), threads: [threads, 1] };
        Schedule::single("scan", format!("{threads} threads to a row"), launch)
    };
    Kernels { sources: vec![source], limits: Vec::new(), schedule: Box::new(schedule) }
}

//! Running folds.

use einfuse_plan::{Dim, Scan, Sizes};

use super::launch::{Grid, Kernels, Launches, power_of_two};
use super::scalar::{constant, fold};
use super::writer::{Entry, Scope, Writer, emit};

const MOST_THREADS: usize = 1024;

pub(super) fn kernels(scope: &Scope, kernel: &Scan) -> Kernels<Geometry> {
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
    Kernels { sources: vec![source], limits: Vec::new(), geometry: Geometry { rows, columns } }
}

pub(super) struct Geometry {
    rows: Dim,
    columns: Dim,
}

impl Geometry {
    pub fn launches(&self, sizes: &Sizes) -> Launches {
        let threads = power_of_two(self.columns.eval(sizes), 32, MOST_THREADS);
        Launches::of([Grid::new(
            0,
            self.rows.eval(sizes),
            [threads, 1],
            format!("{threads} threads to a row"),
        )])
    }
}

//! Running folds.

use einfuse_plan::{BufferId, Dim, Scan, Sizes};

use crate::generate::launch::{Grid, Kernels, Launches, power_of_two};
use crate::generate::scalar::{constant, fold};
use crate::generate::writer::{Entry, Scope, Writer, emit};

const MOST_THREADS: usize = 1024;

pub(super) fn kernels(scope: &Scope, kernel: &Scan, input: BufferId, output: BufferId) -> Kernels<Geometry> {
    let (rows, columns) = (scope.extents[0].clone(), scope.extents[1].clone());
    let dtype = scope.dtype(output).computed();
    let identity = constant(kernel.reduction.identity(dtype), dtype);

    let mut out = Writer::new(scope);
    let arguments = [out.source(input), out.target(output), out.dim(&columns), identity].join(", ");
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

pub(in crate::generate) struct Geometry {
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

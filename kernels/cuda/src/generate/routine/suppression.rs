//! Non-maximum suppression: a sort of each class's scores, and then `suppression.cuh`.

use einfuse_plan::{Buffer, BufferId, DType, Dim, Place, Sizes, Sort, Suppression};

use super::sort;
use crate::generate::launch::{Grid, Kernels, Launches};
use crate::generate::writer::{Entry, Scope, Writer, emit};

/// As in `suppression.cuh`.
const THREADS: usize = 256;

pub(super) fn kernels(
    scope: &mut Scope,
    Suppression { images, classes, boxes, capacity }: &Suppression,
    inputs: &[BufferId],
    output: BufferId,
) -> Kernels<Geometry> {
    let rows = images * classes;
    let buffer = Buffer { name: "order".into(), dtype: DType::I64, len: &rows * boxes, place: Place::Arena };
    let order = scope.add(buffer.clone());
    let by_score =
        Sort { rows: rows.clone(), columns: boxes.clone(), count: boxes.clone(), is_descending: true };
    let Kernels { mut sources, limits, geometry: sort } = sort::kernels(scope, &by_score, inputs[0], order);

    let mut out = Writer::new(scope);
    let mut arguments: Vec<String> = inputs.iter().chain([&order]).map(|&id| out.source(id)).collect();
    arguments.push(out.target(output));
    arguments.extend([classes, boxes, capacity].map(|length| out.dim(length)));
    emit!(out, "DEVICE void run() const {{ suppress_class({}); }}", arguments.join(", "));
    let (name, headers, call) = ("suppression", &["suppression.cuh"], "step.run()");
    sources.push(out.finish(Entry { name, headers, call, launch_bounds: (THREADS, 1), shared_bytes: 0 }));
    let geometry = Geometry { sort, order: (order, buffer), source: sources.len() - 1, rows };
    Kernels { sources, limits, geometry }
}

pub(in crate::generate) struct Geometry {
    sort: sort::Geometry,
    /// The temporary that the sort fills.
    order: (BufferId, Buffer),
    source: usize,
    rows: Dim,
}

impl Geometry {
    pub fn launches(&self, sizes: &Sizes) -> Launches {
        let mut launches = self.sort.launches(sizes);
        let reason = "a block takes each class's boxes, best first".into();
        launches.grids.push(Grid::new(self.source, self.rows.eval(sizes), [THREADS, 1], reason));
        launches.temporaries.push((self.order.0, self.order.1.bytes(sizes)));
        launches
    }
}

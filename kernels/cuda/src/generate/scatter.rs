//! Scatters whose colliding updates land in order, as the CPU's do: `scatter.cuh`.

use einfuse_plan::{Dim, Hardware, Loop, Sizes, Store};

use super::index::{Run, common_factor, role};
use super::launch::{Grid, Kernels, Launches, tiles};
use super::program::{Access, Printer};
use super::writer::{Entry, Scope, Writer, emit};
use crate::source::KernelSource;

const THREADS: usize = 128;
const LONGEST_PIECE: usize = 256;
/// Each warp reads every position, so there are only enough of them to hide the latency of their stores.
const BLOCKS_PER_MULTIPROCESSOR: i64 = 4;
const PIECES_PER_BLOCK: usize = 64;

/// Whether a loop is a scatter that needs these kernels. Single bytes have no atomic to fold them with.
pub(super) fn suits(scope: &Scope, kernel: &Loop, is_deterministic: bool) -> bool {
    kernel.program.stores.iter().any(|store| {
        let folds_bytes = store.combine.is_some() && scope.dtype(store.buffer).size() == 1;
        !store.lookups.is_empty() && (is_deterministic || folds_bytes)
    })
}

/// A launch for each store.
pub(super) fn kernels(scope: &Scope, kernel: &Loop) -> Kernels<Geometry> {
    let (stores, points) = (&kernel.program.stores, scope.extent(&kernel.rows));
    let lengths: Vec<usize> = stores.iter().map(|store| piece_length(scope, kernel, store)).collect();
    let sources = stores.iter().zip(&lengths).map(|(store, &length)| source(scope, kernel, store, length));
    Kernels { sources: sources.collect(), limits: Vec::new(), geometry: Geometry { points, lengths } }
}

pub(super) struct Geometry {
    points: Dim,
    /// The length of each store's pieces.
    lengths: Vec<usize>,
}

impl Geometry {
    pub fn launches(&self, sizes: &Sizes, hardware: &Hardware) -> Launches {
        Launches::of(self.lengths.iter().enumerate().map(|(source, length)| {
            let blocks = tiles(self.points.eval(sizes), length * PIECES_PER_BLOCK);
            let reason = format!("pieces of {length}, each stored by the warp that owns its addresses");
            Grid::new(
                source,
                blocks.min(BLOCKS_PER_MULTIPROCESSOR * hardware.processors),
                [THREADS, 1],
                reason,
            )
        }))
    }
}

/// How many neighbouring points go to one aligned run of addresses, whatever the sizes and positions.
fn piece_length(scope: &Scope, kernel: &Loop, store: &Store) -> usize {
    let Some(&axis) = kernel.rows.last() else { return 1 };
    let varies = kernel.program.varies_along(&[axis]);
    if store.lookups.iter().any(|lookup| varies[lookup.position]) {
        return 1;
    }
    common_factor(Access::of_store(store).width(axis, LONGEST_PIECE), [&scope.extents[axis]])
}

fn source(scope: &Scope, kernel: &Loop, store: &Store, length: usize) -> KernelSource {
    let (mut out, position) = (Writer::new(scope), scope.position_type(&kernel.rows));
    let points = scope.extent(&kernel.rows);
    emit!(out, "static constexpr int PIECE = {length};");
    emit!(out, "DEVICE i64 pieces() const {{ return {} / PIECE; }}", out.dim(&points));

    // NVRTC drops the values that a function does not use.
    let printer = Printer::new(&kernel.program, &[role("point", &kernel.rows)], Run::SINGLE);
    emit!(out, "DEVICE i64 address({position} point) const {{");
    printer.values(&mut out);
    printer.return_address(&mut out, store);
    out.line("}");
    emit!(out, "DEVICE void update({position} point) const {{");
    printer.values(&mut out);
    printer.store(&mut out, store);
    out.line("}");

    let (name, headers, call) = ("ordered_scatter", &["scatter.cuh"], "scatter_in_order(step)");
    out.finish(Entry { name, headers, call, launch_bounds: (THREADS, 1), shared_bytes: 0 })
}

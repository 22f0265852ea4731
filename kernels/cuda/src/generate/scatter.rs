//! Scatters whose colliding updates land in order, as the CPU's do: `kernels/scatter.cuh`.

use einfuse_plan::{Loop, Sizes, Store};

use super::index::{Run, common_factor, role};
use super::program::{Access, Printer};
use super::writer::{Entry, Scope, Writer, emit};
use super::{Hardware, Kernels, Launch, Schedule, Source, tiles};
use crate::call::Implementation;

const NAME: &str = "ordered_scatter";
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
pub(super) fn kernels(scope: &Scope, kernel: &Loop, hardware: &Hardware) -> Kernels {
    let (stores, points) = (&kernel.program.stores, scope.extent(&kernel.rows));
    let lengths: Vec<usize> = stores.iter().map(|store| piece_length(scope, kernel, store)).collect();
    let sources = stores.iter().zip(&lengths).map(|(store, &length)| source(scope, kernel, store, length));
    let (sources, most_blocks) = (sources.collect(), BLOCKS_PER_MULTIPROCESSOR * hardware.multiprocessors);
    let schedule = move |sizes: &Sizes| {
        let launch = |(source, length): (usize, &usize)| {
            let blocks = tiles(points.eval(sizes), length * PIECES_PER_BLOCK).min(most_blocks);
            Launch { source, blocks, threads: [THREADS as u32, 1] }
        };
        let reason = format!("pieces of {}, each stored by the warp that owns its addresses", lengths[0]);
        Schedule {
            implementation: Implementation { name: NAME, reason },
            launches: lengths.iter().enumerate().map(launch).collect(),
            workspace_bytes: 0,
            splits: 1,
        }
    };
    Kernels { sources, limits: Vec::new(), schedule: Box::new(schedule) }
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

fn source(scope: &Scope, kernel: &Loop, store: &Store, length: usize) -> Source {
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

    let (headers, call) = (&["scatter.cuh"], "scatter_in_order(step)");
    out.finish(Entry { name: NAME, headers, call, launch_bounds: (THREADS, 1), shared_bytes: 0 })
}

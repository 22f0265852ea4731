//! Running folds, and compaction, which is a running count: `scan.cuh`.

use einfuse_plan::{BufferId, DType, Dim, Hardware, Reduction, Scan, Sizes};

use crate::generate::launch::{Grid, Kernels, Launches, Limit, power_of_two, tiles};
use crate::generate::scalar::{constant, fold, stored_type};
use crate::generate::writer::{Entry, Scope, Writer, emit};

const MOST_THREADS: usize = 1024;
/// A shorter share of a row would not repay the second launch.
const LEAST_SHARE: i64 = 4096;

pub(super) fn kernels(scope: &Scope, scan: &Scan, input: BufferId, output: BufferId) -> Kernels<Geometry> {
    running(scope, "scan", scan, input, scope.dtype(output), |out| {
        format!("{}[at] = convert<{}>(total)", out.target(output), stored_type(scope.dtype(output)))
    })
}

pub(super) fn compaction(scope: &Scope, flags: &Dim, input: BufferId, output: BufferId) -> Kernels<Geometry> {
    let count = Scan { reduction: Reduction::Sum, rows: Dim::ONE, columns: flags.clone() };
    let kernels = running(scope, "compaction", &count, input, DType::I32, |out| {
        format!("compact_flag({}, columns(), at, read(at), total)", out.target(output))
    });
    Kernels { limits: vec![Limit { what: "flags", count: flags.clone() }], ..kernels }
}

/// `write` gives the statement that uses the running `total` at the element `at`.
fn running(
    scope: &Scope,
    name: &'static str,
    scan: &Scan,
    input: BufferId,
    total: DType,
    write: impl Fn(&mut Writer) -> String,
) -> Kernels<Geometry> {
    let reader = || {
        let (mut out, element) = (Writer::new(scope), scope.dtype(input).computed());
        out.take_splits();
        emit!(out, "using Total = {total};");
        emit!(out, "using Fold = decltype({});", fold(scan.reduction));
        emit!(
            out,
            "DEVICE Total identity() const {{ return {}; }}",
            constant(scan.reduction.identity(total), total)
        );
        emit!(out, "DEVICE i64 columns() const {{ return {}; }}", out.dim(&scan.columns));
        emit!(
            out,
            "DEVICE Total read(i64 at) const {{ return convert<{element}>({}[at]); }}",
            out.source(input)
        );
        out
    };
    let entry = |name, call| Entry {
        name,
        headers: &["scan.cuh"],
        call,
        launch_bounds: (MOST_THREADS, 1),
        shared_bytes: 0,
    };

    let mut out = reader();
    emit!(out, "DEVICE void write(i64 at, Total total) const {{ {}; }}", write(&mut out));
    let mut sources = vec![out.finish(entry(name, "scan_share(step)"))];
    if scan.columns.as_const().is_none_or(|columns| columns >= 2 * LEAST_SHARE) {
        sources.push(reader().finish(entry("share_totals", "fold_share(step)")));
    }
    let geometry = Geometry { scan: scan.clone(), sizes: [scope.dtype(input).size(), total.size()] };
    Kernels { sources, limits: Vec::new(), geometry }
}

pub(in crate::generate) struct Geometry {
    scan: Scan,
    /// The bytes of an element, and of a total.
    sizes: [usize; 2],
}

impl Geometry {
    pub fn launches(&self, sizes: &Sizes, hardware: &Hardware) -> Launches {
        let (rows, columns) = (self.scan.rows.eval(sizes), self.scan.columns.eval(sizes));
        let threads = power_of_two(columns, 32, MOST_THREADS);
        let wanted =
            if rows < hardware.processors { tiles(2 * hardware.processors, rows as usize) } else { 1 };
        let splits = wanted.min(columns / LEAST_SHARE).clamp(1, threads as i64);
        if splits == 1 {
            return Launches::of([Grid::new(0, rows, [threads, 1], format!("{threads} threads to a row"))]);
        }
        let (blocks, [element, total]) = (rows * splits, self.sizes);
        let totals = Grid {
            helper_bytes: Some(((rows * columns) as u64).saturating_mul(element as u64)),
            ..Grid::new(1, blocks, [threads, 1], "the total of each block's share of its row".into())
        };
        let main = Grid::new(0, blocks, [threads, 1], format!("{splits} blocks to a row"));
        Launches { splits, partial_bytes: blocks as usize * total, ..Launches::of([totals, main]) }
    }
}

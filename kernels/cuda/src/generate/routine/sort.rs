//! Sorting and top-k: `sort.cuh`.

use einfuse_plan::{BufferId, Sizes, Sort};

use crate::generate::launch::{Grid, Kernels, Launches, Limit, power_of_two, tiles};
use crate::generate::scalar::stored_type;
use crate::generate::writer::{Entry, Scope, Writer, emit};

/// Both are as in `sort.cuh`.
const TILE: usize = 1024;
const MERGED_RUNS: usize = 8;
/// The threads in a block that merges, or that sorts several short rows.
const THREADS: usize = 256;

pub(super) fn kernels(scope: &Scope, sort: &Sort, input: BufferId, output: BufferId) -> Kernels<Geometry> {
    let source = |name, threads, work: &dyn Fn(&mut Writer) -> String| {
        let mut out = Writer::new(scope);
        out.take_workspace();
        let [rows, columns, count] = [&sort.rows, &sort.columns, &sort.count].map(|length| out.dim(length));
        let (element, positions) = (stored_type(scope.dtype(input)), out.target(output));
        out.line("DEVICE void run() const {");
        emit!(
            out,
            "const SortedRows<{element}> rows{{{rows}, u32({columns}), u32({count}), {positions}, workspace}};"
        );
        emit!(out, "rows.{};", work(&mut out));
        out.line("}");
        let (headers, call) = (&["sort.cuh"], "step.run()");
        out.finish(Entry { name, headers, call, launch_bounds: (threads, 1), shared_bytes: 0 })
    };
    let mut sources = vec![source("sort", TILE, &|out| {
        format!("sort_tile({}, {})", out.source(input), sort.is_descending)
    })];
    if sort.columns.as_const().is_none_or(|columns| columns > TILE as i64) {
        sources.push(source("merge", THREADS, &|out| {
            out.take_argument("round");
            "merge_runs(round)".into()
        }));
    }
    let limits = vec![Limit { what: "elements in a sorted row", count: sort.columns.clone() }];
    let item_bytes = 2 * scope.dtype(input).size().max(4);
    Kernels { sources, limits, geometry: Geometry { sort: sort.clone(), item_bytes } }
}

pub(in crate::generate) struct Geometry {
    sort: Sort,
    item_bytes: usize,
}

impl Geometry {
    pub fn launches(&self, sizes: &Sizes) -> Launches {
        let Sort { rows, columns, count, .. } = &self.sort;
        let [rows, columns, count] = [rows, columns, count].map(|length| length.eval(sizes));
        let width = power_of_two(columns, 1, TILE);
        let (height, spans) = (THREADS.div_ceil(width), tiles(columns, TILE));
        let reason = format!("a bitonic network sorts {width} elements at a time");
        let mut grids =
            vec![Grid::new(0, tiles(rows, height).saturating_mul(spans), [width, height], reason)];

        let bytes = |items: i64| (rows as usize).saturating_mul(items as usize * self.item_bytes);
        let spans_of_rounds = std::iter::successors(Some(TILE), |span| Some(span * MERGED_RUNS));
        for (round, span) in (0..).zip(spans_of_rounds.take_while(|&span| (span as i64) < columns)) {
            let (runs, longest) = (tiles(columns, span), count.min(span as i64));
            let items = (runs - 1) * longest + longest.min(columns - (runs - 1) * span as i64);
            let reason = format!("merges {runs} runs, up to {MERGED_RUNS} into one");
            grids.push(Grid {
                argument: round,
                helper_bytes: Some(bytes(items).saturating_mul(2) as u64),
                ..Grid::new(1, rows.saturating_mul(tiles(items, THREADS)), [THREADS, 1], reason)
            });
        }
        let halves = (grids.len() - 1).min(2);
        let partial_bytes = bytes(spans * count.min(TILE as i64)).saturating_mul(halves);
        Launches { partial_bytes, ..Launches::of(grids) }
    }
}

//! The generated part of the kernels for a fold's gradients.

use einfuse_plan::{Attention, FoldKind, Operand, Store};

use super::job::{Job, Tile};
use crate::generate::attention::source::{
    constant_slope, names, point_printer, point_roles, skips, write_dropout, write_fold, write_modifier,
    write_point_value, write_row_inputs, write_score, write_spans,
};
use crate::generate::epilogue::Finish;
use crate::generate::index::{Run, role};
use crate::generate::operand::{Tiled, uses_tensor_cores};
use crate::generate::program::Printer;
use crate::generate::scalar::stored_type;
use crate::generate::writer::{Entry, Scope, Writer, emit};
use crate::source::KernelSource;

pub(super) fn gradient(scope: &Scope, job: &Job, tile: &Tile) -> KernelSource {
    let (forward, dtype) = (job.forward, job.forward.math.accumulator());
    let shared_bytes = job.shared_bytes(scope, tile);
    let (queries, keys) = if job.for_keys { (tile.other, tile.own) } else { (tile.own, tile.other) };

    let mut out = Writer::new(scope);
    write_fold(&mut out, forward, job.lists);
    let Tile { warps, depth, width, whole, .. } = *tile;
    emit!(out, "static constexpr int QUERIES = {queries}, KEYS = {keys}, DEPTH = {depth}, WIDTH = {width};");
    emit!(out, "static constexpr int WARPS = {warps}, SHARED_BYTES = {shared_bytes};");
    for (name, value) in [
        ("FOR_KEYS", job.for_keys),
        ("WHOLE", whole),
        ("SKIPS", skips(forward)),
        ("SUMS_DEEP", job.deep.is_some()),
        ("SUMS_WIDE", job.wide.is_some()),
        ("KEEPS_OPERANDS", !job.operands.is_empty()),
        ("IS_SPARSE", forward.fold == FoldKind::Max && forward.key_range.is_some()),
        ("REDUCES", job.reduces()),
        ("HAS_SLOPE", job.deep.is_some() && constant_slope(job.kernel).is_none()),
    ] {
        emit!(out, "static constexpr bool {name} = {value};");
    }
    write_extents(&mut out, job);
    write_operands(&mut out, job);
    write_spans(&mut out, forward);
    write_score(&mut out, forward);
    write_dropout(&mut out, forward);
    write_modifier(&mut out, forward, "slope", &job.kernel.slope, job.kernel.slope.insts.len() - 1);
    write_score_operands(&mut out, job);
    write_reductions(&mut out, job);
    for sum in job.sums() {
        let (finish, name) = (
            Finish::new(scope, &sum.program, sum.roles),
            if sum.is_deep { "DeepFinish" } else { "WideFinish" },
        );
        finish.write_as(&mut out, dtype, name, |printer, out, reg| printer.value(out, reg));
    }
    let name = names(forward)[1 + usize::from(job.for_keys)];
    let (headers, call) = (&["gradient.cuh"], "differentiate_attention(step)");
    out.finish(Entry { name, headers, call, launch_bounds: (32 * warps, 2), shared_bytes })
}

fn write_extents(out: &mut Writer, job: &Job) {
    let Attention { queries, keys, depth, width, band, key_range, .. } = job.forward;
    for (name, role) in [("queries", queries), ("keys", keys), ("depth", depth), ("width", width)] {
        out.extent_function(name, role);
    }
    out.extent_function("sharers", job.sharers);
    let ends = band.iter().flat_map(|band| band.first.iter().chain(&band.last));
    let mut ends = ends.chain(key_range.iter().flat_map(|range| [&range.first.index, &range.last.index]));
    let differ = ends.any(|end| job.sharers.iter().any(|&axis| end.varies_along(axis)));
    out.extent_function("distinct_sharers", if differ { job.sharers } else { &[] });
    let deep = job.deep.map_or("1", |_| "tiles_in(depth(), DEPTH)");
    let wide = job.wide.map_or("1", |_| "tiles_in(width(), WIDTH)");
    emit!(out, "DEVICE int pieces() const {{ return greatest({deep}, {wide}); }}");
}

fn write_operands(out: &mut Writer, job: &Job) {
    let (kernel, Attention { batch, queries, keys, depth, width, q, k, v, math, .. }) =
        (job.kernel, job.forward);
    let [of_queries, of_keys] = if job.for_keys { ["Other", "Own"] } else { ["Own", "Other"] };
    for (side, shape, operand, outer, inner) in [
        (of_queries, "Deep", Some(q), queries, depth),
        (of_queries, "Wide", kernel.output_grad.as_ref(), queries, width),
        (of_keys, "Deep", Some(k), keys, depth),
        (of_keys, "Wide", v.as_ref(), keys, width),
    ] {
        let Some(operand) = operand else {
            emit!(out, "using {side}Wide = {side}Deep;");
            continue;
        };
        let tiled = match uses_tensor_cores(*math) {
            true => Tiled::new(out.scope, operand, [batch, outer, inner], *math),
            false => Tiled::laid(out.scope, operand, [batch, outer, inner], *math, true),
        };
        tiled.write(out, &format!("{side}{shape}"));
    }
    write_row_inputs(out, kernel, job.forward);
}

fn write_score_operands(out: &mut Writer, job: &Job) {
    let (dtype, roles) = (job.forward.math.accumulator(), point_roles(job.forward));
    emit!(
        out,
        "DEVICE void keep_operands(int batch, int query, int key, Pack<{dtype}, 1> product, {dtype} grad) const {{"
    );
    for (slope, Operand { buffer, index, .. }) in job.operands {
        out.line("{");
        let printer = point_printer(job.forward, slope, slope.insts.len() - 1);
        (0..slope.insts.len()).for_each(|reg| write_point_value(out, job.forward, &printer, reg));
        let (slope, stored) = (printer.name(slope.insts.len() - 1), stored_type(out.scope.dtype(*buffer)));
        let (buffer, index) = (out.target(*buffer), out.affine(index, &roles, Run::SINGLE));
        emit!(out, "{buffer}[{index}] = convert<{stored}>(chained<{dtype}>(grad, {slope}));");
        out.line("}");
    }
    out.line("}");
}

/// Adds what `reductions.cuh` asks for.
fn write_reductions(out: &mut Writer, job: &Job) {
    let (forward, program, dtype) = (job.forward, job.reductions, job.forward.math.accumulator());
    let (diagonals, scattered): (Vec<_>, Vec<_>) =
        program.stores.iter().partition(|store| job.is_diagonal(store));
    let (printer, totals) = (Printer::new(program, &point_roles(forward), Run::SINGLE), &program.totals);
    let term = |to: &Store| format!("chained<{dtype}>(grad, {})", printer.name(to.value));
    let terms: Vec<_> = totals.iter().chain(diagonals.iter().copied()).map(term).collect();
    emit!(out, "static constexpr int TOTALS = {}, DIAGONALS = {};", totals.len(), diagonals.len());

    let point = "int batch, int query, int key";
    emit!(
        out,
        "DEVICE Pack<{dtype}, {}> reduce({point}, Pack<{dtype}, 1> product, {dtype} grad) const {{",
        terms.len().max(1)
    );
    (0..program.insts.len()).for_each(|reg| write_point_value(out, forward, &printer, reg));
    for store in scattered {
        emit!(out, "if (const {dtype} term = {}; term != 0) {{", term(store));
        printer.add_atomically(out, store, "term");
        out.line("}");
    }
    emit!(out, "return {{{}}};", terms.join(", "));
    out.line("}");

    emit!(out, "DEVICE void add_to_diagonal(int n, {point}, {dtype} sum) const {{");
    for (n, store) in diagonals.into_iter().enumerate() {
        emit!(out, "if (n == {n}) {{");
        printer.add_atomically(out, store, "sum");
        out.line("}");
    }
    out.line("}");

    let roles = [
        role("batch", &forward.batch),
        role("own", if job.for_keys { &forward.keys } else { &forward.queries }),
    ];
    emit!(
        out,
        "DEVICE void keep_totals(int batch, int own, Pack<{dtype}, {}> totals) const {{",
        totals.len().max(1)
    );
    for (n, to) in totals.iter().enumerate() {
        emit!(
            out,
            "{}[{}] = totals[{n}];",
            out.target(to.buffer),
            out.affine(&to.index, &roles, Run::SINGLE)
        );
    }
    out.line("}");
}

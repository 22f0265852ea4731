//! The generated part of the kernels for attention's gradients.

use einfuse_plan::{Attention, Operand};

use super::job::{Job, Tile};
use crate::generate::attention::source::{
    constant_slope, point_roles, skips, write_dropout, write_modifier, write_row_inputs, write_score,
    write_softmax, write_spans,
};
use crate::generate::epilogue::Finish;
use crate::generate::index::Run;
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
    write_softmax(&mut out, forward);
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
    for sum in job.sums() {
        let (finish, name) = (
            Finish::new(scope, &sum.program, sum.roles),
            if sum.is_deep { "DeepFinish" } else { "WideFinish" },
        );
        finish.write_as(&mut out, dtype, name, |printer, out, reg| printer.value(out, reg));
    }
    let name = if job.for_keys { "flash_attention_dkv" } else { "flash_attention_dq" };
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
        (of_queries, "Deep", q, queries, depth),
        (of_queries, "Wide", kernel.output_grad.as_ref().unwrap(), queries, width),
        (of_keys, "Deep", k, keys, depth),
        (of_keys, "Wide", v.as_ref().unwrap(), keys, width),
    ] {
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
        let printer = Printer::new(slope, &roles, Run::SINGLE);
        printer.all(out);
        let (slope, stored) = (printer.name(slope.insts.len() - 1), stored_type(out.scope.dtype(*buffer)));
        let (buffer, index) = (out.target(*buffer), out.affine(index, &roles, Run::SINGLE));
        emit!(out, "{buffer}[{index}] = convert<{stored}>(chained<{dtype}>(grad, {slope}));");
        out.line("}");
    }
    out.line("}");
}

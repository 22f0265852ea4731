//! The generated part of the attention kernels.

use einfuse_plan::{Affine, Attention, AttentionGrad, Op, Operand, Program, Reg, Scalar};

use super::tile::Tile;
use crate::generate::epilogue::Finish;
use crate::generate::index::{Role, Run, role};
use crate::generate::operand::{Tiled, uses_tensor_cores, write_math};
use crate::generate::program::Printer;
use crate::generate::scalar::constant;
use crate::generate::writer::{Entry, Scope, Writer, emit};
use crate::source::KernelSource;

pub(super) fn flash(scope: &Scope, kernel: &Attention, tile: &Tile) -> KernelSource {
    let Attention { batch, queries, keys, depth, width, math, .. } = kernel;
    let finish = Finish::new(scope, &kernel.epilogue, [batch, queries, width]);
    let shared_bytes = tile.shared_bytes(*math, &finish);
    let (skips, Tile { warps, splits, .. }) = (skips(kernel), *tile);

    let mut out = Writer::new(scope);
    write_softmax(&mut out, kernel);
    out.extent_function("queries", queries);
    out.extent_function("width", width);
    write_statistics(&mut out, kernel);
    finish.write(&mut out, math.accumulator());
    emit!(out, "static constexpr int QUERIES = {}, KEYS = {}, WARPS = {warps};", tile.queries, tile.keys);
    emit!(
        out,
        "static constexpr int DEPTH = {}, WIDTH = {}, SHARED_BYTES = {shared_bytes};",
        tile.depth,
        tile.width
    );
    emit!(
        out,
        "static constexpr bool WHOLE_DEPTH = {}, SPLITS = {splits}, SKIPS = {skips};",
        tile.whole_depth
    );
    if splits {
        out.take_splits();
        out.take_counters();
    }
    out.extent_function("keys", keys);
    out.extent_function("depth", depth);
    let q = match uses_tensor_cores(*math) {
        true => Tiled::new(scope, &kernel.q, [batch, queries, depth], *math),
        false => Tiled::laid(scope, &kernel.q, [batch, queries, depth], *math, true),
    };
    q.write(&mut out, "Q");
    Tiled::new(scope, &kernel.k, [batch, keys, depth], *math).write(&mut out, "K");
    Tiled::new(scope, kernel.v.as_ref().unwrap(), [batch, width, keys], *math).write(&mut out, "V");
    write_spans(&mut out, kernel);
    write_score(&mut out, kernel);
    write_dropout(&mut out, kernel);
    let (name, headers, launch_bounds) = ("flash_attention", &["attention.cuh"], (32 * warps, 2));
    out.finish(Entry { name, headers, call: "attend(step)", launch_bounds, shared_bytes })
}

/// Whether a mask lets blocks skip tiles.
pub fn skips(kernel: &Attention) -> bool {
    kernel.band.is_some() || kernel.key_range.is_some()
}

/// The derivative of the score, if it is a finite constant.
pub fn constant_slope(kernel: &AttentionGrad) -> Option<Scalar> {
    match kernel.slope.insts.last()?.op {
        Op::Const(slope) => Some(slope).filter(|slope| slope.to_f64().is_finite()),
        _ => None,
    }
}

/// Adds the functions that read a query's statistics in the backward pass.
pub fn write_row_inputs(out: &mut Writer, kernel: &AttentionGrad, forward: &Attention) {
    let sum = forward.math.accumulator();
    for (name, from) in [("max", &kernel.row_max), ("log_sum", &kernel.row_log_sum), ("dot", &kernel.row_dot)]
    {
        let Some(from) = from else { continue };
        let (buffer, index) =
            (out.source(from.buffer), out.affine(&from.index, &row_roles(forward), Run::SINGLE));
        emit!(out, "DEVICE {sum} row_{name}(int batch, int query) const {{ return {buffer}[{index}]; }}");
    }
}

/// Adds what the kernels need to know of the softmax, besides its scores.
pub fn write_softmax(out: &mut Writer, kernel: &Attention) {
    let sum = kernel.math.accumulator();
    write_math(out, kernel.math);
    emit!(out, "static constexpr auto CLEARED = ClearedRows::{:?};", kernel.cleared);
    emit!(
        out,
        "DEVICE {sum} scale() const {{ return {}; }}",
        constant(Scalar::Float(kernel.softmax_input().1), sum)
    );
}

pub fn row_roles(kernel: &Attention) -> [Role<'_>; 2] {
    [role("batch", &kernel.batch), role("query", &kernel.queries)]
}

pub fn write_statistics(out: &mut Writer, kernel: &Attention) {
    let sum = kernel.math.accumulator();
    emit!(out, "DEVICE void keep_statistics(int batch, int query, {sum} max, {sum} log_sum) const {{");
    for (to, value) in [(&kernel.row_max, "max"), (&kernel.row_log_sum, "log_sum")] {
        if let Some(to) = to {
            emit!(
                out,
                "{}[{}] = {value};",
                out.target(to.buffer),
                out.affine(&to.index, &row_roles(kernel), Run::SINGLE)
            );
        }
    }
    out.line("}");
}

pub fn write_spans(out: &mut Writer, kernel: &Attention) {
    let roles = row_roles(kernel);
    let (first, last) =
        kernel.band.as_ref().map_or((None, None), |band| (band.first.as_ref(), band.last.as_ref()));
    let mut end = |end: Option<&Affine>, open: &str| {
        end.map_or(open.into(), |end| out.affine(end, &roles, Run::SINGLE))
    };
    let ends = [end(first, "0"), end(last, "keys() - 1")].join(", ");
    emit!(out, "DEVICE Span band(int batch, int query) const {{ return Span::of({ends}, keys()); }}");

    let mut needed = "band(batch, query)".to_owned();
    if let Some(range) = &kernel.key_range {
        let mut read = |end: &Operand| {
            format!("{}[{}]", out.source(end.buffer), out.affine(&end.index, &roles, Run::SINGLE))
        };
        needed = format!("Intersect()({needed}, Span{{{}, {} + 1}})", read(&range.first), read(&range.last));
    }
    emit!(out, "DEVICE Span needed(int batch, int query) const {{ return {needed}; }}");
}

pub fn point_roles(kernel: &Attention) -> [Role<'_>; 3] {
    let [batch, query] = row_roles(kernel);
    [batch, query, role("key", &kernel.keys)]
}

pub fn write_score(out: &mut Writer, kernel: &Attention) {
    write_modifier(out, kernel, "score", &kernel.score, kernel.softmax_input().0);
}

pub fn write_dropout(out: &mut Writer, kernel: &Attention) {
    let sum = kernel.math.accumulator();
    match &kernel.dropout {
        Some(dropout) => write_modifier(out, kernel, "dropout", dropout, dropout.insts.len() - 1),
        None => emit!(out, "DEVICE {sum} dropout(int batch, int query, int key) const {{ return 1; }}"),
    }
}

/// Adds a function that gives one value of a program at a batch, query and key.
pub fn write_modifier(out: &mut Writer, kernel: &Attention, name: &str, program: &Program, value: Reg) {
    let sum = kernel.math.accumulator();
    emit!(out, "DEVICE {sum} {name}(int batch, int query, int key, Pack<{sum}, 1> product = {{}}) const {{");
    let printer = Printer::new(program, &point_roles(kernel), Run::SINGLE);
    (0..=value).for_each(|reg| printer.value(out, reg));
    emit!(out, "return {};", printer.name(value));
    out.line("}");
}

//! The generated part of the kernels for streamed folds.

use einfuse_plan::{Affine, Attention, AttentionGrad, FoldKind, Func, Op, Operand, Program, Reg, Scalar};

use super::tile::Tile;
use super::visible::TileLists;
use crate::generate::epilogue::Finish;
use crate::generate::index::{Role, Run, role};
use crate::generate::operand::{Tiled, uses_tensor_cores, write_math};
use crate::generate::program::Printer;
use crate::generate::scalar::constant;
use crate::generate::slack::Slack;
use crate::generate::writer::{Entry, Scope, Writer, emit};
use crate::source::KernelSource;

pub(super) fn flash(
    scope: &Scope,
    kernel: &Attention,
    tile: &Tile,
    lists: Option<&TileLists>,
) -> KernelSource {
    let Attention { batch, queries, keys, depth, width, math, .. } = kernel;
    let finish = Finish::new(scope, &kernel.epilogue, [batch, queries, width]);
    let shared_bytes = tile.shared_bytes(kernel, &finish);
    let (skips, Tile { warps, splits, .. }) = (skips(kernel), *tile);

    let mut out = Writer::new(scope);
    write_fold(&mut out, kernel, lists);
    out.extent_function("queries", queries);
    out.extent_function("width", width);
    write_row_results(&mut out, kernel);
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
    match &kernel.v {
        Some(v) => Tiled::new(scope, v, [batch, width, keys], *math).write(&mut out, "V"),
        None => out.line("using V = K;"),
    }
    write_spans(&mut out, kernel);
    write_score(&mut out, kernel);
    write_dropout(&mut out, kernel);
    let (name, headers, launch_bounds) = (names(kernel)[0], &["attention.cuh"], (32 * warps, 2));
    out.finish(Entry { name, headers, call: "attend(step)", launch_bounds, shared_bytes })
}

/// The names of the forward kernel, and of those for the gradients of the queries and the keys.
pub fn names(kernel: &Attention) -> [&'static str; 3] {
    match kernel.is_softmax_attention() {
        true => ["flash_attention", "flash_attention_dq", "flash_attention_dkv"],
        false => ["flash_fold", "flash_fold_dq", "flash_fold_dkv"],
    }
}

/// Whether a mask lets blocks skip tiles.
pub fn skips(kernel: &Attention) -> bool {
    kernel.band.is_some() || kernel.key_range.is_some() || kernel.visible.is_some()
}

/// How many terms of each score stay in registers until a softmax has its weights.
pub fn waiting_terms(kernel: &Attention) -> usize {
    kernel.row_sums.iter().filter(|sum| sum.is_weighted && kernel.fold == FoldKind::Softmax).count()
}

/// The score as a value of its program, and a factor that only a softmax can apply for nothing.
pub fn scaled_score(kernel: &Attention) -> (Reg, f64) {
    if kernel.fold == FoldKind::Softmax {
        kernel.softmax_input()
    } else {
        (kernel.score.insts.len() - 1, 1.0)
    }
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
        let value = from.as_ref().map_or("0".into(), |from| {
            format!(
                "{}[{}]",
                out.source(from.buffer),
                out.affine(&from.index, &row_roles(forward), Run::SINGLE)
            )
        });
        emit!(out, "DEVICE {sum} row_{name}(int batch, int query) const {{ return {value}; }}");
    }
}

/// Adds what the kernels need to know of the fold, besides its scores.
pub fn write_fold(out: &mut Writer, kernel: &Attention, lists: Option<&TileLists>) {
    let sum = kernel.math.accumulator();
    write_math(out, kernel.math);
    emit!(out, "using Fold = {:?}Fold<{sum}>;", kernel.fold);
    emit!(out, "static constexpr bool VALUES = {}, LISTED = {};", kernel.v.is_some(), lists.is_some());
    emit!(out, "static constexpr auto CLEARED = ClearedRows::{:?};", kernel.cleared);
    let scale = constant(Scalar::Float(scaled_score(kernel).1), sum);
    emit!(out, "DEVICE {sum} scale() const {{ return {scale}; }}");
    if let Some(lists) = lists {
        lists.write_reader(out, kernel);
    }
}

pub fn row_roles(kernel: &Attention) -> [Role<'_>; 2] {
    [role("batch", &kernel.batch), role("query", &kernel.queries)]
}

/// Adds the terms of the row sums, and the function that stores all of a row's results.
pub fn write_row_results(out: &mut Writer, kernel: &Attention) {
    let (sum, sums) = (kernel.math.accumulator(), &kernel.row_sums);
    let (pack, mut weighted) = (format!("Pack<{sum}, {}>", sums.len().max(1)), "false".to_owned());
    for (n, row_sum) in sums.iter().enumerate() {
        write_modifier(out, kernel, &format!("term{n}"), &row_sum.term, row_sum.term.insts.len() - 1);
        weighted.extend(row_sum.is_weighted.then(|| format!(" || n == {n}")));
    }
    emit!(out, "static constexpr bool FINDS_WINNER = {};", kernel.row_argmax.is_some());
    emit!(out, "static constexpr int SUMS = {};", sums.len());
    emit!(out, "static constexpr bool is_weighted(int n) {{ return {weighted}; }}");
    let terms: Vec<_> = (0..sums.len()).map(|n| format!("term{n}(batch, query, key, product)")).collect();
    emit!(out, "DEVICE {pack} terms(int batch, int query, int key, Pack<{sum}, 1> product) const {{");
    emit!(out, "return {{{}}};", terms.join(", "));
    out.line("}");

    emit!(
        out,
        "DEVICE void keep_row(int batch, int query, {sum} max, {sum} log_sum, int winner, {pack} sums) const {{"
    );
    let mut keep = |to: &Operand, value: &str| {
        emit!(
            out,
            "{}[{}] = {value};",
            out.target(to.buffer),
            out.affine(&to.index, &row_roles(kernel), Run::SINGLE)
        );
    };
    for (to, value) in
        [(&kernel.row_max, "max"), (&kernel.row_log_sum, "log_sum"), (&kernel.row_argmax, "winner")]
    {
        to.iter().for_each(|to| keep(to, value));
    }
    sums.iter().enumerate().for_each(|(n, sum)| keep(&sum.to, &format!("sums[{n}]")));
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
    write_modifier(out, kernel, "score", &kernel.score, scaled_score(kernel).0);
}

pub fn write_dropout(out: &mut Writer, kernel: &Attention) {
    let sum = kernel.math.accumulator();
    match &kernel.dropout {
        Some(dropout) => write_modifier(out, kernel, "dropout", dropout, dropout.insts.len() - 1),
        None => emit!(out, "DEVICE {sum} dropout(int batch, int query, int key) const {{ return 1; }}"),
    }
}

/// The printer of a program that gives `value` at a batch, query and key.
pub fn point_printer<'a>(kernel: &'a Attention, program: &'a Program, value: Reg) -> Printer<'a> {
    let slack = match (kernel.fold, &kernel.v) {
        _ if !kernel.math.storage().is_half() => Slack::None,
        // Its weights and its slopes are rounded to 16 bits for their products.
        (FoldKind::Sum, Some(_)) => Slack::Rounding,
        (FoldKind::Sum | FoldKind::Softmax, None) => Slack::LastPlaces,
        // A maximum compares its scores, and Hopper has a cheaper `tanh` for those of attention.
        _ => Slack::None,
    };
    let mut printer = Printer::new(program, &point_roles(kernel), Run::SINGLE);
    printer.result = Some((value, slack));
    printer
}

/// Adds one value of such a program. A maximum's gradient finds its scores again by comparing bits, so their products
/// must not be fused with a sum in one kernel and rounded in another.
pub fn write_point_value(out: &mut Writer, kernel: &Attention, printer: &Printer, reg: Reg) {
    let inst = &printer.program.insts[reg];
    match &inst.op {
        Op::Apply(Func::Mul, args) if kernel.fold == FoldKind::Max && inst.dtype.is_float() => {
            let function = if inst.dtype.size() == 4 { "__fmul_rn" } else { "__dmul_rn" };
            printer.define(
                out,
                reg,
                &format!("{function}({}, {})", printer.name(args[0]), printer.name(args[1])),
            );
        }
        _ => printer.value(out, reg),
    }
}

/// Adds a function that gives one value of a program at a batch, query and key.
pub fn write_modifier(out: &mut Writer, kernel: &Attention, name: &str, program: &Program, value: Reg) {
    let (sum, result) = (kernel.math.accumulator(), program.insts[value].dtype);
    emit!(
        out,
        "DEVICE {result} {name}(int batch, int query, int key, Pack<{sum}, 1> product = {{}}) const {{"
    );
    let printer = point_printer(kernel, program, value);
    (0..=value).for_each(|reg| write_point_value(out, kernel, &printer, reg));
    emit!(out, "return {};", printer.name(value));
    out.line("}");
}

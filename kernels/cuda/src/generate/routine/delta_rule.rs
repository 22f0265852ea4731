//! The states of linear attention.

use einfuse_plan::{BufferId, DeltaRule};

use crate::generate::launch::{BlockPerTile, Kernels, Limit};
use crate::generate::writer::{Entry, Scope, Writer, emit};

const LANES: usize = 32;
const WARPS: usize = 16;

pub(super) fn kernels(
    scope: &Scope,
    rule: &DeltaRule,
    inputs: &[BufferId],
    output: BufferId,
) -> Kernels<BlockPerTile> {
    let DeltaRule { heads, chunks, tokens, depth, width, recalls } = rule;
    let mut out = Writer::new(scope);
    emit!(out, "static constexpr int TOKENS = {tokens}, DEPTH = {depth}, WIDTH = {width}, WARPS = {WARPS};");
    emit!(out, "static constexpr bool RECALLS = {recalls};");
    out.extent_function("chunks", &[1]);
    for (name, &buffer) in ["initial", "decays", "keys", "values", "recall"].iter().zip(inputs) {
        emit!(out, "DEVICE const f32* {name}() const {{ return {}; }}", out.source(buffer));
    }
    emit!(out, "DEVICE f32* result() const {{ return {}; }}", out.target(output));
    let source = out.finish(Entry {
        name: "delta_rule",
        headers: &["delta_rule.cuh"],
        call: "carry_states(step)",
        launch_bounds: (LANES * WARPS, 1),
        shared_bytes: 0,
    });
    let limits = [("chunks", chunks.clone()), ("elements in two states", depth * width * 2)];
    let geometry = BlockPerTile {
        extents: [heads.clone(), width.clone()],
        tile: [1, LANES],
        threads: [LANES, WARPS],
        reason: format!("a block takes {LANES} columns of a state through all chunks"),
    };
    Kernels {
        sources: vec![source],
        limits: limits.map(|(what, count)| Limit { what, count }).into(),
        geometry,
    }
}

//! The hand-written part of the kernels: the files in `headers/`.

macro_rules! headers {
    ($($name:literal),*) => { &[$(($name, include_str!(concat!("../headers/", $name)))),*] };
}

/// Each header's name and content.
pub const HEADERS: &[(&str, &str)] = headers![
    "approximate.cuh",
    "arrival.cuh",
    "attention.cuh",
    "delta_rule.cuh",
    "dependent_launch.cuh",
    "encoded.cuh",
    "epilogue.cuh",
    "few_rows.cuh",
    "fold.cuh",
    "func.cuh",
    "gemm.cuh",
    "gradient.cuh",
    "hopper/attention.cuh",
    "hopper/drain.cuh",
    "hopper/matmul.cuh",
    "hopper/gradient.cuh",
    "hopper/key_gradient.cuh",
    "hopper/pipeline.cuh",
    "hopper/wgmma.cuh",
    "hopper/query_gradient.cuh",
    "hopper/online_softmax.cuh",
    "hopper/tile_scheduler.cuh",
    "index.cuh",
    "mask.cuh",
    "narrow_product.cuh",
    "place.cuh",
    "probability.cuh",
    "product.cuh",
    "recurrence.cuh",
    "reductions.cuh",
    "roster.cuh",
    "scan.cuh",
    "scatter.cuh",
    "softmax.cuh",
    "sort.cuh",
    "split.cuh",
    "streamed_fold.cuh",
    "suppression.cuh",
    "tile.cuh",
    "totals.cuh",
    "types.cuh",
    "visible.cuh",
    "weights.cuh"
];

/// The headers that a source includes, directly or not.
pub fn included(source: &str) -> Vec<(&'static str, &'static str)> {
    let (mut found, mut unread) = (Vec::new(), vec![source]);
    while let Some(text) = unread.pop() {
        for &(name, content) in HEADERS {
            if !found.contains(&(name, content)) && text.contains(&format!("#include \"{name}\"")) {
                found.push((name, content));
                unread.push(content);
            }
        }
    }
    found
}

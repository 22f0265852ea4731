//! Attention and rotary embeddings, against plain loops.

use einfuse_core::{DType, Tensor};
use einfuse_ir::Op;

use crate::author::*;

const HEADS: usize = 4;
const KEY_HEADS: usize = 2;
const QUERIES: usize = 3;
const KEYS: usize = 5;
const WIDTH: usize = 4;
const OUTPUT: [usize; 4] = [1, HEADS, QUERIES, WIDTH];

fn operands() -> Vec<Tensor> {
    vec![noise(&OUTPUT, 1), noise(&[1, KEY_HEADS, KEYS, WIDTH], 2), noise(&[1, KEY_HEADS, KEYS, WIDTH], 3)]
}

/// Attention on [`operands`], with each scaled score changed according to its query and key.
fn by_loops(modify: impl Fn(f64, usize, usize) -> f64) -> Vec<f64> {
    let [q, k, v] = [0, 1, 2].map(|n| values(&operands()[n]));
    let row = |(row, query): (usize, &[f64])| {
        let at = |key: usize| (row / QUERIES / (HEADS / KEY_HEADS) * KEYS + key) * WIDTH;
        let score = |key: usize| query.iter().zip(&k[at(key)..]).map(|(q, k)| q * k).sum::<f64>() / 2.0;
        let weights: Vec<f64> = (0..KEYS).map(|key| modify(score(key), row % QUERIES, key).exp()).collect();
        let total = weights.iter().sum::<f64>().max(f64::MIN_POSITIVE);
        (0..WIDTH)
            .map(|d| (0..KEYS).map(|key| weights[key] * v[at(key) + d]).sum::<f64>() / total)
            .collect::<Vec<_>>()
    };
    q.chunks(WIDTH).enumerate().flat_map(row).collect()
}

fn masked(is_allowed: impl Fn(usize, usize) -> bool) -> Vec<f64> {
    by_loops(|score, query, key| if is_allowed(query, key) { score } else { -INF })
}

#[test]
fn grouped_heads_caps_and_bands() {
    let run = |attributes: &str| apply(&format!("y = Attention(q, k, v) {attributes}"), &operands());
    assert_close(&run("scale=1.5"), &OUTPUT, &by_loops(|score, _, _| score * 3.0));
    assert_close(&run("softcap=0.5"), &OUTPUT, &by_loops(|score, _, _| (score * 2.0).tanh() / 2.0));
    assert_close(&run("is_causal=1"), &OUTPUT, &masked(|i, j| j <= i));
    assert_close(
        &run("left_window_size=1 right_window_size=2"),
        &OUTPUT,
        &masked(|i, j| i <= j + 1 && j <= i + 2),
    );
}

#[test]
fn a_short_mask_rules_out_later_keys_and_an_empty_row_gives_zeros() {
    let mask = tensor(DType::Bool, &[QUERIES, 2], &[1.0, 1.0, 0.0, 0.0, 0.0, 1.0]);
    let y = apply("y = Attention(q, k, v, mask)", &[operands(), vec![mask]].concat());
    assert_close(&y, &OUTPUT, &masked(|i, j| [(0, 0), (0, 1), (2, 1)].contains(&(i, j))));
}

#[test]
fn a_nan_in_a_query_that_sees_a_key_stays() {
    let mut inputs = operands();
    inputs[0] = floats(&OUTPUT, &[f64::NAN; HEADS * QUERIES * WIDTH]);
    inputs.push(tensor(DType::Bool, &[QUERIES, 1], &[1.0, 0.0, 1.0]));
    let y = values(&apply("y = Attention(q, k, v, mask)", &inputs));
    for (row, y) in y.chunks(WIDTH).enumerate() {
        assert!(
            y.iter().all(|&y| if row % QUERIES == 1 { y == 0.0 } else { y.is_nan() }),
            "row {row} is {y:?}"
        );
    }
}

#[test]
fn an_attribute_is_refused_only_where_it_would_change_the_result() {
    let inputs = [noise(&OUTPUT, 1), ints(&[0]), noise(&[QUERIES, 2], 2), noise(&[QUERIES, 2], 3)];
    let run = |attributes: &str| {
        try_apply(&format!("y = com.microsoft.RotaryEmbedding(x, first, cos, sin) {attributes}"), &inputs)
    };
    let [plain, stated] = ["", "scale=1.0 is_packed_batching=0"].map(|attributes| run(attributes).unwrap());
    assert_eq!(values(&stated[0]), values(&plain[0]));
    assert_refused(run("scale=2.0"), &["`scale` is 2"]);
}

#[test]
fn caches_move_the_causal_diagonal() {
    let y =
        apply("y = Attention(q, k, v, , , , count) is_causal=1", &[operands(), vec![ints(&[4])]].concat());
    assert_close(&y, &OUTPUT, &masked(|i, j| j <= i + 1));

    let draft = Draft::new(&[
        "past_k, new_k = Split(k, lengths) axis=2",
        "past_v, new_v = Split(v, lengths) axis=2",
        "y, all_k = Attention(q, new_k, new_v, , past_k, past_v) is_causal=1",
    ]);
    let inputs: Vec<_> = ["q", "k", "v"].into_iter().zip(operands()).collect();
    let outputs = draft.weight("lengths", ints(&[2, 3])).run(&inputs).unwrap();
    assert_close(&outputs[0], &OUTPUT, &masked(|i, j| j <= i + 2));
    assert_eq!(values(&outputs[1]), values(&inputs[1].1));
}

#[test]
fn masks_are_computed_and_lengths_stay_symbolic() {
    let draft =
        Draft::new(&["y = Attention(q, k, k) q_num_heads=4 kv_num_heads=2 is_causal=1 left_window_size=7"]);
    let draft = draft.input("q", DType::F16, "batch, n, 32").input("k", DType::F16, "batch, n, 16");
    let graph = draft.build(&[("batch", 1), ("n", 1)]).unwrap();
    assert_eq!(
        (format!("{:?}", graph.outputs[0].shape), graph.facts.guards()),
        ("[batch, n, 32]".into(), &[][..])
    );
    assert!(graph.live().into_iter().all(|id| !matches!(graph[id].op, Op::Const(_))));
}

#[test]
fn flex_attention_applies_its_subgraph() {
    let modifier = Draft::new(&["changed = Tanh(scores)"]).input("scores", DType::F32, "");
    let draft = Draft::new(&["y = ai.onnx.preview.FlexAttention(q, k, v)"]).subgraph("score_mod", modifier);
    let y = draft.run(&["q", "k", "v"].into_iter().zip(operands()).collect::<Vec<_>>()).unwrap();
    assert_close(&y[0], &OUTPUT, &by_loops(|score, _, _| score.tanh()));
}

#[test]
fn rotary_embeddings_turn_halves_or_neighbours() {
    // At position 1, the first pair makes a quarter turn and the second a half turn.
    let (cos, sin) = (floats(&[2, 2], &[1.0, 1.0, 0.0, -1.0]), floats(&[2, 2], &[0.0, 0.0, 1.0, 0.0]));
    let x = floats(&[1, 1, 1, 5], &[1.0, 2.0, 3.0, 4.0, 5.0]);
    let inputs = [x, cos, sin, ints(&[1]).reshaped(vec![1, 1]).unwrap()];
    let node = "y = RotaryEmbedding(x, cos, sin, at) rotary_embedding_dim=4";
    assert_close(&apply(node, &inputs), &[1, 1, 1, 5], &[-3.0, -2.0, 1.0, -4.0, 5.0]);
    assert_close(
        &apply(&format!("{node} interleaved=1"), &inputs),
        &[1, 1, 1, 5],
        &[-2.0, 1.0, -3.0, -4.0, 5.0],
    );
}

#[test]
fn group_query_attention_writes_into_a_growing_or_fixed_cache() {
    let draft = Draft::new(&[
        "past_k, new_k = Split(k, lengths) axis=2",
        "past_v, new_v = Split(v, lengths) axis=2",
        "held_k = Pad(past_k, room, , two)",
        "held_v = Pad(past_v, room, , two)",
        "moved_q = Transpose(q) perm=[0,2,1,3]",
        "moved_k = Transpose(new_k) perm=[0,2,1,3]",
        "moved_v = Transpose(new_v) perm=[0,2,1,3]",
        "heads = Concat(moved_q, moved_k, moved_v) axis=2",
        "packed = Reshape(heads, joined)",
        "out, all_k = com.microsoft.GroupQueryAttention(packed, , , held_k, held_v, last, total) num_heads=4 \
         kv_num_heads=2 local_window_size=3 smooth_softmax=0 causal=1 k_quant_type=NONE",
        "split = Reshape(out, apart)",
        "y = Transpose(split) perm=[0,2,1,3]",
    ]);
    let draft = draft.outputs("y, all_k").weight("lengths", ints(&[2, 3])).weight("two", ints(&[2]));
    let draft = draft.weight("joined", ints(&[0, 0, -1])).weight("apart", ints(&[0, 0, 4, -1]));
    let draft = draft.weight("last", ints(&[4])).weight("total", int(5));
    let inputs: Vec<_> = ["q", "k", "v"].into_iter().zip(operands()).collect();
    for (room, length) in [(0, 5), (6, 8)] {
        let outputs = draft.clone().weight("room", ints(&[0, room])).run(&inputs).unwrap();
        assert_close(&outputs[0], &OUTPUT, &masked(|i, j| (i..=i + 2).contains(&j)));
        assert_eq!(outputs[1].shape(), [1, KEY_HEADS, length, WIDTH]);
    }
}

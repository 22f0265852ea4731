//! What programs compute.

use einfuse_core::{DType, Sizes};
use einfuse_ir::Op;

use crate::{evaluate, lower, values};

/// X is 0 to 5, and M is [[0, 1, 2], [3, 4, 5]].
const PRELUDE: &str = "dim n = 6
input X: f32[n]
input P: f32[n] pad -1
input M: f32[2, 3]
input N: i32[3]
input H: f16[3]
index i, k < n, r < 2, c, d < 3
";

#[track_caller]
fn assert_gives(statements: &str, shape: &[usize], expected: &[f64]) {
    let (graph, sizes) =
        lower(format!("{PRELUDE}{statements}").as_bytes(), &[]).unwrap_or_else(|error| panic!("{error}"));
    let output = evaluate(&graph, &sizes).unwrap();
    assert_eq!(output.shape(), shape, "{statements}");
    let close =
        values(&output).iter().zip(expected).all(|(got, want)| got == want || (got - want).abs() < 1e-6);
    assert!(close && output.len() == expected.len(), "{statements} gives {:?}", values(&output));
}

#[test]
fn a_reduction_reaches_over_the_product_that_follows() {
    assert_gives("output Y = sum(i) X[i] * 2 + 1", &[], &[31.0]);
    assert_gives("output Y = 30 / sum(i) X[i] * 2", &[], &[1.0]);
    assert_gives("output Y = sum(i) X[i] > 14", &[], &[1.0]);
    assert_gives("output Y = max(r) -sum(c) M[r, c] - 1", &[], &[-4.0]);
    assert_gives("output Y = Σ(r, c) M[r, c]·M[r, c] × 2", &[], &[110.0]);
}

#[test]
fn each_reduction_folds_its_indices() {
    assert_gives("output Y[c] = mean(r) M[r, c]", &[3], &[1.5, 2.5, 3.5]);
    assert_gives("output Y[r] = min(c) M[r, c]", &[2], &[0.0, 3.0]);
    assert_gives("output Y[r] = prod(c) M[r, c]", &[2], &[0.0, 60.0]);
    assert_gives("output Y = logsumexp(r) 1000 * M[r, 1]", &[], &[4000.0]);
    assert_gives("output Y[r] = sum(c) X[r]", &[2], &[0.0, 3.0]);
    assert_gives("output Y = sum(i) (X[i] > 1)", &[], &[4.0]);
}

#[test]
fn a_reduction_may_reuse_an_index_of_the_left_side() {
    assert_gives("output Y[c] = X[c] / sum(c) X[c]", &[3], &[0.0, 1.0 / 3.0, 2.0 / 3.0]);
}

#[test]
fn operators_bind_as_in_python() {
    assert_gives("output Y = -2 ** 2 + 10 - 3 - 2", &[], &[1.0]);
    assert_gives("output Y = 2 ^ 3 ^ 2 + 2 ** -1 + 1 / 4", &[], &[512.75]);
    assert_gives("output Y[i] = not i < 2 and i != 3 or i == 0", &[6], &[1.0, 0.0, 1.0, 0.0, 1.0, 1.0]);
    assert_gives(
        "output Y[i] = where(i >= 4, -inf, relu(X[i] - 2))",
        &[6],
        &[0.0, 0.0, 0.0, 1.0, f64::NEG_INFINITY, f64::NEG_INFINITY],
    );
}

#[test]
fn division_rounds_down() {
    assert_gives("output Y[i] = (i - 3) // 2", &[6], &[-2.0, -1.0, -1.0, 0.0, 0.0, 1.0]);
    assert_gives("output Y[i] = (i - 3) % 2", &[6], &[1.0, 0.0, 1.0, 0.0, 1.0, 0.0]);
    assert_gives("output Y[i] = (X[i] - 3) % -2", &[6], &[-1.0, 0.0, -1.0, 0.0, -1.0, 0.0]);
    assert_gives("output Y[c] = (N[c] - 1) // -2", &[3], &[0.0, 0.0, -1.0]);
}

#[test]
fn numbers_and_indices_take_the_type_of_a_tensor() {
    for (right_side, dtype) in [
        ("H[c] / sqrt(n) + c", DType::F16),
        ("H[c] + X[c]", DType::F32),
        ("H[c] * N[c]", DType::F16),
        ("bf16(X[c]) + H[c]", DType::F32),
        ("N[c] + 1", DType::I32),
        ("N[c] + 5000000000", DType::I64),
        ("N[c] + c", DType::I64),
        ("N[c] / 2", DType::F32),
        ("exp(1)", DType::F32),
        ("c < 1", DType::Bool),
    ] {
        let (graph, _) = lower(format!("{PRELUDE}output Y[c] = {right_side}").as_bytes(), &[]).unwrap();
        assert_eq!(graph[graph.outputs[0].node].dtype, dtype, "{right_side}");
    }
}

#[test]
fn reads_are_views_where_an_index_divides_evenly() {
    let statement = "output Y[i] = M[i % 2, i // 2] + X[n - 1 - i]";
    assert_gives(statement, &[6], &[5.0, 7.0, 4.0, 6.0, 3.0, 5.0]);
    let (graph, _) = lower(format!("{PRELUDE}{statement}").as_bytes(), &[]).unwrap();
    assert!(graph.live().iter().all(|&id| !matches!(graph[id].op, Op::Gather(_))));
}

#[test]
fn other_reads_gather() {
    assert_gives("output Y[i] = X[i // 4]", &[6], &[0.0, 0.0, 0.0, 0.0, 1.0, 1.0]);
    assert_gives("output Y[i] = X[(i - 1) % n]", &[6], &[5.0, 0.0, 1.0, 2.0, 3.0, 4.0]);
    assert_gives("output Y[r, c] = M[r, (c + r) % 3]", &[2, 3], &[0.0, 1.0, 2.0, 4.0, 5.0, 3.0]);
    assert_gives("output Y[c] = X[2 * N[c] + 1]", &[3], &[1.0, 3.0, 5.0]);
    assert_gives("Q[c] = c * c\noutput Y[c] = X[Q[c]]", &[3], &[0.0, 1.0, 4.0]);
}

#[test]
fn padding_fills_reads_outside_an_input() {
    assert_gives("output Y[c] = P[4 * c - 1]", &[3], &[-1.0, 3.0, -1.0]);
    assert_gives("output Y[i] = P[(7 * i - 2) // 4]", &[6], &[-1.0, 1.0, 3.0, 4.0, -1.0, -1.0]);
    assert_gives("output Y[c] = P[4 * N[c] - 1]", &[3], &[-1.0, 3.0, -1.0]);
}

#[test]
fn the_left_side_gives_the_shape_and_the_order() {
    assert_gives("output Y[r + 2 * c] = M[r, c]", &[6], &[0.0, 3.0, 1.0, 4.0, 2.0, 5.0]);
    assert_gives("output Y[n - 1 - i] = X[i]", &[6], &[5.0, 4.0, 3.0, 2.0, 1.0, 0.0]);
    assert_gives("output Y[i % 2, 0, i // 2] = X[i]", &[2, 1, 3], &[0.0, 2.0, 4.0, 1.0, 3.0, 5.0]);
    assert_gives("output Y[r, c] = 7", &[2, 3], &[7.0; 6]);
}

#[test]
fn dimensions_can_follow_from_others() {
    assert_gives(
        "dim half = n // 2, odd = 2 * half - 1\nindex h < half\noutput Y[h] = X[odd - 2 * h]",
        &[3],
        &[5.0, 3.0, 1.0],
    );
}

#[test]
fn an_empty_range_sums_to_zero() {
    assert_gives("index z < 0\noutput Y[r] = sum(z) X[z + 9] * M[r, z] + 1", &[2], &[1.0, 1.0]);
}

#[test]
fn one_graph_serves_every_size_of_a_dimension_without_a_value() {
    let program = "dim m, w\ninput X: f32[m, 2*w]\nindex t < m, h < 2, e < w\noutput Y[h*m + t] = mean(e) X[t, h*w + e]";
    let (graph, _) = lower(program.as_bytes(), &[("m", 1), ("w", 1)]).unwrap();
    let sizes = Sizes::from_iter([("m", 2), ("w", 3)]);
    assert!(graph.facts.guards().iter().all(|guard| guard.holds(&sizes)));
    assert_eq!(values(&evaluate(&graph, &sizes).unwrap()), [1.0, 7.0, 4.0, 10.0]);
}

#[test]
fn a_computed_position_never_wraps_at_another_size() {
    let (graph, _) =
        lower(b"dim n\ninput X: f32[9]\nindex i < n\noutput Y[i] = X[(4 - i) // 3]", &[("n", 5)]).unwrap();
    let error = evaluate(&graph, &Sizes::from_iter([("n", 7)])).unwrap_err();
    assert!(error.to_string().contains("out of range"), "{error}");
}

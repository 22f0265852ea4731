//! What `explain` names, and the reasons that it gives.

use einfuse_compiler::{Options, compile_with};
use einfuse_plan::{DType, Dim, Scalar, Target, Tensor};
use einfuse_testkit::request;

use crate::harness::{compile_ein, input, run_on};
use crate::properties::found;

fn explain(program: &str) -> String {
    let (compiled, sizes) = compile_ein(program, 20, &Options::new(Target::Cpu), &[]);
    compiled.report.to_text(&sizes)
}

const SCORES: &str = "dim n
    input Q, K, V: f32[4, n, 16]
    input G: f32[4]
    input A, B: f32[4, 4]
    index h, g < 4, i, j < n, e < 16
    S[h, i, j] = sum(e) Q[h, i, e] * K[h, j, e]";

/// Attention on `scores`, with `weights` in place of its probabilities `P`.
fn attention(scores: &str, weights: &str) -> String {
    explain(&format!(
        "{SCORES}
        T[h, i, j] = {scores}
        P[h, i, j] = exp(T[h, i, j] - logsumexp(j) T[h, i, j])
        W[h, i, j] = {weights}
        output O[h, i, e] = sum(j) W[h, i, j] * V[h, j, e]"
    ))
}

#[test]
fn a_limit_is_blamed_only_where_it_kept_a_rule_from_applying() {
    let nested = |depth| format!("{}S[h, i, j]{}", "sin(".repeat(depth), ")".repeat(depth));
    assert!(attention(&nested(48), "P[h, i, j]").contains("1 fused, 0 not fused"));
    let text = attention(&nested(49), "P[h, i, j]");
    assert!(text.contains("at most 48 operations in a row on the scores"), "{text}");

    // No rule would apply to these, however far it looked.
    let weights = format!("sin(P[h, i, j]){}\noutput Z[h, i, j] = W[h, i, j]", " * S[h, i, j]".repeat(4));
    let text = attention("S[h, i, j]", &weights);
    assert!(text.contains("changed after they are normalised") && !text.contains("at most 3"), "{text}");
}

#[test]
fn a_slice_that_is_not_traced_to_its_piece_is_noted() {
    let request = request(2);
    let compiled = compile_with(&request, &Options::new(Target::Cpu), |b| {
        let x = input(b, "x", &[2])?;
        let joined = b.concat(&vec![x; 1025], 0)?;
        b.slice(&joined, 0, &Dim::new(2), &Dim::new(2), 1).map(|y| b.output("y".into(), &y))
    });
    let text = compiled.unwrap().report.to_text(&request.sizes);
    assert!(text.contains("not traced past 1024 pieces of a concatenation"), "{text}");
}

#[test]
fn talking_heads_are_not_taken_for_a_softmax_over_queries() {
    let text = attention("sum(g) S[g, i, j] * A[g, h]", "sum(g) P[g, i, j] * B[g, h]");
    assert!(text.contains("such as the heads") && !text.contains("over queries"), "{text}");
    // Taken for the product of queries and keys, the mixing would make every query a head of its own.
    let text = attention("sum(g) S[g, i, j] * A[g, h]", "P[h, i, j]");
    assert!(text.contains("mixed across the heads") && text.contains("0 fused"), "{text}");
}

#[test]
fn only_a_true_gelu_is_named_and_it_keeps_its_infinities() {
    let cases = [
        ("f32", "X[i] * (1 + erf(X[i] / 1.41421)) / 2", Some("gelu")),
        ("f32", "X[i] / 2 * (1 + tanh(0.7978846 * X[i] + 0.03567741 * X[i] ** 3))", Some("gelu_tanh")),
        ("bf16", "X[i] / 2 * (1 + erf(X[i] / 1.4140625))", Some("gelu")),
        ("f32", "X[i] / 2 * (1 + erf(X[i] / 1.4140625))", None),
        ("f64", "X[i] / 2 * (1 + erf(X[i] / 1.41421))", None),
        ("f32", "X[i] / 2 * (1 + tanh(0.7978846 * X[i]))", None),
        ("f32", "X[i] * sigmoid(1.702 * X[i])", None),
        ("f32", "X[i] / 2 * (1 + erf(X[7 - i] / 1.41421356))", None),
        ("f32", "X[i] / 2 * (1 + erf(f32(f16(X[i])) / 1.41421356))", None),
        ("f32", "(X[i] - X[i] / 2) * (1 + erf(X[i] / 1.41421356))", None),
    ];
    let values = [f64::NEG_INFINITY, -1e20, -3.0, -0.5, 0.0, 1.5, f64::INFINITY, f64::NAN];
    for (dtype, formula, kind) in cases {
        let program = format!("input X: {dtype}[8]\nindex i < 8\noutput Y[i] = {formula}");
        let (compiled, sizes) = compile_ein(&program, 1, &Options::new(Target::Cpu), &[]);
        assert_eq!(found(&compiled, &sizes), Vec::from_iter(kind), "{program}");
        let dtype = compiled.graph[compiled.graph.inputs[0].node].dtype;
        let x = Tensor::from_scalars(dtype, values.map(Scalar::Float));
        let tolerance = if dtype == DType::Bf16 { 1e-2 } else { 1e-5 };
        run_on(&compiled, &sizes, &[("X".into(), x)], tolerance).unwrap();
    }
}

//! The places where a careless rewrite changes a result's meaning.

use std::collections::HashMap;

use einfuse_compiler::{Compiled, Options, compile_with};
use einfuse_ir::{Builder, Result};
use einfuse_plan::{
    Attention, ClearedRows, DType, Dim, Func, Math, Reduction, Scalar, Sizes, Symbol, Target, Tensor,
};
use einfuse_testkit::{random_inputs, request};

use crate::harness::{compile_ein, execute, input, products, run, run_on};

const LOWEST: &str = "-3.4028234663852886e38";

fn compile(text: &str, size: i64) -> (Compiled, Sizes) {
    compile_ein(text, size, &Options::new(Target::Cpu), &[])
}

/// Attention over 300 keys, with these scores.
fn attention(score: &str) -> (Compiled, Sizes) {
    variant(score, "exp(T[i, j] - M[i])", "E[i, j] / Z[i]", &[])
}

fn variant(score: &str, exponential: &str, probability: &str, wrt: &[&str]) -> (Compiled, Sizes) {
    let text = format!(
        "dim n
        input Q, K, V: f32[n, 8]
        input B: f32[n, n]
        index i < n, j < n, e < 8
        S[i, j] = sum(e) Q[i, e] * K[j, e]
        T[i, j] = {score}
        M[i] = max(j) T[i, j]
        E[i, j] = {exponential}
        Z[i] = sum(j) E[i, j]
        P[i, j] = {probability}
        output O[i, e] = sum(j) P[i, j] * V[j, e]"
    );
    compile_ein(&text, 300, &Options::new(Target::Cpu), wrt)
}

fn kernel(compiled: &Compiled) -> &Attention {
    compiled.plan.steps.iter().find_map(|step| step.kernel.attention()).expect("the attention is fused")
}

#[test]
fn only_a_mask_that_hides_keys_becomes_a_band() {
    let cases = [
        ("where(j <= i, S[i, j], -inf)".to_owned(), true),
        // Early rows have no visible key: NaN under −∞, but uniform under the lowest float.
        ("where(j <= i - 5, S[i, j], -inf)".to_owned(), true),
        (format!("where(j <= i, S[i, j], {LOWEST})"), true),
        (format!("where(j <= i - 5, S[i, j], {LOWEST})"), false),
        ("S[i, j] + where(j <= i, 0, -3)".to_owned(), false),
        // A cap after the mask brings hidden scores back.
        ("tanh(where(j <= i, S[i, j], -inf))".to_owned(), false),
        ("where(j <= i or j == 200, S[i, j], -inf)".to_owned(), false),
    ];
    for (score, is_band) in cases {
        let (compiled, sizes) = attention(&score);
        assert_eq!(kernel(&compiled).band.is_some(), is_band, "{score}");
        run(&compiled, &sizes, 0).unwrap_or_else(|failure| panic!("{score}: {failure}"));
    }
}

#[test]
fn skipping_by_a_masks_contents_keeps_empty_rows() {
    let (compiled, sizes) = attention("S[i, j] + B[i, j]");
    assert!(kernel(&compiled).key_range.is_some());
    for hidden in [f32::MIN, f32::NEG_INFINITY, -4.0] {
        let is_visible = |i: usize, j: usize| !i.is_multiple_of(7) && (i / 2..=i).contains(&j);
        let bias = (0..300 * 300).map(|at| if is_visible(at / 300, at % 300) { 0.0 } else { hidden });
        let mut inputs = random_inputs(&compiled.graph, &sizes, 0);
        inputs[3].1 = Tensor::vector(bias.collect());
        run_on(&compiled, &sizes, &inputs, 1e-4).unwrap_or_else(|failure| panic!("{hidden}: {failure}"));
    }
}

#[test]
fn rows_under_the_lowest_float_keep_their_weights() {
    let padding = format!("where(B[0, j] + 100 * (j - 3.5) > 0, 0, {LOWEST})");
    let (plain, padded) = ("exp(T[i, j] - M[i])", format!("S[i, j] + {padding} + where(j <= i, 0, -inf)"));
    for (score, exponential) in [
        (format!("where(B[0, j] + 100 * (j - 3.5) > 0, where(j <= i, S[i, j], -inf), {LOWEST})"), plain),
        (format!("where(j <= i, S[i, j], -inf) * exp(B[0, 0]) + {padding}"), plain),
        (padded.clone(), "exp((T[i, j] - M[i]) / 0.7)"),
        (padded, "exp(T[i, j] - M[i] + B[1, j])"),
        ("where(j > 3 and j <= i, f64(S[i, j]), -1.7976931348623157e308)".into(), plain),
    ] {
        let (compiled, sizes) = variant(&score, exponential, "f32(E[i, j] / Z[i])", &[]);
        run(&compiled, &sizes, 0).unwrap_or_else(|failure| panic!("{score}, {exponential}: {failure}"));
    }
}

#[test]
fn a_stored_triangle_is_a_band() {
    type Shown = fn(i64, i64) -> bool;
    let masks: [(Shown, bool); 4] = [
        (|i, j| j <= i + 10, true),
        (|i, j| j >= i, true),
        (|i, j| (i - 3..=i + 2).contains(&j), true),
        (|i, j| j <= i || (i, j) == (17, 29), false),
    ];
    for (is_shown, is_band) in masks {
        let bias = (0..20 * 30).map(|at| if is_shown(at / 30, at % 30) { 0.0 } else { f32::NEG_INFINITY });
        let bias = Tensor::vector(bias.collect()).reshaped(vec![1, 20, 30]).unwrap();
        let compiled = compile_with(&request(2), &Options::new(Target::Cpu), |b| {
            let (q, k, v) = (input(b, "q", &[20, 8])?, input(b, "k", &[8, 30])?, input(b, "v", &[30, 8])?);
            let (product, bias) = (b.matmul(&q, &k)?, b.constant(&bias));
            let scores = b.binary(Func::Add, &product, &bias)?;
            let probabilities = b.softmax(&scores, &[2])?;
            b.matmul(&probabilities, &v).map(|y| b.output("y".into(), &y))
        });
        let (compiled, sizes) = (compiled.unwrap(), request(2).sizes);
        let alone = compile_with(&request(2), &Options::new(Target::Cpu), |b| {
            let bias = b.constant(&bias);
            b.output("bias".into(), &bias);
            Ok(())
        });
        assert_eq!(
            execute(&alone.unwrap().plan, &sizes, &HashMap::new()).unwrap()[0].1.bytes(),
            bias.bytes()
        );
        assert_eq!(kernel(&compiled).band.is_some(), is_band);
        run(&compiled, &sizes, 0).unwrap();
    }
}

#[test]
fn clearing_empty_rows_clears_their_gradients() {
    let cleared = "where(j < i, E[i, j] / Z[i], 0)";
    let (compiled, sizes) =
        variant("where(j < i, S[i, j], -inf)", "exp(T[i, j] - M[i])", cleared, &["K", "V"]);
    run_on(&compiled, &sizes, &random_inputs(&compiled.graph, &sizes, 0), 1e-3).unwrap();
}

#[test]
fn a_choice_clears_an_empty_row_of_a_softmax_by_hand() {
    let cleared = "where(j < i, E[i, j] / Z[i], 0)";
    let (compiled, sizes) = variant("where(j < i, S[i, j], -inf)", "exp(T[i, j] - M[i])", cleared, &[]);
    assert_eq!(products(&compiled.plan), ["attention"]);
    run(&compiled, &sizes, 0).unwrap();
}

#[test]
fn a_guard_says_which_rows_are_cleared() {
    for (probability, cleared) in [
        ("E[i, j] / Z[i]", ClearedRows::None),
        ("where(M[i] == -inf, 0, E[i, j] / Z[i])", ClearedRows::Empty),
        ("where(isnan(E[i, j] / Z[i]), 0, E[i, j] / Z[i])", ClearedRows::Nan),
    ] {
        let (compiled, sizes) = variant("S[i, j] + B[i, j]", "exp(T[i, j] - M[i])", probability, &[]);
        assert_eq!((products(&compiled.plan), kernel(&compiled).cleared), (vec!["attention"], cleared));
        let rows = [0.0, f32::NEG_INFINITY, f32::NAN, f32::INFINITY].into_iter().cycle().take(300);
        let mut inputs = random_inputs(&compiled.graph, &sizes, 0);
        inputs[3].1 = Tensor::vector(rows.flat_map(|bias| [bias; 300]).collect());
        run_on(&compiled, &sizes, &inputs, 1e-4).unwrap_or_else(|failure| panic!("{probability}: {failure}"));
    }
}

#[test]
fn the_plan_and_the_reference_round_the_same_halves() {
    let text = "dim n
        input A, B: f16[n]
        index i < n
        output S[i] = A[i] + B[i] / 64
        output Lost[i] = f32(S[i] - A[i]) * 1024
        output Overflows[i] = A[i] * 1024 * 128 == inf";
    let (compiled, sizes) = compile(text, 50);
    assert_eq!(compiled.plan.steps.len(), 1);
    run_on(&compiled, &sizes, &random_inputs(&compiled.graph, &sizes, 0), 1e-6).unwrap();
}

#[test]
fn a_half_that_nothing_can_tell_from_its_f32_is_not_rounded() {
    let text = "dim n
        input X, W: f16[n, n]
        index i < n, j < n, e < n
        P[i, j] = sum(e) X[i, e] * W[e, j]
        H[i, j] = P[i, j] + W[0, j]
        output Y[i, j] = relu(H[i, j] * tanh(H[i, j]) + X[i, j])";
    let (compiled, sizes) = compile(text, 50);
    assert!(!compiled.plan.to_text(&sizes).contains("f16("));
}

#[test]
fn masks_gates_and_dropouts_fuse_in_any_order() {
    for (exponential, probability) in [
        ("exp(T[i, j]) * (j <= i)", "E[i, j] / Z[i]"),
        ("exp(T[i, j] - M[i]) * (j <= i)", "E[i, j] / Z[i]"),
        ("exp(T[i, j]) * (1 - (j > i))", "E[i, j] / Z[i]"),
        ("exp(T[i, j])", "where(B[i, j] > 0, E[i, j] / Z[i] / 0.9, 0)"),
        ("exp(T[i, j])", "E[i, j] / Z[i] * (f32(B[i, j] > 0) / 0.9)"),
        ("exp(T[i, j])", "E[i, j] / Z[i] / 0.9 * (B[i, j] > 0) * B[i, 0]"),
        ("exp(T[i, j])", "E[i, j] / Z[i] * B[0, j] / exp(B[i, 1])"),
    ] {
        let (compiled, sizes) = variant("S[i, j]", exponential, probability, &[]);
        assert_eq!(products(&compiled.plan), ["attention"], "{exponential}, {probability}");
        run(&compiled, &sizes, 0).unwrap_or_else(|failure| panic!("{probability}: {failure}"));
    }
}

#[test]
fn a_scale_that_keeps_f16_in_range_stays_where_it_is() {
    let half = "input Q, K: f16[n, 64]
        A[i, e] = (abs(Q[i, e]) + 35) * 0.125
        output Y[i, j] = sum(e) A[i, e] * (abs(K[j, e]) + 35)
        output T[i] = max(j) Y[i, j]";
    let single = "input Q, K: f32[n, 64]
        A[i, e] = exp(Q[i, e] + 11) * 1e-5
        output Y[i, j] = sum(e) A[i, e] * K[j, e]";
    for text in [half, single] {
        let options = Options { precision: Some(Math::F16), ..Options::new(Target::Cpu) };
        let (compiled, sizes) =
            compile_ein(&format!("dim n\nindex i, j < n, e < 64\n{text}"), 12, &options, &[]);
        run_on(&compiled, &sizes, &random_inputs(&compiled.graph, &sizes, 0), 3e-2).unwrap();
    }
}

#[test]
fn a_bias_made_of_positions_is_not_searched_for_hidden_keys() {
    assert!(kernel(&attention("S[i, j] + B[i, 0] * (j - i)").0).key_range.is_none());
}

#[test]
fn only_weights_that_have_logarithms_join_the_scores() {
    for (weights, attentions) in [([0.0_f32, 1.0, 0.5], 1), ([1.0, -0.25, 0.5], 0)] {
        let compiled = compile_with(&request(2), &Options::new(Target::Cpu), |b| {
            let (q, k, v) = (input(b, "q", &[40, 8])?, input(b, "k", &[8, 30])?, input(b, "v", &[30, 8])?);
            let (scores, weights) = (b.matmul(&q, &k)?, b.constant(&Tensor::vector(weights.repeat(10))));
            let exponentials = b.unary(Func::Exp, &scores)?;
            let weighted = b.binary(Func::Mul, &exponentials, &weights)?;
            let total = b.reduce(Reduction::Sum, &weighted, &[1])?;
            let probabilities = b.binary(Func::Div, &weighted, &total)?;
            b.matmul(&probabilities, &v).map(|y| b.output("y".into(), &y))
        });
        let compiled = compiled.unwrap();
        assert_eq!(products(&compiled.plan).iter().filter(|&&kind| kind == "attention").count(), attentions);
        run(&compiled, &request(2).sizes, 0).unwrap();
    }
}

/// Two sets of keys, each with a bias, and a sink; the product reads the first `read` of these three parts.
fn in_parts(b: &mut Builder, read: usize) -> Result<()> {
    let (q, mut scores, mut values) = (input(b, "q", &[3, 40, 8])?, Vec::new(), Vec::new());
    for (part, keys) in [("a", 70), ("b", 9)] {
        let (k, bias) = (input(b, &format!("k{part}"), &[3, 8, keys])?, input(b, part, &[40, keys])?);
        let product = b.matmul(&q, &k)?;
        scores.push(b.binary(Func::Add, &product, &bias)?);
        values.push(input(b, &format!("v{part}"), &[3, keys, 8])?);
    }
    scores.push(input(b, "sink", &[3, 40, 1])?);
    let (scores, v) = (b.concat(&scores, 2)?, b.concat(&values[..read], 1)?);
    let probabilities = b.softmax(&scores, &[2])?;
    let probabilities = b.slice(&probabilities, 2, &Dim::ZERO, &v.shape[1], 1)?;
    b.matmul(&probabilities, &v).map(|y| b.output("y".into(), &y))
}

#[test]
fn a_softmax_in_parts_keeps_rows_where_a_part_or_all_is_hidden() {
    for read in [1, 2] {
        let compiled = compile_with(&request(2), &Options::new(Target::Cpu), |b| in_parts(b, read)).unwrap();
        assert_eq!(products(&compiled.plan).iter().filter(|&&kind| kind == "attention").count(), read);
        for hidden in [f32::NEG_INFINITY, f32::MIN] {
            let mut inputs = random_inputs(&compiled.graph, &request(2).sizes, 0);
            for (name, keys, period) in [("a", 70, 2), ("b", 9, 3), ("sink", 1, 5)] {
                let (_, bias) = inputs.iter_mut().find(|input| input.0 == Symbol::new(name)).unwrap();
                let rows = (0..bias.len())
                    .map(|at| if (at / keys % 40).is_multiple_of(period) { hidden } else { 0.0 });
                *bias = Tensor::vector(rows.collect());
            }
            run_on(&compiled, &request(2).sizes, &inputs, 1e-4).unwrap();
        }
    }
}

fn outputs(text: &str, x: &[f32]) -> Vec<Vec<f64>> {
    let (compiled, sizes) =
        compile(&format!("dim n\ninput X: f32[n]\nindex j < n, u < 1\n{text}"), x.len() as i64);
    let inputs = HashMap::from([(Symbol::new("X"), Tensor::vector(x.to_vec()))]);
    let outputs = execute(&compiled.plan, &sizes, &inputs).unwrap();
    let round = |x: Scalar| DType::F16.round(x.to_f64());
    outputs.iter().map(|(_, tensor)| tensor.scalars().map(round).collect()).collect()
}

#[test]
fn the_stable_form_wins_even_where_the_naive_one_is_cheaper() {
    let text =
        "output E[j] = exp(X[j])\nZ[u] = sum(j) E[j]\noutput P[j] = E[j] / Z[0]\noutput L[u] = log(Z[u])";
    assert_eq!(outputs(text, &[512.0, 512.0, 0.0])[1..], [vec![0.5, 0.5, 0.0], vec![512.5]]);
}

#[test]
fn log_sum_exp_is_right_at_the_infinities() {
    let text = "output L[u] = logsumexp(j) X[j]";
    assert_eq!(outputs(text, &[f32::NEG_INFINITY; 3]), [[f64::NEG_INFINITY]]);
    assert_eq!(outputs(text, &[1.0, f32::INFINITY]), [[f64::INFINITY]]);
    assert!(outputs(text, &[1.0, f32::NAN])[0][0].is_nan());
}

#[test]
fn a_shift_that_is_not_the_maximum_stays() {
    let text = "E[j] = exp(X[j] - X[0])\nZ[u] = sum(j) E[j]\noutput P[j] = E[j] / Z[0]";
    assert!(outputs(text, &[f32::NEG_INFINITY, 1.0])[0].iter().all(|p| p.is_nan()));
}

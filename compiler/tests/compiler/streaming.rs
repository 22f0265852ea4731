//! How many passes a streamed product takes, what they skip, and when a product is stored instead.

use einfuse_compiler::{Compiled, Options};
use einfuse_ir::{Builder, Source};
use einfuse_plan::{Attention, DType, Grads, Kernel, Place, Plan, Scalar, Target, Tensor};
use einfuse_testkit::random_inputs;

use crate::harness::{compile_ein, run_on};

/// Statements that follow the scores `S` of this many queries and keys.
fn program(tokens: usize, depth: usize, statements: &str) -> String {
    format!(
        "input Q, K, V: f32[{tokens}, {depth}]
        input A, B: f32[{tokens}]
        input table: f32[9]
        input label: i64[{tokens}]
        index i, j < {tokens}, e < {depth}
        S[i, j] = sum(e) Q[i, e] * K[j, e]
        {statements}"
    )
}

/// Checks the gradients against finite differences, and both ways of planning them against the reference.
fn differentiated(statements: &str) -> Compiled {
    let source = einfuse_ein::Program::parse("test.ein", program(72, 4, statements).as_bytes()).unwrap();
    let emit = |b: &mut Builder| {
        let inputs =
            source.signature().inputs.iter().map(|input| b.input(input.name, input.dtype, &input.shape));
        let inputs: Vec<_> = inputs.collect::<Result<_, _>>()?;
        let outputs = source.emit(b, &inputs)?;
        source.signature().outputs.iter().zip(outputs).for_each(|(&name, y)| b.output(name, &y));
        Ok(())
    };
    let compiled =
        crate::gradients::check(0, emit).unwrap_or_else(|failure| panic!("{statements}\n{failure}"));
    assert!(!stores_scores(&compiled, 72), "{}", compiled.plan.to_text(&compiled.sizes));
    compiled
}

fn planned(tokens: usize, depth: usize, statements: &str, wrt: &[&str]) -> Compiled {
    compile_ein(&program(tokens, depth, statements), 1, &Options::new(Target::Cpu), wrt).0
}

fn stores_scores(compiled: &Compiled, tokens: i64) -> bool {
    let mut buffers = compiled.plan.buffers.iter().filter(|buffer| !matches!(buffer.place, Place::Input(_)));
    buffers.any(|buffer| buffer.len.eval(&compiled.sizes) >= tokens * tokens)
}

/// How many forward passes there are, and how many backward ones give the gradient of the keys.
fn passes(plan: &Plan) -> [usize; 2] {
    let count = |is_pass: fn(&Kernel) -> bool| plan.steps.iter().filter(|step| is_pass(&step.kernel)).count();
    [
        count(|kernel| matches!(kernel, Kernel::Attention(_))),
        count(
            |kernel| matches!(kernel, Kernel::AttentionGrad(pass) if matches!(pass.grads, Grads::Keys { k: Some(_), .. })),
        ),
    ]
}

fn folds(plan: &Plan) -> impl Iterator<Item = &Attention> {
    plan.steps.iter().filter_map(|step| step.kernel.attention())
}

#[test]
fn the_folds_of_one_product_share_a_pass() {
    let total = "L[i] = logsumexp(j) S[i, j]";
    for statements in [
        format!("{total}\noutput Y[i] = L[i] - S[i, label[i]] - 0.1 * mean(j) S[i, j] + L[i] * L[i]"),
        format!("{total}\noutput Y[i] = L[i] - sum(j) exp(S[i, j] - L[i]) * tanh(S[i, j])"),
        "W[i, j] = where(j <= i, sigmoid(S[i, j]), 0)\nZ[i] = sum(j) W[i, j]
        O[i, e] = sum(j) W[i, j] * V[j, e]\noutput Y[i, e] = O[i, e] / Z[i]"
            .into(),
    ] {
        assert_eq!(passes(&differentiated(&statements).plan), [1, 1], "{statements}");
    }
}

#[test]
fn a_loss_along_both_sides_has_one_backward_pass() {
    let statements = "T[i, j] = S[i, j] * A[0] + B[j]
        output Y[i] = logsumexp(j) T[i, j] + logsumexp(j) T[j, i] - 2 * T[i, i]";
    assert_eq!(passes(&differentiated(statements).plan), [2, 1]);
}

#[test]
fn passes_over_a_deep_product_share_their_last_two_products() {
    let statements = "L[i] = logsumexp(j) S[i, j]\noutput Y[i] = sum(j) tanh(S[i, j] - L[i])";
    let deep = planned(8192, 512, statements, &["Q", "K"]);
    assert_eq!((passes(&deep.plan), stores_scores(&deep, 8192)), ([2, 1], false));
    assert_eq!(passes(&differentiated(statements).plan), [2, 2]);
}

#[test]
fn biases_and_their_gradients_are_never_matrices_and_keep_the_band() {
    for bias in ["A[i] * B[j]", "table[near[i, j]]", "table[apart[i, j]]", "exp(A[0] * (i - j) / 99)"] {
        for weight in ["exp(T[i, j] - logsumexp(j) T[i, j])", "sigmoid(T[i, j])"] {
            let compiled = differentiated(&format!(
                "near[i, j] = minimum(maximum(i64(i - j), 0), 8)
                apart[i, j] = minimum(abs(label[i] - label[j]), 8)
                T[i, j] = where(j <= i, S[i, j] + {bias}, -inf)
                W[i, j] = {weight}
                output Y[i, e] = sum(j) W[i, j] * V[j, e]"
            ));
            assert!(folds(&compiled.plan).all(|fold| fold.band.is_some()), "{bias}, {weight}");
        }
    }
}

#[test]
fn a_sum_that_counts_hidden_keys_skips_none() {
    let compiled = differentiated(
        "T[i, j] = where(j <= i, S[i, j], -inf)\noutput Y[i] = logsumexp(j) T[i, j] + sum(j) tanh(S[i, j])",
    );
    assert!(folds(&compiled.plan).all(|fold| fold.band.is_none() && fold.key_range.is_none()));
}

#[test]
fn tiles_that_data_hides_are_skipped_under_any_weight() {
    let statements = "output Y[i, e] = sum(j) where(label[i] == label[j], S[i, j], 0) * V[j, e]";
    let compiled = planned(1024, 8, statements, &["Q", "V"]);
    assert!(!stores_scores(&compiled, 1024));
    assert_eq!(
        folds(&compiled.plan).filter(|fold| fold.key_range.is_some() && fold.visible.is_some()).count(),
        3
    );
}

#[test]
fn tied_maxima_share_their_gradient() {
    let statements = "output Y[i] = max(j) S[i, j] * 0.3 + min(j) where(j < i, 0, S[i, j])";
    let compiled = planned(72, 4, statements, &["Q", "K"]);
    assert!(!stores_scores(&compiled, 72));
    let mut inputs = random_inputs(&compiled.graph, &compiled.sizes, 0);
    for (_, x) in inputs.iter_mut().filter(|(_, x)| x.shape() == [72, 4]) {
        let whole = x.scalars().map(|x| Scalar::Float(x.to_f64().round()));
        *x = Tensor::from_scalars(DType::F32, whole).reshaped(vec![72, 4]).unwrap();
    }
    run_on(&compiled, &compiled.sizes, &inputs, 1e-5).unwrap();
}

#[test]
fn a_fold_of_its_maximum_does_not_hide_an_attention_in_16_bits() {
    let statements = "T[i, j] = bf16(S[i, j])
        M[i] = max(j) T[i, j]
        E[i, j] = exp(T[i, j] - M[i])
        P[i, j] = where(M[i] == -inf, 0, E[i, j] / sum(j) E[i, j])
        output Y[i, e] = sum(j) P[i, j] * bf16(V[j, e])";
    let plan = planned(256, 8, statements, &["Q"]).plan;
    assert!(passes(&plan)[0] == 1 && folds(&plan).all(Attention::is_softmax_attention));
}

#[test]
fn a_product_that_is_small_deep_or_stored_anyway_is_left_alone() {
    let total = "output Y[i] = logsumexp(j) S[i, j]";
    assert_eq!(passes(&planned(256, 4, total, &[]).plan), [1, 0]);
    for (tokens, depth, more) in [(32, 4, ""), (2048, 512, ""), (256, 4, "output W[i, j] = tanh(S[i, j])")] {
        assert_eq!(
            passes(&planned(tokens, depth, &format!("{total}\n{more}"), &[]).plan),
            [0, 0],
            "{tokens}"
        );
    }
}

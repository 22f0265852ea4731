//! Folds other than attention, the order of two products, and what `explain` says of a matrix that is stored.

use einfuse_compiler::{Compiled, FoldOp, Options, Region};
use einfuse_plan::{DType, Math, Place, Scalar, Target, Tensor};
use einfuse_testkit::{request, respell};
use serde_json::Value;

use crate::harness::{compile_ein, run_on};
use crate::properties::{check, for_each_seed, seeds};

/// Whether no buffer between steps has an element for each query and key, unless an input has.
fn stores_no_scores(compiled: &Compiled) -> bool {
    let (sizes, mut buffers) = (request(1000).sizes, compiled.plan.buffers.iter());
    compiled.plan.inputs.iter().any(|input| input.name == "matrix".into())
        || buffers.all(|buffer| buffer.place != Place::Arena || buffer.len.eval(&sizes) < 110 * 1000)
}

#[test]
fn every_respelling_of_a_fold_is_streamed() {
    for_each_seed(seeds().step_by(3), |seed| {
        check(respell::fold, seed, |compiled, _| stores_no_scores(compiled))
    });
}

#[test]
fn hidden_rows_infinities_and_nan_keep_their_meaning() {
    for_each_seed(seeds().step_by(3), |seed| check(respell::extreme_fold, seed, |_, _| true));
}

#[test]
fn look_alikes_keep_their_meaning() {
    for_each_seed(seeds().step_by(5), |seed| check(respell::fold_look_alike, seed, |_, _| true));
}

#[test]
fn folds_are_streamed_in_both_directions() {
    for_each_seed(seeds().step_by(5), |seed| {
        let compiled = crate::gradients::check(seed, |builder| respell::fold(builder, seed))?;
        let is_streamed = stores_no_scores(&compiled);
        is_streamed
            .then_some(())
            .ok_or_else(|| format!("not fused\n{}", compiled.plan.to_text(&request(4).sizes)))
    });
}

#[test]
fn look_alikes_and_regrouped_products_keep_their_gradients() {
    for_each_seed(seeds().step_by(11), |seed| {
        crate::gradients::check(seed, |builder| respell::fold_look_alike(builder, seed))?;
        crate::gradients::check(seed, |builder| respell::linear_chain(builder, seed)).map(drop)
    });
}

#[test]
fn two_products_with_nothing_between_them_take_linear_time() {
    let is_linear = |compiled: &Compiled, _| {
        compiled.plan.steps.iter().map(|step| step.flops(&request(1000).sizes)).sum::<u64>() < 500 * 1000
    };
    for_each_seed(seeds().step_by(5), |seed| check(respell::linear_chain, seed, is_linear));
}

#[test]
fn a_product_with_one_hot_rows_is_a_lookup() {
    let has_no_product = |compiled: &Compiled, _| {
        compiled.plan.steps.iter().all(|step| step.flops(&request(1000).sizes) < 256 * 1000)
    };
    for seed in 0..4 {
        check(respell::one_hot_product, seed, has_no_product).unwrap();
        crate::gradients::check(seed, |builder| respell::one_hot_product(builder, seed)).unwrap();
    }
}

fn chain(dtype: &str, [rows, inputs, hidden, outputs]: [usize; 4], options: &Options) -> Compiled {
    let program = format!(
        "input X: {dtype}[{rows}, {inputs}]
        input A: {dtype}[{inputs}, {hidden}]
        input B: {dtype}[{hidden}, {outputs}]
        index t < {rows}, i < {inputs}, h < {hidden}, o < {outputs}
        H[t, h] = sum(i) X[t, i] * A[i, h]
        output Y[t, o] = sum(h) H[t, h] * B[h, o]"
    );
    compile_ein(&program, 1, options, &[]).0
}

fn is_regrouped(compiled: &Compiled) -> bool {
    compiled.report.to_text(&compiled.sizes).contains("regrouped product")
}

#[test]
fn products_are_regrouped_only_where_that_pays() {
    let (cpu, gpu) = (Options::new(Target::Cpu), Options::new(Target::Cuda(90)));
    assert!(is_regrouped(&chain("f32", [512, 512, 512, 2], &cpu)));
    assert!(is_regrouped(&chain("bf16", [8192, 64, 8192, 64], &gpu)));
    // A low-rank adapter, a step of decoding, and a pair that costs the same either way.
    for sizes in [[65536, 512, 8, 512], [1, 64, 4096, 64], [512; 4]] {
        let compiled = chain("f32", sizes, &cpu);
        assert!(!is_regrouped(&compiled) && compiled.plan.steps.len() == 2, "{sizes:?}");
    }
}

#[test]
fn a_regrouped_product_does_not_overflow_f16() {
    let (sizes, cpu) = ([256, 4, 256, 4], Options::new(Target::Cpu));
    let compiled = chain("f16", sizes, &cpu);
    assert!(is_regrouped(&compiled));
    let inputs = [("X", [256, 4], 1.0 / 1024.0), ("A", [4, 256], 32.0), ("B", [256, 4], 32.0)].map(
        |(name, shape, x)| {
            (
                name.into(),
                Tensor::from_scalars(DType::F16, [Scalar::Float(x); 1024]).reshaped(shape.into()).unwrap(),
            )
        },
    );
    run_on(&compiled, &compiled.sizes, &inputs, 1e-3).unwrap();
    assert!(!is_regrouped(&chain("f32", sizes, &Options { precision: Some(Math::F16), ..cpu })));
}

/// Compiles statements that follow 4 MiB of scores `S`.
fn with_scores(width: usize, statements: &str, wrt: &[&str]) -> (Compiled, Value) {
    let program = format!(
        "input Q, K, V, U: f32[1024, {width}]
        index i, j < 1024, e < {width}
        S[i, j] = sum(e) Q[i, e] * K[j, e]
        {statements}"
    );
    let (compiled, sizes) = compile_ein(&program, 1, &Options::new(Target::Cpu), wrt);
    let report = compiled.report.to_json(&sizes);
    (compiled, report)
}

#[test]
fn each_fold_is_reported_with_its_kind() {
    let cases = [
        ("output O[i, e] = sum(j) sigmoid(S[i, j]) * V[j, e]", FoldOp::Sum, "sum of weighted values"),
        ("output O[i] = logsumexp(j) S[i, j]", FoldOp::LogSumExp, "log-sum-exp"),
        ("output O[i] = max(j) S[i, j]", FoldOp::Max, "max"),
    ];
    for (statement, op, words) in cases {
        let (compiled, report) = with_scores(16, statement, &["Q"]);
        let [Region::Fold(spec)] = &compiled.report.regions(&compiled.sizes)[..] else {
            panic!("{report:#}")
        };
        assert_eq!((spec.op, spec.queries, spec.keys, spec.width), (op, 1024, 1024, 16));
        let entry = &report["fused"][0];
        assert!(entry["kind"] == "fold" && entry["fold"].as_str().unwrap().starts_with(words), "{report:#}");
        assert!(entry["gradient"] == "streamed too" && report["unfused"][0].is_null(), "{report:#}");
    }
}

#[test]
fn a_stored_matrix_is_reported_with_its_size_and_its_reason() {
    let values = "output O[i, e] = sum(j) W[i, j] * V[j, e]";
    let other = "T[i, j] = sum(e) U[i, e] * V[j, e]";
    let cases = [
        (16, format!("output W[i, j] = sigmoid(S[i, j])\n{values}"), "also an output"),
        (384, format!("W[i, j] = sigmoid(S[i, j])\n{values}"), "384 wide"),
        (384, "M[i] = max(j) S[i, j]\noutput O[i] = sum(j) exp(S[i, j] - M[i])".into(), "over 256 wide"),
        (16, format!("{other}\nW[i, j] = S[i, j] * tanh(T[i, j])\n{values}"), "second product"),
        (
            16,
            format!(
                "{other}\nX[i, j] = S[i, j] * T[i, j]\nW[i, j] = exp(X[i, j] - logsumexp(j) X[i, j])\n{values}"
            ),
            "only one",
        ),
        (
            16,
            format!("M[i] = max(j) S[i, j]\nW[i, j] = where(S[i, j] < M[i] / 2, 0.0, S[i, j])\n{values}"),
            "computed threshold",
        ),
    ];
    for (width, statements, reason) in cases {
        for wrt in [&[][..], &["Q"]] {
            let (_, report) = with_scores(width, &statements, wrt);
            let entries = report["unfused"].as_array().unwrap();
            let is_right = |entry: &Value| {
                entry["bytes"] == 4 << 20 && entry["reason"].as_str().unwrap().contains(reason)
            };
            assert!(matches!(&entries[..], [entry] if is_right(entry)), "{statements}\n{report:#}");
        }
    }
}

#[test]
fn a_hidden_layer_is_not_taken_for_stored_scores() {
    let program = "input X: f32[8192, 64]
        input A, B: f32[64, 256]
        index t < 8192, e < 64, h < 256
        H[t, h] = tanh(sum(e) X[t, e] * A[e, h])
        output Y[t, e] = sum(h) H[t, h] * B[e, h]";
    let (compiled, sizes) = compile_ein(program, 1, &Options::new(Target::Cpu), &["X", "A", "B"]);
    assert!(compiled.report.to_text(&sizes).contains("0 fused, 0 not fused"));
}

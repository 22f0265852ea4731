//! Seeded property tests. `EINFUSE_TEST_SEEDS=FIRST..END` runs other seeds.

use std::collections::BTreeSet;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};

use einfuse_compiler::{Compiled, Equalities, Options, compile_with, verify_plan};
use einfuse_ir::{Builder, Result};
use einfuse_plan::{Math, Sizes, Target};
use einfuse_testkit::{random_graph, request, respell};

use crate::harness::{audit, products, run};

pub type Generator = fn(&mut Builder, u64) -> Result<()>;

/// Whether the draw from a seed compiled to what it should.
type Expectation = fn(&Compiled, u64) -> bool;

pub fn seeds() -> Range<u64> {
    let range = std::env::var("EINFUSE_TEST_SEEDS").unwrap_or("0..1000".into());
    let (first, end) = range.split_once("..").expect("a range such as 0..1000");
    first.parse().unwrap()..end.parse().unwrap()
}

/// Checks one draw: what it fuses to, each rule's two sides, the plan at two sizes, and that it is repeatable.
pub fn check(generate: Generator, seed: u64, is_fused: Expectation) -> Result<(), String> {
    let (first, second) = (request(2 + seed as i64 % 5), request(2 + seed as i64 % 7).sizes);
    let compile = || compile_with(&first, &Options::new(Target::Cpu), |builder| generate(builder, seed));
    let compiled = compile().map_err(|error| error.to_string())?;
    let text = compiled.plan.to_text(&first.sizes) + &compiled.report.to_text(&first.sizes);
    let checks = || {
        audit(&compiled.graph, &first.sizes, seed)?;
        run(&compiled, &first.sizes, seed)?;
        if compiled.plan.admits(&second) {
            run(&compiled, &second, seed)?;
        }
        if !is_fused(&compiled, seed) {
            return Err("not fused".to_owned());
        }
        let again = compile().unwrap();
        let is_repeated = again.plan.to_text(&first.sizes) + &again.report.to_text(&first.sizes) == text;
        is_repeated.then_some(()).ok_or("a second compilation differs".to_owned())
    };
    checks().map_err(|failure| format!("{failure}\n{text}"))
}

/// Runs every seed, and reports the failures together.
pub fn for_each_seed(seeds: impl Iterator<Item = u64>, mut check: impl FnMut(u64) -> Result<(), String>) {
    let outcomes = seeds
        .map(|seed| (seed, catch_unwind(AssertUnwindSafe(|| check(seed))).unwrap_or(Err("panicked".into()))));
    let failures: Vec<(u64, String)> =
        outcomes.filter_map(|(seed, outcome)| Some((seed, outcome.err()?))).collect();
    let summary = failures
        .iter()
        .take(12)
        .map(|(seed, failure)| format!("{seed}: {}", failure.lines().next().unwrap()));
    assert!(
        failures.is_empty(),
        "{} failed\n{}\n\n{}",
        failures.len(),
        summary.collect::<Vec<_>>().join("\n"),
        failures[0].1
    );
}

fn check_all(generate: Generator, is_fused: Expectation) {
    for_each_seed(seeds(), |seed| check(generate, seed, is_fused));
}

/// The kinds of norm and GELU that `explain` names.
pub fn found(compiled: &Compiled, sizes: &Sizes) -> Vec<String> {
    let report = compiled.report.to_json(sizes);
    report["found"].as_array().unwrap().iter().map(|entry| entry["kind"].as_str().unwrap().into()).collect()
}

#[test]
fn every_respelling_of_attention_fuses() {
    check_all(respell::attention, |compiled, _| products(&compiled.plan) == ["attention"]);
}

#[test]
fn relatives_of_attention_leave_no_other_product() {
    check_all(respell::attention_variant, |compiled, _| {
        matches!(products(&compiled.plan)[..], ["attention"] | ["attention", "attention"])
    });
}

#[test]
fn every_respelling_of_a_head_matmul_fuses() {
    check_all(respell::head_matmul, |compiled, _| products(&compiled.plan) == ["head_matmul"]);
}

#[test]
fn every_respelling_of_a_convolution_fuses() {
    check_all(respell::conv, |compiled, _| products(&compiled.plan) == ["conv"]);
}

#[test]
fn every_respelling_of_a_gelu_is_found() {
    check_all(respell::gelu, |compiled, seed| {
        found(compiled, &request(2).sizes) == [["gelu", "gelu_tanh"][seed as usize % 2]]
    });
}

#[test]
fn every_respelling_of_a_norm_is_found_and_needs_no_product() {
    check_all(respell::norm, |compiled, seed| {
        products(&compiled.plan).is_empty()
            && found(compiled, &request(2).sizes) == [["rms_norm", "layer_norm"][seed as usize % 2]]
    });
}

#[test]
fn random_graphs_keep_their_meaning() {
    check_all(random_graph, |_, _| true);
}

/// A GPU's steps merge in ways that the CPU cannot run.
#[test]
fn steps_merge_soundly_for_a_gpu() {
    for_each_seed(seeds(), |seed| {
        let (request, precision) = (request(9), seed.is_multiple_of(2).then_some(Math::F16));
        let options = Options { precision, ..Options::new(Target::Cuda(90)) };
        let compiled = compile_with(&request, &options, |b| respell::square_matrices(b, seed));
        verify_plan(&compiled.map_err(|error| error.to_string())?.plan, &request.sizes)
    });
}

/// A rule that no generator reaches would never have its two sides compared.
#[test]
fn every_rule_fires() {
    use respell::{attention, attention_variant, conv, fold, gelu, head_matmul, linear_chain, norm};
    let generators: [Generator; 10] = [
        attention,
        attention_variant,
        conv,
        fold,
        gelu,
        head_matmul,
        linear_chain,
        norm,
        respell::one_hot_product,
        random_graph,
    ];
    let mut unfired: BTreeSet<&str> = Equalities::rules().collect();
    for (seed, generate) in (0..1000).flat_map(|seed| generators.map(|generate| (seed, generate))) {
        let request = request(3);
        let graph = einfuse_ir::build_with(&request, |builder| generate(builder, seed)).unwrap();
        unfired = &unfired - &audit(&graph, &request.sizes, seed).unwrap();
        if unfired.is_empty() {
            return;
        }
    }
    panic!("no generator makes {unfired:?} fire");
}

//! Choices follow the target, the types and the sizes, and yet a plan made at small sizes is safe at large ones.

use einfuse_compiler::{Options, compile_with};
use einfuse_plan::{DType, Dim, Func, Math, Plan, Target};
use einfuse_testkit::{LENGTH, random_tensor, request, respell};

use crate::harness::{compile_ein, products, run};

const CPU: Target = Target::Cpu;
const GPU: Target = Target::Cuda(90);

/// Two products side by side. Stacking them saves a launch, and costs a copy of their operands.
fn is_stacked(options: &Options, rows: Dim, size: i64, depth: usize) -> bool {
    let mut rng = fastrand::Rng::with_seed(0);
    let weights = [(); 2].map(|()| random_tensor(&mut rng, DType::F32, vec![depth, depth / 4]));
    let compiled = compile_with(&request(size), options, |b| {
        let mut halves = Vec::new();
        for (name, weight) in ["x", "y"].into_iter().zip(&weights) {
            let input = b.input(name.into(), DType::F32, &[rows.clone(), Dim::new(depth as i64)])?;
            let (operand, weight) = (b.unary(Func::Tanh, &input)?, b.constant(weight));
            halves.push(b.matmul(&operand, &weight)?);
        }
        b.concat(&halves, 1).map(|z| b.output("z".into(), &z))
    });
    let compiled = compiled.unwrap();
    assert_eq!(compiled.plan.guards, []);
    if rows.as_const().is_none() {
        run(&compiled, &request(5).sizes, 0).unwrap();
    }
    products(&compiled.plan) == ["head_matmul"]
}

#[test]
fn a_launch_is_worth_a_larger_copy_on_a_gpu() {
    assert!(is_stacked(&Options::new(CPU), Dim::new(4), 1, 64));
    assert!(!is_stacked(&Options::new(CPU), Dim::new(4096), 1, 64));
    assert!(is_stacked(&Options::new(GPU), Dim::new(4096), 1, 64));
}

#[test]
fn the_sizes_at_hand_decide_only_where_large_ones_lose_little() {
    let (cpu, rows) = (Options::new(CPU), || Dim::named(LENGTH.into()));
    assert!(is_stacked(&cpu, rows(), 1, 1024));
    assert!(!is_stacked(&cpu, rows(), 4096, 1024));
    assert!(!is_stacked(&cpu, rows(), 1, 64));
}

#[test]
fn pointwise_work_joins_a_reduction_of_all_of_it_only_while_it_is_small() {
    let source = "dim n\ninput X: f32[n]\nindex i < n\noutput Y[i] = tanh(X[i])\noutput S = sum(i) Y[i]";
    for target in [CPU, GPU] {
        let steps = |size| compile_ein(source, size, &Options::new(target), &[]).0.plan.steps.len();
        assert_eq!([1, 16_000, 100_000].map(steps), [1, 1, 2]);
    }
}

#[test]
fn a_transformer_planned_for_one_token_serves_a_prompt() {
    for (target, precision) in [(CPU, None), (GPU, None), (GPU, Some(Math::Bf16))] {
        let options = Options { precision, ..Options::new(target) };
        let plan =
            |size| compile_with(&request(size), &options, |b| respell::transformer(b, 2)).unwrap().plan;
        let (token, prompt) = (plan(1), request(100_000).sizes);
        let attentions = |plan: &Plan| products(plan).iter().filter(|&&kind| kind == "attention").count();
        assert_eq!((attentions(&token), products(&token)), (2, products(&plan(200))));
        assert!(token.admits(&prompt));
        assert!(token.buffers.iter().all(|buffer| buffer.len.eval(&prompt) < 100_000 * 100_000));
    }
}

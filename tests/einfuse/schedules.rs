//! What plans launch. The snapshots are for typical devices, so they are the same on every machine.

use std::fmt::Write;

use einfuse::{
    CompileOptions, ConvOptions, DType, Graph, Launch, Model, Plan, Precision, Shapes, Target, Tensor, Value,
};

use crate::{counting, on_cpu};

fn built(output: impl FnOnce(&Graph) -> Value) -> Model {
    let graph = Graph::new();
    graph.output("y", &output(&graph));
    graph.build().unwrap()
}

/// Its values differ, or it would be planned as one number.
fn weight(graph: &Graph, name: &str, dtype: DType, shape: &[usize]) -> Value {
    graph.parameter(name, &counting(shape).cast(dtype).unwrap())
}

fn attention(graph: &Graph, dtype: DType, queries: usize, keys: usize) -> Value {
    let [q, k, v] = [("q", queries), ("k", keys), ("v", keys)]
        .map(|(name, rows)| graph.input(name, dtype, [8, rows, 64]));
    (q.matmul(&k.transpose(1, 2)) * 0.125).softmax(-1).matmul(&v)
}

/// A product that a library can do, one with an epilogue that it lacks, and a norm.
fn layer(graph: &Graph) -> Value {
    let linear = |x: Value, name| x.matmul(&weight(graph, name, DType::Bf16, &[1024, 1024]));
    let hidden =
        linear(graph.input("x", DType::Bf16, [4096, 1024]), "up") + weight(graph, "b", DType::Bf16, &[1024]);
    linear(hidden, "down").erf().layer_norm(1e-5)
}

fn decoding(graph: &Graph) -> Value {
    attention(graph, DType::F16, 1, 4096).reshape([1, 512]).matmul(&weight(
        graph,
        "w",
        DType::F16,
        &[512, 2048],
    ))
}

/// Two 3 × 3 convolutions, the second with these filters, and then a depthwise one.
fn convolutions(graph: &Graph, filters: Tensor) -> Value {
    let same = || ConvOptions::new().padding([1, 1]);
    let image = graph.input("x", DType::F32, [1, 3, 32, 32]);
    let first = image.conv(&weight(graph, "first", DType::F32, &[32, 3, 3, 3]), &same()).relu();
    let second = first.conv(&graph.parameter("second", &filters), &same()).relu();
    second.conv(&weight(graph, "third", DType::F32, &[32, 1, 3, 3]), &same().groups(32))
}

/// A running sum, a scatter, a transposition, and a product with no columns.
fn rows(graph: &Graph) -> Value {
    let totals = graph.input("x", DType::F32, [512, 1024]).cumulative_sum(-1);
    let updated =
        totals.put(0, &graph.input("at", DType::I64, [16]), &graph.input("new", DType::F32, [16, 1024]));
    graph.output("transposed", &updated.transpose(0, 1));
    graph.einsum("ij,j->i", &[&updated, &graph.input("v", DType::F32, [1024])])
}

/// The first four taps of each filter are 1, and the others are as given.
fn filters(later: f32) -> Tensor {
    Tensor::new([32, 32, 3, 3], (0..32 * 32 * 9).map(|at| if at % 9 < 4 { 1.0 } else { later }).collect())
        .unwrap()
}

fn assert_schedules(target: Target) {
    let example = |name| Model::load(format!("examples/{name}.ein")).unwrap();
    let programs = [
        ("causal attention in f32", example("attention"), None),
        ("causal attention in bf16", example("attention"), Some(Precision::Bf16)),
        (
            "attention's gradients",
            built(|graph| attention(graph, DType::Bf16, 2048, 2048)).with_gradients(["q", "k", "v"]),
            None,
        ),
        ("a layer", built(layer), None),
        ("decoding", built(decoding), None),
        ("a product for each head", example("per_head"), Some(Precision::F16)),
        ("convolutions", built(|graph| convolutions(graph, filters(0.5))), None),
        ("a convolution's gradients", example("convolution").with_gradients(["image", "filter"]), None),
        ("rows", built(rows), None),
    ];
    let mut text = String::new();
    for (title, model, precision) in programs {
        let shapes = model
            .dims()
            .into_iter()
            .fold(Shapes::new(), |shapes, (name, size)| shapes.dim(name, size.unwrap_or(64)));
        let plan =
            model.compile(&shapes, &CompileOptions::new().target(target).precision(precision)).unwrap();
        _ = writeln!(text, "\n# {title}");
        for (number, step) in plan.steps().into_iter().enumerate() {
            _ = writeln!(text, "{number} {}", step.kind);
            for Launch { name, reason, floor, blocks, .. } in step.launches {
                let blocks = blocks.map(|blocks| format!(" × {blocks}")).unwrap_or_default();
                _ = writeln!(text, "    {name}{blocks}, floor {floor:.1?}: {reason}");
            }
        }
    }
    insta::with_settings!({snapshot_path => "../../snapshots", prepend_module_to_snapshot => false, omit_expression => true}, {
        insta::assert_snapshot!(format!("schedule_{target}"), text.trim());
    });
}

#[test]
fn on_sm_80() {
    assert_schedules(Target::Cuda(80));
}

#[test]
fn on_sm_90() {
    assert_schedules(Target::Cuda(90));
}

#[test]
fn on_the_cpu() {
    assert_schedules(Target::Cpu);
}

#[test]
fn a_session_lists_the_fallback_that_its_weights_force() {
    let second = |plan: Plan| {
        plan.steps().into_iter().filter(|step| step.kind == "conv").nth(1).unwrap().launches[0].name
    };
    let [even, masked] = [0.5, 0.0].map(|later| built(|graph| convolutions(graph, filters(later))));
    let unread = masked.compile(&Shapes::new(), &CompileOptions::new().target(Target::Cpu)).unwrap();
    let [even, masked] = [even, masked].map(|model| on_cpu(&model).plan(&Shapes::new()).unwrap());
    assert_eq!([unread, even, masked].map(second), ["winograd", "winograd", "gemm"]);
}

#[test]
fn a_floor_counts_only_the_keys_that_a_mask_leaves() {
    let floor = |condition: &str| {
        let program = format!(
            "input Q, K, V: f32[4096, 64]\nindex i, j < 4096, e, f < 64
             S[i, j] = where({condition}, sum(e) Q[i, e] * K[j, e], -inf)
             output O[i, f] = sum(j) exp(S[i, j] - logsumexp(j) S[i, j]) * V[j, f]"
        );
        let options = CompileOptions::new().target(Target::Cpu);
        let plan = Model::from_ein(&program).unwrap().compile(&Shapes::new(), &options).unwrap();
        plan.steps()
            .iter()
            .flat_map(|step| &step.launches)
            .map(|launch| launch.floor.as_secs_f64())
            .sum::<f64>()
    };
    let ratio = floor("j <= i") / floor("j <= i and j > i - 256");
    assert!((7.5..8.5).contains(&ratio), "{ratio}");
}

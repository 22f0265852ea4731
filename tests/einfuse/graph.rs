//! Building and extending models in Rust.

use einfuse::{
    CompileOptions, ConvOptions, DType, Error, Graph, Model, Shapes, Target, Tensor, Value, shape,
};

use crate::{counting, on_cpu, values};

/// `x` is [[0, 1, 2], [3, 4, 5]], with both lengths left open.
#[track_caller]
fn assert_gives(build: impl Fn(&Graph, &Value) -> Value, shape: &[usize], expected: &[f64]) {
    let graph = Graph::new();
    graph.output("y", &build(&graph, &graph.input("x", DType::F32, ["rows", "columns"])));
    let outputs = on_cpu(&graph.build().unwrap()).run([("x", counting(&[2, 3]))]).unwrap();
    let actual = values(&outputs["y"]);
    assert_eq!((outputs["y"].shape(), actual.len()), (shape, expected.len()));
    assert!(actual.iter().zip(expected).all(|(a, e)| (a - e).abs() <= 1e-5 * e.abs().max(1.0)), "{actual:?}");
}

#[test]
fn pointwise() {
    assert_gives(|_, x| 10.0 - x * 2 / 4 + -x, &[2, 3], &[10.0, 8.5, 7.0, 5.5, 4.0, 2.5]);
    assert_gives(
        |_, x| (x.greater(0) & !x.greater_equal(4) | x.equal(5)).select(x.pow(2), -1),
        &[2, 3],
        &[-1.0, 1.0, 4.0, 9.0, -1.0, 25.0],
    );
    assert_gives(
        |_, x| (x - 2).relu().minimum(2.5).cast(DType::I32) * 3,
        &[2, 3],
        &[0.0, 0.0, 0.0, 3.0, 6.0, 6.0],
    );
    assert_gives(|_, x| (x.slice(0, ..1) - 1).gelu(), &[1, 3], &[-0.158_655_25, 0.0, 0.841_344_75]);
}

#[test]
fn reductions() {
    assert_gives(|_, x| x.sum(0), &[3], &[3.0, 5.0, 7.0]);
    assert_gives(|_, x| x.mean(-1) + x.max(1) * x.min(1), &[2], &[1.0, 19.0]);
    assert_gives(|_, x| (-x).argsort(1).cast(DType::F32), &[2, 3], &[2.0, 1.0, 0.0, 2.0, 1.0, 0.0]);
    assert_gives(|_, x| x.cumulative_sum(0), &[2, 3], &[0.0, 1.0, 2.0, 3.0, 5.0, 7.0]);
    assert_gives(|_, x| x.layer_norm(1.0 / 3.0), &[2, 3], &[-1.0, 0.0, 1.0, -1.0, 0.0, 1.0]);
    assert_gives(|_, x| x.slice(0, ..1).rms_norm(7.0 / 3.0), &[1, 3], &[0.0, 0.5, 1.0]);
}

#[test]
fn log_space_is_stable_along_either_axis() {
    let (down, across) = ((1.0 + (-3.0_f64).exp()).ln(), (1.0 + (-1.0_f64).exp() + (-2.0_f64).exp()).ln());
    assert_gives(|_, x| (x + 1000).log_sum_exp(0), &[3], &[1003.0, 1004.0, 1005.0].map(|max| max + down));
    assert_gives(
        |_, x| (x + 1e6).log_softmax(0),
        &[2, 3],
        &[3.0, 3.0, 3.0, 0.0, 0.0, 0.0].map(|gap| -gap - down),
    );
    assert_gives(|_, x| (x + 1e6).softmax_stats(1).0, &[2], &[1e6 + 2.0, 1e6 + 5.0]);
    assert_gives(|_, x| (x + 1e6).softmax_stats(-1).1, &[2], &[across; 2]);
    assert_gives(|_, x| (x * 1000).softmax(0), &[2, 3], &[0.0, 0.0, 0.0, 1.0, 1.0, 1.0]);
}

#[test]
fn log_space_results_share_one_kernel() {
    let graph = Graph::new();
    let x = graph.input("x", DType::F32, [40, 300]);
    let (max, log_sum) = x.softmax_stats(-1);
    for (name, value) in [("m", max), ("l", log_sum), ("lse", x.log_sum_exp(-1)), ("y", x.log_softmax(-1))] {
        graph.output(name, &value);
    }
    let plan = graph.build().unwrap().compile(&Shapes::new(), &CompileOptions::new()).unwrap();
    assert_eq!(plan.steps().len(), 1, "{plan}");
}

#[test]
fn layouts() {
    let indices = |graph: &Graph| graph.constant(&Tensor::new([2], vec![-1_i32, 0]).unwrap());
    assert_gives(|_, x| x.transpose(0, 1).reshape([-1]), &[6], &[0.0, 3.0, 1.0, 4.0, 2.0, 5.0]);
    assert_gives(
        |_, x| x.unsqueeze(0).permute([2, 0, 1]).flatten(0, 1),
        &[3, 2],
        &[0.0, 3.0, 1.0, 4.0, 2.0, 5.0],
    );
    assert_gives(|_, x| x.slice(1, -2..).slice(0, 1..=1).squeeze(0), &[2], &[4.0, 5.0]);
    assert_gives(|_, x| x.slice(1, ..-2).pad(1, 1, 0, 9.0), &[2, 2], &[9.0, 0.0, 9.0, 3.0]);
    assert_gives(|_, x| x.max(1).broadcast_to(shape![2, "rows"]), &[2, 2], &[2.0, 5.0, 2.0, 5.0]);
    assert_gives(
        |g, x| g.concat(&[&x.sum(1), &g.arange("columns").cast(DType::F32)], 0),
        &[5],
        &[3.0, 12.0, 0.0, 1.0, 2.0],
    );
    assert_gives(|g, x| x.take(1, &indices(g)), &[2, 2], &[2.0, 0.0, 5.0, 3.0]);
    assert_gives(
        |g, x| x.put(1, &indices(g), &-x.slice(1, 1..)),
        &[2, 3],
        &[-2.0, 1.0, -1.0, -5.0, 4.0, -4.0],
    );
}

#[test]
fn products() {
    assert_gives(|_, x| x.matmul(&x.transpose(0, 1)), &[2, 2], &[5.0, 14.0, 14.0, 50.0]);
    assert_gives(|g, x| g.einsum("ij -> j", &[x]), &[3], &[3.0, 5.0, 7.0]);
    assert_gives(
        |g, x| g.einsum("ij,kj,kl->li", &[x, x, x]),
        &[3, 2],
        &[42.0, 150.0, 61.0, 214.0, 80.0, 278.0],
    );
    let options = ConvOptions::new().stride([1, 2]).uneven_padding([0, 1], [0, 0]);
    let convolve = |g: &Graph, x: &Value| {
        x.unsqueeze(0).unsqueeze(0).conv(&g.constant(&counting(&[1, 1, 2, 2])), &options)
    };
    assert_gives(convolve, &[1, 1, 1, 2], &[9.0, 25.0]);
}

fn mistake(build: impl Fn(&Graph, &Value) -> Value) -> String {
    let graph = Graph::new();
    graph.output("y", &build(&graph, &graph.input("x", DType::F32, shape!["rows", 3])));
    graph.build().unwrap_err().to_string()
}

#[test]
fn a_mistake_that_needs_no_sizes_is_found_by_build_with_its_line() {
    let (line, message) = (line!(), mistake(|_, x| x + x.cast(DType::F16)));
    assert!(message.starts_with(&format!("`add` at {}:{line}:", file!())), "{message}");
    for (message, cause) in [
        (mistake(|_, x| x.sum(2).named("total")), "`total` at tests/einfuse/graph.rs"),
        (mistake(|_, x| x.softmax(-3)), "axis -3 does not exist in a tensor of rank 2"),
        (mistake(|_, x| x.cast(DType::I32) * 0.5), "i32 cannot hold 0.5"),
        (mistake(|_, x| x.reshape([-1, -1])), "only one length can be -1"),
        (mistake(|_, x| x.slice(1, 2..9)), "has length 3, but is read from 2 to 8"),
        (mistake(|_, x| x.sum(0).matmul(&x.sum(0).slice(0, 1..))), "[3] and [2]"),
        (mistake(|g, x| g.einsum("ij->k", &[x])), "must appear in an operand"),
        (mistake(|g, _| g.input("x", DType::F32, [1])), "`x` is declared twice"),
        (mistake(|_, x| x + Graph::new().arange(3)), "belongs to another graph"),
    ] {
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn a_shape_that_works_at_some_sizes_is_judged_at_those_given() {
    let graph = Graph::new();
    graph.output("y", &graph.input("x", DType::F32, ["length"]).reshape([-1, 11]));
    let session = on_cpu(&graph.build().unwrap());
    assert_eq!(session.run([("x", counting(&[22]))]).unwrap()["y"].shape(), [2, 11]);
    let error = session.run([("x", counting(&[23]))]).unwrap_err();
    assert!(
        matches!(&error, Error::InvalidModel(message) if message.contains("[23] cannot be reshaped")),
        "{error}"
    );
}

const TWO_OUTPUTS: &str = "dim n\ninput X: f32[n, 2]\nindex i, k < n, j < 2
output double[i, j] = 2 * X[i, j]\noutput gram[i, k] = sum(j) X[i, j] * X[k, j]";

#[test]
fn a_loaded_model_can_be_extended() {
    let graph = Model::from_ein(TWO_OUTPUTS).unwrap().extend();
    let weights = graph.input("weights", DType::F32, shape!["n", 1]);
    graph.output("pooled", &(graph.value("double").unwrap() * weights).sum(0));
    let error = graph.value("doubel").unwrap_err().to_string();
    assert!(error.contains("did you mean `double`?"), "{error}");

    let outputs = on_cpu(&graph.build().unwrap())
        .run([("X", counting(&[3, 2])), ("weights", counting(&[3, 1]))])
        .unwrap();
    assert_eq!((outputs.len(), values(&outputs["pooled"])), (1, vec![20.0, 26.0]));
}

#[test]
fn selecting_outputs_drops_the_work_of_the_others() {
    let model = Model::from_ein(TWO_OUTPUTS).unwrap().select_outputs(["double"]).unwrap();
    let plan = model.compile(&Shapes::new().dim("n", 5), &CompileOptions::new().target(Target::Cpu)).unwrap();
    assert_eq!(
        (model.outputs(), plan.count("matmul"), &plan.outputs()[0].shape[..]),
        (&["double".into()][..], 0, &[5, 2][..])
    );
}

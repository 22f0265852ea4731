//! Models and requests that are too large, and the largest that are not.

use std::fs;
use std::process::Command;

use einfuse::{
    CompileOptions, DType, Error, Graph, Model, Session, SessionOptions, Shapes, Target, Tensor, Tensors, f16,
};
use einfuse_ir::limits::{self as graph, Limit};
use einfuse_onnx::proto::{FunctionProto, SparseTensorProto};
use {einfuse_ein::limits as ein, einfuse_onnx::limits as onnx};

use crate::fuzz::author::{self, Draft, int, ints, node, stored};
use crate::{counting, on_cpu, values};

/// What the command says as it fails with status 1, when it has 1 GiB of address space.
#[track_caller]
fn refusal(command: &str, file: &str, contents: impl AsRef<[u8]>) -> String {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join(file), contents).unwrap();
    fs::write(folder.path().join("out.npz"), "precious").unwrap();
    let script = format!("ulimit -v 1048576 && exec \"$0\" {command} {file}");
    let mut shell = Command::new("sh");
    let output =
        shell.current_dir(&folder).args(["-c", &script, env!("CARGO_BIN_EXE_einfuse")]).output().unwrap();
    let notes = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.code() == Some(1) && notes.len() < 2000, "{}: {notes:.2000}", output.status);
    assert_eq!(fs::read(folder.path().join("out.npz")).unwrap(), b"precious");
    notes
}

#[track_caller]
fn assert_past(limit: Limit, file: &str, contents: impl AsRef<[u8]>) {
    assert_names(limit, file, &refusal("plan --target cpu", file, contents));
}

/// With gradients a model is one straight graph, where it would otherwise be a program.
#[track_caller]
fn assert_straight_model_past(limit: Limit, model: Draft) {
    assert_names(limit, "big.onnx", &refusal("plan --target cpu --grad x", "big.onnx", model.bytes()));
}

#[track_caller]
fn assert_names(limit: Limit, file: &str, notes: &str) {
    assert!(notes.contains(&limit.passed().to_string()) && notes.contains(file), "{notes}");
    let row = format!("| {limit} | {} |", limit.what);
    assert!(include_str!("../../docs/limits.md").contains(&row), "the manual lacks `{row}`");
}

#[track_caller]
fn assert_model_past(limit: Limit, model: Draft) {
    assert_past(limit, "big.onnx", model.bytes());
}

fn repeated(count: usize, item: impl Fn(usize) -> String, between: &str) -> String {
    (0..count).map(item).collect::<Vec<_>>().join(between)
}

fn with_x(nodes: &[&str]) -> Draft {
    Draft::new(nodes).input("x", DType::F32, "2")
}

/// `x` after some rounds of a body that takes `a` to `b`.
fn looping(rounds: i64, body: Draft) -> Draft {
    let body = body.outputs("go, b").input("i", DType::I64, "").input("go", DType::Bool, "");
    let draft = with_x(&["y = Loop(rounds, , x)"]).weight("rounds", int(rounds));
    draft.subgraph("body", body.input("a", DType::F32, "2"))
}

#[test]
fn programs_past_a_limit_are_refused() {
    let names = |count: usize| repeated(count + 1, |n| format!("a{n}"), ", ");
    let (indices, axes) = (names(ein::INDICES.most), "1, ".repeat(graph::RANK.most + 1));
    for (limit, program) in [
        (ein::BYTES, " ".repeat(ein::BYTES.most + 1)),
        (ein::NESTING, format!("output Y = {}1", "-".repeat(ein::NESTING.most))),
        (ein::INDICES, format!("index {indices} < 2\noutput Y[{indices}] = 1")),
        (graph::RANK, format!("input X: f32[{axes}]\noutput X")),
        (graph::ELEMENTS, "index i, j, k < 100000\noutput Y[i, j, k] = i + j + k".into()),
        (graph::REACH, "input X: f32[2, 1000] pad 0\noutput Y = X[200000000000000, 0]".into()),
        (graph::INPUTS, format!("input {}: f32", names(graph::INPUTS.most))),
        (graph::OUTPUTS, repeated(graph::OUTPUTS.most + 1, |n| format!("output a{n} = 1"), "\n")),
        (graph::DIMENSIONS, format!("dim {}", names(graph::DIMENSIONS.most))),
    ] {
        assert_past(limit, "big.ein", program);
    }
}

#[test]
fn files_past_a_limit_are_refused_before_they_are_decoded() {
    // Two messages end to end are one, with their lists joined.
    let copies = |part: Draft, count: usize| part.bytes().repeat(count);
    let with_nodes = |nodes| {
        let mut draft = Draft::new(&[]);
        draft.graph().node = nodes;
        draft
    };
    assert_past(onnx::NODES, "big.onnx", copies(with_nodes(vec![Default::default(); 1025]), 1024));
    let wide = node(&format!("y = Sum({})", "x,".repeat(4096)));
    assert_past(onnx::RECORDS, "big.onnx", copies(with_nodes(vec![wide]), 1024));

    let nest = |inner: Draft, _| Draft::new(&["y = If(c)"]).subgraph("then_branch", inner);
    assert_model_past(onnx::NESTING, (0..200).fold(Draft::new(&[]), nest));
    let mut sparse = with_x(&["y = Identity(w)"]);
    let (values, indices) = (Some(stored("w", &author::counting(&[1]))), Some(stored("", &ints(&[0]))));
    sparse.graph().sparse_initializer.push(SparseTensorProto { values, indices, dims: vec![1 << 29] });
    assert_model_past(onnx::SPARSE_BYTES, sparse);
}

#[test]
fn models_that_unfold_past_a_limit_are_refused() {
    let negation = || Draft::new(&["b = Neg(a)"]);
    assert_straight_model_past(onnx::ROUNDS, looping(i64::MAX, negation()));
    let wide = format!("unused = Sum({})", "a,".repeat(5000));
    assert_straight_model_past(onnx::OPERANDS, looping(2000, Draft::new(&[&wide, "b = Neg(a)"])));
    let parts = ["big = Expand(x, shape)", "parts = SplitToSequence(big)", "y = SequenceLength(parts)"];
    assert_model_past(onnx::SEQUENCE, with_x(&parts).weight("shape", ints(&[1 << 30, 2])));
    assert_model_past(onnx::DETERMINANT, Draft::new(&["y = Det(x)"]).input("x", DType::F32, "257, 257"));
    let spreading = Draft::new(&["y = ConvTranspose(x, w) strides=[100003] dilations=[2]"]);
    let spreading = spreading.input("x", DType::F32, "1, 1, 2").input("w", DType::F32, "1, 1, 70000");
    assert_model_past(onnx::DILATED_TAPS, spreading);

    // Each function calls the next twice.
    let mut doubling = with_x(&["y = local.F0(x)"]);
    let function = |n: usize| FunctionProto {
        name: format!("F{n}"),
        domain: "local".into(),
        input: vec!["x".into()],
        output: vec!["y".into()],
        node: match n {
            25 => (0..100)
                .map(|n| node(&format!("unused{n} = Neg(x)")))
                .chain([node("y = Identity(x)")])
                .collect(),
            _ => [format!("a = local.F{}(x)", n + 1), format!("y = local.F{}(a)", n + 1)]
                .map(|text| node(&text))
                .into(),
        },
        ..Default::default()
    };
    doubling.proto.functions = (0..=25).map(function).collect();
    assert_model_past(onnx::NODES, doubling);
}

#[test]
fn a_graph_past_the_limit_on_operations_is_refused() {
    let sum = format!("b = Sum({})", "a,".repeat(1000));
    assert_straight_model_past(graph::OPERATIONS, looping(2000, Draft::new(&[&sum])));
}

#[test]
fn shapes_that_take_too_much_working_out_are_refused() {
    let counted = |nodes: &[&str], length: i64| {
        with_x(nodes).weight("zero", int(0)).weight("one", int(1)).weight("length", int(length))
    };
    let range = "r = Range(zero, length, one)";
    assert_model_past(graph::LISTED_LENGTHS, counted(&[range, "y = Reshape(x, r)"], 1 << 40));
    let by_least = [range, "least = ReduceMin(r)", "y = Reshape(x, least)"];
    assert_model_past(graph::FOLDED_AT_ONCE, counted(&by_least, 1 << 40));
    let sum = format!("q = Max({})", "r,".repeat(100));
    let by_sum = [range, &sum, "least = ReduceMin(q)", "y = Reshape(x, least)"];
    assert_model_past(graph::FOLDED_IN_ALL, counted(&by_sum, 1 << 20));
    assert_straight_model_past(graph::FIXED_INPUT, with_x(&by_least[1..]).input("r", DType::I64, "5000"));
}

#[test]
fn a_model_past_the_limit_on_guards_is_refused() {
    let lines = repeated(graph::GUARDS.most + 1, |k| format!("index i{k} < {} * n - m", 10_000 - k), "\n");
    let model = Model::from_ein(&format!("dim n, m\n{lines}\noutput Y = 1")).unwrap();
    let error =
        model.compile(&Shapes::new().dim("n", 1).dim("m", 1), &CompileOptions::new().target(Target::Cpu));
    assert!(matches!(error, Err(Error::Unsupported(message)) if message.contains(graph::GUARDS.what)));
}

#[test]
fn a_run_that_memory_cannot_hold_is_refused() {
    let row = "dim n\ninput X: f32[n]\nindex i, j, k < n\n";
    let outer = "output Y[i, j] = X[i] * X[j]";
    let squared = "P[i, j] = X[i] - X[j]\noutput Y = max(i, j) sum(k) P[i, k] * P[k, j]";
    for (command, program, cause) in [
        ("run -o out.npz --dim n=1000000000", "output Y[i] = X[i]", "the random inputs"),
        ("run -o out.npz --dim n=20000", outer, "a tensor"),
        ("run -o out.npz --dim n=10000000", outer, "no room in memory"),
        ("run -o out.npz --dim n=20000", squared, "a run needs"),
        ("check --dim n=500", squared, "the float64 reference"),
    ] {
        let notes =
            refusal(&format!("{command} --device cpu --threads 1"), "big.ein", format!("{row}{program}"));
        assert!(notes.contains("no room in memory") && notes.contains(cause), "{command}: {notes}");
    }
}

#[test]
fn weights_that_memory_could_hold_only_one_by_one_are_refused() {
    // Each layer derives a weight of 4 GiB from a row, a column and a number of its own.
    let layer = |n| format!("w{n} = Add(square, c{n})\nx{} = MatMul(x{n}, w{n})", n + 1);
    let nodes = format!("square = Add(row, column)\n{}", repeated(4000, layer, "\n"));
    let draft = Draft::new(&nodes.lines().collect::<Vec<_>>()).input("x0", DType::F32, "1, 32768");
    let draft =
        draft.weight("row", author::counting(&[32768])).weight("column", author::counting(&[32768, 1]));
    let draft =
        (0..4000).fold(draft, |draft, n| draft.weight(&format!("c{n}"), author::floats(&[1], &[n.into()])));
    let notes = refusal("run --device cpu --threads 1", "big.onnx", draft.bytes());
    assert!(notes.contains("no room in memory") && notes.contains("derived and packed weights"), "{notes}");
}

#[test]
fn a_session_outlives_requests_that_are_too_large() {
    let program = "dim n\ninput X: f32[n]\nindex i, j, k < n\noutput Y[i, j] = max(k) X[i] * X[j] * X[k]";
    let model = Model::from_ein(program).unwrap();
    let session = on_cpu(&model);
    let run = |length| session.run([("X", counting(&[length]))]).map(|outputs| values(&outputs["Y"]));
    assert_eq!(run(2).unwrap(), [0.0, 0.0, 0.0, 1.0]);
    // The plan that is kept would serve this size, were it not for the limit.
    assert!(matches!(run(1 << 20), Err(Error::Unsupported(message)) if message.contains("2^48")));
    assert_eq!((run(2).unwrap().len(), session.counters().plans_made), (4, 1));

    assert!(matches!(Tensor::zeros(DType::F64, [1 << 50]), Err(Error::OutOfMemory(_))));
    let crowded = Session::with_options(&model, &SessionOptions::new().threads(usize::MAX));
    assert!(matches!(crowded, Err(Error::InvalidOption(_))));
}

#[test]
fn lengths_that_would_be_huge_polynomials_are_pinned() {
    let squares: Vec<String> = (0..60).map(|n| format!("s{} = Mul(s{n}, s{n})", n + 1)).collect();
    let nodes = ["s0 = Shape(x)"].into_iter().chain(squares.iter().map(String::as_str));
    let squaring =
        Draft::new(&nodes.chain(["y = Expand(x, s60)"]).collect::<Vec<_>>()).input("x", DType::F32, "n");
    let outputs = on_cpu(&Model::from_onnx(squaring.bytes()).unwrap()).run([("x", counting(&[1]))]).unwrap();
    assert_eq!(outputs["y"].shape(), [1]);

    let padding = Draft::new(&["y = Pad(x, pads)"]).input("x", DType::F32, &"?,".repeat(40));
    let model = Model::from_onnx(padding.weight("pads", ints(&[[0; 40], [1; 40]].concat())).bytes()).unwrap();
    let plan = model.compile(&Shapes::new().shape("x", [1; 40]), &CompileOptions::new().target(Target::Cpu));
    assert_eq!(plan.unwrap().outputs()[0].shape, [2; 40]);
}

/// Runs `count` copies of some nodes, which take `{a}` to `{b}`, on the 2 MiB stack of a test's thread.
fn run_chain(count: usize, link: &[&str], end: &str) -> Vec<f64> {
    let mut draft = Draft::new(&[]).outputs("y").input("v0", DType::F32, "2");
    let text =
        |n: usize, text: &str| text.replace("{a}", &format!("v{n}")).replace("{b}", &format!("v{}", n + 1));
    let nodes = (0..count).flat_map(|n| link.iter().map(move |link| text(n, link))).chain([text(count, end)]);
    draft.graph().node = nodes.map(|text| node(&text)).collect();
    let draft = draft.weight("first", ints(&[0, 1])).weight("more", author::counting(&[3]));
    values(&on_cpu(&Model::from_onnx(draft.bytes()).unwrap()).run([("v0", counting(&[2]))]).unwrap()["y"])
}

#[test]
fn long_chains_exhaust_neither_the_stack_nor_memory() {
    assert_eq!(run_chain(100_000, &["{b} = Add({a}, v0)"], "y = Neg({a})"), [0.0, -100_001.0]);
    assert_eq!(run_chain(5000, &["{b} = Pad({a}, first)"], "y = ReduceSum({a})"), [1.0]);
    assert_eq!(run_chain(5000, &["{b} = Concat({a}, more) axis=0"], "y = Gather({a}, first)"), [0.0, 1.0]);
}

#[test]
fn pieces_that_are_joined_again_are_what_they_were_cut_from() {
    for count in [100, 20_000] {
        let nodes =
            ["parts = SplitToSequence(x)", "whole = ConcatFromSequence(parts) axis=0", "y = Neg(whole)"];
        let model = Model::from_onnx(Draft::new(&nodes).input("x", DType::F32, &count.to_string()).bytes());
        let session = on_cpu(&model.unwrap());
        let outputs = session.run([("x", counting(&[count]))]).unwrap();
        assert!(values(&outputs["y"]).into_iter().eq((0..count).map(|n| -(n as f64))));
        assert_eq!(session.plan(&Shapes::new()).unwrap().steps().len(), 1);
    }
}

#[test]
fn an_e_graph_at_its_limit_gives_a_right_plan_and_says_so() {
    // Each pair of chains can be rewritten as one chain over a pair.
    let graph = Graph::new();
    let x = graph.input("x", DType::F32, [2]);
    let chains: Vec<_> = (0..24).map(|n| (0..40).fold((&x + n).sin(), |y, _| y.tanh())).collect();
    for (a, b) in (0..24).flat_map(|a| (0..24).map(move |b| (a, b))) {
        graph.output(&format!("y{a}_{b}"), &graph.concat(&[&chains[a], &chains[b]], 0));
    }
    let (session, inputs) = (on_cpu(&graph.build().unwrap()), Tensors::from_iter([("x", counting(&[2]))]));
    crate::common::run_checked("pairs", &session, &inputs);
    assert!(session.plan(&Shapes::new()).unwrap().explain().contains("stopped at its limit"));
}

#[test]
fn products_and_attention_read_past_2_to_the_31() {
    const PITCH: usize = 1 << 30;
    let program = format!(
        "input X: f16[{}]\nindex i, j < 3, k < 16
        output P[i, j] = sum(k) X[{PITCH}*i + k] * X[{PITCH}*j + k]
        S[i, j] = sum(k) X[{PITCH}*i + k] * X[{PITCH}*j + k] * 100
        output O[i, k] = sum(j) exp(S[i, j] - logsumexp(j) S[i, j]) * X[{PITCH}*j + k]",
        2 * PITCH + 16
    );
    let mut bits = vec![0_u16; 2 * PITCH + 16];
    (0..3).for_each(|row| bits[row * PITCH + row] = f16::from_f32(row as f32 + 1.0).to_bits());
    let x = Tensor::new([bits.len()], bytemuck::cast_vec::<u16, f16>(bits)).unwrap();
    let outputs = on_cpu(&Model::from_ein(&program).unwrap()).run([("X", x)]).unwrap();
    assert_eq!(values(&outputs["P"]), [1.0, 0.0, 0.0, 0.0, 4.0, 0.0, 0.0, 0.0, 9.0]);
    assert_eq!(values(&outputs["O"])[32..36], [0.0, 0.0, 3.0, 0.0]);
}

#[test]
fn positions_past_2_to_the_31_are_read() {
    crate::common::check_far_reads(&on_cpu);
}

//! The structure of a model: order, names, functions and control flow.

use einfuse_core::DType;
use einfuse_ir::{Error, Request, SEED_INPUT, Source};
use einfuse_onnx::Model;
use einfuse_onnx::proto::{FunctionProto, TensorProto};

use crate::author::*;

fn with_x(nodes: &[&str]) -> Draft {
    Draft::new(nodes).input("x", DType::F32, "2")
}

fn x() -> [(&'static str, einfuse_core::Tensor); 1] {
    [("x", floats(&[2], &[-1.0, 2.0]))]
}

fn function(name: &str, inputs: &[&str], nodes: &[&str]) -> FunctionProto {
    FunctionProto {
        name: name.into(),
        domain: "local".into(),
        input: inputs.iter().map(|&input| input.into()).collect(),
        output: vec!["y".into()],
        node: nodes.iter().map(|text| node(text)).collect(),
        ..Default::default()
    }
}

#[test]
fn nodes_may_come_in_any_order_and_at_any_depth() {
    let nodes: Vec<String> = (0..50_001).rev().map(|n| format!("v{} = Neg(v{n})", n + 1)).collect();
    let draft = Draft::new(&nodes.iter().map(String::as_str).collect::<Vec<_>>()).outputs("v50001");
    assert_close(&draft.run(&[("v0", floats(&[1], &[3.0]))]).unwrap()[0], &[1], &[-3.0]);
}

#[test]
fn broken_graphs_name_the_node() {
    assert_refused(with_x(&["a = Add(x, b)", "b = Neg(a)"]).open(), &["node `b` (Neg)", "cycle"]);
    assert_refused(with_x(&["y = Add(x, z)"]).open(), &["node `y` (Add)", "`z`", "nothing defines"]);
    assert_refused(with_x(&["y = Neg(x)", "y = Abs(x)"]).open(), &["(Abs)", "`y` is defined twice"]);
    assert_refused(with_x(&["y = Neg(x)"]).outputs("z").open(), &["output `z`"]);
    assert_refused(with_x(&["y = Add(x)"]).run(&x()), &["node `y`", "at least 2"]);
    assert_refused(with_x(&["y, z = Neg(x)"]).run(&x()), &["node `y`", "names 2 outputs"]);
    assert_refused(
        with_x(&["y = Softmax(x) axis=0.5"]).run(&x()),
        &["node `y`", "`axis` must be an integer"],
    );
    assert_refused(with_x(&["y = Concat(x, x)"]).run(&x()), &["node `y`", "`axis` is missing"]);
    assert_refused(with_x(&["y = Gelu(x) approximate=fast"]).run(&x()), &["`fast`", "none, tanh"]);
}

#[test]
fn all_that_is_lacking_is_listed_at_once() {
    let mut draft = with_x(&[
        "dead = TfIdfVectorizer(x)",
        "a = TfIdfVectorizer(x)",
        "b = TfIdfVectorizer(a)",
        "c = local.F(b)",
        "d = Add(c, packed) broadcast=1",
        "y = If(d)",
    ])
    .subgraph("then_branch", Draft::new(&["t = other.Thing(x)"]));
    draft.proto.functions.push(function("F", &["a"], &["y = StringSplit(a)"]));
    draft.graph().initializer.push(TensorProto {
        name: "packed".into(),
        data_type: 23,
        ..Default::default()
    });
    let Err(Error::Unsupported(message)) = draft.open() else { panic!("it is not refused as unsupported") };
    let expected = [
        "the model needs what einfuse does not support:",
        "  the attribute `broadcast` of Add, at `d`",
        "  the element type float4e2m1, at `packed`",
        "  the operator StringSplit, at `y`",
        "  the operator TfIdfVectorizer, at `a` and 1 more",
        "  the operator other.Thing, at `t`",
    ];
    assert_eq!(message, expected.join("\n"));
    assert_refused(with_x(&["y = Neg(x)"]).opset(99).open(), &["opset 99"]);
}

#[test]
fn any_tensor_can_be_an_output() {
    let model = with_x(&["a = Neg(x)", "y = Relu(a)"]).open().unwrap();
    assert_refused(model.clone().with_outputs(&["b"]), &["no tensor named `b`"]);
    let outputs = run(&model.with_outputs(&["a", "y"]).unwrap(), &x()).unwrap();
    assert_eq!(outputs.iter().map(values).collect::<Vec<_>>(), [[1.0, -2.0], [1.0, 0.0]]);

    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, with_x(&["a = Neg(x)", "y = TfIdfVectorizer(a)"]).bytes()).unwrap();
    assert_refused(Model::open(&file), &["TfIdfVectorizer"]);
    let part = Model::open_with(file.path(), Some(&["a".into()]), Default::default());
    assert_eq!(part.unwrap().signature().outputs, ["a".into()]);
}

#[test]
fn functions_take_attributes_defaults_and_optional_inputs() {
    let mut draft = with_x(&["a = local.Outer(x) slope=0.5", "b = local.Outer(x)", "c = local.Inner(x, w)"])
        .weight("w", floats(&[], &[1.0]))
        .outputs("a, b, c");
    let outer = function("Outer", &["x"], &["y = local.Inner(x) leak=@slope"]);
    draft.proto.functions = vec![
        FunctionProto { attribute_proto: vec![attribute("slope=0.25")], ..outer },
        function("Inner", &["x", "top"], &["a = LeakyRelu(x) alpha=@leak", "y = Clip(a, , top)"]),
    ];
    let outputs = draft.run(&x()).unwrap();
    for (output, expected) in outputs.iter().zip([[-0.5, 2.0], [-0.25, 2.0], [-0.01, 1.0]]) {
        assert_close(output, &[2], &expected);
    }
}

#[test]
fn a_function_has_its_own_opset() {
    let mut draft = Draft::new(&["y = local.F(x)"]);
    let body = function("F", &["x"], &["y = Softmax(x) axis=0"]);
    draft.proto.functions.push(FunctionProto { opset_import: vec![opset("", 11)], ..body });
    assert_close(&draft.run(&[("x", floats(&[2, 2], &[1.0; 4]))]).unwrap()[0], &[2, 2], &[0.25; 4]);
}

#[test]
fn endless_recursion_is_an_error() {
    let mut draft = with_x(&["y = local.F(x)"]);
    draft.proto.functions.push(function("F", &["x"], &["y = local.F(x)"]));
    assert_refused(draft.run(&x()), &["node `y` (local.F)", "limit of 30 nested functions"]);
}

fn branching(nodes: &[&str]) -> Draft {
    Draft::new(nodes)
        .subgraph("then_branch", Draft::new(&["t = Neg(x)"]))
        .subgraph("else_branch", Draft::new(&["e = Concat(x, x) axis=0"]))
}

#[test]
fn a_branch_on_a_length_is_guarded() {
    let draft = branching(&["n = Size(x)", "c = Less(n, four)", "y = If(c)"]);
    let draft = draft.input("x", DType::F32, "n").weight("four", int(4));
    for (size, guard, length) in [(2, "n <= 3", "n"), (9, "n >= 4", "2*n")] {
        let graph = draft.build(&[("n", size)]).unwrap();
        assert_eq!(graph.facts.guards().iter().map(ToString::to_string).collect::<Vec<_>>(), [guard]);
        assert_eq!(graph.outputs[0].shape[0].to_string(), length);
    }
}

#[test]
fn a_branch_on_an_input_needs_its_value() {
    let draft = branching(&["y = If(c)"]).input("x", DType::F32, "2").input("c", DType::Bool, "");
    assert_eq!(draft.build(&[]).unwrap_err(), Error::NeedsValue("c".into()));
    let run =
        |c: f64| values(&draft.run(&[x()[0].clone(), ("c", tensor(DType::Bool, &[], &[c]))]).unwrap()[0]);
    assert_eq!((run(1.0), run(0.0)), (vec![1.0, -2.0], vec![-1.0, 2.0, -1.0, 2.0]));
}

#[test]
fn loops_and_scans_are_unrolled() {
    let body = Draft::new(&["next = Add(total, row)"]).outputs("next, total");
    let body = body.input("total", DType::F32, "").input("row", DType::F32, "");
    let scan = Draft::new(&["sum, before = Scan(zero, x) num_scan_inputs=1 scan_input_directions=[1]"]);
    let outputs =
        scan.subgraph("body", body).run(&[("zero", floats(&[], &[0.0])), ("x", counting(&[4]))]).unwrap();
    assert_eq!(outputs.iter().map(values).collect::<Vec<_>>(), [vec![6.0], vec![0.0, 3.0, 5.0, 6.0]]);

    let body = Draft::new(&["more = Less(i, two)", "next = Mul(power, x)"]).outputs("more, next, i");
    let body = body.input("i", DType::I64, "").input("go", DType::Bool, "").input("power", DType::F32, "2");
    let draft = with_x(&["y, rounds = Loop(, start, x)"]).subgraph("body", body.weight("two", int(2)));
    let outputs = draft.weight("start", tensor(DType::Bool, &[], &[1.0])).run(&x()).unwrap();
    assert_eq!(outputs.iter().map(values).collect::<Vec<_>>(), [vec![1.0, 16.0], vec![0.0, 1.0, 2.0]]);
}

#[test]
fn sequences_are_taken_apart() {
    let draft = Draft::new(&[
        "parts = SplitToSequence(x, two)",
        "last = SequenceAt(parts, end)",
        "rest = SequenceErase(parts)",
        "turned = SequenceInsert(rest, last, zero)",
        "y = ConcatFromSequence(turned) axis=0",
    ]);
    let draft = draft.weight("two", int(2)).weight("end", int(-1)).weight("zero", int(0));
    assert_close(&draft.run(&[("x", counting(&[5]))]).unwrap()[0], &[5], &[4.0, 0.0, 1.0, 2.0, 3.0]);
}

#[test]
fn nodes_keep_their_names_and_modules() {
    let mut draft = with_x(&["a = Exp(x)", "b = Sin(x)"]).outputs("a, b");
    draft.graph().node[0].name = "/encoder/layer.0/Exp_1".into();
    let scopes = "['', 'model', 'model.mlp', 'sin_3']";
    draft.graph().node[1].metadata_props.push(entry("pkg.torch.onnx.name_scopes", scopes));
    let graph = draft.build(&[]).unwrap();
    let describe = |n: usize| {
        let origin = graph.origin_of(graph.outputs[n].node).unwrap();
        format!("{} {} {}", origin.name, origin.operator, origin.scope.unwrap())
    };
    assert_eq!([0, 1].map(describe), ["/encoder/layer.0/Exp_1 Exp encoder.layer.0", "b Sin model.mlp"]);
}

#[test]
fn a_weight_can_be_trained() {
    let model = with_x(&["y = Mul(x, w)"]).weight("w", counting(&[2])).open().unwrap();
    let graph =
        einfuse_ir::build(&model, &Request { trained: vec!["w".into()], ..Request::default() }).unwrap();
    assert_eq!(graph.parameters, [("w".into(), counting(&[2]))]);
}

#[test]
fn each_dropout_in_training_has_its_own_mask() {
    let run = |training: f64| {
        let draft = Draft::new(&["a, mask = Dropout(x, , on)", "b = Dropout(x, , on)"]).outputs("a, mask, b");
        let model =
            draft.input("x", DType::F32, "64").weight("on", tensor(DType::Bool, &[], &[training])).open();
        let inputs = [("x", floats(&[64], &[1.0; 64])), (SEED_INPUT, tensor(DType::U64, &[], &[7.0]))];
        run(&model.unwrap(), &inputs).unwrap().iter().map(values).collect::<Vec<_>>()
    };
    assert_eq!(run(0.0), [[1.0; 64]; 3]);
    let outputs = run(1.0);
    assert_eq!(outputs[0], outputs[1].iter().map(|kept| 2.0 * kept).collect::<Vec<_>>());
    assert!((16.0..48.0).contains(&outputs[1].iter().sum::<f64>()));
    assert_ne!(outputs[0], outputs[2]);
}

#[test]
fn a_graph_that_is_passed_to_a_function_cannot_read_outer_names() {
    let mut draft = with_x(&["y = local.F(x)"]).subgraph("branch", Draft::new(&["t = Neg(x)"]));
    draft.proto.functions.push(function("F", &["x"], &["y = If(x) then_branch=@branch else_branch=@branch"]));
    assert_refused(draft.open(), &["reads outer tensors", "local.F"]);
}

#[test]
fn a_seed_that_decides_a_shape_is_fixed_once() {
    let draft = Draft::new(&["d = Dropout(w, half, on)", "n = Cast(d) to=7", "y = ConstantOfShape(n)"]);
    let draft = draft.weight("w", floats(&[1], &[1.0])).weight("half", floats(&[], &[0.5]));
    let draft = draft.weight("on", tensor(DType::Bool, &[], &[1.0]));
    let outputs = draft.run(&[(SEED_INPUT, tensor(DType::U64, &[], &[7.0]))]).unwrap();
    assert!([0, 2].contains(&outputs[0].len()));
}

//! The verifier finds faults that are planted in a sound graph and a sound plan.

use einfuse_compiler::{Compiled, Options, verify_graph, verify_plan};
use einfuse_ir::{Access, Binding, Graph, NodeId, Op};
use einfuse_plan::{Affine, Bound, DType, Dim, Func, Kernel, Matmul, Plan, Reduction, Sizes, Target};

use crate::harness::compile_ein;

/// Its plan is a product, and then a row kernel.
fn sound() -> (Compiled, Sizes) {
    let source = "dim n
        input X: f32[n, 8]
        input W: f32[8, 8]
        index i < n, j < 8, k < 8
        H[i, j] = tanh(sum(k) X[i, k] * W[k, j])
        output Y[i] = max(j) H[i, j]";
    compile_ein(source, 4, &Options::new(Target::Cpu), &[])
}

fn assert_names(outcome: Result<(), String>, fault: &str) {
    assert!(outcome.as_ref().is_err_and(|message| message.contains(fault)), "{outcome:?} lacks `{fault}`");
}

fn product(plan: &mut Plan) -> &mut Matmul {
    let Kernel::Matmul(product) = &mut plan.steps[0].kernel else { panic!("the first step is the product") };
    product
}

#[test]
fn faults_in_a_plan_are_named() {
    type Fault = fn(&mut Plan);
    let faults: [(Fault, &str); 15] = [
        (|plan| product(plan).b.index.offset = Dim::ONE, "reaches element 64 of 64"),
        (|plan| product(plan).a.index.offset = Dim::new(-1), "reaches element -1"),
        // This is right at the request's size, and only there.
        (|plan| plan.steps[0].extents[0] = Dim::new(4), "step 1 (row): it reads"),
        (|plan| product(plan).depth.clear(), "one role"),
        (|plan| product(plan).epilogue.insts[0].dtype = DType::F64, "value 0 is f64"),
        (
            |plan| product(plan).epilogue.insts[0].op = einfuse_plan::Op::Reduce(Reduction::Max, 0),
            "reads a later one",
        ),
        (|plan| plan.buffers[0].dtype = DType::I64, "it reads f32 from `X`"),
        (|plan| plan.steps.reverse(), "before all of it is written"),
        (|plan| plan.steps.truncate(1), "not all of output `Y`"),
        (|plan| plan.steps.insert(0, plan.steps[0].clone()), "again"),
        (|plan| product(plan).epilogue.stores[0].buffer = 0, "reads and writes `X`"),
        (|plan| product(plan).epilogue.stores[0].index.add_term(0, Dim::new(-1)), "meets an element twice"),
        (|plan| product(plan).epilogue.stores[0].buffer = 99, "not there"),
        (|plan| plan.outputs[0].buffer = 0, "no buffer of its own"),
        (|plan| plan.outputs.clear(), "nothing reads what step 1 writes"),
    ];
    let (compiled, sizes) = sound();
    assert_eq!(verify_plan(&compiled.plan, &sizes), Ok(()));
    for (plant, fault) in faults {
        let mut plan = Plan::clone(&compiled.plan);
        plant(&mut plan);
        assert_names(verify_plan(&plan, &sizes), fault);
    }
}

#[test]
fn faults_in_a_graph_are_named() {
    let (compiled, sizes) = sound();
    let [x, w] = [0, 1].map(|n| compiled.graph.inputs[n].node);
    let with_output = |op: Op, args: &[NodeId], dtype: DType, len: i64| {
        let mut graph: Graph = compiled.graph.clone();
        let node = graph.add(op, args, dtype, len.into());
        graph.outputs.push(Binding::new("Z".into(), vec![len.into()], node));
        verify_graph(&graph, &sizes)
    };
    let padded = |limit: i64| {
        let index = Affine::new(-1, [(0, Dim::ONE)]);
        let bounds = vec![Bound { coordinate: index.clone(), limit: limit.into() }];
        Op::View(Access { bounds, ..Access::new(vec![Dim::new(70)], index) })
    };
    assert_eq!(with_output(padded(64), &[w], DType::F32, 70), Ok(()));
    assert_names(with_output(padded(65), &[w], DType::F32, 70), "reaches element 64 of 64");
    assert_names(with_output(Op::Map(Func::Add), &[w, x], DType::F32, 64), "does not have 64 elements");
    assert_names(with_output(Op::Map(Func::Add), &[w], DType::F32, 64), "1 operands");
    assert_names(with_output(Op::Map(Func::Not), &[w], DType::F32, 64), "not does not take");
    assert_names(with_output(Op::Map(Func::Lt), &[w, w], DType::F32, 64), "gives bool");
    assert_names(with_output(Op::Softmax(Dim::new(5)), &[w], DType::F32, 64), "5 does not divide");
    assert_names(with_output(Op::Input("V".into()), &[], DType::F32, 1), "`V` is not among the inputs");
}

//! Values of operators, at the corners of their definitions.

use einfuse_core::{DType, Tensor};

use crate::author::*;

fn vector(values: &[f64]) -> Tensor {
    floats(&[values.len()], values)
}

fn number(value: f64) -> Tensor {
    floats(&[], &[value])
}

fn shaped(values: &[i64], shape: &[usize]) -> Tensor {
    ints(values).reshaped(shape.to_vec()).unwrap()
}

/// Checks the elements of a node's first output.
#[track_caller]
fn check(text: &str, inputs: &[Tensor], expected: &[f64]) {
    let y = apply(text, inputs);
    assert_close(&y, y.shape(), expected);
}

#[test]
fn arithmetic() {
    let (a, b) = (ints(&[7, -7, 7, -6]), ints(&[3, 3, -3, 3]));
    check("y = Mod(a, b)", &[a.clone(), b.clone()], &[1.0, 2.0, -2.0, 0.0]);
    check("y = Mod(a, b) fmod=1", &[a.clone(), b.clone()], &[1.0, -1.0, 1.0, 0.0]);
    check("y = Div(a, b)", &[a, b], &[2.0, -2.0, -2.0, -2.0]);
    check("y = Pow(a, b)", &[ints(&[4, 10]), number(0.5)], &[2.0, 3.0]);
    check("y = Sign(x)", &[vector(&[-3.0, 0.0, 2.0, NAN])], &[-1.0, 0.0, 1.0, NAN]);
    check("y = Clip(x, low, high)", &[vector(&[-3.0, 3.0]), number(2.0), number(1.0)], &[1.0, 1.0]);
    check("y = IsInf(x) detect_negative=0", &[vector(&[-INF, INF, NAN])], &[0.0, 1.0, 0.0]);
    check("y = Mean(a, b, c)", &[vector(&[1.0, 4.0]), number(2.0), number(3.0)], &[2.0, 3.0]);
}

#[test]
fn an_integer_is_not_divided_by_zero() {
    for node in ["y = Div(a, b)", "y = Mod(a, b)", "y = Mod(a, b) fmod=1"] {
        assert_refused(try_apply(node, &[ints(&[4, 5]), ints(&[2, 0])]), &["divided by zero"]);
    }
    check("y = Div(a, b)", &[number(1.0), number(0.0)], &[INF]);
}

#[test]
fn a_mean_of_integers_does_not_overflow() {
    let mean = |values: &[i64]| apply("y = ReduceMean(x)", &[ints(values)]).get(0).to_i64();
    assert_eq!(mean(&[i64::MAX, i64::MAX, i64::MAX - 3]), i64::MAX - 1);
    assert_eq!(mean(&[i64::MIN; 5]), i64::MIN);
    assert_eq!([mean(&[6, -1]), mean(&[-6, 1]), mean(&[1, 1, 2]), mean(&[-1, 0])], [2, -2, 1, 0]);
}

#[test]
fn early_opsets() {
    let run = |node: &str, opset: i64, x: Tensor| Draft::new(&[node]).opset(opset).run(&[("x", x)]);
    assert_eq!(run("y = Squeeze(x) axes=[]", 11, counting(&[1, 2, 1])).unwrap()[0].shape(), [2]);
    assert_close(
        &run("y = Clip(x) min=0.0", 9, vector(&[-INF, INF])).unwrap()[0],
        &[2],
        &[0.0, f32::MAX.into()],
    );
    assert_refused(run("y, z = Split(x)", 13, counting(&[5])), &["5 is not a multiple of 2"]);
}

#[test]
fn activations() {
    let x = [vector(&[-1.0, 2.0])];
    check("y = Gelu(x)", &x, &[-0.158_655_25, 1.954_499_74]);
    check("y = Gelu(x) approximate=tanh", &x, &[-0.158_808_01, 1.954_597_69]);
    check("y = Selu(x)", &x, &[-1.111_330_74, 2.101_402]);
    check("y = HardSwish(x)", &x, &[-1.0 / 3.0, 5.0 / 3.0]);
    check("y = Shrink(x) lambd=1.5 bias=0.5", &x, &[0.0, 1.5]);
    check("y = Softplus(x)", &[vector(&[-1000.0, 0.0, 1000.0])], &[0.0, 2_f64.ln(), 1000.0]);
    check("y = Hardmax(x)", &[vector(&[1.0, 3.0, 3.0])], &[0.0, 1.0, 0.0]);
}

#[test]
fn reductions() {
    let x = [floats(&[2, 2], &[3.0, -4.0, 1.0, 1.0])];
    check("y = ReduceL2(x) axes=[-1]", &x, &[5.0, 2_f64.sqrt()]);
    check("y = ReduceL1(x) noop_with_empty_axes=1", &x, &[3.0, 4.0, 1.0, 1.0]);
    check("y = ArgMax(x) axis=1 select_last_index=1", &x, &[0.0, 1.0]);
    check("y = ArgMin(x)", &[vector(&[1.0, NAN, 0.0, NAN])], &[1.0]);
    check("y = ReduceMax(x)", &[vector(&[])], &[-INF]);
    check("y = CumSum(x, axis) exclusive=1 reverse=1", &[counting(&[4]), int(0)], &[6.0, 5.0, 3.0, 0.0]);
    let spread = vector(&[-INF, -2000.0, -2000.0, 2000.0, INF]);
    check("y = LogCumSumExp(x)", &[spread], &[-INF, -2000.0, 2_f64.ln() - 2000.0, 2000.0, INF]);
}

#[test]
fn top_k_is_a_stable_sort() {
    for (n, k, largest) in [(9, 4, 1), (9, 9, 0), (100, 1, 1), (100, 1, 0), (150, 140, 1)] {
        let x: Vec<i64> = (0..n).map(|i| i * 37 % 11).collect();
        let mut order: Vec<usize> = (0..x.len()).collect();
        order.sort_by_key(|&i| if largest == 1 { -x[i] } else { x[i] });
        let found =
            try_apply(&format!("y, at = TopK(x, k) largest={largest}"), &[ints(&x), ints(&[k])]).unwrap();
        let expected = order[..k as usize].iter().map(|&i| (x[i] as f64, i as f64)).unzip();
        assert_eq!((values(&found[0]), values(&found[1])), expected);
    }
}

#[test]
fn top_k_ranks_nan_above_infinity() {
    let positions = |x: &[f64], k: i64, largest: i64| {
        let node = format!("y, at = TopK(x, k) largest={largest}");
        values(&try_apply(&node, &[vector(x), ints(&[k])]).unwrap()[1])
    };
    let x = [INF, NAN, 3.0, NAN, INF];
    assert_eq!([positions(&x, 3, 1), positions(&x, 3, 0)], [[1.0, 3.0, 0.0], [2.0, 0.0, 4.0]]);
    assert_eq!(
        [positions(&x, 1, 1), positions(&x[3..], 1, 0), positions(&[NAN; 2], 1, 0)],
        [[1.0], [1.0], [0.0]]
    );
}

#[test]
fn products() {
    let m = counting(&[2, 2]);
    let inputs = [m.clone(), m.clone(), vector(&[1.0, 2.0])];
    check("y = Gemm(a, b, c) transA=1 alpha=2.0 beta=0.5", &inputs, &[8.5, 13.0, 12.5, 21.0]);
    check("y = Einsum(a) equation=ii", &inputs, &[3.0]);
    check("y = Einsum(a) equation=ji", &inputs, &[0.0, 2.0, 1.0, 3.0]);
    check("y = Einsum(a, b, c) equation=ij,jk,k->i", &inputs, &[8.0, 28.0]);
    check("y = Einsum(a, b) equation=...j,kj->...", &inputs, &[4.0, 16.0]);
    assert_refused(try_apply("y = Einsum(a) equation=ij->k", &[m]), &["ij->k", "no input has"]);
    let (x, weights) = (floats(&[1, 2], &[1.0, 1.0]), counting(&[3, 2, 1]));
    check("y = GroupedMatMul(x, w, g)", &[x.clone(), weights.clone(), shaped(&[2], &[1, 1])], &[9.0]);
    check("y = GroupedMatMul(x, w, g)", &[x, weights, shaped(&[2, 0, 1], &[1, 3])], &[9.0, 1.0, 5.0]);
}

#[test]
fn norms() {
    let (x, scale, bias) =
        (floats(&[1, 2, 2], &[1.0, 3.0, 0.0, 8.0]), vector(&[2.0, 3.0]), vector(&[1.0, 0.0]));
    let inputs = [x.clone(), scale.clone(), bias.clone()];
    check("y = LayerNormalization(x, s, b) epsilon=0.0", &inputs, &[-1.0, 3.0, -1.0, 3.0]);
    check("y = InstanceNormalization(x, s, b) epsilon=0.0", &inputs, &[-1.0, 3.0, -3.0, 3.0]);
    check("y = GroupNormalization(x, s, b) num_groups=2 epsilon=0.0", &inputs, &[-1.0, 3.0, -3.0, 3.0]);
    let inputs = [x, scale.clone(), bias, vector(&[1.0, 2.0]), vector(&[3.0, 8.0])];
    check("y = BatchNormalization(x, s, b, m, v) epsilon=1.0", &inputs, &[1.0, 3.0, -2.0, 6.0]);
    check("y = RMSNormalization(x, s) epsilon=0.0", &[vector(&[1.0, 7.0]), scale], &[0.4, 4.2]);
    check("y = LpNormalization(x)", &[floats(&[2, 2], &[3.0, 4.0, 0.0, 0.0])], &[0.6, 0.8, 0.0, 0.0]);
}

#[test]
fn norms_of_halves_work_in_f32() {
    let draft = Draft::new(&["y = LayerNormalization(x, x)"]).input("x", DType::F16, "8");
    let graph = draft.build(&[]).unwrap();
    let sums = graph.live().into_iter().filter(|&id| matches!(graph[id].op, einfuse_ir::Op::Reduce(..)));
    assert_eq!(sums.map(|id| graph[id].dtype).collect::<Vec<_>>(), [DType::F32; 2]);
    assert_eq!(graph[graph.outputs[0].node].dtype, DType::F16);
}

#[test]
fn rearrangements() {
    let inputs = [counting(&[3]), ints(&[2, 1]), number(9.0)];
    check("y = Pad(x, pads, fill)", &inputs, &[9.0, 9.0, 0.0, 1.0, 2.0, 9.0]);
    check("y = Pad(x, pads) mode=reflect", &inputs, &[2.0, 1.0, 0.0, 1.0, 2.0, 1.0]);
    check("y = Pad(x, pads) mode=wrap", &inputs, &[1.0, 2.0, 0.0, 1.0, 2.0, 0.0]);
    check("y = Pad(x, pads) mode=edge", &[counting(&[3]), ints(&[-1, 2])], &[1.0, 2.0, 2.0, 2.0]);
    check(
        "y = Tile(x, times)",
        &[counting(&[2, 1]), ints(&[2, 2])],
        &[0.0, 0.0, 1.0, 1.0, 0.0, 0.0, 1.0, 1.0],
    );
    let depth = [counting(&[1, 8, 1, 1])];
    check("y = DepthToSpace(x) blocksize=2", &depth, &[0.0, 2.0, 4.0, 6.0, 1.0, 3.0, 5.0, 7.0]);
    check("y = DepthToSpace(x) blocksize=2 mode=CRD", &depth, &values(&depth[0]));
    let pieces = try_apply("a, b, c = Split(x) num_outputs=3", &[counting(&[7])]).unwrap();
    assert_eq!(pieces.iter().map(Tensor::len).collect::<Vec<_>>(), [3, 3, 1]);
    assert_eq!(apply("y = Reshape(x, s)", &[counting(&[2, 6]), ints(&[0, -1, 2])]).shape(), [2, 3, 2]);
    assert_refused(try_apply("y = Reshape(x, s)", &[counting(&[6]), ints(&[4, -1])]), &["[6]", "[4, -1]"]);
}

#[test]
fn ranges_and_triangles() {
    check("y = Range(a, b, c)", &[int(10), int(3), int(-3)], &[10.0, 7.0, 4.0]);
    check("y = Range(a, b, c)", &[number(0.5), number(1.5), number(0.375)], &[0.5, 0.875, 1.25]);
    check("y = Trilu(x, k) upper=0", &[counting(&[2, 3]), int(1)], &[0.0, 1.0, 0.0, 3.0, 4.0, 5.0]);
    check("y = OneHot(x, depth, v)", &[ints(&[-1, 5]), int(2), vector(&[3.0, 7.0])], &[3.0, 7.0, 3.0, 3.0]);
    check("y = HannWindow(n)", &[int(4)], &[0.0, 0.5, 1.0, 0.5]);
}

#[test]
fn gathers_and_scatters() {
    let x = counting(&[2, 3]);
    check("y = Gather(x, at) axis=1", &[x.clone(), ints(&[-1, 0])], &[2.0, 0.0, 5.0, 3.0]);
    check("y = GatherElements(x, at)", &[x.clone(), shaped(&[1, 0], &[1, 2])], &[3.0, 1.0]);
    check("y = GatherND(x, at) batch_dims=1", &[x.clone(), shaped(&[2, 0], &[2, 1])], &[2.0, 3.0]);
    assert_refused(try_apply("y = Gather(x, at)", &[x, ints(&[2])]), &["node `y`", "index 2"]);
    let inputs = [counting(&[3]), ints(&[1, -2]), vector(&[4.0, 7.0])];
    check("y = ScatterElements(x, at, u) reduction=mul", &inputs, &[0.0, 28.0, 2.0]);
    check("y = ScatterElements(x, at, u) reduction=mean", &inputs, &[0.0, 4.0, 2.0]);
    let inputs = [counting(&[2, 2]), shaped(&[1], &[1, 1]), floats(&[1, 2], &[8.0, 9.0])];
    check("y = ScatterND(x, at, u)", &inputs, &[0.0, 1.0, 8.0, 9.0]);
    let inputs = [counting(&[1, 3, 1]), floats(&[1, 2, 1], &[8.0, 9.0]), ints(&[2])];
    check("y = TensorScatter(cache, u, at) mode=circular", &inputs, &[9.0, 1.0, 8.0]);
    let inputs = [inputs[0].clone(), inputs[1].clone(), ints(&[-1])];
    assert_refused(try_apply("y = TensorScatter(cache, u, at)", &inputs), &["index -1 is out of range"]);
    assert_refused(
        try_apply("y = ReverseSequence(x, n)", &[counting(&[3, 1]), ints(&[-1])]),
        &["out of range"],
    );
}

#[test]
fn quantisation() {
    let bytes = |shape: &[usize], values: &[f64]| tensor(DType::U8, shape, values);
    let inputs = [vector(&[1.0, 3.0, 900.0, -900.0]), number(2.0), bytes(&[], &[10.0])];
    check("y = QuantizeLinear(x, s, z)", &inputs, &[10.0, 12.0, 255.0, 0.0]);
    let inputs = [bytes(&[3], &[1.0, 2.0, 3.0]), vector(&[2.0, 10.0]), bytes(&[2], &[2.0, 0.0])];
    check("y = DequantizeLinear(x, s, z) axis=0 block_size=2", &inputs, &[-2.0, 0.0, 30.0]);
    check("y, s, z = DynamicQuantizeLinear(x)", &[vector(&[-1.0, 0.0, 4.0])], &[0.0, 51.0, 255.0]);
    let (a, b) = (bytes(&[2, 1], &[255.0, 0.0]), bytes(&[1, 2], &[255.0, 3.0]));
    let inputs = [a, b, bytes(&[2], &[0.0, 1.0]), bytes(&[2], &[0.0, 5.0])];
    check("y = MatMulInteger(a, b, za, zb)", &inputs, &[65025.0, -510.0, -255.0, 2.0]);
}

#[test]
fn losses() {
    let scores = floats(&[3, 2], &[-1.0, -2.0, -INF, -INF, -5.0, -6.0]);
    let inputs = [scores, ints(&[1, -100, 0]), vector(&[1.0, 3.0])];
    check("y = NegativeLogLikelihoodLoss(x, t, w) ignore_index=-100", &inputs, &[11.0 / 4.0]);
    check("y = NegativeLogLikelihoodLoss(x, t) ignore_index=-100 reduction=none", &inputs, &[2.0, 0.0, 5.0]);
    check("y = SoftmaxCrossEntropyLoss(x, t)", &[floats(&[1, 4], &[7.0; 4]), ints(&[2])], &[4_f64.ln()]);
}

#[test]
fn onnxruntimes_extensions() {
    let bytes = |values: &[f64]| tensor(DType::U8, &[values.len()], values);
    // The codes are 1, 2 in a block with zero point 3, and 15 in a block with zero point 5.
    let inputs = [vector(&[1.0, 10.0, 100.0]), bytes(&[33.0, 15.0]), vector(&[1.0, 2.0]), bytes(&[83.0])];
    check("y = com.microsoft.MatMulNBits(x, w, s, z) K=3 N=1 block_size=2", &inputs, &[1988.0]);
    check("y = com.microsoft.MatMulNBits(x, w, s) K=3 N=1 block_size=2", &inputs, &[1333.0]);

    let inputs = [vector(&[1.0, 3.0]), vector(&[0.0, 4.0]), vector(&[2.0, 3.0])];
    let node = "y, , , sum = com.microsoft.SkipSimplifiedLayerNormalization(x, skip, s)";
    let outputs = try_apply(node, &inputs).unwrap();
    assert_close(&outputs[0], &[2], &[0.4, 4.2]);
    assert_close(&outputs[1], &[2], &[1.0, 7.0]);
    check("y = com.microsoft.SkipLayerNormalization(x, skip, s)", &inputs, &[-2.0, 3.0]);
}

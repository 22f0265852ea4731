//! What the self-test runs. Sizes are ragged on purpose, and chosen to reach each variant of a kernel.

use einfuse_plan::{Dim, Func, Routine, Suppression};

use crate::{ConvOptions, DType, Graph, Precision, Result, Tensor, Value, shape};

pub struct Case {
    pub name: &'static str,
    /// The kind of step that it must plan to.
    pub kind: &'static str,
    pub build: fn(&Graph, DType) -> Result<Value>,
    /// Values for the graph's dimensions, in order of appearance.
    pub sizes: &'static [&'static [usize]],
    pub precisions: &'static Precisions,
    pub gradients: &'static [&'static str],
}

const fn case(
    name: &'static str,
    kind: &'static str,
    build: fn(&Graph, DType) -> Result<Value>,
    sizes: &'static [&'static [usize]],
    precisions: &'static Precisions,
) -> Case {
    Case { name, kind, build, sizes, precisions, gradients: &[] }
}

impl Case {
    const fn of(self, gradients: &'static [&'static str]) -> Self {
        Self { gradients, ..self }
    }
}

/// The type of the inputs, and the precision asked for.
type Precisions = [(DType, Option<Precision>)];

const PRODUCTS: &Precisions = &[
    (DType::F32, None),
    (DType::F32, Some(Precision::Tf32)),
    (DType::F16, None),
    (DType::Bf16, None),
    (DType::F64, None),
];
const STORED: &Precisions =
    &[(DType::F32, None), (DType::F16, None), (DType::Bf16, None), (DType::F64, None)];
/// For a variant whose kernel another case covers at every precision.
const MIXED: &Precisions = &[(DType::F32, None), (DType::F32, Some(Precision::F16))];

const QKV: &[&str] = &["q", "k", "v"];

pub const CASES: &[Case] = &[
    case("attention, causal", "attention", causal, &[&[131], &[1]], PRODUCTS),
    case("attention, grouped and biased", "attention", grouped, &[&[1, 261], &[19, 67]], MIXED),
    case("attention, wide heads", "attention", wide, &[&[19]], MIXED),
    case("matmul, with epilogue", "matmul", linear, &[&[133], &[3]], PRODUCTS),
    case("matmul, large", "matmul", large, &[&[136]], &[(DType::Bf16, None)]),
    case("matmul, batched", "matmul", batched, &[&[35, 21]], MIXED),
    case("matmul, one row and a norm", "matmul", one_row, &[&[]], &[(DType::Bf16, None)]),
    case("matmul, 4-bit weights", "matmul", packed, &[&[1], &[37]], &[(DType::F32, Some(Precision::Bf16))]),
    case("matmul, 8-bit integers", "matmul", bytes, &[&[37], &[3]], &[(DType::F32, None)]),
    case("per-head matmul", "head_matmul", per_head, &[&[67]], PRODUCTS),
    case("convolution", "conv", convolution, &[&[2]], PRODUCTS),
    case("convolution, depthwise", "conv", depthwise, &[&[2]], MIXED),
    case("lookup and layer norm", "row", embedding, &[&[13]], STORED),
    case("log-softmax", "row", log_softmax, &[&[5, 37], &[2, 4099]], STORED),
    case("pointwise", "pointwise", pointwise, &[&[7, 33], &[3, 64]], STORED),
    case("running sum", "scan", scan, &[&[3, 301]], STORED),
    case("running sum, long", "scan", scan, &[&[1, 8203]], &[(DType::F64, None)]),
    case("sort", "sort", sort, &[&[5, 37], &[1, 1201]], STORED),
    case("suppression and compaction", "suppression", suppression, &[&[301]], &[(DType::F32, None)]),
    case("scatter", "scatter", scatter, &[&[11]], STORED),
    case("gradient of attention", "attention_backward", causal, &[&[83]], PRODUCTS).of(QKV),
    case("gradient of attention's bias", "attention_backward", grouped, &[&[19, 67]], MIXED)
        .of(&["k", "bias"]),
    case("gradient with dropout", "attention_backward", dropped, &[&[37]], MIXED).of(QKV),
    case("gradient of per-head matmul", "head_matmul", per_head, &[&[35]], MIXED).of(&["x", "w"]),
    case("gradient of convolution", "conv_backward", strided, &[&[2]], MIXED).of(&["x", "w"]),
    case("gradient of lookup and norm", "scatter", embedding, &[&[67]], &[(DType::F32, None)])
        .of(&["table", "w"]),
];

/// A weight with no pattern that a mistake in indexing could hide in.
pub fn weight(graph: &Graph, name: &str, dtype: DType, shape: &[usize], scale: f32) -> Result<Value> {
    let mut rng = fastrand::Rng::with_seed(shape.iter().sum::<usize>() as u64);
    let values = (0..shape.iter().product()).map(|_: usize| (2.0 * rng.f32() - 1.0) * scale);
    Ok(graph.parameter(name, &Tensor::new(shape, values.collect())?.cast(dtype)?))
}

fn causal(graph: &Graph, dtype: DType) -> Result<Value> {
    let [q, k, v] =
        ["q", "k", "v"].map(|name| graph.input(name, dtype, shape!["tokens", 2, 32]).transpose(0, 1));
    let visible = graph.arange("tokens").less_equal(graph.arange("tokens").unsqueeze(1));
    let scores = visible.select(q.matmul(&k.transpose(1, 2)) * 0.17, f64::NEG_INFINITY);
    Ok(scores.softmax(-1).matmul(&v).transpose(0, 1))
}

fn grouped(graph: &Graph, dtype: DType) -> Result<Value> {
    let q = graph.input("q", dtype, shape![2, 3, "queries", 24]);
    let (k, v) = (
        graph.input("k", dtype, shape![2, 1, "keys", 24]),
        graph.input("v", dtype, shape![2, 1, "keys", 19]),
    );
    let bias = graph.input("bias", dtype, ["queries", "keys"]);
    Ok((q.matmul(&k.transpose(2, 3)) * 0.2 + bias).softmax(-1).matmul(&v))
}

fn dropped(graph: &Graph, dtype: DType) -> Result<Value> {
    let [q, k, v] = ["q", "k", "v"].map(|name| graph.input(name, dtype, shape![2, "tokens", 16]));
    Ok((q.matmul(&k.transpose(1, 2)) * 0.25).softmax(-1).dropout(0.2).matmul(&v))
}

fn wide(graph: &Graph, dtype: DType) -> Result<Value> {
    let [q, k, v] = ["q", "k", "v"].map(|name| graph.input(name, dtype, shape!["tokens", 264]));
    Ok((q.matmul(&k.transpose(0, 1)) * 0.06).softmax(-1).matmul(&v))
}

fn linear(graph: &Graph, dtype: DType) -> Result<Value> {
    let (x, residual) =
        (graph.input("x", dtype, shape!["rows", 72]), graph.input("r", dtype, shape!["rows", 136]));
    Ok((x.matmul(&weight(graph, "w", dtype, &[72, 136], 0.2)?) + weight(graph, "b", dtype, &[136], 1.0)?)
        .gelu()
        + residual)
}

/// Large enough for cuBLASLt on one multiprocessor, with an epilogue that it has.
fn large(graph: &Graph, dtype: DType) -> Result<Value> {
    let (x, residual) =
        (graph.input("x", dtype, shape!["rows", 256]), graph.input("r", dtype, shape!["rows", 248]));
    Ok(x.matmul(&weight(graph, "w", dtype, &[256, 248], 0.1)?)
        + weight(graph, "b", dtype, &[248], 1.0)?
        + residual)
}

fn batched(graph: &Graph, dtype: DType) -> Result<Value> {
    let (a, b) = (
        graph.input("a", dtype, shape![3, "rows", "depth"]),
        graph.input("b", dtype, shape![3, 29, "depth"]),
    );
    Ok(a.matmul(&b.transpose(1, 2)))
}

/// Deep enough for blocks to share the depth.
fn one_row(graph: &Graph, dtype: DType) -> Result<Value> {
    let x = graph.input("x", dtype, [1, 520]);
    Ok(x.matmul(&weight(graph, "w", dtype, &[520, 136], 0.1)?).layer_norm(1e-5))
}

fn packed(graph: &Graph, dtype: DType) -> Result<Value> {
    let codes = weight(graph, "codes", DType::I8, &[72, 17, 32], 8.0)?.cast(dtype);
    let w = (codes * weight(graph, "scales", dtype, &[72, 17, 1], 0.02)?).flatten(1, 2);
    Ok(graph.input("x", dtype, shape!["rows", 17 * 32]).matmul(&w.transpose(0, 1)))
}

fn bytes(graph: &Graph, dtype: DType) -> Result<Value> {
    let (x, w) =
        (graph.input("x", DType::U8, shape!["rows", 208]), weight(graph, "w", DType::I8, &[208, 40], 128.0)?);
    Ok(x.cast(DType::I32).matmul(&w.cast(DType::I32)).cast(dtype))
}

fn per_head(graph: &Graph, dtype: DType) -> Result<Value> {
    let x = graph.input("x", dtype, shape!["rows", 3 * 16]).unflatten(1, [3, 16]);
    Ok(graph.einsum("the,her->thr", &[&x, &weight(graph, "w", dtype, &[3, 16, 24], 0.4)?]).flatten(1, 2))
}

fn strided(graph: &Graph, dtype: DType) -> Result<Value> {
    let x = graph.input("x", dtype, shape!["images", 8, 13, 11]);
    let options = ConvOptions::new().stride([2, 1]).uneven_padding([1, 0], [1, 2]);
    Ok(x.conv(&weight(graph, "w", dtype, &[24, 8, 3, 3], 0.2)?, &options))
}

fn convolution(graph: &Graph, dtype: DType) -> Result<Value> {
    Ok((strided(graph, dtype)? + weight(graph, "b", dtype, &[24, 1, 1], 1.0)?).relu())
}

fn depthwise(graph: &Graph, dtype: DType) -> Result<Value> {
    let (x, filter) =
        (graph.input("x", dtype, shape!["images", 6, 37]), weight(graph, "w", dtype, &[6, 1, 5], 0.5)?);
    Ok(x.conv(&filter, &ConvOptions::new().groups(6).dilation([2]).padding([3])))
}

fn embedding(graph: &Graph, dtype: DType) -> Result<Value> {
    let ids = graph.input("ids", DType::I64, ["tokens"]);
    Ok(weight(graph, "table", dtype, &[50, 88], 1.0)?.take(0, &ids).layer_norm(1e-5)
        * weight(graph, "w", dtype, &[88], 1.0)?)
}

fn log_softmax(graph: &Graph, dtype: DType) -> Result<Value> {
    Ok((graph.input("x", dtype, ["rows", "columns"]) * 64.0).log_softmax(-1))
}

fn pointwise(graph: &Graph, dtype: DType) -> Result<Value> {
    let (a, b) = (graph.input("a", dtype, ["rows", "columns"]), graph.input("b", dtype, ["columns", "rows"]));
    Ok(a.greater(0).select(a.tanh(), a.sin()) + b.transpose(0, 1).silu())
}

fn scan(graph: &Graph, dtype: DType) -> Result<Value> {
    Ok(graph.input("x", dtype, ["rows", "columns"]).cumulative_sum(-1))
}

fn sort(graph: &Graph, dtype: DType) -> Result<Value> {
    Ok(graph.input("x", dtype, ["rows", "columns"]).argsort(-1))
}

/// For each of two classes, which of some unit squares are kept, and then the slots that those fill.
fn suppression(graph: &Graph, dtype: DType) -> Result<Value> {
    let (scores, least) =
        (graph.input("s", dtype, shape![2, "boxes"]), graph.input("c", dtype, shape!["boxes", 2]));
    let thresholds = graph.constant(&Tensor::new([2], vec![0.3_f32, -1.5])?);
    Ok(graph.record("suppress", &[&scores, &least, &(&least + 1), &thresholds], |builder, operands| {
        let boxes = operands[0].shape[1].clone();
        let corners = builder.concat(&[operands[1].clone(), operands[2].clone()], 1)?;
        let most = builder.length(&boxes);
        let suppression =
            Suppression { images: Dim::ONE, classes: Dim::new(2), capacity: boxes.clone(), boxes };
        let given = [operands[0], &corners, operands[3], &most];
        let kept = builder.routine(Routine::Suppression(suppression), &given, vec![operands[0].size()]);
        let numbers = builder.with_scalar(Func::Add, &kept, 1.0)?;
        let (places, _) = builder.compact(&numbers)?;
        builder.concat(&[kept, places], 0)
    }))
}

fn scatter(graph: &Graph, dtype: DType) -> Result<Value> {
    let (table, updates) = (graph.input("t", dtype, shape!["rows", 21]), graph.input("u", dtype, [3, 21]));
    Ok(table.put(0, &graph.constant(&Tensor::new([3], vec![7_i64, 0, 4])?), &updates))
}

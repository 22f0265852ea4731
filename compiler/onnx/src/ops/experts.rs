//! Mixtures of experts. Tokens are sorted by their experts, so that each layer is one grouped product.

use einfuse_core::{DType, Dim, Reduction, Scalar};
use einfuse_ir::{Error, Result, Value, ensure};

use super::activation::swish;
use super::contributed::refuse_unless;
use super::gather::lookup_along;
use super::matmul::transposed_if;
use super::{Operator, one};
use crate::call::{Call, expect_rank_from, extents};
use crate::expr::{Expr, e};

pub(super) const OPERATORS: &[Operator] = &[
    one("GroupedMatMul", 3..=4, "transB", grouped_matmul),
    one("RaggedMatMul", 3..=3, "", |c| {
        let [a, b, ends] = c.inputs()?;
        c.grouped_matmul(a, b, ends)
    })
    .domain("einfuse")
    .note("PyTorch's `grouped_mm`: a product whose rows, or else whose depth, are cut into groups at the given ends."),
    one(
        "MoE",
        5..=8,
        "activation_alpha activation_beta activation_type k normalize_routing_weights swiglu_fusion swiglu_limit \
         swiglu_limit_after_activation use_sparse_mixer",
        mixture,
    )
    .domain("com.microsoft")
    .note("No `use_sparse_mixer`."),
];

/// The tokens' choices, in the order of their experts.
struct Routing {
    /// For each choice in that order, its token and its expert.
    tokens: Value,
    experts: Value,
    /// Where each expert's choices end.
    ends: Value,
    /// By token and choice: its position in that order.
    places: Value,
}

impl Routing {
    /// `chosen[tokens, choices]` must not be empty. Each is one of `count` experts, or else the run fails.
    fn new(c: &mut Call, chosen: &Value, count: &Dim) -> Result<Self> {
        let len = chosen.size();
        let flat = c.reshape(chosen, std::slice::from_ref(&len))?;
        let order = c.sort(&flat, 0, &len, false)?;
        let mut integers =
            |value, len: &Dim| c.full(DType::I64, Scalar::Int(value), std::slice::from_ref(len));
        let (no_counts, no_places, ones) = (integers(0, count)?, integers(0, &len)?, integers(1, &len)?);
        let (checked, ranks) = (c.unwrapped(&flat)?, c.positions(&len, 0, 1)?);
        let counts = c.scatter(&no_counts, &ones, &lookup_along(1, 0, &checked), Some(Reduction::Sum))?;
        let places = c.scatter(&no_places, &ranks, &lookup_along(1, 0, &order), None)?;
        Ok(Self {
            tokens: c.eval(e(&order).cast(DType::I64) / &chosen.shape[1])?,
            experts: c.take(&flat, 0, &order)?,
            ends: c.scan(Reduction::Sum, &counts, 0)?,
            places: c.reshape(&places, &chosen.shape)?,
        })
    }

    /// Each sorted row of `x` times its expert's `weights[experts, depth, columns]`, plus any bias at an input's position.
    fn linear(&self, c: &mut Call, x: &Value, weights: &Value, bias: usize) -> Result<Value> {
        let [experts, _, columns] = extents("the weights", weights)?;
        let product = c.grouped_matmul(x, weights, &self.ends)?;
        let Some(bias) = c.optional(bias)? else { return Ok(product) };
        c.expect_shape("the bias", bias, &[experts.clone(), columns.clone()])?;
        let bias = c.take(bias, 0, &self.experts)?;
        c.eval(e(product) + bias)
    }
}

fn grouped_matmul(c: &mut Call) -> Result<Value> {
    let [x, weights, chosen] = c.inputs()?;
    let weights = transposed_if(c, "transB", weights)?;
    let ([rows, choices], [groups, depth, columns]) =
        (extents("the group indices", chosen)?, extents("the weights", &weights)?);
    c.expect_shape("the input", x, &[rows.clone(), depth.clone()])?;
    if chosen.is_empty() {
        return c.full(x.dtype, Scalar::of(x.dtype, 0.0), &[rows, choices, columns].map(Dim::clone));
    }
    let routing = Routing::new(c, chosen, groups)?;
    let sorted = c.take(x, 0, &routing.tokens)?;
    let products = routing.linear(c, &sorted, &weights, 3)?;
    c.take(&products, 0, &routing.places)
}

fn mixture(c: &mut Call) -> Result<Value> {
    refuse_unless("use_sparse_mixer", c.attrs.int("use_sparse_mixer")?, &[0])?;
    let [input, logits] = c.inputs()?;
    expect_rank_from("the input", input, 2)?;
    let ([tokens, count], (width, outer)) = (
        extents("`router_probs`", logits)?,
        (&input.shape[input.rank() - 1], &input.shape[..input.rank() - 1]),
    );
    c.expect_shape("`router_probs`", logits, &[outer.iter().product(), count.clone()])?;
    if input.is_empty() {
        return Ok(input.clone());
    }
    let k = c.attrs.int_or("k", 1)?;
    ensure!(k > 0, "attribute `k` is {k}, and must be positive");
    let (logits, chosen) = (c.widen(logits)?, c.sort(logits, 1, &Dim::new(k), true)?);
    let picked = |c: &mut Call, all: &Value| c.gather(all, &chosen.shape, &lookup_along(2, 1, &chosen));
    let shares = if c.attrs.flag("normalize_routing_weights", false)? {
        picked(c, &logits).and_then(|logits| c.softmax(&logits, &[1]))?
    } else {
        c.softmax(&logits, &[1]).and_then(|all| picked(c, &all))?
    };

    let routing = Routing::new(c, &chosen, count)?;
    let x = c.reshape(input, &[tokens.clone(), width.clone()])?;
    let x = c.take(&x, 0, &routing.tokens)?;
    let layer = |c: &mut Call, x: &Value, position: usize| {
        let weights = c.input(position)?;
        extents::<3>("the weights", weights)?;
        let weights = c.transpose(weights, &[0, 2, 1])?;
        routing.linear(c, x, &weights, position + 1)
    };
    let first = layer(c, &x, 2)?;
    let third = c.optional(6)?.map(|_| layer(c, &x, 6)).transpose()?;
    let hidden = activation(c, first, third)?;
    let hidden = c.eval_as(x.dtype, hidden)?;
    let y = layer(c, &hidden, 4)?;
    c.expect_shape("an expert's result", &y, &x.shape)?;

    let (y, shares) = (c.take(&y, 0, &routing.places)?, c.unsqueeze(&shares, 2)?);
    let terms = c.eval(e(y).cast(shares.dtype) * &shares)?;
    let sum = c.reduce(Reduction::Sum, &terms, &[1])?;
    let sum = c.cast(&sum, input.dtype)?;
    c.reshape(&sum, &input.shape)
}

/// What an expert makes of its first layer's result, and of its third's if it has one.
fn activation(c: &mut Call, first: Value, third: Option<Value>) -> Result<Expr> {
    let name = c.attrs.text("activation_type")?.unwrap_or("relu");
    let (gate, value) = match (name, c.attrs.int_or("swiglu_fusion", 0)?, third) {
        ("swiglu" | "geglu", fusion @ (1 | 2), None) => {
            let half = c.divide(&first.shape[1], &Dim::new(2))?;
            let (start, step) = if fusion == 1 { (Dim::ONE, 2) } else { (half.clone(), 1) };
            (c.slice(&first, 1, &Dim::ZERO, &half, step)?, Some(c.slice(&first, 1, &start, &half, step)?))
        }
        ("swiglu", 0, third @ Some(_)) => (first, third),
        ("swiglu" | "geglu", ..) => {
            return Err(Error::Invalid(format!(
                "`{name}` needs either a `swiglu_fusion` of 1 or 2, or a third layer"
            )));
        }
        (.., third) => (first, third),
    };
    let wide = |x: Value| e(&x).cast(x.dtype.computed());
    let (gate, mut value) = (wide(gate), value.map(wide));
    let gate = match name {
        "identity" => gate,
        "relu" => gate.max(0.0),
        "relu2" => gate.max(0.0) * gate.max(0.0),
        "gelu" | "geglu" => gate.gelu_tanh(),
        "silu" => swish(&gate, 1.0),
        "swiglu" => {
            let (alpha, beta) =
                (c.attrs.float_or("activation_alpha", 1.0)?, c.attrs.float_or("activation_beta", 0.0)?);
            let limit = c.attrs.float_or("swiglu_limit", f32::INFINITY)?;
            value = value.map(|value| value.clamp(-limit, limit) + beta);
            match c.attrs.flag("swiglu_limit_after_activation", false)? {
                true => swish(&gate, alpha).min(limit),
                false => swish(&gate.min(limit), alpha),
            }
        }
        _ => return Err(Error::Unsupported(format!("the activation `{name}` is not supported"))),
    };
    Ok(value.map_or(gate.clone(), |value| gate * value))
}

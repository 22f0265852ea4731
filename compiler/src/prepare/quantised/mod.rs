//! Finds quantised products, convolutions and embeddings by their meaning, and keeps their weights packed.
//!
//! Front ends spell quantisation as arithmetic. Left alone, a weight's share of it would be folded into floats.

mod dequantised;
mod encoded;
mod integers;
mod lookups;
mod terms;
mod unsigned;

use std::borrow::Cow;

use einfuse_ir::{Contraction, Graph, NodeId, Op, Origin};
use einfuse_plan::{DType, Dim, Encoding, Form, Math, Target};

pub use self::encoded::PackedRows;
use self::unsigned::Twins;
use crate::options::Options;
use crate::rebuild::Rebuild;
use crate::uses::Uses;

/// What a node with quantised operands became, or why its weight is unpacked.
pub type Outcome = (Option<Origin>, Result<String, &'static str>);

pub fn recognise<'g>(graph: &'g Graph, options: &Options) -> (Cow<'g, Graph>, Vec<Outcome>) {
    if !(0..graph.node_count()).any(|id| is_byte(graph[id].dtype) || matches!(graph[id].op, Op::Decode(_))) {
        return (Cow::Borrowed(graph), Vec::new());
    }
    let (uses, mut twins, mut outcomes) = (Uses::new(graph), Twins::default(), Vec::new());
    let rebuilt = Rebuild::run(graph, &uses, |rebuild, id| {
        let node = &graph[id];
        let outcome = match &node.op {
            // To ask for products in `f32` is to ask that nothing be rounded.
            &Op::Decode(encoding) if options.precision == Some(Math::F32) => {
                let parts: Vec<NodeId> = node.args.iter().map(|&part| rebuild.of(part)).collect();
                let op = Op::Decode(Encoding { may_round: false, ..encoding });
                return Some(rebuild.new.add(op, &parts, node.dtype, node.len.clone()));
            }
            _ if uses.is_constant[id] => None,
            Op::Contract(contraction) => product(rebuild, &uses, options, id, contraction),
            Op::Gather(addressing) if holds_codes(graph, &uses, node.args[0]) => Some(
                lookups::look_up_codes(rebuild, id, addressing)
                    .map(|new| (new, "lookup in a packed table".into())),
            ),
            _ => return twins.rewrite(rebuild, id),
        }?;
        let replacement = outcome.as_ref().ok().map(|(new, _)| *new);
        outcomes.push((graph.origin_of(id), outcome.map(|(_, kind)| kind)));
        replacement
    });
    (Cow::Owned(rebuilt), outcomes)
}

/// The product's replacement and what that is; `None` if nothing in it is quantised.
fn product(
    rebuild: &mut Rebuild,
    uses: &Uses,
    options: &Options,
    id: NodeId,
    stated: &Contraction,
) -> Option<Result<(NodeId, String), &'static str>> {
    let (node, mut product) = (&rebuild.old[id], stated.clone());
    let mut args = [node.args[0], node.args[1]];
    // The second operand is the one that a kernel packs: the weight, or else the smaller.
    let rank = |id: NodeId| (!uses.is_constant[id], rebuild.old[id].len.generous());
    let is_conv = matches!(product.form, Form::Conv(_));
    if !is_conv && rank(args[0]) < rank(args[1]) {
        args.reverse();
        product.reads.reverse();
    }
    let has_codes = holds_codes(rebuild.old, uses, args[1]);
    let new_args = args.map(|arg| rebuild.of(arg));
    let (graph, facts) = (&mut rebuild.new, &rebuild.old.facts);
    let (kind, is_cpu) = (if is_conv { "convolution" } else { "product" }, options.target == Target::Cpu);

    let encoded = (has_codes && node.dtype.is_float()).then(|| match is_conv && !is_cpu {
        true => Err("a GPU keeps a filter packed only when it multiplies 8-bit integers"),
        false => encoded::product(graph, facts, &product, new_args, node.dtype),
    });
    // A product of integers would widen 4-bit codes to bytes, which only a convolution reuses enough to repay.
    let is_narrow = !is_conv && matches!(encoded, Some(Ok((_, Encoding { bits: 4, .. }))));
    if !is_narrow
        && (has_codes || node.dtype.is_integer())
        && let Some(new) =
            integers::product(graph, facts, &product, new_args, node.dtype, uses.is_constant[args[1]])
    {
        return Some(Ok((new, format!("{kind} of 8-bit integers"))));
    }
    let Some(encoded) = encoded else {
        return has_codes.then_some(Err("the other operand is not an 8-bit integer less a zero point"));
    };
    Some(encoded.map(|(new, Encoding { bits, block, may_round })| {
        let depth: Dim = product.extents[product.kept..].iter().product();
        let scales = if depth.generous() <= block as i64 {
            "by channel".into()
        } else {
            format!("in blocks of {block}")
        };
        let rounding = if may_round && is_cpu { " and a rounded input" } else { "" };
        (new, format!("{kind} with {bits}-bit weights {scales}{rounding}"))
    }))
}

fn is_byte(dtype: DType) -> bool {
    matches!(dtype, DType::U8 | DType::I8)
}

/// Whether a node is a constant that is made from stored bytes or words, with a bit or more for each of its elements.
fn holds_codes(graph: &Graph, uses: &Uses, id: NodeId) -> bool {
    let mut source = id;
    while let Op::View(_) = graph[source].op {
        source = graph[source].args[0];
    }
    let is_codes = |&part: &NodeId| match graph[part].op {
        Op::Const(_) => {
            let (dtype, len) = (graph[part].dtype, graph[part].len.generous());
            (is_byte(dtype) || dtype == DType::U32)
                && 8 * dtype.size() as i64 * len >= graph[source].len.generous()
        }
        ref op => matches!(op, Op::Decode(_)),
    };
    uses.is_constant[source] && graph.reachable([source]).iter().any(is_codes)
}

//! The table of operators. Each family's file holds its rows and their lowerings.

mod activation;
mod attention;
mod bit_cast;
mod bit_fields;
mod constant;
mod contributed;
mod control;
mod conv;
mod determinant;
mod einsum;
mod elementwise;
mod experts;
mod fused;
mod gather;
mod gguf;
mod group_query;
mod linear_attention;
mod loss;
mod manual;
mod matmul;
mod multi_head;
mod nchwc;
mod norm;
mod packed;
mod pad;
mod pool;
mod qlinear;
mod quantise;
mod random;
mod recurrent;
mod reduce;
mod regions;
mod resize;
mod sample;
mod scatter;
mod selection;
mod sequence;
mod shape;
mod signal;
mod slice;
mod suppression;
mod top_k;
mod unique;
mod window;

use std::ops::RangeInclusive;
use std::sync::LazyLock;

use einfuse_ir::{Result, Value, ensure};
use rustc_hash::FxHashMap;

pub(crate) use self::control::ScanLayout;
pub use self::manual::operator_manual;
pub(crate) use self::packed::unpack;
use crate::call::Call;
use crate::emit::Item;

const NEWEST_OPSET: i64 = 29;
/// As the upper end of an operator's number of inputs.
const ANY: usize = usize::MAX;

const FAMILIES: &[(&str, &[Operator])] = &[
    ("Arithmetic, logic and casts", elementwise::OPERATORS),
    ("Activations", activation::OPERATORS),
    ("Matrix products", matmul::OPERATORS),
    ("Mixtures of experts", experts::OPERATORS),
    ("Attention", attention::OPERATORS),
    ("Recurrent layers", recurrent::OPERATORS),
    ("Convolution", conv::OPERATORS),
    ("Pooling", pool::OPERATORS),
    ("Normalisation", norm::OPERATORS),
    ("Reductions", reduce::OPERATORS),
    ("Shapes", shape::OPERATORS),
    ("Slicing and joining", slice::OPERATORS),
    ("Padding", pad::OPERATORS),
    ("Gathering", gather::OPERATORS),
    ("Scattering", scatter::OPERATORS),
    ("Selecting by value", selection::OPERATORS),
    ("Resizing", resize::OPERATORS),
    ("Sampling", sample::OPERATORS),
    ("Signals", signal::OPERATORS),
    ("Random numbers", random::OPERATORS),
    ("Quantisation", quantise::OPERATORS),
    ("onnxruntime's 8-bit operators", qlinear::OPERATORS),
    ("onnxruntime's packed weights", packed::OPERATORS),
    ("Losses", loss::OPERATORS),
    ("Constants and ranges", constant::OPERATORS),
    ("Control flow", control::OPERATORS),
    ("Sequences and optional values", sequence::OPERATORS),
    ("onnxruntime's extensions", contributed::OPERATORS),
    ("onnxruntime's fused operators", fused::OPERATORS),
    ("onnxruntime's blocked images", nchwc::OPERATORS),
];

pub(crate) struct Operator {
    domain: &'static str,
    name: &'static str,
    inputs: RangeInclusive<usize>,
    /// Those of every opset, between spaces. A node with any other is refused.
    attributes: &'static str,
    lowering: Lowering,
    /// What the manual says about this operator.
    note: &'static str,
}

enum Lowering {
    One(fn(&mut Call) -> Result<Value>),
    Many(fn(&mut Call) -> Result<Vec<Value>>),
    Items(fn(&mut Call) -> Result<Vec<Item>>),
}

macro_rules! constructor {
    ($(#[$doc:meta])* $function:ident, $variant:ident, $result:ty) => {
        $(#[$doc])*
        const fn $function(
            name: &'static str,
            inputs: RangeInclusive<usize>,
            attributes: &'static str,
            lower: fn(&mut Call) -> Result<$result>,
        ) -> Operator {
            Operator { domain: "", name, inputs, attributes, lowering: Lowering::$variant(lower), note: "" }
        }
    };
}
constructor!(
    /// An operator that gives one tensor.
    one, One, Value
);
constructor!(
    /// An operator that gives several tensors. It may leave off those that the node does not want.
    many, Many, Vec<Value>
);
constructor!(
    /// An operator whose results need not be tensors.
    items, Items, Vec<Item>
);

impl Operator {
    const fn note(self, note: &'static str) -> Self {
        Self { note, ..self }
    }

    const fn domain(self, domain: &'static str) -> Self {
        Self { domain, ..self }
    }

    pub fn knows(&self, attribute: &str) -> bool {
        self.attributes.split(' ').any(|known| known == attribute)
    }

    /// Whether constant inputs give constant tensors. Sequences and subgraphs do not count, nor what may be random.
    pub fn gives_constants(&self) -> bool {
        !self.knows("seed") && (self.name == "Identity" || !matches!(self.lowering, Lowering::Items(_)))
    }

    pub fn newest_opset(&self) -> i64 {
        if self.domain.is_empty() { NEWEST_OPSET } else { 1 }
    }

    pub fn lower(&self, call: &mut Call) -> Result<Vec<Item>> {
        let (given, least, most) = (call.items.len(), self.inputs.start(), self.inputs.end());
        ensure!(given >= *least, "it has {given} inputs, and needs at least {least}");
        ensure!(given <= *most, "it has {given} inputs, and takes at most {most}");
        Ok(match self.lowering {
            Lowering::One(lower) => vec![Item::Tensor(lower(call)?)],
            Lowering::Many(lower) => lower(call)?.into_iter().map(Item::Tensor).collect(),
            Lowering::Items(lower) => lower(call)?,
        })
    }
}

pub(crate) fn find(domain: &str, name: &str) -> Option<&'static Operator> {
    static TABLE: LazyLock<FxHashMap<&str, Vec<&Operator>>> = LazyLock::new(|| {
        let mut table: FxHashMap<_, Vec<_>> = FxHashMap::default();
        for operator in FAMILIES.iter().flat_map(|family| family.1) {
            table.entry(operator.name).or_default().push(operator);
        }
        table
    });
    TABLE.get(name)?.iter().copied().find(|operator| operator.domain == domain)
}

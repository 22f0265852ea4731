//! What a tuner may choose for a step, and how selection is told of its choices.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;

use einfuse_plan::{Dim, Grads, Hardware, Kernel, Plan, Sizes, Step};
use serde::{Deserialize, Serialize};

use crate::cublaslt::call::Algorithm;
use crate::cudnn::as_convolution;
use crate::generate::{Tiling, tilings};

/// The portable kernels pick their tiles and splits by how much work fills the GPU. Told that it has these
/// percentages of its multiprocessors, they pick each of their larger and smaller ones.
const PERCENTAGES: [i64; 4] = [0, 200, 400, 6400];
/// How many of the engines that cuDNN offers are tried. Each for an attention takes a second to compile.
const CONVOLUTION_ENGINES: usize = 8;
const ATTENTION_ENGINES: usize = 2;

/// What tuning chose for a plan, by the first step of each of its [`spans`]. The default is nothing.
#[derive(Clone, Debug, Default)]
pub struct Tuning(pub BTreeMap<usize, Tuned>);

impl Tuning {
    /// One choice, for the span that starts at `step`.
    pub fn always(step: usize, choice: Choice) -> Self {
        Self([(step, Tuned::Always(choice))].into())
    }
}

#[derive(Clone, Debug)]
pub enum Tuned {
    /// Holds at every size. This is how a tuner tries a choice.
    Always(Choice),
    /// Sizes in no bucket run untuned.
    ByBucket(BTreeMap<Bucket, Record>),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Record {
    pub choice: Choice,
    /// How it won, in words.
    pub summary: String,
}

/// The positions of steps that are chosen for together: an attention's two gradient steps, which cuDNN does in one
/// call, or else a single step.
pub fn spans(plan: &Plan) -> impl Iterator<Item = Range<usize>> {
    let is_pair = |first: &Step, second: &Step| match (&first.kernel, &second.kernel) {
        (Kernel::AttentionGrad(first), Kernel::AttentionGrad(second)) => {
            matches!((&first.grads, &second.grads), (Grads::Queries { .. }, Grads::Keys { .. }))
                && first.row_dot.as_ref().map(|from| from.buffer)
                    == second.row_dot.as_ref().map(|from| from.buffer)
        }
        _ => false,
    };
    let lengths = plan.steps.chunk_by(is_pair).map(<[Step]>::len);
    lengths.scan(0, |end, length| Some(std::mem::replace(end, *end + length)..*end))
}

/// A way to run a span of steps. Selection ignores one that the steps cannot take.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Choice {
    Untuned,
    /// The portable kernels, as chosen for this percentage of the multiprocessors.
    Portable(i64),
    /// For each step, a tiling of Hopper's kernel, or else the portable one.
    Hopper(Vec<Option<Tiling>>),
    /// Passes over so many of the engines that it offers.
    Cudnn(usize),
    Cublaslt(Algorithm),
}

impl Choice {
    /// What a tuner checks the others against.
    pub const BASELINE: Self = Self::Portable(100);

    /// The baseline, the untuned choice, and then the rest, but for cuBLASLt's algorithms, which only it can list. Some
    /// may prove to be the same.
    pub fn all(plan: &Plan, steps: &[Step], hardware: &Hardware) -> Vec<Self> {
        let mut all = vec![Self::BASELINE, Self::Untuned];
        all.extend(PERCENTAGES.map(Self::Portable));
        let mut combinations = vec![Vec::new()];
        for step in steps {
            let mut ways: Vec<_> = tilings(plan, step, hardware).into_iter().map(Some).collect();
            if ways.is_empty() {
                ways.push(None);
            }
            let extended =
                |before: &Vec<_>| ways.iter().map(|&way| [&before[..], &[way]].concat()).collect::<Vec<_>>();
            combinations = combinations.iter().flat_map(extended).collect();
        }
        all.extend(
            combinations.into_iter().filter(|ways| ways.iter().any(Option::is_some)).map(Self::Hopper),
        );
        all.extend((0..cudnn_engines(&steps[0])).map(Self::Cudnn));
        all
    }

    /// The name of the launch that must run the steps for this to be what it says, if it is a library's.
    pub fn library(&self) -> Option<&'static str> {
        match self {
            Self::Cudnn(_) => Some("cudnn"),
            Self::Cublaslt(_) => Some("cublaslt"),
            _ => None,
        }
    }

    /// Whether other sizes can use it without compiling anything. cuDNN compiles an attention for each shape.
    pub fn serves_other_sizes(&self, step: &Step) -> bool {
        !matches!(self, Self::Cudnn(_)) || step.kernel.attention().is_none()
    }
}

/// How many of cuDNN's engines are worth timing for a step; 0 unless it is cuDNN's kind of work.
pub fn cudnn_engines(step: &Step) -> usize {
    match (as_convolution(step), step.kernel.attention()) {
        (Some(_), _) => CONVOLUTION_ENGINES,
        (_, Some(fold)) if fold.is_softmax_attention() => ATTENTION_ENGINES,
        _ => 0,
    }
}

impl fmt::Display for Choice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Untuned => f.write_str("the untuned choice"),
            Self::Portable(share) => write!(f, "the portable kernel for {share}% of the multiprocessors"),
            Self::Hopper(ways) => {
                let name = |way: &Option<Tiling>| {
                    way.map_or("the portable kernel".into(), |tiling| {
                        format!("Hopper's kernel with {tiling}")
                    })
                };
                f.write_str(&ways.iter().map(name).collect::<Vec<_>>().join(", and then "))
            }
            Self::Cudnn(rank) => write!(f, "cuDNN's offer {}", rank + 1),
            Self::Cublaslt(algorithm) => write!(f, "cuBLASLt's algorithm {algorithm:?}"),
        }
    }
}

/// The sizes that share a choice, by a name that can be a file's.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Bucket(pub String);

impl Bucket {
    /// Those at which each of a step's varying extents rounds up to the same power of two.
    pub fn around(extents: &[Dim], sizes: &Sizes) -> Self {
        Self::named("up-to", extents, |extent| (extent.eval(sizes).max(1) as u64).next_power_of_two())
    }

    /// Those at which it has just these extents.
    pub fn only(extents: &[Dim], sizes: &Sizes) -> Self {
        Self::named("at", extents, |extent| extent.eval(sizes) as u64)
    }

    fn named(relation: &str, extents: &[Dim], length: impl Fn(&Dim) -> u64) -> Self {
        let varying = extents.iter().filter(|extent| extent.as_const().is_none());
        let lengths = varying.map(|extent| length(extent).to_string()).collect::<Vec<_>>().join("x");
        Self(if lengths.is_empty() { "fixed".into() } else { format!("{relation}-{lengths}") })
    }
}

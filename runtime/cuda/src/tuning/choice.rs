//! The ways to run a span of steps.

use std::fmt;

use einfuse_plan::{Plan, Sizes, Step};

use crate::cublaslt::{Algorithm, Gemm};
use crate::cudnn::as_convolution;
use crate::engine::Shared;
use crate::generate::{self, Configuration, Hardware};
use crate::generated::{Generated, Span};

/// The portable kernels pick their tiles and splits by how much work fills the GPU. Told that it has these
/// percentages of its multiprocessors, they pick each of their larger and smaller ones.
const WIDTHS: [i64; 5] = [100, 0, 200, 400, 6400];
/// How many of the offers of cuDNN's heuristic are tried. Each for an attention takes a second to compile.
const CONVOLUTION_OFFERS: usize = 8;
const ATTENTION_OFFERS: usize = 2;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Choice {
    Untuned,
    /// One of the [`WIDTHS`].
    Portable(i64),
    /// For each step.
    Hopper(Vec<Configuration>),
    /// Passes over so many of its offers.
    Cudnn(usize),
    Cublaslt(Algorithm),
}

impl Choice {
    /// What the others are checked against.
    pub const BASELINE: Self = Self::Portable(WIDTHS[0]);

    /// For all of a plan's steps: the baseline, the untuned choice, and then the rest. Some may prove to be the same.
    pub fn all(shared: &Shared, plan: &Plan, sizes: &Sizes) -> Vec<Self> {
        let library = shared.cublaslt.as_ref().zip(Gemm::new(plan, &plan.steps[0]));
        let algorithms = library.into_iter().flat_map(|(library, gemm)| library.algorithms(&gemm, sizes));
        Self::listed(shared, plan, &plan.steps).into_iter().chain(algorithms.map(Self::Cublaslt)).collect()
    }

    /// Those that do not depend on sizes.
    fn listed(shared: &Shared, plan: &Plan, steps: &[Step]) -> Vec<Self> {
        let mut all = vec![Self::BASELINE, Self::Untuned];
        all.extend(WIDTHS[1..].iter().copied().map(Self::Portable));
        let mut combinations = vec![Vec::new()];
        for step in steps {
            let mut ways = generate::configurations(plan, step, &shared.hardware);
            // The portable kernel comes last, and is wanted here only for a step that has no other.
            ways.truncate(usize::max(ways.len() - 1, 1));
            let extended =
                |before: &Vec<_>| ways.iter().map(|&way| [&before[..], &[way]].concat()).collect::<Vec<_>>();
            combinations = combinations.iter().flat_map(extended).collect();
        }
        combinations.retain(|ways| ways.iter().any(|&way| way != Configuration::Portable));
        all.extend(combinations.into_iter().map(Self::Hopper));
        all.extend((0..cudnn_offers(&steps[0])).map(Self::Cudnn));
        all
    }

    /// `None` unless the steps have a choice that prints so.
    pub fn named(name: &str, shared: &Shared, plan: &Plan, steps: &[Step]) -> Option<Self> {
        let words = name.split(|c: char| !c.is_ascii_digit()).filter_map(|word| word.parse().ok());
        let algorithm = words.collect::<Vec<u64>>().try_into().ok().map(Self::Cublaslt);
        Self::listed(shared, plan, steps)
            .into_iter()
            .chain(algorithm)
            .find(|choice| choice.to_string() == name)
    }

    /// The library that must run the steps for this to be what it says.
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

    /// One for each step of the span.
    pub fn generate(&self, shared: &Shared, plan: &Plan, span: Span) -> Option<Vec<Generated>> {
        let steps = plan.steps[span.clone()].iter();
        let own = |step, hardware: &Hardware, way| {
            generate::configured(plan, step, hardware, way).map(Generated::Own)
        };
        match self {
            Self::Untuned => Some(shared.untuned(plan, span)),
            Self::Portable(width) => {
                let multiprocessors = (shared.hardware.multiprocessors * width / 100).max(1);
                let hardware = Hardware { multiprocessors, ..shared.hardware };
                steps.map(|step| own(step, &hardware, Configuration::Portable)).collect()
            }
            Self::Hopper(ways) => {
                steps.zip(ways).map(|(step, &way)| own(step, &shared.hardware, way)).collect()
            }
            Self::Cudnn(rank) => shared.in_cudnn(plan, span, *rank),
            Self::Cublaslt(algorithm) => {
                steps.map(|step| shared.product(plan, step, Some(*algorithm))).collect()
            }
        }
    }
}

pub(super) fn cudnn_offers(step: &Step) -> usize {
    match (as_convolution(step), step.kernel.attention()) {
        (Some(_), _) => CONVOLUTION_OFFERS,
        (_, Some(_)) => ATTENTION_OFFERS,
        _ => 0,
    }
}

/// One line, which a record keeps.
impl fmt::Display for Choice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Untuned => f.write_str("the untuned choice"),
            Self::Portable(width) => write!(f, "the portable kernel for {width}% of the multiprocessors"),
            Self::Hopper(ways) => {
                let name = |way: &Configuration| match way {
                    Configuration::Portable => "the portable kernel".into(),
                    Configuration::Hopper(tiling) => format!("Hopper's kernel with {tiling}"),
                };
                f.write_str(&ways.iter().map(name).collect::<Vec<_>>().join(", and then "))
            }
            Self::Cudnn(rank) => write!(f, "cuDNN's offer {}", rank + 1),
            Self::Cublaslt(algorithm) => write!(f, "cuBLASLt's algorithm {algorithm:?}"),
        }
    }
}

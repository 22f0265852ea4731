//! The kernels for compute capability 9.0, in `kernels/hopper/`: which steps they take, and with which tiles.

mod attention;
mod gradient;
mod mapped;
mod matmul;
mod packing;
mod source;

use std::fmt;

use einfuse_plan::{Dim, Kernel, Math, Plan, Sizes, Step};

use super::writer::Scope;
use super::{EXTREMES, Hardware, Kernels, Launch, Schedule, Source};
use crate::call::Implementation;
pub(crate) use mapped::TensorMap;
use packing::Packing;

/// A way to run a step, among which a tuner may choose.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Configuration {
    /// The kernels that every GPU runs.
    Portable,
    Hopper(Tiling),
}

/// The shape of a Hopper kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tiling {
    /// A product's rows, or the queries or keys that a block of attention keeps.
    pub rows: usize,
    /// A product's columns, or the keys or queries that it streams at a time.
    pub columns: usize,
    /// Slots in the ring of shared memory.
    pub stages: usize,
    /// Consumer warpgroups.
    pub groups: usize,
    /// Whether the groups take whole tiles in turn, rather than share the rows of each.
    pub alternate: bool,
}

impl Tiling {
    /// With a group for each 64 rows.
    fn shared(rows: usize, columns: usize, stages: usize) -> Self {
        Self { rows, columns, stages, groups: rows / 64, alternate: false }
    }

    fn threads(&self) -> usize {
        128 * (self.groups + 1)
    }
}

impl fmt::Display for Tiling {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { rows, columns, stages, groups, alternate } = self;
        let groups = match (groups, alternate) {
            (1, _) => "1 warpgroup".into(),
            (_, true) => format!("{groups} warpgroups in turn"),
            (_, false) => format!("{groups} warpgroups"),
        };
        write!(f, "{rows}x{columns} tiles, {stages} stages, {groups}")
    }
}

/// Gives a dimension's value.
type Size<'a> = &'a dyn Fn(&Dim) -> i64;

/// A step arranged for one of the kernels, with operands that TMA can read.
trait Design: Send + Sync {
    /// What the choice of a tiling depends on.
    fn extents(&self) -> &[Dim];

    /// Whether it should beat the portable kernel.
    fn suits(&self, size: Size) -> bool;

    /// The tilings that are used untuned, and then the others that are worth timing.
    fn tilings(&self) -> [Vec<Tiling>; 2];

    /// An estimate of the time, which serves only to compare tilings.
    fn cost(&self, tiling: &Tiling, size: Size) -> f64;

    fn blocks(&self, tiling: &Tiling, size: Size) -> i64;

    fn source(&self, scope: &Scope, tiling: &Tiling) -> Source;
}

struct Prepared<'a> {
    scope: Scope<'a>,
    packing: Packing,
    design: Box<dyn Design>,
    math: Math,
}

impl<'a> Prepared<'a> {
    fn new(plan: &'a Plan, step: &'a Step, hardware: &Hardware) -> Option<Self> {
        // `wgmma` would truncate to tf32, where a plan asks for rounding.
        let math = step.math().filter(|math| hardware.is_hopper && matches!(math, Math::F16 | Math::Bf16))?;
        let (mut scope, mut packing) = (Scope::new(plan, &step.extents), Packing::new(math.storage()));
        let design: Box<dyn Design> = match &step.kernel {
            Kernel::Matmul(kernel) => {
                Box::new(matmul::Product::new(&mut scope, &mut packing, kernel, hardware)?)
            }
            Kernel::Attention(kernel) => {
                Box::new(attention::Forward::new(&mut scope, &mut packing, kernel, hardware)?)
            }
            Kernel::AttentionGrad(kernel) => {
                Box::new(gradient::Backward::new(&mut scope, &mut packing, kernel, hardware)?)
            }
            Kernel::Loop(_) | Kernel::Scan(_) => return None,
        };
        Some(Self { scope, packing, design, math })
    }

    /// Runs the best of `tilings`; or, if there is a `fallback`, that at sizes that the design does not suit.
    fn kernels(self, tilings: Vec<Tiling>, portable: Kernels, falls_back: bool) -> Kernels {
        let Self { scope, packing, design, math } = self;
        let Kernels { mut sources, limits, schedule: fallback } = portable;
        if !falls_back {
            sources.clear();
        }
        let first = sources.len();
        sources.extend(tilings.iter().map(|tiling| design.source(&scope, tiling)));
        let name = sources[first].name;
        let pack = packing.finish(&scope, &mut sources);
        let schedule = move |sizes: &Sizes| {
            let size = |dim: &Dim| dim.eval(sizes);
            if falls_back && !design.suits(&size) {
                return fallback(sizes);
            }
            let chosen = cheapest(&*design, &tilings, &size);
            let (tiling, mut schedule) = (&tilings[chosen], pack(sizes));
            let mut reason = format!("{tiling}; {} by wgmma and TMA", math.name());
            if !schedule.launches.is_empty() {
                reason += &format!("; {} of its operands packed first", schedule.launches.len());
            }
            let (blocks, threads) = (design.blocks(tiling, &size), [tiling.threads() as u32, 1]);
            schedule.launches.push(Launch { source: first + chosen, blocks, threads });
            Schedule { implementation: Implementation { name, reason }, ..schedule }
        };
        Kernels { sources, limits, schedule: Box::new(schedule) }
    }
}

fn cheapest(design: &dyn Design, tilings: &[Tiling], size: Size) -> usize {
    let costs = tilings.iter().map(|tiling| design.cost(tiling, size)).enumerate();
    costs.min_by(|a, b| a.1.total_cmp(&b.1)).map_or(0, |(position, _)| position)
}

/// The untuned kernels, if Hopper's are among them.
pub(super) fn kernels(plan: &Plan, step: &Step, hardware: &Hardware) -> Option<Kernels> {
    let prepared = Prepared::new(plan, step, hardware)?;
    let design = &*prepared.design;
    let [least, most] = EXTREMES.map(|size| move |dim: &Dim| dim.eval_with(|_| size));
    if !design.suits(&least) && !design.suits(&most) && !design.suits(&Dim::generous) {
        return None;
    }
    let [mut tilings, _] = design.tilings();
    let is_static = design.extents().iter().all(|extent| extent.as_const().is_some());
    if is_static {
        tilings = vec![tilings[cheapest(design, &tilings, &least)]];
    }
    let portable = match &step.kernel {
        Kernel::Matmul(kernel) => {
            super::matmul::for_few_rows(Scope::new(plan, &step.extents), kernel, hardware)
        }
        _ => super::portable(plan, step, hardware),
    };
    Some(prepared.kernels(tilings, portable, !is_static))
}

/// Every way to run a step. Each is right at every size.
pub(crate) fn configurations(plan: &Plan, step: &Step, hardware: &Hardware) -> Vec<Configuration> {
    let tilings = Prepared::new(plan, step, hardware).map(|prepared| prepared.design.tilings().concat());
    tilings.into_iter().flatten().map(Configuration::Hopper).chain([Configuration::Portable]).collect()
}

/// `None` unless it is one of the step's [`configurations`].
pub(crate) fn configured(
    plan: &Plan,
    step: &Step,
    hardware: &Hardware,
    chosen: Configuration,
) -> Option<Kernels> {
    let portable = super::portable(plan, step, hardware);
    let Configuration::Hopper(tiling) = chosen else { return Some(portable) };
    let prepared = Prepared::new(plan, step, hardware)?;
    prepared
        .design
        .tilings()
        .concat()
        .contains(&tiling)
        .then(|| prepared.kernels(vec![tiling], portable, false))
}

/// The tilings that `fit`, each once, with the stages cut down until they do.
fn fitted(tilings: [Vec<Tiling>; 2], fits: impl Fn(&Tiling) -> bool) -> [Vec<Tiling>; 2] {
    let mut seen = std::collections::HashSet::new();
    tilings.map(|tilings| {
        let fit =
            |tiling: Tiling| (2..=tiling.stages).rev().map(|stages| Tiling { stages, ..tiling }).find(&fits);
        tilings.into_iter().filter_map(fit).filter(|tiling| seen.insert(*tiling)).collect()
    })
}

//! The kernels for compute capability 9.0, in `headers/hopper/`: which steps they take, and with which tiles.

mod attention;
mod design;
mod gradient;
mod mapped;
mod matmul;
mod packing;
mod source;

use einfuse_plan::{Dim, Hardware, Kernel, Math, Plan, Sizes, Step, Target};

use attention::Forward;
pub use design::Tiling;
use design::{Design, Size};
use gradient::Backward;
use matmul::Product;
use packing::{PackedOperand, Packing};

use super::launch::{EXTREMES, Grid, Kernels, Launches};
use super::portable;
use super::writer::Scope;

/// The only architecture with `wgmma`.
pub const HOPPER: Target = Target::Cuda(90);

/// A step that one of the kernels can run, before its tilings are chosen.
struct Prepared<'a> {
    scope: Scope<'a>,
    packing: Packing,
    design: Box<dyn Design>,
    math: Math,
    hardware: Hardware,
}

impl<'a> Prepared<'a> {
    fn new(plan: &'a Plan, step: &'a Step, hardware: &Hardware) -> Option<Self> {
        // `wgmma` would truncate to tf32, where a plan asks for rounding.
        let math =
            step.math().filter(|math| hardware.target == HOPPER && matches!(math, Math::F16 | Math::Bf16))?;
        let (mut scope, mut packing) = (Scope::new(plan, &step.extents), Packing::new(math.storage()));
        let design: Box<dyn Design> = match &step.kernel {
            Kernel::Matmul(kernel) => Box::new(Product::new(&mut scope, &mut packing, kernel, hardware)?),
            Kernel::Attention(kernel) => Box::new(Forward::new(&mut scope, &mut packing, kernel, hardware)?),
            Kernel::AttentionGrad(kernel) => {
                Box::new(Backward::new(&mut scope, &mut packing, kernel, hardware)?)
            }
            Kernel::Loop(_) | Kernel::Routine { .. } => return None,
        };
        Some(Self { scope, packing, design, math, hardware: *hardware })
    }

    /// If it `falls_back`, the `portable` kernels are kept for the sizes that the design does not suit.
    fn kernels(
        self,
        tilings: Vec<Tiling>,
        portable: Kernels<portable::Geometry>,
        falls_back: bool,
    ) -> Kernels<Geometry> {
        let Self { scope, packing, design, math, hardware } = self;
        let mut sources = if falls_back { portable.sources } else { Vec::new() };
        let (first_source, fallback) = (sources.len(), falls_back.then_some(portable.geometry));
        sources.extend(tilings.iter().map(|tiling| design.source(&scope, tiling)));
        sources.extend(design.helper_source(&scope));
        let packed = packing.finish(&scope, hardware, &mut sources);
        let geometry = Geometry { design, math, tilings, first_source, packed, fallback };
        Kernels { sources, limits: portable.limits, geometry }
    }
}

pub(super) struct Geometry {
    design: Box<dyn Design>,
    math: Math,
    /// Their sources follow one another from `first_source`, and then comes the design's helper.
    tilings: Vec<Tiling>,
    first_source: usize,
    packed: Vec<PackedOperand>,
    /// For the sizes that the design does not suit. Its sources come first.
    fallback: Option<portable::Geometry>,
}

impl Geometry {
    pub fn launches(&self, sizes: &Sizes, hardware: &Hardware) -> Launches {
        let (design, size) = (&*self.design, |dim: &Dim| dim.eval(sizes));
        if let Some(fallback) = self.fallback.as_ref().filter(|_| !design.suits(&size)) {
            return fallback.launches(sizes, hardware);
        }
        let chosen = cheapest(design, &self.tilings, &size);
        let tiling = &self.tilings[chosen];
        let mut reason = format!("{tiling}; {} by wgmma and TMA", self.math.name());
        if !self.packed.is_empty() {
            reason += &format!("; {} of its operands packed first", self.packed.len());
        }
        let main = Grid::new(
            self.first_source + chosen,
            design.blocks(tiling, &size),
            [tiling.threads(), 1],
            reason,
        );
        let helper = self.first_source + self.tilings.len();
        let mut launches = design.launches(main.tiled(tiling.rows, tiling.columns), tiling, helper, sizes);
        launches.grids.splice(..0, self.packed.iter().map(|operand| operand.grid(sizes)));
        launches.temporaries.extend(self.packed.iter().map(|operand| (operand.buffer, operand.bytes(sizes))));
        launches
    }
}

fn cheapest(design: &dyn Design, tilings: &[Tiling], size: Size) -> usize {
    let costs = tilings.iter().map(|tiling| design.cost(tiling, size)).enumerate();
    costs.min_by(|a, b| a.1.total_cmp(&b.1)).map_or(0, |(position, _)| position)
}

/// The untuned kernels, if Hopper's are among them.
pub(super) fn untuned(plan: &Plan, step: &Step, hardware: &Hardware) -> Option<Kernels<Geometry>> {
    let prepared = Prepared::new(plan, step, hardware)?;
    let design = &*prepared.design;
    let [least, most] = EXTREMES.map(|size| move |dim: &Dim| dim.at_scale(size));
    if !design.suits(&least) && !design.suits(&most) && !design.suits(&Dim::generous) {
        return None;
    }
    let [mut tilings, _] = design.tilings();
    let is_static = design.extents().iter().all(|extent| extent.as_const().is_some());
    if is_static {
        tilings = vec![tilings[cheapest(design, &tilings, &least)]];
    }
    let falls_back = !is_static && step.kernel.attention().is_some();
    Some(prepared.kernels(tilings, portable::kernels(plan, step, hardware), falls_back))
}

/// Every tiling with which Hopper's kernels can run a step. Each is right at every size.
pub fn tilings(plan: &Plan, step: &Step, hardware: &Hardware) -> Vec<Tiling> {
    Prepared::new(plan, step, hardware).map_or_else(Vec::new, |prepared| prepared.design.tilings().concat())
}

pub(super) fn with_tiling(
    plan: &Plan,
    step: &Step,
    hardware: &Hardware,
    tiling: Tiling,
) -> Option<Kernels<Geometry>> {
    let prepared = Prepared::new(plan, step, hardware)?;
    let is_listed = prepared.design.tilings().concat().contains(&tiling);
    is_listed.then(|| prepared.kernels(vec![tiling], portable::kernels(plan, step, hardware), false))
}

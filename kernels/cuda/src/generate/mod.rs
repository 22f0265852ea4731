//! Specialises the kernels in `headers/` to a step, and says how to launch them at given sizes.
//!
//! A source mentions no name from the model and no position in the plan. Static lengths are baked in and the
//! others are arguments, so identical layers give identical source, and new sizes need no new kernel.

mod attention;
mod depth;
mod direct;
mod encoded;
mod epilogue;
mod few_rows;
mod groups;
mod hopper;
mod index;
mod launch;
mod matmul;
mod operand;
mod pointwise;
mod portable;
mod program;
mod repack;
mod routine;
mod row;
mod scalar;
mod scatter;
mod sides;
mod slack;
mod totals;
mod transpose;
mod writer;

use std::sync::Arc;

use einfuse_plan::{Hardware, Plan, Sizes, Step, aligned};

pub use hopper::{HOPPER, Tiling, tilings};
use launch::{EXTREMES, Grid, Kernels, Launches, Limit};
pub(crate) use row::tail::Tail;

use crate::error::Error;
use crate::schedule::{Alternative, Call, Launch, Value, Workspace};
use crate::source::{KernelSource, Memory, Parameter};

/// Our own kernels for a step: all that any sizes may need.
pub(crate) struct OwnKernels {
    pub sources: Vec<Arc<KernelSource>>,
    limits: Vec<Limit>,
    geometry: Geometry,
    hardware: Hardware,
}

enum Geometry {
    Portable(Box<portable::Geometry>),
    Hopper(Box<hopper::Geometry>),
    /// Unless the rows are few at every size, with the geometry for more of them, and the position of its first source.
    FewRows(Box<few_rows::Geometry>, Option<(Box<Geometry>, usize)>),
}

impl Geometry {
    fn portable(plan: &Plan, step: &Step, hardware: &Hardware) -> Kernels<Self> {
        portable::kernels(plan, step, hardware).map(Box::new).map(Self::Portable)
    }

    /// Gives a product its own kernels where it has few rows, and leaves all else to the `others`.
    fn with_few_rows(
        few: Option<Kernels<few_rows::Geometry>>,
        others: impl FnOnce() -> Kernels<Self>,
    ) -> Kernels<Self> {
        let Some(Kernels { mut sources, limits, geometry }) = few else { return others() };
        let is_enough = EXTREMES.iter().all(|&size| geometry.suits(|dim| dim.at_scale(size)));
        let others = (!is_enough).then(others).map(|others| {
            let first = sources.len();
            sources.extend(others.sources);
            (Box::new(others.geometry), first)
        });
        Kernels { sources, limits, geometry: Self::FewRows(Box::new(geometry), others) }
    }

    fn launches(&self, sizes: &Sizes, hardware: &Hardware) -> Launches {
        match self {
            Self::Portable(geometry) => geometry.launches(sizes, hardware),
            Self::Hopper(geometry) => geometry.launches(sizes, hardware),
            Self::FewRows(few, Some((others, first))) if !few.suits(|dim| dim.eval(sizes)) => {
                let mut launches = others.launches(sizes, hardware);
                launches.grids.iter_mut().for_each(|grid| grid.source += first);
                launches
            }
            Self::FewRows(few, _) => few.launches(sizes, hardware),
        }
    }
}

impl OwnKernels {
    /// Hopper's kernels where they suit the step, and else the portable ones.
    pub fn untuned(plan: &Plan, step: &Step, hardware: &Hardware) -> Self {
        Self::with_tail(plan, step, None, hardware)
    }

    /// The same, where the step's launch also does the work of a tail, at the sizes at which that [runs](Tail::runs).
    pub fn with_tail(plan: &Plan, step: &Step, tail: Option<&Tail>, hardware: &Hardware) -> Self {
        let others = || match hopper::untuned(plan, step, hardware) {
            Some(kernels) => kernels.map(Box::new).map(Geometry::Hopper),
            None => Geometry::portable(plan, step, hardware),
        };
        Self::new(Geometry::with_few_rows(few_rows::kernels(plan, step, tail, hardware), others), hardware)
    }

    pub fn portable(plan: &Plan, step: &Step, hardware: &Hardware) -> Self {
        let others = || Geometry::portable(plan, step, hardware);
        Self::new(Geometry::with_few_rows(few_rows::kernels(plan, step, None, hardware), others), hardware)
    }

    /// `None` unless the tiling is one of the step's [`tilings`].
    pub fn hopper(plan: &Plan, step: &Step, hardware: &Hardware, tiling: Tiling) -> Option<Self> {
        let kernels = hopper::with_tiling(plan, step, hardware, tiling)?;
        Some(Self::new(kernels.map(Box::new).map(Geometry::Hopper), hardware))
    }

    fn new(Kernels { sources, limits, geometry }: Kernels<Geometry>, hardware: &Hardware) -> Self {
        Self { sources: sources.into_iter().map(Arc::new).collect(), limits, geometry, hardware: *hardware }
    }

    /// The launches at given sizes. `step` is a position in the plan, and `taken` is workspace that is in use.
    pub fn launches(&self, step: usize, sizes: &Sizes, taken: &Workspace) -> Result<Alternative, Error> {
        let within = |what, count, limit| match count <= limit {
            true => Ok(count),
            false => Err(Error::TooLarge { step, what, count, limit }),
        };
        for Limit { what, count } in &self.limits {
            within(what, count.eval(sizes), Limit::MOST)?;
        }
        let chosen = self.geometry.launches(sizes, &self.hardware);
        let workspace = taken.with(chosen.temporaries);
        let totals_start = aligned(chosen.partial_bytes);
        let value = |parameter: &Parameter, argument| match parameter {
            Parameter::Pointer(memory) => Value::Pointer(workspace.pointer(memory, 0)),
            Parameter::Map(map) => {
                Value::Map(workspace.pointer(&map.memory, map.offset(sizes)), map.layout(sizes))
            }
            Parameter::Dim(atom) => Value::Number(atom.eval(sizes)),
            Parameter::Splits => Value::Number(chosen.splits),
            Parameter::Argument => Value::Number(argument),
            Parameter::Totals => Value::Pointer(workspace.pointer(&Memory::Workspace, totals_start as u64)),
        };
        let launch = |Grid { source, blocks, threads, tile, reason, helper_bytes, argument }| {
            let (source, blocks) =
                (self.sources[source].clone(), within("blocks", blocks, i32::MAX.into())? as u32);
            let arguments = source.parameters.iter().map(|parameter| value(parameter, argument)).collect();
            let call = Call::Kernel { source, tile, blocks, threads: threads.map(|count| count as u32) };
            Ok(Launch { call, arguments, reason, helper_bytes })
        };
        let launches = chosen.grids.into_iter().filter(|grid| grid.blocks > 0).map(launch);
        let workspace_bytes = workspace.bytes.saturating_add(totals_start).saturating_add(chosen.total_bytes);
        Ok(Alternative { launches: launches.collect::<Result<_, _>>()?, workspace_bytes })
    }
}

//! What Hopper's kernels have in common: a choice of tilings, and a way to compare them.

use std::fmt;

use einfuse_plan::{Dim, Sizes};
use serde::{Deserialize, Serialize};

use crate::generate::launch::{Grid, Launches};
use crate::generate::writer::Scope;
use crate::source::KernelSource;

/// The shape of a Hopper kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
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
    pub(super) fn shared(rows: usize, columns: usize, stages: usize) -> Self {
        Self { rows, columns, stages, groups: rows / 64, alternate: false }
    }

    pub(super) fn threads(&self) -> usize {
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
pub(super) type Size<'a> = &'a dyn Fn(&Dim) -> i64;

/// A step arranged for one of the kernels, with operands that TMA can read.
pub(super) trait Design: Send + Sync {
    /// What the choice of a tiling depends on.
    fn extents(&self) -> &[Dim];

    /// Whether it should beat the portable kernel. Only attention has sizes at which it does not.
    fn suits(&self, _size: Size) -> bool {
        true
    }

    /// The tilings that are used untuned, and then the others that are worth timing.
    fn tilings(&self) -> [Vec<Tiling>; 2];

    /// An estimate of the time, which serves only to compare tilings.
    fn cost(&self, tiling: &Tiling, size: Size) -> f64;

    fn blocks(&self, tiling: &Tiling, size: Size) -> i64;

    fn source(&self, scope: &Scope, tiling: &Tiling) -> KernelSource;

    /// A kernel that may have to run beside any of those.
    fn helper_source(&self, _scope: &Scope) -> Option<KernelSource> {
        None
    }

    /// The launches, of which `main` is one. `helper` is the position of the [`helper_source`](Self::helper_source).
    fn launches(&self, main: Grid, _tiling: &Tiling, _helper: usize, _sizes: &Sizes) -> Launches {
        Launches::of([main])
    }
}

/// The tilings that `fit`, each once, with the stages cut down until they do.
pub(super) fn fitted(tilings: [Vec<Tiling>; 2], fits: impl Fn(&Tiling) -> bool) -> [Vec<Tiling>; 2] {
    let mut seen = std::collections::HashSet::new();
    tilings.map(|tilings| {
        let fit =
            |tiling: Tiling| (2..=tiling.stages).rev().map(|stages| Tiling { stages, ..tiling }).find(&fits);
        tilings.into_iter().filter_map(fit).filter(|tiling| seen.insert(*tiling)).collect()
    })
}

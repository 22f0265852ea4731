//! What every generator gives: a step's kernels, and their grids at given sizes.

use einfuse_plan::{BufferId, Dim, Sizes};

use crate::source::KernelSource;

/// Every kernel that a step may need.
pub(super) struct Kernels<G> {
    pub sources: Vec<KernelSource>,
    pub limits: Vec<Limit>,
    /// The extents and tiles from which the generator works out [`Launches`] at any sizes.
    pub geometry: G,
}

impl<G> Kernels<G> {
    pub fn map<H>(self, wrap: fn(G) -> H) -> Kernels<H> {
        Kernels { sources: self.sources, limits: self.limits, geometry: wrap(self.geometry) }
    }
}

/// A count that the kernels hold in 32 bits. Addresses always have 64.
pub(super) struct Limit {
    pub what: &'static str,
    pub count: Dim,
}

impl Limit {
    /// Leaves room to run a few tiles past the end.
    pub const MOST: i64 = i32::MAX as i64 - (1 << 16);
}

/// What a step launches at given sizes.
pub(super) struct Launches {
    pub grids: Vec<Grid>,
    /// Buffers that the plan does not have, each with its bytes. They lie at the start of the workspace.
    pub temporaries: Vec<(BufferId, usize)>,
    /// How many blocks share the keys of one query, the columns of one row, or the depth of one tile.
    pub splits: i64,
    /// The bytes of workspace in which those blocks leave their partial results.
    pub partial_bytes: usize,
    /// The bytes of workspace for the parts of totals.
    pub total_bytes: usize,
}

impl Launches {
    pub fn of(grids: impl IntoIterator<Item = Grid>) -> Self {
        Self {
            grids: Vec::from_iter(grids),
            temporaries: Vec::new(),
            splits: 1,
            partial_bytes: 0,
            total_bytes: 0,
        }
    }
}

/// A [`Launch`](crate::Launch) of one of the step's kernels, but for its arguments.
pub(super) struct Grid {
    /// A position in [`Kernels::sources`].
    pub source: usize,
    pub blocks: i64,
    pub threads: [usize; 2],
    pub tile: Option<[usize; 2]>,
    pub reason: String,
    pub helper_bytes: Option<u64>,
    /// For a kernel that takes one.
    pub argument: i64,
}

impl Grid {
    pub fn new(source: usize, blocks: i64, threads: [usize; 2], reason: String) -> Self {
        Self { source, blocks, threads, tile: None, reason, helper_bytes: None, argument: 0 }
    }

    pub fn tiled(self, rows: usize, columns: usize) -> Self {
        Self { tile: Some([rows, columns]), ..self }
    }
}

/// The geometry of a kernel that has one block for each tile of some rows and columns.
pub(super) struct BlockPerTile {
    pub extents: [Dim; 2],
    pub tile: [usize; 2],
    pub threads: [usize; 2],
    pub reason: String,
}

impl BlockPerTile {
    pub fn grid(&self, sizes: &Sizes) -> Grid {
        let [down, across] = [0, 1].map(|side| tiles(self.extents[side].eval(sizes), self.tile[side]));
        Grid::new(0, down.saturating_mul(across), self.threads, self.reason.clone())
            .tiled(self.tile[0], self.tile[1])
    }
}

/// How many tiles cover an extent.
pub(super) fn tiles(extent: i64, tile: usize) -> i64 {
    (extent.max(0) as u64).div_ceil(tile as u64) as i64
}

/// The least power of two that covers `count`, within limits that are powers of two.
pub(super) fn power_of_two(count: i64, least: usize, most: usize) -> usize {
    (count.clamp(least as i64, most as i64) as usize).next_power_of_two()
}

/// The values of a dimension at the smallest sizes and at very large ones.
pub(super) const EXTREMES: [i64; 2] = [1, 1 << 20];

//! How many blocks should share the depth of a product that has few tiles. `add_splits` in `arrival.cuh` sums them.

use super::launch::tiles;
use crate::source::COUNTERS;

/// As in `arrival.cuh`.
const FAN_IN: usize = 8;
/// About what it takes to count an arrival, and to wait for the writes before it.
const ARRIVAL_CYCLES: f64 = 2000.0;
/// What one multiprocessor moves to or from L2 in a cycle.
pub(super) const BYTES_IN_A_CYCLE: f64 = 56.0;
/// A share needs this many slices to overlap its copies with its products.
const FEWEST_SLICES: i64 = 2;
/// A product of fewer slices ends sooner than its sums could meet.
const SHALLOWEST: i64 = 16;
/// From this many, the estimate is not trusted to leave a quarter of the multiprocessors idle.
const DEEP: i64 = 32;
/// Each share of a tile takes a counter for each of up to 8 warps, from the lower half.
const MOST_SHARES: i64 = COUNTERS / 2 / 8;

/// A product's work, in one tiling.
#[derive(Clone, Copy)]
pub(super) struct Workload {
    pub tiles: i64,
    /// The turns of the main loop in a whole tile, and the cycles of each.
    pub slices: i64,
    pub slice_cycles: f64,
    /// The bytes of a tile's sums.
    pub sum_bytes: usize,
    /// The multiprocessors, and the blocks that each runs at once.
    pub processors: i64,
    pub resident: i64,
}

impl Workload {
    /// Whether [`splits`](Self::splits) may be above 1. It never becomes true with more tiles or fewer slices.
    pub fn may_split(&self) -> bool {
        self.tiles < self.processors && self.slices >= SHALLOWEST
    }

    /// The number of shares, none of them empty.
    pub fn splits(&self) -> i64 {
        if !self.may_split() {
            return 1;
        }
        let most = (self.slices / FEWEST_SLICES).min(MOST_SHARES / self.tiles.max(1)).max(1);
        let whole_waves = (1..=4 * self.resident).map(|waves| waves * self.processors / self.tiles.max(1));
        let even = |splits: i64| tiles(self.slices, tiles(self.slices, splits.min(most) as usize) as usize);
        let idles = |splits: i64| self.slices >= DEEP && 4 * self.tiles * splits < 3 * self.processors;
        let choices = [1, 2, 4, 8, 16, 32, 64].into_iter().chain(whole_waves).map(even);
        choices.min_by_key(|&splits| (idles(splits), self.cycles(splits) as u64)).unwrap_or(1)
    }

    /// The tiles, or shares of tiles, that the busiest place for a block takes.
    pub fn waves(&self, splits: i64) -> i64 {
        tiles(self.tiles.saturating_mul(splits), (self.processors * self.resident) as usize)
    }

    /// An estimate of the time, without the epilogue.
    pub fn cycles(&self, splits: i64) -> f64 {
        let moving = self.sum_bytes as f64 / BYTES_IN_A_CYCLE;
        let leaving = if splits > 1 { ARRIVAL_CYCLES + moving } else { 0.0 };
        let share = tiles(self.slices, splits as usize) as f64 * self.slice_cycles;
        let (mut cycles, mut parts) = (self.waves(splits) as f64 * (share + leaving), splits);
        while parts > 1 {
            cycles += parts.min(FAN_IN as i64) as f64 * moving + if parts < splits { leaving } else { 0.0 };
            parts = tiles(parts, FAN_IN);
        }
        cycles
    }

    /// The workspace in which the shares leave their sums.
    pub fn partial_bytes(&self, splits: i64) -> usize {
        if splits > 1 { (self.tiles * splits) as usize * self.sum_bytes } else { 0 }
    }
}

/// What a launch's reason says of its shares.
pub(super) fn describe_splits(splits: i64) -> String {
    if splits > 1 {
        format!("; depth split {splits} ways, since the tiles would not fill the GPU")
    } else {
        String::new()
    }
}

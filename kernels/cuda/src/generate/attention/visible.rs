//! Specialises `visible.cuh`, the launch that lists the tiles which a mask leaves.

use einfuse_plan::{Affine, Attention, Axis, Buffer, BufferId, DType, Dim, Operand, Place, Sizes};

use super::source::{write_modifier, write_spans};
use crate::generate::index::{Run, role};
use crate::generate::launch::{Grid, Launches, tiles};
use crate::generate::writer::{Entry, Scope, Writer, emit};
use crate::source::KernelSource;

const WARPS: usize = 16;

/// For each mask and each tile of a kernel's own side, the tiles of the other side that it must visit.
#[derive(Clone)]
pub struct TileLists {
    /// A temporary.
    buffer: BufferId,
    for_keys: bool,
    /// The batch axes that the mask varies along: those with lists of their own, and those that share one.
    masks: Vec<Axis>,
    sharers: Vec<Axis>,
    /// The masks, queries and keys.
    extents: [Dim; 3],
}

impl TileLists {
    /// `None` unless the fold says what is visible. A block for keys has `sharers`, which are some of the batch axes.
    pub fn new(scope: &mut Scope, kernel: &Attention, sharers: Option<&[Axis]>) -> Option<Self> {
        let visible = kernel.visible.as_ref()?;
        let bands = kernel.band.iter().flat_map(|band| band.first.iter().chain(&band.last));
        let ranges = kernel.key_range.iter().flat_map(|range| [&range.first, &range.last]);
        let ends: Vec<_> = bands.chain(ranges.flat_map(Operand::affines)).collect();
        let varies = |&axis: &Axis| {
            visible.varies_along(&[axis]).contains(&true) || ends.iter().any(|end| end.varies_along(axis))
        };
        let (for_keys, is_sharer) =
            (sharers.is_some(), |axis: &Axis| sharers.unwrap_or_default().contains(axis));
        let (sharers, masks): (Vec<_>, Vec<_>) =
            kernel.batch.iter().copied().filter(varies).partition(is_sharer);
        let extents = [&masks, &kernel.queries, &kernel.keys].map(|role| scope.extent(role));
        // This is what tiles of one point would need. A launch takes only what its own tiles do.
        let len = &extents[0] * &(&extents[1] + 1) * (&extents[2] + 1);
        let buffer =
            scope.add(Buffer { name: "tile lists".into(), dtype: DType::I32, len, place: Place::Arena });
        Some(Self { buffer, for_keys, masks, sharers, extents })
    }

    /// Adds the functions by which the fold's kernel finds its lists.
    pub fn write_reader(&self, out: &mut Writer, kernel: &Attention) {
        let mask = Affine::row_major(self.masks.iter().map(|&axis| (axis, &out.scope.extents[axis])));
        let mask = out.affine(&mask, &[role("batch", &kernel.batch)], Run::SINGLE);
        emit!(out, "DEVICE int mask_of(int batch) const {{ return {mask}; }}");
        emit!(out, "DEVICE const int* lists() const {{ return {}; }}", out.source(self.buffer));
    }

    /// The kernel that makes the lists, for any tile.
    pub fn source(&self, scope: &Scope, kernel: &Attention) -> KernelSource {
        let kernel = &Attention { batch: [&self.masks[..], &self.sharers].concat(), ..kernel.clone() };
        let mut out = Writer::new(scope);
        emit!(out, "static constexpr bool FOR_KEYS = {};", self.for_keys);
        emit!(out, "static constexpr int WARPS = {WARPS};");
        out.take_argument("tile");
        out.extent_function("sharers", &self.sharers);
        out.extent_function("queries", &kernel.queries);
        out.extent_function("keys", &kernel.keys);
        emit!(out, "DEVICE int* lists() const {{ return {}; }}", out.target(self.buffer));
        write_spans(&mut out, kernel);
        if let Some(visible) = &kernel.visible {
            write_modifier(&mut out, kernel, "visible", visible, visible.insts.len() - 1);
        }
        out.finish(Entry {
            name: "visible_tiles",
            headers: &["visible.cuh"],
            call: "list_visible_tiles(step)",
            launch_bounds: (32 * WARPS, 1),
            shared_bytes: 0,
        })
    }

    /// Adds the launch of that kernel, which is at `source`, for a tile of so many queries and keys.
    pub fn launch(&self, launches: &mut Launches, source: usize, [queries, keys]: [usize; 2], sizes: &Sizes) {
        let [masks, all_queries, all_keys] = self.extents.each_ref().map(|extent| extent.eval(sizes));
        let (down, across) = (tiles(all_queries, queries), tiles(all_keys, keys));
        let (own, other) = if self.for_keys { (across, down) } else { (down, across) };
        let lists = masks.saturating_mul(own);
        let bytes = lists.saturating_mul(4 * (1 + other)) as usize;
        let grid = Grid::new(source, lists, [32 * WARPS, 1], "lists the tiles that the mask leaves".into());
        let argument = (queries << 16 | keys) as i64;
        launches.grids.push(Grid { helper_bytes: Some(bytes as u64), argument, ..grid });
        match launches.temporaries.iter_mut().find(|temporary| temporary.0 == self.buffer) {
            Some((_, taken)) => *taken = bytes.max(*taken),
            None => launches.temporaries.push((self.buffer, bytes)),
        }
    }
}

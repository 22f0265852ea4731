//! Copies operands that TMA cannot read into a layout that it can: a weight once, and others in a launch of the
//! same step, into its workspace.

use einfuse_plan::{Affine, Axis, Buffer, BufferId, DType, Dim, Hardware, Loop, Operand, Place, Sizes};

use super::mapped::{ALIGNMENT, Mapped};
use crate::generate::launch::Grid;
use crate::generate::portable;
use crate::generate::repack::repack;
use crate::generate::writer::Scope;
use crate::source::KernelSource;
use crate::steps::copy;

/// The sides along which a kernel can take an operand's contiguous rows.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Along {
    Depth,
    Outer,
    Either,
}

pub(super) struct Packing {
    dtype: DType,
    copies: Vec<(BufferId, Loop)>,
}

impl Packing {
    pub fn new(dtype: DType) -> Self {
        Self { dtype, copies: Vec::new() }
    }

    pub fn is_empty(&self) -> bool {
        self.copies.is_empty()
    }

    /// The operand itself if TMA can read it, or else a copy. The roles are the batch, outer and depth axes.
    pub fn map(
        &mut self,
        scope: &mut Scope,
        operand: &Operand,
        roles: [&[Axis]; 3],
        along: Along,
    ) -> Option<Mapped> {
        let (dtype, [batch, outer, depth]) = (self.dtype, roles);
        let mapped = |scope: &Scope, operand: &Operand| {
            let mapped = Mapped::new(scope, operand, roles, dtype)?;
            (along != if mapped.depth_major { Along::Outer } else { Along::Depth }).then_some(mapped)
        };
        if let Some(mapped) = mapped(scope, operand) {
            return Some(mapped);
        }
        let outer_is_contiguous = outer.iter().any(|&axis| operand.index.stride(axis).is_one());
        let sides = match along {
            Along::Depth => vec![[outer, depth]],
            Along::Outer => vec![[depth, outer]],
            Along::Either if outer_is_contiguous => vec![[depth, outer], [outer, depth]],
            Along::Either => vec![[outer, depth], [depth, outer]],
        };
        let batch: Vec<_> = batch.iter().copied().filter(|&axis| operand.varies_along(axis)).collect();
        if along == Along::Either && matches!(scope.buffer(operand.buffer).place, Place::Weight(_)) {
            // Copying a whole weight at each run would cost more than the kernel gains.
            return sides.iter().find_map(|[rows, row]| {
                let packed = repack(scope, operand, &[&batch[..], rows, row].concat(), dtype)?;
                mapped(scope, &packed)
            });
        }
        let packed = sides
            .iter()
            .find_map(|[rows, row]| self.copy(scope, operand, &[&batch[..], rows].concat(), row))?;
        mapped(scope, &packed)
    }

    /// Lays out an aligned `row` for each of `rows`. `None` if that would repeat many elements, as it would those
    /// of overlapping windows.
    fn copy(&mut self, scope: &mut Scope, from: &Operand, rows: &[Axis], row: &[Axis]) -> Option<Operand> {
        let (length, count) = (scope.extent(row), scope.extent(rows));
        let [copied, elements] = (&length * &count).generous_with(&scope.buffer(from.buffer).len);
        if copied / 2 > elements {
            return None;
        }
        let pitch = match length.as_const() {
            Some(length) => Dim::new((length + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT),
            None => Some(length).filter(|length| length.is_multiple_of(ALIGNMENT))?,
        };
        let row_major =
            |axes: &[Axis]| Affine::row_major(axes.iter().map(|&axis| (axis, &scope.extents[axis])));
        let index = row_major(row) + &(&row_major(rows) * &pitch);
        let buffer = scope.add(Buffer {
            name: "packed".into(),
            dtype: self.dtype,
            len: count * pitch,
            place: Place::Arena,
        });
        let packed = Operand::new(buffer, index);
        let program = copy(self.dtype, from, &packed);
        self.copies.push((buffer, Loop { rows: [rows, row].concat(), columns: Vec::new(), program }));
        Some(packed)
    }

    /// Adds the copying kernels to `sources`.
    pub fn finish(
        self,
        scope: &Scope,
        mut hardware: Hardware,
        sources: &mut Vec<KernelSource>,
    ) -> Vec<PackedOperand> {
        // A step has one number of splits, which is its product's. On one multiprocessor, no copy splits its rows.
        hardware.processors = 1;
        let generate = |&(buffer, ref copy): &(BufferId, Loop)| {
            let (source, kernels) = (sources.len(), portable::without_columns(scope, copy, &hardware));
            sources.extend(kernels.sources);
            let bytes = &scope.buffer(buffer).len * self.dtype.size() as i64;
            PackedOperand { buffer, bytes, source, geometry: kernels.geometry, hardware }
        };
        self.copies.iter().map(generate).collect()
    }
}

/// A temporary, and the kernel that fills it.
pub(super) struct PackedOperand {
    pub buffer: BufferId,
    bytes: Dim,
    source: usize,
    geometry: portable::Geometry,
    hardware: Hardware,
}

impl PackedOperand {
    pub fn bytes(&self, sizes: &Sizes) -> usize {
        self.bytes.eval(sizes) as usize
    }

    pub fn grid(&self, sizes: &Sizes) -> Grid {
        let grid = self.geometry.launches(sizes, &self.hardware).grids.remove(0);
        let reason = format!("packs an operand that TMA cannot read in place; {}", grid.reason);
        Grid { source: self.source, reason, helper_bytes: Some(2 * self.bytes(sizes) as u64), ..grid }
    }
}

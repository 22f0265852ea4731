//! Copies operands that TMA cannot read into a layout that it can: a weight once, and others in a launch of the
//! same step, into its workspace.

use einfuse_plan::{
    Affine, Axis, Buffer, BufferId, DType, Dim, Loop, Op, Operand, Place, Program, Scalar, Sizes, Store,
};

use super::mapped::{ALIGNMENT, Mapped};
use crate::call::Implementation;
use crate::generate::repack::repack;
use crate::generate::writer::Scope;
use crate::generate::{Argument, Launch, Schedule, Scheduler, Source, pointwise};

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
        if (&length * &count).generous() / 2 > scope.buffer(from.buffer).len.generous() {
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

        let (mut program, computed) = (Program::default(), self.dtype.computed());
        let load = Op::Load { from: from.clone(), lookups: Vec::new(), fill: Scalar::of(computed, 0.0) };
        let value = program.push(computed, load);
        program.stores.push(Store::new(value, buffer, index.clone()));
        self.copies.push((buffer, Loop { rows: [rows, row].concat(), columns: Vec::new(), program }));
        Some(Operand::new(buffer, index))
    }

    /// Adds the copying kernels to `sources`, and points all of those at the workspace. The result schedules the
    /// copies.
    pub fn finish(self, scope: &Scope, sources: &mut Vec<Source>) -> Scheduler {
        let (mut bytes, mut places, mut copies) = (Dim::ZERO, Vec::new(), Vec::new());
        for (buffer, copy) in &self.copies {
            let kernels = pointwise::kernels(scope, copy);
            copies.push((sources.len(), kernels.schedule));
            sources.extend(kernels.sources);
            places.push((Argument::Buffer(*buffer), Argument::Scratch(bytes.clone())));
            bytes = bytes + &scope.buffer(*buffer).len * self.dtype.size() as i64;
        }
        for argument in sources.iter_mut().flat_map(|source| &mut source.arguments) {
            let memory = if let Argument::Map(map) = argument { &mut map.memory } else { argument };
            if let Some((_, scratch)) = places.iter().find(|(buffer, _)| buffer == memory) {
                *memory = scratch.clone();
            }
        }
        Box::new(move |sizes: &Sizes| {
            let launches = copies.iter().flat_map(|(first, schedule)| {
                let moved = move |launch: Launch| Launch { source: first + launch.source, ..launch };
                schedule(sizes).launches.into_iter().map(moved)
            });
            Schedule {
                implementation: Implementation { name: "pointwise", reason: "packing".into() },
                launches: launches.collect(),
                workspace_bytes: bytes.eval(sizes) as usize,
                splits: 1,
            }
        })
    }
}

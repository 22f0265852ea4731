//! The operands of the tiled kernels, as `tile.cuh` reads them.

use einfuse_plan::{Axis, DType, Math, Operand};

use super::index::{Run, access_width, ordered_by, role};
use super::writer::{Scope, Writer, emit};

pub(super) fn uses_tensor_cores(math: Math) -> bool {
    matches!(math, Math::F16 | Math::Bf16 | Math::Tf32 | Math::I8)
}

pub(super) fn describe_math(math: Math) -> String {
    format!("{} on {}", math.name(), if uses_tensor_cores(math) { "tensor cores" } else { "scalar units" })
}

pub(super) fn write_math(out: &mut Writer, math: Math) {
    // Tiles have the type of the first operand.
    let element = if math == Math::I8 { DType::U8 } else { math.storage() };
    emit!(out, "using Math = ::Math<{element}, {}>;", uses_tensor_cores(math));
}

/// An operand with its roles, and the way that it is copied into tiles.
pub(super) struct Tiled<'a> {
    operand: &'a Operand,
    /// The batch, outer and depth axes.
    roles: [&'a [Axis]; 3],
    pub depth_major: bool,
    /// Elements in one copy.
    pub run: usize,
    /// Whether the buffer holds the tile's type, and is copied 16 bytes at a time.
    pub at_full_speed: bool,
}

impl<'a> Tiled<'a> {
    /// Lays the tile along whichever side memory is contiguous on.
    pub fn new(scope: &Scope, operand: &'a Operand, roles: [&'a [Axis]; 3], math: Math) -> Self {
        let step = |role: &[Axis]| {
            role.last()
                .map_or(0, |&axis| operand.index.stride(axis).generous().unsigned_abs())
                .wrapping_sub(1)
        };
        let [by_depth, by_outer] =
            [true, false].map(|depth_major| Self::laid(scope, operand, roles, math, depth_major));
        let outer_is_better = (by_outer.run, step(roles[2])) > (by_depth.run, step(roles[1]));
        if outer_is_better { by_outer } else { by_depth }
    }

    pub fn laid(
        scope: &Scope,
        operand: &'a Operand,
        roles: [&'a [Axis]; 3],
        math: Math,
        depth_major: bool,
    ) -> Self {
        let chunk = 16 / math.storage().size();
        let run = roles[if depth_major { 2 } else { 1 }].last().map_or(1, |&axis| {
            access_width(&operand.index, &operand.bounds, axis, scope.whole_runs(chunk, axis))
        });
        let at_full_speed =
            run == chunk && (math == Math::I8 || scope.dtype(operand.buffer) == math.storage());
        Self { operand, roles, depth_major, run, at_full_speed }
    }

    /// Adds the type `name`, and its functions.
    pub fn write(&self, out: &mut Writer, name: &str) {
        let [batch, outer, depth] = self.roles;
        let roles = [role("batch", batch), role("outer", outer), role("depth", depth)];
        let stored = super::scalar::stored_type(out.scope.dtype(self.operand.buffer));
        let parameters = format!("({name}, int batch, int outer, int depth) const");
        emit!(out, "struct {name} : Operand<{stored}, {}, {}> {{}};", self.depth_major, self.run);

        emit!(out, "DEVICE const {stored}* address{parameters} {{");
        let index = out.affine(&self.operand.index, &roles, Run::SINGLE);
        emit!(out, "return {} + ({index});", out.source(self.operand.buffer));
        out.line("}");

        let mut inside = |position, axes| format!("({position} < int({}))", out.dim(&out.scope.extent(axes)));
        let mut conditions = vec![inside("outer", outer), inside("depth", depth)];
        conditions.extend(out.bounds(&self.operand.bounds, &roles, Run::SINGLE));
        emit!(out, "DEVICE bool present{parameters} {{");
        emit!(out, "return {};", conditions.join(" & "));
        out.line("}");
    }

    pub fn describe(&self) -> String {
        if self.at_full_speed { "16-byte copies".into() } else { format!("runs of {}", self.run) }
    }
}

/// Orders a role's axes for the first of `operands` that is contiguous along one of them.
pub(super) fn order_role<'a>(
    axes: &[Axis],
    indices: impl IntoIterator<Item = &'a einfuse_plan::Affine>,
) -> Vec<Axis> {
    let contiguous = indices.into_iter().find(|index| axes.iter().any(|&axis| index.stride(axis).is_one()));
    contiguous.map_or_else(|| axes.to_vec(), |index| ordered_by(axes, index))
}

//! Weights that stay packed, as `encoded.cuh` reads them.

use einfuse_plan::{
    Affine, Axis, Buffer, BufferId, DType, Dim, Encoded, Encoding, Matmul, Operand, Place, Weight,
};

use super::index::{Run, access_width, common_factor, role};
use super::writer::{Scope, Writer, emit};
use crate::steps::{copy, derived_weight, pointwise};

/// The encoded weights behind a product's `b` and any `paired`, if each is read in whole blocks and one kind of tile
/// holds both.
pub(super) fn encodings<'a>(scope: &Scope<'a>, kernel: &Matmul) -> Option<Vec<&'a Encoded>> {
    let sides = [&kernel.b].into_iter().chain(&kernel.paired);
    let sides: Vec<_> = sides.map(|b| scope.encoded(kernel, b)).collect::<Option<_>>()?;
    let kind = |side: &Encoded| {
        (side.encoding.bits, side.encoding.block, Vec::from_iter(side.parts().map(Weight::dtype)))
    };
    sides.iter().all(|side| kind(side) == kind(sides[0])).then_some(sides)
}

/// An encoded `b`. Its codes are read where they lie, so that an embedding can share them.
pub(super) struct Packed {
    pub encoding: Encoding,
    /// The batch and column axes.
    roles: [Vec<Axis>; 2],
    depth: i64,
    /// Each column's first byte.
    codes: Operand,
    scales: PerBlock,
    zeros: Option<PerBlock>,
}

/// Scales or zero points. They are laid out again with the columns innermost, so that a tile's are whole sectors.
struct PerBlock {
    dtype: DType,
    /// Each column's first.
    first: Operand,
    /// From one block to the next.
    pitch: Dim,
}

impl Packed {
    /// `encoded` is one of the kernel's [`encodings`], and `b` the operand that reads it.
    pub fn new(scope: &mut Scope, kernel: &Matmul, b: &Operand, encoded: &Encoded) -> Self {
        let (encoding, depth) = (encoded.encoding, scope.extent(&kernel.depth).generous());
        let start = b.index.renumber(|axis| (!kernel.depth.contains(&axis)).then_some(axis));
        let codes = Operand::new(add_weight(scope, &encoded.codes), divided(&start, 8 / encoding.bits));
        let mut per_block = |part: &Weight| {
            let blocks = Dim::new((depth as usize).div_ceil(encoding.block) as i64);
            PerBlock::new(scope, kernel, part, divided(&start, encoding.block), blocks)
        };
        let (scales, zeros) = (per_block(&encoded.scales), encoded.zeros.as_ref().map(per_block));
        Self { encoding, roles: [kernel.batch.clone(), kernel.columns.clone()], depth, codes, scales, zeros }
    }

    /// How many neighbours along the depth share a scale, wherever a tile of this depth starts.
    fn group(&self, depth: usize) -> usize {
        let block = self.encoding.block;
        if self.depth <= block as i64 { depth } else { depth.min(1 << block.trailing_zeros()) }
    }

    /// What `EncodedTile` takes in the header. The two must agree.
    pub fn tile_bytes(&self, columns: usize, depth: usize) -> usize {
        let in_group = self.scales.dtype.size() + self.zeros.as_ref().map_or(0, |zeros| zeros.dtype.size());
        columns * (depth * self.encoding.bits / 8 + depth / self.group(depth) * in_group)
    }

    /// Adds the type `name` and its parts, for tiles of this depth.
    pub fn write(&self, out: &mut Writer, name: &str, depth: usize) {
        let (Encoding { bits, block, .. }, group) = (self.encoding, self.group(depth));
        // The last block is whole in memory, even if the depth ends inside it.
        let bytes = Dim::new(((self.depth as usize).next_multiple_of(block) * bits / 8) as i64);
        let run = common_factor(16, self.codes.index.dims().chain([&bytes]));
        emit!(out, "struct {name}Codes : Operand<u8, true, {run}> {{}};");
        self.write_part(out, &format!("{name}Codes"), &self.codes, "depth", bytes.generous());

        for (kind, part) in [("Scales", Some(&self.scales)), ("Zeros", self.zeros.as_ref())] {
            let Some(PerBlock { dtype, first, pitch }) = part else { continue };
            let run = self.roles[1].last().map_or(1, |&axis| {
                let most = common_factor(16 / dtype.size(), [pitch, &out.scope.extents[axis]]);
                access_width(&first.index, &[], axis, most)
            });
            emit!(out, "struct {name}{kind} : Operand<{dtype}, false, {run}> {{}};");
            let offset = format!("quotient(depth, {}) * i64({})", block.div_ceil(group), out.dim(pitch));
            let groups = (self.depth as usize).div_ceil(group) as i64;
            self.write_part(out, &format!("{name}{kind}"), first, &offset, groups);
        }
        let zeros = if self.zeros.is_some() { format!("{name}Zeros") } else { "Middle".into() };
        emit!(out, "using {name} = Encoded<{bits}, {group}, {name}Codes, {name}Scales, {zeros}>;");
    }

    /// Adds the functions of a part that has `length` elements in a column. `offset` is an expression in `depth`.
    fn write_part(&self, out: &mut Writer, name: &str, first: &Operand, offset: &str, length: i64) {
        let [batch, columns] = &self.roles;
        let parameters = format!("({name}, int batch, int outer, int depth) const");
        let start = out.affine(&first.index, &[role("batch", batch), role("outer", columns)], Run::SINGLE);
        emit!(out, "DEVICE const {name}::Stored* address{parameters} {{");
        emit!(out, "return {} + ({start}) + {offset};", out.source(first.buffer));
        out.line("}");
        emit!(out, "DEVICE bool present{parameters} {{");
        emit!(out, "return (outer < int({})) & (depth < {length});", out.dim(&out.scope.extent(columns)));
        out.line("}");
    }
}

impl PerBlock {
    /// From a part in which each column has `blocks` neighbours, from `start` on.
    fn new(scope: &mut Scope, kernel: &Matmul, part: &Weight, start: Affine, blocks: Dim) -> Self {
        let varying =
            |role: &[Axis]| Vec::from_iter(role.iter().copied().filter(|&axis| start.varies_along(axis)));
        let (block_axis, extents) = (scope.extents.len(), [scope.extents, &[blocks]].concat());
        let axes = [varying(&kernel.batch), vec![block_axis], varying(&kernel.columns)].concat();
        let index = Affine::row_major(axes.iter().map(|&axis| (axis, &extents[axis])));
        let (dtype, len) = (part.dtype(), axes.iter().map(|&axis| &extents[axis]).product());

        let program =
            copy(dtype, &Operand::new(1, start + &Affine::axis(block_axis)), &Operand::new(0, index.clone()));
        let turned = derived_weight(dtype, &len, vec![buffer_of(part)], pointwise(program, &extents, &axes));
        let first = index.renumber(|axis| (axis != block_axis).then_some(axis));
        Self {
            dtype,
            first: Operand::new(add_weight(scope, &turned), first),
            pitch: index.stride(block_axis),
        }
    }
}

fn buffer_of(weight: &Weight) -> Buffer {
    let (dtype, len) = (weight.dtype(), Dim::new(weight.size() as i64));
    Buffer { name: "packed".into(), dtype, len, place: Place::Weight(weight.clone()) }
}

fn add_weight(scope: &mut Scope, weight: &Weight) -> BufferId {
    scope.add(buffer_of(weight))
}

/// For an index whose offset and strides are constant multiples of `divisor`.
fn divided(index: &Affine, divisor: usize) -> Affine {
    let part = |dim: &Dim| Dim::new(dim.generous() / divisor as i64);
    Affine::new(part(&index.offset), index.terms().iter().map(|(axis, stride)| (*axis, part(stride))))
}

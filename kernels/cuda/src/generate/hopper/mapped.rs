//! Operands as TMA reads them: a matrix with contiguous rows, for each point of up to three more dimensions.

use einfuse_plan::{Affine, Axis, DType, Operand};

use crate::generate::index::{Run, role};
use crate::generate::writer::{Scope, Writer, emit};
use crate::source::TensorMap;

/// The elements in a row of a box: the 128 bytes of the widest swizzle.
pub(super) const PANEL: usize = 64;
/// The elements in 16 bytes, of which a map's start and its strides must be multiples.
pub(super) const ALIGNMENT: i64 = 8;
const MOST_DIMENSIONS: usize = 5;

/// An operand that a tensor map can describe at every size.
pub(super) struct Mapped {
    operand: Operand,
    batch: Vec<Axis>,
    /// The axes of each dimension, which continue one another in memory. The contiguous one is first.
    dimensions: Vec<Vec<Axis>>,
    pub depth_major: bool,
    /// How many positions of memory each outer position stands for: two if it covers both sides of a paired product.
    sides: i64,
}

/// Splits axes where one does not continue the next in memory.
pub(super) fn continuous<'a>(scope: &Scope, index: &Affine, axes: &'a [Axis]) -> Vec<&'a [Axis]> {
    axes.chunk_by(|&outer, &inner| index.stride(outer) == index.stride(inner) * &scope.extents[inner])
        .collect()
}

impl Mapped {
    /// The roles are the batch, outer and depth axes.
    pub fn new(scope: &Scope, operand: &Operand, roles: [&[Axis]; 3], dtype: DType) -> Option<Self> {
        Self::with_sides(scope, operand, roles, dtype, 1)
    }

    /// Both sides of a paired product as one operand, if memory holds their columns in turn. Also gives the period:
    /// how many columns of one side come together.
    pub fn interleaved(
        scope: &Scope,
        [b, paired]: [&Operand; 2],
        roles: [&[Axis]; 3],
        dtype: DType,
    ) -> Option<(Self, usize)> {
        let (columns, distance) = (roles[1], paired.index.clone() - &b.index);
        (b.buffer == paired.buffer && distance.is_constant() && paired.bounds.is_empty()).then_some(())?;
        let stride = |axes: &[Axis]| b.index.stride(axes[axes.len() - 1]);
        let (outer, period, pitch) = match continuous(scope, &b.index, columns)[..] {
            [outer] => (outer, 1, distance.offset.clone()),
            [outer, inner] => (outer, scope.extent(inner).as_const()?, stride(inner)),
            _ => return None,
        };
        (&pitch * period == distance.offset && stride(outer) == &distance.offset * 2).then_some(())?;
        let mut index = b.index.renumber(|axis| (!columns.contains(&axis)).then_some(axis));
        index
            .add_scaled(&Affine::row_major(columns.iter().map(|&axis| (axis, &scope.extents[axis]))), &pitch);
        Some((Self::with_sides(scope, &Operand { index, ..b.clone() }, roles, dtype, 2)?, period as usize))
    }

    fn with_sides(
        scope: &Scope,
        operand: &Operand,
        roles: [&[Axis]; 3],
        dtype: DType,
        sides: i64,
    ) -> Option<Self> {
        let ([batch, outer, depth], index) = (roles, &operand.index);
        let ([outer], [depth]) = (&continuous(scope, index, outer)[..], &continuous(scope, index, depth)[..])
        else {
            return None;
        };
        let (outer, depth) = (*outer, *depth);
        let stride = |axes: &[Axis]| index.stride(axes[axes.len() - 1]);
        let depth_major = stride(depth).is_one();
        let mut dimensions = if depth_major { vec![depth, outer] } else { vec![outer, depth] };
        dimensions
            .extend(continuous(scope, index, batch).into_iter().rev().filter(|axes| !stride(axes).is_zero()));

        let row = scope.extent(dimensions[0]) * if depth_major { 1 } else { sides };
        let clears_a_row = |axes: &&[Axis]| {
            stride(axes).is_multiple_of(ALIGNMENT) && (stride(axes) - &row).is_non_negative()
        };
        let describable = scope.dtype(operand.buffer) == dtype
            && operand.bounds.is_empty()
            && index.offset.is_multiple_of(ALIGNMENT)
            && dimensions.len() <= MOST_DIMENSIONS
            && stride(dimensions[0]).is_one()
            && dimensions[1..].iter().all(clears_a_row);
        let dimensions = dimensions.into_iter().map(Vec::from).collect();
        describable.then(|| Self {
            operand: operand.clone(),
            batch: batch.into(),
            dimensions,
            depth_major,
            sides,
        })
    }

    pub fn is_weight(&self, scope: &Scope) -> bool {
        scope.memory(self.operand.buffer).weight().is_some()
    }

    /// Adds the type `name` and its function `copy`, for tiles of `outer` by `depth`. Gives the map's name.
    pub fn write(&self, out: &mut Writer, name: &str, outer: usize, depth: usize) -> String {
        let (scope, index) = (out.scope, &self.operand.index);
        let dimension = |axes: &Vec<Axis>| (scope.extent(axes), index.stride(axes[axes.len() - 1]));
        let mut dimensions: Vec<_> = self.dimensions.iter().map(dimension).collect();
        let outer_extent = &mut dimensions[usize::from(self.depth_major)].0;
        *outer_extent = &*outer_extent * self.sides;
        let map = out.tensor_map(TensorMap {
            memory: scope.memory(self.operand.buffer),
            offset: index.offset.clone(),
            dimensions,
            box_shape: [PANEL, if self.depth_major { outer } else { depth }].map(|side| side as u32),
        });
        let mut corner = "column, row".to_owned();
        for axes in &self.dimensions[2..] {
            let position = Affine::row_major(axes.iter().map(|&axis| (axis, &scope.extents[axis])));
            corner +=
                &format!(", int({})", out.affine(&position, &[role("batch", &self.batch)], Run::SINGLE));
        }
        emit!(out, "struct {name} : Mapped<{}> {{}};", self.depth_major);
        emit!(out, "DEVICE void copy({name}, u32 to, u32 barrier, int batch, int row, int column) const {{");
        emit!(out, "copy_box({map}, to, barrier, {{{corner}}});");
        out.line("}");
        map
    }
}

/// The bytes of `Panels`, for rows of `length` elements.
pub(super) fn tile_bytes(rows: usize, length: usize) -> usize {
    2 * rows * length.next_multiple_of(PANEL)
}

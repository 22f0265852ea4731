//! Addresses at given sizes.
//!
//! Every kernel sees a step's axes as three flat roles, `outer`, `rows` and `columns`, and works on a [`Tile`]:
//! some rows and columns at one outer position. An [`Access`] cuts a tile into strided rectangles.

use std::ops::Range;

use einfuse_plan::{Affine, Axis, Bound, Buffer, BufferId, Dim, Operand, Step, Symbol};
use smallvec::SmallVec;

use crate::Error;
use crate::view::{Copier, View};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Tile {
    pub outer: usize,
    pub row: usize,
    pub rows: usize,
    pub column: usize,
    pub columns: usize,
}

impl Tile {
    pub fn new(outer: usize, rows: Range<usize>, columns: Range<usize>) -> Self {
        Self { outer, row: rows.start, rows: rows.len(), column: columns.start, columns: columns.len() }
    }

    /// Keeps only the first row or column, unless something varies along them.
    pub fn reduced(self, (along_rows, along_columns): (bool, bool)) -> Self {
        let rows = if along_rows { self.rows } else { 1 };
        Self { rows, columns: if along_columns { self.columns } else { 1 }, ..self }
    }
}

/// Cuts a range into parts of at most `length`.
pub(crate) fn chunks(range: Range<usize>, length: usize) -> impl Iterator<Item = Range<usize>> + Clone {
    let part = move |start: usize| (start < range.end).then(|| start..range.end.min(start + length));
    std::iter::successors(part(range.start), move |last| part(last.end))
}

/// Part number `part` of `0..length`, cut into `parts` that differ by at most one.
pub(crate) fn share(length: usize, parts: usize, part: usize) -> Range<usize> {
    let start = |part: usize| part * (length / parts) + part.min(length % parts);
    start(part)..start(part + 1)
}

/// The extent of each of a step's axes. Their product is positive, and does not overflow.
pub(crate) fn extents(step: &Step, size: &dyn Fn(Symbol) -> i64) -> Result<SmallVec<[usize; 12]>, Error> {
    let extents: SmallVec<_> =
        step.extents.iter().map(|extent| extent.eval_with(size).max(0) as usize).collect();
    match extents.iter().try_fold(1isize, |points, &extent| points.checked_mul(extent as isize)) {
        // Sizes too great to count could not be stored either.
        None => Err(Error::OutOfMemory { bytes: usize::MAX }),
        Some(0) => Err(Error::InvalidPlan(format!("a {} step has an empty axis", step.kind()))),
        Some(_) => Ok(extents),
    }
}

/// A step's axes at given sizes, in the three roles. An axis with no role is held at 0.
#[derive(Clone, Copy)]
pub(crate) struct Space<'a> {
    pub buffers: &'a [Buffer],
    /// The size of a named dimension.
    pub size: &'a dyn Fn(Symbol) -> i64,
    pub extents: &'a [usize],
    pub roles: [&'a [Axis]; 3],
}

impl<'a> Space<'a> {
    pub fn with(self, outer: &'a [Axis], rows: &'a [Axis], columns: &'a [Axis]) -> Self {
        Self { roles: [outer, rows, columns], ..self }
    }

    /// The number of points in a role.
    pub fn count(&self, role: &[Axis]) -> usize {
        role.iter().map(|&axis| self.extents[axis]).product()
    }

    pub fn eval(&self, dim: &Dim) -> isize {
        dim.as_const().unwrap_or_else(|| dim.eval_with(self.size)) as isize
    }

    pub fn stride(&self, affine: &Affine, axis: Axis) -> isize {
        affine.terms().iter().find(|term| term.0 == axis).map_or(0, |term| self.eval(&term.1))
    }

    pub fn map(&self, affine: &Affine) -> Map {
        let [outer, rows, columns] = self.roles.map(|role| self.walk(affine, role));
        Map { offset: self.eval(&affine.offset), outer, rows, columns }
    }

    fn walk(&self, affine: &Affine, role: &[Axis]) -> Walk {
        let (mut walk, mut extent) = (Walk::default(), 1);
        for &axis in role.iter().rev().filter(|&&axis| self.extents[axis] > 1) {
            let stride = self.stride(affine, axis);
            if extent > 1 && stride != walk.outermost * extent as isize {
                walk.inner.push((std::mem::replace(&mut extent, 1), walk.outermost));
            }
            if extent == 1 {
                walk.outermost = stride;
            }
            extent *= self.extents[axis];
        }
        walk
    }

    pub fn operand(&self, operand: &Operand) -> Result<Access, Error> {
        self.access(operand.buffer, &operand.index, &operand.bounds, 0..0)
    }

    /// Binds an access that has lookups with these extents and strides, and gives those at these sizes too.
    pub fn looked_up<'d>(
        &self,
        buffer: BufferId,
        index: &Affine,
        bounds: &[Bound],
        lookups: impl Iterator<Item = (&'d Dim, &'d Dim)>,
    ) -> Result<(Access, Vec<(i64, i64)>), Error> {
        let lookups: Vec<_> =
            lookups.map(|(extent, stride)| (self.eval(extent) as i64, self.eval(stride) as i64)).collect();
        let reaches = lookups.iter().map(|&(extent, stride)| ((extent - 1).max(0) * stride) as isize);
        let slack = reaches.fold(0..0, |slack, reach| slack.start + reach.min(0)..slack.end + reach.max(0));
        Ok((self.access(buffer, index, bounds, slack)?, lookups))
    }

    /// Binds an access, to which lookups may add from `slack.start` to `slack.end`. Unless it has bounds, it is
    /// checked against its buffer.
    pub fn access(
        &self,
        buffer: BufferId,
        index: &Affine,
        bounds: &[Bound],
        slack: Range<isize>,
    ) -> Result<Access, Error> {
        let Buffer { name, dtype, len, .. } = &self.buffers[buffer];
        let map = self.map(index);
        if bounds.is_empty() {
            let (mut least, mut most) = (map.offset + slack.start, map.offset + slack.end);
            for (axis, stride) in index.terms() {
                let reach = self.eval(stride).saturating_mul(self.extents[*axis] as isize - 1);
                (least, most) = (least.saturating_add(reach.min(0)), most.saturating_add(reach.max(0)));
            }
            if least < 0 || most >= self.eval(len) {
                return Err(Error::InvalidPlan(format!(
                    "[{index}] reaches outside the {len} elements of `{name}`"
                )));
            }
        }
        let bounds =
            bounds.iter().map(|bound| (self.map(&bound.coordinate), self.eval(&bound.limit))).collect();
        Ok(Access::new(buffer, dtype.size(), map, bounds))
    }
}

/// An affine function along one role, with the axes merged wherever their strides allow.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Walk {
    /// Extents and strides, innermost first.
    inner: SmallVec<[(usize, isize); 1]>,
    outermost: isize,
}

impl Walk {
    /// The value at a position, and for how many positions it goes on by [`step`](Self::step).
    #[inline(always)]
    pub fn at(&self, mut position: usize) -> (isize, usize) {
        let (mut value, mut run) = (0, usize::MAX);
        for (digit, &(extent, stride)) in self.inner.iter().enumerate() {
            let coordinate = position % extent;
            value += coordinate as isize * stride;
            position /= extent;
            if digit == 0 {
                run = extent - coordinate;
            }
        }
        (value + position as isize * self.outermost, run)
    }

    #[inline]
    pub fn step(&self) -> isize {
        self.inner.first().map_or(self.outermost, |digit| digit.1)
    }

    pub fn varies(&self) -> bool {
        self.outermost != 0 || !self.inner.is_empty()
    }
}

/// An affine function of the three roles.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Map {
    offset: isize,
    outer: Walk,
    pub rows: Walk,
    pub columns: Walk,
}

/// A map where it is linear: from one point, for so many rows and columns.
#[derive(Clone, Copy, Default)]
pub(crate) struct Patch {
    pub value: isize,
    pub row_step: isize,
    pub column_step: isize,
    pub rows: usize,
    pub columns: usize,
}

impl Patch {
    fn covers(self, tile: Tile) -> bool {
        self.rows >= tile.rows && self.columns >= tile.columns
    }
}

impl Map {
    #[inline(always)]
    pub fn patch(&self, outer: usize, row: usize, column: usize) -> Patch {
        let ((by_row, rows), (by_column, columns)) = (self.rows.at(row), self.columns.at(column));
        let value = self.offset + self.outer.at(outer).0 + by_row + by_column;
        Patch { value, row_step: self.rows.step(), column_step: self.columns.step(), rows, columns }
    }

    pub fn varies(&self) -> (bool, bool) {
        (self.rows.varies(), self.columns.varies())
    }

    /// Writes the values in a tile, as `i64`, to a view with contiguous rows.
    pub unsafe fn tabulate(&self, tile: Tile, to: View) {
        for row in 0..tile.rows {
            let mut column = 0;
            while column < tile.columns {
                let patch = self.patch(tile.outer, tile.row + row, tile.column + column);
                let (start, length) = (to.at::<i64>(row, column), patch.columns.min(tile.columns - column));
                for i in 0..length {
                    // SAFETY: the caller vouches for the view.
                    unsafe { start.add(i).write((patch.value + i as isize * patch.column_step) as i64) };
                }
                column += length;
            }
        }
    }
}

/// A rectangle of a tile, counted from the tile's corner.
pub(crate) struct Piece {
    pub rows: Range<usize>,
    pub columns: Range<usize>,
    /// Where its elements are, or `None` if it is padding.
    pub view: Option<View>,
}

/// A buffer as seen from the three roles.
#[derive(Clone, Debug)]
pub(crate) struct Access {
    pub buffer: BufferId,
    /// Bytes in an element.
    pub size: usize,
    pub index: Map,
    /// Coordinates, and the limits that they must stay below.
    pub bounds: Vec<(Map, isize)>,
    /// Whether anything changes along the rows, and along the columns.
    pub varies: (bool, bool),
}

impl Access {
    fn new(buffer: BufferId, size: usize, index: Map, bounds: Vec<(Map, isize)>) -> Self {
        let varies =
            bounds.iter().map(|bound| bound.0.varies()).fold(index.varies(), |a, b| (a.0 | b.0, a.1 | b.1));
        Self { buffer, size, index, bounds, varies }
    }

    #[inline]
    fn view_of(&self, base: *mut u8, patch: Patch) -> View {
        let start = base.wrapping_offset(patch.value.wrapping_mul(self.size as isize));
        View { start, row: patch.row_step, column: patch.column_step }
    }

    /// The address of one element, bounds aside.
    pub fn address<T>(&self, base: *mut u8, outer: usize, row: usize, column: usize) -> *mut T {
        self.view_of(base, self.index.patch(outer, row, column)).start.cast()
    }

    /// The tile in place, if it is one strided rectangle with no padding.
    #[inline(always)]
    pub fn view(&self, base: *mut u8, tile: Tile) -> Option<View> {
        let patch = self.index.patch(tile.outer, tile.row, tile.column);
        let whole = patch.covers(tile) && (self.bounds.is_empty() || self.has_no_padding(tile));
        whole.then(|| self.view_of(base, patch))
    }

    fn has_no_padding(&self, tile: Tile) -> bool {
        self.bounds.iter().all(|(map, limit)| {
            let patch = map.patch(tile.outer, tile.row, tile.column);
            patch.covers(tile) && whole_rows(patch, *limit, tile.rows, tile.columns).len() == tile.rows
        })
    }

    /// Covers a tile with pieces.
    pub fn pieces(&self, base: *mut u8, tile: Tile, visit: &mut dyn FnMut(Piece)) {
        // Real steps have a bound for each padded axis, so this stays on the stack.
        let mut bounds = SmallVec::<[(Patch, isize); 6]>::new();
        let (mut row, mut column) = (0, 0);
        while row < tile.rows {
            let patch_of = |map: &Map| map.patch(tile.outer, tile.row + row, tile.column + column);
            let index = patch_of(&self.index);
            let (mut rows, mut columns) =
                (index.rows.min(tile.rows - row), index.columns.min(tile.columns - column));
            bounds.clear();
            for (map, limit) in &self.bounds {
                let patch = patch_of(map);
                (rows, columns) = (rows.min(patch.rows), columns.min(patch.columns));
                bounds.push((patch, *limit));
            }
            let view = self.view_of(base, index);
            split_at_bounds(&bounds, rows, columns, |rows, columns, inside| {
                if !rows.is_empty() && !columns.is_empty() {
                    let view = inside.then(|| view.from(rows.start, columns.start, self.size));
                    let shift = |range: Range<usize>, by: usize| range.start + by..range.end + by;
                    visit(Piece { rows: shift(rows, row), columns: shift(columns, column), view });
                }
            });
            column += columns;
            if column == tile.columns {
                (row, column) = (row + rows, 0);
            }
        }
    }

    /// Copies a tile out of the buffer, with the bits `fill` where a bound fails.
    pub unsafe fn read(&self, base: *mut u8, tile: Tile, to: View, fill: &[u8; 8], copy: Copier) {
        self.pieces(base, tile, &mut |Piece { rows, columns, view }| {
            let from = view.unwrap_or(View::uniform(fill));
            // SAFETY: the caller vouches for the buffer and the view.
            unsafe { copy(to.from(rows.start, columns.start, self.size), from, rows.len(), columns.len()) }
        });
    }

    /// Copies a tile into the buffer.
    pub unsafe fn write(&self, base: *mut u8, tile: Tile, from: View, copy: Copier) {
        self.pieces(base, tile, &mut |Piece { rows, columns, view }| {
            if let Some(to) = view {
                // SAFETY: the caller vouches for the buffer and the view.
                unsafe {
                    copy(to, from.from(rows.start, columns.start, self.size), rows.len(), columns.len())
                }
            }
        });
    }
}

/// Covers a rectangle on which the bounds are linear with parts that are wholly inside them or outside.
#[inline(always)]
fn split_at_bounds(
    bounds: &[(Patch, isize)],
    rows: usize,
    columns: usize,
    mut visit: impl FnMut(Range<usize>, Range<usize>, bool),
) {
    // A band of rows is a rectangle in a frame, unless a slanted bound cuts it; such rows go one by one.
    let slanted = bounds.iter().filter(|(patch, _)| patch.row_step != 0 && patch.column_step != 0);
    let clear = slanted.map(|&(patch, limit)| whole_rows(patch, limit, rows, columns)).fold(0..rows, overlap);
    let edges = chunks(0..clear.start, 1).chain(chunks(clear.end..rows, 1));
    for band in edges.chain([clear]).filter(|band| !band.is_empty()) {
        let (mut down, mut across) = (0..band.len(), 0..columns);
        for &(patch, limit) in bounds {
            let first = patch.value + band.start as isize * patch.row_step;
            match patch.column_step {
                0 => down = overlap(down, within(first, patch.row_step, limit, band.len())),
                step => across = overlap(across, within(first, step, limit, columns)),
            }
        }
        let down = band.start + down.start..band.start + down.end;
        visit(band.start..down.start, 0..columns, false);
        visit(down.end..band.end, 0..columns, false);
        visit(down.clone(), 0..across.start, false);
        visit(down.clone(), across.end..columns, false);
        visit(down, across, true);
    }
}

/// The rows in which a bound holds at every column.
fn whole_rows(bound: Patch, limit: isize, rows: usize, columns: usize) -> Range<usize> {
    let reach = bound.column_step * (columns as isize - 1);
    within(bound.value + reach.min(0), bound.row_step, limit - reach.abs(), rows)
}

/// The `i < count` for which `0 ≤ first + i·step < limit`.
fn within(first: isize, step: isize, limit: isize, count: usize) -> Range<usize> {
    let (first, step) = if step < 0 { (limit - 1 - first, -step) } else { (first, step) };
    let reaching = |value: isize| match value - first {
        ..=0 => 0,
        gap if gap > step * (count as isize - 1) => count,
        gap => (gap as usize).div_ceil(step as usize),
    };
    overlap(reaching(0)..reaching(limit), 0..count)
}

fn overlap(a: Range<usize>, b: Range<usize>) -> Range<usize> {
    let start = a.start.max(b.start);
    start..a.end.min(b.end).max(start)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn within_agrees_with_enumeration() {
        for (first, step, limit) in
            (-7..7).flat_map(|a| (-3..4).flat_map(move |b| (-2..6).map(move |c| (a, b, c))))
        {
            let expected = (0..5).filter(|&i| (0..limit).contains(&(first + i as isize * step)));
            assert!(within(first, step, limit, 5).eq(expected), "{first} + {step}·i < {limit}");
        }
    }
}

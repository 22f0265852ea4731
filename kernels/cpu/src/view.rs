//! Rectangles of elements in memory, and copies between them.

use crate::simd::{Isa, MAX_LANES, Vector, dispatch, inlined};

/// Where a rectangle's elements are. Strides count elements, whose size and number are kept elsewhere.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct View {
    pub start: *mut u8,
    pub row: isize,
    pub column: isize,
}

impl View {
    /// Contiguous rows, `pitch` elements apart.
    pub fn rows<T>(start: *const T, pitch: usize) -> Self {
        Self { start: start.cast_mut().cast(), row: pitch as isize, column: 1 }
    }

    /// One value everywhere.
    pub fn uniform<T>(value: *const T) -> Self {
        Self { start: value.cast_mut().cast(), row: 0, column: 0 }
    }

    pub fn transposed(self) -> Self {
        Self { start: self.start, row: self.column, column: self.row }
    }

    #[inline(always)]
    pub fn at<T>(self, row: usize, column: usize) -> *mut T {
        self.start.cast::<T>().wrapping_offset(row as isize * self.row + column as isize * self.column)
    }

    /// The view from an element on, where elements are `size` bytes.
    pub fn from(self, row: usize, column: usize, size: usize) -> Self {
        let elements = row as isize * self.row + column as isize * self.column;
        Self { start: self.start.wrapping_offset(elements * size as isize), ..self }
    }
}

/// `copy(to, from, rows, columns)`, with any strides. The rectangles must be valid and must not overlap.
pub(crate) type Copier = unsafe fn(View, View, usize, usize);

/// The copy for elements of `size` bytes.
pub(crate) fn copier(isa: Isa, size: usize) -> Copier {
    match size {
        1 => copy::<u8>,
        2 => copy::<u16>,
        4 => dispatch!(isa, V => copy_words::<V>),
        _ => copy::<u64>,
    }
}

/// Turns a copy so that its inner loop is long, and writes neighbours if it can.
#[inline(always)]
fn oriented(to: View, from: View, rows: usize, columns: usize) -> (View, View, usize, usize) {
    if rows > 1 && (columns == 1 || to.row.abs() < to.column.abs()) {
        (to.transposed(), from.transposed(), columns, rows)
    } else {
        (to, from, rows, columns)
    }
}

#[inline(always)]
unsafe fn copy<T: Copy>(to: View, from: View, rows: usize, columns: usize) {
    let (to, from, rows, columns) = oriented(to, from, rows, columns);
    for row in 0..rows {
        let (target, source) = (to.at::<T>(row, 0), from.at::<T>(row, 0));
        // SAFETY: the caller vouches for both rectangles.
        unsafe {
            match (to.column, from.column) {
                (1, 1) => {
                    target.cast::<u8>().copy_from_nonoverlapping(source.cast(), columns * size_of::<T>())
                }
                (1, 0) => {
                    let value = source.read_unaligned();
                    (0..columns).for_each(|i| target.add(i).write_unaligned(value));
                }
                _ => (0..columns)
                    .for_each(|i| to.at::<T>(row, i).write_unaligned(from.at::<T>(row, i).read_unaligned())),
            }
        }
    }
}

unsafe fn copy_words<V: Vector>(to: View, from: View, rows: usize, columns: usize) {
    let (to, from, rows, columns) = oriented(to, from, rows, columns);
    // SAFETY: the caller vouches for both rectangles. Moving a vector keeps the bits of any word.
    V::enable(inlined!(move || unsafe {
        let (whole, rest) = (columns - columns % V::LANES, columns % V::LANES);
        match (to.column, from.column) {
            (1, 1) => {
                for row in 0..rows {
                    let (target, source) = (to.at::<f32>(row, 0), from.at::<f32>(row, 0));
                    for i in (0..whole).step_by(V::LANES) {
                        V::load(source.add(i)).store(target.add(i));
                    }
                    if rest > 0 {
                        V::load_first(source.add(whole), rest).store_first(target.add(whole), rest);
                    }
                }
            }
            (1, 0) => {
                for row in 0..rows {
                    let (target, value) =
                        (to.at::<f32>(row, 0), V::splat(from.at::<f32>(row, 0).read_unaligned()));
                    for i in (0..whole).step_by(V::LANES) {
                        value.store(target.add(i));
                    }
                    value.store_first(target.add(whole), rest);
                }
            }
            (1, _) if from.row == 1 && rows > 2 && columns > 2 => transpose::<V>(to, from, rows, columns),
            _ => copy::<u32>(to, from, rows, columns),
        }
    }))
}

/// Copies from a view whose columns are contiguous to one whose rows are.
#[inline(always)]
unsafe fn transpose<V: Vector>(to: View, from: View, rows: usize, columns: usize) {
    for column in (0..columns).step_by(V::LANES) {
        for row in (0..rows).step_by(V::LANES) {
            let (height, width) = (V::LANES.min(rows - row), V::LANES.min(columns - column));
            let (to, from) =
                (to.from(row, column, size_of::<f32>()), from.from(row, column, size_of::<f32>()));
            // SAFETY: the square is cut to the rectangle. Constant sizes leave a whole one with no masks.
            unsafe {
                if (height, width) == (V::LANES, V::LANES) {
                    transpose_square::<V>(to, from, V::LANES, V::LANES);
                } else {
                    transpose_square::<V>(to, from, height, width);
                }
            }
        }
    }
}

#[inline(always)]
unsafe fn transpose_square<V: Vector>(to: View, from: View, height: usize, width: usize) {
    let mut square = [V::zero(); MAX_LANES];
    // Loops of a fixed length keep the square in registers.
    for (i, vector) in square.iter_mut().enumerate().take(V::LANES) {
        // SAFETY: only elements of the rectangle are read.
        *vector = unsafe { V::load_first(from.at(0, i.min(width - 1)), height) };
    }
    V::transpose(&mut square);
    for (i, vector) in square.iter().enumerate().take(V::LANES) {
        if i < height {
            // SAFETY: only elements of the rectangle are written.
            unsafe { vector.store_first(to.at(i, 0), width) };
        }
    }
}

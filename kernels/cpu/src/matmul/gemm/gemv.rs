//! One or two rows through a `B` that is not packed, as an expert takes in decoding.
//!
//! A register tile would wait on its own few sums. Here each row is a vector, and `B` is read where it lies, as a few
//! contiguous lines at a time: by dot products if those run along the depth, and else by adding multiples of them.

use einfuse_plan::Matmul;

use super::{BoundGemm, Gemm};
use crate::Error;
use crate::access::{Space, Tile, chunks};
use crate::matmul::grid::TASK_COLUMNS;
use crate::reader::Reader;
use crate::scratch::{Layout, Scratch};
use crate::simd::portable::Ring;
use crate::simd::{Lanes, MAX_LANES, inlined};
use crate::step::Run;
use crate::view::View;

pub(super) const MOST_ROWS: usize = 2;
/// The lines that are read side by side.
const LINES: usize = 8;
/// The most depth in a slice. The lines then stay in cache for the next row.
const DEEPEST: usize = 2048;

/// `kernel(x, lines, count, len, sums)` adds the product of `x` and `count` lines of `len` elements to `sums`.
type Kernel<T> = unsafe fn(*const T, View, usize, usize, *mut T);

pub(in crate::matmul) struct Kernels<T> {
    along_depth: Kernel<T>,
    along_columns: Kernel<T>,
}

impl<T> Kernels<T> {
    pub(super) fn new<V: Lanes<Element = T>>() -> Self {
        Self { along_depth: dots::<V>, along_columns: multiples::<V> }
    }
}

/// Calls `visit(start, count)` for each vector of a line. All but the last are whole, which the compiler can see.
#[inline(always)]
fn each_vector<V: Lanes>(len: usize, mut visit: impl FnMut(usize, usize)) {
    for whole in 0..len / V::LANES {
        visit(whole * V::LANES, V::LANES);
    }
    if !len.is_multiple_of(V::LANES) {
        visit(len - len % V::LANES, len % V::LANES);
    }
}

#[inline(always)]
unsafe fn load<V: Lanes>(from: *const V::Element, count: usize) -> V {
    // SAFETY: the caller vouches for the elements.
    unsafe { if count == V::LANES { V::load(from) } else { V::load_first(from, count) } }
}

unsafe fn dots<V: Lanes>(x: *const V::Element, lines: View, count: usize, len: usize, sums: *mut V::Element) {
    // SAFETY: the caller vouches for `len` elements of `x` and of each line, and for `count` sums.
    V::enable(inlined!(move || unsafe {
        // Lines that are missing repeat the last, so that the loop has a fixed length.
        let lines: [*const V::Element; LINES] =
            std::array::from_fn(|n| lines.at::<V::Element>(n.min(count - 1), 0).cast_const());
        let mut parts = [V::zero(); LINES];
        each_vector::<V>(
            len,
            inlined!(|at, width| {
                let x = load::<V>(x.add(at), width);
                for (part, line) in parts.iter_mut().zip(lines) {
                    *part = load::<V>(line.add(at), width).mul_add(x, *part);
                }
            }),
        );
        for (n, part) in parts.into_iter().enumerate().take(count) {
            let (mut lanes, mut sum) = ([V::Element::default(); MAX_LANES], V::splat(sums.add(n).read()));
            part.store(lanes.as_mut_ptr());
            for &lane in &lanes[..V::LANES] {
                sum = sum.add(V::splat(lane));
            }
            sum.store(lanes.as_mut_ptr());
            sums.add(n).write(lanes[0]);
        }
    }))
}

unsafe fn multiples<V: Lanes>(
    x: *const V::Element,
    lines: View,
    count: usize,
    len: usize,
    sums: *mut V::Element,
) {
    // SAFETY: the caller vouches for `count` elements of `x`, `len` of each line, and `len` sums in whole vectors.
    V::enable(inlined!(move || unsafe {
        let add = inlined!(|count: usize| {
            each_vector::<V>(
                len,
                inlined!(|at, width| {
                    let mut part = V::zero();
                    for n in 0..count {
                        part = load::<V>(lines.at(n, at), width)
                            .mul_add(V::splat(x.add(n).read_unaligned()), part);
                    }
                    V::load(sums.add(at)).add(part).store(sums.add(at));
                }),
            )
        });
        if count == LINES { add(LINES) } else { add(count) }
    }))
}

pub(super) struct Gemv {
    a: Reader,
    /// By line, and then along it.
    b: Reader,
    is_along_depth: bool,
    // In scratch memory.
    rows: usize,
    converted: usize,
    sums: usize,
}

impl Gemv {
    /// `None` if `B` is packed.
    pub fn new<T>(gemm: &Gemm<T>, space: Space, layout: &mut Layout) -> Result<Option<Self>, Error> {
        let Matmul { batch, rows, columns, depth, a, b, math, .. } = &gemm.kernel;
        if gemm.packed.is_some() {
            return Ok(None);
        }
        let is_along_depth = depth.last().is_some_and(|&axis| space.stride(&b.index, axis) == 1);
        let (lines, along) = if is_along_depth { (columns, depth) } else { (depth, columns) };
        let mut reader =
            |space, from, capacity| Reader::new(space, from, math.accumulator(), gemm.isa, capacity, layout);
        Ok(Some(Self {
            a: reader(space.with(batch, rows, depth), a, MOST_ROWS * DEEPEST)?,
            b: reader(space.with(batch, lines, along), b, LINES * DEEPEST.max(TASK_COLUMNS))?,
            is_along_depth,
            rows: layout.reserve::<T>(MOST_ROWS * DEEPEST),
            converted: layout.reserve::<T>(LINES * DEEPEST.max(TASK_COLUMNS)),
            sums: layout.reserve::<T>(MOST_ROWS * TASK_COLUMNS),
        }))
    }
}

impl<T: Ring> BoundGemm<T> {
    /// Does a task of up to [`MOST_ROWS`] over the whole depth.
    pub(super) unsafe fn gemv_task(
        &self,
        run: &Run,
        scratch: Scratch,
        gemv: &Gemv,
        tile: Tile,
    ) -> Result<(), Error> {
        let [of_a, of_b] = [&gemv.a, &gemv.b].map(|reader| run.base(reader.access.buffer));
        let (kernels, columns) = (&self.gemm.gemv, tile.column..tile.column + tile.columns);
        let sums = View::rows(scratch.at::<T>(gemv.sums), TASK_COLUMNS);
        // SAFETY: every tile lies within the step's axes, and binding reserved room for the largest.
        unsafe {
            sums.at::<T>(0, 0).write_bytes(0, tile.rows * TASK_COLUMNS);
            for depths in chunks(0..self.depth, DEEPEST) {
                let rows = Tile { column: depths.start, columns: depths.len(), ..tile };
                let x = gemv.a.read::<T>(of_a, scratch, rows, scratch.at(gemv.rows), depths.len());
                let (all, along) =
                    if gemv.is_along_depth { (&columns, &depths) } else { (&depths, &columns) };
                for lines in chunks(all.clone(), LINES) {
                    let (part, first) =
                        (Tile::new(tile.outer, lines.clone(), along.clone()), lines.start - all.start);
                    let converted =
                        || gemv.b.read::<T>(of_b, scratch, part, scratch.at(gemv.converted), along.len());
                    let b = gemv.b.view(of_b, part).unwrap_or_else(converted);
                    let (kernel, term, column) = match gemv.is_along_depth {
                        true => (kernels.along_depth, 0, first),
                        false => (kernels.along_columns, first, 0),
                    };
                    for row in 0..tile.rows {
                        kernel(x.at(row, term), b, lines.len(), along.len(), sums.at(row, column));
                    }
                }
            }
            self.epilogue.run_on::<T>(run, scratch, tile, sums)
        }
    }
}

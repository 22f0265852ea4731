//! The register-tiled product that matrix products, convolutions and attention are all built on.
//!
//! `C[rows × panel] += A · B`, where each element of `A` is broadcast from wherever it lies, and each row of `B`
//! is a few whole vectors. So `A` is never packed, and may be a table of pointers into an image.

mod tile;

use std::ops::Range;

pub(crate) use self::tile::step;
use self::tile::sweep;
use crate::scratch::CACHE_LINE;
use crate::simd::Lanes;
use crate::view::View;

/// The rows of a register tile. With 6, the accumulators, one row of `B` and one broadcast fill the registers.
pub(crate) const TILE_ROWS: usize = 6;
/// The widest panel of any instruction set, in elements.
pub(crate) const MAX_PANEL: usize = 64;

/// The runs that a depth is cut into, so that rows can be fetched between them.
const PACED_RUNS: usize = 8;
/// The steps in one turn of a narrow tile's loop.
const UNROLL: usize = 4;

/// Where the rows of `A` are.
#[derive(Clone, Copy)]
pub(crate) enum Left<T> {
    Strided {
        start: *const T,
        row: isize,
        step: isize,
    },
    /// Contiguous rows, whose depth is taken as `streams` equal parts in turn. One core reads memory faster in
    /// several streams than in one.
    Interleaved {
        start: *const T,
        row: isize,
        streams: usize,
    },
    /// The depth is several contiguous runs of one length, and `pointers[run · rows + row]` is where one starts.
    Table {
        pointers: *const *const T,
        runs: usize,
    },
}

/// What is added to the sums first.
#[derive(Clone, Copy)]
pub(crate) enum Before<T> {
    Nothing,
    Sums(View),
    /// Each column is multiplied by its own factor.
    Scaled(View, *const T),
}

/// What is then done to them on their way out of the registers.
#[derive(Clone, Copy)]
pub(crate) struct Finish<T> {
    pub addends: [Option<View>; 2],
    pub floor: Option<T>,
    pub ceiling: Option<T>,
    pub to: View,
}

impl<T> Finish<T> {
    pub fn to(to: View) -> Self {
        Self { addends: [None; 2], floor: None, ceiling: None, to }
    }
}

/// What to fetch while a product runs, at up to one cache line for each step of a register tile.
#[derive(Clone, Copy)]
pub(crate) enum Ahead {
    /// Contiguous bytes, at an even pace.
    Bytes(*mut u8, usize),
    /// The first columns of as many rows as the product is deep. Each register tile goes down one column of lines.
    Rows(View, usize),
}

#[derive(Clone, Copy)]
pub(crate) struct Product<'a, T> {
    pub rows: usize,
    /// At most a panel. Every view must have room to round it up to whole vectors.
    pub columns: usize,
    /// The depth, or the length of one run of it.
    pub run: usize,
    pub a: Left<T>,
    pub b: View,
    pub before: Before<T>,
    pub finish: Finish<T>,
    pub ahead: Ahead,
    /// Views with the product's rows and columns that are needed as it ends. Each register tile fetches a later
    /// one's part. A wide one does so a row at a time, because a longer burst would stall it.
    pub soon: &'a [View],
}

/// Register tiles of one height, down some rows of a product.
struct Sweep {
    rows: Range<usize>,
    order: Order,
    fetch: Fetch,
}

/// [`Ahead`] as the register tiles take it.
#[derive(Clone, Copy)]
struct Fetch {
    start: *const u8,
    /// In bytes.
    by_step: isize,
    by_tile: isize,
    /// How many more tiles have something to fetch.
    tiles: usize,
}

impl Fetch {
    fn new<T>(ahead: Ahead, tiles: usize, depth: usize) -> Self {
        match ahead {
            Ahead::Bytes(start, bytes) => {
                let by_step = if bytes == 0 { 0 } else { bytes.div_ceil(tiles * depth) as isize };
                Self { start, by_step, by_tile: by_step * depth as isize, tiles }
            }
            Ahead::Rows(view, columns) => Self {
                start: view.start,
                by_step: view.row * size_of::<T>() as isize,
                by_tile: CACHE_LINE as isize,
                tiles: if columns == 0 { 0 } else { lines::<T>(view.start, columns) },
            },
        }
    }

    #[inline(always)]
    fn after(self, tiles: usize) -> Self {
        let start = self.start.wrapping_offset(tiles as isize * self.by_tile);
        Self { start, tiles: self.tiles.saturating_sub(tiles), ..self }
    }
}

/// The order in which the depth is taken: so many runs of so many steps.
#[derive(Clone, Copy)]
struct Order {
    runs: usize,
    steps: usize,
    /// In elements.
    a_by_run: isize,
    a_by_step: isize,
    b_by_run: isize,
    b_by_step: isize,
    /// Whether both operands are contiguous, and one fetch is enough for [`UNROLL`] steps.
    unrolls: bool,
}

impl Order {
    fn of<T>(product: &Product<T>, row_bytes: usize) -> Self {
        let (steps, pitch) = (product.run, product.b.row);
        let one_run = Self {
            runs: 1,
            steps,
            a_by_run: 1,
            a_by_step: 1,
            b_by_run: pitch,
            b_by_step: pitch,
            unrolls: false,
        };
        match product.a {
            Left::Strided { step, .. } => {
                let paced =
                    is_wide(row_bytes) && !product.soon.is_empty() && steps.is_multiple_of(PACED_RUNS);
                let (runs, steps) = if paced { (PACED_RUNS, steps / PACED_RUNS) } else { (1, steps) };
                let [a_by_run, b_by_run] = [step, pitch].map(|stride| steps as isize * stride);
                Self { runs, steps, a_by_run, a_by_step: step, b_by_run, ..one_run }
            }
            Left::Interleaved { streams, .. } => {
                let part = (steps / streams) as isize;
                Self {
                    runs: part as usize,
                    steps: streams,
                    a_by_step: part,
                    b_by_step: part * pitch,
                    ..one_run
                }
            }
            Left::Table { runs, .. } => {
                Self { runs, a_by_run: 0, b_by_run: steps as isize * pitch, ..one_run }
            }
        }
    }
}

/// Whether a register tile's rows of so many bytes are too much to fetch in one burst.
pub(crate) const fn is_wide(row_bytes: usize) -> bool {
    row_bytes > CACHE_LINE
}

/// The width of an instruction set's register tile, in elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct TileWidth {
    /// The width of one vector.
    pub lanes: usize,
    /// The width of the whole tile.
    pub panel: usize,
}

impl TileWidth {
    pub const AVX512: Self = Self { lanes: 16, panel: MAX_PANEL };

    pub const fn of<V: Lanes>() -> Self {
        Self { lanes: V::LANES, panel: V::LANES * V::TILE_VECTORS }
    }
}

type Kernel<T> = unsafe fn(&Product<T>, &Sweep);

/// One instruction set's product.
pub(crate) struct Multiplier<T> {
    pub lanes: usize,
    /// The most columns in one product.
    pub panel: usize,
    /// By rows and vectors, less one.
    kernels: [[Kernel<T>; 4]; TILE_ROWS],
}

impl<T: Copy> Multiplier<T> {
    pub fn new<V: Lanes<Element = T>>() -> Self {
        macro_rules! table {
            ($($rows:literal),*) => {
                [$([sweep::<V, $rows, 1>, sweep::<V, $rows, 2>, sweep::<V, $rows, 3>, sweep::<V, $rows, 4>]),*]
            };
        }
        let TileWidth { lanes, panel } = TileWidth::of::<V>();
        Self { lanes, panel, kernels: table!(1, 2, 3, 4, 5, 6) }
    }

    /// Rounds a number of columns up to whole vectors.
    pub fn padded(&self, columns: usize) -> usize {
        columns.next_multiple_of(self.lanes)
    }

    /// The product's pointers must be valid for its sizes.
    pub unsafe fn multiply(&self, product: &Product<T>) {
        let (vectors, tiles) = (product.columns.div_ceil(self.lanes), product.rows.div_ceil(TILE_ROWS));
        let mut order = Order::of(product, vectors * self.lanes * size_of::<T>());
        let fetch = Fetch::new::<T>(product.ahead, tiles, order.runs * order.steps);
        order.unrolls = (order.a_by_step, order.b_by_step) == (1, (vectors * self.lanes) as isize)
            && (fetch.tiles == 0 || UNROLL * fetch.by_step.unsigned_abs() <= CACHE_LINE);
        // Tiles of nearly equal height, because a last one of one or two rows would wait on its loads.
        let (height, taller) = (product.rows / tiles, product.rows % tiles);
        let middle = taller * (height + 1);
        // SAFETY: the tiles are parts of the product.
        unsafe {
            if taller > 0 {
                self.kernels[height][vectors - 1](product, &Sweep { rows: 0..middle, order, fetch });
            }
            let rest = Sweep { rows: middle..product.rows, order, fetch: fetch.after(taller) };
            self.kernels[height - 1][vectors - 1](product, &rest);
        }
    }
}

/// The cache lines that some contiguous elements lie on.
fn lines<T>(start: *mut u8, count: usize) -> usize {
    (start.addr() % CACHE_LINE + count * size_of::<T>()).div_ceil(CACHE_LINE)
}

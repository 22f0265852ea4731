//! Sorting and top-k. A task finds the first items of whole rows. If the rows are too few for the threads, it takes a
//! span of one, and the sorted runs of those spans are then merged in pairs.

use std::ops::Range;
use std::slice;

use einfuse_plan::{BufferId, DType, Sort};

use super::items::{self, Item, Keys};
use super::{check_positions, elements};
use crate::Error;
use crate::access::{Space, share};
use crate::scratch::Scratch;
use crate::simd::{Isa, Lanes, dispatch, inlined};
use crate::step::{Binder, Bound, Loaded, Run, task_count};

const LEAST_SPAN: usize = 1 << 15;
/// How many keys are compared with the threshold at once.
const GROUP: usize = 32;

pub(super) fn load(
    sort: &Sort,
    input: BufferId,
    output: BufferId,
    dtype: DType,
    isa: Isa,
) -> Box<dyn Loaded> {
    let keys = Keys::new(dtype, sort.is_descending);
    dispatch!(isa, V => match dtype.size() {
        1 => Box::new(LoadedSort::<1, u64> { input, output, keys, first: first::<V, _, _> }),
        2 => Box::new(LoadedSort::<2, u64> { input, output, keys, first: first::<V, _, _> }),
        4 => Box::new(LoadedSort::<4, u64> { input, output, keys, first: first::<V, _, _> }),
        _ => Box::new(LoadedSort::<8, u128> { input, output, keys, first: first::<V, _, _> }),
    })
}

pub(super) fn tasks(space: Space, threads: usize) -> usize {
    Layout::new(space, threads).tasks
}

/// How the first items of a span are found.
#[derive(Clone, Copy)]
enum Selection {
    /// A pass for each, with no branches.
    Minima,
    /// One pass that holds only the items that come before a threshold, which tightens as they mount up.
    Threshold,
    WholeSort,
}

#[derive(Clone, Copy)]
struct Layout {
    rows: usize,
    columns: usize,
    count: usize,
    /// How many spans each row has, and their length.
    spans: usize,
    span: usize,
    tasks: usize,
    selection: Selection,
}

impl Layout {
    fn new(space: Space, threads: usize) -> Self {
        let [rows, columns, count] = [0, 1, 2].map(|axis| space.extents[axis]);
        let span = columns.div_ceil(threads.div_ceil(rows).min(columns / LEAST_SPAN).max(1));
        let spans = columns.div_ceil(span);
        let selection = if count <= 16 && count * span <= 4096 {
            Selection::Minima
        } else if 8 * count < span {
            Selection::Threshold
        } else {
            Selection::WholeSort
        };
        let tasks = task_count(rows * spans, rows * columns, threads);
        Self { rows, columns, count, spans, span, tasks, selection }
    }

    /// The items that a thread needs room for.
    fn room(&self) -> usize {
        if let Selection::Threshold = self.selection { 2 * self.count + GROUP } else { 2 * self.span }
    }

    /// The items that a row's runs need room for. Merging never makes them more.
    fn pitch(&self) -> usize {
        self.spans * self.count.min(self.span)
    }

    /// Where a run lies among its row's, while each stands for `span` columns. One that is past the end is empty.
    fn run(&self, span: usize, number: usize) -> Range<usize> {
        let (longest, columns_left) = (self.count.min(span), self.columns.saturating_sub(number * span));
        if columns_left == 0 { 0..0 } else { number * longest..number * longest + longest.min(columns_left) }
    }
}

/// The first items of a span that starts at the position `start`, in order and somewhere in `room`.
fn first<'a, V: Lanes, const SIZE: usize, I: Item>(
    keys: Keys,
    layout: &Layout,
    span: &[[u8; SIZE]],
    start: usize,
    room: &'a mut [I],
) -> &'a [I] {
    let (len, count) = (span.len(), layout.count.min(span.len()));
    match layout.selection {
        Selection::Minima => {
            let (items, found) = room[..len + count].split_at_mut(len);
            V::enable(inlined!(|| {
                keys.encode(span, start, items);
                let mut latest = I::LAST;
                for item in found.iter_mut() {
                    latest = latest.successor(items);
                    *item = latest;
                }
            }));
            found
        }
        Selection::Threshold => {
            let held = V::enable(inlined!(|| gather_candidates(keys, span, start, count, room)));
            room[..held].select_nth_unstable(count - 1);
            room[..count].sort_unstable();
            &room[..count]
        }
        Selection::WholeSort => {
            V::enable(inlined!(|| keys.encode(span, start, room)));
            &items::sort(room, len)[..count]
        }
    }
}

/// Leaves some items, with the first `count` among them, at the start of `room`, and says how many. A selection among
/// the candidates follows at least `count` new ones, so the work is linear whatever their order.
#[inline(always)]
fn gather_candidates<const SIZE: usize, I: Item>(
    keys: Keys,
    span: &[[u8; SIZE]],
    start: usize,
    count: usize,
    room: &mut [I],
) -> usize {
    let groups = span[count..].as_rchunks::<GROUP>().1;
    let mut held = span.len() - groups.len() * GROUP;
    keys.encode(&span[..held], start, room);
    let mut threshold = room[..held].select_nth_unstable(count - 1).1.key();
    for (group, first) in groups.iter().zip((start + held..).step_by(GROUP)) {
        // Every candidate so far has an earlier position, so an equal key comes too late.
        let mut of_group = [threshold; GROUP];
        for (key, &element) in of_group.iter_mut().zip(group) {
            *key = I::key_of(element, keys);
        }
        if !of_group.iter().fold(false, |any, &key| any | (key < threshold)) {
            continue;
        }
        if held >= 2 * count {
            (threshold, held) = (room[..held].select_nth_unstable(count - 1).1.key(), count);
        }
        for (&key, position) in of_group.iter().zip(first..) {
            room[held] = I::new(key, position);
            held += usize::from(key < threshold);
        }
    }
    held
}

/// [`first`], for one instruction set.
type First<const SIZE: usize, I> = for<'a> fn(Keys, &Layout, &[[u8; SIZE]], usize, &'a mut [I]) -> &'a [I];

#[derive(Clone, Copy)]
struct LoadedSort<const SIZE: usize, I> {
    input: BufferId,
    output: BufferId,
    keys: Keys,
    first: First<SIZE, I>,
}

impl<const SIZE: usize, I: Item> Loaded for LoadedSort<SIZE, I> {
    fn bind(&self, space: Space, binder: &mut Binder) -> Result<Box<dyn Bound>, Error> {
        let layout = Layout::new(space, binder.threads);
        check_positions(layout.columns)?;
        if layout.count > layout.columns {
            return Err(Error::InvalidPlan("a sort gives more positions than a row has".into()));
        }
        let room = binder.scratch.reserve::<I>(layout.room());
        // Each round of merging reads one of these and writes the other, but for the last, which writes the result.
        let runs = [1, 2].map(|spans| {
            binder.common.reserve::<I>(if layout.spans > spans { layout.rows * layout.pitch() } else { 0 })
        });
        Ok(Box::new(BoundSort { step: *self, layout, room, runs }))
    }
}

struct BoundSort<const SIZE: usize, I> {
    step: LoadedSort<SIZE, I>,
    layout: Layout,
    /// In scratch memory.
    room: usize,
    /// In common memory.
    runs: [usize; 2],
}

impl<const SIZE: usize, I: Item> BoundSort<SIZE, I> {
    /// Writes items to a part of a row's runs in one of the two buffers, or else their positions to the result.
    unsafe fn write(
        &self,
        run: &Run,
        to: Option<usize>,
        row: usize,
        part: Range<usize>,
        items: impl Iterator<Item = I>,
    ) {
        // SAFETY: the caller vouches for the run, and that the part is in its row and is the task's own.
        unsafe {
            if let Some(buffer) = to {
                let runs = run.common.at::<I>(self.runs[buffer]).add(row * self.layout.pitch());
                part.zip(items).for_each(|(at, item)| runs.add(at).write(item));
            } else {
                let positions = run.base(self.step.output).cast::<i64>().add(row * self.layout.count);
                part.zip(items)
                    .for_each(|(at, item)| positions.add(at).write_unaligned(item.position().into()));
            }
        }
    }

    unsafe fn sort_span(&self, run: &Run, scratch: Scratch, row: usize, number: usize) {
        let (LoadedSort { input, keys, first, .. }, layout) = (self.step, &self.layout);
        let start = number * layout.span;
        let span =
            row * layout.columns + start..row * layout.columns + layout.columns.min(start + layout.span);
        // SAFETY: binding checked the buffers' lengths, and reserved the room and the runs.
        unsafe {
            let room = slice::from_raw_parts_mut(scratch.at::<I>(self.room), layout.room());
            let items = first(keys, layout, elements(run, input, span), start, room);
            let to = (layout.spans > 1).then_some(0);
            self.write(run, to, row, layout.run(layout.span, number), items.iter().copied());
        }
    }

    /// Merges the runs in pairs. Several tasks may each make a piece of a merged run.
    unsafe fn merge(&self, run: &Run, round: usize) -> Result<(), Error> {
        let layout = &self.layout;
        let span = layout.span << round;
        let (pairs, longest) = (layout.columns.div_ceil(2 * span), layout.count.min(2 * span));
        let pieces = task_count(longest, longest, run.threads.count());
        let (from, to) = (self.runs[round % 2], (pairs > 1).then_some((round + 1) % 2));
        run.each(layout.rows * pairs * pieces, &|task, _| {
            let (row, pair) = (task / pieces / pairs, task / pieces % pairs);
            let merged = layout.run(2 * span, pair);
            let piece = share(merged.len(), pieces, task % pieces);
            // SAFETY: the round before wrote these runs, and the pieces are apart.
            unsafe {
                let [a, b] = [0, 1].map(|side| {
                    let part = layout.run(span, 2 * pair + side);
                    slice::from_raw_parts(
                        run.common.at::<I>(from).add(row * layout.pitch() + part.start),
                        part.len(),
                    )
                });
                let part = merged.start + piece.start..merged.start + piece.end;
                self.write(run, to, row, part, items::merged(a, b, piece.start));
            }
            Ok(())
        })
    }
}

impl<const SIZE: usize, I: Item> Bound for BoundSort<SIZE, I> {
    unsafe fn run(&self, run: &Run) -> Result<(), Error> {
        let Layout { rows, spans, tasks, .. } = self.layout;
        run.each(tasks, &|task, scratch| {
            for span in share(rows * spans, tasks, task) {
                // SAFETY: the caller vouches for the run.
                unsafe { self.sort_span(run, scratch, span / spans, span % spans) }
            }
            Ok(())
        })?;
        // SAFETY: as above.
        (0..spans.next_power_of_two().ilog2())
            .try_for_each(|round| unsafe { self.merge(run, round as usize) })
    }
}

//! Non-maximum suppression. A task takes whole classes. It sorts the boxes that pass the threshold, and holds each
//! against those kept so far, many at a time.

use std::slice;

use einfuse_plan::{BufferId, DType};

use super::items::{self, Item, Keys};
use super::{check_positions, elements, elements_mut};
use crate::Error;
use crate::access::{Space, share};
use crate::scratch::Scratch;
use crate::simd::{Isa, Lanes, dispatch, inlined};
use crate::step::{Binder, Bound, Loaded, Run, task_count};

const GROUP: usize = 16;

/// Some boxes, as a run of each of their four coordinates. A box of zeros meets no other.
type Group = [[f32; GROUP]; 4];

/// One class of one image.
struct Class<'a> {
    scores: &'a [[u8; 4]],
    boxes: &'a [[u8; 16]],
    most_overlap: f32,
    threshold: f32,
}

impl Class<'_> {
    /// Fills `kept` as far as boxes survive, and says how far that is. `room` is twice as long as the scores.
    fn suppress<V: Lanes>(&self, room: &mut [u64], groups: &mut [Group], kept: &mut [[u8; 4]]) -> usize {
        V::enable(inlined!(|| {
            let (candidates, mut count) = (self.candidates(room), 0);
            for position in items::sort(room, candidates).iter().map(|item| item.position()) {
                if count == kept.len() {
                    break;
                }
                let corners = self.boxes[position as usize].as_chunks::<4>().0;
                let own = [0, 1, 2, 3].map(|n| f32::from_ne_bytes(corners[n]));
                if !self.is_covered(own, &groups[..count.div_ceil(GROUP)]) {
                    let (group, lane) = (&mut groups[count / GROUP], count % GROUP);
                    if lane == 0 {
                        *group = Group::default();
                    }
                    group.iter_mut().zip(own).for_each(|(run, coordinate)| run[lane] = coordinate);
                    kept[count] = position.to_ne_bytes();
                    count += 1;
                }
            }
            count
        }))
    }

    /// Lists the boxes that pass the threshold, and counts them.
    #[inline(always)]
    fn candidates(&self, items: &mut [u64]) -> usize {
        let (keys, threshold, mut count) = (Keys::new(DType::F32, true), self.threshold, 0);
        let passes =
            inlined!(|&score: &[u8; 4]| (f32::from_ne_bytes(score) > threshold) | threshold.is_nan());
        for (number, scores) in self.scores.chunks(GROUP).enumerate() {
            // A whole group is tested with a few vector instructions.
            if let Some(scores) = scores.as_array::<GROUP>()
                && !scores.iter().fold(false, |any, score| any | passes(score))
            {
                continue;
            }
            for (position, score) in (number * GROUP..).zip(scores) {
                items[count] = keys.item(*score, position);
                count += usize::from(passes(score));
            }
        }
        count
    }

    #[inline(always)]
    fn is_covered(&self, [top, left, bottom, right]: [f32; 4], groups: &[Group]) -> bool {
        // A NaN need not survive these, since it is in its box's area too.
        let least = inlined!(|a: f32, b: f32| if a < b { a } else { b });
        let greatest = inlined!(|a: f32, b: f32| if a > b { a } else { b });
        let area = (bottom - top) * (right - left);
        for [tops, lefts, bottoms, rights] in groups {
            let mut is_covered = false;
            for n in 0..GROUP {
                let height = least(bottom, bottoms[n]) - greatest(top, tops[n]);
                let width = least(right, rights[n]) - greatest(left, lefts[n]);
                let (shared, other) = (height * width, (bottoms[n] - tops[n]) * (rights[n] - lefts[n]));
                is_covered |=
                    (height > 0.0) & (width > 0.0) & (shared / (other + area - shared) > self.most_overlap);
            }
            if is_covered {
                return true;
            }
        }
        false
    }
}

/// [`Class::suppress`], for one instruction set.
type Suppress = fn(&Class, &mut [u64], &mut [Group], &mut [[u8; 4]]) -> usize;

#[derive(Clone, Copy)]
pub(super) struct LoadedSuppression {
    inputs: [BufferId; 4],
    output: BufferId,
    suppress: Suppress,
}

impl LoadedSuppression {
    pub fn new(inputs: &[BufferId], output: BufferId, isa: Isa) -> Self {
        let suppress: Suppress =
            dispatch!(isa, V => |class, room, groups, kept| class.suppress::<V>(room, groups, kept));
        Self { inputs: [0, 1, 2, 3].map(|n| inputs[n]), output, suppress }
    }
}

pub(super) fn tasks(space: Space, threads: usize) -> usize {
    task_count(space.count(&[0, 1]), space.count(&[0, 1, 2]), threads)
}

impl Loaded for LoadedSuppression {
    fn bind(&self, space: Space, binder: &mut Binder) -> Result<Box<dyn Bound>, Error> {
        let [images, classes, boxes, capacity] = [0, 1, 2, 3].map(|axis| space.extents[axis]);
        check_positions(boxes)?;
        Ok(Box::new(BoundSuppression {
            step: *self,
            rows: images * classes,
            classes,
            boxes,
            capacity,
            tasks: tasks(space, binder.threads),
            room: binder.scratch.reserve::<u64>(2 * boxes),
            groups: binder.scratch.reserve::<Group>(capacity.div_ceil(GROUP)),
        }))
    }
}

struct BoundSuppression {
    step: LoadedSuppression,
    /// A row is one class of one image.
    rows: usize,
    classes: usize,
    boxes: usize,
    capacity: usize,
    tasks: usize,
    /// Both are in scratch memory.
    room: usize,
    groups: usize,
}

impl BoundSuppression {
    unsafe fn row(&self, run: &Run, scratch: Scratch, row: usize) {
        let LoadedSuppression { inputs: [scores, boxes, thresholds, most], output, suppress } = self.step;
        let nth = |number: usize, len: usize| number * len..(number + 1) * len;
        // SAFETY: binding checked the buffers' lengths and reserved the scratch memory, and the row is the task's own.
        unsafe {
            let [most_overlap, threshold] =
                [0, 1].map(|n| f32::from_ne_bytes(elements(run, thresholds, 0..2)[n]));
            let most =
                i64::from_ne_bytes(elements(run, most, 0..1)[0]).clamp(0, self.capacity as i64) as usize;
            let scores = elements(run, scores, nth(row, self.boxes));
            let boxes = elements(run, boxes, nth(row / self.classes, self.boxes));
            let room = slice::from_raw_parts_mut(scratch.at(self.room), 2 * self.boxes);
            let groups = slice::from_raw_parts_mut(scratch.at(self.groups), self.capacity.div_ceil(GROUP));
            let kept = elements_mut(run, output, nth(row, self.capacity));
            let count =
                suppress(&Class { scores, boxes, most_overlap, threshold }, room, groups, &mut kept[..most]);
            kept[count..].fill((-1_i32).to_ne_bytes());
        }
    }
}

impl Bound for BoundSuppression {
    unsafe fn run(&self, run: &Run) -> Result<(), Error> {
        run.each(self.tasks, &|task, scratch| {
            // SAFETY: the caller vouches for the run.
            share(self.rows, self.tasks, task).for_each(|row| unsafe { self.row(run, scratch, row) });
            Ok(())
        })
    }
}

//! Merges whole steps, where placing one node at a time could not.
//!
//! A guest step moves into a host step that makes or reads the same data:
//!
//! | Guest | Host | As in |
//! |---|---|---|
//! | Sums over all the rows | A loop, or a product on a GPU | The gradients of biases and gains |
//! | Sums over all the columns | A product on a GPU | An RMS norm's sum of squares |
//! | Pointwise work on some columns, or on pairs of them | A product on a GPU | Rotary embeddings; appending to a cache |
//! | A product of the same matrix | A product on a GPU | A gated MLP |
//! | Pointwise work | A loop of the same shape on a GPU | The cosines and sines of one table of angles |

mod nest;
mod sums;

use einfuse_ir::{Graph, NodeId};
use einfuse_plan::{DType, Form, Kernel, Step, Target};
use rustc_hash::FxHashSet;

use self::nest::Nest;
use self::sums::Sums;
use super::code::shared;
use crate::options::Options;

/// How far apart, in steps, a guest and its host may be. It keeps the search linear.
const WINDOW: usize = 24;

pub struct Merger<'g> {
    pub graph: &'g Graph,
    pub options: Options,
    /// The buffers of the outputs.
    pub outputs: FxHashSet<NodeId>,
    /// The buffers in which a scatter may write an element again.
    pub overwritten: FxHashSet<NodeId>,
}

struct Item<'g> {
    step: Step,
    reads: Vec<NodeId>,
    writes: Vec<NodeId>,
    /// What the step was made from, if it has guests.
    nest: Option<Box<Nest<'g>>>,
}

impl<'g> Item<'g> {
    fn new(step: Step, nest: Option<Box<Nest<'g>>>) -> Self {
        Self { reads: step.reads(), writes: step.writes(), step, nest }
    }

    fn touches(&self, buffer: &NodeId) -> bool {
        self.reads.contains(buffer) || self.writes.contains(buffer)
    }

    /// Whether the two must keep their order.
    fn conflicts_with(&self, other: &Self) -> bool {
        self.writes.iter().any(|buffer| other.touches(buffer))
            || other.writes.iter().any(|buffer| self.touches(buffer))
    }

    fn feeds(&self, other: &Self) -> bool {
        self.writes.iter().any(|buffer| other.reads.contains(buffer))
    }
}

impl<'g> Merger<'g> {
    pub fn run(&self, steps: Vec<Step>) -> Vec<Step> {
        let mut items: Vec<Item> = steps.into_iter().map(|step| Item::new(step, None)).collect();
        let (mut guest, mut formulas) = (0, Vec::new());
        while guest < items.len() {
            let sums = Sums::of(&items[guest].step).filter(|sums| self.can_finish_later(sums, &items));
            let window = guest.saturating_sub(WINDOW)..items.len().min(guest + WINDOW);
            let hosts = window.filter(|&host| host != guest);
            let merges = hosts.filter_map(|host| {
                let item = self.merged(&items[host], &items[guest], host < guest, sums.as_ref())?;
                let range = host.min(guest)..=host.max(guest);
                Some((followers(&items[range.clone()])?, range, item, host))
            });
            // The best host has least more to read. Of equals, a loop is, as its sums cost a product nothing.
            let best = merges.min_by_key(|(.., item, host)| {
                let is_product = matches!(item.step.kernel, Kernel::Matmul(_));
                let added = item.reads.len().saturating_sub(items[*host].reads.len());
                (if sums.is_some() { (added, is_product) } else { (0, !is_product) }, host.abs_diff(guest))
            });
            let Some((follows, range, item, _)) = best else {
                guest += 1;
                continue;
            };
            guest = *range.start();
            let mut between: Vec<Item> = items.drain(range).skip(1).collect();
            between.pop();
            let (after, before): (Vec<_>, Vec<_>) =
                between.into_iter().zip(follows).partition(|(_, follows)| *follows);
            let order = before.into_iter().chain([(item, false)]).chain(after);
            items.splice(guest..guest, order.map(|(item, _)| item));
            formulas.extend(sums.into_iter().flat_map(|sums| sums.formulas));
        }

        let mut is_read = self.outputs.clone();
        is_read.extend(items.iter().flat_map(|item| &item.reads));
        let steps = items.into_iter().map(|Item { mut step, reads, nest, .. }| {
            let Some(program) = sums::program_mut(&mut step) else { return step };
            for formula in formulas.iter().filter(|formula| reads.contains(&formula.buffer)) {
                formula.apply_in(program);
            }
            if nest.is_some() {
                program.stores.retain(|store| is_read.contains(&store.buffer));
                *program = shared(program);
            }
            step
        });
        steps.collect()
    }

    /// Whether whatever is done to the sums before they are stored can be left to their readers.
    fn can_finish_later(&self, sums: &Sums, items: &[Item]) -> bool {
        sums.formulas.iter().all(|formula| {
            let mut readers = items.iter().filter(|item| item.reads.contains(&formula.buffer));
            !self.outputs.contains(&formula.buffer)
                && !self.overwritten.contains(&formula.buffer)
                && formula.suits(self.graph)
                && readers.all(|reader| formula.can_apply_in(&reader.step))
        })
    }

    /// One step that does the work of both. It is right only if they can run next to each other.
    fn merged(
        &self,
        host: &Item<'g>,
        guest: &Item,
        host_is_first: bool,
        sums: Option<&Sums>,
    ) -> Option<Item<'g>> {
        let overwrites =
            |a: &Item, b: &Item| a.writes.iter().any(|id| self.overwritten.contains(id) && b.touches(id));
        if !guest.reads.iter().any(|buffer| host.touches(buffer))
            || guest.feeds(host)
            || overwrites(host, guest)
            || overwrites(guest, host)
        {
            return None;
        }
        let on_gpu = self.options.target != Target::Cpu;
        let is_product = |step: &Step| {
            matches!(&step.kernel, Kernel::Matmul(product)
                if on_gpu && product.form == Form::Plain && product.math.accumulator() == DType::F32)
        };
        let is_loop = |step: &Step| matches!(step.kind(), "pointwise" | "row");
        let nest = || host.nest.as_deref().cloned().unwrap_or_else(|| Nest::new(self.graph, &host.step));
        let mut nest = match (sums, guest.step.kind()) {
            (Some(sums), _) if is_product(&host.step) || is_loop(&host.step) => {
                nest().with_totals(&guest.step, sums)?
            }
            _ if !host_is_first || !on_gpu => return None,
            (_, "pointwise") if is_product(&host.step) => nest().with_epilogue(&guest.step)?,
            // The points of an epilogue have no order, which decides between two updates of one element.
            (_, "scatter") if is_product(&host.step) && !self.options.deterministic => {
                nest().with_epilogue(&guest.step)?
            }
            (_, "pointwise") if host.step.kind() == "pointwise" => nest().with_sibling(&guest.step)?,
            _ if is_product(&host.step) && is_product(&guest.step) && host.feeds(guest) => {
                nest().with_paired(&guest.step)?
            }
            _ => return None,
        };
        nest.add_sources(&guest.step);
        let item = Item::new(nest.step()?, Some(Box::new(nest)));
        // A result passes only within an epilogue. As an operand of a product, it would be read before it is written.
        (!item.feeds(&item)).then_some(item)
    }
}

/// For each step between the first and the last, which become one: whether it must run after them. `None` if the last
/// must wait for such a step.
fn followers(items: &[Item]) -> Option<Vec<bool>> {
    let [first, between @ .., last] = items else { return None };
    let mut follows = Vec::new();
    for item in between {
        let waits = |(earlier, &follows): (&Item, &bool)| follows && earlier.conflicts_with(item);
        let is_follower = first.conflicts_with(item) || between.iter().zip(&follows).any(waits);
        if is_follower && item.conflicts_with(last) {
            return None;
        }
        follows.push(is_follower);
    }
    Some(follows)
}

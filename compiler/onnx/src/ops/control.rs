//! Control flow that is settled while the graph is built.

use einfuse_core::{DType, Dim};
use einfuse_ir::{Error, Result, Value, ensure};

use super::{ANY, Operator, items};
use crate::attribute::Attributes;
use crate::call::{Call, axis};
use crate::emit::Item;
use crate::limits::ROUNDS;

pub(super) const OPERATORS: &[Operator] = &[
    items("If", 1..=1, "else_branch then_branch", branch).note(
        "The condition must follow from shapes, constants or small inputs. Each outcome has its own plan.",
    ),
    items("Loop", 2..=ANY, "body", repeat)
        .note("Unrolled, so the number of rounds is fixed. The body's condition must not depend on data."),
    items(
        "Scan",
        1..=ANY,
        "body num_scan_inputs scan_input_axes scan_input_directions scan_output_axes scan_output_directions",
        scan,
    )
    .note("From opset 9. Unrolled, so the length of the scanned axis is fixed."),
];

fn branch(c: &mut Call) -> Result<Vec<Item>> {
    let [condition] = c.inputs()?;
    let name = if c.known_scalar(condition)?.to_i64() != 0 { "then_branch" } else { "else_branch" };
    c.subgraph(c.attrs.required(name, Attributes::graph)?, Vec::new())
}

/// What the rounds of a loop hand on, and what each leaves behind.
struct Rounds {
    state: Vec<Item>,
    /// For each output after the state, its value in each round.
    collected: Vec<Vec<Value>>,
}

impl Rounds {
    fn new(state: &[Item], outputs: usize) -> Result<Self> {
        ensure!(
            outputs >= state.len(),
            "the body gives back {outputs} of its {} carried values",
            state.len()
        );
        Ok(Self { state: state.to_vec(), collected: vec![Vec::new(); outputs - state.len()] })
    }

    fn record(&mut self, results: &[Item]) -> Result<()> {
        let (state, left) = results.split_at(self.state.len());
        self.state.clone_from_slice(state);
        for (collected, item) in self.collected.iter_mut().zip(left) {
            collected.push(item.tensor()?.clone());
        }
        Ok(())
    }

    /// The final state, then each collected output stacked on an axis, in order or in reverse.
    fn finish(mut self, c: &mut Call, axes: &[i64], reversed: &[i64]) -> Result<Vec<Item>> {
        for (n, mut rounds) in self.collected.into_iter().enumerate() {
            let Some(first) = rounds.first() else {
                return Err(Error::Unsupported("collecting outputs from no rounds is not supported".into()));
            };
            let axis = axis(entry(axes, n), first.rank() + 1)?;
            if entry(reversed, n) != 0 {
                rounds.reverse();
            }
            self.state.push(Item::Tensor(c.stack(&rounds, axis)?));
        }
        Ok(self.state)
    }
}

/// An entry of a list whose default is all zeros.
fn entry(list: &[i64], position: usize) -> i64 {
    list.get(position).copied().unwrap_or(0)
}

fn repeat(c: &mut Call) -> Result<Vec<Item>> {
    let body = c.attrs.required("body", Attributes::graph)?;
    ensure!(!body.outputs.is_empty(), "the body gives no condition");
    let limit = c.optional(0)?.map_or(Ok(i64::MAX), |limit| c.known_int(limit))?;
    let condition = c.optional(1)?;
    let mut goes_on =
        condition.map_or(Ok(1), |first| c.known_scalar(first).map(|first| first.to_i64()))? != 0;
    let mut rounds = Rounds::new(&c.items[2..], body.outputs.len() - 1)?;
    let mut round = 0;
    while goes_on && round < limit {
        ROUNDS.check(if condition.is_some() { round + 1 } else { limit })?;
        let counters = [c.length(&Dim::new(round)), c.scalar(DType::Bool, 1.0)].map(Item::Tensor);
        let results = c.subgraph(body, [&counters[..], &rounds.state].concat())?;
        rounds.record(&results[1..])?;
        if condition.is_some() {
            let unknown = || Error::Unsupported("a loop whose end depends on data is not supported".into());
            goes_on = c.as_scalar(results[0].tensor()?).ok_or_else(unknown)?.to_i64() != 0;
        }
        round += 1;
    }
    rounds.finish(c, &[], &[])
}

fn scan(c: &mut Call) -> Result<Vec<Item>> {
    if c.opset < 9 {
        return Err(Error::Unsupported("the batched Scan of opset 8 is not supported".into()));
    }
    let body = c.attrs.required("body", Attributes::graph)?;
    let count = c.attrs.required("num_scan_inputs", Attributes::int)?;
    ensure!(
        (1..=c.items.len() as i64).contains(&count),
        "it cannot scan {count} of its {} inputs",
        c.items.len()
    );
    let (state, scanned) = c.items.split_at(c.items.len() - count as usize);
    let attrs = c.attrs;
    let list = |name: &str| attrs.ints(name).map(Option::unwrap_or_default);
    let (axes, reversed) = (list("scan_input_axes")?, list("scan_input_directions")?);
    let (mut sequences, mut length) = (Vec::new(), None);
    for (n, item) in scanned.iter().enumerate() {
        let x = item.tensor()?;
        let axis = axis(entry(&axes, n), x.rank())?;
        let own = c.pin(&x.shape[axis])?;
        ROUNDS.check(own)?;
        ensure!(*length.get_or_insert(own) == own, "the scanned inputs differ in length");
        sequences.push((if entry(&reversed, n) != 0 { c.flip(x, axis)? } else { x.clone() }, axis));
    }
    let mut rounds = Rounds::new(state, body.outputs.len())?;
    for round in 0..length.unwrap_or(0) {
        let mut inputs = rounds.state.clone();
        for (x, axis) in &sequences {
            inputs.push(Item::Tensor(c.pick(x, *axis, round)?));
        }
        rounds.record(&c.subgraph(body, inputs)?)?;
    }
    rounds.finish(c, &list("scan_output_axes")?, &list("scan_output_directions")?)
}

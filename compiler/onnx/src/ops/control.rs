//! Control flow that is settled while the graph is built. What is not becomes an instruction of a program.

use einfuse_core::{DType, Dim};
use einfuse_ir::{Cuts, Error, Result, Value, ensure};

use super::{ANY, Operator, items};
use crate::attribute::Attributes;
use crate::call::{Call, axis};
use crate::emit::Item;
use crate::graph::OnnxGraph;
use crate::limits::ROUNDS;
use crate::program::ScanAxis;

/// A loop this short is unrolled, so that its rounds fuse with each other and with what is around them.
const MOST_COPIES: i64 = 16;

pub(super) const OPERATORS: &[Operator] = &[
    items("If", 1..=1, "else_branch then_branch", branch),
    items("Loop", 2..=ANY, "body", repeat),
    items(
        "Scan",
        1..=ANY,
        "body num_scan_inputs scan_input_axes scan_input_directions scan_output_axes scan_output_directions",
        scan,
    )
    .note("From opset 9."),
];

/// Stops the build so that the loop runs as a loop, where the request allows that.
fn run_as_loop(c: &Call, why: &'static str) -> Result<()> {
    if c.cuts >= Cuts::ForData { Err(Error::NeedsRun(why)) } else { Ok(()) }
}

pub(super) fn unroll_if_short(c: &Call, rounds: Option<i64>) -> Result<()> {
    match rounds {
        Some(rounds) if rounds >= 1 && rounds.saturating_mul(c.copies()) <= MOST_COPIES => Ok(()),
        _ => run_as_loop(c, "its rounds are not few and fixed"),
    }
}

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
    fn finish(mut self, c: &mut Call, stacked: impl IntoIterator<Item = ScanAxis>) -> Result<Vec<Item>> {
        for (mut rounds, along) in self.collected.into_iter().zip(stacked) {
            let Some(first) = rounds.first() else {
                run_as_loop(c, "it has no rounds")?;
                return Err(Error::Unsupported("collecting outputs from no rounds is not supported".into()));
            };
            let axis = axis(along.axis, first.rank() + 1)?;
            if along.is_reversed {
                rounds.reverse();
            }
            self.state.push(Item::Tensor(c.stack(&rounds, axis)?));
        }
        Ok(self.state)
    }
}

/// The body's condition counts even if the loop is given none, as in onnxruntime. ONNX Script writes `break` that way.
fn repeat(c: &mut Call) -> Result<Vec<Item>> {
    let body = c.attrs.required("body", Attributes::graph)?;
    ensure!(!body.outputs.is_empty(), "the body gives no condition");
    let (limit, condition) = (c.optional(0)?, c.optional(1)?);
    unroll_if_short(c, limit.and_then(|limit| c.as_scalar(limit)).map(|limit| limit.to_i64()))?;
    let limit = limit.map_or(Ok(i64::MAX), |limit| c.known_int(limit))?;
    let mut goes_on =
        condition.map_or(Ok(1), |first| c.known_scalar(first).map(|first| first.to_i64()))? != 0;
    let mut rounds = Rounds::new(&c.items[2..], body.outputs.len() - 1)?;
    let mut round = 0;
    while goes_on && round < limit {
        ROUNDS.check(round + 1)?;
        let counters = [c.length(&Dim::new(round)), c.scalar(DType::Bool, 1.0)].map(Item::Tensor);
        let results = c.round(body, [&counters[..], &rounds.state].concat(), limit)?;
        rounds.record(&results[1..])?;
        let Some(condition) = c.as_scalar(results[0].tensor()?) else {
            run_as_loop(c, "its end depends on data")?;
            return Err(Error::Unsupported(
                "its end depends on data, so the model cannot be differentiated or extended".into(),
            ));
        };
        goes_on = condition.to_i64() != 0;
        round += 1;
    }
    rounds.finish(c, std::iter::repeat(ScanAxis { axis: 0, is_reversed: false }))
}

/// What a `Scan` does with each of its inputs and outputs. The carried ones come first.
pub(crate) struct ScanLayout {
    pub carried: usize,
    pub scanned: Vec<ScanAxis>,
    pub stacked: Vec<ScanAxis>,
}

impl ScanLayout {
    pub fn new(opset: i64, attributes: &Attributes, inputs: usize, body: &OnnxGraph) -> Result<Self> {
        if opset < 9 {
            return Err(Error::Unsupported("the batched Scan of opset 8 is not supported".into()));
        }
        let scanned = attributes.required("num_scan_inputs", Attributes::int)?;
        ensure!((1..=inputs as i64).contains(&scanned), "it cannot scan {scanned} of its {inputs} inputs");
        let carried = inputs - scanned as usize;
        let along = |side: &str, count: usize| -> Result<Vec<ScanAxis>> {
            let list = |what| attributes.ints(&format!("scan_{side}_{what}")).map(Option::unwrap_or_default);
            let (axes, directions) = (list("axes")?, list("directions")?);
            let entry = |list: &[i64], n: usize| list.get(n).copied().unwrap_or(0);
            Ok((0..count)
                .map(|n| ScanAxis { axis: entry(&axes, n), is_reversed: entry(&directions, n) != 0 })
                .collect())
        };
        let stacked = along("output", body.outputs.len().saturating_sub(carried))?;
        Ok(Self { carried, scanned: along("input", inputs - carried)?, stacked })
    }
}

fn scan(c: &mut Call) -> Result<Vec<Item>> {
    let body = c.attrs.required("body", Attributes::graph)?;
    let layout = ScanLayout::new(c.opset, c.attrs, c.items.len(), body)?;
    let (state, scanned) = c.items.split_at(layout.carried);
    let (mut sequences, mut length) = (Vec::new(), None);
    for (item, along) in scanned.iter().zip(layout.scanned) {
        let x = item.tensor()?;
        let axis = axis(along.axis, x.rank())?;
        unroll_if_short(c, x.shape[axis].as_const())?;
        let own = c.pin(&x.shape[axis])?;
        ROUNDS.check(own)?;
        ensure!(*length.get_or_insert(own) == own, "the scanned inputs differ in length");
        sequences.push((if along.is_reversed { c.flip(x, axis)? } else { x.clone() }, axis));
    }
    let (mut rounds, length) = (Rounds::new(state, body.outputs.len())?, length.unwrap_or(0));
    for round in 0..length {
        let mut inputs = rounds.state.clone();
        for (x, axis) in &sequences {
            inputs.push(Item::Tensor(c.pick(x, *axis, round)?));
        }
        rounds.record(&c.round(body, inputs, length)?)?;
    }
    rounds.finish(c, layout.stacked)
}

//! Recurrent layers. One product gives every frame's input to the gates, and a [`Recurrence`] does the rest.

mod cells;

use einfuse_core::{DType, Dim, Direction, Recurrence, RecurrenceOperands, Routine, Scalar};
use einfuse_ir::{Result, Value, ensure};

use self::cells::Cell;
use super::quantise::{dequantised, quantised_by_range};
use super::{Operator, many};
use crate::call::{Call, extents};
use crate::expr::e;

macro_rules! attributes {
    ($own:literal) => {
        concat!(
            "activation_alpha activation_beta activations clip direction hidden_size layout output_sequence",
            $own
        )
    };
}

pub(super) const OPERATORS: &[Operator] = &[
    many("RNN", 3..=6, attributes!(""), |c| layer(c, Cell::Plain, c.inputs()?)),
    many("GRU", 3..=6, attributes!(" linear_before_reset"), |c| {
        let resets_product = c.attrs.flag("linear_before_reset", false)?;
        layer(c, Cell::Gru { resets_product }, c.inputs()?)
    }),
    many("LSTM", 3..=8, attributes!(" input_forget"), |c| lstm(c, c.inputs()?)).note(
        "As in onnxruntime, a row with no frames ends with states of zero, here and in the others, and `clip` leaves the \
         cell's state alone. No recurrent layer has gradients.",
    ),
    many("DynamicQuantizeLSTM", 12..=12, attributes!(" input_forget"), quantised_lstm)
        .domain("com.microsoft")
        .note("The input is rounded to 8 bits, but the hidden state is not."),
];

fn lstm(c: &mut Call, operands: [&Value; 3]) -> Result<Vec<Value>> {
    let is_coupled = c.attrs.flag("input_forget", false)?;
    layer(c, Cell::Lstm { is_coupled, has_peepholes: c.optional(7)?.is_some() }, operands)
}

fn quantised_lstm(c: &mut Call) -> Result<Vec<Value>> {
    let [codes, scale, zero] = quantised_by_range(c, c.input(0)?)?;
    let x = c.eval(dequantised(c, &codes, &scale, Some(&zero), DType::F32))?;
    let mut weights = |what: &str, position: usize, parameters: usize| {
        let codes = c.input(position)?;
        let [directions, _, columns] = extents(what, codes)?;
        let mut parameter = |position: usize| {
            let given = c.input(position)?;
            let by_column = [directions.clone(), columns.clone()];
            c.expect_shape("a scale or a zero point", given, &by_column[..given.rank().clamp(1, 2)])?;
            let across = given.shape.get(1).map_or(Dim::ONE, Dim::clone);
            c.reshape(given, &[directions.clone(), Dim::ONE, across])
        };
        let (scale, zero) = (parameter(parameters)?, parameter(parameters + 1)?);
        let floats = c.eval(dequantised(c, codes, &scale, Some(&zero), DType::F32))?;
        c.transpose(&floats, &[0, 2, 1])
    };
    let (w, r) = (weights("W", 1, 8)?, weights("R", 2, 10)?);
    lstm(c, [&x, &w, &r])
}

/// The lengths of a layer, and the order of its axes.
struct Layer {
    frames: Dim,
    batch: Dim,
    directions: Dim,
    hidden: Dim,
    is_batch_first: bool,
}

fn layer(c: &mut Call, cell: Cell, [x, w, r]: [&Value; 3]) -> Result<Vec<Value>> {
    let choices = [("forward", &[false][..]), ("reverse", &[true]), ("bidirectional", &[false, true])];
    let reversals = c.attrs.choice("direction", &choices)?;
    let is_batch_first = c.attrs.flag("layout", false)?;
    ensure!(x.dtype.is_float(), "X must hold floats, not {}", x.dtype);
    extents::<3>("X", x)?;
    let x = &c.transpose(x, if is_batch_first { &[1, 0, 2] } else { &[0, 1, 2] })?;
    let [frames, batch, width] = extents("X", x)?.clone();
    let hidden = match c.attrs.int("hidden_size")? {
        Some(hidden) => hidden,
        None => c.pin(&extents::<3>("R", r)?[2])?,
    };
    ensure!((1..1 << 24).contains(&hidden), "the hidden size is {hidden}, and must be from 1 to 2^24 − 1");
    let (directions, hidden) = (Dim::new(reversals.len() as i64), Dim::new(hidden));
    let columns = &hidden * cell.gates();
    c.expect_shape("W", w, &[directions.clone(), columns.clone(), width])?;
    c.expect_shape("R", r, &[directions.clone(), columns, hidden.clone()])?;
    ensure!(r.dtype == x.dtype, "R holds {}, but X holds {}", r.dtype, x.dtype);
    let layer = Layer { frames, batch, directions, hidden, is_batch_first };

    let (inputs, parameters) = layer.project(c, cell, x, w)?;
    let initial =
        (0..cell.states()).map(|state| layer.initial(c, state, inputs.dtype)).collect::<Result<_>>()?;
    let lengths = c.optional(4)?.map(|lengths| layer.lengths(c, lengths)).transpose()?;
    let cells = reversals.iter().zip(cell.stages(c.attrs, reversals.len())?);
    let recurrence = Recurrence {
        frames: layer.frames.clone(),
        batch: layer.batch.clone(),
        hidden: layer.hidden.clone(),
        directions: cells.map(|(&is_reversed, cell)| Direction { is_reversed, cell }).collect(),
        weights: r.dtype,
        parameters: cell.parameters(),
        has_lengths: lengths.is_some(),
    };
    let operands = RecurrenceOperands { inputs, weights: r.clone(), initial, parameters, lengths };
    layer.run(c, recurrence, operands)?.iter().map(|result| c.cast(result, x.dtype)).collect()
}

impl Layer {
    /// What each frame gives the gates, biases included, and the numbers that the cell must apply itself.
    fn project(&self, c: &mut Call, cell: Cell, x: &Value, w: &Value) -> Result<(Value, Option<Value>)> {
        let (directions, hidden, gates) = (&self.directions, &self.hidden, cell.gates());
        let product = c.contract([(x, &[0, 1, 4]), (w, &[2, 3, 4])], &[0, 1, 2, 3])?;
        let (product, columns) = (c.widen(&product)?, &w.shape[1]);
        let mut vectors = |what: &str, position: usize, count: i64| {
            let shape = [directions.clone(), hidden * count];
            let Some(given) = c.optional(position)? else {
                return c.full(product.dtype, Scalar::Float(0.0), &shape);
            };
            c.expect_shape(what, given, &shape)?;
            c.cast(given, product.dtype)
        };
        let (biases, peepholes) = (vectors("B", 3, 2 * gates)?, vectors("P", 7, 3)?);
        let of_input = c.slice(&biases, 1, &Dim::ZERO, columns, 1)?;
        let of_state = c.slice(&biases, 1, columns, columns, 1)?;
        let (bias, parameters) = match cell {
            // The last gate's second bias is reset with its product.
            Cell::Gru { resets_product: true } => {
                let is_outside = e(c.positions(columns, 0, 1)?).lt(hidden * 2);
                let inside = c.slice(&of_state, 1, &(hidden * 2), hidden, 1)?;
                (e(of_input) + is_outside.select(of_state, 0.0), Some(inside))
            }
            _ => (e(of_input) + of_state, (cell.parameters() > 0).then_some(peepholes)),
        };
        Ok((c.eval(e(product) + bias)?, parameters))
    }

    fn state_shape(&self) -> [Dim; 3] {
        [&self.directions, &self.batch, &self.hidden].map(Dim::clone)
    }

    /// Turns a state's axes from the layer's order to the recurrence's, or back.
    fn reordered(&self, c: &mut Call, state: &Value) -> Result<Value> {
        c.transpose(state, if self.is_batch_first { &[1, 0, 2] } else { &[0, 1, 2] })
    }

    fn initial(&self, c: &mut Call, state: usize, dtype: DType) -> Result<Value> {
        let mut shape = self.state_shape();
        let Some(given) = c.optional(5 + state)? else { return c.full(dtype, Scalar::Float(0.0), &shape) };
        shape.swap(0, usize::from(self.is_batch_first));
        c.expect_shape(["initial_h", "initial_c"][state], given, &shape)?;
        let given = self.reordered(c, given)?;
        c.cast(&given, dtype)
    }

    fn lengths(&self, c: &mut Call, given: &Value) -> Result<Value> {
        c.expect_shape("sequence_lens", given, std::slice::from_ref(&self.batch))?;
        c.sequence_lengths(given, &self.frames)
    }

    /// The outputs, in the type that they are computed in.
    fn run(
        &self,
        c: &mut Call,
        recurrence: Recurrence,
        operands: RecurrenceOperands<Value>,
    ) -> Result<Vec<Value>> {
        let Self { frames, batch, directions, hidden, .. } = self;
        let (states, lengths) = (recurrence.carried(), operands.lengths.clone());
        let shape = vec![frames + states as i64, recurrence.state_len()];
        let all = match operands.inputs.is_empty() {
            true => c.full(operands.inputs.dtype, Scalar::Float(0.0), &shape)?,
            false => {
                c.routine(Routine::Recurrence(recurrence), &Vec::from_iter(&operands.into_list()), shape)
            }
        };
        let y = c.slice(&all, 0, &Dim::ZERO, frames, 1)?;
        let y = c.reshape(&y, &[frames, batch, directions, hidden].map(Dim::clone))?;
        let mut results =
            vec![c.transpose(&y, if self.is_batch_first { &[1, 0, 2, 3] } else { &[0, 2, 1, 3] })?];
        for state in 0..states {
            let last = c.pick(&all, 0, frames + state as i64)?;
            let mut last = c.reshape(&last, &self.state_shape())?;
            if let Some(lengths) = &lengths {
                let lengths = c.unsqueeze(lengths, 1)?;
                last = c.eval(e(lengths).eq(0.0).select(0.0, last))?;
            }
            results.push(self.reordered(c, &last)?);
        }
        Ok(results)
    }
}

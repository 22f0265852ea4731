//! The part of a recurrent layer that must go frame by frame.
//!
//! The cell is data, so the reference and the kernels know nothing of LSTMs or GRUs.

use std::ops::Range;

use crate::{DType, Dim, Func, Scalar};

/// Takes each row of a batch through its frames, in one or two directions.
///
/// Each hidden unit of a row has some states. The result is the first state after each frame, as `[frames, batch,
/// directions, hidden]`, and then the final states, as `[states, directions, batch, hidden]`. A frame beyond its row's
/// length gives zeros, and leaves the states alone.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Recurrence {
    pub frames: Dim,
    pub batch: Dim,
    /// A constant.
    pub hidden: Dim,
    /// Their cells differ only in their code.
    pub directions: Vec<Direction>,
    /// The type of the recurrent weights, which may be narrower than the rest.
    pub weights: DType,
    /// How many numbers of its own each unit has, such as peepholes.
    pub parameters: usize,
    pub has_lengths: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Direction {
    pub is_reversed: bool,
    /// What a frame does, in order.
    pub cell: Vec<Stage>,
}

/// Multiplies the units' first state by some gates' weights, and then gives each unit new states.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Stage {
    pub gates: Range<usize>,
    /// Each reads only earlier ones.
    pub terms: Vec<Term>,
    /// The positions of the new states among the terms. Only the last stage's are carried to the next frame, and no
    /// stage has fewer.
    pub states: Vec<usize>,
}

/// A number that a stage has for each unit. Gates are counted from the stage's first.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Term {
    /// What the frame's input gives a gate.
    Input(usize),
    /// What the first state gives a gate.
    Product(usize),
    State(usize),
    Parameter(usize),
    /// Never NaN.
    Const(Scalar),
    Apply(Func, Vec<usize>),
}

/// Something for each operand of a [`Recurrence`], in their order.
#[derive(Clone, Debug)]
pub struct RecurrenceOperands<T> {
    /// `[frames, batch, directions, gates, hidden]`.
    pub inputs: T,
    /// `[directions, gates, hidden, hidden]`, with the depth last.
    pub weights: T,
    /// Each is `[directions, batch, hidden]`.
    pub initial: Vec<T>,
    /// `[directions, parameters, hidden]`.
    pub parameters: Option<T>,
    /// An `i32` for each row.
    pub lengths: Option<T>,
}

impl<T> RecurrenceOperands<T> {
    pub fn into_list(self) -> Vec<T> {
        let given = [self.inputs, self.weights].into_iter().chain(self.initial);
        given.chain(self.parameters).chain(self.lengths).collect()
    }
}

impl Recurrence {
    /// The first direction's cell, which has the form of all.
    pub fn stages(&self) -> &[Stage] {
        &self.directions[0].cell
    }

    pub fn units(&self) -> usize {
        self.hidden.as_const().expect("the hidden size is a constant") as usize
    }

    pub fn gates(&self) -> usize {
        self.stages().last().map_or(0, |stage| stage.gates.end)
    }

    /// How many states pass from frame to frame.
    pub fn carried(&self) -> usize {
        self.stages().last().map_or(0, |stage| stage.states.len())
    }

    /// The most states that any stage leaves.
    pub fn states(&self) -> usize {
        self.stages().iter().map(|stage| stage.states.len()).max().unwrap_or(0)
    }

    /// Gives the operands in a list their names.
    pub fn named<T: Clone>(&self, list: &[T]) -> RecurrenceOperands<T> {
        let (initial, rest) = list[2..].split_at(self.carried());
        RecurrenceOperands {
            inputs: list[0].clone(),
            weights: list[1].clone(),
            initial: initial.to_vec(),
            parameters: rest.first().filter(|_| self.parameters > 0).cloned(),
            lengths: rest.last().filter(|_| self.has_lengths).cloned(),
        }
    }

    /// The elements of one state, in all rows and directions.
    pub fn state_len(&self) -> Dim {
        &self.batch * &self.hidden * self.directions.len() as i64
    }

    pub(crate) fn operands(&self, element: DType) -> Vec<(DType, Dim)> {
        let (gates, units) = (self.gates() as i64, &self.hidden * self.directions.len() as i64);
        let operands = RecurrenceOperands {
            inputs: (element.computed(), &self.frames * self.state_len() * gates),
            weights: (self.weights, &units * &self.hidden * gates),
            initial: vec![(element, self.state_len()); self.carried()],
            parameters: (self.parameters > 0).then(|| (element, &units * self.parameters as i64)),
            lengths: self.has_lengths.then(|| (DType::I32, self.batch.clone())),
        };
        operands.into_list()
    }

    pub fn result_len(&self) -> Dim {
        (&self.frames + self.carried() as i64) * self.state_len()
    }

    pub(crate) fn operations(&self) -> Dim {
        &self.frames * self.state_len() * &self.hidden * (2 * self.gates() as i64)
    }
}

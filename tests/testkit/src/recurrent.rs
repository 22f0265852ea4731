//! Recurrences with a cell that no standard has, and that uses every kind of term.

use std::ops::Range;

use einfuse_ir::{Builder, Result};
use einfuse_plan::{
    Affine, DType, Dim, Direction, Func, Recurrence, RecurrenceOperands, Routine, Scalar, Sizes, Stage,
    Tensor, Term,
};
use fastrand::Rng;

use crate::random_tensor;

#[derive(Clone, Copy, Debug)]
pub struct Recurrent {
    pub hidden: usize,
    /// The type of the weights.
    pub dtype: DType,
    pub directions: usize,
    pub has_two_stages: bool,
    /// Row `r` then has `r` frames less than all, or none.
    pub has_lengths: bool,
    pub is_fed_weights: bool,
}

impl Recurrent {
    pub fn new(hidden: usize) -> Self {
        let (has_two_stages, has_lengths, is_fed_weights) = Default::default();
        Self { hidden, dtype: DType::F32, directions: 2, has_two_stages, has_lengths, is_fed_weights }
    }

    pub fn sizes([frames, batch]: [i64; 2]) -> Sizes {
        [("frames", frames), ("batch", batch)].into_iter().collect()
    }

    pub fn build(self, b: &mut Builder) -> Result<()> {
        let [frames, batch] = ["frames", "batch"].map(|name| b.dim(&Dim::named(name.into())));
        let direction = |n: usize| Direction { is_reversed: n + 1 == self.directions, cell: self.cell(n) };
        let recurrence = Recurrence {
            frames: frames.clone(),
            batch: batch.clone(),
            hidden: Dim::new(self.hidden as i64),
            directions: (0..self.directions).map(direction).collect(),
            weights: self.dtype,
            parameters: 1,
            has_lengths: self.has_lengths,
        };
        let (dtype, gates, state) = (self.dtype.computed(), recurrence.gates(), recurrence.state_len());
        let (rows, scale) = (self.directions * gates * self.hidden, 2.0 / (self.hidden as f64).sqrt());
        let weights = match self.is_fed_weights {
            true => {
                let given =
                    b.input("weights".into(), self.dtype, &[Dim::new((rows * self.hidden) as i64)])?;
                b.with_scalar(Func::Mul, &given, scale)?
            }
            false => {
                let drawn = random_tensor(&mut Rng::with_seed(1), DType::F64, vec![rows * self.hidden]);
                let scaled = drawn.scalars().map(|weight| Scalar::of(self.dtype, weight.to_f64() * scale));
                b.constant(&Tensor::from_scalars(self.dtype, scaled))
            }
        };
        let lengths = match self.has_lengths {
            true => {
                let wanted =
                    b.index(std::slice::from_ref(&batch), &Affine::new(frames.clone(), [(0, Dim::new(-1))]))?;
                let lengths = b.with_scalar(Func::Max, &wanted, 0.0)?;
                Some(b.cast(&lengths, DType::I32)?)
            }
            false => None,
        };
        let mut input = |name: &str, len: Dim| b.input(name.into(), dtype, &[len]);
        let operands = RecurrenceOperands {
            inputs: input("inputs", &frames * &state * gates as i64)?,
            weights,
            initial: vec![input("h", state.clone())?, input("c", state)?],
            parameters: Some(input("parameters", Dim::new((self.directions * self.hidden) as i64))?),
            lengths,
        };
        let shape = vec![recurrence.result_len()];
        let result =
            b.routine(Routine::Recurrence(recurrence), &Vec::from_iter(&operands.into_list()), shape);
        b.output("result".into(), &result);
        Ok(())
    }

    /// Each direction has a threshold of its own.
    fn cell(self, direction: usize) -> Vec<Stage> {
        let apply = |func, args: &[usize]| Term::Apply(func, args.into());
        let stage = |gates: Range<usize>, own: Vec<Term>, states: &[usize]| {
            let mut terms = vec![Term::Input(0), Term::Product(0), Term::State(0), Term::State(1)];
            terms.extend([apply(Func::Add, &[0, 1]), apply(Func::Sigmoid, &[4])]);
            Stage { gates, terms: [terms, own].concat(), states: states.into() }
        };
        let first = usize::from(self.has_two_stages);
        let terms = vec![
            Term::Input(1),
            Term::Product(1),
            Term::Parameter(0),
            Term::State(2 * first),
            Term::Const(Scalar::Float(0.25 * direction as f64)),
            apply(Func::Mul, &[5, 3]),
            apply(Func::Add, &[11, 6]),
            apply(Func::Mul, &[8, 9]),
            apply(Func::Add, &[7, 13]),
            apply(Func::Add, &[14, 12]),
            apply(Func::Tanh, &[15]),
            apply(Func::Lt, &[16, 10]),
            apply(Func::Select, &[17, 16, 10]),
        ];
        let reset = self.has_two_stages.then(|| stage(0..1, vec![apply(Func::Mul, &[5, 2])], &[6, 3, 2]));
        reset.into_iter().chain([stage(first..first + 2, terms, &[18, 12])]).collect()
    }
}

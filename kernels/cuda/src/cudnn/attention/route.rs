//! Where cuDNN finds attention's tensors, and the kernels of ours that stand between it and the plan.

use einfuse_plan::{
    Attention, AttentionGrad, ClearedRows, DType, Dim, Func, Grads, Kernel, Math, Op, Operand, Plan, Program,
    Reg, Scalar, Sizes, Step, Store,
};

use super::graphs::{self, Backward, Forward};
use super::heads::{Heads, Shape};
use super::score::Score;
use crate::cudnn::graph::{GraphTensor, MOST_ELEMENTS, OperationGraph, Storage, TensorId};
use crate::cudnn::route::{Frame, Route};
use crate::error::Refusal;
use crate::steps::{copy, pointwise};

/// cuDNN gives the batch and the heads an axis of its grid each.
const MOST_HEADS: i64 = 65_535;
/// What every architecture takes. The library leaves this check to its caller on some.
const WIDEST_GRADIENT: i64 = 128;

pub(crate) struct AttentionRoute {
    memory: DeviceTensors,
    score: Score,
    pass: Direction,
}

enum Direction {
    Forward(Forward),
    Backward(Backward),
}

/// The tensors on the device.
struct DeviceTensors {
    heads: Heads,
    frame: Frame,
    /// The type of all that has heads.
    dtype: DType,
    /// By id, each with its strides.
    tensors: Vec<(Shape, DType, [Dim; 4])>,
}

impl AttentionRoute {
    /// `steps` are one attention, or one or both launches of a gradient.
    pub(super) fn new(plan: &Plan, steps: &[Step]) -> Result<Self, Refusal> {
        let (Step { extents, kernel: first, .. }, mut grads) = (&steps[0], [None; 3]);
        let kernel = first.attention().ok_or("the step is no attention")?;
        let v = kernel
            .v
            .as_ref()
            .filter(|_| kernel.is_softmax_attention())
            .ok_or("its only fold is softmax attention")?;
        if !matches!(kernel.math, Math::F16 | Math::Bf16) {
            return Err(format!("its attention takes f16 and bf16, not {}", kernel.math.name()));
        }
        let score = Score::new(kernel, extents)?;
        for step in steps {
            let Kernel::AttentionGrad(gradient) = &step.kernel else { continue };
            let has_matrices =
                matches!(&gradient.grads, Grads::Queries { operands, .. } if !operands.is_empty());
            if has_matrices || gradient.reductions.writes().next().is_some() {
                return Err("an operand of the scores has a gradient".into());
            }
            match &gradient.grads {
                Grads::Queries { q, .. } => grads[0] = q.as_ref(),
                Grads::Keys { k, v } => grads[1..].copy_from_slice(&[k.as_ref(), v.as_ref()]),
            }
        }
        let stored =
            kernel.epilogue.stores.first().map(|store| Operand::new(store.buffer, store.index.clone()));
        let output = match first {
            Kernel::AttentionGrad(gradient) => gradient.output_grad.as_ref(),
            _ => stored.as_ref(),
        };
        let operands = OPERANDS.into_iter().zip([&kernel.q, &kernel.k, v]);
        let others = OPERANDS.into_iter().zip(grads).chain([(Shape::Output, output)]);
        let tensors: Vec<_> = operands.chain(others.filter_map(|(shape, at)| Some((shape, at?)))).collect();

        let heads = Heads::new(extents, kernel, &score, &tensors)?;
        let mut memory = DeviceTensors {
            heads,
            frame: Frame::new(plan),
            dtype: kernel.math.storage(),
            tensors: Vec::new(),
        };
        let operands = [0, 1, 2].map(|n| memory.read(tensors[n].0, tensors[n].1));
        let pass = match first {
            Kernel::AttentionGrad(gradient) => {
                Direction::Backward(memory.backward(operands, gradient, grads)?)
            }
            _ => Direction::Forward(memory.forward(operands, kernel)),
        };
        Ok(Self { memory, score, pass })
    }
}

const OPERANDS: [Shape; 3] = [Shape::Queries, Shape::Keys, Shape::Values];

impl DeviceTensors {
    fn forward(&mut self, operands: [TensorId; 3], kernel: &Attention) -> Forward {
        let Attention { epilogue, row_max, row_log_sum, cleared, .. } = kernel;
        let clears = *cleared != ClearedRows::None;
        let needs_statistics = clears || row_max.is_some() || row_log_sum.is_some();
        let statistics = needs_statistics.then(|| [(); 2].map(|()| self.temporary(Shape::Rows, DType::F32)));
        if let Some([(_, max), (_, sum)]) = &statistics
            && (row_max.is_some() || row_log_sum.is_some())
        {
            let mut program = Program::default();
            let values = restate(&mut program, max, sum);
            for (value, to) in values.into_iter().zip([row_max, row_log_sum]) {
                program.stores.extend(to.as_ref().map(|to| Store::new(value, to.buffer, to.index.clone())));
            }
            self.frame.after.push(self.step(Shape::Rows, program));
        }

        let is_bare =
            |store: &Store| epilogue.insts[epilogue.unrounded(store.value, self.dtype)].op == Op::Product;
        let in_place = match &epilogue.stores[..] {
            [store] if !clears && is_bare(store) => {
                self.in_place(Shape::Output, &Operand::new(store.buffer, store.index.clone()))
            }
            _ => None,
        };
        let output = in_place.unwrap_or_else(|| {
            let (id, sums) = self.temporary(Shape::Output, self.dtype);
            let mut program = Program::default();
            let mut result = program.push(DType::F32, Op::load(DType::F32, sums));
            if let Some([(_, max), (_, sum)]) = statistics.as_ref().filter(|_| clears) {
                let [max, _] = restate(&mut program, max, sum);
                result = clear(&mut program, *cleared, max, result);
            }
            if !epilogue.stores.is_empty() {
                program.append_epilogue(epilogue, result);
                self.frame.after.push(self.step(Shape::Output, program));
            }
            id
        });
        Forward { operands, output, statistics: statistics.map(|both| both.map(|(id, _)| id)) }
    }

    fn backward(
        &mut self,
        operands: [TensorId; 3],
        kernel: &AttentionGrad,
        grads: [Option<&Operand>; 3],
    ) -> Result<Backward, Refusal> {
        let Some(output) = &kernel.output else {
            return Err("the rows' log-sum-exp has a gradient too".into());
        };
        if kernel.forward.cleared != ClearedRows::None {
            return Err("it would let a NaN back through a row that the graph sets to zero".into());
        }
        if self.dtype == DType::F16
            && grads.iter().flatten().any(|to| self.frame.dtype(to.buffer) != DType::F16)
        {
            return Err("a gradient that is kept in f32 could overflow in f16".into());
        }
        let (log_sum_exp, total) = self.temporary(Shape::Rows, DType::F32);
        let mut program = Program::default();
        let [Some(row_max), Some(row_log_sum), Some(output_grad)] =
            [&kernel.row_max, &kernel.row_log_sum, &kernel.output_grad]
        else {
            return Err("its only fold is softmax attention".into());
        };
        let parts =
            [row_max, row_log_sum].map(|part| program.push(DType::F32, Op::load(DType::F32, part.clone())));
        let sum = program.apply(Func::Add, &parts);
        program.stores.push(Store::new(sum, total.buffer, total.index));
        self.frame.before.push(self.step(Shape::Rows, program));
        Ok(Backward {
            operands,
            output: self.read(Shape::Output, output),
            output_grad: self.read(Shape::Output, output_grad),
            log_sum_exp,
            row_dot: self.temporary(Shape::Rows, DType::F32).0,
            query_sums: self.temporary(Shape::Queries, DType::F32).0,
            grads: [0, 1, 2].map(|n| self.write(OPERANDS[n], grads[n])),
        })
    }

    fn add(&mut self, shape: Shape, at: &Operand, strides: [Dim; 4]) -> TensorId {
        self.frame.places.push((self.tensors.len(), at.buffer, at.index.offset.clone()));
        self.tensors.push((shape, self.frame.dtype(at.buffer), strides));
        self.tensors.len() - 1
    }

    fn in_place(&mut self, shape: Shape, at: &Operand) -> Option<TensorId> {
        (self.frame.dtype(at.buffer) == self.dtype && at.bounds.is_empty()).then_some(())?;
        Some(self.add(shape, at, self.heads.strides(shape, &at.index)?))
    }

    fn temporary(&mut self, shape: Shape, dtype: DType) -> (TensorId, Operand) {
        let buffer = self.frame.temporary(dtype, self.heads.lengths(shape).iter().product());
        let packed = Operand::new(buffer, self.heads.packed(shape));
        (self.add(shape, &packed, self.heads.packed_strides(shape)), packed)
    }

    fn read(&mut self, shape: Shape, from: &Operand) -> TensorId {
        self.in_place(shape, from).unwrap_or_else(|| {
            let (id, packed) = self.temporary(shape, self.dtype);
            self.frame.before.push(self.copy(shape, from, &packed));
            id
        })
    }

    /// cuDNN writes every gradient, wanted or not.
    fn write(&mut self, shape: Shape, to: Option<&Operand>) -> TensorId {
        to.and_then(|to| self.in_place(shape, to)).unwrap_or_else(|| {
            let (id, packed) = self.temporary(shape, self.dtype);
            self.frame.after.extend(to.map(|to| self.copy(shape, &packed, to)));
            id
        })
    }

    fn copy(&self, shape: Shape, from: &Operand, to: &Operand) -> Step {
        self.step(shape, copy(DType::F32, from, to))
    }

    fn step(&self, shape: Shape, program: Program) -> Step {
        pointwise(program, &self.heads.extents, &self.heads.axes(shape))
    }
}

/// The plan's two statistics, from cuDNN's maximum and sum of exponentials. Its maximum may pass over a NaN.
fn restate(program: &mut Program, max: &Operand, sum: &Operand) -> [Reg; 2] {
    let [max, sum] = [max, sum].map(|from| program.push(DType::F32, Op::load(DType::F32, from.clone())));
    let (infinity, zero) = (number(program, f64::INFINITY), number(program, 0.0));
    let clues = [program.apply(Func::Lt, &[max, infinity]), program.apply(Func::IsNan, &[sum])];
    let missed_nan = program.apply(Func::And, &clues);
    let max = program.apply(Func::Select, &[missed_nan, sum, max]);
    let (log, limit) = (program.apply(Func::Log, &[sum]), program.apply(Func::Min, &[max, zero]));
    let has_max = is_finite(program, max);
    [max, program.apply(Func::Select, &[has_max, log, limit])]
}

/// A row's result, given its greatest score. cuDNN does not say what it gives where that is not finite.
fn clear(program: &mut Program, cleared: ClearedRows, max: Reg, result: Reg) -> Reg {
    let mut otherwise = number(program, 0.0);
    if cleared == ClearedRows::Empty {
        let [hidden, nan] = [f64::NEG_INFINITY, f64::NAN].map(|value| number(program, value));
        let is_empty = program.apply(Func::Eq, &[max, hidden]);
        otherwise = program.apply(Func::Select, &[is_empty, otherwise, nan]);
    }
    let is_sound = is_finite(program, max);
    program.apply(Func::Select, &[is_sound, result, otherwise])
}

fn is_finite(program: &mut Program, x: Reg) -> Reg {
    let args = [program.apply(Func::Abs, &[x]), number(program, f64::INFINITY)];
    program.apply(Func::Lt, &args)
}

fn number(program: &mut Program, value: f64) -> Reg {
    program.push(DType::F32, Op::Const(Scalar::of(DType::F32, value)))
}

impl Route for AttentionRoute {
    fn frame(&self) -> &Frame {
        &self.memory.frame
    }

    fn is_static(&self) -> bool {
        let DeviceTensors { heads, tensors, .. } = &self.memory;
        let strides = tensors.iter().flat_map(|(.., strides)| strides);
        heads.extents.iter().chain(strides).chain(self.score.dims()).all(|dim| dim.as_const().is_some())
    }

    fn graph(&self, sizes: &Sizes) -> Result<OperationGraph, Refusal> {
        let DeviceTensors { heads, tensors, .. } = &self.memory;
        let at_sizes = |dims: &[Dim; 4]| dims.each_ref().map(|dim| dim.eval(sizes));
        let tensor = |(shape, dtype, strides): &(_, _, _)| GraphTensor {
            dtype: *dtype,
            shape: at_sizes(&heads.lengths(*shape)).into(),
            strides: at_sizes(strides).into(),
            storage: Storage::Device,
        };
        let tensors: Vec<_> = tensors.iter().map(tensor).collect();
        let [[batch, heads, queries, _], [_, _, keys, _]] =
            [Shape::Queries, Shape::Keys].map(|shape| at_sizes(&heads.lengths(shape)));
        if batch.max(heads) > MOST_HEADS || tensors.iter().any(|tensor| tensor.span() > MOST_ELEMENTS) {
            return Err(format!(
                "there are over {MOST_HEADS} batches or heads, or a tensor spans 2^31 elements"
            ));
        }
        let (scale, window) = (self.score.scale, self.score.window(sizes, queries, keys)?);
        match &self.pass {
            Direction::Forward(ports) => Ok(graphs::forward(tensors, ports, scale, window)),
            Direction::Backward(ports)
                if ports.operands.iter().any(|&id| tensors[id].shape[3] > WIDEST_GRADIENT) =>
            {
                Err(format!("its gradients take heads up to {WIDEST_GRADIENT} wide"))
            }
            Direction::Backward(ports) => Ok(graphs::backward(tensors, ports, scale, window)),
        }
    }

    fn describe(&self) -> String {
        let DeviceTensors { frame, dtype, .. } = &self.memory;
        let pass = match self.pass {
            Direction::Forward(Forward { statistics: None, .. }) => "attention",
            Direction::Forward(_) => "attention with its row statistics",
            Direction::Backward(_) => "all gradients in one call, with dQ summed in no fixed order",
        };
        let around = match (frame.before.len(), frame.after.len()) {
            (0, 0) => String::new(),
            (before, after) => format!("; pointwise kernels: {before} before it, {after} after"),
        };
        format!("{}, {pass}{around}", dtype.name())
    }
}

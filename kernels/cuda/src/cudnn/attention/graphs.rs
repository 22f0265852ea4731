//! Attention and its gradients, spelled out operation by operation.
//!
//! cuDNN recognises these by their form, and knows few others. So the operations, their order and their types are
//! those that NVIDIA's own front end sends, down to a multiplication by one.

use einfuse_plan::{DType, Func, Reduction};

use super::score::Window;
use crate::cudnn::graph::{GraphTensor, Mode, Operation, OperationGraph, Pointwise, Storage, TensorId};

pub(super) struct Forward {
    /// Q, K and V.
    pub operands: [TensorId; 3],
    pub output: TensorId,
    /// Each row's greatest score `m`, and its `Σ exp(score − m)`.
    pub statistics: Option<[TensorId; 2]>,
}

pub(super) struct Backward {
    pub operands: [TensorId; 3],
    pub output: TensorId,
    pub output_grad: TensorId,
    pub log_sum_exp: TensorId,
    /// Scratch memory, as is the next.
    pub row_dot: TensorId,
    /// The gradient of Q in `f32`, which blocks add to. Without it cuDNN would store every score's gradient.
    pub query_sums: TensorId,
    pub grads: [TensorId; 3],
}

const ROW: usize = 2;
const COLUMN: usize = 3;

pub(super) fn forward(
    tensors: Vec<GraphTensor>,
    ports: &Forward,
    scale: f32,
    window: Window,
) -> OperationGraph {
    let [q, k, v] = ports.operands;
    let mut graph = start(tensors, &[k]);
    let (dtype, scale) = (graph.tensors[q].dtype, graph.number(scale));
    let products = graph.product(q, k, DType::F32);
    let scores = graph.apply(Mode::Apply(Func::Mul), products, scale);
    let scores = graph.mask(scores, window);

    let [max, sum] = ports.statistics.unwrap_or_else(|| [(); 2].map(|()| graph.rows_of(q)));
    graph.operations.push(Operation::Reduction { fold: Reduction::Max, x: scores, y: max });
    let shifted = graph.apply(Mode::Apply(Func::Sub), scores, max);
    let exponentials = graph.apply(Mode::Apply(Func::Exp), shifted, None);
    graph.sum(exponentials, sum);
    if ports.statistics.is_none() {
        // Nothing reads this, but a softmax is known by having some statistic.
        let log = graph.apply(Mode::Apply(Func::Log), sum, None);
        graph.apply(Mode::Apply(Func::Add), max, log);
    }
    let weights = graph.apply_as(dtype, Mode::Apply(Func::Div), exponentials, sum);
    graph.operations.push(Operation::Matmul { a: weights, b: v, c: ports.output });
    graph
}

pub(super) fn backward(
    tensors: Vec<GraphTensor>,
    ports: &Backward,
    scale: f32,
    window: Window,
) -> OperationGraph {
    let Backward {
        operands: [q, k, v],
        grads: [q_grad, k_grad, v_grad],
        output_grad,
        row_dot,
        query_sums,
        ..
    } = *ports;
    let mut graph = start(tensors, &[k, v]);
    let (scale, one) = (graph.number(scale), graph.number(1.0));
    let (terms, dots) = (graph.apply(Mode::Apply(Func::Mul), output_grad, ports.output), graph.rows_of(q));
    graph.sum(terms, dots);
    graph.apply_into(row_dot, Mode::Apply(Func::Mul), dots, Some(one));

    let products = graph.product(q, k, DType::F32);
    let scores = graph.apply(Mode::Apply(Func::Mul), products, scale);
    let shifted = graph.apply(Mode::Apply(Func::Sub), scores, ports.log_sum_exp);
    let shifted = graph.mask(shifted, window);
    let weights = graph.apply(Mode::Apply(Func::Exp), shifted, None);
    graph.sum_over_queries(weights, output_grad, v_grad);

    let weight_grads = graph.product(output_grad, v, DType::F32);
    let centred = graph.apply(Mode::Apply(Func::Sub), weight_grads, row_dot);
    let score_grads = graph.apply(Mode::Apply(Func::Mul), centred, weights);
    let product_grads = graph.apply(Mode::Apply(Func::Mul), score_grads, scale);
    graph.sum_over_queries(product_grads, q, k_grad);

    let keys = graph.transposed(k, DType::F32);
    graph.operations.push(Operation::Matmul { a: product_grads, b: keys, c: query_sums });
    graph.apply_into(q_grad, Mode::Identity, query_sums, None);
    graph
}

/// A product takes its second operand with a column for each key, so some are given `transposed`.
fn start(mut tensors: Vec<GraphTensor>, transposed: &[TensorId]) -> OperationGraph {
    transposed.iter().for_each(|&id| transpose(&mut tensors[id]));
    OperationGraph { tensors, operations: Vec::new(), allows_tensor_cores: true, is_compiled: true }
}

fn transpose(tensor: &mut GraphTensor) {
    tensor.shape.swap(ROW, COLUMN);
    tensor.strides.swap(ROW, COLUMN);
}

impl OperationGraph {
    fn add(&mut self, dtype: DType, shape: Vec<i64>, storage: Storage) -> TensorId {
        let strides =
            (1..=shape.len()).map(|axis| shape[axis..].iter().copied().fold(1, i64::saturating_mul));
        self.tensors.push(GraphTensor { dtype, strides: strides.collect(), shape, storage });
        self.tensors.len() - 1
    }

    fn number(&mut self, value: f32) -> TensorId {
        self.add(DType::F32, vec![1; 4], Storage::Constant(value.to_bits()))
    }

    fn like(&mut self, x: TensorId, dtype: DType) -> TensorId {
        self.add(dtype, self.tensors[x].shape.clone(), Storage::Virtual)
    }

    fn with_columns(&mut self, x: TensorId, columns: i64, dtype: DType) -> TensorId {
        self.add(dtype, [&self.tensors[x].shape[..COLUMN], &[columns]].concat(), Storage::Virtual)
    }

    fn rows_of(&mut self, x: TensorId) -> TensorId {
        self.with_columns(x, 1, DType::F32)
    }

    fn apply(&mut self, mode: Mode, x: TensorId, b: impl Into<Option<TensorId>>) -> TensorId {
        self.apply_as(DType::F32, mode, x, b)
    }

    fn apply_as(
        &mut self,
        dtype: DType,
        mode: Mode,
        x: TensorId,
        b: impl Into<Option<TensorId>>,
    ) -> TensorId {
        let y = self.like(x, dtype);
        self.apply_into(y, mode, x, b.into());
        y
    }

    fn apply_into(&mut self, y: TensorId, mode: Mode, x: TensorId, b: Option<TensorId>) {
        self.operations.push(Operation::Pointwise(Pointwise { mode, x, b, y, scales: [1f32.to_bits(); 2] }));
    }

    fn sum(&mut self, x: TensorId, y: TensorId) {
        self.operations.push(Operation::Reduction { fold: Reduction::Sum, x, y });
    }

    fn product(&mut self, a: TensorId, b: TensorId, dtype: DType) -> TensorId {
        let c = self.with_columns(a, self.tensors[b].shape[COLUMN], dtype);
        self.operations.push(Operation::Matmul { a, b, c });
        c
    }

    fn transposed(&mut self, x: TensorId, dtype: DType) -> TensorId {
        let (mut tensor, y) =
            (GraphTensor { dtype, storage: Storage::Virtual, ..self.tensors[x].clone() }, self.tensors.len());
        transpose(&mut tensor);
        self.tensors.push(tensor);
        self.operations.push(Operation::Reshape { x, y });
        y
    }

    /// `to = weightsᵀ·x`, summed also over the heads that share keys.
    fn sum_over_queries(&mut self, weights: TensorId, x: TensorId, to: TensorId) {
        let dtype = self.tensors[to].dtype;
        let by_key = self.transposed(weights, dtype);
        if self.tensors[to].shape[1] == self.tensors[x].shape[1] {
            self.operations.push(Operation::Matmul { a: by_key, b: x, c: to });
        } else {
            let by_head = self.product(by_key, x, dtype);
            self.sum(by_head, to);
        }
    }

    /// cuDNN skips tiles by the form of the comparisons: whole lengths in `i32` on one side, and one `f32` on the other.
    fn mask(&mut self, mut scores: TensorId, Window { is_at_end, before, after }: Window) -> TensorId {
        let lengths = [ROW, COLUMN].map(|axis| self.tensors[scores].shape[axis]);
        let [queries, keys] = if is_at_end { lengths } else { [0; 2] };
        let (add, subtract) = (Mode::Apply(Func::Add), Mode::Apply(Func::Sub));
        if let Some(after) = after {
            let [mut row, column] = self.coordinates(scores);
            for (mode, by) in
                [(add, keys), (subtract, queries), (add, after)].into_iter().filter(|shift| shift.1 != 0)
            {
                let by = self.add(DType::I32, vec![1; 4], Storage::Constant(by as u32));
                row = self.apply_as(DType::I32, mode, row, by);
            }
            scores = self.hide_unless(scores, Mode::AtLeast, row, column);
        }
        if let Some(before) = before {
            let ([row, column], shift) =
                (self.coordinates(scores), self.number((before + 1 - keys + queries) as f32));
            let reach = self.apply(add, column, shift);
            scores = self.hide_unless(scores, Mode::Greater, reach, row);
        }
        scores
    }

    fn coordinates(&mut self, x: TensorId) -> [TensorId; 2] {
        [ROW, COLUMN].map(|axis| {
            let y = self.like(x, DType::I32);
            self.operations.push(Operation::Coordinate { axis, x, y });
            y
        })
    }

    fn hide_unless(&mut self, x: TensorId, comparison: Mode, left: TensorId, right: TensorId) -> TensorId {
        let condition = self.apply_as(DType::Bool, comparison, left, right);
        let (otherwise, y) = (self.number(f32::NEG_INFINITY), self.like(x, DType::F32));
        self.operations.push(Operation::Select { condition, x, otherwise, y });
        y
    }
}

//! Elementwise operations.

use einfuse_core::{Affine, Axis, DType, Dim, Func};

use super::fold::is_moderate;
use super::views::{axes, broadcast_index};
use super::{Builder, Value};
use crate::{Access, NodeId, Op, Result, Space, ensure};

impl Builder<'_> {
    /// Applies a function elementwise, with NumPy's broadcasting and no implicit conversion.
    pub fn map(&mut self, func: Func, operands: &[&Value]) -> Result<Value> {
        let name = func.name();
        ensure!(
            operands.len() == func.arity(),
            "`{name}` takes {} operands, not {}",
            func.arity(),
            operands.len()
        );
        let operand = operands[operands.len() - 1].dtype;
        ensure!(func.accepts(operand), "`{name}` is not defined on {operand}");
        let mut shape = Vec::new();
        for (position, x) in operands.iter().enumerate() {
            let wanted = if func == Func::Select && position == 0 { DType::Bool } else { operand };
            ensure!(x.dtype == wanted, "`{name}` needs {wanted} here, but was given {}", x.dtype);
            shape = self.broadcast_shapes(&shape, &x.shape)?;
        }
        self.check_shape(&shape)?;
        let dtype = func.result_type(operand);
        if shape.iter().any(Dim::is_zero) {
            return Ok(self.empty(dtype, shape));
        }
        if let Some(same) = self.unchanged_operand(func, operands) {
            return self.broadcast(same, &shape);
        }

        let mut space = self.graph.space(&shape);
        let sources = operands.iter().map(|x| self.source_of(&mut space, x, shape.len()));
        let sources: Vec<Traced> = sources.collect();
        let all = axes(shape.len());
        let ranges = self.as_ranges(operand, &sources).unwrap_or_default();
        if let Some(truth) = decide(&space, func, &ranges) {
            return self.full(dtype, truth.into(), &shape);
        }
        if let Some(index) = combine(func, &ranges) {
            let access = space.access(&all, &index);
            return Ok(self.add(Op::Index(access), &[], dtype, shape));
        }
        let digits = working_digits(&space, &all, &sources);
        let accesses: Vec<Access> =
            sources.iter().map(|source| space.access(&digits, &source.index)).collect();
        let (working, result) = (vec![space.size(&digits)], space.access(&all, &space.position(&digits)));
        let args =
            sources.iter().zip(accesses).zip(operands).map(|((source, access), x)| match source.node {
                Some(node) => self.view(node, access, working.clone()).id,
                None => self.add(Op::Index(access), &[], x.dtype, working.clone()).id,
            });
        let args: Vec<NodeId> = args.collect();
        let mapped = self.add(Op::Map(func), &args, dtype, working);
        Ok(self.view(mapped.id, result, shape))
    }

    pub fn unary(&mut self, func: Func, x: &Value) -> Result<Value> {
        self.map(func, &[x])
    }

    pub fn binary(&mut self, func: Func, a: &Value, b: &Value) -> Result<Value> {
        self.map(func, &[a, b])
    }

    /// `func(x, number)`, with the number in the type of `x`.
    pub fn with_scalar(&mut self, func: Func, x: &Value, number: f64) -> Result<Value> {
        let number = self.scalar(x.dtype, number);
        self.map(func, &[x, &number])
    }

    pub fn select(&mut self, condition: &Value, if_true: &Value, if_false: &Value) -> Result<Value> {
        self.map(Func::Select, &[condition, if_true, if_false])
    }

    pub fn cast(&mut self, x: &Value, to: DType) -> Result<Value> {
        self.map(Func::Cast(to), &[x])
    }

    /// The operand that the result equals for every value, NaN and infinities included.
    fn unchanged_operand<'v>(&self, func: Func, operands: &[&'v Value]) -> Option<&'v Value> {
        let is = |position: usize, number: f64| {
            self.uniform(operands[position].id).is_some_and(|x| x.to_f64() == number)
        };
        let logical = operands[0].dtype == DType::Bool;
        let either = |number: f64| [1, 0].into_iter().position(|other| is(other, number));
        let position = match func {
            Func::Cast(to) if to == operands[0].dtype => 0,
            Func::Select => usize::from(self.uniform(operands[0].id)?.to_i64() == 0) + 1,
            Func::Mul => either(1.0)?,
            Func::And if logical => either(1.0)?,
            Func::Or if logical => either(0.0)?,
            Func::Div | Func::Pow if is(1, 1.0) => 0,
            _ => return None,
        };
        Some(operands[position])
    }

    fn source_of(&self, space: &mut Space, x: &Value, rank: usize) -> Traced {
        let (node, index) = self.graph.look_through(space, x.id, broadcast_index(x, rank));
        match &self.graph[node].op {
            Op::Index(access) if let Some((index, _)) = space.pull(&index, access) => {
                Traced { node: None, index }
            }
            _ => Traced { node: Some(node), index },
        }
    }

    /// The operands as affine functions, if they are all ranges or numbers, and not only numbers.
    fn as_ranges(&self, operand: DType, sources: &[Traced]) -> Option<Vec<Affine>> {
        let affine = |source: &Traced| match source.node {
            Some(node) => Some(Affine::constant(self.uniform(node)?.to_i64())),
            None => Some(source.index.clone()),
        };
        (operand == DType::I64 && sources.iter().any(|source| source.node.is_none())).then_some(())?;
        sources.iter().map(|source| affine(source).filter(|index| index.dims().all(is_moderate))).collect()
    }
}

/// The result as one affine function, if it is a sum or a multiple of ranges.
fn combine(func: Func, ranges: &[Affine]) -> Option<Affine> {
    match (func, ranges) {
        (Func::Neg, [a]) => Some(a * -1),
        (Func::Add, [a, b]) => Some(a.clone() + b),
        (Func::Sub, [a, b]) => Some(a.clone() - b),
        (Func::Mul, [a, b]) if b.is_constant() => Some(a * &b.offset),
        (Func::Mul, [a, b]) if a.is_constant() => Some(b * &a.offset),
        _ => None,
    }
}

/// The result of comparing ranges, if it is provably the same everywhere.
fn decide(space: &Space, func: Func, ranges: &[Affine]) -> Option<bool> {
    let (Func::Lt | Func::Le, [a, b]) = (func, ranges) else { return None };
    let (least, greatest) = space.range(&(b.clone() - a - &Affine::constant(i64::from(func == Func::Lt))))?;
    let holds = space.facts().proves_non_negative(&least);
    (holds || space.facts().proves_less(&greatest, &Dim::ZERO)).then_some(holds)
}

/// An operand seen through its views: a node read at an index, or with no node the index itself.
struct Traced {
    node: Option<NodeId>,
    index: Affine,
}

/// The digits to compute over: only those that some operand varies along, and in the memory order of the first
/// operand that varies along them all.
fn working_digits(space: &Space, all: &[Axis], sources: &[Traced]) -> Vec<Axis> {
    let orders: Vec<Vec<Axis>> = sources.iter().map(|source| space.by_stride(&source.index)).collect();
    let mut digits = space.leaves(all);
    digits.retain(|digit| orders.iter().any(|order| order.contains(digit)));
    let stored = sources.iter().zip(orders).filter(|(source, _)| source.node.is_some());
    stored.map(|(_, order)| order).find(|order| order.len() == digits.len()).unwrap_or(digits)
}

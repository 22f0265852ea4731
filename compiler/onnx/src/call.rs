//! What a lowering sees: one node's inputs and attributes, and the builder.

use std::ops::{Deref, DerefMut};

use einfuse_core::{Affine, DType, Dim, Scalar};
use einfuse_ir::{Builder, Error, Result, Value, ensure};

use crate::attribute::Attributes;
use crate::emit::{Counted, Item, Scope};
use crate::expr::Expr;
use crate::graph::{Node, OnnxGraph};
use crate::ops::Operator;

/// One use of an operator. It dereferences to the builder.
pub(crate) struct Call<'a, 'r> {
    builder: &'a mut Builder<'r>,
    scope: &'a Scope<'a>,
    node: &'a Node,
    pub items: &'a [Item],
    pub attrs: &'a Attributes,
    pub opset: i64,
}

impl<'r> Deref for Call<'_, 'r> {
    type Target = Builder<'r>;
    fn deref(&self) -> &Builder<'r> {
        self.builder
    }
}

impl<'r> DerefMut for Call<'_, 'r> {
    fn deref_mut(&mut self) -> &mut Builder<'r> {
        self.builder
    }
}

/// These methods describe the node that is being imported.
impl<'a, 'r> Call<'a, 'r> {
    pub fn new(
        builder: &'a mut Builder<'r>,
        scope: &'a Scope<'a>,
        node: &'a Node,
        items: &'a [Item],
        attrs: &'a Attributes,
    ) -> Self {
        Self { builder, scope, node, items, attrs, opset: node.opset }
    }

    pub fn optional(&self, position: usize) -> Result<Option<&'a Value>> {
        match self.items.get(position) {
            None | Some(Item::Absent) => Ok(None),
            Some(item) => item.tensor().map(Some),
        }
    }

    pub fn input(&self, position: usize) -> Result<&'a Value> {
        self.optional(position)?.ok_or_else(|| Error::Invalid(format!("input {position} is missing")))
    }

    /// As [`optional`](Self::optional), for an input that may also hold 4-bit integers, which are given as bytes.
    pub fn optional_codes(&self, position: usize) -> Result<Option<&'a Value>> {
        match self.items.get(position) {
            Some(Item::Nibbles(codes)) => Ok(Some(codes)),
            _ => self.optional(position),
        }
    }

    pub fn codes(&self, position: usize) -> Result<&'a Value> {
        self.optional_codes(position)?.map_or_else(|| self.input(position), Ok)
    }

    pub fn has_four_bits(&self, position: usize) -> bool {
        matches!(self.items.get(position), Some(Item::Nibbles(_)))
    }

    /// The first `N` inputs.
    pub fn inputs<const N: usize>(&self) -> Result<[&'a Value; N]> {
        let mut inputs = [self.input(0)?; N];
        for (position, input) in inputs.iter_mut().enumerate().skip(1) {
            *input = self.input(position)?;
        }
        Ok(inputs)
    }

    pub fn all_inputs(&self) -> Result<Vec<Value>> {
        (0..self.items.len()).map(|position| self.input(position).cloned()).collect()
    }

    pub fn output_count(&self) -> usize {
        self.node.outputs.len()
    }

    pub fn names_output(&self, position: usize) -> bool {
        self.node.outputs.get(position).is_some_and(Option::is_some)
    }

    /// Whether the node names this output, or a later one.
    pub fn wants(&self, position: usize) -> bool {
        self.node.outputs.iter().skip(position).any(Option::is_some)
    }

    /// A stream of random numbers that no other node uses.
    pub fn new_stream(&self) -> u64 {
        self.scope.new_stream()
    }

    /// Counts tensors that are handled besides the node's own inputs.
    pub fn count_operands(&self, count: usize) -> Result<()> {
        self.scope.count_operands(count)
    }

    /// The result of another operator on `x`, as a part of this node.
    pub fn apply(&mut self, operator: &Operator, x: Value, attrs: &Attributes) -> Result<Value> {
        let items = [Item::Tensor(x)];
        let results = operator.lower(&mut Call::new(self.builder, self.scope, self.node, &items, attrs))?;
        results[0].tensor().cloned()
    }

    pub fn subgraph(&mut self, graph: &OnnxGraph, inputs: Vec<Item>) -> Result<Vec<Item>> {
        self.round(graph, inputs, 1)
    }

    /// One of so many rounds of a loop that is unrolled.
    pub fn round(&mut self, body: &OnnxGraph, inputs: Vec<Item>, rounds: i64) -> Result<Vec<Item>> {
        self.scope.subgraph(self.builder, body, inputs, rounds)
    }

    /// How many times the loops around the node are unrolled.
    pub fn copies(&self) -> i64 {
        self.scope.copies
    }
}

/// Inputs that decide the graph's structure.
impl Call<'_, '_> {
    /// A list of lengths that are not multiplied together. It was an attribute in early opsets, and is an input in later ones.
    pub fn lengths_from(&mut self, position: usize, attribute: &str) -> Result<Option<Vec<Dim>>> {
        match self.optional(position)? {
            Some(input) => self.known_offsets(input).map(Some),
            None => Ok(self.attrs.ints(attribute)?.map(|ints| ints.into_iter().map(Dim::new).collect())),
        }
    }

    /// As [`lengths_from`](Self::lengths_from), for integers that cannot be symbolic.
    pub fn ints_from(&mut self, position: usize, attribute: &str) -> Result<Option<Vec<i64>>> {
        self.lengths_from(position, attribute)?.map(|lengths| self.pin_all(&lengths)).transpose()
    }

    pub fn pin_all(&mut self, lengths: &[Dim]) -> Result<Vec<i64>> {
        lengths.iter().map(|length| self.pin(length)).collect()
    }

    pub fn known_length(&mut self, value: &Value) -> Result<Dim> {
        let single = self.single(value)?;
        Ok(self.known_lengths(&single)?.remove(0))
    }

    /// A count that may depend on data, as a length. The stage may end here, and then the `kept` values are stored.
    /// The next stage lowers the node again, so a node may ask only once.
    pub fn length_from_data<const N: usize>(
        &mut self,
        count: &Value,
        kept: [Value; N],
    ) -> Result<(Dim, [Value; N])> {
        let count = self.single(count)?;
        let asked = Counted { count: self.cast(&count, DType::I64)?, kept: kept.into() };
        let Counted { count, kept } = self.scope.count(self.builder, asked)?;
        Ok((self.known_length(&count)?, std::array::from_fn(|position| kept[position].clone())))
    }

    pub fn known_int(&mut self, value: &Value) -> Result<i64> {
        let length = self.known_length(value)?;
        self.pin(&length)
    }

    pub fn known_scalar(&mut self, value: &Value) -> Result<Scalar> {
        let single = self.single(value)?;
        Ok(self.known_tensor(&single)?.get(0))
    }

    pub fn known_floats(&mut self, value: &Value) -> Result<Vec<f64>> {
        Ok(self.known_tensor(value)?.scalars().map(Scalar::to_f64).collect())
    }
}

/// Steps that many lowerings share.
impl Call<'_, '_> {
    pub fn eval(&mut self, expr: Expr) -> Result<Value> {
        expr.lower(self.builder)
    }

    /// Evaluates, and converts the result.
    pub fn eval_as(&mut self, dtype: DType, expr: Expr) -> Result<Value> {
        self.eval(expr.cast(dtype))
    }

    /// `x` in the type that arithmetic on it is done in.
    pub fn widen(&mut self, x: &Value) -> Result<Value> {
        self.cast(x, x.dtype.computed())
    }

    /// A tensor of one element, with rank 0.
    pub fn single(&mut self, x: &Value) -> Result<Value> {
        let is_single = self.equate(&x.size(), &Dim::ONE)?;
        ensure!(
            is_single,
            "one value is needed, but a tensor of shape {:?} is given",
            self.sizes_of(&x.shape)
        );
        self.reshape(x, &[])
    }

    /// The coordinates `0..extent` on `axis` of a tensor of rank `rank`, shaped to broadcast against it.
    pub fn positions(&mut self, extent: &Dim, axis: usize, rank: usize) -> Result<Value> {
        self.index(&along(extent, axis, rank), &Affine::axis(0))
    }

    /// A vector with a value for each position on `axis` of `like`, or just one, shaped to broadcast against it.
    pub fn spread(&mut self, vector: &Value, axis: usize, like: &Value) -> Result<Value> {
        let size = vector.size();
        if !size.is_one() {
            ensure!(axis < like.rank(), "a tensor of rank {} has no axis {axis}", like.rank());
            let (given, needed) = (self.size_of(&size), self.size_of(&like.shape[axis]));
            let fits = self.equate(&size, &like.shape[axis])?;
            ensure!(fits, "{given} values are given for axis {axis}, which has length {needed}");
        }
        let shape = if size.is_one() { Vec::new() } else { along(&size, axis, like.rank()) };
        self.reshape(vector, &shape)
    }

    pub fn unsqueeze(&mut self, x: &Value, axis: usize) -> Result<Value> {
        let mut shape = x.shape.clone();
        shape.insert(axis, Dim::ONE);
        self.reshape(x, &shape)
    }

    /// Removes axes of length 1.
    pub fn squeeze(&mut self, x: &Value, axes: &[usize]) -> Result<Value> {
        let kept = (0..x.rank()).filter(|axis| !axes.contains(axis));
        self.reshape(x, &kept.map(|axis| x.shape[axis].clone()).collect::<Vec<_>>())
    }

    /// The slice at one position of an axis, without that axis.
    pub fn pick(&mut self, x: &Value, axis: usize, position: impl Into<Dim>) -> Result<Value> {
        let slice = self.slice(x, axis, &position.into(), &Dim::ONE, 1)?;
        self.squeeze(&slice, &[axis])
    }

    pub fn flip(&mut self, x: &Value, axis: usize) -> Result<Value> {
        self.slice(x, axis, &(&x.shape[axis] - 1), &x.shape[axis], -1)
    }

    /// Joins tensors along a new axis.
    pub fn stack(&mut self, pieces: &[Value], axis: usize) -> Result<Value> {
        ensure!(
            pieces.iter().all(|piece| axis <= piece.rank()),
            "tensors of different ranks cannot be stacked"
        );
        let pieces: Vec<Value> =
            pieces.iter().map(|piece| self.unsqueeze(piece, axis)).collect::<Result<_>>()?;
        self.concat(&pieces, axis)
    }

    /// Repeats each element along an axis, so that `a b` becomes `a a b b`.
    pub fn repeat(&mut self, x: &Value, axis: usize, times: &Dim) -> Result<Value> {
        let spaced = self.unsqueeze(x, axis + 1)?;
        let mut shape = spaced.shape.clone();
        shape[axis + 1] = times.clone();
        let copies = self.broadcast(&spaced, &shape)?;
        self.merge(&copies, axis)
    }

    /// Splits an axis in two, of which the outer has length `outer`.
    pub fn unflatten(&mut self, x: &Value, axis: usize, outer: &Dim) -> Result<Value> {
        let inner = self.divide(&x.shape[axis], outer)?;
        self.reshape(x, &[&x.shape[..axis], &[outer.clone(), inner], &x.shape[axis + 1..]].concat())
    }

    /// Joins `axis` and the next one.
    pub fn merge(&mut self, x: &Value, axis: usize) -> Result<Value> {
        let joined = &x.shape[axis] * &x.shape[axis + 1];
        self.reshape(x, &[&x.shape[..axis], &[joined], &x.shape[axis + 2..]].concat())
    }

    /// A quotient that must be whole.
    pub fn divide(&mut self, length: &Dim, parts: &Dim) -> Result<Dim> {
        let quotient = self.div_floor(length, parts)?;
        let is_whole = self.equate(&(&quotient * parts), length)?;
        ensure!(
            is_whole,
            "a length of {} is not a multiple of {}",
            self.size_of(length),
            self.size_of(parts)
        );
        Ok(quotient)
    }

    pub fn div_ceil(&mut self, length: &Dim, divisor: i64) -> Result<Dim> {
        Ok(self.div_floor(&(length - 1), &Dim::new(divisor))? + 1)
    }

    /// Requires a tensor to have a shape.
    pub fn expect_shape(&mut self, what: &str, x: &Value, shape: &[Dim]) -> Result<()> {
        let mut fits = x.rank() == shape.len();
        for (found, needed) in x.shape.iter().zip(shape) {
            fits = fits && self.equate(found, needed)?;
        }
        ensure!(
            fits,
            "{what} must have the shape {:?}, not {:?}",
            self.sizes_of(shape),
            self.sizes_of(&x.shape)
        );
        Ok(())
    }

    /// Requires that `x` can be broadcast to `shape`, so that using it does not widen a result.
    pub fn expect_broadcast(&mut self, what: &str, x: &Value, shape: &[Dim]) -> Result<()> {
        let joint = self.broadcast_shapes(shape, &x.shape)?;
        let (from, to) = (self.sizes_of(&x.shape), self.sizes_of(shape));
        ensure!(joint == shape, "{what} has the shape {from:?}, which does not broadcast to {to:?}");
        Ok(())
    }
}

/// The shape of a vector that lies along `axis` of a tensor of rank `rank`, without the axes before it.
fn along(extent: &Dim, axis: usize, rank: usize) -> Vec<Dim> {
    let mut shape = vec![Dim::ONE; rank - axis];
    shape[0] = extent.clone();
    shape
}

/// An axis that may count from the end.
pub(crate) fn axis(axis: i64, rank: usize) -> Result<usize> {
    let signed = rank as i64;
    ensure!((-signed..signed).contains(&axis), "axis {axis} does not exist in a tensor of rank {rank}");
    Ok(axis.rem_euclid(signed) as usize)
}

/// Distinct axes that may count from the end.
pub(crate) fn axes(given: &[i64], rank: usize) -> Result<Vec<usize>> {
    einfuse_ir::limits::RANK.check(rank)?;
    let mut axes = Vec::new();
    for &signed in given {
        let axis = axis(signed, rank)?;
        ensure!(!axes.contains(&axis), "axis {axis} is named twice");
        axes.push(axis);
    }
    Ok(axes)
}

/// The extents of a tensor that must have rank `N`.
pub(crate) fn extents<'v, const N: usize>(what: &str, x: &'v Value) -> Result<&'v [Dim; N]> {
    let extents = x.shape[..].try_into();
    extents.map_err(|_| Error::Invalid(format!("{what} must have rank {N}, not {}", x.rank())))
}

pub(crate) fn expect_rank_from(what: &str, x: &Value, least: usize) -> Result<()> {
    ensure!(x.rank() >= least, "{what} must have rank {least} or more, not {}", x.rank());
    Ok(())
}

/// Coordinates that read each axis at the result's axis of the same number.
pub(crate) fn identity(rank: usize) -> Vec<Affine> {
    (0..rank).map(Affine::axis).collect()
}

//! Rearrangements.

use einfuse_core::{Affine, Axis, Bound, Dim, Scalar};

use super::{Builder, Value};
use crate::{Access, Error, NodeId, Op, Result, ensure};

/// Padding is not merged into a view that has this many bounds, or a chain of pads would pile them up.
const MOST_BOUNDS: usize = 16;

impl Builder<'_> {
    pub fn reshape(&mut self, x: &Value, shape: &[Dim]) -> Result<Value> {
        self.check_shape(shape)?;
        let fits = self.equate(&x.size(), &shape.iter().product())?;
        ensure!(
            fits,
            "a tensor of shape {:?} cannot be reshaped to {:?}",
            self.sizes_of(&x.shape),
            self.sizes_of(shape)
        );
        Ok(Value { shape: shape.to_vec(), ..*x })
    }

    /// Axis `n` of the result is axis `order[n]` of `x`.
    pub fn transpose(&mut self, x: &Value, order: &[usize]) -> Result<Value> {
        self.check_room()?;
        let is_permutation = order.len() == x.rank() && (0..x.rank()).all(|axis| order.contains(&axis));
        ensure!(is_permutation, "{order:?} is not an order of {} axes", x.rank());
        let shape: Vec<Dim> = order.iter().map(|&axis| x.shape[axis].clone()).collect();
        let index = x.position().renumber(|axis| order.iter().position(|&other| other == axis));
        Ok(self.rearrange(x.id, shape, &index))
    }

    /// Broadcasts `x` to exactly `shape`.
    pub fn broadcast(&mut self, x: &Value, shape: &[Dim]) -> Result<Value> {
        self.check_shape(shape)?;
        let fits = self.broadcast_shapes(&x.shape, shape)? == shape;
        ensure!(
            fits,
            "the shape {:?} cannot be broadcast to {:?}",
            self.sizes_of(&x.shape),
            self.sizes_of(shape)
        );
        Ok(self.rearrange(x.id, shape.to_vec(), &broadcast_index(x, shape.len())))
    }

    /// `count` elements along an axis, from `start` in steps of `step`. All must exist.
    pub fn slice(&mut self, x: &Value, axis: usize, start: &Dim, count: &Dim, step: i64) -> Result<Value> {
        x.check_axis(axis)?;
        let (mut shape, mut coordinates) = (x.shape.clone(), identity(x.rank()));
        shape[axis] = count.clone();
        coordinates[axis] = Affine::new(start, [(axis, Dim::new(step))]);
        self.reindex(x, &shape, &coordinates, None)
    }

    /// Adds `(before, after)` elements of `fill` to each axis. A negative amount crops.
    pub fn pad(&mut self, x: &Value, amounts: &[(Dim, Dim)], fill: Scalar) -> Result<Value> {
        ensure!(
            amounts.len() == x.rank(),
            "{} axes are padded in a tensor of rank {}",
            amounts.len(),
            x.rank()
        );
        let shape: Vec<Dim> =
            x.shape.iter().zip(amounts).map(|(n, (before, after))| n + before + after).collect();
        let coordinates =
            amounts.iter().enumerate().map(|(axis, (before, _))| Affine::new(-before, [(axis, Dim::ONE)]));
        self.reindex(x, &shape, &coordinates.collect::<Vec<_>>(), Some(fill))
    }

    /// The general view: `result[i] = x[coordinates(i)]`, with one function of the result's axes for each axis
    /// of `x`. Reads outside `x` give `fill`, and without one they are an error.
    pub fn reindex(
        &mut self,
        x: &Value,
        shape: &[Dim],
        coordinates: &[Affine],
        fill: Option<Scalar>,
    ) -> Result<Value> {
        ensure!(
            coordinates.len() == x.rank(),
            "{} subscripts on a tensor of rank {}",
            coordinates.len(),
            x.rank()
        );
        self.check_shape(shape)?;
        if shape.iter().any(Dim::is_zero) {
            return Ok(self.empty(x.dtype, shape.to_vec()));
        }
        let mut bounds = Vec::new();
        for (axis, (coordinate, limit)) in coordinates.iter().zip(&x.shape).enumerate() {
            if fill.is_none() {
                let (least, greatest) = self.range(shape, coordinate);
                if !(self.is_at_most(&Dim::ZERO, &least) && self.is_less(&greatest, limit)) {
                    let [least, greatest, limit] = [&least, &greatest, limit].map(|dim| self.size_of(dim));
                    let message =
                        format!("axis {axis} has length {limit}, but is read from {least} to {greatest}");
                    return Err(Error::Invalid(message));
                }
            } else if !self.graph.space(shape).proves_within(coordinate, limit) {
                bounds.push(Bound { coordinate: coordinate.clone(), limit: limit.clone() });
            }
        }
        let at = |index: &Affine| index.substitute(|axis| coordinates[axis].clone());
        let Some(fill) = fill.filter(|_| !bounds.is_empty()) else {
            return Ok(self.rearrange(x.id, shape.to_vec(), &at(&x.position())));
        };
        if x.is_empty() {
            return self.full(x.dtype, fill, shape);
        }
        // An index that may be out of range cannot be pulled through a view later, so do it now, axis by axis.
        let (base, strided) = self.strided_or_copied(x, Some(fill))?;
        bounds.extend(strided.bounds.iter().map(|bound| bound.map(at)));
        let index = at(&strided.index);
        // Each axis is checked by itself too, since two saturated offsets could cancel.
        let parts = strided.index.terms().iter().map(|(axis, stride)| &coordinates[*axis] * stride);
        for affine in parts.chain(bounds.iter().map(|bound| bound.coordinate.clone())).chain([index.clone()])
        {
            self.check_reach(shape, &affine)?;
        }
        let access = self.graph.space(shape).padded_access(&axes(shape.len()), &index, bounds, fill);
        Ok(self.view(base, access, shape.to_vec()))
    }

    /// The least and greatest values of a function of a shape's axes, guarding the signs of its strides.
    pub(super) fn range(&mut self, shape: &[Dim], affine: &Affine) -> (Dim, Dim) {
        let (mut least, mut greatest) = (affine.offset.clone(), affine.offset.clone());
        for (axis, stride) in affine.terms() {
            let end = if self.is_at_most(&Dim::ZERO, stride) { &mut greatest } else { &mut least };
            *end = &*end + stride * (&shape[*axis] - 1);
        }
        (least, greatest)
    }

    pub(super) fn rearrange(&mut self, source: NodeId, shape: Vec<Dim>, index: &Affine) -> Value {
        let access = self.graph.space(&shape).access(&axes(shape.len()), index);
        self.view(source, access, shape)
    }

    /// `x` as a view of another node with one stride for each of its axes. It may be padded only with `fill`.
    pub(super) fn strided(&self, x: &Value, fill: Option<Scalar>) -> (NodeId, Access) {
        let mut found = (x.id, Access::new(x.shape.clone(), x.position()));
        while let Op::View(access) = &self.graph[found.0].op
            && !found.1.is_padded()
            && (!access.is_padded() || (Some(access.fill) == fill && access.bounds.len() < MOST_BOUNDS))
            && let Some((index, bounds)) = self.graph.space(&x.shape).pull(&found.1.index, access)
            && bounds
                .iter()
                .map(|bound| &bound.coordinate)
                .chain([&index])
                .flat_map(Affine::axes)
                .all(|a| a < x.rank())
        {
            found = (
                self.graph[found.0].args[0],
                Access { extents: x.shape.clone(), index, bounds, fill: access.fill },
            );
        }
        found
    }

    /// As [`strided`](Self::strided). A view with no such strides has to be copied, and its copy keeps its order
    /// in memory.
    pub(super) fn strided_or_copied(&mut self, x: &Value, fill: Option<Scalar>) -> Result<(NodeId, Access)> {
        let (base, access) = self.strided(x, fill);
        if base != x.id || !matches!(&self.graph[base].op, Op::View(view) if !view.is_padded()) {
            return Ok((base, access));
        }
        let order = self.memory_order(x);
        let position = Affine::row_major(order.iter().map(|&axis| (axis, &x.shape[axis])));
        Ok((self.transpose(x, &order)?.id, Access::new(x.shape.clone(), position)))
    }

    /// The axes of `x` in the order that it lies in memory, outermost first.
    ///
    /// Results follow it, so that a transposed or channels-last layout is kept rather than converted.
    pub(super) fn memory_order(&self, x: &Value) -> Vec<Axis> {
        let fill = if let Op::View(access) = &self.graph[x.id].op { Some(access.fill) } else { None };
        let (base, Access { index, bounds, .. }) = self.strided(x, fill);
        let mut space = self.graph.space(&x.shape);
        let index =
            if bounds.is_empty() { self.graph.look_through(&mut space, base, index).1 } else { index };
        // An axis of several digits, as in an upsampled image, goes where its outermost digit does.
        let mut by_stride = Vec::new();
        for digit in space.by_stride(&index) {
            let axis = (0..x.rank()).find(|&axis| space.leaves(&[axis]).contains(&digit));
            by_stride.extend(axis.filter(|axis| !by_stride.contains(axis)));
        }
        // An axis without a stride says nothing about the order, so it keeps its place.
        let mut moved = by_stride.iter().copied();
        (0..x.rank())
            .filter_map(|axis| if by_stride.contains(&axis) { moved.next() } else { Some(axis) })
            .collect()
    }

    /// Undoes a transpose by `order`.
    pub(super) fn untranspose(&mut self, x: &Value, order: &[Axis]) -> Result<Value> {
        let mut inverse = axes(order.len());
        inverse.sort_by_key(|&position| order[position]);
        self.transpose(x, &inverse)
    }
}

pub(super) fn axes(rank: usize) -> Vec<Axis> {
    (0..rank).collect()
}

fn identity(rank: usize) -> Vec<Affine> {
    (0..rank).map(Affine::axis).collect()
}

/// Where `x` is read when it is broadcast to a shape of this rank.
pub(super) fn broadcast_index(x: &Value, rank: usize) -> Affine {
    x.position().renumber(|axis| (!x.shape[axis].is_one()).then_some(axis + rank - x.rank()))
}

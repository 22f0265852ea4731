//! Joining tensors, and reading or writing them at positions that are data.

use einfuse_core::{Affine, DType, Dim, Reduction};

use super::views::{axes, broadcast_index};
use super::{Builder, Value};
use crate::{Access, Addressing, Error, NodeId, Op, Result, Space, ensure};

/// Where one axis of a table is addressed, at each element of a result.
#[derive(Clone, Debug)]
pub enum Coordinate {
    /// A function of the result's axes.
    Affine(Affine),
    /// An integer tensor that broadcasts to the result's shape. A negative position counts from the end.
    Lookup(Value),
}

impl Builder<'_> {
    pub fn concat(&mut self, pieces: &[Value], axis: usize) -> Result<Value> {
        let first = pieces.first().ok_or_else(|| Error::Invalid("there is nothing to concatenate".into()))?;
        first.check_axis(axis)?;
        for piece in pieces {
            ensure!(
                piece.dtype == first.dtype,
                "{} cannot be concatenated with {}",
                first.dtype,
                piece.dtype
            );
            let mut fits = piece.rank() == first.rank();
            for other in (0..first.rank()).filter(|&other| other != axis) {
                fits = fits && self.equate(&first.shape[other], &piece.shape[other])?;
            }
            let (a, b) = (self.sizes_of(&first.shape), self.sizes_of(&piece.shape));
            ensure!(fits, "the shapes {a:?} and {b:?} cannot be concatenated along axis {axis}");
        }
        let mut shape = first.shape.clone();
        shape[axis] = pieces.iter().map(|piece| &piece.shape[axis]).sum();
        self.check_shape(&shape)?;
        let pieces: Vec<&Value> = pieces.iter().filter(|piece| !piece.is_empty()).collect();
        let Some(largest) = pieces.iter().rev().max_by_key(|piece| piece.size().generous()) else {
            return Ok(self.empty(first.dtype, shape));
        };
        if pieces.len() == 1 {
            return Ok((*largest).clone());
        }
        if let Some(range) = self.joined_range(&pieces, largest, axis, &shape) {
            return Ok(range);
        }
        let order = self.memory_order(largest);
        let args = pieces.iter().map(|piece| Ok(self.transpose(piece, &order)?.id));
        let args: Vec<NodeId> = args.collect::<Result<_>>()?;
        let rows = order.iter().take_while(|&&other| other != axis).map(|&other| &shape[other]).product();
        let joined =
            self.add(Op::Concat(rows), &args, first.dtype, order.iter().map(|&a| shape[a].clone()).collect());
        self.untranspose(&joined, &order)
    }

    /// NumPy's `take`: the axes of `positions` replace `axis` of the table.
    pub fn take(&mut self, table: &Value, axis: usize, positions: &Value) -> Result<Value> {
        table.check_axis(axis)?;
        let after = &table.shape[axis + 1..];
        let shape = [&table.shape[..axis], &positions.shape, after].concat();
        let aligned =
            self.reshape(positions, &[positions.shape.clone(), vec![Dim::ONE; after.len()]].concat())?;
        let coordinates = (0..table.rank()).map(|other| match other.cmp(&axis) {
            std::cmp::Ordering::Less => Coordinate::Affine(Affine::axis(other)),
            std::cmp::Ordering::Equal => Coordinate::Lookup(aligned.clone()),
            std::cmp::Ordering::Greater => Coordinate::Affine(Affine::axis(other + positions.rank() - 1)),
        });
        self.gather(table, &shape, &coordinates.collect::<Vec<_>>())
    }

    /// As [`take`](Self::take) with a vector of positions for each of some axes, for resampling: the result keeps the
    /// order that `x` has in memory.
    pub fn resample(&mut self, x: &Value, positions: &[(usize, Value)]) -> Result<Value> {
        positions.iter().try_for_each(|(axis, _)| x.check_axis(*axis))?;
        let order = self.memory_order(x);
        let stored = self.transpose(x, &order)?;
        let (mut shape, mut coordinates) = (stored.shape.clone(), Vec::new());
        for (place, axis) in order.iter().enumerate() {
            let Some((_, vector)) = positions.iter().find(|entry| entry.0 == *axis) else {
                coordinates.push(Coordinate::Affine(Affine::axis(place)));
                continue;
            };
            ensure!(vector.rank() == 1, "positions must be a vector, not of rank {}", vector.rank());
            shape[place] = vector.size();
            let aligned = [vector.shape.clone(), vec![Dim::ONE; x.rank() - place - 1]].concat();
            coordinates.push(Coordinate::Lookup(self.reshape(vector, &aligned)?));
        }
        let taken = self.gather(&stored, &shape, &coordinates)?;
        self.untranspose(&taken, &order)
    }

    /// `result[i] = table[coordinates(i)]`. Positions that form a range are a view, not a lookup.
    pub fn gather(&mut self, table: &Value, shape: &[Dim], coordinates: &[Coordinate]) -> Result<Value> {
        let (base, strided) = self.strided(table, None);
        self.gather_from((base, &strided.index), table, shape, coordinates)
    }

    /// As [`gather`](Self::gather), from a copy of the table with its axes in this order, unless it lies so already.
    /// One lookup then serves a whole run of the last.
    pub fn gather_in_order(
        &mut self,
        table: &Value,
        order: &[usize],
        shape: &[Dim],
        coordinates: &[Coordinate],
    ) -> Result<Value> {
        let copy = self.transpose(table, order)?;
        let strides = Affine::row_major(order.iter().map(|&axis| (axis, &table.shape[axis])));
        self.gather_from((copy.id, &strides), table, shape, coordinates)
    }

    fn gather_from(
        &mut self,
        (base, strides): (NodeId, &Affine),
        table: &Value,
        shape: &[Dim],
        coordinates: &[Coordinate],
    ) -> Result<Value> {
        self.check_shape(shape)?;
        if shape.iter().any(Dim::is_zero) {
            return Ok(self.empty(table.dtype, shape.to_vec()));
        }
        let (addressing, positions) = self.addressing(table, strides, shape, coordinates, true)?;
        if positions.is_empty() {
            return Ok(self.view(base, addressing.base, shape.to_vec()));
        }
        Ok(self.add(Op::Gather(addressing), &[vec![base], positions].concat(), table.dtype, shape.to_vec()))
    }

    /// The table with `table[coordinates(i)]` replaced by, or combined with, `updates[i]`.
    pub fn scatter(
        &mut self,
        table: &Value,
        updates: &Value,
        coordinates: &[Coordinate],
        combine: Option<Reduction>,
    ) -> Result<Value> {
        ensure!(table.dtype == updates.dtype, "{} cannot be scattered into {}", updates.dtype, table.dtype);
        ensure!(
            combine.is_none_or(|op| op.func().accepts(table.dtype)),
            "bool cannot be added or multiplied"
        );
        ensure!(coordinates.iter().any(|c| matches!(c, Coordinate::Lookup(_))), "a scatter needs positions");
        if updates.is_empty() {
            return Ok(table.clone());
        }
        if combine.is_none()
            && let (addressing, positions) =
                self.addressing(table, &table.position(), &updates.shape, coordinates, true)?
            && positions.is_empty()
        {
            if !self.is_in_place(table.id) {
                if let Some(spliced) = self.splice(table, updates, &addressing.base) {
                    return Ok(spliced);
                }
            } else if self.is_one_to_one(&addressing.base) {
                let args = [table.id, updates.id];
                return Ok(self.add(Op::Scatter(addressing, None), &args, table.dtype, table.shape.clone()));
            }
        }
        let (addressing, positions) =
            self.addressing(table, &table.position(), &updates.shape, coordinates, false)?;
        let args = [vec![table.id, updates.id], positions].concat();
        Ok(self.add(Op::Scatter(addressing, combine), &args, table.dtype, table.shape.clone()))
    }

    /// Whether a table comes by views and scatters from an input whose memory an output is to take.
    fn is_in_place(&self, mut table: NodeId) -> bool {
        while !self.request.in_place.is_empty()
            && matches!(self.graph[table].op, Op::View(_) | Op::Scatter(..))
        {
            table = self.graph[table].args[0];
        }
        self.request.in_place.iter().any(|pair| self.graph[table].op == Op::Input(pair.0))
    }

    /// Whether each digit provably steps past all that the finer ones reach, so that no address is met twice.
    fn is_one_to_one(&self, to: &Access) -> bool {
        let mut reach = Dim::ZERO;
        !to.broadcasts()
            && self.graph.space(&to.extents).by_stride(&to.index).into_iter().rev().all(|digit| {
                let stride = to.index.stride(digit);
                let is_past = self.graph.facts.proves_less(&reach, &stride);
                reach = &reach + stride * (&to.extents[digit] - 1);
                is_past
            })
    }

    /// An assignment to the same run of each row of the table, as a concatenation, which rules can see through.
    fn splice(&mut self, table: &Value, updates: &Value, to: &Access) -> Option<Value> {
        let (rows, pitch) = match &to.extents[..] {
            [rows, ..] if !to.index.stride(0).is_one() => (rows.clone(), to.index.stride(0)),
            _ => (Dim::ONE, table.size()),
        };
        let (start, width) = (to.index.offset.clone(), updates.size().div_exact(&rows)?);
        let facts = self.graph.facts.clone();
        let mut space = Space::new(&facts);
        let mut run = |start: &Dim, width: &Dim| {
            let digits = space.add_all(&[rows.clone(), width.clone()]);
            space.access(&digits, &Affine::new(start, [(digits[0], pitch.clone()), (digits[1], Dim::ONE)]))
        };
        (&rows * &pitch == table.size() && run(&start, &width) == *to).then_some(())?;

        let end = &start + &width;
        let mut pieces = Vec::new();
        for (start, width) in [(Dim::ZERO, start), (end.clone(), &pitch - end)] {
            (width.is_zero() || facts.proves_less(&Dim::ZERO, &width)).then_some(())?;
            pieces.push((!width.is_zero()).then(|| self.graph.view(table.id, run(&start, &width))));
        }
        let args: Vec<NodeId> = [pieces[0], Some(updates.id), pieces[1]].into_iter().flatten().collect();
        Some(match args[..] {
            [id] => self.folded(id, table.shape.clone()),
            _ => self.add(Op::Concat(rows), &args, table.dtype, table.shape.clone()),
        })
    }

    fn addressing(
        &mut self,
        table: &Value,
        strides: &Affine,
        shape: &[Dim],
        coordinates: &[Coordinate],
        fold_ranges: bool,
    ) -> Result<(Addressing, Vec<NodeId>)> {
        ensure!(
            coordinates.len() == table.rank(),
            "{} subscripts on a tensor of rank {}",
            coordinates.len(),
            table.rank()
        );
        ensure!(
            !table.is_empty(),
            "an empty tensor of shape {:?} cannot be indexed",
            self.sizes_of(&table.shape)
        );
        let facts = self.graph.facts.clone();
        let mut space = Space::new(&facts);
        space.add_all(shape);
        let mut base = Affine::constant(&strides.offset);
        let (mut looked_up, mut positions) = (Vec::new(), Vec::new());
        for (axis, (coordinate, extent)) in coordinates.iter().zip(&table.shape).enumerate() {
            let affine = match coordinate {
                Coordinate::Affine(affine) => {
                    let (least, greatest) = self.range(shape, affine);
                    let within = self.is_at_most(&Dim::ZERO, &least) && self.is_less(&greatest, extent);
                    ensure!(
                        within,
                        "axis {axis} of shape {:?} is indexed past its end",
                        self.sizes_of(&table.shape)
                    );
                    affine.clone()
                }
                Coordinate::Lookup(lookup) => {
                    ensure!(lookup.dtype.is_integer(), "positions must be integers, not {}", lookup.dtype);
                    let wide = self.cast(lookup, DType::I64)?;
                    let spread = self.broadcast(&wide, shape)?;
                    let range = fold_ranges.then(|| self.as_range(&mut space, lookup, shape.len(), extent));
                    let Some(range) = range.flatten() else {
                        looked_up.push((extent.clone(), strides.stride(axis)));
                        positions.push(spread.id);
                        continue;
                    };
                    range
                }
            };
            base.add_scaled(&affine, &strides.stride(axis));
        }
        let base = space.access(&axes(shape.len()), &base);
        Ok((Addressing { base, axes: looked_up }, positions))
    }

    /// Positions as a function of the result's digits, if they are one and lie within `0..extent`.
    fn as_range(
        &mut self,
        space: &mut Space,
        positions: &Value,
        rank: usize,
        extent: &Dim,
    ) -> Option<Affine> {
        let (node, index) = self.graph.look_through(space, positions.id, broadcast_index(positions, rank));
        let mut range = match &self.graph[node].op {
            Op::Scalar(position) => Affine::constant(position.to_i64()),
            Op::Index(access) => space.pull(&index, access)?.0,
            _ => return None,
        };
        if self.size_of(&space.range(&range)?.1) < 0 {
            range.offset = &range.offset + extent;
        }
        let (least, greatest) = space.range(&range)?;
        let within = self.size_of(&least) >= 0 && self.size_of(&greatest) < self.size_of(extent);
        (within && self.is_at_most(&Dim::ZERO, &least) && self.is_less(&greatest, extent)).then_some(range)
    }
}

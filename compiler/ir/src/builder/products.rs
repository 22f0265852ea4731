//! Contractions: general, matrix products, and convolutions.

use std::sync::Arc;

use einfuse_core::{Affine, Axis, Bound, Conv, ConvPass, DType, Dim, Form, Grouped, Scalar, Window};

use super::{Builder, Value};
use crate::{Access, Contraction, Error, GroupedProduct, NodeId, Op, Read, Result, ensure};

/// How a convolution moves along one spatial axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ConvAxis {
    pub stride: i64,
    pub dilation: i64,
    /// Zeros before and after the image. A negative amount crops.
    pub padding: (i64, i64),
}

/// On one spatial axis, the zeros that come before the image and the number of real pixels.
type Margin = (Dim, Dim);

impl Builder<'_> {
    /// Einstein summation of two operands. Each axis has a label; labels missing from `result` are summed. An
    /// axis of length 1 is broadcast, and a label repeated in one operand takes its diagonal.
    pub fn contract(&mut self, operands: [(&Value, &[usize]); 2], result: &[usize]) -> Result<Value> {
        let dtype = product_type(operands[0].0, operands[1].0)?;
        let mut labels = result.to_vec();
        let mut extents = vec![Dim::ONE; labels.len()];
        let mut reads = [Read::default(), Read::default()];
        for ((x, own), read) in operands.into_iter().zip(&mut reads) {
            ensure!(own.len() == x.rank(), "{} labels for a tensor of rank {}", own.len(), x.rank());
            for (axis, label) in own.iter().enumerate() {
                let digit = labels.iter().position(|other| other == label).unwrap_or_else(|| {
                    labels.push(*label);
                    extents.push(Dim::ONE);
                    labels.len() - 1
                });
                let Some(extent) = self.broadcast_extents(&extents[digit], &x.shape[axis])? else {
                    return Err(self.mismatch(operands[0].0, operands[1].0));
                };
                extents[digit] = extent;
                if !x.shape[axis].is_one() {
                    read.index.add_term(digit, x.position().stride(axis));
                }
            }
        }
        let shape = extents[..result.len()].to_vec();
        if extents.iter().any(Dim::is_zero) {
            return self.full(dtype, Scalar::of(dtype, 0.0), &shape);
        }
        self.check_shape(&shape)?;
        let (kept, summed): (Vec<Axis>, Vec<Axis>) =
            (0..extents.len()).partition(|&digit| digit < result.len());
        let [a, b] = &mut reads;
        let digits =
            self.graph.space(&extents).compact([&kept, &summed], &mut [&mut a.index, &mut b.index], true);
        let product =
            Contraction { kept: digits.roles[0].len(), extents: digits.extents, reads, form: Form::Plain };
        Ok(self.add(Op::Contract(Arc::new(product)), &operands.map(|(x, _)| x.id), dtype, shape))
    }

    /// NumPy's `matmul`: leading axes broadcast, and a vector stands for a row or a column.
    pub fn matmul(&mut self, a: &Value, b: &Value) -> Result<Value> {
        const ROW: usize = 0;
        const COLUMN: usize = 1;
        const DEPTH: usize = 2;
        ensure!(a.rank() > 0 && b.rank() > 0, "a matrix product needs operands of rank 1 or more");
        if !self.equate(&a.shape[a.rank() - 1], &b.shape[b.rank().saturating_sub(2)])? {
            return Err(self.mismatch(a, b));
        }
        let batch = |rank: usize| (0..rank.saturating_sub(2)).rev().map(|from_end| DEPTH + 1 + from_end);
        let (row, column) = ((a.rank() > 1).then_some(ROW), (b.rank() > 1).then_some(COLUMN));
        let a_labels: Vec<usize> = batch(a.rank()).chain(row).chain([DEPTH]).collect();
        let b_labels: Vec<usize> = batch(b.rank()).chain([DEPTH]).chain(column).collect();
        let result: Vec<usize> = batch(a.rank().max(b.rank())).chain(row).chain(column).collect();
        self.contract([(a, &a_labels), (b, &b_labels)], &result)
    }

    /// A [`GroupedProduct`] of `a[rows, depth]`. The rows are grouped if it multiplies `b[groups, depth, columns]`, and
    /// the depth if `b[depth, columns]`. `ends[groups]` has the position at which each group ends.
    pub fn grouped_matmul(&mut self, a: &Value, b: &Value, ends: &Value) -> Result<Value> {
        let (dtype, shapes) = (product_type(a, b)?, [a, b, ends].map(|x| self.sizes_of(&x.shape)));
        ensure!(dtype.is_float(), "a grouped product needs floats, but was given {dtype}");
        ensure!(ends.dtype.is_integer(), "the ends of groups must be integers, not {}", ends.dtype);
        let misfit = || {
            let [a, b, ends] = &shapes;
            Error::Invalid(format!(
                "tensors of shapes {a:?} and {b:?} cannot be multiplied in groups whose ends have shape {ends:?}"
            ))
        };
        let ([rows, depth], [own_groups @ .., own_depth, columns], [groups]) =
            (&a.shape[..], &b.shape[..], &ends.shape[..])
        else {
            return Err(misfit());
        };
        let along = match own_groups {
            [] => Grouped::Depth,
            [own] if self.equate(own, groups)? => Grouped::Rows,
            _ => return Err(misfit()),
        };
        if !self.equate(depth, own_depth)? {
            return Err(misfit());
        }
        let extents = [groups, rows, columns, depth].map(Dim::clone);
        let mut product = GroupedProduct { along, extents, reads: Default::default() };
        let shape: Vec<Dim> = product.kept().iter().map(|&digit| product.extents[digit].clone()).collect();
        if product.extents.iter().any(Dim::is_zero) {
            return self.full(dtype, Scalar::of(dtype, 0.0), &shape);
        }
        self.check_shape(&shape)?;
        let ((a, of_a), (b, of_b)) = (self.strided_or_copied(a, None)?, self.strided_or_copied(b, None)?);
        let b_digits =
            &[GroupedProduct::GROUP, GroupedProduct::DEPTH, GroupedProduct::COLUMN][1 - own_groups.len()..];
        product.reads = [
            of_a.index.renumber(|axis| Some([GroupedProduct::ROW, GroupedProduct::DEPTH][axis])),
            of_b.index.renumber(|axis| Some(b_digits[axis])),
        ];
        let ends = if ends.dtype == DType::I32 { ends.clone() } else { self.cast(ends, DType::I64)? };
        Ok(self.add(Op::Grouped(Arc::new(product)), &[a, b, ends.id], dtype, shape))
    }

    /// Cross-correlates `x[images, channels, pixels…]` with `w[outputs, channels / groups, taps…]`.
    ///
    /// The result is `[images, outputs, positions…]`, stored channels-last, which later operations keep.
    pub fn conv(&mut self, x: &Value, w: &Value, groups: i64, axes: &[ConvAxis]) -> Result<Value> {
        let (dtype, spatial) = (product_type(x, w)?, axes.len());
        let (x_sizes, w_sizes) = (self.sizes_of(&x.shape), self.sizes_of(&w.shape));
        let fits = x.rank() == spatial + 2 && w.rank() == x.rank() && groups > 0 && w_sizes[0] % groups == 0;
        ensure!(
            fits && self.equate(&x.shape[1], &(&w.shape[1] * groups))?,
            "an image of shape {x_sizes:?} does not fit a filter of shape {w_sizes:?} in {groups} groups"
        );
        ensure!(
            axes.iter().all(|axis| axis.stride > 0 && axis.dilation > 0),
            "strides and dilations must be positive"
        );
        let mut amounts = axes.iter().flat_map(|by| [by.stride, by.dilation, by.padding.0, by.padding.1]);
        ensure!(
            amounts.all(|amount| i32::try_from(amount).is_ok()),
            "strides, dilations and padding must be below 2^31"
        );

        // Digits: image, positions…, group, output channel; then taps…, input channel.
        let (group, output, first_tap, channel) = (spatial + 1, spatial + 2, spatial + 3, 2 * spatial + 3);
        let mut extents = vec![x.shape[0].clone()];
        for (n, axis) in axes.iter().enumerate() {
            let padded = &x.shape[n + 2] + axis.padding.0 + axis.padding.1;
            let slack = padded - (&w.shape[n + 2] - 1) * axis.dilation - 1;
            ensure!(
                self.size_of(&slack) >= 0,
                "the filter {w_sizes:?} is larger than the padded image {x_sizes:?}"
            );
            extents.push(self.div_floor(&slack, &Dim::new(axis.stride))? + 1);
        }
        let shape = [&extents[..], &w.shape[..1]].concat();
        self.check_shape(&shape)?;
        let outputs = self.div_floor(&w.shape[0], &Dim::new(groups))?;
        self.equate(&w.shape[0], &(&outputs * groups))?;
        extents.extend([Dim::new(groups), outputs]);
        extents.extend(w.shape[2..].iter().chain([&w.shape[1]]).cloned());
        let channels_first: Vec<usize> = [0, spatial + 1].into_iter().chain(1..=spatial).collect();
        if x.is_empty() || w.is_empty() {
            let zeros = self.full(dtype, Scalar::of(dtype, 0.0), &shape)?;
            return self.transpose(&zeros, &channels_first);
        }

        let (image, strided, margins) = self.image(x)?;
        let in_group = |digit: Axis| Affine::new(0, [(group, extents[digit].clone()), (digit, Dim::ONE)]);
        let mut x_coordinates = vec![Affine::axis(0), in_group(channel)];
        let mut w_coordinates = vec![in_group(output), Affine::axis(channel)];
        let (mut bounds, mut windows) = (Vec::new(), Vec::new());
        let space = self.graph.space(&extents);
        let number = |digit: Axis| {
            space.leaves(&[digit]).first().map(|_| space.leaves(&super::views::axes(digit)).len())
        };
        for (n, (&ConvAxis { stride, dilation, padding }, (margin, pixels))) in
            axes.iter().zip(margins).enumerate()
        {
            let moves = [(n + 1, Dim::new(stride)), (first_tap + n, Dim::new(dilation))];
            x_coordinates.push(Affine::new(-padding.0, moves.clone()));
            w_coordinates.push(Affine::axis(first_tap + n));
            let padding = margin + padding.0;
            let pixel = Affine::new(-&padding, moves);
            if !space.proves_within(&pixel, &pixels) {
                bounds.push(Bound { coordinate: pixel, limit: pixels.clone() });
            }
            let (output, tap, pitch) = (number(n + 1), number(first_tap + n), strided.index.stride(n + 2));
            windows.push(Window { output, tap, stride, dilation, padding, pixels, pitch });
        }
        let mut reads = [
            Read { index: strided.index.substitute(|axis| x_coordinates[axis].clone()), bounds },
            Read::new(w.position().substitute(|axis| w_coordinates[axis].clone())),
        ];
        self.check_reach(&extents, &reads[0].index)?;
        let (kept, summed): (Vec<Axis>, Vec<Axis>) = (0..extents.len()).partition(|&digit| digit < first_tap);
        let mut affines: Vec<_> = reads.iter_mut().flat_map(Read::affines_mut).collect();
        let digits = space.compact([&kept, &summed], &mut affines, false);
        let form = Form::Conv(Conv { windows, pass: ConvPass::Forward });
        let product = Contraction { kept: digits.roles[0].len(), extents: digits.extents, reads, form };
        let result = self.add(Op::Contract(Arc::new(product)), &[image, w.id], dtype, shape);
        self.transpose(&result, &channels_first)
    }

    /// A convolution's input with one stride for each axis, and any explicit zero padding taken off.
    fn image(&mut self, x: &Value) -> Result<(NodeId, Access, Vec<Margin>)> {
        let unpadded = || x.shape[2..].iter().map(|pixels| (Dim::ZERO, pixels.clone())).collect::<Vec<_>>();
        let (base, strided) = self.strided_or_copied(x, Some(Scalar::of(x.dtype, 0.0)))?;
        let mut margins = unpadded();
        let mut absorb = |Bound { coordinate, limit }: &Bound| {
            let [(axis, stride)] = coordinate.terms() else { return None };
            let before = -&coordinate.offset;
            let after = &x.shape[*axis] - &before - limit;
            let margin = margins.get_mut(axis.checked_sub(2)?).filter(|margin| margin.1 == x.shape[*axis])?;
            (stride.is_one() && [&before, &after].iter().all(|zeros| self.proves_at_most(&Dim::ZERO, zeros)))
                .then(|| *margin = (before, limit.clone()))
        };
        if strided.bounds.iter().all(|bound| absorb(bound).is_some()) {
            return Ok((base, strided, margins));
        }
        let (base, strided) = self.strided(x, None);
        Ok((base, strided, unpadded()))
    }

    fn mismatch(&self, a: &Value, b: &Value) -> Error {
        let (a, b) = (self.sizes_of(&a.shape), self.sizes_of(&b.shape));
        Error::Invalid(format!(
            "tensors of shapes {a:?} and {b:?} cannot be multiplied: their lengths disagree"
        ))
    }
}

fn product_type(a: &Value, b: &Value) -> Result<DType> {
    ensure!(
        a.dtype == b.dtype,
        "a product needs operands of one type, but was given {} and {}",
        a.dtype,
        b.dtype
    );
    ensure!(a.dtype != DType::Bool, "a product is not defined on bool");
    Ok(a.dtype)
}

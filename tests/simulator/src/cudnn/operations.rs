//! The operations of a graph, and the shapes that each takes.

use super::arithmetic::{Fold, Function};
use super::attributes::{Attributes, Kind, Name};
use super::objects::{Object, Tensor, linked, require_f32_sums};
use crate::fault::{Result, ensure, fail};

const CROSS_CORRELATION: i64 = 1;

#[derive(Clone)]
pub enum Operation {
    Convolution(Convolution),
    Pointwise(Pointwise),
    /// `c = a·b`, for each batch and head. Neighbouring heads of `a` may share one of `b`.
    Matmul {
        a: Tensor,
        b: Tensor,
        c: Tensor,
    },
    /// Each element of `y` folds a run of neighbours along each axis that is shorter than in `x`.
    Reduction {
        fold: Fold,
        x: Tensor,
        y: Tensor,
    },
    /// A reshape whose strides swap the last two axes.
    Transpose {
        x: Tensor,
        y: Tensor,
    },
}

#[derive(Clone, Copy)]
pub struct Window {
    pub stride: i64,
    pub dilation: i64,
    pub before: i64,
    pub after: i64,
}

/// `y = alpha·(x ⋆ w) + beta·y`, or likewise the gradient `w` from the gradient `y`.
#[derive(Clone)]
pub struct Convolution {
    pub x: Tensor,
    pub w: Tensor,
    pub y: Tensor,
    pub windows: Vec<Window>,
    pub alpha: f32,
    pub beta: f32,
    pub finds_filter: bool,
}

/// `y = function(scales[0]·x, scales[1]·b, condition)`.
#[derive(Clone)]
pub struct Pointwise {
    pub function: Function,
    pub x: Tensor,
    pub b: Option<Tensor>,
    pub condition: Option<Tensor>,
    pub y: Tensor,
    pub scales: [f32; 2],
}

impl Operation {
    pub fn new(set: &Attributes) -> Result<Self> {
        let matrices = |name| {
            let tensor = linked!(set, name, Tensor);
            ensure!(tensor.shape.len() == 4, NotSupported, "{name:?} is simulated only with four axes");
            Ok(tensor)
        };
        Ok(match set.kind {
            Kind::Convolution | Kind::FilterGradient => Self::Convolution(Convolution::new(set)?),
            Kind::Pointwise => Self::Pointwise(Pointwise::new(set)?),
            Kind::Matmul => {
                set.objects(Name::MatmulProduct)?;
                let (a, b, c) =
                    (matrices(Name::MatmulA)?, matrices(Name::MatmulB)?, matrices(Name::MatmulC)?);
                let shapes @ [left, right, product] = [&a.shape, &b.shape, &c.shape];
                let fits = (left[0], left[1] % right[1], left[3]) == (right[0], 0, right[2])
                    && *product == [left[0], left[1], left[2], right[3]];
                ensure!(fits, InvalidValue, "a, b and c do not fit: {shapes:?}");
                Self::Matmul { a, b, c }
            }
            Kind::Reduction => {
                let (x, y) = (matrices(Name::ReductionX)?, matrices(Name::ReductionY)?);
                let fits = x.shape.iter().zip(&y.shape).all(|(whole, folded)| whole % folded == 0);
                ensure!(fits, InvalidValue, "{:?} does not fold to {:?}", x.shape, y.shape);
                Self::Reduction { fold: linked!(set, Name::ReductionFold, Fold), x, y }
            }
            _ => {
                let (x, y) = (matrices(Name::ReshapeX)?, matrices(Name::ReshapeY)?);
                let swaps = |x: &[i64], y: &[i64]| [x[0], x[1], x[3], x[2]] == y;
                let transposes = swaps(&x.shape, &y.shape) && swaps(&x.strides, &y.strides);
                ensure!(transposes, NotSupported, "only a reshape that transposes matrices is simulated");
                Self::Transpose { x, y }
            }
        })
    }

    pub fn operands(&self) -> Vec<&Tensor> {
        match self {
            Self::Convolution(Convolution { x, y, finds_filter: true, .. }) => vec![x, y],
            Self::Convolution(Convolution { x, w, .. }) => vec![x, w],
            Self::Pointwise(Pointwise { x, b, condition, .. }) => {
                [x].into_iter().chain(b).chain(condition).collect()
            }
            Self::Matmul { a, b, .. } => vec![a, b],
            Self::Reduction { x, .. } | Self::Transpose { x, .. } => vec![x],
        }
    }

    pub fn result(&self) -> &Tensor {
        match self {
            Self::Convolution(Convolution { w: y, finds_filter: true, .. } | Convolution { y, .. })
            | Self::Pointwise(Pointwise { y, .. })
            | Self::Matmul { c: y, .. }
            | Self::Reduction { y, .. }
            | Self::Transpose { y, .. } => y,
        }
    }
}

pub fn windows(set: &Attributes) -> Result<Vec<Window>> {
    require_f32_sums(set, Name::ComputeType)?;
    let correlates = set.integer(Name::ConvolutionMode)? == CROSS_CORRELATION;
    ensure!(correlates, NotSupported, "only cross-correlation is simulated");
    let count = set.integer(Name::SpatialDims)? as usize;
    let list = |name, least| {
        let values = set.integers(name)?;
        let is_valid = values.len() == count && values.iter().all(|&value| value >= least);
        ensure!(is_valid, InvalidValue, "{name:?} is {values:?}, not {count} numbers from {least} up");
        Ok(values)
    };
    let (strides, dilations) = (list(Name::FilterStrides, 1)?, list(Name::Dilations, 1)?);
    let (before, after) = (list(Name::PrePaddings, 0)?, list(Name::PostPaddings, 0)?);
    let window =
        |n| Window { stride: strides[n], dilation: dilations[n], before: before[n], after: after[n] };
    Ok((0..count).map(window).collect())
}

impl Convolution {
    fn new(set: &Attributes) -> Result<Self> {
        use Name::*;
        let finds_filter = set.kind == Kind::FilterGradient;
        let [x, w, y, windows, alpha, beta] = match finds_filter {
            true => [GradientX, GradientW, GradientY, GradientWindows, GradientAlpha, GradientBeta],
            false => [ConvolutionX, ConvolutionW, ConvolutionY, ConvolutionWindows, Alpha, Beta],
        };
        let (x, w, y) = (linked!(set, x, Tensor), linked!(set, w, Tensor), linked!(set, y, Tensor));
        let windows = linked!(set, windows, Windows);
        let shapes = [&x.shape, &w.shape, &y.shape];
        ensure!(windows.len() <= 3, InvalidValue, "there are more than three spatial axes");
        let fits = shapes.iter().all(|shape| shape.len() == windows.len() + 2)
            && x.shape[0] == y.shape[0]
            && w.shape[0] == y.shape[1]
            && x.shape[1] % w.shape[1] == 0
            && w.shape[0] % (x.shape[1] / w.shape[1]) == 0;
        ensure!(fits, InvalidValue, "the images and channels of x, w and y do not fit: {shapes:?}");
        for (n, window) in windows.iter().enumerate() {
            let [pixels, taps, outputs] = shapes.map(|shape| shape[n + 2]);
            let slack = pixels + window.before + window.after - ((taps - 1) * window.dilation + 1);
            let fits = slack >= 0 && slack / window.stride + 1 == outputs;
            ensure!(fits, InvalidValue, "spatial axis {n} of x, w and y does not fit: {shapes:?}");
        }
        Ok(Self {
            x,
            w,
            y,
            windows,
            alpha: set.float_or(alpha, 1.0),
            beta: set.float_or(beta, 0.0),
            finds_filter,
        })
    }

    pub fn groups(&self) -> i64 {
        self.x.shape[1] / self.w.shape[1]
    }
}

impl Pointwise {
    fn new(set: &Attributes) -> Result<Self> {
        let function = linked!(set, Name::PointwiseFunction, Function);
        let (x, y) = (linked!(set, Name::PointwiseX, Tensor), linked!(set, Name::PointwiseY, Tensor));
        let operand = |position, name| {
            let is_taken = position < function.arity();
            ensure!(set.has(name) == is_taken, InvalidValue, "{function:?} has the wrong operands");
            Ok(if is_taken { Some(linked!(set, name, Tensor)) } else { None })
        };
        let (b, condition) = (operand(1, Name::PointwiseB)?, operand(2, Name::PointwiseT)?);
        for Tensor { shape, .. } in b.iter().chain(&condition).chain([&x]) {
            let broadcasts = shape.iter().zip(&y.shape).all(|(length, whole)| [1, *whole].contains(length));
            let fits = shape.len() == y.shape.len() && broadcasts;
            ensure!(fits, InvalidValue, "{shape:?} does not broadcast to {:?}", y.shape);
        }
        let scales = [Name::Alpha1, Name::Alpha2].map(|name| set.float_or(name, 1.0));
        Ok(Self { function, x, b, condition, y, scales })
    }
}

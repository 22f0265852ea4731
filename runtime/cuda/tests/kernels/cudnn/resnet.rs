//! ResNet-50, from its architecture.

use einfuse_ir::{Builder, Result, Value};
use einfuse_plan::{Affine, DType, Dim, Func, Reduction, Scalar, Tensor};

use super::layers::axis;

/// The blocks in each stage. ResNet-50 has the stem's convolution, three in each block, and a shortcut in each stage.
pub const STAGES: [usize; 4] = [3, 4, 6, 3];

/// Gives a weight of some shape, in which each output sums so many terms.
pub type Weights<'a> = &'a dyn Fn(Vec<usize>, usize) -> Tensor;

struct Network<'a, 'b> {
    b: &'a mut Builder<'b>,
    weights: Weights<'a>,
}

/// The real network has a `width` of 64.
pub fn emit(b: &mut Builder, image: &[Dim], width: usize, stages: &[usize], weights: Weights) -> Result<()> {
    let image: Vec<_> = image.iter().map(|dim| b.dim(dim)).collect();
    let mut x = b.input("image".into(), DType::F32, &image)?;
    let mut network = Network { b, weights };
    x = network.layer(&x, width, 7, 2)?;
    x = network.relu(&x)?;
    x = network.pool(&x)?;
    for (stage, &blocks) in stages.iter().enumerate() {
        for block in 0..blocks {
            x = network.block(&x, width << stage, if stage > 0 && block == 0 { 2 } else { 1 }, block == 0)?;
        }
    }
    let features = b.mean(&x, &[2, 3])?;
    b.output("features".into(), &features);
    Ok(())
}

impl Network<'_, '_> {
    /// A convolution and a batch norm.
    fn layer(&mut self, x: &Value, outputs: usize, taps: usize, stride: i64) -> Result<Value> {
        let (inputs, margin) = (self.b.size_of(&x.shape[1]) as usize, taps as i64 / 2);
        let filter =
            self.b.constant(&(self.weights)(vec![outputs, inputs, taps, taps], inputs * taps * taps));
        let [scale, shift] = [1, 9].map(|terms| self.b.constant(&(self.weights)(vec![outputs, 1, 1], terms)));
        let y = self.b.conv(x, &filter, 1, &[axis(stride, 1, (margin, margin)); 2])?;
        let y = self.b.binary(Func::Mul, &y, &scale)?;
        self.b.binary(Func::Add, &y, &shift)
    }

    fn relu(&mut self, x: &Value) -> Result<Value> {
        self.b.with_scalar(Func::Max, x, 0.0)
    }

    /// The greatest of 3 × 3 pixels, at every second one, channels last.
    fn pool(&mut self, x: &Value) -> Result<Value> {
        let half = Dim::new(self.b.size_of(&x.shape[2]) / 2);
        let shape = [x.shape[0].clone(), half.clone(), half, x.shape[1].clone(), Dim::new(3), Dim::new(3)];
        let pixel = |n: usize| Affine::new(-1, [(1 + n, Dim::new(2)), (4 + n, Dim::ONE)]);
        let coordinates = [Affine::axis(0), Affine::axis(3), pixel(0), pixel(1)];
        let windows = self.b.reindex(x, &shape, &coordinates, Some(Scalar::Float(f64::NEG_INFINITY)))?;
        let pooled = self.b.reduce(Reduction::Max, &windows, &[4, 5])?;
        let pooled = self.b.reshape(&pooled, &shape[..4])?;
        self.b.transpose(&pooled, &[0, 3, 1, 2])
    }

    fn block(&mut self, x: &Value, width: usize, stride: i64, projects: bool) -> Result<Value> {
        let mut y = x.clone();
        for (taps, stride) in [(1, 1), (3, stride)] {
            y = self.layer(&y, width, taps, stride)?;
            y = self.relu(&y)?;
        }
        y = self.layer(&y, 4 * width, 1, 1)?;
        let shortcut = if projects { self.layer(x, 4 * width, 1, stride)? } else { x.clone() };
        y = self.b.binary(Func::Add, &y, &shortcut)?;
        self.relu(&y)
    }
}

//! A layer of experts whose tokens are already sorted, and the ways in which they may be shared out.

use einfuse_ir::{Builder, Graph, Result};
use einfuse_plan::{DType, Dim, Func, Scalar, Sizes, Symbol, Tensor};

use crate::{LENGTH, random_inputs};

#[derive(Clone, Copy, Debug)]
pub struct Experts {
    pub dtype: DType,
    pub count: i64,
    pub width: i64,
    pub hidden: i64,
}

impl Experts {
    pub fn floats() -> [Symbol; 3] {
        ["x", "up", "down"].map(Symbol::new)
    }

    /// A gated MLP with a residual, for any number of tokens. Its two weights lie in opposite orders.
    pub fn emit(self, b: &mut Builder) -> Result<()> {
        let [count, width, hidden] = [self.count, self.width, self.hidden].map(Dim::new);
        let ends = b.input("ends".into(), DType::I32, std::slice::from_ref(&count))?;
        let x = b.input("x".into(), self.dtype, &[Dim::named(LENGTH.into()), width.clone()])?;
        let up = b.input("up".into(), self.dtype, &[count.clone(), &hidden * 2, width.clone()])?;
        let down = b.input("down".into(), self.dtype, &[count, hidden.clone(), width])?;
        let up = b.transpose(&up, &[0, 2, 1])?;
        let both = b.grouped_matmul(&x, &up, &ends)?;
        let (gate, value) =
            (b.slice(&both, 1, &Dim::ZERO, &hidden, 1)?, b.slice(&both, 1, &hidden, &hidden, 1)?);
        let gate = b.unary(Func::Sigmoid, &gate)?;
        let gated = b.binary(Func::Mul, &gate, &value)?;
        let y = b.grouped_matmul(&gated, &down, &ends)?;
        let y = b.binary(Func::Add, &y, &x)?;
        b.output("y".into(), &y);
        Ok(())
    }

    /// Where each expert's tokens end: evenly; with two busy experts, and tokens left over; and in no order or range.
    pub fn routings(self, tokens: i64) -> [Vec<i64>; 3] {
        let each = |end: &dyn Fn(i64) -> i64| (1..=self.count).map(end).collect();
        let wild = [-3, tokens / 2, 1, i32::MIN.into(), tokens / 2 + 1, i32::MAX.into(), 0, tokens + 1];
        [
            each(&|n| n * tokens / self.count),
            each(&|n| if n == self.count { tokens * 7 / 8 } else { i64::from(n > 1) * tokens * 5 / 8 }),
            each(&|n| wild[(n - 1) as usize % wild.len()]),
        ]
    }

    /// Random inputs with these ends. An expert that has no tokens has NaN for its weights, which must go nowhere.
    pub fn inputs(self, graph: &Graph, sizes: &Sizes, ends: &[i64]) -> Vec<(Symbol, Tensor)> {
        let tokens = Dim::named(LENGTH.into()).eval(sizes);
        let is_idle = |n: usize| ends[n].min(tokens) <= ends[..n].iter().fold(0, |most, &end| end.max(most));
        let mut inputs = random_inputs(graph, sizes, 0);
        inputs[0].1 = Tensor::from_scalars(DType::I32, ends.iter().copied().map(Scalar::Int));
        for (_, weights) in &mut inputs[2..4] {
            let each = weights.len() / ends.len();
            let kept = |(at, weight)| if is_idle(at / each) { Scalar::Float(f64::NAN) } else { weight };
            let poisoned = Tensor::from_scalars(self.dtype, weights.scalars().enumerate().map(kept));
            *weights = poisoned.reshaped(weights.shape().to_vec()).expect("the length is the same");
        }
        inputs
    }
}

//! The scale of an attention's scores. A kernel can apply it for nothing: to the queries, or in the softmax.

use std::ops::RangeInclusive;

use crate::{Attention, Func, Op, Program, Reg};

/// The constants that count as a scale. They are positive, which keeps the order of the scores, and so mild that it
/// does not matter where they are applied. Any other constant stays in the modifier.
const SCALES: RangeInclusive<f64> = 1.0 / 65536.0..=256.0;

/// The instruction `scaled = factor · product` of a score program, where nothing else reads the product.
struct Scaling {
    product: Reg,
    scaled: Reg,
    factor: f64,
}

impl Attention {
    /// With [`Self::modifier`], the score is `modifier(scale · q·k)`.
    pub fn scale(&self) -> f64 {
        self.scaling().map_or(1.0, |scaling| scaling.factor)
    }

    /// What is left of the score program, if anything, when its product has been scaled already.
    pub fn modifier(&self) -> Option<Program> {
        let mut modifier = self.score.clone();
        if let Some(Scaling { scaled, .. }) = self.scaling() {
            modifier.insts[scaled].op = Op::Product;
        }
        (modifier.insts.last()?.op != Op::Product).then_some(modifier)
    }

    /// The score as a value of its program times a constant, for a softmax that multiplies by log₂e anyway.
    /// The constant is the scale if there is no modifier, and otherwise 1.
    pub fn softmax_input(&self) -> (Reg, f64) {
        let score = self.score.insts.len() - 1;
        match self.scaling() {
            Some(Scaling { product, scaled, factor }) if scaled == score => (product, factor),
            _ => (score, 1.0),
        }
    }

    fn scaling(&self) -> Option<Scaling> {
        let program = &self.score;
        let is_product = |reg: Reg| program.insts[reg].op == Op::Product;
        let mut readers =
            (0..program.insts.len()).filter(|&reg| program.insts[reg].op.args().into_iter().any(is_product));
        let (Some(scaled), None) = (readers.next(), readers.next()) else { return None };
        let (product, factor) = match program.with_constant(Func::Div, scaled) {
            Some((product, divisor)) => (product, divisor.to_f64().recip()),
            None => program.with_constant(Func::Mul, scaled).map(|(x, factor)| (x, factor.to_f64()))?,
        };
        let is_used = !is_product(program.insts.len() - 1);
        (is_used && SCALES.contains(&factor)).then_some(Scaling { product, scaled, factor })
    }
}

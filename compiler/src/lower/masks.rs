//! Reads a score modifier: its scale, and the masks that let a kernel skip keys.

use einfuse_ir::Space;
use einfuse_plan::{Affine, Attention, Axis, Band, DType, Dim, Func, Op, Program, Reg};

use super::code::Code;

/// A key whose score is at or below this has no weight, provided that its row has a key with a higher score. A milder
/// penalty is not a mask, because a large product could make up for it.
pub const HIDDEN: f64 = -1e37;

/// One of the operations that are applied last to a score.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Layer {
    /// The score where `visible`, and else `fill` (or the score plus `fill`, if `adds`).
    Mask { visible: Reg, fill: f64, adds: bool },
    /// Adds something that does not depend on the product.
    Bias(Reg),
    /// Multiplies by a positive constant.
    Scale(f64),
    /// Raises what is lower to a hidden score.
    Floor(Reg),
}

/// A score as layers, outermost first, around a core.
pub struct Layers {
    pub code: Code,
    pub layers: Vec<Layer>,
    pub core: Reg,
}

impl Layers {
    pub fn new(score: &Program) -> Self {
        let mut code = Code::default();
        let mut core = code.import(score)[score.insts.len() - 1];
        let mut has_product = Vec::new();
        for reg in 0..code.len() {
            has_product.push(
                *code.op(reg) == Op::Product || code.op(reg).args().iter().any(|&arg| has_product[arg]),
            );
        }
        let mut layers = Vec::new();
        while let Some((layer, inner)) = peel(&mut code, core, &has_product) {
            match (layers.last_mut(), layer) {
                (Some(Layer::Scale(outer)), Layer::Scale(scale))
                    if (1e-20..1e20).contains(&(*outer * scale)) =>
                {
                    *outer *= scale
                }
                _ => layers.push(layer),
            }
            core = inner;
        }
        Self { code, layers, core }
    }

    fn program(mut self) -> Program {
        let (dtype, code) = (self.code.dtype(self.core), &mut self.code);
        let score = self.layers.iter().rev().fold(self.core, |score, &layer| match layer {
            Layer::Mask { visible, fill, adds } => {
                let [zero, fill] = [0.0, fill].map(|number| code.number(dtype, number));
                let chosen = code.apply(Func::Select, &[visible, if adds { zero } else { score }, fill]);
                if adds { code.apply(Func::Add, &[score, chosen]) } else { chosen }
            }
            Layer::Bias(bias) => code.apply(Func::Add, &[score, bias]),
            Layer::Floor(floor) => code.apply(Func::Max, &[score, floor]),
            Layer::Scale(scale) => {
                let scale = code.number(dtype, scale);
                code.apply(Func::Mul, &[score, scale])
            }
        });
        self.code.program(Vec::new(), Some(score))
    }
}

fn peel(code: &mut Code, score: Reg, has_product: &[bool]) -> Option<(Layer, Reg)> {
    let Op::Apply(func, args) = code.op(score).clone() else { return None };
    let number = |code: &Code, reg: Reg| code.as_const(reg).map(|value| value.to_f64());
    // The condition under which a choice is not a hidden score, that score, and the other value.
    let as_mask = |code: &mut Code, reg: Reg| {
        let [condition, a, b] = code.as_apply(Func::Select, reg)?;
        match [a, b].map(|value| number(code, value).filter(|&fill| fill <= HIDDEN)) {
            [None, Some(fill)] => Some((condition, fill, a)),
            [Some(fill), None] => Some((code.apply(Func::Not, &[condition]), fill, b)),
            _ => None,
        }
    };
    if func == Func::Select {
        let (visible, fill, inner) = as_mask(code, score).filter(|_| !has_product[args[0]])?;
        return Some((Layer::Mask { visible, fill, adds: false }, inner));
    }
    let (inner, other) = match args[..] {
        [a, b] if !has_product[b] => (a, b),
        [a, b] if !has_product[a] && !matches!(func, Func::Div | Func::Sub) => (b, a),
        _ => return None,
    };
    let scale = number(code, other).filter(|scale| (1e-6..1e6).contains(scale));
    let layer = match func {
        Func::Mul => Layer::Scale(scale?),
        Func::Div => Layer::Scale(1.0 / scale?),
        Func::Max if number(code, other)? <= HIDDEN => Layer::Floor(other),
        Func::Sub => Layer::Bias(code.apply(Func::Neg, &[other])),
        Func::Add => match as_mask(code, other).filter(|&(_, _, kept)| number(code, kept) == Some(0.0)) {
            Some((visible, fill, _)) => Layer::Mask { visible, fill, adds: true },
            None => Layer::Bias(other),
        },
        _ => return None,
    };
    Some((layer, inner))
}

/// Merges the score's scales and, if allowed, moves masks that are linear in the key's position into the band.
pub fn simplify_score(kernel: &mut Attention, space: &Space, may_skip: bool) {
    kernel.score.affines_mut().into_iter().for_each(|affine| *affine = space.normal(affine));
    let mut score = Layers::new(&kernel.score);
    if let (&[key], true) = (&space.leaves(&kernel.keys)[..], may_skip) {
        // Under a floor, or a choice of the lowest float, a key that −∞ hid may count again.
        let raises = |layer: &Layer| match layer {
            Layer::Mask { fill, adds, .. } => !adds && fill.is_finite(),
            layer => matches!(layer, Layer::Floor(_)),
        };
        let outer = score.layers.iter().position(raises).map_or(score.layers.len(), |position| position + 1);
        let masks = score.layers.iter().filter(|layer| !matches!(layer, Layer::Scale(_))).count();
        let is_only_mask = masks == 1 && *score.code.op(score.core) == Op::Product;
        let mut band = Band { first: None, last: None };
        for position in (0..outer).rev() {
            let Layer::Mask { visible, fill, .. } = score.layers[position] else { continue };
            let mut narrowed = band.clone();
            let is_all_in_band = narrow(&score.code, visible, true, key, &mut narrowed);
            // Under the lowest float a row with no visible key is uniform, so there must be no such row.
            if fill == f64::NEG_INFINITY
                || (is_only_mask && is_all_in_band && is_never_empty(&narrowed, key, space))
            {
                band = narrowed;
                if is_all_in_band {
                    score.layers.remove(position);
                }
            }
        }
        // An epilogue cannot refine the key, so it stays one axis.
        kernel.band = (band.first.is_some() || band.last.is_some()).then_some(band);
    }
    kernel.score = score.program();
}

fn is_never_empty(band: &Band, key: Axis, space: &Space) -> bool {
    let firsts = band.first.iter().cloned().chain([Affine::default()]);
    let lasts: Vec<Affine> =
        band.last.iter().cloned().chain([Affine::constant(space.extent(key) - 1)]).collect();
    let mut gaps = firsts.flat_map(|first| lasts.iter().map(move |last| last.clone() - &first));
    gaps.all(|gap| space.range(&gap).is_some_and(|(least, _)| space.facts().proves_non_negative(&least)))
}

/// Narrows the band by what `condition = truth` implies. Returns whether the band then says all of it.
pub fn narrow(code: &Code, condition: Reg, truth: bool, key: Axis, band: &mut Band) -> bool {
    match code.op(condition) {
        Op::Apply(Func::Not, args) => narrow(code, args[0], !truth, key, band),
        Op::Apply(func @ (Func::And | Func::Or), args) if (*func == Func::And) == truth => {
            narrow(code, args[0], truth, key, band) & narrow(code, args[1], truth, key, band)
        }
        Op::Apply(func @ (Func::Lt | Func::Le), args) => {
            let (low, high) = if truth { (args[0], args[1]) } else { (args[1], args[0]) };
            let gap = Affine::constant(i64::from((*func == Func::Lt) == truth));
            let lows = match code.as_apply(Func::Abs, low) {
                Some([inner]) => position(code, inner).map(|inner| vec![&inner * -1, inner]),
                None => position(code, low).map(|low| vec![low]),
            };
            let Some((lows, high)) = lows.zip(position(code, high)) else { return false };
            lows.iter().filter(|low| !limit(high.clone() - low - &gap, key, band)).count() == 0
        }
        _ => false,
    }
}

/// An integer made of coordinates, which 32 bits hold too.
fn position(code: &Code, reg: Reg) -> Option<Affine> {
    code.as_affine(code.as_apply(Func::Cast(DType::I32), reg).map_or(reg, |[wide]| wide))
}

/// Records `slack ≥ 0` as an end of the band, if it is one and that end is still open.
fn limit(mut slack: Affine, key: Axis, band: &mut Band) -> bool {
    let stride = slack.stride(key);
    slack.add_term(key, -&stride);
    match stride.as_const() {
        Some(1) if band.first.is_none() => band.first = Some(&slack * Dim::new(-1)),
        Some(-1) if band.last.is_none() => band.last = Some(slack),
        _ => return false,
    }
    true
}

/// A score modifier in a user's terms.
#[derive(Clone, Debug, PartialEq)]
pub struct ScoreSummary {
    /// The constant that the product is first multiplied by.
    pub scale: f64,
    /// Whether a condition that is not the band hides keys.
    pub has_mask: bool,
    pub has_bias: bool,
    /// Whether anything else is done, such as a soft cap.
    pub is_custom: bool,
}

pub fn summarise(kernel: &Attention) -> ScoreSummary {
    let Layers { code, layers, core } = Layers::new(&kernel.score);
    let is_custom = *code.op(core) != Op::Product;
    let scales =
        layers.iter().filter_map(|layer| if let Layer::Scale(scale) = layer { Some(scale) } else { None });
    ScoreSummary {
        scale: if is_custom { kernel.scale() } else { scales.product() },
        has_mask: layers.iter().any(|layer| matches!(layer, Layer::Mask { .. })),
        has_bias: layers.iter().any(|layer| matches!(layer, Layer::Bias(_))),
        is_custom,
    }
}

//! Folds of a product other than attention, over heads `h`, queries `i`, keys `j`, depth `d` and width `w`.
//!
//! The queries are as many as the named dimension, so a fold pays however few a test gives it.

use einfuse_ir::{Builder, Coordinate, Result};
use einfuse_plan::{Affine, DType, Func, Reduction};

use super::attention::{mask, softmax};
use crate::draw::{Draw, Named};

const F32: DType = DType::F32;
const HIDDEN: f64 = f64::NEG_INFINITY;

/// A fold whose results are finite. None should store its scores, in either direction.
pub fn fold(builder: &mut Builder, seed: u64) -> Result<()> {
    Folding::new(builder, seed, false)?.any()
}

/// The same with scores that are NaN or infinite, and rows that are hidden throughout.
pub fn extreme_fold(builder: &mut Builder, seed: u64) -> Result<()> {
    Folding::new(builder, seed, true)?.any()
}

/// What differs from some rule's left side in one detail, and must keep its own meaning.
pub fn fold_look_alike(builder: &mut Builder, seed: u64) -> Result<()> {
    let mut folding = Folding::new(builder, seed, false)?;
    let y = folding.look_alike()?;
    folding.draw.output("y", &y)
}

/// Two products with nothing but a scale between them, of which the first is the larger by far.
pub fn linear_chain(builder: &mut Builder, seed: u64) -> Result<()> {
    let Folding { mut draw, q, k, .. } = Folding::new(builder, seed, false)?;
    let mut scores = draw.product(&q, &k, "d")?;
    if draw.rng.bool() {
        scores = draw.scale(&scores, 0.3)?;
    }
    let v = draw.input("v", F32, "hjw")?;
    let over = draw.pick(&["j", "j", "hj"]);
    let y = draw.product(&scores, &v, over)?;
    if draw.rng.bool() {
        let total = draw.reduce(Reduction::Sum, &scores, "j")?;
        draw.output("total", &total)?;
    }
    draw.output("y", &y)
}

/// One-hot rows times a table. A row whose position is negative is all zeros.
pub fn one_hot_product(builder: &mut Builder, seed: u64) -> Result<()> {
    let mut draw = Draw::new(builder, seed);
    for (letter, extents) in [('i', &[0][..]), ('j', &[256, 300]), ('w', &[2, 5])] {
        draw.declare(letter, extents);
    }
    let (positions, j) = (draw.input("positions", DType::I64, "i")?, draw.iota('j')?);
    let positions = draw.with_number(Func::Sub, &positions, 1.0)?;
    let is_hot = draw.map(Func::Eq, &[&positions, &j])?;
    let (rows, table) = (draw.map(Func::Cast(F32), &[&is_hot])?, draw.input("table", F32, "jw")?);
    let y = draw.product(&rows, &table, "j")?;
    draw.output("y", &y)
}

struct Folding<'a, 'r> {
    draw: Draw<'a, 'r>,
    q: Named,
    k: Named,
    is_extreme: bool,
    /// Whether single scores may be picked out. A bias from a table would then be spread out to a matrix.
    picks: bool,
}

impl<'a, 'r> Folding<'a, 'r> {
    fn new(builder: &'a mut Builder<'r>, seed: u64, is_extreme: bool) -> Result<Self> {
        let mut draw = Draw::new(builder, seed);
        for (letter, extents) in
            [('h', &[1, 2][..]), ('i', &[0]), ('j', &[0, 0, 0, 110]), ('d', &[3, 8]), ('w', &[2, 5])]
        {
            draw.declare(letter, extents);
        }
        let keys = draw.pick(&["hjd", "hjd", "jd"]);
        let (q, k) = (draw.input("q", F32, "hid")?, draw.input("k", F32, keys)?);
        Ok(Self { draw, q, k, is_extreme, picks: false })
    }

    fn any(&mut self) -> Result<()> {
        let kind = self.draw.rng.u8(..7);
        self.picks = kind > 3;
        let y = match kind {
            0 | 1 => self.weighted_sum()?,
            2 | 3 => self.extreme()?,
            4 | 5 => self.loss()?,
            _ => self.contrast()?,
        };
        self.draw.output("y", &y)
    }

    /// One product or a sum of two, with any scale, cap and bias.
    fn scores(&mut self) -> Result<Named> {
        let draw = &mut self.draw;
        let mut scores = draw.product(&self.q, &self.k, "d")?;
        if draw.one_in(5) {
            let (q, k) = (draw.input("other_q", F32, "hiw")?, draw.input("other_k", F32, "jw")?);
            let (other, func) = (draw.product(&q, &k, "w")?, draw.pick(&[Func::Add, Func::Sub]));
            scores = draw.map(func, &[&scores, &other])?;
        }
        if draw.rng.bool() {
            scores = draw.scale(&scores, 0.7)?;
        }
        if draw.one_in(4) {
            scores = draw.map(Func::Tanh, &[&scores])?;
        }
        let (i, j) = (draw.iota('i')?, draw.iota('j')?);
        let bias = match draw.rng.u8(..7) {
            0 => Some(draw.input("key_bias", F32, "hj")?),
            1 => Some(draw.input("query_bias", F32, "i")?),
            3 => Some(draw.input("matrix", F32, "hij")?),
            2 if !self.picks => {
                let distance = draw.map(Func::Sub, &[&i, &j])?;
                let near = draw.with_number(Func::Min, &distance, 2.0)?;
                let near = draw.with_number(Func::Max, &near, -2.0)?;
                draw.declare('t', &[5]);
                let table = draw.input("table", F32, "t")?;
                Some(near.with(draw.b.take(&table.value, 0, &near.value)?))
            }
            _ => None,
        };
        if let Some(bias) = bias {
            scores = draw.map(Func::Add, &[&scores, &bias])?;
        }
        if self.is_extreme && draw.rng.bool() {
            let (row, column) = (draw.with_number(Func::Eq, &i, 1.0)?, draw.with_number(Func::Le, &j, 1.0)?);
            let (is_spoiled, value) =
                (draw.map(Func::And, &[&row, &column])?, draw.pick(&[f64::NAN, -HIDDEN, HIDDEN]));
            let value = draw.number(F32, value);
            scores = draw.map(Func::Select, &[&is_spoiled, &value, &scores])?;
        }
        Ok(scores)
    }

    /// Which keys a query sees, if not all.
    fn visible(&mut self, may_hide_rows: bool) -> Result<Option<Named>> {
        let draw = &mut self.draw;
        let (i, j) = (draw.iota('i')?, draw.iota('j')?);
        Ok(Some(match draw.rng.u8(..5) {
            0 => draw.map(Func::Le, &[&j, &i])?,
            1 if may_hide_rows => draw.map(Func::Lt, &[&j, &i])?,
            2 => {
                let (own, other) =
                    (draw.input("of_query", DType::I64, "i")?, draw.input("of_key", DType::I64, "j")?);
                let is_same = draw.map(Func::Eq, &[&own, &other])?;
                let is_sink = draw.with_number(Func::Eq, &j, 0.0)?;
                if may_hide_rows { is_same } else { draw.map(Func::Or, &[&is_same, &is_sink])? }
            }
            _ => return Ok(None),
        }))
    }

    /// Scores that are −∞ where they are hidden.
    fn masked_scores(&mut self) -> Result<Named> {
        let scores = self.scores()?;
        match self.visible(self.is_extreme)? {
            // Only a mask that chooses may skip a score that is not finite.
            Some(visible) if self.is_extreme => self.choose(&visible, &scores, HIDDEN),
            Some(visible) => mask(&mut self.draw, &scores, &visible, HIDDEN),
            None => Ok(scores),
        }
    }

    fn choose(&mut self, condition: &Named, x: &Named, otherwise: f64) -> Result<Named> {
        let otherwise = self.draw.number(x.value.dtype, otherwise);
        self.draw.map(Func::Select, &[condition, x, &otherwise])
    }

    fn weighted_sum(&mut self) -> Result<Named> {
        let (scores, func) = (self.scores()?, self.draw.pick(&[Func::Sigmoid, Func::Exp, Func::Max]));
        let mut weights = match func {
            Func::Max => {
                let positive = self.draw.with_number(Func::Max, &scores, 0.0)?;
                self.draw.map(Func::Mul, &[&positive, &positive])?
            }
            _ => self.draw.map(func, &[&scores])?,
        };
        match self.visible(true)? {
            Some(visible) if self.is_extreme || self.draw.rng.bool() => {
                weights = self.choose(&visible, &weights, 0.0)?
            }
            Some(visible) => {
                let factor = self.draw.map(Func::Cast(F32), &[&visible])?;
                weights = self.draw.map(Func::Mul, &[&weights, &factor])?;
            }
            None => {}
        }
        let draw = &mut self.draw;
        let (v, total) = (draw.input("v", F32, "hjw")?, draw.reduce(Reduction::Sum, &weights, "j")?);
        let total = draw.with_number(Func::Add, &total, 0.5)?;
        match draw.rng.u8(..5) {
            0 => Ok(total),
            1 => draw.product(&weights, &v, "j").and_then(|sum| draw.divide(&sum, &total)),
            2 => draw.divide(&weights, &total).and_then(|shares| draw.product(&shares, &v, "j")),
            _ => draw.product(&weights, &v, "j"),
        }
    }

    fn log_sum_exp(&mut self, x: &Named, over: &str) -> Result<Named> {
        let draw = &mut self.draw;
        if self.is_extreme || draw.rng.bool() {
            return draw.fold(x, over, |b, x, axes| b.log_sum_exp(x, axes));
        }
        let max = draw.reduce(Reduction::Max, x, over)?;
        let shifted = draw.subtract(x, &max)?;
        let exponentials = draw.map(Func::Exp, &[&shifted])?;
        let sum = draw.reduce(Reduction::Sum, &exponentials, over)?;
        let log_sum = draw.map(Func::Log, &[&sum])?;
        draw.map(Func::Add, &[&max, &log_sum])
    }

    fn log_softmax(&mut self, x: &Named, along: char) -> Result<Named> {
        Ok(x.with(self.draw.b.log_softmax(&x.value, &[x.axis(along)])?))
    }

    /// The element of each row at a position.
    fn pick(&mut self, x: &Named, positions: &Named) -> Result<Named> {
        let draw = &mut self.draw;
        let (positions, shape) = (draw.arrange(positions, "hi")?, draw.shape("hi"));
        let positions = draw.b.broadcast(&positions, &shape)?;
        let coordinates = x.axes.chars().map(|letter| match "hi".find(letter) {
            Some(axis) => Coordinate::Affine(Affine::axis(axis)),
            None => Coordinate::Lookup(positions.clone()),
        });
        Ok(Named {
            value: draw.b.gather(&x.value, &shape, &coordinates.collect::<Vec<_>>())?,
            axes: "hi".into(),
        })
    }

    /// Cross-entropy, with any of: labels that count from the end or are ignored, smoothing, a z-loss and an entropy.
    fn loss(&mut self) -> Result<Named> {
        let logits = if self.is_extreme { self.masked_scores()? } else { self.scores()? };
        let (total, logarithms) = (self.log_sum_exp(&logits, "j")?, self.log_softmax(&logits, 'j')?);
        let mut labels = self.draw.input("labels", DType::I64, "hi")?;
        if self.draw.rng.bool() {
            labels = self.draw.map(Func::Neg, &[&labels])?;
        }
        let mut y = match self.draw.rng.bool() {
            true => self.pick(&logarithms, &labels)?,
            false => self.pick(&logits, &labels).and_then(|picked| self.draw.subtract(&picked, &total))?,
        };
        let draw = &mut self.draw;
        let extra = match draw.rng.u8(..5) {
            0 => Some(draw.reduce(Reduction::Sum, &logarithms, "j")?),
            1 => Some(draw.map(Func::Mul, &[&total, &total])?),
            2 => {
                let p = if draw.rng.bool() {
                    softmax(draw, &logits)?
                } else {
                    draw.map(Func::Exp, &[&logarithms])?
                };
                let terms = draw.map(Func::Mul, &[&p, &logarithms])?;
                Some(draw.reduce(Reduction::Sum, &terms, "j")?)
            }
            _ => None,
        };
        if let Some(extra) = extra {
            y = draw.scale(&extra, 0.1).and_then(|extra| draw.map(Func::Add, &[&y, &extra]))?;
        }
        let is_counted = draw.input("is_counted", DType::Bool, "i")?;
        if draw.rng.bool() { self.choose(&is_counted, &y, 0.0) } else { Ok(y) }
    }

    /// The first position of a NaN or else of `best`, or with `Reduction::Max` the last.
    fn position(&mut self, x: &Named, best: &Named, which: Reduction) -> Result<Named> {
        let draw = &mut self.draw;
        let (is_equal, is_nan) = (draw.map(Func::Eq, &[x, best])?, draw.map(Func::IsNan, &[x])?);
        let (is_best, j) = (draw.map(Func::Or, &[&is_equal, &is_nan])?, draw.iota('j')?);
        let end = if which == Reduction::Min { draw.size("j") - 1 } else { 0.into() };
        let end = Named { value: draw.b.length(&end), axes: String::new() };
        let positions = draw.map(Func::Select, &[&is_best, &j, &end])?;
        draw.reduce(which, &positions, "j")
    }

    fn extreme(&mut self) -> Result<Named> {
        // Equal keys tie with a slope, and a ceiling makes ties without one.
        if self.draw.one_in(3) {
            let (j, axis) = (self.draw.iota('j')?, self.k.axis('j'));
            let repeated = self.draw.with_number(Func::Min, &j, 1.0)?;
            self.k.value = self.draw.b.take(&self.k.value, axis, &repeated.value)?;
        }
        let (mut scores, which) = (self.masked_scores()?, self.draw.pick(&[Reduction::Max, Reduction::Min]));
        if self.draw.one_in(4) {
            scores = self.draw.with_number(Func::Min, &scores, 0.25)?;
        }
        if which == Reduction::Min {
            scores = self.draw.map(Func::Neg, &[&scores])?;
        }
        let best = self.draw.reduce(which, &scores, "j")?;
        if self.draw.rng.bool() {
            return Ok(best);
        }
        let first = self.position(&scores, &best, Reduction::Min)?;
        self.draw.output("first", &first)?;
        if self.draw.rng.bool() { self.pick(&scores, &first) } else { Ok(best) }
    }

    /// Folds along both sides, and any diagonal.
    fn contrast(&mut self) -> Result<Named> {
        let scores = self.scores()?;
        let (rows, columns) = (self.log_sum_exp(&scores, "j")?, self.log_sum_exp(&scores, "i")?);
        let draw = &mut self.draw;
        draw.output("columns", &columns)?;
        if draw.size("i") != draw.size("j") {
            return Ok(rows);
        }
        let coordinates: Vec<Affine> =
            scores.axes.chars().map(|letter| Affine::axis((letter != 'h').into())).collect();
        let value = draw.b.reindex(&scores.value, &draw.shape("hi"), &coordinates, None)?;
        draw.subtract(&rows, &Named { value, axes: "hi".into() })
    }

    fn look_alike(&mut self) -> Result<Named> {
        let scores = self.scores()?;
        let capped = self.draw.with_number(Func::Min, &scores, 0.25)?;
        let (v, best) = (self.draw.input("v", F32, "hjw")?, self.draw.reduce(Reduction::Max, &capped, "j")?);
        match self.draw.rng.u8(..8) {
            // The last of the greatest, and the first at another matrix's maximum.
            0 => self.position(&capped, &best, Reduction::Max).and_then(|last| self.pick(&scores, &last)),
            1 => self.position(&scores, &best, Reduction::Min).and_then(|first| self.pick(&scores, &first)),
            // The element of one matrix where another is greatest.
            2 => self.position(&capped, &best, Reduction::Min).and_then(|first| self.pick(&scores, &first)),
            // Statistics of columns, within a sum along rows.
            3 => self.log_softmax(&scores, 'i').and_then(|x| self.draw.reduce(Reduction::Sum, &x, "j")),
            4 => {
                let p = scores.with(self.draw.b.softmax(&scores.value, &[scores.axis('i')])?);
                let terms = self.draw.map(Func::Mul, &[&p, &capped])?;
                self.draw.reduce(Reduction::Sum, &terms, "j")
            }
            // A log-softmax that is shifted by the maximum of something else.
            5 => {
                let shifted = self.draw.map(Func::Sub, &[&scores, &best])?;
                let total = self.draw.fold(&capped, "j", |b, x, axes| b.log_sum_exp(x, axes))?;
                let logarithms = self.draw.map(Func::Sub, &[&shifted, &total])?;
                self.draw.reduce(Reduction::Sum, &logarithms, "j")
            }
            // A normaliser of other weights.
            6 => {
                let weights = self.draw.map(Func::Sigmoid, &[&scores])?;
                let total = self.draw.reduce(Reduction::Sum, &capped, "j")?;
                self.draw.product(&weights, &v, "j").and_then(|sum| self.draw.map(Func::Mul, &[&sum, &total]))
            }
            // Two products with a mask between them, which cannot be regrouped.
            _ => {
                let visible = self.draw.input("visible", DType::Bool, "ij")?;
                self.choose(&visible, &scores, 0.0).and_then(|weights| self.draw.product(&weights, &v, "j"))
            }
        }
    }
}

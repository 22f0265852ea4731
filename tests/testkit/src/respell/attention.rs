//! Attention over batch `b`, heads `h`, groups `g`, queries `i`, keys `j`, depth `d` and width `w`.

use einfuse_ir::{Builder, Result};
use einfuse_plan::{DType, Func, Reduction};

use crate::draw::{Draw, Named};

const F32: DType = DType::F32;

pub fn attention(builder: &mut Builder, seed: u64) -> Result<()> {
    let draw = &mut Draw::new(builder, seed);
    draw.declare('b', &[1, 2, 0]);
    let heads = draw.declare('h', &[1, 2, 3]).as_const().unwrap_or(1);
    draw.declare('g', &[1, 1, 2]);
    draw.declare('i', &[1, 3, 5, 0, 0]);
    draw.declare('j', &[2, 5, 70, 0, 0]);
    draw.declare('d', &[4, 5, 8]);
    draw.declare('w', &[3, 8]);

    let q = draw.input("q", F32, "bhgid")?;
    let shared = if draw.one_in(6) { "b" } else { "bh" };
    let mut operands = vec![q];
    for (name, own) in [("k", "jd"), ("v", "jw")] {
        let mut x = draw.input(name, F32, &[shared, own].concat())?;
        if draw.rng.bool() {
            // Grouped heads, repeated in memory as far as the graph can tell.
            let axes = draw.shuffled(&["bhg", own].concat());
            let arranged = draw.arrange(&x, &axes)?;
            x = Named { value: draw.b.broadcast(&arranged, &draw.shape(&axes))?, axes };
        }
        operands.push(x);
    }
    operands.extend([draw.input("bias", F32, "hij")?, draw.input("keep", DType::Bool, "bj")?]);

    let output = if heads > 1 && draw.one_in(5) {
        let spelling = draw.rng.clone();
        let one_head = |head| {
            draw.rng = spelling.clone();
            let own = operands
                .iter()
                .map(|x| if x.axes.contains('h') { draw.at(x, 'h', head) } else { Ok(x.clone()) });
            let own: Vec<Named> = own.collect::<Result<_>>()?;
            attend(draw, &own, false)
        };
        let pieces: Vec<Named> = (0..heads).map(one_head).collect::<Result<_>>()?;
        draw.stack(&pieces, 'h')?
    } else {
        attend(draw, &operands, true)?
    };
    draw.output("out", &output)
}

fn attend(draw: &mut Draw, operands: &[Named], may_output_statistics: bool) -> Result<Named> {
    let [q, k, v, bias, keep] = operands else { unreachable!("there are five operands") };
    let factors =
        draw.pick(&[[1.0, 1.0, 1.0], [0.3, 1.0, 1.0], [1.0, 0.3, 1.0], [0.5, 0.6, 1.0], [1.0, 1.0, 0.3]]);
    let (q, k) = (draw.scale(q, factors[0])?, draw.scale(k, factors[1])?);
    let product = draw.product(&q, &k, "d")?;
    let mut scores = draw.scale(&product, factors[2])?;
    if draw.one_in(4) {
        let inner = draw.scale(&scores, 0.5)?;
        let capped = draw.map(Func::Tanh, &[&inner])?;
        scores = draw.scale(&capped, 2.0)?;
    }
    if draw.one_in(3) {
        scores = draw.map(Func::Add, &[&scores, bias])?;
    }
    let (i, j) = (draw.iota('i')?, draw.iota('j')?);
    let distance = draw.map(Func::Sub, &[&i, &j])?;
    if draw.one_in(4) {
        let far = draw.map(Func::Abs, &[&distance])?;
        let far = draw.map(Func::Cast(F32), &[&far])?;
        let penalty = draw.scale(&far, 0.125)?;
        scores = draw.subtract(&scores, &penalty)?;
    }
    // Forms that are not stable cannot take a row that is all masked by the lowest float.
    let form = draw.rng.u8(..8);
    let fill = if form < 4 && draw.rng.bool() { f32::MIN.into() } else { f64::NEG_INFINITY };
    let visible = match draw.rng.u8(..5) {
        0 => Some(draw.map(Func::Le, &[&j, &i])?),
        1 => {
            let (causal, near) =
                (draw.map(Func::Le, &[&j, &i])?, draw.with_number(Func::Lt, &distance, 3.0)?);
            Some(draw.map(Func::And, &[&causal, &near])?)
        }
        2 => Some(keep.clone()),
        _ => None,
    };
    if let Some(visible) = &visible {
        scores = mask(draw, &scores, visible, fill)?;
    }

    if form == 0 {
        let axes = draw.shuffled(&scores.axes);
        let arranged = Named { value: draw.arrange(&scores, &axes)?, axes };
        let mut p = arranged.with(draw.b.softmax(&arranged.value, &[arranged.axis('j')])?);
        if draw.one_in(3) {
            let (is_nan, zero) = (draw.map(Func::IsNan, &[&p])?, draw.number(F32, 0.0));
            p = draw.map(Func::Select, &[&is_nan, &zero, &p])?;
        } else if draw.one_in(4) {
            let (max, zero) = (draw.reduce(Reduction::Max, &arranged, "j")?, draw.number(F32, 0.0));
            let is_empty = draw.with_number(Func::Eq, &max, f64::NEG_INFINITY)?;
            p = draw.map(Func::Select, &[&is_empty, &zero, &p])?;
        } else if let Some(visible) = visible.filter(|_| draw.rng.bool()) {
            let zero = draw.number(F32, 0.0);
            p = draw.map(Func::Select, &[&visible, &p, &zero])?;
        } else if draw.rng.bool() {
            // With one query, a gate on the keys of grouped heads is a gate on each score.
            let (operand, over) =
                if draw.size("i").is_one() || draw.rng.bool() { (&q, "d") } else { (v, "w") };
            let gate = draw.reduce(Reduction::Max, operand, over)?;
            p = draw.map(Func::Mul, &[&gate, &p])?;
        }
        return draw.product(&p, v, "j");
    }
    let max = draw.reduce(Reduction::Max, &scores, "j")?;
    let shifted = if form == 4 { scores.clone() } else { draw.subtract(&scores, &max)? };
    let exponentials = if draw.one_in(5) {
        let (two, bits) = (draw.number(F32, 2.0), draw.scale(&shifted, std::f64::consts::LOG2_E)?);
        draw.map(Func::Pow, &[&two, &bits])?
    } else {
        draw.map(Func::Exp, &[&shifted])?
    };
    let sum = draw.reduce(Reduction::Sum, &exponentials, "j")?;
    let log_probabilities = match form {
        1 | 4 if draw.rng.bool() => {
            let unnormalised = draw.product(&exponentials, v, "j")?;
            return draw.divide(&unnormalised, &sum);
        }
        1 | 2 | 4 => {
            let p = draw.divide(&exponentials, &sum)?;
            return draw.product(&p, v, "j");
        }
        3 => scores.with(draw.b.log_softmax(&scores.value, &[scores.axis('j')])?),
        _ => {
            let exponentials = draw.map(Func::Exp, &[&shifted])?;
            let sum = draw.reduce(Reduction::Sum, &exponentials, "j")?;
            let log_sum = draw.map(Func::Log, &[&sum])?;
            let total = match form {
                5 => draw.map(Func::Add, &[&max, &log_sum])?,
                _ => draw.fold(&scores, "j", |b, x, axes| b.log_sum_exp(x, axes))?,
            };
            if may_output_statistics && form == 6 {
                draw.output("lse", &total)?;
            }
            if form == 7 { draw.subtract(&shifted, &log_sum)? } else { draw.subtract(&scores, &total)? }
        }
    };
    let p = draw.map(Func::Exp, &[&log_probabilities])?;
    draw.product(&p, v, "j")
}

/// Relatives of attention, whose products should all end up inside attention kernels.
pub fn attention_variant(builder: &mut Builder, seed: u64) -> Result<()> {
    let draw = &mut Draw::new(builder, seed);
    for (letter, extents) in [('h', [2, 3]), ('i', [0, 0]), ('j', [0, 0]), ('d', [4, 8]), ('w', [3, 8])] {
        draw.declare(letter, &extents);
    }
    let (q, v) = (draw.input("q", F32, "hid")?, draw.input("v", F32, "hjw")?);
    let mut scores_with = |name| draw.input(name, F32, "hjd").and_then(|k| draw.product(&q, &k, "d"));
    let (scores, others) = (scores_with("k")?, scores_with("other_k")?);
    let output = match draw.rng.u8(..5) {
        0 => {
            let (first, second) = (softmax(draw, &scores)?, softmax(draw, &others)?);
            let (second, func) = (draw.scale(&second, 0.5)?, draw.pick(&[Func::Add, Func::Sub]));
            let p = draw.map(func, &[&first, &second])?;
            draw.product(&p, &v, "j")?
        }
        1 => {
            let other_v = draw.input("other_v", F32, "hjw")?;
            let (scores, v) = (along_keys(draw, [&scores, &others])?, along_keys(draw, [&v, &other_v])?);
            draw.extents.insert(0, ('j', draw.size("j") * 2));
            let p = softmax(draw, &scores)?;
            draw.product(&p, &v, "j")?
        }
        2 => {
            let p = softmax(draw, &scores)?;
            draw.product(&p, &v, "hj")?
        }
        _ => {
            let weights = changed_exponentials(draw, &scores)?;
            let sum = draw.reduce(Reduction::Sum, &weights, "j")?;
            let p = draw.divide(&weights, &sum)?;
            draw.product(&p, &v, "j")?
        }
    };
    draw.output("out", &output)
}

pub(super) fn softmax(draw: &mut Draw, scores: &Named) -> Result<Named> {
    Ok(scores.with(draw.b.softmax(&scores.value, &[scores.axis('j')])?))
}

fn along_keys(draw: &mut Draw, [first, second]: [&Named; 2]) -> Result<Named> {
    let pieces = [first.value.clone(), draw.arrange(second, &first.axes)?];
    Ok(first.with(draw.b.concat(&pieces, first.axis('j'))?))
}

/// Exponentials that are masked or biased afterwards, rather than in the scores.
fn changed_exponentials(draw: &mut Draw, scores: &Named) -> Result<Named> {
    let (exponentials, keep) = (draw.map(Func::Exp, &[scores])?, draw.input("keep", DType::Bool, "j")?);
    let (func, other) = match draw.rng.u8(..4) {
        0 => return draw.map(Func::Abs, &[&exponentials]),
        1 => {
            let zero = draw.number(F32, 0.0);
            return draw.map(Func::Select, &[&keep, &exponentials, &zero]);
        }
        2 => (Func::Mul, draw.map(Func::Cast(F32), &[&keep])?),
        _ => {
            let bias = draw.input("bias", F32, "ij")?;
            (draw.pick(&[Func::Mul, Func::Div]), draw.map(Func::Exp, &[&bias])?)
        }
    };
    draw.map(func, &[&exponentials, &other])
}

pub(super) fn mask(draw: &mut Draw, scores: &Named, visible: &Named, fill: f64) -> Result<Named> {
    let (zero, fill) = (draw.number(F32, 0.0), draw.number(F32, fill));
    match draw.rng.u8(..3) {
        0 => draw.map(Func::Select, &[visible, scores, &fill]),
        1 => {
            let hidden = draw.map(Func::Not, &[visible])?;
            draw.map(Func::Select, &[&hidden, &fill, scores])
        }
        _ => {
            let bias = draw.map(Func::Select, &[visible, &zero, &fill])?;
            draw.map(Func::Add, &[scores, &bias])
        }
    }
}

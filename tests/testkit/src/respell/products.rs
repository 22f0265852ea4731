//! Per-head products and convolutions.

use einfuse_ir::{Builder, Result};
use einfuse_plan::{Affine, DType, Dim, Func, Scalar, Tensor};

use crate::draw::{Draw, Named};

/// Rows `t` of heads `h`, from width `a` to width `r`.
pub fn head_matmul(builder: &mut Builder, seed: u64) -> Result<()> {
    let draw = &mut Draw::new(builder, seed);
    draw.declare('t', &[2, 7, 0]);
    let [heads, a, r] =
        ['h', 'a', 'r'].map(|letter| draw.declare(letter, &[2, 3, 4, 8]).as_const().unwrap_or(1));
    let axes = draw.pick(&["tha", "tah", "aht"]).to_owned();
    let x = Named { value: draw.b.input("x".into(), DType::F32, &draw.shape(&axes))?, axes };
    let y = match draw.rng.u8(..4) {
        0 => {
            let (w, spelling) = (draw.operand("w", "har")?, draw.rng.clone());
            let one_head = |head| {
                draw.rng = spelling.clone();
                let (x, w) = (draw.at(&x, 'h', head)?, draw.at(&w, 'h', head)?);
                draw.product(&x, &w, "a")
            };
            let pieces: Vec<Named> = (0..heads).map(one_head).collect::<Result<_>>()?;
            draw.stack(&pieces, 'h')?
        }
        1 => {
            let columns = heads * r;
            let on_diagonal = |at: i64| at / columns / a == at % columns / r;
            let entries = (0..heads * a * columns)
                .map(|at| Scalar::Float(if on_diagonal(at) { draw.rng.f64() + 0.1 } else { 0.0 }));
            let dense = Tensor::from_scalars(DType::F32, entries);
            let dense = draw.b.constant(&dense);
            let (x, w) =
                (draw.arrange(&x, "tha")?, draw.b.reshape(&dense, &[heads * a, columns].map(Dim::new))?);
            let x = draw.b.reshape(&x, &[draw.size("t"), draw.size("ha")])?;
            let y = draw.b.matmul(&x, &w)?;
            Named { value: draw.b.reshape(&y, &draw.shape("thr"))?, axes: "thr".into() }
        }
        _ => {
            let w = draw.operand("w", "har")?;
            draw.product(&x, &w, "a")?
        }
    };
    draw.output("y", &y)
}

/// Images `n` of channels `c` and pixels `y`, `x`, through taps `r`, `s`, to channels `k` at `p`, `q`.
pub fn conv(builder: &mut Builder, seed: u64) -> Result<()> {
    let draw = &mut Draw::new(builder, seed);
    draw.declare('n', &[1, 2, 0]);
    draw.declare('c', &[2, 3, 4]);
    draw.declare('k', &[2, 5]);
    let is_depthwise = draw.one_in(4);
    let (mut moves, mut padding, mut is_roomy) = (Vec::new(), Vec::new(), true);
    for [pixel, output, tap] in [['y', 'p', 'r'], ['x', 'q', 's']] {
        let (stride, dilation, before) =
            (draw.pick(&[1, 1, 2]), draw.pick(&[1, 1, 2]), draw.pick(&[0, 1, 2]));
        let [outputs, taps] =
            [(output, &[4, 5][..]), (tap, &[3])].map(|(letter, options)| draw.declare(letter, options));
        let reach = ((outputs - 1) * stride + (taps - 1) * dilation + 1).as_const().unwrap_or(1);
        let after = draw.pick(&[0, before]);
        draw.declare(pixel, &[reach - before - after]);
        is_roomy &= reach - before - after > 3 * dilation;
        moves.push((stride, dilation));
        padding.push((Dim::new(before), Dim::new(after)));
    }
    let x = draw.input("x", DType::F32, "ncyx")?;
    let w = draw.operand("w", if is_depthwise { "crs" } else { "kcrs" })?;
    let (x, none) = (draw.arrange(&x, "ncyx")?, (Dim::ZERO, Dim::ZERO));
    let padded = draw.b.pad(&x, &[vec![none; 2], padding.clone()].concat(), Scalar::Float(0.0))?;

    let pixel = |n: usize| Affine::new(0, [(2 + n, Dim::new(moves[n].0)), (4 + n, Dim::new(moves[n].1))]);
    let windows = draw.b.reindex(
        &padded,
        &draw.shape("ncpqrs"),
        &[Affine::axis(0), Affine::axis(1), pixel(0), pixel(1)],
        None,
    )?;
    // In an image no wider than the filter, a shift past the end of one row is also a shift to the next.
    let pads_each_shift = is_roomy && draw.one_in(3);
    let (windows, channels) =
        (Named { value: windows, axes: "ncpqrs".into() }, if is_depthwise { "" } else { "c" });
    let y = if draw.rng.bool() {
        let mut windows = windows;
        if draw.one_in(3) {
            let shifts: Vec<Named> = (0..3).map(|tap| draw.at(&windows, 's', tap)).collect::<Result<_>>()?;
            windows = draw.stack(&shifts, 's')?;
        }
        let over = draw.shuffled(&[channels, "rs"].concat());
        draw.product(&windows, &w, &over)?
    } else {
        let mut taps: Vec<i64> = (0..9).collect();
        draw.rng.shuffle(&mut taps);
        let (spelling, mut sum) = (draw.rng.clone(), None);
        for tap in taps {
            draw.rng = spelling.clone();
            let mut cut = |x: &Named| draw.at(x, 'r', tap / 3).and_then(|row| draw.at(&row, 's', tap % 3));
            let (mut slice, w) = (cut(&windows)?, cut(&w)?);
            if pads_each_shift {
                let shifted = |n: usize, tap: i64| {
                    Affine::new(-&padding[n].0 + tap * moves[n].1, [(2 + n, Dim::new(moves[n].0))])
                };
                let coordinates =
                    [Affine::axis(0), Affine::axis(1), shifted(0, tap / 3), shifted(1, tap % 3)];
                slice.value =
                    draw.b.reindex(&x, &slice.value.shape, &coordinates, Some(Scalar::Float(0.0)))?;
            }
            let term = if is_depthwise {
                draw.map(Func::Mul, &[&slice, &w])?
            } else {
                draw.product(&slice, &w, "c")?
            };
            sum = Some(match sum {
                Some(sum) => draw.map(Func::Add, &[&sum, &term])?,
                None => term,
            });
        }
        sum.expect("there are taps")
    };
    draw.output("y", &y)
}

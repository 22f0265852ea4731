//! A deep model, for measuring how planning scales.

use einfuse_ir::{Builder, Result};
use einfuse_plan::{DType, Func, Reduction};

use crate::draw::{Draw, Named};

/// Residual layers of attention, with its softmax written by hand, over tokens `i` and `j` and features `c`.
pub fn transformer(builder: &mut Builder, layers: usize) -> Result<()> {
    let draw = &mut Draw::new(builder, 0);
    for (letter, extent) in [('i', 0), ('j', 0), ('c', 8), ('h', 2), ('d', 4), ('w', 4)] {
        draw.declare(letter, &[extent]);
    }
    let mut x = draw.input("x", DType::F32, "ic")?;
    for _ in 0..layers {
        let keys = Named { axes: x.axes.replace('i', "j"), ..x.clone() };
        let (q, k, v) = (
            project(draw, &x, "chd", "c")?,
            project(draw, &keys, "chd", "c")?,
            project(draw, &keys, "chw", "c")?,
        );
        let scores = draw.product(&q, &k, "d")?;
        let max = draw.reduce(Reduction::Max, &scores, "j")?;
        let shifted = draw.subtract(&scores, &max)?;
        let exponentials = draw.map(Func::Exp, &[&shifted])?;
        let sum = draw.reduce(Reduction::Sum, &exponentials, "j")?;
        let p = draw.divide(&exponentials, &sum)?;
        let mixed = draw.product(&p, &v, "j")?;
        let update = project(draw, &mixed, "hwc", "hw")?;
        x = draw.map(Func::Add, &[&x, &update])?;
    }
    draw.output("y", &x)
}

fn project(draw: &mut Draw, x: &Named, axes: &str, over: &str) -> Result<Named> {
    let w = Named { value: draw.constant(&draw.shape(axes))?, axes: axes.into() };
    draw.product(x, &w, over)
}

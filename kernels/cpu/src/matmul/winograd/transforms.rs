//! The three transforms. Along one side, two outputs of the pixels `d` and the taps `g` are
//!
//! ```text
//! m₀ = (d₀ − d₂)·g₀    m₁ = (d₁ + d₂)·(g₀ + g₁ + g₂)/2    m₂ = (d₂ − d₁)·(g₀ − g₁ + g₂)/2    m₃ = (d₁ − d₃)·g₂
//! y₀ = m₀ + m₁ + m₂    y₁ = m₁ − m₂ − m₃
//! ```
//!
//! and a square applies that down its columns and then along its rows.

use crate::simd::{Vector, inlined};

/// The products for each square.
pub(super) const PLANES: usize = 16;

/// For each of the products, a matrix with a row for each square.
#[derive(Clone, Copy)]
pub(super) struct Planes {
    pub start: *mut f32,
    pub stride: usize,
    /// Whole vectors.
    pub pitch: usize,
}

impl Planes {
    #[inline(always)]
    pub fn plane(self, plane: usize) -> *mut f32 {
        self.start.wrapping_add(plane * self.stride)
    }
}

pub(super) struct Transforms {
    /// `inputs(pixels, channels, to)` takes the four rows of pixels under some squares that lie side by side.
    pub inputs: unsafe fn(&[*const f32], usize, Planes),
    /// `outputs(from, squares, columns, to)` gives their two rows of outputs, with the planes' pitch, and says
    /// whether all are finite.
    pub outputs: unsafe fn(Planes, usize, usize, *mut f32) -> bool,
}

impl Transforms {
    pub fn new<V: Vector>() -> Self {
        Self { inputs: inputs::<V>, outputs: outputs::<V> }
    }
}

/// Turns nine matrices of taps, end to end, into [`PLANES`] matrices.
pub(super) fn transform_filters(taps: &[f32], planes: &mut [f32]) {
    let len = planes.len() / PLANES;
    for i in 0..len {
        let tap = |y: usize, x: usize| taps[(3 * y + x) * len + i];
        let down = |x| filter_side(tap(0, x), tap(1, x), tap(2, x));
        let (a, b, c) = (down(0), down(1), down(2));
        for y in 0..4 {
            for (x, value) in filter_side(a[y], b[y], c[y]).into_iter().enumerate() {
                planes[(4 * y + x) * len + i] = value;
            }
        }
    }
}

#[inline(always)]
fn filter_side(a: f32, b: f32, c: f32) -> [f32; 4] {
    [a, 0.5 * (a + c + b), 0.5 * (a + c - b), c]
}

#[inline(always)]
fn input_side<V: Vector>(a: V, b: V, c: V, d: V) -> [V; 4] {
    [a.sub(c), b.add(c), c.sub(b), b.sub(d)]
}

#[inline(always)]
fn output_side<V: Vector>(a: V, b: V, c: V, d: V) -> [V; 2] {
    [a.add(b).add(c), b.sub(c).sub(d)]
}

unsafe fn inputs<V: Vector>(pixels: &[*const f32], channels: usize, to: Planes) {
    let length = pixels.len() / 4;
    // SAFETY: the caller vouches for the pixels' channels, and for a row of the planes for each square.
    V::enable(inlined!(move || unsafe {
        for square in 0..length / 2 - 1 {
            let transform = inlined!(|channel: usize, count: usize| {
                let pixel = inlined!(|y: usize, x: usize| {
                    V::load_first(pixels.get_unchecked(y * length + 2 * square + x).add(channel), count)
                });
                let down = inlined!(|x| input_side(pixel(0, x), pixel(1, x), pixel(2, x), pixel(3, x)));
                let (a, b, c, d) = (down(0), down(1), down(2), down(3));
                for y in 0..4 {
                    for (x, value) in input_side(a[y], b[y], c[y], d[y]).into_iter().enumerate() {
                        value.store(to.plane(4 * y + x).add(square * to.pitch + channel));
                    }
                }
            });
            let rest = channels % V::LANES;
            for vector in 0..channels / V::LANES {
                transform(vector * V::LANES, V::LANES);
            }
            if rest > 0 {
                transform(channels - rest, rest);
            }
        }
    }))
}

unsafe fn outputs<V: Vector>(from: Planes, squares: usize, columns: usize, to: *mut f32) -> bool {
    // SAFETY: the caller vouches for the planes, and for room for four rows of each square.
    V::enable(inlined!(move || unsafe {
        // Zero, or NaN.
        let mut probe = V::zero();
        for square in 0..squares {
            for column in (0..columns).step_by(V::LANES) {
                let product = inlined!(|y: usize, x: usize| {
                    V::load(from.plane(4 * y + x).add(square * from.pitch + column))
                });
                let down =
                    inlined!(|x| output_side(product(0, x), product(1, x), product(2, x), product(3, x)));
                let (a, b, c, d) = (down(0), down(1), down(2), down(3));
                for y in 0..2 {
                    let [left, right] = output_side(a[y], b[y], c[y], d[y]);
                    let to = to.add(2 * (y * squares + square) * from.pitch + column);
                    left.store(to);
                    right.store(to.add(from.pitch));
                    probe = left.add(right).mul_add(V::zero(), probe);
                }
            }
        }
        probe.fold(&inlined!(|a: V, b: V| a.add(b))) == 0.0
    }))
}

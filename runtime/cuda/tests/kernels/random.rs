//! Seeded random steps: any extents, static or not, in any layout, against the CPU.

use einfuse_plan::*;

use crate::attention::{attention, band, bias};
use crate::harness::{check, tolerance};
use crate::loops::norm_and_softmax;
use crate::matmul::product;
use crate::sketch::Sketch;

/// Each costs a compilation, so the default is few. `EINFUSE_TEST_SEEDS=FIRST..END` runs others.
pub fn seeds() -> std::ops::Range<u64> {
    let range = std::env::var("EINFUSE_TEST_SEEDS").unwrap_or("0..8".into());
    let (first, end) = range.split_once("..").expect("a range such as 0..100");
    first.parse().unwrap()..end.parse().unwrap()
}

pub struct Dice(pub u64);

impl Dice {
    pub fn below(&mut self, count: usize) -> usize {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        ((self.0 ^ self.0 >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 33) as usize % count
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    /// An extent for each long and each short axis. Some are left out, and some are named dimensions.
    pub fn axes(&mut self, long: &str, short: &str) -> String {
        let long = long.chars().map(|axis| (axis, &[0, 1, 7, 8, 16, 24, 33, 40, 64, 72, 130][..]));
        let axes = long.chain(short.chars().map(|axis| (axis, &[0, 0, 0, 2, 3, 4, 8][..])));
        let describe = |(axis, extents)| match self.pick(extents) {
            0 => String::new(),
            extent => {
                format!("{axis}={}{extent} ", if extent == 1 { "?" } else { self.pick(&["", "", "", "?"]) })
            }
        };
        axes.map(describe).collect()
    }

    pub fn shuffle(&mut self, layout: &str) -> String {
        let mut letters: Vec<_> = layout.chars().collect();
        (0..layout.len()).map(|_| letters.remove(self.below(letters.len()))).collect()
    }

    /// An operand in any order, perhaps reversed along an axis, broadcast along one, or of another type.
    pub fn operand(&mut self, s: &mut Sketch, math: Math, axes: &str) -> Operand {
        let layout = self.shuffle(axes);
        let layout = &layout[usize::from(self.below(8) == 0)..];
        let converts = math.accumulator() == DType::F32 && self.below(5) == 0;
        let dtype = if converts { self.pick(&[DType::F32, DType::F16]) } else { math.storage() };
        let is_weight = s.extent(layout).as_const().is_some() && self.below(2) == 0;
        let mut operand = if is_weight { s.weight(dtype, layout) } else { s.input(dtype, layout) };
        let letter = &layout[self.below(layout.len())..][..1];
        if let (&[axis], 0) = (&s.axes(letter)[..], self.below(4)) {
            let reversed = Affine::new(s.extent(letter) - 1, [(axis, Dim::new(-1))]);
            operand.index = operand
                .index
                .substitute(|other| if other == axis { reversed.clone() } else { Affine::axis(other) });
        }
        operand
    }
}

const FLOATS: [Math; 5] = [Math::F16, Math::Bf16, Math::Tf32, Math::F32, Math::F64];

#[test]
#[ignore = "needs NVRTC"]
fn random_products() {
    for seed in seeds() {
        let mut dice = Dice(seed);
        let (axes, math) = (dice.axes("mnk", "byoc"), dice.pick(&FLOATS));
        let mut s = Sketch::new(&axes);
        let operands = ["bmykc", "bkcno"].map(|axes| dice.operand(&mut s, math, axes));
        product(&mut s, math, operands, &dice.shuffle("bmyno"), Form::Plain);
        check(&s, dice.pick(&[1, 108]), 4.0 * tolerance(math), &format!("seed {seed}: {math:?} {axes}"));
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn random_attention() {
    for seed in seeds() {
        let mut dice = Dice(seed);
        let (axes, math) = (dice.axes("ijde", "bgl"), dice.pick(&FLOATS));
        let s = attention(&axes, math, |s, kernel| {
            let [q, k, v] = ["bgid", "bjld", "bjle"].map(|axes| dice.operand(s, math, axes));
            (kernel.q, kernel.k, kernel.v) = (q, k, Some(v));
            kernel.cleared = ClearedRows::ALL[dice.below(3)];
            if kernel.keys.len() == 1 && !kernel.queries.is_empty() {
                band(
                    s,
                    kernel,
                    dice.pick(&[None, Some(-9), Some(70)]),
                    dice.pick(&[None, Some(0), Some(75)]),
                );
            }
            if dice.below(2) == 0 {
                bias(s, kernel, |i, j| if (i + j) % 3 == 0 { f32::MIN.into() } else { (j % 5) as f64 });
            }
        });
        check(&s, dice.pick(&[1, 108]), 2.0 * tolerance(math), &format!("seed {seed}: {math:?} {axes}"));
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn random_rows() {
    for seed in seeds() {
        let mut dice = Dice(seed);
        let (axes, layout) =
            (dice.axes("rd", "q") + dice.pick(&["c=2", "c=?3", "c=16", "c=50"]), dice.shuffle("qrcd"));
        let s = norm_and_softmax(&axes, dice.pick(&[DType::F16, DType::F32, DType::F64]), &layout);
        check(&s, dice.pick(&[1, 108]), 2e-5, &format!("seed {seed}: {axes} as {layout}"));
    }
}

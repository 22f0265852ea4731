//! Products that do more than the CPU's: paired sums, stores of slices, and totals. They are checked in `f64`.

use einfuse_plan::*;

use crate::harness::{Implementations, assert_close, engine_as, inputs, run};
use crate::sketch::{Sketch, apply};

/// Where the second `b` of a product lies. The columns are `h` heads of `n`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Second {
    None,
    /// In another input, or another weight.
    Input,
    Weight,
    /// In the other half of each head.
    Halves,
    /// In the odd columns.
    Odd,
}

/// `y = factor[m] · product − 2 · paired`, over `m` rows, `h · n` columns and a depth of `k`.
#[derive(Clone, Copy, Debug)]
pub struct Case {
    pub axes: &'static str,
    pub math: Math,
    pub second: Second,
    pub depth_major: bool,
    /// What is made of `y`: `y` stores it, and `t` its transpose. `s` stores the first head in one place, and scatters
    /// the rows of the others. `r` and `c` sum it and its square for each row, and for each column.
    pub results: &'static str,
}

impl Case {
    pub fn new(axes: &'static str, second: Second, results: &'static str) -> Self {
        Self { axes, math: Math::Bf16, second, depth_major: true, results }
    }

    fn sides(&self, s: &mut Sketch) -> (Operand, Option<Operand>) {
        let (dtype, layout) = (self.math.storage(), if self.depth_major { "hnk" } else { "khn" });
        let (columns, n) = (s.extent("hn") * 2, s.extent("n"));
        let (pitch, step) =
            if self.depth_major { (s.extent("k"), Dim::ONE) } else { (Dim::ONE, columns.clone()) };
        let (stride, distance) = match self.second {
            Second::None => return (s.input(dtype, layout), None),
            Second::Input => return (s.input(dtype, layout), Some(s.input(dtype, layout))),
            Second::Weight => return (s.weight(dtype, layout), Some(s.weight(dtype, layout))),
            Second::Halves => (1, n.clone()),
            Second::Odd => (2, Dim::ONE),
        };
        let buffer = s.buffer(dtype, columns * s.extent("k"), Place::Input(0));
        let terms = [(s.axis("h"), n * 2 * &pitch), (s.axis("n"), &pitch * stride), (s.axis("k"), step)];
        let side = |offset: Dim| Operand::new(buffer, Affine::new(offset, terms.clone()));
        (side(Dim::ZERO), Some(side(distance * &pitch)))
    }

    pub fn sketch(&self) -> Sketch {
        let (mut s, mut p, math) = (Sketch::new(self.axes), Program::default(), self.math);
        let (factor, a) = (s.input(DType::F32, "m"), s.input(math.storage(), "mk"));
        let (b, paired) = self.sides(&mut s);
        let (factor, product) = (s.load(&mut p, &factor), p.push(DType::F32, Op::Product));
        let mut y = apply(&mut p, Func::Mul, &[factor, product]);
        if paired.is_some() {
            let other = p.push(DType::F32, Op::PairedProduct);
            let twice = apply(&mut p, Func::Add, &[other, other]);
            y = apply(&mut p, Func::Sub, &[y, twice]);
        }
        let square = apply(&mut p, Func::Mul, &[y, y]);
        for result in self.results.chars() {
            match result {
                'y' => s.emit(&mut p, y, math.storage(), "mhn"),
                't' => s.emit(&mut p, y, math.storage(), "hnm"),
                's' => slices(&mut s, &mut p, y, math.storage()),
                _ => {
                    for value in [y, square] {
                        let to = s.output(DType::F32, if result == 'r' { "m" } else { "hn" });
                        p.totals.push(Store::new(value, to.buffer, to.index));
                    }
                }
            }
        }
        let [batch, rows, columns, depth] = ["", "m", "hn", "k"].map(|role| s.axes(role));
        let kernel = Matmul {
            batch,
            rows,
            columns,
            depth,
            a,
            b,
            paired,
            groups: None,
            math,
            epilogue: p,
            form: Form::Plain,
        };
        s.step(Kernel::Matmul(Box::new(kernel)));
        s
    }

    fn expected(&self, s: &Sketch, inputs: &[Tensor]) -> Vec<Tensor> {
        let (plan, size) = (s.plan(), |letters| s.extent(letters).eval(&s.sizes) as usize);
        let Kernel::Matmul(kernel) = &plan.steps[0].kernel else { unreachable!() };
        let (rows, columns, n, depth) = (size("m"), size("hn"), size("n"), size("k"));
        // An operand's vector along the depth, at each position of two other axes.
        let vectors = |operand: &Operand, [outer, inner]: [&str; 2], count: usize, inner_count: usize| {
            let tensor = match &plan.buffers[operand.buffer].place {
                Place::Weight(Weight::Stored(stored)) => &stored.0,
                Place::Input(input) => &inputs[*input],
                _ => unreachable!(),
            };
            let [outer, inner, k] =
                [outer, inner, "k"].map(|axis| operand.index.stride(s.axis(axis)).eval(&s.sizes) as usize);
            let start = |at| {
                operand.index.offset.eval(&s.sizes) as usize
                    + at / inner_count * outer
                    + at % inner_count * inner
            };
            Vec::from_iter(
                (0..count)
                    .map(|at| Vec::from_iter((0..depth).map(|d| tensor.get(start(at) + d * k).to_f64()))),
            )
        };
        let (a, side) = (vectors(&kernel.a, ["m", "m"], rows, 1), |b| vectors(b, ["h", "n"], columns, n));
        let (b, paired) = (side(&kernel.b), kernel.paired.as_ref().map(side));
        let dot = |row: usize, b: &Vec<f64>| a[row].iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
        let point = |row, column: usize| {
            inputs[0].get(row).to_f64() * dot(row, &b[column])
                - paired.as_ref().map_or(0.0, |b| 2.0 * dot(row, &b[column]))
        };
        let all = Vec::from_iter((0..rows * columns).map(|at| point(at / columns, at % columns)));
        let (y, rest) = (|row: usize, column: usize| all[row * columns + column], columns - n);

        let tensor = |dtype, len: usize, value: &dyn Fn(usize) -> f64| {
            Tensor::from_scalars(dtype, (0..len).map(|at| Scalar::Float(value(at))))
        };
        let (stored, powers) = (self.math.storage(), [1, 2].into_iter());
        let results = self.results.chars().flat_map(|result| match result {
            'y' => vec![tensor(stored, all.len(), &|at| all[at])],
            't' => vec![tensor(stored, all.len(), &|at| y(at % rows, at / rows))],
            's' => vec![
                tensor(stored, rows * n, &|at| y(at / n, at % n)),
                tensor(stored, rows * rest, &|at| y(rows - 1 - at / rest, n + at % rest)),
            ],
            'r' => Vec::from_iter(powers.clone().map(|power| {
                tensor(DType::F32, rows, &|row| (0..columns).map(|column| y(row, column).powi(power)).sum())
            })),
            _ => Vec::from_iter(powers.clone().map(|power| {
                tensor(DType::F32, columns, &|column| (0..rows).map(|row| y(row, column).powi(power)).sum())
            })),
        });
        results.collect()
    }

    /// Checks two runs, the second of which finds the counters as the first left them. Gives the main launch's reason,
    /// and the number of launches.
    pub fn check(&self, arch: &str, multiprocessors: u32) -> (String, usize) {
        let (s, case) = (self.sketch(), format!("{self:?} on {arch}"));
        let executable =
            engine_as(arch, multiprocessors).load(s.plan()).unwrap_or_else(|error| panic!("{case}: {error}"));
        let (inputs, ran) =
            (inputs(&s, &s.sizes), executable.implementations(&s.sizes).unwrap().remove(0).reason);
        let [first, second] = [0, 1]
            .map(|_| run(&executable, &s.sizes, &inputs).unwrap_or_else(|error| panic!("{case}: {error}")));
        assert_close(&first, &self.expected(&s, &inputs), 1e-3, &format!("{case} ({ran})"));
        assert!(first.iter().map(Tensor::bytes).eq(second.iter().map(Tensor::bytes)), "{case}");
        assert_eq!(
            ran.contains("wgmma"),
            arch == "sm_90" && self.math == Math::Bf16 && !ran.contains("few rows"),
            "{case}: {ran}"
        );
        (ran, executable.schedule(&s.sizes).unwrap().summary().concat().len())
    }
}

/// Stores the first head as it is, and the others with their rows reversed by a table of positions.
fn slices(s: &mut Sketch, p: &mut Program, value: Reg, dtype: DType) {
    let (n, rest) = (s.extent("n"), s.extent("hn") - s.extent("n"));
    let first = s.output(dtype, "mn");
    let bounds = vec![Bound { coordinate: s.index("hn"), limit: n.clone() }];
    p.stores.push(Store { bounds, ..Store::new(value, first.buffer, first.index) });

    let positions = s.input_of(DType::I64, "m", |row| Scalar::Int(-1 - row as i64));
    let lookups =
        vec![Lookup { position: s.load(p, &positions), extent: s.extent("m"), stride: rest.clone() }];
    let (others, index) =
        (s.buffer(dtype, s.extent("m") * &rest, Place::Output(0)), s.index("hn") - &Affine::constant(n));
    let bounds = vec![Bound { coordinate: index.clone(), limit: rest }];
    p.stores.push(Store { bounds, lookups, ..Store::new(value, others, index) });
}

#[test]
#[ignore = "needs NVRTC"]
fn a_paired_product_is_one_launch_wherever_its_second_side_lies() {
    for (axes, second, depth_major, results, archs) in [
        ("m=70 h=3 n=32 k=72", Second::Halves, true, "s", &["sm_80", "sm_90"][..]),
        ("m=70 h=5 n=16 k=328", Second::Halves, false, "y", &["sm_90"]),
        ("m=40 h=3 n=48 k=40", Second::Halves, true, "y", &["sm_90"]),
        ("m=40 h=3 n=24 k=40", Second::Odd, true, "s", &["sm_90"]),
        ("m=140 h=1 n=136 k=264", Second::Input, true, "y", &["sm_86", "sm_90"]),
        ("m=40 h=2 n=20 k=328", Second::Weight, false, "t", &["sm_120", "sm_90"]),
    ] {
        for arch in archs {
            let (ran, launches) = Case { depth_major, ..Case::new(axes, second, results) }.check(arch, 2);
            assert!(ran.contains("paired") && launches == 1, "{axes} on {arch}: {ran}");
        }
    }
    Case { math: Math::F32, ..Case::new("m=33 h=3 n=7 k=20", Second::Odd, "s") }.check("sm_89", 2);
}

#[test]
#[ignore = "needs NVRTC"]
fn an_epilogue_sums_its_rows_and_its_columns() {
    for (axes, second, results, launches) in [
        ("m=140 h=1 n=264 k=24", Second::None, "yr", 1),
        ("m=150 h=1 n=133 k=24", Second::None, "cr", 2),
        ("m=70 h=2 n=40 k=24", Second::Input, "tc", 2),
    ] {
        for arch in ["sm_80", "sm_90"] {
            let found = Case::new(axes, second, results).check(arch, 2).1;
            // One portable tile covers 70 rows, and so leaves nothing to merge.
            assert_eq!(
                found,
                if arch == "sm_80" && results == "tc" { 1 } else { launches },
                "{axes} on {arch}"
            );
        }
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn blocks_share_the_depth_of_a_product_with_few_tiles() {
    for (case, arch, multiprocessors) in [
        // More shares than one block adds up, of which the last is short.
        (Case::new("m=20 h=1 n=24 k=2600", Second::None, "y"), "sm_80", 20),
        (Case::new("m=20 h=1 n=24 k=2600", Second::None, "y"), "sm_90", 20),
        (Case::new("m=20 h=1 n=72 k=2056", Second::Weight, "yr"), "sm_90", 8),
        (Case { math: Math::F32, ..Case::new("m=20 h=1 n=24 k=600", Second::Input, "yr") }, "sm_86", 8),
    ] {
        let (ran, launches) = case.check(arch, multiprocessors);
        assert!(ran.contains("depth split") && launches == 1, "{case:?} on {arch}: {ran}");
    }
}

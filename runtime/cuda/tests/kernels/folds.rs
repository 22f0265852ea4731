//! Streamed folds other than plain softmax attention, each with both launches of its gradient.

use einfuse_plan::*;
use einfuse_simulator::control::count;
use einfuse_testkit::respell;

use crate::attention::{band, bias, extreme_rows};
use crate::gradients::check_compiled;
use crate::harness::{assemble_plan, check_on, options, tolerance};
use crate::hopper::faults_in;
use crate::sketch::{Sketch, apply, with_constant};

/// A fold with its gradient. Its roles are `bg` (where `g` shares keys), `i`, `j`, `d`, and with values `e`.
struct Case {
    s: Sketch,
    fold: Attention,
    slope: Program,
    /// In the launch for queries, and in that for keys.
    reductions: [Program; 2],
    /// The gradients of Q and of K (with V) that are wanted.
    wanted: [bool; 2],
}

fn last(program: &Program) -> Reg {
    program.insts.len() - 1
}

impl Case {
    /// Its score is the scaled product, and it has no results for rows.
    fn new(axes: &str, math: Math, kind: FoldKind, has_values: bool) -> Self {
        let (mut s, sum) = (Sketch::new(axes), math.accumulator());
        let [q, k] = ["bigd", "bjd"].map(|layout| s.input(math.storage(), layout));
        let v = has_values.then(|| s.input(math.storage(), "bje"));
        let [mut score, mut slope, mut epilogue] = <[Program; 3]>::default();
        let product = score.push(sum, Op::Product);
        with_constant(&mut score, Func::Mul, product, 0.6);
        slope.push(sum, Op::Const(Scalar::Float(0.6)));
        if has_values {
            let result = epilogue.push(sum, Op::Product);
            s.emit(&mut epilogue, result, math.storage(), "bige");
        }
        let [batch, queries, keys, depth, width] = ["bg", "i", "j", "d", "e"].map(|role| s.axes(role));
        #[rustfmt::skip]
        let fold = Attention {
            fold: kind, batch, queries, keys, depth, width, q, k, v, math, score, band: None, key_range: None, visible: None,
            cleared: ClearedRows::None, dropout: None, epilogue, row_max: None, row_log_sum: None, row_argmax: None,
            row_sums: Vec::new(),
        };
        Self { s, fold, slope, reductions: Default::default(), wanted: [true; 2] }
    }

    fn by_row(&mut self) -> Operand {
        self.s.output(self.fold.math.accumulator(), "bgi")
    }

    fn with_statistics(mut self) -> Self {
        (self.fold.row_max, self.fold.row_log_sum) = (Some(self.by_row()), Some(self.by_row()));
        self
    }

    fn with_winner(mut self) -> Self {
        self.fold.row_argmax = Some(self.s.output(DType::I64, "bgi"));
        self
    }

    fn with_sum(mut self, term: Program, is_weighted: bool) -> Self {
        let to = self.by_row();
        self.fold.row_sums.push(RowSum { term, is_weighted, to });
        self
    }

    fn banded(mut self, first: Option<i64>, last: Option<i64>) -> Self {
        band(&self.s, &mut self.fold, first, last);
        self
    }

    /// The score, followed by its distance below the row's maximum and the row's second statistic.
    fn below_maximum(&self) -> (Program, Reg, Reg) {
        let (mut program, score) = (self.fold.score.clone(), last(&self.fold.score));
        let [max, log_sum] = [&self.fold.row_max, &self.fold.row_log_sum]
            .map(|from| self.s.load(&mut program, from.as_ref().unwrap()));
        let below = apply(&mut program, Func::Sub, &[score, max]);
        (program, below, log_sum)
    }

    /// Sigmoid attention, with its normaliser.
    fn sigmoid(axes: &str, math: Math) -> Self {
        let mut case = Self::new(axes, math, FoldKind::Sum, true);
        let shifted = with_constant(&mut case.fold.score, Func::Sub, 2, 1.5);
        let weight = apply(&mut case.fold.score, Func::Sigmoid, &[shifted]);
        case.slope = case.fold.score.clone();
        let square = apply(&mut case.slope, Func::Mul, &[weight, weight]);
        let derivative = apply(&mut case.slope, Func::Sub, &[weight, square]);
        with_constant(&mut case.slope, Func::Mul, derivative, 0.6);
        let mut one = Program::default();
        one.push(math.accumulator(), Op::Const(Scalar::Float(1.0)));
        case.with_sum(one, true)
    }

    /// Cross-entropy with a bias for each key, beside the entropy and the likeliest key.
    fn loss(axes: &str, math: Math) -> Self {
        let mut case = Self::new(axes, math, FoldKind::Softmax, false).with_statistics().with_winner();
        let (sum, keys) = (math.accumulator(), case.s.extent("j").eval(&case.s.sizes));
        let by_key = case.s.input(sum, "j");
        let term = case.s.load(&mut case.fold.score, &by_key);
        let score = apply(&mut case.fold.score, Func::Add, &[2, term]);
        let labels = case.s.input_of(DType::I64, "bgi", |row| Scalar::Int(37 * row as i64 % keys));
        let if_label = |program: &mut Program, value: Reg| {
            let (key, label) =
                (program.push(DType::I64, Op::Index(case.s.index("j"))), case.s.load(program, &labels));
            let (is_label, zero) =
                (apply(program, Func::Eq, &[key, label]), program.push(sum, Op::Const(Scalar::Float(0.0))));
            apply(program, Func::Select, &[is_label, value, zero])
        };
        let (scores, mut picked) = (case.fold.score.clone(), case.fold.score.clone());
        if_label(&mut picked, score);

        let (mut slope, below, log_sum) = case.below_maximum();
        let exponent = apply(&mut slope, Func::Sub, &[below, log_sum]);
        let (probability, one) =
            (apply(&mut slope, Func::Exp, &[exponent]), slope.push(sum, Op::Const(Scalar::Float(1.0))));
        let target = if_label(&mut slope, one);
        let by_score = apply(&mut slope, Func::Sub, &[probability, target]);
        case.slope = slope.clone();
        with_constant(&mut case.slope, Func::Mul, by_score, 0.6);
        case.with_sum(picked, false).with_sum(scores, true)
    }

    /// The gradient of a bias for each query (side 0) or each key (side 1), where the slope is that by the score.
    fn with_total(mut self, side: usize) -> Self {
        let to = self.s.output(self.fold.math.accumulator(), ["bgi", "bj"][side]);
        if self.reductions[side].insts.is_empty() {
            self.reductions[side] = self.slope.clone();
        }
        self.reductions[side].totals.push(Store::new(last(&self.slope), to.buffer, to.index));
        self
    }

    /// A sum of exponentials, with no values.
    fn density(axes: &str, math: Math) -> Self {
        let mut case = Self::new(axes, math, FoldKind::Sum, false);
        let (product, one) =
            (case.fold.score.clone(), with_constant(&mut case.fold.score, Func::Sub, 2, 3.0));
        let weight = apply(&mut case.fold.score, Func::Exp, &[one]);
        case.slope = case.fold.score.clone();
        with_constant(&mut case.slope, Func::Mul, weight, 0.6);
        let weights = case.fold.score.clone();
        case.with_sum(weights, false).with_sum(product, true)
    }

    /// The greatest score, with a bias that a fused multiply-add would round otherwise. Keys repeat, and so tie.
    fn maximum(axes: &str, math: Math) -> Self {
        let mut case = Self::new(axes, math, FoldKind::Max, false).with_statistics().with_winner();
        let depth = case.s.extent("d").eval(&case.s.sizes) as usize;
        let element = |at: usize| Scalar::Float((at % (53 * depth) * 7919 % 211) as f64 / 105.0 - 1.0);
        case.fold.k = case.s.input_of(math.storage(), "bjd", element);
        with_constant(&mut case.fold.score, Func::Add, 2, 0.3);
        let (mut slope, below, log_ties) = case.below_maximum();
        let (wins, negated) =
            (with_constant(&mut slope, Func::Eq, below, 0.0), apply(&mut slope, Func::Neg, &[log_ties]));
        let (share, zero) =
            (apply(&mut slope, Func::Exp, &[negated]), with_constant(&mut slope, Func::Mul, log_ties, 0.0));
        apply(&mut slope, Func::Select, &[wins, share, zero]);
        Self { slope, ..case }
    }

    /// Adds to a table's gradient at `query − key` for each head, and to another through a position for each key.
    fn with_tables(mut self) -> Self {
        let (s, sum, program) = (&mut self.s, self.fold.math.accumulator(), &mut self.reductions[0]);
        let [queries, keys] = ["i", "j"].map(|axis| s.extent(axis));
        let pitch = &queries + &keys - 1;
        let distance = Affine::new(&keys - 1, [(s.axis("i"), Dim::ONE), (s.axis("j"), Dim::new(-1))]);
        let buckets = s.input_of(DType::I64, "j", |key| Scalar::Int(key as i64 % 5));
        *program = self.slope.clone();
        let (value, position) = (last(program), s.load(program, &buckets));
        let lookups = vec![Lookup { position, extent: Dim::new(5), stride: Dim::ONE }];
        for (len, index, lookups) in [
            (s.extent("g") * &pitch, distance + &(&s.index("g") * &pitch), Vec::new()),
            (s.extent("i") * 5, &s.index("i") * 5, lookups),
        ] {
            let table = s.buffer(sum, len.clone(), Place::Output(0));
            let mut clear = Program::default();
            let zero = clear.push(sum, Op::Const(Scalar::Float(0.0)));
            clear.stores.push(Store::new(zero, table, Affine::axis(0)));
            s.step_along(
                vec![len],
                Kernel::Loop(Loop { rows: vec![0], columns: Vec::new(), program: clear }),
            );
            program.stores.push(Store {
                lookups,
                combine: Some(Reduction::Sum),
                ..Store::new(value, table, index)
            });
        }
        self
    }

    /// Hides the keys where `sees(batch, query, key)` is false, and says so if `is_licensed`.
    fn masked(mut self, is_licensed: bool, sees: impl Fn(usize, usize, usize) -> bool) -> Self {
        let [queries, keys] = ["i", "j"].map(|axis| self.s.extent(axis).eval(&self.s.sizes) as usize);
        let element =
            |at: usize| Scalar::Int(sees(at / keys / queries, at / keys % queries, at % keys).into());
        let (mask, sum) = (self.s.input_of(DType::Bool, "bij", element), self.fold.math.accumulator());
        for (program, hidden) in [(&mut self.fold.score, self.fold.fold.hidden()), (&mut self.slope, 0.0)] {
            let (value, is_seen) = (last(program), self.s.load(program, &mask));
            let hidden = program.push(sum, Op::Const(Scalar::Float(hidden)));
            apply(program, Func::Select, &[is_seen, value, hidden]);
        }
        if is_licensed {
            self.s.load(self.fold.visible.insert(Program::default()), &mask);
        }
        self
    }

    fn forward(mut self) -> Sketch {
        self.s.step(Kernel::Attention(Box::new(self.fold)));
        self.s
    }

    fn sketch(self) -> Sketch {
        let Self { mut s, fold, slope, reductions, wanted } = self;
        s.step(Kernel::Attention(Box::new(fold.clone())));
        let (math, has_values) = (fold.math, fold.v.is_some());
        let [row_max, row_log_sum] =
            [&fold.row_max, &fold.row_log_sum].map(|to| to.clone().filter(|_| has_values));
        let output_grad = has_values.then(|| s.input(math.storage(), "bige"));
        let row_dot = has_values.then(|| s.input(math.accumulator(), "bgi"));
        let (epilogue, row_sums) = Default::default();
        let mut forward =
            Attention { epilogue, row_max: None, row_log_sum: None, row_argmax: None, row_sums, ..fold };
        for (side, reductions) in reductions.into_iter().enumerate() {
            let mut to =
                |layout, exists: bool| (wanted[side] && exists).then(|| s.output(math.storage(), layout));
            let grads = match side {
                0 => Grads::Queries { q: to("bigd", true), operands: Vec::new() },
                _ => Grads::Keys { k: to("bjd", true), v: to("bje", has_values) },
            };
            if side == 1 {
                (forward.batch, forward.queries) = (s.axes("b"), s.axes("gi"));
            }
            let (forward, slope, output) = (forward.clone(), slope.clone(), None);
            let [output_grad, row_max, row_log_sum, row_dot] =
                [&output_grad, &row_max, &row_log_sum, &row_dot].map(Clone::clone);
            if wanted[side] || reductions.writes().next().is_some() {
                let kernel = AttentionGrad {
                    forward,
                    slope,
                    output_grad,
                    row_max,
                    row_log_sum,
                    row_dot,
                    output,
                    grads,
                    reductions,
                };
                s.step(Kernel::AttentionGrad(Box::new(kernel)));
            }
        }
        s
    }
}

/// Each portable type of product, and Hopper's.
const WAYS: [(&str, Math); 3] = [("sm_80", Math::Bf16), ("sm_80", Math::F32), ("sm_90", Math::Bf16)];

/// Checks a case in each of those ways, with so few multiprocessors that tiles are large.
fn check_ways(name: &str, on_hopper: bool, case: impl Fn(Math) -> Sketch) {
    for (arch, math) in WAYS {
        let ran = check_on(arch, &case(math), 1, 2.0 * tolerance(math), &format!("{name}, {arch}, {math:?}"));
        assert_eq!(ran.contains("wgmma"), on_hopper && arch == "sm_90", "{ran}");
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn sums_with_values_are_right() {
    let axes = "g=2 i=141 j=150 d=16 e=24";
    check_ways("sigmoid", true, |math| Case::sigmoid(axes, math).banded(None, Some(20)).sketch());
    let linear = Case::new(axes, Math::F16, FoldKind::Sum, true).banded(Some(-5), Some(0));
    check_on("sm_90", &linear.sketch(), 1, 4.0 * tolerance(Math::F16), "linear");
}

#[test]
#[ignore = "needs NVRTC"]
fn a_softmax_without_values_gives_its_sums_and_its_winner() {
    check_ways("loss", true, |math| Case::loss("b=2 i=70 j=200 d=32", math).sketch());
}

#[test]
#[ignore = "needs NVRTC"]
fn a_sum_without_values_has_no_terms_outside_its_band() {
    check_ways("density", true, |math| {
        Case::density("g=2 i=70 j=150 d=16", math).banded(Some(-9), Some(70)).sketch()
    });
}

#[test]
#[ignore = "needs NVRTC"]
fn tied_keys_share_a_maximums_gradient_and_the_first_wins() {
    check_ways("maximum", false, |math| Case::maximum("i=70 j=150 d=16", math).sketch());
    let mut nearest = Case::new("i=70 j=300 d=16", Math::Bf16, FoldKind::Max, false).with_winner();
    bias(&mut nearest.s, &mut nearest.fold, extreme_rows);
    assert!(check_on("sm_90", &nearest.forward(), 1, 1e-5, "no gradient").contains("wgmma"));
}

#[test]
#[ignore = "needs NVRTC"]
fn a_maximums_gradient_skips_the_tiles_with_no_winner() {
    let winner = |query: usize| query / 32 * 131 % 500;
    let work = [false, true].map(|is_ranged| {
        let mut case = Case::new("i=250 j=500 d=16", Math::Bf16, FoldKind::Max, false).with_winner();
        let only = case.s.input_of(DType::I32, "i", |query| Scalar::Int(winner(query) as i64));
        case.fold.key_range = is_ranged.then(|| KeyRange { first: only.clone(), last: only });
        let (before, sketch) = (count("mma"), case.masked(false, |_, i, j| j == winner(i)).sketch());
        check_on("sm_80", &sketch, 1, tolerance(Math::Bf16), "one key each");
        count("mma") - before
    });
    assert!(4 * work[1] < work[0], "{work:?}");
}

#[test]
#[ignore = "needs NVRTC"]
fn few_queries_share_their_keys_in_every_fold() {
    let (axes, math) = ("i=8 j=?400 d=16", Math::Bf16);
    let extreme = |mut case: Case| {
        bias(&mut case.s, &mut case.fold, extreme_rows);
        case
    };
    let winners = extreme(Case::new(axes, math, FoldKind::Max, false).with_winner());
    let losses = [math, Math::F64].map(|math| extreme(Case::loss(axes, math)));
    for case in [Case::sigmoid(&format!("{axes} e=16"), math), Case::maximum(axes, math), winners]
        .into_iter()
        .chain(losses)
    {
        let (name, math) = (format!("{:?}", case.fold.fold), case.fold.math);
        let ran = check_on("sm_80", &case.forward(), 108, tolerance(math), &name);
        assert!(ran.contains("keys split"), "{ran}");
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn vectors_and_tables_in_a_score_have_gradients() {
    let axes = "b=2 g=2 i=70 j=90 d=16 e=16";
    let softmax =
        |math| Case::new(axes, math, FoldKind::Softmax, true).with_statistics().banded(None, Some(30));
    check_ways("attention", false, |math| softmax(math).with_tables().with_total(0).with_total(1).sketch());
    let alone = Case { wanted: [false; 2], ..Case::sigmoid("g=2 i=141 j=70 d=?20 e=16", Math::F32) };
    check_on("sm_80", &alone.with_tables().with_total(1).sketch(), 1, 1e-4, "alone, in pieces");
    let mut biased = Case::loss("g=2 i=141 j=150 d=16", Math::Bf16).with_tables().with_total(1);
    (biased.fold.batch, biased.fold.queries) = (Vec::new(), biased.s.axes("gi"));
    check_on("sm_80", &biased.sketch(), 1, tolerance(Math::Bf16), "no values");
}

#[test]
#[ignore = "needs NVRTC"]
fn hidden_tiles_are_skipped_wherever_they_lie() {
    // A few keys that all see, and a window, of which the second batch has only the first half of the queries.
    let sees = |batch: usize, i: usize, j: usize| (j < 4 || i.abs_diff(j) < 9) && (batch == 0 || i < 320);
    for (arch, products) in [("sm_80", "mma"), ("sm_90", "wgmma")] {
        let work = [false, true].map(|is_licensed| {
            let mut case = Case::new("b=2 g=2 i=700 j=650 d=16 e=16", Math::F16, FoldKind::Softmax, true);
            case.fold.cleared = ClearedRows::Empty;
            let (before, sketch) =
                (count(products), case.with_statistics().masked(is_licensed, sees).sketch());
            check_on(arch, &sketch, 2, 2.0 * tolerance(Math::F16), arch);
            count(products) - before
        });
        assert!(2 * work[1] < work[0], "{arch}: {work:?}");
    }
    let few = Case::new("b=2 i=20 j=?900 d=16 e=16", Math::F32, FoldKind::Sum, true)
        .masked(true, |_, _, j| j % 400 < 9);
    check_on("sm_80", &few.sketch(), 108, 1e-4, "split");
}

#[test]
#[ignore = "needs NVRTC"]
fn a_deep_fold_runs_in_blocks_of_ordinary_products() {
    for (arch, math, axes, blocks) in [
        ("sm_80", Math::F32, "g=2 i=?20 j=?150 d=264", 2),
        ("sm_90", Math::Bf16, "i=300 j=40 d=264", 2),
        ("sm_90", Math::Bf16, "i=390 j=400 d=264", 4),
    ] {
        let case = Case::loss(axes, math).with_total(0).with_total(1).banded(None, Some(200));
        let ran = check_on(arch, &case.sketch(), 1, 2.0 * tolerance(math), axes);
        assert!(ran.contains(&format!("block {blocks} of {blocks}")), "{ran}");
    }
    let nearest = Case::new("i=20 j=150 d=264", Math::F32, FoldKind::Max, false).with_winner();
    for case in [nearest, Case::density("i=20 j=150 d=264", Math::F32)] {
        assert!(check_on("sm_80", &case.forward(), 1, 1e-4, "forward").starts_with("gemm"));
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn respelled_folds_have_the_gradients_of_the_reference() {
    for seed in crate::random::seeds().skip(1).step_by(3) {
        let kernels = check_compiled(seed, |builder| respell::fold(builder, seed));
        assert!(kernels.iter().any(|name| name.starts_with("flash_")), "seed {seed}: {kernels:?}");
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn the_usual_folds_assemble_without_spills() {
    options(1);
    let (math, mut faults) = (Math::Bf16, Vec::new());
    let [narrow, wide, bare, deep] =
        ["d=64 e=64", "d=128 e=128", "d=128", "d=256"].map(|head| format!("b=8 g=2 i=1024 j=1024 {head}"));
    let attention = || Case::new(&wide, math, FoldKind::Softmax, true).with_statistics();
    for (name, case) in [
        ("narrow sigmoid", Case::sigmoid(&narrow, math).banded(None, Some(0))),
        ("sigmoid", Case::sigmoid(&wide, math).banded(None, Some(0))),
        ("loss", Case::loss(&deep, math)),
        ("maximum", Case::maximum(&bare, math)),
        ("tables", attention().with_tables().with_total(1)),
        ("listed", attention().masked(true, |_, _, _| true)),
    ] {
        let plan = case.sketch().plan();
        for capability in [80, 90] {
            for kernel in assemble_plan(&plan, capability).unwrap_or_else(|error| panic!("{name}: {error}")) {
                let found = match kernel.ptx.contains("wgmma") {
                    true => faults_in(&kernel),
                    false => Vec::from_iter((kernel.spill_bytes > 0).then(|| "spills".into())),
                };
                faults.extend(
                    found.iter().map(|fault| format!("{name}, sm_{capability}: {} {fault}", kernel.name)),
                );
            }
        }
    }
    assert!(faults.is_empty(), "{faults:#?}");
}

//! Attention through cuDNN: blocks that between them take every route, and those that must not be offered.

use einfuse_compiler::{Compiled, Options, compile_gradients_with, compile_with};
use einfuse_cuda::Engine;
use einfuse_ir::{Builder, Result, Value};
use einfuse_plan::{Affine, ClearedRows, DType, Dim, Func, Math, Scalar, Symbol, Target};
use einfuse_simulator::control;
use einfuse_testkit::{LENGTH, request};

use super::simulated::{tolerance, try_run};
use super::{route_of, sizes};
use crate::harness::{Implementation, Implementations, assert_close, inputs, on_cpu, options, run};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Twist {
    None,
    /// Sets NaN probabilities to zero.
    Guard,
    Residual,
    Bias,
    Dropout,
}

#[derive(Clone, Debug)]
pub struct Block {
    /// The batch, heads of keys, heads that share each, queries, keys and head size. 0 stands for the named dimension.
    lengths: [i64; 6],
    /// The axes of Q, K and V in memory, among batch, head, group, position and element.
    order: [usize; 5],
    dtype: DType,
    math: Math,
    /// Query `i` sees the keys from `i + band[0]` to `i + band[1]`.
    band: [Option<i64>; 2],
    twist: Twist,
    /// A letter for each operand with a gradient.
    gradients: &'static str,
}

const PLAIN: Block = Block {
    lengths: [2, 2, 1, 9, 12, 8],
    order: [0, 1, 2, 3, 4],
    dtype: DType::F16,
    math: Math::F16,
    band: [None; 2],
    twist: Twist::None,
    gradients: "",
};
const TRAINED: Block = Block { gradients: "qkv", ..PLAIN };

impl Block {
    pub fn compile(&self) -> Compiled {
        let options = Options { precision: Some(self.math), ..Options::new(Target::Cuda(80)) };
        let names: Vec<_> = self.gradients.chars().map(|name| Symbol::new(&name.to_string())).collect();
        match names[..] {
            [] => compile_with(&request(3), &options, |b| self.emit(b)).unwrap(),
            _ => compile_gradients_with(&request(3), &options, &names, |b| self.emit(b)).unwrap(),
        }
    }

    fn input(&self, b: &mut Builder, name: &str, shape: [&Dim; 5]) -> Result<Value> {
        let stored = b.input(name.into(), self.dtype, &self.order.map(|axis| shape[axis].clone()))?;
        b.transpose(
            &stored,
            &[0, 1, 2, 3, 4].map(|axis| self.order.iter().position(|&at| at == axis).unwrap()),
        )
    }

    fn emit(&self, b: &mut Builder) -> Result<()> {
        let dim = |length| if length == 0 { b.dim(&Dim::named(LENGTH.into())) } else { Dim::new(length) };
        let [batch, heads, group, queries, keys, head] = &self.lengths.map(dim);
        let q = self.input(b, "q", [batch, heads, group, queries, head])?;
        let k = self.input(b, "k", [batch, heads, &Dim::ONE, keys, head])?;
        let v = self.input(b, "v", [batch, heads, &Dim::ONE, keys, head])?;
        let k = b.transpose(&k, &[0, 1, 2, 4, 3])?;
        let products = b.matmul(&q, &k)?;
        let mut scores = b.with_scalar(Func::Mul, &products, 1.5)?;
        let pairs = [queries.clone(), keys.clone()];
        if self.twist == Twist::Bias {
            let bias = b.input("bias".into(), self.dtype, &pairs)?;
            scores = b.binary(Func::Add, &scores, &bias)?;
        }
        for (end, sign) in self.band.into_iter().zip([-1, 1]) {
            let Some(end) = end else { continue };
            let past_end =
                b.index(&pairs, &(&(Affine::axis(1) - &Affine::new(end, [(0, Dim::ONE)])) * sign))?;
            let (seen, hidden) =
                (b.with_scalar(Func::Le, &past_end, 0.0)?, b.scalar(self.dtype, f64::NEG_INFINITY));
            scores = b.select(&seen, &scores, &hidden)?;
        }
        let mut weights = b.softmax(&scores, &[4])?;
        if self.twist == Twist::Guard {
            let (is_nan, zero) = (b.unary(Func::IsNan, &weights)?, b.scalar(self.dtype, 0.0));
            weights = b.select(&is_nan, &zero, &weights)?;
        } else if self.twist == Twist::Dropout {
            weights = b.dropout(&weights, 0.25, 3)?;
        }
        let mut y = b.matmul(&weights, &v)?;
        if self.twist == Twist::Residual {
            y = b.binary(Func::Add, &y, &q)?;
        }
        b.output("y".into(), &y);
        Ok(())
    }
}

/// Blocks that cuDNN takes, each with the route of its forward pass and of any gradients.
pub fn offered() -> Vec<(Block, Vec<String>)> {
    let around = |pass: &str, before, after| match (before, after) {
        (0, 0) => pass.to_owned(),
        _ => format!("{pass}; pointwise kernels: {before} before it, {after} after"),
    };
    let bare = |before, after| vec![around("f16, attention", before, after)];
    let trained = |math: &str, [before, after]: [usize; 2], backward: [usize; 2]| {
        let pass = format!("{math}, all gradients in one call, with dQ summed in no fixed order");
        let forward = format!("{math}, attention with its row statistics");
        vec![around(&forward, before, after), around(&pass, backward[0], backward[1])]
    };
    let in_place = || trained("f16", [0, 1], [1, 0]);
    vec![
        (PLAIN, bare(0, 0)),
        // The latest token, of grouped heads.
        (Block { lengths: [1, 2, 3, 1, 12, 8], band: [None, Some(11)], ..PLAIN }, bare(0, 0)),
        (Block { order: [0, 1, 2, 4, 3], ..PLAIN }, bare(3, 0)),
        (Block { twist: Twist::Residual, ..PLAIN }, bare(0, 1)),
        (
            Block { twist: Twist::Guard, ..PLAIN },
            vec![around("f16, attention with its row statistics", 0, 1)],
        ),
        (Block { lengths: [2, 2, 1, 0, 0, 8], band: [None, Some(0)], ..TRAINED }, in_place()),
        // Grouped heads inside the positions, under a window that ends at the last key.
        (
            Block {
                lengths: [2, 2, 3, 9, 12, 8],
                order: [0, 3, 1, 2, 4],
                band: [Some(1), Some(3)],
                ..TRAINED
            },
            in_place(),
        ),
        (
            Block { lengths: [1, 1, 2, 70, 70, 8], band: [Some(-4), Some(2)], gradients: "v", ..PLAIN },
            in_place(),
        ),
        (Block { dtype: DType::F32, math: Math::Bf16, ..TRAINED }, trained("bf16", [3, 2], [6, 3])),
    ]
}

fn engine(engines: &str) -> Engine {
    let options = einfuse_cuda::Options { cudnn: true, cudnn_attention: true, ..options(4) };
    control::set("CUDNN", engines);
    crate::harness::open(options).unwrap()
}

/// Checks a prepared graph and then launches at another size. Gives what ran the attention steps at the first, and
/// the number of calls to cuDNN at the second.
fn check(engine: &Engine, block: &Block) -> (Vec<Implementation>, usize) {
    let compiled = block.compile();
    let executable = engine.load(compiled.plan.clone()).unwrap();
    let all = executable.implementations(&sizes(3)).unwrap().into_iter().zip(&compiled.plan.steps);
    let ran: Vec<_> = all.filter(|(_, step)| step.kernel.attention().is_some()).map(|(ran, _)| ran).collect();
    executable.prepare(&sizes(3)).unwrap();
    let calls = [3, 5].map(|length| {
        let before = control::count("cudnn");
        let outcome = try_run(&compiled, &executable, &sizes(length), tolerance(block.math));
        outcome.unwrap_or_else(|error| panic!("{block:?} ({ran:?}): {error}"));
        control::count("cudnn") - before
    });
    (ran, calls[1] as usize)
}

#[test]
#[ignore = "needs NVRTC"]
fn each_block_takes_its_route_and_keeps_its_meaning() {
    let engine = engine("all");
    for (block, routes) in offered() {
        let (ran, calls) = check(&engine, &block);
        let taken: Vec<_> =
            ran.iter().filter(|ran| ran.name != "none").map(|ran| route_of(&ran.reason)).collect();
        assert!(taken == routes && calls == routes.len(), "{block:?}: {ran:#?}");
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn what_cudnn_would_compute_otherwise_stays_on_our_kernels() {
    let engine = engine("all");
    for (block, reason) in [
        (Block { dtype: DType::F32, math: Math::F32, ..PLAIN }, "takes f16 and bf16, not f32"),
        (Block { lengths: [2, 2, 1, 9, 12, 12], ..PLAIN }, "multiple of 8"),
        (Block { twist: Twist::Bias, ..PLAIN }, "more than a positive scale and a band"),
        (Block { twist: Twist::Dropout, ..PLAIN }, "another mask"),
        (Block { band: [None, Some(-1)], ..PLAIN }, "hides every key from some query"),
        (Block { band: [Some(4), None], ..PLAIN }, "hides every key from some query"),
        (Block { lengths: [1, 2, 3, 1, 12, 8], band: [Some(7), None], ..PLAIN }, "one query under a band"),
        (Block { band: [Some(1), Some(2)], ..PLAIN }, "holds neither diagonal"),
        (Block { twist: Twist::Guard, ..TRAINED }, "a row that the graph sets to zero"),
        (Block { dtype: DType::F32, ..TRAINED }, "could overflow in f16"),
    ] {
        let executable = engine.load(block.compile().plan).unwrap();
        let mut ran =
            executable.implementations(&sizes(3)).unwrap().into_iter().zip(&executable.plan().steps);
        let (last, _) = ran.rfind(|(_, step)| step.kernel.attention().is_some()).unwrap();
        assert!(
            last.name.starts_with("flash_attention") && last.reason.ends_with(reason),
            "{block:?}: {last}"
        );
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn both_gradient_kernels_run_in_one_step_where_cudnn_declines() {
    let (ran, calls) = check(&engine("none"), &Block { lengths: [2, 2, 1, 0, 0, 8], ..TRAINED });
    let names: Vec<_> = ran.iter().map(|ran| ran.name).collect();
    assert_eq!((&names[..], calls), (&["flash_attention", "none", "flash_attention_dkv"][..], 0));
}

#[test]
#[ignore = "needs NVRTC"]
fn row_statistics_and_guarded_rows_are_those_of_the_plan() {
    for cleared in ClearedRows::ALL {
        let s = crate::attention::attention("i=4 j=5 d=8 e=8", Math::F16, |s, kernel| {
            let poisoned = |at| [0.5, f64::NAN, f64::INFINITY, -3.0][at / 8] * (1 + at % 8) as f64;
            kernel.q = s.input_of(DType::F16, "id", |at| Scalar::Float(poisoned(at)));
            kernel.k = s.input_of(DType::F16, "jd", |at| Scalar::Float((1 + at % 7) as f64 / 8.0));
            kernel.cleared = cleared;
        });
        let executable = engine("all").load(s.plan()).unwrap();
        assert_eq!(executable.implementations(&s.sizes).unwrap()[0].name, "cudnn");
        let actual = run(&executable, &s.sizes, &inputs(&s, &s.sizes)).unwrap();
        assert_close(&actual, &on_cpu(&s, &s.sizes), tolerance(Math::F16), "poisoned rows");
    }
}

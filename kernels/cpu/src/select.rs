//! The choice of a kernel for each step. It is pure, and reads no weights.
//!
//! It has two stages, because a plan is loaded once and then serves many sizes. [`Choice::of`] settles what loading
//! must know, and `Choice::at` picks among the kernels that can then run.

use einfuse_plan::{
    DType, FoldKind, Form, Hardware, Kernel, LaunchSummary, Math, Matmul, Plan, Sizes, Step, Target, Work,
};

use crate::access::{Space, extents};
use crate::attention::{gradient, panels, rows};
use crate::matmul::packed::packable;
use crate::matmul::{as_loop, depthwise, encoded, gemm, integer, streamed};
use crate::multiply::TileWidth;
use crate::simd::portable::Portable;
use crate::simd::{Isa, dispatch};
use crate::step::{Method, WinogradAxes};
use crate::{loops, routine};

/// What choices depend on.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Processor {
    hardware: Hardware,
    /// The width of the register tile when the elements are `f32`.
    tile: TileWidth,
}

impl Processor {
    /// Eight cores with AVX-512, whatever this machine has.
    pub fn typical() -> Self {
        Self { hardware: Hardware::typical(Target::Cpu), tile: TileWidth::AVX512 }
    }

    pub fn new(isa: Isa, threads: usize) -> Self {
        let mut hardware = Hardware::typical(Target::Cpu);
        hardware.processors = threads as i64;
        Self { hardware, tile: dispatch!(isa, V => TileWidth::of::<V>()) }
    }

    pub(crate) fn threads(&self) -> usize {
        self.hardware.processors as usize
    }

    fn tile_for(&self, step: &Step) -> TileWidth {
        let is_single = step.math().is_none_or(|math| math.accumulator() == DType::F32);
        if is_single { self.tile } else { TileWidth::of::<Portable<f64>>() }
    }
}

/// A kernel, and why it was chosen.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Choice {
    pub method: Method,
    pub reason: &'static str,
}

/// A step's kernel at given sizes.
#[derive(Clone, Debug, PartialEq)]
pub struct Launch {
    pub name: &'static str,
    pub choice: Choice,
    /// What runs instead if the values of the weights or of the data rule the choice out.
    pub fallback: Option<Choice>,
    /// The pieces of work that the threads share. `None` if the sizes are too large to count.
    pub tasks: Option<usize>,
    pub floor_us: f64,
}

/// The launch of each step. A deferred step has none.
#[derive(Clone, Debug, PartialEq)]
pub struct Schedule(pub Vec<Option<Launch>>);

/// Chooses the kernel of every step.
pub fn select(plan: &Plan, processor: &Processor, sizes: &Sizes) -> Schedule {
    Schedule::new(plan, (0..plan.steps.len()).map(|position| Choice::of(plan, position)), processor, sizes)
}

impl Choice {
    /// What takes over from Winograd's method.
    pub(crate) const DIRECT: Self = Self {
        method: Method::Gemm { packs: true },
        reason: "the values differ too widely in size for Winograd's method",
    };

    /// The part of the choice that holds at all sizes.
    pub fn of(plan: &Plan, position: usize) -> Self {
        let step = &plan.steps[position];
        let (method, reason) = match &step.kernel {
            Kernel::Loop(_) => (Method::Loop, "each operation is one vectorised call on a tile"),
            Kernel::Routine { routine, .. } => (Method::Routine, routine::reason(routine)),
            Kernel::Matmul(kernel) => product(plan, step, kernel),
            Kernel::Attention(_) => (Method::RowAttention, "few queries: the lanes lie along the keys"),
            Kernel::AttentionGrad(_) if gradient::deferred(plan, position).is_some() => {
                (Method::Deferred, "the next step finds all the gradients")
            }
            Kernel::AttentionGrad(_) if position > 0 && gradient::deferred(plan, position - 1).is_some() => {
                (Method::GradientsInTurn, "a pass for dQ and then one for dK and dV, whose axes differ")
            }
            Kernel::AttentionGrad(_) => (Method::Gradient, "one pass that recomputes the scores"),
        };
        Self { method, reason }
    }

    /// The choice at the sizes of `space`.
    pub(crate) fn at(self, plan: &Plan, position: usize, space: Space, processor: &Processor) -> Self {
        let step = &plan.steps[position];
        let tile = processor.tile_for(step);
        let (method, reason) = match (self.method, &step.kernel) {
            (Method::Gemm { packs: true }, Kernel::Matmul(kernel))
                if streamed::suits(kernel, space, tile) =>
            {
                (
                    Method::Streamed,
                    "a few rows wait on memory, so the packed weight is read in several streams",
                )
            }
            (Method::DecodedPanels, Kernel::Matmul(kernel))
                if space.count(&kernel.rows) <= encoded::FEW_ROWS =>
            {
                (
                    Method::Unpacking { rounds: false },
                    "a few rows wait on memory, so the weight is unpacked in registers",
                )
            }
            (Method::RowAttention, Kernel::Attention(kernel))
                if 2 * space.count(&kernel.queries) > tile.lanes =>
            {
                (Method::PanelAttention, "many queries: the lanes lie along them")
            }
            (Method::RowAttention, Kernel::Attention(kernel)) if kernel.fold == FoldKind::Max => (
                Method::PanelAttention,
                "the lanes lie along the queries, so the gradient finds the same ties",
            ),
            (Method::GradientsInTurn, Kernel::AttentionGrad(kernel))
                if gradient::deferred(plan, position - 1)
                    .is_some_and(|before| gradient::can_share_pass(kernel, space, before)) =>
            {
                let reason = match kernel.forward.v {
                    Some(_) => "one pass for dQ, dK and dV takes five products instead of seven",
                    None => "one pass for dQ and dK takes three products instead of four",
                };
                (Method::MergedGradients, reason)
            }
            _ => return self,
        };
        Self { method, reason }
    }
}

fn product(plan: &Plan, step: &Step, kernel: &Matmul) -> (Method, &'static str) {
    let packs = packable(step, kernel, &plan.buffers).is_some();
    if kernel.groups.is_some() {
        return (
            Method::Gemm { packs },
            "register tiles, in tasks that are cut at each run to fit the groups",
        );
    }
    if let Some(channel) = depthwise::channel(step, kernel, &plan.buffers) {
        return (Method::Depthwise(channel), "each of the contiguous channels has its own filter");
    }
    // With no columns there is nothing to reuse, and a register tile would fill one lane. That still pays for bytes, of
    // which a lane takes several at a time, and for windows, which a loop would copy out.
    if kernel.columns.is_empty() && !(packs && (kernel.math == Math::I8 || has_deep_windows(kernel))) {
        return (Method::DotProducts, "it has no columns to fill a register tile, so it runs as a loop");
    }
    if kernel.math == Math::I8 {
        return (Method::IntegerGemm { packs }, "register tiles of dot products of bytes, with exact sums");
    }
    if !packs {
        return (Method::Gemm { packs }, "register tiles, on operands that are read at each run");
    }
    if let Some(weight) = kernel.encoded(&kernel.b, step, &plan.buffers) {
        return match weight.encoding.may_round {
            true => (
                Method::Unpacking { rounds: true },
                "the model lets its input be rounded, for dot products of bytes",
            ),
            false => (Method::DecodedPanels, "register tiles, on a weight that is decoded a panel at a time"),
        };
    }
    match WinogradAxes::find(step, kernel, &plan.buffers).filter(|_| kernel.math.accumulator() == DType::F32)
    {
        Some(axes) => {
            (Method::Winograd(axes), "3 x 3 filters at a stride of 1 take 4 multiplications in place of 9")
        }
        None => (Method::Gemm { packs: true }, "register tiles, on a weight that is packed once"),
    }
}

/// Whether a product is a convolution with several taps, each over contiguous channels.
fn has_deep_windows(kernel: &Matmul) -> bool {
    let Form::Conv(conv) = &kernel.form else { return false };
    let is_tap = |axis| conv.windows.iter().any(|window| window.tap == Some(axis));
    kernel.depth.iter().any(|&axis| is_tap(axis))
        && kernel.depth.iter().any(|&axis| !is_tap(axis) && kernel.a.index.stride(axis).is_one())
}

impl Schedule {
    /// The schedule that follows from each step's choice for all sizes, in which loading may have put a fallback.
    pub fn new(
        plan: &Plan,
        choices: impl Iterator<Item = Choice>,
        processor: &Processor,
        sizes: &Sizes,
    ) -> Self {
        let launch = |(position, mut choice): (usize, Choice)| {
            let (step, size) = (&plan.steps[position], &|name| sizes.get(name).unwrap_or(1));
            let mut in_blocks = false;
            let tasks = extents(step, size).ok().map(|extents| {
                let space = Space { buffers: &plan.buffers, size, extents: &extents, roles: [&[]; 3] };
                choice = choice.at(plan, position, space, processor);
                if let Kernel::AttentionGrad(kernel) = &step.kernel {
                    in_blocks = gradient::goes_in_blocks(kernel, space, processor.threads());
                }
                tasks(choice.method, plan, position, space, processor)
            });
            let (mut work, mut fallback) = (Work::of(plan, step, sizes), None);
            if let Method::Winograd(_) = choice.method {
                (work.flops, fallback) = (work.flops / 9 * 4, Some(Choice::DIRECT));
            }
            if choice.method == (Method::Unpacking { rounds: true }) {
                work.math = Math::I8;
            }
            let floor_us = processor.hardware.floor_us(work, tasks.map(|tasks| tasks as i64));
            Some(Launch { name: name(choice.method, step, in_blocks)?, choice, fallback, tasks, floor_us })
        };
        Self(choices.enumerate().map(launch).collect())
    }

    pub fn summary(&self) -> Vec<Vec<LaunchSummary>> {
        let summary = |&Launch { name, choice, fallback, tasks, floor_us }: &Launch| {
            let fallback = fallback.map(|fallback| format!("; falls back on gemm where {}", fallback.reason));
            let reason = choice.reason.to_owned() + &fallback.unwrap_or_default();
            LaunchSummary {
                name,
                reason,
                floor_us,
                blocks: tasks.map(|tasks| tasks as i64),
                is_helper: false,
            }
        };
        self.0.iter().map(|launch| launch.iter().map(summary).collect()).collect()
    }
}

fn name(method: Method, step: &Step, in_blocks: bool) -> Option<&'static str> {
    let is_attention = step.kernel.attention().is_some_and(|kernel| kernel.is_softmax_attention());
    Some(match method {
        Method::Loop | Method::Routine => step.kind(),
        Method::DotProducts => "dot_products",
        Method::Depthwise(_) => "depthwise",
        Method::Gemm { .. } if matches!(&step.kernel, Kernel::Matmul(kernel) if kernel.groups.is_some()) => {
            "grouped_gemm"
        }
        Method::Gemm { .. } => "gemm",
        Method::Streamed => "streamed_gemm",
        Method::IntegerGemm { .. } => "integer_gemm",
        Method::DecodedPanels => "decoding_gemm",
        Method::Unpacking { rounds: false } => "unpacking_gemm",
        Method::Unpacking { rounds: true } => "rounding_gemm",
        Method::Winograd(_) => "winograd",
        Method::PanelAttention | Method::RowAttention => {
            if is_attention {
                "flash_attention"
            } else {
                "flash_fold"
            }
        }
        Method::Gradient | Method::MergedGradients | Method::GradientsInTurn => {
            match (is_attention, in_blocks) {
                (true, _) => "flash_attention_backward",
                (false, false) => "flash_fold_backward",
                (false, true) => "blocked_fold_backward",
            }
        }
        Method::Deferred => return None,
    })
}

/// Binding divides a kernel's work by these same functions, so the count is what runs.
fn tasks(method: Method, plan: &Plan, position: usize, space: Space, processor: &Processor) -> usize {
    let step = &plan.steps[position];
    let (tile @ TileWidth { panel, .. }, threads) = (processor.tile_for(step), processor.threads());
    match &step.kernel {
        Kernel::Loop(kernel) => loops::tasks(kernel, &step.extents, space, threads),
        Kernel::Routine { routine, .. } => routine::tasks(routine, space, threads),
        Kernel::Matmul(kernel) => match method {
            Method::DotProducts => loops::tasks(&as_loop(kernel), &step.extents, space, threads),
            Method::Depthwise(channel) => depthwise::split(kernel, channel, space, threads).1,
            Method::Streamed => streamed::split(kernel, space, panel, threads).1,
            Method::IntegerGemm { .. } => integer::split(kernel, space, threads).1,
            Method::Unpacking { .. } => encoded::split(kernel, space, threads)[2],
            Method::Winograd(axes) => axes.tasks(kernel, space, panel),
            _ => gemm::tasks(kernel, &step.extents, space, panel, threads),
        },
        Kernel::Attention(kernel) if method == Method::PanelAttention => {
            panels::split(kernel, space, panel, threads).1
        }
        Kernel::Attention(kernel) => rows::split(kernel, space, threads)[2],
        Kernel::AttentionGrad(kernel) => {
            let merged = (method == Method::MergedGradients).then(|| gradient::deferred(plan, position - 1));
            gradient::tasks(kernel, merged.flatten(), space, tile, threads)
        }
    }
}

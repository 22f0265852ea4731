//! Specialises the kernels in `kernels/` to a step, and says how to launch them at given sizes.
//!
//! A source mentions no name from the model and no position in the plan. Static lengths are baked in and the
//! others are arguments, so identical layers give identical source, and new sizes need no new kernel.

mod attention;
mod direct;
mod hopper;
mod index;
mod matmul;
mod operand;
mod pointwise;
mod program;
mod repack;
mod row;
mod scalar;
mod scan;
mod scatter;
mod transpose;
mod writer;

use einfuse_plan::{BufferId, Dim, Kernel, Plan, Sizes, Step, Symbol, Weight};

use crate::call::Implementation;
pub use hopper::{Configuration, Tiling};
pub(crate) use hopper::{TensorMap, configurations, configured};
use writer::Scope;

macro_rules! headers {
    ($($name:literal),*) => { &[$(($name, include_str!(concat!("../../headers/", $name)))),*] };
}

/// Each header's name and content.
pub(crate) const HEADERS: &[(&str, &str)] = headers![
    "attention.cuh",
    "epilogue.cuh",
    "fold.cuh",
    "func.cuh",
    "gemm.cuh",
    "gradient.cuh",
    "hopper/attention.cuh",
    "hopper/drain.cuh",
    "hopper/matmul.cuh",
    "hopper/gradient.cuh",
    "hopper/key_gradient.cuh",
    "hopper/pipeline.cuh",
    "hopper/wgmma.cuh",
    "hopper/query_gradient.cuh",
    "hopper/online_softmax.cuh",
    "hopper/tile_scheduler.cuh",
    "index.cuh",
    "mask.cuh",
    "probability.cuh",
    "product.cuh",
    "scan.cuh",
    "scatter.cuh",
    "softmax.cuh",
    "split.cuh",
    "tile.cuh",
    "types.cuh",
    "weights.cuh"
];

/// What the choice of tiles depends on.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Hardware {
    pub multiprocessors: i64,
    /// The most that a block can have.
    pub shared_bytes: usize,
    /// Whether it has `wgmma`.
    pub is_hopper: bool,
}

impl Hardware {
    /// The first compute capability with `cp.async`, and with `mma` on bf16 and tf32.
    pub const OLDEST: u32 = 80;
    /// The only one with `wgmma`.
    pub const HOPPER: u32 = 90;

    /// The best-known GPU of an architecture.
    pub fn typical(capability: u32) -> Self {
        let (multiprocessors, shared_kib) = match capability {
            80 | 87 => (108, 163),
            90..=110 => (132, 227),
            _ => (84, 99),
        };
        Self { multiprocessors, shared_bytes: shared_kib << 10, is_hopper: capability == Self::HOPPER }
    }
}

/// A kernel's parameter. Each but a map is 8 bytes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Argument {
    Buffer(BufferId),
    Weight(Weight),
    Dim(Symbol),
    /// Where to report a position that is out of range.
    Fault,
    Workspace,
    /// A buffer that lies so many bytes into the workspace.
    Scratch(Dim),
    Map(Box<TensorMap>),
    /// [`Schedule::splits`].
    Splits,
}

/// A translation unit with one kernel.
pub(crate) struct Source {
    pub name: &'static str,
    pub text: String,
    pub arguments: Vec<Argument>,
    /// Dynamic shared memory.
    pub shared_bytes: usize,
}

/// Every kernel that a step may need.
pub(crate) struct Kernels {
    pub sources: Vec<Source>,
    pub limits: Vec<Limit>,
    pub schedule: Scheduler,
}

/// A count that the kernels hold in 32 bits. Addresses always have 64.
pub(crate) struct Limit {
    pub what: &'static str,
    pub count: Dim,
}

impl Limit {
    /// Leaves room to run a few tiles past the end.
    pub const MOST: i64 = i32::MAX as i64 - (1 << 16);
}

pub(crate) type Scheduler = Box<dyn Fn(&Sizes) -> Schedule + Send + Sync>;

/// What a step launches at given sizes.
pub(crate) struct Schedule {
    pub implementation: Implementation,
    pub launches: Vec<Launch>,
    pub workspace_bytes: usize,
    /// How many blocks share the keys of one query, or the columns of one row.
    pub splits: i64,
}

pub(crate) struct Launch {
    /// A position in [`Kernels::sources`].
    pub source: usize,
    pub blocks: i64,
    pub threads: [u32; 2],
}

impl Schedule {
    fn single(name: &'static str, reason: String, launch: Launch) -> Self {
        Self {
            implementation: Implementation { name, reason },
            launches: vec![launch],
            workspace_bytes: 0,
            splits: 1,
        }
    }
}

pub(crate) fn kernels(plan: &Plan, step: &Step, hardware: &Hardware) -> Kernels {
    hopper::kernels(plan, step, hardware).unwrap_or_else(|| portable(plan, step, hardware))
}

/// The kernels that every GPU runs.
fn portable(plan: &Plan, step: &Step, hardware: &Hardware) -> Kernels {
    let scope = Scope::new(plan, &step.extents);
    match &step.kernel {
        Kernel::Loop(kernel) if !kernel.columns.is_empty() => row::kernels(&scope, kernel, hardware, "row"),
        Kernel::Loop(kernel) if scatter::suits(&scope, kernel, plan.is_deterministic) => {
            scatter::kernels(&scope, kernel, hardware)
        }
        Kernel::Loop(kernel) => pointwise::kernels(&scope, kernel),
        Kernel::Scan(kernel) => scan::kernels(&scope, kernel),
        Kernel::Matmul(kernel) if direct::suits(&scope, kernel) => direct::kernels(scope, kernel, hardware),
        Kernel::Matmul(kernel) => matmul::kernels(scope, kernel, hardware),
        Kernel::AttentionGrad(kernel) => attention::gradient::kernels(&scope, kernel, hardware),
        Kernel::Attention(kernel) => attention::kernels(&scope, kernel, hardware),
    }
}

/// How many tiles cover an extent.
fn tiles(extent: i64, tile: usize) -> i64 {
    (extent.max(0) as u64).div_ceil(tile as u64) as i64
}

/// The least power of two that covers `count`, within limits that are powers of two.
fn power_of_two(count: i64, least: usize, most: usize) -> usize {
    (count.clamp(least as i64, most as i64) as usize).next_power_of_two()
}

/// The values of a dimension at the smallest sizes and at very large ones.
const EXTREMES: [i64; 2] = [1, 1 << 20];

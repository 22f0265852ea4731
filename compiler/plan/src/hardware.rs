//! The cost model: the least time that work can take on a target. It prices rewrites, fusion and launches alike.

use crate::{Math, Plan, Sizes, Step, Target};

/// What choices depend on. A device fills in what it knows of itself.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Hardware {
    pub target: Target,
    /// A GPU's multiprocessors, or the CPU's threads.
    pub processors: i64,
    /// The most shared memory that a block can have.
    pub shared_bytes: usize,
    /// The memory's rate, in GB/s.
    bandwidth: f64,
    /// Of one processor, in GFLOP/s: products in 16 bits, in `tf32`, any work in `f32`, and in 64 bits.
    rates: [f64; 4],
    launch_us: f64,
}

/// What a launch must do at the least.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Work {
    pub flops: u64,
    pub math: Math,
    pub bytes: u64,
}

impl Hardware {
    /// The best-known device of an architecture: an A100, an H100, an RTX 4090, 5090 or 3090, or eight cores with
    /// AVX-512.
    pub fn typical(target: Target) -> Self {
        let (processors, shared_kib, bandwidth, rates, launch_us) = match target {
            Target::Cpu => (8, 0, 80.0, [100.0, 100.0, 100.0, 50.0], 0.5),
            Target::Cuda(80 | 87) => (108, 163, 2000.0, [2890.0, 1445.0, 180.0, 90.0], 2.0),
            Target::Cuda(90..=110) => (132, 227, 3000.0, [6060.0, 3030.0, 505.0, 255.0], 2.0),
            Target::Cuda(89) => (128, 99, 1010.0, [1290.0, 645.0, 645.0, 10.0], 2.0),
            Target::Cuda(120..) => (170, 99, 1790.0, [1230.0, 615.0, 615.0, 10.0], 2.0),
            Target::Cuda(_) => (82, 99, 940.0, [870.0, 435.0, 435.0, 7.0], 2.0),
        };
        Self { target, processors, shared_bytes: shared_kib << 10, bandwidth, rates, launch_us }
    }

    /// [`Self::floor_us`] with every processor busy, in whole femtoseconds, so that costs add up exactly. Work that
    /// shares a launch with other work does not pay for one.
    pub fn cost(&self, work: Work, launches: i128) -> i128 {
        let femtoseconds = |us: f64| (us * 1e9) as i128;
        femtoseconds(self.busy_us(work)) + launches * femtoseconds(self.launch_us)
    }

    /// The larger of the arithmetic's time and the memory's, over the share of the processors that `blocks` fill,
    /// plus a launch. Without a number of blocks, all are taken to be busy.
    pub fn floor_us(&self, work: Work, blocks: Option<i64>) -> f64 {
        let busy = blocks.map_or(self.processors, |blocks| blocks.clamp(1, self.processors));
        self.busy_us(work) / (busy as f64 / self.processors as f64) + self.launch_us
    }

    fn busy_us(&self, work: Work) -> f64 {
        let rate = match work.math {
            Math::F16 | Math::Bf16 => self.rates[0],
            Math::I8 => 2.0 * self.rates[0],
            Math::Tf32 => self.rates[1],
            Math::F32 => self.rates[2],
            Math::F64 | Math::I64 => self.rates[3],
        };
        (work.flops as f64 / (rate * self.processors as f64)).max(work.bytes as f64 / self.bandwidth) / 1000.0
    }
}

impl Work {
    pub fn of(plan: &Plan, step: &Step, sizes: &Sizes) -> Self {
        Self {
            flops: (step.flops(sizes) as f64 * step.share_in_band(sizes)) as u64,
            math: step.math().unwrap_or(Math::F32),
            bytes: step.bytes(plan, sizes),
        }
    }
}

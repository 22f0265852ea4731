//! A schedule: all that a plan launches at given sizes, as plain data.

use std::collections::HashSet;
use std::sync::Arc;

use einfuse_plan::{BufferId, Hardware, LaunchSummary, Math, Plan, Sizes, Weight, Work, aligned};

use crate::cublaslt::call::CublasltCall;
use crate::cudnn::graph::CudnnCall;
use crate::source::{KernelSource, MapLayout, Memory};

#[derive(Clone, Debug)]
pub struct Schedule {
    /// For each step, its alternatives, best first. The first that no library declines is the one that runs. The last
    /// has only our own kernels.
    pub steps: Vec<Vec<Alternative>>,
    /// The steps whose call to cuDNN is made once more before the first run, on NaNs, since cuDNN does not promise that
    /// its ReLU keeps them. A loaded plan has done that already, and so has none.
    pub probes: Vec<usize>,
    pub hardware: Hardware,
    /// The work of each step.
    work: Vec<Work>,
}

/// One way to run a step.
#[derive(Clone, Debug, Default)]
pub struct Alternative {
    pub launches: Vec<Launch>,
    /// What our kernels need of [`Memory::Workspace`]. A library says for itself what it needs.
    pub workspace_bytes: usize,
}

#[derive(Clone, Debug)]
pub struct Launch {
    pub call: Call,
    pub arguments: Vec<Value>,
    /// Why it was chosen.
    pub reason: String,
    /// The bytes that it moves, if it only packs an operand or finishes a result. The other launches are the main
    /// ones, which share the step's own work.
    pub helper_bytes: Option<u64>,
}

#[derive(Clone, Debug)]
pub enum Call {
    Kernel {
        source: Arc<KernelSource>,
        /// The rows and columns, or the queries and keys, that a block takes at once.
        tile: Option<[usize; 2]>,
        blocks: u32,
        threads: [u32; 2],
    },
    Cublaslt(Arc<CublasltCall>),
    Cudnn(Arc<CudnnCall>),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Value {
    Number(i64),
    Pointer(Pointer),
    /// A tensor map of what starts there.
    Map(Pointer, MapLayout),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pointer {
    pub memory: Memory,
    /// In bytes.
    pub offset: u64,
}

impl Schedule {
    pub fn new(plan: &Plan, hardware: &Hardware, sizes: &Sizes, steps: Vec<Vec<Alternative>>) -> Self {
        Self {
            steps,
            probes: Vec::new(),
            work: plan.steps.iter().map(|step| Work::of(plan, step, sizes)).collect(),
            hardware: *hardware,
        }
    }

    /// Each step's launches, if no library declines.
    pub fn summary(&self) -> Vec<Vec<LaunchSummary>> {
        let (mut flops, mut bytes) = (0_u64, 0_u64);
        let summarise = |(alternatives, work): (&Vec<Alternative>, &Work)| {
            // A step that launches nothing is either empty, or leaves its work to the next.
            (flops, bytes) = (flops.saturating_add(work.flops), bytes.saturating_add(work.bytes));
            let launches = &alternatives[0].launches;
            let mains = launches.iter().filter(|launch| launch.helper_bytes.is_none()).count() as u64;
            if mains == 0 {
                return Vec::new();
            }
            let share = Work {
                flops: std::mem::take(&mut flops) / mains,
                bytes: std::mem::take(&mut bytes) / mains,
                ..*work
            };
            let fallback = alternatives[1..].last().and_then(Alternative::main).map(Launch::name);
            launches.iter().map(|launch| launch.summary(share, &self.hardware, fallback)).collect()
        };
        let mut steps: Vec<Vec<_>> = self.steps.iter().zip(&self.work).map(summarise).collect();
        for &step in &self.probes {
            let reason = || "only once, before the first run: checks that its ReLU keeps a NaN".into();
            let probe = LaunchSummary::main(&steps[step]).map(|call| LaunchSummary {
                reason: reason(),
                // Its work is no part of a run, so the total takes it as a bare launch.
                floor_us: self.hardware.floor_us(Work { flops: 0, math: Math::F32, bytes: 0 }, None),
                is_helper: true,
                ..*call
            });
            steps[step].splice(..0, probe);
        }
        steps
    }

    /// The distinct kernels that it launches if no library declines, in order.
    pub fn kernels(&self) -> Vec<Arc<KernelSource>> {
        let mut seen = HashSet::new();
        let all = self.steps.iter().flat_map(|alternatives| alternatives[0].kernels());
        all.filter(|source| seen.insert(&source.text)).cloned().collect()
    }
}

impl Alternative {
    /// The last of the main launches, which stands for the step.
    pub fn main(&self) -> Option<&Launch> {
        self.launches.iter().rfind(|launch| launch.helper_bytes.is_none())
    }

    /// Adds to the reason of each main launch.
    pub fn remark(&mut self, remark: &str) {
        for launch in self.launches.iter_mut().filter(|launch| launch.helper_bytes.is_none()) {
            launch.reason += &format!("; {remark}");
        }
    }

    pub fn kernels(&self) -> impl Iterator<Item = &Arc<KernelSource>> {
        self.launches.iter().filter_map(Launch::kernel)
    }

    pub fn weights(&self) -> impl Iterator<Item = &Weight> {
        self.launches.iter().flat_map(|launch| &launch.arguments).filter_map(|value| match value {
            Value::Pointer(pointer) | Value::Map(pointer, _) => pointer.memory.weight(),
            Value::Number(_) => None,
        })
    }

    /// Runs `next` afterwards, in the same workspace.
    pub(crate) fn append(&mut self, next: Self) {
        self.launches.extend(next.launches);
        self.workspace_bytes = self.workspace_bytes.max(next.workspace_bytes);
    }
}

impl Launch {
    pub fn kernel(&self) -> Option<&Arc<KernelSource>> {
        if let Call::Kernel { source, .. } = &self.call { Some(source) } else { None }
    }

    /// The name of the kernel that is launched, or of the library that is called.
    pub fn name(&self) -> &'static str {
        match &self.call {
            Call::Kernel { source, .. } => source.name,
            Call::Cublaslt(_) => "cublaslt",
            Call::Cudnn(_) => "cudnn",
        }
    }

    /// `share` is the work of a main launch, and `fallback` the kernel that runs if a library declines.
    fn summary(&self, share: Work, hardware: &Hardware, fallback: Option<&str>) -> LaunchSummary {
        let work = self.helper_bytes.map_or(share, |bytes| Work { flops: 0, math: Math::F32, bytes });
        let blocks = if let Call::Kernel { blocks, .. } = self.call { Some(blocks.into()) } else { None };
        LaunchSummary {
            name: self.name(),
            reason: match fallback.filter(|_| blocks.is_none()) {
                Some(kernel) => format!("{}; {kernel} runs if it declines", self.reason),
                None => self.reason.clone(),
            },
            floor_us: hardware.floor_us(work, blocks),
            blocks,
            is_helper: self.helper_bytes.is_some(),
        }
    }
}

/// The start of a step's workspace, where its temporaries lie: buffers that it uses, but that the plan does not have.
#[derive(Clone, Default)]
pub(crate) struct Workspace {
    offsets: Vec<(BufferId, u64)>,
    pub bytes: usize,
}

impl Workspace {
    /// With room for more temporaries, each given with its bytes.
    pub fn with(&self, temporaries: impl IntoIterator<Item = (BufferId, usize)>) -> Self {
        let mut more = self.clone();
        for (buffer, bytes) in temporaries {
            more.offsets.push((buffer, more.bytes as u64));
            more.bytes = aligned(more.bytes.saturating_add(bytes));
        }
        more
    }

    /// Points `offset` bytes into some memory. The workspace itself means the part after the temporaries.
    pub fn pointer(&self, memory: &Memory, offset: u64) -> Pointer {
        let start = match memory {
            Memory::Buffer(id) => {
                self.offsets.iter().find(|(buffer, _)| buffer == id).map(|&(_, start)| start)
            }
            Memory::Workspace => Some(self.bytes as u64),
            Memory::Weight(_) | Memory::Fault { .. } | Memory::Counters => None,
        };
        match start {
            Some(start) => Pointer { memory: Memory::Workspace, offset: start.saturating_add(offset) },
            None => Pointer { memory: memory.clone(), offset },
        }
    }
}

/// The part of a library call's reason that names what it does after its product. Each part says whether it is there.
pub(crate) fn describe_epilogue(parts: [(bool, &str); 3]) -> String {
    let parts: Vec<_> = parts.into_iter().filter_map(|(is_there, part)| is_there.then_some(part)).collect();
    if parts.is_empty() { "no epilogue".into() } else { format!("{} in the same call", parts.join(", ")) }
}

//! What a step reads and writes.

use crate::{
    Affine, Attention, AttentionGrad, BufferId, Grads, Kernel, Matmul, Operand, Program, RowSum, Step,
};

/// A kernel's operands and programs, by shared or by mutable reference.
struct Parts<O, P> {
    read: Vec<O>,
    written: Vec<O>,
    programs: Vec<P>,
}

macro_rules! parts {
    ($kernel:expr $(, $mut:tt)?) => {{
        let mut parts = Parts { read: Vec::new(), written: Vec::new(), programs: Vec::new() };
        let attention = match $kernel {
            Kernel::Routine { .. } => None,
            Kernel::Loop(kernel) => {
                parts.programs.push(&$($mut)? kernel.program);
                None
            }
            Kernel::Matmul(kernel) => {
                let Matmul { a, b, paired, groups, epilogue, .. } = &$($mut)? **kernel;
                parts.read.extend([a, b].into_iter().chain(paired));
                if let Some(groups) = groups {
                    parts.read.push(&$($mut)? groups.ends);
                }
                parts.programs.push(epilogue);
                None
            }
            Kernel::Attention(kernel) => Some(&$($mut)? **kernel),
            Kernel::AttentionGrad(kernel) => {
                let AttentionGrad { forward, slope, output_grad, row_max, row_log_sum, row_dot, output, grads, reductions } =
                    &$($mut)? **kernel;
                parts.read.extend([output_grad, row_max, row_log_sum, row_dot, output].into_iter().flatten());
                parts.programs.extend([slope, reductions]);
                match grads {
                    Grads::Queries { q, operands } => {
                        parts.written.extend(q);
                        for (slope, to) in operands {
                            parts.programs.push(slope);
                            parts.written.push(to);
                        }
                    }
                    Grads::Keys { k, v } => parts.written.extend([k, v].into_iter().flatten()),
                }
                Some(forward)
            }
        };
        if let Some(Attention {
            q, k, v, score, key_range, visible, dropout, epilogue, row_max, row_log_sum, row_argmax, row_sums, ..
        }) = attention {
            parts.read.extend([q, k].into_iter().chain(v));
            if let Some(range) = key_range {
                parts.read.extend([&$($mut)? range.first, &$($mut)? range.last]);
            }
            parts.programs.extend([score, epilogue].into_iter().chain(dropout).chain(visible));
            parts.written.extend([row_max, row_log_sum, row_argmax].into_iter().flatten());
            for RowSum { term, to, .. } in row_sums {
                parts.programs.push(term);
                parts.written.push(to);
            }
        }
        parts
    }};
}

impl Kernel {
    /// The forward pass, in an attention or its gradient.
    pub fn attention(&self) -> Option<&Attention> {
        match self {
            Self::Attention(kernel) => Some(kernel),
            Self::AttentionGrad(kernel) => Some(&kernel.forward),
            _ => None,
        }
    }

    pub fn attention_mut(&mut self) -> Option<&mut Attention> {
        match self {
            Self::Attention(kernel) => Some(kernel),
            Self::AttentionGrad(kernel) => Some(&mut kernel.forward),
            _ => None,
        }
    }

    /// Every function of the axes in an operand or a program.
    pub fn affines_mut(&mut self) -> Vec<&mut Affine> {
        let Parts { read, written, programs } = parts!(self, mut);
        let operands = read.into_iter().chain(written).flat_map(Operand::affines_mut);
        operands.chain(programs.into_iter().flat_map(Program::affines_mut)).collect()
    }
}

impl Step {
    pub fn programs(&self) -> Vec<&Program> {
        parts!(&self.kernel).programs
    }

    /// Everything that the step reads through its axes.
    pub fn operands(&self) -> Vec<&Operand> {
        let Parts { read, programs, .. } = parts!(&self.kernel);
        read.into_iter().chain(programs.into_iter().flat_map(Program::loads)).collect()
    }

    /// The buffers read, each once, in a fixed order.
    pub fn reads(&self) -> Vec<BufferId> {
        match &self.kernel {
            Kernel::Routine { inputs, .. } => distinct(inputs.iter().copied()),
            _ => distinct(self.operands().into_iter().map(|operand| operand.buffer)),
        }
    }

    /// The buffers written, each once, in a fixed order. Several steps may each write a part of one buffer.
    pub fn writes(&self) -> Vec<BufferId> {
        if let Kernel::Routine { output, .. } = self.kernel {
            return vec![output];
        }
        let Parts { written, programs, .. } = parts!(&self.kernel);
        let stored = programs.into_iter().flat_map(Program::writes).map(|store| store.buffer);
        distinct(stored.chain(written.into_iter().map(|to| to.buffer)))
    }

    /// Every mention of a buffer.
    pub fn buffers_mut(&mut self) -> Vec<&mut BufferId> {
        match &mut self.kernel {
            Kernel::Routine { inputs, output, .. } => inputs.iter_mut().chain([output]).collect(),
            kernel => {
                let Parts { read, written, programs } = parts!(kernel, mut);
                let operands = read.into_iter().chain(written).map(|operand| &mut operand.buffer);
                operands.chain(programs.into_iter().flat_map(Program::buffers_mut)).collect()
            }
        }
    }
}

fn distinct(buffers: impl Iterator<Item = BufferId>) -> Vec<BufferId> {
    let mut seen = Vec::new();
    for buffer in buffers {
        if !seen.contains(&buffer) {
            seen.push(buffer);
        }
    }
    seen
}

//! A schedule for people to read: its launches, and its kernels as CUDA C++ or PTX.

use std::sync::Arc;

use einfuse_cuda_kernels::{KernelSource, Libraries, Schedule, Tuning, select};
use einfuse_plan::{Hardware, Plan, Sizes, Target};
use einfuse_runtime::{GeneratedCode, Language, Listing, Result};

use crate::compile::{Assembled, assemble};
use crate::error::Error;

/// What an untuned plan launches on the typical GPU of its target. It needs no driver, and reads no weights.
pub fn listing(plan: &Plan, sizes: &Sizes, libraries: &Libraries) -> Result<Listing> {
    let hardware = Hardware::typical(plan.target);
    Ok(listing_of(&select(plan, &hardware, libraries, sizes, &Tuning::default()).map_err(Error::from)?))
}

pub(crate) fn listing_of(schedule: &Schedule) -> Listing {
    let code = Kernels { target: schedule.hardware.target, sources: schedule.kernels() };
    Listing { launches: schedule.summary(), code: Some(Box::new(code)) }
}

struct Kernels {
    target: Target,
    sources: Vec<Arc<KernelSource>>,
}

impl GeneratedCode for Kernels {
    /// Each kernel follows a comment with the assembler's report. CUDA C++ does without that if NVRTC is absent.
    fn print(&self, language: Language) -> Result<String> {
        let (Self { target: target @ Target::Cuda(capability), sources }, [_, ..]) =
            (self, &self.sources[..])
        else {
            return Ok("// The plan launches no generated kernel.\n".into());
        };
        let kernels: Vec<String> = match (assemble(sources, *capability), language) {
            (Ok(assembled), _) => {
                let print =
                    |Assembled { name, source, ptx, registers, spill_bytes, shared_bytes, .. }| {
                        let text = if language == Language::Ptx { ptx } else { source };
                        format!(
                            "// {name} for {target}: {registers} registers, {spill_bytes} bytes of spills, \
                         {shared_bytes} bytes of shared memory\n{text}"
                        )
                    };
                assembled.into_iter().map(print).collect()
            }
            // The source is most wanted when it fails to compile.
            (Err(error), Language::Cuda) => {
                let why = format!("// Nothing was assembled: {}\n", error.to_string().replace('\n', "\n// "));
                let texts =
                    sources.iter().map(|source| format!("// {} for {target}\n{}", source.name, source.text));
                std::iter::once(why).chain(texts).collect()
            }
            (Err(error), Language::Ptx) => return Err(error.into()),
        };
        Ok(kernels.join("\n"))
    }
}

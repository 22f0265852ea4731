//! Compiles generated sources: each distinct one once, in parallel, and through the disk cache.

use std::num::NonZero;
use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::thread;

use einfuse_cuda_kernels::KernelSource;
use einfuse_cuda_kernels::headers::included;
use xxhash_rust::xxh3::Xxh3;

use crate::cache::{self, Entry};
use crate::error::{Error, LibraryError, Result};
use crate::nvrtc::{Image, Nvrtc};

/// NVRTC recurses as deeply as a kernel's expressions nest.
const STACK_BYTES: usize = 16 << 20;

pub(crate) struct Compiler {
    nvrtc: &'static Nvrtc,
    options: Vec<String>,
    cache: Option<PathBuf>,
    pub compiled: AtomicUsize,
    pub read_from_cache: AtomicUsize,
}

impl Compiler {
    pub fn new(nvrtc: &'static Nvrtc, capability: u32, cache: Option<PathBuf>) -> Self {
        let options = nvrtc.options(capability);
        Self { nvrtc, options, cache, compiled: 0.into(), read_from_cache: 0.into() }
    }

    pub fn compile_all(&self, sources: &[Arc<KernelSource>]) -> Result<Vec<Image>> {
        let images: Vec<_> = sources.iter().map(|_| OnceLock::new()).collect();
        let next = AtomicUsize::new(0);
        let work = || {
            let positions = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
            for position in positions.take_while(|&position| position < sources.len()) {
                images[position].get_or_init(|| self.compile(&sources[position]));
            }
        };
        thread::scope(|scope| {
            for _ in 0..thread::available_parallelism().map_or(1, NonZero::get).min(sources.len()) {
                if thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, work).is_err() {
                    work();
                }
            }
        });
        images.into_iter().filter_map(OnceLock::into_inner).collect()
    }

    fn compile(&self, source: &KernelSource) -> Result<Image> {
        let headers = included(&source.text);
        let mut key = Xxh3::new();
        key.update(format!("{:?} {:?}", self.nvrtc.version, self.options).as_bytes());
        headers
            .iter()
            .map(|header| header.1)
            .chain([&*source.text])
            .for_each(|text| key.update(text.as_bytes()));
        let entry = self.cache.as_deref().map(|folder| Entry::new(folder, key.digest128()));
        if let Some(image) = entry.as_ref().and_then(Entry::read) {
            self.read_from_cache.fetch_add(1, Ordering::Relaxed);
            return Ok(image);
        }
        let compiled = self.nvrtc.compile(&source.text, &headers, &self.options);
        let image = compiled.map_err(|cause| Error::Compile { kernel: source.name, source: cause })?;
        self.compiled.fetch_add(1, Ordering::Relaxed);
        // A full or read-only disk only costs the next process some time.
        let _ = entry.map(|entry| entry.write(&image));
        Ok(image)
    }
}

/// A kernel that the assembler accepted.
#[derive(Clone, Debug)]
pub struct Assembled {
    pub name: &'static str,
    /// The generated CUDA C++.
    pub source: String,
    pub ptx: String,
    pub cubin: Vec<u8>,
    /// How many registers each thread uses.
    pub registers: usize,
    /// Bytes that a thread spills to local memory.
    pub spill_bytes: usize,
    /// Whether the assembler made each `wgmma` wait for the one before.
    pub is_serialised: bool,
    /// How much shared memory each block uses.
    pub shared_bytes: usize,
}

/// Assembles kernels for `sm_<capability>`, giving a result for each. It needs NVRTC, but no driver.
pub fn assemble(kernels: &[Arc<KernelSource>], capability: u32) -> Result<Vec<Assembled>> {
    let images =
        Compiler::new(Nvrtc::get(None)?, capability, cache::default_folder()).compile_all(kernels)?;
    let describe = |(source, image): (&Arc<KernelSource>, Image)| {
        if image.cubin.is_empty() {
            return Err(Error::Compile {
                kernel: source.name,
                source: LibraryError::UnknownArchitecture(capability),
            });
        }
        Ok(Assembled {
            name: source.name,
            source: source.text.clone(),
            ptx: String::from_utf8_lossy(&image.ptx).trim_end_matches('\0').into(),
            registers: reported(&image.log, " registers"),
            spill_bytes: reported(&image.log, " bytes spill stores"),
            is_serialised: image.is_serialised(),
            shared_bytes: reported(&image.log, " bytes smem") + source.shared_bytes,
            cubin: image.cubin,
        })
    };
    kernels.iter().zip(images).map(describe).collect()
}

/// The greatest number that the assembler's log puts before `unit`.
fn reported(log: &str, unit: &str) -> usize {
    let numbers = log.match_indices(unit).filter_map(|(end, _)| log[..end].rsplit(' ').next()?.parse().ok());
    numbers.max().unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_assemblers_report_is_read() {
        let log = "ptxas         .     8 bytes stack frame, 12 bytes spill stores, 4 bytes spill loads\n\
                   ptxas info    : Used 255 registers, used 1 barriers, 128 bytes smem";
        let units = [" registers", " bytes spill stores", " bytes smem"];
        assert_eq!(units.map(|unit| reported(log, unit)), [255, 12, 128]);
    }
}

//! What tuning chose, in memory and on disk.
//!
//! A record is the file `tuning/STEP/LIBRARIES/BUCKET`, where `STEP` also covers the GPU, the driver, NVRTC and our
//! kernels. With a file to each, processes that tune side by side lose nothing of each other's.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use einfuse_plan::{Dim, Sizes};
use xxhash_rust::xxh3::{Xxh3, xxh3_128_with_seed};

use super::choice::cudnn_offers;
use super::specimen::Specimen;
use crate::cache::{read_checked, write_checked};
use crate::cublaslt::{self, Gemm};
use crate::cudnn;
use crate::driver::Device;
use crate::engine::{Shared, lock};
use crate::generate::{HEADERS, Hardware};

/// The sizes that share a choice.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Bucket(String);

impl Bucket {
    /// Those at which each of a step's varying extents rounds up to the same power of two.
    pub fn around(extents: &[Dim], sizes: &Sizes) -> Self {
        Self::named("up-to", extents, |extent| (extent.eval(sizes).max(1) as u64).next_power_of_two())
    }

    /// Those at which it has just these extents.
    pub fn only(extents: &[Dim], sizes: &Sizes) -> Self {
        Self::named("at", extents, |extent| extent.eval(sizes) as u64)
    }

    fn named(relation: &str, extents: &[Dim], length: impl Fn(&Dim) -> u64) -> Self {
        let varying = extents.iter().filter(|extent| extent.as_const().is_none());
        let lengths = varying.map(|extent| length(extent).to_string()).collect::<Vec<_>>().join("x");
        Self(if lengths.is_empty() { "fixed".into() } else { format!("{relation}-{lengths}") })
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Record {
    /// A [`Choice`](super::choice::Choice), as it prints.
    pub choice: String,
    /// How it won, in words.
    pub summary: String,
}

/// Plans that are fixed to one size each bring new specimens, which would pile up.
const MOST_UNTUNED: usize = 4096;

type ByBucket = BTreeMap<Bucket, Record>;

pub(crate) struct Records {
    folder: Option<PathBuf>,
    /// A hash of what all choices depend on.
    machine: u64,
    /// By specimen. The disk is read once for each, and this serves alone if that cannot be written.
    known: Mutex<HashMap<u128, ByBucket>>,
}

impl Records {
    /// `versions` are those of the driver and NVRTC.
    pub fn new(
        cache: Option<&Path>,
        device: &Device,
        hardware: &Hardware,
        versions: [(u32, u32); 2],
    ) -> Self {
        let (Device { name, capability, .. }, ours) = (device, env!("CARGO_PKG_VERSION"));
        let mut machine = Xxh3::new();
        machine.update(format!("{name} {capability} {hardware:?} {versions:?} {ours}").as_bytes());
        HEADERS.iter().for_each(|header| machine.update(header.1.as_bytes()));
        Self {
            folder: cache.map(|cache| cache.join("tuning")),
            machine: machine.digest(),
            known: Mutex::default(),
        }
    }

    pub(super) fn of(&self, shared: &Shared, specimen: &Specimen) -> ByBucket {
        // The libraries are not opened to ask their versions unless the step has been tuned with some.
        let from_disk = || {
            let folder = self.folder(specimen).filter(|folder| folder.is_dir());
            folder.map(|folder| read(&folder.join(libraries(shared, specimen)))).unwrap_or_default()
        };
        let mut known = lock(&self.known);
        if known.len() >= MOST_UNTUNED {
            known.retain(|_, records| !records.is_empty());
        }
        known.entry(specimen.key).or_insert_with(from_disk).clone()
    }

    pub(super) fn add(&self, shared: &Shared, specimen: &Specimen, bucket: Bucket, record: Record) {
        if let Some(folder) = self.folder(specimen) {
            let (folder, text) =
                (folder.join(libraries(shared, specimen)), [&*record.choice, &record.summary].join("\n"));
            // A full or read-only disk only leaves the next process untuned.
            let _ = write_checked(&folder, &bucket.0, text.as_bytes());
        }
        lock(&self.known).entry(specimen.key).or_default().insert(bucket, record);
    }

    fn folder(&self, specimen: &Specimen) -> Option<PathBuf> {
        let key = xxh3_128_with_seed(&specimen.key.to_le_bytes(), self.machine);
        Some(self.folder.as_ref()?.join(format!("{key:032x}")))
    }
}

/// The version of the library that has candidates for the step, if there is one and it is in use.
fn libraries(shared: &Shared, specimen: &Specimen) -> String {
    let (driver, step) = (Some(shared.context.driver), specimen.step());
    let found = if cudnn_offers(step) > 0 {
        let api = shared.cudnn().ok().and_then(|_| cudnn::Api::get(driver).ok());
        // The untuned choice, which a record may name, is then another.
        let first = if shared.offers_attention && step.kernel.attention().is_some() { "-first" } else { "" };
        api.map(|api| format!("cudnn-{}.{}{first}", api.version.0, api.version.1))
    } else {
        let is_offered = shared.cublaslt.is_some() && Gemm::new(&specimen.blank, step).is_some();
        let api = is_offered.then(|| cublaslt::Api::get(driver).ok()).flatten();
        api.map(|api| format!("cublaslt-{}.{}.{}", api.version.0, api.version.1, api.patch))
    };
    found.unwrap_or_else(|| "none".into())
}

/// A damaged file is no record.
fn read(folder: &Path) -> ByBucket {
    let record = |entry: std::fs::DirEntry| {
        let text = String::from_utf8(read_checked(&entry.path())?).ok()?;
        let (choice, summary) = text.split_once('\n')?;
        let bucket = Bucket(entry.file_name().into_string().ok()?);
        Some((bucket, Record { choice: choice.into(), summary: summary.into() }))
    };
    folder.read_dir().into_iter().flatten().flatten().filter_map(record).collect()
}

//! What tuning chose, in memory and on disk.
//!
//! A record is the file `tuning/STEP/LIBRARIES/BUCKET`, where `STEP` also covers the GPU, the driver, NVRTC and our
//! kernels. With a file to each, processes that tune side by side lose nothing of each other's.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use einfuse_cuda_kernels::cublaslt::Gemm;
use einfuse_cuda_kernels::headers::HEADERS;
use einfuse_cuda_kernels::tuning::{Bucket, Record, Tuned, cudnn_engines, spans};
use einfuse_cuda_kernels::{Availability, Libraries, Tuning};
use einfuse_plan::{Hardware, Plan};
use xxhash_rust::xxh3::{Xxh3, xxh3_128_with_seed};

use super::test_case::TestCase;
use crate::cache::{read_checked, write_checked};
use crate::driver::Device;
use crate::engine::Shared;
use crate::{cublaslt, cudnn, lock};

/// Plans that are fixed to one size each bring new test cases, which would pile up.
const MOST_UNTUNED: usize = 4096;

type ByBucket = BTreeMap<Bucket, Record>;

pub(crate) struct Records {
    folder: Option<PathBuf>,
    /// A hash of what all choices depend on.
    machine: u64,
    /// By test case. The disk is read once for each, and this serves alone if that cannot be written.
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

    /// What has been chosen for a plan's steps. The context must be current.
    pub fn tuning(&self, shared: &Shared, plan: &Plan) -> Tuning {
        let tuned = spans(plan).filter_map(|span| {
            let records = self.of(shared, &TestCase::new(plan, &plan.steps[span.clone()])?);
            (!records.is_empty()).then_some((span.start, Tuned::ByBucket(records)))
        });
        Tuning(tuned.collect())
    }

    pub(super) fn of(&self, shared: &Shared, case: &TestCase) -> ByBucket {
        // The libraries are not opened to ask their versions unless the step has been tuned with some.
        let from_disk = || {
            let folder = self.folder(case).filter(|folder| folder.is_dir());
            folder.map(|folder| read(&folder.join(libraries(shared, case)))).unwrap_or_default()
        };
        let mut known = lock(&self.known);
        if known.len() >= MOST_UNTUNED {
            known.retain(|_, records| !records.is_empty());
        }
        known.entry(case.key).or_insert_with(from_disk).clone()
    }

    pub(super) fn add(&self, shared: &Shared, case: &TestCase, bucket: Bucket, record: Record) {
        if let (Some(folder), Ok(json)) = (self.folder(case), serde_json::to_vec(&record)) {
            // A full or read-only disk only leaves the next process untuned.
            let _ = write_checked(&folder.join(libraries(shared, case)), &bucket.0, &json);
        }
        lock(&self.known).entry(case.key).or_default().insert(bucket, record);
    }

    fn folder(&self, case: &TestCase) -> Option<PathBuf> {
        let key = xxh3_128_with_seed(&case.key.to_le_bytes(), self.machine);
        Some(self.folder.as_ref()?.join(format!("{key:032x}")))
    }
}

/// The version of the library that has candidates for the step, if there is one and it is in use.
fn libraries(shared: &Shared, case: &TestCase) -> String {
    let (driver, step) = (Some(shared.context.driver), case.step());
    let Libraries { cublaslt, cudnn, cudnn_attention } = &shared.libraries;
    let found = if cudnn_engines(step) > 0 {
        let is_in_use = *cudnn == Availability::Available && shared.cudnn().is_ok();
        let api = is_in_use.then(|| cudnn::Api::get(driver).ok()).flatten();
        // The untuned choice, which a record may name, is then another.
        let first = if *cudnn_attention && step.kernel.attention().is_some() { "-first" } else { "" };
        api.map(|api| format!("cudnn-{}.{}{first}", api.version.0, api.version.1))
    } else {
        let is_offered = *cublaslt == Availability::Available && Gemm::new(&case.blank, step).is_some();
        let api = is_offered.then(|| cublaslt::Api::get(driver).ok()).flatten();
        api.map(|api| format!("cublaslt-{}.{}.{}", api.version.0, api.version.1, api.patch))
    };
    found.unwrap_or_else(|| "none".into())
}

/// A damaged file is no record.
fn read(folder: &Path) -> ByBucket {
    let record = |entry: std::fs::DirEntry| {
        let record = serde_json::from_slice(&read_checked(&entry.path())?).ok()?;
        Some((Bucket(entry.file_name().into_string().ok()?), record))
    };
    folder.read_dir().into_iter().flatten().flatten().filter_map(record).collect()
}

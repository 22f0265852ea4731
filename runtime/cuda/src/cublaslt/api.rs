//! cuBLASLt's calls. As with cuDNN, they are looked up here, so that a driver can supply them.

use std::ffi::{c_int, c_void};
use std::ptr::{from_ref, null_mut};
use std::sync::{Arc, OnceLock};

use einfuse_plan::{DType, Math};

use super::Outcome;
use crate::driver::{Address, Context, Driver, Stream};
use crate::error::Error;
use crate::libraries::{Library, find};

/// What every pointer and every column is aligned to, in bytes. Untold, the heuristic would assume 256.
pub(super) const ALIGNMENT: i64 = 16;
/// What NVIDIA recommends for Hopper.
const MOST_WORKSPACE_BYTES: u64 = 32 << 20;
const MOST_OFFERS: usize = 8;

// From `cublasLt.h`.
const DESC_TRANSA: u32 = 3;
const DESC_TRANSB: u32 = 4;
const DESC_EPILOGUE: u32 = 7;
const DESC_BIAS_POINTER: u32 = 8;
const PREF_MAX_WORKSPACE_BYTES: u32 = 1;
const PREF_REDUCTION_SCHEME_MASK: u32 = 3;
const PREF_MIN_ALIGNMENTS: [u32; 4] = [5, 6, 7, 8];
const REDUCTION_SCHEME_COMPUTE_TYPE: u32 = 2;
const COMPUTE_32F: u32 = 68;
const COMPUTE_32F_FAST_TF32: u32 = 77;
const EPILOGUE_DEFAULT: u32 = 1;
const EPILOGUE_BIAS: u32 = 4;
const EPILOGUE_GELU: u32 = 32;

type Status = u32;
type Raw = *mut c_void;
type Destroy = unsafe extern "C" fn(Raw) -> Status;
type Set = unsafe extern "C" fn(Raw, u32, *const c_void, usize) -> Status;
type Heuristic =
    unsafe extern "C" fn(Raw, Raw, Raw, Raw, Raw, Raw, Raw, c_int, *mut Offer, *mut c_int) -> Status;
type Check = unsafe extern "C" fn(Raw, Raw, Raw, Raw, Raw, Raw, *const Algorithm, *mut Offer) -> Status;
type Multiply = unsafe extern "C" fn(
    handle: Raw,
    operation: Raw,
    alpha: *const f32,
    a: Address,
    a_layout: Raw,
    b: Address,
    b_layout: Raw,
    beta: *const f32,
    c: Address,
    c_layout: Raw,
    d: Address,
    d_layout: Raw,
    algorithm: *const Algorithm,
    workspace: Address,
    workspace_bytes: usize,
    stream: Raw,
) -> Status;

/// A `cublasLtMatmulAlgo_t`, which may be saved and used again with the same version of the library.
pub(crate) type Algorithm = [u64; 8];

/// A `cublasLtMatmulHeuristicResult_t`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(super) struct Offer {
    pub algorithm: Algorithm,
    pub workspace_bytes: usize,
    state: Status,
    waves: f32,
    reserved: [c_int; 4],
}

/// A column-major matrix, as it is stored.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Layout {
    pub dtype: DType,
    pub rows: i64,
    pub columns: i64,
    /// Elements from one column to the next.
    pub pitch: i64,
}

/// `D = activation(α·op(A)·op(B) + β·C + bias)`: all that the choice of an algorithm depends on.
#[derive(Clone, PartialEq, Eq)]
pub(super) struct Problem {
    pub math: Math,
    /// A, B, C and D.
    pub layouts: [Layout; 4],
    pub transposed: [bool; 2],
    pub has_bias: bool,
    pub has_gelu: bool,
}

pub(crate) struct Api {
    pub library: Library,
    pub version: (u32, u32),
    pub patch: u32,
    create: unsafe extern "C" fn(*mut Raw) -> Status,
    destroy: Destroy,
    operation: (unsafe extern "C" fn(*mut Raw, u32, u32) -> Status, Destroy),
    layout: (unsafe extern "C" fn(*mut Raw, u32, u64, u64, i64) -> Status, Destroy),
    preference: (unsafe extern "C" fn(*mut Raw) -> Status, Destroy),
    set_operation: Set,
    set_preference: Set,
    heuristic: Heuristic,
    check: Check,
    multiply: Multiply,
}

impl Api {
    /// The driver's cuBLASLt if it exports one, and else the newest installed one that the driver can run.
    pub fn get(driver: Option<&Driver>) -> Result<&'static Self, Error> {
        static SUPPLIED: OnceLock<Outcome<Api>> = OnceLock::new();
        static INSTALLED: OnceLock<Outcome<Api>> = OnceLock::new();
        let newest = driver.map_or(13, |driver| driver.version.0.min(13));
        let api = match driver.filter(|driver| driver.library.address("cublasLtMatmul").is_ok()) {
            Some(driver) => SUPPLIED.get_or_init(|| Self::bind(Library::open(&driver.library.path)?)),
            None => INSTALLED.get_or_init(|| {
                let names: Vec<_> =
                    (12..=newest).rev().map(|major| format!("libcublasLt.so.{major}")).collect();
                Self::bind(find(&names, &[])?)
            }),
        };
        let wheel = if newest == 12 { "nvidia-cublas-cu12" } else { "nvidia-cublas" };
        api.as_ref().map_err(|cause| Error::Missing {
            library: "cuBLASLt",
            cause: cause.clone(),
            remedy: format!("Products run without it; to get it, pip install {wheel}"),
        })
    }

    fn bind(library: Library) -> Outcome<Self> {
        // SAFETY: the types are those of `cublasLt.h`.
        unsafe {
            let version = library.function::<unsafe extern "C" fn() -> usize>("cublasLtGetVersion")?() as u32;
            let destroy = |what: &str| library.function(&format!("cublasLt{what}Destroy"));
            Ok(Self {
                version: (version / 10000, version % 10000 / 100),
                patch: version % 100,
                create: library.function("cublasLtCreate")?,
                destroy: destroy("")?,
                operation: (library.function("cublasLtMatmulDescCreate")?, destroy("MatmulDesc")?),
                layout: (library.function("cublasLtMatrixLayoutCreate")?, destroy("MatrixLayout")?),
                preference: (
                    library.function("cublasLtMatmulPreferenceCreate")?,
                    destroy("MatmulPreference")?,
                ),
                set_operation: library.function("cublasLtMatmulDescSetAttribute")?,
                set_preference: library.function("cublasLtMatmulPreferenceSetAttribute")?,
                heuristic: library.function("cublasLtMatmulAlgoGetHeuristic")?,
                check: library.function("cublasLtMatmulAlgoCheck")?,
                multiply: library.function("cublasLtMatmul")?,
                library,
            })
        }
    }

    /// The operation, and then the four layouts. They live on the host, so making them is legal in a capture.
    fn describe(&self, problem: &Problem, bias: Address) -> Outcome<[Descriptor; 5]> {
        let compute = if problem.math == Math::Tf32 { COMPUTE_32F_FAST_TF32 } else { COMPUTE_32F };
        // SAFETY: the pointer is to a live handle.
        let create = |raw: &mut Raw| unsafe { self.operation.0(raw, compute, data_type(DType::F32)) };
        let operation = Descriptor::new(create, self.operation.1)?;
        let epilogue = match (problem.has_bias, problem.has_gelu) {
            (false, false) => EPILOGUE_DEFAULT,
            (true, false) => EPILOGUE_BIAS,
            (false, true) => EPILOGUE_GELU,
            (true, true) => EPILOGUE_GELU | EPILOGUE_BIAS,
        };
        operation.set(self.set_operation, DESC_TRANSA, u32::from(problem.transposed[0]))?;
        operation.set(self.set_operation, DESC_TRANSB, u32::from(problem.transposed[1]))?;
        operation.set(self.set_operation, DESC_EPILOGUE, epilogue)?;
        if problem.has_bias {
            operation.set(self.set_operation, DESC_BIAS_POINTER, bias)?;
        }
        let [a, b, c, d] = problem.layouts.map(|Layout { dtype, rows, columns, pitch }| {
            let (dtype, rows, columns) = (data_type(dtype), rows as u64, columns as u64);
            // SAFETY: as above.
            Descriptor::new(|raw| unsafe { self.layout.0(raw, dtype, rows, columns, pitch) }, self.layout.1)
        });
        Ok([operation, a?, b?, c?, d?])
    }
}

/// A `cudaDataType_t`.
fn data_type(dtype: DType) -> u32 {
    match dtype {
        DType::F16 => 2,
        DType::Bf16 => 14,
        _ => 0,
    }
}

fn check(what: &str, status: Status) -> Outcome {
    match status {
        0 => Ok(()),
        15 => Err("it does not support the product".into()),
        _ => Err(format!("{what} gave status {status}")),
    }
}

struct Descriptor {
    raw: Raw,
    destroy: Destroy,
}

impl Descriptor {
    fn new(create: impl FnOnce(&mut Raw) -> Status, destroy: Destroy) -> Outcome<Self> {
        let mut raw = null_mut();
        check("making a descriptor", create(&mut raw)).map(|()| Self { raw, destroy })
    }

    fn set<T: Copy>(&self, set: Set, attribute: u32, value: T) -> Outcome {
        // SAFETY: the descriptor is live, and the value's size is given.
        check("setting an attribute", unsafe {
            set(self.raw, attribute, from_ref(&value).cast(), size_of::<T>())
        })
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        // SAFETY: the descriptor is this value's alone.
        unsafe { (self.destroy)(self.raw) };
    }
}

/// The pointers and scales of one call.
pub(super) struct Arguments {
    /// A, B, C and D.
    pub matrices: [Address; 4],
    pub bias: Address,
    pub scales: [f32; 2],
    pub workspace: Address,
}

/// cuBLASLt's state on one device.
pub(super) struct Handle {
    api: &'static Api,
    context: Arc<Context>,
    raw: Raw,
}

// SAFETY: cuBLASLt lets any number of threads use a handle at once.
unsafe impl Send for Handle {}
// SAFETY: as above.
unsafe impl Sync for Handle {}

impl Handle {
    /// The context must be current.
    pub fn new(api: &'static Api, context: &Arc<Context>) -> Outcome<Self> {
        let mut raw = null_mut();
        // SAFETY: the pointer is to a live handle.
        check("cublasLtCreate", unsafe { (api.create)(&mut raw) })?;
        Ok(Self { api, context: context.clone(), raw })
    }

    /// The heuristic's algorithms, best first.
    pub fn offers(&self, problem: &Problem) -> Outcome<Vec<Offer>> {
        let api = self.api;
        // It looks at the bias's pointer only for its alignment.
        let parts = api.describe(problem, ALIGNMENT as Address)?;
        // SAFETY: the pointer is to a live handle.
        let preference = Descriptor::new(|raw| unsafe { api.preference.0(raw) }, api.preference.1)?;
        preference.set(api.set_preference, PREF_MAX_WORKSPACE_BYTES, MOST_WORKSPACE_BYTES)?;
        // The other schemes round partial sums to the result's type.
        preference.set(api.set_preference, PREF_REDUCTION_SCHEME_MASK, REDUCTION_SCHEME_COMPUTE_TYPE)?;
        for attribute in PREF_MIN_ALIGNMENTS {
            preference.set(api.set_preference, attribute, ALIGNMENT as u32)?;
        }
        let [operation, a, b, c, d] = parts.each_ref().map(|part| part.raw);
        let (mut offers, mut count) = ([Offer::default(); MOST_OFFERS], 0);
        let (room, list) = (MOST_OFFERS as c_int, offers.as_mut_ptr());
        // SAFETY: the descriptors are live, and the room is given.
        let status = unsafe {
            (api.heuristic)(self.raw, operation, a, b, c, d, preference.raw, room, list, &mut count)
        };
        check("its heuristic", status)?;
        Ok(offers.into_iter().take(count as usize).filter(|offer| offer.state == 0).collect())
    }

    /// Whether an algorithm that was offered at other sizes serves these too.
    pub fn confirm(&self, problem: &Problem, algorithm: Algorithm) -> Outcome<Offer> {
        let parts = self.api.describe(problem, ALIGNMENT as Address)?;
        let ([operation, a, b, c, d], mut offer) = (parts.each_ref().map(|part| part.raw), Offer::default());
        // SAFETY: the descriptors are live, and so are the values pointed to.
        let status = unsafe { (self.api.check)(self.raw, operation, a, b, c, d, &algorithm, &mut offer) };
        check("checking an algorithm", status).map(|()| Offer { algorithm, ..offer })
    }

    /// # Safety
    /// The memory must fit the problem and the offer's workspace, and last until the work ends.
    pub unsafe fn multiply(
        &self,
        stream: &Stream,
        problem: &Problem,
        offer: &Offer,
        given: &Arguments,
    ) -> Outcome {
        let Arguments { matrices: [a, b, c, d], bias, scales: [alpha, beta], workspace } = *given;
        let parts = self.api.describe(problem, bias)?;
        let [operation, a_layout, b_layout, c_layout, d_layout] = parts.each_ref().map(|part| part.raw);
        // SAFETY: the caller's promise. The scales and descriptors are read before the call returns.
        let status = unsafe {
            (self.api.multiply)(
                self.raw,
                operation,
                &alpha,
                a,
                a_layout,
                b,
                b_layout,
                &beta,
                c,
                c_layout,
                d,
                d_layout,
                &offer.algorithm,
                workspace,
                offer.workspace_bytes,
                stream.handle.cast(),
            )
        };
        check("cublasLtMatmul", status)
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        // SAFETY: the handle is this value's alone.
        self.context.release_library(|| _ = unsafe { (self.api.destroy)(self.raw) });
    }
}

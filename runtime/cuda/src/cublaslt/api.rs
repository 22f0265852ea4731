//! cuBLASLt's calls. cudarc supplies the constants and types. As with cuDNN, the functions are looked up here, so
//! that a driver can supply them.

use std::ffi::{c_int, c_void};
use std::ptr::{from_ref, null_mut};
use std::sync::{Arc, OnceLock};

use cudarc::cublaslt::sys::cublasLtEpilogue_t::*;
use cudarc::cublaslt::sys::cublasLtMatmulDescAttributes_t::*;
use cudarc::cublaslt::sys::cublasLtMatmulPreferenceAttributes_t::*;
use cudarc::cublaslt::sys::cublasLtReductionScheme_t::CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE;
use cudarc::cublaslt::sys::cublasStatus_t::{CUBLAS_STATUS_NOT_SUPPORTED, CUBLAS_STATUS_SUCCESS};
use cudarc::cublaslt::sys::{
    cublasComputeType_t as Compute, cublasLtMatmulAlgo_t as RawAlgorithm,
    cublasLtMatmulHeuristicResult_t as RawOffer, cudaDataType_t as DataType,
};
use einfuse_cuda_kernels::cublaslt::call::{ALIGNMENT, Algorithm, CublasltCall, MatrixLayout, Problem};
use einfuse_plan::{DType, Math};

use crate::driver::{Address, Context, Driver, Stream};
use crate::error::{Error, LibraryError, LibraryResult};
use crate::libraries::{Library, find};

/// A driver that exports this supplies the library itself.
pub(crate) const MAIN_FUNCTION: &str = "cublasLtMatmul";
/// What NVIDIA recommends for Hopper.
const MOST_WORKSPACE_BYTES: u64 = 32 << 20;
const MOST_OFFERS: usize = 8;

/// A number, since a later library may know more statuses than cudarc does.
type Status = u32;
type Raw = *mut c_void;
type Destroy = unsafe extern "C" fn(Raw) -> Status;
type Set = unsafe extern "C" fn(Raw, u32, *const c_void, usize) -> Status;
type Heuristic =
    unsafe extern "C" fn(Raw, Raw, Raw, Raw, Raw, Raw, Raw, c_int, *mut RawOffer, *mut c_int) -> Status;
type Check = unsafe extern "C" fn(Raw, Raw, Raw, Raw, Raw, Raw, *const RawAlgorithm, *mut RawOffer) -> Status;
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
    algorithm: *const RawAlgorithm,
    workspace: Address,
    workspace_bytes: usize,
    stream: Raw,
) -> Status;

/// An algorithm that suits a problem.
#[derive(Clone, Copy)]
pub(crate) struct Offer {
    pub algorithm: Algorithm,
    pub workspace_bytes: usize,
}

const BLANK_OFFER: RawOffer = RawOffer {
    algo: RawAlgorithm { data: [0; 8] },
    workspaceSize: 0,
    state: CUBLAS_STATUS_SUCCESS,
    wavesCount: 0.0,
    reserved: [0; 4],
};

/// The files of the versions that a driver can run, the newest first.
pub(crate) fn file_names(driver: Option<&Driver>) -> Vec<String> {
    let newest = driver.map_or(13, |driver| driver.version.0.min(13));
    (12..=newest).rev().map(|major| format!("libcublasLt.so.{major}")).collect()
}

pub(crate) struct Api {
    pub library: Library,
    pub version: (u32, u32),
    pub patch: u32,
    create: unsafe extern "C" fn(*mut Raw) -> Status,
    destroy: Destroy,
    operation: (unsafe extern "C" fn(*mut Raw, Compute, DataType) -> Status, Destroy),
    layout: (unsafe extern "C" fn(*mut Raw, DataType, u64, u64, i64) -> Status, Destroy),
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
        static SUPPLIED: OnceLock<Result<Api, String>> = OnceLock::new();
        static INSTALLED: OnceLock<Result<Api, String>> = OnceLock::new();
        let api = match driver.filter(|driver| driver.library.address(MAIN_FUNCTION).is_ok()) {
            Some(driver) => SUPPLIED.get_or_init(|| Self::bind(Library::open(&driver.library.path)?)),
            None => INSTALLED.get_or_init(|| Self::bind(find(&file_names(driver), &[])?)),
        };
        let wheel = if driver.is_some_and(|driver| driver.version.0 == 12) {
            "nvidia-cublas-cu12"
        } else {
            "nvidia-cublas"
        };
        api.as_ref().map_err(|cause| Error::Missing {
            library: "cuBLASLt",
            cause: cause.clone(),
            remedy: format!("Products run without it; to get it, pip install {wheel}"),
        })
    }

    fn bind(library: Library) -> Result<Self, String> {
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
                multiply: library.function(MAIN_FUNCTION)?,
                library,
            })
        }
    }

    /// The operation, and then the four layouts. They live on the host, so making them is legal in a capture.
    fn describe(&self, problem: &Problem, bias: Address) -> LibraryResult<[Descriptor; 5]> {
        let compute = if problem.math == Math::Tf32 {
            Compute::CUBLAS_COMPUTE_32F_FAST_TF32
        } else {
            Compute::CUBLAS_COMPUTE_32F
        };
        // SAFETY: the pointer is to a live handle.
        let create = |raw: &mut Raw| unsafe { self.operation.0(raw, compute, data_type(DType::F32)) };
        let operation = Descriptor::new(create, self.operation.1)?;
        let epilogue = match (problem.has_bias, problem.has_gelu) {
            (false, false) => CUBLASLT_EPILOGUE_DEFAULT,
            (true, false) => CUBLASLT_EPILOGUE_BIAS,
            (false, true) => CUBLASLT_EPILOGUE_GELU,
            (true, true) => CUBLASLT_EPILOGUE_GELU_BIAS,
        };
        let sides = [CUBLASLT_MATMUL_DESC_TRANSA, CUBLASLT_MATMUL_DESC_TRANSB];
        for (attribute, is_transposed) in sides.into_iter().zip(problem.transposed) {
            operation.set(self.set_operation, attribute as u32, u32::from(is_transposed))?;
        }
        operation.set(self.set_operation, CUBLASLT_MATMUL_DESC_EPILOGUE as u32, epilogue)?;
        if problem.has_bias {
            operation.set(self.set_operation, CUBLASLT_MATMUL_DESC_BIAS_POINTER as u32, bias)?;
        }
        let [a, b, c, d] = problem.layouts.map(|MatrixLayout { dtype, rows, columns, pitch }| {
            let (dtype, rows, columns) = (data_type(dtype), rows as u64, columns as u64);
            // SAFETY: as above.
            Descriptor::new(|raw| unsafe { self.layout.0(raw, dtype, rows, columns, pitch) }, self.layout.1)
        });
        Ok([operation, a?, b?, c?, d?])
    }
}

fn data_type(dtype: DType) -> DataType {
    match dtype {
        DType::F16 => DataType::CUDA_R_16F,
        DType::Bf16 => DataType::CUDA_R_16BF,
        _ => DataType::CUDA_R_32F,
    }
}

fn check(call: &'static str, status: Status) -> LibraryResult {
    let log =
        (status == CUBLAS_STATUS_NOT_SUPPORTED as u32).then(|| "it does not support the product".into());
    if status == CUBLAS_STATUS_SUCCESS as u32 {
        Ok(())
    } else {
        Err(LibraryError::Call { call, status, log })
    }
}

struct Descriptor {
    raw: Raw,
    destroy: Destroy,
}

impl Descriptor {
    fn new(create: impl FnOnce(&mut Raw) -> Status, destroy: Destroy) -> LibraryResult<Self> {
        let mut raw = null_mut();
        check("making a descriptor", create(&mut raw)).map(|()| Self { raw, destroy })
    }

    fn set<T: Copy>(&self, set: Set, attribute: u32, value: T) -> LibraryResult {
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
    pub fn new(api: &'static Api, context: &Arc<Context>) -> LibraryResult<Self> {
        let mut raw = null_mut();
        // SAFETY: the pointer is to a live handle.
        check("cublasLtCreate", unsafe { (api.create)(&mut raw) })?;
        Ok(Self { api, context: context.clone(), raw })
    }

    /// The heuristic's algorithms, best first.
    pub fn offers(&self, problem: &Problem) -> LibraryResult<Vec<Offer>> {
        let api = self.api;
        // It looks at the bias's pointer only for its alignment.
        let parts = api.describe(problem, ALIGNMENT as Address)?;
        // SAFETY: the pointer is to a live handle.
        let preference = Descriptor::new(|raw| unsafe { api.preference.0(raw) }, api.preference.1)?;
        let set = api.set_preference;
        preference.set(set, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES as u32, MOST_WORKSPACE_BYTES)?;
        // The other schemes round partial sums to the result's type.
        let scheme = CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE;
        preference.set(set, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK as u32, scheme)?;
        // Untold, the heuristic would assume 256 bytes.
        for attribute in [
            CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES,
            CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
            CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES,
            CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES,
        ] {
            preference.set(set, attribute as u32, ALIGNMENT as u32)?;
        }
        let [operation, a, b, c, d] = parts.each_ref().map(|part| part.raw);
        let (mut offers, mut count) = ([BLANK_OFFER; MOST_OFFERS], 0);
        let (room, list) = (MOST_OFFERS as c_int, offers.as_mut_ptr());
        // SAFETY: the descriptors are live, and the room is given.
        let status = unsafe {
            (api.heuristic)(self.raw, operation, a, b, c, d, preference.raw, room, list, &mut count)
        };
        check("its heuristic", status)?;
        let usable =
            offers.into_iter().take(count as usize).filter(|offer| offer.state == CUBLAS_STATUS_SUCCESS);
        Ok(usable
            .map(|offer| Offer { algorithm: offer.algo.data, workspace_bytes: offer.workspaceSize })
            .collect())
    }

    /// Whether an algorithm that was offered at other sizes serves these too.
    pub fn confirm(&self, problem: &Problem, algorithm: Algorithm) -> LibraryResult<Offer> {
        let parts = self.api.describe(problem, ALIGNMENT as Address)?;
        let ([operation, a, b, c, d], mut offer) = (parts.each_ref().map(|part| part.raw), BLANK_OFFER);
        let raw = RawAlgorithm { data: algorithm };
        // SAFETY: the descriptors are live, and so are the values pointed to.
        let status = unsafe { (self.api.check)(self.raw, operation, a, b, c, d, &raw, &mut offer) };
        check("checking an algorithm", status)
            .map(|()| Offer { algorithm, workspace_bytes: offer.workspaceSize })
    }

    /// # Safety
    /// The memory must fit the problem and the offer's workspace, and last until the work ends.
    pub unsafe fn multiply(
        &self,
        stream: &Stream,
        call: &CublasltCall,
        offer: &Offer,
        pointers: &[Address],
        workspace: Address,
    ) -> LibraryResult {
        let ([a, b, c, d, bias], [alpha, beta]) = (std::array::from_fn(|n| pointers[n]), call.scales);
        let parts = self.api.describe(&call.problem, bias)?;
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
                &RawAlgorithm { data: offer.algorithm },
                workspace,
                offer.workspace_bytes,
                stream.handle.cast(),
            )
        };
        check(MAIN_FUNCTION, status)
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        // SAFETY: the handle is this value's alone.
        self.context.release_library(|| _ = unsafe { (self.api.destroy)(self.raw) });
    }
}

//! A stand-in for cuBLASLt: one column-major product, with a residual, a bias and GELU.
//!
//! This file holds what a client describes. `product` checks it, offers algorithms, and computes the result from the
//! descriptors and pointers alone.

#![allow(non_snake_case)]

mod product;

use std::ffi::{c_int, c_void};
use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use self::product::{Algorithm, Layout, Operation, Preference, Product, Run, format};
use crate::counters::Counter;
use crate::driver::handles::{Handle, Handles};
use crate::driver::stream::{self, Stream};
use crate::driver::{self, Out, capture, process, put};
use crate::fault::{Kind, Result, Status, ensure, fail, lock};
use crate::isa::rounding::Format;

const VERSION: usize = 130_100;

const INVALID_VALUE: Status = 7;
const EXECUTION_FAILED: Status = 13;
const NOT_SUPPORTED: Status = 15;

/// Each knows whether it has run a product.
static SESSIONS: Handles<AtomicBool> = Handles::new("cuBLASLt handle");
static OPERATIONS: Handles<Mutex<Operation>> = Handles::new("cuBLASLt operation");
static LAYOUTS: Handles<Layout> = Handles::new("cuBLASLt layout");
static PREFERENCES: Handles<Mutex<Preference>> = Handles::new("cuBLASLt preference");

/// A `cublasLtMatmulHeuristicResult_t`.
#[derive(Default)]
#[repr(C)]
struct Offer {
    algorithm: [u64; 8],
    workspace_bytes: usize,
    state: Status,
    waves: f32,
    reserved: [c_int; 4],
}

impl Offer {
    fn new(algorithm: Algorithm, product: &Product) -> Self {
        let workspace_bytes = algorithm.workspace_bytes(product);
        Self { algorithm: algorithm.encoded(), workspace_bytes, ..Self::default() }
    }
}

/// The body of an exported call, with cuBLAS's statuses.
fn call(name: &str, body: impl FnOnce() -> Result) -> Status {
    match driver::call(name, body) {
        0 => 0,
        status if [Kind::InvalidValue, Kind::InvalidHandle].map(Kind::status).contains(&status) => {
            INVALID_VALUE
        }
        status if status == Kind::NotSupported.status() => NOT_SUPPORTED,
        _ => EXECUTION_FAILED,
    }
}

/// # Safety
/// `value` must be null, or point to `size` bytes.
unsafe fn read<T>(value: *const c_void, size: usize) -> Result<T> {
    ensure!(
        !value.is_null() && size == size_of::<T>(),
        InvalidValue,
        "the value has {} bytes",
        size_of::<T>()
    );
    // SAFETY: the caller's promise.
    Ok(unsafe { value.cast::<T>().read_unaligned() })
}

fn product(operation: Handle, layouts: [Handle; 4]) -> Result<Product> {
    let [a, b, c, d] = layouts.map(|layout| LAYOUTS.get(layout).map(|layout| *layout));
    let operation = *lock(&*OPERATIONS.get(operation)?);
    Product::new(operation, [a?, b?, c?, d?])
}

#[unsafe(no_mangle)]
extern "C" fn cublasLtGetVersion() -> usize {
    VERSION
}

#[unsafe(no_mangle)]
extern "C" fn cublasLtCreate(handle: Out<'_, Handle>) -> Status {
    call("cublasLtCreate", || {
        driver::require_context()?;
        capture::check_unsafe_call()?;
        SESSIONS.create(handle, false.into())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cublasLtDestroy(handle: Handle) -> Status {
    call("cublasLtDestroy", || process::wait_for_device().and_then(|()| SESSIONS.destroy(handle).map(drop)))
}

#[unsafe(no_mangle)]
extern "C" fn cublasLtMatmulDescCreate(operation: Out<'_, Handle>, compute: u32, scale: u32) -> Status {
    call("cublasLtMatmulDescCreate", || {
        ensure!(format(scale)? == Format::F32, NotSupported, "only f32 scales are simulated");
        OPERATIONS.create(operation, Mutex::new(Operation::new(compute)?))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cublasLtMatmulDescDestroy(operation: Handle) -> Status {
    call("cublasLtMatmulDescDestroy", || OPERATIONS.destroy(operation).map(drop))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cublasLtMatmulDescSetAttribute(
    operation: Handle,
    attribute: u32,
    value: *const c_void,
    size: usize,
) -> Status {
    call("cublasLtMatmulDescSetAttribute", || {
        let operation = OPERATIONS.get(operation)?;
        let mut operation = lock(&operation);
        // SAFETY: the caller states the value's size.
        unsafe {
            match attribute {
                3 | 4 => operation.transposed[attribute as usize - 3] = read::<u32>(value, size)? != 0,
                7 => operation.set_epilogue(read(value, size)?)?,
                8 => operation.bias = read(value, size)?,
                _ => fail!(NotSupported, "attribute {attribute} is not simulated"),
            }
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cublasLtMatrixLayoutCreate(
    layout: Out<'_, Handle>,
    dtype: u32,
    rows: u64,
    columns: u64,
    pitch: i64,
) -> Status {
    call("cublasLtMatrixLayoutCreate", || LAYOUTS.create(layout, Layout::new(dtype, rows, columns, pitch)?))
}

#[unsafe(no_mangle)]
extern "C" fn cublasLtMatrixLayoutDestroy(layout: Handle) -> Status {
    call("cublasLtMatrixLayoutDestroy", || LAYOUTS.destroy(layout).map(drop))
}

#[unsafe(no_mangle)]
extern "C" fn cublasLtMatmulPreferenceCreate(preference: Out<'_, Handle>) -> Status {
    call("cublasLtMatmulPreferenceCreate", || PREFERENCES.create(preference, Mutex::default()))
}

#[unsafe(no_mangle)]
extern "C" fn cublasLtMatmulPreferenceDestroy(preference: Handle) -> Status {
    call("cublasLtMatmulPreferenceDestroy", || PREFERENCES.destroy(preference).map(drop))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cublasLtMatmulPreferenceSetAttribute(
    preference: Handle,
    attribute: u32,
    value: *const c_void,
    size: usize,
) -> Status {
    call("cublasLtMatmulPreferenceSetAttribute", || {
        let preference = PREFERENCES.get(preference)?;
        let mut preference = lock(&preference);
        // SAFETY: the caller states the value's size.
        unsafe {
            match attribute {
                1 => preference.workspace_bytes = read(value, size)?,
                3 => preference.reductions = read(value, size)?,
                5..=8 => preference.alignments[attribute as usize - 5] = read(value, size)?,
                _ => fail!(NotSupported, "attribute {attribute} is not simulated"),
            }
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cublasLtMatmulAlgoGetHeuristic(
    handle: Handle,
    operation: Handle,
    a: Handle,
    b: Handle,
    c: Handle,
    d: Handle,
    preference: Handle,
    room: c_int,
    offers: *mut Offer,
    given: Out<'_, c_int>,
) -> Status {
    call("cublasLtMatmulAlgoGetHeuristic", || {
        SESSIONS.get(handle)?;
        ensure!(room > 0 && !offers.is_null(), InvalidValue, "there is no room for the result");
        let product = product(operation, [a, b, c, d])?;
        let mut algorithms = Algorithm::offered(&product, &lock(&*PREFERENCES.get(preference)?))?;
        algorithms.truncate(room as usize);
        for (position, &algorithm) in algorithms.iter().enumerate() {
            // SAFETY: the caller states the room.
            unsafe { offers.add(position).write(Offer::new(algorithm, &product)) };
        }
        put(given, algorithms.len() as c_int)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cublasLtMatmulAlgoCheck(
    handle: Handle,
    operation: Handle,
    a: Handle,
    b: Handle,
    c: Handle,
    d: Handle,
    algorithm: Option<&[u64; 8]>,
    offer: Out<'_, Offer>,
) -> Status {
    call("cublasLtMatmulAlgoCheck", || {
        SESSIONS.get(handle)?;
        let product = product(operation, [a, b, c, d])?;
        // Like the real one, it leaves the result's algorithm unset.
        put(offer, Offer { algorithm: [0; 8], ..Offer::new(Algorithm::decoded(algorithm)?, &product) })
    })
}

#[unsafe(no_mangle)]
extern "C" fn cublasLtMatmul(
    handle: Handle,
    operation: Handle,
    alpha: Option<&f32>,
    a: u64,
    a_layout: Handle,
    b: u64,
    b_layout: Handle,
    beta: Option<&f32>,
    c: u64,
    c_layout: Handle,
    d: u64,
    d_layout: Handle,
    algorithm: Option<&[u64; 8]>,
    workspace: u64,
    workspace_bytes: usize,
    stream: Handle,
) -> Status {
    call("cublasLtMatmul", || {
        let has_run = SESSIONS.get(handle)?;
        if !has_run.load(Relaxed) {
            Stream::outside_capture(stream, "a handle's first product")?;
        }
        let (Some(&alpha), Some(&beta)) = (alpha, beta) else { fail!(InvalidValue, "a scale is null") };
        let product = product(operation, [a_layout, b_layout, c_layout, d_layout])?;
        let algorithm = Algorithm::decoded(algorithm)?;
        let run = Run { product, algorithm, matrices: [a, b, c, d], scales: [alpha, beta], workspace };
        run.check(workspace_bytes)?;
        stream::enqueue_library_call(stream, Counter::Cublaslt, None, move |memory| run.evaluate(memory))?;
        has_run.store(true, Relaxed);
        Ok(())
    })
}

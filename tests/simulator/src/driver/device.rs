//! The one device, its primary context, and the names of errors.

use std::cell::Cell;
use std::ffi::{c_char, c_void};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use super::handles::Handle;
use super::{Out, call, call_in_context, process, put};
use crate::fault::{Kind, Result, Status, ensure, fail, status_name};
use crate::settings::{self, Arch};

pub const CONTEXT: Handle = 0x100;

static INITIALISED: AtomicBool = AtomicBool::new(false);
static RETAINED: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    /// With one context, a thread's stack of them is only a depth.
    static DEPTH: Cell<usize> = const { Cell::new(0) };
}

pub fn require_context() -> Result {
    require_device(0)?;
    ensure!(DEPTH.get() > 0, InvalidContext, "no context is current on this thread");
    require_retained(CONTEXT)
}

fn require_device(device: i32) -> Result {
    ensure!(INITIALISED.load(Relaxed), NotInitialised, "cuInit has not been called");
    ensure!(device == 0, InvalidDevice, "there is no device {device}");
    Ok(())
}

fn require_retained(context: Handle) -> Result {
    ensure!(context == CONTEXT && RETAINED.load(Relaxed) > 0, InvalidContext, "the context is not live");
    Ok(())
}

/// A `CUdevice_attribute` of an A100, an RTX 3090, an RTX 4090, an H100 or an RTX 5090.
fn attribute(number: u32, arch: Arch) -> Result<i32> {
    let by_arch = |[sm_80, sm_86, sm_89, sm_90, sm_120]: [i32; 5]| match arch {
        Arch::Sm80 => sm_80,
        Arch::Sm86 => sm_86,
        Arch::Sm89 => sm_89,
        Arch::Sm90 => sm_90,
        Arch::Sm120 => sm_120,
    };
    Ok(match number {
        1..=3 => 1024,                                          // Threads in a block, and along x and y.
        4 => 64,                                                // Along z.
        5 | 11 => i32::MAX,                                     // Blocks along x, and the pitch of a copy.
        6 | 7 => 65535,                                         // Along y and z.
        8 => 48 << 10,                                          // Shared memory without opting in.
        9 => 64 << 10,                                          // Constant memory.
        10 => 32,                                               // Warp size.
        12 | 82 => 65536, // Registers in a block, and in a multiprocessor.
        13 => 1000 * by_arch([1410, 1695, 2520, 1980, 2407]), // Clock, in kHz.
        16 => by_arch([108, 82, 128, 132, 170]), // Multiprocessors.
        17 | 18 | 20 | 33 | 34 | 50 => 0, // Timeout, integrated, mode, PCI place.
        83 | 95 | 120 => 0, // Managed memory, cooperative launches, clusters.
        19 | 31 => 1,     // Mapped memory, concurrent kernels.
        41 | 115 => 1,    // Unified addresses, memory pools.
        36 => 1000 * by_arch([1593, 9751, 10501, 2619, 14001]), // Memory clock, in kHz.
        37 => by_arch([5120, 384, 384, 5120, 512]), // Memory bus, in bits.
        38 => by_arch([40, 6, 72, 50, 96]) << 20, // L2 cache.
        39 => by_arch([2048, 1536, 1536, 2048, 1536]), // Threads in a multiprocessor.
        75 => arch as i32 / 10, // Major version.
        76 => arch as i32 % 10, // Minor version.
        81 => arch.shared_bytes() as i32 + 1024, // Shared memory in a multiprocessor.
        97 => arch.shared_bytes() as i32, // In a block, by opting in.
        106 => by_arch([32, 16, 24, 32, 24]), // Blocks in a multiprocessor.
        111 => 1024,      // Shared memory reserved in each block.
        127 => i32::from(arch >= Arch::Sm90), // Tensor maps.
        _ => fail!(InvalidValue, "device attribute {number} is not simulated"),
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuInit(flags: u32) -> Status {
    call("cuInit", || {
        ensure!(flags == 0, InvalidValue, "flags must be 0");
        Arch::current().map(|_| INITIALISED.store(true, Relaxed))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDriverGetVersion(version: Out<'_, i32>) -> Status {
    call("cuDriverGetVersion", || put(version, settings::driver_version()? as i32))
}

/// NVRTC asks a driver for this, and copes with a refusal.
#[unsafe(no_mangle)]
extern "C" fn cuGetExportTable(_table: *mut c_void, _id: *const c_void) -> Status {
    Kind::NotSupported.status()
}

#[unsafe(no_mangle)]
extern "C" fn cuGetErrorName(status: Status, name: Out<'_, *const c_char>) -> Status {
    let known = status_name(status);
    let given = put(name, known.map_or(std::ptr::null(), |name| name.as_ptr()));
    if known.is_some() && given.is_ok() { 0 } else { Kind::InvalidValue.status() }
}

#[unsafe(no_mangle)]
extern "C" fn cuGetErrorString(status: Status, text: Out<'_, *const c_char>) -> Status {
    cuGetErrorName(status, text)
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetCount(count: Out<'_, i32>) -> Status {
    call("cuDeviceGetCount", || require_device(0).and_then(|()| put(count, 1)))
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGet(device: Out<'_, i32>, ordinal: i32) -> Status {
    call("cuDeviceGet", || require_device(ordinal).and_then(|()| put(device, ordinal)))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuDeviceGetName(name: *mut u8, capacity: i32, device: i32) -> Status {
    call("cuDeviceGetName", || {
        require_device(device)?;
        ensure!(!name.is_null() && capacity > 0, InvalidValue, "there is no room for the name");
        let mut bytes = format!("einfuse simulator (sm_{})", Arch::current()? as u32).into_bytes();
        bytes.truncate(capacity as usize - 1);
        bytes.push(0);
        // SAFETY: the caller gave room for `capacity` bytes.
        unsafe { name.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceTotalMem_v2(bytes: Out<'_, u64>, device: i32) -> Status {
    call("cuDeviceTotalMem_v2", || {
        require_device(device).and_then(|()| put(bytes, settings::memory_bytes()?))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetAttribute(value: Out<'_, i32>, number: u32, device: i32) -> Status {
    call("cuDeviceGetAttribute", || {
        require_device(device)?;
        put(value, attribute(number, Arch::current()?)?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxRetain(context: Out<'_, Handle>, device: i32) -> Status {
    call("cuDevicePrimaryCtxRetain", || {
        require_device(device)?;
        put(context, CONTEXT).map(|()| _ = RETAINED.fetch_add(1, Relaxed))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxRelease_v2(device: i32) -> Status {
    call("cuDevicePrimaryCtxRelease_v2", || {
        require_device(device)?;
        let released = RETAINED.try_update(Relaxed, Relaxed, |count| count.checked_sub(1));
        released.map(drop).map_err(|_| Kind::InvalidContext.because("the context is not retained"))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxGetCurrent(context: Out<'_, Handle>) -> Status {
    call("cuCtxGetCurrent", || put(context, if DEPTH.get() > 0 { CONTEXT } else { 0 }))
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxSetCurrent(context: Handle) -> Status {
    call("cuCtxSetCurrent", || {
        let depth = match context {
            0 => DEPTH.get().saturating_sub(1),
            _ => require_retained(context).map(|()| DEPTH.get().max(1))?,
        };
        DEPTH.set(depth);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxPushCurrent_v2(context: Handle) -> Status {
    call("cuCtxPushCurrent_v2", || require_retained(context).map(|()| DEPTH.set(DEPTH.get() + 1)))
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxPopCurrent_v2(context: Out<'_, Handle>) -> Status {
    call("cuCtxPopCurrent_v2", || {
        ensure!(DEPTH.get() > 0, InvalidContext, "no context is current on this thread");
        DEPTH.set(DEPTH.get() - 1);
        context.map_or(Ok(()), |context| put(Some(context), CONTEXT))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxGetDevice(device: Out<'_, i32>) -> Status {
    call_in_context("cuCtxGetDevice", || put(device, 0))
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxSynchronize() -> Status {
    call_in_context("cuCtxSynchronize", process::wait_for_device)
}

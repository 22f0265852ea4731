//! Launches, held to the device's limits.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::handles::Handle;
use super::module::{self, Function};
use super::stream::{self, Stream};
use super::work::Work;
use super::{array, call_in_context, given};
use crate::fault::{Result, Status, ensure, fail};
use crate::machine::{Kernel, Launch};
use crate::settings::Arch;

// Two values of `CUlaunchAttributeID`.
const IGNORE: u32 = 0;
const PROGRAMMATIC_STREAM_SERIALIZATION: u32 = 6;

fn check_limits(function: &Function, launch: &Launch) -> Result {
    let within =
        |extent: [u32; 3], limit: [u32; 3]| (0..3).all(|axis| (1..=limit[axis]).contains(&extent[axis]));
    let Launch { grid, block, dynamic_shared_bytes: shared, .. } = *launch;
    ensure!(within(grid, [i32::MAX as u32, 65535, 65535]), InvalidValue, "grid {grid:?} is past the limits");
    let possible = within(block, [1024, 1024, 64]) && launch.threads() <= 1024;
    ensure!(possible, InvalidValue, "block {block:?} is past the limits");
    let required = function.kernel.required_block.unwrap_or(block);
    ensure!(block == required, InvalidValue, "block {block:?} is not the required {required:?}");
    let most = function.kernel.thread_limit();
    ensure!(
        launch.threads() <= most,
        OutOfResources,
        "block {block:?} is past the kernel's limit of {most} threads"
    );
    let limit = function.dynamic_shared_limit.load(Relaxed);
    ensure!(
        shared <= limit,
        InvalidValue,
        "{shared} bytes of dynamic shared memory are past the limit of {limit}"
    );
    Ok(())
}

/// # Safety
/// `arguments` must point to one pointer for each of the kernel's parameters, each to a value of its size.
unsafe fn gather(kernel: &Kernel, arguments: *const *const u8) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    for (index, &(offset, size)) in kernel.parameters.iter().enumerate() {
        ensure!(!arguments.is_null(), InvalidValue, "the list of arguments is null");
        // SAFETY: the caller's promise.
        let argument = unsafe { *arguments.add(index) };
        ensure!(!argument.is_null(), InvalidValue, "argument {index} is null");
        bytes.resize(offset, 0);
        // SAFETY: the caller's promise.
        bytes.extend(unsafe { std::slice::from_raw_parts(argument, size) });
    }
    Ok(bytes)
}

/// The start of a `CUDA_KERNEL_NODE_PARAMS`.
#[repr(C)]
pub struct KernelParameters {
    function: Handle,
    grid: [u32; 3],
    block: [u32; 3],
    dynamic_shared_bytes: u32,
    arguments: *const *const u8,
    extra: *const c_void,
}

impl KernelParameters {
    /// # Safety
    /// `arguments` must be the kernel's.
    pub unsafe fn work(&self) -> Result<Work> {
        let Self { grid, block, dynamic_shared_bytes, .. } = *self;
        ensure!(self.extra.is_null(), NotSupported, "arguments in `extra` are not simulated");
        let function = module::function(self.function)?;
        // SAFETY: the caller's promise.
        let parameters = unsafe { gather(&function.kernel, self.arguments)? };
        let launch = Launch { grid, block, dynamic_shared_bytes, parameters };
        check_limits(&function, &launch)
            .map_err(|fault| fault.at(format_args!("kernel `{}`", function.kernel.name)))?;
        Ok(Work::Kernel(self.function, Arc::new(launch)))
    }
}

pub fn check_can_overlap(function: Handle) -> Result {
    let arch = module::function(function)?.arch;
    ensure!(arch >= Arch::Sm90, NotSupported, "programmatic dependent launch needs sm_90");
    Ok(())
}

/// A `CUlaunchAttribute`.
#[repr(C, align(8))]
struct Attribute {
    id: u32,
    _padding: u32,
    value: u32,
    _rest: MaybeUninit<[u32; 15]>,
}

/// A `CUlaunchConfig`.
#[repr(C)]
struct Configuration {
    grid: [u32; 3],
    block: [u32; 3],
    dynamic_shared_bytes: u32,
    stream: Handle,
    attributes: *const Attribute,
    attribute_count: u32,
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuLaunchKernelEx(
    configuration: Option<&Configuration>,
    function: Handle,
    arguments: *const *const u8,
    extra: *const c_void,
) -> Status {
    call_in_context("cuLaunchKernelEx", || {
        let Configuration { grid, block, dynamic_shared_bytes, stream, attributes, attribute_count } =
            *given(configuration)?;
        let mut is_dependent = false;
        // SAFETY: the caller passes as many attributes as it says.
        for attribute in unsafe { array(attributes, attribute_count as usize)? } {
            match attribute.id {
                IGNORE => {}
                PROGRAMMATIC_STREAM_SERIALIZATION => is_dependent = attribute.value != 0,
                other => fail!(NotSupported, "launch attribute {other} is not simulated"),
            }
        }
        if is_dependent {
            check_can_overlap(function)?;
        }
        let kernel = KernelParameters { function, grid, block, dynamic_shared_bytes, arguments, extra };
        // SAFETY: the caller passes the kernel's arguments.
        Stream::find(stream)?.submit(unsafe { kernel.work()? }, is_dependent)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuLaunchKernel(
    function: Handle,
    grid_x: u32,
    grid_y: u32,
    grid_z: u32,
    block_x: u32,
    block_y: u32,
    block_z: u32,
    dynamic_shared_bytes: u32,
    stream: Handle,
    arguments: *const *const u8,
    extra: *const c_void,
) -> Status {
    call_in_context("cuLaunchKernel", || {
        let (grid, block) = ([grid_x, grid_y, grid_z], [block_x, block_y, block_z]);
        let kernel = KernelParameters { function, grid, block, dynamic_shared_bytes, arguments, extra };
        // SAFETY: the caller passes the kernel's arguments.
        stream::submit(stream, unsafe { kernel.work()? })
    })
}

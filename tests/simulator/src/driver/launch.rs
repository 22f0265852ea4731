//! Launches, held to the device's limits.

use std::ffi::c_void;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::handles::Handle;
use super::module::{self, Function};
use super::{call_in_context, stream};
use crate::fault::{Result, Status, ensure};
use crate::machine::{self, Kernel, Launch};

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

#[unsafe(no_mangle)]
unsafe extern "C" fn cuLaunchKernel(
    handle: Handle,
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
        ensure!(extra.is_null(), NotSupported, "arguments in `extra` are not simulated");
        let function = module::function(handle)?;
        let launch = Launch {
            grid: [grid_x, grid_y, grid_z],
            block: [block_x, block_y, block_z],
            dynamic_shared_bytes,
            // SAFETY: the caller passes the kernel's arguments.
            parameters: unsafe { gather(&function.kernel, arguments)? },
        };
        check_limits(&function, &launch)
            .map_err(|fault| fault.at(format_args!("kernel `{}`", function.kernel.name)))?;
        // The function is looked up afresh, since a graph may outlive its module.
        stream::submit(stream, Arc::new(move |_| machine::run(&module::function(handle)?.kernel, &launch)))
    })
}

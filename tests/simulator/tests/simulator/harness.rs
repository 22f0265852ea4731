//! A small client of the driver.

use std::ffi::CString;

use bytemuck::Pod;
use einfuse_simulator::control;

/// Calls a driver function by name, and gives its status.
macro_rules! status {
    ($name:ident($($argument:expr),* $(,)?)) => {{
        // SAFETY: each test passes the arguments that the CUDA manual states.
        #[allow(clippy::macro_metavars_in_unsafe)]
        unsafe {
            use libloading::Symbol;
            let library = einfuse_simulator::control::library();
            let function: Symbol<extern "C" fn($($crate::harness::inferred!($argument)),*) -> u32> =
                library.get(stringify!($name)).unwrap();
            function($($argument),*)
        }
    }};
}

macro_rules! inferred {
    ($argument:expr) => {
        _
    };
}

/// Calls a driver function that must succeed.
macro_rules! cu {
    ($($call:tt)+) => {
        assert_eq!($crate::harness::status!($($call)+), 0, "{}", einfuse_simulator::control::last_fault())
    };
}

pub(crate) use {cu, inferred, status};

pub const INVALID_VALUE: u32 = 1;
pub const OUT_OF_MEMORY: u32 = 2;
pub const INVALID_PTX: u32 = 218;
pub const NOT_READY: u32 = 600;
pub const ILLEGAL_ADDRESS: u32 = 700;
pub const TIMEOUT: u32 = 702;
pub const ILLEGAL_INSTRUCTION: u32 = 715;
pub const MISALIGNED: u32 = 716;
pub const FAILED: u32 = 719;
pub const NOT_SUPPORTED: u32 = 801;
pub const ILLEGAL_IN_CAPTURE: u32 = 900;
pub const CAPTURE_INVALIDATED: u32 = 901;

pub const NULL: usize = 0;

/// Makes the context current on this thread, posing as sm_90 in strict mode, in a process of its own.
pub fn start() {
    start_in(&process());
}

fn process() -> String {
    format!("{:?}", std::thread::current().id())
}

/// Does something on another thread of this test's process.
pub fn on_another_thread(work: impl FnOnce() + Send) {
    let process = process();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            start_in(&process);
            work();
        });
    });
}

fn start_in(process: &str) {
    let mut context = NULL;
    control::set("PROCESS", process);
    control::set("ARCH", "sm_90");
    control::set("STRICT", "1");
    cu!(cuInit(0));
    cu!(cuDevicePrimaryCtxRetain(&raw mut context, 0));
    cu!(cuCtxSetCurrent(context));
}

pub fn allocate(bytes: usize) -> u64 {
    let mut address = 0;
    cu!(cuMemAlloc_v2(&raw mut address, bytes));
    address
}

pub fn upload<T: Pod>(values: &[T]) -> u64 {
    let address = allocate(size_of_val(values));
    cu!(cuMemcpyHtoD_v2(address, values.as_ptr(), size_of_val(values)));
    address
}

pub fn download<T: Pod>(address: u64, count: usize) -> Vec<T> {
    let mut values = vec![T::zeroed(); count];
    cu!(cuMemcpyDtoH_v2(values.as_mut_ptr(), address, count * size_of::<T>()));
    values
}

/// Requires that a call failed with this status, and with a message that has this in it.
#[track_caller]
pub fn assert_fault(status: u32, expected: u32, message: &str) {
    let fault = control::last_fault();
    assert!(status == expected && fault.contains(message), "status {status}, last fault: {fault}");
}

/// Requires that a call failed for a race, with a message that has this in it.
#[track_caller]
pub fn assert_race(status: u32, message: &str) {
    assert_fault(status, FAILED, message);
}

pub struct Kernel {
    pub module: usize,
    pub function: usize,
}

impl Kernel {
    pub fn load(ptx: &str, entry: &str) -> Result<Self, u32> {
        let (mut module, mut function) = (NULL, NULL);
        let (ptx, entry) = (CString::new(ptx).unwrap(), CString::new(entry).unwrap());
        match status!(cuModuleLoadData(&raw mut module, ptx.as_ptr())) {
            0 => cu!(cuModuleGetFunction(&raw mut function, module, entry.as_ptr())),
            status => return Err(status),
        }
        Ok(Self { module, function })
    }

    pub fn launch(&self, [blocks, threads, shared]: [u32; 3], stream: usize, arguments: &[&[u8]]) -> u32 {
        let pointers: Vec<_> = arguments.iter().map(|bytes| bytes.as_ptr()).collect();
        status!(cuLaunchKernel(
            self.function,
            blocks,
            1,
            1,
            threads,
            1,
            1,
            shared,
            stream,
            pointers.as_ptr(),
            NULL
        ))
    }
}

/// A module whose kernel `planted` runs `body`, which is on line 3, and then stores `result` in
/// `out[thread]`. `input` and `output` are the buffers, `in` and `out` point to this thread's word of them,
/// `slot` to its word of `tile`, and `first` and `first_warp` hold for thread 0 and warp 0.
pub fn module(outside: &str, body: &str) -> String {
    let (outside, body) = (outside.replace('\n', " "), body.replace('\n', " "));
    format!(
        ".version 8.7 .target sm_90a\n{outside} \
         .visible .entry planted(.param .u64 from, .param .u64 to) .maxntid 256 {{ \
         .shared .align 1024 .b8 tile[8192]; .reg .pred %p<4>, first, first_warp; .reg .b16 %h<4>; \
         .reg .b32 %r<16>, thread, slot, result; .reg .b64 %d<4>, input, output, in, out; \
         ld.param.u64 input, [from]; ld.param.u64 output, [to]; mov.u32 thread, %tid.x; \
         mad.wide.u32 in, thread, 4, input; mad.wide.u32 out, thread, 4, output; \
         mov.u32 slot, tile; mad.lo.u32 slot, thread, 4, slot; mov.u32 result, 0; \
         setp.eq.u32 first, thread, 0; setp.lt.u32 first_warp, thread, 32;\n\
         {body}\nst.global.u32 [out], result; ret; }}"
    )
}

/// Runs one block of a [`module`], whose input is the numbers 0 to 1023.
pub fn try_run(threads: u32, outside: &str, body: &str) -> Result<Vec<u32>, u32> {
    start();
    let kernel = Kernel::load(&module(outside, body), "planted")?;
    let (input, output) = (upload(&Vec::from_iter(0..1024u32)), upload(&vec![0u32; threads as usize]));
    match kernel.launch([1, threads, 0], NULL, &[&input.to_le_bytes(), &output.to_le_bytes()]) {
        0 => Ok(download(output, threads as usize)),
        status => Err(status),
    }
}

#[track_caller]
pub fn run(threads: u32, body: &str) -> Vec<u32> {
    try_run(threads, "", body).unwrap_or_else(|_| panic!("{}", control::last_fault()))
}

#[track_caller]
pub fn assert_fails(threads: u32, body: &str, status: u32, message: &str) {
    assert_fault(try_run(threads, "", body).err().unwrap_or(0), status, message);
}

/// Requires that a sound kernel runs, and that it fails once `right` in it is replaced by `wrong`.
#[track_caller]
pub fn plant(threads: u32, sound: &str, [right, wrong]: [&str; 2], status: u32, message: &str) {
    run(threads, sound);
    assert!(sound.contains(right), "the kernel has no `{right}`");
    assert_fails(threads, &sound.replacen(right, wrong, 1), status, message);
}

pub fn each_thread(threads: u32, value: impl Fn(u32) -> u32) -> Vec<u32> {
    (0..threads).map(value).collect()
}

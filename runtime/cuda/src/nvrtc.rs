//! NVRTC, which turns CUDA C++ into PTX and machine code with no toolkit and no GPU.
//!
//! cudarc would take any `libnvrtc.so` on the loader's path ahead of the one that the user chose, so the few
//! functions needed are bound here, with cudarc's types.

use std::ffi::{CString, c_char, c_int};
use std::ptr::null_mut;
use std::sync::OnceLock;

use cudarc::nvrtc::sys::{nvrtcProgram as Program, nvrtcResult as Status};
use einfuse_cuda_kernels::HOPPER;
use einfuse_plan::Target;

use crate::driver::Driver;
use crate::error::{Error, LibraryError, LibraryResult, Result};
use crate::libraries::{self, Library};

/// The major versions that the kernels compile with, newest first.
const MAJORS: [u32; 2] = [13, 12];

type Text = *const c_char;
type Size = unsafe extern "C" fn(Program, *mut usize) -> Status;
type Fetch = unsafe extern "C" fn(Program, *mut c_char) -> Status;

pub(crate) struct Nvrtc {
    pub library: Library,
    pub version: (u32, u32),
    architectures: Vec<u32>,
    create: unsafe extern "C" fn(*mut Program, Text, Text, c_int, *const Text, *const Text) -> Status,
    compile: unsafe extern "C" fn(Program, c_int, *const Text) -> Status,
    destroy: unsafe extern "C" fn(*mut Program) -> Status,
    ptx: (Size, Fetch),
    cubin: (Size, Fetch),
    log: (Size, Fetch),
}

/// A compiled kernel.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Image {
    /// Empty if the GPU is newer than NVRTC.
    pub cubin: Vec<u8>,
    /// Ends in a zero byte.
    pub ptx: Vec<u8>,
    /// The assembler's report.
    pub log: String,
}

impl Image {
    /// Whether the assembler made each `wgmma` wait for the one before, of which its report is the only sign.
    pub fn is_serialised(&self) -> bool {
        self.log.contains("wgmma.mma_async instructions are serialized")
    }

    /// Whether the kernel waits by itself for the one ahead of it, as those for `sm_90` and later do.
    pub fn awaits_predecessor(&self) -> bool {
        String::from_utf8_lossy(&self.ptx).contains("griddepcontrol.wait")
    }
}

impl Nvrtc {
    /// The newest NVRTC whose code the driver can load; with no driver, the newest there is.
    pub fn get(driver: Option<&Driver>) -> Result<&'static Self> {
        static OPENED: [OnceLock<Result<Nvrtc>>; MAJORS.len()] = [const { OnceLock::new() }; MAJORS.len()];
        let newest = driver.and_then(|driver| MAJORS.iter().position(|&major| major <= driver.version.0));
        let majors = &MAJORS[newest.unwrap_or(0)..];
        let open = || {
            let names: Vec<_> = majors.iter().map(|major| format!("libnvrtc.so.{major}")).collect();
            let wheel = if majors[0] == 12 { "nvidia-cuda-nvrtc-cu12" } else { "nvidia-cuda-nvrtc" };
            libraries::find(&names, &["libnvrtc-builtins.so."]).and_then(Self::bind).map_err(|cause| {
                let remedy = format!(
                    "Run `pip install {wheel}` in the active Python environment, or set EINFUSE_CUDA_LIBS to a \
                     folder that holds it"
                );
                Error::Missing { library: "NVRTC", cause, remedy }
            })
        };
        OPENED[newest.unwrap_or(0)].get_or_init(open).as_ref().map_err(Clone::clone)
    }

    fn bind(library: Library) -> Result<Self, String> {
        type Query = unsafe extern "C" fn(*mut c_int) -> Status;
        type Version = unsafe extern "C" fn(*mut c_int, *mut c_int) -> Status;
        let (mut major, mut minor, mut count) = (0, 0, 0);
        // SAFETY: the types are those of `nvrtc.h`, and the list is as long as the library asks.
        unsafe {
            library.function::<Version>("nvrtcVersion")?(&mut major, &mut minor);
            library.function::<Query>("nvrtcGetNumSupportedArchs")?(&mut count);
            let mut architectures = vec![0u32; count as usize];
            library.function::<Query>("nvrtcGetSupportedArchs")?(architectures.as_mut_ptr().cast());
            let result = |name: &str| -> Result<_, String> {
                Ok((library.function(&format!("{name}Size"))?, library.function(name)?))
            };
            Ok(Self {
                version: (major as u32, minor as u32),
                architectures,
                create: library.function("nvrtcCreateProgram")?,
                compile: library.function("nvrtcCompileProgram")?,
                destroy: library.function("nvrtcDestroyProgram")?,
                ptx: result("nvrtcGetPTX")?,
                cubin: result("nvrtcGetCUBIN")?,
                log: result("nvrtcGetProgramLog")?,
                library,
            })
        }
    }

    pub fn options(&self, capability: u32) -> Vec<String> {
        // For a GPU that this NVRTC does not know, the driver compiles the PTX of an older one.
        let known =
            self.architectures.iter().copied().filter(|&known| known <= capability).max().unwrap_or(80);
        let kind = if known == capability { "sm" } else { "compute" };
        // `wgmma` needs the target whose code runs on that one architecture.
        let suffix = if Target::Cuda(capability) == HOPPER && known == capability { "a" } else { "" };
        let fixed = ["--std=c++17", "--device-as-default-execution-space", "--ptxas-options=-v"];
        // Leaves out the runtime's declarations, which take longer to parse than most kernels.
        let minimal = (self.version >= (12, 4)).then_some("--minimal");
        // With a driver present NVRTC keeps a cache of its own, and a hit there comes without the assembler's report.
        let uncached = (self.version >= (12, 9)).then_some("--no-cache");
        let options = fixed.into_iter().chain(minimal).chain(uncached).map(String::from);
        options.chain([format!("--gpu-architecture={kind}_{known}{suffix}")]).collect()
    }

    /// `headers` are names with their contents.
    pub fn compile(
        &self,
        source: &str,
        headers: &[(&str, &str)],
        options: &[String],
    ) -> LibraryResult<Image> {
        let terminated = |text: &str| CString::new(text).unwrap_or_default();
        let pointers = |texts: &[CString]| texts.iter().map(|text| text.as_ptr()).collect::<Vec<_>>();
        let source = terminated(source);
        let (names, contents): (Vec<_>, Vec<_>) =
            headers.iter().map(|(name, content)| (terminated(name), terminated(content))).unzip();
        let options: Vec<_> = options.iter().map(|option| terminated(option)).collect();
        let mut program = null_mut();
        // SAFETY: every string is terminated and outlives the program, and each result gets the room it asks for.
        unsafe {
            let created = (self.create)(
                &mut program,
                source.as_ptr(),
                c"step.cu".as_ptr(),
                headers.len() as c_int,
                pointers(&contents).as_ptr(),
                pointers(&names).as_ptr(),
            );
            if created != Status::NVRTC_SUCCESS {
                return Err(LibraryError::Call {
                    call: "nvrtcCreateProgram",
                    status: created as u32,
                    log: None,
                });
            }
            let status = (self.compile)(program, options.len() as c_int, pointers(&options).as_ptr());
            let fetch = |(size, fetch): (Size, Fetch)| {
                let mut bytes = 0;
                size(program, &mut bytes);
                let mut result = vec![0u8; bytes];
                if bytes > 0 {
                    fetch(program, result.as_mut_ptr().cast());
                }
                result
            };
            let log = String::from_utf8_lossy(&fetch(self.log)).trim_end_matches('\0').to_owned();
            let result = match status {
                Status::NVRTC_SUCCESS => Ok(Image { cubin: fetch(self.cubin), ptx: fetch(self.ptx), log }),
                _ => Err(LibraryError::Call {
                    call: "nvrtcCompileProgram",
                    status: status as u32,
                    log: Some(log),
                }),
            };
            (self.destroy)(&mut program);
            result
        }
    }
}

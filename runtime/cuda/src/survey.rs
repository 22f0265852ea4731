//! Reports the devices and libraries on this machine.

use std::path::PathBuf;

use einfuse_cuda_kernels::{Availability, Libraries};

use crate::driver::{Device, Driver};
use crate::error::Result;
use crate::libraries::{Library, locate, path_variable};
use crate::nvrtc::Nvrtc;
use crate::{cublaslt, cudnn};

/// What CUDA work can use. Each error says how to get what is missing.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Survey {
    pub devices: Result<Vec<Device>>,
    /// Each library by its name, the driver first.
    pub libraries: Vec<(&'static str, Result<Found>)>,
    /// Where compiled kernels are kept.
    pub cache: Option<PathBuf>,
}

/// A library that loaded.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Found {
    /// A bare file name if the system's loader found it.
    pub path: PathBuf,
    pub version: String,
}

impl Found {
    fn new(library: &Library, (major, minor): (u32, u32)) -> Self {
        Self { path: library.path.clone(), version: format!("{major}.{minor}") }
    }
}

/// The GPUs that the driver lists. It opens no other library.
pub fn devices() -> Result<Vec<Device>> {
    let driver = Driver::get()?;
    (0..driver.device_count()?).map(|ordinal| driver.device(ordinal)).collect()
}

/// Opens every library as an [`Engine`](crate::Engine) would.
pub fn survey() -> Survey {
    let driver = Driver::get();
    let opened = driver.as_ref().ok().copied();
    let (nvrtc, cudnn, cublaslt) = (Nvrtc::get(opened), cudnn::Api::get(opened), cublaslt::Api::get(opened));
    let libraries = vec![
        ("CUDA driver", driver.map(|driver| Found::new(&driver.library, driver.version))),
        ("NVRTC", nvrtc.map(|nvrtc| Found::new(&nvrtc.library, nvrtc.version))),
        ("cuDNN", cudnn.map(|cudnn| Found::new(&cudnn.library, cudnn.version))),
        ("cuBLASLt", cublaslt.map(|cublaslt| Found::new(&cublaslt.library, cublaslt.version))),
    ];
    Survey { devices: devices(), libraries, cache: crate::cache::default_folder() }
}

/// The libraries that an engine with the default options would find here. It starts no driver.
pub fn libraries() -> Libraries {
    let chosen_driver = path_variable("EINFUSE_LIBCUDA").and_then(|path| Library::open(&path).ok());
    let availability = |name: &str, function, files: Vec<String>| {
        let is_supplied = chosen_driver.as_ref().is_some_and(|driver| driver.address(function).is_ok());
        match is_supplied || locate(&files).is_ok() {
            true => Availability::Available,
            false => Availability::Unavailable(format!("{name} is not installed")),
        }
    };
    Libraries {
        cublaslt: availability("cuBLASLt", cublaslt::MAIN_FUNCTION, cublaslt::file_names(None)),
        cudnn: availability("cuDNN", cudnn::MAIN_FUNCTION, vec![cudnn::FILE_NAME.into()]),
        ..Libraries::default()
    }
}

//! Has the installed cuDNN build a plan's convolutions and attention for a GPU that is only described.

use cudarc::cudnn::sys::cudnnBackendAttributeName_t::CUDNN_ATTR_DEVICEPROP_JSON_REPRESENTATION;
use cudarc::cudnn::sys::cudnnBackendDescriptorType_t::CUDNN_BACKEND_DEVICEPROP_DESCRIPTOR;
use einfuse_plan::{Plan, Sizes};

use super::api::{Api, Descriptor};
use super::planner::{Device, Planner};
use super::route::first_accepted;
use super::{as_convolution, attention, conv};
use crate::error::{Error, Result};
use crate::generate::Hardware;
use crate::generated::spans;
use crate::nvrtc::Nvrtc;

/// What cuDNN made of a convolution, an attention, or both steps of its gradient.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Verdict {
    /// The position of its first step in the plan.
    pub step: usize,
    /// How cuDNN would run it, or why it would not.
    pub outcome: Result<String, String>,
}

/// Builds a cuDNN execution plan for each convolution and attention, as an engine on `sm_<capability>` would. It needs
/// cuDNN 9.8 or later, but no GPU, and runs nothing. With no driver either, cuDNN offers only its precompiled engines,
/// and has none of those for attention.
pub fn consult_cudnn(plan: &Plan, sizes: &Sizes, capability: u32) -> Result<Vec<Verdict>> {
    // cuDNN's compiling engines cannot find NVRTC's companions unless they are open already.
    let _ = Nvrtc::get(None);
    let api = Api::get(None)?;
    let device = Descriptor::new(api, CUDNN_BACKEND_DEVICEPROP_DESCRIPTOR)
        .and_then(|device| {
            device.set_all(CUDNN_ATTR_DEVICEPROP_JSON_REPRESENTATION, describe(capability).as_bytes())
        })
        .and_then(Descriptor::finalize);
    let mut planner = Planner::new(api, Device::Described(device.map_err(Error::Cudnn)?), capability);
    let verdicts = spans(plan).filter_map(|span| {
        let (position, steps) = (span.start, &plan.steps[span]);
        let accepted = if let Some((product, conv)) = as_convolution(&steps[0]) {
            let routes = conv::routes(plan, &steps[0], product, conv);
            routes.and_then(|routes| first_accepted(&routes, &mut planner, sizes, 0))
        } else {
            steps[0].kernel.attention()?;
            let route = attention::route(plan, steps, api.version);
            route.and_then(|route| first_accepted([&route], &mut planner, sizes, 0))
        };
        Some(Verdict { step: position, outcome: accepted.map(|accepted| accepted.reason) })
    });
    Ok(verdicts.collect())
}

/// A typical GPU of an architecture, in the form that cuDNN serialises one. Clocks and memory are round numbers,
/// which sway only the order of the engines.
fn describe(capability: u32) -> String {
    let Hardware { multiprocessors, shared_bytes, .. } = Hardware::typical(capability);
    let is_for_data_centres = matches!(capability, 80 | 90..=110);
    let (threads, blocks) = if is_for_data_centres { (2048, 32) } else { (1536, 16) };
    format!(
        r#"{{
            "deviceName": "sm_{capability}", "deviceVer": {capability}0, "driverVer": 13000,
            "cudaDeviceId": 0, "pciDeviceId": 0, "isTccDriver": 0, "supportCoopLaunch": 1,
            "multiProcessorCount": {multiprocessors}, "maxThreadsPerSM": {threads}, "maxCtasPerSM": {blocks},
            "maxRegistersPerSM": 65536, "regsPerBlock": 65536, "warpSize": 32, "maxThreadsPerBlock": 1024,
            "maxBlockSize": [1024, 1024, 64], "maxGridSize": [2147483647, 65535, 65535],
            "maxSharedMemoryPerBlock": 49152, "maxSharedMemoryPerBlockOptin": {shared_bytes},
            "reservedSharedMemoryPerBlock": 1024, "l2CacheSize": 41943040, "totalGlobalMem": 42949672960,
            "smClockRateKHz": 1500000, "memClockRateKHz": 2000000
        }}"#
    )
}

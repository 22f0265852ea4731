//! Has the installed cuDNN build a plan's convolutions and attention for a GPU that is only described.

use cudarc::cudnn::sys::cudnnBackendAttributeName_t::CUDNN_ATTR_DEVICEPROP_JSON_REPRESENTATION;
use cudarc::cudnn::sys::cudnnBackendDescriptorType_t::CUDNN_BACKEND_DEVICEPROP_DESCRIPTOR;
use einfuse_cuda_kernels::tuning::{cudnn_engines, spans};
use einfuse_cuda_kernels::{Call, Libraries, Tuning, select};
use einfuse_plan::{Hardware, Plan, Sizes, Target};

use super::api::{Api, Descriptor};
use super::planner::{Device, Planner};
use crate::error::{Error, Result};
use crate::nvrtc::Nvrtc;
use crate::step::first_accepted;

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
    let (hardware, libraries) = (
        Hardware::typical(Target::Cuda(capability)),
        Libraries { cudnn_attention: true, ..Libraries::default() },
    );
    let schedule = select(plan, &hardware, &libraries, sizes, &Tuning::default())?;
    let verdicts = spans(plan).filter(|span| cudnn_engines(&plan.steps[span.start]) > 0).filter_map(|span| {
        let (alternative, accepted) = first_accepted(schedule.steps[span.end - 1].clone(), |call| {
            let Call::Cudnn(call) = call else { return None };
            Some(planner.plan(call).map(|plan| ((), plan.engine.clone())))
        });
        let reason = alternative.main()?.reason.clone();
        Some(Verdict { step: span.start, outcome: if accepted.is_some() { Ok(reason) } else { Err(reason) } })
    });
    Ok(verdicts.collect())
}

/// A typical GPU of an architecture, in the form that cuDNN serialises one. Clocks and memory are round numbers,
/// which sway only the order of the engines.
fn describe(capability: u32) -> String {
    let Hardware { processors, shared_bytes, .. } = Hardware::typical(Target::Cuda(capability));
    let is_for_data_centres = matches!(capability, 80 | 90..=110);
    let (threads, blocks) = if is_for_data_centres { (2048, 32) } else { (1536, 16) };
    format!(
        r#"{{
            "deviceName": "sm_{capability}", "deviceVer": {capability}0, "driverVer": 13000,
            "cudaDeviceId": 0, "pciDeviceId": 0, "isTccDriver": 0, "supportCoopLaunch": 1,
            "multiProcessorCount": {processors}, "maxThreadsPerSM": {threads}, "maxCtasPerSM": {blocks},
            "maxRegistersPerSM": 65536, "regsPerBlock": 65536, "warpSize": 32, "maxThreadsPerBlock": 1024,
            "maxBlockSize": [1024, 1024, 64], "maxGridSize": [2147483647, 65535, 65535],
            "maxSharedMemoryPerBlock": 49152, "maxSharedMemoryPerBlockOptin": {shared_bytes},
            "reservedSharedMemoryPerBlock": 1024, "l2CacheSize": 41943040, "totalGlobalMem": 42949672960,
            "smClockRateKHz": 1500000, "memClockRateKHz": 2000000
        }}"#
    )
}

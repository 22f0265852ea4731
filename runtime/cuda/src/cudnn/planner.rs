//! Asks cuDNN's heuristics for an engine that keeps a graph's meaning, and remembers the answers.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::num::NonZero;
use std::sync::Arc;

use cudarc::cudnn::sys::cudnnBackendAttributeName_t::*;
use cudarc::cudnn::sys::cudnnBackendBehaviorNote_t::{self as Behaviour, *};
use cudarc::cudnn::sys::cudnnBackendDescriptorType_t::*;
use cudarc::cudnn::sys::cudnnBackendHeurMode_t::{CUDNN_HEUR_MODE_A, CUDNN_HEUR_MODE_FALLBACK};
use cudarc::cudnn::sys::cudnnBackendNumericalNote_t::{self as Note, *};
use einfuse_cuda_kernels::cudnn::graph::{CudnnCall, Operation, OperationGraph};
use einfuse_plan::DType;
use lru::LruCache;

use super::api::{Api, Descriptor, Handle};
use super::{describe, errata, probe};
use crate::error::{LibraryError, LibraryResult};

const KEPT_PLANS: NonZero<usize> = NonZero::new(1024).unwrap();

/// Earlier versions misread keys that do not fill a tile, unless they are given a padding mask.
const OLDEST_FOR_ATTENTION: (u32, u32) = (9, 16);

/// A plan that fails may have taken a second to compile.
const MOST_TRIES: usize = 4;

/// Engines that would lose precision, spread a NaN to its neighbours, or differ from run to run.
const UNWANTED: [Note; 5] = [
    CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS,
    CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION,
    CUDNN_NUMERICAL_NOTE_FFT,
    CUDNN_NUMERICAL_NOTE_WINOGRAD,
    CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC,
];

/// What plans are made for.
pub(super) enum Device {
    Present(Handle),
    /// A GPU's properties, with which plans can be built but not run.
    Described(Descriptor),
}

pub(super) struct Planner {
    api: &'static Api,
    /// Refusals are kept as well as plans, so that cuDNN is not asked again.
    plans: LruCache<(OperationGraph, usize), LibraryResult<Arc<ExecutionPlan>>>,
    device: Device,
    capability: u32,
    /// Whether an engine's ReLU keeps a NaN, by the engine, its operands' type, and whether it compiles its kernels.
    keeps_nans: HashMap<(i64, DType, bool), bool>,
}

pub(super) struct ExecutionPlan {
    pub descriptor: Descriptor,
    /// Which engine it is, in words.
    pub engine: String,
    pub workspace_bytes: usize,
    /// All that it was built from, since cuDNN does not promise to have copied it.
    parts: Vec<Descriptor>,
}

impl Planner {
    pub fn new(api: &'static Api, device: Device, capability: u32) -> Self {
        Self { api, plans: LruCache::sparse(KEPT_PLANS), device, capability, keeps_nans: HashMap::new() }
    }

    pub fn plan(
        &mut self,
        &CudnnCall { ref graph, rank, .. }: &CudnnCall,
    ) -> LibraryResult<Arc<ExecutionPlan>> {
        let key = (graph.clone(), rank);
        if let Some(known) = self.plans.get(&key) {
            return known.clone();
        }
        let plan = self.build(graph, rank).map(Arc::new);
        self.plans.put(key, plan.clone());
        plan
    }

    fn build(&mut self, graph: &OperationGraph, mut to_pass: usize) -> LibraryResult<ExecutionPlan> {
        let (api, mut parts) = (self.api, Vec::new());
        let is_attention =
            graph.operations.iter().any(|operation| matches!(operation, Operation::Matmul { .. }));
        if is_attention && api.version < OLDEST_FOR_ATTENTION {
            return Err(LibraryError::TooOld { oldest: OLDEST_FOR_ATTENTION });
        }
        // An old complaint must not pass for this graph's.
        api.take_complaint();
        let operations = describe::operations(api, graph, &mut parts)?;
        let mut whole = Descriptor::new(api, CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR)?
            .set_all(CUDNN_ATTR_OPERATIONGRAPH_OPS, &operations.iter().collect::<Vec<_>>())?;
        if let Device::Present(handle) = &self.device {
            whole = whole.set(CUDNN_ATTR_OPERATIONGRAPH_HANDLE, handle)?;
        }
        let whole = whole.finalize()?;
        // The fallback engines are there to be general, and our kernel is that already. But the best few may all use
        // tensor cores, and then those are the ones for true f32.
        let may_fall_back = !graph.allows_tensor_cores && to_pass == 0;
        let mut failures = Vec::new();
        for mode in [CUDNN_HEUR_MODE_A].into_iter().chain(may_fall_back.then_some(CUDNN_HEUR_MODE_FALLBACK)) {
            let mut heuristics = Descriptor::new(api, CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR)?;
            if let Device::Described(device) = &self.device {
                heuristics = heuristics.set(CUDNN_ATTR_ENGINEHEUR_DEVICEPROP, device)?;
            }
            let heuristics = heuristics
                .set(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, &whole)?
                .set(CUDNN_ATTR_ENGINEHEUR_MODE, mode)?
                .finalize()?;
            let offers =
                heuristics.children(CUDNN_ATTR_ENGINEHEUR_RESULTS, CUDNN_BACKEND_ENGINECFG_DESCRIPTOR)?;
            if offers.is_empty() {
                return Err(LibraryError::NoEngine { log: api.take_complaint() });
            }
            for offer in offers {
                match self.build_from(offer, graph, &mut to_pass) {
                    Ok(Some(mut plan)) => {
                        plan.parts.extend([heuristics, whole].into_iter().chain(operations).chain(parts));
                        return Ok(plan);
                    }
                    Ok(None) => {}
                    Err(failure) => failures.push(failure),
                }
                if failures.len() == MOST_TRIES {
                    return Err(failures.swap_remove(0));
                }
            }
        }
        Err(failures.into_iter().next().unwrap_or(LibraryError::NoSuitableEngine))
    }

    /// `None` if the offer's engine does not suit the graph, or is one of those `to_pass` over.
    fn build_from(
        &mut self,
        offer: Descriptor,
        graph: &OperationGraph,
        to_pass: &mut usize,
    ) -> LibraryResult<Option<ExecutionPlan>> {
        let engine = offer.child(CUDNN_ATTR_ENGINECFG_ENGINE, CUDNN_BACKEND_ENGINE_DESCRIPTOR)?;
        let numerics = engine.notes(CUDNN_ATTR_ENGINE_NUMERICAL_NOTE)?;
        let behaviour = engine.notes(CUDNN_ATTR_ENGINE_BEHAVIOR_NOTE)?;
        let has = |note: Note| numerics.contains(&(note as u32));
        let behaves = |note: Behaviour| behaviour.contains(&(note as u32));
        let index = engine.integer(CUDNN_ATTR_ENGINE_GLOBAL_INDEX)?;
        let uses_tensor_cores = has(CUDNN_NUMERICAL_NOTE_TENSOR_CORE);
        let relu = graph.has_relu().then(|| (index, graph.tensors[0].dtype, graph.is_compiled));
        if UNWANTED.into_iter().any(has)
            || relu.is_some_and(|relu| self.keeps_nans.get(&relu) == Some(&false))
            || (uses_tensor_cores && !graph.allows_tensor_cores)
            || behaves(CUDNN_BEHAVIOR_NOTE_RUNTIME_COMPILATION) != graph.is_compiled
            || errata::is_faulty(index, graph, self.api.version, self.capability)
            || (behaves(CUDNN_BEHAVIOR_NOTE_CUBLASLT_DEPENDENCY) && !self.api.opens_cublaslt())
        {
            return Ok(None);
        }
        if *to_pass > 0 {
            *to_pass -= 1;
            return Ok(None);
        }
        let descriptor = Descriptor::new(self.api, CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR)?;
        let descriptor = match &self.device {
            Device::Present(handle) => descriptor.set(CUDNN_ATTR_EXECUTION_PLAN_HANDLE, handle)?,
            Device::Described(device) => descriptor.set(CUDNN_ATTR_EXECUTION_PLAN_DEVICEPROP, device)?,
        };
        let descriptor = descriptor.set(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, &offer)?.finalize()?;
        let forgoes_tensor_cores = graph.allows_tensor_cores && !uses_tensor_cores;
        let plan = ExecutionPlan {
            engine: format!(
                "engine {index}{}",
                if forgoes_tensor_cores { " without tensor cores" } else { "" }
            ),
            workspace_bytes: descriptor.integer(CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE)? as usize,
            descriptor,
            parts: vec![offer, engine],
        };
        if plan.workspace_bytes > graph.most_workspace_bytes() {
            return Ok(None);
        }
        if let (Some(relu), Device::Present(handle)) = (relu, &self.device)
            && let Entry::Vacant(untried) = self.keeps_nans.entry(relu)
            && !*untried.insert(probe::keeps_nans(
                self.api,
                handle,
                graph,
                &plan.descriptor,
                plan.workspace_bytes,
            )?)
        {
            return Ok(None);
        }
        Ok(Some(plan))
    }
}

"""The options of sessions and runs.

One that cannot change a result is accepted, whether or not it has an effect. One that could is honoured or refused.
"""

import enum
import operator
from collections.abc import Mapping
from typing import Any, NoReturn

from .. import _native
from . import _errors

__all__ = ["ExecutionMode", "ExecutionOrder", "GraphOptimizationLevel", "RunOptions", "SessionOptions"]

EXTERNAL_DATA_FOLDER = "session.model_external_initializers_file_folder_path"
NO_CPU_FALLBACK = "session.disable_cpu_ep_fallback"

# The starts of the keys that are honoured, or that steer only threads, memory, logs or the choice of exact kernels.
_ACCEPTED_KEYS = (
    EXTERNAL_DATA_FOLDER,
    NO_CPU_FALLBACK,
    "disable_synchronize_execution_providers",
    "ep.dynamic.workload_type",
    "gpu_graph_id",
    "memory.",
    "mlas.disable_",
    "optimization.disable_specified_optimizers",
    "optimization.memory_optimizer_config",
    "session.allow_released_opsets_only",
    "session.debug_",
    "session.disable_aot_function_inlining",
    "session.disable_double_qdq_remover",
    "session.disable_prepacking",
    "session.disable_quant_qdq",
    "session.dynamic_block_base",
    "session.force_spinning_stop",
    "session.inter_op",
    "session.intra_op",
    "session.optimized_model_external_initializers_",
    "session.qdqisint8allowed",
    "session.strict_shape_type_inference",
    "session.use_device_allocator_for_initializers",
    "session.use_env_allocators",
    "session.use_ort_model_bytes_",
    "session.x64quantprecision",
)
# Any other key is a switch that must stay off, but for these.
_NEUTRAL_VALUES = {"session.load_model_format": "ONNX", "session.save_model_format": "ONNX"}


class GraphOptimizationLevel(enum.IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(enum.IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(enum.IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


def refuse(option: str) -> NoReturn:
    raise _errors.NotImplemented(f"{option} could change the results, and einfuse does not support it")


class _Options:
    """The attributes that a subclass declares, which keep their defaults' types, and entries of text."""

    _entries: Mapping[str, str] = {}
    log_severity_level = -1
    log_verbosity_level = 0
    logid = ""

    def __setattr__(self, name: str, value: Any) -> None:
        default = getattr(self, name)
        if isinstance(default, int) and hasattr(value, "__index__"):
            value = type(default)(operator.index(value))
        elif not isinstance(value, type(default)):
            raise TypeError(f"`{name}` must be of type {type(default).__name__}, not {type(value).__name__}")
        super().__setattr__(name, value)

    def _add_entry(self, key: str, value: str) -> None:
        if not (isinstance(key, str) and isinstance(value, str)):
            raise TypeError(f"a configuration entry's key and value must be strings, not {key!r} and {value!r}")
        if not key.startswith(_ACCEPTED_KEYS) and value != _NEUTRAL_VALUES.get(key, "0"):
            refuse(f"the configuration entry {key}={value}")
        self._entries = {**self._entries, key: value}

    def _entry(self, key: str) -> str:
        if key not in self._entries:
            raise RuntimeError(f"{type(self).__name__} does not have configuration with key: {key}")
        return self._entries[key]


class SessionOptions(_Options):
    intra_op_num_threads = 0
    use_deterministic_compute = False
    enable_profiling = False
    profile_file_prefix = "onnxruntime_profile_"
    optimized_model_filepath = ""
    _dims: Mapping[str, int] = {}

    # These have no effect.
    enable_cpu_mem_arena = True
    enable_mem_pattern = True
    enable_mem_reuse = True
    execution_mode = ExecutionMode.ORT_SEQUENTIAL
    execution_order = ExecutionOrder.DEFAULT
    graph_optimization_level = GraphOptimizationLevel.ORT_ENABLE_ALL
    inter_op_num_threads = 0
    use_per_session_threads = True

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._add_entry(key, value)

    def get_session_config_entry(self, key: str) -> str:
        return self._entry(key)

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        self._dims = {**self._dims, name: operator.index(size)}

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> None:
        """Has no effect: the axes stay open, and so take that size too."""

    def add_initializer(self, name: str, value: object) -> None:
        refuse("`add_initializer`")

    def add_external_initializers(self, names: object, values: object) -> None:
        refuse("`add_external_initializers`")

    def add_external_initializers_from_files_in_memory(self, names: object, buffers: object, lengths: object) -> None:
        refuse("`add_external_initializers_from_files_in_memory`")

    def register_custom_ops_library(self, path: str) -> None:
        refuse("a library of custom operators")


class RunOptions(_Options):
    only_execute_path_to_fetches = False

    def __init__(self) -> None:
        self._stop: _native.Stop
        vars(self)["_stop"] = _native.Stop()

    @property
    def terminate(self) -> bool:
        """While it is set no run starts, and one on the CPU stops at its next step."""
        return self._stop.is_set()

    @terminate.setter
    def terminate(self, is_set: bool) -> None:
        self._stop.set(is_set)

    def add_run_config_entry(self, key: str, value: str) -> None:
        self._add_entry(key, value)

    def get_run_config_entry(self, key: str) -> str:
        return self._entry(key)

    def add_active_adapter(self, adapter: object) -> None:
        refuse("a LoRA adapter")

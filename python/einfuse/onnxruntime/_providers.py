"""Execution providers, which are einfuse's devices."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from .. import _native
from ._options import refuse

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"

Providers: TypeAlias = Sequence[str | tuple[str, Mapping[Any, Any]]] | None
ProviderOptions: TypeAlias = Sequence[Mapping[Any, Any]] | None

# Those that are honoured, or that steer only memory, streams or the choice of kernels. `use_tf32` merely allows.
_CUDA_OPTIONS = (
    "arena_extend_strategy",
    "cudnn_conv",
    "device_id",
    "do_copy_in_default_stream",
    "enable_cuda_graph",
    "enable_skip_layer_norm_strict_mode",
    "fuse_conv_bias",
    "gpu_external_",
    "gpu_mem_limit",
    "has_user_compute_stream",
    "prefer_nhwc",
    "sdpa_kernel",
    "tunable_op_",
    "use_ep_level_unified_stream",
    "use_tf32",
    "user_compute_stream",
)


def get_all_providers() -> list[str]:
    return [CUDA, CPU]


def get_available_providers() -> list[str]:
    """CUDA is among them only if a GPU can be used."""
    return [CUDA, CPU] if _native.usable_gpus() else [CPU]


def get_device() -> str:
    return "GPU" if _native.usable_gpus() else "CPU"


def choose(providers: Providers, options: ProviderOptions) -> dict[str, dict[str, str]]:
    """A session's providers with their options. The first runs the model, and the CPU is always there."""
    chosen: dict[str, dict[str, str]] = {}
    for name, settings in _paired(providers, options):
        # Asking about GPUs starts their driver, which a session on the CPU must not do: a fork could not use it.
        if name == CPU or (name == CUDA and _native.usable_gpus()):
            chosen.setdefault(name, {str(key): str(value) for key, value in settings.items()})
        else:
            available = ", ".join(get_available_providers())
            warnings.warn(f"Specified provider '{name}' is not available. Those that are: {available}", stacklevel=4)
    for key in chosen.get(CUDA, ()):
        if not key.startswith(_CUDA_OPTIONS):
            refuse(f"the option `{key}` of {CUDA}")
    chosen.setdefault(CPU, {})
    return chosen


def _paired(providers: Providers, options: ProviderOptions) -> list[tuple[str, Mapping[Any, Any]]]:
    if providers is None:
        return []
    if not isinstance(providers, Sequence):
        raise ValueError("`providers` must be a sequence")
    listed: list[Any] = [providers] if isinstance(providers, str) else list(providers)
    if options is not None:
        if not isinstance(options, Sequence) or len(options) != len(listed):
            raise ValueError("`provider_options` must be a sequence of the same length as `providers`")
        listed = list(zip(listed, options, strict=True))
    pairs: list[tuple[str, Mapping[Any, Any]]] = []
    for provider in listed:
        match provider:
            case str(name):
                pairs.append((name, {}))
            case (str(name), {**settings}):
                pairs.append((name, settings))
            case _:
                raise ValueError(f"a provider is a name, or a name with a dict of options, not {provider!r}")
    return pairs

"""What programs use of the `onnxruntime` package, on einfuse: `import einfuse.onnxruntime as ort`.

It can also stand in `sys.modules["onnxruntime"]`, for libraries that import that themselves.
"""

from . import capi as capi
from ._binding import IOBinding
from ._options import ExecutionMode, ExecutionOrder, GraphOptimizationLevel, RunOptions, SessionOptions
from ._providers import get_all_providers, get_available_providers, get_device
from ._session import InferenceSession, ModelMetadata, NodeArg, set_seed
from ._values import OrtValue

__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "OrtValue",
    "RunOptions",
    "SessionIOBinding",
    "SessionOptions",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_device",
    "get_version_string",
    "preload_dlls",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "set_seed",
]

SessionIOBinding = IOBinding

# The release whose interface this follows. Programs compare it with the oldest that they can use.
__version__ = "1.32.0"


def get_version_string() -> str:
    return __version__


def set_default_logger_severity(severity: int) -> None:
    """Has no effect, since einfuse keeps no log."""


def set_default_logger_verbosity(verbosity: int) -> None:
    """Has no effect, since einfuse keeps no log."""


def enable_telemetry_events() -> None:
    """Has no effect, since einfuse has no telemetry."""


def disable_telemetry_events() -> None:
    """Has no effect, since einfuse has no telemetry."""


def preload_dlls(cuda: bool = True, cudnn: bool = True, msvc: bool = True, directory: str | None = None) -> None:
    """Has no effect, since einfuse finds NVIDIA's libraries when it needs them."""

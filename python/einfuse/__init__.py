"""A tensor-expression compiler that fuses attention, per-head matmuls and convolutions by what they mean.

`Session` runs an ONNX or `.ein` model. `einfuse.torch` reports on `torch.compile(model, backend="einfuse")`.
`einfuse.onnxruntime` runs programs that were written for onnxruntime.
"""

import importlib
import os
import sys
from typing import TYPE_CHECKING

from . import _native
from ._session import Port, Session
from ._state import State
from ._tensors import DeviceTensor

__all__ = ["DeviceTensor", "Port", "Session", "State"]
__version__ = _native.VERSION

# NVIDIA's wheels are then found in an environment that was never activated.
_native.search_sites([folder for folder in sys.path if os.path.isabs(folder) and os.path.isdir(f"{folder}/nvidia")])

if TYPE_CHECKING:
    from . import onnxruntime as onnxruntime
    from . import torch as torch
else:

    def __getattr__(name: str) -> object:
        # Few programs need these, and PyTorch is optional and slow to import.
        if name in ("onnxruntime", "torch"):
            return importlib.import_module(f".{name}", __name__)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

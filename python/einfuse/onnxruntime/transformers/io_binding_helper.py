from __future__ import annotations

from typing import TYPE_CHECKING, Any

from einfuse._tensors import named_dtype
from einfuse.onnxruntime._values import type_name

if TYPE_CHECKING:
    import torch


class TypeHelper:
    """Converts a type that a session declares, such as `tensor(float)`."""

    @staticmethod
    def ort_type_to_numpy_type(ort_type: str) -> type[Any]:
        return named_dtype(type_name(ort_type)).type

    @staticmethod
    def ort_type_to_torch_type(ort_type: str) -> torch.dtype:
        import torch

        dtype: torch.dtype = getattr(torch, type_name(ort_type))
        return dtype

"""Spells ATen operators as ONNX ones, whose lowering gives them their meaning and their gradients.

A spelling must also have PyTorch's gradient, kinks and ties included, and that is why some are roundabout.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch._decomp import decomposition_table

from . import adaptive, elementwise, grouped, indexing, layers, reductions, sorting, tensors, transformer, views
from .table import SPELLERS, Speller

__all__ = ["elementwise", "grouped", "indexing", "layers", "reductions", "sorting", "tensors", "transformer", "views"]

NAMESPACES = ("aten", "transformers")

# PyTorch's decompositions are written for values, and the derivative of some is NaN where the operator's is not.
# These are the ones that are safe to differentiate.
_DECOMPOSED = """
    _unsafe_masked_index _weight_norm_interface addcdiv addcmul addr
    binary_cross_entropy_with_logits channel_shuffle diag_embed eye glu im2col lerp
    mse_loss pixel_shuffle pixel_unshuffle roll rot90 upsample_bicubic2d upsample_bilinear2d
    upsample_linear1d upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_trilinear3d
"""


def _name(operator: Any) -> str:
    is_known = operator.namespace in NAMESPACES and not any(argument.is_out for argument in operator._schema.arguments)
    return operator.overloadpacket.__name__ if is_known else ""


@functools.cache
def speller(operator: Any) -> Speller | None:
    return SPELLERS.get(f"{_name(operator)}.{operator._overloadname}") or SPELLERS.get(_name(operator))


@functools.cache
def decomposition(operator: Any) -> Callable[..., Any] | None:
    if _name(operator) in _DECOMPOSED.split():
        return decomposition_table.get(operator)
    return (adaptive.DECOMPOSITIONS | transformer.DECOMPOSITIONS).get(_name(operator))


@functools.cache
def is_composite(operator: Any) -> bool:
    """Whether it only calls others. Autograd expands such operators, but not in inference mode or a decomposition."""
    return speller(operator) is None and operator._can_decompose()

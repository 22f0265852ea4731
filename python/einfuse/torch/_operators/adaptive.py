"""Adaptive average pooling, an axis at a time. PyTorch's decomposition has a term for each pixel of a window."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F


def _along(x: Tensor, axis: int, bins: int) -> Tensor:
    """Windows differ in length, so each is read at the longest, and masked."""
    length = x.shape[axis]
    edges = torch.arange(bins, device=x.device)[:, None] * length
    starts, ends = edges // bins, (edges + length + bins - 1) // bins
    pixels = starts + torch.arange(length // bins + 2, device=x.device)
    windows = x.movedim(axis, -1)[..., pixels.clamp(max=length - 1)]
    return (windows.where(pixels < ends, 0).sum(-1) / (ends - starts)[:, 0]).movedim(-1, axis)


def _average(x: Tensor, output_size: Sequence[int]) -> Tensor:
    axes = list(enumerate(output_size, x.dim() - len(output_size)))
    # A pool's window is a constant, which would fix a length that changes from call to call.
    if all(bins and isinstance(x.shape[axis], int) and x.shape[axis] % bins == 0 for axis, bins in axes):
        pool = F.avg_pool2d if len(axes) == 2 else F.avg_pool3d
        return pool(x, [x.shape[axis] // bins for axis, bins in axes])
    y = x.to(torch.promote_types(x.dtype, torch.float32))
    for axis, bins in axes:
        y = _along(y, axis, bins) if bins else y.narrow(axis, 0, 0)
    return y.to(x.dtype)


DECOMPOSITIONS: dict[str, Callable[..., Any]] = {"_adaptive_avg_pool2d": _average, "_adaptive_avg_pool3d": _average}

"""Adaptive pooling, an axis at a time. PyTorch's decompositions have a term for each pixel of a window."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F


def _divides(bins: int, length: int) -> bool:
    """Asking this of a length that changes from call to call would fix it."""
    return bins > 0 and isinstance(length, int) and length % bins == 0


def _windows(x: Tensor, axis: int, bins: int) -> tuple[Tensor, Tensor, Tensor]:
    """Splits an axis into bins and their pixels, and gives each bin's start and length, shaped to broadcast.

    Windows differ in length, so a short one repeats its last pixel.
    """
    length = x.shape[axis]
    edges = torch.arange(bins, device=x.device)[:, None] * length
    starts, ends = edges // bins, (edges + length + bins - 1) // bins
    if bins == 1 or _divides(bins, length):
        windows = x.unflatten(axis, (bins, -1))
    else:
        pixels = starts + torch.arange(length // bins + 2, device=x.device)
        windows = x[(slice(None),) * axis + (pixels.minimum(ends - 1),)]
    shape = (bins,) + (1,) * (x.dim() - axis - 1)
    return windows, starts.view(shape), (ends - starts).view(shape)


def _average(x: Tensor, output_size: Sequence[int]) -> Tensor:
    axes = list(enumerate(output_size, x.dim() - len(output_size)))
    if all(_divides(bins, x.shape[axis]) for axis, bins in axes):
        pool = F.avg_pool2d if len(axes) == 2 else F.avg_pool3d
        return pool(x, [x.shape[axis] // bins for axis, bins in axes])
    y = x.to(torch.promote_types(x.dtype, torch.float32))
    for axis, bins in axes:
        if not bins:
            y = y.narrow(axis, 0, 0)
            continue
        windows, _, lengths = _windows(y, axis, bins)
        offsets = torch.arange(windows.shape[axis + 1], device=x.device).view(-1, *lengths.shape[1:])
        y = windows.where(offsets < lengths[:, None], 0).sum(axis + 1) / lengths
    return y.to(x.dtype)


def _maximum(x: Tensor, output_size: Sequence[int]) -> tuple[Tensor, Tensor]:
    """The last axis goes first, so that of equal pixels the first in the image is chosen, as in PyTorch."""
    y, places, stride = x, torch.zeros_like(x, dtype=torch.int64), 1
    for axis, bins in reversed(list(enumerate(output_size, x.dim() - len(output_size)))):
        if not bins:
            y, places = y.narrow(axis, 0, 0), places.narrow(axis, 0, 0)
            continue
        windows, starts, _ = _windows(y, axis, bins)
        y, offsets = windows.max(axis + 1)
        places = places.gather(axis, starts + offsets) + (starts + offsets) * stride
        stride *= x.shape[axis]
    return y, places


DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    "_adaptive_avg_pool2d": _average,
    "_adaptive_avg_pool3d": _average,
    "adaptive_max_pool2d": _maximum,
    "adaptive_max_pool3d": _maximum,
}

"""Products, convolutions, norms and pools."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from .._graph import Length, Number, Unsupported, Value
from .elementwise import scaled
from .reductions import fold
from .table import Call, Results, spells

spells("mm.default bmm.default mv dot vdot")(lambda c, a, b: a.op("MatMul", b))


@spells("addmm.default baddbmm.default addmv")
def _add_product(c: Call, addend: Value, a: Value, b: Value, beta: Number = 1, alpha: Number = 1) -> Value:
    product = scaled(a.op("MatMul", b), alpha)
    # With no weight, even a NaN in the addend is ignored.
    return product if beta == 0 else product + scaled(addend, beta)


def _per_axis(numbers: Length | Sequence[Length], count: int) -> list[int]:
    listed = [int(number) for number in numbers] if isinstance(numbers, Sequence) else [int(numbers)]
    return listed * count if len(listed) == 1 else listed


@spells("convolution")
def _convolution(
    c: Call,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Sequence[Length],
    padding: Sequence[Length],
    dilation: Sequence[Length],
    transposed: bool,
    output_padding: Sequence[Length],
    groups: Length,
) -> Value:
    count = x.rank - 2
    options = {
        "strides": _per_axis(stride, count),
        "dilations": _per_axis(dilation, count),
        "pads": _per_axis(padding, count) * 2,
    }
    if transposed:
        options["output_padding"] = _per_axis(output_padding, count)
    return x.op("ConvTranspose" if transposed else "Conv", weight, bias, group=int(groups), **options)


@spells("grid_sampler_2d grid_sampler_3d")
def _sample(c: Call, x: Value, grid: Value, mode: int, padding: int, align_corners: bool) -> Value:
    options = {"mode": ["linear", "nearest", "cubic"][mode], "padding_mode": ["zeros", "border", "reflection"][padding]}
    return x.op("einfuse.GridSample", grid, align_corners=int(align_corners), **options)


def _or_full(given: Value | None, shape: Sequence[Length], fill: int, like: Value) -> Value:
    return given or like.graph.full(shape, fill, like.dtype)


@spells("native_layer_norm")
def layer_norm(
    c: Call, x: Value, shape: Sequence[Length], weight: Value | None, bias: Value | None, eps: Number
) -> list[Any]:
    return [
        x.op("LayerNormalization", _or_full(weight, shape, 1, x), bias, axis=-len(shape), epsilon=float(eps)),
        None,
        None,
    ]


@spells("_fused_rms_norm")
def _rms_norm(c: Call, x: Value, shape: Sequence[Length], weight: Value | None, eps: Number | None) -> Results:
    epsilon = torch.finfo(x.widen().dtype).eps if eps is None else float(eps)
    return x.op("RMSNormalization", _or_full(weight, shape, 1, x).to(x.dtype), axis=-len(shape), epsilon=epsilon), None


@spells("native_group_norm")
def _group_norm(
    c: Call,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    n: Length,
    channels: Length,
    area: Length,
    groups: int,
    eps: Number,
) -> Results:
    scale, shift = _or_full(weight, [channels], 1, x), _or_full(bias, [channels], 0, x)
    return x.op("GroupNormalization", scale, shift, num_groups=groups, epsilon=float(eps)), None, None


@spells("_native_batch_norm_legit_functional")
def _batch_norm(
    c: Call,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    running_mean: Value | None,
    running_var: Value | None,
    training: bool,
    momentum: Number,
    eps: Number,
) -> Results:
    """The results, and then the new running statistics."""
    channels, running = x.shape[1:2], [each for each in (running_mean, running_var) if each]
    scale, shift = _or_full(weight, channels, 1, x), _or_full(bias, channels, 0, x)
    if not training:
        statistics = (each.detach() for each in running)
        return x.op("BatchNormalization", scale, shift, *statistics, epsilon=float(eps)), None, None, *running
    wide, axes, spread = x.widen(), [0, *range(2, x.rank)], [*channels, *[1] * (x.rank - 2)]
    mean = fold(wide, "ReduceMean", axes)
    centred = wide - mean
    variance = fold(centred * centred, "ReduceMean", axes)
    y = centred * (1 / (variance + float(eps)).op("Sqrt") * scale.reshape(spread)) + shift.reshape(spread)
    count = wide.coerce(math.prod(x.shape[axis] for axis in axes))
    current = (each.detach().reshape(channels) for each in (mean, variance * (count / (count - 1))))
    blends = (new * momentum + old.to(wide.dtype) * (1 - momentum) for new, old in zip(current, running, strict=False))
    return y, None, None, *blends


@spells("_native_batch_norm_legit.no_stats")
def _batch_norm_without_statistics(
    c: Call, x: Value, weight: Value | None, bias: Value | None, *settings: Any
) -> Results:
    return _batch_norm(c, x, weight, bias, None, None, *settings)


@spells("_native_batch_norm_legit_no_training")
def _frozen_batch_norm(c: Call, x: Value, weight: Any, bias: Any, mean: Value, var: Value, *settings: Any) -> Results:
    return _batch_norm(c, x, weight, bias, mean, var, False, *settings)[:3]


def _windows(
    count: int, kernel: Sequence[Length], stride: Sequence[Length], padding: Any, ceil_mode: bool
) -> dict[str, Any]:
    return {
        "kernel_shape": _per_axis(kernel, count),
        "strides": _per_axis(stride or kernel, count),
        "pads": _per_axis(padding, count) * 2,
        "ceil_mode": int(ceil_mode),
    }


def _pools(count: int) -> None:
    def batched(x: Value) -> Value:
        return x if x.rank == count + 2 else x.reshape([1, *x.shape])

    @spells(f"max_pool{count}d_with_indices")
    def max_pool(
        c: Call, x: Value, kernel: Any, stride: Any = (), padding: Any = 0, dilation: Any = 1, ceil_mode: bool = False
    ) -> Results:
        options = _windows(count, kernel, stride, padding, ceil_mode) | {"dilations": _per_axis(dilation, count)}
        greatest, first = c.graph.ops("MaxPool", [x.dtype, torch.int64], batched(x.detach()), **options)
        if x.sources:
            # The first of tied elements takes the whole gradient.
            greatest = x.reshape([math.prod(x.shape)]).op("Gather", first)
        return greatest.reshape(c.shape), first.op("Mod", first.coerce(math.prod(x.shape[-count:]))).reshape(c.shape)

    @spells(f"avg_pool{count}d")
    def average_pool(
        c: Call,
        x: Value,
        kernel: Any,
        stride: Any = (),
        padding: Any = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> Value:
        if divisor_override is not None or not x.dtype.is_floating_point:
            raise Unsupported("it has a divisor of its own, or works on integers")
        options = _windows(count, kernel, stride, padding, ceil_mode)
        return batched(x).op("AveragePool", count_include_pad=int(count_include_pad), **options).reshape(c.shape)


_pools(2)
_pools(3)

"""Operators whose results share their operand's memory, and those that functionalisation writes through them with."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from .._graph import Length, Value
from .table import Call, axis_of, spells, with_axis

aten = torch.ops.aten

_TO_THE_END = 2**63 - 1

_VIEWS = {
    aten.alias.default,
    aten.detach.default,
    aten.view.default,
    aten.squeeze.default,
    aten.squeeze.dim,
    aten.squeeze.dims,
    aten.unsqueeze.default,
    aten.permute.default,
    aten.t.default,
    aten.transpose.int,
    aten.slice.Tensor,
    aten.select.int,
    aten.diagonal.default,
}
_OVERLAPPING = {aten.expand.default, aten.unfold.default}
_SPLITS = {aten.split.Tensor, aten.split_with_sizes.default, aten.unsafe_split.Tensor}

spells("alias detach view.default _unsafe_view _reshape_alias squeeze unsqueeze")(lambda c, x, *_: x.reshape(c.shape))
# Functionalisation replays `detach` as it does any view, so it is this that stops a gradient.
spells("detach_copy")(lambda c, x: x.detach())
spells("permute")(lambda c, x, dims: x.permute([axis_of(x, dim) for dim in dims]))
spells("expand")(lambda c, x, size, implicit=False: x.expand(c.shape))


@spells("t transpose.int")
def _transpose(c: Call, x: Value, first: int = 0, second: int = -1) -> Value:
    swapped = {axis_of(x, first): axis_of(x, second), axis_of(x, second): axis_of(x, first)}
    return x.permute([swapped.get(axis, axis) for axis in range(x.rank)])


@spells("slice.Tensor")
def _slice(
    c: Call, x: Value, dim: int = 0, start: Length | None = None, end: Length | None = None, step: Length = 1
) -> Value:
    return x.slice(dim, 0 if start is None else start, _TO_THE_END if end is None else end, step)


@spells("select.int")
def _select(c: Call, x: Value, dim: int, index: Length) -> Value:
    start = index + x.shape[dim] if index < 0 else index
    return x.slice(dim, start, start + 1).reshape(c.shape)


@spells("unfold")
def _unfold(c: Call, x: Value, dim: int, size: int, step: int) -> Value:
    if not x.rank:
        return with_axis(x).slice(0, 0, size)
    axis = axis_of(x, dim)
    starts = c.graph.arange(c.shape[axis]).reshape([c.shape[axis], 1]) * step
    windows = x.op("Gather", starts + c.graph.arange(size), axis=axis)
    return windows.permute([*(other for other in range(x.rank + 1) if other != axis + 1), axis + 1])


@spells("diagonal.default diagonal_copy.default")
def _diagonal(c: Call, x: Value, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Value:
    axes = [axis_of(x, dim1), axis_of(x, dim2)]
    rows, columns = (x.shape[axis] for axis in axes)
    flat = x.permute([*(axis for axis in range(x.rank) if axis not in axes), *axes]).reshape(
        [*c.shape[:-1], rows * columns]
    )
    start = offset if offset >= 0 else -offset * columns
    return flat.op("Gather", c.graph.arange(c.shape[-1]) * (columns + 1) + start, axis=-1)


spells("trace")(
    lambda c, x: _diagonal(replace(c, shape=(torch.sym_min(*x.shape),)), c.value(x)).op("ReduceSum", keepdims=0)
)


def _written_through(name: str, view: Callable[..., Value]) -> None:
    @spells(f"{name}_scatter")
    def write(c: Call, x: Value, source: Value, *arguments: Any, **options: Any) -> Value:
        size, count = math.prod(x.shape), math.prod(source.shape)
        part = replace(c, shape=source.shape)
        positions = view(part, c.graph.arange(size).reshape(x.shape), *arguments, **options).reshape([count])
        return x.reshape([size]).op("ScatterElements", positions, c.value(source).reshape([count])).reshape(x.shape)


_written_through("slice", _slice)
_written_through("select", _select)
_written_through("diagonal", _diagonal)

_IN_PLACE = {
    aten.t_.default: aten.t.default,
    aten.transpose_.default: aten.transpose.int,
    aten.squeeze_.default: aten.squeeze.default,
    aten.squeeze_.dim: aten.squeeze.dim,
    aten.squeeze_.dims: aten.squeeze.dims,
    aten.unsqueeze_.default: aten.unsqueeze.default,
}


def is_split(operator: Any) -> bool:
    return operator in _SPLITS or operator is aten.unbind.int


def may_overlap(operator: Any) -> bool:
    """Functionalisation undoes such a view by summing, which loses elements and rounds the rest."""
    return operator in _OVERLAPPING


def steps(operator: Any, args: Sequence[Any], results: Sequence[Any]) -> list[tuple[Any, tuple[Any, ...]]]:
    """For each result of a view, an operator with one result that makes it, and its arguments after the tensor."""
    operator = _IN_PLACE.get(operator, operator)
    if operator is aten._reshape_alias.default:
        return [(aten.view.default, (args[1],))]
    if operator in _VIEWS or operator in _OVERLAPPING:
        return [(operator, tuple(args[1:]))]
    if operator is aten.unbind.int:
        return [(aten.select.int, (args[1] if args[1:] else 0, index)) for index in range(len(results))]
    if operator in _SPLITS:
        dim = args[2] if args[2:] else 0
        ends = [0, *itertools.accumulate(piece.shape[dim] for piece in results)]
        return [(aten.slice.Tensor, (dim, start, end)) for start, end in itertools.pairwise(ends)]
    return []

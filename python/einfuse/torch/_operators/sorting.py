"""Sorting, and the elements at given ranks. Each value is a lookup, which gives it its gradient."""

from __future__ import annotations

import math

import torch

from .._graph import Length, Unsupported, Value
from .reductions import fold
from .table import Call, Results, spells, with_axis


def _first(x: Value, count: Length, dim: int, descending: bool) -> list[Value]:
    """The values and positions of the first few, in a stable order in which NaN is the greatest."""
    return x.graph.ops("TopK", [x.dtype, torch.int64], with_axis(x), [count], axis=dim, largest=int(descending))


@spells("topk")
def _top_k(c: Call, x: Value, k: Length, dim: int = -1, largest: bool = True, sorted: bool = True) -> Results:
    return [each.reshape(c.shape) for each in _first(x, k, dim, largest)]


@spells("sort.default sort.stable")
def _sort(c: Call, x: Value, dim: int = -1, descending: bool = False, stable: bool | None = None) -> Results:
    return _top_k(c, x, with_axis(x).shape[dim], dim, descending)


@spells("kthvalue.default")
def _kth_value(c: Call, x: Value, k: Length, dim: int = -1, keepdim: bool = False) -> Results:
    return [each.slice(dim, k - 1, k).reshape(c.shape) for each in _first(x, k, dim, False)]


def _middle(x: Value, dim: int, skips_nan: bool) -> list[Value]:
    """The lower median and its position. Unless NaNs are skipped, the first of them takes its place."""
    length = x.shape[dim]
    if isinstance(length, int) and not length:
        raise Unsupported("it has no elements")
    _, order = _first(x, length, dim, False)
    count = fold((~x.is_nan() if x.dtype.is_floating_point else x.equals(x)).to(torch.int64), "ReduceSum", [dim])
    # The division rounds towards zero, which serves a row that has only NaNs.
    rank = (count - 1) / 2
    position = order.op("GatherElements", rank if skips_nan else rank.where(count.equals(length), count), axis=dim)
    return [x.op("GatherElements", position, axis=dim), position]


def _shared(x: Value, chosen: Value) -> Value:
    """An element of a vector, whose gradient goes in equal parts to all that equal it."""
    chosen = chosen.detach()
    is_tied = x.equals(chosen) | (x.is_nan() & chosen.is_nan())
    # The greatest of finite ties is exact, and so is the mean of any others.
    is_finite, ties = chosen.op("Abs") < math.inf, x.widen().where(is_tied, 0)
    greatest = fold(x.where(is_tied & is_finite, -math.inf), "ReduceMax", [0])
    return greatest.where(is_finite, fold(ties, "ReduceSum", [0]) / fold(is_tied.to(ties.dtype), "ReduceSum", [0]))


def _median(name: str, skips_nan: bool) -> None:
    @spells(f"{name}.dim")
    def along(c: Call, x: Value, dim: int, keepdim: bool = False) -> Results:
        return [each.reshape(c.shape) for each in _middle(with_axis(x), dim, skips_nan)]

    @spells(f"{name}.default")
    def of_all(c: Call, x: Value) -> Value:
        flat = x.reshape([math.prod(x.shape)])
        median, _ = _middle(flat, 0, skips_nan)
        return (_shared(flat, median) if x.sources else median).reshape([])


_median("median", False)
_median("nanmedian", True)

"""Reductions, running totals and the softmax."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import torch

from .._graph import Number, Unsupported, Value
from .table import Call, Results, axis_of, spells, with_axis

Dims: TypeAlias = int | Sequence[int] | None


def _axes(x: Value, dims: Dims) -> list[int]:
    """None, and an empty list too, stand for all the axes."""
    listed = [dims] if isinstance(dims, int) else dims
    return [axis_of(x, dim) for dim in listed] if listed and x.rank else list(range(x.rank))


def fold(x: Value, operator: str, axes: Sequence[int]) -> Value:
    """The folded axes stay, with length 1."""
    return x.op(operator, axes, noop_with_empty_axes=1)


def _reduction(names: str, operator: str) -> None:
    @spells(names)
    def reduce(c: Call, x: Value, dims: Dims = None, keepdim: bool = False, dtype: object = None) -> Value:
        # The sum and the product of booleans are their maximum and minimum.
        logical = {"ReduceSum": "ReduceMax", "ReduceProd": "ReduceMin"} if c.dtype == torch.bool else {}
        return fold(c.value(x), logical.get(operator, operator), _axes(x, dims)).reshape(c.shape)


_reduction("sum", "ReduceSum")
_reduction("mean", "ReduceMean")
_reduction("prod", "ReduceProd")
_reduction("amax max.default", "ReduceMax")
_reduction("amin min.default", "ReduceMin")
_reduction("logsumexp", "ReduceLogSumExp")


spells("count_nonzero")(
    lambda c, x, dim=None: fold(c.value(x.to(torch.bool)), "ReduceSum", _axes(x, dim)).reshape(c.shape)
)


def _quantifier(name: str, operator: str) -> None:
    @spells(name)
    def quantify(c: Call, x: Value, dims: Dims = None, keepdim: bool = False) -> Value:
        return fold(x.to(torch.bool), operator, [] if dims == [] else _axes(x, dims)).reshape(c.shape)


_quantifier("any", "ReduceMax")
_quantifier("all", "ReduceMin")


def _extreme(name: str) -> None:
    @spells(f"arg{name}")
    def position(c: Call, x: Value, dim: int | None = None, keepdim: bool = False) -> Value:
        rows = x.reshape([math.prod(x.shape)]) if dim is None else with_axis(x)
        return rows.op(f"Arg{name.title()}", dtype=torch.int64, axis=dim or 0).reshape(c.shape)

    @spells(f"{name}.dim")
    def with_position(c: Call, x: Value, dim: int, keepdim: bool = False) -> Results:
        rows = with_axis(x)
        first = rows.op(f"Arg{name.title()}", dtype=torch.int64, axis=dim)
        extreme = fold(rows, f"Reduce{name.title()}", _axes(rows, dim))
        if x.sources:
            # The first of tied elements takes the whole gradient. The choice always falls on it, and is there so
            # that the compiler can tell that the value is a maximum, which a softmax may be shifted by.
            picked, extreme = rows.op("GatherElements", first, axis=dim), extreme.detach()
            extreme = picked.where(picked.equals(extreme) | extreme.is_nan(), extreme)
        return extreme.reshape(c.shape), first.reshape(c.shape)


_extreme("max")
_extreme("min")


def _running(name: str, operator: str) -> None:
    @spells(name)
    def run(c: Call, x: Value, dim: int, dtype: object = None) -> Value:
        if c.dtype == torch.bool:
            raise Unsupported("it gives booleans")
        return c.value(x).op(operator, c.graph.value(dim, torch.int64)) if x.rank else x


_running("cumsum", "CumSum")
_running("cumprod", "CumProd")


def _root(x: Value) -> Value:
    """A square root whose slope at 0 is 0, as PyTorch has it for norms."""
    return x.unless(x.equals(0), 1).op("Sqrt").unless(x.equals(0), 0) if x.sources else x.op("Sqrt")


@spells("var_mean.correction")
def _moments(
    c: Call, x: Value, dims: Dims = None, correction: Number | None = None, keepdim: bool = False
) -> list[Value]:
    axes, wide = _axes(x, dims), x.widen()
    mean = fold(wide, "ReduceMean", axes)
    freedom = wide.coerce(math.prod(x.shape[axis] for axis in axes)) - (1 if correction is None else correction)
    variance = fold(wide - mean, "ReduceSumSquare", axes) / freedom.op("Relu")
    return [variance.reshape(c.shape), mean.reshape(c.shape)]


@spells("std_mean.correction")
def _deviation_and_mean(c: Call, *args: Any, **kwargs: Any) -> list[Value]:
    variance, mean = _moments(c, *args, **kwargs)
    return [_root(variance), mean]


spells("var.correction")(lambda *args, **kwargs: _moments(*args, **kwargs)[0])
spells("std.correction")(lambda *args, **kwargs: _deviation_and_mean(*args, **kwargs)[0])


@spells("linalg_vector_norm norm.Scalar norm.ScalarOpt_dim")
def _norm(
    c: Call, x: Value, order: Number | None = 2, dims: Dims = None, keepdim: bool = False, dtype: object = None
) -> Value:
    axes, wide, order = _axes(x, dims), c.value(x).widen(), 2 if order is None else float(order)
    if order == 2:
        return _root(fold(wide, "ReduceSumSquare", axes)).reshape(c.shape)
    operators = {1: "ReduceSum", math.inf: "ReduceMax", -math.inf: "ReduceMin"}
    if order not in operators:
        raise Unsupported(f"it is a norm of order {order}")
    return fold(wide.op("Abs"), operators[order], axes).reshape(c.shape)


@spells("_euclidean_dist")
def _distances_by_product(c: Call, a: Value, b: Value) -> Value:
    """What `cdist` calls for all but a few points. Rounding may leave a square below 0."""
    transposed = b.permute([*range(b.rank - 2), b.rank - 1, b.rank - 2])
    squares = fold(a.widen(), "ReduceSumSquare", [-1]) + fold(transposed.widen(), "ReduceSumSquare", [-2])
    return _root((squares - a.op("MatMul", transposed).widen() * 2).op("Relu"))


@spells("_cdist_forward")
def _distances(c: Call, a: Value, b: Value, order: Number, compute_mode: int | None) -> Value:
    if order not in (1, 2):
        raise Unsupported(f"it is a distance of order {order}")
    differences = a.op("Unsqueeze", [-2]) - b.op("Unsqueeze", [-3])
    return _norm(c, differences.reshape([*c.shape, a.shape[-1]]), order, -1)


@spells("_softmax")
def softmax(c: Call, x: Value, dim: int, half_to_float: bool = False) -> Value:
    result = with_axis(c.value(x)).op("Softmax", axis=dim)
    return result.reshape(c.shape)


@spells("_log_softmax")
def _log_softmax(c: Call, x: Value, dim: int, half_to_float: bool) -> Value:
    return with_axis(c.value(x)).op("LogSoftmax", axis=dim).reshape(c.shape)


@spells("huber_loss.default")
def _huber_loss(c: Call, x: Value, target: Value, reduction: int = 1, delta: Number = 1.0) -> Value:
    distance = (c.value(x).widen() - c.value(target).widen()).op("Abs")
    # An infinite distance stays out of the square, whose slope would be NaN.
    near = distance.where(distance < delta, 0)
    losses = (near * near * 0.5).where(distance < delta, (distance - 0.5 * delta) * delta)
    if not reduction:
        return losses
    axes = list(range(max(x.rank, target.rank)))
    return fold(losses, "ReduceMean" if reduction == 1 else "ReduceSum", axes).reshape([])


@spells("smooth_l1_loss.default")
def _smooth_l1_loss(c: Call, x: Value, target: Value, reduction: int = 1, beta: Number = 1.0) -> Value:
    if beta == 0:
        raise Unsupported("its `beta` is 0")
    return _huber_loss(c, x, target, reduction, beta) / beta

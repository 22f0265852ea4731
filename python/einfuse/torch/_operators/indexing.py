"""Reading and writing at positions that are data."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from .._graph import Length, Number, Operand, Unsupported, Value, inverse
from .elementwise import scaled
from .table import Call, Results, axis_of, is_single, spells, with_axis


def _strict(positions: Value) -> Value:
    """ONNX counts a negative position from the end. These operators of PyTorch's refuse one."""
    return replace(positions.op("einfuse.Unwrapped", dtype=torch.int64), shape=positions.shape)


@spells("embedding")
def _embedding(
    c: Call, table: Value, ids: Value, padding_idx: Length = -1, scale_grad_by_freq: bool = False, sparse: bool = False
) -> Value:
    if table.sources and (scale_grad_by_freq or sparse):
        raise Unsupported("its gradient is sparse or scaled")
    rows = table.op("Gather", _strict(ids))
    if padding_idx < 0 or not table.sources:
        return rows
    return rows.unless(ids.equals(padding_idx).reshape([*ids.shape, 1]), rows.detach())


@spells("index_select")
def _index_select(c: Call, x: Value, dim: int, positions: Value) -> Value:
    return with_axis(x).op("Gather", _strict(positions), axis=dim).reshape(c.shape)


def _elements(x: Value, positions: Value) -> tuple[Value, Value]:
    x, positions = with_axis(x), with_axis(positions)
    if x.rank != positions.rank:
        raise Unsupported("its index is empty and of another rank")
    return x, _strict(positions)


@spells("gather")
def _gather(c: Call, x: Value, dim: int, positions: Value, sparse_grad: bool = False) -> Value:
    if sparse_grad:
        raise Unsupported("its gradient is sparse")
    table, places = _elements(x, positions)
    return table.op("GatherElements", places, axis=dim).reshape(c.shape)


@spells("scatter.src scatter.value")
def _scatter(c: Call, x: Value, dim: int, positions: Value, source: Operand, reduction: str = "none") -> Value:
    (table, places), shape = _elements(x, positions), with_axis(positions).shape
    axis = axis_of(x, dim)
    lengths = enumerate(zip(shape, table.shape, strict=True))
    if isinstance(source, Value):
        updates = with_axis(source).op("Slice", [0] * len(shape), shape)
    elif is_single([shape[axis]]) and all(n == axis or statically_known_true(a == b) for n, (a, b) in lengths):
        # One number in each row is a choice, which need not be stored. The lookup refuses a position out of range.
        columns = c.graph.arange(table.shape[axis])
        spread = columns.reshape([table.shape[axis], *[1] * (table.rank - 1 - axis)])
        return table.unless(columns.op("Gather", places).equals(spread), c.checked(source)).reshape(c.shape)
    else:
        updates = c.value(c.checked(source)).expand(shape)
    return table.op("ScatterElements", places, updates, axis=dim, reduction=reduction).reshape(c.shape)


spells("scatter_add")(lambda c, x, dim, positions, source: _scatter(c, x, dim, positions, source, "add"))


@spells("scatter_reduce.two")
def _scatter_reduce(
    c: Call, x: Value, dim: int, positions: Value, source: Value, reduce: str, include_self: bool = True
) -> Value:
    reductions = {"sum": "add", "amax": "max", "amin": "min"}
    if reduce not in reductions or not include_self:
        raise Unsupported(f"it is a reduction by {reduce}, with include_self={include_self}")
    return _scatter(c, x, dim, positions, source, reductions[reduce])


@spells("index_fill")
def _index_fill(c: Call, x: Value, dim: int, positions: Value, fill: Operand) -> Value:
    table, count = with_axis(x), [math.prod(positions.shape)]
    if not (x.sources or (isinstance(fill, Value) and fill.sources)):
        indices = [*[None] * axis_of(x, dim), positions.reshape(count)]
        return _index_put(c, table, indices, c.value(c.checked(fill)).reshape([])).reshape(c.shape)
    # As a choice, so that a repeated position counts once in the fill's gradient.
    length, marks = table.shape[dim], c.graph.full(count, 1, torch.int32)
    is_filled = c.graph.full([length], 0, torch.int32).op("ScatterElements", positions.reshape(count), marks) > 0
    spread = [length, *[1] * (table.rank - 1 - axis_of(x, dim))]
    return table.unless(is_filled.reshape(spread), c.checked(fill)).reshape(c.shape)


@dataclass
class _Indexing:
    """NumPy's advanced indexing, with the indexed axes moved to the front."""

    # The table's axes in that order.
    order: list[int]
    # The positions, as tuples along a last axis.
    tuples: Value
    # Of the selection in that order, and the permutation that gives it NumPy's.
    shape: list[Length]
    to_numpy: list[int]

    @classmethod
    def of(cls, x: Value, indices: Sequence[Value | None]) -> _Indexing:
        given = {axis: index for axis, index in enumerate(indices) if index is not None}
        if any(index.dtype in (torch.bool, torch.uint8) for index in given.values()):
            raise Unsupported("it selects by a mask")
        rest = [axis for axis in range(x.rank) if axis not in given]
        common = list(torch.broadcast_shapes(*(index.shape for index in given.values())))
        columns = [index.to(torch.int64).expand(common).reshape([*common, 1]) for index in given.values()]
        # Adjacent indexed axes stay in their place.
        ahead = min(given) if max(given) - min(given) + 1 == len(given) else 0
        axes = list(range(len(common) + len(rest)))
        to_numpy = [*axes[len(common) :][:ahead], *axes[: len(common)], *axes[len(common) + ahead :]]
        shape = [*common, *(x.shape[axis] for axis in rest)]
        return cls([*given, *rest], x.graph.op("Concat", *columns, axis=-1), shape, to_numpy)


@spells("index.Tensor _unsafe_index.Tensor")
def _index(c: Call, x: Value, indices: Sequence[Value | None]) -> Value:
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    if len(given) == 1 and given[0][1].dtype in (torch.int32, torch.int64):
        return x.op("Gather", given[0][1], axis=given[0][0])
    indexing = _Indexing.of(x, indices)
    return x.permute(indexing.order).op("GatherND", indexing.tuples).permute(indexing.to_numpy)


@spells("index_put _unsafe_index_put")
def _index_put(c: Call, x: Value, indices: Sequence[Value | None], values: Value, accumulate: bool = False) -> Value:
    *skipped, last = indices
    if last and last.dtype == torch.bool and not any(skipped) and all(length == 1 for length in values.shape):
        mask = last.reshape([*last.shape, *[1] * (x.rank - len(skipped) - last.rank)])
        return x.unless(mask, x + values.reshape([]) if accumulate else values.reshape([]))
    indexing = _Indexing.of(x, indices)
    shape = [indexing.shape[axis] for axis in indexing.to_numpy]
    updates = c.value(values).reshape(values.shape[max(values.rank - len(shape), 0) :]).expand(shape)
    updates = updates.permute(inverse(indexing.to_numpy))
    result = x.permute(indexing.order).op(
        "ScatterND", indexing.tuples, updates, reduction="add" if accumulate else "none"
    )
    return result.permute(inverse(indexing.order))


def _put_slices(c: Call, x: Value, dim: int, positions: Value, source: Value, accumulate: bool) -> Value:
    table, axis, count = with_axis(x), axis_of(x, dim), math.prod(positions.shape)
    slices = source.reshape([*table.shape[:axis], count, *table.shape[axis + 1 :]])
    indices = [*[None] * axis, _strict(positions.reshape([count]))]
    return _index_put(c, table, indices, slices, accumulate).reshape(c.shape)


@spells("index_add.default")
def _index_add(c: Call, x: Value, dim: int, positions: Value, source: Value, alpha: Number = 1) -> Value:
    return _put_slices(c, x, dim, positions, scaled(source, c.checked(alpha)), True)


spells("index_copy.default")(lambda c, x, dim, positions, source: _put_slices(c, x, dim, positions, source, False))


@spells("nll_loss_forward nll_loss2d_forward")
def _likelihood_loss(
    c: Call, x: Value, targets: Value, weight: Value | None, reduction: int, ignore_index: Length
) -> Results:
    if x.rank == 1:
        x, targets = x.reshape([1, *x.shape]), targets.reshape([1])
    classes = _strict(targets).unless(targets.to(torch.int64).equals(ignore_index), ignore_index)
    options = {"ignore_index": int(ignore_index), "reduction": ["none", "mean", "sum"][reduction]}
    return x.op("NegativeLogLikelihoodLoss", classes, weight, **options).reshape(c.shape), None

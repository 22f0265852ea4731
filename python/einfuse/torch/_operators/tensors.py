"""Making, copying, joining and padding tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from .._graph import HALVES, Length, Number, Operand, Value
from .table import Call, is_single, spells

_BEFORE_THE_START = -(2**63)

# Under `vmap`, what is converted may be a number.
spells("clone _to_copy lift_fresh lift_fresh_copy")(lambda c, x, **options: c.value(x))
spells("copy")(lambda c, x, source, non_blocking=False: c.value(source).expand(c.shape))
spells("zeros zeros_like new_zeros zero")(lambda c, *shape, **options: c.full(0))
spells("empty.memory_format empty_like empty_strided new_empty new_empty_strided")(
    lambda c, *shape, **options: c.full(0)
)
spells("ones ones_like new_ones")(lambda c, *shape, **options: c.full(1))


@spells("full full_like new_full fill scalar_tensor")
def _full(c: Call, *arguments: Any, **options: Any) -> Value:
    # A lone 16-bit float may overflow, which is how `where` takes a number.
    return c.full(arguments[-1] if c.dtype in HALVES and is_single(c.shape) else c.checked(arguments[-1]))


@spells("arange")
def _arange(c: Call, *bounds: Number, **options: Any) -> Value:
    start, step = bounds[0] if bounds[1:] else 0, bounds[2] if bounds[2:] else 1
    positions = c.graph.arange(c.shape[0])
    if c.dtype.is_floating_point and not all(isinstance(x, int | torch.SymInt) for x in (start, step)):
        positions = positions.to(torch.float64)
    return positions * step + start


@spells("linspace")
def _linspace(c: Call, start: Operand, end: Operand, steps: Length, **options: Any) -> Value:
    """Each half counts from its own end, and rounds once. The last bit decides what `long()` makes of a point."""
    first, last = (c.value(c.checked(x)).detach() for x in (start, end))
    span = last.widen() - first.widen() if c.dtype.is_floating_point else last.to(torch.float64) - first
    gaps = torch.sym_max(steps - 1, 1)
    step, positions = (span / gaps).to(torch.float64), c.graph.arange(steps)
    return (step * positions + first).where(positions * 2 < gaps, step * (positions - gaps) + last)


@spells("cat")
def _concatenate(c: Call, pieces: Sequence[Value], dim: int = 0) -> Value:
    # An empty vector may join a tensor of any shape.
    return c.graph.op("Concat", *(c.value(piece) for piece in pieces if piece.rank == len(c.shape)), axis=dim)


@spells("stack")
def _stack(c: Call, pieces: Sequence[Value], dim: int = 0) -> Value:
    return c.graph.op("Concat", *(c.value(piece).op("Unsqueeze", [dim]) for piece in pieces), axis=dim)


@spells("repeat")
def _repeat(c: Call, x: Value, repeats: Sequence[Length]) -> Value:
    return x.reshape([*[1] * (len(repeats) - x.rank), *x.shape]).op("Tile", repeats)


@spells("flip")
def _flip(c: Call, x: Value, dims: Sequence[int]) -> Value:
    for dim in dims if x.rank else []:
        x = x.slice(dim, -1, _BEFORE_THE_START, -1)
    return x


spells("tril")(lambda c, x, diagonal=0: x.op("Trilu", c.graph.value(diagonal, torch.int64), upper=0))
spells("triu")(lambda c, x, diagonal=0: x.op("Trilu", c.graph.value(diagonal, torch.int64), upper=1))


def _pad(x: Value, amounts: Sequence[Length], mode: str, fill: Operand = 0) -> Value:
    axes = [-1 - position for position in range(len(amounts) // 2)]
    return x.op("Pad", [*amounts[::2], *amounts[1::2]], x.coerce(fill), axes, mode=mode) if axes else x


def _extend(x: Value, amounts: Sequence[Length], mode: str) -> Value:
    """ONNX crops first. PyTorch pads one side with elements that it crops from the other."""
    if all(amount >= 0 for amount in amounts):
        return _pad(x, amounts, mode)
    padded = _pad(x, [max(amount, 0) for amount in amounts], mode)
    return _pad(padded, [min(amount, 0) for amount in amounts], "constant")


spells("constant_pad_nd")(lambda c, x, amounts, value=0: _pad(x, amounts, "constant", c.checked(value)))
spells("reflection_pad1d reflection_pad2d reflection_pad3d")(lambda c, x, amounts: _extend(x, amounts, "reflect"))
spells("replication_pad1d replication_pad2d replication_pad3d")(lambda c, x, amounts: _extend(x, amounts, "edge"))

"""What a mixture of experts is made of: grouped products, and the counting that finds where each group ends."""

from __future__ import annotations

import math

import torch

from .._graph import Length, Number, Operand, Unsupported, Value
from .._symbols import hint
from .table import Call, spells


def _transposed(x: Value) -> Value:
    return x.permute([*range(x.rank - 2), x.rank - 1, x.rank - 2])


# PyTorch lets only `bfloat16` fakes through its own operator, so transformers has another for the other types.
@spells("_grouped_mm grouped_mm_fallback")
def _grouped_product(
    c: Call, a: Value, b: Value, offs: Value | None = None, bias: Value | None = None, out_dtype: object = None
) -> Value:
    if bias is not None or not a.dtype == b.dtype == c.dtype:
        raise Unsupported("it has a bias, or mixes types")
    if offs is None:
        return a.op("MatMul", b)
    if a.rank == 3:
        # The columns are grouped, and they are the rows of the transposed product.
        return _transposed(b).op("einfuse.RaggedMatMul", _transposed(a), offs).permute([1, 0])
    return a.op("einfuse.RaggedMatMul", b, offs)


@spells("histc")
def _histogram(c: Call, x: Value, bins: Length = 100, min: Number = 0, max: Number = 0) -> Value:
    if not (isinstance(min, int | float | torch.SymInt) and isinstance(max, int | float | torch.SymInt)):
        raise Unsupported("its range is a float that changes")
    if not -math.inf < min < max < math.inf:
        raise Unsupported("its range comes from the data")
    count = [math.prod(x.shape)]
    values = (x.detach().widen() if x.dtype.is_floating_point else x.to(torch.int64)).reshape(count)
    low, high = values.coerce(min), values.coerce(max)
    is_counted = (values >= low) & (values <= high)
    # The order of the operations is eager code's, since it decides the bin of a value on an edge.
    places = ((values.where(is_counted, low) - low) * bins / (high - low)).to(torch.int64)
    places = places.op("Min", places.coerce(bins - 1))
    counts = c.graph.full([bins], 0, torch.int64)
    return counts.op("ScatterElements", places, is_counted.to(torch.int64), reduction="add")


@spells("searchsorted")
def _search(
    c: Call,
    sequence: Value,
    wanted: Operand,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Value | None = None,
) -> Value:
    """A binary search, which finds one bit of the position at a time."""
    dtype, length = torch.result_type(*c.arguments[:2]), sequence.shape[-1]
    if length == 0:
        return c.full(0)
    shape = [math.prod(c.shape)] if sequence.rank == 1 else c.shape
    values = c.graph.value(wanted, dtype).detach().reshape(shape)
    table = sequence.detach().to(dtype)
    if sorter is not None:
        table = table.op("GatherElements", sorter, axis=-1)
    # A length that varies gets bits to spare, and is compiled again only if it outgrows them.
    bits = hint(length).bit_length() + (0 if isinstance(length, int) else 4)
    torch._check(bool(length < 2**bits))
    passed = c.graph.full(shape, 0, torch.int64)
    for bit in reversed(range(bits)):
        tried = passed + 2**bit
        last = table.op("GatherElements", tried.op("Min", tried.coerce(length)) - 1, axis=-1)
        # NaN comes after everything.
        is_too_far = last > values if right or side == "right" else last >= values
        passed = passed.where(is_too_far | (tried > length), tried)
    return passed.reshape(c.shape)


@spells("bucketize")
def _bucketize(c: Call, values: Operand, boundaries: Value, out_int32: bool = False, right: bool = False) -> Value:
    return _search(c, boundaries, values, right=right)

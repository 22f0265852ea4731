"""The table from ATen operators to the functions that spell them as ONNX."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import torch

from .._graph import Graph, Length, Operand, Unsupported, Value

# A result that is None is not computed, and whatever reads it stays in PyTorch.
Results: TypeAlias = Sequence[Value | None]
Speller: TypeAlias = Callable[..., Value | Results]
_Speller = TypeVar("_Speller", bound=Speller)
_Operand = TypeVar("_Operand")

# By `name`, for all of an operator's overloads, or by `name.overload`.
SPELLERS: dict[str, Speller] = {}


@dataclass(frozen=True)
class Call:
    """One use of an operator. A speller takes this, and then the operator's own arguments, tensors as values."""

    graph: Graph
    # Of the first result. A speller need not cast to the type.
    shape: tuple[Length, ...]
    dtype: torch.dtype
    # As PyTorch gave them.
    arguments: Sequence[Any]

    def value(self, operand: Operand) -> Value:
        """The operand in the result's type."""
        return self.graph.value(operand, self.dtype)

    def checked(self, operand: _Operand) -> _Operand:
        """Leaves a number that overflows the result's type to PyTorch, which refuses it as this kind of argument."""
        if isinstance(operand, int | float) and self.dtype != torch.bool:
            is_float = self.dtype.is_floating_point
            limits = torch.finfo(self.dtype) if is_float else torch.iinfo(self.dtype)
            if not limits.min <= operand <= limits.max and (math.isfinite(operand) or not is_float):
                raise Unsupported(f"{operand} overflows {self.dtype}")
        return operand

    def full(self, fill: Operand) -> Value:
        return self.graph.full(self.shape, fill, self.dtype)


def spells(names: str) -> Callable[[_Speller], _Speller]:
    def register(speller: _Speller) -> _Speller:
        SPELLERS.update(dict.fromkeys(names.split(), speller))
        return speller

    return register


def axis_of(x: Value, dim: int) -> int:
    """PyTorch lets a scalar have an axis 0, or -1."""
    return dim % max(x.rank, 1)


def is_single(shape: Sequence[Length]) -> bool:
    """Whether it has one element at every size."""
    return all(isinstance(length, int) and length == 1 for length in shape)


def with_axis(x: Value) -> Value:
    return x if x.rank else x.reshape([1])

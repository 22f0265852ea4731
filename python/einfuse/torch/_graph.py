"""An ONNX graph under construction."""

from __future__ import annotations

import functools
import math
import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeAlias

import sympy
import torch
from torch.utils._sympy import functions
from torch.utils._sympy.functions import FloorDiv, Max, Min, Mod, PythonMod

from ._symbols import Symbols

Length: TypeAlias = "int | torch.SymInt"
Number: TypeAlias = "int | float | torch.SymInt | torch.SymFloat | torch.SymBool"
Operand: TypeAlias = "Value | Number"

DETACH = "einfuse.Detach"
HALVES = (torch.float16, torch.bfloat16)

# `TensorProto.DataType`.
ELEMENT_TYPES = {
    torch.float32: 1,
    torch.uint8: 2,
    torch.int8: 3,
    torch.uint16: 4,
    torch.int16: 5,
    torch.int32: 6,
    torch.int64: 7,
    torch.bool: 9,
    torch.float16: 10,
    torch.float64: 11,
    torch.uint32: 12,
    torch.uint64: 13,
    torch.bfloat16: 16,
}

_REARRANGEMENTS = ("Identity", "Reshape", "Transpose")
_SCATTERS = ("ScatterElements", "ScatterND")
_REAL_OPERATORS = {sympy.Mul: "Mul", functions.IntTrueDiv: "Div", functions.FloatTrueDiv: "Div"}
_ROUNDINGS = {functions.TruncToInt: "Identity", functions.FloorToInt: "Floor", functions.CeilToInt: "Ceil"}
_LENGTH_OPERATORS = {sympy.Add: "Add", sympy.Mul: "Mul", Max: "Max", Min: "Min", sympy.Max: "Max", sympy.Min: "Min"}


class Unsupported(Exception):
    """Why an operator must stay in PyTorch."""


def element_type(dtype: torch.dtype) -> int:
    if dtype not in ELEMENT_TYPES:
        raise Unsupported(f"it works on {dtype}")
    return ELEMENT_TYPES[dtype]


def inverse(order: Sequence[int]) -> tuple[int, ...]:
    return tuple(order.index(axis) for axis in range(len(order)))


def _arithmetic(operator: str, on_booleans: str = "") -> tuple[Callable[[Value, Operand], Value], ...]:
    def apply(a: Operand, b: Operand, like: Value) -> Value:
        # PyTorch does not round a number to a 16-bit type before it computes with it.
        if like.dtype in HALVES and not all(isinstance(x, Value) or fits_halves(x) for x in (a, b)):
            return apply(a, b, like.to(torch.float32)).to(like.dtype)
        chosen = on_booleans if on_booleans and like.dtype == torch.bool else operator
        return like.graph.op(chosen, like.coerce(a), like.coerce(b))

    return (lambda a, b: apply(a, b, a)), (lambda a, b: apply(b, a, a))


def fits_halves(number: Number) -> bool:
    """Whether both 16-bit float types are known to hold it exactly."""
    if not isinstance(number, int | float):
        return False
    return number == 0 or (2**-14 <= abs(number) < 2**15 and (math.frexp(number)[0] * 256).is_integer())


def _comparison(operator: str) -> Callable[[Value, Operand], Value]:
    return lambda a, b: a.graph.op(operator, a, a.coerce(b), dtype=torch.bool)


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor of a graph. Its operators convert the other operand to this one's type."""

    graph: Graph = field(repr=False)
    name: str
    dtype: torch.dtype
    # A bit for each of the graph's inputs that it passes a gradient to.
    sources: int = 0
    # Known only for what an ATen operator takes or gives.
    shape: tuple[Length, ...] = ()

    __add__, __radd__ = _arithmetic("Add", "Or")
    __sub__, __rsub__ = _arithmetic("Sub")
    __mul__, __rmul__ = _arithmetic("Mul", "And")
    __truediv__, __rtruediv__ = _arithmetic("Div")
    __pow__, __rpow__ = _arithmetic("Pow")
    __and__, __rand__ = _arithmetic("And")
    __or__, __ror__ = _arithmetic("Or")
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ["Less", "LessOrEqual", "Greater", "GreaterOrEqual"])
    equals = _comparison("Equal")

    def __neg__(self) -> Value:
        return self.op("Neg")

    def __invert__(self) -> Value:
        return self.op("Not")

    @property
    def rank(self) -> int:
        return len(self.shape)

    def op(self, operator: str, *operands: Any, **attributes: Any) -> Value:
        return self.graph.op(operator, self, *operands, **attributes)

    def coerce(self, operand: Operand) -> Value:
        return self.graph.value(operand, self.dtype)

    def to(self, dtype: torch.dtype) -> Value:
        if dtype == self.dtype:
            return self
        return replace(self.op("Cast", dtype=dtype, to=element_type(dtype)), shape=self.shape)

    def widen(self) -> Value:
        return self.to(torch.float32) if self.dtype in HALVES else self

    def detach(self) -> Value:
        if not self.sources:
            return self
        return replace(self.op(DETACH), sources=0, shape=self.shape)

    def is_nan(self) -> Value:
        return self.op("IsNaN", dtype=torch.bool)

    def where(self, condition: Value, other: Operand) -> Value:
        """Itself where the condition holds."""
        return self.graph.op("Where", condition, self, self.coerce(other), dtype=self.dtype)

    def unless(self, condition: Value, other: Operand) -> Value:
        """Itself where the condition does not hold."""
        return self.coerce(other).where(condition, self)

    def reshape(self, shape: Sequence[Length]) -> Value:
        return replace(self.op("Reshape", shape, allowzero=1), shape=tuple(shape))

    def expand(self, shape: Sequence[Length]) -> Value:
        return replace(self.op("Expand", shape), shape=tuple(shape))

    def permute(self, order: Sequence[int]) -> Value:
        if list(order) == list(range(len(order))):
            return self
        shape = tuple(self.shape[axis] for axis in order) if self.shape else ()
        return replace(self.op("Transpose", perm=list(order)), shape=shape)

    def slice(self, axis: int, start: Length, end: Length, step: Length = 1) -> Value:
        return self.op("Slice", [start], [end], [axis], [step])


@dataclass
class Input:
    value: Value
    # A tensor, or a symbol that is passed as one.
    origin: Any


class Node(NamedTuple):
    name: str
    operator: str
    operands: list[Value | None]
    results: list[Value]
    attributes: dict[str, Any]


class Graph:
    def __init__(self, symbols: Symbols, streams: Iterator[int]) -> None:
        """Each dropout takes the next of the `streams` of random numbers."""
        self.symbols, self.streams = symbols, streams
        self.inputs: dict[str, Input] = {}
        # What the nodes made from now on are named after.
        self.label = "node"
        self.nodes: list[Node] = []
        # By name: the input that a value is a rearrangement of, and whether a part of it has been overwritten.
        self._origins: dict[str, tuple[str, bool]] = {}
        self.constants: dict[tuple[torch.dtype, tuple[int, ...], bytes], Value] = {}
        self._symbolic: dict[Any, Value] = {}

    def input(self, name: str, dtype: torch.dtype, shape: Sequence[Length], origin: Any, has_gradient: bool) -> Value:
        element_type(dtype)
        if not name or name in self.inputs or name.startswith(("einfuse.", "grad.", "grad_output.", "saved.")):
            name = f"#{len(self.inputs)} {name}"
        value = Value(self, name, dtype, has_gradient << len(self.inputs), tuple(shape))
        self.inputs[name] = Input(value, origin)
        self._origins[name] = name, False
        return value

    def op(self, operator: str, *operands: Any, dtype: torch.dtype | None = None, **attributes: Any) -> Value:
        """A node with one result, by default of its first operand's type. A list operand is one of lengths."""
        return self.ops(operator, [dtype or operands[0].dtype], *operands, **attributes)[0]

    def ops(self, operator: str, dtypes: Sequence[torch.dtype], *operands: Any, **attributes: Any) -> list[Value]:
        values = [x if x is None or isinstance(x, Value) else self.lengths(x) for x in operands]
        sources = functools.reduce(int.__or__, [x.sources for x in values if x], 0)
        name = f"{self.label}:{len(self.nodes)}"
        results = [f"{name}:{position}" if position else name for position in range(len(dtypes))]
        made = [Value(self, *each, sources * each[1].is_floating_point) for each in zip(results, dtypes, strict=True)]
        self.nodes.append(Node(name, operator, values, made, attributes))
        if operator in _REARRANGEMENTS + _SCATTERS and values[0] and (origin := self._origins.get(values[0].name)):
            self._origins[name] = origin[0], origin[1] or operator in _SCATTERS
        return made

    def patched_input(self, value: Value) -> str | None:
        """The name of the input that it is, but for some parts that have been overwritten."""
        name, is_patched = self._origins.get(value.name, ("", False))
        return name if is_patched else None

    def constant(self, dtype: torch.dtype, shape: Sequence[int], data: bytes) -> Value:
        element_type(dtype)
        fresh = Value(self, f"constant:{len(self.constants)}", dtype, shape=tuple(shape))
        return self.constants.setdefault((dtype, tuple(shape), data), fresh)

    def value(self, operand: Operand, dtype: torch.dtype) -> Value:
        if isinstance(operand, torch.SymBool):
            operand = bool(operand)
        if isinstance(operand, torch.SymInt):
            operand = self._length(operand.node.expr)
        elif isinstance(operand, torch.SymFloat):
            operand = self._float(operand)
        elif isinstance(operand, int) and -(2**63) <= operand < 2**63:
            operand = self.constant(torch.int64, [], struct.pack("<q", operand))
        elif isinstance(operand, float):
            operand = self.constant(torch.float64, [], struct.pack("<d", operand))
        elif not isinstance(operand, Value):
            raise Unsupported(f"it takes the number {operand}")
        return operand.to(dtype)

    def full(self, shape: Sequence[Length], fill: Operand, dtype: torch.dtype) -> Value:
        return self.value(fill, dtype).expand(shape)

    def arange(self, length: Length) -> Value:
        return self.op("Range", *(self.value(bound, torch.int64) for bound in (0, length, 1)))

    def lengths(self, lengths: Sequence[Length]) -> Value:
        if all(isinstance(length, int) for length in lengths):
            return self.constant(torch.int64, [len(lengths)], struct.pack(f"<{len(lengths)}q", *lengths))
        return self.op("Concat", *(self.value(length, torch.int64).reshape([1]) for length in lengths), axis=0)

    def _length(self, expression: sympy.Expr) -> Value:
        if expression not in self._symbolic:
            self._symbolic[expression] = self._spell_length(expression)
        return self._symbolic[expression]

    def _spell_length(self, expression: sympy.Expr) -> Value:
        if expression.is_Symbol and self.symbols.example(expression) >= 0:
            return self._dimension(expression)
        if expression.is_Pow and expression.exp.is_Integer and expression.exp > 0:
            return functools.reduce(Value.__mul__, [self._length(expression.base)] * int(expression.exp))
        if operator := _LENGTH_OPERATORS.get(expression.func):
            return functools.reduce(lambda a, b: a.op(operator, b), map(self._length, expression.args))
        if isinstance(expression, FloorDiv | Mod | PythonMod):
            dividend, divisor = map(self._length, expression.args)
            rest = dividend.op("Mod", divisor)
            return (dividend - rest) / divisor if isinstance(expression, FloorDiv) else rest
        if (rounding := _ROUNDINGS.get(expression.func)) and (real := self._real(expression.args[0])):
            return real.op(rounding).to(torch.int64)
        return self.value(self.symbols.specialise(expression), torch.int64)

    def _real(self, expression: sympy.Expr) -> Value | None:
        """A length that is scaled or divided as a float, as for `interpolate` or `math.ceil`."""
        if expression.is_number:
            return self.value(float(expression), torch.float64)
        if isinstance(expression, functions.ToFloat):
            expression = expression.args[0]
        if expression.is_integer:
            return self._length(expression).to(torch.float64)
        if expression.func not in _REAL_OPERATORS or len(expression.args) != 2:
            return None
        a, b = map(self._real, expression.args)
        return a.op(_REAL_OPERATORS[expression.func], b) if a and b else None

    def _dimension(self, symbol: sympy.Symbol) -> Value:
        """A symbol as the length of an input's axis, so that one plan serves all its values."""
        axes = ((each.value, axis) for each in self.inputs.values() for axis in range(each.value.rank))
        found = next(((x, axis) for x, axis in axes if str(x.shape[axis]) == symbol.name), None)
        x, axis = found or (self.input(symbol.name, torch.bool, [self.symbols.example(symbol), 0], symbol, False), 0)
        return x.op("Shape", dtype=torch.int64, start=axis, end=axis + 1).reshape([])

    def _float(self, number: torch.SymFloat) -> Value:
        """A float that changes from call to call is an input, so that a new one compiles nothing."""
        expression = number.node.expr
        if expression.is_number:
            return self.value(float(expression), torch.float64)
        if expression not in self._symbolic:
            self._symbolic[expression] = self.input("number", torch.float64, [], expression, False)
        return self._symbolic[expression]

"""Spells what comes out of PyTorch's functionalisation, which is a program without aliases or writes.

An operator that is applied to functional tensors here reaches `Speller` as pure operators on the fakes within them.
A write through a view comes out as a new value for the whole buffer, and the other views are made again from that.
"""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain, repeat
from typing import Any

import torch
from torch._subclasses import FakeTensor
from torch.fx.node import map_aggregate
from torch.utils._python_dispatch import TorchDispatchMode

from . import _operators
from ._graph import Graph, Length, Unsupported, Value, element_type
from ._operators import views
from ._operators.table import Call

aten = torch.ops.aten

NOT_COMPUTED = "it needs a secondary result that einfuse does not compute"
QUESTIONS = {
    torch.ops.prim.device.default,
    aten.sym_size.int,
    aten.sym_stride.int,
    aten.sym_numel.default,
    aten.sym_storage_offset.default,
}

# They ignore their first operand's elements, and autograd gives it a gradient of zeros.
_OVERWRITES = {aten.copy, aten.fill, aten.zero}
_FUNCTIONALIZE = torch._C.DispatchKey.Functionalize


class LeftToPyTorch(Unsupported):
    """A refusal that follows from where the graph was cut, and is nothing to tell the user."""


class Speller(TorchDispatchMode):
    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self.graph = graph
        self.device = torch.device("cpu")
        # By name, the values that are better stored than computed twice. Views and masks are not among them.
        self.costly: dict[str, Value] = {}
        # The names of the values that depend on floats from outside, or on chance.
        self._varying: set[str] = set()
        # By identity. The fake is kept so that its identity is not reused.
        self._values: dict[int, tuple[FakeTensor, Value]] = {}
        self._names: set[str] = set()

    @contextmanager
    def functionalising(self) -> Iterator[None]:
        included = torch._C._dispatch_tls_local_include_set() | torch._C.DispatchKeySet(_FUNCTIONALIZE)
        excluded = torch._C._dispatch_tls_local_exclude_set().remove(_FUNCTIONALIZE)
        reapplied = torch._functionalize_enable_reapply_views(True)
        try:
            with self, torch._C._ForceDispatchKeyGuard(included, excluded):
                yield
        finally:
            torch._functionalize_enable_reapply_views(reapplied)

    def given(self, value: Value, device: torch.device) -> torch.Tensor:
        """A functional tensor for an input or a literal."""
        inner = self._define(value, value.shape, value.dtype, device)
        if value.dtype.is_floating_point:
            self._varying.add(self._value(inner).name)
        return torch._to_functional_tensor(inner)

    def value(self, functional: torch.Tensor) -> Value | None:
        """What it holds after the writes so far, unless that is not computed."""
        with self.functionalising():
            torch._sync(functional)
        return self._values.get(id(torch._from_functional_tensor(functional)), (None, None))[1]

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if operator in QUESTIONS:
            return operator(*args, **kwargs)
        speller = _operators.speller(operator)
        if speller is None:
            return self._decompose(operator, args, kwargs)
        result = operator(*args, **kwargs)
        results = listed(result)
        self._place(results[0])
        operands: list[Value] = []

        def spelled(argument: Any) -> Any:
            if isinstance(argument, torch.Tensor):
                operands.append(argument := self._value(argument))
            return argument

        call = Call(self.graph, tuple(results[0].shape), results[0].dtype, args)
        values = listed(speller(call, *map_aggregate(args, spelled), **map_aggregate(kwargs, spelled)))
        if operator.overloadpacket in _OVERWRITES and operands[0].sources:
            values = [call.value(values[0]).where(self.graph.value(True, torch.bool), operands[0])]
        varies = torch.Tag.nondeterministic_seeded in operator.tags or any(x.name in self._varying for x in operands)
        made = []
        for tensor, value in zip(results, chain(values, repeat(None)), strict=False):
            if isinstance(tensor, FakeTensor):
                tensor = self._define(value, tuple(tensor.shape), tensor.dtype, tensor.fake_device)
                if value and varies:
                    self._note_varying(
                        self._value(tensor), is_view=operator.is_view or operator is aten.detach_copy.default
                    )
            made.append(tensor)
        return type(result)(made) if isinstance(result, list | tuple) else made[0]

    def _note_varying(self, value: Value, is_view: bool) -> None:
        self._varying.add(value.name)
        if not is_view:
            self.costly[value.name] = value

    def _decompose(self, operator: Any, args: Any, kwargs: Any) -> Any:
        if views.is_split(operator):
            steps = views.steps(operator, args, operator(*args))
            with self:
                return [step(args[0], *arguments) for step, arguments in steps]
        decomposition = operator.decompose if _operators.is_composite(operator) else _operators.decomposition(operator)
        if decomposition is None:
            raise Unsupported("einfuse lacks it")

        def wrapped(argument: Any) -> Any:
            return torch._to_functional_tensor(argument) if isinstance(argument, FakeTensor) else argument

        def unwrapped(result: Any) -> Any:
            if not isinstance(result, torch.Tensor):
                return result
            torch._sync(result)
            return torch._from_functional_tensor(result)

        args, kwargs = map_aggregate(args, wrapped), map_aggregate(kwargs, wrapped)
        with self.functionalising():
            return map_aggregate(decomposition(*args, **kwargs), unwrapped)

    def _define(
        self, value: Value | None, shape: tuple[Length, ...], dtype: torch.dtype, device: torch.device
    ) -> FakeTensor:
        """A fake for a value. It is contiguous, so that every view can be made of it, whatever was written."""
        tensor: Any = torch.empty(shape, dtype=dtype, device=device)
        if value:
            value = value.to(dtype)
            # Autograd tells a tensor from its clone, so each needs a name of its own.
            name = value.op("Identity").name if value.name in self._names else value.name
            self._names.add(name)
            self._values[id(tensor)] = tensor, replace(value, name=name, shape=shape)
        return tensor

    def _value(self, tensor: torch.Tensor) -> Value:
        if not isinstance(tensor, FakeTensor):
            return literal(self.graph, tensor)
        if id(tensor) not in self._values:
            raise Unsupported(NOT_COMPUTED)
        return self._values[id(tensor)][1]

    def _place(self, result: FakeTensor) -> None:
        """The whole trace runs on its one GPU, if it has one."""
        element_type(result.dtype)
        device = result.fake_device
        if device.type not in ("cpu", "cuda") or result.layout != torch.strided:
            raise Unsupported(f"it makes a {result.layout} tensor on {device}")
        if device.type == "cuda":
            if self.device.type == "cuda" and self.device != device:
                raise LeftToPyTorch("it is on another GPU")
            self.device = device


def literal(graph: Graph, tensor: torch.Tensor) -> Value:
    """The value of a real tensor, such as `torch.tensor([1, 2])`."""
    if not (tensor.is_cpu and tensor.is_contiguous()):
        raise Unsupported("it takes a constant that is not contiguous on the CPU")
    return graph.constant(tensor.dtype, tensor.shape, ctypes.string_at(tensor.data_ptr(), tensor.nbytes))


def listed(result: Any) -> list[Any]:
    return list(result) if isinstance(result, list | tuple) else [result]

"""Follows the ATen operators that fake tensors meet, and spells them as one graph.

It sits below autocast and autograd, so the fakes have the types, strides and `requires_grad` of eager code. Each has
a functional twin, from which PyTorch's functionalisation says what it holds after any write.

What is tracked here is what the twins do not know: how each view was made, so that PyTorch can make the ones that
outlive the trace again, and the few writes whose gradients no functional program has.
"""

from __future__ import annotations

import math
from collections import ChainMap
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch._subclasses import FakeTensor
from torch.fx.node import map_aggregate
from torch.utils._python_dispatch import TorchDispatchMode

from . import _operators
from ._functional import NOT_COMPUTED, QUESTIONS, LeftToPyTorch, Speller, listed, literal
from ._graph import Graph, Length, Unsupported, Value, inverse
from ._nodes import changes_view, history
from ._operators import views
from ._symbols import hint

aten = torch.ops.aten

# Unlike `detach`, it gives a tensor whose writes autograd's version counter does not see.
DATA = torch._C._autograd._get_data_attr
# They write only some of their target's elements, so other threads may be writing the rest.
_PARTIAL_WRITES = {aten.index_fill_, aten.index_put_, aten.masked_fill_, aten.scatter_, aten.tril_, aten.triu_}


@dataclass(frozen=True, eq=False)
class Base:
    """A tensor with memory of its own."""

    # Kept also so that its identity is not reused.
    tensor: FakeTensor
    twin: torch.Tensor
    shape: tuple[Length, ...]
    # Its axes from the outermost in memory to the innermost.
    order: tuple[int, ...]
    # Whether it was made before the trace.
    is_input: bool = False
    # Then, autograd's node for it at that time.
    history: Any = None

    @property
    def base(self) -> Base:
        return self

    @property
    def lineage(self) -> list[View]:
        return []


@dataclass(frozen=True, eq=False)
class View:
    tensor: FakeTensor
    twin: torch.Tensor
    shape: tuple[Length, ...]
    parent: Base | View
    operator: Any
    arguments: tuple[Any, ...]
    # A view that is made under `no_grad` says that it needs a gradient, and passes none on.
    is_inert: bool

    @property
    def base(self) -> Base:
        return self.parent.base

    @property
    def lineage(self) -> list[View]:
        """The views that lead from the base to this one."""
        return [*self.parent.lineage, self]

    @property
    def order(self) -> tuple[int, ...]:
        return memory_order(self.tensor) or tuple(range(len(self.shape)))

    @property
    def is_detach(self) -> bool:
        return self.operator in (aten.detach.default, DATA)


@dataclass(frozen=True)
class Contents:
    value: Value
    # The tensor that has the value's history: the base, or a detached alias that has since been written to.
    owner: Base | View


@dataclass
class Outcome:
    """What one node of Dynamo's graph did."""

    calls: int = 0
    written: list[FakeTensor] = field(default_factory=list)
    # The operator that cannot be spelled, and why.
    refusal: tuple[str, str] | None = None
    # Whether the refusal only follows from what else PyTorch runs, so that there is nothing to tell the user.
    is_quiet: bool = False


class Trace(TorchDispatchMode):
    def __init__(self, graph: Graph, name_of: Callable[[FakeTensor], str | None], private: set[int]) -> None:
        """`name_of` knows the tensors made before, and `private` the identities of those that may be written."""
        super().__init__()
        self.graph = graph
        self.speller = Speller(self.graph)
        # By name in the graph. One that a refused node read stays, since a length may be taken from it.
        self.inputs: dict[str, Base] = {}
        self.tensors: ChainMap[int, Base | View] = ChainMap()
        self.contents: ChainMap[Base, Contents] = ChainMap()
        # Each with whether autograd's version counter saw a write.
        self.written_inputs: ChainMap[Base, bool] = ChainMap()
        # The value that differentiable readers took from a view, for each value of its base.
        self.reads: dict[tuple[View, Value], Value] = {}
        self._name_of, self._private = name_of, private
        self._outcome, self._detach = Outcome(), aten.detach.default

    @contextmanager
    def attempt(self, label: str, target: object) -> Iterator[Outcome]:
        """Traces a node, and forgets it if any part is refused.

        The twins cannot forget a write, so a trace must end at a refused node that writes.
        """
        maps: list[ChainMap[Any, Any]] = [self.tensors, self.contents, self.written_inputs]
        self.graph.label, self._outcome, device = label, Outcome(), self.speller.device
        self._detach = DATA if target is DATA else aten.detach.default
        for each in maps:
            each.maps.insert(0, {})
        yield self._outcome
        changes = [each.maps.pop(0) for each in maps]
        if self._outcome.refusal:
            self.speller.device = device
        else:
            for each, changed in zip(maps, changes, strict=True):
                each.update(changed)

    def computes(self, tensor: FakeTensor) -> bool:
        return id(tensor) in self.tensors and self.tensors[id(tensor)].base in self.contents

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if operator in QUESTIONS:
            return operator(*args, **kwargs)
        if _operators.is_composite(operator):
            with self:
                return operator.decompose(*args, **kwargs)
        self._outcome.calls += 1
        written = _written(operator, args, kwargs)
        self._outcome.written += written
        # They are met before the operator can change their shapes.
        self._unless_refused(operator, lambda: [self._find(tensor) for tensor in written])
        result = operator(*args, **kwargs)
        self._unless_refused(operator, lambda: self._follow(operator, args, kwargs, listed(result), written))
        return result

    def _unless_refused(self, operator: Any, action: Callable[[], object]) -> None:
        try:
            if not self._outcome.refusal:
                action()
        except Unsupported as reason:
            self._outcome.refusal = str(operator.overloadpacket), str(reason)
            self._outcome.is_quiet = isinstance(reason, LeftToPyTorch)

    def _follow(self, operator: Any, args: Any, kwargs: Any, results: list[Any], written: list[FakeTensor]) -> None:
        if not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled():
            raise Unsupported("it is part of an autograd.Function, which has a gradient of its own")
        if steps := views.steps(operator, args, results):
            parent = self._find(args[0])
            if written and (parent.base.is_input or (parent.tensor.requires_grad and not torch.is_grad_enabled())):
                raise LeftToPyTorch("it changes the shape of an input, or does so out of autograd's sight")
            for view, (step, arguments) in zip(results, steps, strict=True):
                self._define_view(view, parent, step, arguments)
        elif operator is aten.as_strided_.default:
            # Pooling does this to the strides of axes of length 1.
            (result,), found = results, self._find(results[0])
            is_made = isinstance(found, Base) and not found.is_input and result.storage_offset() == 0
            if not (is_made and found.shape == tuple(result.shape) and found.base.order == memory_order(result)):
                raise Unsupported("einfuse lacks it")
        elif operator.overloadpacket in (aten.lift_fresh, aten.lift_fresh_copy) and type(args[0]) is torch.Tensor:
            self._define(results[0], self._twin(args[0]))
        else:
            self._compute(operator, args, kwargs, results, written)

    def _compute(self, operator: Any, args: Any, kwargs: Any, results: list[Any], written: list[FakeTensor]) -> None:
        if operator.is_view or changes_view(operator) or operator.namespace not in _operators.NAMESPACES:
            raise Unsupported("einfuse lacks it")
        targets = [self._writable(tensor) for tensor in written]
        twins = map_aggregate((args, kwargs), self._twin)
        earlier = len(self.graph.nodes)
        with self.speller.functionalising():
            made = listed(operator(*twins[0], **twins[1]))
        is_choice = any(node.operator in ("Where", "Trilu") for node in self.graph.nodes[earlier:])
        if operator.overloadpacket in _PARTIAL_WRITES and is_choice and targets[0].base.is_input:
            raise LeftToPyTorch("it writes to a part of an input, and a segment would store the rest again")
        for target in targets:
            # A batch norm's running statistics are written with no change of version.
            self._note_write(target, is_main=any(target.tensor is result for result in results))
        for result, twin in zip(results, made, strict=True):
            if isinstance(result, FakeTensor) and not any(result is tensor for tensor in written):
                self._define(result, twin)

    def _twin(self, argument: Any) -> Any:
        if not isinstance(argument, torch.Tensor):
            return argument
        if not isinstance(argument, FakeTensor):
            return self.speller.given(literal(self.graph, argument), argument.device)
        found = self._find(argument)
        if not self._contents(found.base).value.sources:
            return found.twin
        if _has_history(found):
            self._note_read(found)
            return found.twin
        with self.speller.functionalising():
            return aten.detach_copy(found.twin)

    def _note_read(self, found: Base | View) -> None:
        if isinstance(found, View) and (value := self.speller.value(found.twin)):
            self.reads[found, self._contents(found.base).value] = value

    def _find(self, tensor: FakeTensor) -> Base | View:
        if id(tensor) not in self.tensors:
            name = self._name_of(tensor)
            if name is None:
                raise Unsupported(NOT_COMPUTED)
            if tensor.fake_device.type not in ("cpu", "cuda"):
                raise Unsupported(f"it reads a tensor on {tensor.fake_device}")
            # It is taken as it lies in memory, so that a transposed input is not copied.
            shape, order = tuple(tensor.shape), memory_order(tensor) or tuple(range(tensor.dim()))
            value = self.graph.input(name, tensor.dtype, [shape[axis] for axis in order], tensor, tensor.requires_grad)
            twin = self.speller.given(replace(value.permute(inverse(order)), shape=shape), tensor.fake_device)
            self.inputs[value.name] = Base(tensor, twin, shape, order, is_input=True, history=history(tensor))
            self._add(self.inputs[value.name])
        return self.tensors[id(tensor)]

    def _define(self, tensor: FakeTensor, twin: torch.Tensor) -> None:
        order = memory_order(tensor) if self.speller.value(twin) else ()
        if order is None:
            raise Unsupported("its result has gaps in memory")
        self._add(Base(tensor, twin, tuple(tensor.shape), order))

    def _add(self, base: Base) -> None:
        self.tensors[id(base.tensor)] = base
        if value := self.speller.value(base.twin):
            self.contents[base] = Contents(value, base)

    def _define_view(self, view: FakeTensor, parent: Base | View, operator: Any, arguments: tuple[Any, ...]) -> None:
        shape, twin = tuple(view.shape), parent.twin
        if parent.base in self.contents:
            if _has_history(parent):
                self._note_read(parent)
            with self.speller.functionalising():
                twin = operator(twin, *arguments)
        if operator is aten.detach.default:
            self.tensors[id(view)] = View(view, twin, shape, parent, self._detach, (), is_inert=False)
        else:
            is_unrecorded = not torch.is_grad_enabled() and view is not parent.tensor
            is_inert = is_unrecorded or (isinstance(parent, View) and parent.is_inert)
            self.tensors[id(view)] = View(view, twin, shape, parent, operator, arguments, is_inert)

    def _contents(self, base: Base) -> Contents:
        if base not in self.contents:
            raise Unsupported(NOT_COMPUTED)
        return self.contents[base]

    def _writable(self, tensor: FakeTensor) -> Base | View:
        found = self._find(tensor)
        if found.base.is_input and id(found.base.tensor) not in self._private:
            raise LeftToPyTorch("it writes to memory that tensors outside the trace may share")
        if self._contents(found.base).value.sources and not _has_history(found):
            raise Unsupported("it changes a tensor that needs a gradient, out of autograd's sight")
        if any(views.may_overlap(view.operator) for view in found.lineage):
            raise Unsupported("it writes through an expanded or unfolded view")
        if found.shape != tuple(tensor.shape):
            raise Unsupported("it resizes its result")
        return found

    def _note_write(self, target: Base | View, is_main: bool) -> None:
        base, lineage = target.base, target.lineage
        value, owner = self.speller.value(base.twin), self.contents[base].owner
        if value is None:
            raise Unsupported(NOT_COMPUTED)
        if value.sources and not self.contents[base].value.sources:
            # Autograd takes the last detached alias for a base of its own.
            owner = next((view for view in reversed(lineage) if view.is_detach), base)
        is_whole = all(view.is_detach for view in owner.lineage)
        if value.sources and (base.is_input or not is_whole):
            raise LeftToPyTorch("it gives a history to a tensor that is not one of the segment's results")
        if base.is_input and self.graph.patched_input(value) and memory_order(base.tensor) is None:
            raise LeftToPyTorch("it writes to a part of an input with gaps in memory, of which a segment has a copy")
        self.contents[base] = Contents(value, owner)
        if base.is_input:
            is_counted = is_main and all(view.operator is not DATA for view in lineage)
            self.written_inputs[base] = is_counted or self.written_inputs.get(base, False)


def _has_history(found: Base | View) -> bool:
    """Whether autograd would pass a gradient to it from an operator that is called now."""
    return torch.is_grad_enabled() and found.tensor.requires_grad and not (isinstance(found, View) and found.is_inert)


def memory_order(tensor: FakeTensor) -> tuple[int, ...] | None:
    """The axes from the outermost to the innermost, or None if the elements have gaps or overlap."""
    shape, strides = [hint(length) for length in tensor.shape], [hint(stride) for stride in tensor.stride()]
    long = [axis for axis, length in enumerate(shape) if length != 1 and 0 not in shape]
    by_stride = sorted(long, key=lambda axis: -strides[axis])
    if any(
        strides[axis] != math.prod(shape[inner] for inner in by_stride[n + 1 :]) for n, axis in enumerate(by_stride)
    ):
        return None
    moved = dict(zip(long, by_stride, strict=True))
    return tuple(moved.get(axis, axis) for axis in range(len(shape)))


def _written(operator: Any, args: Any, kwargs: Any) -> list[FakeTensor]:
    if not operator._schema.is_mutable:
        return []
    parameters = operator._schema.arguments
    given = {**dict(zip((parameter.name for parameter in parameters), args, strict=False)), **kwargs}
    mutable = [given.get(each.name) for each in parameters if each.alias_info and each.alias_info.is_write]
    return [tensor for argument in mutable for tensor in listed(argument) if tensor is not None]

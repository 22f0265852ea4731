"""Runs a segment's plans on tensors that PyTorch owns, as one node of autograd's graph."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import compress
from operator import itemgetter
from typing import Any

import torch

from .. import _native
from . import _reports
from ._batches import for_each_in_batch
from ._graph import Value, inverse
from ._pass import Pass
from ._symbols import hint

# How many sets of shapes keep their ports, for each segment.
_KEPT_SHAPES = 64
_OUTPUT_GRADIENT = "grad_output."
_CPU = torch.device("cpu")

Settings = tuple[str, int, tuple[bool, bool], bool]


def settings(device: torch.device) -> Settings:
    """The device, the threads, whether products and convolutions may use tf32, and whether runs must repeat exactly.

    Runs on the CPU always do.
    """
    if device == _CPU:
        return "cpu", torch.get_num_threads(), (False, False), False
    products, convolutions = torch.backends.cuda.matmul.fp32_precision, torch.backends.cudnn.conv.fp32_precision
    is_deterministic = torch.are_deterministic_algorithms_enabled() or torch.backends.cudnn.deterministic
    return str(device), 0, (products == "tf32", convolutions == "tf32"), is_deterministic


def draw_seed(device: torch.device) -> torch.Tensor:
    """It comes from PyTorch's generator, so `manual_seed` and checkpoints repeat it, and a graph's replays do not."""
    return torch.empty((), dtype=torch.int64, device=device).random_(-(2**63), None).view(torch.uint64)


class Uncompilable(Exception):
    """Why a whole graph must stay in PyTorch."""


class Segment:
    def __init__(
        self,
        onnx: bytes,
        inputs: Sequence[Value],
        outputs: Mapping[str, set[str]],
        in_place: Mapping[str, str],
        orders: Mapping[str, Sequence[int]],
        volatile: set[str],
        device: torch.device,
        is_random: bool,
    ) -> None:
        """Each output comes with the inputs that it passes a gradient to.

        Before those, the model has the outputs that are `in_place`. Each is written over the input that it comes with.
        The plan gives the outputs in `orders` with their axes in that order, which is the order of their memory.
        The `volatile` inputs and outputs may be changed after the call, so the backward pass needs copies of them.
        """
        self.device, self.inputs, self.outputs, self.volatile = device, [x.name for x in inputs], outputs, volatile
        self._onnx, self.in_place, self.orders, self.is_random = onnx, in_place, orders, is_random
        self._trained = [name for name in self.inputs if any(name in sources for sources in outputs.values())]
        self._examples = {x.name: torch.Size(map(hint, x.shape)) for x in inputs}
        self._changing = [n for n, x in enumerate(inputs) if not all(isinstance(length, int) for length in x.shape)]
        self._programs: dict[Settings, _native.Program] = {}
        self._bound = functools.lru_cache(_KEPT_SHAPES)(self._bind)
        self._tunes = False
        self.report = _reports.Report()

    def prepare(self, tunes: bool) -> None:
        """Compiles for the call that Dynamo traced. If it `tunes`, so does each later call with new sizes."""
        self._tunes = tunes
        try:
            self._bound(settings(self.device), *(self._examples[self.inputs[n]] for n in self._changing))
        except (NotImplementedError, ValueError) as error:
            raise Uncompilable(str(error)) from error

    def run(self, *arguments: Any) -> Sequence[torch.Tensor]:
        """Takes dropout's seed or None, and then the inputs."""
        shapes = [arguments[1 + n].shape for n in self._changing] if self._changing else ()
        bound = self._bound(settings(self.device), *shapes)
        if self._trained:
            return _Differentiable.apply(bound, *arguments)
        return bound.results(bound.run(arguments))

    def _bind(self, chosen: Settings, *changing: torch.Size) -> _Bound:
        if chosen not in self._programs:
            pairs = [(x, y) for y, x in self.in_place.items()]
            self._programs[chosen] = _native.Program(self._onnx, self._trained, chosen, self._tunes, pairs)
        shapes = self._examples | {self.inputs[n]: shape for n, shape in zip(self._changing, changing, strict=True)}
        passes, is_new = self._programs[chosen].passes(list(shapes.items()))
        if is_new:
            self.report.add_plans(passes)
        return _Bound(self, *(Pass(each, self.device) for each in passes))


def _positions(wanted: Iterable[str], names: Iterable[str]) -> list[int]:
    positions = {name: position for position, name in enumerate(names)}
    return [positions[name] for name in wanted]


def _picker(positions: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """Takes these items of a sequence. Given one position, `itemgetter` would give the bare item."""
    if len(positions) > 1:
        return itemgetter(*positions)
    return itemgetter(slice(positions[0], positions[0] + 1) if positions else slice(0))


class _Bound:
    """A segment at given sizes. Names are looked up here, once, so that a call deals only in positions."""

    def __init__(self, segment: Segment, forward: Pass, backward: Pass | None = None) -> None:
        self.segment, self.forward, self.backward = segment, forward, backward
        arguments, outputs = [_native.SEED_INPUT, *segment.inputs], [port.name for port in forward.outputs]
        self._inputs = _picker(_positions((port.name for port in forward.inputs), arguments))
        self._results = _picker(_positions(segment.outputs, outputs))
        self._orders = [(n, inverse(segment.orders[y])) for n, y in enumerate(segment.outputs) if y in segment.orders]
        self.is_inert = [not sources for sources in segment.outputs.values()]

        taken = [port.name for port in backward.inputs] if backward else []
        self.saved_names = [name for name in taken if not name.startswith(_OUTPUT_GRADIENT)]
        # An input that the run overwrites is copied before it. The output in its place is then that same argument.
        self._overwritten = _positions((x for x in segment.in_place.values() if x in taken), arguments)
        is_volatile = (x in segment.volatile and x not in segment.in_place.values() for x in self.saved_names)
        self._written = _positions(segment.in_place.values(), arguments)
        known = [*arguments, *segment.in_place, *outputs]
        self._saved = list(zip(_positions(self.saved_names, known), is_volatile, strict=True))
        # By which outputs get a gradient.
        self.gradients: dict[tuple[bool, ...], _Gradients] = {}

    def run(self, arguments: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        return self.forward.run(self._inputs(arguments))

    def results(self, outputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Each is detached from the tensor that it permutes, since autograd forbids much to a view."""
        results = [*self._results(outputs)]
        for n, order in self._orders:
            results[n] = results[n].permute(order).detach()
        return results

    def run_saving(self, arguments: Sequence[torch.Tensor]) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        """The outputs, and what the backward pass needs of them and of the arguments."""
        known = [*arguments, *[arguments[n] for n in self._written]]
        for n in self._overwritten:
            known[n] = known[n].clone()
        known += (outputs := self.run(arguments))
        return outputs, [known[n].clone() if is_volatile else known[n] for n, is_volatile in self._saved]


class _Gradients:
    """The backward pass for when only some outputs get a gradient. One of those must pass it on to an input."""

    def __init__(self, bound: _Bound, is_given: Sequence[bool]) -> None:
        assert bound.backward
        segment, self._pass = bound.segment, bound.backward
        given, self._device = list(compress(segment.outputs, is_given)), segment.device
        if absent := [_OUTPUT_GRADIENT + y for y, sources in segment.outputs.items() if sources and y not in given]:
            native, is_new = self._pass.native.without(absent)
            if is_new:
                segment.report.add_backward(native)
            self._pass = Pass(native, segment.device)
        self._orders = [segment.orders.get(y) for y in given]
        known = [*bound.saved_names, *(_OUTPUT_GRADIENT + y for y in given)]
        inputs = _positions((port.name for port in self._pass.inputs), known)
        self._inputs, self._needed = _picker(inputs), {n for n in inputs if n < len(bound.saved_names)}
        self._needs_all = len(self._needed) == len(bound.saved_names)

        # As in eager code, an input that only unused outputs depend on has no gradient, so optimisers pass it over.
        reached = set().union(*(segment.outputs[y] for y in given))
        outputs = [port.name for port in self._pass.outputs]
        self._zeros = [x for x in bound.forward.inputs if x.name in reached and f"grad.{x.name}" not in outputs]
        results = [*outputs, *(f"grad.{x.name}" for x in self._zeros), "none"]
        wanted = (f"grad.{x}" if x in reached else "none" for x in segment.inputs)
        # From what `run` gives and then a None, the gradient of each input.
        self.by_input = _picker(_positions(wanted, results))

    def unpack(self, context: Any) -> Sequence[Any]:
        """The saved tensors. It is no error if one that only other outputs' gradients need has been changed."""
        if not self._needs_all:
            slots, versions = context._raw_saved_tensors, context.versions
            if all(not slots[n].unpack_hook and slots[n].data._version == versions[n] for n in self._needed):
                return [slot.data if n in self._needed else None for n, slot in enumerate(slots)]
        return context.saved_tensors

    def run(self, saved: Sequence[torch.Tensor], *gradients: torch.Tensor) -> list[torch.Tensor]:
        known = list(saved)
        for gradient, order in zip(gradients, self._orders, strict=True):
            dense = gradient if gradient.layout is torch.strided else gradient.to_dense()
            known.append(dense.permute(order) if order else dense)
        outputs = self._pass.run(self._inputs(known))
        for _, dtype, shape in self._zeros:
            outputs.append(torch.zeros(shape, dtype=dtype, device=self._device))
        return outputs


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, bound: _Bound, *arguments: torch.Tensor) -> tuple[torch.Tensor, ...]:
        outputs, saved = bound.run_saving(arguments)
        results = bound.results(outputs)
        context.bound = bound
        context.save_for_backward(*saved)
        # Only with several outputs can one go without a gradient.
        if len(results) > 1:
            context.versions = [x._version for x in saved]
            context.mark_non_differentiable(*compress(results, bound.is_inert))
        context.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("einfuse has no second derivatives, so `create_graph=True` is not supported")
        bound: _Bound = context.bound
        is_given = tuple([x is not None and not inert for x, inert in zip(gradients, bound.is_inert, strict=True)])
        if not any(is_given):
            return (None,) * (2 + len(bound.segment.inputs))
        if is_given not in bound.gradients:
            bound.gradients[is_given] = _Gradients(bound, is_given)
        backward = bound.gradients[is_given]
        given: list[Any] = list(compress(gradients, is_given))
        results = for_each_in_batch(functools.partial(backward.run, backward.unpack(context)), given)
        return None, None, *backward.by_input((*results, None))

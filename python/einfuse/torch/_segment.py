"""Runs a segment's plans on tensors that PyTorch owns, as one node of autograd's graph."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from itertools import compress
from typing import Any

import torch

from .. import _native
from . import _reports
from ._batches import for_each_in_batch
from ._graph import Value, inverse
from ._symbols import hint

# How many sets of shapes keep their ports, for each segment.
_KEPT_SHAPES = 64
_OUTPUT_GRADIENT = "grad_output."

Port = tuple[str, torch.dtype, torch.Size]
Settings = tuple[str, int, tuple[bool, bool], bool]


def settings(device: torch.device) -> Settings:
    """The device, the threads, whether products and convolutions may use tf32, and whether runs must repeat exactly.

    Runs on the CPU always do.
    """
    if device.type == "cpu":
        return "cpu", torch.get_num_threads(), (False, False), False
    products, convolutions = torch.backends.cuda.matmul.fp32_precision, torch.backends.cudnn.conv.fp32_precision
    is_deterministic = torch.are_deterministic_algorithms_enabled() or torch.backends.cudnn.deterministic
    return str(device), 0, (products == "tf32", convolutions == "tf32"), is_deterministic


def draw_seed(device: torch.device) -> torch.Tensor:
    """It comes from PyTorch's generator, so `manual_seed` and checkpoints repeat it."""
    return torch.empty((), dtype=torch.int64, device=device).random_(-(2**63), None).view(torch.uint64)


class _Pass:
    """A plan at given sizes."""

    def __init__(self, native: _native.Pass, device: torch.device, report: _reports.Report) -> None:
        self._native, self._device, self._report = native, device, report
        self.inputs, self._outputs = _ports(native.inputs()), _ports(native.outputs())
        self._pruned: dict[tuple[str, ...], _Pass] = {}

    def without(self, absent: tuple[str, ...]) -> _Pass:
        """The backward pass for when these gradients of outputs are not given."""
        if absent not in self._pruned:
            native, is_new = self._native.without(absent)
            if is_new:
                self._report.add_backward(native)
            self._pruned[absent] = _Pass(native, self._device, self._report)
        return self._pruned[absent]

    def run(self, tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        device = self._device
        inputs = [self._checked(port, tensors[port[0]]) for port in self.inputs]
        outputs = {name: torch.empty(shape, dtype=dtype, device=device) for name, dtype, shape in self._outputs}
        stream = None
        if device.type == "cuda":
            if torch.cuda.is_current_stream_capturing():
                raise RuntimeError("einfuse cannot run within the capture of a CUDA graph; it captures its own")
            stream = torch.cuda.current_stream(device).cuda_stream
        sources, targets = [x.data_ptr() for x in inputs], [x.data_ptr() for x in outputs.values()]
        try:
            self._native.run(sources, targets, stream)
        except MemoryError:
            # The arena is not PyTorch's, whose allocator may be holding idle memory.
            torch.cuda.empty_cache()
            self._native.run(sources, targets, stream)
        return outputs

    def _checked(self, port: Port, tensor: torch.Tensor) -> torch.Tensor:
        """The plan trusts addresses, and an operator's fake or a saved-tensor hook may have misled."""
        name, dtype, shape = port
        if tensor.dtype != dtype or tensor.shape != shape or tensor.device != self._device:
            expected = f"{dtype}{list(shape)} on {self._device}"
            raise RuntimeError(
                f"`{name}` must be {expected}, but is {tensor.dtype}{list(tensor.shape)} on {tensor.device}"
            )
        is_ready = tensor.is_contiguous() and not tensor.is_neg() and not tensor._is_zerotensor()
        if is_ready and (tensor.is_cpu or tensor.data_ptr() % _native.ALIGNMENT == 0):
            return tensor
        return torch.empty(shape, dtype=dtype, device=self._device).copy_(tensor)


def _ports(ports: Sequence[tuple[str, str, list[int]]]) -> list[Port]:
    return [(name, getattr(torch, dtype), torch.Size(shape)) for name, dtype, shape in ports]


class Uncompilable(Exception):
    """Why a whole graph must stay in PyTorch."""


class Segment:
    def __init__(
        self,
        onnx: bytes,
        inputs: Sequence[Value],
        outputs: Mapping[str, set[str]],
        orders: Mapping[str, Sequence[int]],
        volatile: set[str],
        device: torch.device,
        is_random: bool,
    ) -> None:
        """Each output comes with the inputs that it passes a gradient to.

        The plan gives the outputs in `orders` with their axes in that order, which is the order of their memory.
        The `volatile` inputs and outputs may be changed after the call, so the backward pass needs copies of them.
        """
        self.device, self.inputs, self.outputs, self.volatile = device, [x.name for x in inputs], outputs, volatile
        self._onnx, self.orders, self.is_random = onnx, orders, is_random
        self._trained = [name for name in self.inputs if any(name in sources for sources in outputs.values())]
        self._examples = {x.name: torch.Size(map(hint, x.shape)) for x in inputs}
        self._changing = [x.name for x in inputs if not all(isinstance(length, int) for length in x.shape)]
        self._programs: dict[Settings, _native.Program] = {}
        self._passes = functools.lru_cache(_KEPT_SHAPES)(self._bind)
        self._report = _reports.Report()

    def prepare(self) -> None:
        """Compiles for the call that Dynamo traced."""
        try:
            self._passes(settings(self.device), *(self._examples[name] for name in self._changing))
        except (NotImplementedError, ValueError) as error:
            raise Uncompilable(str(error)) from error

    def run(self, seed: torch.Tensor | None, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        if self._trained:
            return _Differentiable.apply(self, seed, *tensors)
        return self.results(self.forward(seed, tensors)[0])

    def results(self, known: Mapping[str, torch.Tensor]) -> tuple[torch.Tensor, ...]:
        """Each is detached from the tensor that it permutes, since autograd forbids much to a view."""
        orders = self.orders
        return tuple(known[y].permute(inverse(orders[y])).detach() if y in orders else known[y] for y in self.outputs)

    def forward(
        self, seed: torch.Tensor | None, tensors: Sequence[torch.Tensor]
    ) -> tuple[dict[str, torch.Tensor], list[_Pass]]:
        """Every input and output of the forward pass by name, and the passes."""
        known = dict(zip(self.inputs, tensors, strict=True))
        passes = self._passes(settings(self.device), *(known[name].shape for name in self._changing))
        if seed is not None:
            known[_native.SEED_INPUT] = seed
        return known | passes[0].run(known), passes

    def _bind(self, chosen: Settings, *changing: torch.Size) -> list[_Pass]:
        if chosen not in self._programs:
            self._programs[chosen] = _native.Program(self._onnx, self._trained, *chosen)
        shapes = self._examples | dict(zip(self._changing, changing, strict=True))
        passes, is_new = self._programs[chosen].passes(list(shapes.items()))
        if is_new:
            self._report.add_plans(passes)
        return [_Pass(each, self.device, self._report) for each in passes]


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, segment: Segment, seed: torch.Tensor | None, *tensors: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        known, (forward, backward) = segment.forward(seed, tensors)
        names = [name for name, _, _ in backward.inputs if not name.startswith(_OUTPUT_GRADIENT)]
        saved = [known[name].clone() if name in segment.volatile else known[name] for name in names]
        context.segment, context.backward_pass, context.names = segment, backward, names
        context.ports, context.versions = forward.inputs, [x._version for x in saved]
        context.save_for_backward(*saved)
        results = segment.results(known)
        context.mark_non_differentiable(*compress(results, (not sources for sources in segment.outputs.values())))
        context.set_materialize_grads(False)
        return results

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("einfuse has no second derivatives, so `create_graph=True` is not supported")
        segment: Segment = context.segment
        given = {y: gradient for y, gradient in zip(segment.outputs, gradients, strict=True) if gradient is not None}
        # As in eager code, an input that only unused outputs depend on has no gradient, so optimisers pass it over.
        reached = set().union(*(segment.outputs[y] for y in given))
        if not reached:
            return (None,) * (2 + len(segment.inputs))
        absent = tuple(_OUTPUT_GRADIENT + y for y, sources in segment.outputs.items() if sources and y not in given)
        backward = context.backward_pass.without(absent) if absent else context.backward_pass
        saved = _unpack(context, {name for name, _, _ in backward.inputs})

        def run(*gradients: torch.Tensor) -> list[torch.Tensor]:
            seeds = {y: gradient.to_dense() for y, gradient in zip(given, gradients, strict=True)}
            seeds |= {y: seeds[y].permute(order) for y, order in segment.orders.items() if y in seeds}
            results = backward.run(saved | {_OUTPUT_GRADIENT + y: seed for y, seed in seeds.items()})
            return [
                results[key]
                if (key := f"grad.{x}") in results
                else torch.zeros(shape, dtype=dtype, device=segment.device)
                for x, dtype, shape in context.ports
                if x in reached
            ]

        results = iter(for_each_in_batch(run, list(given.values())))
        return None, None, *(next(results) if x in reached else None for x in segment.inputs)


def _unpack(context: Any, needed: set[str]) -> dict[str, torch.Tensor]:
    """The saved tensors by name. It is no error if one that only other outputs' gradients need has been changed."""
    if not needed.issuperset(context.names):
        slots = zip(context.names, context._raw_saved_tensors, context.versions, strict=True)
        kept = {name: (slot, version) for name, slot, version in slots if name in needed}
        if all(not slot.unpack_hook and slot.data._version == version for slot, version in kept.values()):
            return {name: slot.data for name, (slot, _) in kept.items()}
    return dict(zip(context.names, context.saved_tensors, strict=True))

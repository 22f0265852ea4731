"""Runs one plan on tensors that PyTorch owns. A call does as little in Python as it can."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import starmap
from typing import Any, NamedTuple

import torch

from .. import _native

# What Inductor's own wrappers check and allocate with. The public forms take several times as long.
_C: Any = torch._C
_guards = _C._dynamo.guards
_address = torch.Tensor.data_ptr


class Port(NamedTuple):
    name: str
    dtype: torch.dtype
    shape: torch.Size


class Pass:
    """A plan at given sizes."""

    def __init__(self, native: _native.Pass, device: torch.device) -> None:
        self.native, self._device, self._is_on_gpu = native, device, device.type == "cuda"
        # The first outputs may be in place. Each then counts as one more input, named as the one that it replaces.
        outputs, replaced = _ports(native.outputs()), native.replaced_inputs()
        written = [port._replace(name=name) for port, name in zip(outputs, replaced, strict=False)]
        self.inputs, self.outputs = _ports(native.inputs()) + written, outputs[len(written) :]
        self._written = range(len(self.inputs) - len(written), len(self.inputs))
        self._layouts = [(tuple(shape), _row_major(shape), dtype) for _, dtype, shape in self.outputs]
        self._workspace_bytes = native.workspace_bytes() if self._is_on_gpu else 0
        # Matches tensors that are laid out as some that needed no copy.
        self._known: Any = None

    def run(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """From a tensor for each input to one for each output. On a GPU it only queues the work."""
        inputs = tensors if self._known is not None and self._known.check(*tensors) else self._checked(tensors)
        if self._is_on_gpu:
            inputs = [x.clone() if x.data_ptr() % _native.ALIGNMENT else x for x in inputs]
            outputs = self._enqueue(inputs)
        else:
            outputs = [*starmap(_guards._empty_strided_cpu, self._layouts)]
            self.native.run([*map(_address, (*inputs, *outputs))])
        for n in self._written:
            if inputs[n] is not tensors[n]:
                tensors[n].data.copy_(inputs[n])
        return outputs

    def _enqueue(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """PyTorch gives freed memory only to later work on the same stream, so copies and the workspace may go."""
        index, empty = self._device.index, _guards._empty_strided_cuda
        with torch.cuda.device(index):
            outputs = [*starmap(empty, self._layouts)]
            workspace = empty((self._workspace_bytes,), (1,), torch.uint8)
            ports, stream = [*map(_address, (*inputs, *outputs))], _C._cuda_getCurrentRawStream(index)
            self.native.enqueue(ports, stream, workspace.data_ptr(), self._workspace_bytes)
        return outputs

    def _checked(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """The plan trusts addresses, and an operator's fake or a saved-tensor hook may have misled."""
        device, checked = self._device, []
        for (name, dtype, shape), x in zip(self.inputs, tensors, strict=True):
            if x.dtype != dtype or x.shape != shape or x.device != device:
                expected = f"{dtype}{list(shape)} on {device}"
                raise RuntimeError(f"`{name}` must be {expected}, but is {x.dtype}{list(x.shape)} on {x.device}")
            is_ready = x.is_contiguous() and not x.is_neg() and not x._is_zerotensor()
            checked.append(x if is_ready else torch.empty(shape, dtype=dtype, device=device).copy_(x))
        if all(x is y for x, y in zip(tensors, checked, strict=True)):
            self._known = _guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        return checked


def _ports(ports: Sequence[tuple[str, str, list[int]]]) -> list[Port]:
    return [Port(name, getattr(torch, dtype), torch.Size(shape)) for name, dtype, shape in ports]


def _row_major(shape: Sequence[int]) -> tuple[int, ...]:
    strides, stride = [], 1
    for length in reversed(shape):
        strides.append(stride)
        stride *= max(length, 1)
    return tuple(reversed(strides))

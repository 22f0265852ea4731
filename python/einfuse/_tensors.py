"""Passes tensors between the native module and NumPy or DLPack, without copies."""

import functools
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from . import _native

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]

# DLPack's numbers for the host and for CUDA, and for a consumer that orders its own work.
_CPU, _CUDA = 1, 2
_NO_STREAM = -1


class DeviceTensor:
    """A tensor on the GPU: an output that stayed there, or an upload.

    Pass it to a later run, share it by DLPack (`torch.from_dlpack`), or copy it to the host (`numpy.asarray`).
    Each follows the work that makes it, and only the last waits for that.
    """

    def __init__(self, tensor: _native.Tensor) -> None:
        self._tensor = tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._tensor.shape())

    @property
    def dtype(self) -> np.dtype[Any]:
        return named_dtype(self._tensor.dtype())

    @property
    def device(self) -> str:
        return f"cuda:{self._tensor.gpu()}"

    def __array__(self, dtype: np.dtype[Any] | None = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError(f"a tensor on {self.device} cannot become a NumPy array without a copy")
        return np.asarray(_as_array(self._tensor.to_host()), dtype)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _CUDA, self._tensor.gpu() or 0

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        if dl_device is not None and dl_device[0] == _CPU and copy is not False:
            return self._tensor.to_host().capsule(None)
        if copy or (dl_device is not None and tuple(dl_device) != self.__dlpack_device__()):
            raise BufferError(f"a tensor on {self.device} can only be shared there, or copied to the host")
        # A consumer that names no stream to order has no way to follow ours, so for it the host waits.
        return self._tensor.capsule(None if stream == _NO_STREAM else stream or _native.DEFAULT_STREAM)

    def __reduce__(self) -> tuple[Any, ...]:
        return np.asarray, (np.asarray(self),)

    def __repr__(self) -> str:
        return f"DeviceTensor(shape={self.shape}, dtype={self.dtype}, device={self.device!r})"


class Borrowed(NamedTuple):
    """An input, with whatever keeps its memory alive."""

    tensor: _native.Tensor
    owner: object
    is_on_device: bool


def borrow(session: _native.Session, value: Any) -> Borrowed:
    if isinstance(value, DeviceTensor):
        return Borrowed(value._tensor, value, True)
    if isinstance(value, np.ndarray) or not hasattr(value, "__dlpack__"):
        array = np.asarray(value)
        array = np.asarray(array, array.dtype.newbyteorder("="), order="C")
        tensor = session.borrow((_name_of(array.dtype), array.shape), "cpu", array.ctypes.data, 0, array)
        return Borrowed(tensor, array, False)

    capsule, stream = _capsule(session, value)
    imported = _native.Imported(capsule)
    dtype, shape, strides, device, address = imported.describe()
    is_on_device = device != "cpu"
    if strides is None or is_row_major(shape, strides):
        return Borrowed(session.borrow((dtype, shape), device, address, stream, imported), imported, is_on_device)
    if is_on_device:
        raise ValueError(f"a tensor on a GPU must be contiguous, but has shape {shape} and strides {strides}")
    return borrow(session, view(imported, address, dtype, shape, strides))


def _capsule(session: _native.Session, value: Any) -> tuple[object, int]:
    """The tensor's capsule, and the stream on which a tensor on a GPU is ready."""
    torch: Any = sys.modules.get("torch")
    is_torch = torch is not None and isinstance(value, torch.Tensor)
    if is_torch:
        # PyTorch negates lazily, and leaves the sign out of what it exports.
        value = value.resolve_neg()
    kind, ordinal = value.__dlpack_device__()
    if kind != _CUDA:
        return _export(value), 0
    # The producer makes the stream that it is given wait for its current one, and our work takes its turn on that
    # stream. PyTorch keeps its own record of the current device, and refuses any other's tensors.
    with torch.cuda.device(ordinal) if is_torch else nullcontext():
        stream = (is_torch and torch.cuda.current_stream().cuda_stream) or _native.DEFAULT_STREAM
        return session.on_device(lambda: _export(value, stream=stream)), stream


def _export(value: Any, **options: int) -> object:
    try:
        # Only DLPack 1 can hand over a read-only tensor.
        return value.__dlpack__(max_version=(1, 0), **options)
    except TypeError:
        # By the protocol, this is how an older producer declines.
        return value.__dlpack__(**options)


def output(tensor: _native.Tensor) -> Array | DeviceTensor:
    return _as_array(tensor) if tensor.gpu() is None else DeviceTensor(tensor)


def is_row_major(shape: Sequence[int], strides: Sequence[int]) -> bool:
    expected = 1
    for length, stride in zip(reversed(shape), reversed(strides), strict=True):
        if length > 1 and stride != expected:
            return 0 in shape
        expected *= length
    return True


@functools.cache
def _name_of(dtype: np.dtype[Any]) -> str:
    """NumPy works a name out afresh each time, which takes as long as a small model's run."""
    return dtype.name


def named_dtype(name: str) -> np.dtype[Any]:
    if name != "bfloat16":
        return np.dtype(name)
    # Importing it can take longer than importing NumPy.
    import ml_dtypes

    return np.dtype(ml_dtypes.bfloat16)


def _as_array(tensor: _native.Tensor) -> Array:
    return view(tensor, tensor.address(), tensor.dtype(), tensor.shape())


class _Memory:
    def __init__(self, owner: object, interface: dict[str, object]) -> None:
        self.owner, self.__array_interface__ = owner, interface


def view(owner: object, address: int, name: str, shape: Sequence[int], strides: Sequence[int] | None = None) -> Array:
    """An array over host memory, which keeps its owner alive."""
    dtype = named_dtype(name)
    interface: dict[str, object] = {
        "version": 3,
        "data": (address, False),
        # The interface has no code for bfloat16.
        "typestr": f"<u{dtype.itemsize}",
        "shape": tuple(shape),
        "strides": tuple(stride * dtype.itemsize for stride in strides) if strides else None,
    }
    return np.asarray(_Memory(owner, interface)).view(dtype)

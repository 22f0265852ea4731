"""`OrtValue`, and the names of element types and devices."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from .. import _native, _tensors
from .._session import Session
from .._tensors import Array, DeviceTensor

_ELEMENT_TYPES = {
    1: "float32",
    2: "uint8",
    3: "int8",
    4: "uint16",
    5: "int16",
    6: "int32",
    7: "int64",
    9: "bool",
    10: "float16",
    11: "float64",
    12: "uint32",
    13: "uint64",
    16: "bfloat16",
}
_CODES = {name: code for code, name in _ELEMENT_TYPES.items()}


def type_string(dtype: str | None) -> str:
    onnx_name = {"float32": "float", "float64": "double", None: "undefined"}.get(dtype, dtype)
    return f"tensor({onnx_name})"


def type_name(declared: str) -> str:
    """The inverse of `type_string`."""
    for name in _CODES:
        if type_string(name) == declared:
            return name
    raise ValueError(f"the type {declared} is not supported")


def dtype_name(element_type: Any) -> str:
    """For one of NumPy's types, or ONNX's number for one."""
    name = _ELEMENT_TYPES.get(element_type) if isinstance(element_type, int) else np.dtype(element_type).name
    if name is None or name not in _CODES:
        raise TypeError(f"elements of type {element_type} are not supported")
    return name


def device_name(device_type: str, device_id: int) -> str:
    match device_type.lower():
        case "cpu":
            return "cpu"
        case "cuda" | "gpu":
            return f"cuda:{device_id}"
    raise ValueError(f"expected the device type cpu or cuda, found `{device_type}`")


@functools.cache
def _mover(device: str) -> _native.Session:
    """A value belongs to no session, and so needs one of its own to copy to and from its device."""
    return Session(_native.encode([("x", _CODES["float32"], [])], [], [], ["x"]), device, threads=1)._native


class OrtValue:
    """A row-major tensor at an address on a device. No work on it is pending between calls."""

    def __init__(self, dtype: str, shape: Sequence[int], device: str, address: int, owner: object = None) -> None:
        self._dtype, self._shape = dtype, [operator.index(length) for length in shape]
        self._device, self._address, self._owner = device, operator.index(address), owner
        if min(self._shape, default=0) < 0:
            raise ValueError(f"a tensor cannot have the shape {self._shape}")
        if self._address <= 0 and 0 not in self._shape:
            raise RuntimeError(f"a tensor's address cannot be {address}")

    @classmethod
    def _of(cls, tensor: _native.Tensor) -> "OrtValue":
        device = "cpu" if tensor.gpu() is None else f"cuda:{tensor.gpu()}"
        return cls(tensor.dtype(), tensor.shape(), device, tensor.address(), tensor)

    @classmethod
    def ortvalue_from_numpy(cls, array: Array, /, device_type: str = "cpu", device_id: int = 0) -> "OrtValue":
        """On the CPU it shares a contiguous array's memory."""
        array = np.asarray(array, array.dtype.newbyteorder("="), order="C")
        value = cls(dtype_name(array.dtype), array.shape, "cpu", array.ctypes.data, array)
        return value._to(device_name(device_type, device_id))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, array: Array, /, onnx_element_type: int) -> "OrtValue":
        return cls.ortvalue_from_numpy(array.view(_tensors.named_dtype(dtype_name(onnx_element_type))))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls, shape: Sequence[int], element_type: Any, device_type: str = "cpu", device_id: int = 0
    ) -> "OrtValue":
        zeros = np.zeros(shape, _tensors.named_dtype(dtype_name(element_type)))
        return cls.ortvalue_from_numpy(zeros, device_type, device_id)

    @classmethod
    def from_dlpack(cls, data: Any, /) -> "OrtValue":
        imported = _native.Imported(data.__dlpack__() if hasattr(data, "__dlpack__") else data)
        dtype, shape, strides, device, address = imported.describe()
        if strides is not None and not _tensors.is_row_major(shape, strides):
            raise ValueError(f"a tensor must be contiguous, but has shape {shape} and strides {strides}")
        return cls(dtype, shape, device, address, imported)

    def numpy(self) -> Array:
        """On the CPU it shares the value's memory."""
        value = self._to("cpu")
        if isinstance(value._owner, np.ndarray):
            return value._owner.view()
        return _tensors.view(value, value._address, self._dtype, self._shape)

    def update_inplace(self, data: "Array | OrtValue") -> None:
        source = data if isinstance(data, OrtValue) else OrtValue.ortvalue_from_numpy(data)
        if (source._dtype, source.tensor_size_in_bytes()) != (self._dtype, self.tensor_size_in_bytes()):
            raise RuntimeError(f"{self!r} cannot be updated from {source!r}")
        if self._device == "cpu":
            self.numpy()[...] = source.numpy().reshape(self._shape)
        elif source._address != self._address:
            mover = _mover(self._device)
            mover.store(source._borrow(mover), self._device, self._address, _native.DEFAULT_STREAM)

    def shape(self) -> list[int]:
        return list(self._shape)

    def data_type(self) -> str:
        return type_string(self._dtype)

    def element_type(self) -> int:
        return _CODES[self._dtype]

    def tensor_size_in_bytes(self) -> int:
        return math.prod(self._shape) * _tensors.named_dtype(self._dtype).itemsize

    def data_ptr(self) -> int:
        return self._address

    def device_name(self) -> str:
        return self._device.partition(":")[0]

    def has_value(self) -> bool:
        return True

    def is_tensor(self) -> bool:
        return True

    def is_sparse_tensor(self) -> bool:
        return False

    def is_tensor_sequence(self) -> bool:
        return False

    def _borrow(self, session: _native.Session, stream: int = _native.DEFAULT_STREAM) -> _native.Tensor:
        """What it holds now. A small or misaligned tensor is copied, so this must be called for each use."""
        if self._device not in ("cpu", session.device()):
            return self._borrow(_mover(self._device)).to_host()
        return session.borrow((self._dtype, self._shape), self._device, self._address, stream, self)

    def _to(self, device: str) -> "OrtValue":
        if device == self._device:
            return self
        if self._device != "cpu":
            return self._of(self._borrow(_mover(self._device)).to_host())._to(device)
        mover = _mover(device)
        copy = mover.copy(self._borrow(mover))
        mover.wait()
        return self._of(copy)

    def _shared(self) -> Any:
        return self.numpy() if self._device == "cpu" else DeviceTensor(self._borrow(_mover(self._device)))

    def __array__(self, dtype: np.dtype[Any] | None = None, copy: bool | None = None) -> Array:
        return np.array(self.numpy(), dtype) if copy else np.asarray(self.numpy(), dtype)

    def __dlpack__(self, **options: Any) -> object:
        return self._shared().__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._shared().__dlpack_device__()

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("an OrtValue cannot be pickled or copied; use its `numpy()`")

    def __repr__(self) -> str:
        return f"OrtValue({self.data_type()}, shape={self._shape}, device={self._device!r})"

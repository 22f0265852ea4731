"""Inputs and outputs that are bound to memory ahead of a run."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from .._tensors import Array
from ._options import RunOptions
from ._values import OrtValue, device_name, dtype_name

if TYPE_CHECKING:
    from ._session import InferenceSession


class IOBinding:
    """Inputs are read where they lie. An output that is bound to given memory is computed aside, and copied there."""

    def __init__(self, session: "InferenceSession") -> None:
        self._session = session
        self._inputs: dict[str, OrtValue] = {}
        # For each output, its memory, or the device on which each run allocates it.
        self._targets: dict[str, OrtValue | str] = {}
        self._results: dict[str, OrtValue] = {}

    def bind_cpu_input(self, name: str, arr_on_cpu: Array) -> None:
        self.bind_ortvalue_input(name, OrtValue.ortvalue_from_numpy(arr_on_cpu))

    def bind_input(
        self, name: str, device_type: str, device_id: int, element_type: Any, shape: Sequence[int], buffer_ptr: int
    ) -> None:
        device = device_name(device_type, device_id)
        self.bind_ortvalue_input(name, OrtValue(dtype_name(element_type), shape, device, buffer_ptr))

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        if name not in self._session._declared:
            raise RuntimeError(f"the model has no input `{name}`")
        self._inputs[name] = _checked(ortvalue)

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        device = device_name(device_type, device_id)
        if buffer_ptr is None:
            self._targets[name] = device
            self._results.pop(name, None)
        elif element_type is None or shape is None:
            raise ValueError("memory for an output needs its `element_type` and `shape`")
        else:
            self.bind_ortvalue_output(name, OrtValue(dtype_name(element_type), shape, device, buffer_ptr))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._targets[name] = self._results[name] = _checked(ortvalue)

    def get_outputs(self) -> list[OrtValue]:
        """In the order in which they were first bound."""
        if absent := [name for name in self._targets if name not in self._results]:
            raise RuntimeError(f"output `{absent[0]}` has no value until the session has run")
        return [self._results[name] for name in self._targets]

    def copy_outputs_to_cpu(self) -> list[Array]:
        return [x.numpy().copy() if x.device_name() == "cpu" else x.numpy() for x in self.get_outputs()]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._targets.clear()
        self._results.clear()

    def synchronize_inputs(self) -> None:
        """Has nothing to wait for, since a run follows the work on its inputs."""

    def synchronize_outputs(self) -> None:
        """Has nothing to wait for, since a run has ended when it returns."""

    def _run(self, options: RunOptions | None) -> None:
        if not self._targets:
            raise RuntimeError("at least one output must be bound")
        devices = [x if isinstance(x, str) else x._device for x in self._targets.values()]
        try:
            tensors = self._session._run(list(self._targets), self._inputs, options, devices != ["cpu"] * len(devices))
        except ValueError as error:
            raise RuntimeError(str(error)) from None
        results = dict(zip(self._targets, map(OrtValue._of, tensors), strict=True))
        for name, target in self._targets.items():
            result = results[name]
            if isinstance(target, OrtValue) and (target._dtype, target._shape) != (result._dtype, result._shape):
                raise RuntimeError(f"output `{name}` is {result!r}, but is bound to {target!r}")
        for name, target in self._targets.items():
            if isinstance(target, OrtValue):
                target.update_inplace(results[name])
            else:
                # A session on the CPU has no other device to allocate on.
                self._results[name] = results[name]._to("cpu" if results[name]._device == "cpu" else target)


def _checked(value: object) -> OrtValue:
    if not isinstance(value, OrtValue):
        raise TypeError(f"expected an OrtValue, not {type(value).__name__}")
    return value

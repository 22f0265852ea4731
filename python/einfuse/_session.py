"""A model on a device."""

import functools
import json
import os
from collections.abc import Mapping
from typing import Any, Literal

from . import _native, _tensors
from ._state import State

_LONGEST_PATH = 4096


class Session:
    """An `.onnx` or `.ein` model on a device, ready to run at whatever shapes come.

    Threads can share a session, and a run releases the GIL. A pickle holds the model's path and the options, so
    the process that loads it must be able to read the same path.

    Args:
        path: The model's file, `hf:OWNER/NAME[/FILE]`, or the bytes of an ONNX model that holds its own weights.
        device: `auto`, `cpu`, `cuda` or `cuda:N`. Only `auto` falls back to the CPU.
        precision: The operand type of matrix products. The default is the model's own.
        threads: How many threads a run on the CPU uses. The default is one for each core.
        dims: Sizes of named dimensions that the inputs do not decide, or in place of the model's own.
    """

    def __init__(
        self,
        path: str | os.PathLike[str] | bytes,
        device: str = "auto",
        *,
        precision: Literal["f32", "tf32", "f16", "bf16"] | None = None,
        threads: int | None = None,
        dims: Mapping[str, int] | None = None,
    ) -> None:
        source = bytes(path) if isinstance(path, bytes | bytearray | memoryview) else os.fsdecode(path)
        if isinstance(source, str) and len(source) > _LONGEST_PATH:
            raise ValueError(f"expected a model's path, but got {len(source)} characters that start {source[:40]!r}")
        dims = dict(dims or {})
        for name, size in [("threads", threads or 0), *dims.items()]:
            if size < 0:
                raise ValueError(f"`{name}` cannot be {size}")
        self._native = _native.Session(source, str(device), precision, threads or 0, list(dims.items()))
        self._source = source if isinstance(source, bytes) or source.startswith("hf:") else os.path.abspath(source)
        self._options: dict[str, Any] = dict(device=device, precision=precision, threads=threads, dims=dims)
        self._latest: _native.RunRecord | None = None

    @property
    def device(self) -> str:
        """Where it runs: `cpu` or `cuda:N`."""
        return self._native.device()

    def run(self, inputs: Mapping[str, Any], *, state: State | None = None, wait: bool = True) -> dict[str, Any]:
        """Runs the model on a NumPy array or DLPack tensor for each input.

        The outputs are NumPy arrays. If any input is on the GPU, they stay there too, each a `DeviceTensor`.

        A `state` supplies the inputs that it carries, and takes their outputs, which are then not returned.

        With `wait=False`, a run on a GPU returns once its work is queued, and its outputs stay there. Whatever uses
        them is ordered behind that work. An index out of range is then the error of a later run, read or `wait`.
        """
        if not isinstance(state, State | None):
            raise TypeError(f"`state` must be a State, from `Session.state`, not {type(state).__name__}")
        borrowed = self._borrow(inputs)
        on_device = any(given.is_on_device for given in borrowed.values())
        tensors = [(name, given.tensor) for name, given in borrowed.items()]
        outputs, self._latest = self._native.run(tensors, on_device, bool(wait), state._native if state else None)
        return {name: _tensors.output(tensor) for name, tensor in outputs}

    def state(self, pairs: Mapping[str, str], initial: Mapping[str, Any] | None = None) -> State:
        """A state that keeps outputs on the device, and carries them to the next run's inputs.

        Args:
            pairs: For each input's name, its output's. A `*` stands for the same text in both, as in
                `{"past_key_values.*": "present.*"}`.
            initial: First values for any of those inputs, which are copied. The rest start as zeros, with the lengths
                that the first run's other inputs give their dimensions, or else 0. So a cache starts empty.
        """
        if not isinstance(pairs, Mapping):
            raise TypeError(f"pairs must be a mapping from inputs' names to outputs', not {type(pairs).__name__}")
        borrowed = self._borrow({} if initial is None else initial)
        return State(self._native.state(list(pairs.items()), [(name, x.tensor) for name, x in borrowed.items()]))

    def upload(self, array: Any) -> Any:
        """A copy of an array or DLPack tensor that runs can take as it is: a `DeviceTensor`, or an array on the CPU.

        It does not wait for queued runs.
        """
        given = _tensors.borrow(self._native, array)
        return _tensors.output(self._native.copy(given.tensor))

    def wait(self) -> None:
        """Waits for every run that was queued, and raises the error of any that failed."""
        self._native.wait()

    def prepare(self, inputs: Mapping[str, Any]) -> None:
        """Does ahead of traffic what the first runs on inputs like these would do. On a GPU it builds their graph."""
        borrowed = self._borrow(inputs)
        self._native.prepare([(name, given.tensor) for name, given in borrowed.items()])

    def plan(self, inputs: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """The plan, as parsed from `einfuse plan --format json`, with the launches that this session makes.

        It is for these inputs, or else for the latest run. Before any run, an open dimension is taken as 1.
        """
        return json.loads(self._plan(inputs).json())

    def explain(self, inputs: Mapping[str, Any] | None = None) -> str:
        """For each candidate region of that plan, what it became and by which rules, or why it did not."""
        return self._plan(inputs).explain()

    def kernels(self, inputs: Mapping[str, Any] | None = None, *, format: Literal["cuda", "ptx"] = "cuda") -> str:
        """The kernels that are generated for that plan, with their registers and spills. The CPU has none."""
        return self._plan(inputs).listing().kernels(format)

    def _plan(self, inputs: Mapping[str, Any] | None) -> _native.Plan:
        if inputs is None and self._latest is not None:
            return self._latest.plan()
        borrowed = self._borrow(inputs or {})
        return self._native.plan([(name, given.tensor) for name, given in borrowed.items()])

    def _borrow(self, inputs: Mapping[str, Any]) -> dict[str, _tensors.Borrowed]:
        if not isinstance(inputs, Mapping):
            raise TypeError(f"inputs must be a mapping from names to tensors, not {type(inputs).__name__}")
        borrowed = {}
        for name, value in inputs.items():
            try:
                borrowed[name] = _tensors.borrow(self._native, value)
            except TypeError as error:
                raise TypeError(f"input `{name}`: {error}") from None
            except (ValueError, BufferError) as error:
                raise ValueError(f"input `{name}`: {error}") from None
        return borrowed

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(type(self), **self._options), (self._source,)

    def __repr__(self) -> str:
        source = f"<{len(self._source)} bytes>" if isinstance(self._source, bytes) else repr(self._source)
        return f"Session({source}, device={self.device!r})"

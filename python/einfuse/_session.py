"""A model on a device."""

import functools
import operator
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from . import _native, _tensors
from ._state import State

_LONGEST_PATH = 4096

Inputs: TypeAlias = Mapping[str, Any]
Shapes: TypeAlias = Mapping[str, Sequence[int]]
Dims: TypeAlias = Mapping[str, int]


class Port(NamedTuple):
    """An input or an output. Each length is a number, or text in terms of named dimensions.

    For an output, `None` stands for whatever the model does not declare and only the inputs' sizes can tell.
    """

    name: str
    dtype: np.dtype[Any] | None
    shape: tuple[int | str | None, ...] | None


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
        outputs: The only outputs to compute, which may be any tensors of an ONNX model. The rest of that may use
            operators that einfuse lacks.
        max_plans: How many plans are kept. The default is 8.
        cudnn: The steps that are offered to cuDNN on a GPU. The default is `conv`.
        tune: Whether `prepare` tunes first.
        deterministic: Whether every run on a GPU gives the same bits, as every run on the CPU does.
        seed: Where the random numbers of dropout and the generators start.
    """

    def __init__(
        self,
        path: str | os.PathLike[str] | bytes,
        device: str = "auto",
        *,
        precision: Literal["f32", "tf32", "f16", "bf16"] | None = None,
        threads: int | None = None,
        dims: Dims | None = None,
        outputs: Iterable[str] | None = None,
        max_plans: int | None = None,
        cudnn: Literal["off", "conv", "all"] | None = None,
        tune: bool = False,
        deterministic: bool = False,
        seed: int = 0,
    ) -> None:
        source = bytes(path) if isinstance(path, bytes | bytearray | memoryview) else os.fsdecode(path)
        if isinstance(source, str) and len(source) > _LONGEST_PATH:
            raise ValueError(f"expected a model's path, but got {len(source)} characters that start {source[:40]!r}")
        self._source = source if isinstance(source, bytes) or source.startswith("hf:") else os.path.abspath(source)
        self._options: dict[str, Any] = dict(
            device=str(device),
            precision=precision,
            threads=None if threads is None else _count("threads", threads),
            dims=dict(_sizes(dims)),
            outputs=None if outputs is None else _names(outputs),
            max_plans=None if max_plans is None else _count("max_plans", max_plans),
            cudnn=cudnn,
            tune=bool(tune),
            deterministic=bool(deterministic),
            seed=_count("seed", seed),
        )
        self._model = self._load(source)
        self._native = _native.Session(self._model, self._options | {"dims": self._fixed_dims})
        self._latest: _native.RunRecord | None = None

    def _load(self, source: str | bytes) -> _native.Model:
        return _native.Model(source, self._options["outputs"])

    @property
    def _fixed_dims(self) -> list[tuple[str, int]]:
        return list(self._options["dims"].items())

    @functools.cached_property
    def inputs(self) -> tuple[Port, ...]:
        """The inputs, in the model's order. An axis that it leaves open and unnamed has a name made for it."""
        return _ports(self._model.inputs(self._fixed_dims))

    @functools.cached_property
    def outputs(self) -> tuple[Port, ...]:
        """The outputs, in the order that a run gives them. `plan` has their exact shapes for given inputs."""
        return _ports(self._model.outputs(self._fixed_dims))

    @property
    def dims(self) -> dict[str, int | None]:
        """The named dimensions, each with its size if the model or the session sets one."""
        return dict(self._model.dims()) | self._options["dims"]

    @property
    def metadata(self) -> dict[str, str]:
        """An ONNX model's own properties, such as its labels."""
        return self._model.header()["properties"]

    @property
    def device(self) -> str:
        """Where it runs: `cpu` or `cuda:N`."""
        return self._native.device()

    @property
    def device_name(self) -> str:
        """The device in words, such as `NVIDIA H100, sm_90`."""
        return self._native.device_name()

    @property
    def fallback_reason(self) -> str | None:
        """Why `auto` chose the CPU, if it did."""
        return self._native.fallback_reason()

    def counters(self) -> dict[str, int]:
        """What it has done so far: runs, plans made and kept, and on a GPU kernels and graphs."""
        return dict(self._native.counters())

    def select_outputs(self, names: Iterable[str]) -> "Session":
        """A session that computes only these outputs, which may be any tensors of an ONNX model.

        It has plans of its own, and shares this one's options, device and weights.
        """
        names = _names(names)
        session = self._variant(self._model.select_outputs(names))
        session._options = self._options | {"outputs": names}
        return session

    def _variant(self, model: _native.Model) -> "Session":
        session = object.__new__(Session)
        session._source, session._options, session._model = self._source, self._options, model
        session._native, session._latest = self._native.variant(model), None
        return session

    def run(self, inputs: Inputs, *, state: State | None = None, wait: bool = True) -> dict[str, Any]:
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
        carried = state._native if state else None
        outputs, self._latest = self._native.run(_named(borrowed), on_device, bool(wait), carried)
        return {name: _tensors.output(tensor) for name, tensor in outputs}

    def state(self, pairs: Mapping[str, str], initial: Inputs | None = None) -> State:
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
        return State(self._native.state(list(pairs.items()), _named(borrowed)))

    def upload(self, array: Any) -> Any:
        """A copy of an array or DLPack tensor that runs can take as it is: a `DeviceTensor`, or an array on the CPU.

        It does not wait for queued runs.
        """
        given = _tensors.borrow(self._native, array)
        return _tensors.output(self._native.copy(given.tensor))

    def wait(self) -> None:
        """Waits for every run that was queued, and raises the error of any that failed."""
        self._native.wait()

    def prepare(self, inputs: Inputs | None = None, *, shapes: Shapes | None = None, dims: Dims | None = None) -> None:
        """Does ahead of traffic what the first runs at these sizes would do. On a GPU it builds their graph.

        The sizes are any mixture of example inputs, shapes of inputs and named dimensions.
        """
        borrowed = self._borrow({} if inputs is None else inputs)
        self._native.prepare((_named(borrowed), _shapes(shapes), _sizes(dims)))

    def tune(self, inputs: Inputs | None = None, *, shapes: Shapes | None = None, dims: Dims | None = None) -> None:
        """Times the ways to run each step at these sizes on the GPU, and keeps the fastest that is right.

        The choices go to the cache on disk, where later sessions find them. The CPU has nothing to tune.
        """
        borrowed = self._borrow({} if inputs is None else inputs)
        self._native.tune((_named(borrowed), _shapes(shapes), _sizes(dims)))

    def profile(self, inputs: Inputs) -> dict[str, Any]:
        """Runs the model a step at a time. Gives `upload_ms`, `download_ms`, and the plan's `steps` with their `ms`."""
        borrowed = self._borrow(inputs)
        times, upload, download = self._native.profile(_named(borrowed))
        steps = [step | {"ms": time * 1e3} for step, time in zip(self.plan(inputs)["steps"], times, strict=True)]
        return {"upload_ms": upload * 1e3, "download_ms": download * 1e3, "steps": steps}

    def plan(
        self, inputs: Inputs | None = None, *, shapes: Shapes | None = None, dims: Dims | None = None
    ) -> dict[str, Any]:
        """The plan, as parsed from `einfuse plan --format json`, with the launches that this session makes.

        It is for these sizes, or else for the latest run. Before any run, an open dimension is taken as 1.
        """
        # NumPy does not import it, and most programs never get here.
        import json

        return json.loads(self._plan(inputs, shapes, dims).json())

    def explain(self, inputs: Inputs | None = None, *, shapes: Shapes | None = None, dims: Dims | None = None) -> str:
        """For each candidate region of that plan, what it became and by which rules, or why it did not."""
        return self._plan(inputs, shapes, dims).explain()

    def kernels(
        self,
        inputs: Inputs | None = None,
        *,
        shapes: Shapes | None = None,
        dims: Dims | None = None,
        format: Literal["cuda", "ptx"] = "cuda",
    ) -> str:
        """The kernels that are generated for that plan, with their registers and spills. The CPU has none."""
        return self._plan(inputs, shapes, dims).listing().kernels(format)

    def _plan(self, inputs: Inputs | None, shapes: Shapes | None, dims: Dims | None) -> _native.Plan:
        if inputs is None and shapes is None and dims is None and self._latest is not None:
            return self._latest.plan()
        borrowed = self._borrow(inputs or {})
        return self._native.plan((_named(borrowed), _shapes(shapes), _sizes(dims)))

    def _borrow(self, inputs: Inputs) -> dict[str, _tensors.Borrowed]:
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


def _named(borrowed: Mapping[str, _tensors.Borrowed]) -> list[tuple[str, _native.Tensor]]:
    return [(name, given.tensor) for name, given in borrowed.items()]


def _ports(declared: "Iterable[_native._Declared]") -> tuple[Port, ...]:
    return tuple(
        Port(name, None if dtype is None else _tensors.named_dtype(dtype), None if shape is None else tuple(shape))
        for name, dtype, shape in declared
    )


def _names(names: Iterable[str]) -> list[str]:
    if isinstance(names, str):
        raise TypeError(f"outputs must be a list of names, such as [{names!r}]")
    return list(names)


def _count(name: str, value: Any) -> int:
    if not hasattr(value, "__index__"):
        raise TypeError(f"`{name}` must be an integer, not {type(value).__name__}")
    if not 0 <= (count := operator.index(value)) < 2**64:
        raise ValueError(f"`{name}` cannot be {count}")
    return count


def _sizes(dims: Dims | None) -> list[tuple[str, int]]:
    return [(name, _count(name, size)) for name, size in dict(dims or {}).items()]


def _shapes(shapes: Shapes | None) -> list[tuple[str, list[int]]]:
    return [
        (name, [_count(f"{name}.shape[{axis}]", length) for axis, length in enumerate(shape)])
        for name, shape in dict(shapes or {}).items()
    ]

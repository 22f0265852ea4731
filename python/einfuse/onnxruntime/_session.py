"""`InferenceSession`, and what it says about its model."""

import functools
import json
import os
import shutil
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from .. import _native, _tensors
from .._session import Session
from .._tensors import Array
from . import _errors, _providers
from ._binding import IOBinding
from ._options import EXTERNAL_DATA_FOLDER, NO_CPU_FALLBACK, RunOptions, SessionOptions, refuse
from ._providers import CUDA, ProviderOptions, Providers
from ._values import OrtValue, type_string

# Each choice of outputs has plans of its own. Beyond so many, a run computes all the outputs.
_MOST_SELECTIONS = 8
_NO_VERSION = 2**63 - 1

# Inputs that are declared anew, each with its name, type and shape.
_Redeclared: TypeAlias = tuple[tuple[str, str, tuple[int | str, ...]], ...]

_seed = 0


def set_seed(seed: int) -> None:
    """Sets where the random numbers of later sessions start."""
    global _seed
    _seed = seed % 2**64


@dataclass(frozen=True)
class NodeArg:
    name: str
    type: str
    shape: list[int | str | None]


@dataclass
class ModelMetadata:
    producer_name: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]


class _Loaded(Session):
    """A session for a model that has been read already."""

    def __init__(self, model: _native.Model, device: str, **options: Any) -> None:
        self._model = model
        super().__init__(b"", device, **options)

    def _load(self, source: str | bytes) -> _native.Model:
        return self._model


class InferenceSession:
    """An ONNX model, from a file of any name or from bytes, on the first of `providers` that is available."""

    def __init__(
        self,
        path_or_bytes: str | os.PathLike[str] | bytes,
        sess_options: SessionOptions | None = None,
        providers: Providers = None,
        provider_options: ProviderOptions = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(path_or_bytes, str | os.PathLike | bytes):
            raise TypeError(f"Unable to load from type '{type(path_or_bytes)}'")
        if not isinstance(sess_options, SessionOptions | None):
            raise TypeError(f"`sess_options` must be a SessionOptions, not {type(sess_options).__name__}")
        if kwargs.get("read_config_from_model"):
            refuse("`read_config_from_model`")
        self._given_options = sess_options or SessionOptions()
        # Later changes to the caller's options are for later sessions.
        self._options = options = SessionOptions()
        vars(options).update(vars(self._given_options))
        self._started = time.time_ns()
        self._events: list[dict[str, Any]] | None = [] if options.enable_profiling else None

        source = path_or_bytes if isinstance(path_or_bytes, bytes) else os.fsdecode(path_or_bytes)
        self._model_path = source if isinstance(source, str) else None
        self._model = _read(source, options._entries.get(EXTERNAL_DATA_FOLDER))
        self._header = header = self._model.header()
        self._declared = {each[0]: each for each in header["inputs"] + header["overridable"]}
        self._required = {name for name, _, _ in header["inputs"]}
        self._output_names = dict.fromkeys(name for name, _, _ in header["outputs"])
        self._dims = {name: options._dims[name] for name, _ in self._model.dims() if name in options._dims}
        self._open(providers, provider_options)
        if options.optimized_model_filepath:
            _save(source, Path(options.optimized_model_filepath))
        self._record("session_initialization", self._started)

    def _open(self, providers: Providers, provider_options: ProviderOptions) -> None:
        chosen, options = _providers.choose(providers, provider_options), self._options
        first, settings = next(iter(chosen.items()))
        if first != CUDA and options._entries.get(NO_CPU_FALLBACK) == "1":
            raise _errors.Fail(f"the model would run on the CPU, which {NO_CPU_FALLBACK} forbids")
        try:
            session = _Loaded(
                self._model,
                f"cuda:{settings.get('device_id', 0)}" if first == CUDA else "cpu",
                threads=max(options.intra_op_num_threads, 0),
                dims=self._dims,
                deterministic=options.use_deterministic_compute,
                seed=_seed,
            )
        except RuntimeError as error:
            raise _errors.EPFail(str(error)) from None
        # Libraries read these two names, as they do `_model_path`.
        self._providers = list(chosen)
        self._provider_options = {
            name: ({"device_id": "0"} if name == CUDA else {}) | given for name, given in chosen.items()
        }
        self._session = session
        self._stream = int(settings.get("user_compute_stream", 0)) or _native.DEFAULT_STREAM
        self._variants: dict[tuple[frozenset[str] | None, _Redeclared], _native.Session] = {(None, ()): session._native}

    def get_inputs(self) -> list[NodeArg]:
        return self._node_args(self._header["inputs"])

    def get_outputs(self) -> list[NodeArg]:
        return self._node_args(self._outputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        return self._node_args(self._header["overridable"])

    def get_modelmeta(self) -> ModelMetadata:
        header = self._header
        return ModelMetadata(
            header["producer_name"],
            header["graph_name"],
            header["graph_description"],
            header["domain"],
            header["description"],
            _NO_VERSION if header["version"] is None else header["version"],
            dict(header["properties"]),
        )

    def get_session_options(self) -> SessionOptions:
        return self._given_options

    def get_providers(self) -> list[str]:
        return list(self._providers)

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {name: dict(options) for name, options in self._provider_options.items()}

    def set_providers(self, providers: Providers = None, provider_options: ProviderOptions = None) -> None:
        self._open(providers, provider_options)

    def enable_fallback(self) -> None:
        """Has no effect: a run that fails on its device is an error."""

    def disable_fallback(self) -> None:
        """Has no effect: a run that fails on its device is an error."""

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: RunOptions | None = None
    ) -> list[Any]:
        """The named outputs as NumPy arrays, or with no names all of them."""
        return [_tensors.output(tensor) for tensor in self._run(output_names, input_feed, run_options)]

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        return [OrtValue._of(tensor) for tensor in self._run(output_names, input_dict_ort_values, run_options)]

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Array], Any, str], object],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Runs on another thread, which then calls `callback(outputs, user_data, error)`. The error is text."""
        feed = dict(input_feed)
        self._check_complete(feed)

        def work() -> None:
            try:
                outputs, message = self.run(output_names, feed, run_options), ""
            except Exception as error:
                outputs, message = [], str(error) or type(error).__name__
            callback(outputs, user_data, message)

        threading.Thread(target=work).start()

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: RunOptions | None = None) -> None:
        if iobinding._session is not self:
            raise ValueError("an IOBinding must be used with the session that made it")
        iobinding._run(run_options)

    def get_profiling_start_time_ns(self) -> int:
        return self._started

    def end_profiling(self) -> str:
        """Writes the times of the runs so far as a Chrome trace, and gives its path, or "" if profiling is off."""
        events, self._events = self._events, None
        if events is None:
            return ""
        path = f"{self._options.profile_file_prefix}_{time.strftime('%Y-%m-%d_%H-%M-%S')}_{self._started}.json"
        Path(path).write_text(json.dumps(events))
        return path

    def _record(self, name: str, start: int) -> None:
        if (events := self._events) is not None:
            times = {"ts": (start - self._started) // 1000, "dur": (time.time_ns() - start) // 1000}
            place = {"pid": os.getpid(), "tid": threading.get_native_id()}
            events.append({"cat": "Session", "name": name, "ph": "X", "args": {}, **times, **place})

    @functools.cached_property
    def _outputs(self) -> "list[_native._Declared]":
        """A length that the file does not name keeps no name that einfuse made, and no formula."""
        if any(shape is None for _, _, shape in self._header["inputs"]):
            return self._header["outputs"]
        declared = self._header["inputs"] + self._header["outputs"]
        names = {length for _, _, shape in declared for length in shape or ()}
        return [
            (name, dtype, [length if isinstance(length, int) or length in names else None for length in shape or ()])
            for name, dtype, shape in self._model.outputs(list(self._dims.items()))
        ]

    def _node_args(self, declared: "Iterable[_native._Declared]") -> list[NodeArg]:
        sizes: Mapping[Any, int] = self._options._dims
        return [
            NodeArg(name, type_string(dtype), [sizes.get(length, length) for length in shape or ()])
            for name, dtype, shape in declared
        ]

    def _check_complete(self, feed: Mapping[str, Any]) -> None:
        if not self._required <= feed.keys():
            missing = [name for name, _, _ in self._header["inputs"] if name not in feed]
            raise ValueError(f"Required inputs ({missing}) are missing from input feed ({list(feed)}).")

    def _run(
        self, names: Sequence[str] | None, feed: Mapping[str, Any], options: RunOptions | None, on_device: bool = False
    ) -> list[_native.Tensor]:
        start, stop = time.time_ns(), options._stop if options else None
        if isinstance(names, str):
            raise TypeError(f"`output_names` must be a list of names, such as [{names!r}]")
        self._check_complete(feed)
        names = list(names or self._output_names)
        for name in names:
            if name not in self._output_names:
                raise _errors.InvalidArgument(f"Invalid output name: {name}; the model has {list(self._output_names)}")
        # This keeps the inputs' memory alive until the run has ended.
        given = {name: self._borrow(name, value) for name, value in feed.items()}
        inputs = [(name, borrowed.tensor) for name, borrowed in given.items()]
        redeclared = self._redeclared(inputs)
        try:
            if stop and stop.is_set():
                raise RuntimeError
            outputs = dict(self._variant(names, redeclared).run(inputs, on_device, True, None, stop)[0])
        except NotImplementedError as error:
            raise _errors.NotImplemented(str(error)) from None
        except IndexError as error:
            raise _errors.InvalidArgument(str(error)) from None
        except (RuntimeError, ValueError) as error:
            raise _errors.Fail("the terminate flag is set" if stop and stop.is_set() else str(error)) from None
        self._record("model_run", start)
        return [outputs[name] for name in names]

    def _borrow(self, name: str, value: Any) -> _tensors.Borrowed:
        if name not in self._declared:
            raise _errors.InvalidArgument(f"Invalid input name: {name}; the model has {list(self._declared)}")
        dtype, native = self._declared[name][1], self._session._native
        try:
            if isinstance(value, OrtValue):
                borrowed = _tensors.Borrowed(value._borrow(native, self._stream), value, value._device != "cpu")
            elif dtype and isinstance(value, list | tuple | int | float):
                borrowed = _tensors.borrow(native, np.array(value, _tensors.named_dtype(dtype)))
            else:
                borrowed = _tensors.borrow(native, value)
        except (TypeError, ValueError, BufferError, OverflowError) as error:
            raise _errors.InvalidArgument(f"input `{name}`: {error}") from None
        if (found := borrowed.tensor.dtype()) != dtype:
            types = f"Actual: ({type_string(found)}), expected: ({type_string(dtype)})"
            raise _errors.InvalidArgument(f"Unexpected input data type for `{name}`. {types}")
        return borrowed

    def _redeclared(self, inputs: Sequence[tuple[str, _native.Tensor]]) -> _Redeclared:
        """Checks the shapes as onnxruntime does, and lists the inputs for which that is laxer than the file.

        It lets axes of one name differ, a scalar or an input of no declared rank have any shape, and a weight that is
        listed as an input be given.
        """
        sizes: dict[int | str | None, int] = {}
        unequal, loose = set(), set()
        for name, tensor in inputs:
            declared, shape = self._declared[name][2] or [], tensor.shape()
            if name not in self._required or (shape and not declared):
                loose.add(name)
            if declared and len(declared) != len(shape):
                raise _errors.InvalidArgument(f"Invalid rank for input `{name}`: it is {shape}, not {declared}")
            for length, size in zip(declared, shape, strict=False):
                wanted = self._dims.get(length, size) if isinstance(length, str) else length
                if wanted not in (size, None):
                    [port] = self._node_args([self._declared[name]])
                    raise _errors.InvalidArgument(
                        f"Got invalid dimensions for input `{name}`: {shape}, not {port.shape}"
                    )
                if isinstance(length, str) and sizes.setdefault(length, size) != size:
                    unequal.add(length)
        if not (unequal or loose):
            return ()
        redeclared = []
        for name, tensor in sorted(inputs, key=lambda each: each[0]):
            lengths = self._declared[name][2] or [None] * len(tensor.shape())
            if name in loose or not unequal.isdisjoint(lengths):
                own = (f"{name}[{axis}]" if x is None or x in unequal else x for axis, x in enumerate(lengths))
                redeclared.append((name, tensor.dtype(), tuple(own)))
        return tuple(redeclared)

    def _variant(self, names: Sequence[str], redeclared: _Redeclared) -> _native.Session:
        """The session that takes these inputs, and computes at least these outputs."""
        variants, selection = self._variants, frozenset(names)
        key: tuple[frozenset[str] | None, _Redeclared] = (selection, redeclared)
        if len(selection) == len(self._output_names) or (key not in variants and len(variants) > _MOST_SELECTIONS):
            key = (None, redeclared)
        if key not in variants:
            model = self._model.with_inputs(redeclared) if redeclared else self._model
            model = model.select_outputs(names) if key[0] else model
            variants.setdefault(key, self._session._native.variant(model))
        return variants[key]


def _read(source: str | bytes, folder: str | None) -> _native.Model:
    try:
        if folder and isinstance(source, str):
            source = Path(source).read_bytes()
        return _native.Model.onnx(source, folder)
    except FileNotFoundError as error:
        raise _errors.NoSuchFile(str(error)) from None
    except NotImplementedError as error:
        raise _errors.NotImplemented(str(error)) from None
    except ValueError as error:
        kind = _errors.InvalidProtobuf if "this is not an ONNX model" in str(error) else _errors.InvalidGraph
        raise kind(str(error)) from None


def _save(source: str | bytes, target: Path) -> None:
    """Programs load that file next time. einfuse optimises as it plans, so the model itself serves."""
    if isinstance(source, bytes):
        target.write_bytes(source)
    elif _native.Model.external_files(source) and not target.parent.samefile(Path(source).parent):
        raise _errors.NotImplemented("for a model with external data, `optimized_model_filepath` must be in its folder")
    elif not (target.exists() and target.samefile(source)):
        shutil.copyfile(source, target)

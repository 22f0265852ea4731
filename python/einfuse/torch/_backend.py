"""The back end that `torch.compile` finds by its entry point."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx

from . import _flex, _nodes, _reports
from ._partition import CompiledGraph

# Whether each of `torch.compile`'s modes tunes. Every mode replays launches that repeat as a CUDA graph.
_MODES = {"default": False, "reduce-overhead": False, "max-autotune": True, "max-autotune-no-cudagraphs": True}


class Backend:
    __name__ = "einfuse"

    def __init__(self) -> None:
        self._warned: set[str] = set()

    def __call__(
        self,
        module: fx.GraphModule,
        examples: Sequence[Any],
        *,
        mode: str | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> Callable[..., Any]:
        options = dict(options or {})
        is_strict = options.pop("strict", False)
        if options:
            raise ValueError(f"einfuse's only option is `strict`, but it was given {options}")
        if (tunes := _MODES.get(mode or "default")) is None:
            raise ValueError(f"einfuse's modes are {', '.join(_MODES)}, but it was given {mode!r}")

        def fall_back(what: str, reason: str) -> None:
            if is_strict:
                raise NotImplementedError(f"einfuse cannot compile {what}, because {reason}")
            if what not in self._warned:
                self._warned.add(what)
                _reports.add_fallback(what, reason)
                warnings.warn(f"{what} stays in PyTorch, because {reason}", stacklevel=1)

        _reports.add_graph_breaks()
        _nodes.inline_regions(module)
        _flex.spell_out(module)
        if _nodes.uses_transform(module):
            fall_back("a graph under `torch.func` or forward-mode differentiation", "einfuse lacks those transforms")
            return module.forward
        if _nodes.reshapes_input(module.graph, examples):
            fall_back("a whole graph", "it changes the shape of an input")
            return module.forward
        return CompiledGraph(module, fall_back, tunes).run

    def reset(self) -> None:
        """Called by `torch.compiler.reset`."""
        self._warned.clear()


backend = Backend()

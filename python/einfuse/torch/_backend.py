"""The back end that `torch.compile` finds by its entry point."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx

from . import _nodes, _reports
from ._partition import CompiledGraph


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
        if mode or options:
            raise ValueError(f"einfuse has no modes, and its only option is `strict`, but was given {mode or options}")

        def fall_back(what: str, reason: str) -> None:
            if is_strict:
                raise NotImplementedError(f"einfuse cannot compile {what}, because {reason}")
            if what not in self._warned:
                self._warned.add(what)
                _reports.add_fallback(what, reason)
                warnings.warn(f"{what} stays in PyTorch, because {reason}", stacklevel=1)

        _nodes.inline_regions(module)
        if _nodes.uses_transform(module):
            fall_back("a graph under `torch.func` or forward-mode differentiation", "einfuse lacks those transforms")
            return module.forward
        if _nodes.reshapes_input(module.graph, examples):
            fall_back("a whole graph", "it changes the shape of an input")
            return module.forward
        return CompiledGraph(module, fall_back).run

    def reset(self) -> None:
        """Called by `torch.compiler.reset`."""
        self._warned.clear()


backend = Backend()

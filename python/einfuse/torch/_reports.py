"""What has been compiled in this process."""

import functools
import json
import warnings
from collections.abc import Sequence
from typing import Any, Literal

from .. import _native
from ._breaks import CHECKPOINT, GraphBreaks

_MOST_LISTED = 16

_plans: list[tuple[str, str]] = []
_listings: list[_native.Listing] = []
_reasons: list[str] = []
_breaks = GraphBreaks()


def plans() -> list[dict[str, Any]]:
    """The plans compiled so far, oldest first, each as parsed from `einfuse plan --format json`.

    The added key `pass` is `forward` or `backward`. A backward plan follows its forward one.
    """
    return [_parsed(*plan) for plan in _plans]


@functools.cache
def _parsed(direction: str, text: str) -> dict[str, Any]:
    return {**json.loads(text), "pass": direction}


def kernels(format: Literal["cuda", "ptx"] = "cuda") -> list[str]:
    """For each of `plans()`, its generated kernels with their registers and spills. A plan for the CPU has none."""
    return [listing.kernels(format) for listing in _listings]


def explain() -> str:
    """Why each of the plans so far is as it is, and what was left to PyTorch."""
    add_graph_breaks()
    return "\n".join(_reasons)


class Report:
    """Lists one segment's plans. A job that plans again for ever new sizes would otherwise grow without end."""

    def __init__(self) -> None:
        self._count = 0

    def add_plans(self, passes: Sequence[_native.Pass]) -> None:
        if self._has_room():
            title = f"plan {len(_plans)}" + (f", and {len(_plans) + 1} for its gradients" if passes[1:] else "")
            plans = [each.plan() for each in passes]
            for direction, plan in zip(["forward", "backward"], plans, strict=False):
                _add_plan(direction, plan)
            _reasons.append(f"{title}\n\n{plans[0].explain()}")

    def add_backward(self, pruned: _native.Pass) -> None:
        if self._has_room():
            _reasons.append(f"plan {len(_plans)} is for gradients when some outputs get none\n")
            _add_plan("backward", pruned.plan())

    def _has_room(self) -> bool:
        self._count += 1
        if self._count == _MOST_LISTED + 1:
            _reasons.append(
                f"one graph has been planned more than {_MOST_LISTED} times; its later plans are not listed\n"
            )
        return self._count <= _MOST_LISTED


def _add_plan(direction: str, plan: _native.Plan) -> None:
    _plans.append((direction, plan.json()))
    _listings.append(plan.listing())


def add_fallback(what: str, reason: str) -> None:
    _reasons.append(f"in PyTorch {what}\n  because  {reason}\n")


def add_graph_breaks() -> None:
    """Most breaks only cut a graph. One at a checkpoint loses all that is within it, and so deserves a warning."""
    for what, reason in _breaks.take_new().items():
        if not any(line.startswith(f"in PyTorch {what}\n") for line in _reasons):
            add_fallback(what, reason)
        if what == CHECKPOINT:
            warnings.warn(f"{what} stays in PyTorch, because {reason}", stacklevel=1)

"""What has been compiled in this process."""

import functools
import json
from collections.abc import Sequence
from typing import Any

from .. import _native

_MOST_LISTED = 16

_plans: list[tuple[str, str]] = []
_reasons: list[str] = []


def plans() -> list[dict[str, Any]]:
    """The plans compiled so far, oldest first, each as parsed from `einfuse plan --format json`.

    The added key `pass` is `forward` or `backward`. A backward plan follows its forward one.
    """
    return [_parsed(*plan) for plan in _plans]


@functools.cache
def _parsed(direction: str, text: str) -> dict[str, Any]:
    return {**json.loads(text), "pass": direction}


def explain() -> str:
    """Why each of the plans so far is as it is, and what was left to PyTorch."""
    return "\n".join(_reasons)


class Report:
    """Lists one segment's plans. A job that plans again for ever new sizes would otherwise grow without end."""

    def __init__(self) -> None:
        self._count = 0

    def add_plans(self, passes: Sequence[_native.Pass]) -> None:
        if self._has_room():
            title = f"plan {len(_plans)}" + (f", and {len(_plans) + 1} for its gradients" if passes[1:] else "")
            _plans.extend(zip(["forward", "backward"], [each.json() for each in passes], strict=False))
            _reasons.append(f"{title}\n\n{passes[0].explain()}")

    def add_backward(self, pruned: _native.Pass) -> None:
        if self._has_room():
            _reasons.append(f"plan {len(_plans)} is for gradients when some outputs get none\n")
            _plans.append(("backward", pruned.json()))

    def _has_room(self) -> bool:
        self._count += 1
        if self._count == _MOST_LISTED + 1:
            _reasons.append(
                f"one graph has been planned more than {_MOST_LISTED} times; its later plans are not listed\n"
            )
        return self._count <= _MOST_LISTED


def add_fallback(what: str, reason: str) -> None:
    _reasons.append(f"in PyTorch {what}\n  because  {reason}\n")

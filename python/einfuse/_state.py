"""The tensors that each run of a session hands to the next."""

import operator
from collections.abc import Iterable
from typing import Any, SupportsIndex

from . import _native, _tensors


class State:
    """Tensors that stay on a session's device from run to run, such as a language model's keys and values.

    `Session.state` makes one. A run that fails leaves it as it was. Only one thread at a time may change it.
    """

    def __init__(self, native: _native.State) -> None:
        self._native = native

    @property
    def length(self) -> int:
        """How long its tensors are on the axis that they grow along: for a cache, its tokens."""
        return self._native.length()

    def read(self) -> dict[str, Any]:
        """A copy of each tensor as a NumPy array, under its input's name. One that has no value yet is left out."""
        return {name: _tensors.output(tensor) for name, tensor in self._native.read()}

    def copy(self) -> "State":
        """A state that goes its own way from here, as for another continuation of one prompt."""
        return State(self._native.copy())

    def truncate(self, length: SupportsIndex) -> None:
        """Forgets all but the first `length` entries of the tensors that grow."""
        if (length := operator.index(length)) < 0:
            raise ValueError(f"the state cannot be cut back to {length}")
        self._native.truncate(length)

    def reorder(self, entries: Iterable[SupportsIndex]) -> None:
        """Makes entry `n` of the batch what entry `entries[n]` was. Entries may be repeated or left out."""
        positions = [operator.index(entry) for entry in entries]
        if (least := min(positions, default=0)) < 0:
            raise IndexError(f"the state has no entry {least} in its batch")
        self._native.reorder(positions)

    def __copy__(self) -> "State":
        return self.copy()

    def __deepcopy__(self, memo: object) -> "State":
        return self.copy()

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("a state cannot be pickled; pickle `state.read()`, and give that to `Session.state`")

    def __repr__(self) -> str:
        return f"State({self._native.describe()})"

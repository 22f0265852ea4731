"""What eager code would save for its backward pass, as autograd recorded it on the fakes."""

import functools
from collections.abc import Iterable
from typing import Any

from torch._subclasses import FakeTensor

from ._nodes import has_memory, history, memory_of


def saved_memory(results: Iterable[FakeTensor], stop: Iterable[Any] = ()) -> set[int]:
    """The memory that the results' gradients need, as far back as the nodes `stop`."""
    seen, pending = {None, *stop}, [history(result) for result in results]
    memory: set[int] = set()
    while pending:
        node: Any = pending.pop()
        if node not in seen:
            seen.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
            for slot in (getattr(node, name) for name in _slots(node.__class__)):
                held = (each.data for each in (slot if isinstance(slot, list | tuple) else [slot]) if each is not None)
                memory.update(map(memory_of, filter(has_memory, held)))
    return memory


@functools.cache
def _slots(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]

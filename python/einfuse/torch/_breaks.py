"""Code that Dynamo keeps from the back end, which the graphs that it hands over do not show."""

from collections import Counter

from torch._dynamo import config
from torch._dynamo.utils import counters

CHECKPOINT = "a checkpointed or otherwise nested region"
_SETTING = "skip_fwd_side_effects_in_bwd_under_checkpoint"


class GraphBreaks:
    """Follows Dynamo's count of what it could not trace, which it keeps for all back ends together."""

    def __init__(self) -> None:
        self._seen = _counted()

    def take_new(self) -> dict[str, str]:
        """What has stayed in PyTorch since the last call, and why."""
        before, self._seen = self._seen, _counted()
        return dict(map(_explained, self._seen - before))


def _counted() -> Counter[str]:
    return counters["graph_break"] + counters["unimplemented"]


def _explained(message: str) -> tuple[str, str]:
    title, *details = (line.strip() for line in message.strip().split("\n"))
    # The message does not say which kind of region it was.
    if _SETTING in message and not getattr(config, _SETTING):
        return CHECKPOINT, (
            "it changes a Python object, as some layers of transformers do; if a checkpoint need not repeat that in "
            f"the backward pass, set `torch._dynamo.config.{_SETTING} = True` before the first call"
        )
    reasons = (line.removeprefix("Explanation: ") for line in details if line.startswith("Explanation: "))
    return f"the code at a graph break ({title})", next(reasons, "Dynamo could not trace it")

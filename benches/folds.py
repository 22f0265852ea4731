"""Times layers that fold a product, with their gradients, under torch.compile on the CPU: einfuse beside Inductor.

    pip install . torch
    python benches/folds.py

Each back end has a process of its own, and they take turns. Memory is the process's peak while it runs the layer,
less what it held before and less the gradients. Linux only, because of how that is read.
"""

import argparse
import json
import math
import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from cpu_harness import HERE, Bench, Worker, compared, peak_mib, started, table

LAYERS = ["sigmoid", "retention", "late-interaction", "cross-entropy"]
# One run of the loss takes seconds.
LOSS_ROUNDS = 2


def build(name: str, options: argparse.Namespace) -> tuple[Callable[..., Any], list[Any]]:
    import torch

    tokens = options.tokens

    def sigmoid(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        return torch.sigmoid(q @ k.mT / math.sqrt(q.size(-1)) - math.log(tokens)) @ v

    def retention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        age = torch.arange(tokens)[:, None] - torch.arange(tokens)
        return (q @ k.mT * torch.where(age >= 0, 0.99 ** age.clamp(min=0), 0)) @ v

    def late_interaction(q: torch.Tensor, k: torch.Tensor) -> torch.Tensor:
        return (q @ k.mT).amax(-1).sum(-1)

    def cross_entropy(x: torch.Tensor, head: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.cross_entropy(x @ head.T, labels)

    torch.manual_seed(0)
    if name == "cross-entropy":
        x, head = torch.randn(tokens, options.width), torch.randn(options.words, options.width).mul_(0.02)
        return cross_entropy, [x.requires_grad_(), head.requires_grad_(), torch.randint(options.words, (tokens,))]
    qkv = [torch.randn(1, options.heads, tokens, options.depth, requires_grad=True) for _ in range(3)]
    if name == "late-interaction":
        return late_interaction, qkv[:2]
    return (sigmoid if name == "sigmoid" else retention), qkv


def serve(name: str, backend: str, options: argparse.Namespace) -> None:
    """Answers the harness's commands with the time of one forward and backward pass."""
    import torch

    torch.set_num_threads(options.threads)
    layer, given = build(name, options)
    leaves = [x for x in given if x.requires_grad]
    # Compiling something small loads the back end, whose code is no part of the layer's memory.
    torch.compile(torch.square, backend=backend)(torch.ones(2, requires_grad=True)).sum().backward()
    compiled = torch.compile(layer, backend=backend, fullgraph=True)
    Path("/proc/self/clear_refs").write_text("5")
    print(json.dumps({"python_mib": peak_mib("self") + sum(x.nbytes for x in leaves) / 2**20}), flush=True)
    clock = time.process_time if options.cpu_time else time.perf_counter
    for _ in sys.stdin:
        start = clock()
        y = compiled(*given)
        torch.autograd.grad(y, leaves, torch.ones_like(y))
        print(json.dumps({"ms": 1e3 * (clock() - start)}), flush=True)


def worker(name: str, backend: str) -> AbstractContextManager[Worker]:
    return started(sys.executable, *sys.argv, "--worker", name, backend)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", nargs="+", choices=LAYERS, default=LAYERS)
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--heads", type=int, default=4)
    parser.add_argument("--depth", type=int, default=64, help="of each head")
    parser.add_argument("--words", type=int, default=32000)
    parser.add_argument("--width", type=int, default=512, help="of the model whose loss is taken")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5, help="turns that each back end takes")
    parser.add_argument("--cpu-time", action="store_true", help="count CPU time, as suits one thread on a busy machine")
    parser.add_argument("--worker", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        name, backend = options.worker
        serve(name, backend, options)
        return

    rows = []
    for name in options.layers:
        is_loss = name == "cross-entropy"
        bench = Bench(HERE, options.threads, min(options.rounds, LOSS_ROUNDS) if is_loss else options.rounds, HERE)
        with worker(name, "einfuse") as ours, worker(name, "inductor") as theirs:
            ms, their_ms = bench.alternate((ours, HERE), (theirs, HERE))
            memory = [f"{each.mib:.0f}" for each in (ours, theirs)]
        rows.append([name, *compared(ms, their_ms, 0), *memory])
    table(["forward and backward", "einfuse ms", "Inductor ms", "ratio", "einfuse MiB", "Inductor MiB"], rows)


if __name__ == "__main__":
    main()

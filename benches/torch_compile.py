"""Times torch.compile's first call and its warm calls on the CPU, with einfuse, Inductor and eager code.

    pip install . torch transformers
    python benches/torch_compile.py
    python benches/torch_compile.py --overhead

Each figure comes from a new process. The models are full-sized, with random weights. A first call includes all
that the process has not yet done for its back end: imports, tracing, compiling and the run itself. Inductor starts
with an empty cache, as on a new machine or after any change to the model; `--cached` adds its time with a full one.

`--overhead` instead times warm calls of a tiny graph, in one thread's CPU time, and takes the least of many rounds.
"""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import types
from typing import Any

MODELS = ["bert", "gpt2", "resnet18"]
MODES = ["inference", "training"]


def build(name: str, batch: int, tokens: int) -> tuple[Any, Any]:
    import torch
    import transformers

    torch.manual_seed(0)
    if name == "resnet18":
        config = transformers.ResNetConfig(layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512])
        return transformers.ResNetModel(config), torch.randn(batch, 3, 224, 224)
    ids = torch.randint(1000, (batch, tokens))
    if name == "bert":
        return transformers.BertModel(transformers.BertConfig(attn_implementation="eager")), ids
    return transformers.GPT2Model(transformers.GPT2Config(attn_implementation="eager", use_cache=False)), ids


def measure(name: str, mode: str, backend: str, options: argparse.Namespace) -> dict[str, float]:
    import torch

    model, x = build(name, options.batch, options.tokens)
    is_training = mode == "training"
    model.train(is_training)
    torch.set_grad_enabled(is_training)
    start = time.perf_counter()
    run = model if backend == "eager" else torch.compile(model, backend=backend, fullgraph=True)
    times = []
    for _ in range(1 + options.runs):
        output = run(x).last_hidden_state
        if is_training:
            output.square().mean().backward()
            model.zero_grad()
        times.append(time.perf_counter() - start)
        start = time.perf_counter()
    return {"first": times[0], "warm": statistics.median(times[1:])}


def overhead() -> None:
    import torch

    def tiny(*tensors: torch.Tensor) -> torch.Tensor:
        return sum(tensors[1:], tensors[0]).relu() * 2

    def microseconds(run: Any, tensors: list[torch.Tensor], calls: int = 200) -> float:
        gradient, start = torch.ones(8), time.thread_time()
        for _ in range(calls):
            if (y := run(*tensors)).requires_grad:
                torch.autograd.grad(y, tensors, gradient)
        return (time.thread_time() - start) / calls * 1e6

    torch.set_num_threads(1)
    print("| Inputs | Gradients | einfuse | Inductor | Ratio |\n|---|---|---|---|---|")
    for inputs, is_training in itertools.product([1, 16], [False, True]):
        torch.compiler.reset()
        tensors = [torch.randn(8, requires_grad=is_training) for _ in range(inputs)]
        # Each back end has code of its own, so that neither call has to pass over the other's guards.
        copies = (types.FunctionType(tiny.__code__.replace(), globals()) for _ in range(2))
        runs = [torch.compile(copy, backend=name) for copy, name in zip(copies, ["einfuse", "inductor"], strict=True)]
        rounds = [[microseconds(run, tensors) for run in runs] for _ in range(15)]
        ours, theirs = map(min, zip(*rounds, strict=True))
        cells = [
            str(inputs),
            "yes" if is_training else "no",
            f"{ours:.1f} µs",
            f"{theirs:.1f} µs",
            f"{ours / theirs:.2f}",
        ]
        print("| " + " | ".join(cells) + " |", flush=True)


def in_new_process(name: str, mode: str, backend: str, cache: str) -> dict[str, float]:
    # Inductor keeps precompiled headers in the temporary folder, wherever its cache is.
    environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": cache, "TMPDIR": cache}
    command = [sys.executable, *sys.argv, "--worker", name, mode, backend]
    return json.loads(subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE).stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES)
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--runs", type=int, default=7, help="how many warm calls to take the median of")
    parser.add_argument("--cached", action="store_true", help="also time Inductor's first call with a full cache")
    parser.add_argument("--overhead", action="store_true", help="time a warm call of a tiny graph instead")
    parser.add_argument("--worker", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.overhead:
        overhead()
        return
    if options.worker:
        name, mode, backend = options.worker
        print(json.dumps(measure(name, mode, backend, options)))
        return

    titles = ["Model", "First call: einfuse", "Inductor", "Sooner by", "Warm: einfuse", "Inductor", "Eager"]
    titles += ["Inductor's first call, cached"] * options.cached
    print("| " + " | ".join(titles) + " |\n|" + "---|" * len(titles))
    for name in options.models:
        for mode in options.modes:
            with tempfile.TemporaryDirectory() as cache:
                backends = ["einfuse", "inductor", "eager"] + ["inductor"] * options.cached
                ours, theirs, eager, *cached = (in_new_process(name, mode, backend, cache) for backend in backends)
            first = [f"{ours['first']:.1f} s", f"{theirs['first']:.1f} s", f"{theirs['first'] / ours['first']:.1f}×"]
            warm = [f"{1000 * each['warm']:.0f} ms" for each in (ours, theirs, eager)]
            cells = [f"{name}, {mode}", *first, *warm, *(f"{each['first']:.1f} s" for each in cached)]
            print("| " + " | ".join(cells) + " |", flush=True)


if __name__ == "__main__":
    main()

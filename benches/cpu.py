"""Runs einfuse and onnxruntime side by side on the CPU, alternating, with the same inputs and threads.

    pip install numpy onnx onnxruntime safetensors huggingface_hub
    cargo build --release --bin einfuse --example cpu_worker
    python benches/cpu.py [FOLDER ...] [--encoder FOLDER] [--decoder FOLDER]

Each folder holds model.onnx and inputs.safetensors. With none, it fetches all-MiniLM-L6-v2 and uses that.
Linux only, because of how it reads peak memory.
"""

import math
import statistics
import sys
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cpu_harness import INPUTS, Bench, argument_parser, compared, opened, table

PARTS = ["models", "starts", "attention", "requests", "generation"]
TIMES = ["einfuse ms", "onnxruntime ms", "ratio"]
REPEATS = 3
REQUESTS_IN_A_TURN = 5


@dataclass
class Comparison:
    """Pairs hold einfuse's figure and then onnxruntime's."""

    ms: list[float]
    mib: list[float]
    steps: list[dict[str, Any]]
    runtimes: str


def compare(bench: Bench, folder: Path) -> Comparison:
    with bench.einfuse(folder) as ours, bench.onnxruntime(folder) as theirs:
        ms = bench.alternate((ours, folder), (theirs, folder))
        with ours.turn():
            profiles = [ours.ask("profile", folder / INPUTS) for _ in range(REPEATS)]
        steps = [min(same, key=lambda step: step["ms"]) for same in zip(*profiles, strict=True)]
        return Comparison(ms, [ours.mib, theirs.mib], steps, f"{ours.greeting['name']} and {theirs.greeting['name']}")


def ceilings(bench: Bench) -> tuple[float, float]:
    """Flops and bytes in a millisecond: a large product, and one row through a large weight, at their fastest."""

    def fastest(rows: int, size: int) -> float:
        folder = bench.make("product", rows, size)
        with bench.einfuse(folder) as ours, bench.onnxruntime(folder) as theirs:
            return min(bench.alternate((ours, folder), (theirs, folder), statistic=min))

    return 2 * 1536**3 / fastest(1536, 1536), 4 * 8192**2 / fastest(1, 8192)


def report_models(bench: Bench, models: dict[str, Path]) -> None:
    results = {name: compare(bench, folder) for name, folder in models.items()}
    rows = [[name, *compared(c.ms[0], c.ms[1]), *(f"{mib:.0f}" for mib in c.mib)] for name, c in results.items()]
    table(["model", *TIMES, "einfuse MiB", "onnxruntime MiB"], rows)
    mean = statistics.geometric_mean(result.ms[0] / result.ms[1] for result in results.values())
    print(f"Geometric mean of the ratios of {next(iter(results.values())).runtimes}: {mean:.2f}\n")
    flops_per_ms, bytes_per_ms = ceilings(bench)
    print(f"Measured ceilings: {flops_per_ms / 1e6:.0f} GFLOP/s and {bytes_per_ms / 1e6:.1f} GB/s.\n")
    report_steps(results, flops_per_ms, bytes_per_ms)


def report_steps(results: dict[str, Comparison], flops_per_ms: float, bytes_per_ms: float) -> None:
    """The last column is the time at the ceiling that binds, over the steps' fastest times.

    It can pass 100% for work in cache, and where a kernel does less arithmetic than the step's definition.
    """
    rows = []
    for name, result in results.items():
        kinds = defaultdict(list)
        for step in result.steps:
            kinds[step["kind"]].append(step)
        spent = {kind: sum(step["ms"] for step in steps) for kind, steps in kinds.items()}
        for kind in sorted(spent, key=lambda kind: -spent[kind]):
            least = sum(max(step["flops"] / flops_per_ms, step["bytes"] / bytes_per_ms) for step in kinds[kind])
            shares = [f"{spent[kind] / sum(spent.values()):.1%}", f"{least / spent[kind]:.0%}"]
            rows.append([f"{name}: {kind}", str(len(kinds[kind])), f"{spent[kind]:.2f}", *shares])
    table(["steps", "count", "ms", "share", "of ceiling"], rows)


def report_starts(bench: Bench, models: dict[str, Path]) -> None:
    rows = []
    for name, folder in models.items():
        plans, first_runs, starts, their_first_runs = [], [], [], []
        for _ in range(REPEATS):
            plans.append(bench.plan_ms(folder))
            with bench.einfuse(folder) as ours:
                first_runs.append(ours.greeting["ms"] + ours.times("run", [folder / INPUTS])[0])
            with bench.onnxruntime(folder) as theirs:
                starts.append(theirs.greeting["ms"])
                their_first_runs.append(starts[-1] + theirs.times("run", [folder / INPUTS])[0])
        plan, start, first, their_first = map(statistics.median, [plans, starts, first_runs, their_first_runs])
        rows.append([name, *compared(plan, start, 0), *compared(first, their_first, 0)])
    table(["model", "einfuse plan ms", "session start ms", "ratio", "our first result ms", "theirs", "ratio"], rows)


def report_attention(bench: Bench) -> None:
    plain, causal = (bench.make("attention", 8, 4096, mask) for mask in ["unmasked", "causal"])
    with bench.einfuse(plain) as ours, bench.onnxruntime(plain) as theirs, bench.einfuse(causal) as masked:
        ms, their_ms, causal_ms = bench.alternate((ours, plain), (theirs, plain), (masked, causal))
        row = ["8 heads of 64, 4,096 tokens", *compared(ms, their_ms), f"{ours.mib:.0f}", f"{theirs.mib:.0f}"]
    table(["attention", *TIMES, "einfuse MiB", "onnxruntime MiB"], [row])
    print(f"Causal attention takes {causal_ms:.1f} ms, which is {causal_ms / ms:.2f} of the unmasked time.")
    long = bench.make("attention", 2, 16384, "unmasked")
    with bench.einfuse(long) as ours:
        [ms] = ours.times("run", [long / INPUTS])
        print(f"At 16,384 tokens (2 heads of 64), einfuse takes {ms:.0f} ms and peaks at {ours.mib:.0f} MiB.\n")


def p99(times: list[float]) -> float:
    return sorted(times)[math.ceil(0.99 * len(times)) - 1]


def report_requests(bench: Bench, folder: Path, count: int) -> None:
    requests = sorted(bench.make("requests", count).iterdir())
    with bench.einfuse(folder) as ours, bench.onnxruntime(folder) as theirs:
        times: dict[Any, list[float]] = {ours: [], theirs: []}
        for worker in times:
            worker.times("run", [folder / INPUTS])
        for first in range(0, count, REQUESTS_IN_A_TURN):
            for worker, own in times.items():
                own += worker.times("run", requests[first : first + REQUESTS_IN_A_TURN])
        rows = [["total", *compared(sum(times[ours]), sum(times[theirs]), 0)]]
        rows.append(["p99", *compared(p99(times[ours]), p99(times[theirs]))])
        table([f"{count} requests", *TIMES], rows)
        binds = ours.times("bind", requests)
        print(f"The peaks are {ours.mib:.0f} and {theirs.mib:.0f} MiB.")
    print(f"Binding a new shape takes {statistics.median(binds):.2f} ms, with a p99 of {p99(binds):.2f} ms.\n")


def generation_row(bench: Bench, folder: Path) -> list[str]:
    prompt = bench.make("first-sequence", folder / INPUTS) / INPUTS
    with bench.einfuse(folder) as ours, bench.onnxruntime(folder) as theirs:
        replies: dict[Any, list[Any]] = {ours: [], theirs: []}
        # The first round warms up.
        for _ in range(1 + REPEATS):
            for worker, own in replies.items():
                with worker.turn():
                    own.append(worker.ask("generate", prompt))
    # Two runtimes may round a quantised model's activations differently, and then part ways at a close call.
    texts = [own[-1]["tokens"] for own in replies.values()]
    agreed = next((n for n, (a, b) in enumerate(zip(*texts, strict=True)) if a != b), len(texts[0]))
    if not agreed:
        sys.exit(f"The runtimes chose different tokens: {texts}")
    mine, other = (statistics.median(reply["ms"] for reply in own[1:]) for own in replies.values())
    return [f"{folder.resolve().name}: {len(texts[0])} tokens, the first {agreed} alike", *compared(mine, other, 0)]


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("folders", nargs="*", type=Path, metavar="FOLDER")
    parser.add_argument("--encoder", type=Path, help="a model with BERT's inputs, to serve requests of random shapes")
    parser.add_argument("--decoder", type=Path, action="append", help="a model that takes a token and a cache")
    parser.add_argument("--requests", type=int, default=500)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    options = parser.parse_args()

    with opened(options) as bench:
        models = {folder.resolve().name: folder for folder in options.folders}
        if not models and not options.encoder and not options.decoder and options.only != ["attention"]:
            options.encoder = models["minilm"] = bench.make("minilm")
        if "models" in options.only and models:
            report_models(bench, models)
        if "starts" in options.only and models:
            report_starts(bench, models)
        if "attention" in options.only:
            report_attention(bench)
        if "requests" in options.only and options.encoder:
            report_requests(bench, options.encoder, options.requests)
        if "generation" in options.only and options.decoder:
            table(["generation", *TIMES], [generation_row(bench, folder) for folder in options.decoder])


if __name__ == "__main__":
    main()

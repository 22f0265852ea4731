"""Checks einfuse on a GPU, and times it beside PyTorch in bf16, within a fixed number of seconds.

    pip install torch transformers onnx .
    python benches/gpu.py

It needs no network: models are built from configurations, with random weights. With --tiny it needs no GPU either.
PyTorch then runs on the CPU, and einfuse on the driver that EINFUSE_LIBCUDA names, which tests this script alone.
"""

import argparse
import dataclasses
import json
import os
import signal
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import gpu_checks
import gpu_decoding
import gpu_folds
import gpu_kernels
import gpu_models
import torch
from gpu_harness import Bench, Settings, contest, describe_card
from gpu_turns import Report, Result, run_rows

Row = Callable[[Bench], Iterator[None]]

# Each is a process. They take their turns on the card in this order.
ROWS: dict[str, Row] = {
    "card": describe_card,
    "self-test": gpu_checks.self_test,
    "memcheck": partial(gpu_checks.sanitised, "memcheck"),
    "racecheck": partial(gpu_checks.sanitised, "racecheck"),
    "streams": gpu_checks.streams,
    "forward": partial(contest, gpu_kernels.forward),
    "backward": partial(contest, gpu_kernels.backward),
    "modifiers": partial(contest, gpu_kernels.modifiers),
    "products": partial(contest, gpu_kernels.products),
    "folds": partial(contest, gpu_folds.layers),
    "loss": partial(contest, gpu_folds.loss),
    "bert": partial(contest, gpu_models.bert),
    "resnet": partial(contest, gpu_models.resnet),
    "llama": partial(contest, gpu_models.llama),
    "train-bert": partial(contest, gpu_models.train_bert),
    "train-gpt2": partial(contest, gpu_models.train_gpt2),
    "decode-bf16": partial(contest, partial(gpu_decoding.decode, False)),
    "decode-int4": partial(contest, partial(gpu_decoding.decode, True)),
}
HEADINGS = ["Row", "Work", "By", "Outcome", "ms", "Peer", "Peer, ms", "Notes"]


def start_row(name: str, settings: Settings, report: Report) -> Iterator[None]:
    return ROWS[name](Bench(name, settings, report))


def show(cells: list[str]) -> None:
    print("|", " | ".join(cells), "|", flush=True)


def publish(path: Path, result: Result) -> None:
    with path.open("a") as file:
        print(json.dumps(dataclasses.asdict(result)), file=file)
    own, peer = ("" if ms is None else f"{ms:.3f}" for ms in (result.ms, result.peer_ms))
    notes = " ".join("; ".join(result.notes).split())[:300]
    show([result.row, result.work, result.way, result.outcome, own, result.peer, peer, notes])


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"the default is all: {', '.join(ROWS)}")
    parser.add_argument("--seconds", type=float, default=510, help="when to stop, whatever is left (default: 510)")
    parser.add_argument("--output", type=Path, default="gpu.jsonl", help="gains a line of JSON for each result")
    parser.add_argument("--einfuse", type=Path, default=os.environ.get("EINFUSE"), help="default: python -m einfuse")
    parser.add_argument("--tiny", action="store_true", help="tiny sizes, and no GPU")
    options = parser.parse_args()
    if unknown := [name for name in options.rows if name not in ROWS]:
        parser.error(f"there is no row {unknown[0]}; there are {', '.join(ROWS)}")
    if options.einfuse and not options.einfuse.is_file():
        parser.error(f"{options.einfuse} does not exist")
    if options.tiny and "EINFUSE_LIBCUDA" not in os.environ:
        parser.error("--tiny needs the simulator: set EINFUSE_LIBCUDA to the path of libeinfuse_simulator.so")
    if not options.tiny and "simulator" in os.environ.get("EINFUSE_LIBCUDA", ""):
        parser.error("EINFUSE_LIBCUDA names the simulator, whose times mean nothing: unset it, or pass --tiny")
    return options


def main() -> None:
    options = parse_options()
    if options.tiny:
        os.environ |= {"CUDA_VISIBLE_DEVICES": "", "EINFUSE_SIMULATOR_CLOCK": "work"}
        print("No GPU is in use, so the figures below mean nothing.\n")
    # PyTorch must look for a driver before any row loads the simulator.
    if not torch.cuda.is_available() and not options.tiny:
        sys.exit("PyTorch finds no GPU; --tiny tests this script without one")
    # The rows fill the cores between them.
    os.environ |= {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    # einfuse then finds the NVIDIA wheels that PyTorch uses, even if their environment is not activated.
    if any(Path(sys.prefix).glob("lib/python*/site-packages/nvidia")):
        os.environ["VIRTUAL_ENV"] = sys.prefix
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))

    command = [str(options.einfuse.resolve())] if options.einfuse else [sys.executable, "-m", "einfuse"]
    failures = 0
    show(HEADINGS)
    show(["---"] * len(HEADINGS))
    with tempfile.TemporaryDirectory() as scratch:
        kernels = Path(os.environ.get("EINFUSE_CACHE_DIR") or scratch).resolve() / "kernels"
        settings = Settings(command, Path(scratch), kernels, options.tiny)
        rows = {name: partial(start_row, name, settings) for name in ROWS if name in (options.rows or ROWS)}
        # A fork saves importing PyTorch again, but cannot use CUDA.
        for result in run_rows(rows, options.seconds, "fork" if options.tiny else "spawn"):
            publish(options.output, result)
            failures += result.outcome in ("FAILED", "UNFINISHED")
    if failures:
        sys.exit(f"{failures} failed or did not finish")


if __name__ == "__main__":
    main()

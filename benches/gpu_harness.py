"""Times one piece of work in PyTorch and in einfuse, and measures the error of each."""

import json
import os
import statistics
import subprocess
import tempfile
import time
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
import torch._dynamo
from gpu_turns import Report, Result
from safetensors.torch import load_file, save_file
from torch import Tensor

Work = Callable[[], Sequence[Tensor]]

# About 50 ms, in which the host queues every run, so that the times are the device's alone.
HEAD_START_CYCLES = 100_000_000


@dataclass
class Settings:
    command: list[str]
    scratch: Path
    # The compiled kernels, which all rows share.
    kernels: Path
    tiny: bool


@dataclass
class Timing:
    ms: float
    notes: Sequence[str] = ()


# Compiles and runs some work. It gives the results, and a way to time the work once the card is quiet.
SetUp = Callable[[], tuple[Sequence[Tensor], Callable[[], Timing]]]


@dataclass
class Way:
    """One way to call einfuse."""

    name: str
    set_up: SetUp
    # The least speed, as a multiple of the fastest peer's.
    target: float | None = None
    # Tuning is slow, so it waits for the second turn.
    is_tuned: bool = False


@dataclass
class Case:
    # In float32, and in the order that every contender gives them.
    expected: Sequence[Tensor]
    # Each raises an error if it cannot do the work.
    peers: Mapping[str, SetUp]
    ways: Sequence[Way]
    flops: float = 0
    # The least bytes, for work that memory limits.
    traffic: float = 0
    share_of_copy: float | None = None
    most_ms: float | None = None

    def error(self, results: Sequence[Tensor]) -> float:
        """The worst of the results' relative errors, or NaN."""
        errors = []
        for got, wanted in zip(results, self.expected, strict=True):
            if got.shape != wanted.shape:
                raise ValueError(f"a result's shape is {got.shape}, not {wanted.shape}")
            errors.append((got.detach().to(wanted) - wanted).norm() / wanted.norm())
        return float(torch.stack(errors).max())


# A name, and a way to make the case when its time comes.
Recipe = tuple[str, Callable[[], Case]]


class HostEvent:
    """Stands in for a CUDA event."""

    def record(self) -> None:
        self.seconds = time.perf_counter()

    def elapsed_time(self, later: "HostEvent") -> float:
        return 1e3 * (later.seconds - self.seconds)


class Bench:
    """What a row has to work with."""

    def __init__(self, row: str, settings: Settings, report: Report) -> None:
        self.row, self.settings, self.report, self.tiny = row, settings, report, settings.tiny
        self.device, self.runs, self.loops = ("cpu", 1, 1) if self.tiny else ("cuda", 20, 3)
        os.environ["EINFUSE_CACHE_DIR"] = str(self.new_cache())
        torch.set_num_threads(1)
        torch.manual_seed(0)
        torch.backends.cudnn.benchmark = True
        torch.backends.cudnn.allow_tf32 = False
        # One function is compiled for each case and contender.
        torch._dynamo.config.recompile_limit = 64

    def new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.settings.scratch))

    def new_cache(self) -> Path:
        """One with no choices of tuning in it."""
        self.settings.kernels.mkdir(parents=True, exist_ok=True)
        cache = self.new_folder()
        (cache / "kernels").symlink_to(self.settings.kernels)
        return cache

    def random(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=torch.bfloat16, device=self.device)

    def write(self, program: str) -> Path:
        path = self.new_folder() / "program.ein"
        path.write_text(program)
        return path

    @contextmanager
    def attempt(self, work: str, way: str = "") -> Iterator[None]:
        """Reports a failure, and carries on."""
        try:
            yield
        except Exception as failure:
            traceback.print_exc()
            self.report(Result(self.row, work, "FAILED", way, notes=[f"{type(failure).__name__}: {failure}"]))

    def wait(self) -> None:
        if not self.tiny:
            torch.cuda.synchronize()

    def device_time(self, work: Callable[[], object]) -> Timing:
        """The median of runs that are all queued before the first starts, as in einfuse's `device_ms`."""
        events = [HostEvent() if self.tiny else torch.cuda.Event(enable_timing=True) for _ in range(self.runs + 1)]
        if not self.tiny:
            torch.cuda._sleep(HEAD_START_CYCLES)
        for event in events:
            work()
            event.record()
        self.wait()
        return Timing(statistics.median(start.elapsed_time(end) for start, end in pairwise(events)))

    def loop_time(self, work: Callable[[], object]) -> Timing:
        """A run's share of a loop that waits only at its end, so that a slow host counts too."""
        loops = []
        for _ in range(self.loops):
            self.wait()
            started = time.perf_counter()
            for _ in range(self.runs):
                work()
            self.wait()
            loops.append(1e3 * (time.perf_counter() - started) / self.runs)
        return Timing(statistics.median(loops))

    def in_process(self, make: Callable[[], Work], timer: Callable[[Work], Timing]) -> SetUp:
        def set_up() -> tuple[Sequence[Tensor], Callable[[], Timing]]:
            work = make()
            # torch.compile warms up in one call and captures in the next, so the third is what gets timed.
            for _ in range(0 if self.tiny else 2):
                work()
            return work(), partial(timer, work)

        return set_up

    def with_graphs(self, function: Callable[..., Any], backend: str) -> Callable[..., Any]:
        """Compiles a function, which then runs as a CUDA graph."""
        if self.tiny and backend == "inductor":
            return function
        compiled = torch.compile(function, backend=backend, mode="reduce-overhead", dynamic=False)

        def step(*arguments: Any, **named: Any) -> Any:
            torch.compiler.cudagraph_mark_step_begin()
            return compiled(*arguments, **named)

        return step

    def command(self, *words: str, cache: Path | None = None) -> tuple[str, list[str]]:
        """Runs einfuse's command line. It gives the output, and what tuning complained of."""
        environment = os.environ | ({"EINFUSE_CACHE_DIR": str(cache)} if cache else {})
        done = subprocess.run([*self.settings.command, *words], env=environment, capture_output=True, text=True)
        # A candidate that tuning drops is a fault in a kernel or a library, even though the result is right.
        faults = [line for line in done.stderr.splitlines() if "dropped" in line or "stays untuned" in line]
        if done.returncode != 0 or (faults and self.tiny):
            raise RuntimeError(f"einfuse {words[0]} failed: {done.stderr[-2000:]}")
        return done.stdout, faults

    def from_file(
        self,
        model: Path,
        inputs: Mapping[str, Tensor],
        outputs: Sequence[str],
        targets: tuple[float | None, float | None],
        gradients: Sequence[str] = (),
    ) -> list[Way]:
        """A model on the command line, untuned and tuned. With gradients, the forward attention is not timed."""
        folder = self.new_folder()
        given, got = str(folder / "inputs.safetensors"), str(folder / "outputs.safetensors")
        save_file({name: tensor.detach().cpu().contiguous() for name, tensor in inputs.items()}, given)
        common = [str(model), "--input", given, "--device", "cuda", "--precision", "bf16"]
        common += ["--grad", ",".join(gradients)] if gradients else []

        def measure(options: list[str]) -> Timing:
            timing = ["--runs", str(self.runs), "--warmup", "0", "--format", "json"]
            text, faults = self.command("bench", *common, *options, *timing, cache=self.new_cache())
            report, by_kernel = json.loads(text), defaultdict[str, float](float)
            for step in report["steps"]:
                if not (gradients and step["kind"] == "attention"):
                    by_kernel[step["kernel"]] += step["ms"]
            share = sum(by_kernel.values()) / sum(step["ms"] for step in report["steps"])
            return Timing(share * report["device_ms"], [f"mostly {max(by_kernel, key=by_kernel.__getitem__)}", *faults])

        def set_up(options: list[str]) -> tuple[Sequence[Tensor], Callable[[], Timing]]:
            # Tuning here compiles the candidates. Its choices are made on a busy card, and are not kept.
            self.command("run", *common, *options, "--output", got, cache=self.new_cache())
            saved = load_file(got)
            os.remove(got)
            return [saved[name] for name in outputs], partial(measure, options)

        # cuDNN's gradients are candidates only on request. Like the peers', they differ from run to run.
        tuned = ["--tune", "on", *(["--cudnn", "all"] if gradients else [])]
        return [
            Way("untuned", partial(set_up, []), targets[0]),
            Way("tuned", partial(set_up, tuned), targets[1], is_tuned=True),
        ]

    @cached_property
    def copy_rate(self) -> float:
        """The bytes that a large copy reads and writes in a second."""
        source = self.random(64 if self.tiny else 1 << 29)
        target = source.clone()
        return 2e3 * source.nbytes / self.device_time(lambda: target.copy_(source)).ms


def describe_card(bench: Bench) -> Iterator[None]:
    side = 64 if bench.tiny else 8192
    a, b = bench.random(side, side), bench.random(side, side)
    product = a @ b.T
    yield
    rate = 2e3 * side**3 / bench.device_time(lambda: torch.mm(a, b.T, out=product)).ms
    card = "No GPU" if bench.tiny else f"{torch.cuda.get_device_name()}, cuDNN {torch.backends.cudnn.version()}"
    notes = [f"a copy moves {bench.copy_rate / 1e12:.2f} TB/s", f"a large product reaches {rate / 1e12:.0f} TFLOP/s"]
    bench.report(Result(bench.row, f"{card}, PyTorch {torch.__version__}", "timed", notes=notes))


def against(shown: str, value: float, target: float | None, lower_is_better: bool = False) -> str:
    if target is None:
        return shown.format(value)
    meets = value <= target if lower_is_better else value >= target
    return f"{shown.format(value)} ({'meets' if meets else 'MISSES'} {shown.format(target)})"


class Contest:
    """A case, with those of its contenders that gave the right result."""

    def __init__(self, bench: Bench, name: str, case: Case) -> None:
        self.bench, self.name, self.case = bench, name, case
        self.peers: dict[str, Callable[[], Timing]] = {}
        self.ways: list[tuple[Way, float, Callable[[], Timing]]] = []
        # The peers' errors show what this precision costs.
        allowed, refusals = 1e-2, []
        for peer, set_up in case.peers.items():
            try:
                error, self.peers[peer] = self.check(set_up, 0.1)
                allowed = max(allowed, 2 * error)
            except Exception as refusal:
                refusals.append(f"not beside {peer}: {str(refusal)[:100]}")
        if refusals:
            bench.report(Result(bench.row, name, "skipped" if self.peers else "FAILED", notes=refusals))
        for way in case.ways:
            with bench.attempt(name, way.name):
                error, timer = self.check(way.set_up, allowed)
                self.ways.append((way, error, timer))
                bench.report(Result(bench.row, name, "right", way.name, error, notes=[f"error {error:.1e}"]))
        case.expected = ()

    def check(self, set_up: SetUp, allowed: float) -> tuple[float, Callable[[], Timing]]:
        results, timer = set_up()
        # The comparison is false of a NaN too.
        if not (error := self.case.error(results)) <= allowed:
            raise ArithmeticError(f"the error is {error:.2g}, and {allowed:.2g} is allowed")
        return error, timer

    @cached_property
    def fastest_peer(self) -> tuple[float | None, str]:
        return min(((timer().ms, name) for name, timer in self.peers.items()), default=(None, ""))

    def time(self, is_tuned: bool) -> None:
        bench, case = self.bench, self.case
        for way, error, timer in (entry for entry in self.ways if entry[0].is_tuned == is_tuned):
            with bench.attempt(self.name, way.name):
                (peer_ms, peer), own, notes = self.fastest_peer, timer(), []
                if peer_ms is not None:
                    notes.append(against("{:.2f}x", peer_ms / own.ms, way.target))
                if case.most_ms is not None:
                    notes.append(against("{:.2f} ms", own.ms, case.most_ms, lower_is_better=True))
                if case.traffic:
                    share = 1e3 * case.traffic / own.ms / bench.copy_rate
                    notes.append(f"{against('{:.0%}', share, case.share_of_copy)} of a copy's rate")
                if case.flops:
                    notes.append(f"{case.flops / own.ms / 1e9:.0f} TFLOP/s")
                notes += own.notes
                bench.report(Result(bench.row, self.name, "timed", way.name, error, own.ms, peer, peer_ms, notes))


def contest(recipes: Callable[[Bench], Iterable[Recipe]], bench: Bench) -> Iterator[None]:
    """The row that checks some cases, times them in its first turn, and tunes them in its second."""
    contests = []
    for name, make in recipes(bench):
        with bench.attempt(name):
            contests.append(Contest(bench, name, make()))
        # The other rows need the room.
        torch.cuda.empty_cache()
    for is_tuned in sorted({way.is_tuned for entry in contests for way, _, _ in entry.ways}):
        bench.wait()
        yield
        for entry in contests:
            entry.time(is_tuned)

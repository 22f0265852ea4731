"""Runs the rows of the GPU benchmark, each in a process of its own: all at once to prepare, and then in turns.

A row is a generator. Up to its first `yield` it may compile and check, beside the others. After each `yield` it has
the machine to itself, because every other row is waiting or has been stopped by a signal.
"""

import multiprocessing
import os
import signal
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, wait
from typing import Any, Literal

# The shares of the time at which the rows that are ready stop waiting for the rest.
PATIENCE = (0.4, 0.75)
LONGEST_TURN = 0.15


@dataclass
class Result:
    row: str
    work: str
    outcome: Literal["right", "timed", "skipped", "FAILED", "UNFINISHED"]
    # How einfuse was called.
    way: str = ""
    error: float | None = None
    ms: float | None = None
    peer: str = ""
    peer_ms: float | None = None
    notes: list[str] = field(default_factory=list)


Report = Callable[[Result], None]
Start = Callable[[Report], Iterator[None]]


def serve(start: Start, pipe: Connection) -> None:
    # A signal to the group reaches the row's compilers too.
    os.setpgid(0, 0)
    for _ in start(pipe.send):
        pipe.send("waiting")
        pipe.recv()
    pipe.send("ended")


class Worker:
    def __init__(self, name: str, start: Start, context: Any) -> None:
        self.name, self.turns = name, 0
        self.state: Literal["working", "waiting", "ended"] = "working"
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=serve, args=(start, theirs))
        self.process.start()
        theirs.close()

    def signal(self, number: int) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def end(self) -> None:
        self.state = "ended"
        self.signal(signal.SIGKILL)
        # It has no group yet if it is still importing.
        self.process.kill()
        self.process.join(5)

    def receive(self) -> Iterator[Result]:
        try:
            message = self.pipe.recv()
        except (EOFError, ConnectionError):
            self.process.join(5)
            message = "ended"
            yield Result(self.name, "", "FAILED", notes=[f"its process ended with status {self.process.exitcode}"])
        if isinstance(message, Result):
            yield message
        elif message == "waiting":
            self.state = "waiting"
        else:
            self.end()

    def take_turn(self, deadline: float) -> Iterator[Result]:
        self.state, self.turns = "working", self.turns + 1
        # If it has died while waiting, listening finds that out.
        with suppress(ConnectionError):
            self.pipe.send("go")
        yield from listen([self], deadline)
        if self.state == "working":
            self.end()
            yield Result(self.name, "", "UNFINISHED", notes=["its turn took too long"])


def listen(workers: Sequence[Worker], deadline: float) -> Iterator[Result]:
    """Passes results on until no worker is working, or the time is up."""
    while (busy := [worker for worker in workers if worker.state == "working"]) and time.monotonic() < deadline:
        heard = wait([worker.pipe for worker in busy], deadline - time.monotonic())
        for worker in busy:
            if worker.pipe in heard:
                yield from worker.receive()


def run_rows(rows: Mapping[str, Start], seconds: float, start_method: str) -> Iterator[Result]:
    """Gives results as they arrive. Every row has its first turn before any has a second."""
    began, context = time.monotonic(), multiprocessing.get_context(start_method)
    workers: list[Worker] = []

    def give_turns(turns_had: int) -> Iterator[Result]:
        for worker in workers:
            if worker.state == "waiting" and worker.turns == turns_had and time.monotonic() < began + seconds:
                yield from worker.take_turn(min(time.monotonic() + LONGEST_TURN * seconds, began + seconds))

    def signal_late(number: int) -> None:
        for worker in workers:
            if worker.state == "working":
                worker.signal(number)

    try:
        workers.extend(Worker(name, start, context) for name, start in rows.items())
        for patience in PATIENCE:
            signal_late(signal.SIGCONT)
            yield from listen(workers, began + patience * seconds)
            signal_late(signal.SIGSTOP)
            yield from give_turns(0)
        yield from give_turns(1)
        # What time is left goes to any row that is still preparing.
        signal_late(signal.SIGCONT)
        yield from listen(workers, began + seconds)
        signal_late(signal.SIGSTOP)
        yield from give_turns(0)
        yield from give_turns(1)
        for worker in workers:
            if worker.state != "ended":
                yield Result(worker.name, "", "UNFINISHED", notes=["the time ran out"])
    finally:
        for worker in workers:
            if worker.state != "ended":
                worker.end()

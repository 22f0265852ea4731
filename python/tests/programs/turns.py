"""Runs rows that go wrong in each way, beside two that do not."""

import os
import signal
import sys

sys.path.insert(0, sys.argv[1])
import gpu_turns


def row(name, turns, ending=lambda: None):
    def start(report):
        for turn in range(turns + 1):
            if turn:
                yield
            report(gpu_turns.Result(name, str(turn), "timed"))
        ending()

    return start


def crash():
    os.kill(os.getpid(), signal.SIGKILL)


rows = {
    "first": row("first", 2),
    "crashes early": row("crashes early", 0, crash),
    "crashes": row("crashes", 1, crash),
    "hangs": row("hangs", 1, signal.pause),
    "last": row("last", 1),
}
results = [(result.row, result.work or result.outcome) for result in gpu_turns.run_rows(rows, 12, "fork")]
assert set(results[:6]) == {*((name, "0") for name in rows), ("crashes early", "FAILED")}, results
assert results[6:] == [
    ("first", "1"),
    ("crashes", "1"),
    ("crashes", "FAILED"),
    ("hangs", "1"),
    ("hangs", "UNFINISHED"),
    ("last", "1"),
    ("first", "2"),
], results

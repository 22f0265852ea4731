"""Forks while another thread plans and runs. Each child then uses, makes and drops sessions."""

import itertools
import os
import signal
import sys
import threading
from pathlib import Path

import einfuse
import numpy as np
from einfuse import _native

# A divisor that leaves a remainder fixes the length, so each new one takes the locks that planning does.
path = Path(sys.argv[1]) / "halves.ein"
path.write_text("dim n\ninput X: f32[n]\nindex i < (n * n + 1) // (2 * n)\noutput Y[i] = 2 * X[i]\n")
onnx = _native.encode([("x", 1, ["n"])], [], [("negate", "Neg", ["x"], ["y"], [])], ["y"])


def use(session, length):
    x, y = np.ones(length, np.float32), np.empty(length, np.float32)
    assert (session.run({"X": x})["Y"] == 2).all()
    # As the PyTorch back end runs.
    [forward], _ = _native.Program(onnx, [], ("cpu", 2, (False, False), False), False).passes([("x", [length])])
    forward.run([x.ctypes.data, y.ctypes.data])
    assert (y == -1).all()


def serve():
    for length in itertools.count(200_001, 2):
        use(busy, length)
        if is_done.is_set():
            return


busy, idle = (einfuse.Session(path, "cpu", threads=2) for _ in range(2))
use(idle, 200_001)
is_done, server = threading.Event(), threading.Thread(target=serve)
server.start()
statuses = []
for _ in range(20):
    if not (child := os.fork()):
        signal.alarm(120)
        sys.unraisablehook = lambda _: os._exit(2)
        try:
            use(busy, 100_001)
            use(einfuse.Session(path, "cpu", threads=2), 100_001)
            del busy, idle
            os._exit(0)
        finally:
            os._exit(1)
    statuses.append(os.waitpid(child, 0)[1])
    if statuses[-1]:
        break
is_done.set()
server.join()
assert statuses == [0] * 20, statuses

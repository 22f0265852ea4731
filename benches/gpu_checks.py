"""The GPU benchmark's checks of what only a real card and a real driver can show."""

import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import einfuse
import numpy as np
import torch
from gpu_harness import Bench
from gpu_turns import Result
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

# About half a second, for which the device is kept busy so that work piles up behind it.
DELAY_CYCLES = 1_000_000_000

LAYER = """
dim n
input table: f32[50, 64]
input ids: i64[n]
input X: f32[n, 64]
input W: f32[64, 64]
index i < n, j, k < 64
hidden[i, j] = tanh(sum(k) X[i, k] * W[k, j])
output Y[i, j] = table[ids[i], j] + sum(k) hidden[i, k] * W[k, j]
"""


def run_self_test(bench: Bench, wrapper: list[str]) -> None:
    # The simulator takes minutes over the GPU's self-test, which the Rust tests have run already.
    words = ["doctor", "--self-test", "--device", "cpu" if bench.tiny else "cuda"]
    done = subprocess.run([*wrapper, *bench.settings.command, *words], capture_output=True, text=True)
    if done.returncode != 0:
        print(done.stdout[-3000:], done.stderr[-3000:], file=sys.stderr)
        bench.report(Result(bench.row, "Self-test", "FAILED", notes=[done.stderr, done.stdout]))
    else:
        bench.report(Result(bench.row, "Self-test", "right"))


def self_test(bench: Bench) -> Iterator[None]:
    run_self_test(bench, [])
    yield from ()


def sanitised(tool: str, bench: Bench) -> Iterator[None]:
    sanitizer = shutil.which("compute-sanitizer") or shutil.which("/usr/local/cuda/bin/compute-sanitizer")
    if sanitizer is None or bench.tiny:
        bench.report(Result(bench.row, "Self-test", "skipped", notes=["it needs a GPU and compute-sanitizer"]))
    else:
        run_self_test(bench, [sanitizer, "--tool", tool, "--error-exitcode", "1", "--report-api-errors", "no"])
    yield from ()


class Layer:
    """A session of several launches that has an index, with its inputs and a reference."""

    def __init__(self, bench: Bench) -> None:
        self.session, random = einfuse.Session(bench.write(LAYER), "cuda"), np.random.default_rng(0)
        self.table, self.w = (random.standard_normal((rows, 64), np.float32) / 16 for rows in (50, 64))

    def inputs(self, rows: int) -> dict[str, Any]:
        ids, x = np.arange(rows) % 50, np.linspace(-1, 1, rows * 64, dtype=np.float32).reshape(rows, 64)
        return {"table": self.table, "ids": ids, "X": x, "W": self.w}

    def check(self, got: Any, rows: int, repeats: int = 1) -> None:
        inputs = self.inputs(rows)
        x = inputs["X"]
        for _ in range(repeats):
            x = self.table[inputs["ids"]] + np.tanh(x @ self.w) @ self.w
        np.testing.assert_allclose(np.asarray(got), x, atol=1e-4)


def queued_runs_feed_each_other(bench: Bench) -> None:
    layer, rows, repeats = Layer(bench), *((20, 3) if bench.tiny else (3000, 200))
    there = {name: layer.session.upload(value) for name, value in layer.inputs(rows).items()}
    for _ in range(repeats):
        there["X"] = layer.session.run(there, wait=False)["Y"]
    layer.check(there["X"], rows, repeats)


def a_bad_index_fails_one_queued_run(bench: Bench) -> None:
    layer = Layer(bench)
    with np.testing.assert_raises(IndexError):
        layer.session.run(layer.inputs(20) | {"ids": np.full(20, 50)}, wait=False)
        layer.session.wait()
    layer.check(layer.session.run(layer.inputs(20))["Y"], 20)


def waits_for_the_device_fail_no_other_thread(bench: Bench) -> None:
    layer = Layer(bench)

    def serve(first: int) -> None:
        for rows in range(first, first + (2 if bench.tiny else 50)):
            layer.check(layer.session.run(layer.inputs(rows))["Y"], rows)

    with ThreadPoolExecutor() as pool:
        servers = [pool.submit(serve, first) for first in (17, 30, 43)]
        while not bench.tiny and not all(server.done() for server in servers):
            torch.cuda.synchronize()
        for server in servers:
            server.result()


def block(x: Tensor, w: Tensor) -> Tensor:
    return ((x @ w).tanh() @ w).softmax(-1)


def warm_block() -> tuple[Callable[..., Tensor], Tensor, Tensor]:
    compiled = torch.compile(block, backend="einfuse", options={"strict": True})
    x, w = torch.randn(300, 256, device="cuda"), torch.randn(256, 256, device="cuda") / 16
    for _ in range(3):
        compiled(x, w)
    torch.cuda.synchronize()
    return compiled, x, w


def a_call_joins_the_current_stream_and_returns_at_once(_bench: Bench) -> None:
    compiled, x, w = warm_block()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        # PyTorch's first allocations on a stream may wait.
        compiled(x.normal_(), w)
        torch.cuda._sleep(DELAY_CYCLES)
        delay = stream.record_event()
        got = compiled(x.normal_(), w)
        assert not delay.query(), "the call waited for the device"
        torch.testing.assert_close(got, block(x, w), rtol=1e-3, atol=1e-6)


def a_session_orders_itself_with_pytorchs_streams(bench: Bench) -> None:
    layer = Layer(bench)
    there = {name: torch.from_numpy(value).cuda() for name, value in layer.inputs(3000).items()}
    layer.session.run(there)
    with torch.cuda.stream(torch.cuda.Stream()):
        late = torch.zeros_like(there["X"])
        torch.cuda._sleep(DELAY_CYCLES)
        result = layer.session.run(there | {"X": late.copy_(there["X"])}, wait=False)["Y"]
        layer.check(torch.from_dlpack(result).cpu(), 3000)


def pytorch_can_capture_a_call(_bench: Bench) -> None:
    (compiled, x, w), graph = warm_block(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = compiled(x, w)
    # The graph must keep the kernels alive by itself.
    del compiled
    torch.compiler.reset()
    for _ in range(3):
        x.normal_()
        graph.replay()
        torch.testing.assert_close(got, block(x, w), rtol=1e-3, atol=1e-6)


def repeated_steps_give_the_same_bits(bench: Bench) -> None:
    """A race shows as bits that move. The product's gradient is deep, so several blocks share each sum."""

    def loss(x: Tensor, w: Tensor) -> Tensor:
        q, k, v = (x @ w).unflatten(-1, (3, 4, 64)).permute(2, 0, 3, 1, 4)
        return scaled_dot_product_attention(q, k, v, is_causal=True).float().square().sum()

    compiled = torch.compile(loss, backend="einfuse", dynamic=False, options={"strict": True})
    for tokens in (1, 131, 2500):
        leaves = [bench.random(3, tokens, 256).requires_grad_(), (bench.random(256, 768) / 16).requires_grad_()]
        first = torch.autograd.grad(compiled(*leaves), leaves)
        for _ in range(20):
            assert all(map(torch.equal, first, torch.autograd.grad(compiled(*leaves), leaves))), f"at {tokens} tokens"


WITH_SESSIONS = {
    "Queued runs": queued_runs_feed_each_other,
    "A bad index": a_bad_index_fails_one_queued_run,
    "Threads": waits_for_the_device_fail_no_other_thread,
}
WITH_CUDA_TENSORS = {
    "A call on a side stream": a_call_joins_the_current_stream_and_returns_at_once,
    "A session on a side stream": a_session_orders_itself_with_pytorchs_streams,
    "The same bits": repeated_steps_give_the_same_bits,
    # A capture that fails can leave PyTorch unusable, so this comes last.
    "Capture": pytorch_can_capture_a_call,
}


def streams(bench: Bench) -> Iterator[None]:
    for name, check in (WITH_SESSIONS | WITH_CUDA_TENSORS).items():
        if bench.tiny and name in WITH_CUDA_TENSORS:
            bench.report(Result(bench.row, name, "skipped", notes=["it needs PyTorch on a GPU"]))
            continue
        with bench.attempt(name):
            check(bench)
            bench.report(Result(bench.row, name, "right"))
    yield from ()

"""The GPU benchmark's single kernels. einfuse is given each as plain sums, and has to recognise it."""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product

import torch
from gpu_harness import Bench, Case, Recipe, SetUp, Work
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import gelu, linear, scaled_dot_product_attention

BACK_ENDS = {
    "SDPA, cuDNN": SDPBackend.CUDNN_ATTENTION,
    "SDPA, flash": SDPBackend.FLASH_ATTENTION,
    "SDPA, efficient": SDPBackend.EFFICIENT_ATTENTION,
}
CAP = 30.0


def peer(bench: Bench, make: Callable[[], Work]) -> SetUp:
    return bench.in_process(make, bench.device_time)


@dataclass
class Attention:
    """As in FlashAttention's papers, a batch has 16k tokens, and the heads together are 2,048 wide."""

    bench: Bench
    width: int
    tokens: int
    # Each but "unmasked" is causal.
    kind: str

    def __post_init__(self) -> None:
        self.batch, self.heads = (2, 2) if self.bench.tiny else (16384 // self.tokens, 2048 // self.width)
        self.window = self.tokens // 4 if self.kind == "sliding window" else self.tokens
        self.slopes = torch.exp2(-8 * torch.arange(1, self.heads + 1, device=self.bench.device) / self.heads)

    def __str__(self) -> str:
        return f"width {self.width}, {self.tokens} tokens, {self.kind}"

    def random(self, *names: str) -> dict[str, Tensor]:
        return {name: self.bench.random(self.batch, self.heads, self.tokens, self.width) for name in names}

    def flops(self) -> float:
        hidden = 0 if self.kind == "unmasked" else (self.tokens**2 + (self.tokens - self.window) ** 2) / 2
        return 4 * self.batch * self.heads * self.width * (self.tokens**2 - hidden)

    def program(self) -> str:
        plain = "plain[b, h, i, j]"
        score = {
            "unmasked": plain,
            "causal": f"where(j <= i, {plain}, -inf)",
            "soft cap": f"where(j <= i, {CAP} * tanh({plain} / {CAP}), -inf)",
            "ALiBi": f"where(j <= i, {plain} + slopes[h] * (j - i), -inf)",
            "sliding window": f"where(j <= i and i - j < {self.window}, {plain}, -inf)",
        }[self.kind]
        return f"""
dim batch = {self.batch}, heads = {self.heads}, tokens = {self.tokens}, width = {self.width}
input Q, K, V: bf16[batch, heads, tokens, width]
{"input slopes: f32[heads]" if self.kind == "ALiBi" else ""}
index b < batch, h < heads, i, j < tokens, d, e < width

plain[b, h, i, j] = f32(sum(d) Q[b, h, i, d] * K[b, h, j, d]) / sqrt(width)
score[b, h, i, j] = {score}
weight[b, h, i, j] = exp(score[b, h, i, j] - logsumexp(j) score[b, h, i, j])
output O[b, h, i, e] = sum(j) bf16(weight[b, h, i, j]) * V[b, h, j, e]
"""

    def modify(self, score: Tensor, _batch: object, head: Tensor | int, query: Tensor, key: Tensor) -> Tensor:
        if self.kind == "soft cap":
            return CAP * torch.tanh(score / CAP)
        return score + self.slopes[head] * (key - query) if self.kind == "ALiBi" else score

    def sees(self, _batch: object, _head: object, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (query - key < self.window) if self.window < self.tokens else key <= query

    def reference(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        """The output, or the gradients if the inputs have the output's. A head at a time, to bound the scores."""
        key = torch.arange(self.tokens, device=self.bench.device, dtype=torch.int32)
        by_head, output_grad = [], inputs.get("grad_output.O")
        for head in range(self.heads):
            q, k, v = (inputs[name][:, head].float().requires_grad_(output_grad is not None) for name in "QKV")
            score = self.modify(q @ k.mT / self.width**0.5, None, head, key[:, None], key)
            if self.kind != "unmasked":
                score = score.where(self.sees(None, None, key[:, None], key), -torch.inf)
            o = score.softmax(-1) @ v
            wanted = [o] if output_grad is None else torch.autograd.grad(o, (q, k, v), output_grad[:, head].float())
            by_head.append(wanted)
        names = ["O"] if output_grad is None else ["grad.Q", "grad.K", "grad.V"]
        return {name: torch.stack([results[n] for results in by_head], 1) for n, name in enumerate(names)}

    def sdpa(self, back_end: SDPBackend, inputs: dict[str, Tensor]) -> Work:
        output_grad = inputs.get("grad_output.O")
        operands = [inputs[name].detach().requires_grad_(output_grad is not None) for name in "QKV"]

        def attend() -> list[Tensor]:
            with sdpa_kernel(back_end):
                return [scaled_dot_product_attention(*operands, is_causal=self.kind == "causal")]

        # A back end that declines also warns of why every other one was not used.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            outputs = attend()
        if output_grad is None:
            return attend
        return lambda: torch.autograd.grad(outputs, operands, output_grad, retain_graph=True)

    def flex(self, inputs: dict[str, Tensor]) -> Work:
        # FlexAttention counts the parameters of these, and would count `self` among a method's.
        def modify(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return self.modify(score, batch, head, query, key)

        def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return self.sees(batch, head, query, key)

        mask = create_block_mask(sees, None, None, self.tokens, self.tokens, device=self.bench.device)
        attend = torch.compile(flex_attention, dynamic=False, backend="eager" if self.bench.tiny else "inductor")
        return lambda: [attend(inputs["Q"], inputs["K"], inputs["V"], score_mod=modify, block_mask=mask)]

    def beside_sdpa(self, is_backward: bool) -> Case:
        inputs = self.random("Q", "K", "V", *["grad_output.O"] * is_backward)
        expected, bench = self.reference(inputs), self.bench
        peers = {name: peer(bench, partial(self.sdpa, back_end, inputs)) for name, back_end in BACK_ENDS.items()}
        targets, gradients = ((0.65, 0.97), ["Q", "K", "V"]) if is_backward else ((0.9, 0.97), [])
        ways = bench.from_file(bench.write(self.program()), inputs, list(expected), targets, gradients)
        return Case(list(expected.values()), peers, ways, flops=self.flops() * (2.5 if is_backward else 1))

    def beside_flex(self) -> Case:
        inputs = self.random("Q", "K", "V") | ({"slopes": self.slopes} if self.kind == "ALiBi" else {})
        peers = {"FlexAttention": peer(self.bench, partial(self.flex, inputs))}
        ways = self.bench.from_file(self.bench.write(self.program()), inputs, ["O"], (None, 1.2))
        return Case([self.reference(inputs)["O"]], peers, ways, flops=self.flops())


def attentions(bench: Bench, widths: list[int], lengths: list[int], kinds: list[str]) -> Iterator[Attention]:
    sizes = [(16, 48)] if bench.tiny else list(product(widths, lengths))
    return (Attention(bench, width, tokens, kind) for width, tokens in sizes for kind in kinds)


def forward(bench: Bench) -> Iterator[Recipe]:
    for attention in attentions(bench, [64, 128], [1024, 16384], ["unmasked", "causal"]):
        yield f"Attention, {attention}", partial(attention.beside_sdpa, False)


def backward(bench: Bench) -> Iterator[Recipe]:
    for attention in attentions(bench, [64, 128], [1024, 16384], ["causal"]):
        yield f"Attention's gradients, {attention}", partial(attention.beside_sdpa, True)


def modifiers(bench: Bench) -> Iterator[Recipe]:
    for attention in attentions(bench, [128], [8192], ["soft cap", "ALiBi", "sliding window"]):
        yield f"Attention, {attention}", attention.beside_flex


def per_head(bench: Bench, rows: int, heads: int, side: int) -> Case:
    program = f"""
input X: bf16[{rows}, {heads}, {side}]
input W: bf16[{heads}, {side}, {side}]
index m < {rows}, h < {heads}, a, b < {side}
output Y[m, h, b] = sum(a) X[m, h, a] * W[h, a, b]
"""

    def multiply(x: Tensor, w: Tensor) -> list[Tensor]:
        return [torch.einsum("mha,hab->mhb", x, w).contiguous()]

    x, w = bench.random(rows, heads, side), bench.random(heads, side, side)
    peers = {"torch.einsum": peer(bench, lambda: partial(multiply, x, w))}
    ways = bench.from_file(bench.write(program), {"X": x, "W": w}, ["Y"], (None, 1.3))
    return Case(multiply(x.float(), w.float()), peers, ways, traffic=2 * x.nbytes + w.nbytes, share_of_copy=0.85)


def with_gelu(bench: Bench, rows: int, columns: int, depth: int) -> Case:
    program = f"""
input X: bf16[{rows}, {depth}]
input W: bf16[{columns}, {depth}]
index m < {rows}, n < {columns}, k < {depth}
P[m, n] = f32(sum(k) X[m, k] * W[n, k])
output Y[m, n] = bf16(0.5 * P[m, n] * (1 + erf(P[m, n] / sqrt(2))))
"""
    x, w = bench.random(rows, depth), bench.random(columns, depth) / depth**0.5
    peers = {"cuBLAS, then GELU": peer(bench, lambda: lambda: [gelu(linear(x, w))])}
    ways = bench.from_file(bench.write(program), {"X": x, "W": w}, ["Y"], (None, None))
    # With few rows, the weights' bytes set the time.
    flops, traffic = (0, w.nbytes) if rows <= 16 else (2 * rows * columns * depth, 0)
    return Case([gelu(linear(x.float(), w.float()))], peers, ways, flops, traffic)


def products(bench: Bench) -> Iterator[Recipe]:
    rows, heads, side = (48, 2, 16) if bench.tiny else (16384, 32, 128)
    yield (
        f"Per-head product, {rows} rows, {heads} heads of {side} x {side}",
        partial(per_head, bench, rows, heads, side),
    )
    # Wide, deep with few tiles, and of few rows with more weights than the cache holds.
    for sizes in [(2, 16, 32)] if bench.tiny else [(4096, 3072, 768), (768, 768, 16384), (4, 28672, 4096)]:
        yield "Product and GELU, {} x {} x {}".format(*sizes), partial(with_gelu, bench, *sizes)

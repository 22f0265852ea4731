"""The GPU benchmark's streamed folds: layers in plain PyTorch, with their gradients, beside Inductor."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from gpu_harness import Bench, Case, Recipe, SetUp, Way
from torch import Tensor
from torch.nn.functional import cross_entropy

Layer = Callable[..., Tensor]

# The speed that layers should have, as a multiple of Inductor's with CUDA graphs.
TARGET = 1.5
DECAY = 0.99


def sigmoid_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return torch.sigmoid(q @ k.mT / math.sqrt(q.size(-1)) - math.log(k.size(-2))) @ v


def retention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    position = torch.arange(q.size(-2), device=q.device)
    distance = position[:, None] - position
    decay = torch.where(distance >= 0, DECAY ** distance.clamp(min=0), 0)
    return (q @ k.mT * decay.to(q.dtype)) @ v


def late_interaction(q: Tensor, k: Tensor) -> Tensor:
    return (q @ k.mT).amax(-1).float().mean(-1)


def head_loss(x: Tensor, w: Tensor, labels: Tensor) -> Tensor:
    return cross_entropy((x @ w.T).float(), labels)


def both_passes(bench: Bench, layer: Layer, inputs: Sequence[Tensor], target: float, flops: float) -> Case:
    def variables(dtype: torch.dtype) -> list[Tensor]:
        return [x.detach().to(dtype).requires_grad_() if x.is_floating_point() else x for x in inputs]

    def step(run: Layer, given: Sequence[Tensor]) -> list[Tensor]:
        y = run(*given)
        return [y.detach(), *torch.autograd.grad(y, [x for x in given if x.requires_grad], y.detach())]

    def compiled(backend: str) -> SetUp:
        return bench.in_process(
            lambda: partial(step, bench.with_graphs(layer, backend), variables(torch.bfloat16)), bench.loop_time
        )

    ways = [Way("torch.compile", compiled("einfuse"), target)]
    return Case(step(layer, variables(torch.float32)), {"Inductor": compiled("inductor")}, ways, flops)


def layers(bench: Bench) -> Iterator[Recipe]:
    heads, tokens, width = (1, 64, 16) if bench.tiny else (32, 4096, 64)
    product = 2 * heads * tokens**2 * width

    def attention(layer: Layer, products: float) -> Case:
        inputs = [bench.random(heads, tokens, width) for _ in "qkv"]
        return both_passes(bench, layer, inputs, TARGET, products * product)

    def matching() -> Case:
        # Each query is near one key. Otherwise rounding would pick the winners, and no two gradients would agree.
        k = torch.nn.functional.normalize(bench.random(heads, tokens, width), dim=-1)
        q = k[:, torch.randperm(tokens)] + 0.02 * bench.random(heads, tokens, width)
        return both_passes(bench, late_interaction, [q, k], TARGET, product)

    work = f"{heads} heads of {width}, {tokens} tokens, with gradients"
    yield f"Sigmoid attention, {work}", partial(attention, sigmoid_attention, 6)
    yield f"Retention, {work}", partial(attention, retention, 3)
    yield f"Late interaction, {work}", matching


def loss(bench: Bench) -> Iterator[Recipe]:
    tokens, words, width = (64, 100, 16) if bench.tiny else (4096, 32000, 2048)

    def make() -> Case:
        x, w = bench.random(tokens, width), bench.random(words, width) / math.sqrt(width)
        labels = torch.randint(words, (tokens,), device=bench.device)
        # It saves memory by doing four products where Inductor does three.
        return both_passes(bench, head_loss, [x, w, labels], 1 / 1.3, 6 * tokens * words * width)

    yield f"Cross-entropy, {tokens} tokens, {words} words, width {width}, with gradients", make

"""The GPU benchmark's whole models, from configurations, with random weights: inference in bf16, and training
under autocast."""

import copy
import warnings
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from gpu_harness import Bench, Case, Recipe, SetUp, Way, Work
from torch import Tensor, nn
from transformers import (
    BertConfig,
    BertForMaskedLM,
    BertModel,
    GPT2Config,
    GPT2LMHeadModel,
    LlamaConfig,
    LlamaModel,
    ResNetConfig,
    ResNetModel,
)

# The speed that whole models should have, as a multiple of Inductor's with CUDA graphs.
TARGET = 1.2
TINY_TRANSFORMER = {
    "num_hidden_layers": 1,
    "hidden_size": 32,
    "num_attention_heads": 2,
    "intermediate_size": 64,
    "vocab_size": 100,
}


class LastHiddenState(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        # Given no mask, a decoder looks for packed sequences, with an operator that cannot be exported.
        if torch.jit.is_tracing() and self.model.config.model_type == "llama":
            return self.model(x, attention_mask=torch.ones_like(x)).last_hidden_state
        return self.model(x).last_hidden_state


def export(model: nn.Module, sample: Tensor, axes: dict[int, str], path: Path) -> None:
    """Traces on the CPU, with the exporter that needs no onnxscript."""
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        ports = {"input_names": ["x"], "output_names": ["y"], "dynamic_axes": {"x": axes}}
        torch.onnx.export(model, (sample,), str(path), opset_version=18, dynamo=False, **ports)


def inference(bench: Bench, backend: str, model: nn.Module, x: Tensor) -> SetUp:
    def make() -> Work:
        run = torch.no_grad()(bench.with_graphs(model, backend))
        return lambda: [run(x)]

    return bench.in_process(make, bench.loop_time)


def recipes(bench: Bench, name: str, build: Callable[[], nn.Module], draw: Callable[[int], Tensor]) -> Iterator[Recipe]:
    """`draw` makes an input for a batch."""
    path = bench.new_folder() / "model.onnx"

    @cache
    def exported() -> nn.Module:
        model, sample = LastHiddenState(build()).to(torch.bfloat16).eval(), draw(2)
        # New biases are 0 and new gains are 1, which a compiler could leave out.
        with torch.no_grad():
            for vector in (parameter for parameter in model.parameters() if parameter.ndim == 1):
                vector += 0.02 * torch.randn_like(vector)
        if sample.is_floating_point():
            export(model, sample, {0: "batch"}, path)
        else:
            # The exporter fails on SDPA in bf16, so einfuse gets attention spelled out.
            model.model.set_attn_implementation("eager")
            export(model, sample[:, :8].contiguous(), {0: "batch", 1: "tokens"}, path)
            model.model.set_attn_implementation("sdpa")
        return model.to(bench.device)

    def make(batch: int) -> Case:
        model, x = exported(), draw(batch).to(bench.device)
        with torch.no_grad():
            expected = copy.deepcopy(model).float()(x.float() if x.is_floating_point() else x)
        # cuDNN's fast convolutions want the channels last, which einfuse arranges for itself.
        laid_out = copy.deepcopy(model).to(memory_format=torch.channels_last) if x.ndim == 4 else model
        ways = bench.from_file(path, {"x": x}, ["y"], (None, TARGET))
        ways.append(Way("torch.compile", inference(bench, "einfuse", model, x), TARGET))
        return Case([expected], {"Inductor": inference(bench, "inductor", laid_out, x)}, ways)

    return ((f"{name}, batch {batch}", partial(make, batch)) for batch in ([1] if bench.tiny else [32, 1]))


def token_ids(vocabulary: int, tokens: int, batch: int) -> Tensor:
    return torch.randint(vocabulary, (batch, tokens))


def bert(bench: Bench) -> Iterator[Recipe]:
    config, tokens = (BertConfig(**TINY_TRANSFORMER), 12) if bench.tiny else (BertConfig(), 128)
    build = partial(BertModel, config, add_pooling_layer=False)
    return recipes(bench, f"BERT-base, {tokens} tokens", build, partial(token_ids, config.vocab_size, tokens))


def resnet(bench: Bench) -> Iterator[Recipe]:
    tiny = ResNetConfig(embedding_size=8, hidden_sizes=[32], depths=[1])
    config, side = (tiny, 16) if bench.tiny else (ResNetConfig(), 224)

    def draw(batch: int) -> Tensor:
        return torch.randn(batch, 3, side, side, dtype=torch.bfloat16)

    return recipes(bench, "ResNet-50", partial(ResNetModel, config), draw)


def llama(bench: Bench) -> Iterator[Recipe]:
    # Half of Llama 3.2 1B's layers and a smaller vocabulary, which fit in one ONNX file.
    full = {"num_hidden_layers": 8, "hidden_size": 2048, "num_attention_heads": 32, "intermediate_size": 8192}
    sizes, shared, tokens = (TINY_TRANSFORMER, 1, 12) if bench.tiny else (full, 8, 1024)
    config = LlamaConfig(**sizes, num_key_value_heads=shared, use_cache=False)
    name = f"Llama prefill, {config.num_hidden_layers} layers, {tokens} tokens"
    return recipes(bench, name, partial(LlamaModel, config), partial(token_ids, config.vocab_size, tokens))


def training(bench: Bench, build: Callable[[], nn.Module], ids: Tensor) -> Case:
    """The loss and its gradients, with no optimiser. Those of the first and the last matrix are checked."""
    model, ids = build().to(bench.device).train(), ids.to(bench.device)
    matrices = [parameter for parameter in model.parameters() if parameter.ndim == 2]

    def step(run: Callable[..., Any], is_exact: bool = False) -> list[Tensor]:
        model.zero_grad()
        with torch.autocast(bench.device, torch.bfloat16, enabled=not is_exact):
            loss = run(ids, labels=ids).loss
        loss.backward()
        return [loss.detach(), matrices[0].grad, matrices[-1].grad]

    def compiled(backend: str) -> SetUp:
        return bench.in_process(lambda: partial(step, bench.with_graphs(model, backend)), bench.loop_time)

    expected = step(model, is_exact=True)
    return Case(expected, {"Inductor": compiled("inductor")}, [Way("torch.compile", compiled("einfuse"), TARGET)])


def train_bert(bench: Bench) -> Iterator[Recipe]:
    sizes, batch, tokens = (TINY_TRANSFORMER, 2, 12) if bench.tiny else ({}, 32, 128)
    config = BertConfig(**sizes, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
    make = partial(training, bench, partial(BertForMaskedLM, config), token_ids(config.vocab_size, tokens, batch))
    yield f"BERT-base, training, {batch} x {tokens} tokens", make


def train_gpt2(bench: Bench) -> Iterator[Recipe]:
    sizes, batch, tokens = (
        ({"n_layer": 1, "n_embd": 32, "n_head": 2, "n_positions": 16}, 2, 12) if bench.tiny else ({}, 4, 1024)
    )
    config = GPT2Config(**sizes, resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0, use_cache=False)
    make = partial(training, bench, partial(GPT2LMHeadModel, config), token_ids(config.vocab_size, tokens, batch))
    yield f"GPT-2, training, {batch} x {tokens} tokens", make

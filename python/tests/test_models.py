"""Whole models under torch.compile, from configurations with random weights."""

import copy
import math

import pytest
import torch
import transformers
from comparing import check, compiled, count, new_plans
from torch import nn
from torch.nn import functional as F

LAYERS = 2
IDS = torch.randint(0, 50, (2, 9), generator=torch.Generator().manual_seed(0))
MASK = (torch.arange(9) < torch.tensor([[9], [5]])).long()


def assert_attention_is_fused(plans, layers=LAYERS):
    forward, backward = ([plan for plan in plans if plan["pass"] == name] for name in ["forward", "backward"])
    assert count(forward, "attention") == layers
    assert count(backward, "attention_backward") >= 2 * layers
    assert count(backward, "attention") == 0


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_bert(attention):
    sizes = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}
    config = transformers.BertConfig(num_hidden_layers=LAYERS, attn_implementation=attention, **sizes)
    inputs = {"input_ids": IDS * MASK, "attention_mask": MASK, "labels": IDS.masked_fill(MASK == 0, -100)}
    assert_attention_is_fused(check(transformers.BertForMaskedLM(config).eval(), kwargs=inputs, tolerance=2e-4))


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_gpt2(attention):
    sizes = {"vocab_size": 50, "n_embd": 32, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0}
    config = transformers.GPT2Config(n_layer=LAYERS, attn_implementation=attention, **sizes)
    inputs = {"input_ids": IDS, "attention_mask": MASK}
    assert_attention_is_fused(check(transformers.GPT2LMHeadModel(config).eval(), kwargs=inputs, tolerance=2e-4))


def test_llama_whose_rotary_angles_are_made_without_gradients():
    sizes = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4}
    config = transformers.LlamaConfig(num_hidden_layers=1, num_key_value_heads=2, attn_implementation="eager", **sizes)
    inputs = {"input_ids": IDS, "labels": IDS}
    assert_attention_is_fused(check(transformers.LlamaForCausalLM(config), kwargs=inputs, tolerance=2e-4), layers=1)


@pytest.mark.parametrize("is_training", [False, True])
def test_resnet_18(is_training):
    config = transformers.ResNetConfig(
        layer_type="basic", depths=[2] * 4, hidden_sizes=[8, 8, 16, 16], embedding_size=8
    )
    model = transformers.ResNetForImageClassification(config).double().train(is_training)
    forward, _ = check(model, torch.randn(3, 3, 64, 64, dtype=torch.float64, requires_grad=True), tolerance=1e-6)
    assert count([forward], "conv") == 20


class Block(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(32), nn.Linear(32, 96, bias=False), nn.Linear(32, 32)
        self.mlp = nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32))
        self.dropout = nn.Dropout(dropout)

    def forward(self, x):
        batch, length, width = x.shape
        q, k, v = self.qkv(self.norm(x)).view(batch, length, 3, 4, 8).permute(2, 0, 3, 1, 4)
        scores = q @ k.transpose(-2, -1) / math.sqrt(q.size(-1))
        scores = scores.masked_fill(torch.ones(length, length, dtype=torch.bool).triu(1), -math.inf)
        mixed = self.dropout(scores.softmax(-1)) @ v
        x = x + self.out(mixed.transpose(1, 2).reshape(batch, length, width))
        return x + self.mlp(x)


class Transformer(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(50, 32), nn.Parameter(torch.randn(32, 32))
        self.blocks = nn.Sequential(*(Block(dropout) for _ in range(LAYERS)))

    def forward(self, ids):
        x = self.blocks(self.tokens(ids[:, :-1]) + self.positions[: ids.size(1) - 1])
        return F.cross_entropy(F.linear(x, self.tokens.weight).flatten(0, 1) / 8, ids[:, 1:].flatten())


def train(model, run):
    optimiser, generator, losses = torch.optim.AdamW(model.parameters(), 3e-3), torch.Generator().manual_seed(2), []

    def batch(length):
        return (torch.randint(0, 50, (3, 1), generator=generator) + torch.arange(length)) % 50

    for step in range(20):
        for part in range(2):
            first, second = run(batch([7, 12, 21][step % 3])), run(batch([12, 21, 7][(step + part) % 3]))
            (first + second).backward()
            losses.append(first.item())
        optimiser.step()
        optimiser.zero_grad()
    return torch.tensor(losses)


def test_training_follows_eager_code():
    """Three lengths, accumulated gradients, and two forward passes before each backward one."""
    model = Transformer()
    twin = copy.deepcopy(model)
    with new_plans() as plans:
        losses = train(model, compiled(model))
    torch.testing.assert_close(losses, train(twin, twin), rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=1e-3, atol=1e-3)
    assert losses[-1] < 0.8 * losses[0]
    # Dynamo compiles for the first length, and then for all lengths.
    assert len(plans) == 4
    assert_attention_is_fused(plans[:2])
    assert_attention_is_fused(plans[2:])


def test_autocast():
    model = Transformer()
    with torch.autocast("cpu", torch.bfloat16):
        plans = check(model, IDS, tolerance=2e-2)
    assert_attention_is_fused(plans)
    assert {step["precision"] for plan in plans for step in plan["steps"] if "precision" in step} == {"bf16"}


def test_dropout_is_fused_and_follows_the_seed():
    model = Transformer(dropout=0.5)
    run = compiled(model)

    def draw():
        return torch.autograd.grad(run(IDS), model.positions)[0]

    with new_plans() as plans:
        torch.manual_seed(5)
        first, second = draw(), draw()
        torch.manual_seed(5)
        assert torch.equal(draw(), first) and torch.equal(draw(), second) and not torch.equal(first, second)
    assert_attention_is_fused(plans)


@pytest.mark.parametrize(("has_gradients", "norm_first"), [(True, False), (False, False), (False, True)])
def test_pytorchs_own_encoder(has_gradients, norm_first):
    activation = "gelu" if norm_first else "relu"
    layer = nn.TransformerEncoderLayer(16, 2, 24, activation=activation, batch_first=True, norm_first=norm_first)
    masks = {"src_key_padding_mask": MASK == 0, "src_mask": torch.ones(9, 9).bool().triu(1) if norm_first else None}
    with torch.set_grad_enabled(has_gradients):
        plans = check(layer.eval(), torch.randn(2, 9, 16), kwargs=masks, tolerance=1e-4)
    assert count(plans, "attention") == 1


def test_pytorchs_own_attention_gives_its_weights():
    layer = nn.MultiheadAttention(16, 2, batch_first=True).eval()
    with torch.no_grad():
        check(lambda x: layer(x, x, x), torch.randn(2, 9, 16))

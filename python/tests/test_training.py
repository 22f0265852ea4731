"""Training steps: how lean their plans are, and the tools that people train and generate with."""

import copy

import einfuse
import peft
import pytest
import torch
import transformers
from comparing import check, compiled, count, new_plans, variable
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint


def llama(**settings):
    sizes = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4}
    config = transformers.LlamaConfig(num_hidden_layers=1, num_key_value_heads=2, **sizes, **settings)
    return transformers.LlamaForCausalLM(config)


def train(model, folder, **settings):
    """The losses of a few steps on padded sequences, and how far they moved each parameter."""
    generator = torch.Generator().manual_seed(0)
    ids, mask = torch.randint(1, 50, (6, 9), generator=generator), torch.arange(9) < torch.arange(4, 10)[:, None]
    rows = zip(ids, mask.long(), ids.masked_fill(~mask, -100), strict=True)
    data = [dict(zip(["input_ids", "attention_mask", "labels"], row, strict=True)) for row in rows]
    steps = {"per_device_train_batch_size": 2, "max_steps": 3, "optim": "sgd", "learning_rate": 0.1}
    quiet = {"logging_steps": 1, "save_strategy": "no", "report_to": "none", "disable_tqdm": True}
    arguments = transformers.TrainingArguments(folder, use_cpu=True, **steps, **quiet, **settings)
    before = {name: x.detach().clone() for name, x in model.named_parameters() if x.requires_grad}
    trainer = transformers.Trainer(model, arguments, train_dataset=data)
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return losses, [model.get_parameter(name).detach() - x for name, x in before.items()]


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(("has_lora", "is_reentrant"), [(True, False), (False, True)])
@torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True)
def test_the_trainer_with_checkpoints(tmp_path, has_lora, is_reentrant):
    model, tolerance = llama(), 0.03 if has_lora else 1e-3
    if has_lora:
        model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False))
    settings = {
        "bf16": has_lora,
        "gradient_checkpointing": True,
        "gradient_checkpointing_kwargs": {"use_reentrant": is_reentrant},
    }
    expected_losses, expected_moves = train(copy.deepcopy(model), tmp_path, **settings)
    model.compile(backend="einfuse")
    with new_plans() as plans:
        losses, moves = train(model, tmp_path, **settings)
    assert len(losses) == 3 and losses == pytest.approx(expected_losses, rel=tolerance / 10)
    for move, expected in zip(moves, expected_moves, strict=True):
        assert (move - expected).norm() < tolerance * expected.norm()
    assert count(plans, "attention") == 1 and count(plans, "attention_backward") == 3
    assert ("bf16" in {step.get("precision") for plan in plans for step in plan["steps"]}) == has_lora


def test_a_checkpoint_that_dynamo_refuses_is_reported_with_its_remedy():
    calls = []

    def region(x):
        calls.append(1)
        return x.sin()

    run, x = compiled(lambda x: checkpoint(region, x, use_reentrant=False) * 2, fullgraph=False), variable(3)
    with pytest.warns(UserWarning, match="checkpointed .* `torch._dynamo.config.skip_fwd_side_effects"):
        torch.testing.assert_close(torch.autograd.grad(run(x).sum(), x)[0], 2 * x.cos())
    assert "in PyTorch a checkpointed" in einfuse.torch.explain()


def test_generate_with_a_compile_config():
    model, prompt = llama(eos_token_id=None).eval(), torch.randint(50, (2, 5))
    settings = {"max_new_tokens": 6, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    expected, config = model.generate(prompt, **settings), transformers.CompileConfig(backend="einfuse", fullgraph=True)
    config._compile_all_devices = True
    with new_plans() as plans:
        actual = model.generate(prompt, cache_implementation="static", compile_config=config, **settings)
    torch.testing.assert_close((actual.sequences, actual.logits), (expected.sequences, expected.logits))
    assert count(plans, "attention") == 1


def large(plans, size):
    """For each plan, the steps that move at least this many bytes outside products and attention."""
    kinds = ("row", "pointwise", "scatter")
    return [[step for step in plan["steps"] if step["kind"] in kinds and step["bytes"] >= size] for plan in plans]


@pytest.mark.parametrize("options", [{}, {"label_smoothing": 0.1}, {"weight": torch.arange(300.0)}])
def test_cross_entropy_is_one_pass_each_way(options):
    logits, labels = variable(4, 6, 300, dtype=torch.bfloat16), torch.randint(300, (24,))
    labels[::5] = -100
    plans = check(lambda x, labels: F.cross_entropy(x.float().flatten(0, 1), labels, **options), logits, labels)
    (forward,), (backward,) = large(plans, logits.nbytes)
    assert forward["bytes"] < 1.1 * logits.nbytes and backward["bytes"] < 2.1 * logits.nbytes


def test_the_gradient_of_shifted_logits_is_written_in_its_place():
    logits, labels = variable(2, 40, 100, dtype=torch.bfloat16), torch.randint(100, (2, 40))

    def loss(x, labels):
        return F.cross_entropy(x.float()[:, :-1].reshape(-1, 100), labels[:, 1:].flatten())

    moved = [sum(step["bytes"] for step in plan["steps"]) for plan in check(loss, logits, labels)]
    assert moved[0] < 1.3 * logits.nbytes and moved[1] < 2.3 * logits.nbytes


@pytest.mark.parametrize("norm", [nn.LayerNorm, nn.RMSNorm])
def test_the_gradient_of_a_norm_is_one_step(norm):
    x = variable(5, 20, 96, dtype=torch.float32)
    forward, backward = check(norm(96), x, tolerance=1e-4)
    assert [step["kind"] for plan in (forward, backward) for step in plan["steps"]] == ["row", "row"]
    assert backward["steps"][0]["bytes"] < 3.1 * x.nbytes


def test_a_norm_whose_gain_starts_at_zero_is_one_step_each_way():
    x, gain = variable(20, 96, dtype=torch.float32), variable(96, dtype=torch.float32)
    plans = check(lambda x, gain: F.rms_norm(x, [96]) * (1 + gain), x, gain, tolerance=1e-4)
    assert [step["kind"] for plan in plans for step in plan["steps"]] == ["row", "row"]


@pytest.mark.parametrize("is_causal", [False, True])
def test_attention_with_dropout_keeps_its_type_and_its_masks(is_causal):
    q, k, v = (variable(2, heads, 9, 8, dtype=torch.float32) for heads in (4, 2, 2))
    bias = None if is_causal else variable(9, 9, dtype=torch.float32)

    def attend(q, k, v, bias):
        with torch.autocast("cpu", torch.bfloat16):
            return F.scaled_dot_product_attention(q, k, v, bias, 1e-9, is_causal, scale=0.2, enable_gqa=True)

    plans = check(attend, q, k, v, bias, tolerance=0.05)
    assert [step["precision"] for step in plans[0]["steps"] if step["kind"] == "attention"] == ["bf16"]


def test_an_encoder_layer_with_dropout_attends_in_16_bits():
    layer, x = nn.TransformerEncoderLayer(32, 2, 48, dropout=1e-9), torch.randn(9, 3, 32)
    with new_plans() as plans, torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(compiled(layer)(x), layer(x), rtol=0.03, atol=0.03)
    assert {step["precision"] for plan in plans for step in plan["steps"] if "precision" in step} == {"bf16"}


@pytest.mark.parametrize("is_dynamic", [False, True])
def test_the_gradients_of_slices_within_slices(is_dynamic):
    def rotate_a_part(x, angles):
        part, rest = x[..., :4], x[..., 4:]
        swapped = torch.cat([-part[..., 2:], part[..., :2]], -1)
        return torch.cat([part * angles.cos() + swapped * angles.sin(), rest], -1)

    arguments = variable(3, 5, 11), torch.randn(5, 4, dtype=torch.float64)
    _, backward = check(rotate_a_part, *arguments, dynamic=is_dynamic)
    assert [buffer["place"] for buffer in backward["buffers"]].count("arena") <= 3
    check(lambda x: x[:, 1:].sin() * x[:, :-1] + x[:, 2:4].sum(), variable(3, 7), dynamic=is_dynamic)


def test_a_concatenation_that_is_narrowed_is_stored_only_so():
    def join(a, b):
        return torch.cat([a.sin(), b.cos()], -1).bfloat16()

    (plan,) = check(join, torch.randn(6, 8), torch.randn(6, 24))
    assert "arena" not in [buffer["place"] for buffer in plan["buffers"]]


def test_the_products_of_one_input_are_one_under_autocast():
    model, ids = llama(use_cache=False, attention_bias=True).model, torch.randint(50, (2, 9))
    weights = torch.randn(2, 9, 32)
    expected = torch.autograd.grad(model(ids).last_hidden_state, list(model.parameters()), weights)
    with new_plans() as plans, torch.autocast("cpu", torch.bfloat16):
        result = compiled(model)(ids).last_hidden_state
    for ours, theirs in zip(torch.autograd.grad(result, list(model.parameters()), weights), expected, strict=True):
        assert (ours - theirs).norm() < 0.03 * theirs.norm()
    # Five for the activations each way, and one for the gradient of each weight.
    assert [count([plan], "matmul") for plan in plans] == [5, 5 + 7]
    # Two rotations, and the zeros of the embedding's gradient.
    assert count(plans[1:], "pointwise") == 3


@pytest.mark.parametrize("dropout", [0.0, 1e-9])
def test_a_step_under_autocast_copies_no_activation(dropout):
    sizes = {"vocab_size": 70, "n_embd": 32, "n_head": 2, "n_positions": 48, "bos_token_id": 0, "eos_token_id": 0}
    rates = {"resid_pdrop": dropout, "embd_pdrop": dropout, "attn_pdrop": dropout}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=1, use_cache=False, **sizes, **rates))
    model.loss_type, ids = "ForCausalLM", torch.randint(70, (20, 48))
    expected = torch.autograd.grad(model(ids, labels=ids).loss, list(model.parameters()))
    with new_plans() as plans, torch.autocast("cpu", torch.bfloat16):
        loss = compiled(model)(ids, labels=ids).loss
    for ours, theirs in zip(torch.autograd.grad(loss, list(model.parameters())), expected, strict=True):
        assert (ours - theirs).norm() < 0.03 * theirs.norm()

    activation = 2 * ids.numel() * 32
    kinds = [[step["kind"] for step in steps] for steps in large(plans, activation)]
    # Three norms. Then their gradients, and those of two biases and two embeddings. Then the loss and its gradient.
    assert kinds == [["row"] * 3, ["row"] * 6 + ["scatter"], ["row"], ["row"]]
    # Only the residual stream is saved in `f32`.
    saved = [buffer for buffer in plans[0]["buffers"] if buffer["place"] == "output" and buffer["bytes"] >= activation]
    assert [buffer["dtype"] for buffer in saved].count("f32") == 3

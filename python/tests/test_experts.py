"""Mixtures of experts under torch.compile: grouped products, the counting around them, and whole models."""

import einfuse
import pytest
import torch
import transformers
import transformers.integrations.moe
from comparing import check, compiled, count, new_plans, variable
from torch.nn import functional as F

IDS = torch.randint(0, 50, (2, 9), generator=torch.Generator().manual_seed(0))
# The second group is empty.
ENDS = torch.tensor([8, 8, 24, 32], dtype=torch.int32)


def either_way(*shape, is_transposed):
    x = torch.randn(shape).bfloat16()
    return (x.mT.contiguous().mT if is_transposed else x).requires_grad_()


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize(
    ("a", "b"), [((32, 8), (4, 8, 16)), ((8, 32), (32, 16)), ((4, 8, 16), (16, 32)), ((4, 8, 16), (4, 16, 8))]
)
def test_each_form_of_grouped_mm(a, b, is_transposed):
    ends = None if len(a) == len(b) == 3 else ENDS
    a, b = either_way(*a, is_transposed=not is_transposed), either_way(*b, is_transposed=is_transposed)
    plans = check(lambda a, b, ends: F.grouped_mm(a, b, offs=ends), a, b, ends, tolerance=2e-2)
    assert count(plans, "grouped_matmul") == (0 if ends is None else 3)


@pytest.mark.parametrize("ends", [[2, 2, 7], [0, 0, 0], [1, 3, 4], [3, 9, 20]])
def test_the_fallback_of_transformers_gives_zeros_past_the_last_group(ends):
    multiply = torch.ops.transformers.grouped_mm_fallback
    check(lambda x, w, ends: multiply(x, w.mT, offs=ends), variable(7, 5), variable(3, 4, 5), torch.tensor(ends))


def test_the_weights_are_saved_for_the_gradients_and_not_copied():
    x, weights, saved = variable(7, 5), variable(3, 5, 4), []
    run = compiled(lambda x, w, ends: torch.ops.transformers.grouped_mm_fallback(x, w, ends))
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.data_ptr()), lambda x: x):
        run(x, weights, torch.tensor([2, 2, 7]))
    assert weights.data_ptr() in saved
    with torch.inference_mode():
        torch.testing.assert_close(run(x, weights, torch.tensor([0, 7, 7])), x @ weights[1])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_histograms_agree_on_every_edge(dtype):
    x = torch.cat([torch.arange(-3, 140) / 7, torch.arange(130), torch.tensor([torch.nan, torch.inf])]).to(dtype)
    check(lambda x: [x.histc(128, 0, 127), x.histc(60, 0, 60), x.histc(21, -0.3, 2.7)], x)


def test_searches_take_either_side_of_ties():
    table = torch.tensor([[0, 1, 1, 1, 4, 6, 6], [2, 2, 3, 5, 5, 8, 9]])
    wanted = torch.tensor([[-1, 1, 1.5, 6, torch.nan], [2, 5, 9, 10, 0]])

    def search(table, wanted):
        turned = torch.searchsorted(table.flip(1), wanted, sorter=6 - torch.arange(7).expand(2, 7), out_int32=True)
        sides = [torch.searchsorted(table, wanted, side=side) for side in ["left", "right"]]
        return turned, sides, torch.bucketize(wanted, table[0], right=True), torch.searchsorted(table[1], 5)

    check(search, table, wanted)


def test_a_search_is_guarded_against_a_longer_table():
    search = compiled(lambda ids: torch.searchsorted(ids, torch.arange(9), right=True), dynamic=True)
    for length in [3, 40, 700]:
        ids = torch.randint(0, 8, (length,)).sort().values
        assert torch.equal(search(ids), ids.bincount(minlength=9).cumsum(0))


def mixture(kind, experts=4, **settings):
    sizes = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 24, "moe_intermediate_size": 24, "head_dim": 8}
    counts = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2, "num_experts_per_tok": 2}
    config = transformers.AutoConfig.for_model(kind, num_local_experts=experts, **sizes, **counts, **settings)
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config)


@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
def test_a_mixture_trains_as_one_graph_with_its_balancing_loss(kind):
    model = mixture(kind, initializer_range=0.2, output_router_logits=True, router_aux_loss_coef=1.0, use_cache=False)
    # The first call installs the hooks that collect the routers' logits, which Dynamo cannot trace.
    model(IDS)
    plans = check(model, kwargs={"input_ids": IDS, "labels": IDS}, tolerance=2e-4)
    assert count(plans, "grouped_matmul") == 6


def test_the_work_follows_the_tokens_and_one_plan_serves_every_length():
    layer = mixture("mixtral", experts=16).model.layers[0].mlp
    run, earlier = compiled(layer, dynamic=True), einfuse.torch.explain()
    with new_plans() as plans, torch.no_grad():
        for length in [5, 3, 70]:
            x = torch.randn(2, length, 32)
            torch.testing.assert_close(run(x), layer(x))
    (plan,) = plans
    assert "not fused  softmax" not in einfuse.torch.explain()[len(earlier) :]
    flops = sum(step["flops"] for step in plan["steps"] if step["kind"] == "grouped_matmul")
    assert flops == 2 * (2 * 5 * 2) * (3 * 32 * 24)

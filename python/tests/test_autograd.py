"""Gradients where a program aliases, writes in place, or has several outputs."""

import copy
import warnings

import pytest
import torch
import transformers
from comparing import check, compiled, count, new_plans, variable
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint


def accumulates(x):
    total = torch.zeros_like(x)
    for power in 1, 2:
        total += x**power
    return total


def fills_rows(x):
    table = x.new_ones(2, 3, 4)
    table[0], table[1, :, 1:3] = x.sin(), x[:, :2]
    return table.index_add_(1, torch.tensor([2, 2, 0]), table * 2)


def overwrites_all(x):
    y = x.sin()
    return y.copy_(torch.ones(4, dtype=x.dtype))


def activates_after_an_idle_dropout(x):
    y = x - 0.5
    return F.dropout(y, training=False).relu_() * y


@torch.compiler.nested_compile_region
def region(x):
    return (x @ x.t()).softmax(-1) @ x


@pytest.mark.parametrize(
    "function", [accumulates, fills_rows, overwrites_all, activates_after_an_idle_dropout, lambda x: region(region(x))]
)
def test_one_plan_each_way(function):
    assert len(check(function, variable(3, 4))) == 2


def test_a_buffer_that_is_written_through_data_takes_no_gradient():
    def function(x, mean):
        mean.data.lerp_(x.mean(0), 0.25)
        return x - mean

    mean = torch.ones(4, dtype=torch.float64)
    check(function, variable(3, 4), mean)
    compiled(function)(variable(3, 4), mean)
    assert not mean.requires_grad and mean._version == 0


def test_a_saved_tensor_that_is_written_through_data_is_left_to_pytorch():
    def function(x):
        y = x.exp()
        y.data.clamp_(max=1)
        return y

    with pytest.warns(UserWarning, match="by way of `.data`"):
        check(function, variable(3, 4), options={})


def test_a_checkpoint_around_a_batch_norm():
    block = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Sigmoid()).double()
    x, twin = variable(5, 4), copy.deepcopy(block)
    y = compiled(lambda x: checkpoint(block, checkpoint(block, x, use_reentrant=False), use_reentrant=False))(x)
    expected = twin(twin(x))
    torch.testing.assert_close(block.state_dict(), twin.state_dict())
    torch.testing.assert_close(torch.autograd.grad(y[0, 0], x), torch.autograd.grad(expected[0, 0], x))


@pytest.mark.parametrize("through", [lambda x: x, lambda x: x.data])
def test_what_eager_code_does_not_save_may_change_after_the_call(through):
    def gradient(run):
        torch.manual_seed(0)
        x, keys, bias = variable(6, 4), variable(6, 4).detach(), variable(6).detach()
        y = run(x, keys, bias)
        for each in keys, bias, y:
            through(each).mul_(3)
        return torch.autograd.grad(y.sum(), x)

    def function(x, keys, bias):
        return (x @ keys.clone().T + bias).softmax(-1) @ x

    with new_plans() as plans:
        torch.testing.assert_close(gradient(compiled(function)), gradient(function))
    assert count(plans, "attention") == 1


def test_what_eager_code_saves_is_not_copied():
    layer, x, packed = nn.Linear(4, 3), variable(5, 4, dtype=torch.float32), []
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: packed.append(saved) or saved, lambda x: x):
        compiled(layer)(x)
    assert {each.data_ptr() for each in packed} == {x.data_ptr(), layer.weight.data_ptr()}


def test_an_output_without_a_gradient_contributes_nothing():
    def function(x, scale):
        y = x + 0
        return (y * 2).sum(), y.sqrt() * scale, y.sqrt().floor()

    x, scale = torch.zeros(3, requires_grad=True), torch.ones(3)
    with new_plans() as plans:
        for _ in range(2):
            loss, *_ = compiled(function)(x, scale)
            scale.add_(1)
            assert torch.autograd.grad(loss, x)[0].tolist() == [2, 2, 2]
    assert [plan["pass"] for plan in plans] == ["forward", "backward", "backward"]


@pytest.mark.parametrize("is_dynamic", [False, True])
def test_a_gradient_or_a_hook_sees_the_path_between_outputs(is_dynamic):
    sizes = {"vocab_size": 50, "n_embd": 16, "n_head": 2, "n_layer": 2, "bos_token_id": 0, "eos_token_id": 0}
    model, ids = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)).eval(), torch.randint(50, (2, 7))
    model.loss_type = "ForCausalLM"

    def gradients(run):
        results, hooked = run(ids, labels=ids, output_hidden_states=True), []
        results.logits.register_hook(hooked.append)
        keys = results.past_key_values.layers[0].keys
        return torch.autograd.grad(results.loss, [*results.hidden_states, keys, *model.parameters()]), hooked

    expected = gradients(model)
    with new_plans() as plans:
        torch.testing.assert_close(gradients(compiled(model, dynamic=is_dynamic)), expected)
    assert count(plans, "attention") == 2


def test_a_gradient_sees_the_path_through_a_view_that_is_returned():
    def function(x):
        first, second = (x * 2).chunk(2)
        return first, (first * second).sum()

    x = variable(4)
    first, total = compiled(function)(x)
    torch.testing.assert_close(torch.autograd.grad(total, first)[0], 2 * x[2:])


def test_batches_of_gradients():
    def function(x):
        return x.cos() * x.sum()

    x, rows = variable(3), torch.eye(3, dtype=torch.float64)
    expected, y = torch.autograd.functional.jacobian(function, x), compiled(function)(x)
    torch.testing.assert_close(torch.autograd.grad(y, x, rows, retain_graph=True, is_grads_batched=True)[0], expected)
    torch.testing.assert_close(torch.vmap(lambda row: torch.autograd.grad(y, x, row)[0], in_dims=1)(rows), expected)


def test_a_graph_that_is_planned_again_and_again_is_listed_only_so_often():
    # This scale rounds unlike seven tenths, so it fixes the length.
    run = compiled(lambda x: F.interpolate(x, scale_factor=0.7), dynamic=True)
    with new_plans() as plans:
        for length in range(20, 60):
            run(torch.ones(2, 1, length))
    assert len(plans) == 16


def test_a_reentrant_checkpoint_around_the_call_repeats_its_dropout():
    def function(x):
        first = F.dropout(x, 0.5)
        return first, F.dropout(first.sin(), 0.5)

    x, run, gradients = variable(200), compiled(function), []
    for call in [lambda x: checkpoint(run, x, use_reentrant=True), run]:
        torch.manual_seed(1)
        sum(y.square().sum() for y in call(x)).backward()
        gradients.append(x.grad)
        x.grad = None
    torch.testing.assert_close(*gradients)


def test_a_parameter_that_is_unfrozen_gets_its_gradient():
    layer, x = nn.Linear(3, 2).requires_grad_(False), torch.ones(4, 3, requires_grad=True)
    run = compiled(layer, options={})
    run(x)
    layer.requires_grad_(True)
    with warnings.catch_warnings(action="ignore"):
        run(x).sum().backward()
    assert layer.bias.grad.tolist() == [4, 4]


def test_a_transposed_output_is_no_view():
    x = variable(3, 4)
    y = compiled(lambda x: x.t() * 2)(x)
    y.register_hook(lambda gradient: gradient * 5)
    assert y.stride() == (1, 4) and not y._is_view()
    assert torch.autograd.grad(y.add_(1).sum(), x)[0].eq(10).all()


def test_independent_losses_each_have_a_backward_pass():
    x, a, b = torch.ones(3), torch.zeros(3, requires_grad=True), torch.ones(3, requires_grad=True)
    first, second = compiled(lambda x, a, b: ((x * a).sin().sum(), (x * b * a.detach()).cos().sum()))(x, a, b)
    first.backward()
    assert a.grad.tolist() == [1, 1, 1] and b.grad is None
    second.backward()
    assert b.grad.tolist() == [0, 0, 0]


def test_data_is_assigned():
    def function(x, weight):
        weight.data = weight.data.sign()
        return x * weight

    x, weight = variable(3), nn.Parameter(torch.tensor([-2.0, 3.0, 4.0]).double())
    old = weight.detach()
    with warnings.catch_warnings(action="ignore"):
        compiled(function, options={}, fullgraph=False)(x, weight).sum().backward()
    assert x.grad.tolist() == weight.tolist() == [-1, 1, 1] and old.tolist() == [-2, 3, 4]


def test_an_infinite_target_has_a_finite_gradient():
    target = torch.tensor([0.25, torch.inf, -3.0], dtype=torch.float64)
    check(lambda x: [F.huber_loss(x, target, reduction="none"), F.smooth_l1_loss(x, target, beta=0.5)], variable(3))

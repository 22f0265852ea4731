"""What eager code promises beyond values: aliasing, mutation, autograd's rules, and changing arguments."""

import math
import warnings

import einfuse
import pytest
import torch
from comparing import check, compiled, count, new_plans, variable
from einfuse.torch._partition import Partition
from torch import nn
from torch._guards import TracingContext, tracing
from torch._subclasses import FakeTensorMode
from torch.utils.checkpoint import checkpoint


def writes_through_views(x):
    y = x * 2
    row, columns = y[1], y.T[1:3]
    row.sub_(x[0])
    columns += 1
    y.view(-1).neg_()
    return y + 0, row + 0, columns.sum(), (x + 1).t_().unsqueeze_(0)


def writes_inputs(x, total):
    before = (x + total).sin()
    total.add_(1)
    x[:, 0] = 3
    return before, (x + total).sin()


def stops_gradients(x):
    with torch.no_grad():
        scale, corner = x.abs().max(), x[0, 0]
    return x / scale * corner, (x * x).detach() * x, x.data + 1, x.detach()


def ends_without_gradients(x):
    y = x * 2
    with torch.no_grad():
        return y, y.sum()


@pytest.mark.parametrize("function", [writes_through_views, stops_gradients, ends_without_gradients])
def test_one_plan_each_way(function):
    assert len(check(function, variable(3, 4))) == 2


def test_inputs_are_written():
    assert len(check(writes_inputs, torch.randn(3, 4), torch.tensor(2.0))) == 1
    check(writes_inputs, variable(3, 4), torch.tensor(2.0))


def test_outputs_alias_and_lie_as_in_eager_code():
    def function(x):
        y = x.permute(1, 2, 0) + 1
        return y, y[1], x[0], y.clone()

    x = torch.zeros(2, 3, 4)
    outputs = compiled(function)(x)
    assert [y.stride() for y in outputs] == [y.stride() for y in function(x)]
    outputs[1].fill_(5), outputs[2].fill_(7)
    assert [outputs[0].max(), x.max(), outputs[3].max()] == [5, 7, 1]


def test_inputs_of_any_layout():
    x = torch.randn(4, 6)
    for given in [x.T, x[:, ::2], x[1:], x[:1].expand(3, 6), x[:0]]:
        assert torch.equal(compiled(lambda x: x * 2, dynamic=False)(given), given * 2)


def test_inputs_that_share_memory():
    def function(a, b):
        a.add_(1)
        return b * 2

    run, x = compiled(function, options={}), torch.zeros(4)
    assert run(torch.zeros(3), x[1:]).tolist() == [0, 0, 0]
    with pytest.warns(UserWarning, match="share memory"):
        assert run(x[:3], x[1:]).tolist() == [2, 2, 0]


def test_parameters_are_read_at_each_call():
    layer, x = nn.Linear(3, 2), torch.randn(4, 3)
    run = compiled(layer)
    with new_plans() as plans, torch.no_grad():
        for _ in range(2):
            torch.testing.assert_close(run(x), layer(x))
            layer.weight.data = torch.randn(2, 3)
    assert len(plans) == 1


def test_autograd_owns_the_saved_tensors():
    x, packed = variable(5), []
    run = compiled(lambda x: x.sin().sum())
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: packed.append(saved) or saved.clone(), lambda x: x):
        y = run(x)
    assert packed
    torch.testing.assert_close(torch.autograd.grad(y, x, retain_graph=True), torch.autograd.grad(y, x))
    with pytest.raises(RuntimeError, match="second time"):
        y.backward()
    with pytest.raises(RuntimeError, match="no second derivatives"):
        torch.autograd.grad(run(x), x, create_graph=True)
    y = run(x)
    x.detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward()


def test_the_backward_pass_holds_one_layer_at_a_time():
    def arena(layers):
        model = nn.Sequential(*(layer for _ in range(layers) for layer in (nn.Linear(8, 8), nn.GELU("tanh"))))
        return check(model, torch.randn(256, 8), tolerance=1e-4)[1]["arena_bytes"]

    assert arena(8) == arena(4)


def test_an_unused_output_gives_no_gradient():
    a, b = variable(3), variable(3)
    compiled(lambda a, b: (a * 2, a * b))(a, b)[0].sum().backward()
    assert a.grad.tolist() == [2, 2, 2] and b.grad is None


def test_changing_lengths_integers_and_floats_compile_once():
    def function(x, start, scale):
        rows, columns = x.shape
        y = x[start:].reshape(-1) * scale + torch.arange((rows - start) * columns) / columns**0.5
        return y, y[start:], rows * columns + start

    run = compiled(function, dynamic=True)
    with new_plans() as plans:
        for shape, start, scale in [((7, 3), 2, 0.5), ((9, 4), 3, 0.25), ((12, 2), 5, -3.0)]:
            x = torch.randn(shape)
            torch.testing.assert_close(run(x, start, scale), function(x, start, scale))
    assert len(plans) == 1


def test_rounded_lengths_compile_once():
    conv = nn.Conv1d(2, 2, 3, stride=2, padding=1).requires_grad_(False)

    def function(x):
        y = nn.functional.interpolate(conv(x), scale_factor=1.5)
        return nn.functional.pad(y, [0, -y.shape[2] % 7])[..., ::3]

    run = compiled(function, dynamic=True)
    with new_plans() as plans:
        for length in [40, 45, 54, 65]:
            x = torch.randn(3, 2, length)
            torch.testing.assert_close(run(x), function(x))
    assert len(plans) == 1


def test_any_arithmetic_on_changing_lengths():
    def function(x):
        n, m = x.shape
        numbers = [n / m, int(n * 0.7), -n // m, (m - n) % 3, round(n / 4), math.ceil(n / 3), min(n, m), abs(m - n)]
        numbers += [math.sqrt(n), math.log2(n), math.sin(n), math.tanh(m / n), n**-0.5, 2**m, n & m, n > m, n == m]
        return [x * number for number in numbers], nn.functional.interpolate(x[None], size=5, mode="linear")

    run = compiled(function, dynamic=True)
    for shape in [(7, 3), (6, 10), (4, 4)]:
        x = torch.randn(shape)
        torch.testing.assert_close(run(x), function(x))


def test_a_changing_float_that_a_plan_fixes_is_guarded():
    def function(x, epsilon):
        return nn.functional.layer_norm(x, [4], eps=epsilon)

    run, x = compiled(function, dynamic=True), torch.randn(3, 4)
    for epsilon in [0.5, 2.0, 7.0]:
        torch.testing.assert_close(run(x, epsilon), function(x, epsilon))


def test_autocast_within_the_graph():
    def function(x, w):
        with torch.autocast("cpu", torch.bfloat16):
            y = x @ w @ w
        return y, y.float() @ w

    check(function, variable(3, 4, dtype=torch.float32), variable(4, 4, dtype=torch.float32), tolerance=5e-2)


def test_inference_mode():
    with torch.inference_mode():
        assert len(check(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).eval(), torch.randn(3, 4))) == 1


def with_a_missing_operator(x):
    weights = (x @ x.T).softmax(-1)
    y = (weights @ x).cummax(0).values
    y += x.cummax(1).values
    return y.T.contiguous() * x.T


def test_a_missing_operator_stays_in_pytorch_with_one_warning():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        plans = check(with_a_missing_operator, variable(5, 4), options={})
        check(with_a_missing_operator, variable(6, 4), options={})
    ours = [str(warning.message) for warning in caught if "PyTorch, because" in str(warning.message)]
    assert ours == ["`cummax` (aten.cummax) stays in PyTorch, because einfuse lacks it"]
    assert count(plans, "attention") == 1
    assert "in PyTorch `cummax`" in einfuse.torch.explain() and "fused      attention" in einfuse.torch.explain()


def test_a_missing_operator_is_an_error_if_strict():
    with pytest.raises(Exception, match=r"einfuse cannot compile `cummax` \(aten.cummax\)"):
        compiled(with_a_missing_operator)(torch.randn(5, 4))


@pytest.mark.parametrize("mode", ["default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"])
def test_the_usual_modes_are_accepted(mode):
    assert check(lambda x: (x @ x).sin(), variable(3, 3), mode=mode, options=None)


def test_an_unknown_mode_is_an_error():
    with pytest.raises(Exception, match="modes are default, reduce-overhead"):
        compiled(lambda x: x + 1, mode="fastest", options=None)(torch.ones(1))


def test_a_warm_call_still_checks_what_a_hook_gives_back():
    x, run = variable(4, 4), compiled(lambda x: x.sin().sum())

    def gradient(unpack):
        with torch.autograd.graph.saved_tensors_hooks(lambda saved: saved.detach(), unpack):
            return torch.autograd.grad(run(x), x)[0]

    for unpack in [lambda x: x, lambda x: x.mT.contiguous().mT, lambda x: torch._neg_view(-x), lambda x: x]:
        torch.testing.assert_close(gradient(unpack), x.cos())
    with pytest.raises(RuntimeError, match=r"must be torch.float64\[4, 4\]"):
        gradient(lambda x: x[:2])


def test_an_unknown_option_is_an_error():
    with pytest.raises(Exception, match="only option is `strict`"):
        compiled(lambda x: x + 1, options={"strcit": True})(torch.ones(1))


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x * 1

    @staticmethod
    def backward(context, gradient):
        return -gradient


@torch.compiler.allow_in_graph
def hides_a_function(x):
    return Reversed.apply(x) + x * 3


@torch.library.custom_op("einfuse_tests::halve_", mutates_args=["x"])
def halve_(x: torch.Tensor) -> None:
    x /= 2


def writes_what_was_saved(x):
    y = (x * 2).detach() @ x.detach().T
    z = y.relu() * x[0, 0]
    halve_(y)
    return y, z


def writes_out_of_sight(x):
    y = x * 2
    y.detach().clamp_(0, 1)
    return y * x


FALLBACKS = {
    "gradient of its own": lambda x: Reversed.apply(x.sin()) * 2,
    "part of an autograd.Function": lambda x: hides_a_function(x.sin()) * 2,
    "einfuse_tests.halve_": writes_what_was_saved,
    "out of autograd's sight": writes_out_of_sight,
    "depends on data": lambda x: (x * 2)[x > 0].sum() * x,
    "einfuse lacks it": lambda x: torch.fft.fft(x * 2).abs() + 1,
    "torch.func": lambda x: torch.vmap(torch.sin)(x * 2),
    "graph of its own": lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, [x * 2]) + 1,
}


@pytest.mark.parametrize("reason", FALLBACKS)
def test_what_stays_in_pytorch_is_still_right(reason):
    with pytest.warns(UserWarning) as caught:
        check(FALLBACKS[reason], variable(3, 4), options={})
    assert any(reason in str(warning.message) for warning in caught)


def test_a_graph_on_a_gpu_takes_in_the_cpus_tensors_and_gives_them_back():
    """With fakes, which need no GPU."""
    graph = torch.fx.symbolic_trace(lambda x, scale: ((x * scale).cpu(), x + 1))
    with FakeTensorMode() as mode, tracing(TracingContext(mode)):
        examples = [torch.empty(3, device="cuda:0"), torch.empty(())]
        for node, example in zip(graph.graph.nodes, examples, strict=False):
            node.meta["example_value"] = example
        partition = Partition(graph, pytest.fail)
        outer = partition.run()
    assert [str(segment.device) for segment in partition.segments] == ["cuda:0"]
    assert [str(node.args[1]) for node in outer.graph.nodes if node.target == "to"] == ["cpu"]
    assert [str(node.kwargs["device"]) for node in outer.graph.nodes if node.target is torch.full] == ["cuda:0"]


def test_a_graph_break():
    def function(x):
        y = x.sin()
        return y * 2 if y.sum() > 0 else y * 3

    assert len(check(function, variable(3), fullgraph=False)) == 4


def test_a_checkpoint_is_compiled_and_repeats_its_dropout():
    def region(x):
        return nn.functional.dropout((x @ x.T).softmax(-1), 0.5) @ x

    x, gradients = variable(6, 4), []
    for function in [region, lambda x: checkpoint(region, x, use_reentrant=False)]:
        torch.manual_seed(3)
        with new_plans() as plans:
            gradients += torch.autograd.grad(compiled(function)(x).square().sum(), x)
        assert count(plans, "attention") == 1
    torch.testing.assert_close(*gradients)

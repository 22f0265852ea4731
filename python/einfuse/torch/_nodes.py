"""What can be told of a node of Dynamo's graph, and of its fake tensors, without tracing it."""

import operator
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeGuard

import torch
from torch import fx
from torch._dynamo.utils import _disable_saved_tensors_hooks_during_tracing
from torch._guards import detect_fake_mode
from torch._subclasses import FakeTensor
from torch.utils._pytree import tree_leaves

from ._operators.substitutes import SUBSTITUTES, blends_bytes
from ._symbols import SYMBOLIC, Symbols

# Their effect is already in the operators that the trace sees, or they only check lengths.
_TRANSPARENT = {
    "_set_grad_enabled",
    "_enter_autocast",
    "_exit_autocast",
    "_sdpa_kernel",
    "_backend_from_string",
    "_log_api_usage_once",
    "_check",
    "_check_is_size",
    "_assert",
    "_assert_scalar",
}


def name(node: fx.Node) -> str:
    return node.target if isinstance(node.target, str) else getattr(node.target, "__name__", str(node.target))


def describe(node: fx.Node, inner: str = "") -> str:
    """The node as its author wrote it, and the ATen operator within it that is at issue."""
    outer = (
        str(node.target)
        if isinstance(node.target, torch._ops.OperatorBase | torch._ops.OpOverloadPacket)
        else name(node)
    )
    return f"`{outer}`" if not inner or outer.startswith(inner) else f"`{outer}` ({inner})"


def label(node: fx.Node) -> str:
    """The node's name after the path of its module, from which reports name layers."""
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    # A path reads `L['self'].layers[0].attention` or `L['self']._modules['layers']._modules['0']`.
    words = [word for word in re.findall(r"\w+", paths[-1] if paths else "")[2:] if word != "_modules"]
    return "/".join([*words, node.name])


def readable(name: str) -> str:
    """Dynamo's name for an input, such as `l_self_modules_norm_parameters_weight_`, as `norm.weight`."""
    return re.sub(r"_(modules|parameters|buffers)_", ".", re.sub(r"^l_|_$", "", name, flags=re.I)).removeprefix("self.")


def attribute(node: fx.Node) -> Any:
    return operator.attrgetter(str(node.target))(node.graph.owning_module)


def call(node: fx.Node, args: Any, kwargs: Any) -> Any:
    if node.op == "call_method" and node.target not in SUBSTITUTES:
        return getattr(args[0], node.target)(*args[1:], **kwargs)
    substitute = SUBSTITUTES.get(node.target) or SUBSTITUTES.get(str(node.target))
    return (substitute or node.target)(*args, **kwargs)


def inline_regions(module: fx.GraphModule) -> None:
    """Undoes `nested_compile_region`. It is only a hint about compile time, and PyTorch cannot run it eagerly."""
    for child in module.children():
        if isinstance(child, fx.GraphModule):
            inline_regions(child)
    graph = module.graph
    for node in graph.find_nodes(op="call_function", target=torch.ops.higher_order.invoke_subgraph):
        region, _, *operands = node.args
        inner = attribute(region).graph
        copies = dict(zip(inner.find_nodes(op="placeholder"), operands, strict=True))
        with graph.inserting_before(node):
            results = graph.graph_copy(inner, copies)
        for original in inner.find_nodes(op="get_attr"):
            copies[original].target = f"{region.target}.{original.target}"
        for user in list(node.users):
            result = results[user.args[1]]
            result.meta["example_value"] = user.meta["example_value"]
            user.replace_all_uses_with(result)
            graph.erase_node(user)
        graph.erase_node(node)
    module.recompile()


def used_results(node: fx.Node, result: Any) -> Any:
    if isinstance(result, list | tuple) and all(user.target is operator.getitem for user in node.users):
        return [result[user.args[1]] for user in node.users if user.users]
    return result


def is_transparent(node: fx.Node) -> bool:
    return name(node) in _TRANSPARENT


def only_selects(node: fx.Node, result: Any) -> bool:
    """For a node that called no operator: whether it just passes tensors on, as a needless `contiguous` does."""
    has_effect = node.op == "call_method" and node.target in ("detach_", "requires_grad_")
    leaves = tree_leaves(result)
    return node.target is operator.getitem or (not has_effect and bool(leaves) and all(map(torch.is_tensor, leaves)))


def reads_float_argument(node: fx.Node) -> bool:
    """Dynamo passes a float that changes as a tensor, and reads it back."""
    example = node.meta.get("example_value")
    return isinstance(example, torch.SymFloat) and example.node.has_hint() and node.target == "item"


def is_checkpoint(node: fx.Node) -> bool:
    if node.target is not torch.ops.higher_order.tag_activation_checkpoint:
        return False
    return "_checkpoint_context_fn" not in attribute(node.args[0]).meta


def uses_transform(module: fx.GraphModule) -> bool:
    """Whether the graph runs within, or starts, `torch.func` or forward-mode differentiation."""
    origins = (getattr(node.target, "__module__", None) or "" for node in module.graph.nodes)
    is_within = torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0
    return (
        is_within
        or any("_functorch" in origin or "forward_ad" in origin for origin in origins)
        or any("dual_level" in name(node) for node in module.graph.nodes if node.op == "call_function")
    )


def is_plain(value: object, symbols: Symbols) -> bool:
    """Whether it is an ordinary tensor or number, whose size does not depend on data."""
    if isinstance(value, torch.Tensor):
        is_ordinary = type(value) is FakeTensor and value.layout == torch.strided and not value.is_nested
        return is_ordinary and not value.is_neg() and all(map(symbols.covers, value.shape))
    return not isinstance(value, SYMBOLIC) or symbols.covers(value)


def why_opaque(node: fx.Node, values: Mapping[fx.Node, Any], symbols: Symbols) -> str | None:
    """Why the node cannot even be traced, if so."""
    if node.target is torch.ops.higher_order.autograd_function_apply:
        return "an autograd.Function has a gradient of its own"
    if node.op == "call_module" or isinstance(node.target, torch._ops.HigherOrderOperator):
        return "it runs a graph of its own"
    if blends_bytes(node.target, node.args, node.kwargs, node.meta.get("example_value")):
        return "it interpolates in fixed point"
    for value in tree_leaves([node.meta.get("example_value"), *(values[each] for each in node.all_input_nodes)]):
        if isinstance(value, torch.ScriptObject | torch._library.fake_class_registry.FakeScriptObject):
            return "it works on an object that is not a tensor"
        if not is_plain(value, symbols):
            is_special = isinstance(value, torch.Tensor) and all(map(symbols.covers, value.shape))
            return "it works on a special kind of tensor" if is_special else "a size or a number depends on data"
    return None


class _Computed(torch.autograd.Function):
    """Gives a tensor a history, so that it may be written in place."""

    @staticmethod
    def forward(context: Any, leaf: torch.Tensor) -> torch.Tensor:
        return leaf.new_empty_strided(leaf.shape, leaf.stride())


def history(tensor: FakeTensor) -> Any:
    """Autograd's node for it. A view saves nothing, and its own node may be an error to ask for."""
    return (tensor if tensor._base is None else tensor._base).grad_fn


def fake_like(example: FakeTensor) -> FakeTensor:
    with detect_fake_mode(), torch.enable_grad():
        fresh = torch.empty_strided(example.shape, example.stride(), dtype=example.dtype, device=example.fake_device)
        fresh.requires_grad_(example.requires_grad)
        return fresh if history(example) is None else _Computed.apply(fresh)


def has_memory(value: object) -> TypeGuard[torch.Tensor]:
    is_tensor = isinstance(value, torch.Tensor) and value.layout == torch.strided
    return is_tensor and type(value) in (torch.Tensor, torch.nn.Parameter, FakeTensor)


def memory_of(tensor: torch.Tensor) -> int:
    """A number that the tensor shares with its aliases."""
    return tensor.untyped_storage()._cdata


def changes_view(operator: Any) -> bool:
    """Whether it changes which memory a tensor shows, and how, rather than what that memory holds."""
    return torch.Tag.inplace_view in operator.tags or str(operator).startswith("aten.shallow_copy_data_")


def reshaped_in_place(graph: fx.Graph) -> set[int]:
    """The identities of Dynamo's fakes whose shapes the graph changes. Dynamo keeps only the last shape."""
    operators = (
        (node, getattr(torch.ops.aten, name(node), None))
        for node in graph.nodes
        if node.op.startswith("call") and re.fullmatch("[a-z_]*[a-z]_", name(node))
    )
    return {
        id(node.meta.get("example_value"))
        for node, packet in operators
        if packet and any(torch.Tag.inplace_view in getattr(packet, each).tags for each in packet.overloads())
    }


def reshapes_input(graph: fx.Graph, inputs: Sequence[Any]) -> bool:
    """Dynamo's fake then has the shape that the input will end with."""
    fakes = (node.meta.get("example_value") for node in graph.find_nodes(op="placeholder"))
    pairs = ((fake, real) for fake, real in zip(fakes, inputs, strict=False) if has_memory(fake) and has_memory(real))
    return any(
        fake.dim() != real.dim()
        or any(type(a) is type(b) is int and a != b for a, b in zip(fake.shape, real.shape, strict=True))
        for fake, real in pairs
    )


def memories(nodes: Iterable[fx.Node]) -> set[int]:
    """That of the tensors that Dynamo found the nodes to give."""
    examples = tree_leaves([node.meta.get("example_value") for node in nodes])
    return set(map(memory_of, filter(has_memory, examples)))


@contextmanager
def tracing() -> Iterator[None]:
    """Keeps fakes from the user's saved-tensor hooks, and restores the settings that a graph's nodes change."""
    was_cached = torch.is_autocast_cache_enabled()
    # A cast that autocast remembered would be hidden from the trace.
    torch.set_autocast_cache_enabled(False)
    try:
        with (
            torch.set_grad_enabled(torch.is_grad_enabled()),
            # The trace takes its being off as the sign of an autograd.Function within the graph, not around it.
            torch.autograd.forward_ad._set_fwd_grad_enabled(True),
            _disable_saved_tensors_hooks_during_tracing(),
        ):
            yield
    finally:
        torch.set_autocast_cache_enabled(was_cached)

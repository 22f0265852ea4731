"""The GPU benchmark's decoding: a token at a time through a model of Llama 3.2 1B's shape, with random weights.

einfuse reads it from a file with the operators that onnxruntime-genai's builder writes, and keeps its cache in a
state. PyTorch writes to a static cache. Each chooses its next token on the device, and waits only after many.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import einfuse
import numpy as np
import onnx
import torch
from gpu_harness import Bench, Case, Recipe, Timing, Way
from onnx import TensorProto, helper
from torch import Tensor
from torch.nn.functional import linear, rms_norm, scaled_dot_product_attention, silu

# How many 4-bit weights share a scale.
BLOCK = 32
EPSILON = 1e-5
# The slots after the prompt, which must outlast all the runs that are timed.
ROOM = 128
TYPES = {torch.bfloat16: TensorProto.BFLOAT16, torch.uint8: TensorProto.UINT8, torch.int64: TensorProto.INT64}

Product = Callable[[Tensor], Tensor]


@dataclass
class Shape:
    layers: int = 16
    hidden: int = 2048
    inner: int = 8192
    heads: int = 32
    key_heads: int = 8
    words: int = 128256
    prompt: int = 1024

    @property
    def width(self) -> int:
        return self.hidden // self.heads


def mark_static(*tensors: Tensor) -> None:
    """A CUDA graph would otherwise copy them in for each run."""
    for tensor in tensors:
        torch._dynamo.mark_static_address(tensor)


class Matrix:
    """Weights with a row for each output. In int4 they are levels about 8, with a scale for each block."""

    def __init__(self, bench: Bench, rows: int, columns: int, is_int4: bool) -> None:
        self.levels: Tensor | None = None
        if is_int4:
            self.levels = torch.randint(1, 16, (rows, columns // BLOCK, BLOCK), dtype=torch.uint8, device=bench.device)
            self.scales = (1 + bench.random(rows, columns // BLOCK).abs() / 4) / (5 * columns**0.5)
            self.values = ((self.levels.to(self.scales) - 8) * self.scales[..., None]).flatten(1)
        else:
            self.values = bench.random(rows, columns) / columns**0.5
        mark_static(self.values)

    @property
    def nbytes(self) -> int:
        return self.values.nbytes if self.levels is None else self.levels.numel() // 2 + self.scales.nbytes

    def exact(self) -> Product:
        return lambda x: linear(x, self.values.float())

    def plain(self) -> Product:
        return lambda x: linear(x, self.values)

    def packed(self) -> Product:
        """By PyTorch's own kernel for 4-bit weights, which takes the high half of a byte first."""
        assert self.levels is not None
        weights = torch._convert_weight_to_int4pack((self.levels[..., ::2] << 4 | self.levels[..., 1::2]).flatten(1), 8)
        scales_and_zeros = torch.stack([self.scales.T, torch.zeros_like(self.scales.T)], -1).contiguous()
        mark_static(weights, scales_and_zeros)
        return lambda x: torch._weight_int4pack_mm(x, weights, BLOCK, scales_and_zeros)


class Writer:
    """Builds an ONNX graph whose weights go straight to a file beside it."""

    def __init__(self, data: BinaryIO) -> None:
        self.data = data
        self.nodes: list[onnx.NodeProto] = []
        self.weights: list[TensorProto] = []

    def weight(self, tensor: Tensor) -> str:
        proto = TensorProto(name=f"weight{len(self.weights)}", data_type=TYPES[tensor.dtype], dims=tensor.shape)
        proto.data_location = TensorProto.EXTERNAL
        for key, value in {
            "location": Path(self.data.name).name,
            "offset": self.data.tell(),
            "length": tensor.nbytes,
        }.items():
            proto.external_data.add(key=key, value=str(value))
        self.data.write(tensor.contiguous().cpu().flatten().view(torch.uint8).numpy().data)
        self.data.write(bytes(-self.data.tell() % 64))
        self.weights.append(proto)
        return str(proto.name)

    def integers(self, value: int | list[int]) -> str:
        return self.node("Constant", value=onnx.numpy_helper.from_array(np.array(value, np.int64)))

    def node(self, operator: str, *inputs: str, outputs: Sequence[str] = (), **attributes: Any) -> str:
        """Gives the first output, which comes before those that are named."""
        domain, _, operator = operator.rpartition(".")
        names = [f"value{len(self.nodes)}", *outputs]
        self.nodes.append(helper.make_node(operator, inputs, names, domain=domain, **attributes))
        return names[0]

    def matrix(self, matrix: Matrix) -> list[str]:
        if matrix.levels is None:
            return [self.weight(matrix.values)]
        return [self.weight(matrix.levels[..., ::2] | matrix.levels[..., 1::2] << 4), self.weight(matrix.scales)]

    def product(self, x: str, matrix: Matrix, names: Sequence[str] = ()) -> str:
        (rows, columns), names = matrix.values.shape, names or self.matrix(matrix)
        if matrix.levels is None:
            return self.node("MatMul", x, self.node("Transpose", *names, perm=[1, 0]))
        return self.node("com.microsoft.MatMulNBits", x, *names, K=columns, N=rows, bits=4, block_size=BLOCK)

    def look_up(self, ids: str, matrix: Matrix, names: Sequence[str]) -> str:
        if matrix.levels is None:
            return self.node("Gather", *names, ids)
        levels = self.node("Reshape", names[0], self.integers([len(matrix.values), -1]))
        layout: dict[str, Any] = {"bits": 4, "block_size": BLOCK, "gather_axis": 0, "quantize_axis": 1}
        return self.node("com.microsoft.GatherBlockQuantized", levels, ids, names[1], **layout)

    def norm(self, x: str, gain: Tensor) -> str:
        return self.node("SimplifiedLayerNormalization", x, self.weight(gain), axis=-1, epsilon=EPSILON)


class Decoder:
    def __init__(self, bench: Bench, shape: Shape, is_int4: bool) -> None:
        self.bench, self.shape, hidden = bench, shape, shape.hidden
        # Each layer has Q, K and V in one, the attention's output, the gate, up and down.
        sizes = [(hidden + 2 * shape.key_heads * shape.width, hidden), (hidden, hidden)]
        sizes += [(shape.inner, hidden), (shape.inner, hidden), (hidden, shape.inner)]
        self.layers = [[Matrix(bench, *size, is_int4) for size in sizes] for _ in range(shape.layers)]
        self.words = Matrix(bench, shape.words, hidden, is_int4)
        self.gains = [1 + bench.random(hidden) / 50 for _ in range(2 * shape.layers + 1)]
        rates = 5e5 ** -(torch.arange(0, shape.width, 2, device=bench.device) / shape.width)
        angles = torch.arange(shape.prompt + ROOM, device=bench.device)[:, None] * rates
        self.cos, self.sin = angles.cos().bfloat16(), angles.sin().bfloat16()
        self.names = [f"{layer}.{kind}" for layer in range(shape.layers) for kind in ("key", "value")]
        self.past = [bench.random(1, shape.key_heads, shape.prompt, shape.width) for _ in self.names]

    @property
    def traffic(self) -> int:
        matrices = [self.words, *(matrix for layer in self.layers for matrix in layer)]
        return sum(part.nbytes for part in [*matrices, *self.past])

    def in_pytorch(self, product: Callable[[Matrix], Product], dtype: torch.dtype) -> Callable[..., Any]:
        """A function from a token and its position to the logits and the next token, with a cache of its own."""
        shape, head = self.shape, product(self.words)
        layers = [[product(matrix) for matrix in layer] for layer in self.layers]
        caches = [torch.nn.functional.pad(past.to(dtype), (0, 0, 0, ROOM)) for past in self.past]
        mark_static(*caches, self.cos, self.sin, *self.gains)

        def norm(x: Tensor, number: int) -> Tensor:
            return rms_norm(x, [shape.hidden], self.gains[number].to(dtype), EPSILON)

        def step(token: Tensor, position: Tensor) -> tuple[Tensor, Tensor]:
            x, cos, sin = self.words.values[token].to(dtype), self.cos[position], self.sin[position]
            seen = (torch.arange(shape.prompt + ROOM, device=x.device) <= position)[None, None, None]
            for n, (project, output, gate, up, down) in enumerate(layers):
                heads = project(norm(x, 2 * n)).view(1, -1, 1, shape.width)
                low, high = heads[:, : -shape.key_heads].chunk(2, -1)
                turned = torch.cat([low * cos - high * sin, high * cos + low * sin], -1)
                keys = caches[2 * n].index_copy_(2, position, turned[:, shape.heads :])
                values = caches[2 * n + 1].index_copy_(2, position, heads[:, -shape.key_heads :])
                # The heads that share keys stand as the queries of one head.
                queries = turned[:, : shape.heads].reshape(1, shape.key_heads, -1, shape.width)
                x = x + output(scaled_dot_product_attention(queries, keys, values, seen).reshape(1, -1))
                y = norm(x, 2 * n + 1)
                x = x + down(silu(gate(y)) * up(y))
            logits = head(norm(x, -1))
            return logits, logits.argmax(-1)

        return step

    def first_step(self) -> list[Tensor]:
        return [torch.tensor([value], device=self.bench.device) for value in (1, self.shape.prompt)]

    def peer(self, product: Callable[[Matrix], Product]) -> tuple[Sequence[Tensor], Callable[[], Timing]]:
        step = self.bench.with_graphs(self.in_pytorch(product, torch.bfloat16), "inductor")
        token, position = self.first_step()

        def advance() -> None:
            token.copy_(step(token, position)[1])
            position.add_(1)

        for _ in range(2):
            step(token, position)
        return step(token, position)[:1], partial(self.bench.loop_time, advance)

    def save(self, path: Path) -> None:
        shape = self.shape
        with path.with_suffix(".data").open("wb") as data:
            graph = Writer(data)
            words, tables = graph.matrix(self.words), [graph.weight(self.cos), graph.weight(self.sin)]
            last = graph.node(
                "Sub", graph.node("ReduceSum", "mask", graph.integers([1]), keepdims=0), graph.integers([1])
            )
            total = graph.node("Gather", graph.node("Shape", "mask"), graph.integers(1))
            lengths = [graph.node("Cast", length, to=TensorProto.INT32) for length in (last, total)]
            heads = {"num_heads": shape.heads, "kv_num_heads": shape.key_heads, "do_rotary": 1}
            x = graph.look_up("token", self.words, words)
            for n, (project, output, gate, up, down) in enumerate(self.layers):
                past, present = (
                    [f"{when}.{name}" for name in self.names[2 * n : 2 * n + 2]] for when in ("past", "present")
                )
                inputs = [graph.product(graph.norm(x, self.gains[2 * n]), project), "", "", *past, *lengths, *tables]
                attended = graph.node("com.microsoft.GroupQueryAttention", *inputs, outputs=present, **heads)
                x = graph.node("Add", x, graph.product(attended, output))
                y = graph.norm(x, self.gains[2 * n + 1])
                gated = graph.product(y, gate)
                inner = graph.node("Mul", graph.node("Mul", gated, graph.node("Sigmoid", gated)), graph.product(y, up))
                x = graph.node("Add", x, graph.product(inner, down))
            logits = graph.product(graph.norm(x, self.gains[-1]), self.words, words)
        graph.nodes.append(helper.make_node("Identity", [logits], ["logits"]))
        graph.nodes.append(helper.make_node("ArgMax", [logits], ["next"], axis=-1, keepdims=0))

        port, half, whole = helper.make_tensor_value_info, TensorProto.BFLOAT16, TensorProto.INT64
        given = [port("token", whole, [1, 1]), port("mask", whole, [1, "total"])]
        outputs = [port("logits", half, [1, 1, shape.words]), port("next", whole, [1, 1])]
        for ports, when, length in [(given, "past", "past"), (outputs, "present", "total")]:
            ports += [port(f"{when}.{name}", half, [1, shape.key_heads, length, shape.width]) for name in self.names]
        opsets = [helper.make_opsetid("", 22), helper.make_opsetid("com.microsoft", 1)]
        onnx.save(
            helper.make_model(
                helper.make_graph(graph.nodes, "decoder", given, outputs, graph.weights), opset_imports=opsets
            ),
            path,
        )

    def in_session(self) -> tuple[Sequence[Tensor], Callable[[], Timing]]:
        self.save(path := self.bench.new_folder() / "decoder.onnx")
        session = einfuse.Session(path, "cuda", precision="bf16")
        initial = {f"past.{name}": past.cpu() for name, past in zip(self.names, self.past, strict=True)}
        state = session.state({"past.*": "present.*"}, initial)
        token, length = session.upload(np.ones((1, 1), np.int64)), self.shape.prompt

        def advance() -> Any:
            nonlocal token, length
            length += 1
            results = session.run({"token": token, "mask": np.ones((1, length), np.int64)}, state=state, wait=False)
            token = results["next"]
            return results["logits"]

        def time() -> Timing:
            timing = self.bench.loop_time(advance)
            # This raises any error that the queued runs met.
            session.wait()
            return timing

        logits = torch.from_numpy(np.asarray(advance()).astype(np.float32))[0]
        for _ in range(2):
            advance()
        session.wait()
        return [logits], time


def decode(is_int4: bool, bench: Bench) -> Iterator[Recipe]:
    shape = Shape(1, 64, 64, 2, 1, 40, 12) if bench.tiny else Shape()

    def make() -> Case:
        decoder = Decoder(bench, shape, is_int4)
        expected = decoder.in_pytorch(Matrix.exact, torch.float32)(*decoder.first_step())[:1]
        peers = {"torch.compile, bf16": partial(decoder.peer, Matrix.plain)}
        if is_int4:
            peers["torch.compile, int4"] = partial(decoder.peer, Matrix.packed)
        ways = [Way("session", decoder.in_session)]
        return Case(expected, peers, ways, traffic=decoder.traffic, most_ms=0.6 if is_int4 else 1.1)

    yield f"A token after {shape.prompt}, {shape.layers} layers, {'int4' if is_int4 else 'bf16'}", make

"""The parts of the CPU benchmarks that run in a process of their own: making a model, and serving another runtime.

Each imports its libraries when it is called, so that none counts towards another's peak memory.
"""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from cpu_harness import peak_mib
from safetensors.numpy import load_file, save_file

GENERATED_TOKENS = 64
RANDOM = np.random.default_rng(0)

Tensors = dict[str, Any]


def normal(*shape: int) -> Any:
    return RANDOM.standard_normal(shape, dtype=np.float32)


def save(folder: Path, nodes: list[Any], inputs: dict[str, Any], weights: dict[str, Any], shape: list[int]) -> None:
    """Writes a model whose output is `y`, and its inputs."""
    import onnx
    from onnx import helper, numpy_helper

    declared = [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, x.shape) for name, x in inputs.items()]
    output = helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, shape)
    constants = [numpy_helper.from_array(np.asarray(value), name) for name, value in weights.items()]
    graph = helper.make_graph(nodes, folder.name, declared, [output], constants)
    onnx.save(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), folder / "model.onnx"
    )
    save_file(inputs, folder / "inputs.safetensors")


def make_product(folder: Path, rows: int, size: int) -> None:
    from onnx.helper import make_node

    nodes = [make_node("MatMul", ["x", "w"], ["y"])]
    save(folder, nodes, {"x": normal(rows, size)}, {"w": normal(size, size)}, [rows, size])


def make_attention(folder: Path, heads: int, tokens: int, mask: str) -> None:
    """Heads of 64, spelled out as an exporter does."""
    from onnx.helper import make_node

    weights: dict[str, Any] = {"scale": np.float32(0.125)}
    nodes = [
        make_node("Transpose", ["k"], ["kt"], perm=[0, 1, 3, 2]),
        make_node("MatMul", ["q", "kt"], ["product"]),
        make_node("Mul", ["product", "scale"], ["unmasked"]),
    ]
    if mask == "causal":
        positions = np.arange(tokens)
        weights |= {"query": positions[:, None], "key": positions, "hidden": np.float32(-np.inf)}
        nodes.append(make_node("LessOrEqual", ["key", "query"], ["visible"]))
        nodes.append(make_node("Where", ["visible", "unmasked", "hidden"], ["causal"]))
    nodes += [make_node("Softmax", [mask], ["p"], axis=-1), make_node("MatMul", ["p", "v"], ["y"])]
    shape = [1, heads, tokens, 64]
    save(folder, nodes, {name: normal(*shape) for name in "qkv"}, weights, shape)


def make_training(folder: Path, heads: int, tokens: int, mask: str) -> None:
    """Attention, with the gradient of its output among the inputs."""
    make_attention(folder, heads, tokens, mask)
    inputs = {name: normal(1, heads, tokens, 64) for name in ["q", "k", "v", "grad_output.y"]}
    save_file(inputs, folder / "inputs.safetensors")


def random_text(batch: int, length: int) -> Tensors:
    ids = RANDOM.integers(1000, 30000, (batch, length))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}


def make_minilm(folder: Path) -> None:
    from huggingface_hub import hf_hub_download

    (folder / "model.onnx").symlink_to(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    save_file(random_text(2, 64), folder / "inputs.safetensors")


def make_requests(folder: Path, count: int) -> None:
    for number in range(count):
        save_file(random_text(int(RANDOM.integers(1, 9)), int(RANDOM.integers(8, 257))), folder / f"{number:05}")


def make_first_sequence(folder: Path, batch: Path) -> None:
    save_file({name: x[:1] for name, x in load_file(batch).items()}, folder / "inputs.safetensors")


def generate(run: Callable[[Tensors], Tensors], inputs: Tensors) -> list[int]:
    """Greedy decoding of one sequence, from its last token and the cache of those before it."""
    chosen = []
    for _ in range(GENERATED_TOKENS):
        outputs = run(inputs)
        chosen.append(int(outputs.pop("logits").argmax()))
        inputs = {name.replace("present", "past_key_values"): x for name, x in outputs.items()} | {
            **{name: x + 1 for name, x in inputs.items() if name == "position_ids"},
            "input_ids": np.array([chosen[-1:]]),
            "attention_mask": np.append(inputs["attention_mask"], [[1]], axis=1),
        }
    return chosen


def serve(run: Callable[[Tensors], Tensors], **greeting: object) -> None:
    """Answers each line `[command, inputs file]` with a line of JSON."""
    print(json.dumps(greeting), flush=True)
    loaded, inputs = None, {}
    for command, path in map(json.loads, sys.stdin):
        if path != loaded:
            loaded, inputs = path, load_file(path)
        started = time.perf_counter()
        result = generate(run, inputs) if command == "generate" else run(inputs)
        ms = 1e3 * (time.perf_counter() - started)
        print(json.dumps({"ms": ms, "tokens": result if command == "generate" else None}), flush=True)
        del result


def serve_onnxruntime(model: Path, threads: int) -> None:
    python_mib = peak_mib("self")
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    started = time.perf_counter()
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    ms = 1e3 * (time.perf_counter() - started)
    names = [output.name for output in session.get_outputs()]

    def run(inputs: Tensors) -> Tensors:
        return dict(zip(names, session.run(names, inputs), strict=True))

    serve(run, ms=ms, name=f"onnxruntime {onnxruntime.__version__}", python_mib=python_mib)


def serve_torch(threads: int, mask: str) -> None:
    """The fused attention and its gradients. It fails rather than fall back on another kernel."""
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel

    def run(inputs: Tensors) -> Tensors:
        q, k, v = (torch.from_numpy(inputs[name]).requires_grad_() for name in "qkv")
        y = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=mask == "causal")
        gradients = torch.autograd.grad(y, [q, k, v], torch.from_numpy(inputs["grad_output.y"]))
        return dict(zip("qkv", gradients, strict=True))

    torch.set_num_threads(threads)
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        serve(run, name=f"PyTorch {torch.__version__}")


def main() -> None:
    match sys.argv[1:]:
        case ["onnxruntime", model, threads]:
            serve_onnxruntime(Path(model), int(threads))
        case ["torch", threads, mask]:
            serve_torch(int(threads), mask)
        case ["make", folder, "training", heads, length, mask]:
            make_training(Path(folder), int(heads), int(length), mask)
        case ["make", folder, "attention", heads, length, mask]:
            make_attention(Path(folder), int(heads), int(length), mask)
        case ["make", folder, "product", rows, size]:
            make_product(Path(folder), int(rows), int(size))
        case ["make", folder, "requests", count]:
            make_requests(Path(folder), int(count))
        case ["make", folder, "first-sequence", batch]:
            make_first_sequence(Path(folder), Path(batch))
        case ["make", folder, "minilm"]:
            make_minilm(Path(folder))
        case _:
            sys.exit("This is a part of cpu.py and attention_backward.py; run those instead.")


if __name__ == "__main__":
    main()

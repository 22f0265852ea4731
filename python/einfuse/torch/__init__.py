"""Reports on `torch.compile(model, backend="einfuse")`, which itself needs no import.

Inside, `_partition` walks Dynamo's graph and cuts it where PyTorch must step in. `_trace` follows the ATen operators
that each node calls, `_functional` has PyTorch remove their aliases and writes, and `_operators` spells what is left
as ONNX in a `_graph`. `_export` cuts that into `_stages`, each of which a `_segment` runs, forward and backward.
"""

from ._reports import explain, kernels, plans

__all__ = ["explain", "kernels", "plans"]

"""Runs torch.compile's plans on the simulator. PyTorch cannot use it, so the tensors stay on the host."""

import sys
from pathlib import Path

import torch

sys.path.append(str(Path(__file__).parents[1]))

from comparing import check, count, variable
from einfuse.torch import _segment

# PyTorch must look for a driver before the simulator is loaded, or it would take that for one.
torch.cuda.is_available()
settings = _segment.settings
_segment.settings = lambda device: settings(torch.device("cuda:0"))


def model(x, weight):
    x = torch.nn.functional.conv1d(x, weight)
    return (x @ x.mT / 8).softmax(-1) @ x


torch.manual_seed(0)
x, weight = variable(1, 4, 17, dtype=torch.float32), variable(8, 4, 2, dtype=torch.float32)
for precision, expected in [("highest", "f32"), ("high", "tf32")]:
    torch.set_float32_matmul_precision(precision)
    plans = check(model, x, weight, tolerance=0.2)
    assert {plan["target"] for plan in plans} == {"sm_90"} and count(plans, "attention_backward") >= 2
    found = {step["kind"]: step["precision"] for step in plans[0]["steps"] if "precision" in step}
    assert found == {"conv": "tf32", "attention": expected}, found

plans = check(
    lambda x: x @ x.mT, variable(8, 16, dtype=torch.float32), tolerance=0.2, mode="max-autotune", options=None
)
assert len(plans) == 2 and all("tuned: " in str(plan["steps"]) for plan in plans)

"""A cut-down tagger on the simulator, against onnxruntime. Its LSTMs are too wide for one block in `f32`."""

import sys
from pathlib import Path

import numpy as np
from driver import count

sys.path.append(str(Path(__file__).parents[1]))

from test_recurrent import check_tagger

session = check_tagger("cuda", 80, [(3, 2)])
launches = []
for frames in (2, 5):
    before = count("launches")
    np.asarray(session.run({"x": np.ones((frames, 1, 8), np.float32)})["x2"])
    launches.append(count("launches") - before)
assert launches[0] == launches[1] <= 9, launches

check_tagger("cuda", 80, [(3, 2)], 3e-3, precision="f16")

"""The GPU benchmark's rows, which must not take each other down."""

import subprocess
import sys
from pathlib import Path


def test_a_row_that_crashes_or_hangs_loses_only_itself():
    tests = Path(__file__).parent
    subprocess.run([sys.executable, tests / "programs/turns.py", tests.parent.parent / "benches"], check=True)

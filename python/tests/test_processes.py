"""What needs processes of its own: the programs beside this file, and the manual's examples."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PROGRAMS = Path(__file__).parent / "programs"
SIMULATOR = os.environ.get("EINFUSE_SIMULATOR", ROOT / "target/debug/libeinfuse_simulator.so")


def run(program, *arguments, **environment):
    command = [sys.executable, PROGRAMS / program, *arguments]
    subprocess.run(command, env=os.environ | environment, check=True, timeout=600)


def test_dlpack_and_streams_on_the_simulator(tmp_path):
    """NVRTC must be found through `sys.path` alone."""
    # PyTorch chooses that NVRTC, so the driver must take any PTX of its major version.
    driver = {"EINFUSE_LIBCUDA": SIMULATOR, "EINFUSE_SIMULATOR_DRIVER_VERSION": "13990"}
    run("device_tensors.py", tmp_path, EINFUSE_CUDA_LIBS="", VIRTUAL_ENV=tmp_path, **driver)


def test_calls_on_other_streams_and_in_outer_graphs():
    run("streams.py", EINFUSE_LIBCUDA=SIMULATOR)


def test_the_cuda_provider_on_the_simulator():
    run("simulated_service.py", EINFUSE_LIBCUDA=SIMULATOR)


def test_a_child_that_is_forked_at_any_moment_can_work(tmp_path):
    run("forks.py", tmp_path)


def test_training_on_the_simulator():
    run("simulated_training.py", EINFUSE_LIBCUDA=SIMULATOR)


def test_quantised_models_on_the_simulator():
    for arch, precisions in [("sm_80", ["f32"]), ("sm_90", ["bf16", "f16"])]:
        settings = {"EINFUSE_SIMULATOR_ARCH": arch, "EINFUSE_SIMULATOR_STRICT": "1"}
        run("simulated_quantised.py", *precisions, EINFUSE_LIBCUDA=SIMULATOR, **settings)


def test_programs_of_plans_on_the_simulator():
    # Without conftest.py, which would import PyTorch.
    tests = ["test_programs.py", "test_speech.py::test_a_voice_says_any_sentence_with_the_plans_of_its_first"]
    command = [sys.executable, "-m", "pytest", "--noconftest", "-q", *(Path(__file__).with_name(t) for t in tests)]
    settings = {"EINFUSE_LIBCUDA": SIMULATOR, "DEVICE_UNDER_TEST": "cuda"}
    subprocess.run(command, env=os.environ | settings, check=True, timeout=600)


def test_a_tagger_on_the_simulator():
    settings = {"EINFUSE_SIMULATOR_ARCH": "sm_86", "EINFUSE_SIMULATOR_STRICT": "1"}
    run("simulated_recurrent.py", EINFUSE_LIBCUDA=SIMULATOR, **settings)


def test_two_ddp_processes_match_one(tmp_path):
    run("data_parallel.py", tmp_path, GLOO_SOCKET_IFNAME="lo")


@pytest.mark.parametrize("page", ["docs/python.md", "docs/pytorch.md", "docs/folds.md"])
def test_the_manuals_examples(monkeypatch, page):
    monkeypatch.chdir(ROOT)
    examples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert examples
    for example in examples:
        exec(compile(example, page, "exec"), {"__name__": "example"})

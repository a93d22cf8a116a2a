"""The examples run as a user runs them, and reach what they promise."""

import os
import re
import runpy
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

from jaxops.cuda import runtime

EXAMPLES = Path(__file__).parents[1] / "examples"

pytestmark = pytest.mark.slow


def run(script, *arguments, needs):
    if missing := [module for module in needs if not find_spec(module)]:
        pytest.skip(f"needs {', '.join(missing)}")
    # The test process may hold most of the GPU's memory already.
    environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    command = [sys.executable, EXAMPLES / script, *arguments]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_tone_curve_recovers_every_parameter_within_one_percent(tmp_path):
    picture = tmp_path / "curves.png"
    output = run("tone_curve.py", picture, needs=["matplotlib", "optax", "skimage"])
    rows = re.findall(r"(?:red|green|blue) +(\S+) +(\S+)", output)
    assert len(rows) == 12
    for true, fitted in rows:
        assert float(fitted) == pytest.approx(float(true), rel=0.01)
    assert picture.read_bytes().startswith(b"\x89PNG")


def test_the_ecosystems_rates_are_recovered_with_and_without_fuse(tmp_path):
    picture = tmp_path / "rates.png"
    output = run("ecosystems.py", picture, "--systems", "32", needs=["matplotlib", "optax"])
    errors = re.findall(r"off by ([\d.]+)%", output)
    assert len(errors) == 2 and max(map(float, errors)) < 1
    assert picture.read_bytes().startswith(b"\x89PNG")


def test_digits_reaches_95_percent_on_held_out_images():
    output = run("digits.py", needs=["flax", "optax", "sklearn"])
    (accuracy,) = re.findall(r"Test accuracy.*: ([\d.]+)%", output)
    assert float(accuracy) >= 95


def test_the_transformer_learns_alike_with_and_without_fuse():
    output = run("transformer.py", "--steps", "40", needs=["flax", "optax", "tqdm"])
    plain, fused = np.float32(re.findall(r"Loss up to step \d+ +(\S+) +(\S+)", output)).T
    assert fused[-1] < 0.75 * fused[0]
    np.testing.assert_allclose(fused, plain, rtol=0.02)
    assert re.search(r"Step time.*\nPeak memory", output)


def test_the_graph_network_finds_the_communities_with_and_without_fuse():
    accuracies = re.findall(r"accuracy ([\d.]+)%", run("graph_network.py", needs=["flax", "optax"]))
    assert len(accuracies) == 2 and min(map(float, accuracies)) > 90


# The examples of a user's operator, with how many comparisons each prints.
OPERATORS = {"bessel.py": 6, "lambert_w.py": 2}


@pytest.mark.parametrize("script", OPERATORS)
def test_a_users_operator_agrees_with_scipy(script):
    errors = re.findall(r"within (\S+) of SciPy", run(script, needs=[]))
    assert len(errors) == OPERATORS[script]
    assert np.max(np.float32(errors)) < 1e-5


@pytest.mark.emulated
@pytest.mark.parametrize("script", OPERATORS)
def test_and_so_does_its_kernel(script):
    runtime.locate_nvrtc()
    assert runpy.run_path(str(EXAMPLES / script))["main"]() == 0

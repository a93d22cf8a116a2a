"""The examples run as a user runs them, and reach what they promise."""

import os
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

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


def test_digits_reaches_95_percent_on_held_out_images():
    output = run("digits.py", needs=["flax", "optax", "sklearn"])
    (accuracy,) = re.findall(r"Test accuracy.*: ([\d.]+)%", output)
    assert float(accuracy) >= 95

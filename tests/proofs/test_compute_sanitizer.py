"""NVIDIA's compute-sanitizer finds nothing in any kind of kernel, and does find planted faults.

Each test runs this module as a script under the tool.
"""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from jaxops.cuda.dtypes import F32
from tests.engine import kinds
from tests.engine.cases import Case, check_through_the_handler, edited, execute

pytestmark = pytest.mark.proof

OURS = ["--kernel-name", "kns=jaxops"]
# initcheck must see every write, whoever makes it.
OPTIONS = {"memcheck": [*OURS, "--padding", "256"], "racecheck": OURS, "initcheck": []}

SIZE = 250  # XLA's usual allocators would round this up, and hide an element too many.
PLANTED_SOURCE = """
struct Buffers {{ float *x, *y; }};
extern "C" __global__ void jaxops_probe(Buffers b) {{
  volatile __shared__ float s[256];
  const int i = threadIdx.x;
  {}
}}
"""
# A fault for each tool, and what the tool calls it.
PLANTED = {
    "memcheck": (f"if (i <= {SIZE}) b.y[i] = 0;", "Invalid __global__ write"),
    "racecheck": (f"s[i] = i; if (i < {SIZE}) b.y[i] = s[255 - i];", "Race reported"),
    "initcheck": (f"if (i < {SIZE}) b.y[i] += 1;", "Uninitialized __global__ memory read"),
}


def sanitize(tool, job):
    command = ["compute-sanitizer", "--tool", tool, *OPTIONS[tool], "--error-exitcode", "9"]
    command += ["--report-api-errors", "no"]  # XLA probes the driver with calls that may fail.
    settings = {
        "XLA_PYTHON_CLIENT_ALLOCATOR": "platform",  # Each buffer is an allocation of its own.
        "XLA_FLAGS": "--xla_gpu_enable_command_buffer=",
    }
    return subprocess.run(
        [*command, sys.executable, "-m", __name__, job],
        env=os.environ | settings,
        cwd=Path(__file__).parents[2],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=300,
    )


@pytest.mark.parametrize("tool", OPTIONS)
def test_every_kind_of_kernel_is_clean(tool):
    done = sanitize(tool, "kinds")
    assert done.returncode == 0, done.stdout[:6000]
    assert f"{len(kinds.kinds())} kinds are right" in done.stdout
    assert "SUMMARY: 0 " in done.stdout, done.stdout[:6000]


@pytest.mark.parametrize("tool", OPTIONS)
def test_the_tool_watches_our_kernels(tool):
    output = sanitize(tool, tool).stdout
    assert PLANTED[tool][1] in output and "jaxops_probe" in output, output[:6000]


def run(job):
    if job == "kinds":
        check_through_the_handler(kinds.kinds())
        print(f"{len(kinds.kinds())} kinds are right")
    else:
        case = Case((SIZE,), F32, inputs=((),), outputs=((),))
        source = PLANTED_SOURCE.format(PLANTED[job][0])
        execute([edited(case.launch, source=source, stages=np.int64([1, 256]))], [case.data()])


if __name__ == "__main__":
    run(sys.argv[1])

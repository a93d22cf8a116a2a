"""NVIDIA's compute-sanitizer finds nothing in any kind of kernel, and does find planted faults.

Each test runs this module as a script under the tool.
"""

import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from jaxops.cuda import runtime
from jaxops.ir.types import F32
from tests.engine import kinds, loop_kinds, on_device, row_kinds, view_kinds
from tests.engine.cases import Case, edited

pytestmark = pytest.mark.proof

TOOLS = {"memcheck": ["--padding", "256"], "racecheck": [], "initcheck": []}

SIZE = 250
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


def sanitize(tool, job=None, module=__name__, options=(), settings=(("JAX_PLATFORMS", "cpu"),)):
    command = [
        "compute-sanitizer",
        "--tool",
        tool,
        *TOOLS.get(tool, ()),
        *options,
        "--error-exitcode",
        "9",
    ]
    return subprocess.run(
        [*command, sys.executable, "-m", module, *filter(None, [job])],
        env=os.environ | dict(settings),
        cwd=Path(__file__).parents[2],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=300,
    )


@pytest.mark.parametrize("tool", TOOLS)
def test_every_kind_of_kernel_is_clean(tool):
    done = sanitize(tool, "kinds")
    assert done.returncode == 0, done.stdout[:6000]
    assert re.search(r"[1-9]\d+ launches are right", done.stdout), done.stdout[:6000]
    assert "SUMMARY: 0 " in done.stdout, done.stdout[:6000]


@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "synccheck"])
@pytest.mark.parametrize(("kind", "kernels"), [("attention", "attention"), ("indexing", "")])
def test_every_kind_that_runs_through_xla_is_clean(kind, kernels, tool):
    """XLA's own kernels are not watched, so initcheck would miss their writes."""
    options = "--kernel-name", f"kns=jaxops_{kernels}", "--report-api-errors", "no"
    settings = {
        "XLA_PYTHON_CLIENT_ALLOCATOR": "platform",
        "XLA_FLAGS": "--xla_gpu_autotune_level=0",
    }
    done = sanitize(tool, module=f"tests.{kind}.kinds", options=options, settings=settings)
    assert done.returncode == 0, done.stdout[:6000]
    assert re.search(r"[1-9]\d+ launches have run", done.stdout), done.stdout[:6000]
    assert "SUMMARY: 0 " in done.stdout, done.stdout[:6000]


@pytest.mark.parametrize("tool", TOOLS)
def test_the_tool_watches_our_kernels(tool):
    output = sanitize(tool, tool).stdout
    assert PLANTED[tool][1] in output and "jaxops_probe" in output, output[:6000]


def run(job):
    runtime.locate_nvrtc()
    on_device.start()
    if job == "kinds":
        rows = row_kinds.EVERY if on_device.start() >= 90 else row_kinds.KINDS
        runs = [
            (case, case.launch, aligned)
            for case in [*kinds.kinds(), *rows, *view_kinds.every(), *loop_kinds.every()]
            for aligned in (True, False)
        ]
    else:
        case = Case((SIZE,), F32, inputs=((),), outputs=((),))
        source = PLANTED_SOURCE.format(PLANTED[job][0])
        runs = [(case, edited(case.launch, source=source, stages=np.int64([1, 256])), True)]
    with ThreadPoolExecutor() as pool:
        cubins = pool.map(lambda run: on_device.build(*run[1:]), runs)
        for each, cubin in zip(runs, cubins, strict=True):
            on_device.check(*each, cubin)
    print(f"{len(runs)} launches are right")


if __name__ == "__main__":
    run(sys.argv[1])

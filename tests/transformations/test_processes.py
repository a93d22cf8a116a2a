"""What needs a second process: jax.distributed, the persistent cache, and loading an export."""

import contextlib
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxops
from tests.transformations import processes
from tests.transformations.cases import operands

pytestmark = pytest.mark.slow

EMULATED = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}


def run(*commands, env):
    """Runs the commands side by side, and returns what each printed."""
    with contextlib.ExitStack() as stack:
        started = []
        for command in commands:
            process = subprocess.Popen(
                [sys.executable, "-m", processes.__name__, *map(str, command)],
                cwd=Path(__file__).parents[2],
                env=os.environ | env,
                stdout=subprocess.PIPE,
                text=True,
            )
            started.append(stack.enter_context(process))
            stack.callback(process.kill)
        printed = [process.communicate(timeout=300)[0] for process in started]
    assert [process.returncode for process in started] == [0] * len(started)
    return [json.loads(text.splitlines()[-1]) for text in printed]


@pytest.fixture(scope="module")
def expected():
    return processes.train(None)[0]


@pytest.fixture
def kernels_env():
    """Where kernels run: on the GPU if there is one."""
    return {} if jax.default_backend() == "gpu" else EMULATED


def test_two_processes_take_the_step_that_one_does(expected):
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    for report in run(*(["distributed", port, rank] for rank in range(2)), env=EMULATED):
        for step in report["Auto"], report["Explicit"]:
            np.testing.assert_allclose(step["results"], expected, rtol=1e-5)
            assert step["rows"] == [3, 3, 3]
            assert set(step["collectives"]) == {"all-reduce"}


def test_a_second_process_hits_the_persistent_cache(tmp_path, kernels_env, expected):
    command = ["cached", tmp_path, "Auto", "Explicit"]
    (first,), (second,) = (run(command, env=kernels_env) for _ in range(2))
    assert second["hits"] >= 3
    assert (second["hits"], second["misses"]) == (first["hits"] + first["misses"], 0)
    for results, has_kernels in second["steps"]:
        assert has_kernels
        np.testing.assert_allclose(results, expected, rtol=1e-5)


@pytest.mark.emulated
def test_an_export_runs_in_a_process_that_never_traced_it(tmp_path, kernels_env, expected):
    step = jax.jit(processes.training_step)
    module = jax.export.export(step, disabled_checks=jaxops.export_checks())(*operands((12, 3)))
    assert "jaxops_pow_backward" in module.mlir_module()
    (tmp_path / "step").write_bytes(module.serialize())
    (results,) = run(["exported", tmp_path / "step"], env=kernels_env)
    np.testing.assert_allclose(results, expected, rtol=1e-5)

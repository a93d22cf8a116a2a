"""The benchmark's runner: errors, timings and the pool of workers."""

import os
import signal
import subprocess
import sys
import time
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks.results import Run
from benchmarks.runner import jax_runner, job, pool, timing
from benchmarks.workloads import loops
from tests.benchmark.common import ROOT, catalogue, small_copy


@pytest.mark.parametrize("wrong", [1.01, np.nan, np.inf])
def test_one_wrong_element_is_an_error(wrong):
    expected = jnp.ones(1000).at[:2].set(jnp.array([np.nan, np.inf]))
    assert jax_runner.relative_error(expected, expected, mean=False) == 0
    assert jax_runner.relative_error(expected.at[-1].set(wrong), expected, mean=False) > 0.009


def test_kernel_time_is_the_median_of_each_calls_sum():
    launches = [("map", 10.0), ("sum", 1.0), ("sum", 2.0)] * 5
    launches[6] = ("map", 500.0)
    expected = {"kernel_us": 13, "wall_us": 40, "kernels": {"map": 10, "sum": 3}, "launches": 3}
    assert timing.summarise(launches, 5, 40.0) == expected
    assert timing.summarise([("once", 9.0), *launches[1:]], 5, 40.0) == expected
    with pytest.raises(RuntimeError, match="no kernel"):
        timing.summarise([], 5, 40.0)


@pytest.mark.slow
def test_a_run_that_is_told_to_stop_has_saved_its_results_and_reports_them(tmp_path):
    pytest.importorskip("tqdm")
    saved = tmp_path / "run.json"
    command = [sys.executable, "-m", "benchmarks", "elementwise", "models", "--smoke"]
    command += ["--workers", "1", "--json", str(saved)]
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    with subprocess.Popen(command, cwd=ROOT, env=environment, stdout=subprocess.PIPE) as process:
        while process.poll() is None and not (saved.exists() and Run.load(saved).records[2:]):
            time.sleep(0.1)
        process.send_signal(signal.SIGTERM)
        text = process.communicate(timeout=60)[0].decode()
    assert process.returncode == 1
    assert "| softsign, float32 |" in text
    assert "ResNet-50" not in text


class RunsWhenUnpickled:
    def __init__(self, function, *args):
        self.call = function, args

    def __reduce__(self):
        return self.call


@pytest.mark.slow
def test_a_job_that_fails_crashes_or_hangs_does_not_stop_the_others(monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    good, method = small_copy(), job.KERNEL_TIME
    hanging = RunsWhenUnpickled(time.sleep, 600)
    jobs = [
        good,
        replace(good, suite="fails", method=replace(method, task="jax_runner:missing")),
        replace(good, suite="crashes", workload=RunsWhenUnpickled(os._exit, 3)),
        replace(good, suite="hangs", workload=hanging, method=replace(method, patience=0.01)),
    ]
    outcomes = list(pool.run(jobs, pool.Limits(workers=1, gpu_bytes=0, seconds=60)))
    replies = {each.suite: reply for each, reply in outcomes}
    assert len(outcomes) == len(jobs)
    assert replies["copy"]["correct"]
    assert "AttributeError" in replies["fails"]["failure"]
    assert "exit code 3" in replies["crashes"]["failure"]
    assert "time limit" in replies["hangs"]["failure"]


@pytest.mark.slow
def test_workers_that_cannot_start_fail_every_job_with_the_reason(monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    limits = pool.Limits(workers=1, gpu_bytes=2**36, seconds=60)
    failures = [reply["failure"] for _, reply in pool.run([small_copy()] * 3, limits)]
    assert len(failures) == 3
    assert all("JAX finds no GPU" in failure for failure in failures)


def needs_the_whole_gpu(x):
    if float(os.environ["XLA_CLIENT_MEM_FRACTION"]) < 0.5:
        raise MemoryError("Out of memory")
    return -x


@pytest.mark.slow
def test_a_job_that_runs_out_of_memory_gets_the_whole_gpu(monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    copy = small_copy()
    workload = replace(copy.workload, function=needs_the_whole_gpu, takes_ops=False)
    limits = pool.Limits(workers=2, gpu_bytes=0, seconds=60)
    ((_, reply),) = pool.run([replace(copy, workload=workload)], limits)
    assert reply["correct"]


def test_on_an_h200_every_model_starts_in_one_round():
    limits = pool.Limits(workers=16, gpu_bytes=143771 * 2**20, seconds=90)
    models = [each for each in catalogue() if each.method is job.TRAINING_TIME]
    assert limits.share(job.TRAINING_TIME.process)[0] >= len(models) > 0


@pytest.mark.parametrize("mode", ["forward", "step"])
def test_a_loops_record_says_if_its_results_differ(mode):
    def is_correct(peer):
        workload = replace(loops.LOOPS[0].shrunk(4), peers={"xla": peer})
        return jax_runner.wall_time(job.Job(workload, mode, "fuse-jnp", job.WALL_TIME))()["correct"]

    assert is_correct(loops.associative_recurrence)
    assert not is_correct(lambda decay, x: decay * x)

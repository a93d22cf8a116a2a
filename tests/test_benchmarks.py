"""What can be checked of the benchmark without a GPU."""

import os
import time
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks import (
    blocks,
    jax_runner,
    layers,
    loop_times,
    loops,
    namespaces,
    operators,
    pool,
    report,
    suites,
    timing,
)
from benchmarks.results import Run, is_fault, merge
from benchmarks.workload import Operand, as_tuple

H200_BYTES_PER_US = 4.26e6

# The floors in float32, in microseconds on an H200, worked out from the shapes alone.
OPERATOR_FLOORS = {
    "clip scalar": (126, 252),
    "clip per-channel": (126, 252),
    "max 2": (189, 378),
    "max 4": (315, 630),
    "max 2 split": (189, 378),
    "max 4 split": (315, 630),
    "add rows 1024": (126, 189),
    "add rows 1001": (123, 185),
    "add rows 3": (126, 189),
    "add nchw 32x32": (126, 189),
    "add nchw 7x7": (121, 181),
    "pow full": (189, 504),
    "pow const": (126, 315),
    "pow scalar": (126, 315),
    "pow nchw": (126, 315),
    "pow rows 64": (126, 315),
}
LAYER_FLOORS = {
    "GeM pooling": 177,
    "PCEN": 492,
    "PACT": 315,
    "focal loss": 303,
    "sRGB curve": 295,
    "maxout": 284,
}
# In bfloat16, in the suite's order: the norms, the softmaxes and losses, and the rest.
BLOCK_FLOORS = [
    *(315, 315, 315, 252, 315, 236, 181, 236, 177, 197, 386),
    *(315, 315, 266, 580, 740, 738, 730, 189),
    *(441, 339, 236, 252, 315, 236, 315, 213, 83),
]


def catalogue():
    return [suites.copy(), *suites.catalogue()]


def named(workloads, name):
    return next(workload for workload in workloads if workload.name == name)


def run_step(workload, ops):
    arguments = jax_runner.make_arrays(workload.arguments("step"))
    step = jax.jit(jax_runner.program(workload.bind(ops), workload.wanted, "step"))
    return arguments, step(*arguments)


@pytest.mark.parametrize(("dtype", "scale"), [("float32", 1), ("bfloat16", 2), ("float16", 2)])
def test_floors_count_each_needed_array_once(dtype, scale):
    def floor(workload, mode):
        return scale * workload.floor_bytes(mode) / H200_BYTES_PER_US

    assert [workload.name for workload in operators.table(dtype)] == list(OPERATOR_FLOORS)
    for workload in operators.table(dtype):
        floors = floor(workload, "forward"), floor(workload, "step")
        assert floors == pytest.approx(OPERATOR_FLOORS[workload.name], abs=1)
    floors = {workload.name: floor(workload, "step") for workload in layers.layers(dtype)}
    assert floors == pytest.approx(LAYER_FLOORS, abs=1)


def test_every_job_has_its_own_labels():
    labels = [tuple(job.labels().values()) for job in catalogue()]
    assert len(set(labels)) == len(labels)


def test_declared_results_are_the_real_ones():
    assert len(operators.patterns()) == 100
    for workload in {job.workload for job in catalogue() if job.suite != "widths"} - {None}:
        with jax.enable_x64(workload.result.dtype == "float64"):
            operands = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in workload.operands]
            results = as_tuple(jax.eval_shape(workload.bind(namespaces.JAX_NUMPY), *operands))
        assert [(y.shape, y.dtype) for y in results] == [
            (y.shape, y.dtype) for y in workload.results
        ]


def test_a_blocks_floor_is_its_passes_over_the_first_operand():
    floors = [x.floor_bytes(x.mode) / H200_BYTES_PER_US for x in blocks.blocks("bfloat16")]
    assert floors == pytest.approx(BLOCK_FLOORS, abs=1)
    names = {job.name for job in catalogue() if job.suite == "blocks"}
    assert (len(names), len(names - blocks.WITH_VIEWS_OR_FLOAT8)) == (29, 24)


def test_widths_follow_the_seed_and_half_are_odd():
    for seed in range(20):
        widths = blocks.random_widths(seed)
        assert (len(set(widths)), sum(width % 2 for width in widths)) == (40, 20)
        assert 16 <= widths[0] < 128 < 8192 < widths[-1] <= 65536
    names = [{job.name for job in suites.catalogue(seed)} for seed in (0, 1)]
    assert names[0] != names[1]


def test_normal_operands_have_mean_0_and_deviation_1():
    values = Operand((), "float32", normal=True).values(np.linspace(0, 1, 10001))
    assert (values.mean(), values.std()) == pytest.approx((0, 1), abs=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("workload", blocks.blocks("bfloat16"), ids=lambda workload: workload.name)
def test_a_blocks_check_passes_its_results_and_no_others(workload):
    workload = workload.shrunk(8)
    arguments = jax_runner.make_arrays(workload.arguments(workload.mode))
    *results, last = jax_runner.jitted(workload, "xla", workload.mode)(*arguments)
    right, wrong = (
        jax_runner.check(workload, namespaces.JAX_NUMPY, arguments, [*results, last * factor])
        for factor in (1, 1.25)
    )
    assert right <= workload.tolerance < wrong


@pytest.mark.slow
@pytest.mark.usefixtures("every_region")
@pytest.mark.parametrize("name", suites.MODELS)
def test_a_fused_model_is_as_near_to_float32_as_the_plain_one(name):
    pytest.importorskip("flax")
    from benchmarks import models, training

    assert tuple(models.TINY) == tuple(models.FULL) == suites.MODELS
    plain, fused = training.errors(models.TINY[name]).values()
    assert 0 < fused["gradients"] <= training.ACCURACY * plain["gradients"]
    assert fused["loss"] <= max(training.ACCURACY * plain["loss"], 2**-9)


def test_add_leaves_out_only_the_gradient_that_is_the_cotangent():
    assert named(operators.table("float32"), "add rows 3").wanted == (1,)
    adds = [workload for workload in operators.patterns() if workload.function is operators.add]
    mixed = [workload for workload in adds if workload.operands[0].dtype != workload.result.dtype]
    assert mixed
    assert {workload.wanted for workload in mixed} == {(0, 1)}


def test_awkward_data_is_what_it_claims():
    _, zeros, negative = (workload.shrunk(4096) for workload in operators.awkward_data("float32"))
    bases, _ = map(np.asarray, jax_runner.make_arrays(zeros.operands))
    assert np.mean(bases == 0) == pytest.approx(0.5, abs=0.05)
    assert 0.5 <= bases[bases != 0].min() < bases.max() <= 2
    bases, exponents = map(np.asarray, jax_runner.make_arrays(negative.operands))
    assert bases.max() < 0
    assert set(exponents) == {1, 2, 3, 4}


@pytest.mark.parametrize(
    "workload",
    [
        *(named(operators.table("float32"), name) for name in ("clip per-channel", "pow nchw")),
        *layers.layers("float32"),
    ],
    ids=lambda workload: workload.name,
)
@pytest.mark.slow
def test_jaxops_and_jax_numpy_forms_agree(workload):
    _, ours = run_step(workload.shrunk(), namespaces.JAXOPS)
    _, theirs = run_step(workload.shrunk(), namespaces.JAX_NUMPY)
    assert len(ours) == 1 + len(workload.wanted)
    for actual, expected in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", ["max 4", "max 4 split"])
def test_the_check_follows_each_librarys_rule_for_ties(name):
    workload = named(operators.table("bfloat16"), name).shrunk(2**16)
    arguments, results = run_step(workload, namespaces.JAXOPS)
    own, other = (
        jax_runner.check(workload, namespaces.reference(variant), arguments, results)
        for variant in ("jaxops", "xla")
    )
    assert own <= workload.tolerance < other


@pytest.mark.parametrize("wrong", [1.01, np.nan, np.inf])
def test_one_wrong_element_is_an_error(wrong):
    expected = jnp.ones(1000).at[:2].set(jnp.array([np.nan, np.inf]))
    assert jax_runner.relative_error(expected, expected, mean=False) == 0
    assert jax_runner.relative_error(expected.at[-1].set(wrong), expected, mean=False) > 0.009


def test_kernel_time_is_the_median_of_each_calls_sum():
    launches = [("map", 10.0), ("sum", 1.0), ("sum", 2.0)] * 5
    launches[6] = ("map", 500.0)
    expected = timing.Timing(13.0, 40.0, {"map": 10.0, "sum": 3.0}, 3)
    assert timing.summarise(launches, 5, 40.0) == expected
    assert timing.summarise([("once", 9.0), *launches[1:]], 5, 40.0) == expected
    with pytest.raises(RuntimeError, match="no kernel"):
        timing.summarise([], 5, 40.0)


def invented_run():
    """Every job, with jaxops at its floor, XLA at twice that and torch.compile at three times."""
    records = []
    for order, job in enumerate(catalogue()):
        slowdown = 1 if job.suite == "copy" else {"xla": 2, "torch": 3}.get(job.variant, 1)
        record = {"order": order, "seconds": 0.5, "residual_bytes": 2**24, "peak_bytes": 2**30}
        errors = {"loss": 1e-4, "gradients": 1e-2}
        record.update(temporary_bytes=2**30, errors=dict.fromkeys(("fuse-jnp", "xla"), errors))
        if job.task.endswith(".timed"):
            floor_bytes = job.workload.floor_bytes(job.mode) if job.workload else 2**30
            kernel_us = slowdown * floor_bytes / H200_BYTES_PER_US
            record.update(floor_bytes=floor_bytes, kernel_us=kernel_us, wall_us=kernel_us + 20)
        records.append(job.labels() | record)
    return Run({"card": "Invented card", "versions": {"jax": "0"}}, records=records)


def test_report_sums_up_every_suite():
    text = report.render([invented_run()])
    assert text.count("\n## ") == len(suites.SUITES)
    assert "| max 4 | 630 / **630** (1.00) / 1260 / 1890 |" in text
    assert (
        "Geometric mean of 32 float32 and bfloat16 steps, jaxops: 1.00 times the floor, "
        "2.00 times as fast as XLA, 3.00 times as fast as torch.compile."
    ) in text
    assert "100 of 100 steps are within 1.5 times the floor" in text
    assert "| rms 4096 | 315 | 315 | 630 | 945 | 1.00 | 0.50 |" in text
    assert "| float32, no views or float8 | 24 | 1.00 | 2.00 | 3.00 | 0.50 |" in text
    assert "40 of 40 softmax steps are within 1.5 times the floor" in text
    assert "21 of 21 steps on long rows or small arrays" in text
    assert "| Qwen3 | 0.25 | 0.50 | 0.50 |" in text
    assert "| DiT | 1.0e-02 | 1.0e-02 |" in text
    assert not set(text) & set("†‡")


def test_report_shows_hidden_copies_wrong_results_and_failures():
    run = invented_run()
    slow, wrong, failed = [record for record in run.records if record["variant"] == "jaxops"][:3]
    slow["wall_us"] += 63
    wrong.update(correct=False, error=0.5)
    failed["failure"] = "the worker died"
    text = report.render([run], ["operators"])
    assert "| clip scalar | 126 / **126†**" in text
    assert "| clip scalar | 252 / **252‡**" in text
    assert "- clip per-channel, float32 forward, jaxops: the worker died" in text
    assert sum(map(is_fault, run.records)) == 2


def test_later_runs_replace_earlier_ones_and_keep_their_own_floor():
    first, second = invented_run(), invented_run()
    second.records = second.records[:2]
    second.records[0]["kernel_us"] *= 2
    merged = merge([first, second])
    assert len(merged) == len(first.records)
    assert [round(record["floor_us"]) for record in merged[1:3]] == [252, 126]


def test_saved_results_give_the_tables_and_the_chart_again(tmp_path, capsys):
    pytest.importorskip("matplotlib")
    pytest.importorskip("tqdm")
    from benchmarks.__main__ import main

    run, saved, chart = invented_run(), tmp_path / "run.json", tmp_path / "chart.png"
    del run.records[20:]
    run.save(saved)
    assert main(["--from-json", str(saved), "--chart", str(chart)]) == 0
    assert capsys.readouterr().out.strip() == report.render([run])
    assert chart.read_bytes().startswith(b"\x89PNG")


class RunsWhenUnpickled:
    def __init__(self, function, *args):
        self.call = function, args

    def __reduce__(self):
        return self.call


@pytest.mark.slow
def test_a_job_that_fails_crashes_or_hangs_does_not_stop_the_others(monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    good = suites.shrunk(suites.copy())
    jobs = [
        good,
        replace(good, name="fails", task="probes.missing"),
        replace(good, name="crashes", workload=RunsWhenUnpickled(os._exit, 3)),
        replace(good, name="hangs", workload=RunsWhenUnpickled(time.sleep, 600), patience=0.01),
    ]
    outcomes = list(pool.run(jobs, pool.Limits(workers=1, gpu_bytes=0, seconds=60)))
    replies = {job.name: reply for job, reply in outcomes}
    assert len(outcomes) == len(jobs)
    assert replies["copy"]["correct"]
    assert "AttributeError" in replies["fails"]["failure"]
    assert "exit code 3" in replies["crashes"]["failure"]
    assert "time limit" in replies["hangs"]["failure"]


@pytest.mark.slow
def test_workers_that_cannot_start_fail_every_job_with_the_reason(monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    limits = pool.Limits(workers=1, gpu_bytes=2**36, seconds=60)
    failures = [reply["failure"] for _, reply in pool.run([suites.copy()] * 3, limits)]
    assert len(failures) == 3
    assert all("JAX finds no GPU" in failure for failure in failures)


def test_a_loops_times_say_if_its_results_differ():
    loop = loops.LOOPS[0]
    loop = loop._replace(operands=tuple(x.shrunk(4, ()) for x in loop.operands), modes=("forward",))
    ((same, *_),) = loop_times.rows(loop, 1e3, loops.associative_recurrence)
    ((other, *_),) = loop_times.rows(loop, 1e3, lambda decay, x: decay)
    assert "DIFFERS" not in same and "DIFFERS" in other

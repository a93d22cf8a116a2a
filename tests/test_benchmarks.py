"""What can be checked of the benchmark without a GPU."""

import os
import re
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks import report, suites
from benchmarks.results import Run, is_fault, merge
from benchmarks.runner import jax_runner, job, namespaces, pool, timing
from benchmarks.workload import Operand, as_tuple
from benchmarks.workloads import blocks, layers, loops, operators

ROOT = Path(__file__).parents[1]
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
    jobs = suites.catalogue(suites.SUITES)
    return suites.copies(jobs) + jobs


def small_copy():
    copy = suites.copies(suites.catalogue(["blocks"]))[0]
    return replace(copy, workload=copy.workload.shrunk())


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
    labels = [tuple(each.record()[key] for key in job.LABELS) for each in catalogue()]
    assert len(set(labels)) == len(labels)


def test_listing_the_jobs_starts_no_backend():
    """The parent would otherwise take the GPU's memory from its workers."""
    code = "from benchmarks import __main__, suites; suites.catalogue(suites.SUITES)"
    environment = os.environ | {"JAX_PLATFORMS": "nonexistent"}
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, env=environment, check=True)


def test_declared_results_are_the_real_ones():
    timed = (job.KERNEL_TIME, job.WALL_TIME)
    for each in catalogue():
        if each.method not in timed or each.variant != "xla" or each.suite == "widths":
            continue
        workload = each.workload
        with jax.enable_x64(workload.dtype == "float64"):
            operands = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in workload.operands]
            results = as_tuple(jax.eval_shape(workload.bind(namespaces.JAX_NUMPY), *operands))
        assert [(y.shape, y.dtype) for y in results] == [
            (y.shape, y.dtype) for y in workload.results
        ]


def test_plain_jax_has_a_pytorch_peer_only_where_one_is_written():
    def functions(workload):
        jobs = suites._jobs([workload], ("fuse-jnp", "xla", "torch"))
        return {each.variant: each.workload.bind(None) for each in jobs}

    plain = {"fuse-jnp": loops.recurrence, "xla": loops.recurrence}
    assert functions(loops.LOOPS[0]) == plain
    assert functions(replace(loops.LOOPS[0], peers={"torch": max})) == plain | {"torch": max}
    assert functions(loops.ASSOCIATIVE) == plain | {"xla": loops.associative_recurrence}


def test_a_blocks_floor_is_its_passes_over_the_first_operand():
    floors = [x.floor_bytes(x.mode) / H200_BYTES_PER_US for x in blocks.blocks("bfloat16")]
    assert floors == pytest.approx(BLOCK_FLOORS, abs=1)
    assert len({each.workload.name for each in suites.catalogue(["blocks"])}) == 29


def test_widths_follow_the_seed_and_half_are_odd():
    for seed in range(20):
        widths = blocks.random_widths(seed)
        assert (len(set(widths)), sum(width % 2 for width in widths)) == (40, 20)
        assert 16 <= widths[0] < 128 < 8192 < widths[-1] <= 65536
    names = [{x.workload.name for x in suites.catalogue(["widths"], seed)} for seed in (0, 1)]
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
    assert workload.verdict(right)["correct"] and not workload.verdict(wrong)["correct"]


@pytest.mark.slow
@pytest.mark.usefixtures("every_region")
@pytest.mark.parametrize("name", ["GPT-2", "Qwen3", "DiT", "U-Net", "ResNet-50"])
def test_a_fused_model_is_as_near_to_float32_as_the_plain_one(name, monkeypatch):
    pytest.importorskip("flax")
    from benchmarks.runner import training
    from benchmarks.workloads import models

    monkeypatch.setattr(training, "CHECKED_SHARE", 1)
    setup = named(models.SETUPS, name).shrunk()
    record = training.accuracy(job.Job(setup, "step", "fuse-jnp", job.TRAINING_ACCURACY))()
    plain, fused = record["errors"]["xla"], record["errors"]["fuse-jnp"]
    assert 0 < fused["gradients"] <= training.ACCURACY * plain["gradients"]
    assert fused["loss"] <= max(training.ACCURACY * plain["loss"], 2**-9)


def test_add_leaves_out_only_the_gradient_that_is_the_cotangent():
    assert named(operators.table("float32"), "add rows 3").wanted == (1,)
    narrow, wide = Operand((4, 4), "bfloat16"), Operand((4,), "float32")
    assert operators.elementwise("mixed", "add", narrow, wide).wanted == (0, 1)


def test_residuals_count_a_mask_by_its_bits():
    jobs = [x for x in suites.catalogue(["residuals"]) if x.workload.name == "clip scalar"]
    sizes = {each.variant: jax_runner.residuals(each)()["residual_bytes"] for each in jobs}
    assert sizes["jaxops"] == pytest.approx(2**26 * 2 / 8, rel=1e-3)
    assert sizes["xla"] >= 2**26 * 4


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
    assert workload.verdict(own)["correct"] and not workload.verdict(other)["correct"]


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


def invented_run():
    """Every job, with jaxops at its floor, XLA at twice that and torch.compile at three times."""
    kernels = {
        "nvjet_tst_256x128_64x4_1x2_h_bz_coopA_NNT": 1000,
        "gemm_fusion_dot_12": 1000,
        "cudnn_generated_fort_native_sdpa_sm90_flash_fprop": 1000,
        "jaxops_fused_backward": 2000,
        "loop_convert_fusion_3": 500,
    }
    records = []
    for each in catalogue():
        record = each.record()
        slowdown = 1 if each.suite == "copy" else {"xla": 2, "torch": 3}.get(each.variant, 1)
        us = slowdown * record.get("floor_bytes", 2**30) / H200_BYTES_PER_US
        if each.method is job.RESIDUALS:
            record["residual_bytes"] = slowdown * 2**24
        elif each.method is job.TRAINING_ACCURACY:
            errors = {"fuse-jnp": {"loss": 3, "gradients": 1}, "xla": {"loss": 2, "gradients": 4}}
            record["errors"] = errors
        elif each.method is job.WALL_TIME:
            record.update(wall_us=10 * us, temporary_bytes=slowdown * 2**20)
        else:
            record.update(kernel_us=us, wall_us=us + 20, kernels=kernels, seconds=slowdown)
            record.update(temporary_bytes=slowdown * 2**20)
        records.append(record)
    return Run({"card": "Invented card", "versions": {"jax": "0"}}, records=records)


def test_each_table_sums_up_its_own_cases():
    lines = report.render(merge([invented_run()])).splitlines()
    assert {
        "| Qwen3 | 2.00 | 1.93 | 50% | 0.50 | 0.25 | 1.50 |",
        "| BERT in Equinox, held out | 2.00 | 1.93 | 50% | 0.50 | - | - |",
        "| DiT | 3.0 | 2.0 | 0.5 |",
        "| bfloat16 | **1.00** | 2.00 | 3.00 | 2.00 |",
        "| Softmax | 40 | 1.00 | **1.00** | 2.00 | 2.00 | 2.00 |",
        "| recurrence, 32 x 2048 x 2560 | 2363 | **2** | 6301 | **2** | 1.00 |",
        "| `2**10` elements | 2 | 2 | 2 |",
        "| max 4 split | 1.00 | 1.00 | 1.00 | 2.00 | 2.00 | 2.00 | 16 | 32 |",
        "| pow int32 forward | 189 | 189 | 378 | 567 |",
    } <= set(lines)
    assert all(line.startswith("|") for line in lines if line)


def test_the_page_has_the_printers_tables_in_their_order():
    def outline(text):
        """Each table's header, and the names of its rows."""
        tables = [table.splitlines() for table in re.findall(r"(?m)(?:^\|.*\n?)+", text)]
        return [(header, [row.split("|")[1] for row in rows]) for header, _, *rows in tables]

    page = (ROOT / "docs/performance.md").read_text()
    assert outline(page) == outline(report.render(merge([invented_run()])))


def test_a_suite_without_a_table_is_printed_in_detail():
    records = [x | {"suite": "new"} for x in merge([invented_run()]) if x["suite"] == "blocks"]
    assert "| rms 4096, bfloat16 step | 315 | 315 | 630 | 945 | 1 | 2 |" in report.render(records)


def test_report_shows_hidden_copies_wrong_results_and_failures():
    run = invented_run()
    slow, wrong, failed = [record for record in run.records if record["variant"] == "jaxops"][:3]
    slow["wall_us"] += 63
    wrong.update(correct=False, error=0.5)
    del failed["kernel_us"], failed["wall_us"]
    failed["failure"] = "the worker died"
    text = report.render(merge([run]))
    assert "- operators: clip scalar, float32 step, jaxops: 63 µs" in text
    assert "- operators: clip per-channel, float32 step, jaxops: error 5.0e-01" in text
    assert "- operators: max 2, float32 step, jaxops: the worker died" in text
    assert "| max 2 | - | 1.00 | 1.00 | - | 2.00 |" in text
    assert sum(map(is_fault, run.records)) == 2


def test_later_runs_replace_earlier_ones_and_keep_their_own_floor():
    first, second = invented_run(), invented_run()
    second.records = second.records[:3]
    second.records[0]["kernel_us"] *= 2
    merged = merge([first, second])
    assert len(merged) == len(first.records)
    floors = [round(record["floor_us"]) for record in merged if record["suite"] == "blocks"]
    assert floors[:2] == [1260, 630]


def test_two_saved_halves_give_the_tables_and_the_chart_again(tmp_path, capsys):
    pytest.importorskip("matplotlib")
    pytest.importorskip("tqdm")
    from benchmarks.__main__ import main

    run, halves, chart = (
        invented_run(),
        [tmp_path / "a.json", tmp_path / "b.json"],
        tmp_path / "c.png",
    )
    for path, has_models in zip(halves, (False, True), strict=True):
        records = [x for x in run.records if ("floor_bytes" not in x) == has_models]
        replace(run, records=records).save(path)
    assert main(["--from-json", *map(str, halves), "--chart", str(chart)]) == 0
    assert capsys.readouterr().out.strip().endswith(report.render(merge([run])))
    assert chart.read_bytes().startswith(b"\x89PNG")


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
    models = [each for each in catalogue() if each.method.process.is_cold]
    assert limits.share(job.TRAINING_TIME.process)[0] >= len(models) > 0


@pytest.mark.parametrize("mode", ["forward", "step"])
def test_a_loops_record_says_if_its_results_differ(mode):
    def is_correct(peer):
        workload = replace(loops.LOOPS[0].shrunk(4), peers={"xla": peer})
        return jax_runner.wall_time(job.Job(workload, mode, "fuse-jnp", job.WALL_TIME))()["correct"]

    assert is_correct(loops.associative_recurrence)
    assert not is_correct(lambda decay, x: decay * x)

"""The benchmark's workloads: their floors, operands and checks."""

import os
import pickle
import subprocess
import sys
from dataclasses import replace

import jax
import numpy as np
import pytest

from benchmarks import suites
from benchmarks.runner import jax_runner, job, namespaces
from benchmarks.workload import Operand, as_tuple
from benchmarks.workloads import blocks, layers, loops, operators
from tests.benchmark.common import H200_BYTES_PER_US, ROOT, catalogue, named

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


def test_every_job_can_be_sent_to_a_worker():
    jobs = suites.catalogue(suites.SUITES)
    assert len(pickle.loads(pickle.dumps(jobs))) == len(jobs)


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

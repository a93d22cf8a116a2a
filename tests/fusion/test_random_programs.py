"""Fused random programs against unfused ones in float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests import hlo
from tests.conftest import GPU
from tests.fusion import programs, vocabulary
from tests.fusion.checks import jit

BATCHES, BATCH = (32, 10) if GPU else (3, 10)
HARD_SEEDS = range(16 if GPU else 8)
ROW_SEEDS = range(12 if GPU else 8)
VIEW_SEEDS = range(18 if GPU else 9)
INDEXED_SEEDS = range(28 if GPU else 14)
LOOP_SEEDS = range(12)
# A line of a program rounds several times, where the reference disturbs it once.
ROUNDINGS = 8
PASSES = {"jaxops_fused", "jaxops_fused_backward", "jaxops_fused_tangent"}


def assert_within_rounding(ours, samples, label):
    """NaN and infinities must be in their places, unless rounding alone can move them."""
    tiny, ours, exact = (
        float(jnp.finfo(ours.dtype).smallest_subnormal),
        np.float64(ours),
        samples[0],
    )
    finite = np.isfinite(samples).all(0)
    spread = np.abs(samples[:, finite] - exact[finite]).max(initial=0)
    np.testing.assert_allclose(
        ours[finite], exact[finite], 0, ROUNDINGS * spread + tiny, err_msg=label
    )
    settled = np.isnan(samples).all(0) | np.isinf(exact) & (samples == exact).all(0)
    np.testing.assert_array_equal(ours[settled], exact[settled], label)


def check(program):
    """Returns the names of the kernels that ran."""
    nudges, samples = programs.reference(program)

    @jaxops.fuse
    def fused(nudges, inputs):
        values = program.run(inputs, programs.nudged(nudges)._replace(has_while_gradients=True))
        return {number: values[number] for number in program.results}

    def step(nudges, *arguments):
        return programs.step(program, functools.partial(fused, nudges), *arguments)

    arguments = nudges, program.inputs, program.cotangents, program.tangents
    with jax.enable_x64(True):
        lowered = jit(step).lower(*arguments)
        actual = jax.device_get(lowered.compile()(*arguments))

    for kind, arrays in actual.items():
        likes = program.inputs if "gradients" in kind else program.cotangents
        for ours, sampled, like in zip(arrays, samples[kind], likes, strict=True):
            label = f"the {kind} of {[line[:2] for line in program.lines]}"
            assert (ours.shape, ours.dtype) == (like.shape, like.dtype), label
            assert_within_rounding(ours, sampled, label)
    return {call.name for call in hlo.calls(lowered)}


@pytest.mark.slow
@pytest.mark.emulated
@pytest.mark.parametrize("batch", range(BATCHES))
def test_values_gradients_and_tangents_are_those_of_float64(batch):
    seeds = range(batch * BATCH, (batch + 1) * BATCH)
    assert sum(check(programs.generate(seed)) == PASSES for seed in seeds) >= 0.8 * BATCH


@pytest.mark.slow
@pytest.mark.emulated
@pytest.mark.parametrize("seed", HARD_SEEDS)
def test_zeros_infinities_nan_and_custom_rules_come_out_as_in_jax(seed):
    assert "jaxops_fused" in check(programs.generate(seed, hard=True))


@pytest.mark.slow
@pytest.mark.emulated
@pytest.mark.usefixtures("every_region")
@pytest.mark.parametrize("seed", ROW_SEEDS)
def test_reductions_have_the_values_and_two_derivatives_of_float64(seed):
    program = programs.generate_rows(seed)
    assert check(program) >= PASSES

    with jax.enable_x64(True):
        fused = jaxops.fuse(lambda inputs: program.run(inputs, vocabulary.UNCHECKED)[-1])
        operations = hlo.operations(hlo.lower(fused, program.inputs))
    whole = program.inputs[0].size  # A reduction of a statistic is XLA's.
    left_to_xla = {op.name for op in operations if any(x.size == whole for x in op.operands)}
    assert not left_to_xla & {"stablehlo.reduce", "stablehlo.gather"}


@pytest.mark.slow
@pytest.mark.emulated
@pytest.mark.usefixtures("every_region")
@pytest.mark.parametrize("seed", VIEW_SEEDS)
def test_views_have_the_values_and_derivatives_of_float64(seed):
    assert check(programs.generate_views(seed)) >= PASSES


@pytest.mark.slow
@pytest.mark.emulated
@pytest.mark.usefixtures("every_index")
@pytest.mark.parametrize("seed", INDEXED_SEEDS)
def test_gathers_and_scatters_have_the_values_and_derivatives_of_float64(seed):
    assert check(programs.generate_indexed(seed)) >= PASSES


@pytest.mark.slow
@pytest.mark.emulated
@pytest.mark.parametrize("seed", LOOP_SEEDS)
def test_loops_have_the_values_and_derivatives_of_float64(seed):
    assert check(programs.generate_loops(seed)) >= {x.replace("fused", "loop") for x in PASSES}


def test_the_programs_use_every_operation():
    used = {line.name for seed in range(30) for line in programs.generate(seed).lines}
    assert used == set(vocabulary.NAMES)
    used = {line.name for seed in range(8) for line in programs.generate(seed, hard=True).lines}
    assert used >= set(vocabulary.HARD)
    used = {line.name for seed in range(4) for line in programs.generate_rows(seed).lines}
    assert used >= set(vocabulary.ROWS)
    used = {line.name for seed in range(5) for line in programs.generate_views(seed).lines}
    assert used >= set(vocabulary.VIEWS)
    used = {line.name for seed in range(4) for line in programs.generate_indexed(seed).lines}
    assert used >= set(vocabulary.INDEXED)

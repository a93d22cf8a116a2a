"""Fused random programs against unfused ones in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests import hlo
from tests.conftest import GPU
from tests.fusion import programs
from tests.fusion.checks import jit

BATCHES, BATCH = (32, 10) if GPU else (3, 10)
# A line of a program rounds several times, where the reference disturbs it once.
ROUNDINGS = 8


def check(seed):
    """Returns whether a region ran each way."""
    program = programs.generate(seed)
    nudges, expected, spreads = programs.reference(program)

    @jaxops.fuse
    def fused(inputs, nudges):
        values = program.run(inputs, programs.nudged(nudges))
        return {number: values[number] for number in program.results}

    def step(inputs, nudges, cotangents):
        return programs.step(program, lambda inputs: fused(inputs, nudges), inputs, cotangents)

    arguments = program.inputs, nudges, program.cotangents
    with jax.enable_x64(True):
        lowered = jit(step).lower(*arguments)
        actual = jax.device_get(lowered.compile()(*arguments))

    likes = [*program.cotangents, *program.inputs]
    for ours, exact, spread, like in zip(actual, expected, spreads, likes, strict=True):
        assert (ours.shape, ours.dtype) == (like.shape, like.dtype), f"seed {seed}"
        allowed = ROUNDINGS * spread + float(jnp.finfo(ours.dtype).smallest_subnormal)
        error = np.abs(ours.astype(np.float64) - exact).max()
        assert error <= allowed, f"seed {seed}: {[line[:2] for line in program.lines]}"
    return {call.name for call in hlo.calls(lowered)} == {"jaxops_fused", "jaxops_fused_backward"}


@pytest.mark.slow
@pytest.mark.emulated
@pytest.mark.parametrize("batch", range(BATCHES))
def test_values_and_gradients_are_those_of_float64(batch):
    fused = [check(seed) for seed in range(batch * BATCH, (batch + 1) * BATCH)]
    assert sum(fused) >= 0.8 * BATCH


def test_the_programs_use_every_operation():
    used = {line.name for seed in range(30) for line in programs.generate(seed).lines}
    assert used == set(programs.NAMES)

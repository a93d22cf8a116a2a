"""The `jit` calls that XLA gets back as they were written."""

import jax
import jax.numpy as jnp
import pytest

import jaxops
from tests import hlo
from tests.fusion.checks import assert_same, uniform
from tests.fusion.neighbours import BOTH, MATRIX, W, X, overwritten, rms


@jax.jit
def summed(x, unchanged):
    return jnp.sin(x).cumsum(0), unchanged


def far_from_a_call(x, w, matrix):
    h, matrix = summed(x, matrix)
    return rms(h @ matrix, w)


def calls_of(function, *args):
    return [x.params["name"] for x in jax.make_jaxpr(function)(*args).eqns if "name" in x.params]


def test_xla_gets_a_call_back_unless_a_kernel_touches_it():
    assert hlo.kernels(jaxops.fuse(far_from_a_call), X, W, MATRIX) == BOTH[:1]
    assert "summed" in calls_of(jaxops.fuse(far_from_a_call), X, W, MATRIX)

    beside = jaxops.fuse(lambda x, w, matrix: rms(jax.jit(lambda x: x @ matrix)(x), w))
    assert "<lambda>" not in calls_of(beside, X, W, MATRIX)
    assert overwritten(beside, X, W, MATRIX) == 1


def around_a_call(x, w, matrix):
    """The region both feeds the call and reads it, so the call cannot run whole."""
    inner = jax.jit(lambda a, b: (a.cumsum(0), jnp.sort(b)))
    first, second = inner(x, rms(x, w) @ matrix)
    return rms(x, w) * (first @ matrix), second


@pytest.mark.emulated
@pytest.mark.usefixtures("every_region")
@pytest.mark.parametrize(
    "function", [far_from_a_call, pytest.param(around_a_call, marks=pytest.mark.slow)]
)
def test_calls_keep_values_and_gradients(function):
    assert_same(function, uniform(12, 24), uniform(24), uniform(24, 24) / 5, tolerance=1e-4)

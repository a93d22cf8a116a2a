"""Calls outside `jit`, and what a call with new values may not cost."""

import functools

import jax
import numpy as np
import pytest

import jaxops
from tests.operators.harness import assert_identical
from tests.operators.samples import array, uniform

CALLS = {
    "clip": jaxops.clip,
    "maximum": jaxops.maximum,
    "minimum": jaxops.minimum,
    "add": jaxops.add,
    "pow": jaxops.pow,
    "linspace": functools.partial(jaxops.linspace, num=5),
    "integer linspace": functools.partial(jaxops.linspace, num=5, dtype="int8"),
}


@pytest.fixture
def compilations():
    """The compilations that XLA has made since the test began."""
    seen = []

    def listen(event, *_, **__):
        if event.endswith("backend_compile_duration"):
            seen.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.mark.parametrize("name", CALLS)
def test_new_values_cause_no_compilation_and_no_host_copy(implementation, compilations, name):
    call = functools.partial(CALLS[name], implementation=implementation)
    # No other test uses this shape, so the first call proves that compilations are seen.
    x = jax.device_put(uniform(1, 2, (3, 1, 19)))
    first, *others = (jax.device_put(array(value)) for value in (1.5, 2, 0, 7.25))
    call(x, first)
    assert compilations
    compilations.clear()
    # The guard bites on a GPU. On the CPU there is no transfer to see.
    with jax.transfer_guard_device_to_host("disallow_explicit"):
        for y in others:
            call(x, y)
    assert not compilations


@pytest.mark.parametrize("name", CALLS)
def test_new_python_floats_cause_no_compilation(implementation, compilations, name):
    call = functools.partial(CALLS[name], implementation=implementation)
    x = jax.device_put(uniform(1, 2, (3, 1, 23)))
    call(x, 1.5)
    assert compilations
    compilations.clear()
    call(x, 7.25)
    assert not compilations


def test_gradients_outside_jit(implementation):
    def loss(x):
        options = {"implementation": implementation}
        points = jaxops.linspace(0.0, x, 5, **options)
        squares = jaxops.pow(jaxops.clip(points, 0.5, 3.5, **options), 2, **options)
        return jaxops.add(jaxops.maximum(squares, 2.0, **options), x, **options).sum()

    # Only the points 2 and 3 pass both the clip and the maximum: 2 * 2 / 2 + 2 * 3 * 3 / 4 + 5.
    assert_identical(jax.grad(loss)(np.float32(4)), 11.5)


def test_the_default_implementation_needs_no_choice():
    value = jaxops.add(array([1, 2]), 3)
    assert isinstance(value, jax.Array)
    assert_identical(value, [4, 5])


@pytest.mark.parametrize(("ties", "derivative"), [("all", 2), ("split", 1), ("first", 1)])
def test_an_operand_given_twice_gets_both_gradients(implementation, ties, derivative):
    gradient = jax.grad(lambda x: jaxops.maximum(x, x, ties=ties, implementation=implementation))
    assert_identical(jax.jit(gradient)(1.0), derivative)


def test_the_same_array_can_be_both_operands_outside_jit(implementation):
    x = jax.device_put(array([1, 2]))
    assert_identical(jaxops.add(x, x, implementation=implementation), [2, 4])
    assert_identical(x, [1, 2])

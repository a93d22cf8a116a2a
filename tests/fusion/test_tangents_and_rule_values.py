"""Forward mode masks and keeps its zeros as JAX does, and a custom rule has its own value."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxops
from tests import hlo
from tests.fusion.checks import assert_close, jit

pytestmark = pytest.mark.emulated


def anchored(x):
    """`x` itself, but what is done with it must be a kernel."""
    return jaxops.add(x, 0.0, implementation="cuda")


def tangent(function):
    return lambda x: jax.jvp(function, (x,), (jnp.ones_like(x),))[1]


def linearised(function):
    return lambda x: jax.linearize(function, x)[1](jnp.ones_like(x))


def jacobian_diagonal(function):
    return lambda x: jnp.diag(jax.jacfwd(function)(x))


def gradient(function):
    return jax.grad(lambda x: function(x).sum())


# Each with its tangents and its gradients at -1, 0 and 4. Forward mode selects after the infinite
# factor, and reverse mode before it.
MASKED = {
    "root": (lambda x: jnp.where(x > 0, x**0.5, 0.0), [0, 0, 0.25], [np.nan, np.nan, 0.25]),
    "log": (lambda x: jnp.where(x > 0, jnp.log(x), 0.0), [0, 0, 0.25], [0, np.nan, 0.25]),
    "masked first": (
        lambda x: jnp.sqrt(jnp.where(x > 0, x, 0.0)),
        [np.nan, np.nan, 0.25],
        [0, 0, 0.25],
    ),
}


@pytest.mark.parametrize("name", MASKED)
def test_each_mode_masks_in_its_own_order(name):
    function, tangents, gradients = MASKED[name]
    fused, x = jaxops.fuse(lambda x: function(anchored(x))), jnp.array([-1.0, 0.0, 4.0])
    assert "jaxops_fused_tangent" in hlo.kernels(tangent(fused), x)
    for each in function, fused:
        for mode in tangent, linearised, jacobian_diagonal:
            np.testing.assert_allclose(mode(each)(x), tangents, 1e-6)
        np.testing.assert_allclose(gradient(each)(x), gradients, 1e-6)


def stopped(x):
    """Two results of one region, of which the second has no derivative."""
    y = jnp.tanh(anchored(x))
    return y, lax.stop_gradient(y - y)


def on_the_host(x):
    return jax.pure_callback(np.square, jax.ShapeDtypeStruct(x.shape, x.dtype), x)


@pytest.mark.parametrize("mode", [tangent, linearised, gradient])
@pytest.mark.parametrize("use", [jnp.linalg.norm, jnp.sqrt, on_the_host], ids=lambda f: f.__name__)
def test_a_stopped_result_has_no_tangent_at_all(use, mode):
    """A tangent of zeros would meet an infinite derivative, or a function that has none."""

    def function(x):
        y, zeros = jaxops.fuse(stopped)(x)
        return y + use(zeros)

    x = np.float32([-1, 0.5, 2])
    np.testing.assert_allclose(jit(mode(function))(x), 1 - np.tanh(x) ** 2, 1e-5)


@pytest.mark.parametrize("mode", [tangent, gradient])
def test_a_result_that_no_perturbed_operand_reaches_has_no_tangent(mode):
    @jaxops.fuse
    def both(x, fixed):
        zeros = anchored(fixed) * fixed
        return x * 2 + zeros, zeros

    def function(x):
        y, zeros = both(x, jnp.zeros(3))
        return y + jnp.sqrt(zeros)

    assert mode(function)(jnp.ones(3)).tolist() == [2, 2, 2]


@jax.custom_vjp
def rounded_by_vjp(x):
    return x


@jax.custom_jvp
def rounded_by_jvp(x):
    return x


rounded_by_vjp.defvjp(lambda x: (jnp.round(x), None), lambda _, g: (g,))
rounded_by_jvp.defjvp(lambda xs, ts: (jnp.round(*xs), *ts))


def squared(rule):
    return jaxops.fuse(lambda x: rule(jaxops.clip(x, 0, 6)) ** 2)


@pytest.mark.parametrize("shape", [(), (5,)], ids=str)
@pytest.mark.parametrize("rule", [rounded_by_vjp, rounded_by_jvp], ids=lambda f: f.__name__)
def test_a_rule_gives_the_value_under_differentiation_and_only_there(rule, shape):
    x = jnp.full(shape, 1.4)
    value, pullback = jax.vjp(squared(rule), x)
    np.testing.assert_array_equal(value, 1)
    np.testing.assert_array_equal(*pullback(jnp.ones(shape)), 2)
    np.testing.assert_allclose(squared(rule)(x), 1.96, 1e-6)


def test_a_rule_gives_the_value_in_forward_mode():
    value, slope = jax.jvp(squared(rounded_by_jvp), (jnp.full(5, 1.4),), (jnp.ones(5),))
    assert (value.tolist(), slope.tolist()) == ([1] * 5, [2] * 5)


@pytest.mark.parametrize("rule", [rounded_by_vjp, rounded_by_jvp], ids=lambda f: f.__name__)
def test_a_rule_on_a_value_that_is_not_perturbed_is_not_used(rule):
    def function(x, fixed):
        return (rule(jaxops.clip(fixed, 0, 6)) * x).sum()

    args = jnp.ones(5), jnp.full(5, 1.4)
    assert_close(*(jax.value_and_grad(f)(*args) for f in (jaxops.fuse(function), function)))

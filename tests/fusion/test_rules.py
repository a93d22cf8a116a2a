"""Each operation keeps its own derivative rule inside a region."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxops
from tests.fusion.checks import assert_close, assert_same, regions, uniform


def with_jvp(value, tangent):
    function = jax.custom_jvp(value)
    function.defjvp(lambda xs, ts: (function(*xs), tangent(*xs, *ts)))
    return function


def with_vjp(value, gradient):
    function = jax.custom_vjp(value)
    function.defvjp(lambda x: (function(x), x), lambda x, g: (gradient(x, g),))
    return function


def identity(x):
    return x


LINEAR = {
    "jnp.maximum": lambda x: jnp.maximum(x, 1),
    "jnp.clip": lambda x: jnp.clip(x, 0, 1),
    "abs": jnp.abs,
    "jaxops.maximum": lambda x: jaxops.maximum(x, x * x),
    "jaxops.clip": lambda x: jaxops.clip(x, 0, 1),
    "jaxops.clip passing": lambda x: jaxops.clip(x, 0, 1, at_bounds="pass"),
    "relu": jax.nn.relu,
    "relu6": jax.nn.relu6,
    "softplus": jax.nn.softplus,
    "logaddexp": lambda x: jnp.logaddexp(x, x * x),
    "stop_gradient": lambda x: x * lax.stop_gradient(x),
    "straight-through jvp": with_jvp(jnp.rint, lambda x, t: t),
    "straight-through vjp": with_vjp(jnp.rint, lambda x, g: jnp.where(abs(x) <= 1, g, 0)),
    "reversal": with_vjp(identity, lambda x, g: -g / 2),
    "no gradient": with_vjp(identity, lambda x, g: jnp.zeros_like(g)),
    "a rule that calls relu": with_jvp(jnp.sin, lambda x, t: jax.nn.relu(x) * t),
    "a rule that calls clip": with_jvp(jnp.sin, lambda x, t: jaxops.clip(x, 0, 1) * t),
}
NOT_LINEAR = {
    "gradient clipping": with_vjp(identity, lambda x, g: jnp.clip(g, -3, 3)),
    "an added penalty": with_vjp(identity, lambda x, g: g + x),
    "an ignored cotangent": with_vjp(identity, lambda x, g: x),
    "a normalised cotangent": with_vjp(identity, lambda x, g: g / jnp.linalg.norm(g)),
}
TIES = np.array([-1, 0, 0.25, 1, 1.75, 6], np.float32)


def around(operation):
    def function(x):
        y = operation(jaxops.add(x, 0.0))
        return jaxops.pow(y + 2, 3) / 4 + y * x

    return function


def two_derivatives(function):
    def first(x):
        return jax.grad(lambda x: function(x).sum())(x)

    return lambda x: (function(x), first(x), jax.grad(lambda x: first(x).sum())(x))


@pytest.mark.parametrize("name", LINEAR)
@pytest.mark.thorough
@pytest.mark.slow
@pytest.mark.unsampled
def test_a_rule_holds_in_first_and_second_derivatives(name):
    function = around(LINEAR[name])
    assert len(regions(function, TIES)) == 1
    assert_same(function, TIES, under=two_derivatives)


@pytest.mark.parametrize("name", NOT_LINEAR)
def test_a_rule_that_is_not_linear_in_the_cotangent_holds_too(name):
    function = around(NOT_LINEAR[name])
    assert len(regions(function, TIES)) == 1
    assert_same(function, TIES, under=two_derivatives)


def test_gradient_clipping_sees_the_whole_cotangent_of_a_widened_value():
    def function(x):
        y = NOT_LINEAR["gradient clipping"](x.astype("float32"))
        return (jaxops.pow(y, 2) + 1).sum() + 2.5 * jnp.flip(y).sum()

    gradient = jax.grad(jaxops.fuse(function))(jnp.ones(4, "bfloat16"))
    assert gradient.tolist() == [3] * 4


@pytest.mark.emulated
def test_kernels_keep_the_rules_at_ties():
    @jaxops.fuse
    def function(x):
        x = jaxops.add(x, 0.0)
        ties = jnp.maximum(x, 0) + 10 * jaxops.maximum(x, 0, ties="all") + 100 * jax.nn.relu(x)
        return (ties + 1000 * jax.nn.softplus(x) + 10000 * LINEAR["straight-through vjp"](x)).sum()

    assert len(regions(function, jnp.zeros(4))) == 1
    assert_close(jax.grad(function)(jnp.zeros(4)), jnp.full(4, 10510.5, "float32"), 1e-6)


def test_a_masked_gradient_is_zero_beside_an_infinite_derivative():
    gradient = jax.grad(jaxops.fuse(lambda x: jnp.sqrt(jaxops.clip(x, 0, 1))))(-1.0)
    assert gradient == 0


def test_a_rule_with_a_broadcast_operand_sums_for_itself():
    scaled = jax.custom_vjp(jnp.multiply)
    scaled.defvjp(lambda x, s: (x * s, x), lambda x, g: (g, (g * x).mean(0)))
    assert_same(lambda x, s: jaxops.pow(scaled(x, s), 2) + 1, uniform(3, 4), uniform(4))


def test_a_rule_with_several_results():
    @jax.custom_jvp
    def parts(x, y):
        return x + y, x > y, x * y

    @parts.defjvp
    def _(xs, ts):
        return parts(*xs), (2 * ts[0], np.zeros(ts[0].shape, jax.float0), ts[0] - 3 * ts[1])

    def function(x, y):
        total, larger, product = parts(x, y)
        return jaxops.pow(jnp.where(larger, total, product), 2)

    args = uniform(8), uniform(8, seed=1)
    assert len(regions(function, *args)) == 1
    assert_same(function, *args)


def test_an_operator_inside_a_rule_starts_a_region():
    passing = with_jvp(lambda x: jaxops.clip(x, 0.0, 1.0), lambda x, t: t)
    assert regions(lambda x: jnp.exp(passing(x)), TIES) == ["clip exp"]


def test_a_rule_that_raises_does_so_only_when_it_is_needed():
    def refuse(x, g):
        raise RuntimeError("no gradient here")

    fused = jaxops.fuse(around(with_vjp(identity, refuse)))
    assert_close(fused(TIES), around(identity)(TIES))
    with pytest.raises(RuntimeError, match="no gradient here"):
        jax.grad(lambda x: fused(x).sum())(TIES)

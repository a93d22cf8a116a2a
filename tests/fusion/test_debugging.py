"""JAX's checks, its other interpreters and its coming defaults see through `fuse`."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify, jet
from jax.interpreters import batching

import jaxops
from jaxops.lowering.primitive import PRIMITIVES
from tests import hlo
from tests.fusion.checks import (
    abstract,
    assert_close,
    assert_same,
    enabled,
    regions,
    uniform,
    with_gradients,
)

pytestmark = pytest.mark.usefixtures("every_power")


def error_of(function, *args):
    error = checkify.checkify(function, checkify.float_checks)(*args)[0].get()
    return error and error.partition(" at ")[0]


CHECKED = {
    "a NaN in the result": lambda x: jnp.log(x - 1) ** 1.5,
    "a NaN that is masked out": lambda x: jnp.where(x > 1, jnp.sqrt(x - 1), 0) ** 1.5,
    "a division by zero": lambda x: (1 / (x - 0.5)) ** 2.0,
    "an operator's NaN": lambda x: jaxops.pow(x - 1, 0.5) + 1,
}


@pytest.mark.parametrize("name", CHECKED)
def test_checkify_finds_what_it_finds_without_fuse(name):
    function, bad, good = CHECKED[name], jnp.array([0.5, 3]), jnp.array([2.5, 3])
    assert len(regions(function, bad)) == 1
    assert error_of(jaxops.fuse(function), bad) == error_of(function, bad) is not None
    assert error_of(jaxops.fuse(function), good) is None


def test_checkify_finds_a_nan_in_a_gradient():
    gradient = jax.grad(jaxops.fuse(lambda x: (0 * x**0.5).sum()))
    assert "nan generated" in error_of(gradient, jnp.zeros(2))
    assert error_of(gradient, jnp.ones(2)) is None


@pytest.mark.parametrize("rows", [2, 2**19], ids=["small", "large"])
def test_checkify_finds_a_fault_of_the_forward_pass_under_grad(rows):
    def loss(x):
        return (x**1.5 + jax.lax.stop_gradient(jnp.log(x - 2))).sum()

    errors = [
        error_of(jax.value_and_grad(f), jnp.ones((rows, 4))) for f in (jaxops.fuse(loss), loss)
    ]
    assert errors[0] == errors[1] is not None


def test_checkify_costs_a_program_that_does_not_use_it_nothing():
    lowered = hlo.lower(with_gradients(jaxops.fuse(lambda x: jnp.log(x) ** 1.5)), abstract(8))
    assert "stablehlo.log" not in {op.name for op in hlo.operations(lowered)}


@pytest.mark.parametrize(
    "ours",
    [jaxops.fuse(lambda x: jnp.sin(x) ** 1.5), lambda x: jaxops.pow(jnp.sin(x), 1.5)],
    ids=["fused", "operator"],
)
def test_jet_gives_the_taylor_series(ours):
    x, series = uniform(4), [uniform(4, seed=seed) for seed in (1, 2, 3)]
    actual, expected = (jet.jet(f, [x], [series]) for f in (ours, lambda x: jnp.sin(x) ** 1.5))
    assert_close(actual, expected, 1e-4)


def test_batching_rules_are_where_jax_keeps_them():
    rules = {batching.fancy_primitive_batchers[primitive] for primitive in PRIMITIVES}
    assert {rule.__module__.partition(".")[0] for rule in rules} == {"jaxops"}


@pytest.mark.parametrize("flag", ["jax_remat3", "jax_custom_jvp3"])
def test_it_fuses_under_jaxs_next_implementations(flag):
    with enabled(flag):
        halved = jax.custom_jvp(jnp.sin)
        halved.defjvps(lambda t, _, x: t / 2)
        function = jax.checkpoint(lambda x: jnp.exp(halved(x) ** 2.5))
        launched = hlo.kernels(with_gradients(jaxops.fuse(function)), abstract(8))
        assert set(launched) == {"jaxops_fused", "jaxops_fused_backward"}
        assert regions(function, abstract(8)) == ["sin pow exp"]
        assert_same(function, uniform(8))


def test_a_rule_that_closes_over_a_model_lets_it_go():
    class Model:
        def __init__(self):
            self.weights, self.slope = jnp.ones(1000), 2.0

        def __call__(self, x):
            scaled = jax.custom_jvp(lambda x: x)
            scaled.defjvps(lambda t, _, x: self.slope * t)
            return (scaled(x) ** 1.5).sum()

    model = Model()
    np.testing.assert_allclose(jax.grad(jaxops.fuse(model))(jnp.ones(2)), 3)
    weights = weakref.ref(model.weights)
    del model
    jax.clear_caches()
    gc.collect()
    assert weights() is None


@pytest.mark.parametrize("long", ["function", "derivative"])
def test_a_long_rule_ends_a_region(long):
    def chain(x):
        for _ in range(200):
            x = jnp.tanh(x) + 1
        return x

    ruled = jax.custom_jvp(chain if long == "function" else jnp.sin)
    ruled.defjvp(
        lambda xs, ts: (jnp.sin(*xs), ts[0] * (chain if long == "derivative" else abs)(*xs))
    )
    report = jaxops.explain(jaxops.fuse(lambda x: ruled(x) ** 1.5), abstract(2**21))
    assert [launch.operations for launch in report.forward[-1:]] == [("pow",)]
    assert "would not fit in one kernel" in report.left_to_xla[0].reason

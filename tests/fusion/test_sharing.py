"""Equal layers share their passes, and layers that only look equal do not."""

import re

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.experimental import checkify

import jaxops
from tests.fusion.checks import abstract, assert_same, regions, uniform

pytestmark = pytest.mark.usefixtures("every_power")


def stacked(layer, settings):
    """Every layer comes from the same source line, and is a region of its own."""

    def model(x, w):
        for k, setting in enumerate(settings):
            with jax.named_scope(f"layer{k}"):
                x = lax.optimization_barrier(layer(x, w, setting))
        return x

    return model


def norm(x, w, _):
    return jax.nn.standardize(jnp.tanh(x) ** 2.0) * w


def passes_of_a_step(depth):
    model = jaxops.fuse(stacked(norm, range(depth)))
    step = jax.grad(lambda x, w: model(x, w).sum(), (0, 1))
    eqns = jax.make_jaxpr(step)(abstract(4096, 1024), abstract(1024)).eqns
    nested = [inner for eqn in eqns if "jaxpr" in eqn.params for inner in eqn.params["jaxpr"].eqns]
    return [eqn.params["fusion"] for eqn in eqns + nested if "fusion" in eqn.params]


def test_a_deep_model_has_no_more_distinct_passes_than_a_shallow_one():
    shallow, deep = passes_of_a_step(3), passes_of_a_step(12)
    assert len(deep) == 4 * len(shallow) == 24
    assert len(set(deep)) == len(set(shallow))


def with_slope(x, slope):
    identity = jax.custom_jvp(lambda x: x)
    identity.defjvps(lambda t, *_: slope * t)
    return identity(x)


LOOKALIKES = {
    "a constant": (lambda x, w, c: jnp.tanh(x * c) ** 2.0 + w, [2.0, 3.0, 2.0]),
    "the sign of a zero": (lambda x, w, c: jnp.tanh(1 / (x**2.0 * c)) + x + w, [0.0, -0.0, 0.0]),
    "a parameter": (lambda x, w, n: jnp.tanh(x**n) ** 2.0 + w, [2, 3, 2]),
    "an axis": (lambda x, w, a: x**2.0 / x.sum(a, keepdims=True) + w, [0, 1, 0]),
    "the order of operands": (
        lambda x, w, order: jnp.divide(*(x**0.5, jnp.tanh(x))[::order]) + w,
        [1, -1, 1],
    ),
    "a custom rule": (lambda x, w, s: jnp.tanh(with_slope(x, s)) ** 2.0 + w, [2.0, 3.0, 2.0]),
    "an operator's rule": (
        lambda x, w, ties: jaxops.maximum(x, x, ties=ties) ** 0.5 + w,
        ["all", "split", "all"],
    ),
}


@pytest.mark.parametrize("name", LOOKALIKES)
@pytest.mark.thorough
def test_layers_that_differ_in_one_thing_keep_their_own_results(name):
    model, args = stacked(*LOOKALIKES[name]), (uniform(8, 8), uniform(8))
    assert len(regions(model, *args)) >= 3
    assert_same(model, *args)


def test_equal_layers_may_be_differentiated_with_respect_to_different_operands():
    def layer(x, w, frozen):
        x, w = (lax.stop_gradient(v) if k == frozen else v for k, v in enumerate((x, w)))
        return norm(*lax.optimization_barrier((x, w)), None)

    model = stacked(layer, [None, 0, 1, None])
    assert_same(model, uniform(8, 8), uniform(8), tolerance=1e-4)


def test_checkify_names_the_line_of_the_layer_that_failed():
    twins = [
        lambda x: jnp.log(x) ** 2.0 - 9,
        lambda x: jnp.log(x) ** 2.0 - 9,
    ]
    model = stacked(lambda x, _, twin: twin(x), twins)

    def line(function):
        error, _ = checkify.checkify(function, checkify.float_checks)(uniform(4), None)
        frames = error.get_exception().traceback_info.frames
        return next(x.line_num for x in frames if x.file_name == __file__)

    assert line(jaxops.fuse(model)) == line(model)


def test_each_layer_keeps_its_own_scope_in_a_profile():
    model = jaxops.fuse(stacked(lambda x, w, _: jnp.tanh(x + w) * x, range(3)))
    text = jax.jit(model).lower(abstract(4096, 1024), abstract(1024)).compile().as_text()
    scopes = {tuple(re.findall(r"layer\d", x)) for x in re.findall(r'op_name="(.*?)"', text)}
    assert scopes - {()} == {("layer0",), ("layer1",), ("layer2",)}

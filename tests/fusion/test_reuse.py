"""Calls that do the same share their compiled work, and that keeps nothing else alive."""

import gc
import warnings
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxops
from tests.fusion.checks import Plain, abstract, layer, regions_made, uniform
from tests.work import lines_run


def rounded(x):
    """Its rule is a new Python function each time."""
    function = jax.custom_vjp(lambda x: jnp.round(x))
    function.defvjp(lambda x: (jnp.round(x), None), lambda _, g: (g,))
    return function(x)


reversed_gradient = jax.custom_vjp(lambda x, _: x, nondiff_argnums=[1])
reversed_gradient.defvjp(lambda x, _: (x, None), lambda scale, _, g: (-scale * g,))

LAYERS = {
    "a module's rule": lambda x, p: layer(reversed_gradient(x, 2.0), p),
    "a region": layer,
    "relu": lambda x, p: layer(jax.nn.relu(x), p),
    "a user's rule": lambda x, p: layer(rounded(x), p),
    "a loop": lambda x, p: lax.scan(lambda h, now: (jnp.tanh(h * now), h), p, x)[1],
    "a loop with a rule": lambda x, p: lax.scan(lambda h, now: (rounded(h * now), h), p, x)[1],
    "a checkpoint": lambda x, p: jax.checkpoint(lambda x: layer(x, p))(x),
    "new constants": lambda x, p: layer(x * np.random.default_rng().random(8), p),
}


@pytest.mark.parametrize("under", [lambda f: f, jax.grad], ids=["call", "grad"])
@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.thorough
def test_only_the_first_eager_call_compiles(name, under, compiles):
    calls = [(uniform(4, 8, seed=seed), uniform(8, seed=seed)) for seed in range(3)]
    for args in calls:
        compiles.clear()
        under(jaxops.fuse(lambda x, p: LAYERS[name](x, p).sum()))(*args)
    assert not compiles


@pytest.mark.parametrize("name", LAYERS)
def test_an_eager_call_is_less_work_than_two_traces(name):
    function, args = LAYERS[name], (uniform(4, 8), uniform(8))
    fused = jaxops.fuse(function)
    fused(*args)
    tracing = lines_run(lambda: jax.make_jaxpr(lambda *xs: function(*xs))(*args), package="")
    assert lines_run(lambda: fused(*args), package="") < 2 * tracing


def test_an_integer_array_is_not_compiled_in(compiles):
    fused = jaxops.fuse(lambda x, n: lax.fori_loop(0, n, lambda _, y: y**n, x))
    x, two, three = jnp.float32(1.25), jnp.asarray(2), jnp.asarray(3)
    fused(x, two)
    compiles.clear()
    result = fused(x, three)
    assert not compiles and result == pytest.approx(1.25**27, 1e-5)


@pytest.mark.parametrize("name", ["a region", "relu", "a module's rule"])
def test_equal_layers_are_rewritten_once(name):
    def model(x, layers):
        return sum(jaxops.fuse(LAYERS[name])(x, p).sum() for p in layers)

    with regions_made() as regions:
        jax.make_jaxpr(jax.grad(model))(abstract(4, 8), [abstract(8)] * 5)
    assert len(regions) == 1


def test_a_number_that_keeps_changing_warns_once():
    fused, x = jaxops.fuse(lambda x, rate: jnp.sin(x) * rate), jnp.ones(3)
    with warnings.catch_warnings(action="error"):
        for rate in range(2, 11):
            fused(x, rate)
    with pytest.warns(UserWarning, match=r"in mul at .*test_reuse.py.*jnp.asarray") as caught:
        for rate in range(11, 14):
            fused(x, rate)
    assert [warning.filename for warning in caught] == [__file__]


class Model:
    def __init__(self):
        self.w, self.slope = uniform(8), 2.0

    def plain(self, x):
        return layer(x, self.w)

    def jitted(self, x):
        return jax.jit(self.plain)(x)

    def ruled(self, x):
        scaled = jax.custom_jvp(lambda x: x)
        scaled.defjvps(lambda t, *_: self.slope * t)
        return self.plain(scaled(x))

    def looping(self, x):
        scaled = jax.custom_jvp(lambda x: x)
        scaled.defjvps(lambda t, *_: self.slope * t)
        return lax.map(lambda row: scaled(row) * self.w, x)


@pytest.mark.parametrize("under", [lambda f: f, jax.grad], ids=["call", "grad"])
@pytest.mark.parametrize("method", [Model.plain, Model.jitted, Model.ruled, Model.looping])
@pytest.mark.thorough
@pytest.mark.slow
@pytest.mark.unsampled
def test_an_instance_and_its_arrays_are_let_go(method, under):
    fused, model = jaxops.fuse(method), Model()
    under(lambda x, model=model: fused(model, x).sum())(uniform(4, 8))
    references = weakref.ref(model), weakref.ref(model.w)
    del model
    gc.collect()
    gc.collect()
    assert [each() for each in references] == [None, None]


@pytest.mark.parametrize("under", [jax.vmap, lambda f: jax.jit(jax.grad(f))], ids=["vmap", "jit"])
@pytest.mark.parametrize("method", [Model.jitted, Model.ruled])
def test_they_are_let_go_under_other_transformations_too(method, under):
    model = Model()
    under(lambda x, model=model: jaxops.fuse(method)(model, x).sum())(uniform(4, 8))
    weights = weakref.ref(model.w)
    del model
    gc.collect()
    gc.collect()
    assert weights() is None


def test_an_eager_call_puts_its_result_where_the_function_does():
    device = jax.devices("cpu")[1]
    assert jaxops.fuse(lambda x: jax.device_put(x**1.5, device))(uniform(4)).devices() == {device}


def test_an_array_that_stands_twice_is_not_donated():
    step, state = jax.jit(lambda n: n + 1, donate_argnums=0), {"n": jnp.int32(1) + 0}
    assert jaxops.fuse(lambda n, state: (state["n"] * 2, step(n)))(state["n"], state) == (2, 2)


def test_clearing_jaxs_caches_drops_the_programs(compiles):
    fused, args = jaxops.fuse(layer), (uniform(4, 8), uniform(8))
    fused(*args)
    jax.clear_caches()
    compiles.clear()
    fused(*args)
    assert compiles


@pytest.mark.parametrize("within", [lambda x: x, lambda x: Plain(x=x)], ids=["array", "attribute"])
def test_a_donation_is_kept(within):
    step = jax.jit(lambda x, p: x**p, donate_argnums=0)
    x, p = uniform(4, 8), uniform(8)
    expected, x = np.asarray(x**p), jnp.array(x)
    address = x.unsafe_buffer_pointer()
    y = jaxops.fuse(lambda x, p: step(getattr(x, "x", x), p))(within(x), p)
    assert x.is_deleted() and not p.is_deleted() and y.unsafe_buffer_pointer() == address
    np.testing.assert_allclose(y, expected, 1e-5)


@pytest.mark.parametrize("under", [jax.grad, lambda f: jax.grad(jax.checkpoint(f))])
def test_an_eager_gradient_does_not_also_run_the_unfused_function(under, monkeypatch):
    """The function's own operations stand beside a region, for `checkify`."""
    ran, run = [], lax.erf_p.impl
    monkeypatch.setattr(lax.erf_p, "impl", lambda *xs, **kw: ran.append(xs) or run(*xs, **kw))
    x = uniform(2**11, 2**10)
    jax.clear_caches()
    under(jaxops.fuse(lambda x: (jax.nn.log_softmax(lax.erf(x)) * x).mean()))(x)
    assert not ran

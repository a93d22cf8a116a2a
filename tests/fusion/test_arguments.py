"""What a fused function takes and returns, and when it is traced."""

import dataclasses
import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxops
from tests.fusion.checks import assert_close, jit, layer, uniform, with_gradients


@pytest.fixture
def args():
    return uniform(4, 8), uniform(8)


def test_pytrees_keywords_and_static_values(args):
    def function(tree, flag, *, mode, activation, axes, scale=1):
        y = activation(layer(tree["x"][0], tree["p"])) * scale
        return {"y": y, "more": (y.sum(axes) if flag and mode == "sum" else None, [tree["p"]])}

    tree = {"x": [args[0], None], "p": np.asarray(args[1])}
    options = {"mode": "sum", "activation": jnp.sin, "axes": (0,), "scale": np.float32(2)}
    assert_close(jaxops.fuse(function)(tree, True, **options), function(tree, True, **options))


def test_results_that_are_not_arrays_come_back_as_they_are(args):
    _, *others = jaxops.fuse(lambda x, p: (layer(x, p), "mean", x.ndim, 0.1, None))(*args)
    assert others == ["mean", 2, 0.1, None]
    assert jaxops.fuse(lambda: None)() is None


def test_a_result_that_could_hide_an_array_is_refused(args):
    box = dataclasses.make_dataclass("Box", ["x"])
    with pytest.raises(TypeError, match="Box"):
        jaxops.fuse(lambda x, p: box(layer(x, p)))(*args)


def test_only_new_shapes_types_and_static_values_are_traced():
    traced = []
    fused = jaxops.fuse(lambda x, c: traced.append(c))
    for size, c in (2, 1), (2, 1), (3, 1), (2, 1.0), (2, True), (2, 0.0), (2, -0.0), (2, 0.0):
        fused(np.full(size, len(traced), np.float32), c)
    assert repr(traced) == "[1, 1, 1.0, True, 0.0, -0.0]"


def test_an_unhashable_argument_may_change_between_calls():
    options = dataclasses.make_dataclass("Options", ["power"])(2)
    fused = jaxops.fuse(lambda x, options: jaxops.pow(x, options.power))
    first = fused(jnp.float32(3), options)
    options.power = 3
    assert (first, fused(jnp.float32(3), options)) == (9, 27)


def test_methods_and_callable_objects(args):
    class Layer:
        p = args[1]

        @jaxops.fuse
        def __call__(self, x):
            """Its docstring."""
            return layer(x, self.p)

    for function in Layer(), jaxops.fuse(Layer()), jaxops.fuse(functools.partial(Layer())):
        assert_close(function(args[0]), layer(*args))
    assert Layer.__call__.__doc__ == "Its docstring."
    assert list(inspect.signature(Layer.__call__).parameters) == ["self", "x"]


def test_a_closure_over_tracers_gives_them_gradients(args):
    def closing(x, p):
        return jaxops.fuse(lambda: layer(x, p))()

    assert_close(jit(with_gradients(closing))(*args), jit(with_gradients(layer))(*args))


def test_no_tracer_outlives_its_trace(args):
    fused = jaxops.fuse(lambda x, p: lax.map(lambda row: layer(jax.nn.softplus(row), p), x))
    with jax.checking_leaks():
        assert jax.eval_shape(with_gradients(fused), *args)[0].shape == (4,)


def test_without_jit(args):
    with jax.disable_jit():
        actual = with_gradients(jaxops.fuse(layer))(*args)
    assert_close(actual, jit(with_gradients(layer))(*args))

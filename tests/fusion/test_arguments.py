"""What a fused function takes and returns."""

import dataclasses
import functools
import inspect
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxops
from tests.fusion.checks import Plain, Tree, assert_close, jit, layer, uniform, with_gradients


@pytest.fixture
def args():
    return uniform(4, 8), uniform(8)


def test_only_a_function_can_be_fused():
    with pytest.raises(TypeError, match="takes a function, and got int"):
        jaxops.fuse(3)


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


@pytest.mark.slow
def test_no_tracer_outlives_its_trace(args):
    fused = jaxops.fuse(lambda x, p: lax.map(lambda row: layer(jax.nn.softplus(row), p), x))
    with jax.checking_leaks():
        assert jax.eval_shape(with_gradients(fused), *args)[0].shape == (4,)


def test_without_jit(args):
    with jax.disable_jit():
        actual = with_gradients(jaxops.fuse(layer))(*args)
    assert_close(actual, jit(with_gradients(layer))(*args))


def test_without_jit_the_function_simply_runs():
    fused = jaxops.fuse(lambda x: float(x) if x > 0 else None)
    with jax.disable_jit():
        assert fused(jnp.float32(3)) == 3


def test_a_result_may_hold_its_arrays_in_anything(args):
    box = dataclasses.make_dataclass("Box", ["x"], frozen=True, slots=True)

    def function(x, p):
        y = layer(x, p)
        return (
            box([y]),
            (lambda: y + 1),
            functools.partial(jnp.add, y),
            jax.tree_util.Partial(max, y),
        )

    boxed, closure, partial, pytree = jaxops.fuse(function)(*args)
    y = layer(*args)
    assert_close([*boxed.x, closure(), partial(1), *jax.tree.leaves(pytree)], [y, y + 1, y + 1, y])


def test_a_pullback_can_be_returned(args):
    y, pullback = jaxops.fuse(lambda x, p: jax.vjp(layer, x, p))(*args)
    assert_close(pullback(y), jax.vjp(layer, *args)[1](y))


def test_each_call_returns_an_object_of_its_own():
    fused = jaxops.fuse(lambda: (Plain(), jnp.sin))
    (first, function), (second, _) = fused(), fused()
    assert first is not second and function is jnp.sin


def test_an_argument_need_not_be_something_that_jax_can_flatten():
    loop, mixed = [jnp.float32(2)], {0: jnp.float32(3), "name": "three"}
    loop.append(loop)
    assert jaxops.fuse(lambda loop, mixed: loop[1][0] * mixed[0])(loop, mixed) == 6


def test_numpy_arrays_are_traced_as_under_jit():
    table = Tree({"rows": np.arange(6.0).reshape(3, 2)}, label=np.array([2, 1]))

    def function(table, i, scale):
        return table.value["rows"][i].reshape(table.label) * scale.at[0].set(3)

    actual = jaxops.fuse(function)(table, jnp.asarray(1), np.ones(1))
    assert actual.tolist() == [[6], [9]]


def test_what_is_done_to_a_pytree_of_numpy_arrays_is_done_to_the_callers():
    def function(state):
        state["inner"]["sum"] = state["table"].sum() + state["inner"].pop("step")
        state["table"] = state.pop("table")
        return state

    table, inner = np.ones(2), {"step": np.float32(1), "kept": (kept := np.ones(1))}
    state = {"table": table, "inner": inner}
    assert jaxops.fuse(function)(state) is state
    assert list(state) == ["inner", "table"] and state["table"] is table
    assert state["inner"] is inner and inner == {"kept": kept, "sum": 3} and inner["kept"] is kept


def test_another_thread_sees_no_tracer_in_place_of_a_jax_array():
    params, seen = {"w": jnp.ones(2)}, []

    @jaxops.fuse
    def function(_):
        thread = threading.Thread(target=lambda: seen.append(float(params["w"][0])))
        thread.start()
        thread.join()

    function(params)
    assert seen == [1]


def test_threads_may_share_a_pytree_of_numpy_arrays():
    params = {"rows": np.arange(4.0)}
    fused = jaxops.fuse(lambda params, i: (time.sleep(0.01), params["rows"][i + 1])[1])
    with ThreadPoolExecutor(3) as pool:
        results = pool.map(lambda i: fused(params, jnp.asarray([i % 3])).item(), range(9))
    assert list(results) == [1, 2, 3] * 3 and type(params["rows"]) is np.ndarray


def test_a_numpy_array_that_is_only_passed_on_keeps_its_bits():
    batch = {"id": np.array([2**40 + 3]), "x": np.ones(2)}
    assert jaxops.fuse(lambda b: {**b, "x": jnp.exp(b["x"])})(batch)["id"] is batch["id"]


def test_a_long_tuple_of_results_gets_its_values():
    assert jaxops.fuse(lambda x: (x * 2,) * 20_000)(jnp.float32(1))[0] + 1 == 3


def test_an_error_about_a_traced_value_names_the_users_function():
    def branching(x):
        return x if x > 0 else -x

    with pytest.raises(jax.errors.TracerBoolConversionError, match="function branching at"):
        jaxops.fuse(branching)(jnp.float32(1))

"""What a fused function takes and returns, and when it is traced."""

import dataclasses
import functools
import gc
import inspect
import logging
import threading
import types
import warnings
import weakref
from datetime import timedelta

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxops
from tests.fusion.checks import abstract, assert_close, jit, layer, uniform, with_gradients


@pytest.fixture
def args():
    return uniform(4, 8), uniform(8)


@pytest.fixture
def compiles():
    """Grows with each program that XLA compiles."""
    events = []

    def listener(event, duration, **_):
        events.extend([event] * event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(listener)
    yield events
    jax.monitoring.unregister_event_duration_listener(listener)


class Plain:
    def __init__(self, **attributes):
        vars(self).update(attributes)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Tree:
    value: object
    label: object = dataclasses.field(default=None, metadata={"static": True})


@jax.tree_util.register_pytree_node_class
class Stack:
    """Its flattening makes a list of its own, and leaves `pushes` out."""

    def __init__(self, items):
        self.items, self.pushes = items, 0

    def tree_flatten(self):
        return [list(self.items)], None

    @classmethod
    def tree_unflatten(cls, _, children):
        return cls(*children)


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


class TestChanges:
    def test_to_dicts_lists_and_pytrees_are_carried_out_from_one_trace(self):
        traced = []

        def step(state, x):
            traced.append(None)
            state["total"] += x**0.5
            state["recent"].append(state["recent"].pop(0) * x)
            state["tree"].value, state["tree"].label = (x, [x + 1]), "seen"
            del state["scratch"]

        def trained(step):
            recent, tree = [x, 2 * x], Tree((x, [x]), "seen")
            state = {"total": x, "recent": recent, "tree": tree}
            for _ in range(3):
                state["scratch"] = 0
                step(state, state["total"])
            assert state["recent"] is recent and state["tree"] is tree
            return state

        x = jnp.float32(2)
        actual = trained(jaxops.fuse(step))
        assert len(traced) == 1
        assert_close(actual, trained(step))

    def test_a_list_grows_and_shrinks(self):
        items = [1, 2, 3]
        jaxops.fuse(lambda items: items.__delitem__(slice(1, None)))(items)
        jaxops.fuse(lambda items, x: items.extend([x + 1, "end"]))(items, jnp.float32(1))
        assert items == [1, 2, "end"]

    def test_one_object_stays_one_object(self):
        @jaxops.fuse
        def function(a, b):
            a["x"] += 1
            return a, b["x"]

        shared, other = {"x": jnp.int32(0)}, {"x": jnp.int32(7)}
        first, x = function(shared, shared)
        assert first is shared and x == 1
        assert function(shared, other)[1] == 7

    def test_what_is_left_alone_is_not_touched(self):
        table, ref = np.ones(2), jax.new_ref(jnp.zeros(2))
        state = {"table": table, "ref": ref}
        jaxops.fuse(lambda state: state.update(sum=state["table"].sum()))(state)
        assert state["table"] is table and state["ref"] is ref and state["sum"] == 2

    def test_a_change_reaches_through_a_flattening_that_copies(self):
        stack = Stack([])
        jaxops.fuse(lambda stack, x: stack.items.append(x + 1))(stack, jnp.float32(1))
        assert stack.items == [2]

    def test_a_static_field_changes_in_place(self):
        tree = Tree(None, log := [])
        fused = jaxops.fuse(lambda tree: tree.label.append("called"))
        fused(tree)
        fused(tree)
        assert tree.label is log and log == ["called"] * 2

    def test_a_change_outside_the_pytree_is_refused(self):
        def push(stack):
            stack.pushes += 1

        with pytest.raises(TypeError, match=r"Stack\.pushes.*Make it a field"):
            jaxops.fuse(push)(Stack([]))

    def test_a_pytree_that_contains_itself_is_refused(self):
        loop = []
        loop.append(loop)
        with pytest.raises(ValueError, match="list contains itself"):
            jaxops.fuse(len)(loop)

    @pytest.mark.parametrize("kind", [Plain, types.SimpleNamespace])
    def test_any_other_object_changes_at_every_call_without_compiling(self, kind, compiles):
        @jaxops.fuse
        def step(self, x):
            self.calls += 1
            self.total = self.total + jaxops.clip(x, 0, 1) ** 0.5
            self.history.append(Plain(pair=(self.total, "total")))

        meter, x = kind(calls=0, total=jnp.float32(0), history=[]), jnp.float32(4)
        with jax.checking_leaks():
            step(meter, x)
        step(meter, x)
        compiles.clear()
        step(meter, x)
        assert not compiles
        assert meter.calls == 3
        assert [each.pair for each in meter.history] == [(n, "total") for n in (1, 2, 3)]

    def test_an_array_stored_in_a_closure_has_its_value_and_gradient(self):
        def loss(x):
            extra = []
            jaxops.fuse(lambda x: extra.append(x**2.0))(x)
            return extra[0]

        assert jax.value_and_grad(loss)(3.0) == (9, 6)

    def test_an_object_that_settles_is_not_traced_again(self):
        traced = []

        class Model:
            log, timeout = logging.getLogger(__name__), None

            @functools.cached_property
            def table(self):
                return jnp.arange(3.0)

            @jaxops.fuse
            def __call__(self, x):
                traced.append(self.log.debug("traced"))
                return self.table * x

        model = Model()
        model.timeout = timedelta(seconds=1000)
        assert [model(jnp.float32(n))[2] for n in range(4)] == [0, 2, 4, 6]
        assert len(traced) == 2

    def test_explain_changes_nothing(self):
        def step(state, meter, x):
            state["y"] = meter.last = layer(x, x)
            meter.calls += 1
            meter.names.add("y")

        for function, kernels in (jaxops.fuse(step), 1), (step, 2):
            state, meter = {}, Plain(calls=0, names=set())
            assert len(jaxops.explain(function, state, meter, abstract(4)).forward) == kernels
            assert (state, vars(meter)) == ({}, {"calls": 0, "names": set()})

    def test_another_thread_sees_no_tracer_in_an_argument(self):
        params, seen = {"w": jnp.ones(2)}, []

        @jaxops.fuse
        def function(_):
            thread = threading.Thread(target=lambda: seen.append(float(params["w"][0])))
            thread.start()
            thread.join()

        function(params)
        assert seen == [1]


class TestTraces:
    def test_a_replaced_array_is_read_again(self):
        model, offset = Plain(w=jnp.ones(2)), jnp.zeros(())
        inner = jaxops.fuse(lambda model: 1 * model.w)
        fused = jaxops.fuse(lambda model: (inner(model) + offset).sum())
        assert fused(model) == 2
        model.w = 2 * model.w
        assert fused(model) == 4
        offset = offset + 1
        assert fused(model) == 6

    def test_unhashable_records_are_compared_by_value(self):
        traced = []

        @jaxops.fuse
        def function(x, options, tree):
            traced.append(None)
            return x * options.factors[0] * tree.label[0]

        x, tree = jnp.float32(1), Tree(None, [5])
        values = [function(x, types.SimpleNamespace(factors=[n]), tree) for n in (2, 2, 3, 2)]
        assert (values, len(traced)) == ([10, 10, 15, 10], 2)
        tree.label[0] = 7
        assert function(x, types.SimpleNamespace(factors=[2]), tree) == 14

    def test_each_call_returns_an_object_of_its_own(self):
        fused = jaxops.fuse(lambda: (Plain(), jnp.sin))
        (first, function), (second, _) = fused(), fused()
        assert first is not second and function is jnp.sin

    @pytest.mark.parametrize(
        ("argument", "message"),
        [
            (lambda n: Tree({"step": n}), r"`state.value\['step'\]` is a Python number.*asarray"),
            (lambda n: Tree(None, n / 2), "`state.label` is a Python number"),
            (lambda n: bytearray(), "a bytearray in its arguments has no hash"),
            (lambda n: lambda: n, "such as a new lambda"),
        ],
        ids=["number", "static field", "unhashable", "lambda"],
    )
    def test_tracing_again_and_again_warns_once(self, argument, message):
        fused = jaxops.fuse(lambda state: None)

        def run(steps):
            for n in steps:
                fused(argument(n))

        with warnings.catch_warnings(action="error"):
            jax.eval_shape(lambda: run(range(9)))
        with pytest.warns(UserWarning, match=message) as caught:
            jax.eval_shape(lambda: run(range(9, 70)))
        assert [warning.filename for warning in caught] == [__file__]

    @pytest.mark.filterwarnings("ignore:jaxops.fuse traces")
    def test_old_traces_are_let_go(self):
        fused, first = jaxops.fuse(lambda key: None), Plain()
        reference = weakref.ref(first)
        fused(first)
        del first
        jax.eval_shape(lambda: [fused(n) for n in range(256)])
        gc.collect()
        assert reference() is None

    @pytest.mark.slow
    def test_clearing_jaxs_caches_lets_arguments_go(self):
        fused, model = jaxops.fuse(lambda model: model.w + 1), Plain(w=jnp.ones(2))
        reference = weakref.ref(model)
        fused(model)
        del model
        jax.clear_caches()
        gc.collect()
        assert reference() is None

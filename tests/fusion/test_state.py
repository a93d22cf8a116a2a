"""A fused function reads what is current, and what it changes is changed, as without `fuse`."""

import collections
import contextlib
import dataclasses
import functools
import gc
import sys
import threading
import types
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.fusion.checks import Plain, Tree, abstract, layer
from tests.fusion.training import assert_alike
from tests.work import lines_run

pytestmark = pytest.mark.usefixtures("every_power")
X = np.float32([1, 2])
LAST = None


def root(x):
    """A region at any size."""
    return jnp.asarray(x) ** 0.5


def a_dict(fuse):
    cfg = {"t": 1.0}
    f = fuse(lambda x: root(x).sum() / cfg["t"])
    first = f(X), jax.jit(lambda x: f(x))(X)
    cfg["t"] = 4.0
    return first, f(X), jax.jit(lambda x: f(x))(X)


def a_mode_and_a_class_default(fuse):
    class Model:
        training, scale = True, 2.0

        @fuse
        def __call__(self, x):
            return root(x) * self.scale if self.training else x

    model = Model()
    results = [model(X)]
    model.scale = 3.0
    results.append(model(X))
    model.training = False
    return results, jnp.asarray(model(X))


def a_python_module(fuse):
    config = types.ModuleType("config")
    config.w = jnp.ones(2)
    f = fuse(lambda x: root(x * config.w))
    first = f(X)
    config.w = 4 * config.w
    return first, f(X)


def a_backward_rule(fuse):
    model = Plain(slope=jnp.ones(2))
    scaled = jax.custom_vjp(lambda x: x)
    scaled.defvjp(lambda x: (x, None), lambda _, g: (g * model.slope,))
    f = fuse(lambda x: root(scaled(x)).sum())
    first = f(X), jax.grad(f)(X)
    model.slope = 3 * model.slope
    return first, jax.grad(f)(X), jax.jit(jax.grad(f))(X)


def a_rule_around_one_of_jaxs_functions(fuse):
    def gradient(slope):
        surrogate = jax.custom_jvp(jax.nn.relu.fun)
        surrogate.defjvps(lambda t, *_: slope * t)
        return jax.grad(fuse(lambda x: root(surrogate(x)).sum()))(X)

    return gradient(1.0), gradient(2.0)


def a_numpy_generator(fuse):
    rng = np.random.default_rng(0)
    f = fuse(lambda x: root(x + jnp.asarray(rng.random(2)) + rng.random()))
    return f(X), f(X)


def a_numpy_array_that_changes_in_place(fuse):
    table = np.ones(2, np.float32)
    f = fuse(lambda x: root(x * table))
    first = jax.block_until_ready(f(jnp.asarray(X)))
    table[0] = 9
    return first, f(jnp.asarray(X))


def the_sign_of_a_zero(fuse):
    options = dataclasses.make_dataclass("Options", ["zero"], frozen=True)
    f = fuse(lambda x, options: jnp.sign(1 / (root(x) * options.zero)))
    return f(X, options(0.0)), f(X, options(-0.0))


def an_attribute_that_is_a_tracer(fuse):
    model = Plain(t=1.0)
    f = fuse(lambda model, x: root(x / model.t).sum())

    def of_t(t):
        model.t = t
        return f(model, X)

    return f(model, X), jax.grad(of_t)(2.0)


def a_flag_that_was_already_cleared(fuse):
    @fuse
    def clean(model, x):
        model.dirty = False
        return root(x)

    clean(model := Plain(dirty=False), X)
    model.dirty = True
    return clean(model, X), model.dirty


def a_rotating_cache(fuse):
    @fuse
    def step(cache):
        key = next(iter(cache))
        cache[key] = root(cache.pop(key) ** 2) * 2
        return cache[key]

    cache = {"a": jnp.float32(1), "b": jnp.float32(10)}
    return [step(cache) for _ in range(3)], [key == "a" for key in cache]


def an_error_half_way(fuse):
    @fuse
    def step(model, x, fails):
        model.total += root(x)
        if fails:
            raise KeyError
        model.total *= 2

    model = Plain(total=jnp.zeros(2))
    with pytest.raises(KeyError):
        step(model, X, True)
    between = model.total
    step(model, X, False)
    return between, model.total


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


def what_a_pytree_hides(fuse):
    @fuse
    def push(stack, tree, x):
        stack.items.append(root(x))
        stack.pushes += 1
        tree.label.append(len(tree.label))

    stack, tree = Stack([]), Tree(None, [])
    for _ in range(2):
        push(stack, tree, X)
    return stack.items, stack.pushes, tree.label


def one_object_twice(fuse):
    @fuse
    def function(a, b):
        a["x"] = root(a["x"])
        return a, b["x"]

    shared = {"x": jnp.float32(4)}
    first, x = function(shared, shared)
    return first is shared, x


def an_array_stored_under_grad(fuse):
    def loss(x):
        extra = []
        fuse(lambda x: extra.append(root(x)))(x)
        return extra[0]

    return jax.value_and_grad(loss)(9.0), jax.jit(jax.grad(loss))(9.0)


def a_pytree_of_numpy_arrays_that_a_closure_reaches_too(fuse):
    def function(given):
        state["n"] += 1
        given.move_to_end("b")
        return root(jnp.concatenate([given[key] for key in given if key != "n"])) * given["n"]

    state = collections.OrderedDict(a=X, b=4 * X, n=1)
    state.move_to_end("a")
    return fuse(function)(state), [key == "b" for key in state]


def a_numpy_buffer_that_is_used_again(fuse):
    def function(x):
        mask, count, results = np.zeros(2, np.float32), np.ones((), np.float32), []
        for i in range(2):
            mask[i] = 1
            results.append(jax.block_until_ready(root(x * mask * count)))
            count += 1
        return results

    return fuse(function)(jnp.asarray(X))


def a_bounded_cache_of_tables(fuse):
    table = functools.lru_cache(8)(lambda n: jnp.sin(jnp.arange(n) + 1.0))
    f = fuse(lambda x: root(x * table(2)))
    return f(X), f(X)


def a_callback_that_moves_what_was_stored(fuse):
    def function(x):
        jax.debug.callback(lambda _: log.insert(0, 7.0), x)
        log.append(root(x))

    log = []
    fuse(function)(jnp.asarray(X))
    jax.effects_barrier()
    return sorted(log, key=np.ndim)


SLOPE = 1.0
sloped = jax.custom_jvp(lambda x: x)
sloped.defjvp(lambda xs, ts: (xs[0], SLOPE * ts[0]))


def a_global_that_only_a_rule_reads(fuse):
    f = fuse(lambda x: root(sloped(x)).sum())

    def gradients(slope):
        with mock.patch.dict(globals(), SLOPE=slope):
            return jax.grad(f)(X), jax.jit(jax.grad(lambda x: f(x)))(X)

    return gradients(1.0), gradients(2.0)


PROGRAMS = [
    *(a_pytree_of_numpy_arrays_that_a_closure_reaches_too, a_numpy_buffer_that_is_used_again),
    *(a_bounded_cache_of_tables, a_callback_that_moves_what_was_stored),
    a_global_that_only_a_rule_reads,
    *(a_dict, a_mode_and_a_class_default, a_python_module, a_backward_rule, a_numpy_generator),
    *(a_rule_around_one_of_jaxs_functions, a_numpy_array_that_changes_in_place, the_sign_of_a_zero),
    *(an_attribute_that_is_a_tracer, a_flag_that_was_already_cleared, a_rotating_cache),
    *(an_error_half_way, what_a_pytree_hides, one_object_twice, an_array_stored_under_grad),
]


@pytest.mark.parametrize("program", PROGRAMS)
def test_a_program_means_what_it_does_without_fuse(program):
    assert_alike(program)


class Slotted:
    __slots__ = ("last",)


def _places():
    """For each, an object, and how to store in it and read from it."""
    pair = collections.namedtuple("pair", "first second")
    local, this = threading.local(), sys.modules[__name__]

    def attribute(x, name="last"):
        return lambda y: setattr(x, name, y), lambda: getattr(x, name)

    def item(x):
        return lambda y: x.__setitem__(0, y), lambda: x[0]

    nested = []
    return {
        "a slot": attribute(Slotted()),
        "a class": attribute(type("Class", (), {})),
        "a global": attribute(this, "LAST"),
        "a library's module": attribute(types.ModuleType("jax.notes")),
        "a function": attribute(lambda: None),
        "a thread's own": attribute(local),
        "an ordered dict": item(collections.OrderedDict()),
        "a deque": item(collections.deque([None])),
        "the start of a long list": item([None] * 100_000),
        "nested tuples": (
            lambda y: nested.append((1, pair(2, (y,)))),
            lambda: nested[-1][1].second[0],
        ),
    }


@pytest.mark.parametrize("name", _places())
def test_an_array_gets_its_value_wherever_it_is_stored(name):
    store, read = _places()[name]
    for x in 4.0, 9.0:
        with jax.checking_leaks():
            jaxops.fuse(lambda x: store(root(x)))(jnp.float32(x))
        assert not isinstance(read(), jax.core.Tracer) and read() == x**0.5


def test_an_array_is_found_among_frozen_objects():
    log = {i: [] for i in range(10_000)}
    gc.freeze()
    try:
        jaxops.fuse(lambda x: log[5].append(root(x)))(jnp.float32(4))
    finally:
        gc.unfreeze()
    assert log[5][0] + 1 == 3


def test_what_is_left_alone_is_not_touched():
    table, w, ref = np.ones(2), jnp.ones(2), jax.new_ref(jnp.zeros(2))
    state = {"table": table, "w": w, "ref": ref}
    jaxops.fuse(lambda state: state.update(sum=state["table"].sum(), same=state["w"]))(state)
    assert state["table"] is table and state["ref"] is ref and state["sum"] == 2
    assert state["w"] is state["same"] is w


def test_an_array_that_only_garbage_holds_is_not_computed():
    def function(x):
        cycle = [jnp.sort(x)]
        cycle.append(cycle)
        return x + 1

    assert "sort" not in str(jax.make_jaxpr(jaxops.fuse(function))(X))


@pytest.mark.parametrize("stores", [False, True])
def test_the_work_does_not_grow_with_data_that_the_function_leaves_alone(stores):
    @jaxops.fuse
    def step(self, x):
        if stores:
            self.meter.total = self.meter.total + x
            self.history.append(x + 1)
        return root(x)

    def work(count):
        records = [{"number": n} for n in range(count)]
        self = Plain(records=records, history=[0] * count, meter=Plain(total=jnp.zeros(2)))
        step(self, jnp.asarray(X))
        with mock.patch.multiple(gc, collect=None, get_referrers=None):
            return lines_run(lambda: step(self, jnp.asarray(X)))

    assert work(300_000) < 1.1 * work(100)


class TestExplain:
    def test_it_leaves_its_arguments_as_they_were(self):
        def step(state, meter, x):
            state["y"] = meter.last = layer(x, x)
            meter.calls += 1
            meter.names.add("y")

        for function, kernels in (jaxops.fuse(step), 1), (step, 2):
            state, meter = {}, Plain(calls=0, names=set())
            assert len(jaxops.explain(function, state, meter, abstract(4)).forward) == kernels
            assert (state, vars(meter)) == ({}, {"calls": 0, "names": set()})

    @pytest.mark.parametrize("fails", [False, True])
    def test_it_takes_back_an_array_that_is_stored_elsewhere(self, fails):
        meter, history = Plain(total=(total := jnp.zeros(4))), ["start"]

        @jaxops.fuse
        def step(x):
            meter.total, meter.last = meter.total + x, Plain(value=root(x))
            history.append(x + 1)
            assert not fails

        with pytest.raises(AssertionError) if fails else contextlib.nullcontext():
            jaxops.explain(step, abstract(4))
        assert list(vars(meter)) == ["total"] and meter.total is total and history == ["start"]

    def test_it_leaves_what_another_thread_does_meanwhile(self):
        model = Plain(requests=0)

        def step(self, x):
            self.last = root(x)
            thread = threading.Thread(target=lambda: vars(model).update(requests=1))
            thread.start()
            thread.join()

        jaxops.explain(jaxops.fuse(step), model, abstract(4))
        assert vars(model) == {"requests": 1}

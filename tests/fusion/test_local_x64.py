"""Functions that switch `jax.enable_x64` for a part of themselves, against the same under `jit`."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jaxops
from tests import hlo
from tests.fusion.checks import assert_close, jit, uniform, with_gradients
from tests.fusion.looping import total, with_tangents

slow = pytest.mark.slow


def _faint(h, now):
    """In float32 it loses `now` altogether."""
    return (h * 0.5 + 1e9 + now) - 1e9


@jax.custom_jvp
def _pushed(h):
    return jnp.sin(h)


@jax.custom_vjp
def _pulled(h):
    return jnp.sin(h)


_pushed.defjvps(lambda t, _, h: t * h)
_pulled.defvjp(lambda h: (jnp.sin(h), h), lambda h, g: (g * h,))


def _scan(step):
    return lambda x, w: lax.scan(lambda h, now: (step(h, now) * w, h), w, x)


def _while(x, w):
    def one(x, w):
        return lax.while_loop(lambda s: s[1] < 4 * x, lambda s: (_faint(s[0], w), s[1] + 1), (x, 0))

    return jax.vmap(one)(x[0], w)[0]


def _counting(x, w):
    """Its only wide value is an integer, which wraps in 32 bits."""

    def step(_, state):
        return state[0] * (state[1] % 7 + 1).astype("float32") / 4, state[1] * 1001

    return lax.fori_loop(0, 5, step, (x.astype("float32"), 12345))[0]


def _in_a_narrow_loop(x, w):
    def step(h, now):
        return _faint(h.astype(w.dtype), now).astype("float32"), None

    return lax.scan(step, w.astype("float32"), x.astype("float32"))[0]


LOOPS = {
    "scan": _scan(_faint),
    "fori_loop": lambda x, w: lax.fori_loop(0, 19, lambda i, h: _faint(h, w / (i + 1)), x),
    "from a constant": lambda x, w: lax.fori_loop(0, 3, lambda _, h: _faint(h, w), jnp.ones(3) / 3),
    "while_loop": _while,
    "counter": _counting,
    "wide only inside": _in_a_narrow_loop,
    "invariant work": lambda x, w: _scan(lambda h, now: _faint(h, now * jnp.exp(w / 3).sum()))(
        x, w
    ),
    "cond": _scan(lambda h, now: lax.cond(jnp.array(True), _faint, jnp.add, h, now)),
    "checkpoint": _scan(jax.checkpoint(_faint)),
    "custom_jvp": _scan(lambda h, now: _faint(_pushed(h), now)),
    "custom_vjp": _scan(lambda h, now: _faint(_pulled(h), now)),
    "operator": _scan(lambda h, now: _faint(jaxops.maximum(h, 1.1), now)),
}


def _mixing(x, w):
    return _scan(lambda h, now: _faint(h, now) - h.mean() / 3)(x, w)


def _centred(x, w):
    return _faint(w, x) - jaxops.add(x, w).mean(-1, keepdims=True) / 3


OTHERS = {
    "region": _centred,
    "loop left to XLA": _mixing,
    "region in a cond": lambda x, w: lax.cond(w[0] > 0, _centred, jnp.add, x, w),
    "region in a checkpoint": jax.checkpoint(_centred),
}


def _switching(fn, x64):
    def switched(*args):
        with jax.enable_x64(x64):
            results = fn(*(x.astype(float) for x in args))
            return jax.tree.map(lambda y: y.astype("float32"), results)

    return switched


def _assert_same(fn, x64, under, kernel):
    args, switched = (uniform(19, 3), uniform(3, high=1, seed=1)), _switching(fn, x64)
    with jax.enable_x64(not x64):
        assert kernel in hlo.kernels(jaxops.fuse(switched), *args)
        actual, expected = (jit(under(f))(*args) for f in (jaxops.fuse(switched), switched))
        assert_close(actual, expected)


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize("x64", [True, pytest.param(False, marks=slow)])
@pytest.mark.parametrize(
    "name", [name if name == "scan" else pytest.param(name, marks=slow) for name in LOOPS]
)
def test_a_loop_keeps_the_types_that_it_was_traced_with(name, x64):
    under = with_tangents if name == "while_loop" else with_gradients
    _assert_same(LOOPS[name], x64, under, "jaxops_loop")


@slow
@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize("name", ["scan", "fori_loop", "while_loop"])
def test_a_wide_loop_has_a_batch_of_gradients_outside_jit(name):
    fn, args = _switching(LOOPS[name], True), (uniform(2, 19, 3), uniform(3, high=1, seed=1))
    expected = jit(jax.vmap(jax.jacfwd(total(fn), 1), (0, None)))(*args)
    assert_close(jax.vmap(jax.grad(total(jaxops.fuse(fn)), 1), (0, None))(*args), expected)


@slow
@pytest.mark.usefixtures("either_way", "every_region")
@pytest.mark.parametrize("x64", [True, False])
@pytest.mark.parametrize("name", OTHERS)
def test_so_does_a_region(name, x64):
    _assert_same(OTHERS[name], x64, with_gradients, "jaxops_fused")

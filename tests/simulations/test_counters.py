"""Reads and stores at a loop's counter, in arrays far too long for the registers."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from tests.fusion.checks import assert_same, uniform

pytestmark = pytest.mark.emulated
N = 200


def _folding(read, first=0, end=N):
    return lambda x: lax.fori_loop(first, end, lambda t, h: jnp.sin(h + read(x, t)), x[0])


def _storing(write, first=0, end=N):
    return lambda x: lax.fori_loop(first, end, lambda t, y: write(x, y, t), x / 2)


def _backwards(x):
    def step(y, t):
        return y.at[t].set(jnp.sin(y[t + 1]) + x[t]), y[t]

    return lax.scan(step, x / 2, jnp.arange(N - 1), reverse=True)


def _own_counter(x):
    def step(state, now):
        h, t = state
        return (jnp.sin(h * x[t] + now), t - 2), h

    return lax.scan(step, (x[0], N - 1), x[: N // 2])


FUSED = {
    "a read": _folding(lambda x, t: x[t]),
    "the same twice": _folding(lambda x, t: x[t] / x[t].sum()),
    "from the end": _folding(lambda x, t: x[-t - 1]),
    "neighbours": _folding(lambda x, t: x[t - 1] * x[t + 1, 2], 1, N - 1),
    "every other": _folding(lambda x, t: jnp.exp(x)[2 * t + 1], 0, N // 2),
    "along the last axis": _folding(lambda x, t: x.T[:, t]),
    "a store": _storing(lambda x, y, t: y.at[t].set(jnp.sin(x[t]))),
    "part of a row": _storing(lambda x, y, t: y.at[t, 1].set(x[t].sum()), 3, N - 5),
    "an update": _storing(lambda x, y, t: lax.dynamic_update_index_in_dim(y, y[t] * x[t], t, 0)),
    "a recurrence": _storing(lambda x, y, t: y.at[t + 1].set(jnp.sin(y[t]) * x[t]), 0, N - 1),
    "two steps back": _storing(lambda x, y, t: y.at[t].set(y[t - 1] / 2 - y[t - 3] / 4 + y[t]), 3),
    "an addition": _storing(lambda x, y, t: y.at[t].add(jnp.sin(y[t - 1]) / 2), 2, N - 3),
    "from a shared array": lambda x: _folding(
        lambda y, t: y[0] * x.T[0, t] + x.sum(1)[t], 2, N - 1
    )(x[:40].T),
    "without inputs": _storing(lambda x, y, t: y.at[t].set(jnp.sin(y[t - 1])), 1),
    "backwards": _backwards,
    "its own counter": _own_counter,
}
LEFT = {
    "beyond the end": _folding(lambda x, t: x[t + 1]),
    "wrapping round": _folding(lambda x, t: x[t - 1]),
    "a read of all that is stored": _storing(lambda x, y, t: y.at[t].set(y.mean(0))),
    "far back": _storing(lambda x, y, t: y.at[t].set(y[t - 50] / 2), 50),
    "two stores": _storing(lambda x, y, t: y.at[t].set(x[t]).at[t - 1].set(0), 1),
}


@pytest.mark.parametrize(
    "name", [x if x == "a recurrence" else pytest.param(x, marks=pytest.mark.slow) for x in FUSED]
)
def test_it_is_a_scanned_input_or_a_stack(name):
    assert_same(FUSED[name], uniform(N, 3), tolerance=2e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", FUSED)
def test_so_it_is_under_vmap(name):
    axis = len(name) % 3
    shape = (*(N, 3)[:axis], 2, *(N, 3)[axis:])
    assert_same(jax.vmap(FUSED[name], axis), uniform(*shape), tolerance=2e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", LEFT)
def test_any_other_stays_with_xla(name):
    assert_same(LEFT[name], uniform(N, 3), fuses=False)

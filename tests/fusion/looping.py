"""Small loops of each kind, for the tests of fused loops."""

import jax
import jax.numpy as jnp
from jax import lax

STEP = ["jaxops_loop", "jaxops_loop_backward"]


def gated(x, w, reverse=False):
    """Its sensitivities need the carry. The parameter is broadcast along all but the last axis."""

    def step(h, now):
        h = jnp.tanh(h * w + now) / 2 + h / 4
        return h, h * now

    return lax.scan(step, jnp.zeros(x.shape[1:]), x, reverse=reverse)


def settling(x, w, steps=21):
    return lax.fori_loop(0, steps, lambda i, y: y + jnp.sin(y * w) / (4 + i), x)


def root(x, k):
    """Newton's square root of a scalar, and its count of steps."""

    def step(state):
        return (state[0] + k * x / state[0]) / 2, state[1] + 1

    return lax.while_loop(lambda state: abs(state[0] ** 2 - k * x) > 0.05, step, (x + 9, 0))


def roots(x, k):
    return jax.vmap(root, (0, None))(x, k)[0]


def with_tangents(fn):
    return lambda *args: jax.jvp(fn, args, tuple(jnp.cos(x) for x in args))


def total(fn):
    return lambda *args: sum(jnp.sin(y).sum() for y in jax.tree.leaves(fn(*args)))

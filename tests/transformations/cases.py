"""Each operator and option as a function of an array and a parameter that is broadcast along its
rows, beside a jax.numpy twin. The two agree wherever nothing ties."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxops


class Case(NamedTuple):
    kernel: str
    call: Callable
    twin: Callable

    def ours(self, implementation=None):
        return functools.partial(self.call, implementation=implementation)


def _clip(at_bounds):
    return Case(
        "jaxops_clip",
        lambda x, p, **how: jaxops.clip(x, p, 1.75, at_bounds=at_bounds, **how),
        lambda x, p: jnp.clip(x, p, 1.75),
    )


def _nine(x, p):
    return [x, *(p - k / 8 for k in range(8))]


_hypot = jaxops.elementwise(
    "template <class T> __device__ T length(T x, T y) { return sqrt(x * x + y * y); }",
    "length",
    reference=lambda x, y: jnp.sqrt(x * x + y * y),
)

OPERATORS = {
    "add": Case("jaxops_add", jaxops.add, jnp.add),
    "clip": _clip("zero"),
    "maximum": Case("jaxops_maximum", jaxops.maximum, jnp.maximum),
    "minimum": Case(
        "jaxops_minimum",
        lambda x, p, **how: jaxops.minimum(x, p, 1.25, ties="split", **how),
        lambda x, p: jnp.minimum(jnp.minimum(x, p), 1.25),
    ),
    "pow": Case("jaxops_pow", jaxops.pow, jnp.power),
    "linspace": Case(
        "jaxops_linspace",
        lambda x, p, **how: jaxops.linspace(x, p, 3, **how),
        lambda x, p: jnp.stack([x + (p - x) * share for share in (0, 0.5, 1)]),
    ),
    "elementwise": Case("jaxops_length", _hypot, jnp.hypot),
}
OPTIONS = {
    "add-axis": Case(
        "jaxops_add",
        lambda x, p, **how: jaxops.add(x.T, p, axis=0, **how),
        lambda x, p: (x + p).T,
    ),
    "clip-pass": _clip("pass"),
    "clip-split": _clip("split"),
    "clip-above": Case(
        "jaxops_clip", lambda x, p, **how: jaxops.clip(x, None, p, **how), jnp.minimum
    ),
    "maximum-first-of-nine": Case(
        "jaxops_maximum",
        lambda x, p, **how: jaxops.maximum(*_nine(x, p), ties="first", **how),
        jnp.maximum,
    ),
    "pow-cube": Case(
        "jaxops_pow", lambda x, p, **how: jaxops.pow(x - p, 3, **how), lambda x, p: (x - p) ** 3
    ),
    "linspace-open": Case(
        "jaxops_linspace",
        lambda x, p, **how: jaxops.linspace(x, p, 2, endpoint=False, **how),
        lambda x, p: jnp.stack([x, (x + p) / 2]),
    ),
}
CASES = OPERATORS | OPTIONS


def operands(x_shape=(4, 3), p_shape=None, seed=0):
    """On the host. `x` falls on both sides of `p`, and of the constant bounds above."""
    random = np.random.default_rng(seed)
    x = random.uniform(0.5, 2, x_shape)
    p = random.uniform(0.9, 1.5, x_shape[-1:] if p_shape is None else p_shape)
    return x.astype(np.float32), p.astype(np.float32)


def loss(f):
    """A scalar whose derivatives of every order depend on the value of `f`."""
    return lambda *args: jnp.sum(jnp.sin(f(*args)))


def value_and_gradients(f):
    return lambda x, p: (f(x, p), jax.grad(loss(f), (0, 1))(x, p))


def assert_agree(actual, expected):
    """To the rounding of a few float32 operations on values of each array's own size."""

    def compare(ours, theirs):
        theirs = np.asarray(theirs)
        slack = 1e-5 * np.max(np.abs(theirs), initial=0)
        np.testing.assert_allclose(
            np.asarray(ours), theirs, rtol=0, atol=slack, equal_nan=False, strict=True
        )

    jax.tree.map(compare, actual, expected)

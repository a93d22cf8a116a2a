"""What is compiled: functions of an array and a parameter that is broadcast along its rows."""

import jax
import jax.numpy as jnp

import jaxops
from tests.transformations.cases import CASES, OPERATORS, Case


@jaxops.fuse
def _curve(x, p, **how):
    return jnp.tanh(jaxops.pow(jaxops.clip(x, 0.5, 2.0, **how), p, **how) - 1)


@jaxops.fuse
def _maxout(x, p, **how):
    """Its backward pass needs only the mask."""
    return jaxops.maximum(x + p, -x, **how)


SUBJECTS = OPERATORS | {
    "clip-split": CASES["clip-split"],
    "fused-curve": Case("jaxops_fused", _curve, twin=None),
    "fused-maxout": Case("jaxops_fused", _maxout, twin=None),
}


def like_x(name):
    """With a result of the shape of `x`, so that a loop can carry it."""
    f = SUBJECTS[name].ours("cuda")
    return (lambda x, p: f(x, p).sum(0)) if name == "linspace" else f


def step(f):
    """The value, and the gradient of each argument."""

    def value_and_gradients(*args):
        value, pullback = jax.vjp(f, *args)
        return value, pullback(jnp.cos(value))

    return value_and_gradients

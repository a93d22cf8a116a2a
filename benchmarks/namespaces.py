"""The operator namespaces that JAX runs, and how each benchmarked variant uses them."""

from collections.abc import Callable
from functools import partial, reduce

import jax
import jax.numpy as jnp
import optax
from jax import lax

import jaxops
from benchmarks.workload import Array, Ops

JAX_NUMPY = Ops(
    clip=jnp.clip,
    maximum=lambda *xs: reduce(jnp.maximum, xs),
    minimum=lambda *xs: reduce(jnp.minimum, xs),
    caffe2_maximum=lambda *xs: reduce(jnp.maximum, xs),
    add=jnp.add,
    pow=jnp.power,
    linspace=jnp.linspace,
    log=jnp.log,
    round=jnp.round,
    sigmoid=jax.nn.sigmoid,
    stop_gradient=lax.stop_gradient,
    where=jnp.where,
    cast=jnp.astype,
    exp=jnp.exp,
    gelu=jax.nn.gelu,
    relu=jax.nn.relu,
    rsqrt=lax.rsqrt,
    silu=jax.nn.silu,
    sin=jnp.sin,
    sqrt=jnp.sqrt,
    tanh=jnp.tanh,
    max=partial(jnp.max, keepdims=True),
    mean=partial(jnp.mean, keepdims=True),
    concatenate=partial(jnp.concatenate, axis=-1),
    cross_entropy=optax.softmax_cross_entropy_with_integer_labels,
    log_softmax=jax.nn.log_softmax,
    logsumexp=partial(jax.nn.logsumexp, axis=-1),
    softmax=jax.nn.softmax,
)

_OPERATORS = {
    name: getattr(jaxops, name) for name in ("clip", "maximum", "minimum", "add", "pow", "linspace")
} | {"caffe2_maximum": partial(jaxops.maximum, ties="all")}
_SOFTSIGN = jaxops.elementwise(
    "template <class T> __device__ T softsign(T x) { return x / (1 + fabs(x)); }",
    "softsign",
    reference=JAX_NUMPY.softsign,
)
JAXOPS = JAX_NUMPY._replace(**_OPERATORS, softsign=_SOFTSIGN)
JAXOPS_XLA = JAX_NUMPY._replace(
    **{name: partial(operator, implementation="xla") for name, operator in _OPERATORS.items()}
)


def _strict_clip(x: Array, low: Array = None, high: Array = None) -> Array:
    if low is not None:
        x = jnp.where(x > low, x, low)
    return x if high is None else jnp.where(x < high, x, high)


def _all_ties(*xs: Array) -> Array:
    value = lax.stop_gradient(JAX_NUMPY.maximum(*xs))
    return value + sum(jnp.where(x == value, x - lax.stop_gradient(x), 0) for x in xs)


def _split_ties(extreme: Callable[..., Array], *xs: Array) -> Array:
    """A reduction shares equally among any number of ties, and nested pairs do not."""
    return extreme(jnp.stack(jnp.broadcast_arrays(*xs)), axis=0)


def _wide_linspace(start: float, stop: float, num: int, dtype: str) -> Array:
    steps = jnp.arange(num, dtype="float64" if dtype == "float64" else "float32")
    return start + steps * ((stop - start) / (num - 1))


# Ties are common in 16 bits, so each library is checked against its own rule for them.
JAX_NUMPY_REFERENCE = JAX_NUMPY._replace(linspace=_wide_linspace)
JAXOPS_REFERENCE = JAX_NUMPY_REFERENCE._replace(
    clip=_strict_clip,
    maximum=partial(_split_ties, jnp.max),
    minimum=partial(_split_ties, jnp.min),
    caffe2_maximum=_all_ties,
)

_NAMESPACES = {
    "jaxops": JAXOPS,
    "jaxops-xla": JAXOPS_XLA,
    "fuse": JAXOPS,
    "fuse-jnp": JAX_NUMPY,
    "xla": JAX_NUMPY,
}


def build(variant: str, bind: Callable[[Ops], Callable[..., Array]]) -> Callable[..., Array]:
    """The function that `bind` makes of the variant's namespace, fused if the variant is."""
    function = bind(_NAMESPACES[variant])
    return jaxops.fuse(function) if variant in ("fuse", "fuse-jnp") else function


def reference(variant: str) -> Ops:
    """Ordinary JAX operations with the variant's gradients."""
    return JAX_NUMPY_REFERENCE if _NAMESPACES[variant] is JAX_NUMPY else JAXOPS_REFERENCE

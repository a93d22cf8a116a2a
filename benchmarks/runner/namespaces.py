"""The operator namespaces that JAX runs, and how each benchmarked variant uses them."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial, reduce
from unittest import mock

import jax
import jax.numpy as jnp
import optax
from jax import lax

import jaxops
from benchmarks.workload import Array, Ops, members, namespace
from jaxops.cuda.device import H200
from jaxops.lowering import lower

# The functions that a workload may call. Arithmetic uses Python's operators.
JAX_NUMPY = namespace(
    **members(jnp, "add clip exp linspace log negative pow round sin sqrt tanh where"),
    **members(jax.nn, "gelu log_softmax relu sigmoid silu softmax"),
    **members(lax, "rsqrt stop_gradient"),
    maximum=lambda *xs: reduce(jnp.maximum, xs),
    # For jaxops it has `ties="all"`. The other libraries have only their own rule.
    caffe2_maximum=lambda *xs: reduce(jnp.maximum, xs),
    cast=jnp.astype,
    # For jaxops it is a user's operator.
    softsign=lambda x: x / (1 + abs(x)),
    # These take axes, and keep them.
    max=partial(jnp.max, keepdims=True),
    mean=partial(jnp.mean, keepdims=True),
    # These work along the last axis.
    concatenate=partial(jnp.concatenate, axis=-1),
    cross_entropy=optax.softmax_cross_entropy_with_integer_labels,
    logsumexp=partial(jax.nn.logsumexp, axis=-1),
)

_OPERATORS = members(jaxops, "add clip linspace maximum pow")
_OPERATORS["caffe2_maximum"] = partial(jaxops.maximum, ties="all")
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


def _split_ties(*xs: Array) -> Array:
    """A reduction shares equally among any number of ties, and nested pairs do not."""
    return jnp.max(jnp.stack(jnp.broadcast_arrays(*xs)), axis=0)


def _wide_linspace(start: float, stop: float, num: int, dtype: str) -> Array:
    steps = jnp.arange(num, dtype="float64" if dtype == "float64" else "float32")
    return start + steps * ((stop - start) / (num - 1))


# Ties are common in 16 bits, so each library is checked against its own rule for them.
JAX_NUMPY_REFERENCE = JAX_NUMPY._replace(linspace=_wide_linspace)
JAXOPS_REFERENCE = JAX_NUMPY_REFERENCE._replace(
    clip=_strict_clip,
    maximum=_split_ties,
    caffe2_maximum=_all_ties,
)

# The other variants run plain `jax.numpy`.
_WITH_OPERATORS = {"jaxops": JAXOPS, "jaxops-xla": JAXOPS_XLA, "fuse": JAXOPS}


def build(variant: str, bind: Callable[[Ops], Callable[..., Array]]) -> Callable[..., Array]:
    """The function that `bind` makes of the variant's namespace, fused if the variant is."""
    function = bind(_WITH_OPERATORS.get(variant, JAX_NUMPY))
    return (
        jaxops.fuse(function) if variant in ("fuse", "fuse-jnp", "fuse-cudnn", "mma") else function
    )


def planning(variant: str) -> AbstractContextManager[object]:
    """For "mma", kernels are planned as if this card had no more than an A100's instructions."""
    older = H200._replace(capability=80)
    return (
        mock.patch.object(lower, "target", lambda _: older) if variant == "mma" else nullcontext()
    )


def reference(variant: str) -> Ops:
    """Ordinary JAX operations with the variant's gradients."""
    return JAXOPS_REFERENCE if variant in _WITH_OPERATORS else JAX_NUMPY_REFERENCE

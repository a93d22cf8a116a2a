"""Comparisons of a fused function with the function itself."""

import contextlib
import dataclasses
import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops.autodiff.loops import LOOP
from jaxops.autodiff.regions import FUSED
from jaxops.fusion.sharing import SharedFusions
from jaxops.jaxpr import flat
from jaxops.lowering.lower import is_xlas
from tests.conftest import GPU, without_programs

# These programs are tiny, and take the CPU far longer to optimise than to run.
cpu_jit = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})
jit = jax.jit if GPU else cpu_jit


class Plain:
    def __init__(self, **attributes):
        vars(self).update(attributes)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Tree:
    value: object
    label: object = dataclasses.field(default=None, metadata={"static": True})


def uniform(*shape, low=0.5, high=2.0, dtype="float32", seed=0):
    values = np.random.default_rng([seed, *shape]).uniform(low, high, shape)
    return jnp.asarray(values.astype(jnp.dtype(dtype)))


def abstract(*shape, dtype="float32"):
    return jax.ShapeDtypeStruct(shape, dtype)


def layer(x, p):
    """One region, with a broadcast parameter and a sum. Some of `uniform` lies beyond the clip."""
    return jnp.tanh(jaxops.pow(jaxops.clip(x, 0.75, 1.75), p) - 1).sum(-1)


def with_gradients(fn):
    """The results, and the gradients of every float argument under uneven cotangents."""

    def cotangent(y):
        if not jnp.issubdtype(y.dtype, jnp.inexact):
            return np.zeros(y.shape, jax.float0)
        return 0.5 + 1 / (1 + abs(y))

    def step(*args):
        results, pullback = jax.vjp(fn, *args)
        gradients = pullback(jax.tree.map(cotangent, results))
        return results, [g for g in jax.tree.leaves(gradients) if g.dtype != jax.float0]

    return step


def assert_close(actual, expected, tolerance=2e-5):
    """The structure and the types, weak ones and shardings too, must be equal."""
    assert jax.tree.map(jax.typeof, actual) == jax.tree.map(jax.typeof, expected)
    for ours, theirs in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        wide = [np.asarray(x).astype(np.complex128) for x in (ours, theirs)]
        np.testing.assert_allclose(*wide, rtol=tolerance, atol=tolerance)


# On a GPU, XLA would otherwise drop a cast to a narrow float and back.
casting_jit = functools.partial(jax.jit, compiler_options={"xla_allow_excess_precision": False})


@contextlib.contextmanager
def regions_made():
    """Grows with each region that `fuse` makes, starting from an empty cache."""
    made, running = [], SharedFusions.running

    def noting(*args):
        made.append(running(*args))
        return made[-1]

    with without_programs(), mock.patch.object(SharedFusions, "running", noting):
        yield made


def is_fused(traced):
    """Whether a GPU would launch a kernel that `fuse` has made."""
    equations = (inner for eqn in traced.jaxpr.eqns for inner in flat.nested(eqn))
    calls = [(eqn.params["fusion"], eqn) for eqn in equations if eqn.primitive in (*FUSED, *LOOP)]
    return any(not is_xlas(call, [x.aval for x in eqn.invars]) for call, eqn in calls)


def assert_same(fn, *args, under=with_gradients, tolerance=2e-5, jit=jit, fuses=True):
    """Unless something is fused, the two are the same program, and agree whatever `fuse` does."""
    with jax.default_matmul_precision("highest"):
        fused = jit(under(jaxops.fuse(fn)))
        assert is_fused(fused.trace(*args)) == fuses
        assert_close(fused(*args), jit(under(fn))(*args), tolerance)


@contextlib.contextmanager
def enabled(flag):
    if flag not in jax.config.values:
        pytest.skip(f"this JAX has no {flag}")
    before = jax.config.values[flag]
    jax.config.update(flag, True)
    jax.clear_caches()
    try:
        yield
    finally:
        jax.config.update(flag, before)
        jax.clear_caches()


def forward_only(fn):
    return fn


def regions(fn, *args, **kwargs):
    """The operations of each forward kernel of `fuse(fn)`, all of which must be regions."""
    launches = jaxops.explain(jaxops.fuse(fn), *args, **kwargs).forward
    assert {launch.name for launch in launches} <= {"jaxops_fused"}
    return [" ".join(launch.operations) for launch in launches]

"""Compares a program that decorates with `fuse` with the same program undecorated."""

import functools

import jax
import jax.numpy as jnp
import pytest

import jaxops
from tests.fusion.checks import assert_close, regions_made

slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def unchanged(fn):
    return fn


def activation(x):
    return jaxops.clip(x, 0.1, 2.0) ** 1.5


def assert_alike(program, fuses=True):
    """`program` takes the decorator."""

    def numbers(x):
        is_key = jnp.issubdtype(jnp.result_type(x), jax.dtypes.prng_key)
        return jax.random.key_data(x) if is_key else x

    with jax.default_matmul_precision("highest"):
        with regions_made() as regions:
            actual = jax.tree.map(numbers, program(jaxops.fuse))
        expected = jax.tree.map(numbers, program(unchanged))
    assert any(call.implementation != "xla" for call in regions) == fuses
    assert_close(actual, expected, 1e-4)

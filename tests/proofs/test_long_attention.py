"""Attention past 16 and 32 bits, against float64 on a few of its rows."""

import jax
import numpy as np
import pytest
from jax import lax
from jax.nn import dot_product_attention

import jaxops
from tests.attention.checks import assert_fuses, step

pytestmark = pytest.mark.proof


def drawn(*shape):
    return list(jax.random.normal(jax.random.key(0), (4, *shape), "bfloat16"))


def assert_row(arrays, results, place, is_seen):
    """Of the last head: the result and the query's gradient."""
    sequence, query = place
    q, k, v, g = (np.float64(x[sequence, :, -1]) for x in arrays)
    scores = np.where(is_seen, k @ q[query] / q.shape[-1] ** 0.5, -np.inf)
    weights = np.exp(scores - scores.max())
    weights /= weights.sum()
    result = weights @ v
    gradient = weights * ((v - result) @ g[query]) @ k / q.shape[-1] ** 0.5
    for actual, expected in zip(results, (result, gradient), strict=False):
        error = np.float64(actual[sequence, query, -1]) - expected
        assert np.linalg.norm(error) < 2**-7 * np.linalg.norm(expected)


def run(fn, arrays, *others):
    assert_fuses(fn, *arrays[:3], *others)
    arguments = (*arrays[:3], *others), arrays[3:]
    compiled = jax.jit(step(jaxops.fuse(fn))).lower(*arguments).compile()
    results = compiled(*arguments)
    # Each query's weights add up to 1, so the values' gradients add up to the cotangents.
    dv, g = (np.float64(x[-1].astype("float32").sum(0)) for x in (results[3], arrays[3]))
    assert np.linalg.norm(dv - g) < 2**-7 * np.linalg.norm(g)
    return results, compiled.memory_analysis()


def test_a_causal_step_of_131072_tokens_runs_in_under_4_gib():
    arrays = drawn(1, 2**17, 8, 128)
    results, memory = run(lambda *xs: dot_product_attention(*xs, is_causal=True), arrays)
    assert (
        memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes
        < 2**32
    )
    for query in 70, 2**17 - 1:
        assert_row(arrays, results, (0, query), np.arange(2**17) <= query)


def test_the_grid_does_not_limit_the_sequences():
    arrays = drawn(70_001, 64, 2, 32)
    results, _ = run(dot_product_attention, arrays)
    assert_row(arrays, results, (70_000, 63), True)


def test_a_stored_mask_may_have_over_2_to_the_32_elements():
    length = 66_001

    @jax.jit
    def stripes():
        rows, columns = (lax.broadcasted_iota("int32", (length, length), axis) for axis in (0, 1))
        return (rows + columns // 50) % 7 < 2

    arrays = drawn(1, length, 1, 64)
    results, _ = run(
        lambda q, k, v, mask: dot_product_attention(q, k, v, mask=mask), arrays, stripes()
    )
    assert_row(arrays, results, (0, length - 1), (length - 1 + np.arange(length) // 50) % 7 < 2)

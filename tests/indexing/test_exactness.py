"""What the manual promises of a scatter's numbers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.ops import segment_max, segment_min, segment_sum

import jaxops
from tests.fusion.checks import is_fused, jit

pytestmark = pytest.mark.emulated


def run(function, *args):
    fused = jit(function)
    assert is_fused(fused.trace(*args))
    return fused(*args)


def assert_same_bits(actual, expected):
    assert actual.dtype == expected.dtype
    np.testing.assert_array_equal(
        *(np.asarray(x).view(f"u{x.itemsize}") for x in (actual, expected))
    )


def skewed(count, rows):
    return (rows ** np.random.default_rng(0).random(count)).astype("int32") - 1


def whole_numbers(*shape, dtype):
    """Float32 adds them exactly, in any order."""
    return np.random.default_rng(1).integers(-3, 9, shape).astype(jnp.dtype(dtype))


def summed(terms, index, rows):
    totals = np.zeros((rows, *terms.shape[1:]))
    np.add.at(totals, index, np.float64(terms))
    return totals


@pytest.mark.usefixtures("every_index")
@pytest.mark.parametrize(
    ("count", "width", "dtype"),
    [
        (40_000, 4, "bfloat16"),
        *(
            pytest.param(*each, marks=pytest.mark.slow)
            for each in [
                *((count, 8, "bfloat16") for count in (2, 64, 65, 96, 97, 1024, 1025)),
                *((3000, width, "float16") for width in (1, 3, 130)),
            ]
        ),
    ],
)
def test_a_sum_of_16_bits_is_rounded_once(count, width, dtype):
    terms, index = whole_numbers(count, width, dtype=dtype), skewed(count, 500)
    actual = run(jaxops.fuse(lambda x, i: segment_sum(x, i, 500)), terms, index)
    assert_same_bits(actual, summed(terms, index, 500).astype(terms.dtype))


@pytest.mark.parametrize("dtype", ["bfloat16", pytest.param("float16", marks=pytest.mark.slow)])
def test_the_gradient_of_a_common_word_is_rounded_once(dtype):
    """At a real size, with the cost model's own decision. A float16 sum overflows as XLA's does."""
    table, tokens = jnp.zeros((300, 128)), skewed(2**14, 300)
    g = whole_numbers(len(tokens), 128, dtype=dtype) * jnp.dtype(dtype).type(16)
    embed = jaxops.fuse(lambda table: jnp.take(table.astype(dtype), tokens, 0))
    (actual,) = run(lambda table, g: jax.vjp(embed, table)[1](g), table, g)
    with np.errstate(over="ignore"):
        assert_same_bits(actual, summed(g, tokens, 300).astype(g.dtype).astype("float32"))


@pytest.mark.usefixtures("every_index")
def test_zeros_keep_their_signs_and_what_is_dropped_spoils_nothing():
    base = np.float32([[-0.0], [-0.0], [0.0], [np.inf], [1]])
    terms, index = np.float32([[-0.0], [-0.0], [-np.inf], [np.nan]]), np.int32([1, 2, 3, 5])
    actual = run(jaxops.fuse(lambda x, u, i: x.at[i].add(u)), base, terms, index)
    assert_same_bits(actual[np.r_[:3, 4]], base[np.r_[:3, 4]])
    assert np.isnan(actual[3])


@pytest.mark.slow
@pytest.mark.usefixtures("every_index")
def test_a_maximum_has_nan_and_an_empty_segment_the_lowest_value():
    terms, index = np.float32(np.r_[1, np.nan, -5, np.zeros(97)]), np.r_[0, 0, 1, [3] * 97]
    actual = run(jaxops.fuse(lambda u, i: segment_max(u, i, 4)), terms, index)
    np.testing.assert_array_equal(actual, [np.nan, -5, -np.inf, 0])


@pytest.mark.slow
def test_a_tie_shares_its_gradient_beside_a_kernel():
    terms, index = whole_numbers(2**14, 128, dtype="float32"), skewed(2**14, 300)

    def step(function):
        return jax.value_and_grad(lambda u: jnp.tanh(function(u) / 8).sum())

    def least(u):
        return segment_min(u, index, 300)

    actual, expected = run(step(jaxops.fuse(least)), terms), jit(step(least))(terms)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-5), actual, expected)


@pytest.mark.slow
@pytest.mark.parametrize("function", [jax.nn.leaky_relu, jnp.exp, lambda x: x * 1.7 + 0.3])
def test_each_minimum_equals_one_of_its_terms(function):
    """Though XLA works out the terms that it compares, and a kernel rounds in its own way."""

    def is_reached(x, senders, receivers):
        terms = function(x[senders])
        is_least = terms == segment_min(terms, receivers, 64)[receivers]
        return segment_sum(is_least.astype("int32"), receivers, 64) > 0

    x = np.random.default_rng(0).normal(size=(2**14, 128)).astype("float32")
    places = np.arange(2**14, dtype="int32")
    assert jit(jaxops.fuse(is_reached))(x, places[::-1], places % 64).all()


@pytest.mark.slow
@pytest.mark.parametrize("function", [lambda x, y: x * 1.7, jnp.add])
@pytest.mark.parametrize("gradient", [False, True])
@pytest.mark.parametrize("width", [8, 128])
def test_and_so_it_does_after_arithmetic_that_xla_could_merge(function, gradient, width):
    def least(x, y, index):
        terms = function(x, y)
        totals = segment_min(terms, index, 64)
        return totals if gradient else terms == totals[index]

    def reached(x, y, index):
        result, pullback = jax.vjp(lambda x: jaxops.fuse(least)(x, y, index), x * 0.3)
        return (pullback(jnp.ones_like(result))[0] != 0 if gradient else result).sum(), result

    x, y = np.random.default_rng(0).normal(size=(2, 2**21 // width, width)).astype("float32")
    arguments = x, y, np.arange(len(x)) % 64
    total, _ = run(reached, *arguments) if width == 8 else jit(reached)(*arguments)
    assert total == 64 * width


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_sum_repeats_bit_for_bit(dtype):
    terms = jax.random.normal(jax.random.key(0), (2**18, 128), dtype)
    function, index = jaxops.fuse(lambda x, i: segment_sum(x, i, 5000)), skewed(2**18, 5000)
    first = run(function, terms, index)
    for _ in range(5):
        assert_same_bits(jax.jit(function)(terms, index), first)


@pytest.mark.usefixtures("every_index")
@pytest.mark.parametrize(
    "rows",
    [
        pytest.param(2**10, marks=pytest.mark.slow),
        *(pytest.param(2**n + 8, marks=pytest.mark.proof) for n in (21, 22)),
    ],
)
def test_both_ends_of_a_table(rows):
    """The larger ones have more than 2**31 and 2**32 elements."""
    ends = np.int32([0, rows // 2 + 1, rows - 1])

    @jaxops.fuse
    def mirrored(table, index):
        return jnp.ones_like(table).at[index[::-1]].add(table[index])

    values = np.float32([[1], [2], [3]])
    table = jax.jit(
        lambda: jnp.zeros((rows, 1024), "bfloat16").at[ends].set(values.astype("bfloat16"))
    )()
    actual = run(mirrored, table, ends.repeat(64))
    np.testing.assert_array_equal(actual[ends], np.broadcast_to(1 + 64 * values[::-1], (3, 1024)))
    assert jax.jit(lambda x: (x != 1).any(1).sum())(actual) == 3

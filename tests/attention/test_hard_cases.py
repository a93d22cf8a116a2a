"""What flash kernels have got wrong. The spelling decides what is right."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.nn import dot_product_attention, softmax

import jaxops
from tests.attention.checks import (
    assert_accurate,
    cotangents_for,
    fused_step,
    jit,
    kernels_of,
    normal,
    qkv,
    step,
)
from tests.attention.spellings import SPELLINGS, lag, mixed, plain, scores

pytestmark = [pytest.mark.emulated, pytest.mark.slow, pytest.mark.usefixtures("way")]

LOWEST = float(np.finfo("float32").min)
REAL = np.arange(200) < 70  # A whole tile of queries is padding, and a part of another.
PADDED = REAL[:, None] & REAL


def filled(fill, mask=PADDED):
    return lambda q, k, v: mixed(softmax(jnp.where(mask, scores(q, k), fill)), v)


def long(**sizes):
    return qkv(**{"queries": 200, "heads": 1} | sizes)


def test_a_row_with_no_key_is_nan_with_a_fill_of_minus_infinity():
    result, *_ = assert_accurate(filled(-np.inf), *long(), may_be_finite=True)
    np.testing.assert_array_equal(np.isnan(result).all((0, 2, 3)), ~REAL)


def test_a_row_with_no_key_is_zero_with_where():
    def attention(q, k, v):
        return mixed(softmax(scores(q, k), where=PADDED), v)

    result, *_ = assert_accurate(attention, *long(), may_be_finite=True)
    assert not result[:, ~REAL].any()


@pytest.mark.parametrize("fill", [-1e4, -1e9, LOWEST])
def test_a_row_with_no_key_is_the_mean_of_all_values_with_a_finite_fill(fill):
    q, k, v = long()
    assert "mask" in kernels_of(jaxops.fuse(filled(fill)), q, k, v)
    result, _, _, dv = assert_accurate(filled(fill), q, k, v)
    np.testing.assert_allclose(np.float32(result[0, -1]), np.float32(v[0]).mean(0), atol=2e-3)
    assert dv[0, -1].all()


def test_an_added_fill_passes_the_gradient_of_a_row_with_no_key():
    def attention(q, k, v):
        return mixed(softmax(scores(q, k) + jnp.where(PADDED, 0, LOWEST)), v)

    _, dq, _, _ = assert_accurate(attention, *long())
    assert dq[0, -1].all()


def test_a_starved_row_has_its_share_of_a_bias_gradient():
    def attention(q, k, v, bias):
        return mixed(softmax(scores(q, k) + bias + jnp.where(PADDED, 0, LOWEST)), v)

    *_, gradient = assert_accurate(attention, *long(batch=2), normal(200, 200, dtype="float32"))
    assert gradient[-1].all()


@pytest.mark.parametrize("fill", [-np.inf, LOWEST])
def test_the_first_tiles_may_be_wholly_masked(fill):
    assert_accurate(filled(fill, np.arange(200) >= 150), *long())


@pytest.mark.parametrize("fill", [-1e4, -1e30])
def test_rows_far_below_zero_are_as_if_shifted(fill):
    """The first fill is above them, so it takes all the weight."""

    def attention(q, k, v):
        return mixed(softmax(jnp.where(lag(q, k) >= 0, scores(q, k) - 70_000, fill)), v)

    assert_accurate(attention, *long())


@pytest.mark.parametrize("width", [16, 24])
def test_equal_scores_of_1e11_have_equal_weights(width):
    q, _, v = long(width=width)
    q = jnp.full_like(q, 163840)
    result, dv = (fused_step(plain, q, q, v)[i] for i in (0, 3))
    np.testing.assert_allclose(np.float32(result[0, 0]), np.float32(v[0]).mean(0), atol=2e-3)
    (g,) = cotangents_for(plain, (q, q, v))
    np.testing.assert_allclose(np.float32(dv[0, 0]), np.float32(g[0]).mean(0), atol=2e-3)


@pytest.mark.parametrize("fill", [-1e4, -1e9])
def test_a_huge_score_outweighs_a_mask_that_is_only_added(fill):
    def attention(q, k, v):
        return mixed(softmax(scores(q, k) + jnp.where(REAL, 0, fill)), v)

    q, k, v = long()
    result, *_ = fused_step(attention, jnp.abs(q), k.at[:, -1].set(-2 * fill), v)
    np.testing.assert_array_equal(result[0, 0], v[0, -1])


MASKS = {
    "chosen": lambda s: softmax(jnp.where(REAL, s, -1e4)),
    "added": lambda s: softmax(s + jnp.where(REAL, 0, -np.inf)),
    "added, and finite": lambda s: softmax(s + (1.0 - jnp.asarray(REAL)) * -1e9),
    "added, as an array": lambda s: softmax(s + np.where(REAL, 0, LOWEST).astype("float32")),
    "with no softmax": lambda s: jnp.tanh(s) * REAL,
}


@pytest.mark.parametrize("mask", MASKS)
def test_masked_tiles_are_not_read(mask):
    """JAX would multiply this NaN by a weight of 0."""
    q, k, v = long(heads=2)

    def attention(q, k, v):
        return mixed(MASKS[mask](scores(q, k)), v)

    expected = assert_accurate(attention, q, k, v)
    for actual, clean in zip(
        fused_step(attention, q, k, v.at[:, 128:].set(np.nan)), expected, strict=True
    ):
        np.testing.assert_array_equal(actual, clean)


def test_a_mask_before_a_cap_is_only_a_low_score():
    def attention(q, k, v):
        return mixed(softmax(2 * jnp.tanh(jnp.where(lag(q, k) >= 0, scores(q, k), -1e30))), v)

    assert "mask" not in kernels_of(jaxops.fuse(attention), *long())
    assert_accurate(attention, *long())


@pytest.mark.parametrize(("queries", "keys", "width"), [(2, 131, 8), (65, 3, 40), (129, 63, 72)])
def test_padding_to_the_tile_has_no_weight_and_gives_no_gradient(queries, keys, width):
    def attention(q, k, v):
        return mixed(softmax(scores(q, k) - 30), v)

    assert_accurate(attention, *qkv(2, queries, keys, width=width))


def test_nan_in_a_masked_key_stays_out_of_the_result():
    q, k, v = long()
    result, *_ = assert_accurate(
        filled(-1e30, REAL), q, k.at[:, 75].set(np.nan), v, may_be_finite=True
    )
    assert np.isfinite(result).all()


@pytest.mark.parametrize("spoilt", range(3))
def test_nan_stays_in_its_own_sequence(spoilt):
    arrays = qkv(batch=2, queries=70)
    arrays[spoilt] = arrays[spoilt].at[1, 0].set(np.nan)
    assert all(np.isfinite(x[0]).all() for x in assert_accurate(plain, *arrays))


@pytest.mark.parametrize("offset", [-3, 0, 63, 64, 130])
def test_the_diagonal_is_where_a_traced_offset_puts_it(offset):
    def attention(q, k, v, offset):
        apart = lag(q, k) + offset
        return mixed(softmax(jnp.where((apart >= 0) & (apart <= 64), scores(q, k), -1e30)), v)

    assert_accurate(attention, *long(queries=70, keys=200), jnp.int32(offset))


def test_unequal_lengths_keep_the_diagonal_at_the_corner():
    assert_accurate(lambda *xs: dot_product_attention(*xs, is_causal=True), *long(keys=90))


def test_queries_that_are_mapped_alone_add_to_the_same_keys():
    def attention(q, k, v):
        return jax.vmap(lambda q: plain(q[None], k, v))(q)

    (q, *_), (_, k, v) = qkv(batch=3), qkv()
    assert_accurate(attention, q, k, v)


def test_dropped_weights_count_in_the_denominator():
    dropout, arguments = SPELLINGS["dropout"]
    q, k, v = arguments()
    result, *_ = assert_accurate(dropout, 0 * q, k, jnp.ones_like(v))
    kept = jax.random.bernoulli(jax.random.key(1), 0.7, (1, 2, 80, 80)).mean(-1)
    np.testing.assert_allclose(np.float32(result[..., 0]), kept.mT / 0.7, rtol=2**-7)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_values_with_a_large_mean_neither_overflow_nor_cancel(dtype):
    q, k, v = qkv(queries=64, keys=1024, heads=1, dtype=dtype)
    assert_accurate(plain, q / 8, k, v + 100)


@pytest.mark.parametrize(
    ("fn", "shared", "factor"), [(dot_product_attention, 30, 2), (plain, 4, 4), (plain, 100, 12)]
)
def test_keys_that_share_a_large_component_cost_what_the_manual_says(fn, shared, factor):
    """XLA multiplies the gradient of float32 scores as TF32, unless an algorithm is named."""
    q, k, v = long()
    assert_accurate(fn, q, k + shared, v, factor=factor)


@pytest.mark.parametrize("name", ["learned_bias", "one_key_head"])
def test_a_step_repeats_bit_for_bit(name):
    fn, arguments = SPELLINGS[name]
    args = arguments()
    run, given = jit(step(jaxops.fuse(fn))), cotangents_for(fn, args)
    assert "keys" in kernels_of(jaxops.fuse(fn), *args)
    for first, second in zip(run(args, given), run(args, given), strict=True):
        np.testing.assert_array_equal(first, second)


def test_a_row_with_no_key_leaves_a_temperatures_gradient_finite():
    def attention(q, k, v, temperature):
        return mixed(softmax(jnp.where(PADDED, scores(q, k) * temperature, -np.inf)), v)

    *_, gradient = assert_accurate(attention, *long(), jnp.float32(0.7), may_be_finite=True)
    assert np.isfinite(gradient)


def test_a_straight_through_mask_has_gradients_where_its_weights_are_zero():
    @jax.custom_jvp
    def masked(s, mask):
        return jnp.where(mask, s, 0)

    masked.defjvp(lambda primals, tangents: (masked(*primals), tangents[0]))

    def attention(q, k, v):
        return mixed(masked(s := scores(q, k), jnp.broadcast_to(REAL, s.shape)), v)

    _, _, dk, _ = fused_step(attention, *long())
    assert dk[0, -1].all()

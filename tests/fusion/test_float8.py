"""float8 as a type that kernels load, store and cast. ml_dtypes, through NumPy, is the oracle."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests import hlo
from tests.fusion.checks import (
    abstract,
    assert_same,
    forward_only,
    regions,
    uniform,
    with_gradients,
)

TYPES = np.dtype(jnp.float8_e4m3fn), np.dtype(jnp.float8_e5m2)
each_type = pytest.mark.parametrize("narrow", TYPES, ids=str)
on_both_paths = pytest.mark.parametrize(
    "path", ["xla", pytest.param("kernel", marks=pytest.mark.emulated)]
)

pytestmark = pytest.mark.usefixtures("every_region")


def assert_same_numbers(actual, expected):
    assert actual.dtype == expected.dtype
    actual, expected = np.float32(actual), np.float32(expected)
    np.testing.assert_array_equal(actual, expected)
    np.testing.assert_array_equal(
        np.signbit(actual[actual == 0]), np.signbit(expected[actual == 0])
    )


def every_16_bit(dtype):
    return np.arange(2**16, dtype="uint16").view(jnp.dtype(dtype))


def around_every_tie():
    """Each tie is a bfloat16."""
    bits = np.arange(2**16, dtype="uint32")[:, None] << 16
    return (bits + np.uint32([0, 1, 0xFFFF])).ravel()[:-1].view("float32")


@on_both_paths
@each_type
@pytest.mark.parametrize("wide", ["float32", "bfloat16", "float16"])
def test_a_cast_rounds_and_overflows_as_jaxs_does(wide, narrow, path):
    x = around_every_tie() if wide == "float32" else every_16_bit(wide)

    def casts(x):
        return (y := x.astype(narrow)), y.astype("float32")

    assert len(regions(casts, x)) == 1
    stored, widened = jaxops.fuse(casts)(x)
    with np.errstate(invalid="ignore"):
        expected = x.astype("float32").astype(narrow)
    assert_same_numbers(stored, expected)
    assert_same_numbers(widened, expected.astype("float32"))


@on_both_paths
@each_type
def test_every_value_is_loaded_exactly(narrow, path):
    x = np.arange(256, dtype="uint8").view(narrow)
    assert regions(lambda x: -x.astype("float32"), x) == ["neg"]
    assert_same_numbers(jaxops.fuse(lambda x: -x.astype("float32"))(x), -x.astype("float32"))


def quantised(x, narrow, block=None):
    blocks = x.astype("float32").reshape(len(x), -1, block or x.shape[-1])
    scale = abs(blocks).max(-1, keepdims=True) / float(jnp.finfo(narrow).max)
    return (blocks / scale).astype(narrow).reshape(x.shape), scale


@pytest.mark.emulated
@each_type
@pytest.mark.parametrize(("width", "block"), [(131, None), (256, 32)])
def test_the_scale_comes_from_the_same_kernel(width, block, narrow):
    x = uniform(9, width, low=-3, dtype="bfloat16")
    fused = jaxops.fuse(lambda x: quantised(x, narrow, block))
    assert hlo.kernels(fused, x) == ["jaxops_fused"]
    values, scale = map(np.asarray, fused(x))
    blocks = np.float32(x).reshape(*scale.shape[:2], -1)
    largest = abs(blocks).max(-1, keepdims=True)
    np.testing.assert_allclose(scale * float(jnp.finfo(narrow).max), largest, 2e-7)
    assert_same_numbers(values, (blocks / scale).astype(narrow).reshape(x.shape))


@pytest.mark.emulated
@each_type
def test_cotangents_are_rounded_to_float8_too(narrow):
    def layer(x, scale):
        return (x.astype("float32") * scale).astype(narrow)

    def gradients(function):
        return lambda x, scale, g: jax.vjp(function, x, scale)[1](g)

    x, g = (uniform(4, 64, dtype=narrow, seed=seed) for seed in (0, 1))
    args = x, jnp.arange(64.0) / 16, g
    assert hlo.kernels(gradients(jaxops.fuse(layer)), *args) == ["jaxops_fused_backward"]
    assert_same(layer, *args, under=gradients)


@pytest.mark.emulated
@pytest.mark.usefixtures("every_region")
@each_type
def test_alternate_elements_are_moved_in_pairs(narrow):
    def swapped(x):
        even, odd = (x[:, k::2].astype("float32") for k in (0, 1))
        return jnp.stack([(2 * odd).astype(narrow), (-even).astype(narrow)], -1)

    x = uniform(4, 64, dtype=narrow)
    assert "of_pair<f8" in hlo.lower(jaxops.fuse(swapped), x).as_text()
    assert_same(swapped, x, under=forward_only, tolerance=0)


@pytest.mark.emulated
@each_type
def test_a_widened_value_is_a_float_to_a_power(narrow):
    x = uniform(64, dtype=narrow)
    assert_same(lambda x: (y := x.astype("float32")) ** y, x, under=forward_only)


@pytest.mark.parametrize(
    ("function", "dtype"),
    [(lambda x: x * x, TYPES[0]), (jnp.max, TYPES[1]), (lambda x: x.astype(TYPES[0]), "int32")],
    ids=["arithmetic", "a reduction", "an integer"],
)
def test_anything_else_in_float8_stays_with_xla(function, dtype):
    assert hlo.kernels(with_gradients(jaxops.fuse(function)), abstract(8, 8, dtype=dtype)) == []

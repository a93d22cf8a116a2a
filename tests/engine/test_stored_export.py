"""A module exported by any earlier release still runs."""

import gzip
import re

import jax
import numpy as np
import pytest

from jaxops.cuda.record import FORMAT_VERSION
from tests.engine.stored_export import FOLDER

VERSIONS = range(1, FORMAT_VERSION + 1)


def load(version, platform):
    stored = gzip.decompress((FOLDER / f"format{version}-{platform}.gz").read_bytes())
    return jax.export.deserialize(bytearray(stored))


@pytest.mark.emulated
def test_a_stored_export_of_format_1_runs():
    exported = load(1, jax.export.default_export_platform())
    rng = np.random.default_rng(0)
    x, low, g = (rng.integers(-8, 8, a.shape).astype(a.dtype) for a in exported.in_avals)

    result, dx, dlow = exported.call(x, low, g)
    np.testing.assert_array_equal(result, np.minimum(np.maximum(x, low), 5))
    np.testing.assert_array_equal(dx, g * ((low < x) & (x < 5)))
    np.testing.assert_array_equal(dlow, (g * ((x <= low) & (low < 5))).sum(0))


@pytest.mark.emulated
def test_a_stored_export_of_format_2_runs():
    exported = load(2, jax.export.default_export_platform())
    rng = np.random.default_rng(0)
    arrays = [rng.normal(size=a.shape).astype(a.dtype) for a in exported.in_avals]

    q, k, v, g = (np.float64(x[0]).swapaxes(0, 1) for x in arrays)
    scale = q.shape[-1] ** -0.5
    p = np.exp(q @ k.mT * scale) * np.tri(q.shape[1])
    p /= p.sum(-1, keepdims=True)
    ds = p * (g @ v.mT - (g * (p @ v)).sum(-1, keepdims=True)) * scale
    for actual, expected in zip(
        exported.call(*arrays), (p @ v, ds @ k, ds.mT @ q, p.mT @ g), strict=True
    ):
        error = np.float64(actual[0]).swapaxes(0, 1) - expected
        assert np.linalg.norm(error) < 2**-8 * np.linalg.norm(expected)


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
def test_the_first_has_a_mask_and_a_second_launch(platform):
    text = load(1, platform).mlir_module()
    assert text.count("version = 1 : i64") == 2
    assert "xui2>" in text
    assert re.search(r"stages = \w+[<\[i64:]* ?\d+, \d+, [1-9]", text)


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
@pytest.mark.parametrize("version", VERSIONS)
def test_every_format_has_a_stored_export_with_no_paths(version, platform):
    text = load(version, platform).mlir_module()
    assert f"version = {version} : i64" in text
    assert not re.search(r'\.py"|"/', text)

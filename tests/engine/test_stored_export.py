"""A module exported by any earlier release still runs."""

import gzip
import re

import jax
import numpy as np
import pytest

from jaxops.cuda.call import FORMAT_VERSION
from tests.engine.stored_export import FOLDER

VERSIONS = range(1, FORMAT_VERSION + 1)


def load(version, platform):
    stored = gzip.decompress((FOLDER / f"format{version}-{platform}.gz").read_bytes())
    return jax.export.deserialize(bytearray(stored))


@pytest.mark.emulated
@pytest.mark.parametrize("version", VERSIONS)
def test_a_stored_export_runs(version):
    exported = load(version, jax.export.default_export_platform())
    rng = np.random.default_rng(0)
    x, low, g = (rng.integers(-8, 8, a.shape).astype(a.dtype) for a in exported.in_avals)

    result, dx, dlow = exported.call(x, low, g)
    np.testing.assert_array_equal(result, np.minimum(np.maximum(x, low), 5))
    np.testing.assert_array_equal(dx, g * ((low < x) & (x < 5)))
    np.testing.assert_array_equal(dlow, (g * ((x <= low) & (low < 5))).sum(0))


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
@pytest.mark.parametrize("version", VERSIONS)
def test_a_stored_export_has_a_mask_a_second_launch_and_no_paths(version, platform):
    text = load(version, platform).mlir_module()
    assert text.count(f"version = {version} : i64") == 2
    assert "xui2>" in text
    assert re.search(r"stages = \w+[<\[i64:]* ?\d+, \d+, [1-9]", text)
    assert not re.search(r'\.py"|"/', text)

"""Each spelling gives JAX's results and gradients, from kernels."""

import jax
import numpy as np
import pytest

import jaxops
from tests.fusion.checks import assert_same, forward_only
from tests.indexing.spellings import DISTRIBUTIONS, EXTREMES, SPELLINGS

pytestmark = [pytest.mark.emulated, pytest.mark.usefixtures("every_index")]

EVERYDAY = "take", "an addition", "segment_max", "messages"


def assert_all_in_kernels(name, arguments):
    """But for the derivative of a maximum, which no kernel holds."""
    report = jaxops.explain(jaxops.fuse(SPELLINGS[name].function), *arguments)
    held = {each for launch in report.forward for each in launch.operations}
    assert any(each.startswith(("gather", "scatter")) for each in held)
    assert name in EXTREMES or not report.left_to_xla


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.slow] * (x not in EVERYDAY)) for x in SPELLINGS]
)
def test_a_spelling(name):
    arguments = SPELLINGS[name].drawn()
    assert_same(SPELLINGS[name].function, *arguments)
    assert_all_in_kernels(name, arguments)


@pytest.mark.slow
@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
@pytest.mark.parametrize(
    "name", ["x[i]", "a few rows of many", "a clamped addition", "a maximum", "messages"]
)
def test_any_indices(name, distribution):
    assert_same(SPELLINGS[name].function, *SPELLINGS[name].drawn(distribution=distribution))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["int8", "uint16", "int32", "int64", "float64"])
@pytest.mark.parametrize("name", ["take", "segment_sum", "a maximum", "segments of each example"])
def test_whole_numbers_are_exact(name, dtype):
    function = SPELLINGS[name].function
    with jax.enable_x64(True):
        arguments = [
            x if x.dtype == "int32" else (40 * x).astype("int32").astype(dtype)
            for x in SPELLINGS[name].drawn()
        ]
        assert_same(function, *arguments, under=forward_only, tolerance=0)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint32", "int64", "uint64"])
@pytest.mark.parametrize("name", ["x[i]", "take", "segment_sum", "a clamped addition"])
def test_any_type_of_index(name, dtype):
    with jax.enable_x64(True):
        arguments = [
            np.asarray(x).astype(dtype) if x.dtype == "int32" else x
            for x in SPELLINGS[name].drawn()
        ]
        assert_same(SPELLINGS[name].function, *arguments)

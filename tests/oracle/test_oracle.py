"""The oracle's own arithmetic, so that it cannot pass everything."""

import numpy as np
import pytest

from tests import oracle

FLOAT32 = np.dtype("float32")


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_rounding_agrees_with_numpys_casts(dtype):
    # The top 20 bits of a float32 reach every number of both types, and every tie between two.
    values = (np.arange(2**20, dtype="uint32") << 12).view("float32")
    with np.errstate(all="ignore"):
        expected = values.astype(dtype).astype("float64")
    np.testing.assert_array_equal(oracle.round_to(values, np.dtype(dtype)), expected)


@pytest.mark.parametrize(
    ("actual", "exact", "distance"),
    [
        (1 + 2.0**-23, 1, 1),
        (1, 1 - 2.0**-25, 0.5),
        (0, 2.0**-148, 2),
        (np.inf, float(np.finfo("float32").max), 1),
        (np.inf, 1e300, 0),
        (np.nan, np.nan, 0),
        (np.nan, 1, np.inf),
        (1, np.nan, np.inf),
    ],
)
def test_ulp_distance(actual, exact, distance):
    assert oracle.ulp_distance(actual, exact, FLOAT32) == distance


def test_a_sum_of_whole_numbers_is_allowed_no_error():
    x, y = np.ones(10**5, FLOAT32), np.float32(0)
    low, high = oracle.gradient_range(oracle.add(x, y, dtype=FLOAT32), 1, 3 * x, y)
    assert low == high == 3 * 10**5


def test_a_derivative_of_pow_is_allowed_8_ulp():
    x = np.float32(1.5)
    low, high = oracle.gradient_range(oracle.pow(x, 2, dtype=FLOAT32), 0, 1, x)
    assert (low, high) == (3 - 8 * 2.0**-22, 3 + 8 * 2.0**-22)

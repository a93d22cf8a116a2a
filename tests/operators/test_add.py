"""add: rounding, wrapping, and a gradient that is the cotangent itself."""

import numpy as np
import pytest

from tests.operators.harness import assert_identical
from tests.operators.samples import (
    FLOATS,
    INF,
    INTEGERS,
    NAN,
    array,
    emulating,
    grid,
    random_bits,
    special_values,
    uniform,
)


def joined(*parts):
    return [np.concatenate(operands) for operands in zip(*parts, strict=True)]


@pytest.mark.emulated
@pytest.mark.parametrize("dtype", FLOATS)
def test_floats_are_rounded_once(check, dtype):
    values = special_values(dtype)
    x, y = joined(
        grid(values, values),
        [random_bits(5000, dtype, seed) for seed in (1, 2)],
        [uniform(-4, 4, 5000, dtype, seed) for seed in (1, 2)],
    )
    check("add", x, y, cotangent=np.resize([3, 0, -INF, NAN, 0.1], x.size))


@pytest.mark.parametrize("dtype", emulating(INTEGERS, "int8", "uint16", "int32", "int64"))
def test_integers_wrap(check, dtype):
    values = special_values(dtype)
    check("add", *joined(grid(values, values), [random_bits(500, dtype, seed) for seed in (1, 2)]))


def test_a_non_finite_cotangent_reaches_only_its_own_sum(check):
    cotangent = [[1, INF, INF, NAN], [2, 1, -INF, 1]]
    _, (_, dy) = check("add", array(np.zeros((2, 4))), array(np.zeros(4)), cotangent=cotangent)
    assert_identical(dy, [3, INF, NAN, NAN])

"""Calls that other libraries have got wrong, with the right answers written out.

Each goes through the oracle as well, so these answers also vouch for the oracle.
"""

import numpy as np
import pytest

import jaxops
from tests.operators.harness import assert_identical, evaluate
from tests.operators.samples import INF, NAN, array, whole_numbers

pytestmark = pytest.mark.emulated


@pytest.mark.parametrize(
    ("operator", "operands", "right"),
    [
        pytest.param("clip", (array([0, 255], "uint8"), 0, 4550), [0, 255], id="bound too large"),
        pytest.param("clip", (array(0, "uint32"), -1, 1), 0, id="negative bound of unsigned"),
        pytest.param("clip", (array([0]), array([NAN]), None), [NAN], id="NaN bound"),
        pytest.param("clip", (NAN, 0, 1), NAN, id="NaN clipped"),
        pytest.param("clip", (array([-2, 0, 6], "int32"), 2, 1), [1, 1, 1], id="crossed bounds"),
        pytest.param("pow", array([[2], [64]], "int32"), [0], id="exponent of 64"),
        pytest.param("pow", array([[3], [-1]], "int32"), [0], id="negative exponent"),
        pytest.param("pow", (array(3, "int64"), 39), 4052555153018976267, id="above 2**53"),
        pytest.param("pow", (array(-1, "bfloat16"), array([257], "int32")), [-1], id="parity"),
    ],
)
def test_values(check, operator, operands, right):
    assert_identical(check(operator, *operands, wrt=())[0], right)


def test_clip_has_no_gradient_at_its_bounds(check):
    _, (dx,) = check("clip", array([-1, 0, 1]), -1, 1, cotangent=1)
    assert_identical(dx, [0, 1, 0])


def test_a_root_of_a_clipped_number_has_gradient_zero(implementation):
    def gamma(x):
        clipped = jaxops.clip(x, 0, 1, implementation=implementation)
        return jaxops.pow(clipped, 0.45, implementation=implementation)

    _, (dx,) = evaluate(gamma, [array(-1)], array(1), wrt=[0])
    assert_identical(dx, 0)


def test_a_three_way_tie_treats_its_inputs_alike(check):
    assert_identical(check("maximum", *array([2, 2, 2]), cotangent=3)[1], [1, 1, 1])


@pytest.mark.parametrize(
    ("x_shape", "y_shape", "axis"), [((2, 3, 4), (4, 1), 2), ((2, 3), (3, 1), 1)]
)
def test_axis_drops_trailing_ones(check, x_shape, y_shape, axis):
    value, _ = check("add", whole_numbers(x_shape), whole_numbers(y_shape), axis=axis, wrt=())
    assert value.shape == x_shape


def test_a_middle_dimension_is_summed(check):
    _, (dx, _) = check("add", whole_numbers((3, 1, 2)), whole_numbers((3, 4, 2)), cotangent=1)
    assert_identical(dx, np.full((3, 1, 2), 4))


def test_a_bfloat16_sum_does_not_stall_at_256(check):
    x, y = whole_numbers((32, 32, 32, 4), "bfloat16"), whole_numbers(4, "bfloat16")
    _, (_, dy) = check("add", x, y, cotangent=1)
    assert_identical(dy, [32768] * 4)


def test_pow_gradients_at_a_base_of_zero(check):
    _, (dx, dy) = check("pow", array([0, 0, 0]), array([0, 2, -1]), cotangent=1)
    assert_identical(dx[0], 0)
    assert_identical(dy, [0, 0, -INF])


def test_dx_keeps_the_parity_of_an_exponent_too_large_to_decrement(check):
    _, (dx, _) = check("pow", array([-1]), array([2**25]), cotangent=1)
    assert_identical(dx, [-(2**25)])


@pytest.mark.parametrize(
    ("start", "stop", "dtype", "right"),
    [
        (0, 41, "int32", range(42)),
        (-10, 0, "int32", [-10, -6, -3, 0]),
        (0.9, 4.9, "int32", [0, 1, 2, 4]),
        (0, 2**53 + 1, "int64", [0, 2**53 + 1]),
        (0, INF, "float32", [0, INF, INF]),
    ],
)
def test_linspace_points(check, start, stop, dtype, right):
    assert_identical(check("linspace", start, stop, num=len(right), dtype=dtype)[0], right)


def test_dense_float32_points_never_step_backwards(check):
    points, _ = check("linspace", 1000, 1001, num=100_001, dtype="float32")
    assert (np.diff(points) >= 0).all()


def test_more_float16_points_than_float16_can_count_are_finite(check):
    points, _ = check("linspace", 0, 1, num=70_000, dtype="float16")
    assert np.isfinite(points).all()

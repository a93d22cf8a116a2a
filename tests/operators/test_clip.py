"""clip: values, the three rules at the bounds, and bounds of every kind."""

import jax
import numpy as np
import pytest

import jaxops
from tests.operators.harness import Weak, assert_identical, evaluate
from tests.operators.samples import (
    FLOATS,
    INF,
    INTEGERS,
    NAN,
    array,
    emulated,
    emulating,
    grid,
    special_values,
)

RULES = ("zero", "pass", "split")


@pytest.mark.parametrize(
    ("dtype", "at_bounds"),
    [
        *(emulated("float32", rule) for rule in RULES),
        emulated("bfloat16", "zero"),
        ("bfloat16", "split"),
        ("float16", "zero"),
        ("float16", "pass"),
        ("float64", "zero"),
        ("float64", "split"),
    ],
)
def test_special_values_under_any_cotangent(check, dtype, at_bounds):
    values = special_values(dtype)
    cotangent, x, low, high = grid(array([3, -INF], dtype), values, values, values)
    check("clip", x, low, high, cotangent=cotangent, at_bounds=at_bounds)


@pytest.mark.parametrize("at_bounds", emulating(RULES, "zero"))
@pytest.mark.parametrize("side", ["min", "max"])
def test_special_values_with_one_bound(check, side, at_bounds):
    values = special_values("float32")
    cotangent, x, bound = grid(array([3, INF, NAN]), values, values)
    bounds = (bound, None) if side == "min" else (None, bound)
    check("clip", x, *bounds, cotangent=cotangent, at_bounds=at_bounds)


@pytest.mark.parametrize("dtype", emulating(INTEGERS, "int8", "uint64"))
def test_integers_keep_every_bit(check, dtype):
    check("clip", *grid(*[special_values(dtype)] * 3))


@pytest.mark.parametrize(
    ("at_bounds", "to_x", "to_min", "to_max"),
    [
        ("zero", [0, 0, 1, 0, 0], [1, 1, 0, 0, 0], [0, 0, 0, 1, 1]),
        ("pass", [0, 1, 1, 1, 0], [1, 0, 0, 0, 0], [0, 0, 0, 0, 1]),
        ("split", [0, 0.5, 1, 0.5, 0], [1, 0.5, 0, 0, 0], [0, 0, 0, 0.5, 1]),
    ],
)
def test_at_bounds_routes_the_cotangent(check, at_bounds, to_x, to_min, to_max):
    operands = array([-2, -1, 0, 1, 2]), array([-1] * 5), array([1] * 5)
    _, gradients = check("clip", *operands, cotangent=1, at_bounds=at_bounds)
    assert_identical(gradients, [to_x, to_min, to_max])


@pytest.mark.parametrize("at_bounds", emulating(RULES, "split"))
def test_python_bounds_mask_any_cotangent(check, at_bounds):
    cotangent, x = grid(array([3, INF, NAN]), special_values("float32"))
    check("clip", x, -1, 2.0, cotangent=cotangent, at_bounds=at_bounds)


@pytest.mark.parametrize("wrt", [(0,), (1,), (2,), (1, 2)])
def test_any_gradients_can_be_asked_for(check, wrt):
    check("clip", *grid(*[array([-1, 0, 1, NAN])] * 3), wrt=wrt)


@pytest.mark.parametrize(
    ("bounds", "gradient"),
    [((None, None), [1, 1]), ((0.0, None), [0, 1]), ((None, 0.0), [1, 0]), ((-INF, INF), [0, 0])],
)
def test_none_lets_infinity_keep_its_gradient_and_inf_does_not(check, bounds, gradient):
    _, (dx,) = check("clip", array([-INF, INF]), *bounds, cotangent=1)
    assert_identical(dx, gradient)


def test_nan_has_no_gradient_even_without_bounds(check):
    _, (dx,) = check("clip", array([NAN, 1]), cotangent=1)
    assert_identical(dx, [0, 1])


def test_bounds_can_be_named(implementation):
    x = array([-2, 0, 2])
    assert_identical(jaxops.clip(x, max=1, implementation=implementation), [-2, 0, 1])
    assert_identical(jaxops.clip(x, min=1, implementation=implementation), [1, 1, 2])


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "uint32", "int64", "uint64"])
def test_python_integer_bounds_saturate(implementation, dtype):
    x, info = special_values(dtype), np.iinfo(dtype)
    outcomes = {
        (info.min - 1, info.max + 1): x,
        (-(10**30), 10**30): x,
        (info.max + 1, info.max + 9): np.full_like(x, info.max),
        (info.min - 9, info.min - 1): np.full_like(x, info.min),
        (info.max - 1, info.max + 1): np.maximum(x, info.max - 1),
    }
    with jax.enable_x64(info.bits == 64):
        for bounds, outcome in outcomes.items():
            value = jaxops.clip(x, *bounds, implementation=implementation)
            assert value.dtype == dtype
            assert_identical(value, outcome)


@pytest.mark.parametrize(
    ("dtype", "low", "high", "x64"),
    [
        emulated("uint8", -1, 4550, False),
        ("int8", -129, 256, False),
        ("int16", 2**16, 2**17, False),
        ("uint16", -9, -1, False),
        ("uint32", -1, 2**31 - 1, False),
        ("int32", -(2**40), 2**32, True),
        ("uint32", -1, 2**32, True),
        ("uint64", -1, 2**63 - 1, True),
    ],
)
def test_weak_integer_tracers_saturate(check, dtype, low, high, x64):
    check("clip", special_values(dtype), Weak(low), Weak(high), x64=x64)


def test_a_python_integer_bound_may_exceed_every_integer_type(check):
    value, _ = check("clip", array([-1e30, 1, 1e30]), -(2**70), 2**80)
    assert_identical(value, [-(2.0**70), 1, 2.0**80])


def test_a_python_integer_x_does_not_saturate(implementation):
    with pytest.raises(OverflowError, match=r"^jaxops\.clip:.*300"):
        jaxops.clip(300, array([0], "uint8"), 5, implementation=implementation)


@pytest.mark.parametrize("dtype", FLOATS[:3])
def test_bounds_are_rounded_before_they_are_compared(check, dtype):
    # 0.1 is below float32's nearest number and above float16's, so either side would show.
    _, (dx,) = check("clip", array([-0.1, 0.1], dtype), -0.1, 0.1, cotangent=1, at_bounds="split")
    assert_identical(dx, [0.5, 0.5])


def test_a_clipped_element_stops_an_infinite_derivative(implementation):
    def root_of_clipped(x):
        return jax.numpy.sqrt(jaxops.clip(x, 0, 4, implementation=implementation))

    _, (dx,) = evaluate(root_of_clipped, [array([-1, 0, 1])], array([1, 1, 1]), wrt=[0])
    assert_identical(dx, [0, 0, 0.5])

"""pow: special cases, accuracy, exponents of every kind, and integers."""

import numpy as np
import pytest

import jaxops
from tests import oracle
from tests.operators.harness import Weak, assert_identical
from tests.operators.samples import (
    FLOATS,
    INF,
    INTEGERS,
    NAN,
    array,
    emulated,
    emulating,
    grid,
    random_bits,
    special_values,
    uniform,
)

SIZE = 4001


def exponents_reaching(x, low, high, dtype):
    """Exponents that put `abs(x)**y` between `2**low` and `2**high`."""
    with np.errstate(divide="ignore"):
        y = uniform(low, high, x.shape, "float64", seed=1) / np.log2(np.abs(x.astype("float64")))
    return array(y, dtype)


def positive_numbers(dtype):
    """Every binade is as likely as another, the subnormals among them."""
    info = oracle.limits(np.dtype(dtype))
    return array(2 ** uniform(info.minexp - info.nmant, info.maxexp - 0.01, SIZE, "float64"), dtype)


def numbers_near_1(dtype):
    distance = 2 ** uniform(-oracle.limits(np.dtype(dtype)).nmant, -1, SIZE, "float64")
    return array(1 + distance * np.resize([1, -1], SIZE), dtype)


@pytest.mark.emulated
@pytest.mark.parametrize("dtype", FLOATS)
class TestFloats:
    def test_special_values_follow_c99(self, check, dtype):
        check("pow", *grid(*[special_values(dtype)] * 2), cotangent=1)

    def test_only_masked_gradients_survive_a_non_finite_cotangent(self, check, dtype):
        values = array([-INF, -2, -1, -0.0, 0, 0.5, 1, 2, 3, INF, NAN], dtype)
        cotangent, x, y = grid(array([0, -INF, NAN], dtype), values, values)
        check("pow", x, y, cotangent=cotangent)

    def test_accuracy_on_ordinary_numbers(self, check, dtype):
        check("pow", uniform(0, 4, SIZE, dtype), uniform(-4, 4, SIZE, dtype, seed=1))

    def test_accuracy_across_the_range(self, check, dtype):
        x, info = positive_numbers(dtype), oracle.limits(np.dtype(dtype))
        check("pow", x, exponents_reaching(x, info.minexp, info.maxexp, dtype), cotangent=1)

    def test_accuracy_for_bases_near_1(self, check, dtype):
        x, info = numbers_near_1(dtype), oracle.limits(np.dtype(dtype))
        check("pow", x, exponents_reaching(x, info.minexp, info.maxexp, dtype), cotangent=1)

    def test_accuracy_where_the_power_overflows_or_underflows(self, check, dtype):
        x, info = positive_numbers(dtype), oracle.limits(np.dtype(dtype))
        over = exponents_reaching(x, info.maxexp - 1, 2 * info.maxexp, dtype)
        under = exponents_reaching(x, 2 * info.minexp, info.minexp + 1, dtype)
        check("pow", x, np.where(np.arange(SIZE) % 2, over, under), cotangent=1)

    def test_dy_is_accurate_where_a_small_logarithm_tames_an_overflowing_power(self, check, dtype):
        x, info = numbers_near_1(dtype), oracle.limits(np.dtype(dtype))
        y = exponents_reaching(x, info.maxexp - 1, info.maxexp + info.nmant, dtype)
        check("pow", x, y, cotangent=1)

    def test_negative_bases_take_their_sign_from_the_exponents_parity(self, check, dtype):
        last_odd = 2.0 ** (oracle.limits(np.dtype(dtype)).nmant + 1) - 1
        large = np.array([last_odd - 1, last_odd, last_odd + 1, last_odd + 3, last_odd / 2])
        y = array([*range(-9, 10), 1e-3, *large, *-large], dtype)
        check("pow", *grid(array([-INF, -2.7, -1, -0.3, -0.0], dtype), y), cotangent=1)


@pytest.mark.emulated
def test_float32_powers_of_two_and_small_squares_are_exact(check):
    k, whole = np.arange(-126, 128), np.arange(-1024, 1025)
    x = array([*np.full_like(k, 2), *whole, *whole])
    y = array([*k, *np.full_like(whole, 1), *np.full_like(whole, 2)])
    value, _ = check("pow", x, y, cotangent=1)
    assert_identical(value, [*2.0**k, *whole, *whole**2])


@pytest.mark.emulated
def test_every_bfloat16_base_has_float32_accuracy_with_a_float32_exponent(check):
    x = np.arange(2**16, dtype="uint16").view("bfloat16")
    with np.errstate(invalid="ignore"):
        y = exponents_reaching(x, -160, 140, "float32")
    special_x, special_y = grid(special_values("bfloat16"), special_values("float32"))
    x, y = np.concatenate([x, x, special_x]), np.concatenate([y, np.round(y), special_y])
    value, _ = check("pow", x, y, cotangent=1)
    assert value.dtype == "float32"


@pytest.mark.emulated
@pytest.mark.parametrize(
    "dtypes", [("float32",) * 2, ("bfloat16", "float32"), ("bfloat16",) * 2, ("float16",) * 2]
)
def test_a_zero_base_among_ordinary_ones_follows_the_rules(check, dtypes):
    # Other special values in its pack would hide the hasty form behind the careful one.
    tiny = float(oracle.limits(np.dtype(dtypes[1])).smallest_subnormal)
    near_1 = 1 + oracle.limits(np.dtype(dtypes[1])).eps * np.array([-0.5, 1])
    y = array([*special_values(dtypes[1]), tiny, -tiny, *near_1, -3, -2, 3, 4], dtypes[1])
    y, cotangent, zero = grid(y, array([1, INF], dtypes[1]), array([0, -0.0], dtypes[0]))
    x = np.ones((y.size, 8), dtypes[0])
    x[:, 0] = zero
    y, cotangent = (
        np.where(x == 0, each[:, None], np.ones_like(each[0])) for each in (y, cotangent)
    )
    check("pow", x, y, cotangent=cotangent)


@pytest.mark.emulated
def test_dx_is_right_where_the_power_itself_is_out_of_range(check):
    value, (dx, _) = check("pow", array([2.0**-100, 2.0**100]), array([2, 2]), cotangent=1)
    assert_identical(value, [0, INF])
    np.testing.assert_allclose(dx, [2.0**-99, 2.0**101], rtol=1e-6)


@pytest.mark.emulated
def test_a_derivative_whose_power_is_zero_is_zero(check):
    _, gradients = check("pow", array([0.5, 2, INF]), array([INF, -INF, -1]), cotangent=1)
    np.testing.assert_array_equal(gradients, np.zeros((2, 3)))


@pytest.mark.parametrize("wrt", [0, 1])
def test_either_gradient_can_be_asked_for_alone(check, wrt):
    check("pow", *grid(*[array([-2, -0.0, 0.5, 1, 3, INF, NAN])] * 2), wrt=[wrt])


@pytest.mark.parametrize(
    ("dtype", "exponent"),
    [
        *(emulated("float32", exponent) for exponent in (0, 2, 3)),
        *(("float32", exponent) for exponent in (1, 4, 5, -1, -2, 2.0, -0.0, 0.5, INF, NAN)),
        ("float16", 2),
        ("float16", 4),
        ("bfloat16", 3),
        ("float64", 3),
        ("float64", 4),
        ("float64", 2.4),
    ],
)
@pytest.mark.slow
@pytest.mark.unsampled
def test_python_exponents_keep_the_same_rules(check, dtype, exponent):
    bases = [special_values(dtype), positive_numbers(dtype), uniform(-2, 2, 20_000, dtype)]
    cotangent, x = grid(array([1, INF], dtype), np.concatenate(bases))
    check("pow", x, exponent, cotangent=cotangent)


@pytest.mark.parametrize("base", [2, 0.0, -2.0, 2.4])
def test_python_bases_keep_the_same_rules(check, base):
    check("pow", base, special_values("float32"), cotangent=1)


@pytest.mark.parametrize(
    ("dtype", "exponent"),
    [emulated("bfloat16", 2.4), ("bfloat16", Weak(2.4)), ("float16", 2.4), ("float16", 70_000.0)],
    ids=str,
)
def test_a_python_exponent_is_not_rounded_to_16_bits(check, dtype, exponent):
    every_positive_number = np.arange(2**15, dtype="uint16").view(dtype)
    check("pow", every_positive_number, exponent, cotangent=1, wrt=[0])


@pytest.mark.parametrize(
    ("dtype", "exponent_type"),
    [
        emulated("bfloat16", "int32"),
        emulated("float32", "int32"),
        emulated("float64", "int64"),
        ("float16", "int16"),
        ("float16", "uint64"),
        ("float32", "int8"),
        ("float32", "uint32"),
        ("float32", "int64"),
    ],
)
def test_an_integer_exponent_is_used_at_its_exact_value(check, dtype, exponent_type):
    info, epsilon = np.iinfo(exponent_type), float(oracle.limits(np.dtype(dtype)).eps)
    # Each is the first odd number that some float type cannot hold.
    odd = [2**bits + 1 for bits in (8, 11, 24, 53)] + [2**28 + 15]
    fitting = [n for n in (*odd, *(-n for n in odd)) if info.min <= n <= info.max]
    y = np.concatenate([special_values(exponent_type), array(fitting, exponent_type)])
    x = np.concatenate([special_values(dtype), array([1 - epsilon / 2, epsilon / 2 - 1], dtype)])
    check("pow", *grid(x, y), cotangent=1)


@pytest.mark.parametrize(
    "exponent", [257, 2**24 + 1, 2**31 + 1, -(2**53) - 1, Weak(2**24 + 1)], ids=str
)
def test_a_python_integer_exponent_keeps_its_parity(check, exponent):
    value, _ = check("pow", array([-1, 1], "bfloat16"), exponent)
    assert_identical(value, [-1, 1])


def test_a_python_exponent_beyond_64_bits_keeps_its_parity(implementation):
    value = jaxops.pow(array([-2, -1, -0.5, 1]), 2**70 + 1, implementation=implementation)
    assert_identical(value, [-INF, -1, -0.0, 1])


@pytest.mark.parametrize("dtype", emulating(INTEGERS, "int8", "int32", "int64", "uint64"))
def test_integers_are_exact_and_wrap(check, dtype):
    x = np.concatenate([special_values(dtype), random_bits(20, dtype)])
    y = np.concatenate([x, array([7, 8, 31, 32, 39, 63, 64, 65], dtype)])
    check("pow", *grid(x, y))


@pytest.mark.parametrize(
    ("dtype", "exponent_type"),
    [emulated("uint8", "int8"), ("int8", "uint32"), ("int32", "uint32"), ("uint32", "int64")],
)
def test_integers_of_mixed_types_use_every_bit_of_the_exponent(check, dtype, exponent_type):
    check("pow", *grid(special_values(dtype), special_values(exponent_type)))


@pytest.mark.parametrize("exponent", [0, 1, 2, 3, 4, 127, -1, -2, Weak(256), Weak(-255)], ids=str)
def test_integers_to_a_python_exponent(check, exponent):
    check("pow", np.arange(-128, 128, dtype="int8"), exponent)

"""linspace: float and integer points, `num`, `dtype`, and gradients for the ends."""

import functools

import jax
import jax.numpy as jnp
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


def assert_never_steps_backwards(points):
    points = points.astype(oracle.WIDE if points.dtype == "float64" else "float64")
    assert (np.diff(points, axis=0) * np.sign(points[-1] - points[0]) >= 0).all()


@pytest.mark.emulated
@pytest.mark.parametrize("dtype", FLOATS)
class TestFloats:
    @pytest.mark.parametrize("num", [7, 41])
    def test_special_ends(self, check, dtype, num):
        # Among them the largest numbers of either sign, whose difference overflows.
        start, stop = grid(*[special_values(dtype)] * 2)
        points, _ = check("linspace", start, stop, num=num, wrt=())
        assert np.isfinite(points[:, np.isfinite(start) & np.isfinite(stop)]).all()

    def test_points_are_accurate_and_in_order(self, check, dtype):
        start, stop = (uniform(-100, 100, 41, dtype, seed) for seed in (1, 2))
        assert_never_steps_backwards(check("linspace", start, stop, num=1000, wrt=())[0])

    def test_points_closer_than_an_ulp_stay_in_order(self, check, dtype):
        start = uniform(-100, 100, 401, dtype)
        gap = oracle.ulp(start, start.dtype) * np.resize([0, 1, -1, 2, -3, 7, 50], start.size)
        stop = array(start.astype("float64") + gap.astype("float64"), dtype)
        assert_never_steps_backwards(check("linspace", start, stop, num=100, wrt=())[0])

    @pytest.mark.parametrize("num", [50, 99])
    def test_opposite_ends_give_antisymmetric_points(self, check, dtype, num):
        largest = float(oracle.limits(np.dtype(dtype)).max)
        end = array([*uniform(-100, 100, 100, "float64"), largest], dtype)
        points = check("linspace", -end, end, num=num, wrt=())[0].astype("float64")
        np.testing.assert_array_equal(points, -points[::-1])


@pytest.mark.emulated
@pytest.mark.parametrize(
    "ends", [(-0.0, 1), (-1, -0.0), (0, -1), (1, 0), (0, INF), (-3, 3)], ids=str
)
def test_scalar_ends_are_kept_bit_for_bit_far_from_the_middle(check, ends):
    for num in 64, 65, 79:
        points, _ = check("linspace", *array(ends), num=num, wrt=())
        assert_identical(points[[0, -1]], ends)


@pytest.mark.emulated
@pytest.mark.parametrize("implementation", ["cuda"])  # XLA multiplies by a rounded reciprocal.
def test_a_step_that_float64_holds_is_exact(check):
    step = np.arange(1.0, 200)
    for intervals in 49, 103:  # Their reciprocals, times themselves, are not 1.
        points, _ = check("linspace", 0 * step, intervals * step, num=intervals + 1, wrt=())
        assert_identical(points, np.outer(np.arange(intervals + 1), step))


@pytest.mark.parametrize("endpoint", [True, False])
@pytest.mark.parametrize("num", [1, 2, 5])
def test_few_points_with_and_without_the_endpoint(check, num, endpoint):
    start, stop = grid(*[array([-0.0, -1.5, 7, INF, -INF, NAN])] * 2)
    check("linspace", start, stop, num=num, endpoint=endpoint, wrt=())


@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_without_the_endpoint_are_the_first_points_of_one_more(check, dtype):
    start, stop = (uniform(-1e4, 1e4, 50, dtype, seed) for seed in (1, 2))
    short, _ = check("linspace", start, stop, num=30, endpoint=False, dtype=dtype, wrt=())
    full, _ = check("linspace", start, stop, num=31, dtype=dtype, wrt=())
    assert_identical(short, full[:-1])


def test_float32_points_near_zero_have_float64_accuracy_with_x64_off(check):
    check("linspace", -1000.1, 3000.7, num=100_003, dtype="float32")


@pytest.mark.parametrize("ends", [(0.1, 0.9), (Weak(0.1), Weak(0.9)), tuple(array([0.1, 7e4]))])
def test_ends_are_converted_to_dtype_first(check, ends):
    check("linspace", *ends, num=33, dtype="float16", wrt=())


def test_python_ends_keep_all_their_bits_in_float64(check):
    points, _ = check("linspace", 0.1, 2**53 - 1, num=2, dtype="float64")
    assert_identical(points, [0.1, 2**53 - 1])


@pytest.mark.parametrize(
    ("dtype", "start_shape", "stop_shape", "options"),
    [
        emulated("float32", (), (), {"num": 100_003}),
        emulated("bfloat16", (3, 1), (5,), {"num": 1001}),
        ("float16", (7,), (), {"num": 12, "endpoint": False}),
        ("float64", (7,), (7,), {"num": 12}),
        ("float32", (3,), (3,), {"num": 1}),
        ("float32", (3,), (3,), {"num": 1, "endpoint": False}),
        ("float32", (3,), (2, 1), {"num": 9, "dtype": "bfloat16"}),
        ("float32", (0,), (2, 1), {"num": 4}),
    ],
    ids=str,
)
def test_ends_broadcast_and_get_gradients(check, dtype, start_shape, stop_shape, options):
    start, stop = uniform(-9, 0, start_shape, dtype), uniform(1, 9, stop_shape, dtype)
    points, _ = check("linspace", start, stop, **options)
    assert points.shape == (options["num"], *np.broadcast_shapes(start_shape, stop_shape))


@pytest.mark.parametrize("wrt", [0, 1])
def test_either_end_can_have_a_gradient_alone(check, wrt):
    _, (gradient,) = check(
        "linspace", array(2), array(3), num=5, cotangent=[8, 4, 0, 0, 1], wrt=[wrt]
    )
    assert_identical(gradient, [11, 2][wrt])


@pytest.mark.parametrize("dtype", emulating(INTEGERS, "int8", "int32", "int64", "uint64"))
def test_integer_points_are_exact_and_truncated_toward_zero(check, dtype):
    ends = np.concatenate([special_values(dtype), random_bits(8, dtype)])
    check("linspace", *grid(ends, ends), num=15, dtype=dtype)


@pytest.mark.parametrize(
    ("start", "stop", "dtype"),
    [
        (-128, 127, "int8"),
        (2**32 - 1, 0, "uint32"),
        (2**63 - 1, -(2**63), "int64"),
        (1, 2**64 - 1, "uint64"),
    ],
)
def test_python_integer_ends_may_span_the_whole_type(check, start, stop, dtype):
    check("linspace", start, stop, num=20_011, dtype=dtype)


@pytest.mark.parametrize(
    ("end_type", "dtype"),
    [
        emulated("float32", "int32"),
        emulated("int32", "uint8"),
        ("float32", "uint32"),
        ("float16", "int8"),
        ("float64", "int64"),
        ("float64", "uint64"),
        ("uint32", "int32"),
        ("int64", "uint64"),
    ],
)
def test_traced_ends_saturate_and_nan_becomes_zero(check, end_type, dtype):
    ends = special_values(end_type)
    if oracle.is_float(ends.dtype):
        info = np.iinfo(dtype)
        ends = np.concatenate([ends, array([info.min, info.max, -2.9, 2.9], end_type)])
    check("linspace", *grid(ends, ends), num=4, dtype=dtype)


def test_weak_tracers_and_jax_arrays_saturate_too(check, implementation):
    points, _ = check("linspace", Weak(-5), Weak(300.0), num=2, dtype="uint8")
    assert_identical(points, [0, 255])
    ends = jnp.asarray(array(NAN)), jnp.asarray(array(300))
    assert_identical(
        jaxops.linspace(*ends, 2, dtype="uint8", implementation=implementation), [0, 255]
    )


def test_a_concrete_end_fits_if_its_whole_part_does(check):
    points, _ = check("linspace", -0.9, 255.9, num=2, dtype="uint8")
    assert_identical(points, [0, 255])


@pytest.mark.parametrize(
    ("end", "dtype"),
    [
        (INF, "int32"),
        (NAN, "int32"),
        (256, "uint8"),
        (-1, "uint32"),
        (2.0**31, "int32"),
        (10**30, "int32"),
        (np.float32(2**31), "int32"),
        (np.int64(2**40), "int32"),
        (array([0, -INF]), "int8"),
        (array([0, 128], "int32"), "int8"),
    ],
    ids=str,
)
def test_a_concrete_end_that_an_integer_type_cannot_hold_is_refused(end, dtype):
    for ends in (end, 0), (0, end):
        with pytest.raises(ValueError, match=rf"^jaxops\.linspace:.*{dtype}"):
            jaxops.linspace(*ends, 3, dtype=dtype)


@pytest.mark.parametrize("x64", [False, True])
def test_dtype_defaults_as_in_jax_numpy(x64):
    types = [t for t in ("bool", *FLOATS, *INTEGERS) if x64 or "64" not in t]
    arrays = [array(1, dtype) for dtype in types]
    pairs = [(0, 1), (0.0, 1), (array(0, "float16"), array(1, "bfloat16"))]
    pairs += [pair for end in arrays for pair in ((end, end), (0, end), (end, 2.0))]
    with jax.enable_x64(x64):
        for ends in pairs:
            ours, theirs = (
                jax.eval_shape(lambda module=module, ends=ends: module.linspace(*ends, 1))
                for module in (jaxops, jnp)
            )
            assert (ours.dtype, ours.weak_type) == (theirs.dtype, theirs.weak_type), ends


@pytest.mark.filterwarnings("ignore:.*float64")
def test_a_64_bit_dtype_narrows_when_x64_is_off():
    assert jax.eval_shape(lambda: jaxops.linspace(0, 1, 3, dtype="float64")).dtype == "float32"


@pytest.mark.parametrize("dtype", ["bool", "complex64", "float8_e4m3fn", "int4"])
def test_an_unsupported_dtype_is_refused(dtype):
    with pytest.raises(TypeError, match=rf"^jaxops\.linspace:.*{dtype}"):
        jaxops.linspace(0, 1, 3, dtype=dtype)


def test_num_may_be_any_concrete_integer(implementation):
    for num in np.uint8(3), np.array(3), np.array([3]), jnp.asarray(np.int32([3])):
        assert_identical(jaxops.linspace(0, 1, num, implementation=implementation), [0, 0.5, 1])


@pytest.mark.parametrize(
    "num", [3.0, np.float32(3), np.array([3.0]), np.array([3, 4]), "3", None], ids=repr
)
def test_num_of_another_kind_is_refused(num):
    with pytest.raises(TypeError, match=r"^jaxops\.linspace:.*num"):
        jaxops.linspace(0, 1, num)


def test_a_traced_num_is_refused():
    with pytest.raises(TypeError, match=r"^jaxops\.linspace:.*num"):
        jax.jit(lambda num: jaxops.linspace(0, 1, num))(3)


@pytest.mark.parametrize("num", [0, -4, np.array([0])], ids=repr)
def test_num_below_1_is_refused(num):
    with pytest.raises(ValueError, match=rf"^jaxops\.linspace:.*num.*{np.ravel(num)[0]}"):
        jaxops.linspace(0, 1, num)


def test_the_default_is_fifty_points_and_power_is_pow():
    np.testing.assert_allclose(jaxops.linspace(0, 1), np.linspace(0, 1), rtol=1e-7)
    assert jaxops.power is jaxops.pow


@pytest.mark.emulated
@pytest.mark.parametrize("axis", [1, -1])
def test_the_points_may_lie_along_any_axis(axis, implementation):
    def step(linspace, start, stop):
        points, pullback = jax.vjp(lambda *ends: linspace(*ends, 5, axis=axis), start, stop)
        return points, *pullback(jnp.sin(points))

    ends = np.float32([[1], [2]]), np.float32([3, 5, 8])
    ours = step(functools.partial(jaxops.linspace, implementation=implementation), *ends)
    for actual, expected in zip(ours, step(jnp.linspace, *ends), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5, strict=True)


@pytest.mark.parametrize("dtype", [None, "bfloat16", "int32"])
@pytest.mark.parametrize(("num", "endpoint"), [(5, True), (4, False), (1, True), (1, False)])
def test_the_step_is_that_of_jax_numpy(num, endpoint, dtype):
    options = {"endpoint": endpoint, "dtype": dtype, "retstep": True}
    (points, ours), (_, theirs) = (
        module.linspace(1.5, np.float32([3.5, -7]), num, **options) for module in (jaxops, jnp)
    )
    assert (points.shape, ours.shape, ours.dtype) == ((num, 2), (2,), theirs.dtype)
    np.testing.assert_array_equal(np.float32(ours), np.float32(theirs))


def test_the_step_has_a_gradient_and_is_finite_between_the_largest_ends():
    assert jax.grad(lambda stop: jaxops.linspace(0.0, stop, 5, retstep=True)[1])(1.0) == 0.25
    assert jaxops.linspace(-3e38, 3e38, 3, retstep=True)[1] == np.float32(3e38)

"""Shapes: broadcast patterns, the gradient sums that undo them, tails, and empty arrays."""

import numpy as np
import pytest

from tests.operators.harness import assert_identical
from tests.operators.samples import NAN, array, emulated, uniform, whole_numbers

# Whole numbers and a whole cotangent make every sum exact, so one missed element shows.
PATTERNS = [
    emulated((37, 64), (64,), id="leading"),
    emulated((37, 64), (37, 1), id="trailing"),
    emulated((5, 13, 8), (5, 1, 8), id="middle"),
    emulated((3, 5, 4, 6), (5, 1, 6), id="alternating"),
    emulated((1001, 3), (3,), id="rows-of-3"),
    pytest.param((1001, 3), (1001, 1), id="across-rows-of-3"),
    emulated((6, 5, 7, 7), (5, 1, 1), id="channels-of-7x7"),
    pytest.param((13, 1001), (1001,), id="odd-rows"),
    emulated((33, 1), (1, 35), id="both-broadcast"),
    pytest.param((5, 1, 3, 1), (4, 1, 7), id="both-alternating"),
    pytest.param((9,), (4, 9), id="first-broadcast"),
    pytest.param((1, 1, 9), (9,), id="ranks-differ"),
    pytest.param((2,) * 12, (2, 1) * 6, id="rank-12"),
    pytest.param((1,) * 20 + (3, 1, 5), (4, 1), id="rank-23"),
    emulated((100_003,), (), id="large-to-scalar"),
    emulated((33_335, 3), (3,), id="large-rows-of-3"),
    emulated((3, 33_335), (3, 1), id="large-long-rows"),
    pytest.param((1563, 64), (64,), id="large-leading"),
    pytest.param((101, 1001), (1001,), id="large-odd-rows"),
    pytest.param((3, 33_335), (33_335,), id="large-short-sums"),
    pytest.param((3, 6667, 5), (3, 1, 5), id="large-middle"),
    emulated((411, 5, 7, 7), (5, 1, 1), id="large-channels-of-7x7"),
    pytest.param((9, 3, 64, 64), (3, 1, 1), id="large-images"),
    pytest.param((317, 1), (1, 319), id="large-both-broadcast"),
]


@pytest.mark.parametrize(("x_shape", "y_shape"), PATTERNS)
@pytest.mark.slow
@pytest.mark.unsampled
def test_gradients_are_summed_over_broadcast_axes(check, x_shape, y_shape):
    # Unlike add's, maximum's gradients depend on where each operand is read.
    check("maximum", whole_numbers(x_shape), whole_numbers(y_shape, seed=1))


@pytest.mark.parametrize("dtype", ["bfloat16", "float64"])
@pytest.mark.parametrize("y_shape", [(7,), (5, 1, 1), (61, 5, 7, 1)], ids=str)
def test_masks_of_narrow_and_wide_types_reach_the_right_sums(check, dtype, y_shape):
    check("minimum", whole_numbers((61, 5, 7, 7), dtype), whole_numbers(y_shape, dtype, seed=1))


@pytest.mark.parametrize(
    ("dtype", "x_shape", "y_shape"),
    [
        emulated("bfloat16", (14_287, 7), (7,)),
        ("bfloat16", (37, 64), (37, 1)),
        ("float16", (411, 5, 7, 7), (5, 1, 1)),
        ("float32", (317, 1), (1, 319)),
        emulated("float64", (7, 14_287), (7, 1)),
        emulated("int8", (101, 3), (3,)),
        ("int16", (6, 5, 7, 7), (5, 1, 1)),
        ("uint64", (33, 1), (1, 35)),
    ],
    ids=str,
)
def test_every_width_broadcasts(check, dtype, x_shape, y_shape):
    check("add", whole_numbers(x_shape, dtype), whole_numbers(y_shape, dtype, seed=1))


@pytest.mark.parametrize(
    ("shapes", "at_bounds"),
    [
        emulated([(21, 5, 33), (5, 1), (33,)], "zero"),
        ([(100_003,), (), ()], "split"),
        ([(), (7, 1), (9,)], "pass"),
        ([(411, 5, 7, 7), (5, 1, 1), (411, 1, 1, 1)], "zero"),
    ],
    ids=str,
)
def test_each_operand_of_clip_has_its_own_sum(check, shapes, at_bounds):
    x, low, high = (whole_numbers(shape, seed=seed) for seed, shape in enumerate(shapes))
    check("clip", x, low // 2 - 2, high // 2 + 2, at_bounds=at_bounds)


@pytest.mark.parametrize(
    ("dtype", "x_shape", "y_shape"),
    [
        emulated("float32", (9, 3, 61, 61), (3, 1, 1)),
        ("bfloat16", (3335, 3), (3,)),
        ("float16", (), (1001,)),
        ("float64", (33, 1), (1, 35)),
    ],
    ids=str,
)
def test_pow_sums_its_gradients(check, dtype, x_shape, y_shape):
    x, y = uniform(1, 2, x_shape, dtype), uniform(0.5, 2, y_shape, dtype, seed=1)
    check("pow", x, y, cotangent=1)


@pytest.mark.parametrize("size", [1, 3, 8, 255, 4099])
@pytest.mark.parametrize("dtype", [emulated("bfloat16"), "float64"])
def test_lengths_that_end_inside_a_vector(check, dtype, size):
    check("clip", whole_numbers(size, dtype), -2, 3)


@pytest.mark.parametrize("count", [2, 4, 8])
@pytest.mark.parametrize("dtype", ["float16", emulated("float64")])
def test_neighbours_keep_their_own_masks(check, dtype, count):
    # A mask has a bit for each input, so one vector's masks fill from half a byte to eight bytes.
    check("maximum", *(whole_numbers(1031, dtype, seed) for seed in range(count)))


@pytest.mark.parametrize(
    ("dtype", "large", "small"),
    [("float16", 2048, 1), ("bfloat16", 256, 1), emulated("float64", 2**30, 2**-10)],
)
def test_sums_accumulate_in_float32_or_wider(check, dtype, large, small):
    # Added to `large` in any narrower type, each `small` would vanish.
    cotangent = np.array([large, *[small] * 128, -large])
    x = whole_numbers(cotangent.shape, dtype)
    _, (_, dy) = check("add", x, array(0, dtype), cotangent=cotangent)
    assert_identical(dy, 128 * small)


def test_a_float16_sum_may_pass_through_totals_that_float16_cannot_hold(check):
    cotangent = np.array([60_000] * 64 + [-60_000] * 63)
    x = whole_numbers(cotangent.shape, "float16")
    _, (_, dy) = check("add", x, array(0, "float16"), cotangent=cotangent)
    assert_identical(dy, 60_000)


def test_terms_are_not_rounded_to_16_bits_before_they_are_summed(check):
    # Three thirds of 1 cancel the -1 in float32; three bfloat16 thirds leave 0.002.
    x, cotangent = array([1, 1, 1, 0], "bfloat16"), [1, 1, 1, -1]
    y, z = array(1, "bfloat16"), array([1, 1, 1, 0], "bfloat16")
    _, (_, dy, _) = check("maximum", x, y, z, cotangent=cotangent, ties="split")
    assert abs(float(dy)) < 1e-6


def test_masked_terms_add_nothing_to_a_sum(check):
    x = whole_numbers((1001, 3))
    _, (_, dy) = check("minimum", x, array([0.5] * 3), cotangent=np.where(x < 0.5, NAN, 1))
    assert_identical(dy, (x > 0.5).sum(axis=0))


def test_sums_repeat_bit_for_bit(check):
    x, y, cotangent = uniform(1, 2, (33_335, 3)), array([1, 2, 3]), uniform(-1, 1, (33_335, 3))
    first, again = (check("add", x, y, cotangent=cotangent, wrt=[1])[1] for _ in range(2))
    assert_identical(first, again)


@pytest.mark.parametrize("operator", ["clip", "maximum", "add", "pow"])
def test_rank_0(check, operator):
    check(operator, array(1.5), array(2.5))


@pytest.mark.emulated
@pytest.mark.parametrize("operator", ["clip", "minimum", "add", "pow"])
@pytest.mark.parametrize(("x_shape", "y_shape"), [((0, 3), (3,)), ((2, 1), (4, 1, 0))], ids=str)
def test_an_empty_result_gives_gradients_of_zero(check, operator, x_shape, y_shape):
    value, gradients = check(operator, uniform(1, 2, x_shape), uniform(1, 2, y_shape))
    assert value.size == 0
    assert not any(gradient.any() for gradient in gradients)

"""maximum and minimum: values, ties, and any number of inputs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.operators.harness import assert_identical
from tests.operators.samples import (
    INF,
    INTEGERS,
    NAN,
    array,
    emulated,
    emulating,
    grid,
    special_values,
    whole_numbers,
)


@pytest.mark.parametrize(
    ("operator", "dtype", "ties"),
    [
        emulated("maximum", "float32", "all"),
        emulated("minimum", "float32", "split"),
        emulated("maximum", "float16", "first"),
        emulated("minimum", "float64", "all"),
        ("maximum", "float32", "split"),
        ("minimum", "float32", "first"),
        ("minimum", "float16", "all"),
        ("maximum", "bfloat16", "split"),
        ("minimum", "bfloat16", "first"),
        ("maximum", "float64", "first"),
    ],
)
def test_special_pairs_under_any_cotangent(check, operator, dtype, ties):
    values = special_values(dtype)
    cotangent, x, y = grid(array([3, 0, -INF, NAN], dtype), values, values)
    check(operator, x, y, cotangent=cotangent, ties=ties)


@pytest.mark.parametrize("dtype", emulating(INTEGERS, "int64", "uint16"))
@pytest.mark.parametrize("operator", ["maximum", "minimum"])
def test_integers_keep_every_bit(check, operator, dtype):
    check(operator, *grid(*[special_values(dtype)] * 3))


@pytest.mark.parametrize(
    ("operator", "count", "ties"),
    [
        ("maximum", 1, "all"),
        ("minimum", 1, "split"),
        ("maximum", 1, "first"),
        emulated("maximum", 3, "split"),
        ("minimum", 3, "all"),
        emulated("minimum", 4, "first"),
        ("maximum", 4, "all"),
        ("minimum", 5, "split"),
        ("maximum", 5, "first"),
        emulated("maximum", 8, "all"),
        ("minimum", 8, "split"),
        emulated("minimum", 9, "split"),
        ("maximum", 9, "all"),
        ("maximum", 9, "first"),
        ("minimum", 33, "first"),
        emulated("maximum", 128, "split"),
    ],
)
@pytest.mark.slow
def test_any_number_of_inputs(check, operator, count, ties):
    rng, sign = np.random.default_rng(count), 1 if operator == "maximum" else -1
    alone = np.eye(count, dtype=bool)
    columns = [
        np.where(alone, sign, 0),  # Each input wins alone,
        np.where(alone, NAN, 1),  # is the only NaN,
        np.where(alone, sign * 0.0, sign * -0.0),  # and is the only zero of the winning sign.
        sign * np.tri(count),  # Ties of every size.
        np.full((count, 1), -sign * INF),
        rng.choice([-INF, -1, -0.0, 0.0, 1, INF], (count, 50)),
    ]
    inputs = np.tile(array(np.hstack(columns)), 3)
    cotangent = np.repeat([3, INF, NAN], inputs.shape[1] // 3)
    check(operator, *inputs, cotangent=cotangent, ties=ties)


@pytest.mark.parametrize(
    ("ties", "shares"), [("all", [0, 6, 6, 6]), ("split", [0, 2, 2, 2]), ("first", [0, 6, 0, 0])]
)
def test_ties_decides_who_gets_the_cotangent(check, ties, shares):
    _, gradients = check("maximum", *array([1, 2, 2, 2]), cotangent=6, ties=ties)
    assert_identical(gradients, shares)


@pytest.mark.emulated
@pytest.mark.parametrize(("operator", "sign"), [("minimum", 1), ("maximum", -1)])
def test_by_default_a_clipped_objective_has_jaxs_gradient(implementation, operator, sign):
    def objective(ratio, library, **options):  # PPO's, whose two terms tie inside the bounds.
        terms = sign * ratio, sign * jnp.clip(ratio, 0.8, 1.2)
        return getattr(library, operator)(*terms, **options).sum()

    gradient, ratio = jax.grad(objective), array([0.5, 0.9, 1, 1.1, 1.5])
    assert_identical(gradient(ratio, jaxops, implementation=implementation), gradient(ratio, jnp))


@pytest.mark.parametrize(("operator", "zero"), [("maximum", 0.0), ("minimum", -0.0)])
def test_zeros_tie_and_the_result_has_a_fixed_sign(check, operator, zero):
    value, gradients = check(operator, array([0.0, -0.0]), array([-0.0, 0.0]), cotangent=2)
    assert_identical(value, [zero, zero])
    assert_identical(gradients, [[1, 1], [1, 1]])


@pytest.mark.parametrize("count", emulating([2, 3, 6, 10], 3))
@pytest.mark.parametrize("ties", ["split", "first"])
def test_inputs_without_a_gradient_still_take_part_in_ties(check, ties, count):
    inputs = [whole_numbers(200, seed=seed) for seed in range(count - 1)]
    check("maximum", 2.0, *inputs, wrt=[count - 1], ties=ties)


@pytest.mark.parametrize("count", emulating([4, 7, 11], 11))
def test_inputs_of_many_shapes_and_types(check, count):
    shapes = [(5, 3, 7), (7,), (3, 1), (), (5, 1, 1), (5, 1, 7)]
    types = ["float32", "bfloat16", "int8", "float16", "float32"]
    inputs = [whole_numbers(shapes[i % 6], types[i % 5], seed=i) for i in range(count)]
    check("minimum", *inputs)

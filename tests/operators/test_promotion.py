"""Result types, and the conversion of operands and gradients between types."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.operators.harness import Weak, assert_identical
from tests.operators.samples import (
    FLOATS,
    INTEGERS,
    array,
    emulated,
    grid,
    special_values,
    uniform,
    whole_numbers,
)

OPERATORS = ("clip", "maximum", "minimum", "add", "pow")


def assert_typed_like_jnp_add(operator, pairs):
    for pair in pairs:
        ours, theirs = (jax.eval_shape(f, *pair) for f in (getattr(jaxops, operator), jnp.add))
        assert (ours.dtype, ours.weak_type) == (theirs.dtype, theirs.weak_type), pair


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize("operator", OPERATORS)
def test_operands_promote_as_in_jnp_add(operator, x64):
    types = [t for t in ("bool", *FLOATS, *INTEGERS) if x64 or "64" not in t]
    pairs = list(itertools.product([1, 1.0, *(array(1, t) for t in types)], repeat=2))
    pairs = [pair for pair in pairs if jnp.result_type(*pair) != "bool"]
    # Promotion is shared, so one operator takes every pair and the others a sample.
    with jax.enable_x64(x64):
        assert_typed_like_jnp_add(operator, pairs if operator == "add" else pairs[::7])


@pytest.mark.parametrize("operator", OPERATORS)
def test_concrete_python_scalars_are_weak(operator):
    int8, half = array(1, "int8"), array(1, "float16")
    for pair in (2, 3), (2, 3.0), (int8, 2), (2, int8), (int8, 2.0), (2.0, half), (half, True):
        ours, theirs = (
            jax.eval_shape(functools.partial(f, *pair))
            for f in (getattr(jaxops, operator), jnp.add)
        )
        assert (ours.dtype, ours.weak_type) == (theirs.dtype, theirs.weak_type), pair


@pytest.mark.parametrize("operator", OPERATORS)
def test_numpy_64_bit_operands_narrow_when_x64_is_off(operator):
    for operand, dtype in (
        (np.ones(2), "float32"),
        (np.int64(1), "int32"),
        (np.float64(1), "float32"),
    ):
        call = functools.partial(getattr(jaxops, operator), array(1, "int8"), operand)
        assert jax.eval_shape(call).dtype == dtype


@pytest.mark.parametrize(
    ("operator", "first", "second"),
    [
        emulated("add", "float16", "bfloat16"),
        emulated("add", "uint8", "int8"),
        emulated("maximum", "int32", "float16"),
        emulated("add", "bfloat16", "bool"),
        ("add", "int32", "float32"),
        ("add", "uint32", "int32"),
        ("add", "uint64", "int64"),
        ("add", "int64", "bfloat16"),
        ("add", "float16", "float64"),
        ("minimum", "uint32", "int8"),
        ("minimum", "uint64", "float32"),
        ("maximum", "bool", "int8"),
        ("clip", "uint8", "int16"),
        ("clip", "int16", "bfloat16"),
        ("clip", "bfloat16", "float32"),
        ("pow", "int8", "float32"),
        ("pow", "float16", "bfloat16"),
        ("pow", "float32", "float64"),
        ("pow", "bool", "float16"),
        ("pow", "float32", "bool"),
    ],
)
def test_mixed_types_are_converted_first(check, operator, first, second):
    def values(dtype):
        if dtype == "bool":
            return array([False, True], dtype)
        candidates = special_values(dtype)
        if dtype not in FLOATS:
            return candidates
        # A platform that flushes may do so while widening, where the result type cannot show it.
        size = np.abs(candidates.astype("float64"))
        return candidates[~((size > 0) & (size < 2.0**-126))]

    check(operator, *grid(values(first), values(second)), cotangent=1)


@pytest.mark.emulated
def test_an_integer_that_rounds_to_a_float_ties_with_it(check):
    x, y = array([2048, 2050], "float16"), array([2049, 2049], "int32")
    _, (dx,) = check("minimum", x, y, cotangent=1, ties="split")
    assert_identical(dx, [0.5, 0])


@pytest.mark.parametrize("scalar", [0.3, Weak(0.3), 257, Weak(257)], ids=str)
def test_a_python_scalar_is_rounded_to_the_result_type_first(check, scalar):
    check("add", uniform(-2, 2, 500, "bfloat16"), scalar, wrt=[0])


def test_a_python_integer_too_large_for_int32_joins_a_float(check):
    check("add", array([0, -(2.0**40)]), 2**40)


def test_a_python_float_makes_integers_float(check):
    value, _ = check("clip", array([0, 1, 2], "int8"), 0.5, 1.5)
    assert_identical(value, [0.5, 1, 1.5])


@pytest.mark.parametrize("operator", ["clip", "maximum", "add", "pow"])
def test_python_floats_do_not_widen_float32_when_x64_is_on(check, operator):
    value, _ = check(operator, uniform(0, 1, 50), 0.3, x64=True)
    assert value.dtype == "float32"


@pytest.mark.parametrize(
    ("x_type", "y"),
    [emulated("float32", array(0, "bfloat16")), ("bfloat16", Weak(0.0)), ("float64", array(0))],
    ids=str,
)
def test_a_gradient_is_rounded_once_to_its_own_type(check, x_type, y):
    # 257 is one more than bfloat16 counts to, so a detour through that type would show.
    check("add", whole_numbers(257, x_type), y, cotangent=1)


def test_integer_operands_get_no_gradient(implementation):
    def total(x, y):
        return jaxops.pow(x, y, implementation=implementation).sum()

    dx, dy = jax.jit(jax.grad(total, (0, 1), allow_int=True))(array([3]), array([2], "int32"))
    np.testing.assert_allclose(dx, [6], rtol=1e-6)
    assert dy.dtype == jax.dtypes.float0


@pytest.mark.parametrize(
    ("dtype", "scalar"), [("int8", -128), ("uint32", 2**32 - 1), ("uint64", 2**64 - 1)]
)
def test_python_integers_reach_the_edges_of_the_result_type(check, dtype, scalar):
    check("add", special_values(dtype), scalar)

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests import hlo
from tests.transformations.cases import (
    CASES,
    OPERATORS,
    assert_agree,
    loss,
    operands,
    value_and_gradients,
)

BATCH = 5
IN_AXES = [(0, None), (None, 0), (0, 0), (1, 1), (2, 0), (None, 1), (-1, None)]


def batched_operands(in_axes):
    def shape(example, axis):
        return example if axis is None else np.stack([np.empty(example)] * BATCH, axis).shape

    return operands(*map(shape, [(4, 3), (3,)], in_axes))


def rotating():
    """Every case with two choices of axes, so that every choice meets several cases."""
    for i, case in enumerate(CASES):
        for j in range(2):
            marks = [pytest.mark.emulated] if j == 0 and case in ("pow", "linspace") else []
            in_axes = IN_AXES[(i + 2 * j) % len(IN_AXES)]
            yield pytest.param(case, in_axes, marks=marks, id=f"{case}-{in_axes}")


@pytest.mark.parametrize(("case", "in_axes"), list(rotating()))
@pytest.mark.slow
def test_values_and_per_example_gradients(case, in_axes, implementation):
    ours, twin = (
        jax.jit(jax.vmap(value_and_gradients(f), in_axes))(*batched_operands(in_axes))
        for f in (CASES[case].ours(implementation), CASES[case].twin)
    )
    assert_agree(ours, twin)


@pytest.mark.parametrize("case", OPERATORS)
def test_vmap_nests_inside_and_outside_a_gradient(case, implementation):
    def nested(f):
        outer_product = jax.vmap(jax.vmap(f, (None, 1), -1), (1, None))
        return jax.jit(jax.vmap(value_and_gradients(outer_product), (0, None)))

    args = operands((2, 4, BATCH, 3), (3, 6))
    assert_agree(nested(CASES[case].ours(implementation))(*args), nested(CASES[case].twin)(*args))


@pytest.mark.parametrize("batch", [0, 1])
@pytest.mark.parametrize("case", ["clip", "linspace"])
def test_a_batch_of_none_or_one(case, batch, implementation):
    ours, twin = (
        jax.jit(value_and_gradients(jax.vmap(f, (None, 0))))(*operands((4, 3), (batch, 3)))
        for f in (CASES[case].ours(implementation), CASES[case].twin)
    )
    assert_agree(ours, twin)


def test_scalars_and_integers_batch(implementation):
    stops = jnp.array([4, 40])
    points = jax.vmap(lambda n: jaxops.linspace(0, n, 3, dtype=int, implementation=implementation))
    np.testing.assert_array_equal(points(stops), [[0, 2, 4], [0, 20, 40]])


@pytest.mark.parametrize("in_axes", IN_AXES, ids=str)
@pytest.mark.parametrize("case", ["clip", "pow", "linspace"])
def test_each_pass_is_one_launch_with_no_loop_and_no_copy(case, in_axes):
    args = batched_operands(in_axes)
    lowered = hlo.lower(jax.vmap(jax.grad(loss(CASES[case].ours()), (0, 1)), in_axes), *args)
    forward, backward = hlo.calls(lowered)
    assert backward.name == f"{forward.name}_backward"
    assert [each.size for each in forward.operands[:2]] == [x.size for x in args]
    assert "stablehlo.while" not in {op.name for op in hlo.operations(lowered)}


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_the_largest_operand_is_not_transposed(axis):
    x, p = batched_operands((axis, 0))
    lowered = hlo.lower(jax.vmap(jaxops.pow, (axis, 0), axis), x, p)
    moved = [op.results[0].size for op in hlo.operations(lowered) if "transpose" in op.name]
    assert x.size not in moved

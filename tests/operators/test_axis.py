"""`axis` in add and pow."""

import jax
import numpy as np
import pytest

import jaxops
from tests.operators.samples import emulated, uniform


@pytest.mark.parametrize(
    ("x_shape", "y_shape", "axis", "shape"),
    [
        ((2, 3, 4), (4,), -1, (2, 3, 4)),
        ((3, 3), (3, 1), -1, (3, 3)),
        ((3, 3, 3), (3,), 0, (3, 3, 3)),
        ((3, 3, 3), (3,), np.int64(1), (3, 3, 3)),
        ((2, 3, 4, 5), (3, 4), 1, (2, 3, 4, 5)),
        ((2, 3, 4), (4, 1), 2, (2, 3, 4)),
        ((3, 3), (3, 1), 1, (3, 3)),
        ((2, 3, 4), (1, 4, 1), 1, (2, 3, 4)),
        ((2, 3), (1, 1), 2, (2, 3)),
        ((2, 3), (), 2, (2, 3)),
        ((2, 1, 4), (3,), 1, (2, 3, 4)),
        ((3, 1), (3, 3), 0, (3, 3)),
        ((3, 1), (2, 4, 3), 2, (2, 4, 3)),
        ((3, 1), (3, 1), 1, (3, 1)),
        ((2, 3), (2, 3), 7, (2, 3)),
        ((2, 3), (2, 3), -5, (2, 3)),
        ((2, 0, 4), (0,), 1, (2, 0, 4)),
    ],
    ids=str,
)
def test_add_lays_the_lower_rank_from_axis(check, x_shape, y_shape, axis, shape):
    value, _ = check("add", uniform(1, 2, x_shape), uniform(1, 2, y_shape, seed=1), axis=axis)
    assert value.shape == shape


@pytest.mark.parametrize(
    ("x_shape", "y_shape", "axis"),
    [emulated((3, 3, 3), (3,), 1), ((3,), (3, 3, 3), 0), ((3, 3), (3, 1), 1), ((3, 3), (3,), -1)],
    ids=str,
)
def test_pow_lays_either_operand_and_keeps_their_roles(check, x_shape, y_shape, axis):
    check("pow", uniform(1, 2, x_shape), uniform(-3, 3, y_shape, seed=1), axis=axis)


def laid(operator, x_shape, y_shape, axis):
    operands = (jax.ShapeDtypeStruct(shape, "float32") for shape in (x_shape, y_shape))
    return jax.eval_shape(lambda x, y: getattr(jaxops, operator)(x, y, axis=axis), *operands)


@pytest.mark.parametrize("operator", ["add", "pow"])
class TestRefusals:
    @pytest.mark.parametrize(("y_shape", "axis"), [((3,), -2), ((3,), 4), ((), 4), ((1,), -2)])
    def test_an_axis_out_of_range(self, operator, y_shape, axis):
        with pytest.raises(ValueError, match=rf"^jaxops\.{operator}:.*axis.*{axis}"):
            laid(operator, (2, 3, 4), y_shape, axis)

    @pytest.mark.parametrize(
        ("x_shape", "y_shape", "axis", "fitting"),
        [
            ((2, 3, 4), (3,), 0, 1),
            ((2, 3, 4), (3,), 3, 1),
            ((2, 3, 4), (3, 4), 2, 1),
            ((2, 3, 4), (2, 1), 1, 0),
            ((2, 3, 4), (3,), 9, 1),
            ((4,), (2, 3, 4), 1, 2),
        ],
        ids=str,
    )
    def test_a_misfit_suggests_the_axis_that_fits(self, operator, x_shape, y_shape, axis, fitting):
        with pytest.raises(ValueError, match=rf"^jaxops\.{operator}:.*axis={fitting}"):
            laid(operator, x_shape, y_shape, axis)

    def test_no_axis_is_suggested_when_none_fits(self, operator):
        with pytest.raises(ValueError, match=rf"^jaxops\.{operator}:.*\(5,\)") as refusal:
            laid(operator, (2, 3, 4), (5,), 1)
        assert "axis=0" not in str(refusal.value)
        assert "axis=2" not in str(refusal.value)

    def test_of_equal_ranks_it_is_y_that_moves(self, operator):
        with pytest.raises(ValueError, match=rf"^jaxops\.{operator}:"):
            laid(operator, (3, 1), (2, 3), 1)

    @pytest.mark.parametrize("axis", [1.0, "1", (1,)])
    def test_an_axis_that_is_not_an_integer(self, operator, axis):
        with pytest.raises(TypeError, match=rf"^jaxops\.{operator}:.*axis"):
            laid(operator, (2, 3, 4), (3,), axis)

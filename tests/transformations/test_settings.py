"""JAX's modes and settings act on the operators as they do on jax.numpy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.transformations.cases import (
    CASES,
    OPERATORS,
    assert_agree,
    loss,
    operands,
    value_and_gradients,
)


@pytest.fixture(params=OPERATORS)
def pair(request, implementation):
    """An operator and its twin."""
    return CASES[request.param].ours(implementation), CASES[request.param].twin


def test_an_integer_operand_gets_a_float0_gradient(pair):
    x, _ = operands()
    p = np.array([1, 2, 1], np.int32)
    ours, twin = (jax.jit(jax.grad(loss(f), (0, 1), allow_int=True))(x, p) for f in pair)
    assert (ours[1].dtype, ours[1].shape) == (jax.dtypes.float0, p.shape)
    assert_agree(ours[0], twin[0])


@pytest.mark.parametrize("f", [jaxops.add, jaxops.clip, jaxops.maximum, jaxops.pow])
def test_an_integer_result_has_a_float0_tangent(f):
    n, zero = np.arange(3, dtype=np.int32), np.zeros(3, jax.dtypes.float0)
    assert jax.jvp(f, (n, n), (zero, zero))[1].dtype == jax.dtypes.float0


def test_float_ends_of_an_integer_linspace_get_a_zero_gradient():
    assert jax.grad(lambda stop: 1.0 * jaxops.linspace(0, stop, 3, dtype=int).sum())(4.0) == 0


@pytest.mark.thorough
def test_disable_jit(pair):
    with jax.disable_jit():
        ours, twin = (value_and_gradients(f)(*operands()) for f in pair)
    assert_agree(ours, twin)


@pytest.mark.parametrize("case", CASES)
def test_eval_shape(case):
    args = jax.ShapeDtypeStruct((2**20, 2**20), "bfloat16"), jax.ShapeDtypeStruct((2**20,), "f2")
    ours, twin = (
        jax.eval_shape(value_and_gradients(f), *args)
        for f in (CASES[case].ours(), CASES[case].twin)
    )
    assert ours[0].shape == twin[0].shape
    assert ours[1] == twin[1] == args


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_debug_nans_names_the_pass_that_made_the_nan(wrap, implementation):
    def power(y):
        return jaxops.pow(-2.0, y, implementation=implementation)

    with jax.debug_nans(True):
        with pytest.raises(FloatingPointError, match=r"nan.* in jaxops_pow\b"):
            wrap(power)(0.5)
        with pytest.raises(FloatingPointError, match=r"nan.* in jaxops_pow_backward"):
            wrap(jax.grad(power))(2.0)


def test_debug_infs_names_the_operator(implementation):
    with jax.debug_infs(True), pytest.raises(FloatingPointError, match=r"inf.* in jaxops_pow"):
        jaxops.pow(0.0, -1.0, implementation=implementation)


@pytest.mark.parametrize("disabled", [False, True], ids=["jit", "disable_jit"])
@pytest.mark.thorough
def test_debug_nans_ignores_what_the_operators_discard(disabled, implementation):
    """On the way to these derivatives, the XLA definition takes the logarithm of zero."""

    def f(x, y):
        return jaxops.pow(x, y, implementation=implementation)

    with jax.debug_nans(True), jax.debug_infs(True), jax.disable_jit(disabled):
        np.testing.assert_array_equal(jax.hessian(f, (0, 1))(0.0, 2.0), [[2, 0], [0, 0]])


@pytest.mark.parametrize("case", ["add", "clip", "pow"])
@pytest.mark.filterwarnings("error:Some donated buffers")
def test_a_donated_operand_is_reused(case, implementation):
    x, p = operands()
    donated = jnp.array(x)
    result = jax.jit(CASES[case].ours(implementation), donate_argnums=0)(donated, p)
    assert donated.is_deleted()
    assert_agree(result, CASES[case].twin(x, p))


def test_strict_promotion_allows_weak_scalars_at_every_order(pair):
    x = jax.ShapeDtypeStruct((4, 3), jnp.bfloat16)
    with jax.numpy_dtype_promotion("strict"):
        lowered = jax.jit(jax.hessian(loss(pair[0]), (0, 1))).lower(x, 1.5)
    assert lowered.out_info[0][0].dtype == jnp.bfloat16


@pytest.mark.parametrize("case", OPERATORS)
def test_strict_promotion_refuses_mixed_types(case):
    x, p = operands()
    with jax.numpy_dtype_promotion("strict"), pytest.raises(jax.dtypes.TypePromotionError):
        CASES[case].ours()(x, p.astype(np.float16))


@pytest.mark.parametrize("case", ["add", "clip", "maximum", "pow"])
def test_rank_promotion_is_refused_only_where_the_user_causes_it(case):
    x, p = operands()
    hessian = jax.jit(jax.hessian(loss(CASES[case].ours()), (0, 1)))
    with jax.numpy_rank_promotion("raise"):
        hessian.lower(x, p[None])
        with pytest.raises(ValueError, match="rank_promotion"):
            hessian.lower(x, p)


def test_x64_gives_float64_values_and_gradients(pair):
    args = [x.astype(np.float64) for x in operands()]
    with jax.enable_x64(True):
        ours, twin = (jax.tree.leaves(jax.jit(value_and_gradients(f))(*args)) for f in pair)
    for actual, expected in zip(ours, twin, strict=True):
        assert actual.dtype == np.float64
        np.testing.assert_allclose(np.asarray(actual), np.asarray(expected), rtol=1e-12, atol=1e-14)


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize("case", ["add", "clip", "maximum", "pow"])
def test_types_and_their_weakness_follow_x64(case, x64):
    with jax.enable_x64(x64):
        for args in (1.5, 2.5), (np.ones(2), 2.5), (np.ones(2, np.float32), 2.5):
            ours, twin = (
                jax.make_jaxpr(f)(*args).out_avals for f in (CASES[case].ours(), CASES[case].twin)
            )
            assert ours == twin

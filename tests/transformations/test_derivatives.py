"""Every kind of derivative, in every context that JAX can put a function."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxops
from tests import hlo
from tests.transformations.cases import CASES, OPERATORS, assert_agree, loss, operands

BOTH = (0, 1)


def directions(*args):
    return tuple(np.cos(np.arange(x.size, dtype=np.float32)).reshape(x.shape) for x in args)


def jvp(f):
    return lambda *args: jax.jvp(f, args, directions(*args))


def linearize(f):
    return lambda *args: jax.linearize(f, *args)[1](*directions(*args))


def slope(f):
    """The derivative of a scalar function along one direction, in reverse mode."""

    def along(*args):
        pairs = zip(jax.grad(f, BOTH)(*args), directions(*args), strict=True)
        return sum(jnp.sum(gradient * direction) for gradient, direction in pairs)

    return along


DERIVATIVES = {
    "grad": lambda f: jax.grad(loss(f), BOTH),
    "jvp": jvp,
    "linearize": linearize,
    "jacfwd": lambda f: jax.jacfwd(f, BOTH),
    "jacrev": lambda f: jax.jacrev(f, BOTH),
    "hessian": lambda f: jax.hessian(loss(f), BOTH),
    "reverse-twice": lambda f: jax.grad(slope(loss(f)), BOTH),
    "third": lambda f: jax.grad(lambda *args: jvp(slope(loss(f)))(*args)[1], BOTH),
}


def in_scan(f):
    def scanned(x, p):
        return lax.scan(lambda carry, _: (0.9 * carry, f(carry, p)), x, length=2)[1]

    return scanned


def in_cond(f):
    return lambda x, p: lax.cond(x[0, 0] > 0, f, lambda x, p: -f(x, 2 * p), x, p)


def in_vmap(f):
    return lambda x, p: jax.vmap(f, (0, None))(jnp.stack([x, 0.9 * x]), p)


CONTEXTS = {
    "eager": lambda f: f,
    "jit": jax.jit,
    "scan": in_scan,
    "cond": in_cond,
    "checkpoint": jax.checkpoint,
    "vmap": in_vmap,
}


def pairwise():
    """Each case with each derivative. The contexts rotate, and so meet every one of both."""
    for i, case in enumerate(CASES):
        for j, derivative in enumerate(DERIVATIVES):
            context = list(CONTEXTS)[(i + j) % len(CONTEXTS)]
            # The emulator compiles slowly, so it takes each derivative once.
            is_emulated = i == (3 * j + 1) % len(CASES)
            marks = [pytest.mark.emulated] if is_emulated else [pytest.mark.slow] * (j > 1)
            yield pytest.param(case, derivative, context, marks=marks)


@pytest.mark.parametrize(("case", "derivative", "context"), list(pairwise()))
def test_derivatives_agree_with_jax_numpy(case, derivative, context, implementation):
    ours, twin = (
        DERIVATIVES[derivative](CONTEXTS[context](f))
        for f in (CASES[case].ours(implementation), CASES[case].twin)
    )
    args = operands()
    assert_agree((ours if context == "eager" else jax.jit(ours))(*args), jax.jit(twin)(*args))


@pytest.mark.parametrize("context", CONTEXTS)
@pytest.mark.parametrize("case", OPERATORS)
def test_a_gradient_launches_the_backward_kernel(case, context):
    gradient = DERIVATIVES["grad"](CONTEXTS[context](CASES[case].ours()))
    name = CASES[case].kernel
    assert set(hlo.kernels(gradient, *operands())) == {name, f"{name}_backward"}


@pytest.mark.parametrize("case", OPERATORS)
def test_forward_mode_launches_one_tangent_kernel(case):
    name = CASES[case].kernel
    assert hlo.kernels(jvp(CASES[case].ours()), *operands()) == [name, f"{name}_tangent"]


KINKS = {
    **{
        f"clip-{rule}": functools.partial(jaxops.clip, at_bounds=rule)
        for rule in ("zero", "pass", "split")
    },
    **{
        f"maximum-{ties}": functools.partial(jaxops.maximum, ties=ties)
        for ties in ("all", "split", "first")
    },
    "minimum-of-nine": lambda *xs, **how: jaxops.minimum(*xs * 3, ties="split", **how),
}


@pytest.mark.parametrize("kink", KINKS)
def test_forward_mode_is_the_transpose_of_reverse_mode_on_ties_and_bounds(kink, implementation):
    values = np.array([0, 1, 2, np.nan], np.float32)
    args = [each.ravel() for each in np.meshgrid(values, values, values)]
    f = functools.partial(KINKS[kink], implementation=implementation)
    forward, reverse = (
        jax.jit(jacobian(f, (0, 1, 2)))(*args) for jacobian in (jax.jacfwd, jax.jacrev)
    )
    assert all(np.any(each) for each in reverse)
    assert_agree(forward, reverse)


def test_a_masked_tangent_is_zero_even_if_it_is_infinite(implementation):
    f = functools.partial(jaxops.clip, min=0, max=1, implementation=implementation)
    _, tangent = jax.jvp(f, [jnp.array([-1, 0.5, 2])], [jnp.array([jnp.inf, 3, jnp.nan])])
    np.testing.assert_array_equal(tangent, [0, 3, 0])


@pytest.mark.parametrize("outer", [jax.jacfwd, jax.jacrev])
@pytest.mark.thorough
def test_second_derivatives_of_pow_are_finite_at_a_zero_base(outer, implementation):
    f = functools.partial(jaxops.pow, implementation=implementation)
    second = outer(jax.grad(f))
    exponents = jnp.array([0, 1, 2, 2.5, 3])
    np.testing.assert_array_equal(jax.vmap(second, (None, 0))(0.0, exponents), [0, 0, 2, 0, 0])
    constants = [outer(jax.grad(functools.partial(f, y=y)))(0.0) for y in (0, 1, 2.0, 3)]
    np.testing.assert_array_equal(constants, [0, 0, 2, 0])
    np.testing.assert_array_equal(outer(jax.grad(f, BOTH), BOTH)(0.0, 2.0), [[2, 0], [0, 0]])


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_the_mixed_derivative_of_pow_at_a_zero_exponent_is_the_reciprocal(order, implementation):
    f = functools.partial(jaxops.pow, implementation=implementation)
    mixed = jax.vmap(jax.grad(jax.grad(f, order[0]), order[1]), (0, None))
    np.testing.assert_array_equal(mixed(jnp.array([0.25, 1, 8]), 0.0), [4, 1, 0.125])


def test_higher_derivatives_keep_mixed_types(implementation):
    x, p = operands()
    x = x.astype(jnp.bfloat16)
    ours, twin = (
        jax.jit(DERIVATIVES["reverse-twice"](f))(x, p)
        for f in (CASES["pow"].ours(implementation), jnp.power)
    )
    assert [each.dtype for each in ours] == [jnp.bfloat16, jnp.float32]
    assert_agree(ours[1], twin[1])


def test_forward_mode_passes_through_a_while_loop(implementation):
    def looped(f):
        return jvp(lambda x, p: lax.while_loop(lambda x: x.sum() < 40, lambda x: f(x, p) + 1, x))

    assert_agree(*(looped(f)(*operands()) for f in (CASES["pow"].ours(implementation), jnp.power)))


@pytest.mark.parametrize("case", ["add", "linspace"])
def test_a_linear_operator_transposes(case, implementation):
    args = operands()
    ours, twin = (
        jax.linear_transpose(f, *args)(CASES[case].twin(*args))
        for f in (CASES[case].ours(implementation), CASES[case].twin)
    )
    assert_agree(ours, twin)


@pytest.mark.parametrize("case", ["clip", "pow"])
def test_a_nonlinear_operator_refuses_to_transpose(case):
    x, p = operands()
    with pytest.raises(NotImplementedError, match=rf"jaxops\.{case}: it is not linear"):
        jax.linear_transpose(CASES[case].ours(), x, p)(x)

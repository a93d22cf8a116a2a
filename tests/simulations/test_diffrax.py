"""diffrax's solvers, unchanged, under `vmap`."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jaxops
from tests import hlo
from tests.fusion.checks import assert_same, forward_only, uniform

diffrax = pytest.importorskip("diffrax")
eqxi = pytest.importorskip("equinox.internal")
pytestmark = [pytest.mark.slow, pytest.mark.emulated]

ADAPTIVE = {"stepsize_controller": diffrax.PIDController(rtol=1e-6, atol=1e-6)}
with jax.enable_x64(True):  # In float32 these would make every time of the solver one.
    AT_TIMES = {"saveat": diffrax.SaveAt(ts=[0.3, 1, 2])}
SOLVERS = {
    "Tsit5, adaptive": (diffrax.Tsit5(), ADAPTIVE),
    "Dopri5, saved at times": (diffrax.Dopri5(), ADAPTIVE | AT_TIMES),
    "Bosh3, too few steps": (diffrax.Bosh3(), ADAPTIVE | {"max_steps": 12}),
    "Heun, fixed": (diffrax.Heun(), {}),
    "Euler, fixed": (diffrax.Euler(), {}),
}


def solving(solver, options):
    def pendulum(t, y, stiffness):
        return jnp.array([y[1], jnp.cos(t) - stiffness * jnp.sin(y[0])])

    def solve(start, stiffness):
        term = diffrax.ODETerm(pendulum)
        solved = diffrax.diffeqsolve(
            term, solver, 0, 2, 0.05, start, stiffness, throw=False, **options
        )
        return solved.ys, solved.ts, solved.stats["num_steps"], solved.result._value

    return jax.vmap(solve)


@pytest.mark.parametrize("name", SOLVERS)
def test_a_batch_of_solutions_is_one_kernel(name):
    with jax.enable_x64(True):  # So that no rounding changes the number of steps.
        args = uniform(6, 2, dtype="float64"), uniform(6, high=9, dtype="float64")
        function = solving(*SOLVERS[name])
        names = [op.name for op in hlo.operations(jax.jit(jaxops.fuse(function)).lower(*args))]
        assert names.count("jaxops_loop") == 1 and "stablehlo.while" not in names
        assert jax.eval_shape(function, *args)[1].dtype == "float64"
        assert_same(function, *args, under=forward_only, tolerance=1e-9)


def test_its_gradient_is_its_own():
    def last(*args):
        return solving(*SOLVERS["Heun, fixed"])(*args)[0].sum()

    args = uniform(6, 2), uniform(6)
    assert jnp.allclose(jax.grad(jaxops.fuse(last))(*args), jax.grad(last)(*args), 1e-5)


def test_a_test_of_the_whole_batch_in_jaxs_own_loop_is_kept():
    def halved(x):
        return lax.while_loop(lambda x: eqxi.unvmap_any(x > 1), lambda x: x / 2, x)

    assert_same(jax.vmap(halved), jnp.array([1.0, 8]), under=forward_only, fuses=False)


def test_so_is_a_users_own_in_a_loop_of_equinoxs():
    def step(x):
        return jnp.where(eqxi.unvmap_any(x > 6), x / 2, x + 1)

    def function(x):
        return eqxi.while_loop(lambda x: x > 0, step, x, max_steps=5, kind="lax")

    assert_same(jax.vmap(function), jnp.array([1.0, 8]), under=forward_only, fuses=False)

"""Loops whose threads hold small arrays, against JAX's own."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxops
from benchmarks.workloads import simulations
from tests import hlo
from tests.fusion.checks import (
    abstract,
    assert_close,
    assert_same,
    forward_only,
    jit,
    uniform,
    with_gradients,
)
from tests.fusion.looping import STEP, total, with_tangents
from tests.simulations import drawn
from tests.simulations.bodies import NESTED, SMALL, scanned

pytestmark = pytest.mark.emulated
ARGS = uniform(5, 19, 4), uniform(4, 4, seed=1)


def launches(function, *args):
    """Of loops, XLA's own among them."""
    names = (op.name for op in hlo.operations(hlo.lower(function, *args)))
    return [name for name in names if re.search("loop|while", name)]


@pytest.mark.parametrize(
    "name", [x if x == "products" else pytest.param(x, marks=pytest.mark.slow) for x in SMALL]
)
def test_a_body_is_one_kernel_each_way_with_jaxs_results(name):
    function = scanned(SMALL[name], reverse=len(name) % 2 > 0)
    assert launches(with_gradients(jaxops.fuse(function)), *ARGS) == STEP
    assert_same(function, *ARGS, tolerance=2e-2 if name == "16 bits" else 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", NESTED)
def test_a_loop_that_xla_differentiates_is_still_one_kernel_alone(name):
    function = scanned(NESTED[name])
    assert launches(jaxops.fuse(function), *ARGS) == STEP[:1]
    assert_same(function, *ARGS, under=forward_only, tolerance=1e-4)
    assert_same(function, *ARGS, tolerance=1e-4, fuses=name != "a rule that clips")
    reasons = [x.reason for x in jaxops.explain(jaxops.fuse(function), *ARGS).left_to_xla]
    assert any("no kernel has its derivative" in each for each in reasons)


@jax.vmap
def _normalised(v):
    """Each takes its own number of steps."""
    return lax.while_loop(lambda v: abs(v @ v - 1) > 1e-3, lambda v: (v + v / (v @ v)) / 2, v)


@pytest.mark.slow
def test_a_while_loop_of_vectors_has_the_transpose_of_its_tangent():
    def outer(x):
        return lax.scan(lambda h, now: (_normalised(h + now),) * 2, x[0], x)[1]

    for function, x in (_normalised, uniform(5, 3, high=40)), (outer, uniform(4, 5, 3)):
        assert launches(jaxops.fuse(function), x) == STEP[:1]
        assert_same(function, x, under=with_tangents)
        assert_close(
            jit(jax.grad(total(jaxops.fuse(function))))(x), jit(jax.jacfwd(total(function)))(x)
        )


@pytest.mark.slow
def test_an_element_that_has_stopped_enters_no_inner_loop():
    def outer(x):  # From 0, the inner loop would never end.
        def doubled(x):
            return lax.while_loop(lambda y: y < 8, lambda y: 2 * y, x) * 0

        return lax.while_loop(lambda x: x > 0, doubled, x)

    assert jaxops.fuse(jax.vmap(outer))(jnp.array([0.0, 1])).tolist() == [0, 0]


@pytest.mark.slow
@pytest.mark.parametrize("channels", [3, 5, 32, 70])
@pytest.mark.parametrize("states", [1, 3, 16])
def test_the_gradient_of_a_shared_input_is_summed_across_threads(channels, states):
    x, b, rates = uniform(2, 35, channels), uniform(2, 35, states), uniform(channels, states)
    assert_same(simulations.selective_scan, x, x[::-1], b, b[::-1], rates, tolerance=2e-4)


@pytest.mark.slow
@pytest.mark.parametrize("rows", [6, 32])
def test_inputs_may_be_shared_along_different_axes(rows):
    def function(h, *xs):
        return lax.scan(lambda h, now: (jnp.sin(h * now[0] + now[1] * now[2]), None), h, xs)[0]

    args = uniform(rows, 8), uniform(20, high=1), uniform(20, 8), uniform(20, rows, 1)
    assert_same(function, *args[:3], args[1], tolerance=1e-4)
    assert_same(function, *args, tolerance=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("size", "batch", "reverse"), [(1, 40, False), (2, 33, True), (7, 70, False), (20, 32, True)]
)
@pytest.mark.parametrize("is_time_last", [False, True])
def test_a_warp_gathers_narrow_stores(size, batch, reverse, is_time_last):
    def step(h, now):
        for _ in range(-(-5 // size)):  # Enough work for time to stay last.
            h = jnp.sin(h[..., ::-1]) / 2 + now
        return h, h

    def function(x):
        return lax.scan(step, x[0], x, reverse=reverse)

    function = jax.vmap(function, 0 if is_time_last else 1, (0, 0 if is_time_last else 1))
    x = uniform(batch, 37, size) if is_time_last else uniform(37, batch, size)
    is_gathered = re.search(
        r"::kStacked, Yield<[^>]*>, 0, [1-9]", hlo.lower(jaxops.fuse(function), x).as_text()
    )
    assert bool(is_gathered) == (is_time_last or size > 2)
    assert_same(function, x, tolerance=1e-4)


@pytest.mark.slow
def test_carries_that_meet_only_in_an_outer_product_keep_their_own_axes():
    def step(state, _):
        (a, b), (whole,) = state, jnp.split(state[0], 1)
        return (jnp.sin(whole), jnp.cos(b)), a[:, None] * b

    assert_same(lambda *state: lax.scan(step, state, length=3), uniform(5), uniform(5, seed=1))


def test_a_shared_matrix_gets_no_term_from_each_thread():
    fused = jaxops.fuse(lambda h, w: lax.fori_loop(0, 4, lambda _, h: jnp.tanh(h @ w), h))
    calls = hlo.calls(hlo.lower(with_gradients(fused), abstract(2**20, 11), abstract(11, 11)))
    assert max(x.size for call in calls for x in call.results) == 2**20 * 11


def test_those_terms_are_not_stored_and_nor_is_each_state():
    workload = simulations.SIMULATIONS[0]
    arrays = [abstract(*x.shape) for x in workload.operands]
    calls = hlo.calls(hlo.lower(with_gradients(jaxops.fuse(workload.function)), *arrays))
    assert [call.name for call in calls if "loop" in call.name] == STEP
    assert max(x.size for call in calls for x in call.results) == arrays[0].size


@pytest.mark.parametrize("workload", simulations.SIMULATIONS, ids=lambda each: each.name)
@pytest.mark.slow
def test_each_benchmark_is_one_kernel_each_way(workload):
    if workload.function is simulations.adaptive_solver:
        pytest.importorskip("diffrax")
    arrays, fused = (
        [abstract(*x.shape, dtype=x.dtype) for x in workload.operands],
        jaxops.fuse(workload.function),
    )
    assert launches(fused, *arrays) == STEP[:1]
    if workload.wanted:
        assert launches(with_gradients(fused), *arrays) == STEP


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(30))
def test_a_random_simulation_has_jaxs_values_and_derivatives(seed):
    with jax.enable_x64(True):
        function, args, used = drawn.program(seed)
        assert launches(jaxops.fuse(function), *args) == STEP[:1]
        assert_same(function, *args, tolerance=1e-9, fuses=drawn.MISALIGNED not in used)


def test_the_random_simulations_use_everything():
    used = set().union(*(drawn.program(seed, "float32")[2] for seed in range(17)))
    assert used >= {*drawn.BODIES, *drawn.DRAWS, "a long loop"}


def test_a_small_product_is_done_in_full_float32():
    w = jnp.eye(4) * (1 + 2.0**-20)
    turned = jaxops.fuse(lambda h: lax.fori_loop(0, 2, lambda _, h: h @ w, h))
    np.testing.assert_array_equal(turned(jnp.ones((3, 4))), np.float32(1 + 2.0**-19))


def test_explain_lists_all_that_keeps_a_loop_with_xla():
    def step(h, x):
        return jnp.sort(h) + jnp.fft.fft(x).real + x.sum(), None

    fused = jaxops.fuse(lambda h, xs: lax.scan(step, h, xs)[0])
    (left,) = jaxops.explain(fused, abstract(500), abstract(9, 500)).left_to_xla[:1]
    for reason in (
        "no kernel has sort",
        "no kernel has fft",
        "reduce_sum works across an axis of 500",
    ):
        assert re.search(rf"{reason}, at \S*test_small_arrays.py", left.reason)


def test_a_state_that_is_too_large_for_the_registers_stays_with_xla():
    fused = jaxops.fuse(lambda h, w: lax.fori_loop(0, 9, lambda _, h: jnp.tanh(h @ w), h))
    report = jaxops.explain(fused, abstract(64, 16), abstract(16, 16))
    assert not report.forward and "273 numbers" in report.left_to_xla[0].reason

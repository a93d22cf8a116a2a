"""Elementwise loops as kernels, and through XLA, against JAX's own."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxops
from benchmarks.workloads import loops
from tests import hlo
from tests.fusion.checks import (
    abstract,
    assert_close,
    assert_same,
    enabled,
    forward_only,
    jit,
    uniform,
    with_gradients,
)
from tests.fusion.looping import STEP, gated, root, roots, settling, total, with_tangents

slow = pytest.mark.slow


@pytest.mark.parametrize("loop", loops.LOOPS, ids=lambda loop: loop.name)
def test_each_benchmark_is_one_kernel_each_way(loop):
    arrays = [abstract(*x.shape, dtype=x.dtype) for x in loop.operands]
    fused = jaxops.fuse(loop.function)
    assert hlo.kernels(fused, *arrays) == STEP[:1]
    if loop.function is not loops.escape_time:
        lowered = hlo.lower(with_gradients(fused), *arrays)
        assert [call.name for call in hlo.calls(lowered)] == STEP
        assert "stablehlo.while" not in {op.name for op in hlo.operations(lowered)}


@slow
@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize("loop", loops.LOOPS[1:], ids=lambda loop: loop.name)
def test_each_benchmark_gives_jaxs_results(loop):
    arrays = [
        uniform(*x.shrunk(18, ()).shape, low=x.low, high=x.high, dtype=x.dtype, seed=seed)
        for seed, x in enumerate(loop.operands)
    ]
    under = with_gradients if "step" in loop.modes else forward_only
    tolerance = 2e-2 if arrays[0].itemsize == 2 else 1e-4
    assert_same(loop.function, *arrays, under=under, tolerance=tolerance)


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize(
    ("steps", "reverse"),
    [
        (19, True),
        *(pytest.param(n, r, marks=slow) for n in (0, 1, 2, 16, 37) for r in (False, True)),
    ],
)
def test_a_scan_of_any_length(steps, reverse):
    fn = functools.partial(gated, reverse=reverse)
    for under in with_gradients, with_tangents:
        assert_same(fn, uniform(steps, 3, 5), uniform(5), under=under, fuses=steps > 1)


@slow
@pytest.mark.emulated
@pytest.mark.parametrize(("dtype", "width"), [("bfloat16", 2**12), ("float32", 2**19)])
def test_a_thread_takes_a_pack(dtype, width):
    def fn(x, scale):
        return lax.scan(lambda h, now: (h / 2 + now * scale, h), x[0], x.swapaxes(0, 1))[1]

    x, scale = (
        jnp.round(uniform(3, 3, width, high=9, dtype=dtype)),
        jnp.array([[1], [2], [4]], dtype),
    )
    assert "kWidth = 1;" not in hlo.lower(jaxops.fuse(fn), x, scale).as_text()
    assert_same(fn, x, scale, under=forward_only, tolerance=0)


def _branching(x, w):
    def step(h, now):
        branches = lambda: jnp.sqrt(now[1] - 1) * h, lambda: h + w, lambda: jnp.log(-h * h)
        h = lax.switch((now[1] < 1).astype(int) - 1 + (now[1] < 1), branches)
        return lax.cond(now[1] > 1.5, jnp.sin, lambda y: jnp.where(y > 1, y / 2, y), h), h

    return lax.scan(step, w, (x, x[:, 0]))


def _alternating(x, w):
    def step(state, now):
        h, count = state
        h = lax.cond((count % 3 == 0) | (now > 1.5), jnp.sin, lambda h: h * now % 2, h)
        return (h, count + 1), h

    return lax.scan(step, (w, 0), x)[1]


def _small_carries(x, w):
    def step(state, now):
        h, time, count = state
        return (h * jnp.cos(time) + now, time + w[0] / 8, count + 1), (time, h > 1)

    return lax.scan(step, (x[0], 0.5, jnp.int8(120)), x)


def _with_invariants(x, w):
    def step(h, now):
        decay = jax.nn.softmax(jnp.outer(w, w) @ w / 9) + jnp.arange(len(w)) / 16
        return decay * h + now, None

    return lax.scan(step, jnp.ones_like(w), x)[0]


def _with_operators(x, w):
    square = jaxops.elementwise(
        "template <class T> __device__ T square(T x) { return x * x; }",
        "square",
        reference=jnp.square,
    )
    return lax.scan(lambda h, now: (jaxops.clip(square(h) / 2, 0.25, w) + now / 4,) * 2, w, x)


@jax.custom_vjp
def _clipping(x):
    return x


_clipping.defvjp(lambda x: (x * 1.25, None), lambda _, g: (jnp.clip(g, -0.75, 0.75),))


@jax.custom_vjp
def _gate(x, width):
    return jnp.round(x * 8) / 8


@jax.custom_vjp
def _decaying(x):
    return x


_gate.defvjp(
    lambda x, w: (jnp.round(x * 8) / 8, (x, w)),
    lambda at, g: (jnp.where(at[0] < 4 * at[1], g, 0) / 2, None),
)
_decaying.defvjp(lambda x: (x, x), lambda x, g: (g + x / 2,))


def _chaotic(x, rate):
    """At a rate of 4 its slope overflows."""
    return lax.fori_loop(0, 400, lambda _, x: rate * x * (1 - x), x)


BODIES = {
    "cond and switch": _branching,
    "small and integer carries": _small_carries,
    "invariant work": _with_invariants,
    "operators": _with_operators,
    "checkpoint": lambda x, w: lax.scan(jax.checkpoint(lambda h, now: (jnp.sin(h * now), h)), w, x),
    "inner fuse": lambda x, w: lax.scan(jaxops.fuse(lambda h, now: (now**h / 2, h)), w, x),
    "constant outputs": lambda x, w: lax.scan(lambda h, now: (jnp.sin(h * now), (0, 1.5)), w, x),
    "cond under vmap": lambda x, w: jax.vmap(_alternating, (1, 0))(x, w),
    "no carry": lambda x, w: lax.map(lambda now: jnp.exp(now) * w, x),
    "swapped carries": lambda x, w: lax.scan(lambda c, now: ((c[1], c[0] * now), c[0]), (w, -w), x),
    "small scanned input": lambda x, w: lax.scan(lambda h, t: (jnp.sin(h + t),) * 2, w, x[:, 0]),
    "trajectory": lambda x, w: lax.scan(lambda h, _: (jnp.sin(h * w),) * 2, x, length=7),
    "vmap inside": lambda x, w: jax.vmap(lambda x: gated(x, w))(jnp.stack([x, x / 2])),
    "time last": lambda x, w: gated(x.T.T, w)[1].T,
    "backward rule": lambda x, w: lax.scan(lambda h, now: (_gate(h, w[0]) * now,) * 2, w, x),
    "backward rule, no inputs": lambda x, w: lax.fori_loop(
        0, 5, lambda _, h: _gate(h, w[None]) * w, x
    ),
    "diverged members": lambda x, w: jnp.where(
        w < 1, _chaotic(x[0] / 3, jnp.where(w < 1, 2.5, 4)), 0
    ),
    "masked root": lambda x, w: lax.fori_loop(0, 3, lambda _, h: jnp.sqrt(jax.nn.relu(h - w)), x),
}


@slow
@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize("name", BODIES)
def test_a_body_gives_jaxs_results_and_gradients(name):
    fn, args = BODIES[name], (uniform(18, 4), uniform(4, seed=1))
    names = {op.name for op in hlo.operations(hlo.lower(with_gradients(jaxops.fuse(fn)), *args))}
    assert set(STEP) <= names and "stablehlo.while" not in names
    assert_same(fn, *args, tolerance=1e-4)


@slow
@pytest.mark.parametrize(
    ("flag", "name"),
    [("jax_remat3", "checkpoint"), ("jax_custom_vjp3", "backward rule, no inputs")],
)
def test_a_body_fuses_under_jaxs_coming_settings(flag, name):
    with enabled(flag):
        fn, args = lambda *xs: BODIES[name](*xs), (uniform(18, 4), uniform(4, seed=1))
        assert hlo.kernels(with_gradients(jaxops.fuse(fn)), *args) == STEP
        assert_same(fn, *args, tolerance=1e-4)


@pytest.mark.usefixtures("either_way")
def test_a_while_loop_has_the_transpose_of_its_tangent():
    x, k = uniform(6, high=400), jnp.float32(1.5)
    assert_same(jax.vmap(root, (0, None)), x, k, under=forward_only)
    expected = jit(jax.jacfwd(total(roots), (0, 1)))(x, k)
    assert_close(jit(jax.grad(total(jaxops.fuse(roots)), (0, 1)))(x, k), expected)


@slow
@pytest.mark.usefixtures("either_way")
def test_a_while_loop_of_scalars_may_be_batched_or_differentiated_outside():
    x, k, fused = uniform(6, high=400), jnp.float32(1.5), jaxops.fuse(lambda x, k: root(x, k)[0])
    assert hlo.kernels(fused, k, k) == []
    assert hlo.kernels(jax.vmap(fused, (0, None)), x, k) == STEP[:1]
    expected = jit(jax.vmap(jax.jacfwd(lambda x: root(x, k)[0])))(x)
    assert_close(jit(jax.vmap(jax.grad(fused), (0, None)))(x, k), expected)
    assert_close(jax.grad(fused)(x[0], k), expected[0])


@pytest.mark.usefixtures("either_way")
def test_each_element_stops_on_its_own_and_nan_stops_it():
    def halvings(x):
        return lax.while_loop(lambda s: s[0] > 1, lambda s: (s[0] / 2, s[1] + 1), (x, 0))

    x, count = jaxops.fuse(jax.vmap(halvings))(jnp.array([0.5, np.nan, 2, 1024, -np.inf]))
    np.testing.assert_array_equal(x, [0.5, np.nan, 1, 1, -np.inf])
    assert count.tolist() == [0, 0, 1, 10, 0]


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize(("dtype", "last"), [("bfloat16", 256), ("float16", 2048)])
def test_a_16_bit_carry_is_rounded_at_each_step(dtype, last):
    counting = jaxops.fuse(lambda x: lax.fori_loop(0, 3000, lambda _, x: x + 1, x))
    assert counting(jnp.zeros(2, dtype)).tolist() == [last] * 2


def test_only_a_few_carries_are_saved_and_none_without_scanned_inputs():
    x, w = abstract(8, 1600, 128), abstract(128)
    elements = jaxops.explain(jaxops.fuse(loops.recurrence), x, x).residual_bytes // 4
    assert elements == pytest.approx((2 + 1 / 16) * x.size, abs=4)
    sizes = {
        jaxops.explain(jaxops.fuse(functools.partial(settling, steps=n)), x, w).residual_bytes
        for n in (10, 10_000)
    }
    assert len(sizes) == 1


def test_the_source_does_not_grow_with_the_steps():
    def size(steps):
        lowered = hlo.lower(jaxops.fuse(gated), abstract(steps, 8), abstract(8))
        assert [call.name for call in hlo.calls(lowered)] == STEP[:1]
        return len(lowered.as_text())

    assert size(10**5) < size(100) + 200


@jax.custom_vjp
def _normalising(x):
    return x


_normalising.defvjp(lambda x: (x, None), lambda _, g: (g / jnp.linalg.norm(g),))

REFUSED = {
    "dot_general works across an axis of 200": lambda h, now: h @ jnp.outer(now, now) / 999,
    "reduce_sum works across": lambda h, now: h - (h * now).mean(),
    "rev works across": lambda h, now: h[::-1] * now,
    "it works across an axis of 200": lambda h, now: h.T * now,
    "a long branch": lambda h, now: lax.cond(
        jnp.array(True), lambda: jnp.sin(jnp.cos(jnp.sin(jnp.cos(h)))), lambda: h
    ),
    "a loop in a branch": lambda h, now: lax.cond(
        now[0] > 1, lambda: lax.fori_loop(0, 40, lambda _, h: jnp.sin(h.T), h), lambda: h
    ),
}
WITHOUT_GRADIENT = {
    "rule of _normalising is not elementwise": lambda h, now: _normalising(h) * now,
    "rule of _clipping is not linear": lambda h, now: _clipping(h) * now,
    "rule of _decaying is not linear": lambda h, now: h * _decaying(now),
}


@pytest.mark.parametrize("reason", REFUSED | WITHOUT_GRADIENT)
def test_any_other_loop_stays_with_xla_and_explain_says_why(reason):
    def fn(h, x):
        return lax.scan(lambda h, now: ((REFUSED | WITHOUT_GRADIENT)[reason](h, now), None), h, x)[
            0
        ]

    args = uniform(200, 200), uniform(4, 200)
    report = jaxops.explain(jaxops.fuse(fn), *args)
    left = report.left_to_xla[0]
    assert not report.forward and left.operations == ("scan",) and reason in left.reason
    assert_same(fn, *args, fuses=False)
    assert hlo.kernels(jaxops.fuse(fn), *args) == STEP[: reason in WITHOUT_GRADIENT]


def test_a_backward_rule_sees_each_steps_cotangent_even_of_what_does_not_change():
    def fn(x, w):
        return lax.scan(lambda h, now: (h + _clipping(w) * now, None), w, x)[0]

    assert_same(fn, uniform(10, 3), uniform(3), fuses=False)


@slow
@pytest.mark.usefixtures("either_way")
def test_sensitivities_are_not_rounded_to_16_bits():
    def last(w):
        return lax.fori_loop(0, 1000, lambda _, h: (h + w).astype(h.dtype), jnp.ones(2, "bfloat16"))

    assert jax.grad(lambda w: jaxops.fuse(last)(w).sum())(jnp.ones(2)).tolist() == [1000] * 2


@slow
@pytest.mark.usefixtures("either_way")
def test_an_element_that_takes_no_step_gets_no_gradient_from_one():
    def growing(x, w):
        return lax.while_loop(lambda x: x < 3, lambda x: x * jnp.sqrt(w), x)

    fused = jaxops.fuse(jax.vmap(growing))
    gradients = jax.grad(lambda *xs: fused(*xs).sum(), (0, 1))(
        jnp.array([5.0, 2]), jnp.array([0.0, 4])
    )
    assert [each.tolist() for each in gradients] == [[1, 2], [0, 0.5]]


def test_explain_gives_a_loops_steps():
    report = str(jaxops.explain(jaxops.fuse(gated), abstract(50, 8), abstract(8)))
    assert "jaxops_loop:" in report and "takes 50 steps" in report and "tanh" in report

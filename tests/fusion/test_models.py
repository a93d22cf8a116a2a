"""What matters only in a whole model: where regions end, and where `fuse` may stand."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import jaxops
from tests import hlo
from tests.fusion.checks import abstract, assert_same, uniform, with_gradients
from tests.transformations.meshes import make_mesh, place

pytestmark = pytest.mark.usefixtures("every_power")
X, W, MATRIX = abstract(2048, 1024), abstract(1024), abstract(1024, 1024)
WHOLE = "f32[2048,1024]"
BOTH = ["jaxops_fused", "jaxops_fused_backward"]


def rms(x, w):
    return x * lax.rsqrt((x * x).mean(-1, keepdims=True)) * w


def explain(function, *args):
    return jaxops.explain(jaxops.fuse(function), *args)


def whole_arrays(launch, size=X.size):
    """The types of the arrays of that size that it reads and writes."""
    arrays = hlo.parsed(" ".join([*launch.reads, *launch.writes]))
    return sorted(x.dtype for x in arrays if x.size == size)


def test_a_bias_and_a_residual_go_into_the_norm_and_so_does_the_biass_gradient():
    def block(x, matrix, bias, w):
        total = x + (x @ matrix + bias)
        return total, rms(total, w)

    report = explain(block, X, MATRIX, W, W)
    assert (len(report.forward), len(report.backward)) == (1, 1)
    assert report.backward[0].writes.count("f32[1,1024]") == 2


def test_siblings_share_a_kernel():
    report = explain(lambda x, a, b: (rms(x, a), jnp.tanh(x * b), jax.nn.softmax(x)), X, W, W)
    assert [launch.reads.count(WHOLE) for launch in report.forward] == [1]
    assert [launch.writes.count(WHOLE) for launch in report.backward] == [1]


@pytest.mark.usefixtures("every_trial_won")
def test_siblings_share_a_kernel_that_the_first_reader_cannot():
    def layer(x, v):
        s = v @ jax.nn.softmax(x)
        return rms(x, s), rms(x, s[::-1].cumsum())

    report = explain(layer, X, abstract(X.shape[0]))
    assert [launch.reads.count(WHOLE) for launch in report.forward] == [1, 1]


@pytest.mark.usefixtures("every_trial_won")
def test_siblings_that_would_not_fit_are_kept_whole():
    report = explain(lambda x, ws: [rms(x + a, b) for a, b in ws], X, [(W, W)] * 10)
    assert 1 < len(report.forward) < 10
    assert sum(launch.writes.count(WHOLE) for launch in report.forward) == 10


MASKS = {
    "tril": lambda: jnp.tril(jnp.ones(X.shape, bool)),
    "a band": lambda: abs(jnp.arange(2048)[:, None] - jnp.arange(1024)) < 100,
    "floats": lambda: jnp.triu(jnp.ones(X.shape), 1) == 0,
}


def attending_twice(mask):
    def model(x, matrix):
        visible = mask()
        for _ in range(2):
            x = jax.nn.softmax(jnp.where(visible, x @ matrix, -1e9))
        return x, jnp.where(visible, x @ matrix, 0)

    return model


@pytest.mark.parametrize("name", MASKS)
def test_a_mask_that_layers_share_is_never_stored(name):
    report = explain(attending_twice(MASKS[name]), X, MATRIX)
    assert [whole_arrays(each) for each in report.forward] == [["f32"] * 2] * 2
    assert [whole_arrays(each) for each in report.backward] == [["f32"] * 3] * 2


@pytest.mark.emulated
@pytest.mark.usefixtures("every_region")
def test_a_repeated_mask_keeps_its_values():
    model = attending_twice(lambda: jnp.tril(jnp.ones((8, 16), bool)))
    assert_same(model, uniform(8, 16), uniform(16, 16))


def test_a_table_of_frequencies_is_left_for_xla_to_fold():
    def angles(x):
        return x * 1e4 ** -(jnp.arange(1024) / 1024) + 1e4 ** np.float32(np.arange(1024) / 1024)

    assert hlo.kernels(jaxops.fuse(angles), X) == []


def with_dropout(x, residual, w, key):
    kept = jax.random.bernoulli(key, 0.9, x.shape)
    return rms(residual + jnp.where(kept, x / 0.9, 0), w)


def test_dropout_costs_a_byte_an_element():
    report = explain(with_dropout, X, X, W, jax.random.key(0))
    assert [whole_arrays(each) for each in report.forward] == [["bool", "f32", "f32", "f32"]]
    assert report.residual_bytes < (4 + 4 + 1.1) * X.size


@pytest.mark.usefixtures("every_region")
def test_dropout_drops_the_same_elements():
    x, key = uniform(8, 16), jax.random.key(0)
    assert_same(lambda x, w: with_dropout(x, x, w, key), x, uniform(16))


def loss(parameters, x):
    for w, matrix in parameters:
        x = jaxops.clip(rms(x, w) @ matrix, 0.0, 6.0) ** 1.5
    return jax.nn.logsumexp(x, -1).mean()


def training(loss):
    def step(parameters, x):
        gradients = jax.grad(loss)(parameters, x)
        norm = jnp.sqrt(sum((g * g).sum() for g in jax.tree.leaves(gradients)))
        return jax.tree.map(lambda p, g: p - g / norm, parameters, gradients)

    return step


def in_a_scan(step):
    return lambda parameters, x: lax.scan(lambda p, _: (step(p, x), None), parameters, length=2)


@pytest.mark.parametrize("around", [lambda step: step, jax.jit, in_a_scan], ids=["", "jit", "scan"])
@pytest.mark.parametrize("inner", [loss, jaxops.fuse(loss)], ids=["plain", "fused"])
def test_around_a_training_step_it_changes_nothing(inner, around):
    def work(function):
        operations = hlo.operations(hlo.lower(function, [(W, MATRIX)] * 2, X))
        return sorted(op for op in operations if any(y.size >= X.size for y in op.results))

    step = around(training(inner))
    assert work(jaxops.fuse(step)) == work(step)


def test_explain_says_where_it_belongs():
    report = explain(training(loss), [(W, MATRIX)], X)
    assert any("put fuse inside grad" in each.reason for each in report.left_to_xla)


def test_what_comes_before_a_gradient_is_fused():
    def step(w, x):
        x = jax.nn.standardize(x)
        return jax.grad(lambda w: (x @ w).sum())(w)

    assert hlo.kernels(jaxops.fuse(step), MATRIX, X) == ["jaxops_fused"]


@pytest.mark.parametrize("scope", ["conv_transpose(3x3)", "jvp(x)"])
def test_a_scope_is_not_taken_for_a_derivative(scope):
    assert hlo.kernels(jaxops.fuse(jax.named_scope(scope)(rms)), X, W) == ["jaxops_fused"]


def test_a_loop_after_a_gradient_is_fused():
    force = jax.grad(lambda q: -(q**4).sum())

    def leapfrog(q, p):
        def step(_, state):
            return (q := state[0] + state[1] / 16), state[1] + force(q) / 16

        return lax.fori_loop(0, 20, step, (q, p + force(q) / 32))

    assert hlo.kernels(jaxops.fuse(leapfrog), W, W) == ["jaxops_loop"]
    assert_same(leapfrog, uniform(8, high=1), uniform(8, high=1, seed=1), tolerance=1e-4)


def projected(x, matrix):
    return jax.nn.softmax(x @ matrix)


def by_hand(differentiates):
    """The gradients are twice the true ones, which shows that the rule has run."""
    function = jax.custom_vjp(projected)

    def backward(saved, g):
        x, matrix, y = saved
        if differentiates:
            return jax.vjp(projected, x, matrix)[1](2 * g)
        dz = 2 * y * (g - (g * y).sum(-1, keepdims=True))
        return dz @ matrix.T, x.T @ dz

    function.defvjp(lambda x, m: (y := projected(x, m), (x, m, y)), backward)
    return function


@jax.custom_jvp
def with_a_tangent(x, matrix):
    return projected(x, matrix)


@with_a_tangent.defjvp
def _(primals, tangents):
    y, dz = with_a_tangent(*primals), 2 * (tangents[0] @ primals[1] + primals[0] @ tangents[1])
    return y, y * (dz - (dz * y).sum(-1, keepdims=True))


# Each with the kernels of a step.
RULES = {
    "custom_vjp": (by_hand(False), 2),
    "a rule that differentiates": (by_hand(True), 1),
    "custom_jvp": (with_a_tangent, 1),
}


@pytest.mark.parametrize("name", RULES)
def test_the_inside_of_a_custom_rule_is_fused(name):
    function, kernels = RULES[name]
    assert hlo.kernels(jaxops.fuse(function), X, MATRIX) == ["jaxops_fused"]
    assert len(hlo.kernels(with_gradients(jaxops.fuse(function)), X, MATRIX)) == kernels


UNDER = {
    "grad": with_gradients,
    "twice": lambda f: with_gradients(lambda *args: with_gradients(f)(*args)[1]),
    "frozen": lambda f: lambda x, matrix: with_gradients(lambda x: f(x, matrix))(x),
    "vmap": lambda f: lambda x, m: with_gradients(jax.vmap(f, (0, None)))(jnp.stack([x, -x]), m),
    "checkpoint": lambda f: with_gradients(jax.checkpoint(f)),
}


@pytest.mark.usefixtures("every_region")
@pytest.mark.parametrize("under", UNDER)
@pytest.mark.parametrize("name", RULES)
@pytest.mark.slow
def test_the_rule_still_holds(name, under):
    assert_same(RULES[name][0], uniform(4, 8), uniform(8, 8), under=UNDER[under], tolerance=1e-4)


def test_explain_names_the_rule_that_ends_a_region():
    report = explain(lambda x, w, matrix: with_a_tangent(rms(x, w), matrix), X, W, MATRIX)
    assert report.forward[0].notes[0].startswith("ends at with_a_tangent,")


@pytest.mark.usefixtures("every_region", "emulated_cpu")
@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_the_inside_of_a_shard_map_is_fused(kind, check_vma):
    specs = P("rows", "columns"), P("columns")

    @jax.shard_map(in_specs=specs, out_specs=specs[0], check_vma=check_vma)
    def function(x, w):
        return lax.pmean(rms(x, w), "rows") + x

    with jax.set_mesh(mesh := make_mesh(kind)):
        args = place(mesh, [uniform(8, 16), uniform(16)], specs)
        assert set(hlo.kernels(with_gradients(jaxops.fuse(function)), *args)) == set(BOTH)
        assert_same(function, *args)


def deep(count):
    def model(x, layers):
        for w, matrix in layers:
            x = x + jax.nn.gelu(rms(x, w) @ matrix + w)
        return x

    return jaxops.fuse(model), X, [(W, MATRIX)] * count


def test_equal_layers_share_their_source():
    def sources(function, *args):
        return hlo.lower(with_gradients(function), *args).as_text().count("struct Spec {")

    assert 0 < sources(*deep(12)) == sources(*deep(3))


@pytest.mark.usefixtures("every_trial_won")
def test_the_report_on_a_model_fits_a_screen():
    def model(x, layers):
        for w, matrix in layers:
            x = rms(jnp.sort(rms(x, w)), w) @ matrix
        return x

    widths = range(1024, 1024 + 21 * 8, 8)
    layers = [(abstract(n), abstract(n, n + 8)) for n in widths]
    report = explain(model, X, layers)
    lines = str(report).splitlines()
    assert len(report.forward) == 42
    assert lines[0].startswith("forward: 42 jaxops kernels")
    assert re.match(r" +2 x .* rsqrt.* on f32\[2048,1184\], from test_models.py:\d+$", lines[1])
    assert lines[7].startswith("  and 15 more, which move ")
    assert len(lines) <= 24
    assert lines[-1].endswith("such)")

"""A region beside what XLA would merge with it, and what a kernel does to fit its neighbours."""

import re

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import jaxops
from tests import hlo
from tests.fusion.checks import abstract, assert_same, uniform, with_gradients
from tests.fusion.neighbours import BOTH, MATRIX, ORDER, W, X, in_place, rms
from tests.transformations.meshes import make_mesh, place


def with_a_rule(function):
    function = jax.custom_jvp(function)
    function.defjvp(lambda xs, ts: (function(*xs), ts[0].cumsum(0)))
    return function


WALLS = {
    "after a gather": lambda x, w, i: rms(x[i], w),
    "before a scatter": lambda x, w, i: jax.ops.segment_sum(rms(x, w), i, 10),
    "after noise": lambda x, w, i: rms(x + jax.random.normal(jax.random.key(0), x.shape), w),
    "before a cumsum": lambda x, w, i: (x**w).cumsum(0),
    "in a map": lambda x, w, i: lax.map(lambda x: rms(x, w), x.reshape(2, -1, len(w))),
    "in a custom rule": lambda x, w, i: with_a_rule(lambda x: rms(x, 2.0))(x[i]),
    "after an unrolled scan": lambda x, w, i: jnp.polyval(w[:16], x[i]),
    "after a long one": lambda x, w, i: lax.scan(
        lambda h, c: (h * c + 1, None), x[i], w[:64], unroll=True
    )[0],
}


@pytest.mark.parametrize("name", WALLS)
def test_no_kernel_stands_where_xla_would_store_nothing(name):
    fused = jaxops.fuse(WALLS[name])
    assert hlo.kernels(fused, X, W, ORDER) == hlo.kernels(with_gradients(fused), X, W, ORDER) == []


def test_a_function_with_no_kernel_reaches_xla_as_it_was_written():
    def lowered(function):
        text = hlo.lower(with_gradients(function), X, W, ORDER).as_text()
        return re.findall(r"stablehlo\.\w+|call", text)

    function = WALLS["after an unrolled scan"]
    assert lowered(jaxops.fuse(function)) == lowered(function)


def test_explain_gives_the_bytes_of_both():
    def numbers(text):
        return [float(x) * 1e6 / (4 * X.size) for x in re.findall(r"([\d.]+) MB", text)]

    (launch,) = jaxops.explain(jaxops.fuse(rms), X, W).forward
    assert numbers(launch.notes[-1]) == pytest.approx([5, 7], abs=0.02)
    left = jaxops.explain(jaxops.fuse(WALLS["after a gather"]), X, W, ORDER).left_to_xla
    (reason,) = (each.reason for each in left if "merges with the gather" in each.reason)
    assert numbers(reason) == pytest.approx([4, 2, 1], abs=0.02)


def test_a_region_starts_again_at_an_array_that_xla_stores():
    def model(x, w, i, matrix):
        h = x[i] + w
        return rms(h, w) @ matrix + h

    (launch,) = jaxops.explain(jaxops.fuse(model), X, W, ORDER, MATRIX).forward
    assert "add" not in launch.operations


def test_a_gradient_may_make_up_for_what_a_product_would_have_added():
    fused = jaxops.fuse(lambda x, w, matrix: (h := x @ matrix + x, rms(h, w)))
    assert hlo.kernels(fused, X, W, MATRIX) == []
    assert hlo.kernels(with_gradients(fused), X, W, MATRIX) == BOTH


def residual(x, w, matrix):
    return jnp.sin(x + rms(x, w) @ matrix)


def by_token(x, w, matrix):
    return jax.vmap(lambda x: matrix @ jax.nn.gelu(matrix @ x + w))(x)


def by_head(x, w, matrix):
    heads = rms(x.reshape(2, -1, 2, len(w)), w)
    return jnp.einsum("bthd,bhde->bhte", heads, jnp.tile(matrix, (2, 2, 1, 1)))


def test_a_later_readers_gradient_is_added_in_the_backward_kernel():
    def block(x, w, matrix):
        return x + rms(x, w) @ matrix

    (launch,) = jaxops.explain(jaxops.fuse(block), X, W, MATRIX).backward
    assert launch.reads.count("f32[8192,1024]") == 3


def test_a_product_does_the_transposes_beside_it():
    assert hlo.kernels(with_gradients(jaxops.fuse(by_token)), X, W, MATRIX) == BOTH


def test_a_kernel_writes_in_the_order_that_a_product_reads():
    lowered = hlo.lower(jaxops.fuse(by_head), X, W, MATRIX).as_text()
    assert "result_layouts = [dense<[3, 1, 2, 0]>" in lowered


def test_a_result_that_is_returned_twice_would_be_copied_and_its_cotangents_added():
    fused = jaxops.fuse(lambda x, w: (rms(x, w),) * 2)
    assert hlo.kernels(fused, X, W) == hlo.kernels(with_gradients(fused), X, W) == []


def narrowed(x, w, matrix):
    return rms((x @ matrix).astype("bfloat16").astype("float32"), w)


def narrowed_halves(x, w, matrix):
    a, b = jnp.split((x @ matrix).astype("bfloat16"), 2, -1)
    return a.astype("float32") * b.astype("float32") * w[: a.shape[-1]]


@pytest.mark.parametrize("function", [narrowed, narrowed_halves])
def test_a_narrower_cast_is_saved_in_place_of_what_only_the_region_needs(function):
    report = jaxops.explain(jaxops.fuse(function), X, W, MATRIX)
    assert report.backward
    assert report.residual_bytes == pytest.approx((4 + 2) * X.size + 4 * MATRIX.size, rel=0.01)


@pytest.mark.emulated
@pytest.mark.usefixtures("every_region")
@pytest.mark.parametrize(
    "function", [narrowed, pytest.param(narrowed_halves, marks=pytest.mark.slow)]
)
def test_a_saved_cast_keeps_the_gradients(function):
    assert_same(function, uniform(8, 16), uniform(16), uniform(16, 16) / 8, tolerance=2**-7)


@pytest.mark.emulated
@pytest.mark.usefixtures("every_region")
@pytest.mark.parametrize(
    "width", [24, *(pytest.param(n, marks=pytest.mark.slow) for n in (17, 131, 1000))]
)
@pytest.mark.parametrize("function", [residual, by_token, by_head, in_place])
def test_all_that_keeps_values_and_gradients(function, width):
    matrix = uniform(width, width, low=-1, high=1) / width**0.5
    assert_same(function, uniform(12, width), uniform(width), matrix, tolerance=1e-4)


@pytest.mark.parametrize(("rows", "launches"), [(32, False), (128, True)])
def test_kernels_between_convolutions_must_outlast_their_launches(rows, launches):
    def layer(x, weights, w):
        def convolve(x):
            layouts = "NHWC", "HWIO", "NHWC"
            return lax.conv_general_dilated(x, weights, (1, 1), "SAME", dimension_numbers=layouts)

        return convolve(rms(convolve(x), w))

    args = abstract(rows, 32, 32, 64), abstract(3, 3, 64, 64), abstract(64)
    report = jaxops.explain(jaxops.fuse(layer), *args)
    assert bool(report.forward) == launches
    assert ("longer to launch" in str(report)) != launches


@pytest.mark.emulated
@pytest.mark.usefixtures("every_region")
@pytest.mark.parametrize("reverse", [False, True])
def test_a_short_unrolled_scan_is_straight_code(reverse):
    def function(x, cs):
        def step(h, c):
            return jnp.tanh(h * c + x), h.sum(1)

        h, sums = lax.scan(step, x, cs, reverse=reverse, unroll=True)
        return jax.nn.softmax(h * jnp.polyval(cs[:, 0], x)), sums

    args = uniform(4, 16), uniform(3, 16)
    assert set(hlo.kernels(jaxops.fuse(function), *args)) == {"jaxops_fused"}
    assert_same(function, *args)


@pytest.mark.usefixtures("every_region")
@pytest.mark.parametrize("kind", ["explicit", "manual"])
def test_an_operand_that_a_region_shards_stays_as_it_was_for_later_readers(kind, emulated_cpu):
    @jax.custom_jvp
    def weighted(x, y):
        return (x * y).sum(-1, keepdims=True)

    weighted.defjvp(lambda xs, ts: (weighted(*xs), weighted(ts[0], xs[1]) + weighted(xs[0], ts[1])))

    def function(x, y):
        return x * y / weighted(x, y), x.cumsum(0)

    with jax.set_mesh(mesh := make_mesh("explicit")):
        rows = 8 if kind == "explicit" else 8 // mesh.shape["rows"]
        args = place(mesh, [uniform(rows, 16), uniform(8, 16)], [P(), P("rows")])
        mapped = jax.shard_map(function, in_specs=(P(), P("rows")), out_specs=(P("rows"), P()))
        assert_same(function if kind == "explicit" else mapped, *args, under=lambda f: f)


def test_a_report_does_not_depend_on_an_earlier_one():
    fused = jaxops.fuse(rms)
    before = jaxops.explain(lambda x, w: fused(*lax.stop_gradient((x, w))), X, W)
    jaxops.explain(fused, X, W)
    after = jaxops.explain(lambda x, w: fused(*lax.stop_gradient((x, w))), X, W)
    assert before.forward[0].notes == after.forward[0].notes


@pytest.mark.usefixtures("every_region")
def test_a_replicated_value_keeps_its_own_region_in_a_shard_map(emulated_cpu):
    def function(x, w, labels):
        is_chosen = jnp.arange(16) == labels[:, None]
        return rms(x * w, 1.0) + rms(x, 2.0), jax.nn.softmax(x * w, where=is_chosen | (x > 1))

    with jax.set_mesh(mesh := make_mesh("explicit")):
        args = uniform(8, 16), uniform(16 * mesh.shape["rows"]), jnp.arange(8)
        specs = P(), P("rows"), P()
        mapped = jax.shard_map(function, in_specs=specs, out_specs=P("rows"))
        assert_same(mapped, *place(mesh, args, specs))


@pytest.mark.emulated
@pytest.mark.usefixtures("every_region")
def test_a_gradient_is_written_in_the_type_that_its_product_multiplies():
    def function(x, matrix):
        algorithm = lax.DotAlgorithmPreset.BF16_BF16_F32
        return jax.nn.softmax(jnp.dot(x, matrix, precision=algorithm))

    args = uniform(8, 16), uniform(16, 16) / 8
    assert jaxops.explain(jaxops.fuse(function), *args).backward[0].writes == ("bf16[8,16]",)
    assert_same(function, *args, under=lambda f: lambda *xs: jax.jvp(f, xs, xs))
    assert_same(function, *args, tolerance=2**-9)


def test_the_transpose_of_a_region_that_loses_is_no_kernel():
    x, fused = abstract(8, 16), jaxops.fuse(lambda x: x - x.mean(1, keepdims=True))
    assert hlo.kernels(jax.linear_transpose(fused, x), x) == []


def test_an_argument_that_is_returned_too_gets_both_cotangents_in_one_kernel():
    def block(x, w):
        return jax.nn.standardize(x) * w, x

    x, w = uniform(2048, 1024), uniform(1024)
    assert_same(block, x, w, tolerance=1e-3)
    operations = hlo.operations(hlo.lower(with_gradients(jaxops.fuse(block)), x, w))
    backward = next(k for k, op in enumerate(operations) if op.name == "jaxops_fused_backward")
    assert "stablehlo.add" not in [op.name for op in operations[backward:]]


@pytest.mark.parametrize(
    ("is_made", "is_stopped", "kernels"),
    [(True, False, BOTH), (False, True, BOTH), (False, False, [])],
)
def test_no_large_gradient_waits_for_that_of_a_deeper_weight(is_made, is_stopped, kernels):
    def loss(logits, x, matrix):
        logits = logits @ matrix if is_made else logits
        scales = (x @ matrix @ matrix[:, :2]).cumsum(1)[:, 1:] @ matrix[:1, :1]
        scales = lax.stop_gradient(scales) if is_stopped else scales
        return jax.nn.logsumexp(logits * scales, 1)

    assert hlo.kernels(with_gradients(jaxops.fuse(loss)), X, X, MATRIX) == kernels

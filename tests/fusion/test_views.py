"""Slices, concatenations, reshapes, reversals and transposes inside a kernel."""

import itertools

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import jaxops
from tests import hlo
from tests.fusion.checks import abstract, assert_close, assert_same, jit, uniform, with_gradients
from tests.transformations.meshes import make_mesh, place

SHAPE = 3, 12, 4, 16
MOVES = "slice", "concatenate", "pad", "reverse"


def rms(x, w):
    return x * lax.rsqrt((x * x).mean(-1, keepdims=True)) * w


def angles(x, count):
    return jnp.arange(x.shape[1])[:, None, None] * 0.9 ** jnp.arange(count)


def rope(x, w):
    (a, b), angle = jnp.split(x, 2, -1), angles(x, x.shape[-1] // 2)
    cos, sin = jnp.cos(angle).astype(x.dtype), jnp.sin(angle).astype(x.dtype)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)


def rotate_half(x, w):
    half = x.shape[-1] // 2
    return x * w + jnp.concatenate([-x[..., half:], x[..., :half]], -1) * (1 - w)


def interleaved(x, w):
    a, b, cos, sin = x[..., ::2], x[..., 1::2], w[::2], w[1::2]
    return jnp.stack([a * cos - b * sin, b * cos + a * sin], -1).reshape(x.shape)


def in_pairs(x, w):
    pairs = x.reshape(*x.shape[:-1], -1, 2)
    return x * w + jnp.stack([-pairs[..., 1], pairs[..., 0]], -1).reshape(x.shape)


def partly(x, w):
    half = x.shape[-1] // 2
    return jnp.concatenate([interleaved(x[..., :half], w[:half]), x[..., half:]], -1)


def group_norm(x, w):
    groups = x.reshape(len(x), -1, 4, x.shape[-1] // 4)
    return jax.nn.relu(jax.nn.standardize(groups, (1, 3)).reshape(x.shape) * w)


def repeated_statistics(x, w):
    mean = x.reshape(*x.shape[:-1], 4, -1).mean((1, 2, 4))
    return (x - jnp.repeat(mean, x.shape[-1] // 4, 1)[:, None, None]) * w


def unequal(x, w):
    width = x.shape[-1]
    return jnp.split(jnp.tanh(x + w), [width // 2, 3 * width // 4], -1)


def counting(x, w):
    a, b = jnp.split(x * jnp.arange(x.shape[-1], dtype=x.dtype) / 8, 2, -1)
    return a * jnp.sin(b)


def gated_by_a_maximum(x, w):
    a, b = jnp.split(jax.nn.softmax(x * w), 2, -1)
    return a * b


# Each takes an array of rank 4 and a weight for its last axis.
LAYERS = {
    "packed SwiGLU": lambda x, w: jax.nn.silu(x[..., : len(w) // 2]) * x[..., len(w) // 2 :],
    "RoPE": rope,
    "RoPE with rotate_half": rotate_half,
    "interleaved RoPE": interleaved,
    "RoPE on a last axis of pairs": in_pairs,
    "RoPE on part of a head": partly,
    "a norm and RoPE": lambda x, w: rope(rms(x, w), w),
    "group norm": group_norm,
    "statistics that are repeated": repeated_statistics,
    "a split into unequal parts": unequal,
    "an iota across parts": counting,
    "a maximum across parts": gated_by_a_maximum,
    "parts of a middle axis": lambda x, w: rms(x[:, :, 0] * x[:, :, 3], w),
    "a stack": lambda x, w: jnp.stack([rms(x, w), jnp.tanh(x)], 1),
    "a roll by half": lambda x, w: rms(jnp.roll(x, len(w) // 2, -1), w),
    "a pad": lambda x, w: jnp.pad(rms(x, w), [(0, 0)] * 3 + [(0, len(w))], constant_values=2),
    "a reversed row": lambda x, w: rms(x, w)[..., ::-1] * x,
    "reversed rows": lambda x, w: jnp.flip(jax.nn.softmax(x * w), 1) + x,
    "a repeat": lambda x, w: rms(jnp.repeat(x, 2, 2) * jnp.arange(8)[:, None].astype(x.dtype), w),
    "a shift": lambda x, w: jax.nn.log_softmax(x[:, 1:] * w),
    "a transposed operand": lambda x, w: rms(x.transpose(0, 2, 1, 3), w),
    "a transposed result": lambda x, w: rope(rms(x, w), w).transpose(2, 0, 1, 3),
    "an operator on parts": lambda x, w: jaxops.clip(x + w, 1.5, 3.0)[..., ::2] * x[..., 1::2],
}


def arguments(dtype="float32"):
    return uniform(*SHAPE, dtype=dtype), uniform(SHAPE[-1], dtype=dtype)


@pytest.mark.usefixtures("every_region")
@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.thorough
def test_a_layer_with_views_has_its_values_and_gradients(name):
    assert_same(LAYERS[name], *arguments(), tolerance=2e-4)


@pytest.mark.slow
@pytest.mark.emulated
@pytest.mark.usefixtures("every_region")
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-4), ("float64", 1e-6)])
@pytest.mark.parametrize("name", LAYERS)
def test_the_kernels_give_them_too(name, dtype, tolerance):
    with jax.enable_x64(dtype == "float64"):
        assert_same(LAYERS[name], *arguments(dtype), tolerance=tolerance)


def tangents(fn):
    return lambda x, w: jax.jvp(fn, (x, w), (jnp.cos(x), jnp.sin(w)))


def twice(fn):
    return with_gradients(lambda *args: with_gradients(fn)(*args)[1])


def mapped(axis):
    return lambda fn: (
        lambda x, w: with_gradients(jax.vmap(fn, (axis, None)))(jnp.stack([x, 2 * x], axis), w)
    )


UNDER = {"jvp": tangents, "twice": twice, "vmap": mapped(0), "vmap inside": mapped(2)}


@pytest.mark.slow
@pytest.mark.emulated
@pytest.mark.usefixtures("every_region")
@pytest.mark.parametrize("under", UNDER)
@pytest.mark.parametrize("name", LAYERS)
def test_views_hold_under_transformations(name, under):
    assert_same(LAYERS[name], *arguments(), under=UNDER[under], tolerance=2e-3)


@pytest.mark.parametrize("name", LAYERS)
def test_xla_moves_no_large_array(name):
    x, w = abstract(32, 1024, 4, 128, dtype="bfloat16"), abstract(128, dtype="bfloat16")
    fused = jaxops.fuse(LAYERS[name])

    def step(x, w, cotangent):
        result, pullback = jax.vjp(fused, x, w)
        return result, pullback(cotangent)

    operations = hlo.operations(hlo.lower(step, x, w, jax.eval_shape(fused, x, w)))
    large = {op.name for op in operations if any(y.size > x.size / 8 for y in op.results)}
    assert large >= {"jaxops_fused", "jaxops_fused_backward"}
    assert not large & {f"stablehlo.{move}" for move in (*MOVES, "add", "multiply")}


@pytest.mark.emulated
@pytest.mark.usefixtures("every_region")
@pytest.mark.parametrize("channels", [2, 10])
def test_a_groups_few_channels_do_not_narrow_the_packs(channels):
    x, w = uniform(2, 8, 16, 4 * channels), uniform(4 * channels)
    assert_same(group_norm, x, w, tolerance=2e-4)
    launches = hlo.calls(hlo.lower(with_gradients(jaxops.fuse(group_norm)), x, w))
    arrays = [array for each in launches for array in (*each.operands, *each.results)]
    assert {array.shape[-2:] for array in arrays if len(array.shape) > 1} == {(4, channels)}


@pytest.mark.emulated
@pytest.mark.usefixtures("every_region")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_later_round_reads_the_sum_that_an_earlier_one_wrote(dtype):
    def layer(x, residual):
        total = x + residual
        return total, jax.nn.standardize(total.astype("float32"), 0)

    args = uniform(64, 8, dtype=dtype), uniform(64, 8, dtype=dtype, seed=1)
    actual = jaxops.fuse(layer)(*args)
    assert_close(actual, (args[0] + args[1], layer(actual[0], 0)[1]), 1e-4)
    first, *later = jaxops.explain(jaxops.fuse(layer), *args).forward
    whole = first.reads[0]
    assert [each.reads.count(whole) for each in (first, *later)] == [2] + [1] * len(later)


def test_explain_counts_only_the_parts_that_a_kernel_moves():
    x, w = abstract(64, 1024, 4, 128), abstract(128)
    for name, passes in ("parts of a middle axis", 0.75), ("interleaved RoPE", 2):
        (launch,) = jaxops.explain(jaxops.fuse(LAYERS[name]), x, w).forward
        assert launch.bytes_moved == pytest.approx(4 * x.size * passes, rel=0.01)


SPLIT = {"rows": P("rows"), "heads": P("rows", None, "columns"), "last": P(*[None] * 3, "columns")}


@pytest.mark.slow
@pytest.mark.usefixtures("every_region", "emulated_cpu")
@pytest.mark.parametrize(
    ("kind", "split"),
    [*itertools.product(["auto", "explicit"], ["rows", "heads"]), ("auto", "last")],
)
@pytest.mark.parametrize("name", ["packed SwiGLU", "interleaved RoPE", "a norm and RoPE"])
def test_views_hold_on_a_mesh(name, kind, split):
    args = uniform(4, *SHAPE[1:]), uniform(SHAPE[-1])
    expected = jax.device_get(jit(with_gradients(LAYERS[name]))(*args))
    with jax.set_mesh(mesh := make_mesh(kind)):
        args = place(mesh, args, [SPLIT[split], P()])
        compiled = jit(with_gradients(jaxops.fuse(LAYERS[name]))).lower(*args).compile()
        assert_close(jax.device_get(compiled(*args)), expected, 2e-4)
    large = [x for x in hlo.compiled_calls(compiled) if x.results[0].size >= args[0].size // 16]
    # Neighbours that rotate together lie on one device. Halves do not.
    assert len(large) == (0 if split == "last" and name != "interleaved RoPE" else 2)
    assert split == "last" or set(hlo.collectives(compiled)) <= {"all-reduce"}


MASKED = {
    "a flip before": lambda x, w: jaxops.maximum((x + w)[:, ::-1], 2.5),
    "a flip of the last axis": lambda x, w: jaxops.clip(x[..., ::-1], 0.75, 1.5) * 2,
    "a flip after": lambda x, w: (jaxops.minimum(x, 1.0) * w)[::-1, ..., ::-1],
    "a transpose": lambda x, w: jaxops.maximum((x * 2).swapaxes(1, 2), 2.5) * w,
}


@pytest.mark.slow
@pytest.mark.emulated
@pytest.mark.usefixtures("every_region")
@pytest.mark.parametrize("name", MASKED)
def test_an_operators_mask_follows_a_view(name):
    x, w = uniform(*SHAPE), uniform(SHAPE[-1])
    assert len(hlo.kernels(with_gradients(jaxops.fuse(MASKED[name])), x, w)) == 2
    assert_same(MASKED[name], x, w, tolerance=2e-4)
    assert_same(MASKED[name], x, w, under=lambda f: lambda *xs: jax.jvp(f, xs, xs))

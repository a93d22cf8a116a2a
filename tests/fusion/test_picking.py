"""`take_along_axis` in a kernel gives the very element, and shows its indices to `checkify`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify
from jax.sharding import PartitionSpec as P

import jaxops
from tests import hlo
from tests.fusion.checks import assert_same, jit, uniform, with_gradients
from tests.operators.harness import assert_identical
from tests.transformations import meshes

slow = pytest.mark.slow
pytestmark = pytest.mark.usefixtures("every_region")

ROW = [-0.0, 0.0, np.nan, np.inf, -np.inf, 1.5, -2.0, -0.0]
LABELS = np.arange(8, dtype="int32")[:, None]


def picked(x, labels):
    return jnp.take_along_axis(-x, labels, -1)


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize(
    "dtype", ["float32", *(pytest.param(t, marks=slow) for t in ("bfloat16", "float16", "float64"))]
)
def test_each_special_value_is_picked_from_among_the_others(dtype):
    with jax.enable_x64(dtype == "float64"):
        x, fused = jnp.array([ROW] * 8, dtype), jaxops.fuse(picked)
        assert "stablehlo.gather" not in {
            op.name for op in hlo.operations(hlo.lower(fused, x, LABELS))
        }
        expected = -np.array(ROW, x.dtype)[:, None]
        assert_identical(jit(fused)(x, LABELS), expected)
        assert_identical(jit(lambda x: jax.vjp(lambda x: fused(x, LABELS), x)[0])(x), expected)
        assert_identical(jit(jax.vmap(fused, (0, None)))(jnp.stack([x, x]), LABELS)[1], expected)


@slow
def test_a_sharded_row_keeps_them_too(emulated_cpu):
    with jax.set_mesh(mesh := meshes.make_mesh("auto")):
        specs = P("rows", "columns"), P("rows")
        args = meshes.place(mesh, [jnp.array([ROW] * 8), LABELS], specs)
        compiled = jit(jaxops.fuse(picked)).lower(*args).compile()
    assert hlo.compiled_calls(compiled) and set(hlo.collectives(compiled)) == {"all-reduce"}
    assert_identical(compiled(*args), -np.array(ROW, "float32")[:, None])


@pytest.mark.parametrize("under", [lambda f: f, jaxops.fuse], ids=["alone", "nested"])
def test_checkify_reports_an_index_out_of_range(under):
    def loss(x, labels):
        return picked(jax.nn.log_softmax(x), labels).sum()

    x, fused = uniform(8, 8), under(jaxops.fuse(loss))
    assert "jaxops_fused" in hlo.kernels(fused, x, LABELS)
    ours, theirs = (checkify.checkify(f, checkify.index_checks) for f in (fused, loss))
    assert ours(x, LABELS - 8)[0].get() is None
    assert "index 8 is out of bounds" in theirs(x, LABELS + 1)[0].get()
    assert ours(x, LABELS + 1)[0].get() == theirs(x, LABELS + 1)[0].get()


@pytest.mark.emulated
def test_a_column_of_a_normalised_row_is_picked_too():
    def losses(x):
        p = jax.nn.log_softmax(x)
        return (jnp.exp(p) * p).sum(-1), p[..., 0], p[..., -1:]

    x = uniform(3, 4, 40)
    assert hlo.kernels(with_gradients(jaxops.fuse(losses)), x) == [
        "jaxops_fused",
        "jaxops_fused_backward",
    ]
    assert_same(losses, x)


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize(
    "dtype",
    ["float32", *(pytest.param(t, marks=slow) for t in ("bfloat16", "int8", "uint32", "bool"))],
)
def test_argmax_and_argmin_find_nan_and_then_the_first_of_equals(dtype):
    def places(x, xp=jnp):
        return [f(x, axis) for f in (xp.argmax, xp.argmin) for axis in (0, 1)]

    values = ROW if dtype in ("float32", "bfloat16") else [0, 1, -1, 100, -128, 1]
    x = np.random.default_rng(0).choice(values, (300, 5)).astype(jnp.dtype(dtype))
    assert "stablehlo.reduce" not in {
        op.name for op in hlo.operations(hlo.lower(jaxops.fuse(places), x))
    }
    for ours, theirs in zip(jit(jaxops.fuse(places))(x), places(np.float64(x), np), strict=True):
        np.testing.assert_array_equal(ours, np.int32(theirs), strict=True)


@slow
@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_the_largest_of_a_sharded_row_is_found(kind, emulated_cpu):
    with jax.set_mesh(mesh := meshes.make_mesh(kind)):
        (x,) = meshes.place(mesh, [jnp.floor(4 * uniform(8, 32))], [P("rows", "columns")])
        np.testing.assert_array_equal(
            jit(jaxops.fuse(lambda x: (-x).argmax(1)))(x), np.argmin(x, 1)
        )

"""`take_along_axis` in a kernel gives the very element, and shows its indices to `checkify`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify
from jax.sharding import PartitionSpec as P

import jaxops
from tests import hlo
from tests.fusion.checks import jit, uniform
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

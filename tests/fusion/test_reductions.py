"""Regions with reductions, in the corners of JAX's transformations."""

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import PartitionSpec as P

import jaxops
from tests.fusion.checks import abstract, assert_close, assert_same, uniform, with_gradients
from tests.transformations.meshes import make_mesh, place

pytestmark = pytest.mark.usefixtures("every_region")


def test_statistics_are_saved_under_symbolic_shapes():
    x, spec = uniform(3, 5), abstract(*jax.export.symbolic_shape("rows, columns"))
    step = jax.jit(with_gradients(jaxops.fuse(jax.nn.standardize)))
    assert_close(jax.export.export(step)(spec).call(x), with_gradients(jax.nn.standardize)(x))


@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_a_region_without_operands_runs_on_a_mesh(kind, emulated_cpu):
    def fn(x):
        return x, (jnp.arange(8.0) * 2).sum(), jnp.sin(jnp.arange(16.0))

    mesh = make_mesh(kind)
    with jax.set_mesh(mesh):
        assert_same(fn, *place(mesh, [uniform(8)], [P("rows")]))

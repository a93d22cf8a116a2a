"""Regions with reductions, in the corners of JAX's transformations."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jaxops
from tests import hlo
from tests.fusion.checks import abstract, assert_close, assert_same, jit, uniform, with_gradients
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


def product(x):
    return (2 * x).prod(-1)


@pytest.mark.usefixtures("either_way")
def test_a_product_has_jaxs_gradient_beside_zeros_infinities_and_tiny_factors():
    values = 0, 0.75, -1.5, 1e-30, np.inf, np.nan
    x = np.float32(list(itertools.product(values, repeat=3)))
    x = x[(x == 1e-30).sum(1) < 2]  # JAX's own result would depend on the order of the factors.

    def gradient(function):
        return jax.grad(lambda x: function(x).sum())

    assert hlo.kernels(gradient(jaxops.fuse(product)), x) == ["jaxops_fused_backward"]
    np.testing.assert_allclose(
        jit(gradient(jaxops.fuse(product)))(x), jit(gradient(product))(x), 1e-6
    )


@pytest.mark.emulated
def test_a_product_has_jaxs_second_derivative_at_zeros():
    x = jnp.array([[0, 0, 2, 3], [0, 1, 2, 3], [1.0, 2, 3, 4]])
    assert_same(product, x, under=lambda f: jax.jacfwd(jax.grad(lambda x: f(x).sum())))


@pytest.mark.emulated
@pytest.mark.parametrize("axis", [0, 1, None])
def test_products_along_any_axes(axis):
    x = uniform(40, 70, low=0.95, high=1.05)
    assert_same(lambda x: x / x.prod(axis, keepdims=True), x, tolerance=1e-4)
    assert_same(lambda x: (x * 3).astype("int32").prod(axis), x)


@pytest.mark.emulated
def test_a_custom_rule_may_reduce_and_take_operands_of_lower_rank():
    @jax.custom_jvp
    def weighted(x, w):
        return (x * w).sum(1)

    weighted.defjvp(lambda xs, ts: (weighted(*xs), 2 * weighted(ts[0], xs[1]) + ts[1].sum()))

    def function(x, w):
        return jnp.tanh(x - weighted(jnp.sin(x), w)[:, None] / 8)

    x, w = uniform(8, 8), uniform(8)
    assert len(jaxops.explain(jaxops.fuse(function), x, w).forward) == 1
    assert_same(function, x, w)

"""Sums over all pairs of two sets of points."""

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import PartitionSpec as P

import jaxops
from tests import hlo
from tests.fusion.checks import (
    abstract,
    assert_close,
    assert_same,
    is_fused,
    jit,
    uniform,
    with_gradients,
)
from tests.transformations.meshes import make_mesh, place


def squares(x, y):
    return jnp.square(x[:, None] - y[None]).sum(2)


def forces(x, y, w):
    apart = y - x[:, None]
    strength = (jnp.sum(apart * apart, -1) + 0.1) ** -1.5 * w
    return (apart * strength[..., None]).sum(1), strength.sum()


PROGRAMS = {
    "kernel sum": lambda x, y, w: jnp.sum(w * jnp.exp(-squares(x, y)), 1),
    "as a product": lambda x, y, w: jnp.exp(-squares(x, y)) @ w,
    "over the first": lambda x, y, w: w * (x[:, 0] @ jnp.tanh(squares(x, y))),
    "density": lambda x, y, w: jax.nn.logsumexp(w - squares(x, y), 1),
    "smoother": lambda x, y, w: jax.nn.softmax(-squares(x, y)) @ w,
    "nearest": lambda x, y, w: jnp.linalg.norm(x[:, None] - y, axis=-1).min(1) * w[0],
    "largest difference": lambda x, y, w: (abs(x[:, None] - y).max(-1) * w).mean(),
    "with themselves": lambda x, y, w: jnp.exp(-squares(y, y)).sum(0) * w,
    "forces": forces,
}


@pytest.mark.parametrize(
    "coordinates", [3, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 8))]
)
@pytest.mark.parametrize("name", PROGRAMS)
def test_nothing_grows_with_the_number_of_pairs(name, coordinates):
    count = 2**17
    args = abstract(count + 8, coordinates), abstract(count, coordinates), abstract(count)
    lowered = hlo.lower(with_gradients(jaxops.fuse(PROGRAMS[name])), *args)
    assert hlo.calls(lowered)
    assert max(x.size for op in hlo.operations(lowered) for x in op.results) <= 256 * count


@pytest.mark.slow
@pytest.mark.emulated
@pytest.mark.usefixtures("every_region")
@pytest.mark.parametrize("shape", [(40, 70, 3), (64, 64, 2), (129, 37, 8)], ids=str)
@pytest.mark.parametrize("name", PROGRAMS)
def test_values_and_gradients_are_jaxs(name, shape):
    rows, columns, coordinates = shape
    args = uniform(rows, coordinates), uniform(columns, coordinates, seed=1), uniform(columns)
    step = jit(with_gradients(jaxops.fuse(PROGRAMS[name])))
    assert is_fused(step.trace(*args))
    # Operation by operation, since XLA may work a minimum out twice and then not find it.
    with jax.default_matmul_precision("highest"):
        assert_close(step(*args), with_gradients(PROGRAMS[name])(*args), tolerance=1e-4)


@pytest.mark.slow
@pytest.mark.usefixtures("every_region")
@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_one_set_may_be_sharded(kind, emulated_cpu):
    with jax.set_mesh(mesh := make_mesh(kind)):
        args = place(mesh, [uniform(64, 3), uniform(48, 3), uniform(48)], [P("rows"), P(), P()])
        assert_same(PROGRAMS["kernel sum"], *args, tolerance=1e-4)


def test_a_batch_of_sets():
    batched = jax.vmap(jaxops.fuse(PROGRAMS["density"]), (0, None, None))
    lowered = hlo.lower(
        with_gradients(batched), abstract(8, 4096, 3), abstract(4096, 3), abstract(4096)
    )
    assert max(x.size for op in hlo.operations(lowered) for x in op.results) < 4096**2


@pytest.mark.usefixtures("every_region")
def test_pairs_may_be_multiplied_by_their_own_transpose():
    def function(x):
        pairs = x[:, None] - 2 * x
        return jnp.einsum("ij,ji->i", pairs, pairs)

    assert_same(function, uniform(8))

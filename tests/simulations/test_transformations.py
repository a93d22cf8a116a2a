"""Loops of small arrays through XLA, under JAX's transformations, and under the sanitizers."""

import jax
import pytest
from jax.sharding import PartitionSpec as P

import jaxops
from benchmarks.workloads.simulations import selective_scan
from tests import hlo
from tests.fusion.checks import (
    assert_close,
    assert_same,
    jit,
    uniform,
    with_gradients,
)
from tests.fusion.looping import STEP, total, with_tangents
from tests.simulations.bodies import NESTED, SMALL, scanned
from tests.transformations import meshes

pytestmark = pytest.mark.slow

TRANSFORMATIONS = {
    "gradients": with_gradients,
    "tangents": with_tangents,
    "forward over reverse": lambda fn: with_tangents(jax.grad(total(fn), (0, 1))),
    "reverse over reverse": lambda fn: with_gradients(jax.grad(total(fn), (0, 1))),
    "vmap of grad": lambda fn: (
        lambda x, w: jax.vmap(with_gradients(fn), (None, 2))(x, w[..., None] * w[0])
    ),
    "grad of vmap": lambda fn: with_gradients(
        lambda x, w: jax.vmap(fn, (3, None))(x[..., None] * w[0], w)
    ),
    "checkpoint": lambda fn: with_gradients(jax.checkpoint(fn)),
}


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize("body", ["a true rule", "a table"])
@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_transformations(name, body):
    args = uniform(3, 18, 4), uniform(4, 4, high=1, seed=1)
    assert_same(scanned(SMALL[body]), *args, under=TRANSFORMATIONS[name], tolerance=5e-4)


@pytest.mark.usefixtures("either_way")
def test_vmap_goes_outside_a_loop_of_one_thread():
    def one(x, w):
        return scanned(NESTED["three deep"])(x[None], w)

    def under(function):
        return jax.vmap(function, (0, None))

    assert_same(one, uniform(3, 5, 4), uniform(4, 4), under=under, tolerance=1e-4)


@pytest.mark.parametrize("kind", [*meshes.KINDS, "manual"])
def test_devices_add_up_the_gradient_of_a_shared_input(kind, emulated_cpu):
    x, b, rates = uniform(4, 18, 10), uniform(4, 18, 3), uniform(10, 3)
    args, of_x = (x, x[::-1], b, b[::-1], rates), P("rows", None, "columns")
    specs, fused = (of_x, of_x, P("rows"), P("rows"), P("columns")), jaxops.fuse(_from_its_input)
    expected = jit(with_gradients(_from_its_input))(*args)
    mesh = meshes.make_mesh("auto" if kind == "manual" else kind)
    if kind == "manual":
        fused = jax.shard_map(fused, mesh=mesh, in_specs=specs, out_specs=of_x)
    with jax.set_mesh(mesh):
        args = meshes.place(mesh, args, specs)
        compiled = jit(with_gradients(fused)).lower(*args).compile()
    assert sorted(call.name for call in hlo.compiled_calls(compiled)) == STEP
    assert set(hlo.collectives(compiled)) == {"all-reduce"}
    assert_close(*jax.device_get((compiled(*args), expected)), 2e-4)


def _from_its_input(x, delta, b, c, rates):
    """As the selective scan, but its state starts with the sharding that it has later."""

    def step(state, now):
        x, delta, b, c = now
        state = state * (delta[..., None] * rates / 4) + x[..., None] * b[:, None]
        return state, (state * c[:, None]).sum(-1)

    by_time = [each.swapaxes(0, 1) for each in (x, delta, b, c)]
    return jax.lax.scan(step, x[:, 0, :, None] * rates, by_time)[1].swapaxes(0, 1)


@pytest.mark.emulated
def test_it_is_exported_with_its_kernels_or_over_a_symbolic_batch():
    x, b, rates = uniform(2, 18, 5), uniform(2, 18, 3), uniform(5, 3)
    args, step = (x, x, b, b, rates), jax.jit(with_gradients(jaxops.fuse(selective_scan)))
    expected = jit(with_gradients(selective_scan))(*args)
    for batch in 2, *jax.export.symbolic_shape("b"):
        like = [jax.ShapeDtypeStruct((batch, *each.shape[1:]), each.dtype) for each in args[:4]]
        exported = jax.export.export(step, disabled_checks=jaxops.export_checks())(*like, rates)
        assert ("jaxops_loop" in exported.mlir_module()) == isinstance(batch, int)
        assert_close(jax.export.deserialize(exported.serialize()).call(*args), expected, 1e-4)

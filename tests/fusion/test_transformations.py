"""A fused function under JAX's transformations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import jaxops
from jaxops.cuda.runtime import TARGET
from tests import hlo
from tests.fusion.checks import (
    abstract,
    assert_close,
    assert_same,
    cpu_jit,
    layer,
    regions,
    uniform,
    with_gradients,
)
from tests.transformations.meshes import make_mesh, place

pytestmark = pytest.mark.usefixtures("every_power")
BOTH = {"jaxops_fused", "jaxops_fused_backward"}

TRANSFORMATIONS = {
    "vmap": lambda f: with_gradients(jax.vmap(f, (0, None))),
    "vmap of the parameter": lambda f: with_gradients(jax.vmap(f, (None, 1))),
    "vmap of a gradient": lambda f: jax.vmap(with_gradients(f), (1, None)),
    "jvp": lambda f: lambda x, p: jax.jvp(f, (x, p), (jnp.cos(x), -p)),
    "linearize": lambda f: lambda x, p: jax.linearize(f, x, p)[1](jnp.cos(x), -p),
    "hessian": lambda f: jax.hessian(lambda x, p: (f(x, p[0]) ** 2).mean(), (0, 1)),
    "reverse over reverse": lambda f: with_gradients(jax.grad(lambda *xs: f(*xs).sum(), 1)),
    "scan": lambda f: with_gradients(lambda x, p: lax.map(lambda each: f(each, p), x)),
    "checkpoint": lambda f: with_gradients(jax.checkpoint(f)),
}


@pytest.mark.parametrize("name", TRANSFORMATIONS)
@pytest.mark.thorough
@pytest.mark.slow
@pytest.mark.unsampled
def test_a_transformation_gives_the_same_results_from_fused_kernels(name):
    under, args = TRANSFORMATIONS[name], (uniform(4, 4, 4), uniform(4, 4))
    launched = hlo.kernels(under(jaxops.fuse(layer)), *args)
    assert launched
    assert all(kernel.startswith("jaxops_fused") for kernel in launched)
    assert_same(layer, *args, under=under)


def test_forward_mode_through_several_results_of_several_types():
    def function(x, p):
        y = jaxops.pow(x, p)
        return y.astype("float16"), (y * x).sum(0), x * (y > 1)

    assert_same(function, uniform(4, 8), uniform(8), under=TRANSFORMATIONS["jvp"], tolerance=2e-3)


@pytest.mark.parametrize(
    "function", [lambda x, w: x * w**1.5, lambda x, w: x + jaxops.clip(w, 1.0)], ids=["pow", "clip"]
)
def test_a_function_that_is_linear_in_one_operand_can_be_transposed(function):
    def under(f):
        return lambda x, w: jax.linear_transpose(lambda x: f(x, w), x)(w)

    assert_same(function, uniform(8), uniform(8, seed=1), under=under)


def plain(x, p):
    """Its sum is over an axis that the tests shard."""
    y = jax.nn.relu(x - 1) + jnp.where(x > 1.5, x**p, 2.0)
    return y, y.mean(-1)


@pytest.fixture
def args(emulated_cpu):
    return uniform(8, 16), uniform(16)


def check_sharded(program, args):
    """Kernels see one shard each, and no more is communicated than without them."""
    ours, theirs = (cpu_jit(program(f)).lower(*args).compile() for f in (jaxops.fuse(plain), plain))
    calls = hlo.compiled_calls(ours)
    assert {call.name for call in calls} == BOTH
    assert {max(x.size for x in call.operands) for call in calls} == {2 * 8}
    assert hlo.collectives(ours) <= hlo.collectives(theirs)
    assert_close(ours(*args), theirs(*args))


@pytest.mark.parametrize("kind", ["auto", "explicit", "mixed"])
def test_sharded_operands(kind, args):
    with jax.set_mesh(mesh := make_mesh(kind)):
        check_sharded(with_gradients, place(mesh, args))


@pytest.mark.usefixtures("every_region")
@pytest.mark.parametrize("extreme", [jnp.max, jnp.min])
def test_an_extreme_across_devices_keeps_nan_infinities_and_signs(extreme, args):
    x = np.array(args[0]) - np.float32([[0], [1.25], [3], [0], [0], [0], [0], [0]])
    x[3, 1], x[4, 9], x[5, 2], x[6, 12] = np.nan, -np.nan, np.inf, -np.inf
    with jax.set_mesh(mesh := make_mesh("explicit")):
        function = cpu_jit(jaxops.fuse(lambda x: extreme(x, -1)))
        (placed,) = place(mesh, [x], [P("rows", "columns")])
        assert hlo.collectives(function.lower(placed).compile()) == {"all-reduce": 1}
        np.testing.assert_array_equal(function(placed), getattr(np, extreme.__name__)(x, -1))


def test_explicit_shardings_without_a_current_mesh(args):
    check_sharded(with_gradients, place(make_mesh("explicit"), args))


def test_explicit_axes_do_not_change_what_fuses(args):
    def function(x, p):
        return jaxops.clip(jax.nn.relu(jaxops.add(x, np.ones(16, "float32")) ** p), 0, 3)

    with jax.set_mesh(mesh := make_mesh("explicit")):
        args = place(mesh, args)
        assert regions(function, *args) == ["add pow max clip"]
        assert regions(lambda x, p: jaxops.clip(x, 0.0, 1.0).T, *args) == []
        assert_same(function, *args)


def test_a_function_that_makes_explicit_axes_automatic(args):
    def function(x, p):
        return jax.sharding.auto_axes(jnp.power, out_sharding=P("rows"))(x, p) ** 1.5

    with jax.set_mesh(mesh := make_mesh("explicit")):
        args = place(mesh, args, [P("rows"), P()])
        assert regions(function, *args) == ["pow", "pow"]
        assert_same(function, *args)


def test_a_replicated_operand_of_a_sharded_broadcast(args):
    def function(p):
        return (jnp.broadcast_to(p, (8, 16), out_sharding=P("rows", "columns")) ** 1.5).sum(0)

    with jax.set_mesh(mesh := make_mesh("explicit")):
        assert_same(function, *place(mesh, args[1:], [P()]))


@pytest.mark.parametrize("check_vma", [True, False])
def test_inside_shard_map(check_vma, args):
    mesh, specs = make_mesh(), (P("rows", "columns"), P("columns"))

    def program(function):
        def local(x, p):
            y, mean = function(x, p)
            return y, lax.pmean(mean, "columns")

        options = {"in_specs": specs, "out_specs": (specs[0], P("rows")), "check_vma": check_vma}
        return with_gradients(jax.shard_map(local, mesh=mesh, **options))

    check_sharded(program, place(mesh, args))


def test_a_function_that_holds_a_shard_map(args):
    mesh, rows = make_mesh(), P("rows")

    def function(x, p):
        return jax.shard_map(jnp.sin, mesh=mesh, in_specs=rows, out_specs=rows)(x) ** p

    assert_same(function, *place(mesh, args, [rows, P()]))


@pytest.mark.parametrize("symbolic", [False, True])
def test_export(symbolic):
    args = uniform(4, 8), uniform(8)
    rows, columns = jax.export.symbolic_shape("rows, columns") if symbolic else (4, 8)

    def function(x, p):
        return layer(x, p).mean(), jax.nn.relu(x) ** p

    export = jax.export.export(
        jax.jit(with_gradients(jaxops.fuse(function))),
        platforms=["cpu", "cuda"],
        disabled_checks=jaxops.export_checks(),
    )
    exported = jax.export.deserialize(
        export(abstract(rows, columns), abstract(columns)).serialize()
    )
    assert (f"custom_call @{TARGET}" in exported.mlir_module()) != symbolic
    assert_close(exported.call(*args), jax.jit(with_gradients(function))(*args))

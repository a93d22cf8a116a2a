"""The partitioning that the custom call gets, on eight virtual CPU devices that run its kernels."""

from math import prod

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxops
from tests import hlo
from tests.transformations.cases import (
    CASES,
    OPERATORS,
    assert_agree,
    loss,
    operands,
    value_and_gradients,
)
from tests.transformations.meshes import (
    KINDS,
    SHAPE,
    SHARD,
    check,
    make_mesh,
    place,
    shardings,
    space,
    unsharded,
)

pytestmark = pytest.mark.usefixtures("emulated_cpu")


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("case", OPERATORS)
@pytest.mark.thorough
@pytest.mark.slow
@pytest.mark.unsampled
def test_each_device_runs_the_kernels_on_its_shard(case, kind):
    mesh, args = make_mesh(kind), operands(SHAPE)
    expected = unsharded(case, args)
    with jax.set_mesh(mesh):
        ours = check(value_and_gradients, case, place(mesh, args), shard=SHARD, expected=expected)
    assert hlo.collectives(ours) == {"all-reduce": 1}
    assert ours.output_shardings[0].shard_shape(expected[0].shape)[-2:] == SHARD


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("case", ["pow", "linspace"])
def test_sharded_arrays_need_no_mesh_in_context(case, kind):
    def pulled_back(f):
        def run(x, p):
            result, pullback = jax.vjp(f, x, p)
            return result, pullback(result)

        return run

    check(pulled_back, case, place(make_mesh(kind), operands(SHAPE)), shard=SHARD)


@pytest.mark.parametrize("kind", KINDS)
def test_an_eager_call_keeps_its_sharding(kind):
    mesh, args = make_mesh(kind), operands(SHAPE)
    expected = unsharded("clip", args)
    with jax.set_mesh(mesh):
        actual = value_and_gradients(CASES["clip"].ours("cuda"))(*place(mesh, args))
    assert_agree(actual, expected)
    assert actual[0].sharding.shard_shape(SHAPE) == SHARD


@pytest.mark.parametrize("sizes", [(4, 2), (2, 3), (3, 2)], ids=str)
@pytest.mark.parametrize("shard", [SHARD, (3, 4)], ids=["parts of bytes", "whole bytes"])
@pytest.mark.thorough
def test_shardings_that_only_jit_knows(sizes, shard):
    """The mask is packed before they are known, so where a byte spans two devices it moves."""
    shape = tuple(n * m for n, m in zip(sizes, shard, strict=True))

    def jit(f):
        return jax.jit(f, in_shardings=shardings(make_mesh("auto", sizes)))

    check(
        value_and_gradients,
        "clip",
        operands(shape),
        shard=shard,
        jit=jit,
        masks_move=shard == SHARD,
    )


def test_shardings_that_only_a_constraint_gives():
    def constrained(f):
        layout = shardings(make_mesh())
        return lambda *args: value_and_gradients(f)(*lax.with_sharding_constraint(args, layout))

    check(constrained, "clip", operands(SHAPE), shard=SHARD)


def test_two_meshes_in_one_program():
    def jit(f):
        rows, columns = make_mesh("auto", (8, 1)), make_mesh("auto", (4, 2))
        return jax.jit(f, in_shardings=shardings(rows, [P("rows")]) + shardings(columns, [P()]))

    check(value_and_gradients, "clip", operands((24, 4)), shard=(3, 4), jit=jit)


def test_a_mesh_axis_that_a_reshape_splits():
    def reshaped(f):
        return lambda x, p: value_and_gradients(f)(x.reshape(2, 12, 3), p)

    args = place(make_mesh("auto", (8, 1)), operands((24, 3)), [P("rows"), P()])
    check(reshaped, "clip", args, shard=(1, 3, 3))


@pytest.mark.parametrize("kind", ["auto", "explicit"])
@pytest.mark.parametrize(
    ("shape", "specs"),
    [
        ((24, 3), [P(("rows", "columns")), P()]),
        ((24, 3), [P(("columns", "rows")), P()]),
        ((6, 12), [P("columns", "rows"), P()]),
        ((12, 3), [P("rows"), P()]),
        ((3, 6), [P(), P("columns")]),
        ((3, 3), [P(), P()]),
    ],
    ids=["two-axes", "minor-first", "crossed", "one-axis", "only-the-parameter", "replicated"],
)
@pytest.mark.slow
def test_any_layout(shape, specs, kind):
    mesh = make_mesh(kind)
    with jax.set_mesh(mesh):
        check(value_and_gradients, "clip", place(mesh, operands(shape), specs), shard=SHARD)


def test_uneven_shards_put_no_padding_in_a_sum():
    def constrained(x, p):
        x = lax.with_sharding_constraint(x, NamedSharding(make_mesh(), P("rows")))
        return value_and_gradients(CASES["add"].ours("cuda"))(x, p)

    args = operands((7, 3))
    assert_agree(jax.jit(constrained)(*args), unsharded("add", args))


def test_conflicting_explicit_shardings_are_an_error_as_in_jax_numpy():
    mesh = make_mesh("explicit")
    args = place(mesh, operands((8, 8)), [P(None, "rows"), P("columns")])
    with jax.set_mesh(mesh):
        with pytest.raises(Exception, match="incompatible shardings") as theirs:
            jnp.add(*args)
        with pytest.raises(theirs.type, match="incompatible shardings"):
            jaxops.add(*args)


@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_a_sum_across_devices_is_rounded_once(kind):
    """The shards' sums are 257, -256 and zeros, and bfloat16 would round the first to 256."""
    mesh = make_mesh(kind, (8, 1))
    g = np.zeros((16, 1), jnp.bfloat16)
    g[:3, 0] = 256, 1, -256
    with jax.set_mesh(mesh):
        g, p = place(mesh, [g, np.zeros(1, jnp.bfloat16)], [P("rows"), P()])
        gradient = jax.jit(lambda g, p: jax.vjp(jaxops.add, g, p)[1](g)[1])(g, p)
    assert gradient.item() == 1


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("implementation", ["xla", "cuda"])
@pytest.mark.slow
def test_forward_mode_and_second_derivatives(kind, implementation):
    def curvature(f):
        return lambda *args: jax.jvp(jax.grad(loss(f), (0, 1)), args, args)

    mesh, args = make_mesh(kind), operands(SHAPE)
    expected = jax.jit(curvature(jnp.power))(*args)
    with jax.set_mesh(mesh):
        args = place(mesh, args)
        ours = jax.jit(curvature(CASES["pow"].ours(implementation))).lower(*args).compile()
        assert_agree(ours(*args), expected)
    assert set(hlo.collectives(ours)) == {"all-reduce"}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("case", ["clip", "linspace"])
@pytest.mark.thorough
def test_vmap_over_a_sharded_axis(case, kind):
    mesh = make_mesh(kind)
    with jax.set_mesh(mesh):
        args = place(mesh, operands(SHAPE))
        ours, twin = (
            jax.jit(jax.vmap(value_and_gradients(f), (0, None))).lower(*args).compile()
            for f in (CASES[case].ours("cuda"), CASES[case].twin)
        )
        assert_agree(ours(*args), twin(*args))
    assert {prod(space(call)) for call in hlo.compiled_calls(ours)} == {9 if case == "clip" else 27}
    assert not hlo.collectives(ours)


@pytest.mark.parametrize("spec", [P(("rows", "columns")), P(("columns", "rows"))], ids=str)
def test_linspace_sharded_along_its_points(spec):
    layout = NamedSharding(make_mesh(), spec)

    def points_and_gradients(start, stop):
        def points(*ends):
            return lax.with_sharding_constraint(jaxops.linspace(*ends, 24), layout)

        result, pullback = jax.vjp(points, start, stop)
        return result, pullback(result)

    compiled = jax.jit(points_and_gradients).lower(0.0, 23.0).compile()
    assert [space(call) for call in hlo.compiled_calls(compiled)] == [(3,), (3,)]
    assert set(hlo.collectives(compiled)) == {"all-reduce"}
    i = np.arange(24, dtype=np.float32)
    assert_agree(compiled(0.0, 23.0), (i, (i @ (23 - i) / 23, i @ i / 23)))


@pytest.mark.parametrize("kind", KINDS)
def test_scalars_alone_under_a_mesh(kind):
    with jax.set_mesh(make_mesh(kind)):
        points = jaxops.linspace(0.0, 2.0, 3, implementation="cuda")
        slope = jax.grad(lambda stop: jaxops.linspace(0.0, stop, 3).sum())(2.0)
    np.testing.assert_array_equal(points, [0, 1, 2])
    assert slope == 1.5


@pytest.mark.parametrize("implementation", ["xla", "cuda"])
@pytest.mark.parametrize("case", ["add", "linspace"])
def test_an_unsharded_tangent_alone_gives_a_sharded_result(case, implementation):
    """These tangent passes have no operand that names the mesh."""
    mesh, (x, p) = make_mesh("explicit", (4, 1)), operands((12, 3))
    with jax.set_mesh(mesh):
        x = jax.device_put(x, P("rows"))
        ours, twin = (
            jax.jit(jax.jacfwd(f, 1))(x, p)
            for f in (CASES[case].ours(implementation), CASES[case].twin)
        )
    assert_agree(ours, twin)
    assert ours.sharding.shard_shape(ours.shape)[-3:] == (3, 3, 3)


@pytest.mark.parametrize("kind", KINDS)
def test_shards_of_one_row_and_results_of_no_dimension(kind):
    def program(f):
        return jax.value_and_grad(lambda p, x: f(loss(f)(x, p), 1.0))

    mesh = make_mesh(kind)
    with jax.set_mesh(mesh):
        x, p = place(mesh, operands((4, 6)))
        assert_agree(jax.jit(program(jaxops.add))(p, x), jax.jit(program(jnp.add))(p, x))


def test_an_unreduced_operand_is_summed_first():
    x, _ = operands((12, 3))
    with jax.set_mesh(make_mesh("explicit", (4, 1))):
        rows = jax.device_put(x, P("rows"))
        partial = jnp.einsum("ij,ik->jk", rows, rows, out_sharding=P(unreduced={"rows"}))
        assert_agree(jaxops.maximum(partial, 20.0), np.maximum(x.T @ x, 20))


def test_the_gspmd_partitioner_gets_the_xla_definition():
    args = place(make_mesh(), operands(SHAPE))
    jax.config.update("jax_use_shardy_partitioner", False)
    try:
        assert_agree(jax.jit(value_and_gradients(jaxops.pow))(*args), unsharded("pow", args))
    finally:
        jax.config.update("jax_use_shardy_partitioner", True)


@pytest.mark.parametrize("implementation", ["xla", "cuda"])
def test_a_mask_survives_moving_between_devices(implementation):
    f, mesh, (x, p) = CASES["clip"].ours(implementation), make_mesh(), operands(SHAPE)
    gathering = jax.jit(lambda *args: jax.vjp(f, *args)[1], out_shardings=NamedSharding(mesh, P()))
    pullback = gathering(*place(mesh, (x, p)))
    assert_agree(pullback(x), jax.vjp(CASES["clip"].twin, x, p)[1](x))

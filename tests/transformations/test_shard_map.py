"""Manual mesh axes, on eight virtual CPU devices that run the kernels."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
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
from tests.transformations.meshes import SHAPE, SHARD, SPECS, check, make_mesh, place, unsharded

pytestmark = pytest.mark.usefixtures("emulated_cpu")


def mapped(f, mesh, case, **options):
    out = P(None, *SPECS[0]) if case == "linspace" else SPECS[0]
    return jax.shard_map(f, mesh=mesh, in_specs=SPECS, out_specs=out, **options)


@pytest.mark.parametrize(
    ("case", "check_vma"), [*((case, True) for case in OPERATORS), ("clip", False)]
)
@pytest.mark.thorough
def test_shard_map(case, check_vma):
    mesh, args = make_mesh(), operands(SHAPE)
    check(
        lambda f: value_and_gradients(mapped(f, mesh, case, check_vma=check_vma)),
        case,
        place(mesh, args),
        shard=SHARD,
        expected=unsharded(case, args),
    )


@pytest.mark.parametrize("case", ["clip", "pow"])
def test_gradients_of_a_scan_carry_inside_shard_map(case):
    def program(f):
        def scanned(x, p):
            return lax.scan(lambda carry, _: (f(0.9 * carry, p), None), x, length=2)[0]

        gradients = jax.grad(loss(scanned), (0, 1))
        return jax.shard_map(gradients, mesh=make_mesh(), in_specs=SPECS, out_specs=SPECS)

    check(program, case, place(make_mesh(), operands(SHAPE)), shard=SHARD)


@pytest.mark.parametrize("implementation", ["xla", "cuda"])
@pytest.mark.parametrize("case", ["pow", "linspace"])
def test_second_derivatives_inside_shard_map(case, implementation):
    def program(f):
        def curvature(*args):
            return jax.jvp(jax.grad(loss(f), (0, 1)), args, args)[1]

        return jax.jit(jax.shard_map(curvature, mesh=make_mesh(), in_specs=SPECS, out_specs=SPECS))

    args = operands(SHAPE)
    assert_agree(program(CASES[case].ours(implementation))(*args), program(CASES[case].twin)(*args))


def over_rows(f):
    specs = P("rows"), P()
    return value_and_gradients(
        jax.shard_map(f, in_specs=specs, out_specs=specs[0], axis_names={"rows"})
    )


def test_a_shard_map_that_leaves_an_axis_explicit_runs_kernels():
    mesh = make_mesh("explicit")
    with jax.set_mesh(mesh):
        check(over_rows, "clip", place(mesh, operands(SHAPE)), shard=SHARD)


def test_a_shard_map_that_leaves_an_axis_automatic_uses_xla():
    mesh, args = make_mesh(), operands(SHAPE)
    expected = unsharded("clip", args)
    with jax.set_mesh(mesh):
        args = place(mesh, args)
        compiled = jax.jit(over_rows(CASES["clip"].ours())).lower(*args).compile()
        assert_agree(compiled(*args), expected)
        with pytest.raises(ValueError, match=r"jaxops\.clip: .*shard_map.*implementation=None"):
            jax.jit(over_rows(CASES["clip"].ours("cuda"))).lower(*args)
    assert hlo.collectives(compiled) == {"all-reduce": 1}


def test_pmap():
    args = operands((8, 3, 3))
    ours, twin = (
        jax.pmap(value_and_gradients(f), in_axes=(0, None), devices=jax.devices("cpu"))(*args)
        for f in (CASES["clip"].ours("cuda"), CASES["clip"].twin)
    )
    assert_agree(ours, twin)


def test_an_unreduced_operand_is_summed_first():
    def floored_total(shard):
        return jaxops.maximum(lax.pcast(shard, "rows", to="unreduced"), 5.0)

    x, _ = operands((12, 3))
    with jax.set_mesh(make_mesh("explicit", (4, 1))):
        program = jax.jit(jax.shard_map(floored_total, in_specs=P("rows"), out_specs=P()))
        result = program(jax.device_put(x, P("rows")))
    assert_agree(result, np.maximum(x.reshape(4, 3, 3).sum(0), 5))


def test_the_gradient_of_a_reduced_parameter_needs_no_collective():
    def gradient(f):
        def on_shard(x, p):
            return f(x, f(1.25, p))

        specs = P("rows"), P(reduced={"rows"})
        return jax.grad(loss(jax.shard_map(on_shard, in_specs=specs, out_specs=specs[0])), 1)

    x, p = operands((12, 3))
    expected = jax.grad(lambda p: loss(jnp.maximum)(x, jnp.maximum(1.25, p)))(p)
    with jax.set_mesh(make_mesh("explicit", (4, 1))):
        args = jax.device_put(x, P("rows")), jax.reshard(jnp.asarray(p), P(reduced={"rows"}))
        compiled = jax.jit(gradient(jaxops.maximum)).lower(*args).compile()
        assert_agree(jax.reshard(compiled(*args), P()), expected)
    assert not hlo.collectives(compiled)

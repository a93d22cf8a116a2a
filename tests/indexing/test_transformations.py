"""Gathers and scatters under JAX's transformations."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify
from jax.sharding import PartitionSpec as P

import jaxops
from tests import hlo
from tests.fusion.checks import assert_close, assert_same, jit, with_gradients
from tests.indexing.spellings import Index, Spelling, messages
from tests.transformations.meshes import make_mesh, place

pytestmark = [pytest.mark.emulated, pytest.mark.usefixtures("every_index")]

EDGES = Index((80,), 12)
MESSAGES = Spelling(messages, [(12, 8), (80,), EDGES, EDGES])
EMBEDDING = Spelling(lambda table, tokens: table[tokens] * 2, [(12, 8), Index((8, 20), 12)])
ADDITION = Spelling(lambda x, u, i: x.at[i].add(u * u), [(12, 8), (80, 8), EDGES])


def batches(spelling):
    """Each set of arguments that may be batched, along the first axis or the last."""
    for axes in itertools.product([None, 0], repeat=len(spelling.arguments)):
        if 0 in axes:
            yield spelling, axes
    yield spelling, (-1,) * len(spelling.arguments)


@pytest.mark.slow
@pytest.mark.parametrize(("spelling", "axes"), [*batches(MESSAGES), *batches(ADDITION)])
def test_vmap_keeps_the_kernels(spelling, axes):
    copies = zip(*(spelling.drawn(seed=seed) for seed in range(3)), strict=True)
    args = [x[0] if a is None else jnp.stack(x, a) for x, a in zip(copies, axes, strict=True)]
    assert_same(spelling.function, *args, under=lambda f: with_gradients(jax.vmap(f, axes)))
    step = with_gradients(jax.vmap(jaxops.fuse(spelling.function), axes))
    assert "stablehlo.scatter" not in {op.name for op in hlo.operations(hlo.lower(step, *args))}


def of_floats(f, indices):
    return lambda h, w: jnp.sin(f(h, w, *indices)).sum()


def looped(f):
    return lambda h, *rest: lax.scan(lambda h, _: (jnp.tanh(f(h, *rest)), None), h, length=2)[0]


TRANSFORMATIONS = {
    "jvp": lambda f: lambda h, w, *ends: jax.jvp(of_floats(f, ends), (h, w), (-h, w * w)),
    "hessian": lambda f: lambda h, w, *ends: jax.hessian(of_floats(f, ends), 1)(h, w),
    "grad of grad": lambda f: (
        lambda h, w, *ends: jax.grad(lambda h: jax.grad(of_floats(f, ends), 1)(h, w).sum())(h)
    ),
    "checkpoint": lambda f: with_gradients(jax.checkpoint(f)),
    "scan": lambda f: with_gradients(looped(f)),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_a_transformation(name):
    assert_same(messages, *MESSAGES.drawn(), under=TRANSFORMATIONS[name], tolerance=2e-4)


@pytest.mark.slow
def test_without_jit():
    args = MESSAGES.drawn()
    assert_close(with_gradients(jaxops.fuse(messages))(*args), with_gradients(messages)(*args))


@pytest.mark.slow
def test_an_export():
    args, step = MESSAGES.drawn(), jax.jit(with_gradients(jaxops.fuse(messages)))
    stored = jax.export.export(step, disabled_checks=jaxops.export_checks())(*args).serialize()
    loaded = jax.export.deserialize(stored)
    assert "jaxops_kernel" in loaded.mlir_module()
    assert_close(loaded.call(*args), step(*args), 0)


def test_checkify_sees_an_index_outside_the_table():
    checked = checkify.checkify(jaxops.fuse(lambda x, i: x[i] * 2), checkify.index_checks)
    table = jnp.ones((5, 4))
    assert jit(checked)(table, jnp.array([0, 4]))[0].get() is None
    assert "out-of-bounds" in jit(checked)(table, jnp.array([0, 5]))[0].get()


@pytest.mark.slow
@pytest.mark.parametrize("rows", [5, 3000])
def test_the_gradient_of_a_base_alone(rows):
    """The backward pass then only hands a table on."""
    spelling = ADDITION._replace(arguments=[(rows, 8), (80, 8), Index((80,), rows)])
    x, *rest = spelling.drawn()
    assert_same(lambda x: ADDITION.function(x, *rest), x)


def test_a_gradient_reaches_a_scatter_through_a_ref():
    def summed(terms, index):
        total = jax.new_ref(jnp.zeros((12, 8)))
        jax.ref.addupdate(total, ..., jax.ops.segment_sum(terms, index, 12))
        return total[...]

    assert_same(summed, *ADDITION.drawn()[1:])


def test_an_empty_batch():
    table, tokens = EMBEDDING.drawn()
    step = with_gradients(jax.vmap(jaxops.fuse(lambda x, i: jnp.tanh(x[i])), (None, 0)))
    result, (gradient,) = jit(step)(table, tokens[:0])
    assert result.shape == (0, 20, 8) and not gradient.any()


@pytest.mark.slow
@pytest.mark.usefixtures("emulated_cpu")
@pytest.mark.parametrize("kind", ["explicit", "mixed"])
def test_a_vmap_along_an_explicit_axis(kind):
    mesh, args = make_mesh(kind), Spelling(None, [(4, 80, 8), Index((4, 80), 12)]).drawn()
    summed = functools.partial(jax.ops.segment_sum, num_segments=12)
    with jax.set_mesh(mesh):
        assert_same(summed, *place(mesh, args, [ROWS, ROWS]), under=jax.vmap)


def test_an_operand_is_not_overwritten():
    args = ADDITION.drawn()
    before = np.array(args[0])
    jit(jaxops.fuse(ADDITION.function))(*args).block_until_ready()
    np.testing.assert_array_equal(args[0], before)


ROWS, COLUMNS, BOTH = P("rows"), P(None, "columns"), P(("rows", "columns"))
SHARDED = {
    "edges": (MESSAGES, [P(), BOTH, BOTH, BOTH], True),
    "entries beside a base": (ADDITION, [P(), ROWS, ROWS], True),
    "a vocabulary": (EMBEDDING, [ROWS, P("columns")], False),
    "features": (MESSAGES, [COLUMNS, ROWS, ROWS, ROWS], False),
}


@pytest.mark.slow
@pytest.mark.usefixtures("emulated_cpu")
@pytest.mark.parametrize("name", SHARDED)
def test_a_sharded_step_sends_no_more(name):
    spelling, specs, has_kernels = SHARDED[name]
    args = place(make_mesh(), spelling.drawn(), specs)
    ours, plain = (
        jax.jit(with_gradients(f)).lower(*args).compile()
        for f in (jaxops.fuse(spelling.function), spelling.function)
    )
    assert bool(hlo.compiled_calls(ours)) >= has_kernels
    assert 0 < hlo.bytes_sent(ours) <= hlo.bytes_sent(plain)
    close = functools.partial(np.testing.assert_allclose, rtol=2e-5, atol=2e-5)
    jax.tree.map(close, ours(*args), plain(*args))


@pytest.mark.slow
@pytest.mark.usefixtures("emulated_cpu")
def test_in_a_shard_map():
    mesh, specs = make_mesh("explicit"), (P(), ROWS, ROWS, ROWS)

    def shared(f):
        summed = jax.shard_map(
            lambda *xs: lax.psum(f(*xs), "rows"), mesh=mesh, in_specs=specs, out_specs=P()
        )
        return with_gradients(summed)

    with jax.set_mesh(mesh):
        assert_same(messages, *place(mesh, MESSAGES.drawn(), specs), under=shared)


@pytest.mark.slow
@pytest.mark.usefixtures("emulated_cpu")
def test_a_batch_whose_type_is_sharded():
    def embedded(table, tokens):
        return jnp.tanh(table.at[tokens].get(out_sharding=P("rows", None, None)))

    mesh, args = make_mesh("explicit"), EMBEDDING.drawn()
    with jax.set_mesh(mesh):
        assert_same(embedded, *place(mesh, args, [P(), ROWS]))

"""JAX's transformations keep the kernels where they can, and are right in any case."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify
from jax.experimental.jet import jet
from jax.nn import softmax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxops
from tests import hlo
from tests.attention.checks import as_kernels, cotangents_for, jit, kernels_of, normal, qkv, step
from tests.attention.spellings import SPELLINGS, lag, mixed, plain, scores
from tests.transformations.meshes import make_mesh

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("at_any_size")]

EVERY_KERNEL = {"attention", "queries", "keys"}


def biased(q, k, v, bias):
    k, v = (jnp.repeat(x, q.shape[2] // k.shape[2], 2, out_sharding=sharding_of(q)) for x in (k, v))
    return mixed(softmax(jnp.where(lag(q, k) >= 0, scores(q, k) + bias, -1e30)), v)


def sharding_of(x):
    return jax.typeof(x).sharding if any(jax.typeof(x).sharding.spec) else None


def arguments(batch=2, heads=2, shared=1):
    arrays = qkv(batch, 40, heads=heads, shared=shared, dtype="float32")
    return *arrays, normal(heads, 40, 40, dtype="float32")


def assert_near(actual, expected):
    """Within a few roundings to TF32, in norm."""
    assert jax.tree.map(jax.typeof, actual) == jax.tree.map(jax.typeof, expected)
    for ours, theirs in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        ours, theirs = np.asarray(ours), np.asarray(theirs)
        assert np.linalg.norm(ours - theirs) <= 2**-8 * np.linalg.norm(theirs)


def assert_same_step(transformed, fn, *args, kernels=EVERY_KERNEL):
    ours, theirs = transformed(jaxops.fuse(fn)), transformed(fn)
    assert set(kernels_of(ours, *args)) >= kernels
    given = cotangents_for(theirs, args)
    assert_near(jit(step(ours))(args, given), jit(step(theirs))(args, given))


@pytest.mark.emulated
@pytest.mark.parametrize(
    "axes",
    [
        (0, 0, 0, 0),
        (0, None, None, None),
        (None, None, 2, None),
        (None, None, None, 1),
        (4, 3, 1, 3),
    ],
    ids=str,
)
def test_vmap_keeps_the_kernels(axes):
    args = [
        x if a is None else jnp.stack([x, -x, x / 2], a)
        for x, a in zip(arguments(), axes, strict=True)
    ]
    assert_same_step(lambda f: jax.vmap(f, axes), biased, *args)


@pytest.mark.emulated
@pytest.mark.parametrize("name", ["learned_bias", "sinks"])
@pytest.mark.parametrize("mapped", ["queries", "cotangents"])
def test_gradients_for_each_example_keep_the_kernels(name, mapped):
    fn, make = SPELLINGS[name]
    q, *rest = make(dtype="float32")
    (g,) = cotangents_for(fn, (q, *rest))

    def gradients(f):
        def of_example(scale):
            scales = (scale, 1) if mapped == "queries" else (1, scale)
            return step(f)((q * scales[0], *rest), [g * scales[1]])

        return jax.vmap(of_example)

    scales = jnp.float32([1, -0.5])
    assert "jaxops_attention_keys" in hlo.kernels(gradients(jaxops.fuse(fn)), scales)
    assert_near(*(jit(gradients(f))(scales) for f in (jaxops.fuse(fn), fn)))


@pytest.mark.emulated
def test_checkpoint_keeps_the_kernels():
    assert_same_step(jax.checkpoint, biased, *arguments())


@pytest.mark.emulated
@pytest.mark.parametrize("where", ["inside", "outside"])
def test_scan_keeps_the_kernels(where):
    def layers(f):
        return lambda q, *rest: jax.lax.scan(lambda q, _: (f(q, *rest), None), q, length=2)[0]

    if where == "inside":
        assert_same_step(layers, biased, *arguments())
    else:
        assert_same_step(lambda f: f, layers(jax.checkpoint(biased)), *arguments())


@pytest.mark.emulated
@pytest.mark.parametrize("wanted", range(4))
def test_one_gradient_takes_only_its_own_kernels(wanted):
    def gradient(f):
        return jax.grad(lambda *xs: (f(*xs) ** 2).sum(), wanted)

    names = {x.rpartition("_")[2] for x in hlo.kernels(gradient(jaxops.fuse(biased)), *arguments())}
    assert names & {"keys", "pairs"} == [set(), {"keys"}, {"keys"}, {"pairs"}][wanted]
    assert_near(*(jit(gradient(f))(*arguments()) for f in (jaxops.fuse(biased), biased)))


def _loss(f):
    return lambda *xs: sum(jnp.sin(y).sum() for y in jax.tree.leaves(f(*xs)))


def _along(f):
    return lambda *xs: jax.jvp(f, xs, tuple(map(jnp.cos, xs)))[1]


def _gradient(f):
    return lambda *xs: jax.grad(_loss(f), range(len(xs)))(*xs)


DERIVATIVES = {
    "forward": _along,
    "forward twice": lambda f: _along(_along(f)),
    "forward over reverse": lambda f: _along(_gradient(f)),
    "reverse over forward": lambda f: _gradient(_along(f)),
    "reverse twice": lambda f: _gradient(_gradient(f)),
}


@pytest.mark.parametrize("name", ["returning_logsumexp", "sinks", "sigmoid"])
@pytest.mark.parametrize("derivative", DERIVATIVES)
def test_other_derivatives_are_right(derivative, name, either_way):
    (fn, make), derive = SPELLINGS[name], DERIVATIVES[derivative]
    args = [x / 2 for x in make(dtype="float32", queries=24)]
    assert "attention" in kernels_of(jaxops.fuse(fn), *args)
    assert_near(*(jit(derive(f))(*args) for f in (jaxops.fuse(fn), fn)))


def test_a_pullback_can_be_transposed(either_way):
    def pushed(f):
        def run(*xs):
            y, pullback = jax.vjp(f, *xs)
            return jax.linear_transpose(pullback, y)(xs)

        return run

    assert_near(*(jit(pushed(f))(*arguments()) for f in (jaxops.fuse(biased), biased)))


def test_jet_is_right(either_way):
    q, k, v = qkv(queries=24, dtype="float32")
    _, (_, second) = jet(lambda q: jaxops.fuse(plain)(q, k, v), (q,), ((k, 0 * k),))

    def slope(f):
        return lambda q: jax.jvp(f, (q,), (k,))[1]

    assert_near(second, slope(slope(lambda q: plain(q, k, v)))(q))


@pytest.mark.emulated
def test_eager_calls_and_their_gradients_are_right():
    assert_near(*(_gradient(f)(*arguments()) for f in (jaxops.fuse(biased), biased)))
    assert_near(jaxops.fuse(biased)(*arguments()), biased(*arguments()))


def test_checkify_finds_nan_that_an_attention_makes():
    def attention(q, k, v):
        return mixed(softmax(jnp.log(scores(q, k))), v)

    checked = jax.jit(checkify.checkify(jaxops.fuse(attention), checkify.nan_checks))
    q, k, v = qkv(dtype="float32")
    assert "nan" in checked(q, k, v)[0].get()
    assert checked(abs(q), abs(k), v)[0].get() is None


@pytest.mark.emulated
def test_an_export_keeps_the_kernels():
    args = arguments()
    given = cotangents_for(biased, args)
    with as_kernels("any card"):
        export = jax.export.export(
            jax.jit(step(jaxops.fuse(biased))), disabled_checks=jaxops.export_checks()
        )
        loaded = jax.export.deserialize(export(args, given).serialize())
    assert "jaxops_attention_keys" in loaded.mlir_module()
    assert_near(loaded.call(args, given), jit(step(biased))(args, given))


def test_symbolic_lengths_stay_with_xla():
    like = jax.ShapeDtypeStruct(jax.export.symbolic_shape("1, n, 2, 16"), "float32")
    exported = jax.export.export(jax.jit(jaxops.fuse(plain)))(like, like, like)
    args = qkv(dtype="float32")
    assert_near(exported.call(*args), plain(*args))


BATCH_AND_HEADS = P("rows", None, "columns")
SHARDINGS = {  # The sharing of keys, the specs, and the shape of a device's queries.
    "batch and heads": (1, (*[BATCH_AND_HEADS] * 3, P("columns")), 40 * 2),
    "grouped heads": (2, (*[BATCH_AND_HEADS] * 3, P("columns")), 40 * 2),
    "batch": (2, (*[P(("rows", "columns"))] * 3, P()), 40 * 2),
    "nothing": (1, (P(),) * 4, 4 * 40 * 4),
    "lengths": (1, (*[P("rows", "columns")] * 3, P()), None),
}


@pytest.mark.parametrize("kind", ["auto", "explicit"])
@pytest.mark.parametrize("sharded", SHARDINGS)
def test_sharded_batches_and_heads_keep_the_kernels(sharded, kind, emulated_cpu):
    shared, specs, rows = SHARDINGS[sharded]
    if (sharded, kind) == ("lengths", "explicit"):
        specs = P("rows"), P("rows"), specs[0], P()
    mesh = make_mesh(kind, (4, 2))
    args = arguments(8 if sharded == "batch" else 4, 2 if sharded == "batch" else 4, shared)
    given = cotangents_for(biased, args)
    with jax.set_mesh(mesh):
        place = functools.partial(NamedSharding, mesh)
        args = jax.device_put(args, tuple(map(place, specs)))
        given = jax.device_put(given, place(specs[0]))
        ours, theirs = (
            jit(step(f)).lower(args, given).compile() for f in (jaxops.fuse(biased), biased)
        )
        assert_near(ours(args, given), theirs(args, given))
    assert hlo.collectives(ours)["all-gather"] <= 2 * hlo.collectives(theirs)["all-gather"]
    if rows:
        calls = [x for x in hlo.compiled_calls(ours) if x.name == "jaxops_attention_keys"]
        assert [x.operands[0].size for x in calls] == [rows * 16]
        assert set(hlo.collectives(ours)) <= set(hlo.collectives(theirs))


@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_queries_that_share_their_keys_may_be_sharded(kind, emulated_cpu):
    def attention(q, k, v):
        return softmax(q @ k.T / 4) @ v

    mesh = make_mesh(kind, (4, 2))
    args = [
        normal(*x, dtype="float32", seed=i) for i, x in enumerate([(4, 40, 16), (24, 16), (24, 16)])
    ]
    with jax.set_mesh(mesh):
        args[0] = jax.device_put(args[0], NamedSharding(mesh, P("rows")))
        ours, theirs = (
            jit(_gradient(f)).lower(*args).compile() for f in (jaxops.fuse(attention), attention)
        )
        assert_near(ours(*args), theirs(*args))
    assert {x.operands[0].size for x in hlo.compiled_calls(ours) if "attention" in x.name} == {
        40 * 16
    }


@pytest.mark.parametrize("where", ["inside", "outside"])
def test_shard_map_keeps_the_kernels(where, emulated_cpu):
    specs = {"in_specs": (*[BATCH_AND_HEADS] * 3, P("columns")), "out_specs": BATCH_AND_HEADS}
    mapped = functools.partial(jax.shard_map, mesh=make_mesh(), **specs)
    if where == "inside":
        assert_same_step(mapped, biased, *arguments(4, 4))
    else:
        assert_same_step(lambda f: f, mapped(biased), *arguments(4, 4))


def test_values_may_be_sharded_where_the_scores_are_not(emulated_cpu):
    specs = {
        "in_specs": (P(), P(), P(None, None, None, "columns")),
        "out_specs": P(None, None, None, "columns"),
    }
    mapped = functools.partial(jax.shard_map, mesh=make_mesh(), **specs)
    assert_same_step(mapped, plain, *qkv(dtype="float32"), kernels=set())


@pytest.mark.emulated
def test_an_operator_may_lie_between_the_products():
    def clipped(q, k, v):
        return mixed(softmax(jaxops.clip(scores(q, k), -1.0, 1.0)), v)

    # On a grid that TF32 holds, so that both sides clip the same scores.
    arrays = (jnp.round(8 * x) / 8 for x in qkv(dtype="float32"))
    assert_same_step(lambda f: f, clipped, *arrays)


def test_shard_map_is_right_off_the_gpu():
    specs = {"in_specs": (*[BATCH_AND_HEADS] * 3, P("columns")), "out_specs": BATCH_AND_HEADS}
    with jax.default_device(jax.devices("cpu")[0]):
        mapped = functools.partial(jax.shard_map, mesh=make_mesh(), **specs)
        assert_same_step(mapped, biased, *arguments(4, 4))


def test_vmap_over_a_sharded_axis_keeps_the_kernels(emulated_cpu):
    mesh = make_mesh("explicit")
    with jax.set_mesh(mesh):
        *arrays, bias = arguments(4)
        arrays = jax.device_put([x[:, None] for x in arrays], NamedSharding(mesh, P("rows")))
        steps = (
            jit(_gradient(jax.vmap(f, (0, 0, 0, None)))) for f in (jaxops.fuse(biased), biased)
        )
        ours, theirs = (each.lower(*arrays, bias).compile() for each in steps)
        assert_near(ours(*arrays, bias), theirs(*arrays, bias))
    assert "jaxops_attention_keys" in [x.name for x in hlo.compiled_calls(ours)]

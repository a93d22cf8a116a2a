"""Random numbers in a loop have JAX's own bits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, random
from jax.sharding import PartitionSpec as P

import jaxops
from tests import hlo
from tests.fusion.checks import assert_same, forward_only, is_fused, jit
from tests.transformations import meshes

DRAWS = {
    "bits": lambda key: random.bits(key, (3,), "uint32"),
    "bytes": lambda key: random.bits(key, (5,), "uint8"),
    "halves": lambda key: random.bits(key, (2, 3), "uint16"),
    "one number": lambda key: random.bits(key, (), "uint32"),
    "keys": lambda key: random.key_data(random.split(random.clone(key), (2, 3))[1, ::2]),
    "folded": lambda key: random.bits(random.fold_in(key, random.bits(key, (), "uint32"))),
    "seeded": lambda key: random.bits(random.key(random.bits(key, (), "uint32").view("int32"))),
    "out of range": lambda key: random.key_data(jnp.take(random.split(key), random.bits(key) % 4)),
    "choice": lambda key: random.choice(key, 4, (2,), p=jnp.array([0.125, 0.5, 0.125, 0.25])),
    "uniform": lambda key: random.uniform(key, (4,)),
    "bernoulli": lambda key: random.bernoulli(key, 0.3, (4,)),
    "randint": lambda key: random.randint(key, (3,), -5, 1000),
}


def chain(draw):
    def step(key, _):
        key, own = random.split(key)
        return key, draw(own)

    def last_and_draws(key):
        key, draws = lax.scan(step, key, length=5)
        return random.key_data(key), draws

    return jax.vmap(last_and_draws)


def assert_same_bits(function, *args):
    fused = jit(jaxops.fuse(function))
    assert is_fused(fused.trace(*args))
    jax.tree.map(np.testing.assert_array_equal, fused(*args), jit(function)(*args))


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize("is_partitionable", [True, pytest.param(False, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "name", [x if x == "bits" else pytest.param(x, marks=pytest.mark.slow) for x in DRAWS]
)
def test_the_bits_are_jaxs(name, is_partitionable):
    with jax.threefry_partitionable(is_partitionable):
        assert_same_bits(chain(DRAWS[name]), random.split(random.key(1), 7))


@pytest.mark.slow
@pytest.mark.emulated
def test_so_they_are_from_raw_keys_and_in_64_bits():
    with jax.enable_x64(True):
        wide = chain(lambda key: random.bits(key, (3,), "uint64"))
        assert_same_bits(wide, random.split(random.PRNGKey(2**40 + 1), 7))


def _shared_keys(x, key):
    """One key a step serves all elements."""
    steps = random.split(key, 6)
    return lax.scan(lambda x, key: (x ^ random.bits(key, x.shape, x.dtype), x), x, steps)


@pytest.mark.slow
@pytest.mark.emulated
def test_a_large_draw_is_shared_out_among_threads():
    args = jnp.zeros((30, 40), "uint32"), random.key(3)
    assert_same_bits(_shared_keys, *args)
    with jax.threefry_partitionable(False):  # There each element has a partner, far away.
        assert_same(_shared_keys, *args, under=forward_only, tolerance=0, fuses=False)


@pytest.mark.slow
@pytest.mark.parametrize("kind", meshes.KINDS)
def test_sharded_bits_are_the_same(kind, emulated_cpu):
    x, keys = jnp.zeros((8, 6), "uint32"), random.split(random.key(1), 8)
    programs = [
        (_shared_keys, (x, keys[0]), (P("rows", "columns"), P())),
        (chain(DRAWS["bits"]), (keys,), (P("rows"),)),
    ]
    for function, args, specs in programs:
        expected = jax.device_get(jit(function)(*args))
        with jax.set_mesh(mesh := meshes.make_mesh(kind)):
            args = meshes.place(mesh, args, specs)
            compiled = jit(jaxops.fuse(function)).lower(*args).compile()
        assert [call.name for call in hlo.compiled_calls(compiled)] == ["jaxops_loop"]
        assert not hlo.collectives(compiled)
        jax.tree.map(np.testing.assert_array_equal, jax.device_get(compiled(*args)), expected)


@pytest.mark.slow
def test_each_device_may_have_keys_of_its_own(emulated_cpu):
    def drawn(seeds):
        return chain(DRAWS["uniform"])(jax.vmap(random.key)(seeds))

    mapped = jax.shard_map(drawn, mesh=meshes.make_mesh(), in_specs=P("rows"), out_specs=P("rows"))
    assert_same_bits(mapped, jnp.arange(8))


@pytest.mark.slow
@pytest.mark.emulated
def test_a_normal_draw_is_within_rounding():
    keys = random.split(random.key(1), 99)
    assert_same(chain(lambda key: random.normal(key, (5,))), keys, under=forward_only)


def test_another_generator_stays_with_xla():
    report = jaxops.explain(
        jaxops.fuse(chain(DRAWS["bits"])), random.split(random.key(1, impl="rbg"))
    )
    assert not report.forward and "key<rbg>" in report.left_to_xla[0].reason

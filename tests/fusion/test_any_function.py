"""`fuse` takes whatever `jit` takes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.experimental import io_callback

import jaxops
from tests import hlo
from tests.fusion.checks import (
    assert_close,
    assert_same,
    casting_jit,
    forward_only,
    layer,
    regions,
    uniform,
    with_gradients,
)

pytestmark = pytest.mark.usefixtures("every_power")


@pytest.fixture
def args():
    return uniform(4, 8), uniform(8)


def wider(x, p):
    with jax.enable_x64(True):
        return (jnp.tanh(x.astype("float64")) ** 0.1 / 3).astype("float32")


TABLE = np.linspace(1, 2, 8, dtype=np.float32)
CONTENTS = {
    "random keys": lambda x, p: layer(x * jax.random.uniform(jax.random.key(0), x.shape), p),
    "complex numbers": lambda x, p: layer(abs(jnp.exp(1j * x) ** 1.5 + x), p),
    "float8": lambda x, p: layer(x.astype(jnp.float8_e4m3fn).astype(x.dtype), p),
    "int4": lambda x, p: layer(x * x.astype(jnp.int4).astype(x.dtype), p),
    "integers": lambda x, p: (jaxops.pow(k := (3 * x).astype(int), 3) // 2 + 1).sum(0) + p ** k[0],
    "no rows": lambda x, p: layer(x[:0], p),
    "an empty sum": lambda x, p: layer(x[:, :0], p[:0]),
    "scalars": lambda x, p: jnp.tanh(jaxops.pow(x[0, 0], p[0])) + 1,
    "weak types": lambda x, p: (jaxops.pow(2.0, 0.5) + 1, jnp.sin(jnp.full(3, 2.0) ** 0.5), x),
    "constant arrays": lambda x, p: layer(x * TABLE, jnp.asarray(TABLE)) + jnp.arange(4),
    "one result twice": lambda x, p: (y := x**p, y, x),
    "linspace": lambda x, p: layer(x, jaxops.linspace(p[0], p[1], 8) + 1),
    "sorting and indexing": lambda x, p: jnp.sort(x**p)[jnp.argmax(layer(x, p))].cumsum() ** 0.5,
    "a choice of three": lambda x, p: lax.select_n(x.astype(int), x, x**p, -x) ** 2.0,
}
LEFT_TO_XLA = {"no rows", "an empty sum", "scalars", "weak types"}


@pytest.mark.parametrize("name", CONTENTS)
@pytest.mark.slow
def test_what_a_function_may_hold(name, args):
    assert_same(CONTENTS[name], *args, jit=casting_jit, fuses=name not in LEFT_TO_XLA)


def test_float64_enabled_inside_the_function(args):
    assert regions(wider, *args) == ["convert tanh pow div convert"]
    assert_same(wider, *args, under=forward_only, tolerance=1e-7)
    gradients = (
        jax.grad(lambda x, f=f: f(x, None).sum())(args[0]) for f in (jaxops.fuse(wider), wider)
    )
    assert_close(*gradients)


def test_strict_promotion(args):
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        assert_same(lambda x, p: jax.nn.relu(x) ** p[None] / 3, *args)


def test_a_key_as_argument_and_result(args):
    def function(key, x, p):
        key, other = jax.random.split(key)
        return key, layer(jnp.where(jax.random.bernoulli(other, 0.5, x.shape), x, 0), p)

    (key, y), (same, z) = (f(jax.random.key(1), *args) for f in (jaxops.fuse(function), function))
    assert key == same
    assert_close(y, z)


def test_effects_happen_once_and_in_order(args):
    seen = []

    def note(label, x):
        io_callback(lambda _: seen.append(label), None, x, ordered=True)

    @jaxops.fuse
    def function(x, p):
        note(0, layer(x, p))
        note(1, x)
        late = io_callback(lambda x: seen.append(2) or x, x, x, ordered=True)
        note(3, x**p)  # Nothing else needs this power.
        return layer((late**p).T.T, p)

    jax.block_until_ready(function(*args))
    jax.effects_barrier()
    assert seen == [0, 1, 2, 3]


def test_refs_are_read_and_written_in_order(args):
    def function(outer, x, p):
        inner = jax.new_ref(x)
        before = outer[...]
        outer[...] = x**p
        inner[...] += outer[...] ** 0.5
        outer[0] = p
        return layer((jax.freeze(inner) ** 0.5).T.T, p), before

    refs = [jax.new_ref(jnp.zeros((4, 8))) for _ in range(2)]
    assert_close(jaxops.fuse(function)(refs[0], *args), function(refs[1], *args))
    assert_close(refs[0][...], refs[1][...])


def body(x, p):
    return jnp.tanh(jaxops.pow(x, p * TABLE)) + 0.5


def named(x, p):
    return checkpoint_name(body(x, p), "kept") * x


KEEP = jax.checkpoint_policies.save_only_these_names("kept")
# A `sort` keeps a loop around it from being one kernel.
BODIES = {
    "jit": jax.jit(body),
    "scan": lambda x, p: lax.scan(lambda c, row: (body(c, p).sort(), row + c), x[0], x),
    "fori_loop": lambda x, p: lax.fori_loop(0, 3, lambda i, c: body(c, p).sort(0), x),
    "cond": lambda x, p: lax.cond(p[0] > 0, body, lambda x, p: x, x, p),
    "checkpoint": jax.checkpoint(body),
    "checkpoint with a policy": jax.checkpoint(named, policy=KEEP),
    "checkpoint in scan": lambda x, p: lax.map(jax.checkpoint(lambda y: body(y, p).sort()), x),
    "fuse": jaxops.fuse(body),
    "fuse with a sum": jaxops.fuse(layer),
    "fuse without a power": jaxops.fuse(lambda x, p: jnp.exp(jaxops.clip(x, 1.0))),
}


@pytest.mark.parametrize("name", BODIES)
@pytest.mark.slow
@pytest.mark.unsampled
def test_it_looks_into_bodies(name, args):
    launched = hlo.kernels(with_gradients(jaxops.fuse(BODIES[name])), *args)
    assert set(launched) == {"jaxops_fused", "jaxops_fused_backward"}
    assert_same(BODIES[name], *args)


def test_it_looks_into_a_while_loop(args):
    def function(x, p):
        return lax.while_loop(
            lambda c: c[0] < 3, lambda c: (c[0] + 1, body(c[1], p).sort(0)), (0, x)
        )

    assert regions(function, *args) == ["pow tanh add"]
    assert_same(function, *args, under=forward_only)


def test_a_region_spans_jit_calls_and_an_inner_fuse(args):
    def function(x, p):
        return jnp.exp(jaxops.fuse(body)(jax.jit(jnp.sqrt)(x), p))

    assert regions(function, *args) == ["sqrt pow tanh add exp"]


@pytest.mark.parametrize("inner", [layer, jaxops.fuse(layer)], ids=["plain", "fused"])
def test_a_gradient_can_be_fused(inner, args):
    assert_same(jax.grad(lambda x, p: inner(x, p).sum(), (0, 1)), *args, fuses=inner is not layer)


def test_a_whole_flax_loss():
    nn = pytest.importorskip("flax.linen")

    class Network(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = nn.BatchNorm(use_running_average=False)(nn.Conv(4, (2, 2))(x))
            x = jaxops.clip(nn.gelu(x), 0.01, self.param("limit", nn.initializers.ones, ()))
            x = jaxops.pow(x, self.param("p", nn.initializers.constant(3.0), ())).mean((1, 2))
            return nn.Dense(3)(nn.Dropout(0.25, deterministic=False)(x))

    def loss(variables, images):
        rngs = {"dropout": jax.random.key(1)}
        logits, state = Network().apply(variables, images, rngs=rngs, mutable="batch_stats")
        return -nn.log_softmax(logits)[:, 0].mean(), state

    images = uniform(4, 5, 5, 2, low=-1)
    variables = jax.tree.map(
        lambda x: uniform(*x.shape), jax.eval_shape(Network().init, jax.random.key(0), images)
    )
    assert {region.endswith("clip pow") for region in regions(loss, variables, images)} == {True}
    assert_same(loss, variables, images, tolerance=2e-4)

"""The libraries' own attention layers, unchanged, with their masks and their dropout.

Each takes a length, and gives a function with its arguments. Parameters are among those.
"""

import jax
import jax.numpy as jnp
import numpy as np

from tests.attention.checks import normal

HEADS, WIDTH = 4, 128


def _sequences(batch, length, dtype):
    is_real = np.arange(length) < np.linspace(length // 2, length, batch)[:, None]
    return normal(batch, length, WIDTH, dtype=dtype), jnp.asarray(is_real)


def _with_leaves(parameters, function, *args):
    leaves, tree = jax.tree.flatten(parameters)
    count = len(leaves)
    return lambda *xs: function(tree.unflatten(xs[:count]), *xs[count:]), [*leaves, *args]


def linen(batch, length, dtype, **options):
    import flax.linen as nn

    layer = nn.MultiHeadDotProductAttention(
        HEADS, dtype, dropout_rate=0.1, deterministic=False, use_bias=False, **options
    )

    def function(variables, x, is_real):
        mask = nn.combine_masks(
            nn.make_attention_mask(is_real, is_real), nn.make_causal_mask(is_real)
        )
        return layer.apply(variables, x, mask=mask, rngs={"dropout": jax.random.key(1)})

    x, is_real = _sequences(batch, length, dtype)
    return _with_leaves(layer.init(jax.random.key(0), x[:1, :2]), function, x, is_real)


def linen_with_float32_softmax(*sizes):
    return linen(*sizes, force_fp32_for_softmax=True, broadcast_dropout=False)


def nnx(batch, length, dtype):
    from flax import nnx

    options = {"dropout_rate": 0.1, "decode": False, "use_bias": False, "keep_rngs": False}
    graph, state = nnx.split(
        nnx.MultiHeadAttention(HEADS, WIDTH, dtype=dtype, rngs=nnx.Rngs(0), **options)
    )

    def function(state, x, is_real):
        mask = nnx.make_attention_mask(is_real, is_real)
        return nnx.merge(graph, state)(x, mask=mask, deterministic=False, rngs=nnx.Rngs(dropout=1))

    return _with_leaves(state, function, *_sequences(batch, length, dtype))


def equinox(batch, length, dtype):
    import equinox as eqx

    layer = eqx.nn.MultiheadAttention(
        HEADS, WIDTH, dropout_p=0.1, dtype=dtype, key=jax.random.key(0)
    )
    arrays, rest = eqx.partition(layer, eqx.is_array)

    def function(arrays, x, is_real):
        def of_one(x, is_real, key):
            mask = jnp.tri(length, dtype=bool) & is_real
            return eqx.combine(arrays, rest)(x, x, x, mask, key=key)

        return jax.vmap(of_one)(x, is_real, jax.random.split(jax.random.key(1), batch))

    return _with_leaves(arrays, function, *_sequences(batch, length, dtype))


def jax_nn(batch, length, dtype):
    def function(x, is_real, bias):
        q, lengths = x.reshape(batch, length, HEADS, -1), is_real.sum(1)
        options = {"is_causal": True, "key_value_seq_lengths": lengths, "local_window_size": 50}
        return jax.nn.dot_product_attention(q, q[:, :, :2], q[:, :, 2:], bias, **options)

    return function, [*_sequences(batch, length, dtype), normal(length, length, dtype=dtype)]


LAYERS = {x.__name__: x for x in (linen, linen_with_float32_softmax, nnx, equinox, jax_nn)}

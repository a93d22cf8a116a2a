"""Six more spellings, written after attention's kernels were tuned."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from benchmarks.workloads.attention import attention, parameter, whole


def relative_buckets(q: Array, k: Array, v: Array, table: Array) -> Array:
    """Its bias is looked up by the logarithm of the distance, as in T5."""
    apart = np.arange(k.shape[1]) - np.arange(q.shape[1])[:, None]
    buckets = np.minimum(2 * np.log2(1 + abs(apart)), 15).astype(int) + 16 * (apart > 0)
    bias = jax.nn.one_hot(buckets, len(table)) @ table
    logits = jnp.einsum("bqhd,bkhd->bhqk", q / 8, k) + bias.transpose(2, 0, 1).astype(q.dtype)
    weights = jax.nn.softmax(logits.astype("float32")).astype(q.dtype)
    return jnp.einsum("bhqk,bkhd->bqhd", weights, v)


def cosine_windows(q: Array, k: Array, v: Array, temperature: Array) -> Array:
    q, k = (x * jax.lax.rsqrt((x * x).sum(-1, keepdims=True) + 1e-6) for x in (q, k))
    logits = q.transpose(0, 2, 1, 3) @ k.transpose(0, 2, 3, 1)
    weights = jax.nn.softmax(logits * jnp.exp(temperature)[:, None, None])
    return (weights.astype(v.dtype) @ v.transpose(0, 2, 1, 3)).transpose(0, 2, 1, 3)


def window_and_sink(q: Array, k: Array, v: Array, sink: Array) -> Array:
    batch, length, groups, width = k.shape
    logits = jnp.einsum("bqgmd,bkgd->bgmqk", q.reshape(batch, length, groups, -1, width), k) / 8
    ones = jnp.ones((length, length), bool)
    logits += jnp.where(jnp.tril(ones) & jnp.triu(ones, -127), 0, -jnp.inf).astype(q.dtype)
    column = jnp.broadcast_to(sink.reshape(groups, -1, 1, 1), (*logits.shape[:-1], 1))
    both = jnp.concatenate([logits, column.astype(q.dtype)], -1)
    weights = jax.nn.softmax(both - both.max(-1, keepdims=True))[..., :-1]
    return jnp.einsum("bgmqk,bkgd->bqgmd", weights, v).reshape(q.shape)


def dropout_for_every_head(q: Array, k: Array, v: Array, lengths: Array) -> Array:
    is_real = jnp.arange(k.shape[1]) < lengths[:, None]
    bias = jnp.where(is_real, 0, jnp.finfo(q.dtype).min).astype(q.dtype)[:, None, None]
    weights = jax.nn.softmax(jnp.einsum("...qhd,...khd->...hqk", q / 8, k) + bias)
    is_kept = jax.random.bernoulli(jax.random.key(0), 0.9, weights.shape)
    return jnp.einsum("...hqk,...khd->...qhd", jnp.where(is_kept, weights / 0.9, 0), v)


def prefix_with_one_key_head(q: Array, k: Array, v: Array, prefixes: Array) -> Array:
    def of_one(q: Array, k: Array, v: Array, prefix: Array) -> Array:
        places = jnp.arange(len(q))
        is_hidden = places > jnp.maximum(places[:, None], prefix)
        logits = jnp.einsum("thd,sd->hts", q, k).astype("float32") / 10 - 1e9 * is_hidden
        return jnp.einsum("hts,sd->thd", jax.nn.softmax(logits).astype(v.dtype), v)

    return jax.vmap(of_one)(q, k[:, :, 0], v[:, :, 0], prefixes)


def retention(q: Array, k: Array, v: Array) -> Array:
    rates = jnp.log1p(-(2.0 ** (-5 - jnp.arange(q.shape[2]))))[:, None, None]
    lag = jnp.arange(q.shape[1])[:, None] - jnp.arange(k.shape[1])
    decay = jnp.where(lag >= 0, jnp.exp(rates * jnp.abs(lag)), 0)
    weights = jnp.einsum("bnhd,bmhd->bhnm", q, k) * decay / 8
    return jnp.einsum("bhnm,bmhd->bnhd", weights.astype(v.dtype), v)


ATTENTIONS = [
    attention(
        "relative buckets, 64", relative_buckets, (32, 512, 12, 64), "own", parameter(32, 12)
    ),
    attention("cosine windows, 32", cosine_windows, (2048, 64, 6, 32), "own", parameter(6)),
    attention(
        "window and sink, 64", window_and_sink, (2, 2048, 32, 64), "own", parameter(32), key_heads=4
    ),
    attention(
        "dropout for every head, 64",
        dropout_for_every_head,
        (32, 384, 12, 64),
        "own",
        whole(32, low=100, high=385),
    ),
    attention(
        "prefix, one key head, 96",
        prefix_with_one_key_head,
        (8, 1500, 8, 96),
        "own",
        whole(8, low=1, high=700),
        key_heads=1,
    ),
    attention("retention, 64", retention, (8, 2048, 8, 64), "own"),
]

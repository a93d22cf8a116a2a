"""Attentions as people write them. Each is a function and its arguments, at a small size."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.nn import dot_product_attention, logsumexp, softmax

from tests.attention.checks import normal, qkv

SPELLINGS = {}


def spelling(*extras, **sizes):
    """An extra is the shape of a float32 array, or an array."""

    def add(fn):
        def arguments(**changes):
            others = (normal(*x, dtype="float32") if isinstance(x, tuple) else x for x in extras)
            return *qkv(**sizes | changes), *others

        SPELLINGS[fn.__name__] = fn, arguments
        return fn

    return add


def scores(q, k):
    return (
        jnp.einsum("bqhd,bkhd->bhqk", q, k, preferred_element_type="float32") / q.shape[-1] ** 0.5
    )


def mixed(p, v):
    return jnp.einsum("bhqk,bkhd->bqhd", p.astype(v.dtype), v)


def lag(q, k):
    return jnp.arange(q.shape[1])[:, None] - jnp.arange(k.shape[1])


@spelling(queries=64)
def plain(q, k, v):
    return mixed(softmax(scores(q, k)), v)


@spelling(queries=150, heads=4, shared=2)
def causal_with_grouped_heads(q, k, v):
    return dot_product_attention(q, k, v, is_causal=True)


@spelling(np.int32([70, 31]), np.int32([40, 80]), batch=2)
def with_lengths_and_a_residual(q, k, v, queries, keys):
    lengths = {"query_seq_lengths": queries, "key_value_seq_lengths": keys}
    return dot_product_attention(q, k, v, return_residual=True, **lengths)


@spelling(queries=200, heads=1)
def local_window(q, k, v):
    return dot_product_attention(q, k, v, local_window_size=(20, 3))


@spelling(width=24, keys=77)
def heads_first(q, k, v):
    q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
    return (softmax(q @ k.mT / 5) @ v).swapaxes(1, 2)


@spelling(batch=2, queries=40)
def mapped_over_heads_and_examples(q, k, v):
    return jax.vmap(jax.vmap(lambda q, k, v: softmax(q @ k.T / 4) @ v, 1, 1))(q, k, v)


@spelling()
def along_a_middle_axis(q, k, v):
    return jnp.einsum("bkqh,bkhd->bhdq", softmax(jnp.einsum("bkhd,bqhd->bkqh", k, q) / 4, 1), v)


@spelling()
def by_hand(q, k, v):
    s = scores(q, k)
    e = jnp.exp(s - s.max(-1, keepdims=True))
    return mixed(e / e.sum(-1, keepdims=True), v)


@spelling()
def divided_last(q, k, v):
    s = scores(q, k)
    e = jnp.exp(s - s.max(-1, keepdims=True))
    return mixed(e, v) / e.sum(-1).mT[..., None]


@spelling()
def unshifted(q, k, v):
    e = jnp.exp(scores(q, k))
    return mixed(e / (1 + e.sum(-1, keepdims=True)), v)


@spelling()
def through_its_logarithm(q, k, v):
    return mixed(jnp.exp(jax.nn.log_softmax(scores(q, k))), v)


@spelling()
def returning_logsumexp(q, k, v):
    s = jnp.where(lag(q, k) >= 0, scores(q, k), -jnp.inf)
    total = logsumexp(s, -1, keepdims=True)
    return mixed(jnp.exp(s - total), v), total


@spelling(width=48, values=32)
def with_where(q, k, v):
    return mixed(softmax(scores(q, k), where=lag(q, k) > 0), v)


@spelling(np.arange(80) % 3 > 0)
def masked_after_the_exponential(q, k, v, mask):
    s = scores(q, k)
    e = jnp.exp(s - lax.stop_gradient(s.max(-1, keepdims=True))) * mask
    return mixed(e / e.sum(-1, keepdims=True), v)


@spelling(heads=4, shared=2, queries=130)
def capped_window(q, k, v):
    grouped = q.reshape(*k.shape[:3], -1, q.shape[-1])
    s = jnp.einsum("bqhgd,bkhd->bqhgk", grouped, k).reshape(*q.shape[:3], -1)
    near = (lag(q, k) >= 0) & (lag(q, k) < 40)
    p = softmax(jnp.where(near[:, None], 5 * jnp.tanh(s / 5), -2e38).astype("float32"))
    p = p.astype(v.dtype).reshape(*grouped.shape[:-1], -1)
    return jnp.einsum("bqhgk,bkhd->bqhgd", p, v).reshape(q.shape)


@spelling((2, 80, 80), np.int32([50, 80, 9]), batch=3)
def learned_bias(q, k, v, bias, lengths):
    padding = jnp.where(jnp.arange(k.shape[1]) < lengths[:, None, None, None], 0.0, -1e10)
    return mixed(softmax(scores(q, k) + bias + padding), v)


@spelling((2, 2, 70, 75), batch=2, queries=70, keys=75)
def bias_for_every_score(q, k, v, bias):
    return dot_product_attention(q, k, v, bias, is_causal=True)


@spelling((80,), (2,), (80, 1), ())
def small_parameters(q, k, v, of_keys, of_heads, of_queries, temperature):
    s = scores(q, k) * jnp.exp(temperature / 4) * (1 + of_queries / 8) + of_keys
    return mixed(softmax(s) * of_heads[:, None, None], v)


@spelling((2, 36, 6), (2, 36, 6), queries=36)
def rows_and_columns_of_an_image(q, k, v, by_row, by_column):
    s = scores(q, k).reshape(1, 2, 36, 6, 6) + by_row[..., None] + by_column[..., None, :]
    return mixed(softmax(s.reshape(1, 2, 36, 36)), v)


@spelling((2, 16))
def gathered_bias(q, k, v, table):
    return mixed(softmax(scores(q, k) + table[:, jnp.clip(lag(q, k), -8, 7) + 8]), v)


@spelling(heads=4)
def alibi(q, k, v):
    slopes = 0.5 ** jnp.arange(1, q.shape[2] + 1)[:, None, None]
    return mixed(softmax(jnp.where(lag(q, k) >= 0, scores(q, k) - slopes * lag(q, k), -jnp.inf)), v)


@spelling(np.repeat([[0, 1, 2], [0, 0, 1]], [70, 80, 50], 1), batch=2, queries=200, heads=1)
def packed_documents(q, k, v, ids):
    mask = (ids[:, :, None] == ids[:, None]) & np.tri(200, dtype=bool)
    return dot_product_attention(q, k, v, mask=mask[:, None])


@spelling(np.where(np.tri(140), 0, np.finfo("float32").min).astype("float32"), queries=140)
def added_mask(q, k, v, mask):
    return mixed(softmax(scores(q, k) + lax.stop_gradient(mask)), v)


@spelling()
def dropout(q, k, v):
    p = softmax(scores(q, k))
    return mixed(jnp.where(jax.random.bernoulli(jax.random.key(1), 0.7, p.shape), p / 0.7, 0), v)


@spelling((4,), heads=4, shared=2)
def sinks(q, k, v, sink):
    k, v = (jnp.repeat(x, 2, 2) for x in (k, v))
    s = jnp.where(lag(q, k) > 0, scores(q, k), -jnp.inf)
    s = jnp.concatenate([s, jnp.broadcast_to(sink[:, None, None], (*s.shape[:3], 1))], -1)
    return mixed(softmax(s)[..., :-1], v)


@spelling((2,))
def sinks_by_hand(q, k, v, sink):
    s, sink = scores(q, k), sink[:, None, None]
    most = jnp.maximum(s.max(-1, keepdims=True), sink)
    e = jnp.exp(s - most)
    return mixed(e / (e.sum(-1, keepdims=True) + jnp.exp(sink - most)), v)


@spelling((2,))
def shifted_before_its_softmax(q, k, v, sink):
    s = jnp.where(lag(q, k) >= 0, scores(q, k), -1e30)
    s = jnp.concatenate([s, jnp.broadcast_to(sink[:, None, None], (*s.shape[:3], 1))], -1)
    return mixed(softmax(s - s.max(-1, keepdims=True))[..., :-1], v)


@spelling(width=24)
def scaled_before_its_product(q, k, v):
    q, k = (q * 0.5).swapaxes(1, 2), k / jnp.sqrt(6.0).astype(k.dtype)
    return mixed(softmax(jnp.einsum("bhqd,bkhd->bhqk", q, k, preferred_element_type="float32")), v)


@spelling((16, 16), (16, 16))
def between_narrow_projections(q, k, v, before, after):
    return plain(q @ before.astype(q.dtype) / 4, k, v) @ after.astype(q.dtype)


@spelling()
def sigmoid(q, k, v):
    return mixed(jax.nn.sigmoid(scores(q, k) - 4), v)


@spelling(queries=140)
def squared_relu(q, k, v):
    return mixed(jnp.where(lag(q, k) >= 0, jax.nn.relu(scores(q, k)) ** 2, 0) / 140, v)


@spelling(queries=140)
def retention(q, k, v):
    return mixed(scores(q, k) * 0.9 ** jnp.abs(lag(q, k)) * (lag(q, k) >= 0), v)


@spelling()
def softplus_scores(q, k, v):
    return mixed(softmax(jax.nn.softplus(scores(q, k))), v)


@spelling()
def widened_scores(q, k, v):
    return mixed(softmax(scores(q.astype("float32"), k.astype("float32"))), v)


@spelling(heads=4, shared=4)
def one_key_head(q, k, v):
    p = softmax(jnp.where(lag(q, k) >= 0, jnp.einsum("bqhd,bkd->bhqk", q, k[:, :, 0]) / 4, -1e9))
    return jnp.einsum("bhqk,bkd->bqhd", p, v[:, :, 0])


@spelling(batch=3, queries=40, keys=90)
def shared_queries(q, k, v):
    return mixed(softmax(jnp.einsum("qhd,bkhd->bhqk", q[0], k) / 4), v)


@spelling(batch=3, queries=40)
def shared_keys_with_own_values(q, k, v):
    return mixed(softmax(jnp.einsum("bqhd,khd->bhqk", q, k[0]) / 4), v)


@spelling()
def of_one_array(q, k, v):
    return plain(q, q, q) + k * v


@spelling(width=20, values=12)
def odd_widths(q, k, v):
    return plain(q, k, v)

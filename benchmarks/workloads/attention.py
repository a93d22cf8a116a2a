"""Attention and its kin, as their users write them. Arrays are [batch, length, heads, width]."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from benchmarks.traits import CAP, WINDOW, Attention
from benchmarks.workload import Operand

DOCUMENT = 1024  # Tokens, in the mean.


def _scores(q: Array, k: Array) -> Array:
    products = jnp.einsum("bqhd,bkhd->bhqk", q, k, preferred_element_type="float32")
    return products * q.shape[-1] ** -0.5


def _mixed(weights: Array, v: Array) -> Array:
    return jnp.einsum("bhqk,bkhd->bqhd", weights.astype(v.dtype), v)


def _lag(q: Array) -> Array:
    places = jnp.arange(q.shape[1])
    return places[:, None] - places


def flax_causal(q: Array, k: Array, v: Array) -> Array:
    return nn.dot_product_attention(q, k, v, mask=nn.make_causal_mask(q[..., 0, 0]))


def heads_first(q: Array, k: Array, v: Array) -> Array:
    q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
    return (jax.nn.softmax(q @ k.mT / q.shape[-1] ** 0.5) @ v).swapaxes(1, 2)


def latent(q: Array, k: Array, v: Array) -> Array:
    return _mixed(jax.nn.softmax(_scores(q, k), where=_lag(q) >= 0), v)


def capped_window(q: Array, k: Array, v: Array) -> Array:
    grouped = (q * q.shape[-1] ** -0.5).reshape(*k.shape[:3], -1, q.shape[-1])
    s = jnp.einsum("bqhgd,bkhd->bqhgk", grouped, k).reshape(*q.shape[:3], -1)
    is_near = (_lag(q) >= 0) & (_lag(q) < WINDOW)
    s = jnp.where(is_near[:, None], jnp.tanh(s / CAP) * CAP, -2.38e38)
    weights = jax.nn.softmax(s.astype("float32")).astype(v.dtype).reshape(*grouped.shape[:-1], -1)
    return jnp.einsum("bqhgk,bkhd->bqhgd", weights, v).reshape(q.shape)


def learned_bias(q: Array, k: Array, v: Array, bias: Array, lengths: Array) -> Array:
    is_real = jnp.arange(k.shape[1]) < lengths.reshape(-1, 1, 1, 1)
    return _mixed(jax.nn.softmax(_scores(q, k) + bias + jnp.where(is_real, 0.0, -1e10)), v)


def alibi(q: Array, k: Array, v: Array) -> Array:
    slopes = 256 ** -(jnp.arange(1, q.shape[2] + 1) / q.shape[2])
    s = _scores(q, k) - slopes[:, None, None] * _lag(q)
    return _mixed(jax.nn.softmax(jnp.where(_lag(q) >= 0, s, -jnp.inf)), v)


def packed(q: Array, k: Array, v: Array, draws: Array) -> Array:
    """A document starts at each draw of 0."""
    ids = jnp.cumsum(draws == 0, 1)
    mask = nn.combine_masks(nn.make_attention_mask(ids, ids, jnp.equal), nn.make_causal_mask(ids))
    return nn.dot_product_attention(q, k, v, mask=mask)


def dropped(q: Array, k: Array, v: Array, lengths: Array) -> Array:
    """The padding's own rows are wholly masked."""
    is_real = jnp.arange(k.shape[1]) < lengths[:, None]
    dropout: dict[str, Any] = {"dropout_rate": 0.1, "dropout_rng": jax.random.key(0)}
    mask = nn.make_attention_mask(is_real, is_real)
    return nn.dot_product_attention(q, k, v, mask=mask, **dropout)


def sinks(q: Array, k: Array, v: Array, sink: Array) -> Array:
    k, v = (x.repeat(q.shape[2] // x.shape[2], 2) for x in (k, v))
    s = jnp.where(_lag(q) >= 0, _scores(q, k), -jnp.inf)
    column = jnp.broadcast_to(sink.reshape(-1, 1, 1), (*s.shape[:-1], 1))
    return _mixed(jax.nn.softmax(jnp.concatenate([s, column], -1))[..., :-1], v)


def sigmoid(q: Array, k: Array, v: Array) -> Array:
    return _mixed(jax.nn.sigmoid(_scores(q, k) - jnp.log(k.shape[1])), v)


def attention(
    name: str,
    function: Callable[..., Array],
    shape: tuple[int, int, int, int],
    traits: str = "",
    *extras: Operand,
    dtype: str = "bfloat16",
    keys: int = 0,
    key_heads: int = 0,
    value_width: int = 0,
) -> Attention:
    batch, length, heads, width = shape
    k = batch, keys or length, key_heads or heads, width
    q, k, v = (Operand(x, dtype, normal=True) for x in (shape, k, (*k[:3], value_width or width)))
    result = replace(q, shape=(*shape[:3], v.shape[3]))
    options: dict[str, Any] = {"composite": True, "takes_ops": False, "allowed_error": 0.03}
    operands = q, k, v, *extras
    return Attention(
        name, function, operands, (result,), traits=frozenset(traits.split()), **options
    )


def parameter(*shape: int) -> Operand:
    return Operand(shape, "float32", normal=True)


def whole(*shape: int, low: int, high: int) -> Operand:
    return Operand(shape, "int32", low, high, whole=True, gradient=False)


def _biased(name: str, batch: int, length: int, heads: int, width: int) -> Attention:
    extras = parameter(heads, length, length), whole(batch, low=length // 2, high=length + 1)
    return attention(name, learned_bias, (batch, length, heads, width), "bias", *extras)


_jax_causal = partial(jax.nn.dot_product_attention, is_causal=True)
_GPT, _VIT = (16, 1024, 12, 64), (256, 197, 12, 64)
ATTENTIONS = [
    attention("Flax, causal, 64", flax_causal, _GPT, "causal"),
    attention("grouped, causal, 128", _jax_causal, (4, 4096, 32, 128), "causal", key_heads=8),
    attention("197 patches, 64", nn.dot_product_attention, _VIT),
    attention("heads first, 72", heads_first, (32, 1024, 16, 72)),
    attention("77 keys, 40", jax.nn.dot_product_attention, (32, 4096, 8, 40), keys=77),
    attention("latent, 192 and 128", latent, (4, 4096, 16, 192), "causal", value_width=128),
    attention("capped window, 256", capped_window, (2, 8192, 8, 256), "window cap", key_heads=4),
    _biased("learned bias, 64", 64, 512, 12, 64),
    _biased("pair bias, 32", 384, 384, 4, 32),
    attention("ALiBi, 128", alibi, (8, 2048, 16, 128), "causal alibi"),
    attention(
        "packed documents, 128",
        packed,
        (2, 8192, 16, 128),
        "documents",
        whole(2, 8192, low=0, high=DOCUMENT),
    ),
    attention(
        "padding and dropout, 64",
        dropped,
        (64, 512, 16, 64),
        "padding",
        whole(64, low=256, high=513),
    ),
    attention("sinks, 64", sinks, (2, 4096, 64, 64), "causal sinks", parameter(64), key_heads=8),
    attention("sigmoid, 64", sigmoid, (8, 2048, 16, 64), "own"),
    attention("Flax, causal, 64", flax_causal, _GPT, "causal", dtype="float32"),
    attention("197 patches, 64", nn.dot_product_attention, _VIT, dtype="float32"),
]

"""Two models that nothing in jaxops was tuned on, in the other two libraries' own styles."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from flax import nnx

from benchmarks.workload import Array
from benchmarks.workloads.models import Setup, attention, random_tokens, rotated

DTYPE = jnp.bfloat16


class GemmaLayer(nnx.Module):
    def __init__(self, width: int, head: int, rngs: nnx.Rngs) -> None:
        linear = partial(nnx.LinearGeneral, use_bias=False, dtype=DTYPE, rngs=rngs)
        heads = width // head
        self.norms = nnx.List(nnx.RMSNorm(width, dtype=DTYPE, rngs=rngs) for _ in range(4))
        self.query, self.key, self.value = (linear(width, (heads, head)) for _ in range(3))
        self.out = linear((heads, head), width, axis=(-2, -1))
        self.gate, self.up = (linear(width, 4 * width) for _ in range(2))
        self.down = linear(4 * width, width)

    def __call__(self, x: Array) -> Array:
        h = self.norms[0](x)
        mixed = attention(rotated(self.query(h)), rotated(self.key(h)), self.value(h), True)
        x = x + self.norms[1](self.out(mixed))
        h = self.norms[2](x)
        return x + self.norms[3](self.down(nnx.gelu(self.gate(h)) * self.up(h)))


class Gemma(nnx.Module):
    """A norm on both sides of each branch, a gated GELU, and a soft cap on the logits."""

    def __init__(self, depth: int, width: int, head: int, words: int, key: Array) -> None:
        rngs = nnx.Rngs(key)
        self.embedding = nnx.Embed(words, width, dtype=DTYPE, rngs=rngs)
        self.layers = nnx.List(GemmaLayer(width, head, rngs) for _ in range(depth))
        self.norm = nnx.RMSNorm(width, dtype=DTYPE, rngs=rngs)

    def __call__(self, text: Array) -> Array:
        x = self.embedding(text) * self.embedding.features**0.5
        for layer in self.layers:
            x = layer(x)
        logits = 30 * jnp.tanh(self.embedding.attend(self.norm(x)).astype("float32") / 30)
        return optax.softmax_cross_entropy_with_integer_labels(logits, jnp.roll(text, -1, 1)).mean()


def _normed(norm: eqx.nn.LayerNorm, x: Array) -> Array:
    return jax.vmap(norm)(x).astype(DTYPE)


class BertLayer(eqx.Module):
    attention: eqx.nn.MultiheadAttention
    up: eqx.nn.Linear
    down: eqx.nn.Linear
    norms: list[eqx.nn.LayerNorm]

    def __init__(self, width: int, head: int, key: Array) -> None:
        keys = jax.random.split(key, 3)
        attention = eqx.nn.MultiheadAttention(width // head, width, key=keys[0])
        self.attention = eqx.filter(attention, eqx.is_array)  # Its dropout's settings are leaves.
        self.up = eqx.nn.Linear(width, 4 * width, key=keys[1])
        self.down = eqx.nn.Linear(4 * width, width, key=keys[2])
        self.norms = [eqx.nn.LayerNorm(width) for _ in range(2)]

    def __call__(self, x: Array) -> Array:
        x = _normed(self.norms[0], x + self.attention(x, x, x, inference=True))
        hidden = jax.nn.gelu(jax.vmap(self.up)(x), approximate=False)
        return _normed(self.norms[1], x + jax.vmap(self.down)(hidden))


class Bert(eqx.Module):
    """Written for one sequence, with the library's own attention, and cast as a whole."""

    embedding: eqx.nn.Embedding
    layers: list[BertLayer]
    out: eqx.nn.Linear

    def __init__(self, depth: int, width: int, head: int, words: int, key: Array) -> None:
        first, *keys, last = jax.random.split(key, depth + 2)
        self.embedding = eqx.nn.Embedding(words, width, key=first)
        self.layers = [BertLayer(width, head, key) for key in keys]
        self.out = eqx.nn.Linear(width, words, key=last)

    def masked_loss(self, text: Array) -> Array:
        is_hidden = jnp.arange(len(text)) % 7 == 0
        x = jax.vmap(self.embedding)(jnp.where(is_hidden, 0, text))
        for layer in self.layers:
            x = layer(x)
        logits = jax.vmap(self.out)(x).astype("float32")
        return optax.softmax_cross_entropy_with_integer_labels(logits, text).mean(where=is_hidden)

    def __call__(self, texts: Array) -> Array:
        narrow = jax.tree.map(lambda x: x.astype(DTYPE), self)
        return jax.vmap(narrow.masked_loss)(texts).mean()


class AsLinen(NamedTuple):
    """For a module that holds its own parameters, and returns its loss."""

    build: Callable[[Array], Any]

    def init(self, key: Array, batch: Array) -> dict[str, Any]:
        return {"params": self.build(key)}

    def apply(self, variables: dict[str, Any], batch: Array, mutable: Any) -> tuple[Array, Any]:
        return variables["params"](batch), {}


def _setup(name: str, kind: Any, sizes: tuple[int, ...], rows: int, length: int) -> Setup:
    """`sizes` are the depth, the width, a head's width and the number of words."""
    tiny = AsLinen(partial(kind, 1, 32, 16, 96)), random_tokens(4, 16, 96)
    return Setup(name, AsLinen(partial(kind, *sizes)), random_tokens(rows, length, sizes[-1]), tiny)


SETUPS = [
    _setup("Gemma 2 in NNX", Gemma, (6, 1152, 128, 64000), 16, 1024),
    _setup("BERT in Equinox", Bert, (6, 768, 64, 30528), 32, 512),
]

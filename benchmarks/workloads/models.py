"""Five ordinary Flax models, each of which returns its loss. None knows of jaxops.

Parameters are float32, and everything else has the model's `dtype`. The defaults are the sizes
that are benchmarked.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from benchmarks.workload import Array, Operand


def attention(q: Array, k: Array, v: Array, is_causal: bool) -> Array:
    return jax.nn.dot_product_attention(q, k, v, is_causal=is_causal)


def cudnn_attention(q: Array, k: Array, v: Array, is_causal: bool) -> Array:
    has_cudnn = jax.default_backend() == "gpu" and q.dtype.itemsize == 2
    implementation: Any = "cudnn" if has_cudnn else "xla"
    return jax.nn.dot_product_attention(q, k, v, is_causal=is_causal, implementation=implementation)


def _classifying(logits: Array, labels: Array) -> Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits.astype("float32"), labels).mean()


def _predicting(logits: Array, tokens: Array) -> Array:
    return _classifying(logits, jnp.roll(tokens, -1, axis=1))


class Model(nn.Module):
    dtype: str = "bfloat16"

    @nn.nowrap
    def dense(self, features: int, x: Array, **options: Any) -> Array:
        return nn.Dense(features, dtype=self.dtype, **options)(x)

    @nn.nowrap
    def conv(self, features: int, size: int, x: Array, stride: int = 1, **options: Any) -> Array:
        return nn.Conv(features, (size, size), stride, dtype=self.dtype, **options)(x)


class Transformer(Model):
    depth: int = 12
    width: int = 768
    head: int = 64
    attend: Callable[..., Array] = attention

    @nn.nowrap
    def in_heads(self, x: Array) -> Array:
        return x.reshape(*x.shape[:-1], -1, self.head)

    @nn.nowrap
    def self_attention(self, x: Array, is_causal: bool) -> Array:
        q, k, v = map(self.in_heads, jnp.split(self.dense(3 * self.width, x), 3, axis=-1))
        return self.dense(self.width, self.attend(q, k, v, is_causal).reshape(x.shape))

    @nn.nowrap
    def feed_forward(self, x: Array) -> Array:
        return self.dense(self.width, nn.gelu(self.dense(4 * self.width, x)))


class Gpt2(Transformer):
    words: int = 50304

    @nn.compact
    def __call__(self, tokens: Array) -> Array:
        table = partial(nn.Embed, features=self.width, dtype=self.dtype)
        norm, length = partial(nn.LayerNorm, dtype=self.dtype), tokens.shape[1]
        embedding = table(self.words)
        x = embedding(tokens) + table(length)(jnp.arange(length))
        for _ in range(self.depth):
            x = x + self.self_attention(norm()(x), is_causal=True)
            x = x + self.feed_forward(norm()(x))
        return _predicting(embedding.attend(norm()(x)), tokens)


def rotated(x: Array, base: float = 1e6) -> Array:
    _, length, _, head = x.shape
    frequencies = base ** (-jnp.arange(head // 2) / (head // 2))
    angles = (jnp.arange(length)[:, None] * frequencies)[:, None]
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    first, second = jnp.split(x.astype("float32"), 2, axis=-1)
    turned = first * cos - second * sin, second * cos + first * sin
    return jnp.concatenate(turned, axis=-1).astype(x.dtype)


class Qwen3(Transformer):
    """Twelve layers of the 0.6B model, in which two heads of queries share their keys."""

    width: int = 1024
    head: int = 128
    words: int = 151936

    @nn.compact
    def __call__(self, tokens: Array) -> Array:
        linear, norm = partial(self.dense, use_bias=False), partial(nn.RMSNorm, dtype=self.dtype)
        embedding = nn.Embed(self.words, self.width, dtype=self.dtype)
        x = embedding(tokens)
        for _ in range(self.depth):
            normed = norm()(x)
            q, k, v = (self.in_heads(linear(n * self.width, normed)) for n in (2, 1, 1))
            mixed = self.attend(rotated(norm()(q)), rotated(norm()(k)), v, True)
            x = x + linear(self.width, mixed.reshape(*tokens.shape, -1))
            normed = norm()(x)
            gate, up = (linear(3 * self.width, normed) for _ in range(2))
            x = x + linear(self.width, nn.silu(gate) * up)
        return _predicting(embedding.attend(norm()(x)), tokens)


class DiT(Transformer):
    """DiT-B/2, conditioned on its first patch."""

    @nn.compact
    def __call__(self, patches: Array) -> Array:
        norm = partial(nn.LayerNorm, use_bias=False, use_scale=False, dtype=self.dtype)
        x = self.dense(self.width, patches)
        condition = nn.silu(self.dense(self.width, patches[:, :1]))
        for _ in range(self.depth):
            parts = iter(jnp.split(self.dense(6 * self.width, condition), 6, axis=-1))
            for branch in partial(self.self_attention, is_causal=False), self.feed_forward:
                scale, shift, gate = (next(parts) for _ in range(3))
                x = x + gate * branch(norm()(x) * (1 + scale) + shift)
        return optax.squared_error(self.dense(patches.shape[-1], norm()(x)), patches).mean()


class UNet(Model):
    """The way down of a diffusion model."""

    widths: tuple[int, ...] = (128, 256, 512)

    @nn.compact
    def __call__(self, latents: Array) -> Array:
        def activated(x: Array) -> Array:
            return nn.silu(nn.GroupNorm(dtype=self.dtype)(x))

        x, condition = latents, self.dense(512, latents.mean((1, 2), keepdims=True))
        for level, width in enumerate(self.widths):
            x = self.conv(width, 3, x, stride=2 if level else 1)
            for _ in range(2):
                inner = self.conv(width, 3, activated(x)) + self.dense(width, condition)
                x = x + self.conv(width, 3, activated(inner))
        return jnp.square(x.astype("float32")).mean()


class ResNet50(Model):
    width: int = 64
    stages: tuple[int, ...] = (3, 4, 6, 3)

    @nn.compact
    def __call__(self, images: Array) -> Array:
        def layer(features: int, size: int, x: Array, stride: int = 1) -> Array:
            x = self.conv(features, size, x, stride, use_bias=False)
            return nn.BatchNorm(use_running_average=False, dtype=self.dtype)(x)

        x = nn.max_pool(nn.relu(layer(self.width, 7, images, 2)), (3, 3), (2, 2), "SAME")
        for stage, blocks in enumerate(self.stages):
            width = self.width << stage
            for block in range(blocks):
                stride = 2 if stage and not block else 1
                inner = nn.relu(layer(width, 3, nn.relu(layer(width, 1, x)), stride))
                shortcut = x if block else layer(4 * width, 1, x, stride)
                x = nn.relu(layer(4 * width, 1, inner) + shortcut)
        return _classifying(self.dense(1000, x.mean((1, 2))), jnp.arange(len(images)))


class Setup(NamedTuple):
    name: str
    model: Any  # A `Model`, or what has its `init` and `apply`.
    batch: Operand
    tiny: tuple[Any, Operand]  # A model and a batch of the same kind that run in next to no time.
    dtype: str = "bfloat16"

    def shrunk(self) -> "Setup":
        return self._replace(model=self.tiny[0], batch=self.tiny[1])

    def written_for(self, variant: str) -> "Setup | None":
        """None if it has no attention for which to name cuDNN."""
        if variant != "fuse-cudnn":
            return self
        if not isinstance(self.model, Transformer):
            return None
        return self._replace(model=self.model.clone(attend=cudnn_attention))


def random_tokens(rows: int, length: int, words: int) -> Operand:
    return Operand((rows, length), "int32", 0, words, whole=True, skewed=True)


def _noise(*shape: int) -> Operand:
    return Operand(shape, "float32", normal=True)


_TINY = {
    "GPT-2": (Gpt2(depth=1, width=64, words=96), random_tokens(4, 16, 96)),
    "Qwen3": (Qwen3(depth=1, width=32, head=32, words=96), random_tokens(4, 16, 96)),
    "DiT": (DiT(depth=1, width=64), _noise(4, 16, 8)),
    "U-Net": (UNet(widths=(128,)), _noise(4, 4, 4, 4)),
    "ResNet-50": (ResNet50(width=8, stages=(1,)), _noise(4, 32, 32, 3)),
}
SETUPS = [
    Setup("GPT-2", Gpt2(), random_tokens(16, 1024, 50257), _TINY["GPT-2"]),
    Setup("Qwen3", Qwen3(), random_tokens(8, 2048, 151936), _TINY["Qwen3"]),
    Setup("DiT", DiT(), _noise(128, 256, 16), _TINY["DiT"]),
    Setup("U-Net", UNet(), _noise(64, 64, 64, 4), _TINY["U-Net"]),
    Setup("ResNet-50", ResNet50(), _noise(128, 224, 224, 3), _TINY["ResNet-50"]),
]

"""Seeded programs that mix what a kernel can hold with what it cannot, on large arrays."""

import random
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy import special

SHAPES = (8192, 512), (4096, 2048), (2048, 4096), (65536, 128), (16384, 768), (6000, 1000)


class Draw:
    """What an operation takes besides the latest value. Every value has the program's shape."""

    def __init__(self, seed, argument):
        self.random, self.argument, self.values = random.Random(seed), argument, []
        self.choice = self.random.choice
        self.rows, self.width = self.shape = self.choice(SHAPES)
        self.dtype = self.choice(["float32", "float32", "bfloat16"])

    def floats(self, *shape):
        return self.argument(shape, self.dtype)

    def indices(self, *shape):
        return self.argument(shape, "int32")

    def key(self):
        return jax.random.wrap_key_data(self.argument((2,), "uint32"))

    def other(self):
        """An earlier value, or a new argument."""
        is_earlier = self.values and self.random.random() < 0.6
        return self.choice(self.values) if is_earlier else self.floats(*self.shape)


def wide(x):
    return x.astype("float32")


def rotated(x, draw):
    a, b = jnp.split(x, 2, -1)
    cos, sin = (draw.floats(*a.shape[1:]) for _ in "cs")
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], -1)


def between_pairs(x, draw):
    features = draw.choice([1, 2, 3, 8, 32])
    a, b = draw.floats(draw.rows, features), draw.floats(draw.width, features)
    near = jnp.exp(-((a[:, None] - b) ** 2).sum(-1))
    return x * draw.choice([near, near.sum(1, keepdims=True), near.sum(0)])


ACTIVATIONS = jax.nn.relu, jax.nn.gelu, jax.nn.silu, jax.nn.softplus, jnp.tanh, jnp.exp, jnp.square
SPECIAL = special.gammaln, special.digamma, special.erfinv, special.i0e, special.ndtri, jnp.arctan

FUSING = {
    "activation": lambda x, d: d.choice(ACTIVATIONS)(x),
    "arithmetic": lambda x, d: d.choice([jnp.add, jnp.multiply, jnp.maximum])(x, d.other()),
    "bias": lambda x, d: x + d.floats(d.width),
    "scale": lambda x, d: x * d.choice([d.floats(d.rows, 1), d.floats(d.width), d.floats()]),
    "power": lambda x, d: abs(x) ** d.choice([1.5, d.floats(d.width)]),
    "special": lambda x, d: d.choice(SPECIAL)(wide(x)),
    "softmax": lambda x, d: d.choice([jax.nn.softmax, jax.nn.log_softmax])(x, d.choice([1, 1, 0])),
    "rms norm": lambda x, d: x * lax.rsqrt((wide(x) ** 2).mean(1)[:, None]) * d.floats(d.width),
    "layer norm": lambda x, d: jax.nn.standardize(wide(x)) * d.floats(d.width) + d.floats(d.width),
    "batch norm": lambda x, d: jax.nn.standardize(wide(x), 0) * d.floats(d.width),
    "mask": lambda x, d: jnp.where(jnp.tri(*d.shape, dtype=bool), x, 0),
    "largest": lambda x, d: x * jax.nn.one_hot(x.argmax(1), d.width),
    "rotation": rotated,
    "pairs": between_pairs,
}
OTHERS = {
    "product": lambda x, d: x @ d.floats(d.width, d.width),
    "transposed product": lambda x, d: (d.floats(d.width, d.width) @ x.T).T,
    "vector product": lambda x, d: d.other() * (x @ d.floats(d.width))[:, None],
    "gather": lambda x, d: x[d.indices(d.rows)],
    "embedding": lambda x, d: x + d.floats(1000, d.width)[d.indices(d.rows)],
    "scatter": lambda x, d: jax.ops.segment_sum(x, d.indices(d.rows), d.rows),
    "update": lambda x, d: x.at[: d.rows // 3].set(d.other()[: d.rows // 3]),
    "sort": lambda x, d: jnp.sort(x),
    "fft": lambda x, d: jnp.fft.irfft(jnp.fft.rfft(wide(x)) * d.floats(d.width // 2 + 1), d.width),
    "cumsum": lambda x, d: x.cumsum(d.choice([0, 1])),
    "transpose": lambda x, d: x.T.reshape(d.shape),
    "heads": lambda x, d: x.reshape(8, -1, 4, d.width // 4).swapaxes(1, 2).reshape(d.shape),
    "roll": lambda x, d: x - jnp.roll(x, 1, d.choice([0, 1])),
    "dropout": lambda x, d: jnp.where(jax.random.bernoulli(d.key(), 0.9, d.shape), x / 0.9, 0),
    "noise": lambda x, d: x + jax.random.normal(d.key(), d.shape, x.dtype),
}
ENDINGS = {
    "itself": lambda x, d: x,
    "two arrays": lambda x, d: (x, d.choice(d.values)),
    "row sums": lambda x, d: x.sum(1),
    "mean square": lambda x, d: (wide(x) ** 2).mean(),
    "cross-entropy": lambda x, d: jnp.take_along_axis(
        jax.nn.log_softmax(wide(x)), d.indices(d.rows, 1), 1
    ).mean(),
}


class Mixture(NamedTuple):
    steps: list[str]
    function: object
    arguments: list[jax.ShapeDtypeStruct]


def mixture(seed):
    steps, arguments = [], []

    def run(argument):
        draw, steps[:] = Draw(seed, argument), []
        draw.values.append(x := draw.floats(*draw.shape))
        for _ in range(draw.random.randint(2, 7)):
            table = draw.choice([FUSING, FUSING, FUSING, OTHERS, OTHERS])
            is_product = draw.random.random() < 0.15  # They are commoner than the rest.
            steps.append("product" if is_product else draw.choice(list(table)))
            draw.values.append(x := (FUSING | OTHERS)[steps[-1]](x, draw).astype(draw.dtype))
        steps.append(draw.choice(list(ENDINGS)))
        return ENDINGS[steps[-1]](x, draw)

    def noted(shape, dtype):
        arguments.append(jax.ShapeDtypeStruct(shape, dtype))
        return jnp.zeros(shape, dtype)

    def function(*args):
        given = iter(args)
        return run(lambda *_: next(given))

    jax.eval_shape(lambda: run(noted))
    return Mixture(steps, function, arguments)

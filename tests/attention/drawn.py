"""Seeded attentions, whose sizes, layouts and work on the scores are all drawn at random."""

import random

import jax
import jax.numpy as jnp
import numpy as np

from tests.attention.checks import normal


class Draw:
    """Axes have letters: batch, heads, queries, keys, and the widths d and e."""

    def __init__(self, seed, argument, large):
        self.random, self.argument = random.Random(seed), argument
        self.choice = self.random.choice
        lengths = (512, 777, 1024) if large else (33, 64, 70, 129, 150)
        self.sizes = {"b": self.choice([1, 2]) * (1 + 3 * large), "h": self.choice([1, 2, 4])}
        self.sizes |= {x: self.choice(lengths) for x in "qk"}
        self.sizes |= {x: self.choice([8, 16, 24, 36, 64, 80]) for x in "de"}
        self.dtype = self.choice(["bfloat16", "bfloat16", "float16", "float32"])
        if self.dtype == "float32":
            self.sizes |= {x: max(self.sizes[x], 16) for x in "de"}
        self.order = self.shuffled("bhqk")

    def shuffled(self, axes):
        return "".join(self.random.sample(axes, len(axes)))

    def array(self, axes, kind):
        return self.argument(tuple(self.sizes[x] for x in axes), kind)

    def placed(self, x, axes):
        own = "".join(each for each in self.order if each in axes)
        x = jnp.einsum(f"{axes}->{own}", x)
        return jnp.expand_dims(x, [i for i, each in enumerate(self.order) if each not in axes])

    def extra(self, choices, kind="float32"):
        axes = self.shuffled(self.choice(choices))
        return self.placed(self.array(axes, kind), axes)

    def count(self, axis):
        return self.placed(jnp.arange(self.sizes[axis]), axis)

    def mask(self):
        """Every query keeps its first key."""
        lag = self.count("q") - self.count("k")
        kinds = [
            lambda: lag >= self.choice([0, -20]),
            lambda: abs(lag) < 30,
            lambda: self.count("k") < self.extra(["b"], "int32"),
            lambda: self.extra(["qk", "bqk", "bk", "hqk"], "bool"),
            lambda: self.count("q") // 40 == self.count("k") // 40,
        ]
        return self.choice(kinds)() | (self.count("k") == 0)


SCORES = {
    "scale": lambda s, d: s * d.choice([0.5, 0.3]),
    "cap": lambda s, d: 4 * jnp.tanh(s / 4),
    "bias": lambda s, d: s + d.extra(["hqk", "qk", "bhqk", "bk", "hk"]).astype(s.dtype),
    "temperature": lambda s, d: s * (1 + d.extra(["hq", "bq"]) / 8),
    "distance": lambda s, d: s - 0.05 * abs(d.count("q") - d.count("k")) * (1 + d.count("h")),
    "chosen mask": lambda s, d: jnp.where(d.mask(), s, d.choice([-np.inf, -1e4, -6e4])),
    "added mask": lambda s, d: (
        s.astype("float32") + jnp.where(d.mask(), 0, d.choice([-1e9, -1e38]))
    ),
}


def by_hand(s, axis):
    e = jnp.exp(s - s.max(axis, keepdims=True))
    return e / e.sum(axis, keepdims=True)


def with_sink(s, axis, draw):
    sink = jnp.broadcast_to(draw.extra(["hq"]), s.max(axis, keepdims=True).shape)
    weights = jax.nn.softmax(jnp.concatenate([sink, s], axis), axis)
    return jax.lax.slice_in_dim(weights, 1, None, axis=axis)


WEIGHTS = {
    "softmax": lambda s, axis, d: jax.nn.softmax(s, axis),
    "where": lambda s, axis, d: jax.nn.softmax(s, axis, where=d.count("k") != 1),
    "by hand": lambda s, axis, d: by_hand(s, axis),
    "logsumexp": lambda s, axis, d: jnp.exp(s - jax.nn.logsumexp(s, axis, keepdims=True)),
    "sink": with_sink,
    "dropout": lambda s, axis, d: jax.nn.softmax(s, axis) * d.extra(["bhqk", "qk"], "bool") / 0.5,
    "sigmoid": lambda s, axis, d: jax.nn.sigmoid(s - 3),
}


def attention(seed, large=False):
    """Its steps' names, its function, and the shape and kind of each argument."""
    steps, arguments = [], []

    def run(argument):
        draw, steps[:] = Draw(seed, argument, large), []
        shared = draw.choice(["bh", "bh", "b", "h"])
        axes = [
            draw.shuffled(x) + y
            for x, y in [("bhq", "d"), (shared + "k", "d"), (shared + "k", "e")]
        ]
        axes[1] = draw.choice([axes[1], draw.shuffled(axes[1])])
        q, k, v = (draw.array(each, draw.dtype) for each in axes)
        wide = draw.choice([None, "float32"])
        s = jnp.einsum(f"{axes[0]},{axes[1]}->{draw.order}", q, k, preferred_element_type=wide)
        s *= draw.sizes["d"] ** -0.5
        for name in draw.random.sample(list(SCORES), draw.random.randint(0, 3)):
            steps.append(name)
        for name in sorted(steps, key=lambda name: "mask" in name):
            s = SCORES[name](s, draw)
        steps.append(draw.choice(list(WEIGHTS)))
        weights = WEIGHTS[steps[-1]](s, draw.order.index("k"), draw).astype(v.dtype)
        return jnp.einsum(f"{draw.order},{axes[2]}->{draw.shuffled('bhqe')}", weights, v)

    def noted(shape, dtype):
        arguments.append(jax.ShapeDtypeStruct(shape, dtype))
        return jnp.zeros(shape, dtype)

    def function(*args):
        given = iter(args)
        return run(lambda *_: next(given))

    jax.eval_shape(lambda: run(noted))
    return steps, function, arguments


def filled(arguments):
    def one(seed, like):
        x = normal(*like.shape, dtype="float32", seed=seed)
        return {"bool": x > 0, "int32": 40 + 20 * x}.get(like.dtype.name, x).astype(like.dtype)

    return [one(*each) for each in enumerate(arguments)]

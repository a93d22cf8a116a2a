"""Gathers and scatters as people write them, on indices that try a kernel."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ops import segment_max, segment_min, segment_sum

ROWS, ENTRIES, WIDTH = 23, 150, 24


def hard(rng, shape, rows):
    """Half are one index, and a few are negative or far outside the table."""
    usual = np.where(rng.random(shape) < 0.5, rows // 2, rng.integers(0, rows - 1, shape))
    odd = rng.choice([-1, -rows, -rows - 1, rows, 2**31 - 1, -(2**31)], shape)
    return np.where(rng.random(shape) < 0.1, odd, usual)


DISTRIBUTIONS = {
    "hard": hard,
    "uniform": lambda rng, shape, rows: rng.integers(0, rows, shape),
    "equal": lambda rng, shape, rows: np.full(shape, rows - 1),
    "sorted": lambda rng, shape, rows: np.sort(rng.integers(-2, rows + 2, shape)),
    "outside": lambda rng, shape, rows: np.full(shape, rows),
}


class Index(NamedTuple):
    shape: tuple = (ENTRIES,)
    rows: int = ROWS
    dtype: str = "int32"
    distribution: str = ""


class Spelling(NamedTuple):
    function: object
    arguments: list  # Each is an `Index`, or the shape of an array of floats.

    def drawn(self, dtype="float32", distribution="hard", seed=0):
        rng = np.random.default_rng(seed)

        def draw(x):
            if not isinstance(x, Index):
                return jnp.asarray(rng.normal(size=x), dtype)
            values = DISTRIBUTIONS[x.distribution or distribution](rng, x.shape, x.rows)
            return jnp.asarray(values.astype(x.dtype))

        return list(map(draw, self.arguments))


def messages(h, weight, senders, receivers):
    return segment_sum(h[senders] * weight[:, None], receivers, len(h))


def graph_attention(h, a, b, senders, receivers):
    logit = jax.nn.leaky_relu(a[senders] + b[receivers])
    e = jnp.exp(logit - lax.stop_gradient(segment_max(logit, receivers, len(h)))[receivers])
    weight = e / segment_sum(e, receivers, len(h))[receivers]
    return segment_sum(h[senders] * weight[..., None], receivers, len(h))


def experts(x, y, weight, choice):
    order = jnp.argsort(choice.ravel())
    back = y[jnp.argsort(order)].reshape(*choice.shape, -1)
    return x[order // choice.shape[1]], (back * weight[..., None]).sum(1)


def normalised(table, scale, i):
    x = table[i]
    return x * lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-3) * scale


TABLE, TERMS, I = (ROWS, WIDTH), (ENTRIES, WIDTH), Index()  # noqa: E741
INSIDE = Index(distribution="uniform")
into_rows = functools.partial(segment_sum, num_segments=ROWS)

SPELLINGS = {
    "x[i]": Spelling(lambda x, i: x[i], [TABLE, I]),
    "take": Spelling(lambda x, i: jnp.take(x, i, 0), [TABLE, Index((5, 30))]),
    "a fill value": Spelling(lambda x, i: x.at[i].get(mode="fill", fill_value=7), [TABLE, I]),
    "a clamped gather": Spelling(lambda x, i: jnp.take(x, i, 0, mode="clip"), [TABLE, I]),
    "no wrapping": Spelling(lambda x, i: x.at[i].get(wrap_negative_indices=False), [TABLE, I]),
    "columns": Spelling(lambda x, i: x[:, i], [(6, ROWS), I]),
    "a middle axis": Spelling(lambda x, i: x[:, i] * 2, [(3, ROWS, 8), I]),
    "a vector": Spelling(lambda x, i: jnp.exp(x[i]), [(ROWS,), I]),
    "an odd width": Spelling(lambda x, i: x[i], [(ROWS, 7), I]),
    "two rows": Spelling(lambda x, i: x[i], [(2, WIDTH), Index(rows=2)]),
    "as many rows as entries": Spelling(lambda x, i: x[i] * x, [TERMS, Index(rows=ENTRIES)]),
    "narrow indices": Spelling(
        lambda x, i: jnp.take(x, i, 0), [(300, 4), Index(rows=200, dtype="uint8")]
    ),
    "along an axis": Spelling(
        lambda x, i: jnp.take_along_axis(x, i, 1), [(4, ROWS), Index((4, ENTRIES))]
    ),
    "along the first axis": Spelling(
        lambda x, i: jnp.take_along_axis(x, i, 0), [(ROWS, 4), Index((ENTRIES, 4))]
    ),
    "rows of each example": Spelling(
        lambda x, i: jnp.take_along_axis(x, i[..., None], 1), [(3, *TABLE), Index((3, 50))]
    ),
    "vmap of one row": Spelling(jax.vmap(lambda x, i: x[i], (None, 0)), [TABLE, I]),
    "vmap of one column": Spelling(jax.vmap(lambda x, i: x[:, i], (None, 0)), [(5, ROWS), I]),
    "vmap of one element": Spelling(jax.vmap(lambda x, i: x[:, i], (None, 0)), [(1, ROWS), I]),
    "one table twice": Spelling(lambda x, i, j: (x[i] - x[j]) ** 2, [TABLE, I, I]),
    "a table that is read later": Spelling(lambda x, i: (y := x[i], x * y[0]), [TABLE, I]),
    "a bag": Spelling(lambda x, i: x[i].mean(1), [TABLE, Index((15, 10))]),
    "a normalised gather": Spelling(normalised, [TABLE, (WIDTH,), I]),
    "a gather of a gather": Spelling(lambda x, i, j: x[i][j] * 3, [TABLE, I, Index(rows=ENTRIES)]),
    "segment_sum": Spelling(into_rows, [TERMS, I]),
    "a few rows of many": Spelling(lambda x, i: x[i], [(1300, 4), Index(rows=1300)]),
    "a few columns of many": Spelling(lambda x, i: x[:, i], [(3, 1300), Index(rows=1300)]),
    "sorted segments": Spelling(
        functools.partial(into_rows, indices_are_sorted=True),
        [TERMS, Index(distribution="sorted")],
    ),
    "a weighted bincount": Spelling(lambda w, i: jnp.bincount(i, w, length=ROWS), [(ENTRIES,), I]),
    "an addition": Spelling(lambda x, u, i: x.at[i].add(jnp.tanh(u)), [TABLE, TERMS, I]),
    "a subtraction": Spelling(lambda x, u, i: x.at[i].subtract(u), [TABLE, TERMS, I]),
    "a clamped addition": Spelling(lambda x, u, i: x.at[i].add(u, mode="clip"), [TABLE, TERMS, I]),
    "an addition to ones": Spelling(lambda u, i: jnp.ones(TABLE, u.dtype).at[i].add(u), [TERMS, I]),
    "an addition of one row": Spelling(lambda x, u, i: x.at[i].add(u), [TABLE, (WIDTH,), I]),
    "an addition to columns": Spelling(
        lambda x, u, i: x.at[:, i].add(u), [(6, ROWS), (6, ENTRIES), I]
    ),
    "an addition to its own source": Spelling(lambda x, i, j: x.at[i].add(x[j]), [TABLE, I, I]),
    "segments of each example": Spelling(jax.vmap(into_rows), [(3, 50, 8), Index((3, 50))]),
    "a scattered softmax": Spelling(lambda u, i: into_rows(jax.nn.softmax(u), i), [TERMS, I]),
    "segment_max": Spelling(lambda u, i: segment_max(u * 2, i, ROWS), [TERMS, I]),
    "segment_min": Spelling(lambda u, i: segment_min(jnp.round(u), i, ROWS), [TERMS, I]),
    "a maximum": Spelling(lambda x, u, i: x.at[i].max(u), [TABLE, TERMS, I]),
    "messages": Spelling(messages, [TABLE, (ENTRIES,), I, I]),
    "graph attention": Spelling(graph_attention, [(ROWS, 2, 8), *[(ROWS, 2)] * 2, I, INSIDE]),
    "experts": Spelling(experts, [(20, WIDTH), (80, WIDTH), (20, 4), Index((20, 4), 6)]),
}
EXTREMES = "segment_max", "segment_min", "a maximum"


# Of a table, terms and an index. Each has a scatter of negated terms, or a gradient that is one.
NEGATED = {
    "a difference": lambda x, u, i: jnp.sin(u - x[i]),
    "a quotient": lambda x, u, i: u.T / jnp.take(x, i, axis=0).T,
    "several indices": lambda x, u, i: jnp.sin(u[:, 0] - x[i, i % 8]),
    "a negation": lambda x, u, i: x.at[i].add(-u),
    "a subtraction": lambda x, u, i: x.at[i].subtract(u),
}

"""Embeddings, graphs and experts. Unless a name says otherwise, indices are as skewed as words."""

from collections.abc import Callable, Iterator
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from jax.ops import segment_max, segment_sum

from benchmarks.workload import Operand, Workload

_program = partial(Workload, composite=True, takes_ops=False)
_normal = partial(Operand, normal=True)


def _indices(*shape: int, below: int, skew: str = "skewed") -> Operand:
    high = 1 if skew == "equal" else below
    return Operand(shape, "int32", 0, high, whole=True, skewed=skew == "skewed", gradient=False)


def looked_up(dtype: str, table: Array, tokens: Array) -> Array:
    return jnp.take(table.astype(dtype), tokens, axis=0)


def messages(nodes: Array, weights: Array, senders: Array, receivers: Array) -> Array:
    return jnp.zeros_like(nodes).at[receivers].add(weights[:, None] * nodes[senders])


def attended(nodes: Array, says: Array, hears: Array, senders: Array, receivers: Array) -> Array:
    """Each node takes a softmax over the edges that reach it, for each head."""
    over_edges = {"segment_ids": receivers, "num_segments": len(nodes)}
    scores = jax.nn.leaky_relu(says[senders] + hears[receivers])
    shifts = jax.lax.stop_gradient(segment_max(scores, **over_edges))
    weights = jnp.exp(scores - shifts[receivers])
    weights /= segment_sum(weights, **over_edges)[receivers]
    return segment_sum(weights[:, :, None] * nodes[senders], **over_edges)


def routed(tokens: Array, answers: Array, gates: Array, choices: Array) -> tuple[Array, Array]:
    """Each token for each of its experts, expert by expert; and the mix of what those answered."""
    by_expert = jnp.argsort(choices.reshape(-1))
    places = jnp.argsort(by_expert).reshape(choices.shape)
    mixed = jnp.sum(gates[:, :, None] * answers.reshape(choices.size, -1)[places], axis=1)
    return tokens[by_expert // choices.shape[1]].reshape(answers.shape), mixed


def _in_float32(function: Callable[..., Array], dtype: str, *operands: Array) -> Array:
    """XLA's own 16-bit sums are too far off to check ours against."""
    wide = (x if x.dtype == "int32" else x.astype("float32") for x in operands)
    return function(*wide).astype(dtype)


def _embedding(name: str, rows: int, width: int, count: int, dtype: str, skew: str) -> Workload:
    operands = _normal((rows, width), "float32"), _indices(count, below=rows, skew=skew)
    results = (_normal((count, width), dtype),)
    peers = {"reference": partial(_in_float32, partial(looked_up, "float32"), dtype)}
    return _program(name, partial(looked_up, dtype), operands, results, peers=peers)


def _messages(dtype: str, skew: str = "skewed") -> Workload:
    ends = _indices(EDGES, below=NODES, skew="uniform"), _indices(EDGES, below=NODES, skew=skew)
    operands = _normal((NODES, 128), dtype), _normal((EDGES,), dtype), *ends
    peers = {"reference": partial(_in_float32, messages, dtype)}
    return _program(f"messages, {dtype}, {skew}", messages, operands, rereads=True, peers=peers)


NODES, EDGES, TOKENS, SKEWS = 2**17, 2**21, 2**14, ("skewed", "uniform", "equal")
WIDTHS = 1, 3, 32, 127, 1000, 8192
_HEADS = [_normal(shape, "float32") for shape in [(NODES, 8, 16), (NODES, 8), (NODES, 8)]]
_ROUTED = [_normal(x, "bfloat16") for x in [(TOKENS, 2048), (8, TOKENS, 2048), (TOKENS, 8)]]
INDEXINGS = [
    *(_embedding(f"embedding, bfloat16, {x}", 50304, 768, TOKENS, "bfloat16", x) for x in SKEWS),
    _embedding("embedding, float32, skewed", 50304, 768, TOKENS, "float32", "skewed"),
    *(_messages("bfloat16", skew) for skew in SKEWS),
    _messages("float32"),
    _program("graph attention", attended, (*_HEADS, *_messages("float32").operands[2:])),
    _program(
        "experts",
        routed,
        (*_ROUTED, _indices(TOKENS, 8, below=64, skew="uniform")),
        (_ROUTED[1], _ROUTED[0]),
    ),
]


TOO_SLOW_IN_XLA = "messages, bfloat16, equal"


def of_every_size() -> Iterator[Workload]:
    """Each gathers about 2**24 elements."""
    for width in WIDTHS:
        for rows in (n for n in (32, 10**4, 10**7) if n * width < 2**31):
            for skew in SKEWS:
                name = f"width {width}, {rows} rows, {skew}"
                yield _embedding(name, rows, width, 2**24 // width, "bfloat16", skew)

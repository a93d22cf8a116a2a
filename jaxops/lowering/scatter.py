"""Runs a scatter: XLA sorts its entries, and kernels combine the terms of each run."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops.cuda import scatter
from jaxops.cuda.device import Device
from jaxops.ir import scalar
from jaxops.ir.domain import Shape, axes_of, long_dims, shape_along
from jaxops.ir.graph import Graph, Load, Node, Reducer, Store
from jaxops.ir.indexing import Scatter
from jaxops.ir.types import register
from jaxops.ir.views import steps_of
from jaxops.lowering import xla

SPARSE = 8  # Rows of a table for each entry.
# What each reducer of lib/kernels starts a float from.
_STARTS = {scalar.SUM: 0.0, scalar.MAX: -np.inf, scalar.MIN: np.inf}


def launch(
    name: str,
    graph: Graph,
    device: Device,
    operands: Sequence[Array],
    across: tuple[Any, ...],
    prefetch: bool,
) -> Array:
    """The graph's one store is a scatter, and there is an operand for each of its loads.

    Devices will combine their tables `across` some mesh axes, so only the first adds the base.
    """
    ((n, dtype, dims),), arrays = graph.stores, dict(zip(graph.loads, operands, strict=True))
    op, (*given, term), rounded = graph.scatters[n], graph.nodes[n].args, graph.nodes[n].dtype
    base, index = (graph.nodes[each] for each in given)

    def array_of(node: Node) -> Array:
        if isinstance(node.op, Load):
            return xla.through(node.op.view, arrays[node.op.operand], graph.space)
        return jnp.asarray(node.constant)

    entries, shape = index.dims | op.over, graph.shape_of(n)
    has_base, d = not _starts(op.reducer, base), op.view.indexed.dimension
    keyed, table = dims & entries | 1 << d, jnp.broadcast_to(array_of(base).astype(dtype), shape)
    if across and has_base and op.reducer is scalar.SUM:
        table = jnp.where(lax.axis_index(across) == 0, table, dtype.type(-0.0))

    keys = _keys(op, array_of(index), shape_along(shape, keyed), shape_along(graph.space, entries))
    is_sorted = op.is_sorted and entries == index.dims & ~dims
    place = scatter.place_type(len(keys))
    keys, *places = [keys] if is_sorted else lax.sort([keys, lax.iota(place, len(keys))])
    terms = Graph(graph.space, graph.nodes, (Store(term, register(rounded), graph.every),)).pruned()

    def combined(keys: Array, table: Array) -> Array:
        target = scatter.Target(table.shape, keyed, dtype, rounded, op.reducer, has_base)
        job = scatter.Job(name, terms, entries, target, keys.dtype, place if places else None)
        read = [arrays[i] for i in terms.loads]
        return scatter.launch(job, device, [*read, keys, *places, *[table] * has_base], prefetch)

    is_plain_sum = op.reducer is scalar.SUM and not has_base and keyed == 1 << d
    if is_plain_sum and len(keys) > 1 and is_sparse(shape[d], len(keys)):
        return _by_way_of_runs(combined, keys, table, d)
    return combined(keys, table)


def is_sparse(table: int, terms: int) -> bool:
    """Of their sizes: whether a sum into zeros is taken by way of its runs."""
    return table >= SPARSE * terms


def _by_way_of_runs(
    combined: Callable[[Array, Array], Array], keys: Array, zeros: Array, axis: int
) -> Array:
    """Sums each run at the place of its last entry, from where XLA scatters it, with no atomics.

    That costs an array of the terms' size. But if the table is then added to another, as a gradient
    is to its accumulator, XLA scatters straight into that one, and this is never stored.
    """
    places = lax.iota(scatter.place_type(len(keys)), len(keys))
    is_last = (keys != jnp.roll(keys, -1)) | (places == len(keys) - 1)
    ends = lax.cummin(jnp.where(is_last, places, len(keys) - 1), reverse=True)
    totals = combined(ends, lax.slice_in_dim(zeros, 0, len(keys), axis=axis))
    # In the table's own shape, or a reshape would stand between this and the addition.
    before = [slice(None) for n in zeros.shape[:axis] if n != 1]
    at = zeros.squeeze().at[*before, jnp.where(is_last, keys, ~keys.dtype.type(0))]
    table = at.add(totals.squeeze(), unique_indices=True, mode="drop", wrap_negative_indices=False)
    return table.reshape(zeros.shape)


def _starts(reducer: Reducer, base: Node) -> bool:
    start = _STARTS[reducer]
    return base.constant == start and np.signbit(base.constant) == np.signbit(start)


def _keys(op: Scatter, index: Array, slices: Shape, entries: Shape) -> Array:
    """The number of each entry's slice. That depends on neither the table's width nor its rank, so
    XLA sorts an index once for all tables of one length."""
    (d, length, _), steps = op.view.indexed, steps_of(slices)
    key, index = scatter.key_type(prod(slices)), jnp.broadcast_to(index, entries).ravel()
    inside = xla.clamped(index, length)
    keys = inside.astype(key) * key.type(steps[d])
    for axis in axes_of(long_dims(slices) & ~(1 << d)):
        keys += lax.broadcasted_iota(key, entries, axis).ravel() * key.type(steps[axis])
    return keys if op.clamps else jnp.where(inside == index, keys, ~key.type(0))

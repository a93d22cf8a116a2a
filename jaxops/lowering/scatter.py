"""Runs a scatter: XLA sorts its entries, and kernels combine the terms of each run."""

from collections.abc import Sequence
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

    entries, shape, has_base = (
        index.dims | op.over,
        graph.shape_of(n),
        not _starts(op.reducer, base),
    )
    keyed = dims & entries | 1 << op.view.indexed.dimension
    table = jnp.broadcast_to(array_of(base).astype(dtype), shape)
    if across and has_base and op.reducer is scalar.SUM:
        table = jnp.where(lax.axis_index(across) == 0, table, dtype.type(-0.0))

    keys = _keys(op, array_of(index), shape_along(shape, keyed), shape_along(graph.space, entries))
    is_sorted = op.is_sorted and entries == index.dims & ~dims
    sorting = [keys] if is_sorted else lax.sort([keys, lax.iota(keys.dtype, len(keys))])

    terms = Graph(graph.space, graph.nodes, (Store(term, register(rounded), graph.every),)).pruned()
    target = scatter.Target(shape, keyed, dtype, rounded, op.reducer, has_base)
    job = scatter.Job(name, terms, entries, target, keys.dtype, not is_sorted)
    read = [arrays[i] for i in terms.loads]
    return scatter.launch(job, device, [*read, *sorting, table], prefetch)


def _starts(reducer: Reducer, base: Node) -> bool:
    start = _STARTS[reducer]
    return base.constant == start and np.signbit(base.constant) == np.signbit(start)


def _keys(op: Scatter, index: Array, slices: Shape, entries: Shape) -> Array:
    """The number of each entry's slice, or -1. That does not depend on the table's width, so XLA
    sorts an index once for all tables of one length."""
    (d, length, _), steps = op.view.indexed, steps_of(slices)
    key = scatter.key_type(prod(slices), prod(entries))
    inside = xla.clamped(index, length)
    keys = jnp.broadcast_to(inside.astype(key) * key.type(steps[d]), entries)
    for axis in axes_of(long_dims(slices) & ~(1 << d)):
        keys += lax.broadcasted_iota(key, entries, axis) * key.type(steps[axis])
    return (keys if op.clamps else jnp.where(inside == index, keys, -1)).ravel()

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
from jaxops.ir.domain import Dims, Shape, axes_of, shape_along
from jaxops.ir.graph import Graph, Load, Store
from jaxops.ir.indexing import Scatter
from jaxops.ir.types import register
from jaxops.ir.views import grain_of, steps_of, strides_of
from jaxops.lowering.xla import through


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
    ((n, dtype, dims),) = graph.stores
    op, (base, index, term), rounded, _ = graph.nodes[n]
    assert isinstance(op, Scatter)
    arrays = dict(zip(graph.loads, operands, strict=True))

    def given(n: int) -> Array:
        node = graph.nodes[n]
        if not isinstance(node.op, Load):
            return node.constant
        return through(node.op.view, arrays[node.op.operand], graph.space)

    entries, shape = graph.nodes[index].dims | op.over, graph.shape_of(n)
    columns, steps = dims & ~entries, steps_of(shape)
    within = strides_of(shape_along(graph.space, columns), steps)
    outer = (steps[d] for d in (op.view.windows[0].dimension, *axes_of(dims & entries)))
    start = graph.nodes[base].constant
    is_zero = op.reducer is scalar.SUM and start == 0 and not np.signbit(start)
    table = scatter.Table(
        shape, dtype, rounded, op.reducer, not is_zero, tuple(within), grain_of(within, *outer)
    )

    keys = _keys(op, given(index), shape, shape_along(graph.space, entries), dims & entries)
    is_sorted = op.is_sorted and entries == graph.nodes[index].dims & ~dims
    sorting = [keys] if is_sorted else lax.sort([keys, lax.iota(keys.dtype, len(keys))])
    terms = Graph(graph.space, graph.nodes, (Store(term, register(rounded), graph.every),))
    terms = terms.rewritten(lambda *_: None)
    filled = jnp.broadcast_to(jnp.asarray(given(base)).astype(dtype), shape)
    if across and op.reducer is scalar.SUM and not is_zero:
        filled = jnp.where(lax.axis_index(across) == 0, filled, dtype.type(-0.0))
    read = [arrays[i] for i in terms.loads]
    return scatter.launch(name, terms, entries, table, device, read, sorting, filled, prefetch)


def _keys(op: Scatter, index: Array, table: Shape, entries: Shape, batch: Dims) -> Array:
    """For each entry, where its slice starts in the table. Equal indices give equal operations,
    so XLA sorts them once."""
    ((d, length, _),), steps = op.view.windows, steps_of(table)
    key = scatter.key_type(table, prod(entries))
    inside = jnp.clip(index, 0, index.dtype.type(min(length - 1, np.iinfo(index.dtype).max)))
    keys = jnp.broadcast_to(inside.astype(key) * key.type(steps[d]), entries)
    for axis in axes_of(batch):
        keys += lax.broadcasted_iota(key, entries, axis) * key.type(steps[axis])
    return (keys if op.clamps else jnp.where(inside == index, keys, ~key.type(0))).ravel()

"""Rewrites that let a kernel move whole vectors, where an array's layout would split them."""

import functools
from collections.abc import Sequence
from math import gcd

import numpy as np

from jaxops.ir.domain import Dims, axes_of, size_along
from jaxops.ir.graph import Builder, Graph, Join, Load, Op, Value, only_in_a_kernel
from jaxops.ir.types import DType, spell
from jaxops.ir.views import PLAIN, View
from jaxops.passes.facts import Facts

_HEADER = "kernels/view.cuh"


@functools.cache
def _of_pair(dtype: DType, which: int) -> Op:
    return Op("", f"of_pair<{spell(dtype)}, {which}>({{0}})", only_in_a_kernel, _HEADER, cost=0)


@functools.cache
def _as_pair(dtype: DType) -> Op:
    return Op("", f"as_pair<{spell(dtype)}>({{args}})", only_in_a_kernel, _HEADER, cost=0)


def _pair_type(dtype: DType) -> DType:
    return np.dtype(f"u{2 * dtype.itemsize}")


def paired(graph: Graph, _: Facts) -> Graph:
    """Two unrolled indices that alternate in memory move as one wider integer."""
    indices = {node.args[1] for node in graph.nodes if node.is_indexing}

    def of_pairs(view: View, dtype: DType, dims: Dims) -> tuple[View, int] | None:
        return view.of_pairs(graph.space, dtype) if dims == graph.every != 0 else None

    def load(builder: Builder, n: int, _: Sequence[Value]) -> Value | None:
        op, _args, dtype, dims = graph.nodes[n]
        if not isinstance(op, Load) or n in indices or not (pair := of_pairs(op.view, dtype, dims)):
            return None
        both = builder.load(op.operand, _pair_type(dtype), dims, pair[0])
        return _of_pair(dtype, pair[1])(both, dtype=dtype)

    def store(n: int, dtype: DType, dims: Dims) -> tuple[Value, DType, Dims]:
        is_operand = isinstance(graph.nodes[n].op, Load)
        value = builder.copy(graph.nodes[n], ()) if is_operand else values[n]
        views: Sequence[View] = value.node.op.views if isinstance(value.node.op, Join) else ()
        pairs: dict[View, list[Value]] = {}
        for view, part in zip(views, value.args, strict=False):
            if pair := of_pairs(view, dtype, dims):
                pairs.setdefault(pair[0], []).append(part)
        if not pairs or 2 * len(pairs) != len(views):
            return value, dtype, dims
        wide = _pair_type(dtype)
        parts = {view: _as_pair(dtype)(*both, dtype=wide) for view, both in pairs.items()}
        return value.builder.join(parts), wide, dims

    builder = Builder(graph.space)
    values = builder.copy_all(graph, load)
    return builder.finish([store(*each) for each in graph.stores])


def copying_views(graph: Graph, _: Facts) -> Graph:
    """From here on a load that is stored is its whole operand, which needs no kernel. So a store of
    no more than what a view sees becomes a copy."""
    builder = Builder(graph.space)
    values = builder.copy_all(graph)

    def stored(j: int, n: int) -> Value:
        if (load := graph.unchanged(j)) is not None:
            return values[load]
        is_seen = isinstance(graph.nodes[n].op, Load) and graph.view_of(n)
        is_copied = is_seen and not graph.nodes[n].is_table
        return builder.join({PLAIN: values[n]}) if is_copied else values[n]

    return builder.finish([(stored(j, x.node), *x[1:]) for j, x in enumerate(graph.stores)])


VECTOR = 8  # Of 16-bit elements.
SMALLER = 64  # What XLA handles stays this many times smaller than the space.


def mergeable(graph: Graph) -> Dims:
    """The two innermost dimensions, if together they take wider vectors, and a reduction between
    stages tells them apart. XLA has work to do there anyway."""
    *_, outer, inner = 0, 0, *(1 << d for d in axes_of(graph.every))
    both, used = outer | inner, {arg for node in graph.nodes for arg in node.args}
    if graph.views or not used.intersection(_separating(graph, both)):
        return 0
    helps = gcd(VECTOR, size_along(graph.space, both)) > gcd(VECTOR, size_along(graph.space, inner))
    return both if helps else 0


def _separating(graph: Graph, both: Dims) -> list[int]:
    return [
        n
        for n, op in graph.reductions.items()
        if graph.nodes[n].visited == graph.every
        and 0 != op.over & both != both
        and size_along(graph.space, op.over & ~both) >= SMALLER
    ]


def reducing_last(graph: Graph, facts: Facts) -> Graph:
    """What would tell the merged dimensions apart is left for XLA to finish."""
    separating = _separating(graph, both := facts.merged)

    def rule(builder: Builder, n: int, args: Sequence[Value]) -> Value | None:
        if n not in separating:
            return None
        op, term = graph.reductions[n], args[0]._replace(dtype=graph.nodes[n].dtype)
        return builder.reduce_in_two(op, op.over & ~both, term)

    return graph.rewritten(rule)


def repeated(graph: Graph, dims: Dims, both: Dims) -> Dims:
    """Those of the array in which a kernel is given a value."""
    is_small = dims & both and size_along(graph.space, ~(dims | both)) >= SMALLER
    return dims | both if is_small else dims

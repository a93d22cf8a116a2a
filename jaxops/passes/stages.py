"""Splits any graph into kernels, one for each round of reductions, and XLA's work between them.

What visits the whole space is a kernel's. The results of reductions are small, so XLA does the
work on them, and the next kernel loads what it needs. A reduction along rows that fit on the chip
ends no round: its kernel goes on.
"""

import functools
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from jaxops.cuda.device import Device
from jaxops.cuda.rows import ByRows, along_row, can_plan
from jaxops.ir import scalar
from jaxops.ir.domain import Dims, Shape, shape_along
from jaxops.ir.graph import Graph, Load, Store
from jaxops.ir.types import RECORD, register
from jaxops.passes import layout, rows
from jaxops.passes.layout import _copying_views


class Part(NamedTuple):
    """Operands and results are named by the `Store` of the whole graph that would write them."""

    graph: Graph
    operands: tuple[Store, ...]  # One for each load.
    results: tuple[Store, ...]
    is_kernel: bool
    rows: ByRows | None = None


@functools.lru_cache(maxsize=1024)
def split(graph: Graph, shard: Shape, device: Device) -> tuple[Graph, list[Part]]:
    """An equal graph, and its parts in the order in which they run, on a shard of this shape."""
    graph = layout.paired(_copying_views(graph)) if graph.views else graph
    row = rows.row_dims(graph)
    is_local = shape_along(shard, row) == shape_along(graph.space, row)
    if row and is_local and (arranged := rows.arranged(graph, row)):
        parts = [
            part._replace(rows=ByRows(row))
            if part.is_kernel and along_row(part.graph, row)
            else part
            for part in _parts(arranged, row)
        ]
        if all(can_plan(x.graph.resized(shard), x.rows, device) for x in parts if x.rows):
            return arranged, parts
    if both := layout.mergeable(graph):
        graph = layout.reducing_last(graph, both)
    return graph, _parts(graph, 0, both)


def array_of(graph: Graph, n: int) -> Store:
    """The array that holds a node's value without loss."""
    node = graph.nodes[n]
    return Store(n, node.dtype if isinstance(node.op, Load) else register(node.dtype), node.dims)


def _stored(graph: Graph) -> dict[int, Store]:
    """The nodes that a whole result of the graph holds without loss."""
    found = {}
    for store in (each for each in graph.stores if each.dims == graph.every):
        for n, (op, args, dtype, dims) in enumerate(graph.nodes):
            is_itself = n == store.node and register(dtype) == dtype
            is_rounded = args == (store.node,) and scalar.is_rounding(op, dtype)
            if (is_itself or is_rounded) and (dtype, dims) == store[1:]:
                found[n] = store
    return found


def _bytes_read(part: Part) -> int:
    return sum(each.dtype.itemsize for each in part.operands if each.dims == part.graph.every)


def _parts(graph: Graph, row: Dims, merged: Dims = 0) -> list[Part]:
    """A store that equals an operand needs none."""
    loads = {n for n, node in enumerate(graph.nodes) if isinstance(node.op, Load)}
    heavy = {n for n, node in enumerate(graph.nodes) if node.domain == graph.every} - loads
    barriers = graph.reductions.keys() - heavy.intersection(along_row(graph, row))
    ready = graph.rounds(barriers)

    within: set[int] = set()  # What a kernel makes, or needs to have made, in the same round.
    for n, node in enumerate(graph.nodes):
        if n not in barriers and (n in heavy or not within.isdisjoint(node.args)):
            within.add(n)
            if node.dims == graph.every & ~row and node.dtype != RECORD:
                heavy.add(n)
    late = (n for n, node in enumerate(graph.nodes) if ready[n] and node.dtype != RECORD)
    passed = loads | set(late) - within

    kernels: dict[int, dict[Store, None]] = defaultdict(dict)

    def part(results: Iterable[Store], given: dict[int, Store], is_kernel: bool) -> Part:
        results = tuple(results)
        cut = graph.cut(results, given)
        return Part(cut, tuple(given[n] for n in cut.loads), results, is_kernel)

    def kernel_of(turn: int) -> Part:
        """It reads what an earlier kernel has written, if that spares it larger operands."""
        given = {n: array_of(graph, n) for n in passed if ready[n] <= turn}
        for n, array in given.items():
            given[n] = array._replace(dims=layout.repeated(graph, array.dims, merged))
        written = {n: x for n, x in _stored(graph).items() if ready[n] < turn} if turn else {}
        choices = [given, written | given] if written else [given]
        return min((part(kernels[turn], each, True) for each in choices), key=_bytes_read)

    def provide(arrays: Iterable[Store]) -> list[Part]:
        """Asks kernels for the arrays that are theirs, and returns XLA's part for the rest."""
        rest = []
        for array in dict.fromkeys(arrays):
            n = array.node
            if n in loads and array == array_of(graph, n):
                continue
            if array.dims == graph.every:
                kernels[ready[n]][array] = None
            elif n in heavy and array.dims == graph.nodes[n].dims:
                kernels[ready[n] - (n in barriers)][array] = None
            else:
                rest.append(array)
        if not rest:
            return []
        by_xla = part(rest, {n: array_of(graph, n) for n in loads | heavy}, False)
        provide(by_xla.operands)
        return [by_xla]

    parts = provide(graph.stores)
    for turn in reversed(range(max(ready, default=0) + 1)):
        if kernels[turn]:
            kernel = kernel_of(turn)
            parts = [*provide(kernel.operands), kernel, *parts]
    return parts

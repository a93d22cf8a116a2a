"""Splits any graph into kernels, one for each round of reductions, and XLA's work between them.

What visits the whole space is a kernel's. The results of reductions are small, so XLA does the
work on them, and the next kernel loads what it needs.
"""

import functools
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from jaxops.cuda.dtypes import RECORD, register
from jaxops.cuda.graph import Graph, Load, Store


class Part(NamedTuple):
    """Operands and results are named by the `Store` of the whole graph that would write them."""

    graph: Graph
    operands: tuple[Store, ...]  # One for each load.
    results: tuple[Store, ...]
    is_kernel: bool


def array_of(graph: Graph, n: int) -> Store:
    """The array that holds a node's value without loss."""
    node = graph.nodes[n]
    return Store(n, node.dtype if isinstance(node.op, Load) else register(node.dtype), node.dims)


@functools.lru_cache(maxsize=1024)
def split(graph: Graph) -> tuple[Part, ...]:
    """The parts in the order in which they run. A store that equals an operand needs none."""
    loads = {n for n, node in enumerate(graph.nodes) if isinstance(node.op, Load)}
    barriers = graph.reductions.keys()
    heavy = {n for n, node in enumerate(graph.nodes) if node.domain == graph.every} - loads
    ready: list[int] = []  # The first round that can read each node.
    for n, node in enumerate(graph.nodes):
        ready.append(max((ready[arg] for arg in node.args), default=0) + (n in barriers))
    small = {n for n, node in enumerate(graph.nodes) if n not in heavy and node.dtype != RECORD}
    passed = loads | barriers | {n for n in small if ready[n]}

    kernels: dict[int, dict[Store, None]] = defaultdict(dict)

    def part(results: Iterable[Store], given: set[int], is_kernel: bool) -> Part:
        results = tuple(results)
        cut = graph.cut(results, {n: array_of(graph, n).dtype for n in given})
        return Part(cut, tuple(array_of(graph, n) for n in cut.loads), results, is_kernel)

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
        by_xla = part(rest, loads | heavy, False)
        provide(by_xla.operands)
        return [by_xla]

    parts = provide(graph.stores)
    for turn in reversed(range(max(ready, default=0) + 1)):
        if kernels[turn]:
            kernel = part(kernels[turn], {n for n in passed if ready[n] <= turn}, True)
            parts = [*provide(kernel.operands), kernel, *parts]
    return tuple(parts)

"""Splits any graph into stages: kernels, and XLA's work between them.

Large values are a kernel's, and a reduction ends it. The results of reductions are small, so XLA
does the work on them, and the next kernel loads what it needs. A reduction along rows that fit on
the chip ends nothing: its kernel goes on. A scatter takes its points in another order, so it has a
kernel of its own, which comes last and works its terms out again, unless they are a result.
"""

import functools
from collections import defaultdict
from collections.abc import Iterable
from itertools import product
from typing import NamedTuple

from jaxops.cuda.device import Device
from jaxops.cuda.rows import along_row, can_plan
from jaxops.ir import scalar
from jaxops.ir.domain import Dims, Domain, Shape, is_large, shape_along
from jaxops.ir.graph import Graph, Load, Store
from jaxops.ir.types import RECORD, register
from jaxops.passes import layout, pipeline, rows
from jaxops.passes.facts import Facts


class Stage(NamedTuple):
    """Operands and results are named by the `Store` of the whole graph that would write them."""

    graph: Graph
    operands: tuple[Store, ...]  # One for each of the graph's `loads`.
    results: tuple[Store, ...]
    domain: Domain | None  # None if it is XLA's.


@functools.lru_cache(maxsize=1024)
def split(graph: Graph, shard: Shape, device: Device) -> tuple[Graph, list[Stage]]:
    """An equal graph, and its stages in the order in which they run, on a shard of this shape."""

    def staged(facts: Facts) -> tuple[Graph, list[Stage]]:
        prepared = pipeline.run(pipeline.Phase.KERNELS, graph, facts)
        return prepared, _stages(prepared, facts.row, facts.merged)

    if graph.loop:
        arguments = (array_of(graph, graph.nodes.index(load)) for load in graph.loads.values())
        return graph, [Stage(graph, tuple(arguments), graph.stores, graph.domain)]
    row = rows.row_dims(graph)
    if row and shape_along(shard, row) == shape_along(graph.space, row):
        prepared, stages = staged(Facts(row=row))
        by_rows = (each.graph for each in stages if each.domain and each.domain.row)
        if all(can_plan(each.resized(shard), row, device) for each in by_rows):
            return prepared, stages
    return staged(Facts(merged=layout.mergeable(graph)))


def _large_domains(graph: Graph) -> set[Dims]:
    """What kernels run over: of the sets of dimensions that the graph visits, each that lies in
    no other. Whoever made the graph has asked for the whole space, and any other must be large."""
    visited = {node.visited for node in graph.nodes} | {store.dims for store in graph.stores}
    outermost = (a for a in visited if not any(a != b == a | b for b in visited))
    return {x for x in outermost if x == graph.every or is_large(shape_along(graph.space, x))}


def array_of(graph: Graph, n: int) -> Store:
    """The array that holds a node's value without loss."""
    node = graph.nodes[n]
    return Store(n, node.dtype if isinstance(node.op, Load) else register(node.dtype), node.dims)


def _stored(graph: Graph, dims: Dims) -> dict[int, Store]:
    """The nodes that a result of the graph with these dimensions holds without loss."""
    found = {}
    for store in (each for each in graph.stores if each.dims == dims):
        for n, (op, args, dtype, along) in enumerate(graph.nodes):
            is_itself = n == store.node and register(dtype) == dtype
            is_rounded = args == (store.node,) and scalar.is_rounding(op, dtype)
            if (is_itself or is_rounded) and (dtype, along) == store[1:]:
                found[n] = store
    return found


def _read(graph: Graph, dims: Dims) -> int:
    """The bytes at each point, from arrays with these dimensions."""
    return sum(x.dtype.itemsize for x in graph.nodes if isinstance(x.op, Load) and x.dims == dims)


def _stages(graph: Graph, row: Dims, merged: Dims) -> list[Stage]:
    """A store that equals an operand needs none."""
    large = _large_domains(graph)
    loads = {n for n, node in enumerate(graph.nodes) if isinstance(node.op, Load)}
    # The nodes that kernels make, each with the dimensions of its kernel.
    heavy = {
        n: x.visited for n, x in enumerate(graph.nodes) if x.visited in large and n not in loads
    }
    barriers = graph.reductions.keys() - (heavy.keys() & along_row(graph, row))
    ready = graph.stages(barriers)

    within: set[int] = set()  # What a kernel makes, or needs to have made, in the same stage.
    for n, node in enumerate(graph.nodes):
        if n not in barriers and (n in heavy or not within.isdisjoint(node.args)):
            within.add(n)
            if node.dims == graph.every & ~row and node.dtype != RECORD:
                heavy[n] = graph.every
    late = (n for n, node in enumerate(graph.nodes) if ready[n] and node.dtype != RECORD)
    passed = loads | set(late) - within

    kernels: dict[tuple[int, Dims], dict[Store, None]] = defaultdict(dict)  # By turn and domain.

    def stage(results: Iterable[Store], given: dict[int, Store]) -> Stage:
        part = graph.subgraph(results := tuple(results), given)
        return Stage(part, tuple(given[n] for n in part.loads), results, None)

    def kernel_of(turn: int, dims: Dims, results: Iterable[Store]) -> Stage:
        """It reads what an earlier kernel has written, if that spares it larger operands."""
        given = {n: array_of(graph, n) for n in passed if ready[n] <= turn}
        for n, array in given.items():
            given[n] = array._replace(dims=layout.repeated(graph, array.dims, merged))
        written = {n: x for n, x in _stored(graph, dims).items() if ready[n] < turn} if turn else {}
        choices = [given, written | given] if written else [given]
        best = min((stage(results, each) for each in choices), key=lambda x: _read(x.graph, dims))
        held = row if along_row(best.graph, row) else 0
        return best._replace(domain=best.graph.domain._replace(row=held))

    def provide(arrays: Iterable[Store]) -> list[Stage]:
        """Asks kernels for the arrays that are theirs, and returns XLA's stage for the rest."""
        rest = []
        for array in dict.fromkeys(arrays):
            n = array.node
            if n in loads and array == array_of(graph, n):
                continue
            if array.dims in large:
                kernels[ready[n], array.dims][array] = None
            elif n in heavy and array.dims == graph.nodes[n].dims:
                kernels[ready[n] - (n in barriers), heavy[n]][array] = None
            else:
                rest.append(array)
        if not rest:
            return []
        by_xla = stage(rest, {n: array_of(graph, n) for n in loads | heavy.keys()})
        provide(by_xla.operands)
        return [by_xla]

    def scatter_of(result: Store) -> Stage:
        base, visited = graph.nodes[result.node].args[0], graph.nodes[result.node].visited
        totals = (n for n in graph.descendants(graph.reductions) if graph.nodes[n].dims != visited)
        given = {*loads, *graph.reductions, *totals} - {result.node}
        given.update([base] * (graph.nodes[base].constant is None))
        arrays, term = {n: array_of(graph, n) for n in given}, graph.nodes[result.node].args[-1]
        # Terms that are a result too are rounded there as JAX rounds them.
        as_result = Store(term, graph.nodes[term].dtype, visited)
        choices = [{term: as_result} | arrays] * (as_result in graph.stores) + [arrays]
        own = min((stage([result], x) for x in choices), key=lambda x: _read(x.graph, visited))
        return own._replace(domain=own.graph.domain)

    scatters = [scatter_of(x) for x in dict.fromkeys(graph.stores) if x.node in graph.scatters]
    others = (x for x in graph.stores if x.node not in graph.scatters)
    stages = [*provide([*others, *(x for each in scatters for x in each.operands)]), *scatters]
    for turn, dims in sorted(product(range(max(ready, default=0) + 1), large), reverse=True):
        if kernels[turn, dims]:
            whole = kernel_of(turn, dims, kernels[turn, dims])
            parts = [kernel_of(turn, dims, x) for x in _sums_of_pairs(whole, dims)] or [whole]
            stages = [*provide(x for part in parts for x in part.operands), *parts, *stages]
    return stages


def _sums_of_pairs(kernel: Stage, dims: Dims) -> list[list[Store]]:
    """A kernel that moves no whole array is split, so that the sums of each part have a dimension
    in common to run along. Otherwise their parts would take memory in proportion to the space."""
    assert kernel.domain is not None
    if kernel.domain.row or any(x.dims == dims for x in (*kernel.operands, *kernel.results)):
        return []
    groups: list[list[Store]] = []
    for result in sorted(kernel.results, key=lambda x: -x.dims.bit_count()):
        fitting = (x for x in groups if result.dims | x[0].dims == x[0].dims)
        if (group := next(fitting, None)) is None:
            groups.append(group := [])
        group.append(result)
    return groups if len(groups) > 1 else []

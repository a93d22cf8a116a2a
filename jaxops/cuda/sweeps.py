"""The passes over a row that a graph needs: one for each stage of the row's reductions."""

from collections import Counter, defaultdict
from typing import NamedTuple

from jaxops.ir.domain import Dims
from jaxops.ir.graph import Graph, Op


class RowPass(NamedTuple):
    reductions: list[int]  # Along the row, by node.
    writes: list[int]  # Of whole arrays and of sums of columns, by their place in the graph.


def along_row(graph: Graph, row: Dims) -> list[int]:
    return [n for n, reduction in graph.reductions.items() if reduction.over == row]


def between_passes(graph: Graph, row: Dims) -> set[int]:
    return {n for n, node in enumerate(graph.nodes) if not node.dims & row}


def row_passes(graph: Graph, row: Dims) -> dict[int, RowPass]:
    """By stage. Each thing is done as soon as it can be."""
    found: dict[int, RowPass] = defaultdict(lambda: RowPass([], []))
    stages = graph.rounds(along_row(graph, row))
    for n in along_row(graph, row):
        found[stages[n] - 1].reductions.append(n)
    for i, write in enumerate(graph.writes):
        if write.dims & row:
            found[stages[write.node]].writes.append(i)
    return dict(found)


def repeated_cost(graph: Graph, row: Dims) -> int:
    """Of the operations on each element that more than one pass needs."""
    between = between_passes(graph, row)
    needs: Counter[int] = Counter()
    for row_pass in row_passes(graph, row).values():
        terms = [arg for n in row_pass.reductions for arg in graph.nodes[n].args]
        terms += [graph.writes[i].node for i in row_pass.writes]
        needs.update(graph.ancestors(terms, between) - between)
    ops = ((graph.nodes[n].op, count) for n, count in needs.items())
    return sum(op.cost for op, count in ops if count > 1 and isinstance(op, Op))

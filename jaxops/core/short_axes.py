"""A short innermost dimension, such as a group's channels, as part of the one outside it.

No pack fits it. But XLA can repeat the small operands along it, and finish the reductions over it.
Then nothing in a kernel tells the two dimensions apart, so they merge.
"""

from collections.abc import Sequence
from math import gcd

from jaxops.cuda.dims import Dims, axes_of
from jaxops.cuda.graph import Builder, Graph, Value
from jaxops.cuda.layout import size_along

PACK = 8  # Of 16-bit elements.
SMALLER = 64  # What XLA handles stays this many times smaller than the space.


def mergeable(graph: Graph) -> Dims:
    """The two, if a reduction between rounds tells them apart. XLA has work to do there anyway."""
    *_, outer, inner = 0, 0, *(1 << d for d in axes_of(graph.every))
    both, used = outer | inner, {arg for node in graph.nodes for arg in node.args}
    if graph.views or not used.intersection(_separating(graph, both)):
        return 0
    helps = gcd(PACK, size_along(graph.space, both)) > gcd(PACK, size_along(graph.space, inner))
    return both if helps else 0


def _separating(graph: Graph, both: Dims) -> list[int]:
    return [
        n
        for n, op in graph.reductions.items()
        if graph.nodes[n].domain == graph.every
        and 0 != op.over & both != both
        and size_along(graph.space, op.over & ~both) >= SMALLER
    ]


def reducing_last(graph: Graph, both: Dims) -> Graph:
    separating = _separating(graph, both)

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

"""Rewrites that let one kernel take a graph row by row, where it would need several stages."""

import functools
import operator
from collections.abc import Sequence

from jaxops.ir import scalar
from jaxops.ir.domain import Dims, are_innermost, size_along
from jaxops.ir.graph import Builder, Graph, Reducer, Value, only_in_a_kernel
from jaxops.ir.types import BF16, F32, MASKS
from jaxops.passes.facts import Facts

# A sum of columns over fewer rows than this would write more than the kernel reads.
FEWEST_SUMMED_ROWS = 8
# In a shorter row the stages are cheaper than the running maximum that would merge them.
LONG_ROW = 2**14


# Of `exp(x - max(x)) * weight`.
SUM_OF_EXPONENTIALS = Reducer(
    "sum", "SumOfExponentials", only_in_a_kernel, only_in_a_kernel, scalar.ADD
)


def row_dims(graph: Graph) -> Dims:
    """The innermost dimensions, if a reduction over just those meets the whole space again."""
    if any(each.dtype in MASKS for each in graph.stores):
        return 0
    whole = [arg for node in graph.nodes if node.visited == graph.every for arg in node.args]
    used = graph.ancestors([*whole, *(n for n, _, dims in graph.stores if dims == graph.every)])
    for n, reduction in graph.reductions.items():
        over = reduction.over
        if are_innermost(over, graph.every) and n in used and graph.nodes[n].visited == graph.every:
            return 0 if _other_reductions(graph, over)[1] is None else over
    return 0


def _other_reductions(graph: Graph, row: Dims) -> tuple[dict[int, Dims], Dims | None]:
    """Those of the whole space that are not along the row, and the dimensions that all sums of
    columns among them run over: None if those are too few."""
    others = {
        n: op.over
        for n, op in graph.reductions.items()
        if graph.nodes[n].visited == graph.every and op.over != row
    }
    of_columns = [over & ~row for over in others.values() if over & row != row]
    run = functools.reduce(operator.and_, of_columns, graph.every)
    return others, None if of_columns and size_along(graph.space, run) < FEWEST_SUMMED_ROWS else run


def by_rows_and_columns(graph: Graph, facts: Facts) -> Graph:
    """With every reduction of the whole space along the row, or else over one set of the other
    dimensions. XLA finishes what that leaves."""
    others, run = _other_reductions(graph, row := facts.row)
    assert run is not None

    def rule(builder: Builder, n: int, args: Sequence[Value]) -> Value | None:
        if n not in others:
            return None
        first, term = row if others[n] & row == row else run, args[0]
        op, dtype = graph.reductions[n], graph.nodes[n].dtype
        return builder.reduce_in_two(op, first, term._replace(dtype=dtype))

    return graph.rewritten(rule)


def shifted_exponentials(graph: Graph) -> dict[int, int]:
    """Each float32 `exp(x - shift)` whose shift comes of the maximum of `x`, with that one."""
    found, nodes = {}, graph.nodes
    exponentials = scalar.exponential(F32), scalar.exponential(BF16)
    for m in (m for m, op in graph.reductions.items() if op.reducer is scalar.MAX):
        shifts = {n for n in graph.descendants([m]) if nodes[n].dims == nodes[m].dims}
        for n in (
            n for n, node in enumerate(nodes) if node.op in exponentials and node.dtype == F32
        ):
            op, args, _, _ = nodes[nodes[n].args[0]]
            if op is scalar.SUB and args[:1] == nodes[m].args and args[1] in shifts:
                found[n] = m
    return found


def with_online_softmax(graph: Graph, facts: Facts) -> Graph:
    """sum(exp(x - shift) * weight) = sum(exp(x - max(x)) * weight) * exp(max(x) - shift).

    The sum on the right needs no stage of its own. It is approximate, so the left must be too.
    """
    if size_along(graph.space, row := facts.row) < LONG_ROW:
        return graph
    shifted = {
        n: m
        for n, m in shifted_exponentials(graph).items()
        if graph.reductions[m].over == row and graph.nodes[n].op is scalar.exponential(BF16)
    }
    copies: list[Value] = []

    def merged(builder: Builder, term: int) -> Value | None:
        op, args, _, _ = graph.nodes[term]
        for power, *weight in [args, args[::-1]] if op is scalar.MUL else [(term,)]:
            if power in shifted and graph.descendants([shifted[power]]).isdisjoint(weight):
                x, shift = (copies[n] for n in graph.nodes[graph.nodes[power].args[0]].args)
                x, factor = (
                    x._replace(dtype=F32),
                    copies[weight[0]] if weight else x.constant(1, F32),
                )
                total = builder.reduce(SUM_OF_EXPONENTIALS, row, x, factor)
                excess = scalar.SUB(copies[shifted[power]], shift, dtype=F32)
                return scalar.MUL(total, scalar.exponential(F32)(excess))
        return None

    def rule(builder: Builder, n: int, args: Sequence[Value]) -> Value:
        node = graph.nodes[n]
        op = graph.reductions.get(n)
        is_kernels = op and (op.reducer, op.over, node.visited) == (scalar.SUM, row, graph.every)
        value = merged(builder, node.args[0]) if is_kernels else None
        copies.append(value or builder.copy(node, args))
        return copies[-1]

    return graph.rewritten(rule)

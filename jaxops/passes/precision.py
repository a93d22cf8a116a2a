"""Where a region's values are rounded to 16 bits, and where cheaper arithmetic goes unseen.

Left alone, a 16-bit value stays in float32, which is nearer the truth. But a step function makes a
whole step of the last bit, so all that leads to one is rounded after each operation, as JAX does.
That depends on nothing that comes later, so every fusion takes the same side.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from jaxops.ir import scalar
from jaxops.ir.graph import Builder, Graph, Join, Node, Op, Reduce, Value
from jaxops.ir.indexing import Scatter
from jaxops.ir.types import F32, FLOATS, HALVES, DType, register
from jaxops.passes import rows
from jaxops.passes.algebra import linear_nodes
from jaxops.passes.facts import Facts

# An error in an argument of these is no larger in the result than rounding the argument would be.
_LINEAR = {
    scalar.ADD,
    scalar.SUB,
    scalar.MUL,
    scalar.NEG,
    scalar.WHERE,
    scalar.divide(F32),
    scalar.SUM,
}
_CHOOSING = scalar.WHERE, scalar.MAXIMUM, scalar.MINIMUM, scalar.NEG, scalar.ABS


def settle(graph: Graph, facts: Facts) -> Graph:
    """A fusion that loads a row's statistics, or resumes a loop, must recompute just the values
    that those came from, though it cannot see what decided anything. So there every primal is
    rounded. In the step of a loop, any of them may also decide something in a later step."""
    is_recomputed = facts.has_statistics or facts.is_step
    nodes = graph.nodes
    exact = graph.ancestors(arg for node in nodes if _decides(node) for arg in node.args)
    moving = linear_nodes(graph, facts.linear)
    primal = set(range(len(nodes))) - moving if is_recomputed else set()
    # An approximate exponential errs in proportion to its argument, and few count but the largest.
    approximate = _hidden_by_rounding(graph) | rows.shifted_exponentials(graph).keys()
    approximate -= exact | primal if facts.is_step else exact

    def rule(builder: Builder, n: int, args: Sequence[Value]) -> Value:
        node = nodes[n]
        is_whole = node.dims == graph.every  # Elsewhere there is nothing to save.
        if is_recomputed and is_whole and (factor := _reciprocal(node, args)):
            value = scalar.MUL(args[0], factor, dtype=node.dtype)
        elif isinstance(node.op, Op) and node.op.approximate and n in approximate and is_whole:
            value = node.op.approximate(*args, dtype=node.dtype)
        else:
            value = builder.copy(node, args)
        inexact = isinstance(node.op, Reduce) or (isinstance(node.op, Op) and node.op.inexact)
        return scalar.rounded(value) if inexact and (n in exact or n in primal) else value

    return _rounding_once(graph.rewritten(rule))


def is_repeatable(graph: Graph, nodes: Iterable[int]) -> bool:
    """Whether those of the nodes that decide are sure to decide alike in a kernel and in XLA.

    XLA contracts, reassociates and skips casts, so their floats must be chosen, and not computed.
    """
    deciding = (graph.nodes[n] for n in nodes if _decides(graph.nodes[n]))
    before = (graph.nodes[n] for n in graph.ancestors(n for x in deciding for n in x.args))
    computed = (x.op for x in before if x.dtype in FLOATS and isinstance(x.op, Op | Reduce))
    return all(op in _CHOOSING for op in computed)


def _function(node: Node) -> object:
    return node.op.reducer if isinstance(node.op, Reduce | Scatter) else node.op


def _decides(node: Node) -> bool:
    return getattr(_function(node), "decides", False)


def _hidden_by_rounding(graph: Graph) -> set[int]:
    """The nodes from which every path is linear until it meets a rounding to 16 bits."""
    seen = {write.node for write in graph.writes if write.dtype not in HALVES}
    for n, node in reversed(list(enumerate(graph.nodes))):
        is_linear = _function(node) in _LINEAR or isinstance(node.op, Join)
        if node.dtype not in HALVES and (n in seen or not is_linear):
            seen.update(node.args)
    return set(range(len(graph.nodes))) - seen


def _reciprocal(node: Node, args: Sequence[Value]) -> Value | None:
    """What a division by a constant multiplies by instead, as in XLA."""
    if node.op is not scalar.divide(F32) or (divisor := args[1].node.constant) is None:
        return None
    return args[1].constant(1 / divisor) if 2.0**-120 < np.abs(divisor) < 2.0**120 else None


def _rounding_once(graph: Graph) -> Graph:
    """A store rounds by itself."""

    def unrounded(x: Value, dtype: DType) -> Value:
        if isinstance(op := x.node.op, Join):
            parts = (unrounded(part, dtype) for part in x.args)
            return x.builder.join(dict(zip(op.views, parts, strict=True)))
        is_redundant = scalar.is_rounding(op, dtype) and register(x.args[0].dtype) == F32
        return x.args[0] if is_redundant else x

    builder = Builder(graph.space)
    values = builder.copy_all(graph)
    return builder.finish([(unrounded(values[n], t), t, dims) for n, t, dims in graph.stores])

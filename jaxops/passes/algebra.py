"""Rearranges the arithmetic on tangents and cotangents. The user's own formula is never touched."""

import functools
from collections import Counter
from collections.abc import Collection, Iterator, Sequence

from jaxops.ir import scalar
from jaxops.ir.domain import Dims, size_along
from jaxops.ir.graph import Builder, Graph, Load, Reduce, Value
from jaxops.ir.types import BOOL, F32, FLOATS, register
from jaxops.passes.facts import Facts


def linear_nodes(graph: Graph, linear: Collection[int]) -> set[int]:
    """Those that depend on these operands."""
    ops = enumerate(node.op for node in graph.nodes)
    return graph.descendants(n for n, op in ops if isinstance(op, Load) and op.operand in linear)


class _NotASumError(Exception):
    pass


def in_fewer_stages(graph: Graph, facts: Facts) -> Graph:
    """sum(a + k * b) = sum(a) + k * sum(b), where only the k, which is one number a row, has to
    wait for an earlier sum. The derivative of a variance about a mean is such a sum."""
    moving = linear_nodes(graph, facts.linear)

    @functools.cache
    def waits(builder: Builder, n: int) -> int:
        node = builder.nodes[n]
        return max((waits(builder, k) for k in node.args), default=0) + isinstance(node.op, Reduce)

    def total(x: Value, over: Dims, late: int) -> Value:
        op, args = x.node.op, x.args
        if not x.dims & over:
            return scalar.MUL(x, x.constant(size_along(graph.space, over)))
        if waits(x.builder, x.number) < late:
            return x.builder.reduce(scalar.SUM, over, x._replace(dtype=register(x.dtype)))
        if op in (scalar.ADD, scalar.SUB, scalar.NEG):
            return op(*(total(arg, over, late) for arg in args))
        if op is scalar.MUL and not all(arg.dims & over for arg in args):
            return op(*(total(arg, over, late) if arg.dims & over else arg for arg in args))
        raise _NotASumError

    def rule(builder: Builder, n: int, args: Sequence[Value]) -> Value | None:
        op, _, dtype, _ = graph.nodes[n]
        if n not in moving or not isinstance(op, Reduce) or op.reducer is not scalar.SUM:
            return None
        late = waits(builder, args[0].number)
        try:
            return total(args[0], op.over, late) if late and register(dtype) == dtype else None
        except _NotASumError:
            return None

    is_concrete = all(isinstance(n, int) for n in graph.space)
    return graph.rewritten(rule) if len(graph.reductions) > 1 and is_concrete else graph


def with_reciprocals(graph: Graph, facts: Facts) -> Graph:
    """A row is multiplied by the reciprocal of its statistic, which is worked out once."""
    moving = linear_nodes(graph, facts.linear)

    def rule(builder: Builder, n: int, args: Sequence[Value]) -> Value | None:
        op, operands, dtype, dims = graph.nodes[n]
        if (
            op is not scalar.divide(F32)
            or n not in moving
            or operands[1] in moving
            or args[1].dims == dims
            or args[1].node.constant is not None  # `settle` does better.
        ):
            return None
        divisor, one = args[1], args[1].constant(1, F32)
        # The reciprocal of a subnormal would overflow.
        is_tiny = scalar.LESS(scalar.ABS(divisor), one.constant(2.0**-100), dtype=BOOL)
        scale = scalar.WHERE(is_tiny, one.constant(2.0**64), one, dtype=F32)
        reciprocal = scalar.divide(F32)(one, scalar.MUL(scale, divisor))
        return scalar.MUL(scalar.MUL(args[0], reciprocal, dtype=dtype), scale)

    return graph.rewritten(rule)


def without_repeated_terms(graph: Graph, facts: Facts) -> Graph:
    """a + x * k + k * x = a + x * (k + k), where k is small. The derivative of x * x is such."""
    moving = linear_nodes(graph, facts.linear)

    def factors(x: Value) -> list[Value]:
        return sorted(x.args, key=lambda y: y.dims) if x.node.op is scalar.MUL else []

    def rule(builder: Builder, n: int, args: Sequence[Value]) -> Value | None:
        op, _, dtype, _ = graph.nodes[n]
        if n not in moving or op is not scalar.ADD or args[0].node.op is not scalar.ADD:
            return None
        (rest, first), second = args[0].args, factors(args[1])
        if not second or factors(first) != second or second[0].dims == first.dims:
            return None
        k, x = second
        return scalar.ADD(rest, scalar.MUL(x, scalar.ADD(k, k), dtype=first.dtype), dtype=dtype)

    return graph.rewritten(rule)


def with_multiply_adds(graph: Graph, facts: Facts) -> Graph:
    """The compiler makes none itself, lest a value that two kernels compute differ between them."""
    moving = linear_nodes(graph, facts.linear)
    uses = Counter(arg for node in graph.nodes for arg in node.args)

    def products(n: int) -> Iterator[int]:
        for k, arg in enumerate(graph.nodes[n].args):
            op, _, _, dims = graph.nodes[arg]
            if (
                arg in moving
                and op is scalar.MUL
                and uses[arg] == 1
                and dims == graph.nodes[n].dims
            ):
                yield k

    def rule(builder: Builder, n: int, args: Sequence[Value]) -> Value | None:
        node = graph.nodes[n]
        if node.op is not scalar.ADD or node.dtype not in FLOATS:
            return None
        k = max(products(n), default=None)
        return None if k is None else scalar.FMA(*args[k].args, args[1 - k], dtype=node.dtype)

    return graph.rewritten(rule)

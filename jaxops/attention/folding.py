"""Builds the graph of a function of one score, and works out at once what is constant in it."""

from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

import numpy as np

from jaxops.ir import scalar
from jaxops.ir.domain import Dims
from jaxops.ir.graph import Builder, Graph, Load, Op, Value
from jaxops.ir.types import BF16, BOOL, F32, FLOATS, HALVES, DType

# By the names of the operations. Masks and scales are made of these.
_OF_FLOATS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "neg": np.negative,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "eq": np.equal,
    "ne": np.not_equal,
    "gt": np.greater,
}
_OF_TRUTHS: dict[str, Callable[..., Any]] = {
    "not": np.logical_not,
    "and": np.logical_and,
    "or": np.logical_or,
}
_NEUTRAL = {"add": 0, "mul": 1, "and": True, "or": False}


class Folder(Builder):
    def __init__(self) -> None:
        super().__init__(())

    @property
    def so_far(self) -> Graph:
        return Graph((), tuple(self.nodes), ())

    def emit(self, op: Any, args: Sequence[Value], dtype: DType, dims: Dims) -> Value:
        folded = self._folded(op, args, dtype) if isinstance(op, Op) and not op.snippet else None
        return folded._replace(dtype=dtype) if folded else super().emit(op, args, dtype, dims)

    def _folded(self, op: Op, args: Sequence[Value], dtype: DType) -> Value | None:
        known = [x.node.constant for x in args]
        if op is scalar.WHERE:
            if known[0] is not None:
                return args[1] if known[0] else args[2]
            return args[0] if dtype == BOOL and known[1:] == [True, False] else None
        if all(x is not None for x in known):
            return self._constant(op, args, dtype)
        if is_conversion(op, dtype) and args[0].dtype == BOOL:
            return scalar.WHERE(args[0], *(self.constant(x, dtype) for x in (1, 0)), dtype=dtype)
        neutral = _NEUTRAL.get(op.name) if dtype in (BOOL, *FLOATS) else None
        if neutral is not None and neutral in known:
            return args[1 - known.index(neutral)]

        # Arithmetic on a choice between two constants is a choice between two others.
        choice, *others = (x for x in args if x.node.constant is None)
        if others or choice.node.op is not scalar.WHERE:
            return None
        condition, *cases = choice.args
        if any(x.node.constant is None for x in cases):
            return None
        results = [
            self._constant(op, [case if x == choice else x for x in args], dtype) for case in cases
        ]
        return (
            scalar.WHERE(condition, *filter(None, results), dtype=dtype) if all(results) else None
        )

    def _constant(self, op: Op, args: Sequence[Value], dtype: DType) -> Value | None:
        known = [x.node.constant for x in args]
        table = _OF_TRUTHS if args[0].dtype == BOOL else _OF_FLOATS
        with np.errstate(all="ignore"):
            if is_conversion(op, dtype) or op is scalar.conversion(BOOL):
                return self.constant(np.asarray(known[0]).astype(dtype), dtype)
            if op.name in table and args[0].dtype in (BOOL, *FLOATS):
                return self.constant(table[op.name](*known), dtype)
        return None

    def apply(
        self, graph: Graph, operands: Sequence[Value], unrounded: Container[int] = ()
    ) -> list[Value]:
        """The graph's results. They end in a product, which hides a few float32 roundings.

        What follows from the `unrounded` operands is rounded only there.
        """
        loads = {n: x.op.operand for n, x in enumerate(graph.nodes) if isinstance(x.op, Load)}
        linear = graph.descendants(n for n, i in loads.items() if i in unrounded)
        moving = graph.descendants(n for n, i in loads.items() if i == 0) | linear
        exact = graph.ancestors(
            n for node in graph.nodes if getattr(node.op, "decides", False) for n in node.args
        )

        def rule(_: Builder, n: int, args: Sequence[Value]) -> Value | None:
            op, arguments, dtype, _dims = graph.nodes[n]
            if n in loads:
                return operands[loads[n]]._replace(dtype=dtype)
            if n not in moving or n in exact or not isinstance(op, Op):
                return None
            if n in linear and dtype in HALVES and scalar.is_rounding(op, dtype):
                return args[0]._replace(dtype=dtype)
            if op.name == "div" and arguments[1] not in moving and dtype in (*HALVES, F32):
                inverse = scalar.divide(BF16)(args[1].constant(1), args[1])
                return scalar.MUL(args[0], inverse, dtype=dtype)
            return op.approximate(*args, dtype=dtype) if op.approximate else None

        values = self.copy_all(graph, rule)
        return [values[store.node] for store in graph.stores]

    def assuming(self, results: Sequence[Value], truths: Mapping[int, bool]) -> list[Value]:
        """The results if these nodes had these values."""
        graph = self.so_far
        changed = graph.descendants(truths) & graph.ancestors(x.number for x in results)

        def rule(_: Builder, n: int, args: Sequence[Value]) -> Value | None:
            if n in truths:
                return self.constant(truths[n], BOOL)
            return None if n in changed else self.value(n)

        values = self.copy_all(graph, rule)
        return [values[x.number] for x in results]

    def graph_of(self, results: Sequence[Value]) -> Graph:
        return self.finish([(x, x.dtype, 0) for x in results])


def is_conversion(op: object, dtype: DType) -> bool:
    """Whether it is one to this float type."""
    return dtype in FLOATS and op in (scalar.conversion(dtype), scalar.conversion(dtype, ""))


def without_factor(x: Value) -> tuple[Value, float]:
    """x as another value times a positive constant."""
    if x.node.op is scalar.MUL:
        for rest, factor in x.args, x.args[::-1]:
            # Within these bounds, its product with log2(e) is a normal number.
            if (number := factor.node.constant) is not None and 2.0**-100 < number < 2.0**100:
                return rest, float(number)
    return x, 1.0

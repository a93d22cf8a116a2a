"""A graph's scalar operations as C++. Node n is `vn`."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from jaxops.ir.graph import Constant, Graph, Iota, Load, Node, Op
from jaxops.ir.indexing import Gather
from jaxops.ir.loop import Loop
from jaxops.ir.types import BOOL, FLOAT8S, FLOATS, RECORD, register, spell


class Statements:
    def __init__(self, graph: Graph, prefix: str = "v") -> None:
        self.graph, self.prefix = graph, prefix
        self._positive: set[int] = set()
        for n, node in enumerate(graph.nodes):
            if self._is_positive(node):
                self._positive.add(n)
        inputs = (
            n for n, node in enumerate(graph.nodes) if isinstance(node.op, Load | Iota | Loop)
        )
        self._varying = graph.descendants([*inputs, *graph.reductions])

    def _is_positive(self, node: Node) -> bool:
        if not isinstance(node.op, Op):
            return isinstance(node.op, Constant) and node.constant > 0
        hint = node.op.positive
        return hint is True or any(node.args[i] in self._positive for i in hint or ())

    def type_of(self, n: int) -> str:
        return spell(register(self.graph.nodes[n].dtype))

    def statements(self, nodes: Iterable[int]) -> list[str]:
        return [line for n in sorted(nodes) for line in self.statement(n)]

    def statement(self, n: int) -> Iterator[str]:
        """If it is a scalar operation or a constant. The template gives the others."""
        if isinstance(self.graph.nodes[n].op, Op | Constant):
            yield f"const auto {self.prefix}{n} = {self._expression(n)};"

    def _expression(self, n: int) -> str:
        node = self.graph.nodes[n]
        if not isinstance(node.op, Op):
            return literal(node.constant)
        names = [f"{self.prefix}{arg}" for arg in node.args]
        hints = {
            "exact": list(map(self._exact_type, node.args)),
            "constant": [int(arg not in self._varying) for arg in node.args],
            "positive": [int(arg in self._positive) for arg in node.args],
        }
        return node.op.cuda.format(*names, args=", ".join(names), **hints)

    def _exact_type(self, n: int) -> str:
        node = self.graph.nodes[n]
        if node.dtype == RECORD:
            return "auto"
        is_narrower = isinstance(node.op, Load | Gather) and node.dtype not in FLOAT8S
        return spell(node.dtype) if is_narrower else self.type_of(n)


def literal(scalar: Any) -> str:
    name = spell(scalar.dtype)
    if scalar.dtype == BOOL:
        return str(scalar).lower()
    if scalar.dtype not in FLOATS:
        return f"{name}({int(scalar) % 2**64}ull)"
    if np.isnan(scalar):
        return f"not_a_number<{name}>()"
    if np.isinf(scalar):
        return f"{'-' * bool(scalar < 0)}infinity<{name}>()"
    return f"{name}({float(scalar)!r})"

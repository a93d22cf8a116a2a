"""A graph as C++: the types of its arrays, and a statement for each of its nodes."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from jaxops.cuda.layout import Layout
from jaxops.ir.domain import Dims, shape_along
from jaxops.ir.graph import Constant, Graph, Iota, Load, Op
from jaxops.ir.types import BOOL, FLOAT8S, FLOATS, RECORD, register, spell
from jaxops.ir.views import View


class Program:
    """Node n is the variable `vn`.

    Attributes:
        inputs: The type in lib/kernels/operand.cuh of each load, in order, and then of each iota.
        outputs: That of each write.
        sums: The writes whose reduction the template carries out.
    """

    def __init__(self, graph: Graph, layout: Layout) -> None:
        self.graph, self.layout = graph, layout
        self.sums = [i for i, write in enumerate(graph.writes) if self.is_sum(write.node)]
        self.outputs = list(map(self._output, range(len(graph.writes))))

        numbers = {node: n for n, node in enumerate(graph.nodes)}
        self.inputs = {
            numbers[load]: self._input(i, numbers[load])
            for i, load in enumerate(graph.loads.values())
        }
        self._constant: list[bool] = []
        self._positive: list[bool] = []
        for n, node in enumerate(graph.nodes):
            if isinstance(node.op, Iota):
                self.inputs[n] = f"Iota<{spell(node.dtype)}, {layout.merged(node.dims)}>"
            if isinstance(node.op, Op):
                hint, positive = node.op.positive, [self._positive[arg] for arg in node.args]
                self._constant.append(all(self._constant[arg] for arg in node.args))
                self._positive.append(hint is True or any(positive[i] for i in hint or ()))
            else:
                self._constant.append(isinstance(node.op, Constant))
                self._positive.append(isinstance(node.op, Constant) and bool(node.constant > 0))

    @property
    def buffers(self) -> int:
        return len(self.layout.inputs) + len(self.graph.stores) + len(self.sums)

    def is_sum(self, n: int) -> bool:
        return n in self.graph.reductions

    def _input(self, buffer: int, n: int) -> str:
        _, _, dtype, dims = self.graph.nodes[n]
        arguments = f"{buffer}, {spell(dtype)}, {self.layout.merged(dims)}"
        return self._through("Input", arguments, self.graph.view_of(n), dims)

    def _output(self, i: int) -> str:
        n, dtype, dims, view, store = self.graph.writes[i]
        first = len(self.layout.inputs)
        types = f"{spell(dtype)}, {self.type_of(n)}"
        if i not in self.sums:
            return self._through("Output", f"{first + store}, {types}", view, dims)
        scratch = first + len(self.graph.stores) + self.sums.index(i)
        reducer = self.graph.reductions[n].reducer.cuda
        return f"Sum<{first + store}, {scratch}, {types}, {self.layout.merged(dims)}, {reducer}>"

    def _through(self, kind: str, arguments: str, view: View, dims: Dims) -> str:
        if not view:
            return f"{kind}<{arguments}>"
        box = shape_along(self.graph.space, dims)
        start, strides = view.strides(box)
        backwards = any(step == -1 for _, step in strides[:1])
        steps = "".join(f", Stride<{extent}, {step}>" for extent, step in strides)
        return f"{kind}Through<{arguments}, View<{start}, {view.grain(box)}, {backwards:d}{steps}>>"

    def type_of(self, n: int) -> str:
        return spell(register(self.graph.nodes[n].dtype))

    def statements(self, nodes: Iterable[int]) -> list[str]:
        """Of those among the nodes that are scalar operations or constants."""
        computed = (n for n in sorted(nodes) if isinstance(self.graph.nodes[n].op, Op | Constant))
        return [f"const auto v{n} = {self._expression(n)};" for n in computed]

    def _expression(self, n: int) -> str:
        node = self.graph.nodes[n]
        if not isinstance(node.op, Op):
            return _literal(node.constant)
        names = [f"v{arg}" for arg in node.args]
        hints = {
            "exact": list(map(self._exact_type, node.args)),
            "constant": [int(self._constant[arg]) for arg in node.args],
            "positive": [int(self._positive[arg]) for arg in node.args],
        }
        return node.op.cuda.format(*names, args=", ".join(names), **hints)

    def _exact_type(self, n: int) -> str:
        node = self.graph.nodes[n]
        if node.dtype == RECORD:
            return "auto"
        is_narrower = isinstance(node.op, Load) and node.dtype not in FLOAT8S
        return spell(node.dtype) if is_narrower else self.type_of(n)

    def body(self) -> str:
        """The function of one point: from the inputs, to what each output stores or reduces."""
        graph = self.graph
        written = [write.node for write in graph.writes]
        terms = [graph.nodes[n].args[0] if self.is_sum(n) else n for n in written]
        parameters = [
            "FastPath& fast",
            *(f"{self.type_of(n)} v{n}" for n in self.inputs),
            *(f"{self.type_of(n)}& out{i}" for i, n in enumerate(written)),
        ]
        lines = self.statements(range(len(graph.nodes)))
        lines += [f"out{i} = v{n};" for i, n in enumerate(terms)]
        return function("template <bool Fast>", "static", f"body({', '.join(parameters)})", lines)


def function(template: str, kind: str, signature: str, lines: Iterable[str]) -> str:
    statements = "".join(f"    {line}\n" for line in lines)
    return f"  {template}\n  {kind} JAXOPS_FN void {signature} {{\n{statements}  }}"


def _literal(scalar: Any) -> str:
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

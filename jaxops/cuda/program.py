"""The emitter of map.cuh and reduce.cuh, on which those of rows.cuh and loop.cuh build."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from jaxops.cuda.layout import Layout
from jaxops.ir.domain import Dims, shape_along
from jaxops.ir.graph import Constant, Graph, Iota, Load, Node, Op
from jaxops.ir.types import BOOL, FLOAT8S, FLOATS, RECORD, register, spell
from jaxops.ir.views import View

# What an output or a reduction takes at one point: its C++ type, and the nodes that make it.
Term = tuple[str, Sequence[int]]


class Program:
    """A graph as C++: the types of its arrays, and a statement for each node. Node n is `vn`.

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
        self._positive: set[int] = set()
        for n, node in enumerate(graph.nodes):
            if isinstance(node.op, Iota):
                self.inputs[n] = f"Iota<{spell(node.dtype)}, {layout.merged(node.dims)}>"
            elif self._is_positive(node):
                self._positive.add(n)
        self._varying = graph.descendants([*self.inputs, *graph.reductions])

    def _is_positive(self, node: Node) -> bool:
        if not isinstance(node.op, Op):
            return isinstance(node.op, Constant) and node.constant > 0
        hint = node.op.positive
        return hint is True or any(node.args[i] in self._positive for i in hint or ())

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
            "constant": [int(arg not in self._varying) for arg in node.args],
            "positive": [int(arg in self._positive) for arg in node.args],
        }
        return node.op.cuda.format(*names, args=", ".join(names), **hints)

    def _exact_type(self, n: int) -> str:
        node = self.graph.nodes[n]
        if node.dtype == RECORD:
            return "auto"
        is_narrower = isinstance(node.op, Load) and node.dtype not in FLOAT8S
        return spell(node.dtype) if is_narrower else self.type_of(n)

    def variable(self, n: int) -> str:
        return f"{self.type_of(n)} v{n}"

    def point_function(
        self, head: str, inputs: Iterable[str], nodes: Iterable[int], terms: Sequence[Term]
    ) -> str:
        """Works these nodes out at one point, and has an output parameter for each term."""
        parameters, lines = ["FastPath& fast", *inputs], self.statements(nodes)
        for k, (kind, parts) in enumerate(terms):
            names = ", ".join(f"v{n}" for n in parts)
            parameters.append(f"{kind}& out{k}")
            lines.append(f"out{k} = {names};" if len(parts) == 1 else f"out{k} = {{{names}}};")
        return function("bool Fast", f"{head}({', '.join(parameters)})", lines)

    def body(self) -> str:
        """The function of one point: from the inputs, to what each output stores or reduces."""
        nodes, inputs = self.graph.nodes, map(self.variable, self.inputs)
        written = (write.node for write in self.graph.writes)
        terms = [(self.type_of(n), nodes[n].args[:1] if self.is_sum(n) else (n,)) for n in written]
        return self.point_function("static JAXOPS_FN void body", inputs, range(len(nodes)), terms)


def function(template: str, signature: str, lines: Iterable[str]) -> str:
    statements = "".join(f"    {line}\n" for line in lines)
    return f"  template <{template}>\n  {signature} {{\n{statements}  }}"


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

"""The emitter of map.cuh and reduce.cuh, on which those of rows.cuh and loop.cuh build."""

from collections.abc import Iterable, Sequence

from jaxops.cuda.layout import Layout
from jaxops.cuda.statements import Statements
from jaxops.ir.domain import Dims, shape_along
from jaxops.ir.graph import Graph, Iota
from jaxops.ir.types import spell
from jaxops.ir.views import View

# What an output or a reduction takes at one point: its C++ type, and the nodes that make it.
Term = tuple[str, Sequence[int]]


class Program(Statements):
    """A graph as C++: its statements, and the types of its arrays.

    Attributes:
        inputs: The type in lib/kernels/operand.cuh of each load, in order, and then of each iota.
        outputs: That of each write.
        sums: The writes whose reduction the template carries out.
    """

    def __init__(self, graph: Graph, layout: Layout) -> None:
        super().__init__(graph)
        self.layout = layout
        self.sums = [i for i, write in enumerate(graph.writes) if self.is_sum(write.node)]
        self.outputs = list(map(self._output, range(len(graph.writes))))

        numbers = {node: n for n, node in enumerate(graph.nodes)}
        self.inputs = {
            numbers[load]: self._input(i, numbers[load])
            for i, load in enumerate(graph.loads.values())
        }
        for n, node in enumerate(graph.nodes):
            if isinstance(node.op, Iota):
                self.inputs[n] = f"Iota<{spell(node.dtype)}, {layout.merged(node.dims)}>"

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

"""A step's graph as the program of lib/kernels/loop.cuh."""

from jaxops.cuda.layout import Layout
from jaxops.cuda.program import Program, function
from jaxops.ir.graph import Graph
from jaxops.ir.loop import Loop, Yield
from jaxops.ir.types import register, spell


class LoopProgram(Program):
    """The kernel's buffers are the loop's operands and outputs, and not the graph's."""

    def __init__(self, graph: Graph, loop: Loop) -> None:
        self.loop, axes = loop, tuple(range(len(loop.space)))
        super().__init__(graph, Layout(loop.space, (), (), origins=axes))
        self._yields = [f"Yield<{j}, {self.type_of(x.node)}>" for j, x in enumerate(graph.stores)]
        self.inputs = {}
        for i, (role, dtype, dims, following) in enumerate(loop.operands):
            arguments = [f"Input<{i}, {spell(dtype)}, {dims}>", f"Role::k{role.name.title()}"]
            arguments += [] if following is None else [self._yields[following]]
            self.inputs[i] = f"InRole<{', '.join(arguments)}>"
        self.outputs = []
        for j, (kind, dtype, source) in enumerate(loop.outputs, len(loop.operands)):
            of = self._yields[source] if kind is Yield.STACKED else self.inputs[source]
            array = f"Output<{j}, {spell(dtype)}, {of}::Value>"
            self.outputs.append(f"OfKind<{array}, Kind::k{kind.name.title()}, {of}>")

    @property
    def buffers(self) -> int:
        return len(self.inputs) + len(self.outputs)

    def body(self) -> str:
        graph, goes_on = self.graph, self.loop.goes_on
        names = {i: f" v{graph.nodes.index(load)}" for i, load in graph.loads.items()}
        parameters = [
            "FastPath& fast",
            "bool starts_chunk",
            *(
                spell(register(x.dtype)) + names.get(i, "")
                for i, x in enumerate(self.loop.operands)
            ),
            *(f"{self.type_of(x.node)}& out{j}" for j, x in enumerate(graph.stores)),
        ]
        lines = self.statements(range(len(graph.nodes)))
        lines += [f"out{j} = v{x.node};" for j, x in enumerate(graph.stores)]
        return (
            f"  using Yields = List<{', '.join(self._yields)}>;\n"
            f"  using GoesOn = {'void' if goes_on is None else self._yields[goes_on]};\n"
        ) + function("template <bool Fast>", "static", f"body({', '.join(parameters)})", lines)

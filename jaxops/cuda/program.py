"""The emitter of map.cuh and reduce.cuh, on which those of rows.cuh and loop.cuh build."""

from collections.abc import Iterable, Sequence
from math import prod

import jax

from jaxops.cuda.layout import Layout
from jaxops.cuda.statements import Statements
from jaxops.ir.domain import Dims, shape_along
from jaxops.ir.graph import Graph, Iota, Load
from jaxops.ir.types import MASKS, U8, DType, size_in_bytes, spell
from jaxops.ir.views import Stride, View, grain_of, steps_of, strides_of

# What an output or a reduction takes at one point: its C++ type, and the nodes that make it.
Term = tuple[str, Sequence[int]]


class Program(Statements):
    """A graph as C++: its statements, and the types of its arrays.

    Attributes:
        inputs: The type in lib/kernels/operand.cuh of each of the graph's reads, and of each iota.
        outputs: That of each write.
        sums: The writes whose reduction the template carries out.
    """

    def __init__(self, graph: Graph, layout: Layout) -> None:
        super().__init__(graph)
        self.layout = layout
        self.sums = [i for i, write in enumerate(graph.writes) if self.is_sum(write.node)]
        self.outputs = list(map(self._output, range(len(graph.writes))))

        self._buffers = {operand: i for i, operand in enumerate(graph.loads)}
        self.inputs = {n: self._input(n) for n in graph.reads}
        for n, node in enumerate(graph.nodes):
            if isinstance(node.op, Iota):
                self.inputs[n] = f"Iota<{spell(node.dtype)}, {layout.merged(node.dims)}>"

    def is_sum(self, n: int) -> bool:
        return n in self.graph.reductions

    @property
    def arrays_read(self) -> list[jax.ShapeDtypeStruct]:
        loads = zip(self.graph.loads.values(), self.graph.views_read, strict=True)
        return [self.array(load.dtype, load.dims, view) for load, view in loads]

    def array(self, dtype: DType, dims: Dims, view: View) -> jax.ShapeDtypeStruct:
        """As XLA knows it."""
        shape = view.shape(shape_along(self.graph.space, dims))
        if dtype in MASKS:
            return jax.ShapeDtypeStruct((size_in_bytes(prod(shape), dtype),), U8)
        return jax.ShapeDtypeStruct(shape, dtype if view.pairs_of is None else view.pairs_of)

    def _buffer(self, n: int) -> int:
        load = self.graph.nodes[n].op
        assert isinstance(load, Load)
        return self._buffers[load.operand]

    def _input(self, n: int) -> str:
        _, args, dtype, dims = self.graph.nodes[n]
        buffer = self._buffer(args[0] if args else n)
        arguments = f"{buffer}, {spell(dtype)}, {self.layout.merged(dims)}"
        if args:
            return f"InputThrough<{arguments}, Indexed<{self._indexing(dims, *args)}>>"
        return self._through("Input", arguments, self.graph.view_of(n), dims)

    def _indexing(self, dims: Dims, table: int, index: int) -> str:
        graph, box = self.graph, shape_along(self.graph.space, dims)
        (d, length, _), steps = graph.view_of(table).indexed, steps_of(graph.shape_of(table))
        start, _ = graph.view_of(index).strides(shape_along(graph.space, graph.nodes[index].dims))
        within, entry = strides_of(box, steps), strides_of(box, steps_of(graph.shape_of(index)))
        # A vector may hold only consecutive elements that share their index.
        shared = entry[0].extent if entry and entry[0].step == 0 else 1
        slices = f"{spell_view(within, grain_of(within, steps[d], shared))}, {length}, {steps[d]}"
        indices = f"{self._buffer(index)}, {spell(graph.nodes[index].dtype)}"
        return f"{slices}, {indices}, {spell_view(entry, start=start)}"

    def _output(self, i: int) -> str:
        n, dtype, dims, view, store = self.graph.writes[i]
        first = len(self.graph.loads)
        types = f"{spell(dtype)}, {self.type_of(n)}"
        if i not in self.sums:
            return self._through("Output", f"{first + store}, {types}", view, dims)
        scratch = first + len(self.graph.stores) + self.sums.index(i)
        reducer = self.graph.reductions[n].reducer.cuda
        return f"Sum<{first + store}, {scratch}, {types}, {self.layout.merged(dims)}, {reducer}>"

    def _through(self, kind: str, arguments: str, view: View, dims: Dims) -> str:
        if not view:
            return f"{kind}<{arguments}>"
        start, strides = view.strides(shape_along(self.graph.space, dims))
        return f"{kind}Through<{arguments}, {spell_view(strides, grain_of(strides, start), start)}>"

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


def spell_view(strides: Sequence[Stride], grain: int = 1, start: int = 0) -> str:
    backwards = any(step == -1 for _, step in strides[:1])
    steps = "".join(f", Stride<{extent}, {step}>" for extent, step in strides)
    return f"View<{start}, {grain}, {backwards:d}{steps}>"


def function(template: str, signature: str, lines: Iterable[str]) -> str:
    statements = "".join(f"    {line}\n" for line in lines)
    return f"  template <{template}>\n  {signature} {{\n{statements}  }}"

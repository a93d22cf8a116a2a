"""A graph as the program of lib/kernels/rows.cuh: passes over a row, and the work between them."""

from collections.abc import Iterator

from jaxops.cuda.layout import Layout
from jaxops.cuda.program import Program, function
from jaxops.cuda.sweeps import RowPass, along_row, between_passes, row_passes
from jaxops.ir.domain import Dims
from jaxops.ir.graph import Graph, Op
from jaxops.ir.types import FLOATS


class RowProgram(Program):
    def __init__(self, graph: Graph, layout: Layout, row: Dims) -> None:
        self.row = row
        super().__init__(graph, layout)
        self._between = between_passes(graph, row)

    def is_sum(self, n: int) -> bool:
        return n in self.graph.reductions and self.graph.reductions[n].over != self.row

    def body(self) -> str:
        """A function for each pass, of one point, and then the function of a row."""
        graph, between = self.graph, self._between
        by_stage, ready = row_passes(graph, self.row), graph.rounds(along_row(graph, self.row))
        bodies = []
        lines = ["[[maybe_unused]] constexpr bool Fast = false;", "[[maybe_unused]] FastPath fast;"]
        for n in sorted(between & self.inputs.keys()):
            lines.append(f"const auto v{n} = group.template statistic<{self.inputs[n]}>();")
        for stage in range(max(ready) + 1):
            lines += self.statements(n for n in between if ready[n] == stage)
            if stage in by_stage:
                body, *calls = self._pass(f"Pass{stage}", by_stage[stage])
                bodies.append(body)
                lines += calls
        for output, write in zip(self.outputs, graph.writes, strict=True):
            if not write.dims & self.row:
                lines.append(f"group.template store<{output}>(v{write.node});")
        return "".join(bodies) + function(
            "template <class RowGroup>", "static", "row(RowGroup& group)", lines
        )

    def _term(self, n: int) -> tuple[str, tuple[int, ...]]:
        """The type of what a reduction takes, and the nodes that make it."""
        args, reducer = self.graph.nodes[n].args, self.graph.reductions[n].reducer
        op, factors, dtype, _ = self.graph.nodes[args[0]]
        if reducer.cuda == "Plus" and dtype in FLOATS and isinstance(op, Op) and op.is_product:
            return f"Product<{self.type_of(n)}>", (factors[0], factors[-1])
        return self.type_of(n), args

    def _pass(self, name: str, row_pass: RowPass) -> Iterator[str]:
        """Its definition, and then the statements that run it."""
        graph = self.graph
        totals, sinks = {}, []  # Each sink, with the type of its term and the nodes that make it.
        for n in row_pass.reductions:
            kind, term = self._term(n)
            totals[n] = f"Running<{graph.reductions[n].reducer.cuda}, {self.type_of(n)}, {kind}>"
            sinks.append((f"total{n}", f"{totals[n]}::Value", term))
        for i in row_pass.writes:
            n = graph.writes[i].node
            kind, term = self._term(n) if self.is_sum(n) else (self.type_of(n), (n,))
            sinks.append((f"group.template sink<{self.outputs[i]}, {kind}>()", kind, term))

        needed = graph.ancestors((n for *_, term in sinks for n in term), self._between)
        given, inside = sorted(needed & self._between), needed - self._between
        reads = sorted(inside & self.inputs.keys())
        parameters = [
            "FastPath& fast",
            *(f"{self.type_of(n)} v{n}" for n in reads),
            *(f"{kind}& out{k}" for k, (_, kind, _) in enumerate(sinks)),
        ]
        lines = self.statements(inside)
        for k, (*_, term) in enumerate(sinks):
            names = ", ".join(f"v{n}" for n in term)
            lines.append(f"out{k} = {names};" if len(term) == 1 else f"out{k} = {{{names}}};")
        yield "".join(
            [
                f"  template <{''.join(f'class V{n}, ' for n in given)}class = void>\n",
                f"  struct {name} {{\n",
                *(f"  V{n} v{n};\n" for n in given),
                function("template <bool Fast>", "", f"at({', '.join(parameters)})", lines),
                "\n  };\n\n",
            ]
        )

        yield from (f"{running} total{n};" for n, running in totals.items())
        types, values = (
            ", ".join(form.format(n) for n in given) for form in ("decltype(v{})", "v{}")
        )
        arguments = ", ".join([f"{name}<{types}>{{{values}}}", *(sink for sink, *_ in sinks)])
        yield f"group.template pass<{', '.join(self.inputs[n] for n in reads)}>({arguments});"
        if totals:
            yield f"group.combine({', '.join(f'total{n}' for n in totals)});"
        yield from (f"const auto v{n} = total{n}.result();" for n in totals)

"""A loop's step as C++, with any loops inside it."""

from collections.abc import Iterator, Sequence

from jaxops.cuda.statements import Statements
from jaxops.ir.graph import Load
from jaxops.ir.loop import Loop, Result, spans
from jaxops.ir.types import spell


class StepStatements(Statements):
    """Node n is `vn` in the outermost, `vin` in a loop inside that, and so on."""

    def __init__(self, loop: Loop, inputs: Sequence[str], prefix: str = "v") -> None:
        """`inputs` names each element of the step's inputs."""
        super().__init__(loop.body, prefix)
        self._loop, self._inputs = loop, inputs

    def stored(self, j: int) -> str:
        return f"{self.prefix}{self.graph.stores[j].node}"

    def lines(self, is_inner: bool = False) -> list[str]:
        """It takes no step after its test has failed, since a loop in that might never end."""
        every = set(range(len(self.graph.nodes)))
        if (test := self._loop.test) is None or not (is_inner or self.graph.loop):
            return self.statements(every)
        first = self.graph.ancestors([self.graph.stores[test].node])
        check = f"if (!{self.stored(test)}) {'break' if is_inner else 'return'};"
        return [*self.statements(first), check, *self.statements(every - first)]

    def statement(self, n: int) -> Iterator[str]:
        op, args, _, _ = self.graph.nodes[n]
        if isinstance(op, Load):
            yield f"const auto {self.prefix}{n} = {self._inputs[op.operand]};"
        elif isinstance(op, Loop):
            yield from self._inner(n, op)
        elif isinstance(op, Result) and isinstance(loop := self.graph.nodes[args[0]].op, Loop):
            element = spans(loop.input_sizes)[op.source][op.element or 0]
            yield f"const auto {self.prefix}{n} = {self.prefix}{args[0]}_{element};"
        else:
            yield from super().statement(n)

    def _inner(self, n: int, loop: Loop) -> Iterator[str]:
        args = self.graph.nodes[n].args
        names = [f"{self.prefix}{n}_{i}" for i in range(len(args))]
        for name, arg in zip(names, args, strict=True):
            yield f"{self.type_of(arg)} {name} = {self.prefix}{arg};"
        inner = StepStatements(loop, names, f"{self.prefix}i")
        if loop.test is None:
            yield "#pragma unroll 1"
        yield (
            f"for (u32 t = 0; t < {loop.steps}; ++t) {{" if loop.test is None else "while (true) {"
        )
        yield from (f"  {line}" for line in inner.lines(is_inner=True))
        for i, j in loop.carries.items():
            yield f"  {names[i]} = convert<{spell(loop.body.stores[j].dtype)}>({inner.stored(j)});"
        yield "}"

"""A loop's `Spec`: the types of its arrays, and its step."""

from collections.abc import Sequence
from math import prod

from jaxops.cuda.layout import Layout
from jaxops.cuda.loop.arrays import Arrays
from jaxops.cuda.loop.step import StepStatements
from jaxops.cuda.program import Program, function
from jaxops.ir.loop import Yield, spans
from jaxops.ir.types import register, spell
from jaxops.ir.views import Margins


def _spell(margins: Margins) -> str:
    return f"Margins<{margins.before}, {margins.after}>"


class LoopProgram(Program):
    """Its graph is the loop's body."""

    def __init__(self, arrays: Arrays, gathered: Sequence[int]) -> None:
        self._arrays, loop, space = arrays, arrays.loop, arrays.space
        sizes = (x.size for x in (*arrays.read, *arrays.written))
        longest = max(2 * prod(space), *sizes)  # The first counts idle lanes.
        super().__init__(loop.body, Layout(space, (), (), 4, longest, tuple(range(len(space)))))

        self._types = [self.type_of(loop.body.stores[x[0]].node) for x in spans(loop.yield_sizes)]
        self._yields = [
            f"Yield<{j}, {kind}, {size}>"
            for j, (kind, size) in enumerate(zip(self._types, loop.yield_sizes, strict=True))
        ]
        self.inputs = {}
        for i, (role, dtype, dims, size, margins) in enumerate(arrays.operands):
            array = f"Input<{i}, {spell(dtype)}, {dims}>"
            following = "void" if (j := loop.nexts[i]) is None else self._yields[j]
            how = f"{size}, {following}, {_spell(margins)}"
            self.inputs[i] = f"InRole<{array}, Role::k{role.name.title()}, {how}>"
        self.outputs = []
        for j, (output, steps) in enumerate(zip(arrays.outputs, gathered, strict=True)):
            of = (self._yields if output.kind is Yield.STACKED else self.inputs)[output.source]
            stored = spell(arrays.written[j].dtype)
            array = f"Output<{len(self.inputs) + j}, {stored}, {of}::Value>"
            how = f"{arrays.sharing.serves(output.summed):d}, {steps}, {_spell(output.margins)}"
            self.outputs.append(f"OfKind<{array}, Kind::k{output.kind.name.title()}, {of}, {how}>")

    def body(self) -> str:
        loop, parameters = self._arrays.loop, ["FastPath& fast", "bool starts_batch"]
        parameters += [
            f"const {spell(register(x.dtype))}* in{i}" for i, x in enumerate(self._arrays.operands)
        ]
        parameters += [f"{kind}* out{j}" for j, kind in enumerate(self._types)]
        inputs, outputs = (
            [f"{side}{i}[{k}]" for i, size in enumerate(sizes) for k in range(size)]
            for side, sizes in [("in", loop.input_sizes), ("out", loop.yield_sizes)]
        )
        step = StepStatements(loop, inputs)
        lines = step.lines() + [f"{x} = {step.stored(j)};" for j, x in enumerate(outputs)]
        return (
            f"  using Yields = List<{', '.join(self._yields)}>;\n"
            f"  using GoesOn = {'void' if loop.goes_on is None else self._yields[loop.goes_on]};\n"
        ) + function("bool Fast", f"static JAXOPS_FN void body({', '.join(parameters)})", lines)

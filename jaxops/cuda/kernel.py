"""The kernel spec: read broadcast inputs, apply a scalar program, write outputs, some summed."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from jaxops.cuda.dtypes import DType
from jaxops.cuda.program import Program

Shape = tuple[int, ...]
Axes = tuple[int, ...]


class Output(NamedTuple):
    dtype: DType
    summed: Axes = ()

    def shape(self, space: Shape) -> Shape:
        return tuple(1 if axis in self.summed else n for axis, n in enumerate(space))


@dataclass(frozen=True)
class Kernel:
    """What a launch computes, apart from shapes.

    Every operand has the rank of the index space, with extent 1 where it is broadcast, and so does
    every output, with extent 1 where it is summed.
    """

    name: str
    program: Program
    outputs: tuple[Output, ...]
    position_axis: int | None = None

    def only(self, outputs: list[int]) -> tuple["Kernel", tuple[int, ...]]:
        """The kernel that writes just these outputs, and which of the operands it reads."""
        program = self.program.select(outputs)
        kept = tuple(self.outputs[i] for i in outputs)
        kernel = replace(self, program=program.keeping_inputs(program.used_inputs), outputs=kept)
        return kernel, program.used_inputs

    def forwarded(self, space: Shape, operands: tuple[Shape, ...]) -> dict[int, int]:
        """The outputs that equal an operand, and so need no kernel, each with that operand."""
        return {
            i: value
            for i, (output, value) in enumerate(
                zip(self.outputs, self.program.outputs, strict=True)
            )
            if value is not None
            and value < len(operands)
            and self.program.inputs[value] == output.dtype
            and operands[value] == output.shape(space) == space
        }

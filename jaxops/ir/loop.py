"""How the graph of one step makes a loop. That graph's space has extent 1 along time."""

import enum
from typing import NamedTuple

from jaxops.ir.domain import Dims, Shape, ceil_div
from jaxops.ir.types import DType


class Role(enum.Enum):
    """Of an operand."""

    FIXED = enum.auto()  # The same at every step.
    SCANNED = enum.auto()  # It has an element for each step.
    CARRIED = enum.auto()  # What a carry starts as.
    RESUMED = enum.auto()  # A carry that another loop has saved, and that is worked out again.


class Yield(enum.Enum):
    """Of an output."""

    LAST = enum.auto()  # A carry after the last step.
    STACKED = enum.auto()  # A value at each step.
    SAVED = enum.auto()  # A carry at the start of each chunk of steps.


class LoopOperand(NamedTuple):
    role: Role
    dtype: DType
    dims: Dims
    next: int | None  # The graph's store that a carry becomes.


class LoopOutput(NamedTuple):
    kind: Yield
    dtype: DType
    source: int  # The graph's store if it is stacked, or else the carry's operand.


class Timeline(NamedTuple):
    axis: int  # Of the space.
    reverse: bool = False
    chunk: int = 0  # The steps from one saved carry to the next, if any is saved or resumed.
    resumed_reverse: bool = False

    def along(self, space: Shape, length: int) -> Shape:
        return *space[: self.axis], length, *space[self.axis + 1 :]

    def shape(self, space: Shape, of: Yield | Role) -> Shape:
        if of in (Yield.SAVED, Role.RESUMED):
            return self.along(space, ceil_div(space[self.axis], self.chunk))
        return space if of in (Yield.STACKED, Role.SCANNED) else self.along(space, 1)


class Loop(NamedTuple):
    space: Shape
    time: Timeline
    operands: tuple[LoopOperand, ...]
    outputs: tuple[LoopOutput, ...]
    goes_on: int | None  # The graph's store that is false when an element stops, if any does.

"""A loop in a graph: a node whose subgraph is one step, and a node for each of its results."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from jaxops.ir.domain import Shape, ceil_div

if TYPE_CHECKING:
    from jaxops.ir.graph import Graph


class Role(enum.Enum):
    """Of an argument."""

    FIXED = enum.auto()  # The same at every step.
    SCANNED = enum.auto()  # It has an element for each step.
    CARRIED = enum.auto()  # What a carry starts as.
    RESUMED = enum.auto()  # A carry that another loop has saved, and that is worked out again.


class Yield(enum.Enum):
    """Of a result."""

    LAST = enum.auto()  # A carry after the last step.
    STACKED = enum.auto()  # A value at each step.
    SAVED = enum.auto()  # A carry at the start of each chunk of steps.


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


@dataclass(frozen=True)
class Loop:
    """Its arguments are loads, and its results are only stored."""

    body: Graph  # Its operands are the arguments at one step, so it has extent 1 along time.
    time: Timeline
    roles: tuple[Role, ...]
    nexts: tuple[int | None, ...]  # For each argument that is a carry, the store that it becomes.
    goes_on: int | None  # The store that is false when an element stops, if any does.


@dataclass(frozen=True)
class Result:
    """Of the loop that is its argument."""

    kind: Yield
    source: int  # The body's store if it is stacked, or else the carry's place among the arguments.

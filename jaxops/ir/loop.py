"""A loop in a graph: a node whose subgraph is one step, and a node for each of its results."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise, starmap
from typing import TYPE_CHECKING, NamedTuple

from jaxops.ir.domain import Shape, ceil_div
from jaxops.ir.views import NO_MARGINS, Margins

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

    def shape(self, space: Shape, of: Yield | Role, margins: Margins = NO_MARGINS) -> Shape:
        if of in (Yield.SAVED, Role.RESUMED):
            return self.along(space, ceil_div(space[self.axis], self.chunk))
        is_stack = of in (Yield.STACKED, Role.SCANNED)
        return self.along(space, space[self.axis] + sum(margins) if is_stack else 1)


def spans(sizes: Sequence[int]) -> list[range]:
    """The numbers of the elements of small arrays that lie one after another."""
    return list(starmap(range, pairwise(accumulate(sizes, initial=0))))


@dataclass(frozen=True)
class Loop:
    """A thread has a few elements of each *input* of a step, and of each *yield*.

    In a kernel's graph there is a load for each input, with those elements along the last
    dimension, and the results are only stored. In another loop's body there is an argument for each
    element, and a result is one element of a last carry.
    """

    body: Graph  # It has no space. It loads the elements of the inputs, and stores the yields'.
    time: Timeline
    steps: int
    roles: tuple[Role, ...]  # Of the inputs.
    nexts: tuple[int | None, ...]  # For each input that is a carry, the yield that it becomes.
    goes_on: int | None  # The yield that is false when a thread stops, if any does.
    input_sizes: tuple[int, ...]
    yield_sizes: tuple[int, ...]
    margins: tuple[Margins, ...]  # Of the inputs.

    @property
    def carries(self) -> dict[int, int]:
        """For each element of a carry, the store that it becomes."""
        yields, inputs = (
            spans(self.yield_sizes),
            zip(spans(self.input_sizes), self.nexts, strict=True),
        )
        return {
            i: j for own, k in inputs if k is not None for i, j in zip(own, yields[k], strict=True)
        }

    @property
    def test(self) -> int | None:
        """The store that `goes_on` is."""
        return None if self.goes_on is None else sum(self.yield_sizes[: self.goes_on])

    def size_of(self, result: Result) -> int:
        return (self.yield_sizes if result.kind is Yield.STACKED else self.input_sizes)[
            result.source
        ]


@dataclass(frozen=True)
class Result:
    """Of the loop that is its argument."""

    kind: Yield
    source: int  # The yield if it is stacked, or else the carry's place among the inputs.
    margins: Margins = NO_MARGINS
    element: int | None = None  # Of that, in another loop's body.

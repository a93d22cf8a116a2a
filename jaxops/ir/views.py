"""How an array lies in an index space, if it is more than the space's points in their own order."""

from __future__ import annotations

from dataclasses import dataclass, replace
from math import gcd, prod
from typing import NamedTuple

from jaxops.ir.domain import Axes, Dims, Shape
from jaxops.ir.types import DType

WIDEST_VECTOR = 32  # In elements.


class Window(NamedTuple):
    """The array is longer than the space along a dimension, which runs over a part of it.

    Where the space has extent 1, the dimension is unrolled, and that part is one index of it.
    """

    dimension: int
    length: int
    start: int


class Stride(NamedTuple):
    extent: int
    step: int  # Negative if the axis is read from its end.


@dataclass(frozen=True)
class View:
    """
    Attributes:
        order: The array's axes as memory has them, the outermost first, unless they are in order.
        pairs_of: The array's type, if a kernel moves its two innermost indices as one integer.
    """

    windows: tuple[Window, ...] = ()
    flipped: Dims = 0
    order: Axes = ()
    pairs_of: DType | None = None

    def __bool__(self) -> bool:
        return bool(self.windows or self.flipped or self.order)

    @property
    def unsharded(self) -> Dims:
        """Along these, a device's share of the space would not be its share of the array."""
        return self.flipped | sum(1 << window.dimension for window in self.windows)

    def shape(self, box: Shape) -> Shape:
        """The array's, where `box` is the part of the space that it varies along."""
        lengths = {window.dimension: window.length for window in self.windows}
        return tuple(lengths.get(d, n) for d, n in enumerate(box))

    def of_pairs(self, box: Shape, dtype: DType) -> tuple[View, int] | None:
        """For one of two indices that alternate in memory: the view of both, and which it is."""
        shape = self.shape(box)
        d = next((d for d in reversed(self.order or range(len(box))) if shape[d] != 1), None)
        inner = next((each for each in self.windows if each[:2] == (d, 2)), None)
        if inner is None or dtype.itemsize > 4:
            return None
        windows = tuple(each._replace(start=0) if each is inner else each for each in self.windows)
        return replace(self, windows=windows, pairs_of=dtype), inner.start

    def strides(self, box: Shape) -> tuple[int, list[Stride]]:
        """Where the box starts in memory, and its axes, merged and with the innermost first."""
        shape, order = self.shape(box), list(self.order or range(len(box)))
        unit = 1 if self.pairs_of is None else 2
        steps = [
            prod(shape[e] for e in order[order.index(d) + 1 :]) // unit for d in range(len(box))
        ]
        strides: list[Stride] = []
        for d in (d for d in reversed(range(len(box))) if box[d] != 1):
            step = -steps[d] if self.flipped >> d & 1 else steps[d]
            if strides and step == prod(strides[-1]):
                strides[-1] = Stride(strides[-1].extent * box[d], strides[-1].step)
            else:
                strides.append(Stride(box[d], step))
        return sum(window.start * steps[window.dimension] for window in self.windows), strides

    def grain(self, box: Shape) -> int:
        """How many of the box's consecutive elements are always one aligned vector in memory."""
        start, strides = self.strides(box)
        if not strides or abs(strides[0].step) != 1:
            return 1
        return gcd(WIDEST_VECTOR, start, strides[0].extent, *(step for _, step in strides[1:]))


PLAIN = View()

"""How an array lies in an index space, if it is more than the space's points in their own order."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import gcd, prod
from typing import NamedTuple

from jax import Array, lax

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


class Margins(NamedTuple):
    """An array is so much longer along an axis than the part that a kernel reads or writes."""

    before: int = 0
    after: int = 0

    def cropped(self, array: Array, axis: int) -> Array:
        return (
            lax.slice_in_dim(array, self.before, array.shape[axis] - self.after, axis=axis)
            if any(self)
            else array
        )

    def filled(self, array: Array, source: Array, axis: int) -> Array:
        """With the margins of `source`. XLA writes them in place."""
        length = array.shape[axis]
        for start, end in (0, self.before), (length - self.after, length):
            if start < end:
                margin = lax.slice_in_dim(source, start, end, axis=axis)
                array = lax.dynamic_update_slice_in_dim(array, margin, start, axis)
        return array

    def padded(self, array: Array, axis: int) -> Array:
        widths = [(*self, 0) if d == axis else (0, 0, 0) for d in range(array.ndim)]
        return lax.pad(array, lax.full_like(array, 0, shape=()), widths) if any(self) else array


NO_MARGINS = Margins()


class Stride(NamedTuple):
    extent: int
    step: int  # Negative if the axis is read from its end.


def steps_of(shape: Shape, order: Axes = ()) -> list[int]:
    """How far apart an array has its elements along each axis: 0 along one of extent 1."""
    axes = list(order or range(len(shape)))
    inner = (axes[axes.index(d) + 1 :] for d in range(len(shape)))
    return [prod(shape[e] for e in each) * (n != 1) for each, n in zip(inner, shape, strict=True)]


def strides_of(box: Shape, steps: Sequence[int]) -> list[Stride]:
    """The box's axes, merged and with the innermost first."""
    strides: list[Stride] = []
    for d in (d for d in reversed(range(len(box))) if box[d] != 1):
        if strides and steps[d] == prod(strides[-1]):
            strides[-1] = Stride(strides[-1].extent * box[d], strides[-1].step)
        else:
            strides.append(Stride(box[d], steps[d]))
    return strides


def grain_of(strides: Sequence[Stride], *starts: int) -> int:
    """How many consecutive elements are always one aligned vector in memory, from any multiples of
    these starts."""
    if not strides or abs(strides[0].step) != 1:
        return 1
    return gcd(WIDEST_VECTOR, *starts, strides[0].extent, *(step for _, step in strides[1:]))


@dataclass(frozen=True)
class View:
    """
    Attributes:
        order: The array's axes as memory has them, the outermost first, unless they are in order.
        pairs_of: The array's type, if a kernel moves its two innermost indices as one integer.
        is_table: Whether an index chooses along its one window. See indexing.py.
    """

    windows: tuple[Window, ...] = ()
    flipped: Dims = 0
    order: Axes = ()
    pairs_of: DType | None = None
    is_table: bool = False

    @classmethod
    def of_table(cls, dimension: int, length: int) -> View:
        return cls((Window(dimension, length, 0),), is_table=True)

    @property
    def indexed(self) -> Window:
        """The axis of a table that an index chooses along."""
        assert self.is_table
        return self.windows[0]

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
        """Where the box starts in memory, and its strides."""
        unit = 1 if self.pairs_of is None else 2
        steps = [step // unit for step in steps_of(self.shape(box), self.order)]
        signed = [-step if self.flipped >> d & 1 else step for d, step in enumerate(steps)]
        start = sum(window.start * steps[window.dimension] for window in self.windows)
        return start, strides_of(box, signed)

    def grain(self, box: Shape) -> int:
        start, strides = self.strides(box)
        return grain_of(strides, start)


PLAIN = View()

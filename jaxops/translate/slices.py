"""Slices, splits, concatenations, stacks and pads, all as one thing: parts of a whole array."""

from collections.abc import Callable
from math import gcd
from typing import Any, NamedTuple

import numpy as np

from jaxops.ir.domain import Shape
from jaxops.ir.graph import UnsupportedError
from jaxops.jaxpr.flat import Equation
from jaxops.translate import limits


class Span(NamedTuple):
    """`taken` of an axis's `length` elements."""

    length: int
    taken: int
    start: int = 0
    stride: int = 1

    @property
    def is_whole(self) -> bool:
        return self.taken == self.length

    @property
    def block(self) -> int:
        """The axis is blocks of this many elements, and the span lies over some of them."""
        return gcd(self.length, self.start - self.start % self.stride, self.taken * self.stride)

    @property
    def can_unroll(self) -> bool:
        """Whether the axis falls into a few equal parts, of which the span is some."""
        ends_inside = (self.start // self.stride + self.taken) * self.stride <= self.length
        is_few = self.length // self.block * self.stride <= limits.UNROLLED
        return ends_inside and self.block % self.stride == 0 and is_few

    def among(self, count: int) -> slice:
        """Which of the axis's unrolled indices it is. Other spans may have made them finer."""
        if self.is_whole:
            return slice(None)
        phase = self.start % self.stride
        first, end = self.start - phase, self.start - phase + self.taken * self.stride
        return slice(first * count // self.length + phase, end * count // self.length, self.stride)


class Slice(NamedTuple):
    """`whole` and `part` count among an equation's operands and then its results."""

    whole: int
    part: int
    spans: tuple[Span, ...]
    dropped: int | None = None  # An axis of the whole that the part lacks.


# From an equation to the slices that it takes or joins.
Finder = Callable[[Equation], list[Slice]]


def of_slice(equation: Equation) -> list[Slice]:
    (whole, part), params = shapes_of(equation), equation.params
    return [Slice(0, 1, _spans(whole, part, params["start_indices"], params["strides"]))]


def of_pad(equation: Equation) -> list[Slice]:
    part, _, whole = shapes_of(equation)
    lows, highs, gaps = np.reshape(equation.params["padding_config"], (-1, 3)).T
    if (lows < 0).any() or (highs < 0).any():
        raise UnsupportedError("no kernel has a negative pad")
    return [Slice(2, 0, _spans(whole, part, lows, gaps + 1))]


def side_by_side(whole: int, equation: Equation) -> list[Slice]:
    """Of a split or an unstack, whose `whole` is 0, or of a concatenation or a stack, with -1."""
    shapes, found, start = shapes_of(equation), [], 0
    params, whole = equation.params, whole % len(shapes)
    axis = params["dimension" if "dimension" in params else "axis"]
    for k, shape in enumerate(shapes):
        if k != whole:
            dropped = axis if len(shape) < len(shapes[whole]) else None
            shape = shape if dropped is None else (*shape[:axis], 1, *shape[axis:])
            starts = [start * (a == axis) for a in range(len(shape))]
            found.append(Slice(whole, k, _spans(shapes[whole], shape, starts), dropped))
            start += shape[axis]
    return found


def shapes_of(equation: Equation) -> list[Shape]:
    return [var.aval.shape for var in (*equation.inputs, *equation.outputs)]


def require_elements(equation: Equation) -> None:
    if not all(isinstance(n, int) and n for shape in shapes_of(equation) for n in shape):
        raise UnsupportedError(f"no kernel has a {equation.name} of an empty or symbolic shape")


def _spans(whole: Shape, part: Shape, starts: Any, strides: Any = None) -> tuple[Span, ...]:
    each = zip(whole, part, starts, [1] * len(whole) if strides is None else strides, strict=True)
    return tuple(
        Span(n, m, int(start), int(stride) if m != 1 else 1) for n, m, start, stride in each
    )

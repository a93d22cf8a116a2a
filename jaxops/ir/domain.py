"""Index spaces, and sets of their dimensions."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from math import prod

Shape = tuple[int, ...]
Axes = tuple[int, ...]
# As bits, the outermost lowest, as in lib/kernels/operand.cuh.
Dims = int


def dims_of(axes: Iterable[int]) -> Dims:
    return sum(1 << d for d in axes)


def axes_of(dims: Dims) -> Axes:
    return tuple(d for d in range(dims.bit_length()) if dims >> d & 1)


def long_dims(shape: Sequence[int]) -> Dims:
    return sum([1 << d for d, n in enumerate(shape) if n != 1])


def shape_along(space: Shape, dims: Dims) -> Shape:
    return tuple(n if dims >> d & 1 else 1 for d, n in enumerate(space))


@functools.lru_cache(maxsize=1024)  # The search among tilings asks the same many times.
def size_along(extents: Shape, dims: Dims) -> int:
    return prod(n for d, n in enumerate(extents) if dims >> d & 1)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)

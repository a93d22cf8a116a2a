"""Index spaces, sets of their dimensions, and how a kernel runs over each."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Sequence
from math import prod
from typing import NamedTuple

import jax

Shape = tuple[int, ...]
Axes = tuple[int, ...]
# As bits, the outermost lowest, as in lib/kernels/operand.cuh.
Dims = int

LARGE = 2**21  # Elements. Below this a kernel takes a few microseconds, whoever made it.


class Domain(NamedTuple):
    """The dimensions of one kernel, by kind. It need not have all of the space's."""

    parallel: Dims = 0  # Threads share them out.
    reduced: Dims = 0  # Some reduction or scatter runs over them.
    sequential: Dims = 0  # A loop's time.
    unrolled: Dims = 0  # The graph has nodes for each of their indices, so their extent is 1.
    row: Dims = 0  # The innermost, if a group of threads keeps them on the chip between stages.

    def extents(self, space: Shape) -> Shape:
        return shape_along(space, self.parallel | self.reduced | self.sequential)


def dims_of(axes: Iterable[int]) -> Dims:
    return sum(1 << d for d in axes)


def union(sets: Iterable[Dims]) -> Dims:
    return functools.reduce(operator.or_, sets, 0)


def axes_of(dims: Dims) -> Axes:
    return tuple(d for d in range(dims.bit_length()) if dims >> d & 1)


def are_innermost(dims: Dims, every: Dims) -> bool:
    return every & ~dims < dims & -dims


def long_dims(shape: Sequence[int]) -> Dims:
    return sum([1 << d for d, n in enumerate(shape) if n != 1])


def shape_along(space: Shape, dims: Dims) -> Shape:
    return tuple(n if dims >> d & 1 else 1 for d, n in enumerate(space))


@functools.lru_cache(maxsize=1024)  # The search among tilings asks the same many times.
def size_along(extents: Shape, dims: Dims) -> int:
    return prod(n for d, n in enumerate(extents) if dims >> d & 1)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def is_large(shape: Shape) -> bool:
    return not any(map(jax.export.is_symbolic_dim, shape)) and prod(shape) >= LARGE

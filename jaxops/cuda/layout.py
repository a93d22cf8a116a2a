"""A launch's index space with adjacent dimensions merged, and how each array lies in it."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

from jaxops.cuda.dtypes import F64, DType, bits
from jaxops.cuda.kernel import Kernel, Shape

# A set of dimensions as bits, the outermost lowest, as in lib/kernels/operand.cuh.
Dims = int

LARGE = 2**24  # Elements. Below this, constant extents would save only a few microseconds.
WARP = 32
THREADS = 256  # To a block, unless another number fits a large array's tiles better.


def dims_of(members: Iterable[int]) -> Dims:
    return sum(1 << d for d in members)


def long_dims(extents: Sequence[int]) -> Dims:
    return dims_of(d for d, n in enumerate(extents) if n > 1)


def size_along(extents: Sequence[int], dims: Dims) -> int:
    return prod(n for d, n in enumerate(extents) if dims >> d & 1)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


class Array(NamedTuple):
    dtype: DType
    along: Dims  # Where it varies. It is broadcast, or summed, along the rest.


@dataclass(frozen=True)
class Layout:
    extents: Shape
    inputs: tuple[Array, ...]
    outputs: tuple[Array, ...]
    position: Dims  # What the program's position varies along.
    total_bytes: int = 4  # Of the widest type in which a sum adds, which may be no array's.

    @classmethod
    def of(cls, kernel: Kernel, space: Shape, operands: Sequence[Shape]) -> Layout:
        position = tuple(n if axis == kernel.position_axis else 1 for axis, n in enumerate(space))
        shapes = [*operands, *(output.shape(space) for output in kernel.outputs), position]

        extents: list[int] = []
        patterns: list[list[bool]] = []
        for axis, extent in enumerate(space):
            if extent == 1:
                continue
            pattern = [shape[axis] != 1 for shape in shapes]
            if patterns and pattern == patterns[-1]:
                extents[-1] *= extent
            else:
                extents.append(extent)
                patterns.append(pattern)
        if not extents:
            extents, patterns = [1], [[True] * len(shapes)]

        along = [
            dims_of(d for d, on in enumerate(row) if on) for row in zip(*patterns, strict=True)
        ]
        dtypes = [*kernel.program.inputs, *(output.dtype for output in kernel.outputs)]
        arrays = tuple(map(Array, dtypes, along))
        inputs, outputs = arrays[: len(operands)], arrays[len(operands) :]
        values = [kernel.program.dtypes[n] for n in kernel.program.outputs if n is not None]
        return cls(tuple(extents), inputs, outputs, along[-1], 8 if F64 in values else 4)

    @property
    def rank(self) -> int:
        return len(self.extents)

    @property
    def size(self) -> int:
        return prod(self.extents)

    @property
    def is_large(self) -> bool:
        """Whether it pays to compile a kernel for these very extents."""
        return self.size >= LARGE

    @property
    def every(self) -> Dims:
        return (1 << self.rank) - 1

    @property
    def index_bits(self) -> int:
        """A `Divisor` needs dividends below half of the range, overhanging tiles included."""
        return 32 if self.size <= 2**31 - 2**16 else 64

    # The planner asks these of every tiling that it tries.
    @functools.cached_property
    def sums(self) -> list[Array]:
        return [output for output in self.outputs if output.along != self.every]

    @functools.cached_property
    def dropped(self) -> Dims:
        """The dimensions that every sum drops."""
        return self.every & ~functools.reduce(operator.or_, (along for _, along in self.sums))

    @functools.cached_property
    def broadcasts(self) -> list[Dims]:
        """What each input that is smaller than the space varies along."""
        return [along for _, along in self.inputs if along != self.every]

    @functools.cached_property
    def read(self) -> list[int]:
        """The bits an element of each input that is as large as the space."""
        return self._full_size_bits(self.inputs)

    @functools.cached_property
    def streams(self) -> list[int]:
        """The same of inputs and outputs together."""
        return self.read + self._full_size_bits(self.outputs)

    def _full_size_bits(self, arrays: Iterable[Array]) -> list[int]:
        return [bits(array.dtype) for array in arrays if array.along == self.every]

    def inner(self, d: int) -> Dims:
        """Dimension `d` and those inside it."""
        return self.every >> d << d

    def pack_dims(self, lanes: int) -> Dims:
        """The dimensions whose coordinate can change within an aligned pack of `lanes`."""
        evenly = (d for d in range(self.rank) if prod(self.extents[d:]) % lanes == 0)
        return self.inner(max(evenly, default=0))

    def divisors(self, extents: Iterable[int]) -> tuple[int, ...]:
        """The launch arguments that make a `Divisor` of each extent."""
        words: list[int] = []
        for n in extents:
            shift = (n - 1).bit_length()
            words += n, (2**self.index_bits * (2**shift - n)) // n + 1, shift
        return tuple(words)

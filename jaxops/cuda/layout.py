"""A launch's index space with adjacent dimensions merged, and how each array lies in it."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable
from dataclasses import dataclass, field
from math import prod
from typing import NamedTuple

from jaxops.ir.domain import Axes, Dims, Shape, axes_of, dims_of
from jaxops.ir.graph import Graph
from jaxops.ir.types import DType, bits, register

SPECIALISED = 2**24  # Elements. Below this, constant extents would save only a few microseconds.
WARP = 32
THREADS = 256  # To a block, unless another number fits a large array's tiles better.


def power_of_two(at_most: float) -> int:
    return 1 << max(int(at_most).bit_length() - 1, 0)


class Array(NamedTuple):
    dtype: DType
    along: Dims  # Where it varies. It is broadcast, or reduced, along the rest.


@dataclass(frozen=True)
class Layout:
    extents: Shape
    inputs: tuple[Array, ...]
    outputs: tuple[Array, ...]
    total_bytes: int = 4  # Of the widest type in which a reduction runs, which may be no array's.
    longest_viewed: int = 0  # At most so many elements has an array that is seen through a view.
    # For each dimension, the first of the graph's that it was merged from.
    origins: Axes = field(default=(), compare=False)

    @classmethod
    def of(cls, graph: Graph, apart: Dims = 0) -> Layout:
        """Two dimensions merge if no node and no store tells them apart, nor this set."""
        sets = {dims for node in graph.nodes for dims in (node.dims, node.visited)}
        sets |= {apart, *(store.dims for store in graph.stores)}
        extents: list[int] = []
        origins: list[int] = []
        for d in axes_of(graph.every):
            if origins and all(dims >> d & 1 == dims >> origins[-1] & 1 for dims in sets):
                extents[-1] *= graph.space[d]
            else:
                extents.append(graph.space[d])
                origins.append(d)

        merged = cls(tuple(extents or [1]), (), (), origins=tuple(origins)).merged
        totals = [register(graph.nodes[n].dtype).itemsize for n in graph.reductions]
        tables = map(graph.shape_of, graph.tables)
        viewed = *tables, *(view.shape(graph.space) for view in graph.views if not view.is_table)
        return cls(
            tuple(extents or [1]),
            tuple(Array(graph.nodes[n].dtype, merged(graph.nodes[n].dims)) for n in graph.reads),
            tuple(Array(write.dtype, merged(write.dims)) for write in graph.writes),
            max([4, *totals]),
            max(map(prod, viewed), default=0),
            tuple(origins),
        )

    def merged(self, dims: Dims) -> Dims:
        """A set of the graph's dimensions, as a set of these. A single point has one dimension."""
        return (
            dims_of(k for k, d in enumerate(self.origins) if dims >> d & 1) if self.origins else 1
        )

    @property
    def rank(self) -> int:
        return len(self.extents)

    @property
    def size(self) -> int:
        return prod(self.extents)

    @property
    def is_specialised(self) -> bool:
        """Whether it pays to compile a kernel for these very extents."""
        return self.size >= SPECIALISED

    @property
    def every(self) -> Dims:
        return (1 << self.rank) - 1

    @property
    def index_bits(self) -> int:
        """A `Divisor` needs dividends below half of the range, overhanging tiles included."""
        return 32 if max(self.size, self.longest_viewed) <= 2**31 - 2**16 else 64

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
        return [bits(dtype) for dtype, along in self.inputs if along == self.every]

    @functools.cached_property
    def streams(self) -> list[int]:
        """The same of inputs and outputs together."""
        return self.read + [bits(dtype) for dtype, along in self.outputs if along == self.every]

    def inner(self, d: int) -> Dims:
        """Dimension `d` and those inside it."""
        return self.every >> d << d

    def vector_dims(self, width: int) -> Dims:
        """The dimensions whose coordinate can change within an aligned vector of this width."""
        evenly = (d for d in reversed(range(self.rank)) if prod(self.extents[d:]) % width == 0)
        return self.inner(next(evenly, 0))

    def divisors(self, extents: Iterable[int]) -> tuple[int, ...]:
        """The launch arguments that make a `Divisor` of each extent."""
        words: list[int] = []
        for n in extents:
            shift = (n - 1).bit_length()
            words += n, (2**self.index_bits * (2**shift - n)) // n + 1, shift
        return tuple(words)

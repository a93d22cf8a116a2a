"""The ways to tile a kernel with sums. lib/kernels/tiling.cuh explains layers, runs and jobs."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Iterator
from math import gcd, prod

from jaxops.cuda.layout import THREADS, WARP, Layout
from jaxops.cuda.plan import SHARED_BYTES
from jaxops.ir.domain import Dims, Shape, ceil_div, dims_of, long_dims, size_along

NARROW_STAGED_BYTES = 64  # Of one thread's part of a tile.
MOST_THREADS, MOST_VECTORS = 1024, 16
BLOCK_SIZES = 64, 128, 192, 256, 512  # What a large array's layers are cut to fit.
LAYERS = 16  # Of each block size and width. It bounds the search at high ranks.
SECTOR = 32  # The bytes that memory moves at a time.


class Tiling:
    """`stack` is the set of the one dimension along which layers are stacked, or else empty."""

    def __init__(self, layout: Layout, layer: Shape, width: int, vectors: int, stack: Dims) -> None:
        self.layout, self.layer, self.stack = layout, layer, stack
        self.width, self.vectors, self.vector_dims = width, vectors, layout.vector_dims(width)
        self.threads = (
            ceil_div(prod(layer), width * WARP) * WARP if layout.is_specialised else THREADS
        )

        self.tile = tuple(n * vectors if stack >> d & 1 else n for d, n in enumerate(layer))
        self.grid = tuple(map(ceil_div, layout.extents, self.tile))
        self.run_dims = long_dims(self.grid) & layout.dropped
        self.runs = size_along(self.grid, ~self.run_dims)
        self.shares, self.steps = 1, size_along(self.grid, self.run_dims)

    def in_jobs(self, about: int) -> Tiling:
        """The same tiles, with each run shared out so that there are about so many jobs."""
        shared, length = copy.copy(self), size_along(self.grid, self.run_dims)
        shared.steps = ceil_div(length, max(about // self.runs, 1))
        shared.shares = ceil_div(length, shared.steps)
        return shared

    @property
    def jobs(self) -> int:
        return self.runs * self.shares

    @property
    def ragged(self) -> bool:
        return self.layout.size % self.width != 0

    @property
    def cut_dims(self) -> Dims:
        if self.layout.is_specialised:
            return dims_of(d for d, n in enumerate(self.tile) if self.layout.extents[d] % n)
        # Erring on the safe side lets one kernel serve more shapes.
        return long_dims(self.tile) & long_dims(self.grid) | self.stack | self.ragged

    @property
    def sums(self) -> list[tuple[int, int]]:
        """The elements of each sum, and how many jobs feed each of them a part."""
        extents, apart = self.layout.extents, ~self.run_dims
        return [
            (size_along(extents, along), self.shares * size_along(self.grid, apart & ~along))
            for _, along in self.layout.sums
        ]

    def held(self, along: Dims) -> int:
        """How many distinct elements of an array a thread holds."""
        width = self.width if along & self.vector_dims else 1
        return width * (self.vectors if along & self.stack else 1)

    def totals(self, along: Dims) -> int:
        """How many totals of a sum a thread holds."""
        last = self.layout.inner(self.layout.rank - 1)
        folded = self.vector_dims == last and not along & last
        return (1 if folded else self.width) * (self.vectors if along & self.stack else 1)

    def shared_bytes(self, staged: bool) -> int:
        layout = self.layout
        totals = max(self.totals(along) for _, along in layout.sums) * layout.total_bytes
        copies = 2 * self.vectors * self.width * sum(layout.read) // 8
        return self.threads * (staged * copies + totals) + self.threads * totals // 32

    @property
    def can_stage(self) -> bool:
        """Whether the next tile can be copied to shared memory in the background."""
        copies = [n * self.width // 8 for n in self.layout.read]
        if self.steps == 1 or min(copies, default=0) < 4 or self.shared_bytes(True) > SHARED_BYTES:
            return False
        # Narrower copies pass through the L1 cache, which has what shared memory leaves.
        return min(copies) >= 16 or self.vectors * sum(copies) <= NARROW_STAGED_BYTES


def _sides(extent: int, room: int, multiple: int, least: int = 1) -> list[int]:
    """Sides that cut `extent` into nearly equal segments, of up to `room`, half that, and so on."""
    sides: list[int] = []
    while room >= multiple and (room >= least or not sides):
        segments = ceil_div(extent, room // multiple * multiple)
        sides.append(ceil_div(ceil_div(extent, segments), multiple) * multiple)
        room //= 2
    return list(dict.fromkeys(sides))


def _layers(extents: Shape, room: int, width: int, least: int = 1) -> Iterator[Shape]:
    """Boxes of up to `room` points, whose vectors of `width` are consecutive and aligned in memory.

    Where rows are cut, the segments have about `least` points or more.
    """
    *outer, extent = extents
    if not outer:
        yield from ((side,) for side in _sides(extent, room, width)[:1])
        return
    # A vector that does not fit the rows evenly spills into the next row, so it needs whole rows.
    whole = [extent] if extent <= room else []
    for side in whole if extent % width else _sides(extent, room, width, least):
        rest = room // side, width // gcd(width, side), ceil_div(least, side)
        yield from ((*box, side) for box in _layers(tuple(outer), *rest))


def _layers_of_width(layout: Layout, width: int) -> list[Shape]:
    widest = max(layout.streams, default=32)
    least = 2 * SECTOR * 8 // max(widest, 8)

    def of_size(threads: int) -> Iterator[Shape]:
        return itertools.islice(_layers(layout.extents, threads * width, width, least), LAYERS)

    if not layout.is_specialised:
        return list(of_size(THREADS))
    layers = [layer for threads in BLOCK_SIZES for layer in of_size(threads)]
    return list(dict.fromkeys(layers or of_size(MOST_THREADS)))


def _stacks(layout: Layout, layer: Shape, most_vectors: int) -> Iterator[tuple[int, Dims]]:
    yield 1, 0
    for d, layers in enumerate(map(ceil_div, layout.extents, layer)):
        heights = _sides(layers, min(most_vectors, MOST_VECTORS), 1)[:3]
        yield from ((vectors, 1 << d) for vectors in heights if vectors > 1)


def tilings(layout: Layout, widest: int, most: int) -> Iterator[Tiling]:
    """Those with vectors of up to `widest` elements, and up to `most` elements to a thread."""
    every = (
        Tiling(layout, layer, width, vectors, stack)
        for width in (widest >> k for k in range(widest.bit_length()))
        if width <= layout.size
        for layer in _layers_of_width(layout, width)
        for vectors, stack in _stacks(layout, layer, most // width)
    )
    return (tiling for tiling in every if tiling.shared_bytes(False) <= SHARED_BYTES)

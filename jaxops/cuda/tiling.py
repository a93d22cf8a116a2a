"""Chooses the tile of a kernel with sums. lib/kernels/reduce.cuh explains tiles, runs and jobs."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Iterator
from math import gcd, prod

from jaxops.cuda.layout import THREADS, Dims, Layout, ceil_div, dims_of, size_along

# The estimate of a tiling's time is in bytes of memory traffic: an H200 moves 4 MB a microsecond.
# The weights only rank tilings, and were set on that GPU.
RESIDENT_BLOCKS = 528  # Four on each multiprocessor.
JOBS = 4 * RESIDENT_BLOCKS  # Enough that the last ones leave few multiprocessors idle.
BLOCKS = 8 * RESIDENT_BLOCKS
SLOT_COST = 1.5  # To pass a slot through shared memory at the end of a job.
ELEMENT_COST = 4  # To write a job's part of one element of a sum.
PART_COST = 8  # To store that part, and load it in the second stage.
SECOND_STAGE_COST = 8e6
SEAM_COST = 24  # For each stretch of consecutive bytes that a tile touches.
ACCESS_PENALTY = {16: 1.0, 8: 1.03, 4: 1.15, 2: 1.5, 1: 2.0}  # By the bytes of one access.
CANDIDATES = 400  # Bounds the search at high ranks.


class Tiling:
    def __init__(self, layout: Layout, tile: tuple[int, ...], lanes: int, slots: int) -> None:
        self.layout, self.tile, self.lanes, self.packs = layout, tile, lanes, slots // lanes
        self.grid = tuple(map(ceil_div, layout.extents, tile))

        kept = functools.reduce(operator.or_, (total.along for total in layout.sums))
        self.run_dims = dims_of(d for d, n in enumerate(self.grid) if n > 1) & ~kept
        self.runs = size_along(self.grid, ~self.run_dims)
        self.length = size_along(self.grid, self.run_dims)
        wanted = JOBS // self.runs if self.runs < 2 * RESIDENT_BLOCKS else 1
        self.shares = ceil_div(self.length, ceil_div(self.length, wanted))
        self.jobs = self.runs * self.shares
        self.blocks = ceil_div(self.jobs, ceil_div(self.jobs, BLOCKS))

        evenly = [d for d in range(layout.rank) if prod(layout.extents[d:]) % lanes == 0]
        self.pack_dims = layout.inner(max(evenly, default=0))
        self.ragged = not evenly

    def parts(self, along: Dims) -> int:
        return self.shares * size_along(self.grid, ~self.run_dims & ~along)

    def estimate(self) -> float:
        layout, capacity = self.layout, THREADS * self.packs * self.lanes
        streams = layout.streams([*layout.inputs, *layout.outputs])
        width = max(min((n for n in streams if n >= 8), default=32) // 8, 1)
        split = max((d for d, n in enumerate(self.grid) if n > 1), default=0)
        stretch = prod(self.tile[split:]) * width
        aligned = stretch % 32 == 0 and prod(layout.extents[split:]) * width % 32 == 0

        traffic = layout.size * max(sum(streams) / 8, 2)
        traffic *= ACCESS_PENALTY[min(self.lanes * width, 16)]
        traffic *= 1 + SEAM_COST * (1 if aligned else 3) / stretch
        traffic *= (prod(self.grid) * capacity / layout.size) ** 0.7  # Idle slots.
        traffic *= max(RESIDENT_BLOCKS / self.jobs, 1) ** 0.7  # Idle multiprocessors.

        sums, two_stages = 0.0, False
        for total in layout.sums:
            elements, parts = size_along(self.tile, total.along), self.parts(total.along)
            sums += self.jobs * (SLOT_COST * capacity + ELEMENT_COST * elements)
            if parts > 1:
                sums += PART_COST * parts * size_along(layout.extents, total.along)
                two_stages = True
        return traffic + sums + SECOND_STAGE_COST * two_stages


def _sides(extent: int, room: int, multiple: int) -> list[int]:
    """Sides that cut `extent` into nearly equal pieces, of up to `room`, half that, and so on."""
    sides = []
    while room >= multiple:
        pieces = ceil_div(extent, room // multiple * multiple)
        sides.append(ceil_div(ceil_div(extent, pieces), multiple) * multiple)
        room //= 2
    return list(dict.fromkeys(sides))


def _tiles(extents: tuple[int, ...], room: int, lanes: int) -> Iterator[tuple[int, ...]]:
    """Tiles of up to `room` slots, whose packs of `lanes` are consecutive and aligned in memory."""
    *outer, extent = extents
    if not outer:
        yield from ((side,) for side in _sides(extent, room, lanes)[:1])
        return
    # A pack that does not fit the rows evenly spills into the next row, so it needs whole rows.
    spills = extent % lanes != 0
    for side in ([extent] if extent <= room else []) if spills else _sides(extent, room, lanes):
        for rest in _tiles(tuple(outer), room // side, lanes // gcd(lanes, side)):
            yield (*rest, side)


def choose(layout: Layout, widest: int, slots: int) -> Tiling:
    """The best tiling with `slots` to a thread, in packs of up to `widest` lanes."""
    candidates = (
        Tiling(layout, tile, lanes, slots)
        for lanes in (widest >> k for k in range(widest.bit_length()))
        for tile in itertools.islice(_tiles(layout.extents, THREADS * slots, lanes), CANDIDATES)
    )
    return min(candidates, key=Tiling.estimate)

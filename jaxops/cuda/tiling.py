"""Chooses the tile of a kernel with sums. lib/kernels/tiling.cuh explains tiles, runs and jobs."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Iterator
from math import gcd, prod

from jaxops.cuda.dtypes import bits
from jaxops.cuda.layout import OCCUPANCY, THREADS, Dims, Layout, ceil_div, long_dims, size_along

# The estimate of a tiling's time is in bytes of memory traffic. It only ranks tilings, and its
# weights were set on an H200, which has 132 multiprocessors and moves 4 MB a microsecond.
WAVE = 132 * OCCUPANCY  # The blocks that run at once.
MOST_BLOCKS = 8 * WAVE
STRAGGLING = 0.06  # The share of a job by which the slowest blocks finish later than the rest.
CONCLUSION = 500  # Of a job, as far as other blocks do not hide it.
INSTRUCTION = 0.147  # One thread's.
PART = 8  # To store a part of one element of a sum, and load it in the second stage.
PART_LATENCY = 300  # For a second stage that has too few elements to fill the GPU.
SECOND_STAGE = 8e6
SEAM = 24  # For each stretch of consecutive bytes that a tile touches.
NARROW_ACCESS = {16: 1.0, 8: 1.03, 4: 1.15, 2: 1.5, 1: 2.0}  # By the bytes of one access.
BYTES_IN_FLIGHT = 64  # What a thread should be loading, to hide the latency of memory.
REGISTERS = 40  # What a thread can hold besides the program's own values.
SHARED_BYTES = 48 * 1024  # The most that a kernel may declare.
STAGED_COST = 12  # A shorter program has too little arithmetic to hide a load behind.
LONG_PROGRAM = 20  # From this cost on, it has work to do on each value of a small input.

CANDIDATES = 100  # Of each width and height. It bounds the search at high ranks.


class Tiling:
    """`stack` is the dimension along which a thread's packs are stacked, as a set, if they are."""

    def __init__(
        self, layout: Layout, tile: tuple[int, ...], lanes: int, packs: int, stack: Dims = 0
    ) -> None:
        self.layout, self.tile, self.lanes, self.packs, self.stack = (
            layout,
            tile,
            lanes,
            packs,
            stack,
        )
        self.grid = tuple(map(ceil_div, layout.extents, tile))
        self.layer = prod(tile) // packs if stack else THREADS * lanes
        self.shared_dims = layout.every & ~stack if stack else 0

        self.run_dims = long_dims(self.grid) & _dropped(layout)
        self.runs = size_along(self.grid, ~self.run_dims)
        length = size_along(self.grid, self.run_dims)
        self.steps = ceil_div(length, self._best_shares(length))
        self.shares = ceil_div(length, self.steps)
        self.jobs = self.runs * self.shares
        self.blocks = min(self.jobs, MOST_BLOCKS)

        self.pack_dims = layout.pack_dims(lanes)
        self.ragged = layout.size % lanes != 0

    def _best_shares(self, length: int) -> int:
        """Many short jobs leave less of the GPU idle at the end, but write more parts."""
        layout = self.layout
        tile_bytes = (
            prod(self.tile) * max(sum(layout.streams([*layout.inputs, *layout.outputs])), 16) / 8
        )
        elements = [size_along(self.tile, along) for _, along in layout.sums]
        conclusion = CONCLUSION + PART * sum(elements) + PART_LATENCY * min(max(elements), 8)

        def time(shares: int) -> float:
            waves = ceil_div(self.runs * shares, WAVE)
            return (waves + STRAGGLING) * ceil_div(length, shares) * tile_bytes + waves * conclusion

        return min((min(max(n * WAVE // self.runs, 1), length) for n in (1, 2, 4, 8)), key=time)

    def parts(self, along: Dims) -> int:
        return self.shares * size_along(self.grid, ~self.run_dims & ~along)

    def is_staged(self, cost: int) -> bool:
        """Whether a long program's loads can overlap its arithmetic, by way of shared memory."""
        layout = self.layout
        copies = [n * self.lanes // 8 for n in layout.streams(layout.inputs)]
        wide = any(bits(dtype) == 64 for dtype, _ in (*layout.inputs, *layout.outputs))
        totals = (8.25 if wide else 4.25) * self.lanes * (1 if self.stack else self.packs)
        fits = THREADS * (2 * self.packs * sum(copies) + totals) <= SHARED_BYTES
        return cost >= STAGED_COST and self.steps > 1 and min(copies, default=0) >= 4 and fits

    def estimate(self, cost: int) -> float:
        """`cost` is the program's."""
        layout = self.layout
        jobs = ceil_div(self.jobs, WAVE) * WAVE  # Those missing from the last wave take as long.
        idle = jobs * self.steps * THREADS * self.packs * self.lanes / layout.size
        arithmetic = jobs * THREADS * INSTRUCTION * self._instructions(cost)
        overlap = 3.5 if self.is_staged(cost) else 3  # How nearly the longer hides the shorter.
        first_stage = ((self._traffic(cost) * idle**0.5) ** overlap + arithmetic**overlap) ** (
            1 / overlap
        )

        parts = [(self.parts(along), size_along(layout.extents, along)) for _, along in layout.sums]
        stored = sum(count * size for count, size in parts if count > 1)
        crowding = max(self._registers(cost) / REGISTERS, 1)
        return first_stage * crowding + PART * stored + SECOND_STAGE * bool(stored)

    def _traffic(self, cost: int) -> float:
        layout = self.layout
        streams = layout.streams([*layout.inputs, *layout.outputs])
        width = min((n for n in streams if n >= 8), default=32) // 8
        split = max((d for d, n in enumerate(self.grid) if n > 1), default=0)
        stretch = prod(self.tile[split:]) * width
        aligned = stretch % 32 == 0 and prod(layout.extents[split:]) * width % 32 == 0
        in_flight = sum(layout.streams(layout.inputs)) / 8 * self.packs * self.lanes
        in_flight *= 1 + self.is_staged(cost)

        traffic = layout.size * sum(streams) / 8 * NARROW_ACCESS[min(self.lanes * width, 16)]
        traffic *= 1 + SEAM * (1 if aligned else 3) / stretch
        return traffic * max(BYTES_IN_FLIGHT / (in_flight or 1), 1) ** 0.3

    def _held(self, along: Dims) -> int:
        """How many distinct elements of an array a thread holds."""
        lanes = self.lanes if along & self.pack_dims else 1
        return lanes * (self.packs if along & ~self.shared_dims else 1)

    def _totals(self, along: Dims) -> int:
        """How many totals of a sum a thread holds."""
        last = self.layout.inner(self.layout.rank - 1)
        folded = self.pack_dims == last and not along & last
        return (1 if folded else self.lanes) * (1 if self.stack else self.packs)

    def _registers(self, cost: int) -> float:
        layout, total = self.layout, 0.0
        for dtype, along in layout.inputs:
            if along == layout.every:
                total += (1 if self.is_staged(cost) else self.packs) * max(
                    self.lanes * bits(dtype) / 32, 1
                )
            else:  # With its offset, and what a long program works out from it ahead of the run.
                total += self._held(along) * (4 if cost >= LONG_PROGRAM else 2)
        return total + sum(self._totals(along) for _, along in layout.sums) + self.packs

    def _instructions(self, cost: int) -> float:
        """Those of one thread in one job."""
        layout, slots = self.layout, self.packs * self.lanes
        streams = len(layout.streams([*layout.inputs, *layout.outputs]))
        small = [along for _, along in layout.inputs if along != layout.every]
        changing = sum(self._held(along) for along in small if along & self.run_dims)
        step: float = 30 + slots * (cost + streams) + 4 * (self.packs * streams + changing)

        if cost >= LONG_PROGRAM:
            step += 10 * sum(map(self._held, small))

        overhung = [
            n for n, t, e in zip(self.grid, self.tile, layout.extents, strict=True) if e % t
        ]
        refits = min(2 * (1 - prod(1 - 1 / n for n in overhung)), 1)
        step += refits * 8 * layout.rank * (self.packs + sum(map(self._held, small)))

        job: float = 40 + 10 * sum(map(self._held, small))
        for _, along in layout.sums:
            job += 80 + 10 * self._totals(along) + 35 * size_along(self.tile, along) / THREADS
        return self.steps * step + job


def _dropped(layout: Layout) -> Dims:
    """The dimensions that every sum drops."""
    return layout.every & ~functools.reduce(operator.or_, (along for _, along in layout.sums))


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


def _candidates(layout: Layout, lanes: int, most_packs: int) -> Iterator[Tiling]:
    def tiles(extents: tuple[int, ...], packs: int) -> Iterator[tuple[int, ...]]:
        return itertools.islice(_tiles(extents, THREADS * lanes * packs, lanes), CANDIDATES)

    heights = [most_packs >> k for k in range(min(most_packs.bit_length(), 3))]
    for packs in heights:
        if packs * lanes <= 16:  # Every slot passes through shared memory.
            yield from (Tiling(layout, tile, lanes, packs) for tile in tiles(layout.extents, packs))

    for d, extent in enumerate(layout.extents):
        if not _dropped(layout) >> d & 1 or (d and prod(layout.extents[d:]) % lanes):
            continue
        for side, *inner in tiles(layout.extents[d:], 1):
            for packs in {_sides(ceil_div(extent, side), height, 1)[0] for height in heights}:
                tile = (*[1] * d, side * packs, *inner)
                if packs > 1 and tile[d] <= extent:
                    yield Tiling(layout, tile, lanes, packs, stack=1 << d)


def choose(layout: Layout, cost: int, widest: int, most: int) -> Tiling:
    """The best tiling with packs of up to `widest` lanes, and up to `most` slots to a thread."""
    candidates = (
        tiling
        for lanes in (widest >> k for k in range(widest.bit_length()))
        if lanes <= layout.size
        for tiling in _candidates(layout, lanes, min(most // lanes, 16))
    )
    return min(candidates, key=lambda tiling: tiling.estimate(cost))

"""Launch plans: which template serves a layout, and with what arguments.

A plan depends on shapes and types alone, never on the device, so a sum adds in the same order on
every GPU.
"""

import functools
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

from jaxops.cuda import tiling
from jaxops.cuda.dtypes import bits
from jaxops.cuda.layout import OCCUPANCY, THREADS, Dims, Layout, ceil_div, long_dims, size_along

FINISH_THREADS, FINISH_BATCH = 512, 8  # As in lib/kernels/finish.cuh.
VECTOR_BITS = 128

FULL_GPU_THREADS = 2**18  # About what an H200 runs at once.
# From these costs on, a program's values for more than four lanes crowd the registers.
WIDE_MAP_COST, WIDE_REDUCE_COST = 15, 30
LIGHT_COST_A_BIT = 0.25  # Below this many instructions for each bit moved, memory sets the pace.
# These cap a thread's elements, for the sake of registers and compile time.
MOST_ELEMENTS, MOST_BITS_IN_FLIGHT, UNROLLED_COST, LIVE_VALUES = 32, 512, 1200, 256


@dataclass(frozen=True)
class Variant:
    """What is fixed when a template is compiled. The headers in lib/kernels describe each field."""

    template: str
    lanes: int
    packs: int
    pack_dims: Dims
    shared_dims: Dims
    near_dims: Dims = 0
    tile_dims: Dims = 0
    grid_dims: Dims = 0
    run_dims: Dims = 0
    ragged: bool = False
    stacked: bool = False
    staged: bool = False
    occupancy: int = 0  # The blocks that must fit a multiprocessor. 0 leaves it to the compiler.


class Stage(NamedTuple):
    blocks: int
    threads: int


@dataclass(frozen=True)
class Plan:
    variant: Variant
    stages: tuple[Stage, ...]
    geometry: tuple[int, ...]  # The words of the template's `Geometry`.
    scratch: tuple[int, ...] = ()  # The elements that each sum needs for its parts.


@functools.lru_cache(maxsize=4096)
def plan(layout: Layout, cost: int) -> Plan:
    """`cost` is the program's."""
    return _plan_reduce(layout, cost) if layout.sums else _plan_map(layout, cost)


def _power_of_two(at_most: float) -> int:
    return 1 << max(int(at_most).bit_length() - 1, 0)


def _limits(layout: Layout, cost: int, wide_cost: int) -> tuple[int, int]:
    """The lanes of the widest useful pack, and the most elements that a thread should hold."""
    arrays = [*layout.inputs, *layout.outputs]
    widest = max(layout.streams(arrays) or [bits(array.dtype) for array in arrays])
    varying = sum(array.along != 0 for array in arrays)
    most = _power_of_two(
        min(MOST_ELEMENTS, UNROLLED_COST / (cost + 1), LIVE_VALUES / (varying + 1))
    )
    lanes = min(VECTOR_BITS // widest, most, 4 if cost >= wide_cost else most)
    # A small array is better served by more threads.
    return lanes, max(lanes, min(most, _power_of_two(layout.size / FULL_GPU_THREADS)))


def _map_elements(layout: Layout, cost: int, lanes: int, most: int) -> int:
    """A kernel that waits on memory does best with one pack to a thread. One that waits on
    arithmetic does best with many, over which a thread's fixed work is spread."""
    moved = sum(layout.streams([*layout.inputs, *layout.outputs]))
    read = sum(layout.streams(layout.inputs))
    if cost < moved * LIGHT_COST_A_BIT and read * lanes >= VECTOR_BITS:
        return lanes
    return min(most, 8 * lanes, _power_of_two(MOST_BITS_IN_FLIGHT / max(read, 1)))


def _plan_map(layout: Layout, cost: int) -> Plan:
    lanes, most = _limits(layout, cost, WIDE_MAP_COST)
    packs = max(_map_elements(layout, cost, lanes, most) // lanes, 1)
    lanes = max(lanes, *(8 // bits(output.dtype) for output in layout.outputs))  # Whole bytes.
    whole_packs, left_over = divmod(layout.size, lanes)

    inner_sizes = [prod(layout.extents[d:]) for d in range(layout.rank)]
    holds_pack = max((d for d, n in enumerate(inner_sizes) if n >= lanes), default=0)
    stride = THREADS * lanes if packs > 1 else 1  # From one of a thread's packs to the next.
    repeats = min((d for d, n in enumerate(inner_sizes) if stride % n == 0), default=layout.rank)
    return Plan(
        Variant(
            "Map",
            lanes,
            packs,
            layout.pack_dims(lanes),
            layout.inner(repeats),
            near_dims=layout.inner(holds_pack),
        ),
        (Stage(ceil_div(whole_packs, THREADS * packs) + bool(left_over), THREADS),),
        layout.divisors([*layout.extents, inner_sizes[holds_pack]]),
    )


def _plan_reduce(layout: Layout, cost: int) -> Plan:
    best = tiling.choose(layout, cost, *_limits(layout, cost, WIDE_REDUCE_COST))

    scratch, finish_blocks = [], 0
    for total in layout.sums:
        size, parts = size_along(layout.extents, total.along), best.parts(total.along)
        scratch.append(size * parts if parts > 1 else 0)
        if parts > 1:
            columns = min(max(FINISH_BATCH * FINISH_THREADS // parts, 8), FINISH_THREADS)
            finish_blocks = max(finish_blocks, min(ceil_div(size, _power_of_two(columns)), 2048))

    variant = Variant(
        "Reduce",
        best.lanes,
        best.packs,
        best.pack_dims,
        best.shared_dims,
        tile_dims=long_dims(best.tile),
        grid_dims=long_dims(best.grid),
        run_dims=best.run_dims,
        ragged=best.ragged,
        stacked=bool(best.stack),
        staged=best.is_staged(cost),
        occupancy=OCCUPANCY if len(layout.inputs) + len(layout.outputs) <= 16 else 0,
    )
    return Plan(
        variant,
        (Stage(best.blocks, THREADS), Stage(finish_blocks * len(scratch), FINISH_THREADS)),
        (
            *layout.divisors([*layout.extents, *best.tile, *best.grid, best.runs]),
            best.layer,
            best.shares,
        ),
        tuple(scratch),
    )

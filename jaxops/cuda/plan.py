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
from jaxops.cuda.layout import THREADS, Dims, Layout, ceil_div, size_along

FINISH_THREADS = 512  # kFinishThreads in lib/kernels/finish.cuh.
VECTOR_BITS = 128

FULL_GPU_THREADS = 2**18  # About what an H200 runs at once.
BITS_IN_FLIGHT = 256  # What a thread should be loading, to hide the latency of memory.
HEAVY_COST = (
    20  # From here on arithmetic sets the pace, so index work is spread over more elements.
)
# These cap a thread's elements, for the sake of registers and compile time.
MOST_ELEMENTS, UNROLLED_COST, LIVE_VALUES = 16, 1600, 128


@dataclass(frozen=True)
class Variant:
    """What is fixed when a template is compiled. The headers in lib/kernels describe each field."""

    template: str
    lanes: int
    packs: int
    pack_dims: Dims
    near_dims: Dims = 0
    run_dims: Dims = 0
    ragged: bool = False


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


def _share(layout: Layout, cost: int) -> tuple[int, int]:
    """The lanes of the widest useful pack, and the elements that a thread holds at a time."""
    arrays = [*layout.inputs, *layout.outputs]
    widest = max(layout.streams(arrays) or [bits(array.dtype) for array in arrays])
    varying = sum(array.along != 0 for array in arrays)
    most = _power_of_two(
        min(MOST_ELEMENTS, UNROLLED_COST / (cost + 1), LIVE_VALUES / (varying + 1))
    )
    lanes = min(VECTOR_BITS // widest, most)

    read = sum(layout.streams(layout.inputs))
    wanted = most if cost >= HEAVY_COST or not read else 1.5 * BITS_IN_FLIGHT / read
    # A small array is better served by more threads.
    wanted = min(wanted, most, layout.size / FULL_GPU_THREADS)
    return lanes, max(lanes, _power_of_two(wanted))


def _plan_map(layout: Layout, cost: int) -> Plan:
    lanes, elements = _share(layout, cost)
    lanes = max(lanes, *(8 // bits(output.dtype) for output in layout.outputs))  # Whole bytes.
    packs = max(elements // lanes, 1)
    whole_packs, left_over = divmod(layout.size, lanes)

    inner_sizes = [prod(layout.extents[d:]) for d in range(layout.rank)]
    holds_pack = max((d for d, n in enumerate(inner_sizes) if n >= lanes), default=0)
    splits_evenly = max((d for d, n in enumerate(inner_sizes) if n % lanes == 0), default=0)
    return Plan(
        Variant("Map", lanes, packs, layout.inner(splits_evenly), layout.inner(holds_pack)),
        (Stage(ceil_div(whole_packs, THREADS * packs) + bool(left_over), THREADS),),
        layout.divisors([*layout.extents, inner_sizes[holds_pack]]),
    )


def _plan_reduce(layout: Layout, cost: int) -> Plan:
    best = tiling.choose(layout, *_share(layout, cost))

    scratch, finish_blocks = [], 0
    for total in layout.sums:
        size, parts = size_along(layout.extents, total.along), best.parts(total.along)
        scratch.append(size * parts if parts > 1 else 0)
        if parts > 1:
            columns = min(max(4 * FINISH_THREADS // parts, 8), FINISH_THREADS)
            finish_blocks = max(finish_blocks, min(ceil_div(size, _power_of_two(columns)), 2048))

    variant = Variant(
        "Reduce", best.lanes, best.packs, best.pack_dims, run_dims=best.run_dims, ragged=best.ragged
    )
    return Plan(
        variant,
        (Stage(best.blocks, THREADS), Stage(finish_blocks * len(scratch), FINISH_THREADS)),
        (*layout.divisors([*layout.extents, *best.tile, *best.grid, best.runs]), best.shares),
        tuple(scratch),
    )

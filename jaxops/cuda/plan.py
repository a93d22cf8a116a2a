"""Launch plans: which template serves a layout, and with what arguments.

A plan depends on shapes and types alone, never on the device, so a sum adds in the same order on
every GPU.
"""

import functools
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

from jaxops.cuda import estimate
from jaxops.cuda.dtypes import bits
from jaxops.cuda.layout import THREADS, Dims, Layout, ceil_div, long_dims
from jaxops.cuda.tiling import Tiling

FINISH_THREADS, FINISH_BATCH, FEW_BLOCKS = 512, 8, 64  # As in lib/kernels/finish.cuh.
VECTOR_BITS = 128

FULL_GPU_THREADS = 2**18  # About what an H200 runs at once.
LIGHT_COST_A_BIT = 0.25  # Below this many instructions for each bit moved, memory sets the pace.
GATHER_COST = 8  # To find an input's element for each lane.
# These cap a thread's elements, for the sake of registers and compile time.
MOST_ELEMENTS, MOST_BITS_IN_FLIGHT, UNROLLED_COST, LIVE_VALUES = 32, 512, 1500, 256


@dataclass(frozen=True)
class Variant:
    """What is fixed when a template is compiled. The headers in lib/kernels describe each field."""

    template: str
    fixed: bool
    threads: int
    lanes: int
    packs: int
    pack_dims: Dims
    near_dims: Dims = 0
    shared_dims: Dims = 0
    layer_dims: Dims = 0
    stack_dims: Dims = 0
    grid_dims: Dims = 0
    run_dims: Dims = 0
    cut_dims: Dims = 0
    ragged: bool = False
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
    if layout.sums:
        return _plan_reduce(estimate.choose(layout, cost, *_limits(layout, cost)), cost)
    return _plan_map(layout, cost)


def _power_of_two(at_most: float) -> int:
    return 1 << max(int(at_most).bit_length() - 1, 0)


def _limits(layout: Layout, cost: int) -> tuple[int, int]:
    """The lanes of the widest useful pack, and the most elements that a thread should hold."""
    arrays = [*layout.inputs, *layout.outputs]
    widest = max(layout.streams or [bits(array.dtype) for array in arrays])
    varying = sum(array.along != 0 for array in arrays)
    most = _power_of_two(
        min(MOST_ELEMENTS, UNROLLED_COST / (cost + 1), LIVE_VALUES / (varying + 1))
    )
    lanes = min(VECTOR_BITS // widest, most)
    # A small array is better served by more threads.
    return lanes, max(lanes, min(most, _power_of_two(layout.size / FULL_GPU_THREADS)))


def _is_light(layout: Layout, cost: int) -> bool:
    return cost < sum(layout.streams) * LIGHT_COST_A_BIT


def _map_shape(layout: Layout, cost: int) -> tuple[int, int, int]:
    """The threads of a block, the lanes of a pack, and the elements that a thread should hold.

    A kernel that waits on memory does best with one pack to a thread. One that waits on arithmetic
    does best with more, over which a thread's fixed work is spread, and with smaller blocks.
    """
    lanes, most = _limits(layout, cost)
    read = layout.read
    if _is_light(layout, cost):
        return THREADS, lanes, lanes if read else min(4 * lanes, most)

    by_lane = [along for along in layout.broadcasts if along & layout.pack_dims(lanes)]
    if len(by_lane) > 1 and read:  # Their values for more would crowd the registers.
        elements = lanes
    elif any(along & ~_shared_dims(layout, THREADS * 4) for along in by_lane):
        # Such an input is found afresh for each pack, at much the same cost for a wider one.
        lanes = max(lanes, min(8, most)) if 16 in read else lanes
        elements = 2 * lanes
    elif by_lane:  # The work on its values serves all packs, as long as registers can keep it.
        return THREADS, min(lanes, 4), most
    elif not read:
        elements = 8 * lanes
    else:
        elements = 16 if lanes >= 8 else min(16, _power_of_two(MOST_BITS_IN_FLIGHT / sum(read)))
    return THREADS // 2, lanes, min(elements, most)


def _shared_dims(layout: Layout, stride: int) -> Dims:
    """The innermost dimensions, whose coordinates are the same `stride` elements on."""
    repeating = (d for d in range(layout.rank) if stride % prod(layout.extents[d:]) == 0)
    return layout.inner(min(repeating, default=layout.rank))


def _plan_map(layout: Layout, cost: int) -> Plan:
    threads, lanes, elements = _map_shape(layout, cost)
    packs = max(elements // lanes, 1)
    lanes = max(lanes, *(8 // bits(output.dtype) for output in layout.outputs))  # Whole bytes.
    whole_packs, left_over = divmod(layout.size, lanes)

    pack_dims = layout.pack_dims(lanes)
    gathers = sum(along & pack_dims not in (0, pack_dims) for _, along in layout.inputs)
    busy = layout.rank > 1 and not _is_light(layout, cost + GATHER_COST * gathers)
    inner_sizes = [prod(layout.extents[d:]) for d in range(layout.rank)]
    holds_pack = max((d for d, n in enumerate(inner_sizes) if n >= lanes), default=0)
    return Plan(
        Variant(
            "Map",
            layout.is_large and busy,
            threads,
            lanes,
            packs,
            pack_dims,
            shared_dims=_shared_dims(layout, threads * lanes) if packs > 1 else 0,
            near_dims=layout.inner(holds_pack),
        ),
        (Stage(ceil_div(whole_packs, threads * packs) + bool(left_over), threads),),
        layout.divisors([*layout.extents, inner_sizes[holds_pack]]),
    )


def _finish_blocks(size: int, parts: int) -> int:
    """For one sum. The kernel chooses its columns in the same way."""
    fewest = min(_power_of_two(2 * size / FEW_BLOCKS), 8)
    columns = min(max(_power_of_two(FINISH_BATCH * FINISH_THREADS / parts), fewest), FINISH_THREADS)
    return min(ceil_div(size, columns), 2048)


def _plan_reduce(best: Tiling, cost: int) -> Plan:
    layout, sums = best.layout, best.sums
    stages = [Stage(best.jobs, best.threads)]
    if finish := [_finish_blocks(size, parts) for size, parts in sums if parts > 1]:
        stages.append(Stage(max(finish) * len(sums), FINISH_THREADS))

    # Left to itself, the compiler gives a long program so many registers that few blocks fit.
    bounded = cost >= estimate.STAGED_COST and len(layout.inputs) + len(layout.outputs) <= 16
    variant = Variant(
        "Reduce",
        layout.is_large,
        best.threads,
        best.lanes,
        best.packs,
        best.pack_dims,
        layer_dims=long_dims(best.layer),
        stack_dims=best.stack,
        grid_dims=long_dims(best.grid),
        run_dims=best.run_dims,
        cut_dims=best.cut_dims,
        ragged=best.ragged,
        staged=estimate.is_staged(best, cost),
        occupancy=estimate.RESIDENT_THREADS // best.threads if bounded else 0,
    )
    extents = *layout.extents, *best.layer, *best.tile, *best.grid, best.runs
    return Plan(
        variant,
        tuple(stages),
        (*layout.divisors(extents), best.shares),
        tuple(size * parts if parts > 1 else 0 for size, parts in sums),
    )

"""Plans for lib/kernels/map.cuh, which serves graphs with no reduction."""

from math import prod

from jaxops.cuda.device import Device
from jaxops.cuda.layout import THREADS, Layout, power_of_two
from jaxops.cuda.plan import MOST_BITS_IN_FLIGHT, Plan, Stage, limits
from jaxops.ir.domain import Dims, ceil_div
from jaxops.ir.types import bits

LIGHT_COST_A_BIT = 0.25  # Below this many instructions for each bit moved, memory sets the pace.
GATHER_COST = 8  # To find an input's element for each lane.


def _is_light(layout: Layout, cost: int) -> bool:
    return cost < sum(layout.streams) * LIGHT_COST_A_BIT


def _map_shape(layout: Layout, cost: int, device: Device) -> tuple[int, int, int]:
    """The threads of a block, the lanes of a pack, and the elements that a thread should hold.

    A kernel that waits on memory does best with one pack to a thread. One that waits on arithmetic
    does best with more, over which a thread's fixed work is spread, and with smaller blocks.
    """
    lanes, most = limits(layout, cost, device)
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
        elements = 16 if lanes >= 8 else min(16, power_of_two(MOST_BITS_IN_FLIGHT / sum(read)))
    return THREADS // 2, lanes, min(elements, most)


def _shared_dims(layout: Layout, stride: int) -> Dims:
    """The innermost dimensions, whose coordinates are the same `stride` elements on."""
    repeating = (d for d in range(layout.rank) if stride % prod(layout.extents[d:]) == 0)
    return layout.inner(min(repeating, default=layout.rank))


def plan_map(layout: Layout, cost: int, device: Device) -> Plan:
    threads, lanes, elements = _map_shape(layout, cost, device)
    packs = max(elements // lanes, 1)
    lanes = max(lanes, *(8 // bits(output.dtype) for output in layout.outputs))  # Whole bytes.
    whole_packs, left_over = divmod(layout.size, lanes)

    pack_dims = layout.pack_dims(lanes)
    gathers = sum(along & pack_dims not in (0, pack_dims) for _, along in layout.inputs)
    busy = layout.rank > 1 and not _is_light(layout, cost + GATHER_COST * gathers)
    inner_sizes = [prod(layout.extents[d:]) for d in range(layout.rank)]
    holds_pack = max((d for d, n in enumerate(inner_sizes) if n >= lanes), default=0)
    spec = {
        "fixed": layout.is_large and busy,
        "threads": threads,
        "lanes": lanes,
        "packs": packs,
        "pack_dims": pack_dims,
        "shared_dims": _shared_dims(layout, threads * lanes) if packs > 1 else 0,
        "near_dims": layout.inner(holds_pack),
    }
    stage = Stage(ceil_div(whole_packs, threads * packs) + bool(left_over), threads)
    return Plan("Map", spec, (stage,), layout.divisors([*layout.extents, inner_sizes[holds_pack]]))

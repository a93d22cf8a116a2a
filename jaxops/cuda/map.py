"""The planner for lib/kernels/map.cuh, which serves graphs with no reduction."""

from math import prod

from jaxops.cuda.device import Device
from jaxops.cuda.layout import THREADS, Layout, power_of_two
from jaxops.cuda.plan import MOST_BITS_IN_FLIGHT, Grid, Plan, limits
from jaxops.ir.domain import Dims, ceil_div
from jaxops.ir.types import bits

LIGHT_COST_A_BIT = 0.25  # Below this many instructions for each bit moved, memory sets the pace.
GATHER_COST = 8  # To find an input's value for each element of a vector.


def _is_light(layout: Layout, cost: int) -> bool:
    return cost < sum(layout.streams) * LIGHT_COST_A_BIT


def _map_shape(layout: Layout, cost: int, device: Device) -> tuple[int, int, int]:
    """The threads of a block, the width of a vector, and the elements that a thread should hold.

    A kernel that waits on memory does best with one vector to a thread. One that waits on
    arithmetic does best with more, which share a thread's fixed work, and with smaller blocks.
    """
    width, most = limits(layout, cost, device)
    read = layout.read
    if _is_light(layout, cost):
        return THREADS, width, width if read else min(4 * width, most)

    by_element = [along for along in layout.broadcasts if along & layout.vector_dims(width)]
    if len(by_element) > 1 and read:  # Their values for more would crowd the registers.
        elements = width
    elif any(along & ~_shared_dims(layout, THREADS * 4) for along in by_element):
        # Such an input is found afresh for each vector, at much the same cost for a wider one.
        width = max(width, min(8, most)) if 16 in read else width
        elements = 2 * width
    elif by_element:  # The work on its values serves all vectors, as long as registers can keep it.
        return THREADS, min(width, 4), most
    elif not read:
        elements = 8 * width
    else:
        elements = 16 if width >= 8 else min(16, power_of_two(MOST_BITS_IN_FLIGHT / sum(read)))
    return THREADS // 2, width, min(elements, most)


def _shared_dims(layout: Layout, stride: int) -> Dims:
    """The innermost dimensions, whose coordinates are the same `stride` elements on."""
    repeating = (d for d in range(layout.rank) if stride % prod(layout.extents[d:]) == 0)
    return layout.inner(min(repeating, default=layout.rank))


def plan_map(layout: Layout, cost: int, device: Device) -> Plan:
    threads, width, elements = _map_shape(layout, cost, device)
    vectors = max(elements // width, 1)
    width = max(width, *(8 // bits(output.dtype) for output in layout.outputs))  # Whole bytes.
    whole_vectors, left_over = divmod(layout.size, width)

    vector_dims = layout.vector_dims(width)
    gathers = sum(along & vector_dims not in (0, vector_dims) for _, along in layout.inputs)
    busy = layout.rank > 1 and not _is_light(layout, cost + GATHER_COST * gathers)
    inner_sizes = [prod(layout.extents[d:]) for d in range(layout.rank)]
    holds_vector = max((d for d, n in enumerate(inner_sizes) if n >= width), default=0)
    spec = {
        "fixed": layout.is_specialised and busy,
        "threads": threads,
        "width": width,
        "vectors": vectors,
        "vector_dims": vector_dims,
        "shared_dims": _shared_dims(layout, threads * width) if vectors > 1 else 0,
        "near_dims": layout.inner(holds_vector),
    }
    grid = Grid(ceil_div(whole_vectors, threads * vectors) + bool(left_over), threads)
    return Plan("Map", spec, (grid,), layout.divisors([*layout.extents, inner_sizes[holds_vector]]))

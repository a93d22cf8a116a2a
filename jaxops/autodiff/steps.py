"""What a region's step would cost: its forward and its backward pass together."""

import enum
from collections.abc import Sequence
from math import prod

from jaxops.ir.graph import UnsupportedError
from jaxops.lowering import cost
from jaxops.lowering.cost import Cost
from jaxops.passes.precision import is_repeatable
from jaxops.translate.region import RegionFusion


class Forward(enum.Enum):
    """How the forward pass runs. XLA gathers an element at a time, but merges that with what lies
    beside it."""

    AS_KERNELS = enum.auto()
    BY_XLA = enum.auto()


def costs(
    fusion: RegionFusion,
    first: RegionFusion,
    backward: RegionFusion | None,
    moving: Sequence[int],
    saved: Sequence[int],
) -> dict[Forward, Cost]:
    """Of each way in which kernels could gain, the better first.

    Args:
        first: The fusion's forward pass, which also writes its residuals.
        moving, saved: Those of its borders that have gradients, and that the derivative reads.
    """
    try:
        forward, graphs = first.graph(), [backward.graph()] if backward else []
    except UnsupportedError:
        return {}
    if backward and backward.may_gather_across_devices:
        return {}
    scatters_back = any(graph.scatters for graph in graphs)
    if forward.scatters and not (scatters_back or fusion.has_statistics):
        return {}  # The gradient only gathers. The scatter may still be a kernel alone.

    borders, sizes = [fusion.borders[k] for k in saved], [fusion.sizes[k] for k in saved]
    shared = [cost.of_pass(graph, is_forward=False) for graph in graphs]
    shared += [cost.of_gradient(fusion.borders[k], fusion.sizes[k]) for k in moving]
    shared += map(cost.of_residual, borders, sizes)
    if scatters_back:
        shared.append(Cost(allowance=fusion.allowance.in_step * prod(fusion.space.shape)))
    ways = {}
    may_be_xlas = scatters_back and is_repeatable(forward, range(len(forward.nodes)))
    kernels = fusion.forward_cost(forward, in_step=True)
    gathers_faster = kernels.wins and not forward.reductions
    is_ours = scatters_back and (gathers_faster or not may_be_xlas)
    if fusion.gains_alone or not forward.tables or is_ours:
        ways[Forward.AS_KERNELS] = [kernels]
    if may_be_xlas:
        stored = cost.of_values(borders, sizes, in_step=True)
        ways[Forward.BY_XLA] = [Cost(saves_work=True), *stored]
    return {way: cost.total([*own, *shared]) for way, own in ways.items()}

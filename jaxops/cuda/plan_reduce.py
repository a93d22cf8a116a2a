"""Plans for lib/kernels/reduce.cuh, which serves graphs whose reductions are only stored."""

import functools

from jaxops.cuda import estimate
from jaxops.cuda.device import Device
from jaxops.cuda.layout import Layout
from jaxops.cuda.plan import Grid, Plan
from jaxops.cuda.tiling import Tiling
from jaxops.ir.domain import long_dims


@functools.lru_cache(maxsize=4096)
def plan_reduce(layout: Layout, cost: int, device: Device) -> Plan:
    return plan_of(estimate.choose(layout, cost, device), cost)


def plan_of(tiling: Tiling, cost: int) -> Plan:
    layout = tiling.layout
    spec = {
        "fixed": layout.is_large,
        "threads": tiling.threads,
        "width": tiling.width,
        "vectors": tiling.vectors,
        "vector_dims": tiling.vector_dims,
        "layer_dims": long_dims(tiling.layer),
        "stack_dims": tiling.stack,
        "grid_dims": long_dims(tiling.grid),
        "run_dims": tiling.run_dims,
        "cut_dims": tiling.cut_dims,
        "ragged": tiling.ragged,
        "staged": estimate.is_staged(tiling, cost),
    }
    # Left to itself, the compiler gives a long program so many registers that few blocks fit.
    bounded = cost >= estimate.STAGED_COST and len(layout.inputs) + len(layout.outputs) <= 16
    extents = *layout.extents, *tiling.layer, *tiling.tile, *tiling.grid, tiling.runs
    return Plan(
        "Reduce",
        spec,
        (Grid(tiling.jobs, tiling.threads),),
        (*layout.divisors(extents), tiling.shares),
        occupancy=estimate.RESIDENT_THREADS // tiling.threads if bounded else 0,
    ).finished(tiling.sums)

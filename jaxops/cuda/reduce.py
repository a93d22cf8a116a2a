"""The planner for lib/kernels/reduce.cuh, which serves graphs whose reductions are only stored.

It chooses among tilings by an estimate of their time in microseconds, which only ranks them. Each
float below is a weight that `python -m benchmarks.tilings fit` has fitted to the H200's timings in
benchmarks/tilings.jsonl. Another card is taken to have as much arithmetic and bandwidth for each of
its multiprocessors.
"""

import functools
import heapq
from math import ceil, hypot, log2, prod

from jaxops.cuda.device import H200, Device
from jaxops.cuda.layout import Layout
from jaxops.cuda.plan import Grid, Plan, limits
from jaxops.cuda.tiling import SECTOR, Tiling, tilings
from jaxops.ir.domain import Shape, long_dims, size_along

RESIDENT_THREADS = 1024  # Of a multiprocessor, which leaves each 64 registers.
BYTES_A_MICROSECOND = 4_300_000

STAGED_COST = 12  # A shorter program has too little arithmetic to hide a load behind.
LONG_PROGRAM = 20  # From this cost on, it has work to do on each value of a small input.

# A thread's instructions.
INSTRUCTION = 1.9e-08  # The time of one.
JOB = 94.0
STEP = 25.0
COST = 1.5  # For each unit of the program's.
ACCESS = 1.4
MASK_ACCESS = 1.2
CUT_ACCESS = 6.0  # More, for a vector that may lie outside the space.
SMALL_VALUE = 4.8  # To load one of an input that is broadcast.
LONG_SMALL_VALUE = 28.0
TOTAL = 7.3  # To pass one through shared memory.
TOTAL_DIMENSION = 5.5  # More, for each dimension along which it is added there.
ELEMENT = 23.0  # To write one of a sum.
FREE_ACCESS = 11.0  # More for each access, if the extents are not compiled in.
FREE_STEP = 5.2  # Likewise, for each dimension in each step.
FREE_JOB = 1.1  # Likewise, for each dimension, as a multiple of a job's own.
FEW_THREADS = 0.27  # The power by which fewer resident threads slow them.
FETCHING = 9.1e-06  # Blocks at different places of a long loop compete for the instruction cache.

# What slows memory, as shares of its time.
NARROW = 1.0  # Over the square of the bytes of one access.
SEAM = 13.0  # Over the consecutive bytes that a tile touches.
LAYER_SEAM = 1.5  # Over those that a layer touches.
MISALIGNED = 0.7  # What a seam within a sector adds to that.
DRIFT = 0.0057  # For each doubling of a job's steps: neighbouring jobs drift apart.
MISALIGNED_DRIFT = 0.0096  # More, if they share sectors.

# Memory, arithmetic and waiting combine as a norm. The higher its order, the more they overlap.
LATENCY = 0.041  # What other blocks do not hide of one wait.
LONE_STEP = 0.28  # The least that a step takes, on a GPU with nothing else to do.
OVERLAP = 4.3
STAGED_OVERLAP = 3.7
LOCKSTEP = 5.7  # A block's warps all wait at the same time, so few blocks overlap less.
LAST_WAVE = 0.15  # How much of their time the jobs that are missing from it still take.
STRAGGLING = 0.035  # The share of a job by which the slowest blocks finish after the rest.

REGISTERS = 64.0  # What a thread can hold besides its addresses.
LONG_ELEMENT = 3.6  # A long program's own, for each element of a vector.
LONG_COST = 0.098  # And for each unit of its cost.
LONG_HELD = 2.9  # A small input's value, with what a long program works out from it.
FREE_ADDRESS = 1.1  # For each access of a step, if the extents are not compiled in.
CROWDING = 0.91  # The power by which needing more slows a thread.

SECOND_LAUNCH = 7.3
PART = 1.6e-06  # To store a part of one element of a sum, and load it again.
PART_LATENCY = 0.00013  # For each of an element's parts, which one block adds up.

SHORTLIST, WAVES = 8, (0, 1, 2, 4, 8, 16)  # The best few tilings try each number of waves of jobs.


def is_staged(tiling: Tiling, cost: int) -> bool:
    return cost >= STAGED_COST and tiling.can_stage


def _instructions(tiling: Tiling, cost: int) -> float:
    """Those of one thread in one job."""
    layout, vectors, streams = tiling.layout, tiling.vectors, tiling.layout.streams
    step = STEP + vectors * sum(MASK_ACCESS if n < 8 else ACCESS for n in streams)
    if tiling.stack and layout.is_specialised:
        height = size_along(tiling.layer, tiling.stack)
        whole_in_last_tile = size_along(layout.extents, tiling.stack) % (height * vectors) // height
        step += CUT_ACCESS * len(streams) * (-whole_in_last_tile % vectors)
    elif not layout.is_specialised:
        step += FREE_ACCESS * len(streams) * vectors + FREE_STEP * layout.rank
    step += vectors * tiling.width * (COST * cost + len(streams))

    job = JOB
    layer_dims = long_dims(tiling.layer)
    for _, along in layout.sums:
        dropped = (layer_dims & ~along).bit_count()
        job += (TOTAL + TOTAL_DIMENSION * dropped) * tiling.totals(along)
        job += ELEMENT * size_along(tiling.tile, along) / tiling.threads
    if not layout.is_specialised:
        job *= 1 + FREE_JOB * layout.rank
    for along in layout.broadcasts:
        each = LONG_SMALL_VALUE if cost >= LONG_PROGRAM else SMALL_VALUE
        job += each * tiling.held(along) * (tiling.steps if along & tiling.run_dims else 1)
    return tiling.steps * step + job


def _traffic(tiling: Tiling) -> float:
    """The time that memory alone would take."""
    layout, streams = tiling.layout, tiling.layout.streams
    itemsize = min((n for n in streams if n >= 8), default=32) // 8

    def stretch(box: Shape) -> tuple[int, bool]:
        """The consecutive bytes that the box touches, and whether they may split a sector."""
        split = next((d for d in reversed(range(layout.rank)) if box[d] < layout.extents[d]), 0)
        size = prod(box[split:]) * itemsize
        return size, bool(size % SECTOR or prod(layout.extents[split:]) * itemsize % SECTOR)

    slowness = 1 + NARROW / (tiling.width * itemsize) ** 2
    for seam, box in (LAYER_SEAM, tiling.layer), (SEAM, tiling.tile):
        size, misaligned = stretch(box)
        slowness *= 1 + seam / size * (1 + MISALIGNED * misaligned)
    slowness *= 1 + (DRIFT + MISALIGNED_DRIFT * misaligned) * log2(tiling.steps)
    return layout.size * sum(streams) / 8 / BYTES_A_MICROSECOND * slowness


def _registers(tiling: Tiling, cost: int, staged: bool) -> float:
    layout, long = tiling.layout, cost >= LONG_PROGRAM
    words = sum(max(tiling.width * n / 32, 1) for n in layout.read)
    total = words * (1 if staged else tiling.vectors)
    if not layout.is_specialised:
        total += FREE_ADDRESS * tiling.vectors * len(layout.streams)
    if long:
        at_once = min(max(tiling.width, 4), tiling.width * tiling.vectors)
        total += LONG_ELEMENT * at_once + LONG_COST * cost
    for along in layout.broadcasts:
        reused = long and not along & (tiling.run_dims or tiling.stack)
        total += tiling.held(along) * (LONG_HELD if reused else 2 if tiling.run_dims else 1)
    # With no run, totals take the registers of inputs that are done with.
    return total + bool(tiling.run_dims) * sum(tiling.totals(along) for _, along in layout.sums)


def time(tiling: Tiling, cost: int, device: Device) -> float:
    staged = is_staged(tiling, cost)
    by_memory = device.blocks_with(tiling.shared_bytes(staged))
    blocks = min(RESIDENT_THREADS // tiling.threads, by_memory)  # Of one multiprocessor.
    waves = tiling.jobs / (device.multiprocessors * blocks)

    arithmetic = tiling.jobs * tiling.threads * _instructions(tiling, cost) * INSTRUCTION
    arithmetic *= (RESIDENT_THREADS / (blocks * tiling.threads)) ** FEW_THREADS
    arithmetic *= 1 + FETCHING * cost * tiling.width * tiling.vectors * log2(blocks)
    waiting = waves * (1 + (0 if staged else tiling.steps)) * LATENCY
    overlap = STAGED_OVERLAP if staged else 1 + (OVERLAP - 1) / (1 + LOCKSTEP / blocks)
    slower = H200.multiprocessors / device.multiprocessors
    times = slower * _traffic(tiling), slower * arithmetic, waiting
    first = sum(t**overlap for t in times) ** (1 / overlap)
    first *= 1 + (LAST_WAVE * (ceil(waves) - waves) + STRAGGLING) / waves
    first = hypot(first, tiling.steps * LONE_STEP)
    first *= max(_registers(tiling, cost, staged) / REGISTERS, 1) ** CROWDING

    second = sum(parts * (PART * size + PART_LATENCY) for size, parts in tiling.sums if parts > 1)
    return first + second + SECOND_LAUNCH * bool(second)


def in_waves(tiling: Tiling, waves: int, device: Device) -> Tiling:
    return tiling.in_jobs(waves * device.multiprocessors * (RESIDENT_THREADS // tiling.threads))


@functools.lru_cache(maxsize=4096)
def plan_reduce(layout: Layout, cost: int, device: Device) -> Plan:
    """The plan of the quickest tiling for a program of this cost."""
    key = functools.partial(time, cost=cost, device=device)
    every = (in_waves(each, 4, device) for each in tilings(layout, *limits(layout, cost, device)))
    best = heapq.nsmallest(SHORTLIST, every, key)
    tried = (in_waves(tiling, waves, device) for tiling in best for waves in WAVES)
    return plan_of(min(tried, key=key), cost)


def plan_of(tiling: Tiling, cost: int) -> Plan:
    layout = tiling.layout
    spec = {
        "fixed": layout.is_specialised,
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
        "staged": is_staged(tiling, cost),
    }
    # Left to itself, the compiler gives a long program so many registers that few blocks fit.
    bounded = cost >= STAGED_COST and len(layout.inputs) + len(layout.outputs) <= 16
    extents = *layout.extents, *tiling.layer, *tiling.tile, *tiling.grid, tiling.runs
    grid, geometry = Grid(tiling.jobs, tiling.threads), (*layout.divisors(extents), tiling.shares)
    occupancy = RESIDENT_THREADS // tiling.threads if bounded else 0
    return Plan("Reduce", spec, (grid,), geometry, occupancy=occupancy).finished(tiling.sums)

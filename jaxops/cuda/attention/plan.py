"""How a kernel of an attention is tiled. Any plan that fits the card gives the right answer."""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

from jaxops.cuda.attention.kernel import CELL, Kernel, Role
from jaxops.cuda.device import OLDEST, Device
from jaxops.ir.domain import ceil_div
from jaxops.ir.types import HALVES

HOPPER = 90
STAGES = 2  # As in lib/attention/pipeline.cuh.
REGISTERS, MOST_REGISTERS = 2**16, 256  # Of a multiprocessor, and of a thread.
SPARE_REGISTERS = 24  # For addresses and counters, and as many again for many loads.
NEVER = 2**20  # Threads. A plan that asks for so many is a last resort.
FEWEST_STEPS = 8  # Of a block that has only a part of a sum.


class Plan(NamedTuple):
    """lib/attention/block.cuh describes the members. So many `blocks` fit a multiprocessor."""

    threads: int
    slabs: int
    tile: int
    warpgroups: bool = False
    copies_in_bulk: bool = False
    blocks: int = 1
    parts: int = 1

    @property
    def rows(self) -> int:
        return self.threads // 2 * self.slabs


def plan(kernel: Kernel, device: Device) -> Plan | None:
    """The first that leaves a multiprocessor enough threads, so that some work on scores while
    others multiply. None if the card has too little shared memory for any."""
    if kernel.role is Role.MASK:
        return Plan(256, 1, CELL)
    if not device.capability:
        device = Device.of(OLDEST, device.multiprocessors)
    fitting = [
        (chosen, enough)
        for *shape, enough in _preferred(kernel, device)
        if (chosen := fit(kernel, _with_instructions(kernel, device, *shape), device))
    ]
    full = (chosen for chosen, enough in fitting if chosen.blocks * chosen.threads >= enough)
    return next(full, fitting[0][0] if fitting else None)


def _preferred(kernel: Kernel, device: Device) -> list[tuple[int, int, int, int]]:
    """Threads, slabs and a tile, and how many threads are enough with those.

    `python -m benchmarks.attention_plans` holds this order to its timings.
    """
    role, dtype = kernel.role, kernel.sizes.dtype
    is_wide = max(kernel.width("K"), kernel.width("V")) > 64
    usual = [(128, 1, 64, 256), (256, 1, 64, 256), (128, 1, 32, 256), (128, 1, 16, NEVER)]
    if role is Role.PAIRS:  # Its block must be one cell.
        return [each for each in usual if each[0] == 128]
    if device.capability != HOPPER or dtype not in HALVES:
        # Warps wait for shared memory, and with two slabs they read half as much of it.
        if role is Role.KEYS:
            return [(128, 2, 32, 256) if dtype in HALVES else (256, 1, 32, 256), *usual]
        if dtype in HALVES and kernel.width("V") >= 128:
            return [(256, 1, 128, 256), *usual]
        return [(128, 2, 64, 256)] * (dtype in HALVES) + [
            (128, 2, 32, 256),
            *usual,
        ]
    if role is Role.KEYS:
        return usual
    # Two warpgroups that share their tiles ask half as much of the L2 cache.
    shared = [(256, 1, 64, 512)] * (role is Role.FORWARD) + [(256, 1, 128, 256), (256, 1, 64, 256)]
    length = kernel.sizes.count(kernel.columns)
    is_one_tile = length <= 128 and not kernel.has("Table")
    return [(256, 1, 16 * ceil_div(length, 16), 256)] * is_one_tile + shared * is_wide + usual


def _with_instructions(kernel: Kernel, device: Device, threads: int, slabs: int, tile: int) -> Plan:
    is_hopper = device.capability == HOPPER
    warpgroups = is_hopper and kernel.sizes.dtype in HALVES
    return Plan(threads, slabs, tile, warpgroups, copies_in_bulk=is_hopper)


def every_plan(kernel: Kernel, device: Device) -> Iterator[Plan]:
    """Those that are worth timing."""
    tiles = [32, 64]
    if kernel.role in (Role.FORWARD, Role.QUERIES):
        length = kernel.sizes.count(kernel.columns)
        tiles += [128] + [16 * ceil_div(length, 16)] * (length < 128 and not kernel.has("Table"))
    groups = [(128, 1), (256, 1), (128, 2)][: 1 if kernel.role is Role.PAIRS else 3]
    for tile, (threads, slabs) in product(dict.fromkeys(tiles), groups):
        each = _with_instructions(kernel, device, threads, slabs, tile)
        if not each.warpgroups or (slabs == 1 and (tile > 32 or sum(kernel.summed_widths) > 256)):
            yield each


def fit(kernel: Kernel, chosen: Plan, device: Device, spare: int | None = None) -> Plan | None:
    """With as many blocks as a multiprocessor can hold, and in enough parts to fill the card."""
    is_busy = kernel.loads_pairs or (not chosen.warpgroups and chosen.slabs * chosen.tile > 64)
    needed = registers(kernel, chosen) + (spare or SPARE_REGISTERS * (1 + is_busy))
    blocks = min(
        (device.shared_bytes + 1024) // (shared_bytes(kernel, chosen) + 1024),
        REGISTERS // (chosen.threads * min(needed, MOST_REGISTERS)),
    )
    if not blocks or registers(kernel, chosen) + SPARE_REGISTERS > MOST_REGISTERS:
        return None
    if kernel.role is Role.FORWARD:
        return chosen._replace(blocks=blocks)
    wanted = blocks * device.multiprocessors // grid(kernel, chosen)
    parts = max(min(wanted, steps(kernel, chosen) // FEWEST_STEPS), 1)
    return chosen._replace(blocks=blocks, parts=parts)


def registers(kernel: Kernel, chosen: Plan) -> int:
    """An estimate, from what a thread holds for each column: its sums, its scores, and those again
    as a product takes them."""
    sums = sum(kernel.summed_widths) + chosen.tile * len(kernel.terms) * (kernel.role is Role.PAIRS)
    packed = kernel.sizes.dtype.itemsize / 4 * len(kernel.summed_widths)
    scores = chosen.tile * (1 + kernel.has_gradient + packed / 2)
    return 8 * ceil_div(int(chosen.slabs * (sums + scores) / 2), 8)


def shared_bytes(kernel: Kernel, chosen: Plan) -> int:
    """As `Pipeline` in lib/attention/pipeline.cuh lays them out."""
    if kernel.role is Role.MASK:
        return 0

    def of_row(names: list[str]) -> int:
        size = kernel.sizes.dtype.itemsize
        return sum(128 * ceil_div(kernel.width(name) * size, 128) for name in names)

    kept = chosen.rows * of_row(kernel.kept) * (STAGES if kernel.role is Role.PAIRS else 1)
    statistics = 16 * (kernel.role is Role.KEYS)
    stage = chosen.tile * (of_row(kernel.streamed) + statistics) + 16
    return kept + STAGES * stage + 16


def steps(kernel: Kernel, chosen: Plan) -> int:
    """The tiles that go into one sum."""
    across = ceil_div(kernel.sizes.count(kernel.columns), chosen.tile)
    return kernel.sizes.count(kernel.copies) * (1 if kernel.role is Role.PAIRS else across)


def grid(kernel: Kernel, chosen: Plan) -> int:
    count = kernel.sizes.count
    down = ceil_div(count(kernel.rows), CELL if kernel.role is Role.MASK else chosen.rows)
    tiles = count(kernel.batch) * down * ceil_div(count(kernel.columns), chosen.tile)
    return tiles if kernel.role is Role.MASK else tiles // steps(kernel, chosen) * chosen.parts


def is_roomy(kernel: Kernel, device: Device) -> bool:
    """Whether it has room for tiles on which the tensor cores run at speed."""
    chosen = plan(kernel, device)
    return chosen is not None and chosen.tile >= 32

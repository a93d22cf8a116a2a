"""How a kernel of an attention is tiled. Any plan that fits the card gives the right answer."""

from collections.abc import Iterator
from typing import NamedTuple

from jaxops.cuda.attention.kernel import CELL, Kernel, Role
from jaxops.cuda.device import OLDEST, Device
from jaxops.ir.domain import ceil_div
from jaxops.ir.types import HALVES

HOPPER = 90
REGISTERS, MOST_REGISTERS = 2**16, 255  # Of a multiprocessor, and of a thread.
SPARE_REGISTERS = 32  # For addresses, counters and the holes.
FEWEST_STEPS = 8  # Of a block that has only a part of a sum.


class Plan(NamedTuple):
    """lib/attention/block.cuh describes the members. So many `blocks` fit a multiprocessor."""

    threads: int
    slabs: int
    tile: int
    stages: int
    warpgroups: bool = False
    copies_in_bulk: bool = False
    blocks: int = 1
    parts: int = 1

    @property
    def rows(self) -> int:
        return self.threads // 2 * self.slabs


def plan(kernel: Kernel, device: Device) -> Plan | None:
    """None if the card has too little shared memory or too few registers."""
    if kernel.role is Role.MASK:
        return Plan(256, 1, CELL, 0)
    if not device.capability:
        device = Device.of(OLDEST, device.multiprocessors)
    fitted = (fit(kernel, each, device) for each in _candidates(kernel, device))
    return next(filter(None, fitted), None)


def _candidates(kernel: Kernel, device: Device) -> Iterator[Plan]:
    """The best first. Each is its threads, slabs, tile and stages."""
    in_bulk = device.capability == HOPPER
    warpgroups = in_bulk and kernel.sizes.dtype in HALVES
    width = max(kernel.width("K"), kernel.width("V"))
    shapes = [(128, 1, 64, 2), (128, 1, 32, 2), (128, 1, 16, 2)]
    if kernel.role is Role.FORWARD and not warpgroups:
        shapes.insert(0, (128, 2, 64, 2))
    elif kernel.role is Role.FORWARD and width > 64:
        shapes.insert(0, (256, 1, 64, 2))
    for shape in shapes:
        yield Plan(*shape, warpgroups, in_bulk)


def every_plan(kernel: Kernel, device: Device) -> Iterator[Plan]:
    """Those that are worth timing."""
    in_bulk = device.capability == HOPPER
    warpgroups = in_bulk and kernel.sizes.dtype in HALVES
    length = kernel.sizes.count(kernel.columns)
    tiles = [64, 32][: 1 + (not warpgroups or max(kernel.summed_widths, default=0) > 64)]
    if kernel.role in (Role.FORWARD, Role.QUERIES):
        tiles.append(128)
        if not kernel.has("Table"):  # Otherwise a tile may not cut across cells.
            tiles += [16 * ceil_div(length, 16 * ceil_div(length, most)) for most in (80, 128)]
    groups = [(128, 1, 2), (128, 1, 3), (256, 1, 2), (256, 1, 4), (384, 1, 4)]
    groups = groups if warpgroups else [(128, 1, 2), (128, 2, 2), (256, 1, 2)]
    for tile in dict.fromkeys(tiles):
        for threads, slabs, stages in (
            groups[: 1 + warpgroups] if kernel.role is Role.PAIRS else groups
        ):
            yield Plan(threads, slabs, tile, stages, warpgroups, in_bulk)


def fit(kernel: Kernel, chosen: Plan, device: Device, spare: int = SPARE_REGISTERS) -> Plan | None:
    """With as many blocks as a multiprocessor can hold, and in enough parts to fill the card."""
    needed = registers(kernel, chosen) + spare
    blocks = min(
        (device.shared_bytes + 1024) // (shared_bytes(kernel, chosen) + 1024),
        REGISTERS // (chosen.threads * needed),
    )
    if not blocks or needed > MOST_REGISTERS + 1:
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

    kept = chosen.rows * of_row(kernel.kept) * (chosen.stages if kernel.role is Role.PAIRS else 1)
    statistics = 16 * (kernel.role is Role.KEYS)
    stage = chosen.tile * (of_row(kernel.streamed) + statistics) + 16
    return kept + chosen.stages * stage + 16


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

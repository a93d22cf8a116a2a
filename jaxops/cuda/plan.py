"""A plan: which template of lib/kernels serves a graph, and with what arguments.

Nothing in a kernel is atomic, so the plan alone fixes the order in which a sum adds.
"""

import textwrap
from collections.abc import Sequence
from typing import NamedTuple

from jaxops.cuda.device import Device
from jaxops.cuda.layout import Layout, power_of_two
from jaxops.ir.domain import ceil_div
from jaxops.ir.types import bits

VECTOR_BITS = 128
SHARED_BYTES = 48 * 1024  # The most that a kernel may declare.
# These cap a thread's elements, for the sake of registers and compile time.
MOST_ELEMENTS, MOST_BITS_IN_FLIGHT, UNROLLED_COST, LIVE_VALUES = 32, 512, 1500, 256
FINISH_THREADS, FINISH_BATCH, FEW_BLOCKS = 512, 8, 64


class Grid(NamedTuple):
    """Of one launch."""

    blocks: int
    threads: int


class Plan(NamedTuple):
    template: str
    spec: dict[str, int]  # What is compiled in. The template's header describes each member.
    grids: tuple[Grid, ...]
    geometry: tuple[int, ...]  # The words of the template's `Geometry`.
    scratch: tuple[int, ...] = ()  # The elements that each sum needs for its parts.
    occupancy: int = 0  # The blocks that must fit a multiprocessor. 0 leaves it to the compiler.
    before: str = ""  # The template of a launch before its own.

    def __str__(self) -> str:
        grids = " then ".join(f"{blocks} blocks of {threads}" for blocks, threads in self.grids)
        spec = " ".join(f"{key}={value:d}" for key, value in self.spec.items())
        return f"{self.template} on {grids}\n{textwrap.fill(spec, 96)}"

    def finished(self, sums: Sequence[tuple[int, int]]) -> "Plan":
        """With the second launch for sums of so many elements, each in so many parts."""
        columns = [_finish_columns(size, parts) for size, parts in sums]
        blocks = [
            min(ceil_div(size, n), 2048)
            for (size, parts), n in zip(sums, columns, strict=True)
            if parts > 1
        ]
        digits = sum((n.bit_length() - 1) << 4 * k for k, n in enumerate(columns))
        words = (digits >> 64 * k & 2**64 - 1 for k in range(len(sums) // 16 + 1))
        second = [Grid(max(blocks) * len(sums), FINISH_THREADS)] if blocks else []
        return self._replace(
            spec={**self.spec, "finish_threads": FINISH_THREADS, "finish_batch": FINISH_BATCH},
            grids=(*self.grids, *second),
            geometry=(*self.geometry, *words),
            scratch=tuple(size * parts if parts > 1 else 0 for size, parts in sums),
        )


def _finish_columns(size: int, parts: int) -> int:
    """Aims at one batch of parts a thread. Fewer than eight columns waste part of each sector of
    memory, which pays only while there are too few blocks to fill the GPU."""
    fewest = min(power_of_two(size / FEW_BLOCKS), 8)
    return min(max(power_of_two(FINISH_BATCH * FINISH_THREADS / parts), fewest), FINISH_THREADS)


def limits(layout: Layout, cost: int, device: Device) -> tuple[int, int]:
    """The width of the widest useful vector, and the most elements that a thread should hold."""
    arrays = [*layout.inputs, *layout.outputs]
    widest = max(layout.streams or [bits(array.dtype) for array in arrays])
    varying = sum(array.along != 0 for array in arrays)
    most = power_of_two(min(MOST_ELEMENTS, UNROLLED_COST / (cost + 1), LIVE_VALUES / (varying + 1)))
    width = min(VECTOR_BITS // widest, most)
    # A small array is better served by more threads.
    return width, max(width, min(most, power_of_two(layout.size / device.resident_threads)))

"""How many steps a thread takes at a time, and what it keeps in shared memory."""

from collections.abc import Iterable
from math import gcd, prod

from jaxops.cuda.device import Device
from jaxops.cuda.layout import WARP, Layout, power_of_two
from jaxops.cuda.loop.arrays import Arrays, Output
from jaxops.cuda.plan import SHARED_BYTES, UNROLLED_COST, VECTOR_BITS, Grid, Plan
from jaxops.cuda.tiling import SECTOR
from jaxops.ir.domain import axes_of, ceil_div, long_dims, size_along
from jaxops.ir.loop import Role, Yield
from jaxops.ir.types import DType, bits, register

SHORTEST_CHUNK, LONGEST_CHUNK = 8, 16  # One that is shorter in registers waits in shared memory.
BATCH_REGISTERS = 128  # For a batch, the one that is loaded meanwhile, and the resumed carries.
STATE_REGISTERS = 192  # For those and all other inputs. A thread has 255.
AHEAD = 2 * LONGEST_CHUNK  # Steps. An adjoint reads a whole chunk's inputs before its first step.
# An H200's L2 takes so many stores a nanosecond, however little each holds. In that time up to so
# many threads do an instruction each.
STORES_AT_ONCE, THREADS_AT_ONCE = 45, 2**15
# So a warp gathers its stores if they would take so many for each thread, or if each has less than
# so many bytes. Not if they fill whole sectors, and the arithmetic hides them.
MANY_STORES, RUN_BYTES = 4, 64


def batch_for(cost: float, registers: float, budget: float = BATCH_REGISTERS) -> int:
    """From the cost of a step, and the registers that a batch needs for each."""
    return power_of_two(min(LONGEST_CHUNK, UNROLLED_COST / (cost + 1), budget / max(registers, 1)))


def _bytes(arrays: Iterable[tuple[int, DType]]) -> int:
    return sum(size * register(dtype).itemsize for size, dtype in arrays)


def chunk_in_shared_memory(carries: Iterable[tuple[int, DType]]) -> int:
    """For carries of so many elements of such types. A block may be as small as a warp."""
    return power_of_two(min(LONGEST_CHUNK, SHARED_BYTES / WARP / max(_bytes(carries), 1)))


class Planner:
    """
    Attributes:
        gathered: For each output, the steps whose elements a warp gathers before it stores them.
            0 if each thread stores its own.
    """

    def __init__(self, arrays: Arrays) -> None:
        self._arrays, self._loop = arrays, arrays.loop
        self._each_step = self._loop.time.along(arrays.space, 1)
        self._last = max(axes_of(long_dims(self._each_step)), default=self._loop.time.axis)
        self._batch = self._choose_batch()
        self._chunk = self._loop.time.chunk or self._batch
        # For each thread.
        self._shared_bytes = self._chunk * self._held(Role.RESUMED) * (self._chunk > self._batch)
        self.gathered = [0] * len(arrays.outputs)
        for j, output in sorted(
            enumerate(arrays.outputs), key=lambda x: x[1].kind is not Yield.STACKED
        ):
            steps = self._steps_to_gather(output)
            more = _bytes([(steps * output.size | 1, output.dtype)])
            if steps and self._shared_bytes + more <= SHARED_BYTES / WARP:
                self.gathered[j], self._shared_bytes = steps, self._shared_bytes + more

    def _held(self, *roles: Role) -> int:
        return _bytes((x.size, x.dtype) for x in self._arrays.operands if x.role in roles)

    def _registers(self, width: int) -> float:
        """For each step of a batch."""
        scanned = (x for x in self._arrays.operands if x.role is Role.SCANNED)
        words = sum(max(width * x.size * bits(x.dtype) / 32, 1) for x in scanned)
        return 2 * words + width * self._held(Role.RESUMED) / 4

    def _choose_batch(self) -> int:
        """A chunk was chosen by an estimate of its cost, and stays one batch if that was near."""
        loop, registers = self._loop, self._registers(1)
        if loop.body.loop:
            return 1
        if loop.time.chunk and batch_for(loop.body.cost / 2, registers) >= loop.time.chunk:
            return loop.time.chunk
        if Role.RESUMED in loop.roles:
            return 1
        budget = STATE_REGISTERS - self._held(Role.FIXED, Role.CARRIED) / 4
        return min(batch_for(loop.body.cost, registers, budget), loop.time.chunk or LONGEST_CHUNK)

    def _steps_to_gather(self, output: Output) -> int:
        if prod(self._each_step) < WARP or self._arrays.sharing.serves(output.summed):
            return 0
        own = output.size * output.dtype.itemsize
        stores = own // gcd(own, VECTOR_BITS // 8)
        if own % SECTOR == 0 and self._are_hidden(stores, output.kind):
            return 0
        if output.kind is Yield.STACKED and self._last < self._loop.time.axis and own < RUN_BYTES:
            return power_of_two(2 * RUN_BYTES / own - 1)
        return int(stores >= MANY_STORES)

    def _are_hidden(self, stores: int, kind: Yield) -> bool:
        steps = {Yield.STACKED: 1, Yield.SAVED: self._chunk, Yield.LAST: self._loop.steps}[kind]
        threads = min(prod(self._each_step), THREADS_AT_ONCE)
        return stores * threads / STORES_AT_ONCE < steps * self._loop.body.cost

    def _width(self, device: Device) -> int:
        """Steps wait for each other, so threads come before wide vectors. But a warp should fill a
        line of memory, which takes 32 bits from each."""
        arrays, loop, size = self._arrays, self._loop, prod(self._each_step)
        streams = [bits(x.dtype) for x in arrays.operands if x.role is Role.SCANNED]
        streams += [bits(y.dtype) for y in arrays.outputs if y.kind is Yield.STACKED]
        widest = max(streams, default=32)

        def suits(width: int) -> bool:
            if width * widest > VECTOR_BITS or self._each_step[self._last] % width:
                return False
            if width * widest <= 32:
                return size >= width * WARP * device.multiprocessors
            batch = batch_for(width * loop.body.cost, self._registers(width))
            return batch >= min(self._batch, loop.steps) and size >= width * device.resident_threads

        is_plain = loop.goes_on is None and not (
            self._shared_bytes or arrays.sharing.dims or loop.body.loop
        )
        is_scalar = max(*loop.input_sizes, *loop.yield_sizes) == 1
        is_inner = self._last > loop.time.axis or not (streams or loop.time.chunk)
        return next(filter(suits, (16, 8, 4, 2)), 1) if is_plain and is_scalar and is_inner else 1

    def plan(self, layout: Layout, device: Device) -> Plan:
        time, width, (dims, lanes) = self._loop.time, self._width(device), self._arrays.sharing
        sharers = size_along(self._each_step, dims)
        count = prod(self._each_step) // width // sharers * ceil_div(sharers, lanes) * lanes
        most = min(count / (4 * device.multiprocessors), SHARED_BYTES / max(self._shared_bytes, 1))
        threads = min(max(power_of_two(most), WARP), 128)
        waits = self._batch < SHORTEST_CHUNK and count < device.resident_threads / 4
        spec = {
            "fixed": True,
            "threads": threads,
            "width": width,
            "vector_dims": (width > 1) << self._last,
            "time": time.axis,
            "steps": self._loop.steps,
            "batch": self._batch,
            "chunk": self._chunk,
            "reverse": time.reverse,
            "resumed_reverse": time.resumed_reverse,
            "ahead": AHEAD * waits,
            "sharing_dims": dims,
            "lanes": lanes,
        }
        grid = Grid(ceil_div(count, threads), threads)
        return Plan("Loop", spec, (grid,), layout.divisors(layout.extents))

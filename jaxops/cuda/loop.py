"""The planner and the emitter for lib/kernels/loop.cuh."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from math import prod
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxops.cuda.device import Device
from jaxops.cuda.layout import WARP, Layout, power_of_two
from jaxops.cuda.plan import SHARED_BYTES, UNROLLED_COST, VECTOR_BITS, Grid, Plan
from jaxops.cuda.program import Program, function
from jaxops.cuda.step import StepStatements
from jaxops.ir.domain import Dims, Shape, axes_of, ceil_div, long_dims, shape_along, size_along
from jaxops.ir.graph import Graph, Reduce
from jaxops.ir.loop import Result, Role, Yield, spans
from jaxops.ir.types import DType, bits, register, spell

SHORTEST_CHUNK, LONGEST_CHUNK = 8, 16  # One that is shorter in registers waits in shared memory.
BATCH_REGISTERS = 128  # For a batch, the one that is loaded meanwhile, and the resumed carries.
AHEAD = 2 * LONGEST_CHUNK  # Steps. An adjoint reads a whole chunk's inputs before its first step.
FEWEST_LANES = 4


def batch_for(cost: float, registers: float) -> int:
    """From the cost of a step, and the registers that a batch needs for each."""
    most = min(UNROLLED_COST / (cost + 1), BATCH_REGISTERS / max(registers, 1))
    return power_of_two(min(LONGEST_CHUNK, most))


def _bytes(carries: Iterable[tuple[int, DType]]) -> int:
    return sum(size * register(dtype).itemsize for size, dtype in carries)


def chunk_in_shared_memory(carries: Iterable[tuple[int, DType]]) -> int:
    """For carries of so many elements of such types. A block may be as small as a warp."""
    return power_of_two(min(LONGEST_CHUNK, SHARED_BYTES / WARP / max(_bytes(carries), 1)))


def sharing(space: Shape, time: int, sums: Iterable[Dims]) -> tuple[Dims, int]:
    """The innermost dimensions that these sums share, and how many lanes add up their terms. A sum
    that lacks the very innermost is left to XLA."""
    parallel, dims = axes_of(long_dims(space) & ~(1 << time)), 0
    own = [each for each in sums if parallel and each >> parallel[-1] & 1]
    for d in reversed(parallel if own else ()):
        if not all(each >> d & 1 for each in own):
            break
        dims |= 1 << d
    lanes = min(power_of_two(2 * size_along(space, dims) - 1), WARP)
    return (dims, lanes) if lanes >= FEWEST_LANES else (0, 1)


class Operand(NamedTuple):
    role: Role
    dtype: DType
    dims: Dims
    size: int


class Output(NamedTuple):
    result: Result
    dtype: DType
    size: int
    summed: Dims


class LoopProgram(Program):
    """Of a graph that is one loop. The point function is that of its body."""

    def __init__(self, whole: Graph) -> None:
        assert whole.loop
        self.loop = loop = whole.loop
        longest = (
            prod(whole.space) * max(*loop.input_sizes, *loop.yield_sizes) * 2
        )  # With idle lanes.
        layout = Layout(whole.space, (), (), 4, longest, tuple(range(len(whole.space))))
        super().__init__(loop.body, layout)
        given = zip(loop.roles, whole.loads.values(), loop.input_sizes, strict=True)
        self.operands = [Operand(role, x.dtype, x.dims, size) for role, x, size in given]
        self.results = [self._result(whole, n, dtype) for n, dtype, _ in whole.stores]
        summed = (each.summed for each in self.results)
        self.sharing, self.lanes = sharing(whole.space, loop.time.axis, summed)

        self._types = [self.type_of(loop.body.stores[x[0]].node) for x in spans(loop.yield_sizes)]
        self._yields = [
            f"Yield<{j}, {kind}, {size}>"
            for j, (kind, size) in enumerate(zip(self._types, loop.yield_sizes, strict=True))
        ]
        self.inputs = {}
        for i, (role, dtype, dims, size) in enumerate(self.operands):
            arguments = [
                f"Input<{i}, {spell(dtype)}, {dims}>",
                f"Role::k{role.name.title()}",
                str(size),
            ]
            arguments += [] if (following := loop.nexts[i]) is None else [self._yields[following]]
            self.inputs[i] = f"InRole<{', '.join(arguments)}>"
        self.outputs = []
        for j, each in enumerate(self.results, len(self.operands)):
            kind, source = each.result.kind, each.result.source
            of = self._yields[source] if kind is Yield.STACKED else self.inputs[source]
            array = f"Output<{j}, {spell(self._written(each).dtype)}, {of}::Value>"
            is_shared = bool(each.summed & self.sharing)
            self.outputs.append(f"OfKind<{array}, Kind::k{kind.name.title()}, {of}, {is_shared:d}>")

    def _result(self, whole: Graph, n: int, dtype: DType) -> Output:
        op, args, _, _ = whole.nodes[n]
        result, summed = (whole.nodes[args[0]].op, op.over) if isinstance(op, Reduce) else (op, 0)
        assert isinstance(result, Result)
        return Output(result, dtype, self.loop.size_of(result), summed)

    def _shape(self, of: Role | Yield, dims: Dims, size: int) -> Shape:
        return *shape_along(self.loop.time.shape(self.layout.extents, of), dims)[:-1], size

    @property
    def arrays_read(self) -> list[jax.ShapeDtypeStruct]:
        return [
            jax.ShapeDtypeStruct(self._shape(x.role, x.dims, x.size), x.dtype)
            for x in self.operands
        ]

    @property
    def arrays_written(self) -> list[jax.ShapeDtypeStruct]:
        return list(map(self._written, self.results))

    def _written(self, output: Output) -> jax.ShapeDtypeStruct:
        """The totals of lanes have time first, and their groups in place of the last dimension."""
        shape = self._shape(output.result.kind, -1, output.size)
        if not output.summed & self.sharing:
            return jax.ShapeDtypeStruct(shape, output.dtype)
        time, others = self.loop.time.axis, list(shape_along(shape, ~self.sharing))
        others[axes_of(self.sharing)[-1]] = ceil_div(size_along(shape, self.sharing), self.lanes)
        return jax.ShapeDtypeStruct((others.pop(time), *others), register(output.dtype))

    def totals(self, written: Sequence[Array]) -> list[Array]:
        """XLA adds up what the kernel has not."""

        def total(array: Array, output: Output) -> Array:
            if output.summed & self.sharing:
                array = jnp.moveaxis(array, 0, self.loop.time.axis)
            axes, wide = axes_of(output.summed), register(output.dtype)
            return array.sum(axes, wide, keepdims=True).astype(output.dtype) if axes else array

        return list(map(total, written, self.results))

    def body(self) -> str:
        loop, parameters = self.loop, ["FastPath& fast", "bool starts_batch"]
        parameters += [
            f"const {spell(register(x.dtype))}* in{i}" for i, x in enumerate(self.operands)
        ]
        parameters += [f"{kind}* out{j}" for j, kind in enumerate(self._types)]
        inputs, outputs = (
            [f"{side}{i}[{k}]" for i, size in enumerate(sizes) for k in range(size)]
            for side, sizes in [("in", loop.input_sizes), ("out", loop.yield_sizes)]
        )
        step = StepStatements(loop, inputs)
        lines = step.lines("return") + [f"{x} = {step.stored(j)};" for j, x in enumerate(outputs)]
        return (
            f"  using Yields = List<{', '.join(self._yields)}>;\n"
            f"  using GoesOn = {'void' if loop.goes_on is None else self._yields[loop.goes_on]};\n"
        ) + function("bool Fast", f"static JAXOPS_FN void body({', '.join(parameters)})", lines)


def _registers(program: LoopProgram, width: int) -> float:
    words = {
        Role.SCANNED: lambda count, dtype: 2 * max(count * bits(dtype) / 32, 1),
        Role.RESUMED: lambda count, dtype: count * bits(register(dtype)) / 32,
    }
    return sum(words[x.role](width * x.size, x.dtype) for x in program.operands if x.role in words)


def _batch(program: LoopProgram) -> int:
    """A chunk was chosen by an estimate of its cost, and stays one batch if that was near."""
    chunk, cost, registers = program.loop.time.chunk, program.graph.cost, _registers(program, 1)
    if program.loop.body.loop:
        return 1
    if chunk and batch_for(cost / 2, registers) >= chunk:
        return chunk
    resumes = Role.RESUMED in program.loop.roles
    return 1 if resumes else min(batch_for(cost, registers), chunk or LONGEST_CHUNK)


def plan_loop(program: LoopProgram, device: Device) -> Plan:
    """Steps wait for each other, so threads come before wide vectors. But a warp should fill a line
    of memory, which takes 32 bits from each."""
    loop, layout, cost = program.loop, program.layout, program.graph.cost
    time, batch, each_step = loop.time, _batch(program), loop.time.along(layout.extents, 1)
    size, last = prod(each_step), max(axes_of(long_dims(each_step)), default=time.axis)
    streams = [bits(x.dtype) for x in program.operands if x.role is Role.SCANNED]
    streams += [bits(y.dtype) for y in program.results if y.result.kind is Yield.STACKED]
    widest, chunk = max(streams, default=32), time.chunk or batch
    waiting = [
        (x.size, x.dtype) for x in program.operands if x.role is Role.RESUMED and chunk > batch
    ]

    def suits(width: int) -> bool:
        if width * widest > VECTOR_BITS or each_step[last] % width:
            return False
        if width * widest <= 32:
            return size >= width * WARP * device.multiprocessors
        fits = batch_for(width * cost, _registers(program, width)) >= min(batch, loop.steps)
        return fits and size >= width * device.resident_threads

    is_plain = loop.goes_on is None and not (waiting or program.sharing or loop.body.loop)
    is_scalar = max(*loop.input_sizes, *loop.yield_sizes) == 1
    can_vectorise = is_plain and is_scalar and (last > time.axis or not (streams or time.chunk))
    width = next(filter(suits, (16, 8, 4, 2) if can_vectorise else ()), 1)
    sharers = size_along(each_step, program.sharing)
    count = size // width // sharers * ceil_div(sharers, program.lanes) * program.lanes
    most = min(count / (4 * device.multiprocessors), SHARED_BYTES / max(chunk * _bytes(waiting), 1))
    threads = min(max(power_of_two(most), WARP), 128)
    spec = {
        "fixed": True,
        "threads": threads,
        "width": width,
        "vector_dims": (width > 1) << last,
        "time": time.axis,
        "steps": loop.steps,
        "batch": batch,
        "chunk": chunk,
        "reverse": time.reverse,
        "resumed_reverse": time.resumed_reverse,
        "ahead": AHEAD * (batch < SHORTEST_CHUNK and count < device.resident_threads / 4),
        "sharing_dims": program.sharing,
        "lanes": program.lanes,
    }
    grid = Grid(ceil_div(count, threads), threads)
    return Plan("Loop", spec, (grid,), layout.divisors(layout.extents))

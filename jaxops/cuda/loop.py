"""The planner and the emitter for lib/kernels/loop.cuh."""

from __future__ import annotations

from math import prod

from jaxops.cuda.device import Device
from jaxops.cuda.layout import WARP, Layout, power_of_two
from jaxops.cuda.plan import UNROLLED_COST, VECTOR_BITS, Grid, Plan
from jaxops.cuda.program import Program
from jaxops.ir.domain import axes_of, ceil_div, long_dims
from jaxops.ir.graph import Graph
from jaxops.ir.loop import Result, Role, Yield
from jaxops.ir.types import bits, register, spell

LONGEST_CHUNK = 16
CHUNK_REGISTERS = 128  # For a chunk, the one that is loaded meanwhile, and the resumed carries.


def chunk_for(cost: int, registers: float) -> int:
    """From the cost of a step, and the registers that a chunk needs for each."""
    most = min(UNROLLED_COST / (cost + 1), CHUNK_REGISTERS / max(registers, 1))
    return power_of_two(min(LONGEST_CHUNK, most))


def _registers(program: LoopProgram, width: int) -> float:
    words = {
        Role.SCANNED: lambda dtype: 2 * max(width * bits(dtype) / 32, 1),
        Role.RESUMED: lambda dtype: width * bits(register(dtype)) / 32,
    }
    return sum(words[role](load.dtype) for role, load in program.operands if role in words)


def plan_loop(program: LoopProgram, device: Device) -> Plan:
    """Steps wait for each other, so threads come before wide vectors. But a warp should fill a line
    of memory, which takes 32 bits from each."""
    loop, layout, cost = program.loop, program.layout, program.graph.cost
    time, steps, each_step = loop.time, layout.extents[loop.time.axis], loop.body.space
    size, last = prod(each_step), max(axes_of(long_dims(each_step)), default=time.axis)
    streams = [bits(x.dtype) for role, x in program.operands if role is Role.SCANNED]
    streams += [bits(dtype) for y, dtype in program.results if y.kind is Yield.STACKED]
    widest, chunk = max(streams, default=32), time.chunk or chunk_for(cost, _registers(program, 1))

    def suits(width: int) -> bool:
        if width * widest > VECTOR_BITS or each_step[last] % width:
            return False
        if width * widest <= 32:
            return size >= width * WARP * device.multiprocessors
        fits = chunk_for(width * cost, _registers(program, width)) >= min(chunk, steps)
        return fits and size >= width * device.resident_threads

    can_vectorise = loop.goes_on is None and (last > time.axis or not (streams or time.chunk))
    width = next(filter(suits, (16, 8, 4, 2) if can_vectorise else ()), 1)
    threads = min(max(power_of_two(size / width / (4 * device.multiprocessors)), WARP), 128)
    spec = {
        "fixed": True,
        "threads": threads,
        "width": width,
        "vector_dims": (width > 1) << last,
        "time": time.axis,
        "steps": steps,
        "chunk": chunk,
        "reverse": time.reverse,
        "resumed_reverse": time.resumed_reverse,
    }
    grid = Grid(ceil_div(size // width, threads), threads)
    return Plan("Loop", spec, (grid,), layout.divisors(layout.extents))


class LoopProgram(Program):
    """Of a graph that is one loop. The point function is that of its body."""

    def __init__(self, whole: Graph) -> None:
        assert whole.loop
        self.loop, graph = whole.loop, whole.loop.body
        super().__init__(graph, Layout(whole.space, (), (), origins=tuple(range(len(whole.space)))))
        self.operands = list(zip(self.loop.roles, whole.loads.values(), strict=True))
        stored = ((whole.nodes[n].op, dtype) for n, dtype, _ in whole.stores)
        self.results = [(op, dtype) for op, dtype in stored if isinstance(op, Result)]

        self._yields = [f"Yield<{j}, {self.type_of(x.node)}>" for j, x in enumerate(graph.stores)]
        self.inputs = {}
        for i, (role, (_, _, dtype, dims)) in enumerate(self.operands):
            following = self.loop.nexts[i]
            arguments = [f"Input<{i}, {spell(dtype)}, {dims}>", f"Role::k{role.name.title()}"]
            arguments += [] if following is None else [self._yields[following]]
            self.inputs[i] = f"InRole<{', '.join(arguments)}>"
        self.outputs = []
        for j, (result, dtype) in enumerate(self.results, len(self.operands)):
            kind, source = result.kind, result.source
            of = self._yields[source] if kind is Yield.STACKED else self.inputs[source]
            array = f"Output<{j}, {spell(dtype)}, {of}::Value>"
            self.outputs.append(f"OfKind<{array}, Kind::k{kind.name.title()}, {of}>")

    def body(self) -> str:
        graph, goes_on = self.graph, self.loop.goes_on
        names = {i: f" v{graph.nodes.index(load)}" for i, load in graph.loads.items()}
        inputs = ["bool starts_chunk"]
        for i, (_, operand) in enumerate(self.operands):
            inputs.append(spell(register(operand.dtype)) + names.get(i, ""))
        terms = [(self.type_of(x.node), [x.node]) for x in graph.stores]
        return (
            f"  using Yields = List<{', '.join(self._yields)}>;\n"
            f"  using GoesOn = {'void' if goes_on is None else self._yields[goes_on]};\n"
        ) + self.point_function(
            "static JAXOPS_FN void body", inputs, range(len(graph.nodes)), terms
        )

"""The planner and the emitter for lib/kernels/rows.cuh.

docs/architecture.md has the planner's rules as a table, with timings.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from math import gcd
from typing import NamedTuple

from jaxops.cuda.device import H200, Device
from jaxops.cuda.layout import WARP, Layout, power_of_two
from jaxops.cuda.plan import SHARED_BYTES, VECTOR_BITS, Grid, Plan
from jaxops.cuda.program import Program, Term, function
from jaxops.ir.domain import Dims, ceil_div, size_along
from jaxops.ir.graph import Graph, Op
from jaxops.ir.types import FLOATS

GROUP_THREADS = 1, 2, 4, 8, 16, *range(WARP, 641, WARP)  # Their threads in one block.
BLOCK = 128  # The threads that small groups fill a block with.
CLUSTERS = 2, 4, 8

SCHEDULERS, LANE_REGISTERS = 4, 512  # Of a multiprocessor; and of each lane of a scheduler.
# What a thread in a persistent loop needs besides its elements.
SPARE_REGISTERS, LONG_SPARE_REGISTERS = 52, 72
COSTLY = 60  # From this cost on, a program needs the second to work on several vectors.
WORTH_KEEPING = 4  # The cost from which a value is not worked out again in a later pass.
MOST_BLOCKS, MOST_CLUSTERED_BLOCKS = 16, 8  # That a multiprocessor runs at once.
LONGEST_ROW = 2**30  # Columns are counted in 32 bits.
USUAL_ELEMENTS = 32  # Of a thread.
# The parts of the sums of columns may take so many bytes, or this share of all that a kernel moves.
SCRATCH_BYTES, SCRATCH_SHARE = 7 * 2**19, 1 / 32


class RowPass(NamedTuple):
    reductions: list[int]  # Along the row, by node.
    writes: list[int]  # Of whole arrays and of sums of columns, by their place in the graph.


def along_row(graph: Graph, row: Dims) -> list[int]:
    return [n for n, reduction in graph.reductions.items() if reduction.over == row]


def between_passes(graph: Graph, row: Dims) -> set[int]:
    """The nodes that have one value for a whole row."""
    return {n for n, node in enumerate(graph.nodes) if not node.dims & row}


def row_passes(graph: Graph, row: Dims) -> dict[int, RowPass]:
    """The pass over a row for each stage of its reductions. Each thing is done at the earliest."""
    found: dict[int, RowPass] = defaultdict(lambda: RowPass([], []))
    stages = graph.stages(along_row(graph, row))
    for n in along_row(graph, row):
        found[stages[n] - 1].reductions.append(n)
    for i, write in enumerate(graph.writes):
        if write.dims & row:
            found[stages[write.node]].writes.append(i)
    return dict(found)


def repeated_cost(graph: Graph, row: Dims) -> int:
    """Of the operations on each element that more than one pass needs."""
    between = between_passes(graph, row)
    needs: Counter[int] = Counter()
    for row_pass in row_passes(graph, row).values():
        terms = [arg for n in row_pass.reductions for arg in graph.nodes[n].args]
        terms += [graph.writes[i].node for i in row_pass.writes]
        needs.update(graph.ancestors(terms, between) - between)
    ops = ((graph.nodes[n].op, count) for n, count in needs.items())
    return sum(op.cost for op, count in ops if count > 1 and isinstance(op, Op))


class RowGroup(NamedTuple):
    """How threads share a row. row_group.cuh and rows.cuh describe most of the fields."""

    width: int
    vectors: int
    threads: int  # In one block.
    blocks: int = 1
    chunks: int = 1
    groups: int = 1  # In one block.
    tiled: bool = False
    holds: bool = False
    keeps: bool = False
    staged: bool = False
    occupancy: int = 0  # If groups are persistent, the blocks that a multiprocessor holds.
    jobs: int = 0  # How many blocks or clusters are persistent.

    @property
    def elements(self) -> int:
        return self.width * self.vectors

    @property
    def block_threads(self) -> int:
        return self.threads * self.groups


class RowPlanner:
    def __init__(self, graph: Graph, layout: Layout, row: Dims, device: Device) -> None:
        self.layout, self.device = layout, device
        self.clusters = CLUSTERS if device.has_clusters else ()
        self.row = layout.merged(row)
        self.row_length = size_along(layout.extents, self.row)
        self.rows = layout.size // self.row_length
        self.columns = [along for _, along in layout.sums if along & self.row]  # Their sums.
        self.run = layout.every & ~self.row & ~(self.columns[0] if self.columns else 0)
        self.run_length = size_along(layout.extents, self.run)
        self.passes = len(row_passes(graph, row))
        self.weights = sum(bool(along & self.row) for along in layout.broadcasts)
        self.cost, self.exchanged = graph.cost, len(along_row(graph, row))
        self.repeated_cost = repeated_cost(graph, row)
        self.widest = VECTOR_BITS // max([16, *layout.streams])
        self.aligned = gcd(self.widest, layout.extents[-1])

    def choose(self) -> RowGroup | None:
        """None if stages of other kernels are better."""
        if self.row_length >= LONGEST_ROW:
            return None
        can_skew = self.row.bit_count() == 1 and (self.run.bit_count() <= 1 or not self.columns)
        is_awkward = 2 * self.aligned < self.widest
        skews = is_awkward and can_skew and self.row_length >= 16 * self.widest
        width = self.widest if skews else self.aligned
        if not self.exchanged:
            return RowGroup(width, 2, 256, blocks=ceil_div(self.row_length // width, 2 * 256))
        is_short = self.aligned < self.widest and self.row_length < 2 * WARP
        if (is_awkward or is_short) and (tiled := list(self.fitting(self.tiled()))):
            return min(tiled, key=lambda x: 0 < x.occupancy < 3)
        if self.passes == 1 and not self.columns and self.row_length > 256 * USUAL_ELEMENTS:
            return self.streaming(width)
        groups = [
            group for n in (1, *self.clusters) for group in self.fitting(self.resident(width, n))
        ]
        if group := self.best_for_one_row([each for each in groups if not each.jobs]):
            has_room = group.threads <= 256 and group.elements <= 40
            return group._replace(keeps=has_room and self.repeated_cost >= WORTH_KEEPING)
        if persistent := [each for each in groups if each.jobs]:
            return max(persistent, key=self.merit)
        return None if self.columns else self.streaming(width)

    def best_for_one_row(self, groups: list[RowGroup]) -> RowGroup | None:
        """Blocks must be small enough that some load while others compute, and the fewest serve."""
        most = 512 if self.weights else 256
        usual = [x for x in groups if x.threads <= most and x.elements <= 40]
        # Two blocks of 512 fit a multiprocessor only with a single array to read.
        reads_one = len(self.layout.read) == 1 and not self.weights
        large = [x for x in groups if x.threads <= 512 and reads_one]
        return min(
            usual or large,
            key=lambda x: (x.blocks, -min(self.used(x), 0.89), abs(x.elements - USUAL_ELEMENTS)),
            default=None,
        )

    def merit(self, group: RowGroup) -> tuple[float, ...]:
        """Of a persistent group. Threads hide the latency of arithmetic, which a long program has
        more of; blocks, that of a barrier; and the rows in flight, that of memory."""
        used, blocks, rows = self.used(group), group.occupancy, group.jobs * group.groups
        enough = 512 if self.cost >= COSTLY else 256
        return min(blocks * group.block_threads * used, enough), min(blocks, 3), rows, used, blocks

    def used(self, group: RowGroup) -> float:
        return self.row_length / (group.elements * group.threads * group.blocks)

    def registers(self, group: RowGroup) -> float:
        """Those that a thread's elements take."""
        read = group.vectors * sum(max(n * group.width / 32, 1) for n in self.layout.read)
        kept = len(self.columns) * self.layout.total_bytes / 4 + group.holds * self.weights
        return read + kept * group.elements

    def persistent(self, group: RowGroup) -> RowGroup:
        """With as many blocks as the GPU holds at once."""
        is_long = self.cost >= COSTLY and group.vectors > 1
        spare = LONG_SPARE_REGISTERS if is_long else SPARE_REGISTERS
        warps = SCHEDULERS * int(LANE_REGISTERS / (self.registers(group) + spare))
        device, staged = self.device, group._replace(staged=True)
        can_copy = group.width * min(self.layout.read, default=0) >= 32
        group = staged if can_copy and self.shared_bytes(staged) <= SHARED_BYTES else group

        most = MOST_BLOCKS if group.blocks == 1 else MOST_CLUSTERED_BLOCKS
        if device.shared_bytes < H200.shared_bytes:  # There, registers nearly always run out first.
            most = min(most, device.blocks_with(self.shared_bytes(group)))
        occupancy = min(min(warps * WARP, device.threads) // group.block_threads, most)
        usable = device.multiprocessors if group.blocks <= 2 else device.clustered_multiprocessors
        if part := len(self.columns) * self.row_length * self.layout.total_bytes:
            moved = self.layout.size * sum(self.layout.streams) / 8
            parts = int(max(SCRATCH_BYTES, SCRATCH_SHARE * moved)) // part
            occupancy = min(occupancy, max(parts * group.blocks // usable, 1))
        jobs = usable * occupancy // group.blocks
        return group._replace(keeps=True, occupancy=occupancy, jobs=jobs)

    def shared_bytes(self, group: RowGroup) -> int:
        layout, threads = self.layout, group.block_threads
        if group.tiled:
            total = group.groups * self.row_length * sum(layout.streams) // 8
        else:
            total = group.staged * threads * group.elements * sum(layout.read) // 8
        if self.columns and group.groups > 1:
            total += group.groups * self.row_length * layout.total_bytes
        return total + 16 * self.exchanged * threads * group.blocks // WARP + 16

    def fitting(self, groups: Iterable[RowGroup]) -> Iterator[RowGroup]:
        """Those that the GPU has room for. One that keeps sums or weights is made persistent."""
        for group in groups:
            registers = 64 if group.tiled else 32
            elements = USUAL_ELEMENTS if self.columns or group.tiled else 2 * USUAL_ELEMENTS
            if self.columns or group.holds:
                group, registers = self.persistent(group), LANE_REGISTERS // 3 - SPARE_REGISTERS
                if not group.jobs:
                    continue
            is_small = self.registers(group) <= registers and group.elements <= elements
            if (is_small or group.vectors == 1) and self.shared_bytes(group) <= SHARED_BYTES:
                yield group

    def tiled(self) -> Iterator[RowGroup]:
        """For short rows that start anywhere in a vector, the smallest groups first."""
        layout = self.layout
        if layout.rank != 2 or self.run != 1 or not layout.streams or layout.longest_viewed:
            return
        for threads in (n for n in GROUP_THREADS if n < WARP):
            vectors, groups = ceil_div(self.row_length // self.aligned, threads), BLOCK // threads
            holds = bool(self.weights) and threads > 1  # Or else a warp loads each as one.
            if groups * self.row_length * min(layout.streams) % VECTOR_BITS == 0:
                group = RowGroup(self.aligned, vectors, threads, groups=groups, holds=holds)
                yield group._replace(tiled=True, keeps=True, staged=True)

    def resident(self, width: int, blocks: int) -> Iterator[RowGroup]:
        """The groups that would hold a whole row in their registers."""
        vectors, skewed = self.row_length // width, self.row_length % width != 0
        # Otherwise the weights would be gathered for each row, or come from L2.
        changing = any(a & self.row and a & ~self.row for a in self.layout.broadcasts)
        holds = bool(self.weights) and (skewed or blocks > 1 or (changing and bool(self.columns)))
        least = 2 * WARP if blocks > 1 else 2 * width if skewed else min(vectors, 4)
        for threads in (n for n in GROUP_THREADS if n >= least):
            block = min(BLOCK, max(threads * power_of_two(self.run_length), WARP))
            groups = max(block // threads, 1) if blocks == 1 else 1
            each = ceil_div(vectors, threads * blocks)
            yield RowGroup(width, each, threads, blocks, groups=groups, holds=holds)

    def streaming(self, width: int) -> RowGroup | None:
        """A cluster fills the GPU with fewer rows, so few that a second pass finds them in L2.
        That is no gain to a program that waits for its own arithmetic."""
        rereads = self.passes > 1 and self.cost < 1.5 * sum(self.layout.streams)
        wanted = 8 if rereads else ceil_div(2 * self.device.multiprocessors, self.rows)
        most = max(min(wanted, self.row_length // (512 * 16)), 1)
        blocks = max(n for n in (1, *self.clusters) if n <= most)
        if self.rows * blocks < self.device.multiprocessors or self.row_length < 256 * width:
            return None
        vectors, threads = max(16 // width, 2), 256 if blocks == 1 else 512
        if blocks > 1 and len(self.layout.read) > 1:  # More blocks then fit, and hide the barriers.
            vectors, threads = 2 * vectors, threads // 2
        chunks = ceil_div(self.row_length // width, vectors * threads * blocks)
        return RowGroup(width, vectors, threads, blocks, chunks)

    def plan(self, group: RowGroup) -> Plan:
        layout, skewed = self.layout, self.row_length % group.width != 0
        runs, shares = self.rows // self.run_length, ceil_div(self.run_length, group.groups)
        if group.jobs:
            alike = group.width // gcd(group.width, group.groups * self.row_length)
            shares = min(shares, max(group.jobs // runs // alike, 1) * alike)
        compiled = "width", "vectors", "blocks", "chunks", "tiled", "holds", "keeps", "staged"
        spec = {name: getattr(group, name) for name in compiled} | {
            "fixed": True,
            "group_threads": group.threads,
            "threads": group.block_threads,
            "cluster": group.blocks if self.exchanged else 1,
            "row_length": self.row_length,
            "row_dims": self.row,
            "run_dims": self.run,
            "skewed": skewed,
        }
        grid = Grid(shares * runs * group.blocks, group.block_threads)
        geometry = *layout.divisors(layout.extents), shares
        sums = [(size_along(layout.extents, along), shares) for along in self.columns]
        return Plan("Rows", spec, (grid,), geometry, occupancy=group.occupancy).finished(sums)


def long_rows(graph: Graph, layout: Layout) -> Dims:
    """With no reduction, rows still pay if they are long and several inputs are broadcast: a
    thread then finds its row once, and not for each vector or element."""
    last, row_length = layout.inner(layout.rank - 1), layout.extents[-1]
    gathers = row_length % 8 != 0 and any(along & last for along in layout.broadcasts)
    is_long = 4096 <= row_length < LONGEST_ROW and layout.rank > 1 and layout.is_specialised
    suits = len(layout.broadcasts) >= 3 and min(layout.streams, default=0) >= 16
    if is_long and suits and not layout.sums and not gathers:
        return graph.every >> layout.origins[-1] << layout.origins[-1]
    return 0


def can_plan(graph: Graph, row: Dims, device: Device) -> bool:
    return RowPlanner(graph, Layout.of(graph), row, device).choose() is not None


def rereads(plan: Plan) -> bool:
    """Whether each pass reads a row again. Otherwise all of it is read before the first."""
    return plan.template == "Rows" and plan.spec["chunks"] > 1


def plan_rows(graph: Graph, layout: Layout, row: Dims, device: Device) -> Plan:
    planner = RowPlanner(graph, layout, row, device)
    group = planner.choose()
    assert group is not None
    return planner.plan(group)


class RowProgram(Program):
    """Passes over a row, and the work between them."""

    def __init__(self, graph: Graph, layout: Layout, row: Dims) -> None:
        self.row = row
        super().__init__(graph, layout)
        self._between = between_passes(graph, row)

    def is_sum(self, n: int) -> bool:
        return n in self.graph.reductions and self.graph.reductions[n].over != self.row

    def body(self) -> str:
        """A function for each pass, of one point, and then the function of a row."""
        graph, between = self.graph, self._between
        by_stage, ready = row_passes(graph, self.row), graph.stages(along_row(graph, self.row))
        bodies = []
        lines = ["[[maybe_unused]] constexpr bool Fast = false;", "[[maybe_unused]] FastPath fast;"]
        for n in sorted(between & self.inputs.keys()):
            lines.append(f"const auto v{n} = group.template statistic<{self.inputs[n]}>();")
        for stage in range(max(ready) + 1):
            lines += self.statements(n for n in between if ready[n] == stage)
            if stage in by_stage:
                body, *calls = self._pass(f"Pass{stage}", by_stage[stage])
                bodies.append(body)
                lines += calls
        for output, write in zip(self.outputs, graph.writes, strict=True):
            if not write.dims & self.row:
                lines.append(f"group.template store<{output}>(v{write.node});")
        signature = "static JAXOPS_FN void row(RowGroup& group)"
        return "".join(bodies) + function("class RowGroup", signature, lines)

    def _term(self, n: int) -> Term:
        """What a reduction takes."""
        args, reducer = self.graph.nodes[n].args, self.graph.reductions[n].reducer
        op, factors, dtype, _ = self.graph.nodes[args[0]]
        if reducer.cuda == "Plus" and dtype in FLOATS and isinstance(op, Op) and op.is_product:
            return f"Product<{self.type_of(n)}>", (factors[0], factors[-1])
        return self.type_of(n), args

    def _pass(self, name: str, row_pass: RowPass) -> Iterator[str]:
        """Its definition, and then the statements that run it."""
        graph = self.graph
        totals, sinks = {}, []
        terms: list[Term] = []  # What each sink takes.
        for n in row_pass.reductions:
            kind, parts = self._term(n)
            totals[n] = f"Running<{graph.reductions[n].reducer.cuda}, {self.type_of(n)}, {kind}>"
            sinks.append(f"total{n}")
            terms.append((f"{totals[n]}::Value", parts))
        for i in row_pass.writes:
            n = graph.writes[i].node
            kind, parts = self._term(n) if self.is_sum(n) else (self.type_of(n), (n,))
            sinks.append(f"group.template sink<{self.outputs[i]}, {kind}>()")
            terms.append((kind, parts))

        known = self._between | self.inputs.keys()
        needed = graph.ancestors((n for _, parts in terms for n in parts), known)
        given, inside = sorted(needed & self._between), needed - self._between
        reads = sorted(inside & self.inputs.keys())
        classes = "".join(f"class V{n}, " for n in given)
        members = "".join(f"  V{n} v{n};\n" for n in given)
        at = self.point_function("JAXOPS_FN void at", map(self.variable, reads), inside, terms)
        yield f"  template <{classes}class = void>\n  struct {name} {{\n{members}{at}\n  }};\n\n"

        yield from (f"{running} total{n};" for n, running in totals.items())
        types = ", ".join(f"decltype(v{n})" for n in given)
        values = ", ".join(f"v{n}" for n in given)
        arguments = ", ".join([f"{name}<{types}>{{{values}}}", *sinks])
        yield f"group.template pass<{', '.join(self.inputs[n] for n in reads)}>({arguments});"
        if totals:
            yield f"group.combine({', '.join(f'total{n}' for n in totals)});"
        yield from (f"const auto v{n} = total{n}.result();" for n in totals)

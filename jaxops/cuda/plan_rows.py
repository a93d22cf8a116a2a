"""Plans for lib/kernels/rows.cuh. docs/architecture.md has the rules as a table, with timings."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from math import gcd
from typing import NamedTuple

from jaxops.cuda.device import H200, Device
from jaxops.cuda.layout import WARP, Layout, power_of_two
from jaxops.cuda.plan import SHARED_BYTES, VECTOR_BITS, Plan, Stage
from jaxops.cuda.sweeps import along_row, repeated_cost, sweeps
from jaxops.ir.domain import Dims, ceil_div, size_along
from jaxops.ir.graph import Graph

TEAMS = 1, 2, 4, 8, 16, *range(WARP, 641, WARP)  # Their threads in one block.
BLOCK = 128  # The threads that small teams fill a block with.
CLUSTERS = 2, 4, 8

SCHEDULERS, LANE_REGISTERS = 4, 512  # Of a multiprocessor; and of each lane of a scheduler.
SPARE_REGISTERS, LONG_SPARE_REGISTERS = 52, 72  # What a walking thread needs besides its elements.
COSTLY = 60  # From this cost on, a program needs the second to work on several packs.
WORTH_KEEPING = 4  # The cost from which a value is not worked out again in a later sweep.
MOST_BLOCKS, MOST_CLUSTERED_BLOCKS = 16, 8  # That a multiprocessor runs at once.
WIDEST = 2**30  # Columns are counted in 32 bits.
USUAL_ELEMENTS = 32  # Of a thread.


class ByRows(NamedTuple):
    """Asks for this template."""

    dims: Dims  # Those of the graph that make a row: its innermost.


@dataclass(frozen=True)
class Team:
    """How threads share a row. lib/kernels/team.cuh and rows.cuh describe most of the fields."""

    lanes: int
    packs: int
    threads: int  # In one block.
    blocks: int = 1
    chunks: int = 1
    teams: int = 1  # In one block.
    tiled: bool = False
    holds: bool = False
    keeps: bool = False
    staged: bool = False
    occupancy: int = 0  # If teams walk along many rows, the blocks that a multiprocessor holds.
    jobs: int = 0  # How many blocks or clusters walk.

    @property
    def elements(self) -> int:
        return self.lanes * self.packs


class RowPlanner:
    def __init__(self, graph: Graph, layout: Layout, rows: ByRows, device: Device) -> None:
        self.layout, self.device = layout, device
        self.clusters = CLUSTERS if device.has_clusters else ()
        self.row = layout.merged(rows.dims)
        self.width = size_along(layout.extents, self.row)
        self.rows = layout.size // self.width
        self.columns = [along for _, along in layout.sums if along & self.row]  # Their sums.
        self.run = layout.every & ~self.row & ~(self.columns[0] if self.columns else 0)
        self.length = size_along(layout.extents, self.run)
        self.sweeps, self.combines = (
            len(sweeps(graph, rows.dims)),
            bool(along_row(graph, rows.dims)),
        )
        self.weights = sum(bool(along & self.row) for along in layout.broadcasts)
        self.cost, self.exchanged = graph.cost, len(along_row(graph, rows.dims))
        self.repeated_cost = repeated_cost(graph, rows.dims)
        self.vector = VECTOR_BITS // max([16, *layout.streams])
        self.aligned = gcd(self.vector, layout.extents[-1])

    def choose(self) -> Team | None:
        """None if rounds of other kernels are better."""
        if self.width >= WIDEST:
            return None
        can_skew = self.row.bit_count() == 1 and (self.run.bit_count() <= 1 or not self.columns)
        is_awkward = 2 * self.aligned < self.vector
        lanes = (
            self.vector
            if is_awkward and can_skew and self.width >= 16 * self.vector
            else self.aligned
        )
        if not self.combines:
            return Team(lanes, 2, 256, blocks=ceil_div(self.width // lanes, 2 * 256))
        is_short = self.aligned < self.vector and self.width < 2 * WARP
        if (is_awkward or is_short) and (tiled := list(self.tiled())):
            return min(tiled, key=lambda x: 0 < x.occupancy < 3)
        if self.sweeps == 1 and not self.columns and self.width > 256 * USUAL_ELEMENTS:
            return self.streaming(lanes)
        teams = [team for n in (1, *self.clusters) for team in self.resident(lanes, n)]
        if team := self.best_for_one_row([each for each in teams if not each.jobs]):
            has_room = team.threads <= 256 and team.elements <= 40
            return replace(team, keeps=has_room and self.repeated_cost >= WORTH_KEEPING)
        if walkers := [each for each in teams if each.jobs]:
            return max(walkers, key=self.merit)
        return None if self.columns else self.streaming(lanes)

    def best_for_one_row(self, teams: list[Team]) -> Team | None:
        """Blocks must be small enough that some load while others compute, and the fewest serve."""
        usual = [
            x for x in teams if x.threads <= (512 if self.weights else 256) and x.elements <= 40
        ]
        # Two blocks of 512 fit a multiprocessor only with a single array to read.
        large = [
            x for x in teams if x.threads <= 512 and len(self.layout.read) == 1 and not self.weights
        ]
        return min(
            usual or large,
            key=lambda x: (x.blocks, -min(self.used(x), 0.89), abs(x.elements - USUAL_ELEMENTS)),
            default=None,
        )

    def merit(self, team: Team) -> tuple[float, ...]:
        """Of a team that walks. Threads hide the latency of arithmetic, which a long program has
        more of; blocks, that of a barrier; and the rows in flight, that of memory."""
        threads = team.occupancy * team.teams * team.threads * self.used(team)
        enough = 512 if self.cost >= COSTLY else 256
        rows = team.jobs * team.teams
        return min(threads, enough), min(team.occupancy, 3), rows, self.used(team), team.occupancy

    def used(self, team: Team) -> float:
        return self.width / (team.elements * team.threads * team.blocks)

    def registers(self, team: Team) -> float:
        """Those that a thread's elements take."""
        read = team.packs * sum(max(n * team.lanes / 32, 1) for n in self.layout.read)
        kept = len(self.columns) * self.layout.total_bytes / 4 + team.holds * self.weights
        return read + kept * team.elements

    def walking(self, team: Team) -> Team:
        """With as many blocks as the GPU holds at once."""
        spare = LONG_SPARE_REGISTERS if self.cost >= COSTLY and team.packs > 1 else SPARE_REGISTERS
        warps = SCHEDULERS * int(LANE_REGISTERS / (self.registers(team) + spare))
        device, staged = self.device, replace(team, staged=True)
        can_copy = team.lanes * min(self.layout.read, default=0) >= 32
        team = staged if can_copy and self.shared_bytes(staged) <= SHARED_BYTES else team

        most = MOST_BLOCKS if team.blocks == 1 else MOST_CLUSTERED_BLOCKS
        if device.shared_bytes < H200.shared_bytes:  # There, registers nearly always run out first.
            most = min(most, device.blocks_with(self.shared_bytes(team)))
        occupancy = min(min(warps * WARP, device.threads) // (team.threads * team.teams), most)
        usable = device.multiprocessors if team.blocks <= 2 else device.clustered_multiprocessors
        jobs = usable * occupancy // team.blocks
        return replace(team, keeps=True, occupancy=occupancy, jobs=jobs)

    def shared_bytes(self, team: Team) -> int:
        layout, threads = self.layout, team.threads * team.teams
        if team.tiled:
            total = team.teams * self.width * sum(layout.streams) // 8
        else:
            total = team.staged * threads * team.elements * sum(layout.read) // 8
        if self.columns and team.teams > 1:
            total += team.teams * self.width * layout.total_bytes
        return total + 16 * self.exchanged * threads * team.blocks // WARP + 16

    def fits(self, team: Team, walks: bool) -> bool:
        registers = LANE_REGISTERS // 3 - SPARE_REGISTERS if walks else 64 if team.tiled else 32
        elements = USUAL_ELEMENTS if self.columns or team.tiled else 2 * USUAL_ELEMENTS
        is_small = team.packs == 1 or (
            self.registers(team) <= registers and team.elements <= elements
        )
        return is_small and self.shared_bytes(team) <= SHARED_BYTES and bool(team.jobs) == walks

    def tiled(self) -> Iterator[Team]:
        """For short rows that start anywhere in a vector, the smallest teams first."""
        layout = self.layout
        if layout.rank != 2 or self.run != 1 or not layout.streams or layout.longest_viewed:
            return
        for threads in (n for n in TEAMS if n < WARP):
            packs = ceil_div(self.width // self.aligned, threads)
            team = Team(
                self.aligned,
                packs,
                threads,
                teams=BLOCK // threads,
                tiled=True,
                holds=bool(self.weights) and threads > 1,  # Or else a warp loads each as one.
                keeps=True,
                staged=True,
            )
            team = self.walking(team) if (walks := bool(self.columns) or team.holds) else team
            is_whole = team.teams * self.width * min(layout.streams) % VECTOR_BITS == 0
            if is_whole and self.fits(team, walks):
                yield team

    def resident(self, lanes: int, blocks: int) -> Iterator[Team]:
        """The teams that can hold a row in their registers."""
        packs, skewed = self.width // lanes, self.width % lanes != 0
        # Otherwise the weights would be gathered for each row, or come from L2.
        changing = any(a & self.row and a & ~self.row for a in self.layout.broadcasts)
        holds = bool(self.weights) and (skewed or blocks > 1 or (changing and bool(self.columns)))
        least = 2 * WARP if blocks > 1 else 2 * lanes if skewed else min(packs, 4)
        for threads in (n for n in TEAMS if n >= least):
            block = min(BLOCK, max(threads * power_of_two(self.length), WARP))
            teams = max(block // threads, 1) if blocks == 1 else 1
            team = Team(
                lanes, ceil_div(packs, threads * blocks), threads, blocks, 1, teams, holds=holds
            )
            team = self.walking(team) if (walks := bool(self.columns) or holds) else team
            if self.fits(team, walks):
                yield team

    def streaming(self, lanes: int) -> Team | None:
        """A cluster fills the GPU with fewer rows, so few that a second sweep finds them in L2.
        That is no gain to a program that waits for its own arithmetic."""
        rereads = self.sweeps > 1 and self.cost < 1.5 * sum(self.layout.streams)
        wanted = 8 if rereads else ceil_div(2 * self.device.multiprocessors, self.rows)
        most = max(min(wanted, self.width // (512 * 16)), 1)
        blocks = max(n for n in (1, *self.clusters) if n <= most)
        if self.rows * blocks < self.device.multiprocessors or self.width < 256 * lanes:
            return None
        packs, threads = max(16 // lanes, 2), 256 if blocks == 1 else 512
        return Team(
            lanes, packs, threads, blocks, ceil_div(self.width // lanes, packs * threads * blocks)
        )

    def plan(self, team: Team) -> Plan:
        layout, skewed = self.layout, self.width % team.lanes != 0
        runs, shares = self.rows // self.length, ceil_div(self.length, team.teams)
        if team.jobs:
            alike = team.lanes // gcd(team.lanes, team.teams * self.width)
            shares = min(shares, max(team.jobs // runs // alike, 1) * alike)
        spec = {
            name: n
            for name, n in asdict(team).items()
            if name not in ("threads", "teams", "occupancy", "jobs")
        }
        spec |= {
            "fixed": True,
            "team": team.threads,
            "threads": team.threads * team.teams,
            "cluster": team.blocks if self.combines else 1,
            "width": self.width,
            "row_dims": self.row,
            "run_dims": self.run,
            "skewed": skewed,
        }
        stage = Stage(shares * runs * team.blocks, team.threads * team.teams)
        geometry = *layout.divisors(layout.extents), shares
        plan = Plan("Rows", spec, (stage,), geometry, occupancy=team.occupancy)
        return plan.finished(
            [(size_along(layout.extents, along), shares) for along in self.columns]
        )


def long_rows(graph: Graph, layout: Layout) -> ByRows | None:
    """With no reduction, rows still pay if they are long and several inputs are broadcast: a
    thread then finds its row once, and not for each pack or lane."""
    last, width = layout.inner(layout.rank - 1), layout.extents[-1]
    gathers = width % 8 != 0 and any(along & last for along in layout.broadcasts)
    suits = (
        4096 <= width < WIDEST
        and len(layout.broadcasts) >= 3
        and min(layout.streams, default=0) >= 16
    )
    if suits and layout.rank > 1 and layout.is_large and not layout.sums and not gathers:
        return ByRows(graph.every >> layout.origins[-1] << layout.origins[-1])
    return None


def can_plan(graph: Graph, rows: ByRows, device: Device) -> bool:
    return RowPlanner(graph, Layout.of(graph), rows, device).choose() is not None


def plan_rows(graph: Graph, layout: Layout, rows: ByRows, device: Device) -> Plan:
    planner = RowPlanner(graph, layout, rows, device)
    team = planner.choose()
    assert team is not None
    return planner.plan(team)

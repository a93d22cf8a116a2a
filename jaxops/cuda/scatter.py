"""The planner and the emitter for lib/kernels/scatter.cuh, and its launches."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from math import gcd, prod
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from jaxops.cuda import record, runtime
from jaxops.cuda.device import Device
from jaxops.cuda.layout import THREADS, Layout, power_of_two
from jaxops.cuda.plan import UNROLLED_COST, VECTOR_BITS, Grid, Plan
from jaxops.cuda.program import Program, spell_view
from jaxops.cuda.source import source
from jaxops.ir.domain import Dims, Shape, ceil_div, shape_along, size_along
from jaxops.ir.graph import Builder, Graph, Reducer
from jaxops.ir.printer import show
from jaxops.ir.types import I32, DType, bits, register, spell
from jaxops.ir.views import Stride, grain_of, steps_of, strides_of

LATER_LAUNCH = "jaxops_scatter_ends"
# A chunk passes on two entries, so a launch leaves a list of at most 1/16 of its own length.
SHORTEST_CHUNK, LONGEST_CHUNK = 32, 256
FEWEST_THREADS = 1 / 4  # Of those that the GPU holds. Each has a batch of loads in flight.
BATCH_BITS, LONGEST_BATCH = 1024, 8
CLEARED = 4  # Vectors for each thread.


class Target(NamedTuple):
    """The table that a scatter writes. The template describes most of the fields.

    Attributes:
        keyed: Its axes that a key counts through. The others are the columns.
    """

    shape: Shape
    keyed: Dims
    dtype: DType
    rounded: DType
    reducer: Reducer
    has_base: bool

    def strides(self, axes: Dims) -> list[Stride]:
        return strides_of(shape_along(self.shape, axes), steps_of(self.shape))

    @property
    def columns(self) -> int:
        return size_along(self.shape, ~self.keyed)


class Job(NamedTuple):
    """What one launch does.

    Attributes:
        graph: Its one store is the terms.
        entries: The dimensions that they count through.
        place: The type of their first places, if a sort has moved them.
        is_first: Whether no launch has written the table yet.
    """

    name: str
    graph: Graph
    entries: Dims
    target: Target
    key: DType
    place: DType | None
    is_first: bool = True

    @property
    def clears(self) -> bool:
        """If so, the table is no operand."""
        return self.is_first and not self.target.has_base

    @property
    def lists(self) -> list[jax.ShapeDtypeStruct]:
        """The keys, and any places."""
        shape = (size_along(self.graph.space, self.entries),)
        return [jax.ShapeDtypeStruct(shape, t) for t in (self.key, self.place) if t is not None]


class Launch(NamedTuple):
    graph: Graph
    plan: Plan
    attributes: record.Attributes
    results: list[jax.ShapeDtypeStruct]  # The table, and the keys and terms that it passes on.


def place_type(count: int) -> DType:
    """XLA sorts just two arrays only if their places are an int32 iota."""
    return I32 if count < 2**31 else np.dtype("int64")


def key_type(slices: int) -> DType:
    """Its last value is for terms that are dropped. XLA sorts 16 bits in a third to two thirds of
    the time."""
    return np.dtype("uint16") if slices < 2**16 else place_type(slices)


class ScatterProgram(Program):
    """Its operands are the graph's, the keys, any places, and the table unless it clears that."""

    def __init__(self, job: Job) -> None:
        graph, target = job.graph, job.target
        layout = Layout.of(graph, apart=job.entries)
        longest = max(layout.longest_viewed, prod(target.shape))
        super().__init__(graph, replace(layout, longest_viewed=longest))
        keys = len(graph.loads)
        table = keys + len(job.lists) + (not job.clears)
        types = map(spell, (target.dtype, target.rounded, register(target.rounded)))
        views = (spell_view(target.strides(axes)) for axes in (target.keyed, ~target.keyed))
        numbers = spell(job.key), spell(job.lists[-1].dtype)
        arguments = table, *types, target.reducer.cuda, *views, *numbers
        buffers = keys, keys + 1, table + 1, table + 2
        self.outputs = [f"Scattered<{', '.join(map(str, (*arguments, *buffers)))}>"]


def plan_scatter(job: Job, layout: Layout, device: Device) -> tuple[Plan, int]:
    """With the entries that it passes on. Long chunks keep those few."""
    target, last = job.target, layout.inner(layout.rank - 1)
    entries = layout.merged(job.entries) if job.entries else 0
    slices = (step for _, step in target.strides(target.keyed))
    grain = 1 if entries & last else grain_of(target.strides(~target.keyed), *slices)
    widest = max(
        bits(x) for x in (target.dtype, *(y.dtype for y in layout.inputs if y.along & last))
    )
    width = gcd(VECTOR_BITS // widest, layout.extents[-1], grain)
    loaded = sum(bits(x.dtype) * (width if x.along & last else 1) for x in layout.inputs)
    loaded += target.has_base * bits(target.dtype) * width
    batch = min(BATCH_BITS / max(loaded, 1), UNROLLED_COST / (job.graph.cost * width + 1))

    count, vectors = size_along(layout.extents, entries), target.columns // width
    chunk = power_of_two(count * vectors / (FEWEST_THREADS * device.resident_threads))
    chunk = count if count <= 2 * SHORTEST_CHUNK else min(max(chunk, SHORTEST_CHUNK), LONGEST_CHUNK)
    chunks, threads = ceil_div(count, chunk), THREADS // 2
    spec = {
        "fixed": False,
        "threads": threads,
        "width": width,
        "vectors": power_of_two(min(batch, LONGEST_BATCH)),
        "vector_dims": last if width > 1 else 0,
        "entry_dims": entries,
        "permuted": job.place is not None,
        "has_base": target.has_base,
        "cleared": CLEARED,
    }
    grid, elements = Grid(ceil_div(chunks * vectors, threads), threads), prod(target.shape)
    geometry = *layout.divisors([*layout.extents, vectors]), chunk, elements
    plan = Plan("Scatter", spec, (grid,), geometry)
    if job.clears:
        blocks = ceil_div(elements * bits(target.dtype), CLEARED * VECTOR_BITS * threads)
        plan = plan._replace(before="Clear", grids=(Grid(blocks, threads), grid))
    return plan, 2 * chunks if chunks > 1 else 0


@functools.lru_cache(maxsize=1024)
def describe(job: Job, device: Device) -> list[Launch]:
    """The first launch works out the terms. Each other one takes the list that the last left."""
    program, target = ScatterProgram(job), job.target
    plan, left = plan_scatter(job, program.layout, device)
    table = jax.ShapeDtypeStruct(target.shape, target.dtype)
    terms = jax.ShapeDtypeStruct((left, target.columns), register(target.rounded))
    results = [table, jax.ShapeDtypeStruct((left,), job.key), terms]
    buffers = [*program.arrays_read, *job.lists, *[table] * (not job.clears), *results]
    text = source(job.name, program, plan, len(buffers))
    attributes = record.attributes(job.name, text, plan.grids, buffers, plan.geometry)
    first = Launch(job.graph, plan, attributes, results)
    if not left:
        return [first]
    builder = Builder(terms.shape)
    graph = builder.finish([(builder.load(0, terms.dtype, -1), terms.dtype, -1)])
    later = Job(LATER_LAUNCH, graph, 1, target, job.key, place=None, is_first=False)
    return [first, *describe(later, device)]


def launch(job: Job, device: Device, operands: Sequence[Array], prefetch: bool) -> Array:
    record.require_to_run([job.graph], device)
    for each in describe(job, device):
        if prefetch:
            runtime.prefetch(each.attributes, device)
        record.dump(each.attributes, each.plan, functools.partial(show, each.graph))
    return _custom_calls(job, device, *operands)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _custom_calls(job: Job, device: Device, *operands: Array) -> Array:
    """Each launch writes into the same table."""
    for graph, plan, attributes, results in describe(job, device):
        layouts = [view.order or None for view in graph.views_read]
        table, keys, terms = record.call(
            attributes,
            operands,
            results,
            input_layouts=layouts + [None] * len(operands[len(layouts) :]),
            input_output_aliases={} if plan.before else {len(operands) - 1: 0},
        )
        operands = terms, keys, table
    return jax.lax.optimization_barrier(table)

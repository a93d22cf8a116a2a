"""The planner and the emitter for lib/kernels/scatter.cuh, and its launches."""

import functools
from collections.abc import Iterator, Sequence
from math import gcd, prod
from typing import Any, NamedTuple

import jax
from jax import Array

from jaxops.cuda import record, runtime
from jaxops.cuda.device import Device
from jaxops.cuda.layout import THREADS, Layout, power_of_two
from jaxops.cuda.plan import VECTOR_BITS, Grid, Plan, limits
from jaxops.cuda.program import Program, spell_view
from jaxops.cuda.source import source
from jaxops.ir.domain import Dims, Shape, ceil_div, size_along
from jaxops.ir.graph import Builder, Graph, Reducer
from jaxops.ir.printer import show
from jaxops.ir.types import U32, U64, DType, bits, register, spell
from jaxops.ir.views import Stride

LATER_LAUNCH = "jaxops_scatter_ends"
# A chunk passes on two entries, so a launch leaves a list of at most 1/16 of its own length.
SHORTEST_CHUNK, LONGEST_CHUNK = 32, 256
BITS_IN_FLIGHT, MOST_IN_FLIGHT = 1024, 8  # Of one thread; and its entries.


class Table(NamedTuple):
    """What a scatter writes. `Table` in the template describes the rest.

    Attributes:
        within: The strides of a slice, the innermost first.
        grain: How many consecutive elements of a slice are always one aligned vector.
    """

    shape: Shape
    dtype: DType
    rounded: DType
    reducer: Reducer
    has_base: bool
    within: tuple[Stride, ...]
    grain: int

    @property
    def columns(self) -> int:
        return prod(extent for extent, _ in self.within)


class Launch(NamedTuple):
    graph: Graph
    plan: Plan
    attributes: record.Attributes
    results: list[jax.ShapeDtypeStruct]  # The table, and the keys and terms that it passes on.


def key_type(table: Shape, entries: int) -> DType:
    """It holds an entry's number, or any offset in the table and one more."""
    return U32 if max(prod(table), entries) < 2**32 else U64


class ScatterProgram(Program):
    """Of a graph whose one store is the terms."""

    def __init__(self, graph: Graph, entries: Dims, table: Table, key: DType, is_ordered: bool):
        super().__init__(graph, Layout.of(graph, apart=entries))
        types = map(spell, (table.dtype, table.rounded, register(table.rounded)))
        self.outputs = [
            f"Table<{len(graph.loads)}, {spell(key)}, {is_ordered:d}, {', '.join(types)}, "
            f"{table.reducer.cuda}, {table.has_base:d}, {spell_view(table.within)}>"
        ]


def plan_scatter(layout: Layout, entries: Dims, table: Table, cost: int, device: Device) -> Plan:
    """Chunks are as long as leaves the GPU a quarter full of threads, each with several loads in
    flight. That keeps the next list short."""
    last = layout.inner(layout.rank - 1)
    widest = min(limits(layout, cost, device)[0], VECTOR_BITS // bits(table.dtype))
    width = 1 if entries & last else gcd(widest, layout.extents[-1], table.grain)
    streamed = sum(bits(x.dtype) * (width if x.along & last else 1) for x in layout.inputs)
    in_flight = min(BITS_IN_FLIGHT / max(streamed, 1), MOST_IN_FLIGHT, 512 / (cost * width + 1))

    count, vectors = size_along(layout.extents, entries), table.columns // width
    chunk = power_of_two(4 * count * vectors / device.resident_threads)
    chunk = min(max(chunk, SHORTEST_CHUNK), LONGEST_CHUNK)
    chunk = count if count <= 2 * SHORTEST_CHUNK else chunk
    spec = {
        "fixed": False,
        "threads": THREADS // 2,
        "width": width,
        "vectors": power_of_two(in_flight),
        "vector_dims": last * (width > 1),
        "entry_dims": entries,
    }
    grid = Grid(ceil_div(ceil_div(count, chunk) * vectors, spec["threads"]), spec["threads"])
    return Plan("Scatter", spec, (grid,), (*layout.divisors([*layout.extents, vectors]), chunk))


@functools.lru_cache(maxsize=1024)
def describe(
    name: str, graph: Graph, entries: Dims, table: Table, is_ordered: bool, device: Device
) -> list[Launch]:
    """The first launch works out the terms. Each other one takes the list that the last left."""
    key = key_type(table.shape, size_along(graph.space, entries))

    def launches(name: str, graph: Graph, entries: Dims, is_ordered: bool) -> Iterator[Launch]:
        program = ScatterProgram(graph, entries, table, key, is_ordered)
        along = program.layout.merged(entries) if entries else 0
        plan = plan_scatter(program.layout, along, table, graph.cost, device)
        count = size_along(graph.space, entries)
        left = 2 * ceil_div(count, plan.geometry[-1]) * (count > plan.geometry[-1])
        terms = jax.ShapeDtypeStruct((left, table.columns), register(table.rounded))
        stored = jax.ShapeDtypeStruct(table.shape, table.dtype)
        results = [stored, jax.ShapeDtypeStruct((left,), key), terms]
        sorting = [jax.ShapeDtypeStruct((count,), key)] * (1 + is_ordered)
        buffers = [*program.arrays_read, *sorting, stored, *results]
        text = source(name, program, plan, len(buffers))
        attributes = record.attributes(name, text, plan.grids, buffers, plan.geometry)
        yield Launch(graph, plan, attributes, results)
        if left:
            builder = Builder(terms.shape)
            listed = builder.load(0, terms.dtype, builder.every)
            graph = builder.finish([(listed, terms.dtype, builder.every)])
            yield from launches(LATER_LAUNCH, graph, 1, False)

    return list(launches(name, graph, entries, is_ordered))


def launch(
    name: str,
    graph: Graph,
    entries: Dims,
    table: Table,
    device: Device,
    operands: Sequence[Array],
    sorting: Sequence[Array],
    base: Array,
    prefetch: bool = False,
) -> Array:
    """`sorting` is the entries' keys in order, and unless they came so, the entry that each is."""
    record.require_to_run([graph], device)
    how = name, graph, entries, table, len(sorting) > 1, device
    for each in describe(*how):
        if prefetch:
            runtime.prefetch(each.attributes, device)
        record.dump(each.attributes, each.plan, functools.partial(show, each.graph))
    return _custom_calls(how, *operands, *sorting, base)


@functools.partial(jax.jit, static_argnums=0)
def _custom_calls(how: tuple[Any, ...], *operands: Array) -> Array:
    """Each launch writes into the same table, which is its last operand."""
    for graph, _, attributes, results in describe(*how):
        layouts = [view.order or None for view in graph.views_read]
        table, keys, terms = record.call(
            attributes,
            operands,
            results,
            input_layouts=layouts + [None] * len(operands[len(layouts) :]),
            input_output_aliases={len(operands) - 1: 0},
        )
        operands = terms, keys, table
    return jax.lax.optimization_barrier(table)

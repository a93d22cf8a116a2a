"""Launches a graph as one kernel."""

import functools
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxops.cuda import record, runtime
from jaxops.cuda.device import Device
from jaxops.cuda.layout import Layout
from jaxops.cuda.loop.arrays import Arrays
from jaxops.cuda.loop.plan import Planner
from jaxops.cuda.loop.program import LoopProgram
from jaxops.cuda.map import plan_map
from jaxops.cuda.plan import Plan
from jaxops.cuda.program import Program
from jaxops.cuda.reduce import plan_reduce
from jaxops.cuda.rows import RowProgram, long_rows, plan_rows
from jaxops.cuda.source import source
from jaxops.ir.domain import Domain, Shape
from jaxops.ir.graph import Graph
from jaxops.ir.printer import show
from jaxops.ir.types import MASKS, register
from jaxops.ir.views import PLAIN, Margins, View


class Call(NamedTuple):
    plan: Plan
    attributes: dict[str, Any]
    results: list[jax.ShapeDtypeStruct]  # The kernel's outputs, and then its scratch space.
    read: Sequence[View] = ()
    written: Sequence[View] = ()
    finish: Callable[[Sequence[jax.Array]], list[jax.Array]] = list  # XLA's work on the outputs.


def plan(graph: Graph, layout: Layout, device: Device) -> Plan:
    """Of a graph that is taken neither by rows nor as a loop."""
    return (plan_reduce if layout.sums else plan_map)(layout, graph.cost, device)


@functools.lru_cache(maxsize=1024)
def describe(name: str, graph: Graph, device: Device, domain: Domain) -> Call:
    """The domain chooses the template."""
    if domain.sequential:
        return _describe_loop(name, Arrays(graph), device)
    layout = Layout.of(graph)
    if row := domain.row or long_rows(graph, layout):
        program = RowProgram(graph, layout, row)
        return describe_plan(name, program, plan_rows(graph, layout, row, device))
    return describe_plan(name, Program(graph, layout), plan(graph, layout, device))


def describe_plan(name: str, program: Program, chosen: Plan) -> Call:
    graph = program.graph
    # The first write of each store tells the shape of its array.
    stored = [next(writes) for _, writes in groupby(graph.writes, lambda write: write.store)]

    results = [program.array(write.dtype, write.dims, write.view) for write in stored]
    totals = [register(graph.nodes[graph.writes[i].node].dtype) for i in program.sums]
    for size, dtype in zip(chosen.scratch, totals, strict=True):
        results.append(jax.ShapeDtypeStruct((size,), dtype))

    attributes = _attributes(name, program, chosen, [*program.arrays_read, *results])
    return Call(chosen, attributes, results, graph.views_read, [write.view for write in stored])


def _describe_loop(name: str, arrays: Arrays, device: Device) -> Call:
    planner = Planner(arrays)
    program = LoopProgram(arrays, planner.gathered)
    chosen = planner.plan(program.layout, device)
    attributes = _attributes(name, program, chosen, [*arrays.read, *arrays.written])
    views = [PLAIN] * len(arrays.read), [PLAIN] * len(arrays.written)
    return Call(chosen, attributes, arrays.written, *views, arrays.finished)


def _attributes(
    name: str, program: Program, chosen: Plan, buffers: Sequence[jax.ShapeDtypeStruct]
) -> dict[str, Any]:
    text = source(name, program, chosen, len(buffers))
    return record.attributes(name, text, chosen.grids, buffers, chosen.geometry)


def launch(
    name: str,
    graph: Graph,
    device: Device,
    domain: Domain,
    operands: Sequence[jax.Array],
    overwrites: tuple[tuple[int, int], ...] = (),
    prefetch: bool = False,
) -> list[jax.Array]:
    """Runs a graph that one kernel can hold, on one device, over a space that is not empty.

    There is an operand for each load, and a mask comes back as a vector of bytes.

    Args:
        overwrites: Operands, each with the output that takes its memory.
        prefetch: Whether the kernel starts to compile at once, while JAX and XLA work on the rest
            of the program.
    """
    record.require_to_run([graph], device)
    chosen, attributes, _, _, written, finish = describe(name, graph, device, domain)
    if prefetch:
        runtime.prefetch(attributes, device)
    record.dump(attributes, chosen, lambda: show(graph, domain))
    values = _custom_call(name, graph, device, domain, overwrites, *operands)
    outputs = [_with_margins(*each, graph.space) for each in zip(values, written, strict=True)]
    if not operands:
        return outputs
    # XLA would have `x.at[1:].set(f(x[:-1]))` write into x while the kernel still reads it. It
    # looks through bitcasts, so that holds for a result of any type. Only a mask is safe, since no
    # user sees one, and a scan's kernels may write theirs straight into its stack.
    masks = {write.store for write in graph.writes if write.dtype in MASKS}
    return finish(
        [y if j in masks else jax.lax.optimization_barrier(y) for j, y in enumerate(outputs)]
    )


# As a function of the module, a kernel's source stands there once, however often it is launched.
# The barriers stay outside it. Otherwise XLA's schedule breaks ties among the readers of a result
# the other way round, so that a weight's gradient waits and holds memory.
@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3, 4))
def _custom_call(
    name: str, graph: Graph, device: Device, domain: Domain, overwrites: Any, *operands: jax.Array
) -> list[jax.Array]:
    _, attributes, results, read, written, _ = describe(name, graph, device, domain)
    # In these layouts, the transposes that XLA has beside the call move nothing.
    values = record.call(
        attributes,
        operands,
        results,
        input_layouts=[view.order or None for view in read],
        output_layouts=[view.order or None for view in written]
        + [None] * len(results[len(written) :]),
        input_output_aliases=dict(overwrites),
    )
    return list(values[: len(written)])


def _with_margins(array: jax.Array, view: View, space: Shape) -> jax.Array:
    """XLA writes the zeros outside the kernel's windows, in place. Unrolled axes have no gaps."""
    for d, length, start in (window for window in view.windows if space[window.dimension] != 1):
        array = Margins(start, length - start - space[d]).filled(array, jnp.zeros_like(array), d)
    return array

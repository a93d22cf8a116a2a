"""Runs a graph as kernels, on one device's share of its space."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops.cuda import call
from jaxops.cuda.device import Device
from jaxops.cuda.rows import along_row, rereads, row_passes
from jaxops.ir import scalar
from jaxops.ir.domain import Dims, axes_of, shape_along
from jaxops.ir.graph import Builder, Graph, Iota, Load, Node, Reduce, Store, Value, Write
from jaxops.ir.indexing import Scatter
from jaxops.ir.types import MASKS, U64, DType, register, size_in_bytes
from jaxops.ir.views import View
from jaxops.lowering import scatter, xla
from jaxops.lowering.space import Space, names_of
from jaxops.passes.stages import Stage, array_of, split


@dataclass(frozen=True)
class Launcher:
    name: str  # The kernels'.
    device: Device
    prefetch: bool = False
    spent: frozenset[int] = frozenset()  # Operands that nothing is likely to read afterwards.
    # Whether devices exchange 16-bit totals in float32, as operators promise, and not as XLA does.
    sends_wide: bool = True

    def __call__(
        self, graph: Graph, space: Space, operands: Sequence[Array], mesh: Any = None
    ) -> list[Array]:
        """With a `mesh`, the operands and the results are this device's shards."""
        shard = space.shard(mesh)
        with jax.enable_x64(True):  # Scratch space and coordinates may need it.
            graph, operands = _counting_from_shard(graph, space, shard, operands)
            graph, stages = split(graph, shard.shape, self.device)
            numbers = {
                array_of(graph, n): node.op.operand
                for n, node in enumerate(graph.nodes)
                if isinstance(node.op, Load)
            }
            arrays = {x: operands[i] for x, i in numbers.items()}
            for k, stage in enumerate(stages):
                given = [arrays[each] for each in stage.operands]
                needed = *graph.stores, *(x for later in stages[k + 1 :] for x in later.operands)
                free = self.spent.difference(map(numbers.get, needed))
                spent = {x for x in stage.operands if numbers.get(x) in free}
                results = self._run(stage, space, shard, given, spent)
                arrays.update(zip(stage.results, results, strict=True))
        return [arrays[store] for store in graph.stores]

    def _run(
        self,
        stage: Stage,
        space: Space,
        shard: Space,
        operands: Sequence[Array],
        spent: set[Store],
    ) -> list[Array]:
        def across(node: Node) -> tuple[Any, ...]:
            dims = node.op.across if isinstance(node.op, Reduce) else node.visited & ~node.dims
            return tuple(name for d in axes_of(dims) for name in names_of(space.partitions[d]))

        def conclude(node: Node, total: Array) -> Array:
            if not isinstance(node.op, Reduce | Scatter) or not across(node):
                return total
            sent = total if self.sends_wide else total.astype(node.dtype)
            return node.op.reducer.across(sent, across(node)).astype(total.dtype)

        graph = stage.graph
        if (domain := stage.domain) is None:
            return xla.evaluate(
                graph, shard, dict(zip(graph.loads, operands, strict=True)), conclude
            )

        if graph.scatters:
            node = graph.nodes[graph.stores[0].node]
            local = graph.resized(domain.extents(shard.shape))
            table = scatter.launch(
                self.name, local, self.device, operands, across(node), self.prefetch
            )
            return [conclude(node, table)]

        # A kernel does not round a reduction that goes on across devices.
        nodes = [graph.nodes[store.node] for store in graph.stores]
        stores = tuple(
            store._replace(dtype=register(store.dtype)) if across(node) else store
            for store, node in zip(graph.stores, nodes, strict=True)
        )
        local = replace(graph, stores=stores).resized(domain.extents(shard.shape))
        plan = call.describe(self.name, local, self.device, domain).plan
        overwrites = () if domain.sequential else _overwrites(stage, spent, rereads(plan))
        values = call.launch(
            self.name, local, self.device, domain, operands, overwrites, self.prefetch
        )
        return [
            jnp.reshape(value, shard.mask_shape(dtype))
            if dtype in MASKS
            else conclude(node, value).astype(dtype)
            if across(node)
            else value
            for value, node, (_, dtype, _) in zip(values, nodes, graph.stores, strict=True)
        ]


def _overwrites(stage: Stage, spent: set[Store], is_reread: bool) -> tuple[tuple[int, int], ...]:
    """A thread reads an element before it writes that one, and no other thread uses it. Where a
    row is read again at each pass, it must be the last pass that writes."""
    graph, row = stage.graph, stage.domain.row if stage.domain else 0
    passes = graph.stages(along_row(graph, row))
    last = max(row_passes(graph, row), default=0) if row else 0
    pairs: dict[int, int] = {}
    for j, (_, dtype, dims) in enumerate(graph.stores):
        writes = [x for x in graph.writes if x.store == j]
        is_early = is_reread and any(passes[x.node] != last for x in writes)
        if dims == graph.every and not is_early and _is_read_as_written(graph, writes):
            alike = (
                i for i, x in enumerate(stage.operands) if x in spent and x[1:] == (dtype, dims)
            )
            if (i := next((i for i in alike if i not in pairs), None)) is not None:
                pairs[i] = j
    return tuple(pairs.items())


def _is_read_as_written(graph: Graph, writes: Sequence[Write]) -> bool:
    """Whether every operand that is like this result is seen through its views. XLA may find that
    two operands are one array, in any shape or type."""

    def size(dtype: DType, dims: Dims, view: View) -> int:
        shape = view.shape(shape_along(graph.space, dims))
        return size_in_bytes(prod(shape), view.pairs_of or dtype)

    written = [x[1:4] for x in writes]
    read = ((x.dtype, x.dims, x.op.view) for x in graph.nodes if isinstance(x.op, Load))
    alike = (x for x in read if x[:2] == written[0][:2] or size(*x) == size(*written[0]))
    return all(x in written for x in alike)


def _counting_from_shard(
    graph: Graph, space: Space, shard: Space, operands: Sequence[Array]
) -> tuple[Graph, list[Array]]:
    """Adds where the shard starts, as one more operand, to each iota along a sharded dimension."""
    extended = list(operands)

    def rule(builder: Builder, n: int, _: Sequence[Value]) -> Value | None:
        op, _args, dtype, dims = graph.nodes[n]
        if not isinstance(op, Iota) or not space.partitions[axis := axes_of(dims)[0]]:
            return None
        start = lax.axis_index(space.partitions[axis]).astype(U64) * shard.shape[axis]
        extended.append(start.reshape(shape_along(space.shape, 0)))
        first = builder.load(len(extended) - 1, U64, 0)
        return scalar.ADD(builder.iota(dims, dtype), scalar.convert(first, dtype))

    return graph.rewritten(rule) if any(space.partitions) else graph, extended

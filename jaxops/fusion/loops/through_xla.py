"""Runs a step's graph in JAX's own loops."""

from collections.abc import Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops.core import xla
from jaxops.core.space import Space, varying_over
from jaxops.cuda.dims import Dims, long_dims
from jaxops.cuda.dtypes import register
from jaxops.cuda.graph import Builder, Graph, Load, Value
from jaxops.cuda.loop import Kind, Role, Timeline
from jaxops.fusion.loops.step import Step


def run(step: Step, whole: Space, time: Timeline, operands: Sequence[Array]) -> list[Array]:
    """Nothing is saved or resumed."""
    space, like = whole._replace(shape=time.along(whole.shape, 1)), jax.typeof(operands[0])
    graph = _narrowed(
        step, step.graph(space.shape, for_xla=True), [long_dims(x.shape) for x in operands]
    )
    values, scanned = dict(zip(step.roles, operands, strict=True)), step.in_role(Role.SCANNED)
    stacked, count = [x for x in step.wanted if x.kind is Kind.STACKED], len(step.nexts)

    def spread(x: Array, dims: Dims = -1) -> Array:
        x = jnp.broadcast_to(x.astype(x.dtype), **space.placed(dims, [like]))
        return varying_over(x, like.manual_axis_type.varying)

    def yields(carries: list[Array], xs: Sequence[Array] = ()) -> list[Array]:
        given = values | dict(zip([*step.nexts, *scanned], [*carries, *xs], strict=True))
        results = xla.evaluate(graph, space, list(given.values()))
        return [spread(y, store.dims) for y, store in zip(results, graph.stores, strict=True)]

    def scanning(carries: list[Array], xs: list[Array]) -> tuple[list[Array], list[Array]]:
        results, ys = yields(carries, [lax.expand_dims(x, [time.axis]) for x in xs]), []
        for y, (_, _, summed) in zip(map(spread, results[count:]), stacked, strict=True):
            total = y.sum(summed, register(y.dtype), keepdims=True).astype(y.dtype) if summed else y
            ys.append(lax.squeeze(total, [time.axis]))
        return results[:count], ys

    def stopping(carries: list[Array]) -> list[Array]:
        *nexts, goes_on = yields(carries)
        pairs = zip(nexts, carries, strict=True)
        return [jnp.where(goes_on, *each) for each in pairs] if graph.stores[-1].dims else nexts

    first = [spread(values[var], x.dims) for var, x in zip(step.nexts, graph.stores, strict=False)]
    ys: list[Array] = []
    if step.goes_on:
        last = lax.while_loop(lambda carries: yields(carries)[-1].any(), stopping, first)
    else:
        xs = [jnp.moveaxis(values[var], time.axis, 0) for var in scanned]
        last, ys = lax.scan(scanning, first, xs, whole.shape[time.axis], time.reverse)
    lasts, stacks = dict(zip(step.nexts, last, strict=True)), iter(ys)
    return [
        spread(lasts[var]) if kind is Kind.LAST else jnp.moveaxis(next(stacks), 0, time.axis)
        for kind, var, _ in step.wanted
    ]


def _narrowed(step: Step, graph: Graph, dims: Sequence[Dims]) -> Graph:
    """Each value varies only as it must. A counter, say, is not worked out for each element."""

    def rule(builder: Builder, n: int, _: Sequence[Value]) -> Value | None:
        op, _args, dtype, _dims = graph.nodes[n]
        return builder.load(op.operand, dtype, dims[op.operand]) if isinstance(op, Load) else None

    graph = graph.rewritten(rule)
    made, wider = [graph.nodes[store.node].dims for store in graph.stores], list(dims)
    for j, i in enumerate(map(list(step.roles).index, step.nexts)):
        wider[i] = made[j] = (dims[i] | made[j] | made[-1] * bool(step.goes_on)) & graph.every
    if wider != list(dims):
        return _narrowed(step, graph, wider)
    return replace(
        graph, stores=tuple(x._replace(dims=d) for x, d in zip(graph.stores, made, strict=True))
    )

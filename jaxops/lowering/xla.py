"""Runs a graph as ordinary JAX operations."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops.ir.domain import Axes, Dims, Shape, axes_of, union
from jaxops.ir.graph import Builder, Graph, Iota, Join, Load, Node, Op, Reduce, Value
from jaxops.ir.indexing import Gather
from jaxops.ir.loop import Loop, Result, Role, spans
from jaxops.ir.types import register
from jaxops.ir.views import View
from jaxops.lowering.space import Space, varying_over


def evaluate(
    graph: Graph,
    space: Space,
    operands: Sequence[Array] | dict[int, Array],
    conclude: Callable[[Node, Array], Array] = lambda _, total: total,
) -> list[Array]:
    """`space` may be one device's share of the graph's. `conclude` then finishes each reduction."""
    arrays = operands.values() if isinstance(operands, dict) else operands
    placed = functools.partial(space.placed, operands=[jax.typeof(x) for x in arrays])

    # Graphs choose their own types, whatever the user's settings.
    with jax.enable_x64(True), jax.numpy_dtype_promotion("standard"):
        values: list[Any] = []
        for node in graph.nodes:
            args, dtype = [values[arg] for arg in node.args], register(node.dtype)
            match node.op:
                case Op():
                    value = node.op.xla(*args)
                case Load(operand, view):
                    seen = through(view, operands[operand], space.shape)
                    value = lax.convert_element_type(seen, dtype)
                case Gather():
                    value = _gathered(graph.view_of(node.args[0]), *args)
                case Join():
                    value = None
                case Loop():
                    along = [graph.nodes[arg].dims for arg in node.args]
                    value = run_loop(node.op, space, args, along, like=next(iter(arrays)))[0]
                case Result(_, source, element):
                    loop: Any = graph.nodes[node.args[0]].op
                    value = args[0][spans(loop.input_sizes)[source][element or 0]].astype(dtype)
                case Iota():
                    (axis,) = axes_of(node.dims)
                    value = lax.broadcasted_iota(dtype, dimension=axis, **placed(node.dims))
                case Reduce(reducer, over):
                    terms = [jnp.broadcast_to(arg, **placed(node.visited)) for arg in args]
                    value = conclude(node, reducer.xla(*terms, axes_of(over)))
                case _:
                    value = node.constant
            values.append(value)

        # By way of the register, so that float64 rounds to 16 bits as it does in a kernel.
        parts: list[dict[View, Array]] = [{} for _ in graph.stores]
        for n, dtype, dims, view, store in graph.writes:
            part = jnp.broadcast_to(values[n], **placed(dims))
            parts[store][view] = part.astype(register(dtype)).astype(dtype)
        return list(map(_joined, parts))


def run_loop(
    loop: Loop,
    space: Space,
    operands: Sequence[Array],
    dims: Sequence[Dims],
    like: Array,
    stacked: Sequence[tuple[int, Axes]] = (),
) -> tuple[dict[int, Array], list[Array]]:
    """The last carries by their elements' numbers, and these stores of each step, summed over those
    axes. Nothing is saved or resumed.

    Args:
        space: That of one step.
        operands, dims: For each element of each input, its array and where that varies.
        like: An array whose mesh they have.
    """
    graph, carries, time = _spread(loop, space.shape, dims), loop.carries, loop.time
    inputs, aval = zip(loop.roles, spans(loop.input_sizes), strict=True), jax.typeof(like)
    scanned = [i for role, elements in inputs if role is Role.SCANNED for i in elements]

    def spread(x: Any, store: int | None = None) -> Array:
        dtype, along = (x.dtype, -1) if store is None else graph.stores[store][1:]
        x = jnp.broadcast_to(lax.convert_element_type(x, dtype), **space.placed(along, [aval]))
        return varying_over(x, aval.manual_axis_type.varying)

    def stores(now: dict[int, Array]) -> list[Array]:
        given = {**dict(enumerate(operands)), -1: like, **now}
        return [spread(y, j) for j, y in enumerate(evaluate(graph, space, given))]

    def scanning(now: dict[int, Array], xs: dict[int, Array]) -> tuple[Any, list[Array]]:
        made = stores(now | {i: lax.expand_dims(x, [time.axis]) for i, x in xs.items()})
        ys = [lax.squeeze(summed(spread(made[j]), axes), [time.axis]) for j, axes in stacked]
        return {i: made[j] for i, j in carries.items()}, ys

    first = {i: spread(operands[i], j) for i, j in carries.items()}
    if (test := loop.test) is None:
        xs = {i: jnp.moveaxis(operands[i], time.axis, 0) for i in scanned}
        last, ys = lax.scan(scanning, first, xs, loop.steps, time.reverse)
        return last, [jnp.moveaxis(y, 0, time.axis) for y in ys]

    def stopping(now: dict[int, Array]) -> dict[int, Array]:
        made, stops_alone = stores(now), graph.stores[test].dims
        return {
            i: jnp.where(made[test], made[j], now[i]) if stops_alone else made[j]
            for i, j in carries.items()
        }

    return lax.while_loop(lambda now: stores(now)[test].any(), stopping, first), []


def summed(terms: Array, axes: Axes) -> Array:
    wide = register(terms.dtype)
    return terms.sum(axes, wide, keepdims=True).astype(terms.dtype) if axes else terms


def _spread(loop: Loop, space: Shape, dims: Sequence[Dims]) -> Graph:
    """Its body, in which each value varies only as it must. A counter, say, is not worked out for
    each element."""
    body, carries = loop.body, loop.carries

    def rule(builder: Builder, n: int, args: Sequence[Value]) -> Value | None:
        op, _, dtype, _ = body.nodes[n]
        if isinstance(op, Loop | Result):
            return builder.emit(op, args, dtype, union(x.dims for x in args))
        return builder.load(op.operand, dtype, dims[op.operand]) if isinstance(op, Load) else None

    graph = body.rewritten(rule, space)
    made, wider = [graph.nodes[store.node].dims for store in graph.stores], list(dims)
    for i, j in carries.items():
        wider[i] = made[j] = (
            dims[i] | made[j] | (loop.test is not None and made[loop.test])
        ) & graph.every
    if wider != list(dims):
        return _spread(loop, space, wider)
    stores = (store._replace(dims=each) for store, each in zip(graph.stores, made, strict=True))
    return replace(graph, stores=tuple(stores))


def through(view: View, array: Array, space: Shape) -> Array:
    for d, _, start in () if view.is_table else view.windows:
        array = lax.slice_in_dim(array, start, start + space[d], axis=d)
    return lax.rev(array, axes_of(view.flipped)) if view.flipped else array


def clamped(index: Array, length: int) -> Array:
    return jnp.clip(index, 0, index.dtype.type(min(length - 1, jnp.iinfo(index.dtype).max)))


def _gathered(view: View, table: Array, index: Array) -> Array:
    d, length, _ = view.indexed
    return jnp.take_along_axis(table, clamped(index, length), d, mode="promise_in_bounds")


def _joined(parts: dict[View, Array]) -> Array:
    """The parts come in row-major order."""
    arrays = list(parts.values())
    for windows in reversed(list(zip(*(view.windows for view in parts), strict=True))):
        (d, length, start), count = windows[0], len(set(windows))
        arrays = [lax.concatenate(arrays[i : i + count], d) for i in range(0, len(arrays), count)]
        if missing := length - arrays[0].shape[d]:
            margins = [
                (start, missing - start) if e == d else (0, 0) for e in range(arrays[0].ndim)
            ]
            arrays = [jnp.pad(array, margins) for array in arrays]
    return arrays[0]

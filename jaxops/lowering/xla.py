"""Runs a graph as ordinary JAX operations."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops.ir.domain import Shape, axes_of
from jaxops.ir.graph import Graph, Iota, Join, Load, Node, Op, Reduce
from jaxops.ir.indexing import Gather
from jaxops.ir.types import register
from jaxops.ir.views import View
from jaxops.lowering.space import Space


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

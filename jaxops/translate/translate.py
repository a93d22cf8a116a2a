"""From equations to a graph. Regions and a user's derivatives share it."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.core import ShapedArray

from jaxops.ir.domain import Axes, Dims, Shape, long_dims
from jaxops.ir.graph import Builder, Graph, UnsupportedError, Value
from jaxops.ir.types import BOOL, DIFFERENTIABLE, INTEGERS, MASKS, DType
from jaxops.ir.views import PLAIN, View, Window
from jaxops.jaxpr.flat import Equation, Flat, Var
from jaxops.lowering.fusion import Masks
from jaxops.translate import emit, indexing
from jaxops.translate.axes import finest, fresh, order_of, unrolled_shape
from jaxops.translate.emit import Site, Unrolled
from jaxops.translate.inference import Placement, distinct
from jaxops.translate.primitives import Kind, is_a, rule_of

# What a gather can do to the elements that it takes, in place of the table.
_ON_TABLES = Kind.ELEMENTWISE | Kind.RESHAPE | Kind.TRANSPOSE | Kind.REPETITION | Kind.OTHER


def check_type(aval: Any) -> None:
    if not isinstance(aval, ShapedArray) or not isinstance(aval.dtype, np.dtype):
        raise UnsupportedError(f"no kernel has the type {aval.str_short()}")
    if aval.dtype not in (BOOL, *INTEGERS, *DIFFERENTIABLE):
        raise UnsupportedError(f"no kernel has the type {aval.dtype}")
    if aval.sharding.spec.unreduced or aval.sharding.spec.reduced:
        raise UnsupportedError("no kernel has unreduced values")


def translate(
    body: Flat,
    space: Shape,
    read: Masks = (),
    written: Masks = (),
    is_transposed: bool = False,
) -> Graph:
    """The inputs and the outputs have the rank of the space.

    Args:
        is_transposed: Whether an array that the body transposes lies in memory in that order.
    """
    for var in (*body.inputs, *body.outputs, *(x for each in body.equations for x in each.outputs)):
        check_type(var.aval)
    builder, placement = Builder(space), Placement(body, space)
    orders = _orders(placement.equations) if is_transposed else {}

    def seen(array: Var) -> tuple[Var, Dims, list[View], Shape]:
        """The value in the space, its dimensions, and a view for each of its unrolled indices."""
        var, windows = placement.inside[array]
        shape = unrolled_shape(placement.of(var))
        dims = builder.every & long_dims(var.aval.shape)
        for d, axis in enumerate(placement.of(var)):
            if any(part.is_indexed for part in finest([axis])):
                return var, dims, [View.of_table(d, axis.extent)], shape
        order = orders.get(var, ()) if dims == builder.every else ()
        views = [
            View((*windows, *(Window(d, n, at[d]) for d, n in enumerate(shape) if n > 1)), 0, order)
            for at in np.ndindex(shape)
        ]
        return var, dims, views, shape

    values: dict[Var, Unrolled] = {}
    for i, array in enumerate(body.inputs):
        (var, dims, views, shape), dtype = seen(array), dict(read).get(i, array.aval.dtype)
        values[var] = emit.arranged([builder.load(i, dtype, dims, v) for v in views], shape)

    def value_of(var: Var) -> Unrolled:
        if var in values:
            return values[var]
        if isinstance(var.value, jax.core.Tracer) or np.size(var.value) != 1:
            raise UnsupportedError("a function in it closes over an array")
        return emit.arranged([builder.constant(np.reshape(var.value, ()), var.aval.dtype)])

    for each in placement.equations:
        outputs: Sequence[Unrolled] = list(map(value_of, each.inputs))
        if (domain := placement.domains.get(each)) is None:  # It moves a repeated number.
            outputs = [outputs[0]] * len(each.outputs)
        else:
            site = Site(builder, each, placement.arrays[each], domain)
            outputs = emit_equation(site, *outputs)
        for var, made in zip(each.outputs, outputs, strict=True):
            values[var] = made if var in placement.varying else emit.arranged([made.flat[0]])

    def store(j: int, array: Var) -> tuple[Value, DType, Dims]:
        var, dims, views, shape = seen(array)
        parts = dict(zip(views, np.broadcast_to(value_of(var), shape).flat, strict=True))
        whole = indexing.stored(*parts.popitem()) if views[0].is_table else parts.get(PLAIN)
        return whole or builder.join(parts), dict(written).get(j, var.aval.dtype), dims

    graph = builder.finish([store(*each) for each in enumerate(body.outputs)])
    if any(x.dtype in MASKS and graph.view_of(n) for n, x in enumerate(graph.nodes)):
        raise UnsupportedError("it reads a packed mask in another order")
    if any(graph.nodes[n].is_table for x in graph.nodes for n in x.elementwise_args):
        raise UnsupportedError("it does arithmetic on a whole table")
    return graph


def emit_equation(site: Site, *args: Unrolled) -> Sequence[Unrolled]:
    rule = rule_of(site.equation.eqn)
    if rule.emit is None:
        raise UnsupportedError(f"no kernel has {site.equation.name}")
    is_on_table = any(part.is_indexed for part in distinct(site.domain))
    if is_on_table and rule.kind not in _ON_TABLES:
        raise UnsupportedError(f"no kernel has {site.equation.name} of a whole table")
    if rule.kind in Kind.MOVEMENT:
        args = tuple(np.broadcast_to(x, site.shape(k)) for k, x in enumerate(args))
    return rule.emit(site, *args)


def graph_of(equation: Equation, points: Var) -> Graph:
    """What it does at one of these points, alone. That tells its cost, and whether it can fuse."""
    builder = Builder(())
    domain = fresh((1,) * points.aval.ndim * is_a(equation, Kind.REDUCTION))
    loads = (builder.load(i, var.aval.dtype, 0) for i, var in enumerate(equation.inputs))
    site = Site(builder, equation, (), domain)
    outputs = emit_equation(site, *(emit.arranged([x]) for x in loads))
    return builder.finish([(y.flat[0], y.flat[0].dtype, 0) for y in outputs])


def _orders(equations: Sequence[Equation]) -> dict[Var, Axes]:
    """For both sides of each transpose, the order of its axes on the other side."""
    orders: dict[Var, Axes] = {}
    for each in (each for each in equations if is_a(each, Kind.TRANSPOSE)):
        (before,), (after,), order = each.inputs, each.outputs, order_of(each)
        orders.setdefault(before, tuple(map(int, order)))
        orders[after] = tuple(np.argsort(order).tolist())
    return orders

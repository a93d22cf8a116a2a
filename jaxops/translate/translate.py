"""From equations to a graph."""

import functools
from collections.abc import Iterable, Sequence
from math import prod
from typing import Any

import jax
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Primitive, primitives

from jaxops.ir import scalar
from jaxops.ir.domain import Axes, Dims, Shape, dims_of, long_dims
from jaxops.ir.graph import Builder, Graph, Reducer, UnsupportedError, Value
from jaxops.ir.types import (
    BOOL,
    DIFFERENTIABLE,
    FLOAT8S,
    FLOATS,
    I32,
    INTEGERS,
    MASKS,
    DType,
    register,
)
from jaxops.ir.views import PLAIN, View, Window
from jaxops.jaxpr.flat import Equation, Flat, Var
from jaxops.lowering.fusion import Masks
from jaxops.translate import elementwise, picking, subaxes, unrolled
from jaxops.translate.operator import OperatorPass
from jaxops.translate.placement import Placement
from jaxops.translate.subaxes import Placing
from jaxops.translate.unrolled import Pieces

REDUCERS = {
    "reduce_sum": scalar.SUM,
    picking.LONE_SUM.name: scalar.SUM,
    "reduce_max": scalar.MAX,
    "reduce_min": scalar.MIN,
    "reduce_or": scalar.MAX,
    "reduce_and": scalar.MIN,
}
_BETWEEN_PIECES = {scalar.SUM: "add", scalar.MAX: "max", scalar.MIN: "min"}
_JAXS_OWN = {p.name: p for p in vars(primitives).values() if isinstance(p, Primitive)}


def check_type(aval: Any) -> None:
    if not isinstance(aval, ShapedArray) or not isinstance(aval.dtype, np.dtype):
        raise UnsupportedError(f"no kernel has the type {aval.str_short()}")
    if aval.dtype not in (BOOL, *INTEGERS, *DIFFERENTIABLE):
        raise UnsupportedError(f"no kernel has the type {aval.dtype}")
    if aval.sharding.spec.unreduced or aval.sharding.spec.reduced:
        raise UnsupportedError("no kernel has unreduced values")


def check_primitive(eqn: JaxprEqn) -> None:
    """Another library's may have the name of one of JAX's."""
    if eqn.effects or _JAXS_OWN.get(eqn.primitive.name, eqn.primitive) is not eqn.primitive:
        raise UnsupportedError(f"no kernel has {eqn.primitive.name}")


def check_operator(call: OperatorPass) -> None:
    """A built-in operator gives the same either way. A user's may be on trial."""
    if call.function.in_jax and call.implementation == "xla":
        raise UnsupportedError(f'{call.public_name} has implementation="xla"')


def check_reduction(eqn: Any) -> None:
    name, dtype = eqn.primitive.name, eqn.invars[0].aval.dtype
    if dtype in FLOAT8S or (name in ("reduce_or", "reduce_and") and dtype != BOOL):
        raise UnsupportedError(f"no kernel has {name} of {dtype}")


def constant_of(builder: Builder, var: Var, holder: str) -> Value:
    """Of a value that is neither loaded nor made. `holder` is what could have brought it in."""
    if isinstance(var.value, jax.core.Tracer) or np.size(var.value) != 1:
        raise UnsupportedError(f"{holder} in it closes over an array")
    return builder.constant(np.reshape(var.value, ()), var.aval.dtype)


def translate(
    body: Flat, space: Shape, read: Masks = (), written: Masks = (), is_transposed: bool = False
) -> Graph:
    """The inputs and the outputs have the rank of the space.

    With `is_transposed`, one that the body transposes is taken to lie in memory in that order.
    """
    if 0 in space:
        raise UnsupportedError("it has no elements")
    for equation in body.equations:
        check_primitive(equation.eqn)
        for var in (*equation.inputs, *equation.outputs):
            check_type(var.aval)
    builder, placement = Builder(space), Placement(body, space)
    orders = _orders(placement.equations) if is_transposed else {}

    def seen(array: Var) -> tuple[Var, Dims, list[View], Shape]:
        """The value in the space, its dimensions, and the views and the shape of its pieces."""
        var, windows = placement.inside[array]
        shape = subaxes.pieces(placement.of(var))
        dims = long_dims(var.aval.shape) & builder.every
        order = orders.get(var, ()) if dims == builder.every else ()
        views = [
            View((*windows, *(Window(d, n, at[d]) for d, n in enumerate(shape) if n > 1)), 0, order)
            for at in np.ndindex(shape)
        ]
        return var, dims, views, shape

    values: dict[Var, Pieces] = {}
    for i, array in enumerate(body.inputs):
        check_type(array.aval)
        (var, dims, views, shape), dtype = seen(array), dict(read).get(i, array.aval.dtype)
        values[var] = unrolled.arranged([builder.load(i, dtype, dims, v) for v in views], shape)

    def value_of(var: Var) -> Pieces:
        if var in values:
            return values[var]
        return unrolled.arranged([constant_of(builder, var, "a custom rule")])

    for equation in placement.equations:
        outputs = _record(builder, equation, list(map(value_of, equation.inputs)), placement)
        for var, made in zip(equation.outputs, outputs, strict=True):
            values[var] = made if var in placement.varying else unrolled.arranged([made.flat[0]])

    def store(j: int, array: Var) -> tuple[Value, DType, Dims]:
        check_type(array.aval)
        var, dims, views, shape = seen(array)
        parts = dict(zip(views, np.broadcast_to(value_of(var), shape).flat, strict=True))
        return parts.get(PLAIN) or builder.join(parts), dict(written).get(j, var.aval.dtype), dims

    graph = builder.finish([store(*each) for each in enumerate(body.outputs)])
    if any(x.dtype in MASKS and graph.view_of(n) for n, x in enumerate(graph.nodes)):
        raise UnsupportedError("it reads a packed mask in another order")
    return graph


def _orders(equations: Sequence[Equation]) -> dict[Var, Axes]:
    """For both sides of each transpose, the order of its axes on the other side."""
    orders: dict[Var, Axes] = {}
    for each in (each for each in equations if each.name == "transpose"):
        (before,), (after,), order = each.inputs, each.outputs, each.eqn.params["permutation"]
        orders.setdefault(before, tuple(map(int, order)))
        orders[after] = tuple(np.argsort(order).tolist())
    return orders


def _record(
    builder: Builder, equation: Equation, args: list[Pieces], placement: Placement
) -> list[Pieces]:
    name, params, arrays = equation.name, equation.eqn.params, placement.arrays[equation]
    if name in ("reshard", "pvary") or equation not in placement.domains:
        return args[:1] * len(equation.outputs)
    domain, call = placement.domains[equation], params.get("call")
    if len(set(own := subaxes.finest(domain))) < len(own):
        raise UnsupportedError("it uses one array along two different axes")
    if name in subaxes.MOVEMENTS:
        whole = [np.broadcast_to(x, subaxes.pieces(a)) for x, a in zip(args, arrays, strict=False)]
        return unrolled.moved(equation, whole, arrays)
    if name == "iota":
        return [unrolled.iota(builder, domain, params["dimension"], params["dtype"])]

    if name == picking.LONE_SUM.name:
        dtype = equation.inputs[0].aval.dtype
        bits = _reinterpreted(args[0], picking.bits_of(dtype))
        total = _reduced(scalar.SUM, bits, domain, params["axes"])
        return [_reinterpreted(total, dtype).squeeze(tuple(params["axes"]))]
    if name in REDUCERS:
        dtype = equation.inputs[0].aval.dtype
        check_reduction(equation.eqn)
        wide = dtype if dtype in FLOATS or dtype.itemsize >= 4 else I32
        total = _reduced(REDUCERS[name], _converted(args[0], wide), domain, params["axes"])
        return [_converted(total, dtype).squeeze(tuple(params["axes"]))]
    if isinstance(call, OperatorPass) and call.function.position is None:
        check_operator(call)
        terms = unrolled.each_piece(lambda *xs: call.record(xs, lambda x, _: x), args)
        totals = (
            _reduced(scalar.SUM, x, domain, w.summed)
            for x, w in zip(terms, call.wanted, strict=True)
        )
        dtypes = (var.aval.dtype for var in equation.outputs)
        return [_converted(x, t) if t in FLOATS else x for x, t in zip(totals, dtypes, strict=True)]
    if len(equation.outputs) != 1 or not args:
        raise UnsupportedError(f"no kernel has {name}")
    return unrolled.each_piece(lambda *xs: [elementwise.apply(name, params, xs)], args)


def _converted(x: Pieces, dtype: DType) -> Pieces:
    return unrolled.arranged([scalar.convert(each, dtype) for each in x.flat], x.shape)


def _reinterpreted(x: Pieces, dtype: DType) -> Pieces:
    """The bits only carry a value, so unlike a user's bit cast this decides nothing."""
    op = elementwise.bit_cast(register(dtype), decides=False)
    return unrolled.arranged([op(each, dtype=dtype) for each in x.flat], x.shape)


def _reduced(reducer: Reducer, x: Pieces, domain: Placing, axes: Axes) -> Pieces:
    """The axes stay, with one piece. Pieces are combined first, so that there is one reduction."""
    shape, along = subaxes.pieces(domain), subaxes.uncut(domain[axis] for axis in axes)

    def combine(a: Value, b: Value) -> Value:
        wide = [scalar.widen(each, each.dtype) for each in (a, b)]
        return elementwise.apply(_BETWEEN_PIECES[reducer], {}, wide)

    def total(terms: Iterable[Value]) -> Value:
        term = functools.reduce(combine, terms)
        over = [f for f in along if f.dimension is not None and term.dims >> f.dimension & 1]
        value = term.builder.reduce(reducer, dims_of(f.dimension or 0 for f in over), term)
        repeats = prod(factor.extent for factor in along if factor not in over)
        if reducer is not scalar.SUM or repeats == 1:
            return value
        if jax.export.is_symbolic_dim(repeats):
            raise UnsupportedError("it sums a broadcast of symbolic length")
        return scalar.MUL(value, value.constant(repeats))

    kept = [1 if axis in axes else n for axis, n in enumerate(shape)]
    rows = np.moveaxis(np.broadcast_to(x, shape), axes, range(-len(axes), 0)).reshape(
        prod(kept), -1
    )
    return unrolled.arranged(list(map(total, rows)), kept)

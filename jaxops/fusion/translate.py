"""From equations to a graph."""

from collections.abc import Hashable, Iterable, Sequence
from math import prod
from typing import Any

import jax
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Primitive, primitives

from jaxops.core import scalar
from jaxops.core.operator_pass import OperatorPass
from jaxops.core.passes import Masks, UnsupportedError
from jaxops.cuda.dims import Axes, Shape, dims_of, long_dims
from jaxops.cuda.dtypes import BOOL, FLOATS, I32, INTEGERS
from jaxops.cuda.graph import Builder, Graph, Reducer, Value
from jaxops.fusion import scalar_ops
from jaxops.fusion.flat import Equation, Flat, Var

REDUCERS = {
    "reduce_sum": scalar.SUM,
    "reduce_max": scalar.MAX,
    "reduce_min": scalar.MIN,
    "reduce_or": scalar.MAX,
    "reduce_and": scalar.MIN,
}
_RESHAPES = {"reshape", "squeeze"}
_MOVEMENTS = {*_RESHAPES, "broadcast_in_dim", "transpose", "reshard", "pvary"}
_JAXS_OWN = {p.name: p for p in vars(primitives).values() if isinstance(p, Primitive)}


class Placement:
    """Which dimension of the space each axis of each value lies along.

    It is inferred from the anchors, whose axes are the space's. So reductions may drop axes, and
    broadcasts and transposes may move them, as JAX's transformations please.
    """

    def __init__(self, equations: Iterable[Equation], anchors: Iterable[Var]) -> None:
        self._leaders: dict[Hashable, Hashable] = {}
        for var in anchors:
            for axis in var.long_axes:
                self._unify((var, axis), axis)
        for equation in equations:
            for var in (*equation.inputs, *equation.outputs):
                for axis, own in _axes_in(equation, var).items():
                    self._unify((var, axis), (equation, own))

    def _leader(self, key: Hashable) -> Hashable:
        while (leader := self._leaders.get(key, key)) != key:
            self._leaders[key] = key = self._leaders.get(leader, leader)
        return key

    def _unify(self, *keys: Hashable) -> None:
        first, second = sorted(map(self._leader, keys), key=lambda key: isinstance(key, int))
        if isinstance(first, int) and first != second:
            raise UnsupportedError("it uses one array along two different axes")
        self._leaders[first] = second

    def dimension(self, owner: Var | Equation, axis: int) -> int | None:
        """None for an axis that nothing but an iota can vary along."""
        leader = self._leader((owner, axis))
        return leader if isinstance(leader, int) else None


def _axes_in(equation: Equation, var: Var) -> dict[int, int]:
    """For each long axis of an operand or a result, the axis of the equation's own that it is.

    An equation's axes are its result's, or a reduction's operand's.
    """
    params, axes, is_result = equation.eqn.params, var.long_axes, var.producer is equation
    own: Sequence[int] = range(var.aval.ndim)
    if equation.name in REDUCERS and is_result:
        own = [axis for axis in range(equation.inputs[0].aval.ndim) if axis not in params["axes"]]
    elif equation.name == "broadcast_in_dim" and not is_result:
        own = params["broadcast_dimensions"]
    elif equation.name == "transpose" and not is_result:
        own = np.argsort(params["permutation"]).tolist()
    elif equation.name in _RESHAPES and not is_result:
        kept = keeps_elements_in_place(equation)
        return dict(zip(axes, equation.outputs[0].long_axes, strict=True)) if kept else {}
    return {axis: own[axis] for axis in axes}


def keeps_elements_in_place(view: Equation) -> bool:
    """Whether it only adds or drops axes, of extent 1 or as a broadcast."""
    params = view.eqn.params
    order = params.get("broadcast_dimensions") or params.get("dimensions") or ()
    if view.name != "squeeze" and list(order) != sorted(order):
        return False
    return (
        view.name == "broadcast_in_dim"
        or view.inputs[0].long_extents == view.outputs[0].long_extents
    )


def check_type(aval: Any) -> None:
    if not isinstance(aval, ShapedArray) or not isinstance(aval.dtype, np.dtype):
        raise UnsupportedError(f"no kernel has the type {aval.str_short()}")
    if aval.dtype not in (BOOL, *INTEGERS, *FLOATS):
        raise UnsupportedError(f"no kernel has the type {aval.dtype}")
    if aval.sharding.spec.unreduced or aval.sharding.spec.reduced:
        raise UnsupportedError("no kernel has unreduced values")


def check_primitive(eqn: JaxprEqn) -> None:
    """Another library's may have the name of one of JAX's."""
    if eqn.effects or _JAXS_OWN.get(eqn.primitive.name, eqn.primitive) is not eqn.primitive:
        raise UnsupportedError(f"no kernel has {eqn.primitive.name}")


def translate(body: Flat, space: Shape, read: Masks = (), written: Masks = ()) -> Graph:
    """The inputs and the outputs have the rank of the space."""
    if 0 in space:
        raise UnsupportedError("it has no elements")
    builder = Builder(space)
    placement = Placement(body.equations, [*body.inputs, *body.outputs])
    values = {
        var: builder.load(i, dict(read).get(i, var.aval.dtype), long_dims(var.aval.shape))
        for i, var in enumerate(body.inputs)
    }

    def value_of(var: Var) -> Value:
        check_type(var.aval)
        if var in values:
            return values[var]
        if isinstance(var.value, jax.core.Tracer) or np.size(var.value) != 1:
            raise UnsupportedError("a custom rule in it closes over an array")
        return builder.constant(np.reshape(var.value, ()), var.aval.dtype)

    for equation in body.equations:
        check_primitive(equation.eqn)
        for var in equation.outputs:
            check_type(var.aval)
        outputs = _record(builder, equation, list(map(value_of, equation.inputs)), placement)
        values.update(zip(equation.outputs, outputs, strict=True))
    return builder.finish(
        [
            (value_of(var), dict(written).get(j, var.aval.dtype), long_dims(var.aval.shape))
            for j, var in enumerate(body.outputs)
        ]
    )


def _record(
    builder: Builder, equation: Equation, args: list[Value], placement: Placement
) -> list[Value]:
    name, params = equation.name, equation.eqn.params
    call = params.get("call")
    shape = (equation.inputs if name in REDUCERS else equation.outputs)[0].aval.shape
    shape = call.space.shape if isinstance(call, OperatorPass) else shape
    dimensions = [placement.dimension(equation, axis) for axis in range(len(shape))]
    placed = [d for d in dimensions if d is not None]
    if len(set(placed)) < len(placed):
        raise UnsupportedError("it uses one array along two different axes")

    def reduce(reducer: Reducer, x: Value, axes: Axes) -> Value:
        varying = [a for a in axes if (d := dimensions[a]) is not None and x.dims >> d & 1]
        total = builder.reduce(reducer, dims_of(dimensions[a] or 0 for a in varying), x)
        repeats = prod(shape[axis] for axis in axes if axis not in varying)
        if reducer is not scalar.SUM or repeats == 1:
            return total
        if jax.export.is_symbolic_dim(repeats):
            raise UnsupportedError("it sums a broadcast of symbolic length")
        return scalar.MUL(total, total.constant(repeats))

    if isinstance(call, OperatorPass) and call.function.position is None:
        outputs = call.record(args, lambda x, axes: reduce(scalar.SUM, x, axes))
        dtypes = (var.aval.dtype for var in equation.outputs)
        return [
            scalar.convert(x, t) if t in FLOATS else x for x, t in zip(outputs, dtypes, strict=True)
        ]
    if name in _RESHAPES and args[0].dims and not keeps_elements_in_place(equation):
        raise UnsupportedError("no kernel has a reshape that moves elements")
    if name in _MOVEMENTS:
        return args
    if name == "iota":
        axis, dtype = params["dimension"], params["dtype"]
        if dimensions[axis] is None and shape[axis] != 1:
            raise UnsupportedError("it has an iota along an axis that no array has")
        counter = np.dtype("int64") if dtype.itemsize == 8 else I32
        along = 0 if (d := dimensions[axis]) is None else 1 << d
        return [scalar.convert(builder.iota(along, counter), dtype)]
    if name in REDUCERS:
        (x,) = args
        if name in ("reduce_or", "reduce_and") and x.dtype != BOOL:
            raise UnsupportedError(f"no kernel has {name} of {x.dtype}")
        wide = x if x.dtype in FLOATS or x.dtype.itemsize >= 4 else scalar.convert(x, I32)
        return [scalar.convert(reduce(REDUCERS[name], wide, params["axes"]), x.dtype)]
    if len(equation.outputs) != 1:
        raise UnsupportedError(f"no kernel has {name}")
    return [scalar_ops.apply(name, params, args)]

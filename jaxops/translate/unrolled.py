"""A jaxpr's value as nodes of a graph, one for each piece. Movements only rearrange them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import product
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxops.ir import scalar
from jaxops.ir.graph import Builder, Iota, Load, UnsupportedError, Value
from jaxops.ir.types import I32, DType
from jaxops.jaxpr.flat import Equation
from jaxops.translate import slices, subaxes
from jaxops.translate.subaxes import Placing

# Of `Value`s, with the rank of the jaxpr's value. It may be broadcast along any axis.
Pieces = NDArray[Any]


def arranged(values: Sequence[Value], shape: Sequence[int] = ()) -> Pieces:
    return np.fromiter(values, object, len(values)).reshape(shape)


def each_piece(function: Callable[..., Sequence[Value]], args: Sequence[Pieces]) -> list[Pieces]:
    """The results of an elementwise function."""
    points = np.broadcast(*args) if len(args) > 1 else None
    results = [function(*point) for point in points or zip(args[0].flat)]
    return [arranged(each, (points or args[0]).shape) for each in zip(*results, strict=True)]


def moved(equation: Equation, args: Sequence[Pieces], arrays: Sequence[Placing]) -> list[Pieces]:
    """The results of one of `factors.MOVEMENTS`, given operands that are not broadcast."""
    name, params, x = equation.name, equation.eqn.params, args[0]
    shapes = list(map(subaxes.pieces, arrays))
    if name in slices.TAKING:
        found = slices.cuts_of(equation.eqn)
        return [x[_index(cut, x.shape)].reshape(shapes[cut.part]) for cut in found]
    if name in slices.JOINING:
        whole = np.broadcast_to(args[-1].flat[:1], shapes[-1]).copy()  # A pad's value.
        for cut in slices.cuts_of(equation.eqn):
            index = _index(cut, whole.shape)
            whole[index] = args[cut.part].reshape(whole[index].shape)
        return [whole]
    if name == "rev":
        for factor in subaxes.uncut(arrays[0][axis] for axis in params["dimensions"]):
            if factor.dimension is not None:
                x = arranged([_flipped(each, factor.dimension) for each in x.flat], x.shape)
        return [np.flip(x, params["dimensions"])]
    if name == "tile":
        return [np.tile(x, [n // m for n, m in zip(shapes[1], x.shape, strict=True)])]
    if name == "broadcast_in_dim":
        axes = params["broadcast_dimensions"]
        shape = [x.shape[axes.index(a)] if a in axes else 1 for a in range(len(shapes[1]))]
        return [x.transpose(np.argsort(axes).tolist()).reshape(shape)]
    return [x.transpose(list(subaxes.order_of(equation))).reshape(shapes[-1])]


def _index(cut: slices.Cut, shape: Sequence[int]) -> tuple[slice, ...]:
    return tuple(span.among(n) for span, n in zip(cut.spans, shape, strict=True))


def _flipped(value: Value, d: int) -> Value:
    """The same computation on operands that are read backwards along a dimension."""
    builder, flipped = value.builder, dict[int, Value]()
    needed = {value.number}
    for n in reversed(range(value.number + 1)):
        if n in needed and builder.nodes[n].dims >> d & 1:
            needed.update(builder.nodes[n].args)
    for n in sorted(needed):
        op, args, dtype, dims = node = builder.nodes[n]
        if not dims >> d & 1:
            flipped[n] = builder.value(n)
        elif isinstance(op, Load):
            view = replace(op.view, flipped=op.view.flipped ^ 1 << d)
            flipped[n] = builder.load(op.operand, dtype, dims, view)
        elif isinstance(op, Iota):
            flipped[n] = scalar.SUB(builder.constant(builder.space[d] - 1, dtype), builder.value(n))
        else:
            flipped[n] = builder.copy(node, [flipped[arg] for arg in args])
    return flipped[value.number]._replace(dtype=value.dtype)


def iota(builder: Builder, placing: Placing, axis: int, dtype: DType) -> Pieces:
    counter: Any = np.dtype("int64") if dtype.itemsize == 8 else I32
    own = subaxes.finest([placing[axis]])
    terms, starts = [], []
    for k, factor in enumerate(own):
        step = prod(each.extent for each in own[k + 1 :])
        if factor.is_cut:
            starts.append(range(0, step * factor.extent, step))
        elif factor.dimension is None:
            raise UnsupportedError("it has an iota along an axis that no array has")
        else:
            count = builder.iota(1 << factor.dimension, counter)
            terms.append(count if step == 1 else scalar.MUL(count, count.constant(step)))

    def piece(start: int) -> Value:
        total, *rest = [*terms, builder.constant(start, counter)] if start or not terms else terms
        for term in rest:
            total = scalar.ADD(total, term)
        return scalar.convert(total, dtype)

    values = [piece(sum(each)) for each in product(*starts)]
    return arranged(values, [len(values) if a == axis else 1 for a in range(len(placing))])

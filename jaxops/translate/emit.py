"""How each kind of primitive becomes nodes of a graph.

A jaxpr's value is one node for each of its unrolled indices, so movements only rearrange nodes.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import product
from math import prod
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray

from jaxops.ir import scalar
from jaxops.ir.domain import Axes, Shape, dims_of
from jaxops.ir.graph import Builder, Iota, Load, Reducer, UnsupportedError, Value
from jaxops.ir.types import FLOATS, I32, DType, register
from jaxops.jaxpr.flat import Equation
from jaxops.translate.axes import Placing, finest, looped, order_of, reduced_axes, unrolled_shape
from jaxops.translate.expansions import picking
from jaxops.translate.slices import Finder, Slice

# Of `Value`s, with the rank of the jaxpr's value. It may be broadcast along any axis.
Unrolled = NDArray[Any]


class Site(NamedTuple):
    """An equation, and where it lies.

    Attributes:
        arrays: The placings of its operands, and then of its results.
    """

    builder: Builder
    equation: Equation
    arrays: Sequence[Placing]
    domain: Placing

    def shape(self, k: int) -> Shape:
        return unrolled_shape(self.arrays[k])


# From a site and the operands to the results. Those of a movement are not broadcast.
Emitter = Callable[..., Sequence[Unrolled]]


def arranged(values: Iterable[Value], shape: Sequence[int] = ()) -> Unrolled:
    return np.fromiter(values, object).reshape(shape)


def each_index(function: Callable[..., Sequence[Value]], *args: Unrolled) -> list[Unrolled]:
    """The results of an elementwise function."""
    points = np.broadcast(*args) if len(args) > 1 else None
    results = [function(*point) for point in points or zip(args[0].flat)]
    return [arranged(each, (points or args[0]).shape) for each in zip(*results, strict=True)]


def taken(find: Finder, site: Site, x: Unrolled) -> list[Unrolled]:
    return [x[_index(each, x)].reshape(site.shape(each.part)) for each in find(site.equation)]


def joined(find: Finder, site: Site, *args: Unrolled) -> list[Unrolled]:
    whole = np.empty(site.shape(-1), object)
    if site.equation.name == "pad":
        whole[...] = args[-1]
    for each in find(site.equation):
        index = _index(each, whole)
        whole[index] = args[each.part].reshape(whole[index].shape)
    return [whole]


def _index(part: Slice, whole: Unrolled) -> tuple[slice, ...]:
    return tuple(span.among(n) for span, n in zip(part.spans, whole.shape, strict=True))


def permuted(site: Site, x: Unrolled) -> list[Unrolled]:
    return [x.transpose(list(order_of(site.equation))).reshape(site.shape(-1))]


def tiled(site: Site, x: Unrolled) -> list[Unrolled]:
    return [np.tile(x, [n // m for n, m in zip(site.shape(1), x.shape, strict=True)])]


def broadcast_in_dim(site: Site, x: Unrolled) -> list[Unrolled]:
    axes = site.equation.params["broadcast_dimensions"]
    shape = [x.shape[axes.index(a)] if a in axes else 1 for a in range(len(site.domain))]
    return [x.transpose(np.argsort(axes).tolist()).reshape(shape)]


def reversal(site: Site, x: Unrolled) -> list[Unrolled]:
    axes = site.equation.params["dimensions"]
    for part in looped(site.arrays[0][axis] for axis in axes):
        if part.dimension is not None:
            x = arranged([_flipped(each, part.dimension) for each in x.flat], x.shape)
    return [np.flip(x, axes)]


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


def iota(site: Site) -> list[Unrolled]:
    builder, params = site.builder, site.equation.params
    axis, dtype = params["dimension"], params["dtype"]
    counter: Any = np.dtype("int64") if dtype.itemsize == 8 else I32
    own, terms, starts = finest([site.domain[axis]]), [], []
    for k, part in enumerate(own):
        stride = prod(each.extent for each in own[k + 1 :])
        if part.is_unrolled:
            starts.append(range(0, stride * part.extent, stride))
        elif part.dimension is None:
            raise UnsupportedError("it has an iota along an axis that no array has")
        else:
            count = builder.iota(1 << part.dimension, counter)
            terms.append(count if stride == 1 else scalar.MUL(count, count.constant(stride)))

    def counting_from(start: int) -> Value:
        summands = [*terms, builder.constant(start, counter)] if start or not terms else terms
        return scalar.convert(functools.reduce(scalar.ADD, summands), dtype)

    values = [counting_from(sum(each)) for each in product(*starts)]
    return [arranged(values, [len(values) if a == axis else 1 for a in range(len(site.domain))])]


def reduction(reducer: Reducer, site: Site, x: Unrolled) -> list[Unrolled]:
    dtype, axes = site.equation.inputs[0].aval.dtype, reduced_axes(site.equation)
    wide = dtype if dtype in FLOATS or dtype.itemsize >= 4 else I32
    return [converted(reduced(reducer, site, converted(x, wide), axes), dtype).squeeze(axes)]


def lone_sum(site: Site, x: Unrolled) -> list[Unrolled]:
    """Its terms' bits only carry a value, so unlike a user's bit casts these decide nothing."""

    def viewed(x: Unrolled, dtype: DType) -> Unrolled:
        op = scalar.bit_cast(register(dtype), decides=False)
        return arranged([op(each, dtype=dtype) for each in x.flat], x.shape)

    dtype, axes = site.equation.inputs[0].aval.dtype, reduced_axes(site.equation)
    total = reduced(scalar.SUM, site, viewed(x, picking.bits_of(dtype)), axes)
    return [viewed(total, dtype).squeeze(axes)]


def converted(x: Unrolled, dtype: DType) -> Unrolled:
    return arranged([scalar.convert(each, dtype) for each in x.flat], x.shape)


def reduced(reducer: Reducer, site: Site, x: Unrolled, axes: Axes) -> Unrolled:
    """The axes stay, with one index. Those that are unrolled go first, to leave one reduction."""
    shape, along = unrolled_shape(site.domain), looped(site.domain[axis] for axis in axes)

    def total(terms: Iterable[Value]) -> Value:
        term = functools.reduce(
            lambda *xs: reducer.of_two(*(scalar.widen(x, x.dtype) for x in xs)), terms
        )
        over = [x for x in along if x.dimension is not None and term.dims >> x.dimension & 1]
        value = term.builder.reduce(reducer, dims_of(x.dimension or 0 for x in over), term)
        repeats = prod(part.extent for part in along if part not in over)
        if reducer not in (scalar.SUM, scalar.PRODUCT) or repeats == 1:
            return value
        if reducer is scalar.PRODUCT:
            raise UnsupportedError("it multiplies along a broadcast")
        if jax.export.is_symbolic_dim(repeats):
            raise UnsupportedError("it sums a broadcast of symbolic length")
        return scalar.MUL(value, value.constant(repeats))

    kept = [1 if axis in axes else n for axis, n in enumerate(shape)]
    rows = np.moveaxis(np.broadcast_to(x, shape), axes, range(-len(axes), 0))
    return arranged(map(total, rows.reshape(prod(kept), -1)), kept)

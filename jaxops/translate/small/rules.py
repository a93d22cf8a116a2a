"""What a step does with each primitive, where that is more than a region does."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import accumulate
from math import prod
from typing import NamedTuple

import numpy as np
from jax import lax
from jax.extend.core import Primitive

from jaxops.ir import scalar
from jaxops.ir.graph import Op, UnsupportedError, Value
from jaxops.ir.types import BOOL, FLOAT8S, FLOATS, register
from jaxops.jaxpr.flat import Equation
from jaxops.translate import axes, emit, slices
from jaxops.translate.arithmetic import AT_LEAST
from jaxops.translate.axes import Placing, SubAxis, unify
from jaxops.translate.emit import Emitter, Site, Unrolled
from jaxops.translate.primitives import Kind, rule_of
from jaxops.translate.slices import Finder
from jaxops.translate.small import keys, windows

# As an axis rule, it unifies what it can. It gives the axes along which elements meet or move.
Mixing = Callable[[Equation, Sequence[Placing]], Iterable[SubAxis]]


class SmallRule(NamedTuple):
    mixes: Mixing
    emit: Emitter


def _by_axis_rule(rule: axes.AxisRule, equation: Equation, arrays: Sequence[Placing]) -> Placing:
    """It mixes nothing."""
    rule(equation, arrays)
    return ()


def _by_reduction(equation: Equation, arrays: Sequence[Placing]) -> Placing:
    if equation.params.get("out_sharding") is not None:
        raise UnsupportedError(f"no kernel has such a {equation.name}")
    domain = axes.of_reduction(equation, arrays)
    return [domain[axis] for axis in equation.params["axes"]]


def _along(param: str, equation: Equation, arrays: Sequence[Placing]) -> Placing:
    """Its arrays have one shape."""
    unify(arrays[0], arrays[-1])
    return [arrays[0][axis] for axis in np.ravel(equation.params[param]).tolist()]


def _by_reshape(equation: Equation, arrays: Sequence[Placing]) -> Iterator[SubAxis]:
    """An axis stays itself if as many elements lie outside it."""
    before = [arrays[0][axis] for axis in axes.order_of(equation)]
    first, second = (
        {(prod(x.extent for x in side[:k]), part.extent): part for k, part in enumerate(side)}
        for side in (before, arrays[-1])
    )
    for place, part in (first | second).items():
        if place in first and place in second:
            unify([first[place]], [part])
        else:
            yield part


def _by_tile(equation: Equation, arrays: Sequence[Placing]) -> Iterator[SubAxis]:
    for before, after in zip(*arrays, strict=True):
        yield from windows.unless_whole(after, before)


def _by_slices(find: Finder, equation: Equation, arrays: Sequence[Placing]) -> Iterator[SubAxis]:
    for each in find(equation):
        part = list(arrays[each.part])
        if each.dropped is not None:
            part.insert(each.dropped, SubAxis(1))
        for whole, taken in zip(arrays[each.whole], part, strict=True):
            yield from windows.unless_whole(whole, taken)


def _by_words(equation: Equation, arrays: Sequence[Placing]) -> Placing:
    """Of keys, and the two numbers of each."""
    fewer, more = sorted(arrays, key=len)
    unify(fewer, more[:-1])
    return more[-1:]


def _free_axes(equation: Equation) -> list[list[int]]:
    summed, batch = equation.params["dimension_numbers"]
    return [
        [axis for axis in range(var.aval.ndim) if axis not in (*summed[k], *batch[k])]
        for k, var in enumerate(equation.inputs)
    ]


def _by_product(equation: Equation, arrays: Sequence[Placing]) -> Placing:
    summed, batch = equation.params["dimension_numbers"]
    dtypes = {var.aval.dtype for var in (*equation.inputs, *equation.outputs)}
    asks = isinstance(equation.params["precision"], lax.DotAlgorithm | lax.DotAlgorithmPreset)
    if asks or not dtypes.isdisjoint([BOOL, *FLOAT8S]):
        raise UnsupportedError("no kernel has such a dot_general")
    for pairs in summed, batch:
        unify(*([arrays[k][axis] for axis in pairs[k]] for k in (0, 1)))
    left, right = _free_axes(equation)
    kept = [arrays[0][axis] for axis in (*batch[0], *left)] + [arrays[1][axis] for axis in right]
    unify(kept, arrays[-1])
    return [arrays[0][axis] for axis in summed[0]]


def _product(site: Site, *factors: Unrolled) -> list[Unrolled]:
    (summed, batch), free = site.equation.params["dimension_numbers"], _free_axes(site.equation)
    dtype = site.equation.outputs[0].aval.dtype
    wide = register(dtype)
    if floats := [x.flat[0].dtype for x in factors if x.flat[0].dtype in FLOATS]:
        wide = np.result_type(*map(register, [*floats, *[dtype] * (dtype in FLOATS)]))

    def by_rows(k: int) -> Unrolled:
        order = batch[k], free[k], summed[k]
        x = emit.converted(factors[k], wide).transpose([axis for each in order for axis in each])
        return x.reshape([prod(factors[k].shape[axis] for axis in each) for each in order])

    def total(row: Sequence[Value], column: Sequence[Value]) -> Value:
        result = scalar.MUL(row[0], column[0])
        for a, b in zip(row[1:], column[1:], strict=True):
            result = scalar.multiply_add(a, b, result)
        return result

    pairs = zip(by_rows(0), by_rows(1), strict=True)
    totals = (total(row, column) for rows, columns in pairs for row in rows for column in columns)
    return [emit.converted(emit.arranged(totals, site.shape(-1)), dtype)]


def _running(op: Op, site: Site, x: Unrolled) -> list[Unrolled]:
    params, dtype = site.equation.params, x.flat[0].dtype
    way, result = -1 if params["reverse"] else 1, emit.converted(x, register(dtype))
    rows = np.moveaxis(result, params["axis"], -1)[..., ::way]
    for at in np.ndindex(rows.shape[:-1]):
        rows[at] = emit.arranged(accumulate(rows[at], op), rows.shape[-1:])
    return [emit.converted(result, dtype)]


def _place(site: Site, x: Unrolled) -> list[Unrolled]:
    """Of the first NaN, or else of the first extreme."""
    params, way = site.equation.params, 1 if site.equation.name == "argmax" else -1

    def of(row: Unrolled) -> Value:
        best, place = row[0], row[0].constant(0, params["index_dtype"])
        for k, each in enumerate(row[1:], start=1):
            is_number = scalar.EQUAL(best, best, dtype=BOOL)
            is_better = scalar.AND_NOT(is_number, AT_LEAST(*(best, each)[::way], dtype=BOOL))
            best = scalar.WHERE(is_better, each, best, dtype=best.dtype)
            place = scalar.WHERE(is_better, place.constant(k), place, dtype=place.dtype)
        return place

    rows = np.moveaxis(x, params["axes"][0], -1)
    return [emit.arranged(map(of, rows.reshape(-1, rows.shape[-1])), rows.shape[:-1])]


_ELEMENTWISE = partial(_by_axis_rule, axes.of_elementwise)
_SCATTERS: dict[Primitive, windows.Combine] = {
    lax.scatter_p: windows.replace,
    lax.scatter_add_p: scalar.ADD,
    lax.scatter_sub_p: scalar.SUB,
    lax.scatter_mul_p: scalar.MUL,
    lax.scatter_max_p: scalar.MAXIMUM,
    lax.scatter_min_p: scalar.MINIMUM,
}
_RUNNING = {"sum": scalar.ADD, "prod": scalar.MUL, "max": scalar.MAXIMUM, "min": scalar.MINIMUM}
_OWN: dict[str, SmallRule] = {
    "dot_general": SmallRule(_by_product, _product),
    **dict.fromkeys(["argmax", "argmin"], SmallRule(_by_reduction, _place)),
    **{
        f"cum{name}": SmallRule(partial(_along, "axis"), partial(_running, op))
        for name, op in _RUNNING.items()
    },
    "slice": SmallRule(partial(_by_slices, slices.of_slice), partial(emit.taken, slices.of_slice)),
    "dynamic_slice": SmallRule(windows.mixed_by_window, windows.dynamic_slice),
    "dynamic_update_slice": SmallRule(windows.mixed_by_window, windows.dynamic_update),
    "gather": SmallRule(windows.mixed_by_index, windows.gather),
    **{
        primitive.name: SmallRule(windows.mixed_by_index, partial(windows.scatter, combine))
        for primitive, combine in _SCATTERS.items()
    },
    "random_wrap": SmallRule(_by_words, keys.wrap),
    "random_unwrap": SmallRule(_by_words, keys.unwrap),
    "threefry2x32": SmallRule(_ELEMENTWISE, keys.threefry),
}
_MIXINGS: dict[Kind, Mixing] = {
    Kind.REDUCTION: _by_reduction,
    Kind.RESHAPE: _by_reshape,
    Kind.REVERSAL: partial(_along, "dimensions"),
    Kind.IOTA: partial(_along, "dimension"),
}


def small_rule_of(equation: Equation) -> SmallRule:
    if equation.name in _OWN:
        return _OWN[equation.name]
    rule = rule_of(equation.eqn)
    if rule.emit is None:
        raise UnsupportedError(f"no kernel has {equation.label}")
    if rule.slices:
        return SmallRule(partial(_by_slices, rule.slices), rule.emit)
    if equation.name == "tile":
        return SmallRule(_by_tile, rule.emit)
    return SmallRule(_MIXINGS.get(rule.kind) or partial(_by_axis_rule, rule.axes), rule.emit)

"""JAX's gathers and scatters of whole slices along one axis: their axis rule, and their nodes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import lax

from jaxops.ir import scalar
from jaxops.ir.domain import dims_of
from jaxops.ir.graph import Load, Op, Reducer, UnsupportedError, Value
from jaxops.ir.indexing import Scatter
from jaxops.ir.types import BOOL, FLOATS, INTEGERS
from jaxops.ir.views import View
from jaxops.jaxpr.flat import Equation, Var
from jaxops.translate.axes import Placing, SubAxis, finest, looped, unify, unrolled_shape
from jaxops.translate.emit import Site, Unrolled, arranged

TABLE, INDEX, POINTS = range(3)  # Among an equation's operands and then its result.
_MODE = lax.GatherScatterMode


class Indexing(NamedTuple):
    """How the axes of a table and of an index meet those of the *points*: a gather's result, or a
    scatter's updates.

    Attributes:
        axis: The table's that the index chooses along.
        component: Which of the index's numbers does so. The others start whole axes, as they do
            when `vmap` makes a gather of a `dynamic_slice`, and are clamped to 0.
        of_table, of_index: For each of their other axes, the one of the points.
    """

    axis: int
    component: int
    of_table: dict[int, int]
    of_index: dict[int, int]


def indexing_of(eqn: Any) -> Indexing | None:
    """None if it has several indices, takes part of an axis, or has one index for each slice."""
    table, index, points = (x.aval for x in (*eqn.invars, *eqn.outvars)[:3])
    windows, dropped, started, *batches = eqn.params["dimension_numbers"]
    is_concrete = all(isinstance(n, int) and n for n in (*table.shape, *points.shape))
    is_known = eqn.params["mode"] != _MODE.ONE_HOT and table.dtype in (*FLOATS, *INTEGERS)
    if not is_concrete or not is_known or (len(started) > 1 and eqn.params["mode"] != _MODE.CLIP):
        return None
    partners = dict(zip(*batches, strict=True))
    sliced = (a for a in range(table.ndim) if a not in dropped and a not in partners)
    of_table = dict(zip(sliced, windows, strict=True))
    of_index = dict(enumerate(a for a in range(points.ndim) if a not in windows))
    of_table |= {a: of_index[partner] for a, partner in partners.items()}
    taken = [points.shape[of_table[a]] if a in of_table else 1 for a in range(table.ndim)]
    cut = [a for a, n in enumerate(table.shape) if taken[a] != n]
    has_entries = any(index.shape[a] > 1 for a in of_index if a not in partners.values())
    if len(cut) != 1 or taken[axis := cut[0]] != 1 or axis not in started or not has_entries:
        return None
    of_table.pop(axis, None)
    return Indexing(axis, list(started).index(axis), of_table, of_index)


def described(equation: Equation) -> Indexing:
    indexing = indexing_of(equation.eqn)
    assert indexing is not None
    return indexing


def points_of(equation: Equation) -> Var:
    return (*equation.inputs, *equation.outputs)[POINTS]


def relate(equation: Equation, arrays: Sequence[Placing]) -> Placing:
    indexing, points = described(equation), arrays[POINTS]
    for array, places in (arrays[TABLE], indexing.of_table), (arrays[INDEX], indexing.of_index):
        for axis, place in places.items():
            unify([array[axis]], [points[place]])
    for table in arrays[TABLE], *arrays[POINTS + 1 :]:
        unify(table, arrays[TABLE])
    chosen, components = arrays[TABLE][indexing.axis], arrays[INDEX][-1]
    unify([chosen], [SubAxis(chosen.extent, is_indexed=True)])
    unify([components], [SubAxis(components.extent, is_unrolled=True)])
    return points


def require_whole(arrays: Sequence[Placing]) -> None:
    """Of an equation's table and index."""
    is_split = sum(part.is_indexed for part in finest(arrays[TABLE])) > 1
    if is_split or max(unrolled_shape([*arrays[TABLE], *arrays[INDEX][:-1]])) > 1:
        raise UnsupportedError("it slices an axis of a table or of an index")


def _index(site: Site, index: Unrolled) -> Value:
    require_whole(site.arrays)
    return np.broadcast_to(index, site.shape(INDEX)).flat[described(site.equation).component]


def stored(view: View, table: Value) -> Value:
    """What a graph stores for a table: a scatter, which rounds by itself, or an operand."""
    table = _with_base(table) or table
    op, args = table.node.op, table.args
    if args and isinstance(args[0].node.op, Scatter) and scalar.is_rounding(op, args[0].dtype):
        return stored(view, args[0])
    is_cast = isinstance(op, Load) and table.node.dtype != table.dtype
    if not isinstance(op, Load | Scatter) or op.view != view or is_cast:
        raise UnsupportedError("it stores a table that no scatter makes")
    return table


def _with_base(table: Value) -> Value | None:
    """x + (a sum into zeros) = that sum into x."""
    pairs = [table.args, table.args[::-1]] if table.node.op is scalar.ADD else []
    for base, total in pairs:
        is_alike = isinstance(base.node.op, Load) and base.node[2:] == total.node[2:]
        if is_alike and isinstance(op := total.node.op, Scatter) and op.reducer is scalar.SUM:
            zeros, index, terms = total.args
            if zeros.node.constant == 0:
                return table.builder.scatter(op, base, index, terms, total.dims)
    return None


def gather(site: Site, table: Unrolled, indices: Unrolled) -> list[Unrolled]:
    index, params = _index(site, indices), site.equation.params
    value = _gathered(table.flat[0], index)
    if params["mode"] == _MODE.FILL_OR_DROP:
        length = site.arrays[TABLE][described(site.equation).axis].extent
        fill = value.constant(np.asarray(params["fill_value"]).astype(value.dtype))
        value = scalar.WHERE(is_outside(index, length), fill, value, dtype=value.dtype)
    return [arranged([value], [1] * len(site.domain))]


def _gathered(table: Value, index: Value) -> Value:
    """What was done to a whole table, such as a cast, is done to the elements that are taken."""
    builder = table.builder
    if not table.is_of_table:
        return table
    if isinstance(table.node.op, Op):
        value = builder.copy(table.node, [_gathered(x, index) for x in table.args])
    else:
        value = builder.gather(table, index)
    return value._replace(dtype=table.dtype)


def is_outside(index: Value, length: int) -> Value:
    last = index.constant(min(length - 1, np.iinfo(index.dtype).max))
    below, above = (
        scalar.LESS(*x, dtype=BOOL) for x in [(index, index.constant(0)), (last, index)]
    )
    return scalar.OR(below, above)


def scatter(
    reducer: Reducer, site: Site, base: Unrolled, indices: Unrolled, terms: Unrolled
) -> list[Unrolled]:
    index, equation, table = _index(site, indices), site.equation, site.arrays[-1]
    (chosen,) = finest([table[described(equation).axis]])
    visited, kept = ([x.dimension for x in looped(each)] for each in (site.domain, table))
    if chosen.place is None or None in visited:
        raise UnsupportedError("it scatters along an axis that no array has")
    dims = dims_of(d or 0 for d in kept)
    op = Scatter(
        reducer,
        over=dims_of(d or 0 for d in visited) & ~dims,
        view=View.of_table(chosen.place, chosen.extent),
        clamps=equation.params["mode"] == _MODE.CLIP,
        is_sorted=equation.params["indices_are_sorted"]
        and len(equation.inputs[INDEX].long_axes) == 1,
    )
    term = scalar.NEG(terms.flat[0]) if equation.name == "scatter-sub" else terms.flat[0]
    value = site.builder.scatter(op, base.flat[0], index, term, dims)
    return [arranged([value._replace(dtype=equation.outputs[0].aval.dtype)], [1] * len(table))]

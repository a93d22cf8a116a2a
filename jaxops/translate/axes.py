"""Axes, and what each kind of primitive says about those of its arrays.

An axis is a product of *sub-axes*. A reshape regroups them and a transpose reorders them, so
neither does anything to a kernel. A slice splits off a small sub-axis that is *unrolled*: a kernel
repeats its code for each index of that one, and loops over the others. Along an *indexed* one,
which only a table has, it does neither.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from math import prod
from typing import Any

from jaxops.ir.domain import Axes, Shape
from jaxops.ir.graph import UnsupportedError
from jaxops.jaxpr import compat, flat
from jaxops.jaxpr.flat import Equation, Var
from jaxops.translate import limits
from jaxops.translate.expansions import contraction, picking
from jaxops.translate.slices import Finder, require_elements


class SubAxis:
    def __init__(
        self,
        extent: int,
        is_unrolled: bool = False,
        dimension: int | None = None,
        is_indexed: bool = False,
        place: int | None = None,
    ) -> None:
        self.extent, self.is_indexed = extent, is_indexed
        self.is_unrolled = is_unrolled or is_indexed
        self.dimension = dimension  # Of the kernel's space, once that is known.
        self.place = place  # The dimension of extent 1 in which an unrolled one lies, likewise.
        self._parts: Sequence[SubAxis] | None = () if extent == 1 else None

    def _split(self, outer: int) -> None:
        if self.dimension is not None:
            raise UnsupportedError("it splits an axis that it also uses whole")
        extents = outer, self.extent // outer
        self._parts = [SubAxis(n, self.is_unrolled, is_indexed=self.is_indexed) for n in extents]

    def _merge(self, other: SubAxis) -> None:
        if other.dimension is not None:
            self, other = other, self
        if other.dimension not in (None, self.dimension):
            raise UnsupportedError("it uses one array along two different axes")
        self.is_unrolled |= other.is_unrolled
        self.is_indexed |= other.is_indexed
        self.place = other.place if self.place is None else self.place
        if self.is_unrolled and self.dimension is not None:
            raise UnsupportedError("it slices an axis that it also uses whole")
        other._parts = [self]


# One for each axis of an array.
Placing = Sequence[SubAxis]


def fresh(shape: Shape) -> list[SubAxis]:
    return list(map(SubAxis, shape))


def finest(parts: Iterable[SubAxis]) -> list[SubAxis]:
    """What these have been found to consist of, the outermost first."""
    found = []
    for part in parts:
        if part._parts is None:
            found.append(part)
            continue
        pending, own = [part], []
        while pending:
            each = pending.pop()
            if each._parts is None:
                own.append(each)
            else:
                pending += reversed(each._parts)
        part._parts = own  # The next search is short.
        found += own
    return found


def looped(parts: Iterable[SubAxis]) -> list[SubAxis]:
    return [part for part in finest(parts) if not part.is_unrolled]


def unrolled_shape(placing: Placing) -> Shape:
    """Along each axis."""
    return tuple(
        prod(each.extent for each in finest([axis]) if each.is_unrolled and not each.is_indexed)
        for axis in placing
    )


def unify(first: Iterable[SubAxis], second: Iterable[SubAxis]) -> None:
    """The two count through the same elements in the same order."""
    while first and (first := finest(first)) and (second := finest(second)):
        a, b = first[0], second[0]
        if a.extent == b.extent:
            first, second = first[1:], second[1:]
            if a is not b:
                a._merge(b)
            continue
        if not isinstance(a.extent, int) or not isinstance(b.extent, int):
            raise UnsupportedError("it reshapes an axis of symbolic length")
        small, large = sorted((a, b), key=lambda part: part.extent)
        if large.extent % small.extent:
            raise UnsupportedError("it divides an axis in two ways that do not nest")
        large._split(small.extent)


# An axis rule takes the placings of an equation's operands and then of its results. It unifies what
# it can, and returns the equation's *domain*: the points that it visits.
AxisRule = Callable[[Equation, Sequence[Placing]], Placing]


def of_elementwise(equation: Equation, arrays: Sequence[Placing]) -> Placing:
    for each in arrays[:-1]:
        broadcast(each, arrays[-1])
    return arrays[-1]


def of_reduction(equation: Equation, arrays: Sequence[Placing]) -> Placing:
    reduced = reduced_axes(equation)
    for each in arrays[1:]:
        unify((part for axis, part in enumerate(arrays[0]) if axis not in reduced), each)
    return arrays[0]


def of_pick(equation: Equation, arrays: Sequence[Placing]) -> Placing:
    if not picking.is_pick(equation.eqn):
        raise UnsupportedError(f"no kernel has {equation.name}")
    return of_reduction(equation, arrays)


def of_contraction(equation: Equation, arrays: Sequence[Placing]) -> Placing:
    if (side := contraction.matrix_side(equation.eqn)) is None:
        raise UnsupportedError(f"no kernel has {equation.name}")
    met = contraction.vector_axes(equation.eqn, side)
    broadcast(arrays[1 - side], [arrays[side][axis] for axis in met])
    return of_reduction(equation, [arrays[side], arrays[-1]])


def of_custom_rule(equation: Equation, arrays: Sequence[Placing]) -> Placing:
    """Its operands broadcast as NumPy's do, and its results may all drop the same axes."""
    count, reduced = len(equation.inputs), reduced_axes(equation)
    domain = arrays[(*equation.inputs, *equation.outputs).index(widest(equation))]
    for each in arrays[:count]:
        broadcast(each[::-1], domain[::-1])
    for each in arrays[count:]:
        unify((part for axis, part in enumerate(domain) if axis not in reduced), each)
    return domain


def widest(equation: Equation) -> Var:
    """Of its arrays, the first result that is as wide as any, or else the first such operand."""
    return max((*equation.outputs, *equation.inputs), key=lambda x: len(x.long_axes))


def of_permutation(equation: Equation, arrays: Sequence[Placing]) -> Placing:
    unify((arrays[0][axis] for axis in order_of(equation)), arrays[-1])
    return arrays[-1]


def of_tile(equation: Equation, arrays: Sequence[Placing]) -> Placing:
    for repeats, before, after in zip(equation.params["reps"], *arrays, strict=True):
        unify([SubAxis(repeats), before], [after])
    return arrays[-1]


def of_broadcast(equation: Equation, arrays: Sequence[Placing]) -> Placing:
    broadcast(arrays[0], [arrays[-1][axis] for axis in equation.params["broadcast_dimensions"]])
    return arrays[-1]


def of_slices(find: Finder, equation: Equation, arrays: Sequence[Placing]) -> Placing:
    require_elements(equation)
    for each in (found := find(equation)):
        part = list(arrays[each.part])
        if each.dropped is not None:
            part.insert(each.dropped, SubAxis(1))
        for span, outer, inner in zip(each.spans, arrays[each.whole], part, strict=True):
            if span.is_whole:
                unify([outer], [inner])
                continue
            if not span.can_unroll:
                raise UnsupportedError(f"it is not some of at most {limits.UNROLLED} equal parts")
            shared = SubAxis(span.block // span.stride)
            blocks, phases = SubAxis(span.length // span.block, True), SubAxis(span.stride, True)
            unify([outer], [blocks, shared, phases])
            unify([inner], [SubAxis(span.taken // shared.extent, True), shared])
    return arrays[found[0].whole]


def reduced_axes(equation: Equation) -> Axes:
    """Of a reduction, a product with a vector, a pick of one element a row, or a custom rule."""
    if compat.rule_body(equation.eqn) is not None:
        if (points := widest(equation)).producer is equation:
            return ()
        inner: Iterable[Any] = flat.nested(equation.eqn)
        reductions = (x for x in inner if x.primitive.name.startswith(("reduce_", "argm")))
        whole = (x for x in reductions if x.invars[0].aval.shape == points.aval.shape)
        return next((tuple(x.params["axes"]) for x in whole if x.params.get("axes")), ())
    if (side := contraction.matrix_side(equation.eqn)) is not None:
        return tuple(equation.params["dimension_numbers"][0][side])
    if numbers := equation.params.get("dimension_numbers"):
        return tuple(numbers.start_index_map)
    return tuple(equation.params.get("axes", equation.inputs[0].long_axes[-1:]))


def order_of(equation: Equation) -> Sequence[int]:
    """In which a reshape, a squeeze or a transpose reads its operand's axes."""
    order = (
        equation.params.get("permutation")
        if "new_sizes" not in equation.params
        else equation.params["dimensions"]
    )
    return order or range(equation.inputs[0].aval.ndim)


def broadcast(operand: Placing, result: Placing) -> None:
    """An axis of extent 1 has no sub-axes, so it is unified with nothing."""
    for before, after in zip(operand, result, strict=False):
        unify([before], [after])

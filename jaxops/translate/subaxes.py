"""Which axes of a computation's arrays are the same, and how reshapes and slices subdivide them.

An axis is a product of *factors*. A reshape regroups factors and a transpose reorders them, so
neither does anything to a kernel. A slice takes some *pieces* of an axis: it splits off a small
factor that is *cut*. A kernel loops over the factors that are not cut, and repeats its code for
each piece.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from math import prod

from jaxops.ir.domain import Shape
from jaxops.ir.graph import UnsupportedError
from jaxops.jaxpr.flat import Equation
from jaxops.translate import limits, slices
from jaxops.translate.operator import OperatorPass

MOVEMENTS = {*slices.NAMES, "reshape", "squeeze", "transpose", "rev", "tile", "broadcast_in_dim"}


class Factor:
    def __init__(self, extent: int, is_cut: bool = False, dimension: int | None = None) -> None:
        self.extent, self.is_cut = extent, is_cut
        self.dimension = dimension  # Of the kernel's space, once that is known.
        self._parts: Sequence[Factor] | None = () if extent == 1 else None

    def _split(self, outer: int) -> None:
        if self.dimension is not None:
            raise UnsupportedError("it splits an axis that it also uses whole")
        self._parts = [Factor(n, self.is_cut) for n in (outer, self.extent // outer)]

    def _merge(self, other: Factor) -> None:
        if other.dimension is not None:
            self, other = other, self
        if other.dimension not in (None, self.dimension):
            raise UnsupportedError("it uses one array along two different axes")
        self.is_cut |= other.is_cut
        if self.is_cut and self.dimension is not None:
            raise UnsupportedError("it cuts an axis that it also uses whole")
        other._parts = [self]


# A factor for each axis of an array.
Placing = Sequence[Factor]


def fresh(shape: Shape) -> list[Factor]:
    return list(map(Factor, shape))


def finest(factors: Iterable[Factor]) -> list[Factor]:
    """What these have been found to consist of, the outermost first."""
    found = []
    for factor in factors:
        pending, own = [factor], []
        while pending:
            each = pending.pop()
            if each._parts is None:
                own.append(each)
            else:
                pending += reversed(each._parts)
        if factor._parts is not None:
            factor._parts = own  # The next search is short.
        found += own
    return found


def uncut(factors: Iterable[Factor]) -> list[Factor]:
    return [factor for factor in finest(factors) if not factor.is_cut]


def pieces(placing: Placing) -> Shape:
    """Along each axis."""
    return tuple(prod(each.extent for each in finest([axis]) if each.is_cut) for axis in placing)


def unify(first: Iterable[Factor], second: Iterable[Factor]) -> None:
    """The two count through the same elements in the same order."""
    while (first := finest(first)) and (second := finest(second)):
        a, b = first[0], second[0]
        if a.extent == b.extent:
            first, second = first[1:], second[1:]
            if a is not b:
                a._merge(b)
            continue
        if not isinstance(a.extent, int) or not isinstance(b.extent, int):
            raise UnsupportedError("it reshapes an axis of symbolic length")
        small, large = sorted((a, b), key=lambda factor: factor.extent)
        if large.extent % small.extent:
            raise UnsupportedError("it divides an axis in two ways that do not nest")
        large._split(small.extent)


def relate(equation: Equation, arrays: Sequence[Placing]) -> Placing:
    """Unifies what an equation says of its operands and then its results, and returns its *domain*:
    the points that it visits."""
    name, params = equation.name, equation.eqn.params
    first, last = arrays[0], arrays[-1]
    if name in slices.NAMES:
        for cut in (found := slices.cuts_of(equation.eqn)):
            _relate_cut(cut, arrays[cut.whole], list(arrays[cut.part]))
        return arrays[found[0].whole]
    if name.startswith("reduce_") and "axes" in params:
        unify((each for axis, each in enumerate(first) if axis not in params["axes"]), last)
        return first
    if name == "gather":  # Of one element a row.
        (picked,) = params["dimension_numbers"].start_index_map
        for each in arrays[1:]:
            unify((factor for axis, factor in enumerate(first) if axis != picked), each)
        return first

    if name in ("reshape", "squeeze", "transpose"):
        unify((first[axis] for axis in order_of(equation)), last)
    elif name == "tile":
        for repeats, before, after in zip(params["reps"], first, last, strict=True):
            unify([Factor(repeats), before], [after])
    elif name == "broadcast_in_dim":
        _broadcast(first, [last[axis] for axis in params["broadcast_dimensions"]])
    else:
        call = params.get("call")
        last = fresh(call.space.shape) if isinstance(call, OperatorPass) else last
        for each in arrays:
            _broadcast(each, last)
    return last


def order_of(equation: Equation) -> Sequence[int]:
    """In which a reshape, a squeeze or a transpose reads its operand's axes."""
    key = {"reshape": "dimensions", "transpose": "permutation"}.get(equation.name, "")
    return equation.eqn.params.get(key) or range(equation.inputs[0].aval.ndim)


def _broadcast(operand: Placing, result: Placing) -> None:
    """An axis of extent 1 has no factors, so it is unified with nothing."""
    for before, after in zip(operand, result, strict=False):
        unify([before], [after])


def _relate_cut(cut: slices.Cut, whole: Placing, part: list[Factor]) -> None:
    if cut.dropped is not None:
        part.insert(cut.dropped, Factor(1))
    for span, outer, inner in zip(cut.spans, whole, part, strict=True):
        if span.is_whole:
            unify([outer], [inner])
            continue
        if not span.has_pieces:
            raise UnsupportedError(f"it is not some of at most {limits.PIECES} equal pieces")
        shared = Factor(span.block // span.step)
        unify([outer], [Factor(span.length // span.block, True), shared, Factor(span.step, True)])
        unify([inner], [Factor(span.taken // shared.extent, True), shared])

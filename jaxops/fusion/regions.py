"""Cuts groups into regions that fit a kernel, and decides which are worth one."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import starmap

from jaxops.cuda.dims import Axes
from jaxops.cuda.dtypes import FLOATS
from jaxops.fusion import flat
from jaxops.fusion.flat import Equation, Var
from jaxops.fusion.groups import Groups
from jaxops.fusion.members import MOST_COST, Member, Members, View
from jaxops.fusion.region_pass import is_large
from jaxops.fusion.translate import keeps_elements_in_place

# Beyond these a kernel runs out of registers or takes long to compile, and the region is split.
MOST_MEMBERS, MOST_INPUTS = 96, 12
# How many cheap operations a region repeats so as to read a narrower array.
MOST_REPEATED = 3
EPILOGUE_COST = 8  # A bias, a cast and a ReLU.

# A source, and the dimensions of the region's space that its long axes lie along.
Operand = tuple[Var, Axes]


# What XLA merges into a neighbour's kernel, and ours cannot hold.
_MERGED = {
    *("slice", "dynamic_slice", "split", "concatenate", "stack", "pad", "transpose", "rev"),
    *("convert_element_type", "select_n", "clamp", "rem", "atan2", "tan", "erf_inv", "cbrt"),
}


class Readers:
    def __init__(self, equations: Sequence[Equation], members: Members) -> None:
        self.members = members
        # By each value's origin, the view of it that is read, and by what.
        self.of: dict[Var, list[tuple[Var, Equation]]] = defaultdict(list)
        for equation in equations:
            for var in equation.inputs:
                self.of[var.origin].append((var, equation))


class Region:
    """
    Attributes:
        like: A value that has the shape of the space.
        operands: What each member reads from outside.
        dimensions: Those that the long axes of each value made here lie along.
        repeated: How many of the first members are copies of equations that XLA keeps too.
        is_full: Whether it was cut short for its size.
    """

    def __init__(self, first: Member) -> None:
        self.like, self.kind = first.space, first.kind
        self.members: list[Member] = []
        self.operands: dict[tuple[Member, Var], Operand] = {}
        self.dimensions: dict[Var, Axes] = {}
        self.cost, self.repeated, self.is_full, self.has_statistics = 0, 0, False, False

    @property
    def inputs(self) -> list[Operand]:
        return list(dict.fromkeys(self.operands.values()))

    def add(self, member: Member) -> bool:
        """Whether the member fits, and has been added."""
        if (places := self._places(member)) is None:
            return False
        outside = {
            var: view for var, view in member.views.items() if view.source not in self.dimensions
        }
        operands = {
            (member, var): (v.source, tuple(places[a] for a in v.axes))
            for var, v in outside.items()
        }
        too_many = len({*self.operands.values(), *operands.values()}) > MOST_INPUTS
        if self.members and (
            too_many or self.cost + member.cost > MOST_COST or len(self.members) == MOST_MEMBERS
        ):
            self.is_full = True
            return False

        made = (v.source for v in member.views.values() if v.source in self.dimensions)
        reuses = any(len(self.dimensions[var]) < len(self.like.long_axes) for var in made)
        self.has_statistics |= member.has_statistics or (reuses and member.kind == self.kind)
        kept = tuple(d for axis, d in places.items() if axis not in member.reduced)
        self.dimensions.update(dict.fromkeys(member.equation.outputs, kept))
        self.operands.update(operands)
        self.members.append(member)
        self.cost += member.cost
        return True

    def _places(self, member: Member) -> dict[int, int] | None:
        """The dimension that each long axis of the member's space lies along."""
        axes, shape = member.space.long_axes, self.like.aval.shape
        places = (
            dict(zip(axes, self.like.long_axes, strict=True)) if member.kind == self.kind else {}
        )
        inside = [view for view in member.views.values() if view.source in self.dimensions]
        for view in inside:
            for axis, d in zip(view.axes, self.dimensions[view.source], strict=True):
                if places.setdefault(axis, d) != d:
                    return None
        if inside and member.space.aval.ndim == len(shape):  # A statistic that meets a parameter.
            places = {a: a for a in axes if member.space.aval.shape[a] == shape[a]} | places
        dimensions = [places.get(axis, -1) for axis in axes]
        if -1 in dimensions or dimensions != sorted(set(dimensions)):
            return None
        return (
            dict(zip(axes, dimensions, strict=True)) if inside or member.kind == self.kind else None
        )


def _cut(members: Sequence[Member]) -> Iterator[Region]:
    region = Region(members[0])
    for member in members:
        if not region.add(member):
            yield region
            region = Region(member)
            region.add(member)
    yield region


def is_demanded(region: Region) -> bool:
    """Whether it is a kernel at any size, for an operator or a power in it."""
    implementations = {each for member in region.members for each in member.implementations}
    if "cuda" in implementations or any(member.has_power for member in region.members):
        return True
    # XLA can merge a lone operator's definition with a matrix product.
    return None in implementations and (len(region.members) > 1 or _has_parameter(region))


def _has_parameter(region: Region) -> bool:
    return any(
        source.aval.dtype in FLOATS and len(dimensions) < len(region.like.long_axes)
        for source, dimensions in region.inputs
    )


def refusal(region: Region, readers: Readers) -> str | None:
    """Why XLA would run the region as fast under any transformation, unless it might not."""
    if is_demanded(region):
        return None
    if not region.has_statistics:
        cost = sum(member.cost for member in region.members)
        if not is_large(region.like.aval.shape):
            return "its arrays are small"
        if any(member.equation.name == "gather" for member in region.members):
            return "XLA reads only the elements that it picks"
        if not _has_parameter(region):
            return "XLA makes one pass of it each way too"
        if cost <= EPILOGUE_COST and any(map(_is_product, region.inputs)):
            return "XLA can do it at the end of the product before it"
    # A copy costs about as many passes as each reduction along rows, after the first, saves.
    moves = _moves_beside(region, readers)
    if sum(moves.values()) > max(_reductions_along_rows(region) - 1, 0):
        return f"XLA merges it with the {next(iter(moves)).name} beside it, which no kernel has"
    return None


def _reductions_along_rows(region: Region) -> int:
    def is_along_rows(member: Member) -> bool:
        axes = member.space.long_axes
        return axes[-1] in member.reduced and axes == sorted(axes, key=member.reduced.__contains__)

    whole = [each for each in region.members if each.kind == region.kind]
    return region.has_statistics * sum(map(is_along_rows, whole))


def _moves_beside(region: Region, readers: Readers) -> dict[Equation, float]:
    """For each whole array that the region reads or writes, the equation that would make XLA copy
    it, where with no kernel in the way XLA merges it. Each has that array's size,
    as a multiple of the smallest."""
    own = {member.equation for member in region.members}
    rank = len(region.like.long_axes)

    def move_between(var: Var, other: Equation | None) -> Equation | None:
        if other is not None and other.name in _MERGED and other not in readers.members:
            return other
        views = flat.needed([var], {var.origin}) if other in readers.members else []
        return next((view for view in views if not keeps_elements_in_place(view)), None)

    sides = [[(var, var.origin.producer)] for var, d in region.inputs if len(d) == rank]
    for made in (var for var, d in region.dimensions.items() if len(d) == rank):
        sides.append([(var, each) for var, each in readers.of[made] if each not in own])
    sizes = [side[0][0].aval.dtype.itemsize if side else 0 for side in sides]
    moves = (next(filter(None, starmap(move_between, side)), None) for side in sides)
    least = max(min(filter(None, sizes), default=0), 2)
    return {move: size / least for move, size in zip(moves, sizes, strict=True) if move}


def _is_product(operand: Operand) -> bool:
    producer = operand[0].origin.producer
    return producer is not None and producer.name in ("dot_general", "conv_general_dilated")


def _reading_narrower(region: Region, left_to_xla: dict[Equation | None, Member]) -> Region:
    """With the cheap producers that it can compute again, whose own operand is narrower.

    Otherwise XLA would write out, say, the float32 copy that it makes of a bfloat16 array.
    """

    def chain_to_narrower(var: Var) -> list[Member]:
        chain, source = [], var
        for _ in range(MOST_REPEATED):
            maker = left_to_xla.get(source.producer)
            if not maker or maker.reduced or maker.cost > 2 or maker.kind != region.kind:
                break
            large: list[View] = list(filter(maker.is_whole, maker.views.values()))
            if len(large) != 1 or flat.rule_body(maker.equation.eqn):
                break
            chain.append(maker)
            source = large[0].source
            if source.aval.dtype.itemsize < var.aval.dtype.itemsize:
                return chain
        return []

    repeated = {member for var, _ in region.inputs for member in chain_to_narrower(var)}
    wider = Region(region.members[0])
    members = [*sorted(repeated, key=lambda member: member.equation.position), *region.members]
    if not repeated or not all(map(wider.add, members)):
        return region
    wider.repeated, wider.is_full = len(repeated), region.is_full
    return wider


def schedule(
    equations: Sequence[Equation], members: Members
) -> Iterator[tuple[Region, str | None] | Equation]:
    """Each region with its `refusal`, and each other equation, in an order that can run."""
    left_to_xla: dict[Equation | None, Member] = {}
    readers = Readers(equations, members)
    for group in Groups(equations, members).in_order():
        if group[0] not in members:
            yield from group
            continue
        for region in _cut([members[each] for each in group]):
            reason = refusal(region, readers)
            yield region if reason else _reading_narrower(region, left_to_xla), reason
            if reason or not (is_demanded(region) or is_large(region.like.aval.shape)):
                left_to_xla.update((member.equation, member) for member in region.members)

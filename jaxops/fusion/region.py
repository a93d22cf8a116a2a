"""Members that one kernel can hold, and the index space in which all their arrays lie."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from math import prod
from typing import Any, NamedTuple

from jaxops.fusion.fusible import Member
from jaxops.ir.domain import axes_of, long_dims
from jaxops.ir.graph import UnsupportedError
from jaxops.ir.views import Window
from jaxops.jaxpr.flat import Var
from jaxops.lowering.space import Space, partitions_of
from jaxops.translate import limits, slices, subaxes
from jaxops.translate.placed import Placed
from jaxops.translate.subaxes import Factor, Placing


class TooLargeError(UnsupportedError):
    def __init__(self) -> None:
        super().__init__("it would not fit in one kernel")


class Operand(NamedTuple):
    source: Var
    placed: Placed


class Region:
    """It raises `UnsupportedError` if no one space suits the members.

    Attributes:
        like: A value that varies along every dimension.
        operands: What each member reads from outside.
        made: How each value that is made here would lie in the space.
        has_statistics: Whether it uses the result of a reduction again.
        mixes_pieces: Whether an operation meets two slices.
        repeated: How many of the first members are copies of equations that XLA keeps too.
        is_full: Whether it was cut short for its size.
    """

    def __init__(self, members: Sequence[Member]) -> None:
        self.members, self.repeated, self.is_full = members, 0, False
        self.moves = [member for member in members if member.is_movement]
        self._made: dict[Var, Placing] = {}
        self._whole: dict[Var, Placing] = {}  # Operands that are not broadcast.
        self._read: dict[tuple[Member, Var], Placing] = {}
        domains = {member: self._relate(member) for member in members}
        # What has no movement is laid out as its shape says, even before its parts are connected.
        for member in () if self.moves else members:
            if member.kind == members[0].kind:
                subaxes.unify(domains[member], domains[members[0]])

        widest = max(members, key=lambda member: len(subaxes.uncut(domains[member])))
        self.like = widest.space
        self._dimensions = subaxes.uncut(domains[widest])
        arrays = [*self._made.values(), *self._read.values()]
        for own in map(subaxes.uncut, (*domains.values(), *arrays)):
            if len(set(own)) < len(own) or not set(own) <= set(self._dimensions):
                raise UnsupportedError("its arrays do not lie in one space")
        self._places = self._lay_out(domains[widest], arrays)
        self.space = self._space(domains[widest])

        self.made = {var: self._placed(placing) for var, placing in self._made.items()}
        self.operands = {
            (member, var): Operand(member.views[var].source, self._operand(member, placing))
            for (member, var), placing in self._read.items()
        }
        self.inputs = list(dict.fromkeys(self.operands.values()))
        self._check_movements(domains)
        self.cost = sum(each.cost * prod(subaxes.pieces(domains[each])) for each in members)
        loads = sum(self.pieces(placed) for _, placed in self.inputs)
        if len(members) > 1 and (
            loads > limits.LOADS or self.cost > limits.COST or len(members) > limits.MEMBERS
        ):
            raise TooLargeError
        self.has_statistics, self.mixes_pieces = self._reuses(domains), self._mixes_pieces()

    def is_whole(self, placed: Placed) -> bool:
        return not long_dims(self.space.shape) & ~long_dims(placed.shape)

    def pieces(self, placed: Placed) -> int:
        return prod(n for n, m in zip(placed.shape, self.space.shape, strict=True) if m == 1)

    def _relate(self, member: Member) -> Placing:
        equation = member.equation
        results = [self._made.setdefault(v, subaxes.fresh(v.aval.shape)) for v in equation.outputs]
        if member.window:
            self._read[member, equation.inputs[0]] = results[0]
            return results[0]
        operands = [subaxes.fresh(var.aval.shape) for var in equation.inputs]
        for var, placing in zip(equation.inputs, operands, strict=True):
            if view := member.views.get(var):
                source = self._made.get(view.source)
                if source is None:
                    source = subaxes.fresh(view.source.aval.shape)
                    if member.is_whole(var):
                        source = list(self._whole.setdefault(view.source, source))
                    source = self._read.setdefault((member, var), source)
                subaxes.unify(source, (placing[axis] for axis in axes_of(long_dims(view.shape))))
        return subaxes.relate(equation, [*operands, *results])

    def _slots(self, placing: Placing) -> Iterator[tuple[tuple[Factor | None, bool], int]]:
        """Where each factor goes, and its extent. Pieces go just before the next other factor."""
        own = subaxes.finest(placing)
        for k, factor in enumerate(own):
            yield (next(iter(subaxes.uncut(own[k:])), None), factor.is_cut), factor.extent

    def _lay_out(self, domain: Placing, arrays: Sequence[Placing]) -> dict[Any, int]:
        """The dimension of each slot. The domain's own axes of extent 1 stay."""
        used = {slot for placing in arrays for slot, _ in self._slots(placing)}
        slots: list[Any] = []
        for axis in domain:
            slots += [axis] * (axis.extent == 1)
            for factor in subaxes.uncut([axis]):
                slots += [(factor, True)] * ((factor, True) in used) + [(factor, False)]
        slots += [(None, True)] * ((None, True) in used)
        return {slot: d for d, slot in enumerate(slots)}

    def _space(self, domain: Placing) -> Space:
        shape, partitions = [1] * len(self._places), [None] * len(self._places)
        for axis, partition in zip(domain, partitions_of(self.like.aval), strict=True):
            if axis in self._places:
                partitions[self._places[axis]] = partition
            for factor in subaxes.uncut([axis]):
                d = self._places[factor, False]
                shape[d], partitions[d] = factor.extent, partition
        mesh = self.like.aval.sharding.mesh if any(partitions) else None
        return Space(tuple(shape), tuple(partitions), mesh)

    def _placed(self, placing: Placing) -> Placed:
        axes = [(self._places[slot], extent) for slot, extent in self._slots(placing)]
        return Placed.along(len(self._places), axes)

    def _operand(self, member: Member, placing: Placing) -> Placed:
        windows = tuple(
            Window(self._unsharded(placing[axis]), span.length, span.start)
            for axis, span in member.window.items()
        )
        return self._placed(placing)._replace(windows=windows)

    def _unsharded(self, axis: Factor) -> int:
        """The one dimension that the axis is."""
        d = self._places.get((*subaxes.finest([axis]), False))
        if d is None or self.space.partitions[d]:
            raise UnsupportedError("it takes part of an axis that is sharded, or split as well")
        return d

    def _check_movements(self, domains: dict[Member, Placing]) -> None:
        """A kernel moves nothing between devices, and adds no two gradients of one array."""
        if not self.moves:
            return
        readers = Counter(source for source, _ in self.inputs)
        if any(placed.windows and readers[source] > 1 for source, placed in self.inputs):
            raise UnsupportedError("it reads an array beside a slice of it")
        if any(prod(subaxes.pieces(each)) > limits.PIECES for each in domains.values()):
            raise TooLargeError
        read = (
            (member.views[var].source, each)
            for (member, var), each in self._read.items()
            if not member.window
        )
        for var, placing in (*self._made.items(), *read):
            for axis, partition in zip(placing, partitions_of(var.aval), strict=True):
                own = [self._places.get((factor, False)) for factor in subaxes.finest([axis])]
                found = [None if d is None else self.space.partitions[d] for d in own]
                is_kept = found == [partition] or not (partition or any(found))
                if not is_kept and (partition or var in self._made):
                    raise UnsupportedError("it moves elements along an axis that is sharded")
        for member in (member for member in self.moves if member.equation.name == "rev"):
            partitions = partitions_of(member.space.aval)
            if any(partitions[axis] for axis in member.equation.eqn.params["dimensions"]):
                raise UnsupportedError("it moves elements along an axis that is sharded")

    def _reuses(self, domains: dict[Member, Placing]) -> bool:
        small: set[Var] = set()
        for member in self.members:
            reads_small = any(view.source in small for view in member.views.values())
            is_whole = len(subaxes.uncut(domains[member])) == len(self._dimensions)
            if member.has_statistics or (reads_small and is_whole):
                return True
            if member.reduced or reads_small:
                small.update(v for v in member.equation.outputs if not self.is_whole(self.made[v]))
        return False

    def _mixes_pieces(self) -> bool:
        cut_from: dict[Var, set[Var]] = {}
        for member in self.members if self.moves else ():
            met = {each for v in member.views.values() for each in cut_from.get(v.source, ())}
            if len(met) > 1 and not member.is_movement:
                return True
            for var in member.equation.outputs:
                cut_from[var] = {var} if member.equation.name in slices.TAKING else met
        return False

"""Operations that one kernel can hold, and the index space in which all their arrays lie."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

from jaxops.fusion.fusible import FusibleOp
from jaxops.ir.domain import axes_of, long_dims
from jaxops.ir.graph import UnsupportedError
from jaxops.ir.views import Window
from jaxops.jaxpr.flat import Equation, FirstReaders, Var
from jaxops.lowering.space import Space, partitions_of
from jaxops.translate import indexing, limits
from jaxops.translate.axes import Placing, SubAxis, finest, fresh, looped, unify, unrolled_shape
from jaxops.translate.inference import Inference
from jaxops.translate.placed import Placed
from jaxops.translate.primitives import Kind


class TooLargeError(UnsupportedError):
    def __init__(self) -> None:
        super().__init__("it would not fit in one kernel")


class Operand(NamedTuple):
    source: Var
    placed: Placed


class Region:
    """It raises `UnsupportedError` if no one space suits the operations.

    Attributes:
        like: A value that varies along every dimension.
        operands: What each operation reads from outside.
        made: How each value that is made here would lie in the space.
        has_statistics: Whether it uses the result of a reduction again.
        mixes_slices: Whether an operation meets two slices.
        repeated: How many of the first operations are copies of equations that XLA keeps too.
        is_full: Whether it was cut short for its size.
    """

    def __init__(self, ops: Sequence[FusibleOp]) -> None:
        self.ops, self.repeated, self.is_full = ops, 0, False
        self.moves = [op for op in ops if op.is_movement]
        self.has_views = bool(self.moves) or any(op.is_short_sum for op in ops)
        self._axes = Inference()
        self._made = self._axes.placings
        self._whole: dict[Var, Placing] = {}  # Operands that are not broadcast.
        self._read: dict[tuple[FusibleOp, Var], Placing] = {}
        self._fetched: dict[tuple[FusibleOp, Var], Placing] = {}
        domains = {op: self._relate(op) for op in ops}
        # What has no movement is laid out as its shape says, even before its parts are connected.
        for op in () if self.has_views else ops:
            if op.footprint == ops[0].footprint:
                unify(domains[op], domains[ops[0]])

        ranks = {op: len(looped(domains[op])) for op in ops}
        widest = max(ops, key=lambda op: (ranks[op], sum(map(bool, op.footprint[1]))))
        self.like = widest.points
        self._dimensions = looped(domains[widest])
        arrays = [*self._made.values(), *self._read.values(), *self._fetched.values()]
        for own in map(looped, (*domains.values(), *arrays)):
            if len(set(own)) < len(own) or not set(own) <= set(self._dimensions):
                raise UnsupportedError("its arrays do not lie in one space")
        self._places = self._lay_out(domains[widest], arrays)
        self.space = self._space(domains[widest])

        self.made = {var: self._placed(placing) for var, placing in self._made.items()}
        self.operands = {
            (op, var): Operand(op.reads[var].source, self._operand(op, placing))
            for (op, var), placing in self._read.items()
        }
        self.operands |= {key: self._fetch(*key) for key in self._fetched}
        self.inputs = list(dict.fromkeys(self.operands.values()))
        self._check_movements(domains)
        self.cost = sum(each.cost * prod(unrolled_shape(domains[each])) for each in ops)
        arrays_read = (placed for source, placed in self.inputs if source.long_axes)
        loads = sum(self.copies(x) if self.is_whole(x) else 1 for x in arrays_read)
        if len(ops) > 1 and (
            loads > limits.LOADS or self.cost > limits.COST or len(ops) > limits.OPERATIONS
        ):
            raise TooLargeError
        self.has_statistics, self.mixes_slices = self._reuses(ranks), self._mixes_slices()

    def has(self, kind: Kind) -> bool:
        return any(op.rule.kind in kind for op in self.ops)

    def is_whole(self, placed: Placed) -> bool:
        return not long_dims(self.space.shape) & ~long_dims(placed.shape)

    @functools.cached_property
    def passable(self) -> dict[Var, Operand]:
        """The operands whose gradients its backward pass could add another to, on the way."""
        gathers = (op for op in self.ops if op.rule.kind is Kind.GATHER)
        tables = ((op, op.equation.inputs[indexing.TABLE]) for op in gathers)
        found = {var: self.operands[op, var] for op, var in tables if op.fetches[var] is var}
        whole = (x for x in self.inputs if self.is_whole(x.placed) and not x.placed.windows)
        return found | {x.source: x for x in whole}

    def copies(self, placed: Placed) -> int:
        return prod(n for n, m in zip(placed.shape, self.space.shape, strict=True) if m == 1)

    def transposed(self, var: Var, order: Sequence[int]) -> Placed:
        """How a value that is made here would lie in the space, with its axes in that order."""
        return self._placed([self._made[var][axis] for axis in order])

    def _relate(self, op: FusibleOp) -> Placing:
        equation = op.equation
        if op.window:
            self._read[op, equation.inputs[0]] = self._axes.of(equation.outputs[0])
            return self._axes.of(equation.outputs[0])
        self._axes.relate(equation, functools.partial(self._placing, op))
        domain = self._axes.domains[equation]
        for axis in op.reduced if op.is_short_sum else ():
            if partitions_of(op.points.aval)[axis]:
                raise UnsupportedError("it sums over a short axis that is sharded")
            for part in finest([domain[axis]]):
                part.is_unrolled = True
        return domain

    def _placing(self, op: FusibleOp, var: Var) -> Placing:
        """Each use of a broadcast operand from outside may lie along other dimensions."""
        if var.producer is op.equation:
            return self._axes.of(var)
        placing = fresh(var.aval.shape)
        if var in op.fetches:
            self._fetched[op, var] = placing
        if read := op.reads.get(var):
            if (source := self._made.get(read.source)) is None:
                source = fresh(read.source.aval.shape)
                if op.is_whole(var):
                    source = self._whole.setdefault(read.source, source)
                source = self._read.setdefault((op, var), source)
            unify(source, (placing[axis] for axis in axes_of(long_dims(read.shape))))
        return placing

    def _slots(self, placing: Placing) -> list[tuple[tuple[SubAxis | None, bool], int]]:
        """Where each sub-axis goes, and its extent. An unrolled one goes before the next other."""
        slots, following = [], None
        for part in reversed(finest(placing)):
            following = following if part.is_unrolled else part
            slots.append(((following, part.is_unrolled), part.extent))
        return slots[::-1]

    def _lay_out(self, domain: Placing, arrays: Sequence[Placing]) -> dict[Any, int]:
        """The dimension of each slot. The domain's own axes of extent 1 stay."""
        used = {slot for placing in arrays for slot, _ in self._slots(placing)}
        slots: list[Any] = []
        for axis in domain:
            slots += [axis] * (axis.extent == 1)
            for part in looped([axis]):
                slots += [(part, True)] * ((part, True) in used) + [(part, False)]
        slots += [(None, True)] * ((None, True) in used)
        return {slot: d for d, slot in enumerate(slots)}

    def _space(self, domain: Placing) -> Space:
        shape, partitions = [1] * len(self._places), [None] * len(self._places)
        for axis, partition in zip(domain, partitions_of(self.like.aval), strict=True):
            if axis in self._places:
                partitions[self._places[axis]] = partition
            for part in looped([axis]):
                d = self._places[part, False]
                shape[d], partitions[d] = part.extent, partition
        mesh = self.like.aval.sharding.mesh if any(partitions) else None
        return Space(tuple(shape), tuple(partitions), mesh)

    def _placed(self, placing: Placing) -> Placed:
        axes = [(self._places[slot], extent) for slot, extent in self._slots(placing)]
        return Placed.along(len(self._places), axes)

    def _operand(self, op: FusibleOp, placing: Placing) -> Placed:
        windows = tuple(
            Window(self._unsharded(placing[axis]), span.length, span.start)
            for axis, span in op.window.items()
        )
        return self._placed(placing)._replace(windows=windows)

    def _fetch(self, op: FusibleOp, var: Var) -> Operand:
        """A kernel takes a table or an index as it lies in memory."""
        arrays = self._axes.arrays[op.equation]
        indexing.require_whole(arrays)
        if any(self._placed(each).order for each in arrays[: indexing.POINTS]):
            raise UnsupportedError("it transposes a table or an index")
        use = op.equation if var is op.equation.inputs[indexing.TABLE] else None
        return Operand(op.fetches[var], self._placed(self._fetched[op, var])._replace(use=use))

    def _unsharded(self, axis: SubAxis) -> int:
        """The one dimension that the axis is."""
        d = self._places.get((*finest([axis]), False))
        if d is None or self.space.partitions[d]:
            raise UnsupportedError("it takes part of an axis that is sharded, or split as well")
        return d

    def _check_movements(self, domains: dict[FusibleOp, Placing]) -> None:
        """A kernel moves nothing between devices, and adds no two gradients of one array."""
        if not self.has_views:
            return
        readers = Counter(source for source, _ in self.inputs)
        if any(placed.windows and readers[source] > 1 for source, placed in self.inputs):
            raise UnsupportedError("it reads an array beside a slice of it")
        if any(prod(unrolled_shape(each)) > limits.UNROLLED for each in domains.values()):
            raise TooLargeError
        read = (
            (op.reads[var].source, each) for (op, var), each in self._read.items() if not op.window
        )
        for var, placing in (*self._made.items(), *read):
            for axis, partition in zip(placing, partitions_of(var.aval), strict=True):
                own = [self._places.get((part, False)) for part in finest([axis])]
                found = [None if d is None else self.space.partitions[d] for d in own]
                is_kept = found == [partition] or not (partition or any(found))
                if not is_kept and (partition or var in self._made):
                    raise UnsupportedError("it moves elements along an axis that is sharded")
        for op in (op for op in self.moves if op.rule.kind is Kind.REVERSAL):
            partitions = partitions_of(op.points.aval)
            if any(partitions[axis] for axis in op.equation.params["dimensions"]):
                raise UnsupportedError("it moves elements along an axis that is sharded")

    def _reuses(self, ranks: dict[FusibleOp, int]) -> bool:
        small: set[Var] = set()
        for op in self.ops:
            reads_small = any(read.source in small for read in op.reads.values())
            is_whole = ranks[op] == len(self._dimensions)
            if op.has_statistics or (reads_small and is_whole):
                return True
            if op.reduced or reads_small:
                small.update(v for v in op.equation.outputs if not self.is_whole(self.made[v]))
        return False

    def _mixes_slices(self) -> bool:
        cut_from: dict[Var, set[Var]] = {}
        for op in self.ops if self.moves else ():
            met = {each for v in op.reads.values() for each in cut_from.get(v.source, ())}
            if len(met) > 1 and not op.is_movement:
                return True
            for var in op.equation.outputs:
                cut_from[var] = {var} if op.rule.kind is Kind.SLICE else met
        return False


Unit = tuple[Region | Equation, FirstReaders]  # With what a region makes for others.

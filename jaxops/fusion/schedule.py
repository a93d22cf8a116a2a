"""Makes regions of the groups, and leaves out the movements that no kernel gains from holding."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, count
from operator import itemgetter

from jaxops.fusion import notes, profit
from jaxops.fusion.borders import Borders
from jaxops.fusion.fusible import FusibleOp, FusibleOps
from jaxops.fusion.partition import Groups
from jaxops.fusion.profit import Readers
from jaxops.fusion.region import Region, TooLargeError
from jaxops.fusion.rematerialise import Rematerialiser
from jaxops.fusion.storage import Storage
from jaxops.ir.graph import UnsupportedError
from jaxops.jaxpr import flat
from jaxops.jaxpr.flat import Equation, Var
from jaxops.translate import limits
from jaxops.translate.primitives import Kind, is_a

# Each attempt to group leaves out more movements. After this many, it leaves out all in doubt.
MOST_ATTEMPTS = 6

RegionOf = Callable[[tuple[FusibleOp, ...]], Region]


def schedule(
    function: flat.Flat, ops: FusibleOps, remat: Rematerialiser, borders: Borders
) -> list[Region | Equation]:
    """Each region that may be worth a kernel, and each other equation, in an order that can run."""
    readers, region_of = Readers(function, ops), functools.cache(Region)

    def units_of(group: tuple[FusibleOp, ...]) -> Iterator[Region | Equation]:
        for region in _cut(group, region_of):
            equations = [op.equation for op in region.ops]
            if not (reason := profit.refusal(region, readers)):
                wider = remat.widened(region, readers)
                reason = profit.lost_at_borders(wider, readers, borders)
                if reason and (scatters := _scatters_alone(region, readers, borders)):
                    yield from (scatters.get(each, each) for each in equations)
                    continue
                start = borders.merged_start(region) if reason else set()
                if 0 < len(start) < len(region.ops):
                    for is_start in True, False:
                        yield from units_of(
                            tuple(x for x in region.ops if (x in start) == is_start)
                        )
                    continue
                if reason and profit.may_gain_backwards(wider, readers, borders):
                    reason = None
            yield from equations if reason else [wider]
            if reason and not all(x in remat.from_indices or x in ops.casts for x in equations):
                notes.of_equations(equations, reason)
            if reason or not (profit.is_demanded(region) or profit.is_of_large_arrays(region)):
                remat.left_to_xla.update((op.equation, op) for op in region.ops)

    units: list[Region | Equation] = []
    for group in _groups(function.equations, readers, region_of, borders.storage):
        units += units_of(tuple(ops[each] for each in group)) if group[0] in ops else group
    return _as_written(units)


def _scatters_alone(region: Region, readers: Readers, borders: Borders) -> dict[Equation, Region]:
    """Those that may pay if they work their terms out again, and XLA makes all else."""
    found, by_equation = {}, {op.equation: op for op in region.ops}
    for op in (x for x in region.ops if x.rule.kind is Kind.SCATTER and x.contends):
        needed = flat.needed(op.equation.outputs, {x.source for x in region.inputs})
        with contextlib.suppress(UnsupportedError):
            alone = Region([by_equation[each] for each in needed if each in by_equation])
            alone.repeated = len(alone.ops) - 1
            if not profit.lost_at_borders(alone, readers, borders):
                found[op.equation] = alone
    return found


def _as_written(units: Sequence[Region | Equation]) -> list[Region | Equation]:
    """As near the function's own order as the regions allow. XLA's choices depend on it."""
    turns: dict[Equation | None, int] = {None: 0}
    keyed, last_effect = [], None
    for unit in units:
        ops = () if isinstance(unit, Equation) else unit.ops
        own = [unit] if isinstance(unit, Equation) else [x.equation for x in ops[unit.repeated :]]
        before = [
            x.origin.producer for each in (*own, *(op.equation for op in ops)) for x in each.inputs
        ]
        if own[0].is_ordered:
            before, last_effect = [*before, last_effect], own[0]
        turn = max(*(each.position for each in own), *(turns.get(each, 0) for each in before), 0)
        turns.update(dict.fromkeys(own, turn))
        keyed.append((turn, unit))
    return [unit for _, unit in sorted(keyed, key=itemgetter(0))]


def _groups(
    equations: Sequence[Equation], readers: Readers, region_of: RegionOf, storage: Storage
) -> list[list[Equation]]:
    """Each that still has a movement, a pick or an unrolled sum is one region that may pay."""
    ops = readers.ops
    for attempt in count(1):
        groups = Groups(equations, ops).in_order()
        refusals: dict[Equation, str] = {}
        for group in (tuple(ops[each] for each in g) for g in groups if g[0] in ops):
            moves = [op.equation for op in group if op.is_movement]
            picks = [op.equation for op in group if op.rule.kind is Kind.PICK]
            optional = moves or [op.equation for op in group if op.is_short_sum] or picks
            indexed = [op.equation for op in group if op.fetches]
            if indexed and not any(op.contends for op in group):
                refusals |= dict.fromkeys(indexed, profit.UNCONTENDED)
            elif idle := _idle_movements(group, readers, storage) if moves else []:
                refusals |= dict.fromkeys(idle if attempt < MOST_ATTEMPTS else moves, _IDLE)
            elif optional and (reason := _refusal(group, readers, region_of)):
                refusals |= dict.fromkeys(picks if reason == profit.PICKED else optional, reason)
        if not refusals:
            break
        ops.refuse(refusals)
    return groups


_IDLE = "XLA can do it on the way to what follows"


def _refusal(group: tuple[FusibleOp, ...], readers: Readers, region_of: RegionOf) -> str | None:
    try:
        return profit.refusal(region_of(group), readers)
    except UnsupportedError as reason:
        return str(reason) if any(op.is_movement or op.is_short_sum for op in group) else None


def _idle_movements(
    group: Sequence[FusibleOp], readers: Readers, storage: Storage
) -> list[Equation]:
    """Those at the group's edge that would save no copy, or make it write an array twice."""
    own = {op.equation for op in group}

    def readers_of(var: Var) -> list[Equation | None]:
        return [each for _, each in readers.of[var.origin]]

    def is_idle_end(equation: Equation) -> bool:
        after = [each for var in equation.outputs for each in readers_of(var)]
        if is_a(equation, Kind.JOIN) or not own.isdisjoint(after):
            return False
        source = equation.inputs[0].origin
        is_written_too = source.producer not in own or not own.issuperset(readers_of(source))
        return is_written_too or storage.is_alias(equation) or is_a(equation, Kind.RESHAPE)

    def is_idle_start(op: FusibleOp) -> bool:
        var = op.equation.inputs[0]
        if op.rule.kind is not Kind.RESHAPE or var not in op.reads or not op.is_whole(var):
            return False
        siblings = own.intersection(readers_of(var))
        return var.origin.producer not in own and len(siblings) == 1

    idle = []
    for ops, is_idle in (
        (reversed(group), lambda x: is_idle_end(x.equation)),
        (group, is_idle_start),
    ):
        for op in ops:
            if op.is_movement and op.equation in own and is_idle(op):
                own.remove(op.equation)
                idle.append(op.equation)
    return idle


def _cut(ops: tuple[FusibleOp, ...], region_of: RegionOf) -> Iterator[Region]:
    """Each region takes about as many of the operations as it can, in order."""
    while ops:
        costs = accumulate(op.cost for op in ops[: limits.OPERATIONS])
        most = size = max(sum(cost <= limits.COST for cost in costs), 1)
        region, is_full = None, most < len(ops)
        fits = 0
        while fits < most:
            try:
                region, fits = region_of(ops[:size]), size
            except UnsupportedError as reason:
                most, is_full = size - 1, isinstance(reason, TooLargeError)
            size = (fits + most + 1) // 2
        assert region is not None  # One operation always fits.
        region.is_full = is_full
        yield region
        ops = ops[fits:]

"""Groups the equations that one kernel could hold, and orders the groups.

Each equation gets a depth: the most barriers between it and the function's results, where a barrier
is any edge that a kernel cannot hold. Connected equations of one depth form a group. A path that
leaves a group crosses a barrier and cannot come back, so groups never form a cycle, and finding
them takes time in proportion to the function. Then neighbours merge wherever no path runs between.
"""

from collections import defaultdict
from collections.abc import Sequence
from graphlib import TopologicalSorter
from typing import Any

from jaxops.fusion.fusible import FusibleOp, FusibleOps, footprint
from jaxops.jaxpr.flat import Equation, Var
from jaxops.translate import limits
from jaxops.translate.primitives import Kind, is_a

MOST_SEARCHED = 32  # Groups, for a path between two. Beyond that there is taken to be one.


def _is_smaller(elements: Any, than: Any) -> bool:
    """A symbolic extent is taken to be above 1."""
    return bool(elements != than and than % elements == 0) if elements else False


def statistics(ops: FusibleOps) -> dict[Equation, set[Any]]:
    """The reductions whose result meets their own space again, and the small work on the way.

    A space is known by the number of its elements, which no reshape changes.
    """

    def makers(op: FusibleOp) -> list[Equation]:
        producers = (read.source.producer for read in op.reads.values())
        return [x for x in producers if x and x in ops and not is_a(x, Kind.SCATTER)]

    reduced_from: dict[Equation, set[Any]] = {}
    for equation, op in ops.items():
        own = op.points.elements
        inherited = {each for maker in makers(op) for each in reduced_from[maker]}
        smaller = {each for each in inherited if _is_smaller(own, each)}
        is_smaller = bool(op.reduced) and equation.outputs[0].elements != own
        reduced_from[equation] = smaller | {own} if is_smaller else smaller

    returning: dict[Equation, set[Any]] = defaultdict(set)
    for equation, op in reversed(ops.items()):
        for maker in makers(op):
            met = {op.points.elements, *returning[equation]}
            returning[maker] |= met & reduced_from[maker]
    return {equation: spaces for equation, spaces in returning.items() if spaces}


def _might_fit(ops: Sequence[FusibleOp]) -> bool:
    if len(ops) > limits.OPERATIONS or sum(op.cost for op in ops) > limits.COST:
        return False
    own = {op.equation for op in ops}
    sources = {read.source for op in ops for read in op.reads.values()}
    return sum(x.producer not in own and bool(x.long_axes) for x in sources) <= limits.LOADS


class Groups:
    def __init__(self, equations: Sequence[Equation], ops: FusibleOps) -> None:
        self._equations, self._ops = equations, ops
        self.statistics = statistics(ops)
        self._leaders = {each: each for each in equations}
        self._edges = self._find_edges()

        self._depth = dict.fromkeys(equations, 0)
        for each in reversed(equations):
            for producer, holds in self._edges[each]:
                self._depth[producer] = max(self._depth[producer], self._depth[each] + (not holds))
        held = [(p, each) for each in equations for p, holds in self._edges[each] if holds]
        for producer, each in held:
            if self._depth[producer] == self._depth[each]:
                self._join(self._leader(producer), self._leader(each))
        for first, second in held:
            self._merge_if_apart(self._leader(first), self._leader(second))
        self._merge_siblings()

    def in_order(self) -> list[list[Equation]]:
        """Every equation, in groups that can each run once those before it have."""
        groups = defaultdict(list)
        for each in self._equations:
            groups[self._leader(each)].append(each)
        feeds = {group: [p for p, _ in self._feeds(group)] for group in groups}
        return [groups[group] for group in TopologicalSorter(feeds).static_order()]

    def _find_edges(self) -> dict[Equation, list[tuple[Equation, bool]]]:
        """Each equation's producers, and whether a kernel could hold the edge from that one."""
        edges: dict[Equation, list[tuple[Equation, bool]]] = {}
        last_effect = None
        for each in self._equations:
            op = self._ops.get(each)
            edges[each] = []
            for var in each.inputs:
                if producer := var.origin.producer:
                    holds = op and var in op.reads and self._holds(var, op)
                    edges[each].append((producer, bool(holds)))
            if each.is_ordered:
                edges[each] += [(last_effect, False)] if last_effect else []
                last_effect = each
        return edges

    def _holds(self, var: Var, reader: FusibleOp) -> bool:
        source = reader.reads[var].source
        maker = self._ops.get(source.producer)  # type: ignore[arg-type]
        if maker is None or maker.footprint[-1] != reader.footprint[-1] or reader.window:
            return False
        if maker.rule.kind is Kind.SCATTER or reader.stores_terms:
            return False
        if maker.is_of_pairs and (maker.is_short_sum or not maker.reduced):
            elements = reader.points.elements
            if isinstance(elements, int) and elements <= limits.UNROLLED * source.elements:
                return True
        spaces = self.statistics.get(maker.equation, set())
        reader_spaces = self.statistics.get(reader.equation, set())
        if reader.points.elements in spaces or spaces & reader_spaces:
            return True
        is_small = bool(spaces or reader_spaces - {reader.points.elements})
        # The gradient of a mean of gathered rows then scatters the mean's own cotangent.
        is_finished = maker.is_gathered and reader.is_plain and len(reader.reads) == 1
        goes_on = (is_finished or not maker.reduced) and not is_small
        return goes_on and footprint(source) == reader.footprint_read(var)

    def _merge_siblings(self) -> None:
        """As long as they fit one kernel. A group that does not is cut at no good place."""
        groups: dict[Equation, list[FusibleOp]] = defaultdict(list)
        for each, op in self._ops.items():
            groups[self._leader(each)].append(op)
        for pair in self._siblings():
            first, second = map(self._leader, pair)
            both = groups[first] + groups[second] if first is not second else []
            is_alike = len({self._ops[each].footprint[-1] for each in pair}) == 1  # In a shard_map.
            if both and is_alike and (is_a(pair[1], Kind.SLICE) or _might_fit(both)):
                self._merge_if_apart(first, second)
                if self._leader(first) is self._leader(second):
                    groups[self._leader(first)] = both

    def _siblings(self) -> list[tuple[Equation, Equation]]:
        """Readers of one whole array, of which one takes parts of it or might be in a kernel.

        Each is paired with the first, and with the one before it in case the first is out of reach.
        """
        weighty = {self._leader(each) for each, x in self._ops.items() if x.may_pay}
        readers: dict[Var, list[Equation]] = defaultdict(list)
        others: list[tuple[Var, Equation]] = []
        pairs = []
        for each, op in self._ops.items():
            if op.rule.kind is Kind.SCATTER:  # It has a kernel of its own in any case.
                continue
            for source in (op.reads[var].source for var in filter(op.is_whole, op.reads)):
                if self._leader(each) in weighty or (op.rule.kind is Kind.SLICE and not op.window):
                    earlier = readers[source]
                    pairs += [(other, each) for other in earlier[:1] + earlier[1:][-1:]]
                    earlier.append(each)
                elif op.is_plain:
                    others.append((source, each))
        return pairs + [(first, each) for source, each in others for first in readers[source][:1]]

    def _leader(self, each: Equation) -> Equation:
        while self._leaders[each] is not each:
            self._leaders[each] = each = self._leaders[self._leaders[each]]
        return each

    def _feeds(self, group: Equation) -> list[tuple[Equation, bool]]:
        """A leader keeps the edges of its whole group."""
        feeds = dict.fromkeys((self._leader(p), holds) for p, holds in self._edges[group])
        self._edges[group] = [(p, holds) for p, holds in feeds if p is not group]
        return self._edges[group]

    def _join(self, first: Equation, second: Equation) -> None:
        if first is not second:
            small, large = sorted((first, second), key=lambda group: len(self._edges[group]))
            self._leaders[small] = large
            self._edges[large] += self._edges.pop(small)
            self._depth[large] = max(self._depth[first], self._depth[second])

    def _merge_if_apart(self, first: Equation, second: Equation) -> None:
        """A group is never less deep than one that it feeds, which bounds the search."""
        if first is second:
            return
        depth = max(self._depth[first], self._depth[second])
        between: set[Equation] = set()
        pending = [first, second]
        while pending:
            group = pending.pop()
            for feed, holds in self._feeds(group):
                if feed is first or feed is second:
                    if not holds or group in between:
                        return
                elif self._depth[feed] <= depth and feed not in between:
                    between.add(feed)
                    pending.append(feed)
            if len(between) > MOST_SEARCHED:
                return
        self._depth.update(dict.fromkeys(between, depth))
        self._join(first, second)

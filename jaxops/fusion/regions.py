"""Groups a graph's elementwise nodes into regions, and decides which are worth a kernel.

Each node gets a depth: the most barriers between it and the function's results, where a barrier is
any edge that a kernel cannot hold. Connected nodes of one depth form a region. A path that leaves a
region crosses a barrier and cannot come back, so regions never form a cycle, and finding them takes
time in proportion to the graph.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax

from jaxops.core.space import partitions_of
from jaxops.cuda.dtypes import FLOATS
from jaxops.fusion.graph import Node, Var, View, view_of
from jaxops.fusion.translate import FUSED, Step, translate

# Beyond these a kernel runs out of registers or takes long to compile, and the region is split.
MOST_COST, MOST_NODES, MOST_INPUTS = 400, 96, 12
# How many cheap operations a region repeats so as to read a narrower array.
MOST_REPEATED = 3
# The largest expression of literals that each kernel using it is left to fold. XLA does the rest.
MOST_FOLDED = 32


@dataclass(eq=False)
class Member:
    """An elementwise node, or a sum, which has no step."""

    node: Node
    step: Step | None
    operands: list[View]

    @property
    def space(self) -> Any:
        """The abstract value of an array with an element for each point that it visits."""
        return (self.node.outputs if self.step else self.node.inputs)[0].aval

    @property
    def cost(self) -> int:
        return self.step.function.forward.cost if self.step else 1

    def is_whole(self, operand: View) -> bool:
        return operand.source.aval.shape == operand.shape == self.space.shape


@dataclass(eq=False)
class Region:
    members: list[Member]  # In order.
    repeated: int  # How many of the first are copies of nodes that XLA keeps too.
    is_full: bool  # Whether it was cut short for its size.

    @functools.cached_property
    def inputs(self) -> list[View]:
        made = {var for member in self.members for var in member.node.outputs}
        views = (view for member in self.members for view in member.operands)
        inputs = dict.fromkeys(v for v in views if v.source not in made and not v.source.known)
        unused = Var(jax.typeof(False), value=False)  # A pass needs at least one.
        return list(inputs) or [View(unused, (1,) * self.members[0].space.ndim)]


Members = dict[Node, Member]


def classify(nodes: Sequence[Node]) -> Members:
    """Finds the nodes that a kernel could hold, and marks the values that are known."""
    members = {}
    for node in nodes:
        if step := translate(node):
            rank = node.outputs[0].aval.ndim
            members[node] = Member(node, step, [view_of(var, rank) for var in node.inputs])
            sizes = [var.origin.known for var in node.inputs]
            if all(sizes) and sum(sizes) < MOST_FOLDED and step.implementation != "cuda":
                for var in node.outputs:
                    var.known = sum(sizes) + 1
        elif _is_float_sum(node):
            members[node] = Member(node, None, [view_of(node.inputs[0], node.inputs[0].aval.ndim)])
    return members


def _is_float_sum(node: Node) -> bool:
    if node.eqn.primitive.name != "reduce_sum":
        return False
    return node.outputs[0].aval.dtype in FLOATS and node.eqn.params.get("out_sharding") is None


def _kind(aval: Any) -> Any:
    return aval.shape, partitions_of(aval), aval.manual_axis_type


def _edges(nodes: Sequence[Node], members: Members) -> dict[Node, list[tuple[Node, bool]]]:
    """Each node's producers, and whether a kernel could hold the edge from that one."""
    edges: dict[Node, list[tuple[Node, bool]]] = {}
    last_effect = None
    for node in nodes:
        edges[node] = []
        if member := members.get(node):
            for operand in member.operands:
                if producer := operand.source.origin.producer:
                    maker = None if operand.source.viewed else members.get(producer)
                    holds = bool(maker and maker.step and member.is_whole(operand))
                    holds = holds and _kind(operand.source.aval) == _kind(member.space)
                    edges[node].append((producer, holds and not operand.source.known))
        else:
            edges[node] += [(p, False) for var in node.inputs if (p := var.origin.producer)]
        if node.is_ordered:
            edges[node] += [(last_effect, False)] if last_effect else []
            last_effect = node
    return edges


def _groups(nodes: Sequence[Node], members: Members) -> list[list[Node]]:
    """Every node, in groups that can each run once those before it have."""
    edges = _edges(nodes, members)
    depth = dict.fromkeys(nodes, 0)
    for node in reversed(nodes):
        for producer, holds in edges[node]:
            depth[producer] = max(depth[producer], depth[node] + (not holds))

    leaders = {node: node for node in nodes}

    def leader(node: Node) -> Node:
        while leaders[node] is not node:
            leaders[node] = leaders[leaders[node]]
            node = leaders[node]
        return node

    def grouped() -> list[list[Node]]:
        groups = defaultdict(list)
        for node in nodes:
            groups[leader(node)].append(node)
        return sorted(groups.values(), key=lambda group: -depth[leader(group[0])])

    for node in nodes:
        for producer, holds in edges[node]:
            if holds and depth[producer] == depth[node]:
                leaders[leader(node)] = leader(producer)

    # A group that waits for nothing but an earlier one's values joins it.
    for group in grouped():
        own = leader(group[0])
        feeds = [(leader(p), holds) for node in group for p, holds in edges[node]]
        feeds = [(each, holds) for each, holds in feeds if each is not own]
        last = min((depth[each] for each, _ in feeds), default=0)
        if feeds and all(holds for each, holds in feeds if depth[each] == last):
            for each in {each for each, _ in feeds if depth[each] == last}:
                leaders[leader(own)] = each
    return grouped()


def _split(group: Sequence[Member]) -> Iterator[list[Member]]:
    piece: list[Member] = []
    cost, inputs, made = 0, set[View](), set[Var]()
    for member in group:
        reads = {view for view in member.operands if not view.source.known}
        grown = inputs | {view for view in reads if view.source not in made}
        full = (
            cost + member.cost > MOST_COST or len(grown) > MOST_INPUTS or len(piece) == MOST_NODES
        )
        if piece and full:
            yield piece
            piece, cost, grown, made = [], 0, reads, set()
        piece.append(member)
        cost, inputs = cost + member.cost, grown
        made.update(member.node.outputs)
    yield piece


def _worth_a_kernel(piece: Sequence[Member]) -> bool:
    steps = [member.step for member in piece if member.step]
    if any(step.implementation == "cuda" for step in steps):
        return True
    if piece[0].node.outputs[0].known:
        return False
    if any(each.op.name == "pow" for step in steps for each in step.function.forward.instructions):
        return True
    if not any(step.is_operator for step in steps):
        return False
    if piece[0].node.eqn.primitive in FUSED.primitives:  # An inner `fuse` has judged it.
        return True
    # A lone operator saves nothing unless its gradient has a sum. XLA can merge its definition
    # with what is not elementwise, such as a matrix product.
    return len(piece) > 1 or any(
        view.source.aval.dtype in FLOATS and not view.source.known and not piece[0].is_whole(view)
        for view in piece[0].operands
    )


def _repeated(piece: Sequence[Member], left_to_xla: Members) -> list[Member]:
    """Cheap producers that the region computes again, since their own operand is narrower.

    Otherwise XLA would write out, say, the float32 copy that a normalisation makes of its input.
    """
    repeated: set[Member] = set()
    for member in piece:
        for operand in filter(member.is_whole, member.operands):
            chain, var = [], operand.source
            for _ in range(MOST_REPEATED):
                maker = left_to_xla.get(var.producer) if var.producer else None
                if not maker or not maker.step or maker.cost > 2 or var.known:
                    break
                large = [view.source for view in maker.operands if maker.is_whole(view)]
                if len(large) != 1 or _kind(maker.space) != _kind(member.space):
                    break
                chain.append(maker)
                var = large[0]
                if var.aval.dtype.itemsize < operand.source.aval.dtype.itemsize:
                    repeated.update(chain)
                    break
    return sorted(repeated, key=lambda member: member.node.position)


def schedule(nodes: Sequence[Node], members: Members) -> list[Region | Node]:
    """The regions, and the nodes that stay with XLA, in an order in which they can run."""
    units: list[Region | Node] = []
    left_to_xla: Members = {}
    for group in _groups(nodes, members):
        if group[0] not in members:
            units += group
            continue
        for piece in _split([members[node] for node in group]):
            if _worth_a_kernel(piece):
                repeated = _repeated(piece, left_to_xla)
                units.append(
                    Region([*repeated, *piece], len(repeated), piece[-1].node is not group[-1])
                )
            else:
                units += (member.node for member in piece)
                left_to_xla.update((member.node, member) for member in piece)
    return units

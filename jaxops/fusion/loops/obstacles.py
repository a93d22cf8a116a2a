"""All that keeps a loop out of a kernel."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from math import prod
from typing import TYPE_CHECKING, Any

import jax

from jaxops.cuda.loop.plan import chunk_in_shared_memory
from jaxops.fusion.loops.body import Body, is_choice
from jaxops.ir import scalar
from jaxops.ir.graph import Graph, Node, Op, UnsupportedError
from jaxops.ir.types import FLOATS
from jaxops.jaxpr import sources
from jaxops.jaxpr.flat import Equation, Flat
from jaxops.lowering.space import partitions_of
from jaxops.translate import limits
from jaxops.translate.axes import looped
from jaxops.translate.step import Step

if TYPE_CHECKING:
    from jaxops.fusion.loops.axes import BodyAxes


class Obstacles(dict[str, str]):
    """Each reason, with the first line that it holds of."""

    def add(self, reason: object, equation: Equation | None = None) -> None:
        place = f", at {sources.source_line(equation.eqn)}" if equation else ""
        self.setdefault(str(reason), place)

    @contextlib.contextmanager
    def noting(self, equation: Equation | None = None) -> Iterator[None]:
        try:
            yield
        except UnsupportedError as reason:
            self.add(reason, equation)

    def __str__(self) -> str:
        return "; ".join(reason + place for reason, place in self.items())


def require_steps(loop: Equation, fewest: int) -> None:
    steps = loop.params.get("length", fewest)
    if not _at_most(steps, 2**31 - 1) or steps < fewest:
        raise UnsupportedError(f"it has {steps} steps")


def _at_most(extent: Any, limit: int) -> bool:
    return not jax.export.is_symbolic_dim(extent) and extent <= limit


def to_threads(body: Body, axes: BodyAxes) -> Iterator[tuple[str, Equation | None]]:
    """Why a thread cannot hold its part, once it is known which axes are unrolled."""
    long = [(part.extent, by) for part, by in axes.mixed if not _at_most(part.extent, limits.STATE)]
    for extent, by in long:
        yield f"{by.label if by else 'it'} works across an axis of {extent}", by
    if long:
        return
    if (state := sum(prod(axes.shape(var)) for var in body.roles)) > limits.STATE:
        yield f"a thread would hold {state} numbers, and may hold {limits.STATE}", None
    for var, placing in axes.placings.items():
        if prod(axes.shape(var)) > limits.STEP_VALUE:
            yield "a value in it would not fit in the registers", var.producer
        if any(
            names and not looped([x])
            for x, names in zip(placing, partitions_of(var.aval), strict=True)
        ):
            yield "it works across a sharded axis", var.producer
    for each in body, *(x for x in axes.inner.values() if isinstance(x, Body)):
        if each.goes_on and prod(axes.shape(each.goes_on)) > 1:
            yield "it works across elements that stop on their own", each.equation
        if any(0 in axes.shape(var) for var in (*each.roles, *each.yields)):
            yield "it has an empty array", each.equation
    for choice in (x for x in axes.inner if is_choice(x.eqn)):
        costs = [_cost(branch, axes) for branch in axes.inner[choice]]
        if sum(costs) - min(costs) > limits.UNTAKEN_COST:
            yield "it has a long branch, which only XLA can skip", choice


def saves_more_than_jax(step: Step, graph: Graph) -> bool:
    """JAX saves about one number a step for each operation that is not linear. The adjoint saves
    all of the state once a chunk, even a table of which a step reads one row."""
    floats = [(var.elements, var.aval.dtype) for var in step.nexts if var.aval.dtype in FLOATS]
    saved = sum(size for size, _ in floats) / chunk_in_shared_memory(floats)

    def is_linear(node: Node) -> bool:
        if node.op in (scalar.MUL, scalar.FMA):
            return any(graph.nodes[n].constant is not None for n in node.args[:2])
        return node.op in (scalar.ADD, scalar.SUB, scalar.NEG, scalar.WHERE)

    computed = (x for x in graph.nodes if isinstance(x.op, Op) and x.dtype in FLOATS)
    return not step.goes_on and 0 < sum(not is_linear(x) for x in computed) < saved - 1


def _cost(called: Flat | list[Flat], axes: BodyAxes) -> int:
    if isinstance(called, list):
        return sum(_cost(each, axes) for each in called)
    return sum(
        _cost(axes.inner[x], axes)
        if x in axes.inner
        else axes.costs.get(x, 0) * prod(axes.shape(x.outputs[0]))
        for x in called.equations
    )

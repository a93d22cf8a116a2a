"""Runs a jaxpr with each region as one call, and everything else as it was."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
from jax import lax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn

from jaxops.core.passes import Implementation
from jaxops.core.space import Space, partitions_of, varying_over
from jaxops.fusion import graph, regions
from jaxops.fusion.compose import compose
from jaxops.fusion.graph import Node, Var
from jaxops.fusion.regions import Members, Region
from jaxops.fusion.translate import FUSED

# Primitives whose bodies are rewritten too.
_CONTROL_FLOW = {"jit", "closed_call", "scan", "while", "cond", "checkpoint", "remat2"}


def run(closed: Any, *args: Any) -> list[Any]:
    nodes, results = graph.flatten(closed, args)
    members = regions.classify(nodes)

    # Backwards, to learn what each unit must produce, and which are needed at all.
    readers: dict[Var, Node | None] = {var.origin: None for var in results}  # None: the caller.
    needed: list[tuple[Region | Node, dict[Var, Node | None]]] = []
    for unit in reversed(regions.schedule(nodes, members)):
        if isinstance(unit, Region):
            made = (var for member in unit.members[unit.repeated :] for var in member.node.outputs)
            if wanted := {var: readers[var] for var in made if var in readers}:
                needed.append((unit, wanted))
                inputs = {view.source.origin for view in unit.inputs}
                for node in (member.node for member in reversed(unit.members)):
                    readers.update(
                        (var.origin, node) for var in node.inputs if var.origin in inputs
                    )
        elif unit.is_ordered or any(var in readers for var in unit.outputs):
            needed.append((unit, {}))
            readers.update((var.origin, unit) for var in unit.inputs)

    for unit, wanted in reversed(needed):
        if isinstance(unit, Region):
            with graph.in_place_of(unit.members[unit.repeated].node.eqn):
                outputs, values = list(wanted), _call(unit, wanted, members)
        else:
            eqn = _rewritten(unit.eqn, unit in members)
            outputs, values = unit.outputs, graph.bind(eqn, [var.read() for var in unit.inputs])
        for var, value in zip(outputs, values, strict=True):
            var.value = value
    return [var.read() for var in results]


def _call(region: Region, results: dict[Var, Node | None], members: Members) -> list[Any]:
    like = region.members[0].space
    operands = [lax.reshape(view.source.read(), view.shape) for view in region.inputs]
    sums = [_summed_axes(var, members) for var in results]
    notes = [_ending(var, reader, members) for var, reader in results.items()]
    notes += ["the rest would not fit in one kernel"] * region.is_full
    function = replace(compose(region, list(results), members), notes=tuple(dict.fromkeys(notes)))

    demands = {member.step.implementation for member in region.members if member.step}
    implementation: Implementation = "cuda" if "cuda" in demands else None
    partitions = partitions_of(like)
    space = Space(like.shape, partitions, like.sharding.mesh if any(partitions) else None)
    outputs = FUSED(function, operands, implementation, space=space, summed=sums)

    return [
        varying_over(lax.squeeze(value, axes), var.aval.manual_axis_type.varying)
        for var, value, axes in zip(results, outputs, sums, strict=True)
    ]


def _summed_axes(var: Var, members: Members) -> tuple[int, ...]:
    assert var.producer is not None
    return () if members[var.producer].step else tuple(sorted(var.producer.eqn.params["axes"]))


def _ending(var: Var, reader: Node | None, members: Members) -> str:
    """Why the region does not go on past this result."""
    last = var.producer if _summed_axes(var, members) else reader
    if last is None:
        return "ends at a result of the function"
    if last in members and last is reader:  # It could have joined, but for any view on the way.
        views = next(each for each in last.inputs if each.origin is var).views()
        last = (views and views[0].producer) or last
    return f"ends at {last.eqn.primitive.name}, {graph.source_line(last.eqn)}"


def _rewritten(eqn: JaxprEqn, is_elementwise: bool) -> JaxprEqn:
    if is_elementwise and "step" in eqn.params:
        # An operator outside any region: as its XLA definition, XLA can fuse it.
        step = replace(eqn.params["step"], implementation="xla")
        return eqn.replace(params={**eqn.params, "step": step})
    if eqn.primitive.name in _CONTROL_FLOW:
        return eqn.replace(params={key: _body(value) for key, value in eqn.params.items()})
    return eqn


def _body(param: Any) -> Any:
    if isinstance(param, ClosedJaxpr):
        return _retraced(param)
    if isinstance(param, Jaxpr):  # Before JAX 0.11 an open jaxpr is another class.
        closed = _retraced(ClosedJaxpr(param, ()))
        return param if closed.consts else closed.jaxpr
    if type(param) is tuple and param and isinstance(param[0], ClosedJaxpr):
        return tuple(map(_retraced, param))
    return param


def _retraced(closed: Any) -> Any:
    def body(*args: Sequence[Any]) -> list[Any]:
        return run(closed, *args)

    return jax.make_jaxpr(body)(*closed.in_avals)

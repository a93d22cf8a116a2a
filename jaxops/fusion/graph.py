"""A jaxpr as one flat graph, with the bodies of its `jit` calls written out in place."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Literal

from jaxops.cuda.kernel import Shape

_PACKAGE = Path(__file__).parents[1]
_LIBRARIES = (f"{Path(jax.__file__).parent}/", f"{_PACKAGE}/ops/")
source_info_util.register_exclusion(f"{_PACKAGE}/")


@dataclass(eq=False)
class Var:
    aval: Any
    producer: Node | None = None
    value: Any = None  # Of a literal, a constant or an argument.
    # If it is one number, repeated, that follows from literals alone: the size of that expression.
    known: int = 0
    viewed: Var | None = None  # The operand of the view that makes this, if a view does.

    def __post_init__(self) -> None:
        # What must have been computed before this can be read.
        self.origin: Var = self.viewed.origin if self.viewed else self

    def views(self) -> list[Var]:
        """The views that lead from the origin to this, in order."""
        chain, var = [], self
        while var.viewed:
            chain.append(var)
            var = var.viewed
        return chain[::-1]

    def read(self) -> Any:
        """Views are made only when something reads them, since a region looks through them."""
        for var in self.views() if self.value is None else ():
            if var.value is None and var.producer and var.viewed:
                (var.value,) = bind(var.producer.eqn, [var.viewed.value])
        return self.value


@dataclass(eq=False)
class Node:
    eqn: JaxprEqn
    inputs: list[Var]
    position: int
    outputs: list[Var] = field(default_factory=list)

    @property
    def is_ordered(self) -> bool:
        """Whether it must run, and in its turn. Not all that touches a ref declares an effect."""
        refs = (isinstance(var.aval, jax.ref.AbstractRef) for var in (*self.inputs, *self.outputs))
        return bool(self.eqn.effects) or any(refs)


class View(NamedTuple):
    """An operand as its source, reshaped to `shape` and then broadcast."""

    source: Var
    shape: Shape


def flatten(closed: Any, args: Sequence[Any]) -> tuple[list[Node], list[Var]]:
    """The nodes in order, without the views, and the results."""
    nodes: list[Node] = []

    def visit(closed: Any, inputs: Sequence[Var], caller: JaxprEqn | None) -> list[Var]:
        jaxpr = closed.jaxpr
        env = dict(zip(jaxpr.invars, inputs, strict=True))
        for var, const in zip(jaxpr.constvars, closed.consts, strict=True):
            env[var] = Var(var.aval, value=const)

        def read(atom: Any) -> Var:
            if isinstance(atom, Literal):
                return Var(atom.aval, value=atom.val, known=int(not np.ndim(atom.val)))
            return env[atom]

        for eqn in with_callers_source(jaxpr, caller):
            operands = list(map(read, eqn.invars))
            if _is_plain_jit(eqn):
                outputs = visit(eqn.params["jaxpr"], operands, eqn)
            else:
                node = Node(eqn, operands, len(nodes))
                viewed = operands[0] if is_view(eqn) else None
                outputs = node.outputs = [Var(var.aval, node, viewed=viewed) for var in eqn.outvars]
                if not viewed:
                    nodes.append(node)
            env.update(zip(eqn.outvars, outputs, strict=True))
        return list(map(read, jaxpr.outvars))

    arguments = [Var(var.aval, value=x) for var, x in zip(closed.jaxpr.invars, args, strict=True)]
    return nodes, visit(closed, arguments, None)


def with_callers_source(jaxpr: Any, caller: JaxprEqn | None) -> Iterator[JaxprEqn]:
    """A library function is traced once, so its equations remember only its first caller."""
    in_library = (jaxpr.debug_info.func_filename or "").startswith(_LIBRARIES)
    for eqn in jaxpr.eqns:
        if caller is not None:
            outer, inner = caller.source_info, eqn.source_info
            traceback = (
                outer if in_library and caller.primitive.name == "jit" else inner
            ).traceback
            source = inner.replace(
                traceback=traceback, name_stack=outer.name_stack + inner.name_stack
            )
            eqn = eqn.replace(source_info=source)
        yield eqn


def _is_plain_jit(eqn: JaxprEqn) -> bool:
    if eqn.primitive.name != "jit":
        return False
    shardings = (*eqn.params["in_shardings"], *eqn.params["out_shardings"])
    layouts = (*eqn.params["in_layouts"], *eqn.params["out_layouts"])
    return not any(isinstance(each, jax.sharding.Sharding) for each in shardings) and not any(
        layouts
    )


def is_view(eqn: Any) -> bool:
    """Whether it may only repeat its operand's elements, or change nothing but its type."""
    if eqn.primitive.name == "reshard":  # Of a replicated operand, which no device has to send.
        before, after = eqn.invars[0].aval.sharding, eqn.outvars[0].aval.sharding
        moves = any(before.spec.partitions) or before.spec.unreduced or before.spec.reduced
        return not moves and (before.mesh.empty or before.mesh == after.mesh)
    if eqn.primitive.name == "reduce_sum":
        return not eqn.params["axes"] and not eqn.invars[0].aval.sharding.spec.unreduced
    return eqn.primitive.name in ("broadcast_in_dim", "reshape", "squeeze", "pvary")


def view_of(var: Var, rank: int) -> View:
    """Looks through broadcasts, and reshapes that only add or drop dimensions of size 1."""
    if var.origin.known:
        return View(var.origin, (1,) * rank)
    # The dimensions of `var` that its source's dimensions of size other than 1 lie along.
    places = _long_axes(var)
    while var.producer and var.viewed:
        eqn, source = var.producer.eqn, var.viewed
        place_of = dict(zip(_long_axes(var), places, strict=True))
        if transposes(eqn):
            break
        if eqn.primitive.name == "broadcast_in_dim":
            axes = eqn.params["broadcast_dimensions"]
            places = [place_of[axes[axis]] for axis in _long_axes(source)]
        elif _long_extents(source) != _long_extents(var):
            break
        var = source
    extents = dict(zip(places, _long_extents(var), strict=True))
    return View(var, tuple(extents.get(axis, 1) for axis in range(rank)))


def transposes(eqn: JaxprEqn) -> bool:
    order = eqn.params.get("broadcast_dimensions") or eqn.params.get("dimensions") or ()
    return list(order) != sorted(order)


def _long_axes(var: Var) -> list[int]:
    return [axis for axis, n in enumerate(var.aval.shape) if n != 1]


def _long_extents(var: Var) -> list[int]:
    return [n for n in var.aval.shape if n != 1]


def bind(eqn: JaxprEqn, args: Sequence[Any]) -> list[Any]:
    """Does what the equation did."""
    primitive = eqn.primitive
    with in_place_of(eqn):
        outputs = primitive.bind(*args, **primitive.get_bind_params(eqn.params))
    return list(outputs) if primitive.multiple_results else [outputs]


@contextlib.contextmanager
def in_place_of(eqn: JaxprEqn) -> Iterator[None]:
    """Under the equation's source line, name stack and mesh."""
    source = eqn.source_info
    name_stack = source_info_util.current_name_stack() + source.name_stack
    with source_info_util.user_context(source.traceback, name_stack=name_stack), eqn.ctx.manager:
        yield


def source_line(eqn: JaxprEqn) -> str:
    return source_info_util.summarize(eqn.source_info)

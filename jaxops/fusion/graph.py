"""A jaxpr as one flat graph, with the bodies of its `jit` calls written out in place."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import jax
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Literal

from jaxops.cuda.kernel import Shape

# Primitives that may only repeat their operand's elements, or change nothing but its type.
VIEWS = {"broadcast_in_dim", "reshape", "squeeze", "pvary"}

_PACKAGE = Path(__file__).parents[1]
_LIBRARIES = (f"{Path(jax.__file__).parent}/", f"{_PACKAGE}/ops/")
source_info_util.register_exclusion(f"{_PACKAGE}/")


@dataclass(eq=False)
class Var:
    aval: Any
    producer: Node | None = None
    value: Any = None  # Of a literal, a constant or an argument.
    known: bool = False  # Whether it is one number, repeated, that follows from literals alone.

    @property
    def viewed(self) -> Var | None:
        """The operand of the view that makes this, if a view does."""
        node = self.producer
        return node.inputs[0] if node and node.eqn.primitive.name in VIEWS else None

    @property
    def origin(self) -> Var:
        """What must have been computed before this can be read."""
        return self.viewed.origin if self.viewed else self

    def read(self) -> Any:
        """Views are made only when something reads them, since a region looks through them."""
        if self.value is None and self.producer and self.viewed:
            (self.value,) = bind(self.producer.eqn, [self.viewed.read()])
        return self.value


@dataclass(eq=False)
class Node:
    eqn: JaxprEqn
    inputs: list[Var]
    outputs: list[Var] = field(default_factory=list)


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
                return Var(atom.aval, value=atom.val, known=not atom.aval.shape)
            return env[atom]

        for eqn in with_callers_source(jaxpr, caller):
            operands = list(map(read, eqn.invars))
            if _is_plain_jit(eqn):
                outputs = visit(eqn.params["jaxpr"], operands, eqn)
            else:
                node = Node(eqn, operands)
                outputs = node.outputs = [Var(var.aval, node) for var in eqn.outvars]
                if not outputs or not outputs[0].viewed:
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


def view_of(var: Var, rank: int) -> View:
    """Looks through broadcasts, and reshapes that only add or drop dimensions of size 1."""
    if var.origin.known:
        return View(var.origin, (1,) * rank)
    # The dimensions of `var` that its source's dimensions of size other than 1 lie along.
    places = _long_axes(var)
    while var.producer and var.viewed:
        eqn, source = var.producer.eqn, var.viewed
        place_of = dict(zip(_long_axes(var), places, strict=True))
        if eqn.primitive.name == "broadcast_in_dim":
            axes = [eqn.params["broadcast_dimensions"][axis] for axis in _long_axes(source)]
            if axes != sorted(axes):
                break
            places = [place_of[axis] for axis in axes]
        elif _long_extents(source) != _long_extents(var) or transposes(eqn):
            break
        var = source
    extents = dict(zip(places, _long_extents(var), strict=True))
    return View(var, tuple(extents.get(axis, 1) for axis in range(rank)))


def transposes(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name == "reshape" and eqn.params["dimensions"] is not None


def _long_axes(var: Var) -> list[int]:
    return [axis for axis, n in enumerate(var.aval.shape) if n != 1]


def _long_extents(var: Var) -> list[int]:
    return [n for n in var.aval.shape if n != 1]


def bind(eqn: JaxprEqn, args: Sequence[Any]) -> list[Any]:
    """Does what the equation did, under its own name stack and source line."""
    primitive = eqn.primitive
    with at_source(eqn), eqn.ctx.manager:
        outputs = primitive.bind(*args, **primitive.get_bind_params(eqn.params))
    return list(outputs) if primitive.multiple_results else [outputs]


def at_source(eqn: JaxprEqn) -> Any:
    name_stack = source_info_util.current_name_stack() + eqn.source_info.name_stack
    return source_info_util.user_context(eqn.source_info.traceback, name_stack=name_stack)


def source_line(eqn: JaxprEqn) -> str:
    return source_info_util.summarize(eqn.source_info)

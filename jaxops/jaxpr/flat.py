"""A jaxpr as one flat list of equations, with the bodies of its calls written out in place."""

from __future__ import annotations

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from math import prod
from operator import attrgetter
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Literal, jaxprs_in_params

from jaxops.jaxpr import compat
from jaxops.jaxpr.sources import in_place_of, with_callers_source

_WIDE = set(map(np.dtype, ["float64", "int64", "uint64", "complex128"]))
Binder = Callable[[JaxprEqn, Sequence[Any]], Sequence[Any]]


@dataclass(eq=False)
class Var:
    aval: Any
    producer: Equation | None = None
    value: Any = None  # Of a literal or a constant.
    aliased: Var | None = None  # If this only broadcasts another, or adds or drops axes, that one.

    def __post_init__(self) -> None:
        # What must have been computed before this can be read.
        self.origin: Var = self.aliased.origin if self.aliased else self

    @property
    def long_axes(self) -> list[int]:
        return [axis for axis, n in enumerate(self.aval.shape) if n != 1]

    @property
    def long_extents(self) -> tuple[int, ...]:
        return _long_extents(self.aval.shape)

    @property
    def elements(self) -> Any:
        return prod(self.aval.shape)


@dataclass(eq=False)
class Equation:
    eqn: JaxprEqn
    inputs: list[Var]
    position: int
    outputs: list[Var] = field(default_factory=list)
    calls: tuple[Equation, ...] = ()  # Those that it was written out of, the outermost first.

    @property
    def name(self) -> str:
        return self.eqn.primitive.name

    @property
    def params(self) -> dict[str, Any]:
        return self.eqn.params

    @property
    def label(self) -> str:
        return label_of(self.eqn)

    @property
    def is_alias(self) -> bool:
        return bool(self.outputs and self.outputs[0].aliased)

    @property
    def is_written_out(self) -> bool:
        """Whether its outputs are those of a call's body, which has taken its place."""
        return any(var.producer is not self for var in self.outputs)

    @property
    def is_ordered(self) -> bool:
        """Whether it must run, and in its turn. Not all that touches a ref declares an effect."""
        refs = (isinstance(var.aval, jax.ref.AbstractRef) for var in (*self.inputs, *self.outputs))
        return bool(self.eqn.effects) or any(refs)

    def bind(self, operands: Sequence[Any]) -> list[Any]:
        return bind(self.eqn, operands)


FirstReaders = dict[Var, Equation | None]  # The first to read each value. None is the caller.


class Flat(NamedTuple):
    inputs: list[Var]
    outputs: list[Var]
    equations: list[Equation]  # Without those that nothing needs.

    def run(self, args: Iterable[Any], binder: Binder | None = None) -> list[Any]:
        return compute(self.outputs, dict(zip(self.inputs, args, strict=True)), binder or bind)

    def readers(self) -> dict[Var, list[Equation | None]]:
        """Those of each value. None is the function's caller."""
        found: dict[Var, list[Equation | None]] = defaultdict(list)
        for equation in self.equations:
            for var in equation.inputs:
                found[var].append(equation)
        for var in self.outputs:
            found[var].append(None)
        return found


class Runnable(Protocol):
    """An equation, or what stands for several."""

    inputs: list[Var]
    outputs: list[Var]

    def bind(self, operands: Sequence[Any]) -> list[Any]: ...


def traced(inputs: Sequence[Var], outputs: Sequence[Var], steps: Sequence[Runnable]) -> Any:
    """The jaxpr that runs them in this order."""

    def run(*args: Any) -> list[Any]:
        values = dict(zip(inputs, args, strict=True))
        for each in steps:
            results = each.bind([values.get(var, var.value) for var in each.inputs])
            values.update(zip(each.outputs, results, strict=True))
        return [values.get(var, var.value) for var in outputs]

    return jax.make_jaxpr(run)(*(var.aval for var in inputs))


def jit_body(eqn: JaxprEqn) -> Any:
    """The jaxpr of a call that does nothing but run it."""
    if eqn.primitive.name != "jit":
        return None
    shardings = (*eqn.params["in_shardings"], *eqn.params["out_shardings"])
    layouts = (*eqn.params["in_layouts"], *eqn.params["out_layouts"])
    placed = any(isinstance(each, jax.sharding.Sharding) for each in shardings) or any(layouts)
    return None if placed else eqn.params["jaxpr"]


def label_of(eqn: JaxprEqn) -> str:
    """What the user knows it as."""
    if (body := compat.rule_body(eqn)) is not None:
        return body.jaxpr.debug_info.func_name
    return compat.name_of(eqn)


def any_body(eqn: JaxprEqn) -> Any:
    return jit_body(eqn) or compat.rule_body(eqn)


def nested(eqn: JaxprEqn) -> Iterator[JaxprEqn]:
    """The equation, and those in its bodies at any depth."""
    yield eqn
    body = compat.rule_body(eqn)
    for jaxpr in [body.jaxpr] if body else jaxprs_in_params(compat.inner_params(eqn)):
        for inner in with_callers_source(jaxpr, eqn):
            yield from nested(inner)


def is_loop(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name in ("scan", "while")


def flatten(closed: Any, body_of: Callable[[JaxprEqn], Any] = jit_body) -> Flat:
    """`body_of` gives the jaxpr that takes an equation's place, or None."""
    equations: list[Equation] = []

    def visit(closed: Any, inputs: Sequence[Var], *calls: Equation) -> list[Var]:
        jaxpr, caller = closed.jaxpr, calls[-1].eqn if calls else None
        env = dict(zip(jaxpr.invars, inputs, strict=True))
        for var, const in zip(jaxpr.constvars, closed.consts, strict=True):
            env[var] = Var(var.aval, value=const)

        def read(atom: Any) -> Var:
            return Var(atom.aval, value=atom.val) if isinstance(atom, Literal) else env[atom]

        for eqn in map(_cropping_by_slice, with_callers_source(jaxpr, caller)):
            operands = list(map(read, eqn.invars))
            body, equation = body_of(eqn), Equation(eqn, operands, len(equations), calls=calls)
            if body is not None and len(body.in_avals) == len(operands):
                equation.outputs = visit(body, operands, *calls, equation)
            else:
                equations.append(equation)
                aliased = operands[0] if _is_alias(eqn) else None
                equation.outputs = [Var(var.aval, equation, aliased=aliased) for var in eqn.outvars]
            env.update(zip(eqn.outvars, equation.outputs, strict=True))
        return list(map(read, jaxpr.outvars))

    inputs = [Var(var.aval) for var in closed.jaxpr.invars]
    outputs = visit(closed, inputs)
    ordered = [each for each in equations if each.is_ordered]
    live = {*ordered, *needed([*outputs, *(var for each in ordered for var in each.inputs)])}
    return Flat(inputs, outputs, [each for each in equations if each in live])


def _cropping_by_slice(eqn: Any) -> JaxprEqn:
    """The gradient of a pad is a pad with negative margins."""
    margins = eqn.params["padding_config"] if eqn.primitive is lax.pad_p else ()
    amounts = [n for each in margins for n in each]
    if not amounts or any(jax.export.is_symbolic_dim(n) or n > 0 for n in amounts):
        return eqn
    starts, shape = tuple(-int(low) for low, _, _ in margins), eqn.outvars[0].aval.shape
    if 0 in shape:  # It may start beyond the end.
        return eqn
    limits = tuple(start + n for start, n in zip(starts, shape, strict=True))
    params = {"start_indices": starts, "limit_indices": limits, "strides": None}
    return eqn.replace(primitive=lax.slice_p, invars=eqn.invars[:1], params=params)


def needed(targets: Iterable[Var], given: Container[Var] = ()) -> list[Equation]:
    """The equations that lead from the given values to the targets, in order."""
    found: set[Equation] = set()
    pending = list(targets)
    while pending:
        var = pending.pop()
        if var not in given and var.producer and var.producer not in found:
            found.add(var.producer)
            pending += var.producer.inputs
    return sorted(found, key=attrgetter("position"))


def needs_x64(eqn: JaxprEqn) -> bool:
    """Whether it has 64-bit values though x64 is off. JAX's rules would then round them."""
    dtypes = [getattr(atom.aval, "dtype", None) for atom in (*eqn.invars, *eqn.outvars)]
    return not _WIDE.isdisjoint(dtypes) and not jax.enable_x64.value


def with_types_of(eqn: JaxprEqn) -> contextlib.AbstractContextManager[Any]:
    return jax.enable_x64(True) if needs_x64(eqn) else contextlib.nullcontext()


def bind(eqn: JaxprEqn, args: Sequence[Any]) -> list[Any]:
    """Does what the equation did."""
    primitive = eqn.primitive
    with in_place_of(eqn), with_types_of(eqn):
        outputs = primitive.bind(*args, **primitive.get_bind_params(eqn.params))
    return list(outputs) if primitive.multiple_results else [outputs]


def compute(targets: Sequence[Var], values: dict[Var, Any], bind: Binder = bind) -> list[Any]:
    """The targets' values. What it works out on the way joins `values`."""
    for equation in needed(targets, values):
        outputs = bind(equation.eqn, [values.get(var, var.value) for var in equation.inputs])
        for var, value in zip(equation.outputs, outputs, strict=True):
            values.setdefault(var, value)
    return [values.get(var, var.value) for var in targets]


def _is_alias(eqn: Any) -> bool:
    """Whether it only adds or drops axes, of extent 1 or as a broadcast, or changes just a type."""
    if eqn.primitive.name == "reshard":  # Along replicated axes, which no device has to send.
        before, after = eqn.invars[0].aval.sharding, eqn.outvars[0].aval.sharding
        pairs = zip(before.spec.partitions, after.spec.partitions, strict=False)
        moves = (
            any(x not in (None, y) for x, y in pairs)
            or before.spec.unreduced
            or before.spec.reduced
        )
        return not moves and (before.mesh.empty or before.mesh == after.mesh)
    if eqn.primitive.name == "reduce_sum":
        return not eqn.params["axes"] and not eqn.invars[0].aval.sharding.spec.unreduced
    if eqn.primitive.name == "broadcast_in_dim":
        return list(axes := eqn.params["broadcast_dimensions"]) == sorted(axes)
    if eqn.primitive.name == "reshape":
        before, after = (_long_extents(atom.aval.shape) for atom in (eqn.invars[0], *eqn.outvars))
        return before == after and eqn.params["dimensions"] is None
    return eqn.primitive.name in ("squeeze", "pvary")


@functools.lru_cache(maxsize=1024)
def _long_extents(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(n for n in shape if n != 1)


def before_reshapes(var: Var) -> Var:
    """The value whose memory XLA would use for this one, if it is no broadcast."""
    while (maker := var.origin.producer) and maker.name == "reshape":
        if maker.params["dimensions"] is not None:
            break
        var = maker.inputs[0]
    return var.origin

"""A `scan` or a `while` equation as passes, with what never changes worked out before them."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.extend.core import jaxpr_as_fun
from jax.interpreters import partial_eval

from jaxops.core.passes import UnsupportedError
from jaxops.core.space import Space, partitions_of, varying_over
from jaxops.cuda.loop import Kind, Role, Timeline
from jaxops.fusion import factors, flat, limits, sources
from jaxops.fusion.factors import Factor, Placing
from jaxops.fusion.flat import Equation, Var
from jaxops.fusion.loops import body
from jaxops.fusion.loops.derivatives import LOOP
from jaxops.fusion.loops.loop_pass import LoopPass
from jaxops.fusion.loops.step import Step, Wanted, alike, as_element, avals, traced
from jaxops.fusion.members import Members
from jaxops.fusion.placed import Placed
from jaxops.fusion.translate import check_type


class FusedLoop:
    """It raises `UnsupportedError` unless the body is elementwise."""

    def __init__(self, equation: Equation) -> None:
        self._equation, self._body = equation, body.Body()
        if equation.is_ordered:
            raise UnsupportedError("its body has a side effect")
        whole = self._as_scan() if equation.name == "scan" else self._as_while()
        self._time = Factor(equation.eqn.params.get("length", 1))
        self._arguments = list(whole.roles)
        self._whole = whole = replace(whole, roles=_hoisted(whole))
        for var in (*whole.roles, *whole.yields):
            check_type(var.aval)
        self._relate()

        def function(xs: list[Array]) -> list[Array]:
            given = {var: alike(x, var.aval) for var, x in zip(whole.roles, xs, strict=True)}
            return list(map(as_element, flat.compute(whole.yields, given, body.bind)))

        (inputs,), yields = traced(function, avals(whole.roles))
        self._inputs = dict(zip(whole.roles, inputs, strict=True))
        own = self._inputs | dict(zip(whole.yields, yields, strict=True))
        self._step = Step(
            {self._inputs[var]: role for var, role in whole.roles.items()},
            {self._inputs[var]: own[value] for var, value in whole.nexts.items()},
            [Wanted(k, (own if k is Kind.STACKED else self._inputs)[x]) for k, x in whole.wanted],
            whole.goes_on and own[whole.goes_on],
        )
        if not inputs:
            raise UnsupportedError("it has no operands")
        if self._step.graph(()).cost > limits.STEP_COST or len(inputs) > limits.STEP_LOADS:
            raise UnsupportedError("its body would not fit in one kernel")

    def _as_scan(self) -> Step:
        equation, length = self._equation, self._equation.eqn.params["length"]
        if jax.export.is_symbolic_dim(length) or not 1 < length < 2**31:
            raise UnsupportedError(f"it has {length} steps")
        inputs, outputs, _ = body.flatten(equation.eqn.params["jaxpr"])
        scanned, stacked = (
            sum(outer.aval.ndim > inner.aval.ndim for outer, inner in zip(*pair, strict=True))
            for pair in [(equation.inputs, inputs), (equation.outputs, outputs)]
        )
        count = len(outputs) - stacked
        roles = [Role.CARRIED] * count + [Role.SCANNED] * scanned
        return _step_of(inputs, [Role.FIXED] * (len(inputs) - len(roles)) + roles, outputs)

    def _as_while(self) -> Step:
        params = self._equation.eqn.params
        first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        test, step = params["cond_jaxpr"], params["body_jaxpr"]

        def both(*args: Array) -> list[Array]:
            goes_on = jaxpr_as_fun(test)(*args[:first], *args[second:])
            return [*jaxpr_as_fun(step)(*args[first:]), *goes_on]

        closed = jax.make_jaxpr(both)(*test.in_avals[:first], *step.in_avals)
        inputs, (*outputs, goes_on), _ = body.flatten(closed)
        roles = [Role.FIXED] * second + [Role.CARRIED] * len(outputs)
        return replace(_step_of(inputs, roles, outputs), goes_on=goes_on)

    def _relate(self) -> None:
        whole, inside = self._whole, self._body
        inside.add(flat.needed(whole.yields, whole.roles))
        inside.unify(whole.nexts, whole.nexts.values())
        for var in whole.nexts:
            if whole.goes_on:  # Its batch lies along the first axes of each carry.
                factors.unify(inside.placing(whole.goes_on), inside.placing(var))
        # Results of one shape share a kernel, even if they never meet.
        by_shape = {var.aval.shape: var for _, var in whole.wanted}
        for _, var in whole.wanted:
            other = by_shape[var.aval.shape]
            if set(inside.dimensions(var)).isdisjoint(inside.dimensions(other)):
                inside.unify([var], [other])
        inside.check_rules([each for _, var in whole.wanted for each in inside.dimensions(var)])

    def __call__(
        self, args: Sequence[Any], readers: Mapping[Var, Equation | None]
    ) -> dict[Var, Any]:
        """The results that have a reader. Those of each shape are a pass."""
        whole, equation = self._whole, self._equation
        values = dict(zip(self._arguments, args, strict=True))
        for var, outer in zip(self._arguments, equation.inputs, strict=True):
            is_uniform = not outer.origin.aval.shape and outer.origin.producer is None
            if (
                is_uniform
                and outer.origin.value is not None
                and whole.roles.get(var) is Role.CARRIED
            ):
                values[var] = lax.convert_element_type(outer.origin.value, var.aval.dtype)
        arrays = dict(zip(whole.roles, flat.compute(list(whole.roles), values), strict=True))
        self._show_to_checkify(args)

        passes = defaultdict(list)
        for j, (outer, (_, var)) in enumerate(zip(equation.outputs, whole.wanted, strict=True)):
            if outer in readers:
                passes[frozenset(self._body.dimensions(var))].append(j)
        results: dict[Var, Any] = {}
        for numbers in passes.values():
            with sources.in_place_of(equation.eqn):
                outputs = self._run(numbers, arrays, readers)
            results.update(zip((equation.outputs[j] for j in numbers), outputs, strict=True))
        return results

    def _show_to_checkify(self, args: Sequence[Any]) -> None:
        """It sees only JAX's own primitives, but does not ask whether they are used."""
        if any(isinstance(x, partial_eval.DynamicJaxprTracer) for x in args):
            flat.bind(self._equation.eqn, list(map(lax.stop_gradient, args)))

    def _placing(self, var: Var, is_stack: bool) -> Placing:
        return [self._time] * is_stack + list(self._body.placing(var))

    def _run(
        self, numbers: Sequence[int], arrays: dict[Var, Any], readers: Mapping[Var, Equation | None]
    ) -> list[Array]:
        whole, equation = self._whole, self._equation
        results = [(equation.outputs[j], *whole.wanted[j]) for j in numbers]
        like = results[0][2]
        dimensions = self._in_memory(like, readers)
        partitions = {
            factor: partition
            for axis, partition in zip(
                self._body.placing(like), partitions_of(like.aval), strict=True
            )
            for factor in factors.finest([axis])
        }
        # A loop over scalars alone is left to XLA, and a scalar beside arrays need not be.
        dimensions += [Factor(1)] * (
            len(dimensions) == 1 and any(x.aval.shape for x in equation.outputs)
        )
        space = Space(
            tuple(each.extent for each in dimensions),
            tuple(map(partitions.get, dimensions)),
            like.aval.sharding.mesh if any(partitions.values()) else None,
        )

        def placed(var: Var, is_stack: bool) -> Placed:
            own = factors.finest(self._placing(var, is_stack))
            return Placed.along(len(dimensions), [(dimensions.index(x), x.extent) for x in own])

        step = replace(self._step, wanted=[self._step.wanted[j] for j in numbers]).pruned()
        varying = frozenset().union(*(x.aval.manual_axis_type.varying for x, _, _ in results))
        operands = {}
        for var, role in whole.roles.items():
            if (own := self._inputs[var]) in step.roles:
                is_scalar = not np.ndim(x := arrays[var])
                place = (
                    Placed((1,) * len(dimensions))
                    if is_scalar
                    else placed(var, role is Role.SCANNED)
                )
                operands[own] = varying_over(place.spread(x), varying)
        call = LoopPass(
            primitives=LOOP,
            implementation="cuda" if "cuda" in self._body.implementations else None,
            space=space,
            step=step,
            time=Timeline(dimensions.index(self._time), equation.eqn.params.get("reverse", False)),
        )
        return [
            placed(var, kind is Kind.STACKED).gather(y, outer.aval.shape)
            for y, (outer, kind, var) in zip(call(operands), results, strict=True)
        ]

    def _in_memory(self, like: Var, readers: Mapping[Var, Equation | None]) -> list[Factor]:
        """The dimensions, in the order that cancels the transposes around a scan. But time is not
        last, since neighbouring threads must read neighbouring elements."""
        own, orders = [self._time, *self._body.dimensions(like)], []
        for outer, var in zip(self._equation.inputs, self._arguments, strict=True):
            maker = outer.producer
            if self._whole.roles.get(var) is Role.SCANNED and maker and maker.name == "transpose":
                orders.append((var, np.argsort(maker.eqn.params["permutation"])))
        for outer, (kind, var) in zip(self._equation.outputs, self._whole.wanted, strict=True):
            reader = readers.get(outer)
            if (
                kind is Kind.STACKED
                and reader
                and reader.name == "transpose"
                and outer in reader.inputs
            ):
                orders.append((var, reader.eqn.params["permutation"]))
        for var, order in orders:
            found = factors.finest(self._placing(var, True)[axis] for axis in order)
            if set(found) == set(own) and found[-1] is not self._time:
                return found
        return own


def _step_of(inputs: Sequence[Var], roles: Sequence[Role], outputs: Sequence[Var]) -> Step:
    carries = [var for var, role in zip(inputs, roles, strict=True) if role is Role.CARRIED]
    wanted = [Wanted(Kind.LAST, var) for var in carries]
    wanted += [Wanted(Kind.STACKED, var) for var in outputs[len(carries) :]]
    return Step(
        dict(zip(inputs, roles, strict=True)), dict(zip(carries, outputs, strict=False)), wanted
    )


def _hoisted(step: Step) -> dict[Var, Role]:
    """The roles, with each value that is the same at every step as a fixed input of its own."""
    changing = set(step.in_role(Role.CARRIED, Role.SCANNED))
    equations, read = flat.needed(step.yields), list(step.yields)
    for equation in equations:
        if not changing.isdisjoint(equation.inputs):
            changing.update(equation.outputs)
            read += equation.inputs
    unchanging = (x for x in equations if changing.isdisjoint(x.outputs) and not x.is_view)
    members = Members(unchanging)
    fixed = (var.origin for var in read if var not in changing and not members.is_constant(var))
    return dict.fromkeys(fixed, Role.FIXED) | {
        var: role for var, role in step.roles.items() if role is not Role.FIXED
    }

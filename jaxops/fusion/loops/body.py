"""The body of a `scan` or a `while` equation, on the user's own shapes, and the step that it is."""

from collections.abc import Sequence
from typing import Any

import jax
from jax import Array, lax
from jax.extend.core import JaxprEqn, jaxpr_as_fun

from jaxops.fusion.fusible import FusibleOps, footprint
from jaxops.fusion.loops import rules
from jaxops.fusion.loops.unrolling import straight_body, unstacked
from jaxops.ir.graph import UnsupportedError
from jaxops.ir.loop import Role, Yield
from jaxops.ir.types import DIFFERENTIABLE
from jaxops.jaxpr import compat, flat, sources
from jaxops.jaxpr.flat import Equation, Var
from jaxops.lowering.fusion import Implementation
from jaxops.translate import limits
from jaxops.translate.axes import SubAxis, unify
from jaxops.translate.inference import Inference, distinct
from jaxops.translate.primitives import Kind, is_a
from jaxops.translate.region import bind_for_kernel
from jaxops.translate.step import Step, Wanted, alike, as_element, avals, traced
from jaxops.translate.translate import check_type


class Body:
    """
    Attributes:
        arguments: One for each of the equation's operands.
        roles: Of what a step reads: the carries, the scanned inputs, and what is worked out from
            the other arguments before the loop.
        results: One for each of the equation's.
    """

    def __init__(self, equation: Equation) -> None:
        self.goes_on: Var | None = None
        if equation.name == "scan":
            self.arguments, outputs, _ = flatten(equation.params["jaxpr"])
        else:
            self.arguments, (*outputs, self.goes_on), _ = flatten(_with_its_test(equation.eqn))
        end, count = unstacked(equation.eqn, self.arguments, outputs)
        scanned, stacked = self.arguments[end:], outputs[count:]
        self.nexts = dict(zip(self.arguments[end - count : end], outputs[:count], strict=True))
        self.results = [Wanted(Yield.LAST, var) for var in self.nexts]
        self.results += [Wanted(Yield.STACKED, var) for var in stacked]
        self.yields = [*outputs, *filter(None, [self.goes_on])]
        self.roles = dict.fromkeys(self.nexts, Role.CARRIED) | dict.fromkeys(scanned, Role.SCANNED)
        self.roles = dict.fromkeys(self._hoisted(), Role.FIXED) | self.roles

    def _hoisted(self) -> list[Var]:
        """A backward rule must see each step's cotangent. And an element that takes no step must
        get no gradient from an infinite derivative, so a `while` hoists only what it has to."""
        changing, equations = set(self.roles), flat.needed(self.yields)
        for each in equations:
            if not changing.isdisjoint(each.inputs) or rules.has_backward_rule(each.eqn):
                changing.update(each.outputs)
        ops = FusibleOps(
            [x for x in equations if changing.isdisjoint(x.outputs) and not x.is_alias]
        )
        fixed, pending, seen = [], list(self.yields), set()
        while pending:
            var = pending.pop().origin
            if var in seen or var in self.roles or ops.is_constant(var):
                continue
            seen.add(var)
            op = var.producer and ops.get(var.producer)
            if var.producer and (var in changing or (self.goes_on and op and op.is_plain)):
                pending += var.producer.inputs
            else:
                fixed.append(var)
        return fixed

    def step(self) -> Step:
        """Its inputs are in the order of `roles`."""

        def function(xs: list[Array]) -> list[Array]:
            given = {var: alike(x, var.aval) for var, x in zip(self.roles, xs, strict=True)}
            return list(map(as_element, flat.compute(self.yields, given, _bind)))

        if not self.roles:
            raise UnsupportedError("it has no operands")
        (inputs,), yields = traced(function, avals(self.roles))
        read = dict(zip(self.roles, inputs, strict=True))
        made = dict(zip(self.yields, yields, strict=True))
        return Step(
            {read[var]: role for var, role in self.roles.items()},
            {read[var]: made[value] for var, value in self.nexts.items()},
            [
                Wanted(kind, (read if kind is Yield.LAST else made)[x])
                for kind, x, _ in self.results
            ],
            self.goes_on and made[self.goes_on],
        )


def _with_its_test(eqn: JaxprEqn) -> Any:
    """The jaxpr from a `while`'s operands to the next carries, and whether to take that step."""
    test, step, first = (eqn.params[key] for key in ("cond_jaxpr", "body_jaxpr", "cond_nconsts"))
    second = first + eqn.params["body_nconsts"]

    def both(*args: Array) -> list[Array]:
        goes_on = jaxpr_as_fun(test)(*args[:first], *args[second:])
        return [*jaxpr_as_fun(step)(*args[first:]), *goes_on]

    return jax.make_jaxpr(both)(*test.in_avals[:first], *step.in_avals)


def flatten(closed: Any) -> flat.Flat:
    return flat.flatten(closed, _inner_body)


def _inner_body(eqn: JaxprEqn) -> Any:
    """A `checkpoint` has nothing to add, since a loop's gradient works each step out again."""
    params = compat.inner_params(eqn)
    if compat.name_of(eqn) == "checkpoint" and not params.get("differentiated"):
        return compat.as_closed(params["jaxpr"])
    return straight_body(eqn)


def is_choice(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name == "cond" and not eqn.params.get("branches_platforms")


def _bind(eqn: JaxprEqn, args: Sequence[Any]) -> Sequence[Any]:
    return _choice(eqn, *args) if is_choice(eqn) else bind_for_kernel(eqn, args)


def _choice(eqn: JaxprEqn, index: Array, *args: Array) -> list[Array]:
    """Every branch runs. One that is not taken gives its operands no gradient, not even NaN."""
    chosen: list[Array] = []
    for k, (inputs, outputs, _) in enumerate(map(flatten, eqn.params["branches"])):
        is_taken, values = as_element(index) == k, {}
        for var, x in zip(inputs, map(as_element, args), strict=True):
            if x.dtype in DIFFERENTIABLE:
                x = lax.select(is_taken, x, lax.stop_gradient(x))
            values[var] = alike(x, var.aval)
        results = list(map(as_element, flat.compute(outputs, values, _bind)))
        chosen = [lax.select(is_taken, *x) for x in zip(results, chosen, strict=False)] or results
    return [alike(y, var.aval) for y, var in zip(chosen, eqn.outvars, strict=True)]


class BodyAxes(Inference):
    """It raises `UnsupportedError` unless the body is elementwise.

    Attributes:
        implementations: Those of the operators in it.
    """

    def __init__(self, body: Body) -> None:
        super().__init__()
        self.implementations: set[Implementation] = set()
        for var in (*body.roles, *body.yields):
            check_type(var.aval)
        self._add(flat.needed(body.yields, body.roles))
        self.unify(body.nexts, body.nexts.values())
        for var in body.nexts:
            if body.goes_on:  # Its batch lies along the first axes of each carry.
                unify(self.of(body.goes_on), self.of(var))
        # Results of one kind share a kernel, even if they never meet.
        alike_in = {footprint(var): var for _, var, _ in body.results}
        for _, var, _ in body.results:
            if set(self.dimensions(var)).isdisjoint(self.dimensions(alike_in[footprint(var)])):
                self.unify([var], [alike_in[footprint(var)]])

    def dimensions(self, var: Var) -> list[SubAxis]:
        return distinct(self.of(var))

    def _add(self, equations: Sequence[Equation]) -> int:
        """Returns their cost."""
        ops = FusibleOps([each for each in equations if not each.is_alias])
        self.implementations.update(*(op.implementations for op in ops.values()))
        cost = sum(op.cost for op in ops.values())
        for equation in equations:
            if is_choice(equation.eqn):
                cost += self._add_branches(equation)
            elif reason := _obstacle(equation, ops):
                raise UnsupportedError(f"{reason}, at {sources.source_line(equation.eqn)}")
            else:
                self.relate(equation)
        return cost

    def _add_branches(self, equation: Equation) -> int:
        costs = []
        for branch in map(flatten, equation.params["branches"]):
            self.unify(branch.inputs, equation.inputs[1:])
            self.unify(branch.outputs, equation.outputs)
            costs.append(self._add(branch.equations))
        if sum(costs) - min(costs) > limits.UNTAKEN_COST:
            raise UnsupportedError("it has a long branch, which only XLA can skip")
        return sum(costs)


def _obstacle(equation: Equation, ops: FusibleOps) -> str | None:
    if equation.is_alias or is_a(equation, Kind.TRANSPOSE):
        return None
    if (op := ops.get(equation)) is None:
        return ops.refusals.get(equation)
    if op.reduced or op.is_movement or op.has_statistics or op.fetches:
        return f"{equation.label} is not elementwise"
    return rules.obstacle(equation, op.gradients) if op.gradients else None

"""Which axes of a loop's body are unrolled, and all that keeps the body out of a kernel.

An axis along which elements meet or move is unrolled: one thread holds all of it. Any other is
*parallel*, and threads share it out.
"""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from math import prod
from typing import Any, NamedTuple

import jax
from jax.extend.core import JaxprEqn

from jaxops.fusion.fusible import FusibleOps
from jaxops.fusion.loops import equinox, rules
from jaxops.fusion.loops.body import Body
from jaxops.fusion.loops.expansions import flatten
from jaxops.ir.domain import Shape
from jaxops.ir.graph import UnsupportedError
from jaxops.ir.loop import Role
from jaxops.jaxpr import compat, flat, sources
from jaxops.jaxpr.flat import Equation, Flat, Var
from jaxops.lowering.fusion import Implementation
from jaxops.lowering.space import partitions_of
from jaxops.translate import limits
from jaxops.translate.axes import SubAxis, finest, looped, of_custom_rule, unify, unrolled_shape
from jaxops.translate.inference import Inference
from jaxops.translate.primitives import Kind, is_a
from jaxops.translate.small import keys
from jaxops.translate.small.rules import small_rule_of
from jaxops.translate.translate import check_type

# These change only a type, or nothing.
IDENTITIES = "reshard", "pvary", "name"


def is_choice(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name == "cond" and not eqn.params.get("branches_platforms")


class Obstacles(dict[str, str]):
    """Each reason, with the first line that it holds of."""

    def add(self, reason: object, equation: Equation | None = None) -> None:
        self.setdefault(
            str(reason), f", at {sources.source_line(equation.eqn)}" if equation else ""
        )

    @contextlib.contextmanager
    def noting(self, equation: Equation | None = None) -> Iterator[None]:
        try:
            yield
        except UnsupportedError as reason:
            self.add(reason, equation)

    def __str__(self) -> str:
        return "; ".join(reason + place for reason, place in self.items())


class _Place(NamedTuple):
    """Where an equation lies.

    Attributes:
        is_in_rule: Whether that is a custom rule, whose own rules only higher derivatives need.
        keeps_terms: Whether it is a backward one. A sum over a parallel axis is then that of a
            broadcast operand's gradient, which is left until after the loop.
    """

    obstacles: Obstacles
    is_equinoxs: bool = False
    is_in_rule: bool = False
    keeps_terms: bool = False


class BodyAxes(Inference):
    """
    Attributes:
        obstacles: To any kernel.
        to_derivatives: To those of its derivatives alone.
        inner: What each equation holds: a loop's body, the branches, or a rule's function.
        implementations: Those of the operators in it.
    """

    def __init__(self) -> None:
        super().__init__()
        self.obstacles, self.to_derivatives = Obstacles(), Obstacles()
        self.inner: dict[Equation, Any] = {}
        self.implementations: set[Implementation] = set()
        self._mixed: list[tuple[SubAxis, Equation | None]] = []
        self._costs: dict[Equation, int] = {}  # Of one element.

    def add_outermost(self, body: Body) -> None:
        self._add_body(body, _Place(self.obstacles))
        for var, placing in self.placings.items():
            self._unroll([x for x, n in Counter(looped(placing)).items() if n > 1], var.producer)
        self._check_sizes(body)
        # Results of one kind share a kernel, even if they never meet.
        results = [self.dimensions(var) for _, var, _ in body.results]
        last_alike = {tuple(x.extent for x in each): each for each in results}
        for each in results:
            if set(finest(each)).isdisjoint(
                finest(other := last_alike[tuple(x.extent for x in each)])
            ):
                unify(each, other)

    def shape(self, var: Var) -> Shape:
        """Of one thread's part of it."""
        return unrolled_shape(self.of(var))

    def dimensions(self, var: Var) -> list[SubAxis]:
        return looped(self.of(var))

    def of_derivative(self, derivative: rules.Derivative) -> BodyAxes:
        """Those of a custom rule in the body, which must leave the body's own as they are."""
        own = BodyAxes()
        for var in derivative.like:
            own.placings[var] = [SubAxis(x.extent, not looped([x])) for x in self.of(var)]
        own._add_derivative(derivative, own.obstacles)
        if any(own.shape(var) != self.shape(var) for var in derivative.like):
            own.obstacles.add("it mixes elements")
        return own

    def _add_derivative(self, derivative: rules.Derivative, obstacles: Obstacles) -> None:
        inputs, outputs, equations = derivative.body
        self.unify([*inputs, *outputs], derivative.like)
        self._add(equations, _Place(obstacles, is_in_rule=True, keeps_terms=derivative.is_backward))

    def _add_body(self, body: Body, place: _Place) -> None:
        place = place._replace(
            is_equinoxs=place.is_equinoxs or equinox.is_its_loop(body.equation.eqn)
        )
        for var in (*body.roles, *body.yields):
            with place.obstacles.noting():
                _check_type(var)
        self._add(body.equations, place)
        self.unify(body.nexts, body.nexts.values())
        for var in body.nexts:
            if body.goes_on:  # Its batch lies along the first axes of each carry.
                unify(self.of(body.goes_on), self.of(var))

    def _add(self, equations: Sequence[Equation], place: _Place) -> None:
        ops = FusibleOps(list(filter(_is_tried_alone, equations)))
        self.implementations.update(*(op.implementations for op in ops.values()))
        self._costs |= {equation: op.cost for equation, op in ops.items()}
        for equation in equations:
            with place.obstacles.noting(equation):
                if equation in ops.refusals:
                    place.obstacles.add(ops.refusals[equation], equation)
                if flat.is_loop(equation.eqn):
                    self._add_loop(equation, place)
                elif is_choice(equation.eqn):
                    self._add_branches(equation, place)
                elif compat.rule_body(equation.eqn) is not None:
                    self._add_rule(equation, place)
                else:
                    self._add_plain(equation, place)

    def _add_plain(self, equation: Equation, place: _Place) -> None:
        name, variables = equation.name, (*equation.inputs, *equation.outputs)
        if name in IDENTITIES or (name == "psum_invariant" and place.keeps_terms):
            return self.unify(equation.inputs, equation.outputs)
        if name in equinox.OVER_THE_BATCH and place.is_equinoxs:
            return None
        mixed = list(small_rule_of(equation).mixes(equation, list(map(self.of, variables))))
        if not (place.keeps_terms and name == "reduce_sum"):
            self._unroll(mixed, equation)
        for var in variables:
            _check_type(var)
            if (
                var.value is not None and var.aval.shape
            ):  # No operand, so its numbers are in the code.
                self._unroll(self.of(var), equation)
        return None

    def _add_call(
        self, equation: Equation, closed: Any, operands: Sequence[Var], place: _Place
    ) -> Flat:
        called = flatten(closed)
        self.unify([*called.inputs, *called.outputs], [*operands, *equation.outputs])
        self._add(called.equations, place)
        return called

    def _add_branches(self, equation: Equation, place: _Place) -> None:
        if any(map(flat.is_loop, flat.nested(equation.eqn))):
            raise UnsupportedError("it has a loop in a branch, which only XLA can skip")
        branches, operands = equation.params["branches"], equation.inputs[1:]
        self.inner[equation] = [self._add_call(equation, x, operands, place) for x in branches]

    def _add_loop(self, equation: Equation, place: _Place) -> None:
        body = self.inner[equation] = Body(equation)
        require_steps(equation, fewest=1)
        if Role.SCANNED in body.roles.values() or len(body.results) > len(body.nexts):
            most = limits.STRAIGHT_STEPS
            raise UnsupportedError(f"a loop in it scans or stacks more than {most} steps")
        self.to_derivatives.add("it holds another loop", equation)
        self.unify([*body.arguments, *body.nexts], [*equation.inputs, *equation.outputs])
        self._add_body(body, place)

    def _add_rule(self, equation: Equation, place: _Place) -> None:
        function, within = compat.rule_body(equation.eqn), place._replace(is_in_rule=True)
        self.inner[equation] = self._add_call(equation, function, equation.inputs, within)
        if place.is_in_rule or self.to_derivatives:
            return
        with self.to_derivatives.noting(equation):
            if rules.has_backward_rule(equation.eqn):
                rules.require_linear_and_elementwise(equation)
                of_custom_rule(equation, list(map(self.of, equation.inputs + equation.outputs)))
            else:
                self._add_derivative(rules.tried_derivative(equation), self.to_derivatives)

    def _unroll(self, axes: Iterable[SubAxis], equation: Equation | None) -> None:
        for part in finest(axes):
            part.is_unrolled = True
            self._mixed.append((part, equation))

    def _check_sizes(self, body: Body) -> None:
        long = [(x.extent, by) for x, by in self._mixed if not _at_most(x.extent, limits.STATE)]
        for extent, equation in long:
            mixer = equation.label if equation else "it"
            self.obstacles.add(f"{mixer} works across an axis of {extent}", equation)
        if long:
            return
        if (state := sum(prod(self.shape(var)) for var in body.roles)) > limits.STATE:
            self.obstacles.add(f"a thread would hold {state} numbers, and may hold {limits.STATE}")
        for var, placing in self.placings.items():
            if prod(self.shape(var)) > limits.STEP_VALUE:
                self.obstacles.add("a value in it would not fit in the registers", var.producer)
            sharded = (
                axis for axis, names in zip(placing, partitions_of(var.aval), strict=True) if names
            )
            if any(part.is_unrolled for part in finest(sharded)):
                self.obstacles.add("it works across a sharded axis", var.producer)
        for each in body, *(x for x in self.inner.values() if isinstance(x, Body)):
            if each.goes_on and prod(self.shape(each.goes_on)) > 1:
                self.obstacles.add("it works across elements that stop on their own", each.equation)
            if any(0 in self.shape(var) for var in (*each.roles, *each.yields)):
                self.obstacles.add("it has an empty array", each.equation)
        for choice in (x for x in self.inner if is_choice(x.eqn)):
            if (
                sum(costs := list(map(self._cost, self.inner[choice]))) - min(costs)
                > limits.UNTAKEN_COST
            ):
                self.obstacles.add("it has a long branch, which only XLA can skip", choice)

    def _cost(self, called: Flat | list[Flat]) -> int:
        if isinstance(called, list):
            return sum(map(self._cost, called))
        return sum(
            self._cost(self.inner[x])
            if x in self.inner
            else self._costs.get(x, 0) * prod(self.shape(x.outputs[0]))
            for x in called.equations
        )


def require_steps(loop: Equation, fewest: int) -> None:
    steps = loop.params.get("length", fewest)
    if not _at_most(steps, 2**31 - 1) or steps < fewest:
        raise UnsupportedError(f"it has {steps} steps")


def _at_most(extent: Any, limit: int) -> bool:
    return not jax.export.is_symbolic_dim(extent) and extent <= limit


def _is_tried_alone(equation: Equation) -> bool:
    """As a region would try it, which tells its cost and whether its types have a kernel."""
    is_scalar = is_a(equation, Kind.ELEMENTWISE | Kind.REDUCTION) and not equation.is_alias
    is_place = equation.name in ("argmax", "argmin")
    return is_scalar and not is_place and not keys.is_key(equation.outputs[0].aval)


def _check_type(var: Var) -> None:
    if getattr(var.aval, "dtype", None) != keys.threefry_key():
        check_type(var.aval)

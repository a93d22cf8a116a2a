"""Which axes of a loop's body are unrolled, and which of its equations no kernel has.

An axis along which elements meet or move is unrolled: one thread holds all of it. Any other is
*parallel*, and threads share it out.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from jaxops.fusion.fusible import FusibleOps
from jaxops.fusion.loops import equinox, rules
from jaxops.fusion.loops.body import Body, is_choice
from jaxops.fusion.loops.expansions import flatten
from jaxops.fusion.loops.obstacles import Obstacles, require_steps
from jaxops.ir.domain import Shape
from jaxops.ir.graph import UnsupportedError
from jaxops.ir.loop import Role
from jaxops.jaxpr import compat, flat
from jaxops.jaxpr.flat import Equation, Flat, Var
from jaxops.lowering.fusion import Implementation
from jaxops.translate import limits
from jaxops.translate.axes import SubAxis, finest, looped, of_custom_rule, unify, unrolled_shape
from jaxops.translate.inference import Inference
from jaxops.translate.primitives import Kind, is_a
from jaxops.translate.small import keys
from jaxops.translate.small.rules import small_rule_of
from jaxops.translate.translate import check_type

# These change only a type, or nothing.
IDENTITIES = "reshard", "pvary", "name"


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
        mixed: The unrolled axes, each with an equation that makes it so.
        costs: Of the equations, for one element.
    """

    def __init__(self) -> None:
        super().__init__()
        self.obstacles, self.to_derivatives = Obstacles(), Obstacles()
        self.inner: dict[Equation, Any] = {}
        self.implementations: set[Implementation] = set()
        self.mixed: list[tuple[SubAxis, Equation | None]] = []
        self.costs: dict[Equation, int] = {}

    def add_outermost(self, body: Body) -> None:
        self._add_body(body, _Place(self.obstacles))
        for var, placing in self.placings.items():
            self._unroll([x for x, n in Counter(looped(placing)).items() if n > 1], var.producer)
        # Results of one kind share a kernel, even if they never meet.
        last_alike = {
            tuple(x.extent for x in self.dimensions(var)): var for _, var, *_ in body.results
        }
        for _, var, *_ in body.results:
            own = self.dimensions(var)
            other = self.dimensions(last_alike[tuple(x.extent for x in own)])
            spans = (set(looped(placing)) for placing in self.placings.values())
            if own != other and all(x.isdisjoint(own) or x.isdisjoint(other) for x in spans):
                unify(own, other)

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
        self.costs |= {equation: op.cost for equation, op in ops.items()}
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
        if place.is_equinoxs and equinox.is_of_one_element(equation.eqn):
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
            self.mixed.append((part, equation))


def _is_tried_alone(equation: Equation) -> bool:
    """As a region would try it, which tells its cost and whether its types have a kernel."""
    is_scalar = is_a(equation, Kind.ELEMENTWISE | Kind.REDUCTION) and not equation.is_alias
    is_place = equation.name in ("argmax", "argmin")
    return is_scalar and not is_place and not keys.is_key(equation.outputs[0].aval)


def _check_type(var: Var) -> None:
    if getattr(var.aval, "dtype", None) != keys.threefry_key():
        check_type(var.aval)

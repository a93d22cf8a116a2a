"""Whether a loop's body is elementwise, and which axes of its arrays are the same."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, JaxprEqn

from jaxops.core import scalar
from jaxops.core.operator_pass import OperatorPass
from jaxops.core.passes import Implementation, UnsupportedError
from jaxops.cuda.dtypes import DIFFERENTIABLE
from jaxops.cuda.graph import Graph, Iota
from jaxops.fusion import algebra, factors, flat, sources
from jaxops.fusion.factors import Factor, Placing
from jaxops.fusion.flat import Equation, Var
from jaxops.fusion.loops.step import alike, as_element
from jaxops.fusion.members import Member, Members
from jaxops.fusion.region_pass import unfused_body


class Body:
    """
    Attributes:
        implementations: Those of the operators in it.
    """

    def __init__(self) -> None:
        self._placings: dict[Var, Placing] = {}
        self._rules: list[Member] = []
        self.implementations: set[Implementation] = set()

    def placing(self, var: Var) -> Placing:
        if var not in self._placings:
            self._placings[var] = factors.fresh(var.aval.shape)
        return self._placings[var]

    def dimensions(self, var: Var) -> list[Factor]:
        own = factors.finest(self.placing(var))
        if len(set(own)) < len(own):
            raise UnsupportedError("its body uses one array along two different axes")
        return own

    def unify(self, firsts: Iterable[Var], seconds: Iterable[Var]) -> None:
        for first, second in zip(firsts, seconds, strict=True):
            factors.unify(self.placing(first), self.placing(second))

    def add(self, equations: Sequence[Equation]) -> None:
        members = Members(each for each in equations if not each.is_view)
        for equation in equations:
            if _is_choice(equation.eqn):
                for branch in map(flatten, equation.eqn.params["branches"]):
                    self.unify(branch.inputs, equation.inputs[1:])
                    self.unify(branch.outputs, equation.outputs)
                    self.add(branch.equations)
                continue
            if member := members.get(equation):
                self.implementations |= member.implementations
                self._rules += [member] * bool(member.gradients)
            if not _is_index(equation) and (reason := _obstacle(equation, members)):
                raise UnsupportedError(f"{reason}, at {sources.source_line(equation.eqn)}")
            if equation.name == "reduce_sum":  # Over no axes.
                self.unify(equation.inputs, equation.outputs)
            else:
                factors.relate(equation, [*map(self.placing, equation.inputs + equation.outputs)])

    def check_rules(self, dimensions: Sequence[Factor]) -> None:
        """A rule on a smaller array gets its cotangent term by term, so it must be linear."""
        for member in self._rules:
            equation = member.equation
            floats = (var for var in member.views if var.aval.dtype in DIFFERENTIABLE)
            arrays = [*floats, *equation.outputs]
            is_whole = all(set(self.dimensions(var)) >= set(dimensions) for var in arrays)
            if not is_whole and not _is_linear(equation):
                raise UnsupportedError(f"the custom rule of {equation.label} needs a whole sum")


def flatten(closed: Any) -> flat.Flat:
    return flat.flatten(closed, _inner_body)


def _inner_body(eqn: JaxprEqn) -> Any:
    """A `checkpoint` has nothing to add, since a loop's gradient works each step out again."""
    if eqn.primitive.name not in ("checkpoint", "remat2") or eqn.params["differentiated"]:
        return unfused_body(eqn)
    jaxpr = eqn.params["jaxpr"]
    return jaxpr if isinstance(jaxpr, ClosedJaxpr) else ClosedJaxpr(jaxpr, ())


def _is_choice(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name == "cond" and not eqn.params.get("branches_platforms")


def _is_index(equation: Equation) -> bool:
    """A `switch` clamps its own."""
    return equation.name == "clamp" and equation.outputs[0].aval.dtype.kind == "i"


def _obstacle(equation: Equation, members: Members) -> str | None:
    if equation.is_view or equation.name == "transpose":
        return None
    if equation in members.refusals:
        return members.refusals[equation]
    member = members.get(equation)
    if member and (member.reduced or member.is_movement or member.has_statistics):
        return f"{equation.label} is not elementwise"
    if member and member.gradients and _mixes_elements(member.gradients, len(equation.inputs)):
        return f"the custom rule of {equation.label} is not elementwise"
    return None


def _mixes_elements(graph: Graph, primals: int) -> bool:
    """Of a rule's gradients. The only sums that it may have are those of a broadcast operand's."""
    linear = algebra.linear_nodes(graph, [i for i in graph.loads if i >= primals])
    for n, reduction in graph.reductions.items():
        after = graph.descendants([n])
        dims = [graph.nodes[k].dims for k in after] + [
            x.dims for x in graph.stores if x.node in after
        ]
        is_spread = any(each & reduction.over for each in dims)
        if is_spread or n not in linear or reduction.reducer is not scalar.SUM:
            return True
    return bool(graph.views) or any(isinstance(node.op, Iota) for node in graph.nodes)


def _is_linear(equation: Equation) -> bool:
    def pushing(*xs: Any) -> Any:
        def floats(changed: dict[int, Any]) -> list[Any]:
            outputs = flat.bind(equation.eqn, [changed.get(i, x) for i, x in enumerate(xs)])
            return [y for y in outputs if y.dtype in DIFFERENTIABLE]

        moving = {i: x for i, x in enumerate(xs) if x.dtype in DIFFERENTIABLE}
        results, pullback = jax.vjp(floats, moving)
        return jax.linear_transpose(pullback, results)((moving,))

    try:
        jax.make_jaxpr(pushing)(*(var.aval for var in equation.inputs))
    except Exception:  # JAX has no one error for it.
        return False
    return True


def bind(eqn: JaxprEqn, args: Sequence[Any]) -> Sequence[Any]:
    """As a step holds the equation."""
    if isinstance(call := eqn.params.get("call"), OperatorPass):
        return flat.bind(eqn.replace(params={"call": replace(call, packs=False)}), args)
    if eqn.primitive.name == "clamp":
        low, index, high = args
        return [lax.min(lax.max(low, index), high)]
    return _choice(eqn, *args) if _is_choice(eqn) else flat.bind(eqn, args)


def _choice(eqn: JaxprEqn, index: Array, *args: Array) -> list[Array]:
    """Every branch runs. One that is not taken gives its operands no gradient, not even NaN."""
    chosen: list[Array] = []
    for k, (inputs, outputs, _) in enumerate(map(flatten, eqn.params["branches"])):
        is_taken, values = as_element(index) == k, {}
        for var, x in zip(inputs, map(as_element, args), strict=True):
            is_float = x.dtype in DIFFERENTIABLE
            values[var] = alike(
                jnp.where(is_taken, x, lax.stop_gradient(x)) if is_float else x, var.aval
            )
        results = list(map(as_element, flat.compute(outputs, values, bind)))
        chosen = [lax.select(is_taken, *x) for x in zip(results, chosen, strict=False)] or results
    return [alike(y, var.aval) for y, var in zip(chosen, eqn.outvars, strict=True)]

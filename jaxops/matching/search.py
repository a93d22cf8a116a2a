"""Finds the equations between a product and a second one that takes all that follows from it."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from jax import lax

from jaxops.attention import pointwise
from jaxops.ir.graph import UnsupportedError
from jaxops.jaxpr import compat, flat
from jaxops.jaxpr.flat import Equation, Flat, Var
from jaxops.translate import limits

REDUCTIONS = lax.reduce_max_p, lax.reduce_sum_p
SINKS = lax.concatenate_p, lax.slice_p  # One more column, and then without it again.


class Function:
    """A jaxpr's equations, with the bodies of JAX's own softmax and its like written out.

    Attributes:
        calls: For each equation of such a body, the call.
        readers: Those of each value. None is the function's caller.
    """

    def __init__(self, function: Flat) -> None:
        self.equations: list[Equation] = []
        self.calls: dict[Equation, Equation] = {}
        for equation in function.equations:
            body = list(_opened(equation))
            self.equations += body or [equation]
            self.calls |= dict.fromkeys(body, equation)
        self.places = {each: i for i, each in enumerate(self.equations)}
        self.makers = {var: each for each in self.equations for var in each.outputs}
        self.readers = function._replace(equations=self.equations).readers()

    def between(self, given: Sequence[Var], targets: Sequence[Var]) -> Any:
        """As a jaxpr."""
        found, pending = set[Equation](), list(targets)
        while pending:
            var = pending.pop()
            if var not in given and (maker := self.makers.get(var)) and maker not in found:
                found.add(maker)
                pending += maker.inputs
        return flat.traced(given, targets, sorted(found, key=self.places.__getitem__))


def _opened(call: Equation) -> Iterator[Equation]:
    """Such a rule is only the plain derivative, with fewer residuals."""
    if call.name != "custom_jvp_call" or pointwise.is_elementwise(call.eqn):
        return
    inputs, outputs, equations = flat.flatten(compat.rule_body(call.eqn), flat.any_body)
    is_softmax = any(each.eqn.primitive is lax.reduce_max_p for each in equations)
    if not is_softmax or not all(map(compat.is_jaxs_own, compat.custom_rule(call.eqn)[0])):
        return
    if len(set(outputs)) == len(outputs) and all(var.producer for var in outputs):
        outer = dict(zip(inputs + outputs, call.inputs + call.outputs, strict=True))
        for each in equations:
            each.inputs, each.outputs = (
                [outer.get(x, x) for x in xs] for xs in (each.inputs, each.outputs)
            )
            yield each


class Span(NamedTuple):
    """
    Attributes:
        wide: The equations that read something for each score, but for the second product.
        narrow: Those that lead from their reductions back to them, with a value for each row.
    """

    first: Equation
    second: Equation
    wide: list[Equation]
    narrow: list[Equation]

    @property
    def reductions(self) -> list[Equation]:
        return [each for each in self.wide if each.eqn.primitive in REDUCTIONS]


def span_of(first: Equation, function: Function) -> Span | None:
    """None if this product is nothing like an attention's first. If it is, but no kernel can hold
    what follows, it raises why."""
    wide: set[Equation] = set()
    seconds: list[Equation] = []
    obstacles, pending = [], list(first.outputs)
    while pending and len(wide) <= limits.OPERATIONS:
        for reader in function.readers[pending.pop()]:
            if reader is None:
                obstacles.append("its scores or weights are a result of the function")
            elif reader.eqn.primitive is lax.dot_general_p:
                seconds.append(reader)
            elif not _can_hold(reader):
                obstacles.append(f"{reader.label} reads its scores or weights")
            elif reader not in wide:
                wide.add(reader)
                pending += reader.outputs * (reader.eqn.primitive not in REDUCTIONS)
    has_maximum = any(each.eqn.primitive is lax.reduce_max_p for each in wide)
    obstacles += ["more than one product reads its scores or weights"] * (len(seconds) > 1)
    obstacles += ["the work on its scores would not fit in one kernel"] * bool(pending)
    if not seconds or (obstacles and not has_maximum):
        return None
    if obstacles:
        raise UnsupportedError(obstacles[0])

    ordered = sorted(wide, key=function.places.__getitem__)
    span = Span(first, seconds[0], ordered, [])
    return span._replace(narrow=_narrow(span, function))


def _can_hold(equation: Equation) -> bool:
    eqn = equation.eqn
    is_known = eqn.primitive in (*REDUCTIONS, *SINKS)
    return is_known or pointwise.is_identity(eqn) or pointwise.is_elementwise(eqn)


def _narrow(span: Span, function: Function) -> list[Equation]:
    readers = {*span.wide, span.second}
    places = [function.places[each] for each in readers]
    following, candidates = {x.outputs[0] for x in span.reductions}, []
    for each in function.equations[min(places) : max(places)]:
        if each not in readers and not following.isdisjoint(each.inputs):
            following.update(each.outputs)
            candidates.append(each)
    if not following.isdisjoint(span.second.inputs):
        raise UnsupportedError("its values follow from its scores")

    read, narrow = {var for each in span.wide for var in each.inputs}, []
    for each in reversed(candidates):
        if not read.isdisjoint(each.outputs):
            if not (pointwise.is_identity(each.eqn) or pointwise.is_elementwise(each.eqn)):
                raise UnsupportedError(f"its weights depend on {each.label} of a row's statistics")
            read.update(each.inputs)
            narrow.append(each)
    return narrow[::-1]

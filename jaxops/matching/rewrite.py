"""Replaces each attention in a jaxpr by one primitive."""

from collections.abc import Container, Iterator, Sequence
from typing import Any

from jax import lax

from jaxops.ir.graph import UnsupportedError
from jaxops.jaxpr.flat import Equation, Flat, Runnable, traced
from jaxops.matching.formulas import Shared
from jaxops.matching.match import Match
from jaxops.matching.search import Function, Span, span_of

_REFUSAL = "it is no attention kernel, since {}"


def with_attention(body: Flat, kept: Container[Equation]) -> tuple[Any, dict[Equation, str]]:
    """The new jaxpr, or None if there is no attention; and why each product that is like the first
    of one is not. It leaves the equations that are to be `kept`."""
    products = [x for x in body.equations if x.eqn.primitive is lax.dot_general_p and x not in kept]
    if len(products) < 2:
        return None, {}
    function, refusals = Function(body), dict[Equation, str]()
    matches = list(_matches(function, products, kept, refusals))
    if matches and (steps := _in_order(body, function, matches)):
        return traced(body.inputs, body.outputs, steps), refusals
    reason = _REFUSAL.format("an effect, or another attention, must lie inside it")
    return None, refusals | {each.span.first: reason for each in matches}


def _matches(
    function: Function,
    products: Sequence[Equation],
    kept: Container[Equation],
    refusals: dict[Equation, str],
) -> Iterator[Match]:
    """Those with a softmax come first, since a projection and the next product are a span too."""
    spans, taken, shared = list[Span](), set[Equation](), Shared()
    for first in products:
        try:
            spans += filter(None, [span_of(first, function)])
        except UnsupportedError as reason:
            refusals[first] = _REFUSAL.format(reason)
    for span in sorted(spans, key=lambda span: not span.reductions):
        own = span.first, span.second
        if taken.isdisjoint(own) and not any(x in kept for x in (*span.wide, span.second)):
            try:
                yield Match(span, function, shared)
                taken.update(own)
            except UnsupportedError as reason:
                if span.reductions or any(span.first.params["dimension_numbers"][1]):  # No MLP.
                    refusals[span.first] = _REFUSAL.format(reason)


def _in_order(body: Flat, function: Function, matches: Sequence[Match]) -> list[Runnable] | None:
    """What reads a row's statistics must now wait for the attention's last operand. None if that
    cannot wait."""
    replaced = {x for each in matches for x in (each.span.first, *each.span.wide)}
    replaced |= {function.makers[var] for each in matches for var in each.outputs}
    opened = {function.calls[each] for each in replaced if each in function.calls}
    by_start: dict[Equation, Runnable] = {each.span.first: each for each in matches}
    candidates = dict.fromkeys(
        by_start.get(x, x)
        if (call := function.calls.get(x, x)) in opened
        else by_start.get(call, call)
        for x in function.equations
    )

    ready, steps, waiting = set(body.inputs), list[Runnable](), list[Runnable]()
    for step in (each for each in candidates if each not in replaced):
        waiting.append(step)
        while found := [
            x for x in waiting if all(var in ready or var.value is not None for var in x.inputs)
        ]:
            steps += found
            ready.update(var for each in found for var in each.outputs)
            waiting = [each for each in waiting if each not in found]
        if isinstance(step, Equation) and step.is_ordered and step in waiting:
            return None
    return None if waiting else steps

"""Keeps XLA's float32 scatter-adds on the hardware's atomic addition.

If a scatter's terms are negated, as those of the gradient of `x[i] - x[j]` are, XLA makes a
subtraction of it. For that it has no instruction, so its threads retry a compare-and-swap, and a
common index takes thousands of times as long as a rare one. A product with -1 it leaves alone.
"""

from collections.abc import Container, Sequence
from typing import Any

from jax import lax

from jaxops.ir.types import F32
from jaxops.jaxpr import flat, sources
from jaxops.jaxpr.flat import Equation, Flat, Var
from jaxops.translate.expansions import picking
from jaxops.translate.primitives import Kind, is_a

_MOVES = Kind.MOVEMENT & ~Kind.JOIN


class _Multiplied(Equation):
    """The same values, but the last step towards its terms is a product."""

    def bind(self, operands: Sequence[Any]) -> list[Any]:
        with sources.in_place_of(self.eqn):
            if self.eqn.primitive is lax.gather_p:
                return [-(flat.bind(self.eqn, operands)[0] * -1)]
            base, index, terms = operands
            terms = terms if self.eqn.primitive is lax.scatter_sub_p else -terms
            names = "dimension_numbers", "indices_are_sorted", "mode"
            return [lax.scatter_add(base, index, terms * -1, **{x: self.params[x] for x in names})]


def without_negated_terms(body: Flat, kept: Container[Equation]) -> Any:
    """The new jaxpr, or None if it has none. It leaves the equations that are to be `kept`."""
    readers = body.readers()

    def has_negated_gradient(var: Var) -> bool:
        if len(readers[var]) != 1 or (reader := readers[var][0]) is None:
            return False
        if is_a(reader, _MOVES):
            return has_negated_gradient(reader.outputs[0])
        return reader.eqn.primitive in (lax.sub_p, lax.div_p) and reader.inputs[1] is var

    def is_negated(each: Equation) -> bool:
        if each.eqn.primitive is lax.gather_p:
            return not picking.is_pick(each.eqn) and has_negated_gradient(each.outputs[0])
        return each.eqn.primitive is lax.scatter_sub_p or _is_negation(each.inputs[2])

    found = {
        each: _Multiplied(**vars(each))
        for each in body.equations
        if each.eqn.primitive in (lax.gather_p, lax.scatter_add_p, lax.scatter_sub_p)
        and each.outputs[0].aval.dtype == F32
        and not (each.params["unique_indices"] or each in kept)
        and is_negated(each)
    }
    steps = [found.get(each, each) for each in body.equations]
    return flat.traced(body.inputs, body.outputs, steps) if found else None


def _is_negation(var: Var) -> bool:
    while var.producer and is_a(var.producer, _MOVES):
        var = var.producer.inputs[0]
    return var.producer is not None and var.producer.eqn.primitive is lax.neg_p

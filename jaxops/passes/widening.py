"""Arithmetic on forward sensitivities, which must give what the adjoint would have given.

A sensitivity is the ratio of two cotangents, so it may overflow or underflow float32 where neither
of them does. It is therefore held in float64. The primal values that multiply it keep their types.
"""

import functools
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from jaxops.ir import scalar
from jaxops.ir.graph import Builder, Graph, Load, Op, Value
from jaxops.ir.types import BOOL, DIFFERENTIABLE, F64
from jaxops.passes.algebra import linear_nodes
from jaxops.passes.facts import Facts


def _bounded(x: Array) -> Array:
    return jnp.where(jnp.abs(x) >= 2.0**420, x * 2.0**-128, x)


# A chaotic stretch would overflow even float64, and an infinite value could never decay again.
# What this leaves is at least 2**292, which still overflows float32 times any cotangent but 0.
BOUNDED = Op("", "sensitivity::bounded({0}, starts_batch)", _bounded, "ops/sensitivity.cuh", cost=2)
IS_ZERO = Op("", "sensitivity::is_zero({0})", lambda x: x == 0, "ops/sensitivity.cuh")


def in_float64(graph: Graph, facts: Facts) -> Graph:
    nodes, moving = graph.nodes, linear_nodes(graph, facts.sensitivities)

    def rule(builder: Builder, n: int, args: Sequence[Value]) -> Value | None:
        op, operands, dtype, _ = nodes[n]
        if n not in moving or not isinstance(op, Op):
            return None
        if dtype not in DIFFERENTIABLE:
            return op(*map(_wide, args), dtype=dtype)
        if op in (scalar.conversion(dtype), scalar.conversion(dtype, "")):
            is_carried = isinstance(args[0].node.op, Load) and args[0].dtype == F64
            return BOUNDED(args[0]) if is_carried else scalar.convert(args[0], F64)
        if op is scalar.MUL:
            return _product(*args)
        if op is scalar.FMA:
            return scalar.ADD(_product(*args[:2]), _wide(args[2]))
        if op.name == "div":
            return _product(args[0], scalar.divide(F64)(builder.constant(1, F64), _wide(args[1])))
        if op in (scalar.ADD, scalar.SUB) and args[1].node.constant == 0:
            return _wide(args[0])
        if op is scalar.ADD and args[0].node.constant == 0:
            return _wide(args[1])
        if op is scalar.SUB and args[1].node.op is scalar.MUL:  # As a sum, it is a multiply-add.
            a, b = map(_wide, args[1].args)
            return scalar.ADD(_wide(args[0]), scalar.MUL(a, scalar.NEG(b)))
        if op in (scalar.ADD, scalar.SUB, scalar.NEG, scalar.WHERE):
            return op(*map(_wide, args), dtype=F64)

        # Any other is an operator's gradient, which is linear and gives its factor for a unit.
        linear = [k for k in operands if k in moving and nodes[k].dtype in DIFFERENTIABLE]
        given = dict(zip(operands, args, strict=True))

        def term(k: int) -> Value:
            units = {j: builder.constant(j == k, nodes[j].dtype) for j in linear}
            return _product(given[k], op(*map((given | units).__getitem__, operands), dtype=dtype))

        return functools.reduce(scalar.ADD, map(term, linear)) if linear else None

    return graph.rewritten(rule)


def _wide(x: Value) -> Value:
    return scalar.convert(x, F64) if x.dtype in DIFFERENTIABLE else x


def _product(a: Value, b: Value) -> Value:
    """A factor of 0 makes 0 of an infinite one, as the cotangent would have stopped there."""
    product = scalar.MUL(_wide(a), _wide(b))
    if a.node.constant or b.node.constant:
        return product
    is_zero = scalar.OR(*(IS_ZERO(x, dtype=BOOL) for x in (a, b)))
    return scalar.WHERE(is_zero, product.constant(0), product, dtype=F64)

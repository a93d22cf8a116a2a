"""From equations on small arrays to a graph of their elements."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from itertools import count
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops.ir.graph import Builder, Graph, Op, UnsupportedError
from jaxops.ir.types import register
from jaxops.jaxpr import flat
from jaxops.jaxpr.flat import Equation, Flat, Var
from jaxops.translate import emit
from jaxops.translate.axes import SubAxis
from jaxops.translate.emit import Site, Unrolled
from jaxops.translate.operator import OperatorFusion
from jaxops.translate.primitives import Kind, is_a
from jaxops.translate.small import keys
from jaxops.translate.small.rules import small_rule_of
from jaxops.translate.translate import check_type

_OF_NOTHING = {"dot_general": 0, "reduce_sum": 0, "reduce_or": 0, "reduce_prod": 1, "reduce_and": 1}


def graph_of(body: Flat, for_xla: bool) -> Graph:
    """It has no space. It loads each element of each input in turn, and stores the outputs' so.
    XLA's may hold what no kernel has."""
    builder, numbers, values = Builder(()), count(), dict[Var, Unrolled]()
    for var in body.inputs:
        loads = (builder.load(next(numbers), var.aval.dtype, 0) for _ in range(var.elements))
        values[var] = emit.arranged(loads, var.aval.shape)

    def value_of(var: Var) -> Unrolled:
        if var in values:
            return values[var]
        if isinstance(var.value, jax.core.Tracer):
            raise UnsupportedError("a function in it closes over an array")
        constants = (builder.constant(x, var.aval.dtype) for x in np.ravel(var.value))
        return emit.arranged(constants, var.aval.shape)

    for each in body.equations:
        for var in (x for x in each.outputs if not keys.is_key(x.aval)):
            check_type(var.aval)
        outputs: Sequence[Unrolled] = [np.empty(x.aval.shape, object) for x in each.outputs]
        if each.name in _OF_NOTHING and not each.inputs[0].elements:
            outputs = [
                emit.arranged(
                    [builder.constant(_OF_NOTHING[each.name], each.outputs[0].aval.dtype)]
                )
            ]
        elif any(x.elements for x in each.outputs):
            outputs = _emit(builder, each, list(map(value_of, each.inputs)), for_xla)
        for var, made in zip(each.outputs, outputs, strict=True):
            values[var] = np.broadcast_to(made, var.aval.shape)
    return builder.finish([(x, y.aval.dtype, 0) for y in body.outputs for x in value_of(y).flat])


def _emit(builder: Builder, equation: Equation, args: list[Unrolled], for_xla: bool) -> Any:
    fusion, variables = equation.params.get("fusion"), (*equation.inputs, *equation.outputs)
    shapes = [var.aval.shape for var in variables]
    domain = shapes[0 if is_a(equation, Kind.REDUCTION) else -1]
    if isinstance(fusion, OperatorFusion):
        domain, chosen = fusion.space.shape, fusion.for_xla if for_xla else fusion
        equation = replace(equation, eqn=equation.eqn.replace(params={"fusion": chosen}))
    elif fusion:  # A loop inside the step.
        return fusion.record(args)

    *arrays, points = ([SubAxis(n, is_unrolled=True) for n in x] for x in (*shapes, domain))
    try:
        return small_rule_of(equation).emit(Site(builder, equation, arrays, points), *args)
    except UnsupportedError:
        if not for_xla:
            raise
    # A higher derivative has the operations that XLA's definitions are made of.
    ops = {
        Op(equation.name, "", functools.partial(_by_xla, equation, j)): y.aval.dtype
        for j, y in enumerate(equation.outputs)
    }
    return emit.each_index(lambda *xs: [op(*xs, dtype=dtype) for op, dtype in ops.items()], *args)


def _by_xla(equation: Equation, j: int, *xs: Array) -> Array:
    pairs = zip(jnp.broadcast_arrays(*xs), equation.inputs, strict=True)
    y = flat.bind(equation.eqn, [x.astype(var.aval.dtype) for x, var in pairs])[j]
    return y.astype(register(y.dtype))

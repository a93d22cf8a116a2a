"""The custom rules that a step's derivative can hold, as equations on the user's shapes."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from jax.extend.core import JaxprEqn

from jaxops.autodiff.jvp import linearised, replacing
from jaxops.fusion.fusible import FusibleOps
from jaxops.fusion.loops.expansions import flatten
from jaxops.ir import scalar
from jaxops.ir.graph import Graph, Iota, Node, Reduce, UnsupportedError
from jaxops.ir.types import DIFFERENTIABLE, FLOATS
from jaxops.jaxpr import compat, flat
from jaxops.jaxpr.flat import Equation, Flat, Var
from jaxops.passes import algebra
from jaxops.translate.region import bind_forwards


def is_backward(eqn: JaxprEqn) -> bool:
    return compat.name_of(eqn) == "custom_vjp_call"


def has_backward_rule(eqn: JaxprEqn) -> bool:
    return any(map(is_backward, flat.nested(eqn)))


def floats_of(equation: Equation) -> list[int]:
    """The operands that could have a tangent."""
    inputs = enumerate(equation.inputs)
    return [i for i, x in inputs if x.aval.dtype in DIFFERENTIABLE and not np.isscalar(x.value)]


class Derivative(NamedTuple):
    """
    Attributes:
        body: From the operands and some tangents, to the results and some tangents. Or from the
            operands and the float results' cotangents, to the results and some gradients.
        like: For each of its inputs and then outputs, the operand or the result of that shape.
        moved: The results that have a tangent or a cotangent.
    """

    body: Flat
    like: list[Var]
    moved: list[int]
    is_backward: bool


def derivative(equation: Equation, moving: Sequence[int]) -> Derivative:
    """By these operands."""
    inputs, outputs = equation.inputs, equation.outputs
    avals, pulls = [var.aval for var in inputs], is_backward(equation.eqn)
    if pulls:
        moved = [j for j, var in enumerate(outputs) if var.aval.dtype in DIFFERENTIABLE]
    else:
        pushing, moved = linearised(lambda *xs: equation.bind(xs), avals, moving)

    def both(xs: list[Array], linear: list[Array]) -> list[Array]:
        if not pulls:
            return pushing.run([*xs, *linear], bind_forwards)

        def of_moving(*changed: Array) -> tuple[list[Array], list[Array]]:
            ys = equation.bind(replacing(xs, moving, changed))
            return [ys[j] for j in moved], ys

        _, pullback, ys = jax.vjp(of_moving, *(xs[i] for i in moving), has_aux=True)
        return [*ys, *pullback(linear)]

    given, made = [inputs[i] for i in moving], [outputs[j] for j in moved]
    given, made = (made, given) if pulls else (given, made)
    closed = jax.make_jaxpr(both)(avals, [var.aval.to_tangent_aval() for var in given])
    return Derivative(flatten(closed), [*inputs, *given, *outputs, *made], moved, pulls)


def tried_derivative(equation: Equation) -> Derivative:
    try:
        return derivative(equation, floats_of(equation))
    except Exception as error:  # The user's rule may raise, which matters only if it is needed.
        reason = str(error).partition("\n")[0]
        raise UnsupportedError(f"in the custom rule of {equation.label}, {reason}") from None


def require_linear_and_elementwise(equation: Equation) -> None:
    """A loop may hand a backward rule its cotangent term by term, and multiply it in any order."""
    ops = FusibleOps([equation])
    if equation in ops.refusals:
        raise UnsupportedError(ops.refusals[equation])
    if not (op := ops.get(equation)) or not (graph := op.gradients):  # It has only constants.
        return
    linear = algebra.linear_nodes(graph, [i for i in graph.loads if i >= len(equation.inputs)])
    if op.reduced or op.has_statistics or _mixes_elements(graph, linear):
        raise UnsupportedError(f"the custom rule of {equation.label} is not elementwise")
    results = sum(var.aval.dtype in DIFFERENTIABLE for var in equation.outputs)
    if not _is_linear(graph, linear, [store.node for store in graph.stores[results:]]):
        raise UnsupportedError(f"the backward rule of {equation.label} is not linear")


def _mixes_elements(graph: Graph, linear: set[int]) -> bool:
    """The only sums that it may have are those of a broadcast operand's gradient."""
    for n, reduction in graph.reductions.items():
        after = graph.descendants([n])
        dims = [graph.nodes[k].dims for k in after]
        dims += [store.dims for store in graph.stores if store.node in after]
        is_spread = any(each & reduction.over for each in dims)
        if is_spread or n not in linear or reduction.reducer is not scalar.SUM:
            return True
    return bool(graph.views) or any(isinstance(node.op, Iota) for node in graph.nodes)


def _is_linear(graph: Graph, linear: set[int], results: list[int]) -> bool:
    def is_cast(node: Node) -> bool:
        return node.op in (scalar.conversion(node.dtype), scalar.conversion(node.dtype, ""))

    def is_zero(node: Node) -> bool:
        return is_zero(graph.nodes[node.args[0]]) if is_cast(node) else node.constant == 0

    def are_terms(nodes: Sequence[int]) -> bool:
        return all(n in linear or is_zero(graph.nodes[n]) for n in nodes)

    def is_linear(n: int) -> bool:
        op, args, dtype, _ = graph.nodes[n]
        if op is scalar.MUL:
            return not linear.issuperset(args)
        if op is scalar.divide(dtype):
            return args[1] not in linear
        if op is scalar.WHERE:
            return args[0] not in linear and are_terms(args[1:])
        is_sum = op in (scalar.ADD, scalar.SUB, scalar.NEG) or isinstance(op, Reduce)
        is_float_cast = is_cast(graph.nodes[n]) and dtype in FLOATS
        return not args or ((is_sum or is_float_cast) and are_terms(args))

    return are_terms(results) and all(map(is_linear, linear))

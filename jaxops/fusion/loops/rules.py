"""The custom rules that a step can hold. A loop may hand one its cotangent term by term, and
multiply it in any order, so the rule must be elementwise and linear."""

from collections.abc import Sequence

from jax.extend.core import JaxprEqn

from jaxops.ir import scalar
from jaxops.ir.graph import Graph, Iota, Node, Reduce
from jaxops.ir.types import DIFFERENTIABLE, FLOATS
from jaxops.jaxpr import compat, flat
from jaxops.jaxpr.flat import Equation
from jaxops.passes import algebra


def has_backward_rule(eqn: JaxprEqn) -> bool:
    return any(compat.name_of(each) == "custom_vjp_call" for each in flat.nested(eqn))


def obstacle(equation: Equation, graph: Graph) -> str | None:
    """`graph` is from the inputs and the cotangents, to the float results and the gradients."""
    linear = algebra.linear_nodes(graph, [i for i in graph.loads if i >= len(equation.inputs)])
    if _mixes_elements(graph, linear):
        return f"the custom rule of {equation.label} is not elementwise"
    results = sum(var.aval.dtype in DIFFERENTIABLE for var in equation.outputs)
    gradients = [store.node for store in graph.stores[results:]]
    if has_backward_rule(equation.eqn) and not _is_linear(graph, linear, gradients):
        return f"the backward rule of {equation.label} is not linear"
    return None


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

"""Which gathers and scatters had better sort their indices than use XLA's atomics.

XLA has an instruction for few kinds of scatter. For the others its threads retry a compare-and-swap
until each has had its turn, so a common index takes thousands of times as long as a rare one.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from jax import lax

from jaxops.ir.types import FLOATS, HALVES
from jaxops.jaxpr.flat import Equation, Var
from jaxops.translate.indexing import INDEX, points_of
from jaxops.translate.primitives import Kind, is_a

# With so many terms, and so many for each index, the sort pays even if no index is common.
MANY_TERMS, WIDE = 2**27, 64
# The operand whose gradient JAX ends with a negation.
_NEGATED = {"neg": 0, "sub": 1, "div": 1, "rem": 1}

Readers = Mapping[Var, Sequence[Equation]]


def contended(equations: Sequence[Equation]) -> set[Equation]:
    """With those that share an index with one, since that is sorted anyway."""
    readers = defaultdict(list)
    for each in equations:
        for var in each.inputs:
            readers[var].append(each)
    indexing = (x for x in equations if is_a(x, Kind.INDEXING) and not x.params["unique_indices"])
    of_floats = [x for x in indexing if points_of(x).aval.dtype in FLOATS]
    indices = {_index_of(x) for x in of_floats if _retries(x, readers) or _is_wide(x)}
    return {x for x in of_floats if _index_of(x) in indices}


def _retries(equation: Equation, readers: Readers) -> bool:
    """In it or in its gradient. XLA makes a subtraction of a sum whose terms are negated."""
    points, primitive = points_of(equation), equation.eqn.primitive
    if points.aval.dtype in HALVES:
        return True
    if primitive is lax.gather_p:
        return _has_negated_gradient(points, readers)
    return primitive is not lax.scatter_add_p or _is_negated(points)


def _only_moves(equation: Equation) -> bool:
    moves = is_a(equation, Kind.MOVEMENT & ~Kind.JOIN)
    return moves and equation.outputs[0].elements == equation.inputs[0].elements


def _has_negated_gradient(var: Var, readers: Readers) -> bool:
    return any(
        _has_negated_gradient(each.outputs[0], readers)
        if _only_moves(each)
        else each.name in _NEGATED and each.inputs[_NEGATED[each.name]] is var
        for each in readers[var]
    )


def _is_negated(var: Var) -> bool:
    while var.producer and is_a(var.producer, Kind.MOVEMENT & ~Kind.JOIN):
        var = var.producer.inputs[0]
    return var.producer is not None and var.producer.eqn.primitive is lax.neg_p


def _is_wide(equation: Equation) -> bool:
    terms = points_of(equation).elements
    return terms >= max(MANY_TERMS, WIDE * equation.inputs[INDEX].elements)


def _index_of(equation: Equation) -> Var:
    """As it was before JAX wrapped its negative numbers."""
    index = equation.inputs[INDEX].origin
    is_wrapped = index.producer and index.producer.eqn.primitive is lax.select_n_p
    return index.producer.inputs[1].origin if index.producer and is_wrapped else index

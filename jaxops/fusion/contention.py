"""Which gathers and scatters had better sort their indices than use XLA's atomics."""

from collections.abc import Sequence

from jax import lax

from jaxops.ir.types import FLOATS, HALVES
from jaxops.jaxpr.flat import Equation, Var
from jaxops.translate.indexing import INDEX, points_of
from jaxops.translate.primitives import Kind, is_a

# With so many terms, and so many for each index, the sort pays even if no index is common. On an
# H200, 2**21 uniform indices of 64 take 335 µs in XLA and 346 sorted, and skewed ones 867 and 341.
MANY_TERMS, WIDE = 2**27, 64


def contended(equations: Sequence[Equation]) -> set[Equation]:
    """With those that share an index with one, since that is sorted anyway."""
    indexing = (x for x in equations if is_a(x, Kind.INDEXING) and not x.params["unique_indices"])
    of_floats = [x for x in indexing if points_of(x).aval.dtype in FLOATS]
    indices = {_index_of(x) for x in of_floats if _retries(x) or _is_wide(x)}
    return {x for x in of_floats if _index_of(x) in indices}


def _retries(equation: Equation) -> bool:
    """Whether XLA has no instruction for it, or for its gradient. Its threads then retry a
    compare-and-swap, and a common index takes thousands of times as long as a rare one."""
    return points_of(equation).aval.dtype in HALVES or equation.eqn.primitive is lax.scatter_min_p


def _is_wide(equation: Equation) -> bool:
    terms = points_of(equation).elements
    return terms >= max(MANY_TERMS, WIDE * equation.inputs[INDEX].elements)


def _index_of(equation: Equation) -> Var:
    """As it was before JAX wrapped its negative numbers."""
    index = equation.inputs[INDEX].origin
    maker = index.producer
    return maker.inputs[1].origin if maker and maker.eqn.primitive is lax.select_n_p else index

"""The product of an array with a vector, or with a batch of them, as a multiplication and a sum."""

from typing import Any

import numpy as np
from jax import Array, lax

from jaxops.ir.types import FLOATS, register

_ALGORITHMS = lax.DotAlgorithm | lax.DotAlgorithmPreset  # They ask for a certain rounding.


def matrix_side(eqn: Any) -> int | None:
    """Which operand has every axis, if the equation is such a product of floats."""
    if eqn.primitive is not lax.dot_general_p or eqn.params["out_sharding"] is not None:
        return None
    dtypes = {atom.aval.dtype for atom in (*eqn.invars, *eqn.outvars)}
    if not dtypes <= {*FLOATS} or isinstance(eqn.params["precision"], _ALGORITHMS):
        return None
    summed, batch = eqn.params["dimension_numbers"]
    for k in 0, 1:
        is_batch_first = list(batch[k]) == list(range(len(batch[k])))
        if is_batch_first and eqn.invars[1 - k].aval.ndim == len(summed[k]) + len(batch[k]):
            return k
    return None


def vector_axes(eqn: Any, side: int) -> list[int]:
    """For each axis of the vector, the matrix's that it meets."""
    summed, batch = eqn.params["dimension_numbers"]
    met = dict(
        zip((*summed[1 - side], *batch[1 - side]), (*summed[side], *batch[side]), strict=True)
    )
    return [met[axis] for axis in sorted(met)]


def as_sum(eqn: Any, *operands: Array) -> Array:
    side = matrix_side(eqn)
    assert side is not None
    dtype, axes = eqn.outvars[0].aval.dtype, vector_axes(eqn, side)
    wide = np.result_type(*(register(x.dtype) for x in operands), register(dtype))
    matrix, vector = (operands[k].astype(wide) for k in (side, 1 - side))
    vector = lax.transpose(vector, np.argsort(axes).tolist())
    terms = matrix * lax.expand_dims(vector, [a for a in range(matrix.ndim) if a not in axes])
    return lax.reduce_sum(terms, eqn.params["dimension_numbers"][0][side]).astype(dtype)

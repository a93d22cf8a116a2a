"""The layouts that cuBLAS and cuDNN take. For any other, XLA transposes beside the product."""

from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import Any

from jax import lax

from jaxops.ir.types import BF16, F16, DType
from jaxops.jaxpr.flat import Equation
from jaxops.translate.axes import order_of
from jaxops.translate.primitives import Kind, is_a

RESULT = 2  # Its place among a product's arrays, after the two operands.
_FACTOR_TYPES: dict[Any, DType] = {
    lax.DotAlgorithmPreset.BF16_BF16_F32: BF16,
    lax.DotAlgorithmPreset.F16_F16_F32: F16,
}


def is_convolution(equation: Equation) -> bool:
    return equation.eqn.primitive is lax.conv_general_dilated_p


def is_of_matrices(product: Equation) -> bool:
    """With a vector, XLA may multiply and reduce instead."""
    roles = ({_roles(product, k)[a] for a in product.inputs[k].long_axes} for k in (0, 1))
    return is_convolution(product) or all(each >= {"summed", "free"} for each in roles)


def factor_type(product: Equation) -> DType | None:
    """The narrow type to which it casts what it multiplies, forward and backward, if it does."""
    return _FACTOR_TYPES.get(product.params["precision"])


def suits(product: Equation, k: int, order: Iterable[int] | None = None) -> bool:
    """Whether the product can use that array as it lies in memory, with its axes in this order."""
    var = (*product.inputs, *product.outputs)[k]
    axes = [a for a in order or range(var.aval.ndim) if a in var.long_axes]
    if k != RESULT and (narrow := factor_type(product)) is not None and narrow != var.aval.dtype:
        return False
    if is_convolution(product):  # The channels must be last. Weights are too small to matter.
        channels = product.params["dimension_numbers"][k][1]
        return k == 1 or (axes == sorted(axes) and channels == var.aval.ndim - 1)
    runs = [(role, list(own)) for role, own in groupby(axes, _roles(product, k).__getitem__)]
    is_in_order = k != RESULT or all(own == sorted(own) for _, own in runs)
    return is_in_order and len(runs) == len(dict(runs)) and "batch" not in dict(runs[-1:])


def suitable_order(product: Equation, k: int) -> list[int] | None:
    """Of an operand's axes, if there is one that leaves the last axis in its place."""
    if is_convolution(product) or not is_of_matrices(product):
        return None
    roles = _roles(product, k)
    last = roles[product.inputs[k].long_axes[-1]]
    order = sorted(range(len(roles)), key=lambda a: (roles[a] != "batch", roles[a] == last))
    return order if last != "batch" and suits(product, k, order) else None


def fold(transpose: Equation, is_alone: bool, readers: Sequence[Equation]) -> bool:
    """Whether the products beside a transpose can do it, by how they write or read.

    Args:
        is_alone: Whether nothing else reads its operand.
        readers: Those of its result.
    """
    (before,), (after,), order = transpose.inputs, transpose.outputs, list(order_of(transpose))
    if is_alone and before.producer and is_a(before.producer, Kind.PRODUCT):
        return suits(before.producer, RESULT, order)
    back = sorted(order, key=order.__getitem__)
    return bool(readers) and all(
        is_a(x, Kind.PRODUCT) and after in x.inputs and suits(x, x.inputs.index(after), back)
        for x in readers
    )


def _roles(product: Equation, k: int) -> list[str]:
    """That of each axis of one of a `dot_general`'s arrays."""
    summed, batch = product.params["dimension_numbers"]
    if k == RESULT:
        rows, columns = (_roles(product, side).count("free") for side in (0, 1))
        return ["batch"] * len(batch[0]) + ["rows"] * rows + ["columns"] * columns
    axes = range(product.inputs[k].aval.ndim)
    return ["summed" if a in summed[k] else "batch" if a in batch[k] else "free" for a in axes]

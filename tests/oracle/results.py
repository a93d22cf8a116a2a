"""An operator's exact result, and the gradients that follow from it."""

import dataclasses

import numpy as np

from tests.oracle.numbers import WIDE, is_float, is_subnormal, round_to, ulp, widen, working_type


@dataclasses.dataclass(frozen=True)
class Partial:
    """The derivative of each element of a result with respect to one operand."""

    operand: np.ndarray  # As the operator saw it: converted, and laid along `axis`.
    derivative: np.ndarray
    live: np.ndarray = True  # Elsewhere the gradient is masked: exactly 0, whatever the cotangent.
    slack: np.ndarray = 0  # The absolute error allowed in `derivative`.


@dataclasses.dataclass(frozen=True)
class Result:
    """An exact value, the error that it is allowed, and for floats a `Partial` for each operand."""

    value: np.ndarray
    dtype: np.dtype
    partials: tuple = ()
    ulps: np.ndarray = 0
    signed_zeros: np.ndarray = True  # Where the sign of a zero is specified.


def sum_to_shape(terms, shape):
    """Undo broadcasting."""
    padded = (1,) * (terms.ndim - len(shape)) + shape
    return terms.sum(tuple(axis for axis, extent in enumerate(padded) if extent == 1))


@np.errstate(all="ignore")
def gradient_range(result, index, cotangent, like, keeps_subnormals=True):
    """The least and greatest right gradient for operand `index`, whose shape and type `like` has.

    Both are NaN where the gradient must be, and they are -inf and inf where it is unspecified.
    """
    partial, working = result.partials[index], working_type(result.dtype)
    cotangent = widen(cotangent)

    def total(terms):
        return sum_to_shape(np.where(partial.live, terms, 0), partial.operand.shape).reshape(
            like.shape
        )

    # The derivative is a number of the working type before it meets the cotangent.
    held = round_to(partial.derivative, working)
    terms = cotangent * np.where(np.isinf(held) | (held == 0), held, partial.derivative)
    exact, size = total(terms), total(np.abs(terms))
    count = terms.size // max(like.size, 1)

    # Quarters that stay below the working type's last exact one add up exactly, in any order.
    epsilon = WIDE(np.finfo(working).eps)
    rounds = (total(terms * 4 != np.rint(terms * 4)) > 0) | (size * epsilon > 0.5)
    # Rounding errors of a long sum behave as a random walk; the worst case would excuse anything.
    slack = np.where(rounds & (count > 1), np.sqrt(count) * epsilon * size, 0)
    product = np.where(np.asarray(partial.slack) > 0, ulp(terms, working) / 2, 0)
    slack = slack + total(np.abs(cotangent) * partial.slack + product)
    slack = np.where(np.isfinite(exact), slack, 0)
    low, high = (round_to(round_to(exact + side * slack, working), like.dtype) for side in (-1, 1))

    # Where partial sums can overflow, the outcome depends on their order.
    finite_size = total(np.where(np.isfinite(terms), np.abs(terms), 0))
    free = (count > 1) & (finite_size > np.finfo(working).max)
    # A derivative within its error of 0 may be 0, which an infinite cotangent turns into NaN.
    may_vanish = (partial.derivative != 0) & (np.abs(partial.derivative) <= partial.slack)
    free = free | (total(np.isinf(cotangent) & may_vanish) > 0)
    if not keeps_subnormals:
        involved = _subnormal_operands(result) | is_subnormal(cotangent, result.dtype)
        involved |= is_subnormal(partial.derivative, working) | is_subnormal(terms, working)
        involved = sum_to_shape(involved, partial.operand.shape).reshape(like.shape) > 0
        free = free | involved | is_subnormal(exact, like.dtype)
    return np.where(free, -np.inf, low), np.where(free, np.inf, high)


def unspecified_without_subnormals(result):
    """Which elements of the value involve a subnormal, and so are anything where those flush."""
    if not is_float(result.dtype):
        return np.zeros(result.value.shape, bool)
    return _subnormal_operands(result) | is_subnormal(result.value, result.dtype)


def _subnormal_operands(result):
    involved = np.zeros(result.value.shape, bool)
    for partial in filter(None, result.partials):
        involved |= is_subnormal(partial.operand, result.dtype)
    return involved

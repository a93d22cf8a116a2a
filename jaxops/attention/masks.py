"""Finds the mask in a score's graph: the conditions under which a score cannot count.

A tile in which every score is *dead* is skipped, and one in which none is needs no mask.
"""

import functools
from collections.abc import Callable, Sequence
from math import inf
from typing import NamedTuple

from jaxops.attention.folding import Folder, is_conversion, without_factor
from jaxops.ir import scalar
from jaxops.ir.graph import Value
from jaxops.ir.types import BOOL, FLOATS

# The highest fill that counts as a mask. -10000 is the highest in common use.
DEAD = -(2.0**13)
# No product of a query and a key is taken to be above this, nor a bias.
UNREACHED = 2.0**90
# A fill such as -1e9, if it is added, kills a score only if the product is below this.
CHECKED = 2.0**24

Bounds = Callable[[Value], float]  # Of a value about which the graph says nothing.


class Mask(NamedTuple):
    """
    Attributes:
        truths: The value of each of its conditions for a score that is not masked.
        ceiling: No dead score is higher.
        needs_check: Whether all that holds only if every product is `CHECKED`.
    """

    is_dead: Value
    truths: dict[int, bool]
    ceiling: float
    needs_check: bool = False


def of_scores(score: Value, product: Value) -> Mask | None:
    def within(bounds: Bounds) -> Mask | None:
        return _of_conditions(score, product, lambda x: ceiling(x, bounds))

    if mask := within(lambda _: UNREACHED):
        return mask
    mask = within(lambda x: CHECKED if x.number == product.number else inf)
    return mask and mask._replace(needs_check=True)


def of_weights(weight: Value, product: Value, gradients: Sequence[Value]) -> Mask | None:
    """Without a softmax, a score is dead if its weight is 0, and so are its gradients, which a
    custom rule need not make them."""
    mask = _of_conditions(weight, product, lambda x: -inf if _is_zero(x) else inf)
    folder = weight.builder
    assert isinstance(folder, Folder)
    masked = ({n: not truth} for n, truth in (mask.truths if mask else {}).items())
    return (
        mask
        if all(_is_zero(x) for each in masked for x in folder.assuming(gradients, each))
        else None
    )


def _of_conditions(score: Value, product: Value, ceiling_of: Bounds) -> Mask | None:
    """The last conditions come first, since earlier ones may only be parts of those."""
    folder = score.builder
    assert isinstance(folder, Folder)
    fixed = folder.so_far.ancestors([score.number]) - folder.so_far.descendants([product.number])
    truths: dict[int, bool] = {}
    most, left = -inf, score
    for n in sorted(fixed, reverse=True):
        is_condition = folder.nodes[n].dtype == BOOL and folder.nodes[n].constant is None
        if not is_condition or n not in folder.so_far.ancestors([left.number]):
            continue
        for truth in True, False:
            if (highest := ceiling_of(*folder.assuming([score], {n: not truth}))) <= DEAD:
                truths[n], most = truth, max(most, highest)
                (left,) = folder.assuming([score], truths)
                break
    fails = [scalar.EQUAL(x := folder.value(n), x.constant(not t)) for n, t in truths.items()]
    return Mask(functools.reduce(scalar.OR, fails), truths, most) if truths else None


def of_bias(score: Value, product: Value) -> Mask | None:
    """An array that is added last may hold -inf, or the lowest number of its type."""
    assert isinstance(score.builder, Folder)
    moving = score.builder.so_far.descendants([product.number])
    for x in score.args if score.node.op is scalar.ADD else ():
        if x.number not in moving and ceiling(x, lambda _: inf) == inf:
            return Mask(scalar.LESS(x, x.constant(-4 * UNREACHED), dtype=BOOL), {}, -UNREACHED)
    return None


def ceiling(x: Value, bounds: Bounds) -> float:
    """A number that it cannot exceed."""

    @functools.cache
    def of(x: Value) -> float:
        op, (rest, factor) = x.node.op, without_factor(x)
        if x.node.constant is not None:
            return float(x.node.constant)
        if op is scalar.WHERE:
            return max(map(of, x.args[1:]))
        if op is scalar.ADD:
            return sum(map(of, x.args))
        if op is scalar.SUB:
            subtracted = x.args[1].node.constant
            return of(x.args[0]) + (bounds(x) if subtracted is None else -float(subtracted))
        if is_conversion(op, x.dtype) and x.args[0].dtype in FLOATS:
            return (highest := of(x.args[0])) * (1 + 2**-7 if highest > 0 else 1 - 2**-7)
        return factor * of(rest) if factor != 1 else bounds(x)

    # Each float32 operation on the way may have rounded upwards.
    return of(x) * (1 - 2**-16) if x.node.constant is None else of(x)


def _is_zero(x: Value) -> bool:
    """A product with 0 counts, whatever the other factor."""
    op = x.node.op
    if op is scalar.MUL:
        return any(map(_is_zero, x.args))
    if op in (scalar.ADD, scalar.SUB, scalar.NEG, scalar.WHERE) or is_conversion(op, x.dtype):
        return all(map(_is_zero, x.args[op is scalar.WHERE :]))
    if getattr(op, "name", "") in ("div", "square"):
        return _is_zero(x.args[0])
    if getattr(op, "name", "") in ("exp", "logistic"):
        return ceiling(x.args[0], lambda _: UNREACHED) <= DEAD
    return x.node.constant == 0

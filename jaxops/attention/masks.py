"""Finds the mask in a score's graph: the conditions under which a score cannot count.

A tile in which every score is *dead* is skipped, and one in which none is needs no mask.
"""

import functools
from math import inf
from typing import NamedTuple

from jaxops.attention.folding import Folder, is_conversion, without_factor
from jaxops.ir import scalar
from jaxops.ir.graph import Graph, Value
from jaxops.ir.types import BOOL, FLOATS

# The highest fill that counts as a mask. -10000 is the highest in common use.
DEAD = -(2.0**13)
# No product of a query and a key is taken to be above this, nor a bias. So a fill that is added,
# and does not replace the score, makes it dead only if it is far lower than -1e9.
HIGHEST = 2.0**90


class Mask(NamedTuple):
    """
    Attributes:
        truths: The value of each of its conditions for a score that is not masked.
        ceiling: No dead score is higher.
    """

    is_dead: Value
    truths: dict[int, bool]
    ceiling: float


def of_conditions(score: Value, product: Value, has_softmax: bool) -> Mask | None:
    """Without a softmax the score is a weight, and dead if it is 0."""
    folder = score.builder
    assert isinstance(folder, Folder)
    graph = Graph((), tuple(folder.nodes), ())
    moving = graph.descendants([product.number])
    truths: dict[int, bool] = {}
    ceiling = -inf
    for n in sorted(graph.ancestors([score.number]) - moving, reverse=True):
        (left,) = folder.assuming([score], truths)
        is_read = n in Graph((), tuple(folder.nodes), ()).ancestors([left.number])
        if graph.nodes[n].dtype != BOOL or graph.nodes[n].constant is not None or not is_read:
            continue
        for truth in True, False:
            (masked,) = folder.assuming([score], {n: not truth})
            if _ceiling(masked) <= DEAD if has_softmax else _is_zero(masked):
                truths[n], ceiling = truth, max(ceiling, _ceiling(masked))
                break
    if not truths:
        return None
    fails = (scalar.EQUAL(x := folder.value(n), x.constant(not t)) for n, t in truths.items())
    return Mask(functools.reduce(scalar.OR, fails), truths, ceiling if has_softmax else -inf)


def of_bias(score: Value, product: Value) -> Mask | None:
    """An array that is added last may hold -inf, or the lowest number of its type."""
    if score.node.op is not scalar.ADD:
        return None
    moving = Graph((), tuple(score.builder.nodes), ()).descendants([product.number])
    biases = [x for x in score.args if x.number not in moving and _ceiling(x) > HIGHEST / 2]
    if not biases:
        return None
    return Mask(scalar.LESS(biases[0], biases[0].constant(-4 * HIGHEST), dtype=BOOL), {}, -HIGHEST)


def _ceiling(x: Value) -> float:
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
            return of(x.args[0]) + (HIGHEST if subtracted is None else -float(subtracted))
        if is_conversion(op, x.dtype) and x.args[0].dtype in FLOATS:
            return (highest := of(x.args[0])) * (1 + 2**-7 if highest > 0 else 1 - 2**-7)
        return factor * of(rest) if factor != 1 else HIGHEST

    # Each float32 operation on the way may have rounded upwards.
    return of(x) * (1 - 2**-16) if x.node.constant is None else of(x)


def _is_zero(x: Value) -> bool:
    op = x.node.op
    if op is scalar.MUL:
        return any(map(_is_zero, x.args))
    if is_conversion(op, x.dtype):
        return _is_zero(x.args[0])
    if getattr(op, "name", "") in ("exp", "logistic"):
        return _ceiling(x.args[0]) <= DEAD
    return x.node.constant == 0

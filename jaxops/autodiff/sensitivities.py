"""Gradients without an adjoint: each element carries its sensitivities to every operand along.

That stores nothing for each step, and needs no count of them, so it serves a `while_loop` too.
"""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from jax import Array, lax
from jax.core import ShapedArray
from jax.interpreters import ad

from jaxops.ir.loop import Role, Yield, spans
from jaxops.ir.types import F64, register
from jaxops.jaxpr import flat
from jaxops.jaxpr.flat import Var
from jaxops.translate import limits
from jaxops.translate.loop import LoopFusion
from jaxops.translate.region import bind_forwards
from jaxops.translate.step import Step, Wanted, avals, cast, sizes, traced


def are_best(step: Step) -> bool:
    """Whether they are the way to transpose this step of tangents. They need a wider type than
    their cotangents, and float64 has none."""
    count = len(step.linear) * len(step.linear.intersection(step.nexts))
    is_wide = any(var.aval.dtype == F64 for var in step.linear - step.sensitivities)
    are_many = count > limits.SENSITIVITIES or max(sizes(step.linear)) > 1
    return bool(step.goes_on) or not (are_many or is_wide or step.in_role(Role.SCANNED))


def _pushed(
    step: Step, primals: dict[Var, Any], tangents: dict[Var, Array], targets: Sequence[Var]
) -> list[Any]:
    """The step's other tangents are zero, and cost nothing."""
    values, zeros = primals | tangents, set(step.linear - tangents.keys())

    def value_of(var: Var) -> Any:
        return ad.zeros_like_aval(var.aval) if var in zeros else values.get(var, var.value)

    moving = set(tangents)
    for each in flat.needed(targets, values):
        if moving.isdisjoint(each.inputs) and not zeros.isdisjoint(each.inputs):
            zeros.update(each.outputs)
            continue
        if not moving.isdisjoint(each.inputs):
            moving.update(each.outputs)
        outputs = bind_forwards(each.eqn, list(map(value_of, each.inputs)))
        values.update(zip(each.outputs, outputs, strict=True))
    return list(map(value_of, targets))


def gradients(
    fusion: LoopFusion, values: dict[Var, Any], unknown: Sequence[Var], cotangents: Sequence[Array]
) -> Sequence[Array]:
    """Each element's term of them.

    Each element of an operand gets two more carries: what the stacked values have given its
    gradient so far, and all that it would be if this step were the last.
    """
    step, (of_lasts, of_stacks) = fusion.step, fusion.step.sorted_out(cotangents)
    known = [var for var in step.roles if var not in step.linear]
    carries = [var for var in known if var in step.nexts]
    # The sensitivity to each such element of its own operand, and of the carries that it moves.
    movers = {var: step.inputs_of([var]) for var in step.nexts if var in step.linear}
    directions = [(var, k) for var in unknown for k in range(var.elements)]
    sensitivities = [
        (by, of)
        for by in directions
        for of in dict.fromkeys([by[0], *(var for var in movers if by[0] in movers[var])])
    ]
    if (count := sum(of.elements for _, of in sensitivities)) > limits.MOST_SENSITIVITIES:
        raise ValueError(
            f"jaxops.fuse: the gradient of this while_loop would carry {count} sensitivities. "
            "Use a scan with a fixed number of steps, or jax.jvp."
        )

    def forward(xs: Any, now: Any, lasts: Any, stacks: Any, sums: Any, _: Any) -> tuple[Any, Any]:
        given, last = dict(zip(known, xs, strict=True)), dict(zip(of_lasts, lasts, strict=True))
        moved, summed, ended = [], [], []
        for direction, total in zip(directions, sums, strict=True):
            pairs = zip(sensitivities, now, strict=True)
            tangents = {of: _narrowed(x, of) for (by, of), x in pairs if by is direction}
            own = [of for of in tangents if of in step.nexts]
            pushed = _pushed(
                step, given, tangents, [*map(step.nexts.__getitem__, own), *step.stacked]
            )
            moved += [cast(x, F64) for x in pushed[: len(own)]]
            summed.append(_plus_products(total, zip(stacks, pushed[len(own) :], strict=True)))
            ending = ((last[of], x) for of, x in zip(own, pushed, strict=False) if of in last)
            ended.append(
                cast(_plus_products(summed[-1], ending), register(direction[0].aval.dtype))
            )
        nexts = flat.compute([step.nexts[var] for var in carries], given)
        goes_on = step.goes_on and flat.compute([step.goes_on], given)[0]
        return [*nexts, *moved, *summed, *ended], goes_on

    linear = (
        [ShapedArray(of.aval.shape, F64) for _, of in sensitivities],
        avals(of_lasts),
        avals(step.stacked),
        [ShapedArray((), F64)] * len(directions),
        [ShapedArray((), register(var.aval.dtype)) for var, _ in directions],
    )
    (own, now, lasts, stacks, sums, ends), (nexts, goes_on) = traced(forward, avals(known), *linear)
    new, sensitivity = (
        dict(zip(known, own, strict=True)),
        dict(zip(sensitivities, now, strict=True)),
    )
    moving = [sensitivity[by, of] for by, of in sensitivities if of in step.nexts]
    forwards = Step(
        {new[var]: step.roles[var] for var in known}
        | {sensitivity[by, of]: step.roles[of] for by, of in sensitivities}
        | dict.fromkeys(lasts, Role.FIXED)
        | dict.fromkeys(stacks, Role.SCANNED)
        | dict.fromkeys([*sums, *ends], Role.CARRIED),
        dict(zip([*(new[var] for var in carries), *moving, *sums, *ends], nexts, strict=True)),
        [Wanted(Yield.LAST, var) for var in ends],
        goes_on,
        margins=step.margins_of_stacks(stacks),
        sensitivities=frozenset(
            [*now, *lasts, *stacks, *sums, *(new[x] for x in known if x in step.sensitivities)]
        ),
    )

    operands = {new[var]: values[var] for var in known}
    for ((by, k), of), var in sensitivity.items():
        operands[var] = fusion.filled(var, np.arange(of.elements) == k if by is of else 0)
    operands |= zip([*lasts, *stacks], [*of_lasts.values(), *of_stacks], strict=True)
    operands |= {var: fusion.filled(var) for var in (*sums, *ends)}
    for (var, k), end in zip(directions, ends, strict=True):
        if step.goes_on and var in of_lasts:  # It may take no step.
            operands[end] = cast(lax.index_in_dim(of_lasts[var], k, -1), end.aval.dtype)
    terms, last = replace(fusion, step=forwards)(operands), len(fusion.space.shape) - 1
    return [lax.concatenate([terms[k] for k in each], last) for each in spans(sizes(unknown))]


def _narrowed(sensitivity: Array, of: Var) -> Array:
    """To the type that the step's equations take. `widening` undoes it in the graph."""
    return cast(cast(sensitivity, register(of.aval.dtype)), of.aval.dtype)


def _plus_products(total: Array, pairs: Iterable[tuple[Array, Array]]) -> Array:
    terms = (lax.mul(cast(g, F64), cast(sensitivity, F64)) for g, sensitivity in pairs)
    return functools.reduce(lax.add, (lax.reduce_sum(x, range(x.ndim)) for x in terms), total)

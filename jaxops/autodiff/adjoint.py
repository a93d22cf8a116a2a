"""Gradients from a loop that goes the other way, with the carries resumed where they were saved."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
from jax import Array, lax
from jax.interpreters import ad

from jaxops.ir.domain import Axes
from jaxops.ir.loop import NO_MARGINS, Role, Yield
from jaxops.jaxpr import flat
from jaxops.jaxpr.flat import Var
from jaxops.translate.loop import LoopFusion
from jaxops.translate.step import Step, Wanted, avals, cast, traced, widened


def gradients(
    fusion: LoopFusion, values: dict[Var, Any], unknown: Sequence[Var], cotangents: Sequence[Array]
) -> Sequence[Array]:
    """Those of fixed operands add up in new carries. A scalar's comes as each thread's term."""
    step = fusion.step
    known = [var for var in step.roles if var not in step.linear]
    linear = [var for var in step.roles if var in step.linear]
    carries, resumed = step.in_role(Role.CARRIED), step.in_role(Role.RESUMED)
    fixed = [var for var in unknown if step.roles[var] is Role.FIXED]

    def backward(xs: Any, of_carries: Any, of_stacks: Any, sums: Any) -> tuple[Any, Any]:
        given = dict(zip(known, xs, strict=True))

        def pushing(*tangents: Array) -> list[Array]:
            results = [*(step.nexts[var] for var in carries), *step.stacked]
            return flat.compute(results, given | dict(zip(linear, tangents, strict=True)))

        pull = jax.linear_transpose(pushing, *(ad.zeros_like_aval(var.aval) for var in linear))
        pulled = dict(zip(linear, pull([*of_carries, *of_stacks]), strict=True))
        nexts = flat.compute([step.nexts[var] for var in resumed], dict(given))
        nexts += [pulled[var] for var in carries]
        pairs = zip(sums, fixed, strict=True)
        nexts += [lax.add(x, cast(pulled[var], x.dtype)) for x, var in pairs]
        return nexts, [pulled[var] for var in unknown]

    (own, seeds, stacks, sums), (nexts, pulled) = traced(
        backward, avals(known), avals(carries), avals(step.stacked), widened(fixed)
    )
    new = dict(zip([*known, *carries, *fixed], [*own, *seeds, *sums], strict=True))
    back = Step(
        {new[var]: step.roles[var] for var in known}
        | dict.fromkeys([*seeds, *sums], Role.CARRIED)
        | dict.fromkeys(stacks, Role.SCANNED),
        dict(zip((new[var] for var in (*resumed, *carries, *fixed)), nexts, strict=True)),
        [
            Wanted(Yield.LAST, new[var], _shared_along(fusion, values[var]) * (var.elements > 1))
            if var in new
            else Wanted(
                Yield.STACKED,
                each,
                _shared_along(fusion, values[var]),
                step.margins.get(var, NO_MARGINS),
            )
            for var, each in zip(unknown, pulled, strict=True)
        ],
        linear=frozenset([*seeds, *stacks, *sums]),
        margins=step.margins_as(new) | step.margins_of_stacks(stacks),
    )

    of_lasts, of_stacks = step.sorted_out(cotangents)
    operands = {new[var]: values[var] for var in known}
    operands |= {var: fusion.filled(var) for var in (*seeds, *sums)}
    operands |= {new[var]: g for var, g in of_lasts.items()}
    operands |= zip(stacks, of_stacks, strict=True)
    time = fusion.time._replace(reverse=not fusion.time.reverse)
    return replace(fusion, step=back, time=time)(operands)


def _shared_along(fusion: LoopFusion, operand: Any) -> Axes:
    broadcast = fusion.space.broadcast_axes(operand.aval.shape[:-1])
    return tuple(axis for axis in broadcast if axis != fusion.time.axis)

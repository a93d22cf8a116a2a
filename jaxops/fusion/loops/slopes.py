"""Gradients without walking back: each element carries its slopes by every operand along.

That stores nothing for each step, and needs no count of them, so it serves a `while_loop` too.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.interpreters import ad

from jaxops.cuda.dtypes import register
from jaxops.cuda.loop import Kind, Role
from jaxops.fusion import flat
from jaxops.fusion.flat import Var
from jaxops.fusion.loops.loop_pass import LoopPass
from jaxops.fusion.loops.step import Step, Wanted, avals, bind_forwards, totals, traced

MOST_SLOPES = 48  # Beyond this many a thread's registers run out, and a scan saves its carries.


def suit(step: Step) -> bool:
    """Whether they are the way to transpose this step of tangents."""
    if step.goes_on:
        return True
    count = len(step.linear) * len(step.linear.intersection(step.nexts))
    if step.in_role(Role.SCANNED) or count > MOST_SLOPES:
        return False
    try:
        step.graph((), for_xla=True)
    except NotImplementedError:  # A backward rule that is not linear, as one that clips, has none.
        return False
    return True


def _moved_by(step: Step, seed: Var) -> list[Var]:
    """The carries that follow from an input."""
    carries = (var for var in step.nexts if var in step.linear)
    return [
        x for x in carries if seed in replace(step, wanted=[Wanted(Kind.LAST, x)]).pruned().roles
    ]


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
    call: LoopPass, values: dict[Var, Any], unknown: Sequence[Var], cotangents: Sequence[Array]
) -> Sequence[Array | None]:
    """Each element's term of them. What stacked values give adds up in new carries."""
    step, (of_lasts, of_stacks) = call.step, call.step.sorted_out(cotangents)
    known = [var for var in step.roles if var not in step.linear]
    carries = [var for var in known if var in step.nexts]
    # The slope by each operand of itself, and of the carries that it moves.
    slopes = [(by, of) for by in unknown for of in dict.fromkeys([by, *_moved_by(step, by)])]
    summed = unknown if of_stacks else []

    def forward(xs: Any, now: Any, gs: Any, sums: Any) -> tuple[Any, Any]:
        given, sums = dict(zip(known, xs, strict=True)), dict(zip(summed, sums, strict=True))
        nexts = flat.compute([step.nexts[var] for var in carries], given)
        for var in unknown:
            tangents = {of: x for (by, of), x in zip(slopes, now, strict=True) if by is var}
            targets = [step.nexts[of] for of in tangents if of in step.nexts]
            pushed = _pushed(step, given, tangents, [*targets, *step.stacked])
            nexts += pushed[: len(targets)]
            for g, slope in zip(gs, pushed[len(targets) :], strict=True):
                sums[var] += slope.astype(sums[var].dtype) * g.astype(sums[var].dtype)
        goes_on = step.goes_on and flat.compute([step.goes_on], given)[0]
        return [*nexts, *sums.values()], goes_on

    (own, now, stacks, sums), (nexts, goes_on) = traced(
        forward, avals(known), avals(of for _, of in slopes), avals(step.stacked), totals(summed)
    )
    new, slope = dict(zip(known, own, strict=True)), dict(zip(slopes, now, strict=True))
    moving = [slope[by, of] for by, of in slopes if of in step.nexts]
    ending = [(by, of) for by, of in slopes if of in of_lasts]
    sloping = Step(
        {new[var]: step.roles[var] for var in known}
        | {slope[by, of]: step.roles[of] for by, of in slopes}
        | dict.fromkeys(stacks, Role.SCANNED)
        | dict.fromkeys(sums, Role.CARRIED),
        dict(zip([*(new[var] for var in carries), *moving, *sums], nexts, strict=True)),
        [Wanted(Kind.LAST, var) for var in (*sums, *(slope[each] for each in ending))],
        goes_on,
        frozenset([*now, *sums]),
        spares_zeros=True,
    )

    operands = {new[var]: values[var] for var in known}
    operands |= {slope[by, of]: call.filled(of, by is of) for by, of in slopes}
    operands |= {var: call.filled(var) for var in sums}
    operands |= zip(stacks, of_stacks, strict=True)
    outputs = replace(call, step=sloping)(operands)
    found = dict(zip(summed, outputs, strict=False))
    for (by, of), last in zip(ending, outputs[len(summed) :], strict=True):
        wide = register(by.aval.dtype)
        term = _unless_zero(last, last.astype(wide) * of_lasts[of].astype(wide))
        found[by] = found[by] + term if by in found else term
    return list(map(found.get, unknown))


@jax.custom_jvp
def _unless_zero(slope: Array, product: Array) -> Array:
    """A slope that a `where` has made 0 hides an infinite cotangent, as it does walking back."""
    return jnp.where(slope == 0, 0, product)


_unless_zero.defjvps(None, lambda t, *_: t)

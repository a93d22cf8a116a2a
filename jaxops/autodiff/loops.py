"""A loop's primitives, and their derivatives: loops again, whose steps are JAX's of its own."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.interpreters import ad

from jaxops.autodiff import adjoint, sensitivities
from jaxops.autodiff.jvp import linearised, moving_among, replacing, zero_tangent
from jaxops.cuda.loop.plan import SHORTEST_CHUNK, batch_for, chunk_in_shared_memory
from jaxops.ir.loop import Role, Yield
from jaxops.ir.types import DIFFERENTIABLE, register
from jaxops.jaxpr import flat
from jaxops.jaxpr.flat import Var
from jaxops.lowering import primitive
from jaxops.lowering.fusion import Direction
from jaxops.translate import limits
from jaxops.translate.loop import LoopFusion
from jaxops.translate.step import Step, Wanted, avals, cast, sizes

LOOP = primitive.family("loop")


def _jvp(primals: Any, tangents: Any, *, fusion: LoopFusion) -> tuple[Any, Any]:
    """Two fusions: this one, which may save its carries, and one for the tangents."""
    moving = moving_among(primals, tangents)
    if fusion.time.chunk:
        return _jvp_without_chunks(primals, tangents, moving, fusion)
    step, inputs, moved = _with_tangents(fusion.step, moving)
    if not moved:
        outputs = fusion.primitive.bind(*primals, fusion=fusion)
        return outputs, list(map(zero_tangent, outputs))

    values = dict(zip(step.roles, primals, strict=False))
    for i, var in inputs.items():
        values[var] = tangents[i] if i in moving else fusion.filled(var)
    fusion = replace(fusion, primal=fusion.primal or fusion)
    forward = replace(step, wanted=step.wanted[: -len(moved)], linear=_renamed(fusion.step, step))
    pushing = replace(step, wanted=step.wanted[-len(moved) :]).pruned()
    primal_carries = [var for var in pushing.nexts if var not in pushing.linear]
    saved = [] if sensitivities.are_best(pushing) else primal_carries
    chunk = _chunk(fusion.step, saved)
    time = fusion.time._replace(chunk=chunk, resumed_reverse=fusion.time.reverse)

    saving = replace(forward, wanted=[*forward.wanted, *(Wanted(Yield.SAVED, x) for x in saved)])
    outputs = replace(fusion, step=saving, time=time)(values)
    outputs, resumed = outputs[: len(forward.wanted)], outputs[len(forward.wanted) :]
    pushing = replace(pushing, roles=pushing.roles | dict.fromkeys(saved, Role.RESUMED))
    tangent = replace(
        fusion, step=pushing, time=time, direction=fusion.direction or Direction.TANGENT
    )
    pushed = tangent(values | dict(zip(saved, resumed, strict=True)))
    return outputs, replacing(list(map(zero_tangent, outputs)), moved, pushed)


def _renamed(before: Step, after: Step) -> frozenset[Var]:
    """The linear inputs of a step, in one whose first inputs are the same."""
    pairs = zip(before.roles, after.roles, strict=False)
    return frozenset(new for old, new in pairs if old in before.linear)


def _chunk(step: Step, saved: Sequence[Var]) -> int:
    """One that the backward pass has the registers for, or else the shared memory."""
    streams = sum(sizes([*step.in_role(Role.SCANNED), *step.stacked]))
    cost = (1 + limits.BACKWARD_COST) * step.cost
    chunk = batch_for(cost, 2 * streams + sum(sizes(step.nexts)))
    if chunk >= SHORTEST_CHUNK:
        return chunk
    return chunk_in_shared_memory((var.elements, var.aval.dtype) for var in saved)


def _with_tangents(step: Step, moving: Sequence[int]) -> tuple[Step, dict[int, Var], list[int]]:
    """The step with tangents after its inputs and after what it wants; each new input, by the
    number of the old one; and the numbers of the outputs that have a tangent."""
    inputs, yields = list(step.roles), step.yields
    carries = list(map(inputs.index, step.nexts))

    def function(*xs: Array) -> list[Array]:
        return flat.compute(yields, dict(zip(inputs, xs, strict=True)))

    if not moving:
        return step, {}, []
    both, moved = linearised(function, avals(inputs), moving)
    if more := {carries[j] for j in moved if j < len(carries)} - set(moving):
        return _with_tangents(step, sorted({*moving, *more}))

    new = dict(zip(moving, both.inputs[len(inputs) :], strict=True))
    pushed = dict(zip(moved, both.outputs[len(yields) :], strict=True))
    nexts = {both.inputs[i]: both.outputs[j] for j, i in enumerate(carries)}
    for j, i in enumerate(carries):
        if i in new:
            aval = new[i].aval
            nexts[new[i]] = pushed.get(j) or Var(aval, value=np.zeros(aval.shape, aval.dtype))
    wanted, tangents = [], {}
    for k, each in enumerate(step.wanted):
        kind, var, *_ = each
        number = (yields if kind is Yield.STACKED else inputs).index(var)
        value, tangent = (both.outputs, pushed) if kind is Yield.STACKED else (both.inputs, new)
        wanted.append(each._replace(value=value[number]))
        if number in tangent:
            tangents[k] = each._replace(value=tangent[number])
    forwards = [i for i, var in enumerate(inputs) if var in step.sensitivities]
    roles = [*step.roles.values(), *(step.roles[inputs[i]] for i in new)]
    joint = Step(
        dict(zip(both.inputs, roles, strict=True)),
        nexts,
        [*wanted, *tangents.values()],
        step.goes_on and both.outputs[len(yields) - 1],
        frozenset(new.values()),
        frozenset([*(both.inputs[i] for i in forwards), *(new[i] for i in forwards if i in new)]),
        step.margins_as(dict(zip(inputs, both.inputs, strict=False)))
        | step.margins_as({inputs[i]: var for i, var in new.items()}),
    )
    return joint, new, list(tangents)


def _jvp_without_chunks(
    primals: Any, tangents: Any, moving: Sequence[int], fusion: LoopFusion
) -> tuple[Any, Any]:
    def of_moving(*xs: Array) -> list[Array]:
        return fusion.without_chunks(*replacing(primals, moving, xs))

    at, along = [primals[i] for i in moving], [tangents[i] for i in moving]
    outputs, pushed = jax.jvp(of_moving, at, along)
    pairs = zip(outputs, pushed, strict=True)
    return outputs, [t if y.dtype in DIFFERENTIABLE else zero_tangent(y) for y, t in pairs]


def _transpose(cotangents: Any, *operands: Any, fusion: LoopFusion) -> list[Any]:
    given = [j for j, g in enumerate(cotangents) if not isinstance(g, ad.Zero)]
    if not given:
        return [None] * len(operands)
    values = dict(zip(fusion.step.roles, operands, strict=True))
    step = replace(fusion.step, wanted=[fusion.step.wanted[j] for j in given]).pruned()
    fusion, cotangents = replace(fusion, step=step), [cotangents[j] for j in given]
    unknown = {var: values[var].aval for var in step.roles if ad.is_undefined_primal(values[var])}

    if not unknown:
        return [None] * len(operands)
    if not step.linear.issuperset(unknown):  # It is linear only in effect.
        zeros = map(ad.zeros_like_aval, unknown.values())
        _, pullback = jax.vjp(
            lambda *xs: fusion(values | dict(zip(unknown, xs, strict=True))), *zeros
        )
        gradients = pullback(cotangents)
    else:
        fusion = replace(fusion, direction=fusion.direction.transposed)
        is_walked = step.linear.issuperset(step.in_role(Role.CARRIED)) and not step.goes_on
        method = adjoint if is_walked else sensitivities
        terms = method.gradients(fusion, values, list(unknown), cotangents)
        gradients = list(map(_summed, terms, unknown.values()))
    found = dict(zip(unknown, gradients, strict=True))
    return [found.get(var) for var in values]


def _summed(terms: Array, like: Any) -> Array:
    axes = tuple(d for d, n in enumerate(terms.shape) if n != like.shape[d])
    total = lax.expand_dims(lax.reduce_sum(cast(terms, register(like.dtype)), axes), axes)
    typed = {"new_dtype": like.dtype, "weak_type": like.weak_type, "sharding": None}
    return lax.convert_element_type_p.bind(total, **typed)


for _primitive in LOOP:
    ad.primitive_jvps[_primitive] = _jvp
    ad.primitive_transposes[_primitive] = _transpose

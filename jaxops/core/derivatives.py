"""Differentiation. A `custom_vjp` defines each derivative, and forward mode is derived from it.

The forward primitive's JVP rule transposes that pullback, which gives a tangent pass. Reverse mode
then transposes the tangent pass, and so lands on the backward kernel again.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero
from jax.interpreters import ad

from jaxops.core import xla
from jaxops.core.function import Type
from jaxops.core.passes import Direction, Pass, Wanted
from jaxops.core.space import mesh_of
from jaxops.cuda.dtypes import FLOATS, U8


def _transposed(step: Pass, residuals: Sequence[Array], linear: Sequence[Any], of: Any) -> Any:
    """Runs the pass that takes a linear operand for each of `step`'s outputs.

    `of` maps the number of each output wanted from it to that output's abstract value.
    """
    pairs = zip(step.wanted, linear, strict=True)
    given = {w.number: x for w, x in pairs if not isinstance(x, ad.Zero | SymbolicZero)}
    wanted = [Wanted(i, Type.of(x), step.space.broadcast_axes(x.shape)) for i, x in of.items()]
    direction = Direction.TANGENT if step.direction is Direction.BACKWARD else Direction.BACKWARD
    transposed = replace(step, direction=direction, given=tuple(given), wanted=tuple(wanted))
    return dict(zip(of, transposed.bind([*residuals, *given.values()]), strict=True))


def _stays_put(avals: Sequence[Any]) -> bool:
    """Whether a mask is sure not to move between devices, and so may be narrower than a byte.

    XLA's CPU collectives overrun the buffers of packed types.
    """
    mesh = mesh_of(avals)
    return mesh.size <= 1 or mesh.are_all_axes_explicit or mesh.are_all_axes_manual


def _with_custom_vjp(step: Pass, avals: Sequence[Any], moving: Sequence[int]) -> Callable[..., Any]:
    function = step.function

    @jax.custom_vjp
    def apply(*inputs: Array) -> list[Array]:
        return step.bind(inputs)

    def forward(*primals: CustomVJPPrimal) -> tuple[list[Array], list[Array]]:
        inputs = [primal.value for primal in primals]
        if function.mask is None:
            return step.bind(inputs), [inputs[i] for i in function.saved]
        mask = Wanted(len(function.results), Type(function.mask if _stays_put(avals) else U8))
        if step.wanted[-1].number == mask.number:  # A higher derivative, of this rule's own pass.
            outputs = step.bind(inputs)
            return outputs, outputs[-1:]
        *outputs, saved = replace(step, wanted=(*step.wanted, mask)).bind(inputs)
        return outputs, [saved]

    def backward(residuals: list[Array], cotangents: list[Any]) -> tuple[Array | None, ...]:
        gradients = _transposed(step, residuals, cotangents, {i: avals[i] for i in moving})
        return tuple(gradients.get(i) for i in range(len(avals)))

    apply.defvjp(forward, backward, symbolic_zeros=True)
    return apply


def _moving(primals: Sequence[Array], tangents: Sequence[Any]) -> list[int]:
    return [
        i
        for i, (x, t) in enumerate(zip(primals, tangents, strict=True))
        if not isinstance(t, ad.Zero) and jax.typeof(x).dtype in FLOATS
    ]


def _replacing(values: Sequence[Any], places: Sequence[int], new: Sequence[Any]) -> list[Any]:
    replacements = dict(zip(places, new, strict=True))
    return [replacements.get(i, value) for i, value in enumerate(values)]


def _zero(output: Array) -> ad.Zero:
    return ad.Zero(jax.typeof(output).to_tangent_aval())


def forward_jvp(primals: Any, tangents: Any, *, step: Pass) -> tuple[Any, Any]:
    moving = _moving(primals, tangents)
    floats = [j for j, wanted in enumerate(step.wanted) if wanted.type.dtype in FLOATS]
    if not moving or not floats:
        outputs = step.bind(primals)
        return outputs, list(map(_zero, outputs))
    apply = _with_custom_vjp(step, [jax.typeof(x) for x in primals], moving)

    def of_moving(*xs: Array) -> tuple[list[Array], list[Array]]:
        outputs = apply(*_replacing(primals, moving, xs))
        return [outputs[j] for j in floats], outputs

    results, pullback, outputs = jax.vjp(of_moving, *(primals[i] for i in moving), has_aux=True)
    (pushed,) = jax.linear_transpose(pullback, results)(tuple(tangents[i] for i in moving))
    return outputs, _replacing(list(map(_zero, outputs)), floats, pushed)


def forward_transpose(cotangents: Any, *operands: Any, step: Pass) -> list[Any]:
    """A function is linear in the inputs that its derivative does not read, as `add` is in both."""
    function = step.function
    unknown = {i: x.aval for i, x in enumerate(operands) if ad.is_undefined_primal(x)}
    read = function.backward.select(list(unknown)).used_inputs
    residuals = []
    for k, i in enumerate(function.saved if function.mask is None else [None]):
        if k not in read:  # Only another input's gradient needs it.
            residuals.append(jnp.zeros((1,) * len(step.space.shape), function.backward.inputs[k]))
        elif i is None or i in unknown:
            raise NotImplementedError(
                f"{step.public_name}: it is not linear, so it cannot be transposed. Use jax.vjp."
            )
        else:
            residuals.append(operands[i])
    outputs = _transposed(step, residuals, cotangents, unknown)
    return [outputs.get(i) for i in range(len(operands))]


def linear_transpose(cotangents: Any, *operands: Any, step: Pass) -> list[Any]:
    split = len(operands) - len(step.given)
    linear = zip(step.given, operands[split:], strict=True)
    unknown = {i: x.aval for i, x in linear if ad.is_undefined_primal(x)}
    outputs = _transposed(step, operands[:split], cotangents, unknown)
    return [None] * split + [outputs.get(i) for i in step.given]


def linear_jvp(primals: Any, tangents: Any, *, step: Pass) -> tuple[Any, Any]:
    """A higher derivative: the same pass on the linear operands' tangents, plus the change that
    the residuals' tangents make, which JAX finds from the XLA definition."""
    split = len(primals) - len(step.given)
    outputs, moving = step.bind(primals), _moving(primals, tangents)
    terms = []
    if linear := [i for i in moving if i >= split]:
        partial = replace(step, given=tuple(step.given[i - split] for i in linear))
        terms.append(partial.bind([*primals[:split], *(tangents[i] for i in linear)]))
    if curved := [i for i in moving if i < split]:

        def of_residuals(*xs: Array) -> list[Array]:
            return xla.evaluate(step.kernel(avals), step.space, _replacing(primals, curved, xs))

        avals = [jax.typeof(x) for x in primals]
        at, along = [primals[i] for i in curved], [tangents[i] for i in curved]
        with jax.debug_nans(False), jax.debug_infs(False):  # Definitions make and discard both.
            terms.append(jax.jvp(of_residuals, at, along)[1])

    def total(j: int) -> Any:
        present = [term[j] for term in terms if term[j] is not None]
        return functools.reduce(jax.lax.add, present) if present else _zero(outputs[j])

    return outputs, [total(j) for j in range(len(outputs))]

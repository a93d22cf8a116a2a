"""An operator's derivatives. A `custom_vjp` defines them, and forward mode is derived from it.

The forward primitive's JVP rule transposes that pullback, which gives a tangent fusion. Reverse
mode then transposes that, and so lands on the backward kernel again.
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

from jaxops.autodiff.jvp import moving_among, replacing, zero_tangent
from jaxops.ir.types import FLOATS, MASKS, U8, Type
from jaxops.translate.operator import MASK, OperatorFusion, Output


def _transposed(
    fusion: OperatorFusion, residuals: Sequence[Array], linear: Sequence[Any], of: Any
) -> dict[int, Array]:
    """Runs the fusion that takes a linear operand for each of `fusion`'s outputs.

    `of` maps the number of each output wanted from it to that output's abstract value.
    """
    pairs = zip(fusion.wanted, linear, strict=True)
    given = {w.number: x for w, x in pairs if not isinstance(x, ad.Zero | SymbolicZero)}
    if not given:
        return {}
    wanted = [Output(i, Type.of(x), fusion.space.broadcast_axes(x.shape)) for i, x in of.items()]
    transposed = replace(
        fusion,
        direction=fusion.direction.transposed,
        given=tuple(given),
        wanted=tuple(wanted),
        masks_read=fusion.masks_read or tuple((0, dtype) for _, dtype in fusion.masks_written),
        masks_written=(),
    )
    return dict(zip(of, transposed.bind([*residuals, *given.values()]), strict=True))


def _saving_mask(fusion: OperatorFusion, avals: Sequence[Any]) -> OperatorFusion:
    if fusion.wanted[-1].number == MASK:  # A higher derivative, of this rule's own fusion.
        return fusion
    fusion = replace(fusion, wanted=(*fusion.wanted, Output(MASK, Type(U8))))
    dtype = fusion.function.mask_type
    if fusion.packs and dtype in MASKS and (space := fusion.space.for_masks(avals)):
        return replace(fusion, space=space, masks_written=((1, dtype),))
    return fusion


def _with_custom_vjp(
    fusion: OperatorFusion, avals: Sequence[Any], moving: Sequence[int]
) -> Callable[..., Any]:
    function = fusion.function
    saving = _saving_mask(fusion, avals) if function.mask else fusion

    @jax.custom_vjp
    def apply(*inputs: Array) -> list[Array]:
        return fusion.bind(inputs)

    def forward(*primals: CustomVJPPrimal) -> tuple[list[Array], list[Array]]:
        inputs = [primal.value for primal in primals]
        outputs = saving.bind(inputs)
        residuals = outputs[-1:] if function.mask else [inputs[i] for i in function.saved]
        return outputs[: len(fusion.wanted)], residuals

    def backward(residuals: list[Array], cotangents: list[Any]) -> tuple[Array | None, ...]:
        result = replace(saving, wanted=saving.wanted[:1])
        gradients = _transposed(result, residuals, cotangents[:1], {i: avals[i] for i in moving})
        return tuple(gradients.get(i) for i in range(len(avals)))

    apply.defvjp(forward, backward, symbolic_zeros=True)
    return apply


def forward_jvp(primals: Any, tangents: Any, *, fusion: OperatorFusion) -> tuple[Any, Any]:
    moving = moving_among(primals, tangents)
    floats = [j for j, wanted in enumerate(fusion.wanted) if wanted.type.dtype in FLOATS]
    if not moving or not floats:
        outputs = fusion.bind(primals)
        return outputs, list(map(zero_tangent, outputs))
    for i in moving:
        fusion.function.check_gradient(i)
    apply = _with_custom_vjp(fusion, [jax.typeof(x) for x in primals], moving)

    def of_moving(*xs: Array) -> tuple[list[Array], list[Array]]:
        outputs = apply(*replacing(primals, moving, xs))
        return [outputs[j] for j in floats], outputs

    results, pullback, outputs = jax.vjp(of_moving, *(primals[i] for i in moving), has_aux=True)
    (pushed,) = jax.linear_transpose(pullback, results)(tuple(tangents[i] for i in moving))
    return outputs, replacing(list(map(zero_tangent, outputs)), floats, pushed)


def forward_transpose(cotangents: Any, *operands: Any, fusion: OperatorFusion) -> list[Any]:
    """A function is linear in the inputs that its derivative does not read, as `add` is in both."""
    function = fusion.function
    unknown = {i: x.aval for i, x in enumerate(operands) if ad.is_undefined_primal(x)}
    read = function.read_by(list(unknown))
    if function.mask or not unknown.keys().isdisjoint(read):
        raise NotImplementedError(
            f"{fusion.public_name}: it is not linear, so it cannot be transposed. Use jax.vjp."
        )
    ones = (1,) * len(fusion.space.shape)
    residuals = [
        operands[i] if i in read else jnp.zeros(ones, function.inputs[i].dtype)
        for i in function.saved  # Perhaps only another input's gradient needs it.
    ]
    outputs = _transposed(fusion, residuals, cotangents, unknown)
    return [outputs.get(i) for i in range(len(operands))]


def linear_transpose(cotangents: Any, *operands: Any, fusion: OperatorFusion) -> list[Any]:
    split = len(operands) - len(fusion.given)
    linear = zip(fusion.given, operands[split:], strict=True)
    unknown = {i: x.aval for i, x in linear if ad.is_undefined_primal(x)}
    outputs = _transposed(fusion, operands[:split], cotangents, unknown)
    return [None] * split + [outputs.get(i) for i in fusion.given]


def linear_jvp(primals: Any, tangents: Any, *, fusion: OperatorFusion) -> tuple[Any, Any]:
    """A higher derivative: the same fusion on the linear operands' tangents, plus the change that
    the residuals' tangents make, which JAX finds from the XLA definition."""
    split = len(primals) - len(fusion.given)
    outputs, moving = fusion.bind(primals), moving_among(primals, tangents)
    terms = []
    if linear := [i for i in moving if i >= split]:
        partial = replace(fusion, given=tuple(fusion.given[i - split] for i in linear))
        terms.append(partial.bind([*primals[:split], *(tangents[i] for i in linear)]))
    if curved := [i for i in moving if i < split]:

        def of_residuals(*xs: Array) -> list[Array]:
            return fusion.by_xla(replacing(primals, curved, xs))

        at, along = [primals[i] for i in curved], [tangents[i] for i in curved]
        with jax.debug_nans(False), jax.debug_infs(False):  # Definitions make and discard both.
            terms.append(jax.jvp(of_residuals, at, along)[1])
    if not terms:
        return outputs, list(map(zero_tangent, outputs))
    return outputs, [functools.reduce(jax.lax.add, each) for each in zip(*terms, strict=True)]

"""What all JVP rules share. An operand is *moving* if its tangent is not known to be zero."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.interpreters import ad

from jaxops.ir.types import DIFFERENTIABLE
from jaxops.jaxpr import flat


def moving_among(primals: Sequence[Array], tangents: Sequence[Any]) -> list[int]:
    return [
        i
        for i, (x, t) in enumerate(zip(primals, tangents, strict=True))
        if not isinstance(t, ad.Zero) and jax.typeof(x).dtype in DIFFERENTIABLE
    ]


def replacing(values: Sequence[Any], places: Sequence[int], new: Sequence[Any]) -> list[Any]:
    replacements = dict(zip(places, new, strict=True))
    return [replacements.get(i, value) for i, value in enumerate(values)]


def zero_tangent(output: Array) -> ad.Zero:
    return ad.Zero(jax.typeof(output).to_tangent_aval())


def linearised(
    function: Callable[..., Sequence[Array]], avals: Sequence[Any], moving: Sequence[int]
) -> tuple[flat.Flat, list[int]]:
    """The jaxpr from the inputs and then some of their tangents, to the outputs and then those of
    their tangents that are not zero by construction; and which outputs those are."""
    moved: list[int] = []

    def note_zeros(ys: Any, tangents: Any) -> Any:
        moved.extend(j for j, t in tangents[0].items() if not isinstance(t, SymbolicZero))
        return ys[0], tangents[0]

    watch = jax.custom_jvp(lambda ys: ys)
    watch.defjvp(note_zeros, symbolic_zeros=True)

    def both(*args: Array) -> list[Array]:
        def of_moving(*xs: Array) -> Any:
            outputs = function(*replacing(args[: len(avals)], moving, xs))
            return watch(
                {j: y for j, y in enumerate(outputs) if jax.typeof(y).dtype in DIFFERENTIABLE}
            ), outputs

        _, tangents, ys = jax.jvp(
            of_moving, [args[i] for i in moving], list(args[len(avals) :]), True
        )
        return [*ys, *(tangents[j] for j in moved)]

    tangents = [avals[i].to_tangent_aval() for i in moving]
    return flat.flatten(jax.make_jaxpr(both)(*avals, *tangents)), moved

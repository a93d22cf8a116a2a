"""A differentiable elementwise function, as two scalar programs that know nothing of shapes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax

from jaxops.core import scalar
from jaxops.cuda.dtypes import FLOATS, DType
from jaxops.cuda.program import Builder, Program, Value


class Type(NamedTuple):
    dtype: DType
    weak: bool = False

    @classmethod
    def of(cls, x: Any) -> "Type":
        aval = x if isinstance(x, jax.core.ShapedArray) else jax.typeof(x)
        return cls(aval.dtype, aval.weak_type)


@dataclass(frozen=True)
class Function:
    """
    Attributes:
        results: The types of the results.
        forward: From the inputs to the results, and then the mask if there is one.
        backward: From the residuals, and then a cotangent for each result, to a gradient for each
            input.
        saved: The residuals are the mask if there is one, and otherwise these inputs.
        notes: What `explain` says of where it came from.
    """

    results: tuple[Type, ...]
    forward: Program
    backward: Program
    saved: tuple[int, ...]
    notes: tuple[str, ...] = field(default=(), compare=False)

    @property
    def mask(self) -> DType | None:
        masks = self.forward.outputs[len(self.results) :]
        return self.forward.dtypes[masks[0]] if masks and masks[0] is not None else None

    @classmethod
    def saving_what_is_used(
        cls, results: Sequence[Type], forward: Program, backward: Program
    ) -> "Function":
        """`backward` takes all of the inputs. Those that it does not read are not saved."""
        count = len(forward.inputs)
        saved = tuple(i for i in backward.used_inputs if i < count)
        kept = [*saved, *range(count, len(backward.inputs))]
        return cls(tuple(results), forward, backward.keeping_inputs(kept), saved)


def define(
    inputs: Sequence[Type],
    result: Type,
    *,
    value: Callable[..., Value],
    gradients: Callable[..., Sequence[Value | None]],
    mask: Callable[..., Value] | None = None,
    prepare: Callable[..., Sequence[Value]] | None = None,
) -> Function:
    """The function of an operator with one result.

    Args:
        value: From the operands to the result.
        gradients: From the cotangent, and then the mask or else the operands, to each input's
            gradient.
        mask: From the operands to a few bits that are saved in their place.
        prepare: From the inputs to the operands. By default each is converted to `result`.
    """

    def operands(values: Sequence[Value]) -> Sequence[Value]:
        return prepare(*values) if prepare else [scalar.convert(x, result.dtype) for x in values]

    dtypes = [each.dtype for each in inputs]
    builder = Builder(dtypes)
    xs = operands(builder.inputs)
    differentiable = result.dtype in FLOATS
    masks = [mask(*xs)] if mask and differentiable else []
    forward = builder.finish([value(*xs), *masks])

    builder = Builder([*([masks[0].dtype] if masks else dtypes), result.dtype])
    *residuals, g = builder.inputs
    formulas: Sequence[Value | None] = [None] * len(dtypes)
    if differentiable:
        formulas = gradients(g, *(residuals if masks else operands(residuals)))
    backward = builder.finish(
        [each if dtype in FLOATS else None for each, dtype in zip(formulas, dtypes, strict=True)]
    )
    if masks:
        return Function((result,), forward, backward, ())
    return Function.saving_what_is_used([result], forward, backward)

"""An operator's scalar formulas, which know nothing of shapes."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax

from jaxops.core import scalar
from jaxops.cuda.dtypes import FLOATS, DType
from jaxops.cuda.graph import Builder, Value


class Type(NamedTuple):
    dtype: DType
    weak: bool = False

    @classmethod
    def of(cls, x: Any) -> "Type":
        aval = x if isinstance(x, jax.core.ShapedArray) else jax.typeof(x)
        return cls(aval.dtype, aval.weak_type)


@dataclass(frozen=True, eq=False)
class Function:
    """
    Attributes:
        value: From the operands to the result.
        gradients: From the cotangent, and then the mask or else the operands, to each input's
            gradient. None is zero.
        mask: From the operands to a few bits that are saved in their place.
        prepare: From the inputs to the operands. By default each is converted to `result`.
        position: If this is a type, `prepare` also takes the point's coordinate along one axis.
        in_jax: Of a user's operator: the same function with the user's own JAX code for its
            formulas, which XLA runs in this one's place.
        check_gradient: Of a user's operator: raises what is wrong with the gradient of one input.
    """

    inputs: Sequence[Type]
    result: Type
    value: Callable[..., Value]
    gradients: Callable[..., Sequence[Value | None]]
    mask: Callable[..., Value] | None = None
    prepare: Callable[..., Sequence[Value]] | None = None
    position: DType | None = None
    in_jax: "Function | None" = None
    check_gradient: Callable[[int], object] = lambda _: None

    def operands(self, inputs: Sequence[Value], position: Sequence[Value]) -> Sequence[Value]:
        if self.prepare:
            return self.prepare(*inputs, *position)
        return [scalar.convert(x, self.result.dtype) for x in inputs]

    def backward(
        self, g: Value, residuals: Sequence[Value], position: Sequence[Value]
    ) -> Sequence[Value | None]:
        """The residuals are the mask if there is one, and otherwise the inputs that are saved."""
        if self.mask:
            return self.gradients(g, *residuals)
        saved = dict(zip(self.saved, residuals, strict=True))
        inputs = [saved.get(i) or g.constant(0, each.dtype) for i, each in enumerate(self.inputs)]
        return self.gradients(g, *self.operands(inputs, position))

    @functools.cached_property
    def saved(self) -> tuple[int, ...]:
        return self.read_by(range(len(self.inputs)))

    def read_by(self, gradients: Sequence[int]) -> tuple[int, ...]:
        """The inputs that the gradients of these inputs depend on."""
        if self.mask:
            return ()
        if self.in_jax:
            return self.in_jax.read_by(gradients)
        *inputs, g = self._symbols(self.result.dtype)
        position = [] if self.position is None else [g.builder.iota(1, self.position)]
        formulas = self.gradients(g, *self.operands(inputs, position))
        values = [formulas[i] for i in gradients if self.inputs[i].dtype in FLOATS]
        graph = g.builder.finish([(value, value.dtype, 1) for value in values if value])
        return tuple(i for i in graph.loads if i < len(inputs))

    @functools.cached_property
    def mask_type(self) -> DType | None:
        return self.mask(*self.operands(self._symbols(), [])).dtype if self.mask else None

    def _symbols(self, *more: DType) -> list[Value]:
        builder, dtypes = Builder((2,)), [*(each.dtype for each in self.inputs), *more]
        return [builder.load(i, dtype, 1) for i, dtype in enumerate(dtypes)]

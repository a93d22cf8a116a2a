"""A fusion of an operator: its value and mask, its gradients, or its tangent."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple

from jax import Array, lax
from jax.core import ShapedArray

from jaxops.ir import scalar
from jaxops.ir.domain import Axes, Shape, dims_of, long_dims
from jaxops.ir.graph import Builder, Graph, Value
from jaxops.ir.types import FLOATS, DType, Type
from jaxops.lowering import xla
from jaxops.lowering.fusion import Direction, Fusion, kept_masks
from jaxops.lowering.space import Space

MASK = 1  # The number of the output that follows the result.


class Output(NamedTuple):
    number: int  # The result's or the mask's, or in a backward pass the input's.
    type: Type
    summed: Axes = ()


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class OperatorFusion(Fusion):
    """
    Attributes:
        given: What the operands after the residuals are the cotangents or tangents of. The others
            are zero.
        position_axis: The axis along which the function's position counts, if it has one.
        packs: Whether a mask that its derivative saves may be packed.
    """

    function: Function
    wanted: tuple[Output, ...]
    given: tuple[int, ...] = ()
    position_axis: int = 0
    packs: bool = True

    @functools.cached_property
    def _key(self) -> tuple[Any, ...]:
        return tuple(getattr(self, each.name) for each in fields(self))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, OperatorFusion) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    @property
    def public_name(self) -> str:
        name = super().public_name
        return f"{name.replace('.', '.elementwise(')})" if self.function.in_jax else name

    def bind(self, operands: Sequence[Array]) -> list[Array]:
        fusion = replace(self, space=self.space.on_mesh_of(operands))
        conformed = fusion.space.conform(operands, dict(self.masks_read))
        return self.primitive.bind(*conformed, fusion=fusion)

    def record(
        self, operands: Sequence[Value], total: Callable[[Value, Axes], Value] = lambda x, _: x
    ) -> list[Value]:
        """The outputs. `total` sums a value over axes of this fusion's space."""
        function, builder = self.function, operands[0].builder
        axis = 1 << self.position_axis
        position = [] if function.position is None else [builder.iota(axis, function.position)]
        split = len(operands) - len(self.given)
        residuals, linear = operands[:split], operands[split:]

        values: Sequence[Value | None]
        if self.direction is Direction.FORWARD:
            prepared = function.operands(operands, position)
            values = [function.value(*prepared), function.mask and function.mask(*prepared)]
        elif self.direction is Direction.BACKWARD:
            values = function.backward(linear[0], residuals, position)
        else:
            # At one point the derivative of one operation is a number, and its own transpose.
            dtype = function.result.dtype
            shares = [
                function.backward(scalar.widen(tangent, dtype), residuals, position)[i]
                for i, tangent in zip(self.given, linear, strict=True)
            ]
            values = [functools.reduce(scalar.ADD, (scalar.widen(x, dtype) for x in shares if x))]
        return [
            total(values[number] or builder.constant(0, of.dtype), summed)
            for number, of, summed in self.wanted
        ]

    def graph(self, operands: Sequence[Any]) -> Graph:
        return _graph(self, tuple(self.unpacked(operands)))

    def value_graph(self) -> Graph:
        function, wanted = self.function, (Output(0, self.function.result),)
        forward = replace(
            self.with_byte_masks(), direction=Direction.FORWARD, wanted=wanted, given=()
        )
        return _graph(forward, tuple((self.space.shape, each.dtype) for each in function.inputs))

    def outputs(self, operands: Sequence[ShapedArray]) -> list[ShapedArray]:
        return [self.space.aval(each.type, each.summed, operands) for each in self.wanted]

    def by_xla(self, operands: Sequence[Array]) -> list[Array]:
        return xla.evaluate(self.for_xla.graph(operands), self.space, operands)

    @property
    def for_xla(self) -> OperatorFusion:
        return replace(self, function=self.function.in_jax or self.function)

    def keeping(self, used: Sequence[bool], operands: int) -> tuple[OperatorFusion, list[bool]]:
        wanted = tuple(each for each, kept in zip(self.wanted, used, strict=True) if kept)
        masks = kept_masks(self.masks_written, used)
        return replace(self, wanted=wanted, masks_written=masks), [True] * operands

    def batched(self, axis: int, space: Space, operands: Sequence[Array]) -> list[Array]:
        def shifted(old: int) -> int:
            return old + (old >= axis)

        wanted = tuple(
            each._replace(summed=tuple(map(shifted, each.summed))) for each in self.wanted
        )
        position_axis = shifted(self.position_axis)
        return replace(self, space=space, wanted=wanted, position_axis=position_axis).bind(operands)


@functools.lru_cache(maxsize=4096)
def _graph(fusion: OperatorFusion, operands: tuple[tuple[Shape, DType], ...]) -> Graph:
    builder, read, written = (
        Builder(fusion.space.shape),
        dict(fusion.masks_read),
        dict(fusion.masks_written),
    )
    values = fusion.record(
        [
            builder.load(i, read.get(i, t), long_dims(shape))
            for i, (shape, t) in enumerate(operands)
        ],
        lambda value, axes: builder.reduce(scalar.SUM, dims_of(axes), value),
    )
    return builder.finish(
        [
            (value, written.get(j, each.type.dtype), ~dims_of(each.summed))
            for j, (value, each) in enumerate(zip(values, fusion.wanted, strict=True))
        ]
    )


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
    in_jax: Function | None = None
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

    def show_to_checkify(self, result: Array) -> None:
        """`checkify` looks for NaN in the results of JAX's own arithmetic alone, used or not."""
        if not self.mask and self.result.dtype in FLOATS:  # What only selects makes no NaN.
            value = lax.stop_gradient(result)
            lax.mul(value, value)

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

"""One pass of a function over an index space: the sole parameter of every jaxops primitive."""

from __future__ import annotations

import enum
import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from jax import Array
from jax.extend.core import Primitive

from jaxops.core import scalar
from jaxops.core.function import Function, Type
from jaxops.core.space import Space
from jaxops.cuda.dtypes import DType
from jaxops.cuda.kernel import Axes, Kernel, Output
from jaxops.cuda.program import Builder, Program, Value

Implementation = Literal["cuda", "xla"] | None


class Direction(enum.IntEnum):
    FORWARD = 0  # From the inputs to results, and perhaps the mask.
    BACKWARD = 1  # From the residuals and cotangents of results, to gradients of inputs.
    TANGENT = 2  # Its transpose: from the residuals and tangents of inputs, to those of results.


class Wanted(NamedTuple):
    """An output of a pass."""

    number: int  # Of the result, or of the input in a backward pass. The mask follows the results.
    type: Type
    summed: Axes = ()


@dataclass(frozen=True, repr=False)
class Pass:
    """
    Attributes:
        primitives: The operator's, by direction.
        given: What the operands after the residuals are the cotangents or tangents of. The others
            are zero.
        position_axis: The axis along which the function's position counts, if it has one.
    """

    primitives: tuple[Primitive, ...]
    function: Function
    implementation: Implementation
    space: Space
    wanted: tuple[Wanted, ...]
    direction: Direction = Direction.FORWARD
    given: tuple[int, ...] = ()
    position_axis: int | None = None

    def __repr__(self) -> str:
        outputs = (f"{w.number}" + f" summed over {w.summed}" * bool(w.summed) for w in self.wanted)
        return f"<{self.implementation or 'default'}: {', '.join(outputs)}>"

    @property
    def primitive(self) -> Primitive:
        return self.primitives[self.direction]

    @property
    def public_name(self) -> str:
        return self.primitives[Direction.FORWARD].name.replace("_", ".", 1)

    def kernel(self, operands: Sequence[Any]) -> Kernel:
        """`operands` need only have dtypes."""
        outputs = tuple(Output(wanted.type.dtype, wanted.summed) for wanted in self.wanted)
        return Kernel(self.primitive.name, self._program(operands), outputs, self.position_axis)

    def bind(self, operands: Sequence[Array]) -> list[Any]:
        """The wanted outputs. One that is zero by construction is None, and is not computed."""
        present = [value is not None for value in self._program(operands).outputs]
        step = replace(self.keeping(present), space=self.space.on_mesh_of(operands))
        if not step.wanted:
            return [None] * len(present)
        outputs = iter(self.primitive.bind(*step.space.conform(operands), step=step))
        return [next(outputs) if there else None for there in present]

    def keeping(self, used: Sequence[bool]) -> Pass:
        return replace(self, wanted=tuple(w for w, u in zip(self.wanted, used, strict=True) if u))

    def _program(self, operands: Sequence[Any]) -> Program:
        dtypes = tuple(x.dtype for x in operands)
        wanted = tuple(each.number for each in self.wanted)
        return _program(self.function, self.direction, dtypes, self.given, wanted)


@functools.lru_cache(maxsize=4096)
def _program(
    function: Function,
    direction: Direction,
    operands: tuple[DType, ...],
    given: tuple[int, ...],
    wanted: tuple[int, ...],
) -> Program:
    builder = Builder(operands)
    if direction is Direction.FORWARD:
        return builder.finish(builder.inline(function.forward.select(wanted), builder.inputs))

    split = len(operands) - len(given)
    residuals, linear = (
        builder.inputs[:split],
        dict(zip(given, builder.inputs[split:], strict=True)),
    )
    results = range(len(function.results))
    if direction is Direction.BACKWARD:
        cotangents = [linear.get(j) for j in results]
        return builder.finish(
            builder.inline(function.backward.select(wanted), residuals, cotangents)
        )

    def tangent(j: int) -> Value | None:
        # At one point a derivative is a number, and its own transpose: given input i's tangent as
        # result j's cotangent, the backward program returns i's share of j's tangent.
        dtype = function.results[j].dtype
        shares = []
        for i, t in linear.items():
            cotangents = [scalar.widen(t, dtype) if k == j else None for k in results]
            (share,) = builder.inline(function.backward.select([i]), residuals, cotangents)
            if share is not None:
                shares.append(scalar.widen(share, dtype))
        return functools.reduce(scalar.ADD, shares) if shares else None

    return builder.finish([tangent(j) for j in wanted])

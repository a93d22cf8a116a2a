"""A fusion: one computation over an index space."""

from __future__ import annotations

import abc
import enum
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

from jax import Array
from jax.core import ShapedArray
from jax.extend.core import Primitive

from jaxops.ir.domain import Shape
from jaxops.ir.graph import Graph
from jaxops.ir.types import U8, DType
from jaxops.jaxpr.fingerprint import Signed
from jaxops.lowering.space import Space

Implementation = Literal["cuda", "xla"] | None
# Which operands, or outputs, are packed masks, each with its type.
Masks = tuple[tuple[int, DType], ...]


class Direction(enum.IntEnum):
    FORWARD = 0  # From the inputs to results, and what the other two need saved.
    BACKWARD = 1  # From the residuals and cotangents of results, to gradients of inputs.
    TANGENT = 2  # Its transpose: from the residuals and tangents of inputs, to those of results.

    @property
    def transposed(self) -> Direction:
        return Direction.TANGENT if self is Direction.BACKWARD else Direction.BACKWARD


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Computation(Signed, abc.ABC):
    """The sole parameter of every jaxops primitive, which is named `fusion`."""

    primitives: tuple[Primitive, ...]  # By direction.
    direction: Direction = Direction.FORWARD

    @property
    def primitive(self) -> Primitive:
        return self.primitives[self.direction]

    def without_rules(self, *operands: Array) -> list[Array]:
        """Runs it in a form with no custom rule, which could refer to anything of the user's."""
        return self.primitive.bind(*operands, fusion=self)

    def as_stored(self, outputs: list[ShapedArray]) -> list[ShapedArray]:
        return outputs

    @abc.abstractmethod
    def outputs(self, operands: Sequence[ShapedArray]) -> list[ShapedArray]: ...

    @abc.abstractmethod
    def by_xla(self, operands: Sequence[Array]) -> list[Array]:
        """The outputs, from ordinary JAX operations."""

    @abc.abstractmethod
    def keeping(self, used: Sequence[bool], operands: int) -> tuple[Self, list[bool]]:
        """The same with only these outputs, and which of its operands that one takes."""


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Fusion(Computation):
    """What operators, regions and loops have in common.

    Operands and outputs have the rank of the space. A subclass sees a mask as a byte for each
    element, whether or not it is packed.
    """

    implementation: Implementation
    space: Space
    masks_read: Masks = ()
    masks_written: Masks = ()

    def __repr__(self) -> str:
        return f"<{self.implementation or 'default'}: {self.space.shape}>"

    @property
    def public_name(self) -> str:
        return self.primitives[Direction.FORWARD].name.replace("_", ".", 1)

    @property
    def has_operator(self) -> bool:
        return True

    @property
    def pays(self) -> bool:
        """Whether it is to run as kernels, where it can."""
        return self.implementation != "xla"

    @property
    def spent(self) -> frozenset[int]:
        """The operands that nothing else is known to need, which its kernels may overwrite."""
        return frozenset()

    @property
    def shared(self) -> frozenset[int]:
        """Those that something else is known to read."""
        return frozenset()

    def as_stored(self, outputs: list[ShapedArray]) -> list[ShapedArray]:
        masks = dict(self.masks_written)
        return [
            self.space.mask_aval(y, masks[j]) if j in masks else y for j, y in enumerate(outputs)
        ]

    def shapes_as_made(self, operands: Sequence[Any]) -> list[Shape]:
        """Each output's, before it is reshaped to lie in the space."""
        return [aval.shape for aval in self.outputs(operands)]

    @abc.abstractmethod
    def graph(self, operands: Sequence[Any]) -> Graph:
        """`operands` need only have shapes and dtypes. It may raise `UnsupportedError`."""

    @abc.abstractmethod
    def value_graph(self) -> Graph:
        """That of the function's own value, whatever the direction of this fusion."""

    @abc.abstractmethod
    def batched(self, axis: int, space: Space, operands: Sequence[Array]) -> list[Array]:
        """Runs the fusion over a space that has one more axis."""

    def unpacked(self, operands: Sequence[Any]) -> list[tuple[Shape, DType]]:
        """The shape and type of each operand, with a byte for each element of a mask."""
        masks, tail = dict(self.masks_read), self.space.shape[self.space.mask_axis :]
        return [
            ((*x.shape[:-1], *tail), U8) if i in masks else (x.shape, x.dtype)
            for i, x in enumerate(operands)
        ]

    def with_byte_masks(self) -> Self:
        return replace(self, masks_read=(), masks_written=())


def kept_masks(masks: Masks, kept: Sequence[bool]) -> Masks:
    return tuple((sum(kept[:i]), dtype) for i, dtype in masks if kept[i])

"""The index space of a pass, and the types of the arrays in it, with their shardings."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jaxops.core.function import Type
from jaxops.cuda.kernel import Axes, Output, Shape


class Space(NamedTuple):
    shape: Shape
    partitions: tuple[Any, ...]  # The explicit mesh axes that each dimension is sharded over.

    @classmethod
    def spanned_by(cls, operands: Sequence[Array]) -> Space:
        """The operands have one rank, and broadcast."""
        if not any(any(partitions_of(x)) for x in operands):
            shape = lax.broadcast_shapes(*(x.shape for x in operands))
            return cls(shape, (None,) * len(shape))
        # JAX combines explicit shardings, and says what is wrong if they conflict.
        like = jax.eval_shape(lambda *xs: functools.reduce(jnp.logical_or, xs), *operands)
        return cls(like.shape, partitions_of(like))

    def insert(self, axis: int, extent: int, partition: Any = None) -> Space:
        return Space(
            (*self.shape[:axis], extent, *self.shape[axis:]),
            (*self.partitions[:axis], partition, *self.partitions[axis:]),
        )

    def broadcast_axes(self, shape: Shape) -> Axes:
        return tuple(axis for axis, n in enumerate(shape) if n != self.shape[axis])

    def spec(self, shape: Shape) -> PartitionSpec:
        """How an operand or output of this shape is sharded."""
        broadcast = self.broadcast_axes(shape)
        return PartitionSpec(
            *(None if i in broadcast else p for i, p in enumerate(self.partitions))
        )

    def aval(self, of: Type, summed: Axes, operands: Sequence[ShapedArray]) -> ShapedArray:
        """The type of an output."""
        like = next((x for x in operands if not x.sharding.mesh.empty), operands[0])
        shape = Output(of.dtype, summed).shape(self.shape)
        sharding = like.sharding.update(spec=self.spec(shape))
        return like.update(shape=shape, dtype=of.dtype, weak_type=of.weak, sharding=sharding)

    def conform(self, operands: Sequence[Array]) -> list[Array]:
        """Shards the operands as the space is, and makes all vary over the same manual axes.

        Neither moves data. Their transposes are the collectives that gradients need.
        """
        avals = [jax.typeof(x) for x in operands]
        varying = frozenset().union(*(x.manual_axis_type.varying for x in avals))
        conformed = []
        for x, aval in zip(operands, avals, strict=True):
            if any(self.partitions) and aval.sharding.spec != self.spec(aval.shape):
                x = jax.reshard(x, NamedSharding(mesh_of(avals), self.spec(aval.shape)))
            if missing := varying - aval.manual_axis_type.varying:
                x = lax.pcast(x, tuple(sorted(missing, key=str)), to="varying")
            conformed.append(x)
        return conformed


def partitions_of(x: Any) -> tuple[Any, ...]:
    described = isinstance(x, jax.ShapeDtypeStruct | ShapedArray)
    sharding = (x if described else jax.typeof(x)).sharding
    spec = tuple(sharding.spec.partitions) if isinstance(sharding, NamedSharding) else ()
    return (*spec, *[None] * (x.ndim - len(spec)))


def mesh_of(avals: Sequence[ShapedArray]) -> AbstractMesh:
    meshes = (x.sharding.mesh for x in avals)
    return next((mesh for mesh in meshes if not mesh.empty), jax.sharding.get_abstract_mesh())

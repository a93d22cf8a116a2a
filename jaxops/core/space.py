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
    mesh: AbstractMesh | None = None  # Theirs. The operands of a tangent pass may not name it.

    @classmethod
    def spanned_by(cls, operands: Sequence[Array]) -> Space:
        """The operands have one rank, and broadcast."""
        if not any(any(partitions_of(x)) for x in operands):
            shape = lax.broadcast_shapes(*(x.shape for x in operands))
            return cls(shape, (None,) * len(shape))
        # JAX combines explicit shardings, and says what is wrong if they conflict.
        combine = jax.make_jaxpr(lambda *xs: functools.reduce(jnp.logical_or, xs))
        (like,) = combine(*operands).out_avals
        return cls(like.shape, partitions_of(like))

    def insert(self, axis: int, extent: int, partition: Any = None) -> Space:
        return self._replace(
            shape=(*self.shape[:axis], extent, *self.shape[axis:]),
            partitions=(*self.partitions[:axis], partition, *self.partitions[axis:]),
        )

    def on_mesh_of(self, operands: Sequence[Array]) -> Space:
        if self.mesh is not None or not any(self.partitions):
            return self
        return self._replace(mesh=mesh_of([jax.typeof(x) for x in operands]))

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

        Only an unreduced operand moves, to finish its sum. The transposes of these casts are the
        collectives that gradients need.
        """
        avals = [jax.typeof(x) for x in operands]
        manual = [aval.manual_axis_type for aval in avals]
        varying = frozenset().union(*(each.varying | each.reduced for each in manual))
        conformed = []
        for x, aval in zip(operands, avals, strict=True):
            mesh = aval.sharding.mesh if self.mesh is None else self.mesh
            if (mesh, spec := self.spec(aval.shape)) != (aval.sharding.mesh, aval.sharding.spec):
                x = jax.reshard(x, NamedSharding(mesh, spec))
            if unreduced := aval.manual_axis_type.unreduced:
                x = lax.psum(x, tuple(sorted(unreduced, key=str)))
            conformed.append(varying_over(x, varying))
        return conformed


def varying_over(x: Array, axes: frozenset[Any]) -> Array:
    """`x`, typed as varying over at least these manual mesh axes."""
    missing = axes - jax.typeof(x).manual_axis_type.varying
    return lax.pcast(x, tuple(sorted(missing, key=str)), to="varying") if missing else x


def partitions_of(x: Any) -> tuple[Any, ...]:
    return tuple((x if isinstance(x, ShapedArray) else jax.typeof(x)).sharding.spec.partitions)


def mesh_of(avals: Sequence[ShapedArray]) -> AbstractMesh:
    meshes = (x.sharding.mesh for x in avals)
    return next((mesh for mesh in meshes if not mesh.empty), jax.sharding.get_abstract_mesh())

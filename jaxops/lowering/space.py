"""The index space of a fusion, and the types of the arrays in it, with their shardings."""

from __future__ import annotations

import functools
from collections.abc import Callable, Container, Sequence
from math import prod
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jaxops.ir.domain import Axes, Dims, Shape, dims_of, shape_along
from jaxops.ir.types import U8, DType, Type, size_in_bytes

_MOST_A_BYTE = 4  # Elements of a mask.


class Space(NamedTuple):
    shape: Shape
    partitions: tuple[Any, ...]  # The explicit mesh axes that each dimension is sharded over.
    mesh: AbstractMesh | None = None  # Theirs. The operands of a tangent fusion may not name it.
    mask_axis: int = 0  # The dimensions from this one on share the bytes of a packed mask.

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
            mask_axis=self.mask_axis + (axis <= self.mask_axis),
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

    def placed(self, dims: Dims, operands: Sequence[ShapedArray]) -> dict[str, Any]:
        """The arguments with which JAX makes an array that varies along these dimensions."""
        shape, mesh = shape_along(self.shape, dims), self.mesh or mesh_of(operands)
        sharding = NamedSharding(mesh, self.spec(shape)) if any(self.partitions) else None
        return {"shape": shape, "out_sharding": sharding}

    def aval(self, of: Type, summed: Axes, operands: Sequence[ShapedArray]) -> ShapedArray:
        """The type of an output."""
        like = next((x for x in operands if not x.sharding.mesh.empty), operands[0])
        shape = shape_along(self.shape, ~dims_of(summed))
        sharding = like.sharding.update(spec=self.spec(shape))
        return like.update(shape=shape, dtype=of.dtype, weak_type=of.weak, sharding=sharding)

    def conform(self, operands: Sequence[Array], masks: Container[int] = ()) -> list[Array]:
        """Shards the operands as the space is, and makes all vary over the same manual axes.

        Only an unreduced operand moves, to finish its sum. The transposes of these casts are the
        collectives that gradients need.
        """
        avals = [jax.typeof(x) for x in operands]
        manual = [aval.manual_axis_type for aval in avals]
        varying = frozenset().union(*(each.varying | each.reduced for each in manual))
        conformed = []
        for i, (x, aval) in enumerate(zip(operands, avals, strict=True)):
            mesh = aval.sharding.mesh if self.mesh is None else self.mesh
            spec = (self.mask_spec if i in masks else self.spec)(aval.shape)
            if (mesh, spec) != (aval.sharding.mesh, aval.sharding.spec):
                x = jax.reshard(x, NamedSharding(mesh, spec))
            if unreduced := aval.manual_axis_type.unreduced:
                x = lax.psum(x, tuple(sorted(unreduced, key=str)))
            conformed.append(varying_over(x, varying))
        return conformed

    def shard(self, mesh: Any) -> Space:
        """What one device has of the space."""
        shape = tuple(n // ways(mesh, p) for n, p in zip(self.shape, self.partitions, strict=True))
        return Space(shape, (None,) * len(shape), None, self.mask_axis)

    def for_masks(self, operands: Sequence[ShapedArray]) -> Space | None:
        """With the fewest last dimensions that fill whole bytes on each device, or else all.

        None if masks cannot be packed, since it is not known how many elements a device has.
        """
        mesh = self.mesh or mesh_of(operands)
        if is_automatic(mesh):
            return None
        shape = self.shard(mesh).shape
        for axis in reversed(range(len(shape))):
            if jax.export.is_symbolic_dim(shape[axis]):
                return None
            if prod(shape[axis:]) % _MOST_A_BYTE == 0:
                return self._replace(mask_axis=axis)
        return self._replace(mask_axis=0)

    def mask_shape(self, dtype: DType, mesh: Any = None) -> Shape:
        """Each device packs its own elements of the last dimensions, and pads them to a byte."""
        size = prod(self.shard(mesh).shape[self.mask_axis :])
        devices = prod(ways(mesh, each) for each in self.partitions[self.mask_axis :])
        return *self.shape[: self.mask_axis], devices * size_in_bytes(size, dtype)

    def mask_spec(self, shape: Shape) -> PartitionSpec:
        names = sum(map(names_of, self.partitions[self.mask_axis :]), ())
        return PartitionSpec(
            *self.spec(shape[: self.mask_axis]).partitions[: self.mask_axis], names or None
        )

    def mask_aval(self, unpacked: ShapedArray, dtype: DType) -> ShapedArray:
        sharding = unpacked.sharding.update(spec=self.mask_spec(self.shape))
        shape = self.mask_shape(dtype, sharding.mesh)
        return unpacked.update(shape=shape, dtype=U8, sharding=sharding)

    def has_no_gaps(self, packed: Shape, mesh: Any) -> bool:
        """Whether a device's part of a mask is one stream of bits, as a kernel takes it."""
        shard = self.shard(mesh).shape
        rows = prod(min(n, m) for n, m in zip(packed[:-1], shard, strict=False))
        return rows == 1 or prod(shard[self.mask_axis :]) % _MOST_A_BYTE == 0


def on_shards(function: Callable[..., Any], mesh: Any, before: Any, after: Any) -> Any:
    def run(*arrays: Array) -> Any:
        names = set(mesh.axis_names) - set(mesh.manual_axes)
        with jax.sharding.use_abstract_mesh(mesh):
            return jax.shard_map(
                function, in_specs=before, out_specs=after, axis_names=names, check_vma=False
            )(*arrays)

    return run


def names_of(partition: Any) -> tuple[Any, ...]:
    return () if partition is None else partition if isinstance(partition, tuple) else (partition,)


def ways(mesh: Any, partition: Any) -> int:
    return prod(mesh.shape[name] for name in names_of(partition))


def varying_over(x: Array, axes: frozenset[Any]) -> Array:
    """`x`, typed as varying over at least these manual mesh axes."""
    missing = axes - jax.typeof(x).manual_axis_type.varying
    return lax.pcast(x, tuple(sorted(missing, key=str)), to="varying") if missing else x


def varying_alike(arrays: Sequence[Array]) -> list[Array]:
    varying = frozenset().union(*(jax.typeof(x).manual_axis_type.varying for x in arrays))
    return [varying_over(x, varying) for x in arrays]


def partitions_of(x: Any) -> tuple[Any, ...]:
    return tuple((x if isinstance(x, ShapedArray) else jax.typeof(x)).sharding.spec.partitions)


def is_automatic(mesh: AbstractMesh) -> bool:
    """Whether the compiler has yet to choose how arrays are sharded over it."""
    return not (mesh.size <= 1 or mesh.are_all_axes_explicit or mesh.are_all_axes_manual)


def mesh_of(avals: Sequence[ShapedArray]) -> AbstractMesh:
    meshes = (x.sharding.mesh for x in avals)
    return next((mesh for mesh in meshes if not mesh.empty), jax.sharding.get_abstract_mesh())

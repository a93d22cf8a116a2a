"""Runs a kernel across devices: each launches it on its own shard, and sums finish with a psum."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from math import prod
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.experimental.custom_partitioning import (
    ArrayMapping,
    SdyShardingRule,
    custom_partitioning,
)
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, NamedSharding

from jaxops.core import scalar
from jaxops.core.space import Space
from jaxops.cuda import call
from jaxops.cuda.dtypes import U64, register
from jaxops.cuda.kernel import Kernel, Shape
from jaxops.cuda.program import Builder, Value

# Under a mesh with explicit axes JAX annotates each value, which is wrong for a single shard.
_NO_MESH = AbstractMesh((), ())


def _names(partition: Any) -> tuple[Any, ...]:
    return () if partition is None else partition if isinstance(partition, tuple) else (partition,)


def _ways(mesh: Any, partition: Any) -> int:
    return prod(mesh.shape[name] for name in _names(partition))


def _on_shard(kernel: Kernel, space: Space, mesh: Any, operands: Sequence[Array]) -> list[Array]:
    shape = tuple(n // _ways(mesh, p) for n, p in zip(space.shape, space.partitions, strict=True))
    across = [
        tuple(name for axis in output.summed for name in _names(space.partitions[axis]))
        for output in kernel.outputs
    ]
    # A sum that goes on across devices is not rounded to 16 bits first.
    outputs = [
        output._replace(dtype=register(output.dtype)) if names else output
        for output, names in zip(kernel.outputs, across, strict=True)
    ]
    local = replace(kernel, outputs=tuple(outputs))

    with jax.enable_x64(True):
        if (axis := kernel.position_axis) is not None and space.partitions[axis]:
            start = lax.axis_index(space.partitions[axis]).astype(U64) * shape[axis]
            local, operands = _counting_from(local), [*operands, start.reshape([1] * len(shape))]
        values = call.launch(local, shape, operands)
    return [
        (lax.psum(value, names) if names else value).astype(output.dtype)
        for value, names, output in zip(values, across, kernel.outputs, strict=True)
    ]


def _counting_from(kernel: Kernel) -> Kernel:
    """The kernel with one more operand, which is added to its position."""
    builder = Builder([*kernel.program.inputs, U64])
    *inputs, start = builder.inputs

    def shifted(position: Value) -> Value:
        return scalar.ADD(position, scalar.convert(start, position.dtype))

    outputs = builder.inline(kernel.program, inputs, position=shifted)
    return replace(kernel, program=builder.finish(outputs))


def explicit(kernel: Kernel, space: Space, mesh: AbstractMesh, operands: Sequence[Array]) -> Any:
    """For a mesh whose types say how everything is sharded."""
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.shard_map(
            lambda *shards: _on_shard(kernel, space, mesh, shards),
            in_specs=tuple(space.spec(x.shape) for x in operands),
            out_specs=[space.spec(output.shape(space.shape)) for output in kernel.outputs],
            axis_names=set(mesh.axis_names) - set(mesh.manual_axes),
            check_vma=False,
        )(*operands)


def automatic(kernel: Kernel, space: Space, devices: int, operands: Sequence[Array]) -> Any:
    """For a mesh on which the compiler chooses shardings, and then calls `partition` back."""
    in_shapes = [x.shape for x in operands]
    out_shapes = [output.shape(space.shape) for output in kernel.outputs]

    def partition(_: Any, inputs: Any, outputs: Any) -> Any:
        mesh, chosen = _common_sharding(space.shape, devices, [*outputs, *inputs])

        def shardings(shapes: Sequence[Shape]) -> tuple[NamedSharding, ...]:
            return tuple(NamedSharding(mesh, chosen.spec(shape)) for shape in shapes)

        def on_shard(*shards: Array) -> tuple[Array, ...]:
            with jax.sharding.use_abstract_mesh(_NO_MESH):
                return tuple(_on_shard(kernel, chosen, mesh, shards))

        return mesh, on_shard, shardings(out_shapes), shardings(in_shapes)

    def factors(shapes: Sequence[Shape], prefix: str) -> tuple[ArrayMapping, ...]:
        # A broadcast or summed dimension has a factor of its own, which nothing else shares.
        return tuple(
            ArrayMapping(*(f"{prefix}{i}_{d}" if n == 1 else f"d{d}" for d, n in enumerate(shape)))
            for i, shape in enumerate(shapes)
        )

    @custom_partitioning
    def whole(*arrays: Array) -> tuple[Array, ...]:
        return tuple(call.launch(kernel, space.shape, arrays))

    rule = SdyShardingRule(factors(in_shapes, "in"), factors(out_shapes, "out"))
    whole.def_partition(partition, decode_shardings=False, sharding_rule=rule)
    with jax.sharding.use_abstract_mesh(_NO_MESH):
        return whole(*operands)


def _common_sharding(shape: Shape, devices: int, arrays: Sequence[Any]) -> tuple[Any, Space]:
    """Shards each dimension as the largest array that shards it does, so that the least moves."""
    arrays = sorted(arrays, key=lambda array: -array.size)
    mesh, proposals = _as_mesh_axes(np.concatenate([_tiles(x, devices) for x in arrays]))
    partitions: list[Any] = [None] * len(shape)
    for (array, d), names in zip(product(arrays, range(len(shape))), proposals, strict=True):
        taken = {name for each in partitions for name in _names(each)}
        # An uneven shard is padded, and its padding would enter the sums.
        while array.shape[d] % _ways(mesh, names):
            names = names[:-1]
        if names and partitions[d] is None and taken.isdisjoint(names):
            partitions[d] = names
    return mesh, Space(shape, tuple(partitions))


def _tiles(array: Any, devices: int) -> np.ndarray:
    """For each dimension and each device, which of the dimension's pieces the device holds."""
    sharding = array.sharding._to_xla_hlo_sharding(array.ndim)
    if not sharding.is_tiled():
        return np.zeros((array.ndim, devices), int)
    places = np.argsort(sharding.tile_assignment_devices())
    return np.array(np.unravel_index(places, sharding.tile_assignment_dimensions())[: array.ndim])


def _as_mesh_axes(tiles: np.ndarray) -> tuple[AbstractMesh, list[tuple[str, ...]]]:
    """The finest mesh that has these rows of `_tiles` as products of its axes, and those axes.

    The program's own mesh would not do: a lowering is not told of one that only `jit`'s arguments
    name, and the compiler splits axes at a reshape. A poor fit moves data, and is still right.
    """

    def steps_evenly(size: int) -> bool:
        steps = np.diff(tiles.reshape(len(tiles), tiles.shape[1] // size, size))
        return bool((steps == steps[:, :1, :1]).all())

    sizes: dict[str, int] = {}
    strides = {}
    while (left := tiles.shape[1]) > 1:  # From the fastest axis to the slowest.
        size = next((n for n in range(2, left) if left % n == 0 and steps_evenly(n)), left)
        name = f"axis{len(sizes)}"
        sizes, strides[name], tiles = {name: size, **sizes}, tiles[:, 1], tiles[:, ::size]
    axes = [
        tuple(name for _, name in sorted((-s[row], name) for name, s in strides.items() if s[row]))
        for row in range(len(tiles))
    ]
    return AbstractMesh(tuple(sizes.values()), tuple(sizes)), axes


def listing_devices(ctx: Any) -> Any:
    """`custom_partitioning` lowers only in a context that lists devices.

    JAX lists them only if it saw that primitive while tracing. Here they are merely counted, so any
    device will do.
    """
    module = ctx.module_context
    count = module.axis_context.num_devices
    context = mlir.ShardingContext(count, (jax.devices()[0],) * count)
    return ctx.replace(module_context=module.replace(axis_context=context))

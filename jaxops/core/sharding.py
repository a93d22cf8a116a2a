"""Runs a pass across devices: each launches its kernels on its own shard."""

import functools
from collections.abc import Sequence
from itertools import product
from math import prod
from operator import or_
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.experimental.custom_partitioning import (
    ArrayMapping,
    SdyShardingRule,
    custom_partitioning,
)
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, NamedSharding

from jaxops.core.kernels import Launcher
from jaxops.core.passes import Pass
from jaxops.core.space import Space, names_of, ways
from jaxops.cuda.dims import Dims, Shape, axes_of, long_dims
from jaxops.cuda.dtypes import MASKS
from jaxops.cuda.graph import Graph

# Under a mesh with explicit axes JAX annotates each value, which is wrong for a single shard.
_NO_MESH = AbstractMesh((), ())
NEVER_SHARDED = 256  # Innermost elements. A device's share of them would be a few packs.


def whole(launch: Launcher, call: Pass, operands: Sequence[Array]) -> list[Array]:
    """For one device."""
    space = call.space._replace(partitions=(None,) * len(call.space.shape), mesh=None)
    return launch(call.graph(operands), space, operands)


def explicit(launch: Launcher, mesh: AbstractMesh, call: Pass, operands: Sequence[Array]) -> Any:
    """For a mesh whose types say how everything is sharded."""
    graph, space, masks = call.graph(operands), call.space, dict(call.masks_read)
    before = tuple(
        (space.mask_spec if i in masks else space.spec)(x.shape) for i, x in enumerate(operands)
    )
    after = [
        (space.mask_spec if store.dtype in MASKS else space.spec)(graph.shape_of(store))
        for store in graph.stores
    ]
    run = space.on_shards(lambda *shards: launch(graph, space, shards, mesh), mesh, before, after)
    return run(*space._replace(mesh=mesh).conform(operands, masks))


def may_gather(graph: Graph) -> bool:
    """Whether a view cuts or reverses an axis that the compiler may yet choose to shard.

    For a kernel it would gather that axis. For its own slices it sends only what has to move.
    """
    return any(
        prod(view.shape(graph.space)[d:]) > NEVER_SHARDED
        for view in graph.views
        for d in axes_of(view.unsharded)
    )


def automatic(launch: Launcher, devices: int, call: Pass, operands: Sequence[Array]) -> Any:
    """For a mesh on which the compiler chooses shardings, and then calls `partition` back."""
    graph, space = call.graph(operands), call.space
    in_shapes = [x.shape for x in operands]
    out_shapes = list(map(graph.shape_of, graph.stores))
    shardable = graph.every & ~functools.reduce(or_, (v.unsharded for v in graph.views), 0)

    def partition(_: Any, inputs: Any, outputs: Any) -> Any:
        mesh, chosen = _common_sharding(space.shape, shardable, devices, [*outputs, *inputs])

        def shardings(shapes: Sequence[Shape]) -> tuple[NamedSharding, ...]:
            return tuple(NamedSharding(mesh, chosen.spec(shape)) for shape in shapes)

        def on_shard(*shards: Array) -> tuple[Array, ...]:
            with jax.sharding.use_abstract_mesh(_NO_MESH):
                return tuple(launch(graph, chosen, shards, mesh))

        return mesh, on_shard, shardings(out_shapes), shardings(in_shapes)

    def factors(shapes: Sequence[Shape], prefix: str) -> tuple[ArrayMapping, ...]:
        # A broadcast, summed or viewed dimension has a factor that nothing else shares.
        return tuple(
            ArrayMapping(
                *(
                    f"d{d}" if (long_dims(shape) & shardable) >> d & 1 else f"{prefix}{i}_{d}"
                    for d in range(len(shape))
                )
            )
            for i, shape in enumerate(shapes)
        )

    @custom_partitioning
    def unpartitioned(*arrays: Array) -> tuple[Array, ...]:
        return tuple(whole(launch, call, arrays))

    rule = SdyShardingRule(factors(in_shapes, "in"), factors(out_shapes, "out"))
    unpartitioned.def_partition(partition, decode_shardings=False, sharding_rule=rule)
    with jax.sharding.use_abstract_mesh(_NO_MESH):
        return unpartitioned(*operands)


def _common_sharding(
    shape: Shape, shardable: Dims, devices: int, arrays: Sequence[Any]
) -> tuple[Any, Space]:
    """Shards each dimension as the largest array that shards it does, so that the least moves."""
    arrays = sorted(arrays, key=lambda array: -array.size)
    mesh, proposals = _as_mesh_axes(np.concatenate([_tiles(x, devices) for x in arrays]))
    partitions: list[Any] = [None] * len(shape)
    for (array, d), names in zip(product(arrays, range(len(shape))), proposals, strict=True):
        taken = {name for each in partitions for name in names_of(each)}
        # An uneven shard is padded, and its padding would enter the sums.
        while array.shape[d] % ways(mesh, names):
            names = names[:-1]
        if names and shardable >> d & 1 and partitions[d] is None and taken.isdisjoint(names):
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

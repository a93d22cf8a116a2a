"""Runs a fusion across devices: each launches its kernels on its own shard."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental.custom_partitioning import (
    ArrayMapping,
    SdyShardingRule,
    custom_partitioning,
)
from jax.sharding import AbstractMesh, NamedSharding

from jaxops.ir.domain import Dims, Shape, axes_of, dims_of, long_dims
from jaxops.jaxpr import compat
from jaxops.lowering.fusion import Fusion
from jaxops.lowering.launch import Launcher
from jaxops.lowering.space import Space, names_of, on_shards, ways

# Under a mesh with explicit axes JAX annotates each value, which is wrong for a single shard.
NO_MESH = AbstractMesh((), ())


def whole(launch: Launcher, fusion: Fusion, operands: Sequence[Array]) -> list[Array]:
    """For one device."""
    space = fusion.space._replace(partitions=(None,) * len(fusion.space.shape), mesh=None)
    return launch(fusion.graph(operands), space, operands)


def explicit(
    launch: Launcher, mesh: AbstractMesh, fusion: Fusion, operands: Sequence[Array]
) -> Any:
    """For a mesh whose types say how everything is sharded."""
    graph, space, masks = fusion.graph(operands), fusion.space, dict(fusion.masks_read)
    before = tuple(
        (space.mask_spec if i in masks else space.spec)(x.shape) for i, x in enumerate(operands)
    )
    after = [
        (space.mask_spec if j in dict(fusion.masks_written) else space.spec)(shape)
        for j, shape in enumerate(_output_shapes(fusion, operands))
    ]
    run = on_shards(lambda *shards: launch(graph, space, shards, mesh), mesh, before, after)
    return run(*space._replace(mesh=mesh).conform(operands, masks))


def automatic(launch: Launcher, devices: int, fusion: Fusion, operands: Sequence[Array]) -> Any:
    """For a mesh on which the compiler chooses shardings, and then calls `partition` back.

    A kernel shards no dimension from its first cut or reversed one on. It would have to gather
    those, where XLA's own slices send only what must move. So XLA's results are given as spare
    operands, for `partition` to choose, and the way that is not taken is dead code.
    """
    graph, space, count = fusion.graph(operands), fusion.space, len(operands)
    viewed = [d for view in graph.views for d in axes_of(view.unsharded)]
    outer = min(viewed, default=len(space.shape))
    shardable = graph.every & ~graph.domain.sequential & dims_of(range(outer))
    in_shapes, stored = [x.shape for x in operands], _output_shapes(fusion, operands)
    out_shapes, spares = stored, []
    if viewed and fusion.implementation is None:
        made = zip(stored, fusion.shapes_as_made(operands), strict=True)
        out_shapes = [_with_inner_axes_of(*each, outer) for each in made]
        results = replace(fusion, implementation="xla").by_xla(operands)
        spares = list(map(jnp.reshape, results, out_shapes))

    def partition(_: Any, inputs: Any, outputs: Any) -> Any:
        arrays = [(x, range(outer)) for x in (*outputs, *inputs[:count])]
        mesh, chosen = common_sharding(space.shape[:outer], shardable, devices, arrays)
        given = tuple(x.sharding for x in inputs)
        if spares and any(compat.tiles(x, devices)[outer:].any() for x in inputs):
            return mesh, lambda *shards: shards[count:], given[count:], given

        def shardings(shapes: Sequence[Shape]) -> tuple[NamedSharding, ...]:
            return tuple(NamedSharding(mesh, chosen.spec(shape[:outer])) for shape in shapes)

        def on_shard(*shards: Array) -> tuple[Array, ...]:
            inner = (None,) * (len(space.shape) - outer)
            with jax.sharding.use_abstract_mesh(NO_MESH):
                sharded = Space(space.shape, chosen.partitions + inner)
                return as_made(launch(graph, sharded, shards[:count], mesh))

        return mesh, on_shard, shardings(out_shapes), shardings(in_shapes) + given[count:]

    def as_made(results: Sequence[Array]) -> tuple[Array, ...]:
        pairs = zip(results, out_shapes, strict=True)
        return tuple(y.reshape(y.shape[:outer] + shape[outer:]) for y, shape in pairs)

    @custom_partitioning
    def unpartitioned(*arrays: Array) -> tuple[Array, ...]:
        return as_made(whole(launch, fusion, arrays[:count]))

    before, after = _factors(in_shapes, shardable, "in"), _factors(out_shapes, shardable, "out")
    rule = SdyShardingRule(before + after[: len(spares)], after)
    unpartitioned.def_partition(partition, decode_shardings=False, sharding_rule=rule)
    with jax.sharding.use_abstract_mesh(NO_MESH):
        return list(map(jnp.reshape, unpartitioned(*operands, *spares), stored))


def _output_shapes(fusion: Fusion, operands: Sequence[Array]) -> list[Shape]:
    return [aval.shape for aval in fusion.outputs([jax.typeof(x) for x in operands])]


def _with_inner_axes_of(shape: Shape, made: Shape, outer: int) -> Shape:
    """A sharding may not survive the split of an axis, so a spare result is not split."""
    tails = (made[k:] for k in range(len(made)))
    return shape[:outer] + next((x for x in tails if prod(x) == prod(shape[outer:])), shape[outer:])


def _factors(shapes: Sequence[Shape], shardable: Dims, prefix: str) -> tuple[ArrayMapping, ...]:
    """A broadcast, summed or viewed dimension has a factor that nothing else shares."""
    return tuple(
        ArrayMapping(
            *(
                f"d{d}" if (long_dims(shape) & shardable) >> d & 1 else f"{prefix}{i}_{d}"
                for d in range(len(shape))
            )
        )
        for i, shape in enumerate(shapes)
    )


def common_sharding(
    shape: Shape, shardable: Dims, devices: int, arrays: Sequence[tuple[Any, Sequence[int]]]
) -> tuple[Any, Space]:
    """Shards each dimension as the largest array that shards it does, so that the least moves.

    Each array comes with the dimensions that its first axes are.
    """
    arrays = sorted(arrays, key=lambda each: -each[0].size)
    tiles = [compat.tiles(x, devices)[: len(dims)] for x, dims in arrays]
    mesh, proposals = _as_mesh_axes(np.concatenate(tiles))
    partitions: list[Any] = [None] * len(shape)
    axes = (axis for x, dims in arrays for axis in zip(dims, x.shape, strict=False))
    for (d, extent), names in zip(axes, proposals, strict=True):
        taken = {name for each in partitions for name in names_of(each)}
        # An uneven shard is padded, and its padding would enter the sums.
        while extent % ways(mesh, names):
            names = names[:-1]
        if names and shardable >> d & 1 and partitions[d] is None and taken.isdisjoint(names):
            partitions[d] = names
    return mesh, Space(shape, tuple(partitions))


def _as_mesh_axes(tiles: np.ndarray) -> tuple[AbstractMesh, list[tuple[str, ...]]]:
    """The finest mesh that has these rows of tiles as products of its axes, and those axes.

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

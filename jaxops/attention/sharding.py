"""Runs an attention across devices, each of which takes some of the batch."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax import Array, lax
from jax.experimental.custom_partitioning import ArrayMapping, SdyShardingRule, custom_partitioning
from jax.sharding import NamedSharding, PartitionSpec

from jaxops.ir.domain import Axes, dims_of
from jaxops.jaxpr import compat
from jaxops.lowering.sharding import NO_MESH, common_sharding
from jaxops.lowering.space import mesh_of, names_of, on_shards, partitions_of, varying_alike

Function = Callable[..., Sequence[Array]]
Partitions = Mapping[int, Any]  # The mesh axes of each dimension that has some.


class Arrays(NamedTuple):
    """The dimensions of a function's operands and results, and those that may be sharded."""

    operands: Sequence[Axes]
    results: Sequence[Axes]
    shardable: Axes


def of_types(axes: Sequence[Axes], arrays: Sequence[Any]) -> tuple[Partitions, Any]:
    """With their mesh."""
    avals = [x if isinstance(x, jax.core.ShapedArray) else jax.typeof(x) for x in arrays]
    pairs = (zip(own, partitions_of(x), strict=False) for own, x in zip(axes, avals, strict=False))
    return {d: names for each in pairs for d, names in each if names}, mesh_of(avals)


def spec(partitions: Partitions, axes: Axes) -> PartitionSpec:
    return PartitionSpec(*map(partitions.get, axes))


def conformed(axes: Sequence[Axes], arrays: Sequence[Array]) -> list[Array]:
    """Sharded alike, and varying over the same manual axes. Their gradients are then summed."""
    partitions, mesh = of_types(axes, arrays)

    def sharded(x: Array, own: Axes) -> Array:
        is_so = all(p == partitions.get(d) for d, p in zip(own, partitions_of(x), strict=False))
        return x if is_so else jax.reshard(x, NamedSharding(mesh, spec(partitions, own)))

    return varying_alike(list(map(sharded, arrays, axes)))


def explicit(
    function: Function, arrays: Arrays, operands: Sequence[Array], even_if_replicated: bool = False
) -> list[Array]:
    """For a mesh whose types say how everything is sharded."""
    partitions, mesh = of_types(arrays.operands, operands)
    if not partitions and not even_if_replicated:
        return list(function(*operands))
    before, after = (tuple(spec(partitions, x) for x in side) for side in arrays[:2])
    placed = (jax.reshard(x, NamedSharding(mesh, p)) for x, p in zip(operands, before, strict=True))
    return list(on_shards(_summed(function, arrays, partitions), mesh, before, after)(*placed))


def automatic(
    function: Function,
    arrays: Arrays,
    operands: Sequence[Array],
    spares: Sequence[Array],
    devices: int,
) -> list[Array]:
    """For a mesh on which the compiler chooses shardings, and then calls `partition` back.

    The `spares` are XLA's own results. Those are taken if an operand is sharded along an axis that
    a kernel would have to gather. The way that is not taken is dead code.
    """
    count, every = len(operands), [*arrays.operands, *arrays.results]
    shapes = [x.shape for x in (*operands, *spares)]
    pairs = (zip(*each, strict=False) for each in zip(every, shapes, strict=True))
    extents = {d: n for each in pairs for d, n in each}

    def factors(i: int) -> list[str | None]:
        shared = {k: f"d{d}" for k, d in enumerate(every[i]) if d in arrays.shardable}
        return list(map(shared.get, range(len(shapes[i]))))

    def partition(_: Any, inputs: Any, outputs: Any) -> Any:
        placed = list(zip((*inputs[:count], *outputs), every, strict=True))
        shape = tuple(extents[d] for d in range(len(extents)))
        mesh, space = common_sharding(shape, dims_of(arrays.shardable), devices, placed)
        given = tuple(x.sharding for x in inputs)
        tiles = (
            zip(factors(i), compat.tiles(x, devices), strict=True) for i, x in enumerate(inputs)
        )
        if any(not factor and own.any() for each in tiles for factor, own in each):
            return mesh, lambda *shards: shards[count:], given[count:], given

        partitions = {d: names for d, names in enumerate(space.partitions) if names}
        before, after = (
            tuple(NamedSharding(mesh, spec(partitions, x)) for x in side) for side in arrays[:2]
        )

        def on_shard(*shards: Array) -> Sequence[Array]:
            with jax.sharding.use_abstract_mesh(NO_MESH):
                return _summed(function, arrays, partitions)(*shards[:count])

        return mesh, on_shard, after, before + given[count:]

    # An axis that cannot be sharded has a factor that only a spare shares with its result.
    mappings = tuple(
        ArrayMapping(*(x or f"own{i}_{k}" for k, x in enumerate(factors(i))))
        for i in range(len(every))
    )
    unpartitioned: Any = custom_partitioning(lambda *xs: tuple(function(*xs[:count])))
    rule = SdyShardingRule(mappings, mappings[count:])
    unpartitioned.def_partition(partition, decode_shardings=False, sharding_rule=rule)
    with jax.sharding.use_abstract_mesh(NO_MESH):
        return list(unpartitioned(*operands, *spares))


def _summed(function: Function, arrays: Arrays, partitions: Partitions) -> Function:
    """The gradient of an array that devices share is the sum of theirs."""

    def total(y: Array, axes: Axes) -> Array:
        names = tuple(x for d, own in partitions.items() if d not in axes for x in names_of(own))
        return lax.psum(y, names) if names else y

    return lambda *shards: tuple(map(total, function(*shards), arrays.results))

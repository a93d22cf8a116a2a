"""Masks as bytes, by XLA. A kernel does the same as it loads and stores, where it can.

XLA may slice, stack or send any residual, and does none of that reliably to elements that are
narrower than a byte. So a mask is an array of bytes, laid out as `Space.mask_shape` says.
"""

from collections.abc import Callable
from math import prod

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops.ir.types import U8, DType, bits
from jaxops.lowering.space import Space, mesh_of, on_shards


def pack(mask: Array, dtype: DType, space: Space) -> Array:
    """From a byte for each element."""

    def of_shard(mask: Array) -> Array:
        *rows, size = *mask.shape[: space.mask_axis], prod(mask.shape[space.mask_axis :])
        padding = [(0, 0, 0)] * len(rows) + [(0, -size % len(shifts), 0)]
        padded = lax.pad(mask.reshape(*rows, size), U8.type(0), padding)
        grouped = padded.reshape(*rows, padded.shape[-1] // len(shifts), len(shifts))
        return (grouped << np.reshape(shifts, (1,) * len(rows) + (1, -1))).sum(-1, dtype=U8)

    shifts = _shifts(dtype)
    return _on_shards(of_shard, mask, space, space.spec(mask.shape), space.mask_spec(mask.shape))


def unpack(packed: Array, dtype: DType, space: Space) -> Array:
    rows, mesh = packed.shape[:-1], mesh_of([jax.typeof(packed)])
    tail = space.shard(mesh).shape[space.mask_axis :]

    def of_shard(packed: Array) -> Array:
        *rows, count = packed.shape
        fields = packed[..., None] >> np.reshape(shifts, (1,) * len(rows) + (1, -1))
        elements = (fields & (1 << bits(dtype)) - 1).reshape(*rows, count * len(shifts))
        return elements[..., : prod(tail)].reshape((*rows, *tail))

    shifts, shape = _shifts(dtype), (*rows, *space.shape[space.mask_axis :])
    return _on_shards(of_shard, packed, space, space.mask_spec(shape), space.spec(shape))


def _shifts(dtype: DType) -> np.ndarray:
    return np.arange(0, 8, bits(dtype), dtype=U8)


def _on_shards(
    function: Callable[[Array], Array], x: Array, space: Space, before: jax.P, after: jax.P
) -> Array:
    if not any(space.partitions):
        return function(jnp.asarray(x))
    return on_shards(function, space.mesh or mesh_of([jax.typeof(x)]), (before,), after)(x)

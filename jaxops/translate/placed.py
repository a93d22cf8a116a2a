"""Brings an array to the rank of a space, and back. To XLA neither moves anything."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import jax
import numpy as np
from jax import Array, lax
from jax.sharding import PartitionSpec

from jaxops.ir.domain import Axes, Shape, axes_of, long_dims
from jaxops.ir.views import Window
from jaxops.jaxpr.flat import Equation
from jaxops.lowering.space import partitions_of


class Placed(NamedTuple):
    shape: Shape  # With the rank of the space.
    order: Axes = ()  # Of its axes in the array itself, unless they are in order.
    windows: tuple[
        Window, ...
    ] = ()  # Where a slice has taken a part that is no set of unrolled indices.
    # Each use of a table is an operand of its own, since no kernel adds two gradients of one.
    use: Equation | None = None

    @classmethod
    def along(cls, rank: int, axes: Sequence[tuple[int, int]]) -> Placed:
        """From the dimension and the extent of each sub-axis. Unrolled ones may share one."""
        shape = tuple(prod(n for e, n in axes if e == d) for d in range(rank))
        own = iter(dict.fromkeys(d for d, _ in axes))
        order = tuple(next(own) if n != 1 else d for d, n in enumerate(shape))
        return cls(shape, order if list(order) != sorted(order) else ())

    def to_space(self, x: Array) -> Array:
        shape = list(self.shape)
        for d, length, _ in self.windows:
            shape[d] = length
        if not self.order:
            return reshaped(x, tuple(shape))
        x = reshaped(x, tuple(shape[d] for d in self.order))
        return lax.transpose(x, np.argsort(self.order).tolist())

    def from_space(self, x: Array, shape: Shape) -> Array:
        """The inverse, but for what lies outside the windows."""
        return reshaped(self.in_own_order(x), shape)

    def in_own_order(self, x: Array) -> Array:
        if self.windows:
            starts = {d: start for d, _, start in self.windows}
            corner = [starts.get(d, 0) for d in range(x.ndim)]
            x = lax.slice(x, corner, np.add(corner, self.shape).tolist())
        return lax.transpose(x, self.order) if self.order else x


def reshaped(x: Array, shape: Shape) -> Array:
    """No sharded axis is split or merged, but JAX does not work that out."""
    partitions = partitions_of(x)
    if not any(partitions) or [n for n in x.shape if n != 1] == [n for n in shape if n != 1]:
        return lax.reshape(x, shape)
    by_place = {prod(x.shape[:d]): partitions[d] for d in axes_of(long_dims(x.shape))}
    spec = [by_place.get(prod(shape[:d])) if n != 1 else None for d, n in enumerate(shape)]
    sharding = jax.typeof(x).sharding.update(spec=PartitionSpec(*spec))
    return lax.reshape(x, shape, out_sharding=sharding)

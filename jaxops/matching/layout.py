"""Numbers an excerpt's dimensions, and chooses arrays that a kernel can take as they lie.

It looks through the reshapes, transposes and repetitions beside the products, so that none of
those moves anything.
"""

from collections.abc import Iterator, Sequence
from math import prod
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops.attention import pointwise
from jaxops.ir.domain import Axes, Shape
from jaxops.ir.graph import UnsupportedError
from jaxops.ir.types import F32, FLOATS, DType
from jaxops.lowering.space import partitions_of, ways
from jaxops.matching.excerpt import Excerpt, Use, related, without
from jaxops.matching.precision import widens
from jaxops.matching.search import Function
from jaxops.translate.axes import SubAxis, fresh
from jaxops.translate.inference import distinct
from jaxops.translate.placed import reshaped
from jaxops.translate.primitives import Kind, is_a

LONG = 512  # So many queries fill their tiles well. What else they vary along counts as batch.

Order = list[SubAxis]


class Arrangement(NamedTuple):
    """How a kernel sees an array: its axes in this order, and then its features as one."""

    use: Use
    order: Order
    features: Order | None = None

    @property
    def moves(self) -> bool:
        """Whether XLA has to transpose the array for that."""
        return self.order + (self.features or []) != self.use.own

    @property
    def shape(self) -> Shape:
        width = [] if self.features is None else [prod(_extents(self.features))]
        return *_extents(self.order), *width

    def of(self, x: Array) -> Array:
        own = self.use.own
        x = reshaped(x, _extents(own))
        x = lax.transpose(x, [own.index(each) for each in self.order + (self.features or [])])
        return reshaped(x, self.shape)

    def back(self, y: Array) -> Array:
        """The inverse. It repeats the array along any axis that the order lacks."""
        own, have, aval = self.use.own, self.order + (self.features or []), self.use.var.aval
        y = lax.transpose(reshaped(y, _extents(have)), [have.index(x) for x in own if x in have])
        y = lax.expand_dims(y, [i for i, each in enumerate(own) if each not in have])
        y = reshaped(jnp.broadcast_to(y, _extents(own)), aval.shape).astype(aval.dtype)
        return y if partitions_of(y) == partitions_of(aval) else jax.reshard(y, aval.sharding)


class Layout:
    """
    Attributes:
        factors: The queries, the keys and the values.
        results: The second product's, and what is made of it by moving its elements.
        rows, dimensions: The batch and the queries; and those and the keys.
    """

    def __init__(self, excerpt: Excerpt, function: Function, dtype: DType) -> None:
        self._excerpt, self._function = excerpt, function
        sources = [list(self._sources(each, dtype)) for each in excerpt.factors]
        results = list(self._moved(excerpt.result))
        self.keys, features = excerpt.keys, excerpt.features
        outside = without(excerpt.factors[2].own, excerpt.weights_axes)
        k = self._matrix(sources[1], features, self.keys)
        v = self._matrix(sources[2], outside, self.keys)
        q = self._matrix(sources[0], features, [])
        floats = (set(x.own) for x in excerpt.leaves.values() if x.var.aval.dtype in FLOATS)
        biases = [each for each in floats if each & set(self.keys)]
        self.queries = _best_run(q.order, {*k.order, *v.order}, biases)
        self.factors = [q, k, v]

        self._results, self._outside = results, outside

    def finish(self, used: Sequence[SubAxis]) -> None:
        """Once it is known along which axes the kernel's other operands vary."""
        q, k, v = self.factors
        present = {*q.order, *k.order, *v.order, *used}
        own = [x for x in distinct(self._excerpt.result.placing) if x in present]
        if not present <= {*own, *self.keys}:
            raise UnsupportedError("its scores vary along an axis that its result lacks")
        suits = (x.own for x in self._results[::-1] if _suits(x.own, self._outside, self.queries))
        like = next(suits, None) or [*without(own, q.order), *q.order]
        order = [each for each in like if each in own]
        self.results = [Arrangement(use, order, self._outside) for use in self._results]
        self.rows = [*without(order, self.queries), *self.queries]
        self.dimensions = self.rows + self.keys

    def numbers(self, order: Order) -> Axes:
        return tuple(map(self.dimensions.index, order))

    def extra(self, use: Use) -> Arrangement:
        """A kernel's threads read neighbouring keys, so those must be innermost."""
        keys = [each for each in self.keys if each in distinct(use.placing)]
        return Arrangement(use, without(use.own, keys) + keys)

    def require_shardable(self, arrays: Sequence[Arrangement], shardable: Axes) -> None:
        """Each explicitly sharded axis must be sharded alike everywhere, and start with a batch."""
        allowed, found = [self.dimensions[d] for d in shardable], dict[SubAxis, object]()
        for var, placing in (each.use for each in arrays):
            for axis, names in zip(placing, partitions_of(var.aval), strict=True):
                for part in Use(var, [axis]).own[:1] if names else ():
                    is_even = part.extent % ways(var.aval.sharding.mesh, names) == 0
                    if part not in allowed or not is_even or found.setdefault(part, names) != names:
                        raise UnsupportedError("it is sharded along more than its batch and heads")
        if len(set(found.values())) < len(found):
            raise UnsupportedError("it is sharded along more than its batch and heads")

    def _sources(self, use: Use, dtype: DType) -> Iterator[Use]:
        """A product's operand, and then the arrays that hold the same numbers."""
        while True:
            yield use
            maker = self._function.makers.get(use.var)
            if maker is None or not (
                is_a(maker, pointwise.REARRANGING) or (widens(maker) and dtype != F32)
            ):
                return
            if (operands := self._excerpt.operands_of(use)) is None:
                return
            (use,) = operands

    def _moved(self, use: Use) -> Iterator[Use]:
        while True:
            yield use
            reader, *others = self._function.readers[use.var] or [None]
            if others or reader is None or not is_a(reader, Kind.RESHAPE | Kind.TRANSPOSE):
                return
            after = Use(reader.outputs[0], fresh(reader.outputs[0].aval.shape))
            if not related(reader, [use.placing, after.placing]):
                return
            use = after

    def _matrix(self, sources: Sequence[Use], features: Order, rows: Order) -> Arrangement:
        """The earliest source that suits, or else the earliest that XLA can transpose."""
        whole = [x for x in sources[::-1] if {*features, *rows} <= set(distinct(x.placing))]
        # A product can write its result in another order.
        is_free = is_a(self._function.makers.get(whole[0].var), Kind.PRODUCT)
        smallest = [x for x in whole if len(x.own) == len(whole[0].own)] if is_free else whole[:1]
        if use := next((x for x in smallest if _suits(x.own, features, rows)), None):
            return Arrangement(use, without(use.own, features), features)
        return Arrangement(whole[0], without(whole[0].own, features + rows) + rows, features)


def _extents(order: Order) -> tuple[int, ...]:
    return tuple(each.extent for each in order)


def _suits(own: Order, features: Order, rows: Order) -> bool:
    start = own.index(rows[0]) if rows else 0
    return own[len(own) - len(features) :] == features and own[start : start + len(rows)] == rows


def _best_run(order: Order, others: set[SubAxis], biases: Sequence[set[SubAxis]]) -> Order:
    """Of neighbours that only the queries have: the fewest that are long, or else the longest.

    A bias has all of them or none, since a kernel sums its gradient over the batch alone.
    """
    runs = (order[i:j] for j in range(len(order), 0, -1) for i in range(j))
    own = [run for run in runs if others.isdisjoint(run)]
    own = [run for run in own if all(x.isdisjoint(run) or x.issuperset(run) for x in biases)]
    if not own:
        raise UnsupportedError("it has a single query, which XLA does as well")
    return max(
        own, key=lambda run: (min(prod(_extents(run)), LONG), -len(run), prod(_extents(run)))
    )

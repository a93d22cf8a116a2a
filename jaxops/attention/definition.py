"""An attention: what its kernels compute, and the same in JAX's own operations."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops.attention import pointwise
from jaxops.attention.scoring import Scoring
from jaxops.cuda.attention.kernel import Sizes
from jaxops.ir.domain import Axes
from jaxops.ir.types import BF16, F32, HALVES, DType

FACTORS = 3  # The first inputs: the queries, the keys and the values. The extras follow.
RESULT, MOST, TOTAL, REMAINDER = range(4)  # The outputs.
MOVED = RESULT, TOTAL  # Those that have derivatives.


@dataclass(frozen=True)
class Attention:
    """Its first output is the weighted sum of the values. With a softmax it also gives each query's
    greatest score, which has no derivative, and the sum of the exponentials after that shift.

    The scores have numbered dimensions. Any that count neither queries nor keys are the *batch*.
    Each array keeps its own order, and has an axis for each dimension that it varies along. The
    factors and the first output then have their width, and their rows' axes stand side by side.

    Attributes:
        axes: The dimensions of each input.
        result_axes, dtype: Of the first output.
        empty_is_nan: Whether a query whose sum is 0 gives NaN, or zeros.
    """

    scoring: Scoring
    queries: Axes
    keys: Axes
    axes: tuple[Axes, ...]
    result_axes: Axes
    dtype: DType
    empty_is_nan: bool

    @property
    def has_softmax(self) -> bool:
        return self.scoring.weigh is not None

    @property
    def rank(self) -> int:
        return len(self.result_axes) + len(self.keys)

    @property
    def row_axes(self) -> Axes:
        return *(d for d in self.result_axes if d not in self.queries), *self.queries

    @property
    def shardable(self) -> Axes:
        """The dimensions along which a device can take its share with no word from the others."""
        graphs = filter(None, (self.scoring.score_graph, self.scoring.weigh_graph))
        counted = {d for x in graphs for k, d in enumerate(self.queries, 1) if k in x.loads}
        return tuple(d for d in self.result_axes if d not in counted)

    def sizes(self, inputs: Sequence[Any]) -> Sizes:
        arrays = zip(self.axes, inputs, strict=False)
        extents = {d: n for axes, x in arrays for d, n in zip(axes, x.shape, strict=False)}
        _, k, v = inputs[:FACTORS]
        shape = tuple(extents[d] for d in range(self.rank))
        return Sizes(shape, self.queries, self.keys, k.dtype, k.shape[-1], v.shape[-1])

    def outputs(self, saves: bool = False) -> list[tuple[Axes, DType]]:
        """With `saves`, the last is what rounding took from the first, for the backward pass."""
        rows = [(self.row_axes, F32)] * 2 * self.has_softmax
        is_rounded = saves and self.has_softmax and self.dtype in HALVES
        return [(self.result_axes, self.dtype), *rows, *[(self.result_axes, BF16)] * is_rounded]

    def batched(self, places: Sequence[int | None]) -> Self:
        """With one more dimension: at these places in the inputs, and first in the outputs."""
        axes = (
            x if at is None else (*x[:at], self.rank, *x[at:])
            for x, at in zip(self.axes, places, strict=True)
        )
        return replace(self, axes=tuple(axes), result_axes=(self.rank, *self.result_axes))

    def by_xla(self, *inputs: Array) -> list[Array]:
        """It stores the scores, in the types that the user's code gave them."""
        (q, k, v, *extras), (q_axes, k_axes, v_axes, *extra_axes) = inputs, self.axes
        extents, space, width = self.sizes(inputs).extents, self.row_axes + self.keys, (self.rank,)
        score, weigh = self.scoring.score, self.scoring.weigh

        def in_space(x: Array, axes: Axes) -> Array:
            x = lax.transpose(x, np.argsort([space.index(d) for d in axes]).tolist())
            return lax.expand_dims(x, [i for i, d in enumerate(space) if d not in axes])

        def whole(x: Array) -> Array:
            return jnp.broadcast_to(x, [extents[d] for d in space])

        others = [in_space(lax.iota("int32", extents[d]), (d,)) for d in self.queries + self.keys]
        others += map(in_space, extras, extra_axes)
        own = tuple(d for d in space if d in q_axes + k_axes)
        products = _product(q, q_axes + width, k, k_axes + width, own, score.inputs[0].aval.dtype)
        (weights,), rows = pointwise.run(score, [in_space(products, own), *others]), []
        if weigh is not None:
            scores = whole(weights.astype(weigh.inputs[0].aval.dtype))
            along = tuple(range(len(self.row_axes), len(space)))
            most = lax.stop_gradient(scores.max(along, keepdims=True))
            exponentials = lax.exp(scores - jnp.where(most == -np.inf, 0, most))
            terms = pointwise.run(weigh, [exponentials, *others])[1]
            total = terms.sum(along, F32, keepdims=True)
            divisor = total if self.empty_is_nan else jnp.where(total == 0, 1, total)
            weights = pointwise.run(weigh, [exponentials / divisor.astype(most.dtype), *others])[0]
            rows = [lax.squeeze(x, along).astype(F32) for x in (most, total)]
        weights, result_axes = whole(weights).astype(v.dtype), self.result_axes + width
        return [_product(weights, space, v, v_axes + width, result_axes, self.dtype), *rows]


def _product(a: Array, a_axes: Axes, b: Array, b_axes: Axes, axes: Axes, dtype: DType) -> Array:
    wide = dtype if dtype == a.dtype else F32
    options: dict[str, Any] = {"precision": lax.Precision.DEFAULT, "preferred_element_type": wide}
    with jax.numpy_dtype_promotion("standard"):
        return jnp.einsum(a, a_axes, b, b_axes, axes, **options).astype(dtype)

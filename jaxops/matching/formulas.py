"""Traces an excerpt's work on each score as a `Scoring`, and finds the arrays that it reads."""

import contextlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
from jax import Array

from jaxops.attention.folding import Folder
from jaxops.attention.holes import Holes
from jaxops.attention.scoring import Scoring, graph_of
from jaxops.ir.graph import Graph, UnsupportedError
from jaxops.ir.types import F16, I32, DType
from jaxops.jaxpr import flat
from jaxops.jaxpr.fingerprint import IncomparableError, fingerprint
from jaxops.jaxpr.flat import Var
from jaxops.lowering.sharding import NO_MESH
from jaxops.matching.excerpt import Excerpt, Leaf, without
from jaxops.matching.layout import Layout
from jaxops.matching.softmax import Softmax, evaluator
from jaxops.translate import limits

Shared = dict[Hashable, Any]  # What equal layers have in common.
TOO_MUCH = "the work on its scores would not fit in one kernel"


class Formulas:
    """
    Attributes:
        leaves: The excerpt's inputs that are extras.
        counted: The batch's axes along which an iota counts. Their coordinates are extras too.
    """

    def __init__(self, excerpt: Excerpt, softmax: Softmax | None, layout: Layout) -> None:
        self._excerpt, self._softmax = excerpt, softmax
        self._coordinates = layout.queries + layout.keys
        ends = softmax.work_on_each_score if softmax else [excerpt.weights]
        joined = {
            x for each in flat.needed(ends) if each.name == "concatenate" for x in each.inputs
        }
        sinks = joined - excerpt.wide
        read = {*ends, *(var for each in flat.needed(ends, sinks) for var in each.inputs)} - sinks
        self.leaves = [var for var in excerpt.leaves if var in read]
        counted = (x for var in excerpt.iotas if var in read for x in excerpt.counted(var))
        self.counted = without(dict.fromkeys(counted), self._coordinates)
        if len(self.leaves) > limits.LOADS:
            raise UnsupportedError(TOO_MUCH)

    def scoring(self, dtype: DType, shared: Shared) -> Scoring:
        """For products of this type."""
        softmax = self._softmax
        score = self._score(softmax.score if softmax else self._excerpt.weights)
        weigh = softmax and self._traced(softmax.weigh, softmax.weights.exponential)
        key: Hashable = self
        with contextlib.suppress(IncomparableError):
            key = tuple(x and fingerprint(x, source=lambda _: None) for x in (score, weigh))
        if key not in shared:
            shared[key] = _within_limits(score, weigh)
        if softmax:
            self._require_as_safe(softmax, shared[key], dtype)
        return shared[key]

    def _require_as_safe(self, softmax: Softmax, scoring: Scoring, dtype: DType) -> None:
        """A kernel shifts by the greatest score, and rounds the weights before it divides them."""
        others = (graph_of(self._score(x)) for x in softmax.maxima if x is not softmax.score)
        if not all(_are_equal(scoring, each) for each in others):
            raise UnsupportedError("its maximum is not that of the scores that it exponentiates")
        holes = Holes(scoring, lambda _: False)
        shifts_alike = softmax.is_standard and softmax.maxima and softmax.terms[0].only_masks
        if not ((shifts_alike and dtype != F16) or holes.sums_every_score):
            raise UnsupportedError("its sum leaves out scores that its maximum does not")
        if dtype == F16 and not holes.weights_fit_float16:
            raise UnsupportedError("its weights might overflow float16 before their division")

    def _score(self, var: Var) -> Any:
        excerpt = self._excerpt

        def score(product: Array, leaf: Leaf) -> list[Array]:
            for scale, factor in excerpt.scales:
                product = scale(product, evaluator(excerpt, {}, leaf)(factor).astype(product.dtype))
            return [evaluator(excerpt, {excerpt.product: product}, leaf)(var)]

        return self._traced(score, excerpt.product)

    def _traced(self, function: Callable[[Array, Leaf], Sequence[Array]], first: Var) -> Any:
        """As a jaxpr of scalars."""
        inputs: list[Any] = [*self._coordinates, *self.leaves, *self.counted]

        def of_scalars(x: Array, *args: Array) -> Sequence[Array]:
            value_of = dict(zip(inputs, args, strict=True)).__getitem__
            return function(x, self._excerpt.leaf(value_of, value_of))

        types = (x.aval.dtype if isinstance(x, Var) else I32 for x in (first, *inputs))
        with jax.sharding.use_abstract_mesh(NO_MESH):
            return jax.make_jaxpr(of_scalars)(*(jax.ShapeDtypeStruct((), x) for x in types))


def _within_limits(score: Any, weigh: Any) -> Scoring:
    """Both the functions and their derivatives must fit a kernel."""
    try:
        scoring = Scoring(score, weigh)
        gradient = scoring.every_gradient
    except Exception as error:  # A user's rule may raise, which matters only if it is needed.
        raise UnsupportedError(str(error).partition("\n")[0]) from None
    if gradient.cost > limits.COST:
        raise UnsupportedError(TOO_MUCH)
    return scoring


def _are_equal(scoring: Scoring, other: Graph) -> bool:
    folder = Folder()
    loads = [folder.load(i, x.aval.dtype, 0) for i, x in enumerate(scoring.score.inputs)]
    return len({folder.apply(x, loads)[0].number for x in (scoring.score_graph, other)}) == 1

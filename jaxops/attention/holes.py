"""The functions of one score that fill the holes of the templates in lib/attention."""

import functools
from collections.abc import Callable, Sequence
from math import frexp, inf

import numpy as np

from jaxops.attention import masks
from jaxops.attention.folding import Folder, without_factor
from jaxops.attention.masks import Mask
from jaxops.attention.scoring import Scoring
from jaxops.cuda.attention.kernel import PARAMETERS, Hole
from jaxops.ir import scalar
from jaxops.ir.graph import Graph, Op, Value, only_in_a_kernel
from jaxops.ir.types import BOOL, F16, F32

_PROBABILITY = Op("softmax", "probability({args})", only_in_a_kernel, "attention/softmax.cuh", 2)
_SCALED_LESS = Op("", "fmaf({0}, {1}, -{2})", only_in_a_kernel)


class Holes:
    """
    Args:
        is_shared: Whether several batches share all that a graph reads. A bias is searched for dead
            tiles only then, since that is one more pass over it.
    """

    def __init__(self, scoring: Scoring, is_shared: Callable[[Graph], bool]) -> None:
        self._scoring, self._folder = scoring, Folder()
        types = [F32] * len(PARAMETERS) + [x.aval.dtype for x in scoring.score.inputs[1:]]
        loads = [self._folder.load(i, dtype, 0) for i, dtype in enumerate(types)]
        self._x, self._most, self._log2_total, self._mean, self._g, *self._others = loads
        (self._score,) = self._folder.apply(scoring.score_graph, [self._x, *self._others])

        self.mask: Mask | None
        if scoring.weigh is None:
            operands = [self._x, *self._others, self._score, self._mean, self._g]
            gradients = self._folder.apply(scoring.every_gradient, operands)[:-1]
            self.mask = masks.of_weights(self._score, self._x, gradients)
        else:
            self.mask = masks.of_scores(self._score, self._x)
        if scoring.weigh and not self.mask and (mask := masks.of_bias(self._score, self._x)):
            self.mask = mask if is_shared(self._folder.graph_of([mask.is_dead])) else None

    @property
    def numbers(self) -> dict[str, bool | float]:
        may_starve = bool(self.mask and self.mask.ceiling > -inf)
        return {
            "has_softmax": self._scoring.weigh is not None,
            "may_starve": may_starve,
            "dead": self.mask.ceiling if self.mask and may_starve else 0.0,
        }

    @functools.cached_property
    def masked(self) -> Hole:
        """A mask that needs a check reads one more extra: whether the check has failed."""
        assert self.mask is not None
        is_dead = self.mask.is_dead
        is_mixed = is_dead if self.mask.truths else self._folder.constant(False, BOOL)
        if self.mask.needs_check:
            has_failed = self._folder.load(len(PARAMETERS) + len(self._others), BOOL, 0)
            is_dead = scalar.AND_NOT(is_dead, has_failed)
        return Hole(*[self._folder.graph_of([is_dead, is_mixed])] * 2)

    @functools.cached_property
    def sums_every_score(self) -> bool:
        """Whether the softmax's sum leaves out nothing but scores of -inf."""
        term = self._weighed(self._x)[1]
        is_infinite = self.mask and self.mask.ceiling == -inf
        return (self._plain([term])[0] if is_infinite else term).number == self._x.number

    @property
    def weights_fit_float16(self) -> bool:
        """For an exponential of 1, which is the greatest."""
        largest = float(np.finfo(F16).max)
        weight = self._weighed(self._x.constant(1))[0]
        return masks.ceiling(weight, lambda x: largest if x.dtype == F16 else inf) <= 1.01 * largest

    def forward(self) -> tuple[dict[str, Hole], float]:
        """With the factor that the plain score leaves out."""
        if self._scoring.weigh is None:
            return {"score": self._hole([self._score])}, 1.0
        rest, factor = without_factor(self._plain([self._score])[0])
        score = Hole(*(self._folder.graph_of([x]) for x in (self._score, rest)))
        return {"score": score, "weight_and_term": self._hole(self._weighed(self._x))}, factor

    def backward(self, extras: Sequence[int], with_slopes: bool) -> tuple[dict[str, Hole], float]:
        """With the factor that the product's gradient leaves out.

        Args:
            extras: Those of the other inputs whose gradients are wanted.
            with_slopes: Whether their terms are followed by the derivative of each by the row's
                mean, and then by the score's gradient.
        """
        weight = probability = self._score
        if self._scoring.weigh is not None:
            probability = _PROBABILITY(scalar.SUB(self._score, self._most), self._log2_total)
            weight = self._weighed(probability)[0]
        known = [self._x, *self._others, probability]
        graph = self._scoring.gradient_graph(tuple(extras))

        def gradients(mean: Value, g: Value) -> list[Value]:
            linear = range(len(known) - 1, len(known) + 2)
            return self._folder.apply(graph, [*known, mean, g], unrounded=linear)

        gradient, *terms, of_score = gradients(self._mean, self._g)
        if with_slopes:
            terms += [*gradients(self._g.constant(1), self._g.constant(0))[1:-1], of_score]
        rest, factor = without_factor(gradient)
        return {"weight": self._hole([weight]), "gradient": self._hole([rest, *terms])}, factor

    def _weighed(self, exponential: Value) -> list[Value]:
        assert self._scoring.weigh_graph is not None
        return self._folder.apply(self._scoring.weigh_graph, [exponential, *self._others], [0])

    def _plain(self, results: Sequence[Value]) -> list[Value]:
        return self._folder.assuming(results, self.mask.truths if self.mask else {})

    def _hole(self, results: Sequence[Value]) -> Hole:
        graphs = map(self._folder.graph_of, (results, self._plain(results)))
        return Hole(*map(_with_exact_products_fused, graphs))


def _with_exact_products_fused(graph: Graph) -> Graph:
    """A product with a power of two is not rounded, so a multiply-add gives the same bits."""

    def rule(_: object, n: int, args: Sequence[Value]) -> Value | None:
        if graph.nodes[n].op is not scalar.SUB:
            return None
        rest, factor = without_factor(args[0])
        is_exact = factor < 1 and frexp(factor)[0] == 0.5
        return _SCALED_LESS(rest, rest.constant(factor), args[1]) if is_exact else None

    return graph.rewritten(rule)

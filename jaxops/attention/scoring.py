"""What lies between the two products, as functions of one score."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops.attention import pointwise
from jaxops.autodiff.jvp import replacing
from jaxops.ir.graph import Graph
from jaxops.ir.types import F32, FLOATS
from jaxops.jaxpr import flat
from jaxops.passes import pipeline
from jaxops.passes.facts import Facts
from jaxops.translate.translate import translate


class Scoring:
    """Two jaxprs of scalars. After its first input, each takes the coordinates of the query and the
    key, and an element of each *extra* array, such as a mask or a bias.

    Attributes:
        score: From the product of a query and a key.
        weigh: From the score's exponential, to its weight and to its term of the softmax's sum. It
            is linear, as dropout is. Without a softmax it is None, and the score is the weight.
    """

    def __init__(self, score: Any, weigh: Any | None) -> None:
        self.score = flat.flatten(score)
        self.weigh = flat.flatten(weigh) if weigh else None
        self.score_graph = graph_of(score)
        self.weigh_graph = graph_of(weigh) if weigh else None
        self._gradients: dict[tuple[int, ...], Graph] = {}

    def gradient_graph(self, moving: tuple[int, ...]) -> Graph:
        """To the gradients of the product, of these among the other inputs, and of the score. After
        the inputs, it takes the probability, the row's mean, and the gradient of the weight."""
        if moving not in self._gradients:
            avals = [x.aval for x in self.score.inputs] + [jax.ShapeDtypeStruct((), F32)] * 3
            gradient = functools.partial(self._gradient, moving)
            self._gradients[moving] = graph_of(jax.make_jaxpr(gradient)(*avals))
        return self._gradients[moving]

    @property
    def every_gradient(self) -> Graph:
        others = enumerate(self.score.inputs[1:])
        return self.gradient_graph(tuple(i for i, x in others if x.aval.dtype in FLOATS))

    def _gradient(self, moving: Sequence[int], product: Array, *args: Array) -> list[Array]:
        *others, probability, mean, g = args

        def pulled(body: flat.Flat, first: Array, cotangents: Sequence[Array]) -> list[Array]:
            def function(x: Array, *changed: Array) -> list[Array]:
                ys = pointwise.run(body, [x, *replacing(others, moving, changed)])
                return [jnp.asarray(y, F32) for y in ys]

            x = first.astype(body.inputs[0].aval.dtype)
            gradients = jax.vjp(function, x, *(others[i] for i in moving))[1](list(cotangents))
            return [each.astype(F32) for each in gradients]

        if self.weigh is None:
            return [*pulled(self.score, product, [g]), g]
        centred, *direct = pulled(self.weigh, probability, [g, -mean])
        first, *indirect = pulled(self.score, product, [of_score := probability * centred])
        return [first, *map(lax.add, direct, indirect), of_score]


def graph_of(closed: Any) -> Graph:
    graph = translate(flat.flatten(closed, flat.any_body), ())
    return pipeline.run(pipeline.Phase.ARITHMETIC, graph, Facts(is_formula=True))

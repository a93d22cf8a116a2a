"""Takes an excerpt apart into what a kernel does to each score, and what is done to each row.

A kernel knows one softmax, with a row's own maximum and sum. Any other shift or divisor, such as a
sink gives, only scales the row. That scale is the user's own weight for the greatest score.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxops.attention import pointwise
from jaxops.ir.graph import UnsupportedError
from jaxops.ir.types import BOOL, F32, FLOATS
from jaxops.jaxpr.flat import Equation, Var
from jaxops.matching.excerpt import Excerpt, Leaf


class Chain(NamedTuple):
    """The way from an exponential to a value that is linear in it.

    Attributes:
        factors: The equations that scale it by something from outside, the last first.
        scales: Those that scale it by a row's statistics.
        masks_last: Whether it may be set to 0 after all of those, even if it is NaN.
    """

    end: Var
    exponential: Var
    factors: list[Equation]
    scales: list[Equation]
    masks_last: bool

    @property
    def only_masks(self) -> bool:
        """Whether each of its factors is 0 or 1."""
        return all(x.name == "select_n" or any(map(_is_truth, x.inputs)) for x in self.factors)


class Softmax:
    """
    Attributes:
        score: What it shifts and exponentiates.
        maxima: What it takes maxima of, likewise. Those must be equal to it.
        weights, terms: The ways to the second product, and to its sums.
    """

    def __init__(self, excerpt: Excerpt) -> None:
        self._excerpt = excerpt
        reductions = [_maker(var) for var in excerpt.outputs]
        self.weights = self._chain(excerpt.weights)
        self.terms = [self._chain(x.inputs[0]) for x in reductions if x.name == "reduce_sum"]
        self.score = self._unshifted(_maker(self.weights.exponential))
        self.maxima = [self._unshifted(x) for x in reductions if x.name == "reduce_max"]
        if any(self._unshifted(_maker(each.exponential)) is not self.score for each in self.terms):
            raise UnsupportedError("it exponentiates its scores in two ways")
        if len({tuple(each.factors) for each in self.terms}) > 1:
            raise UnsupportedError("it sums its weights in two ways")

    @property
    def is_standard(self) -> bool:
        """Whether the weights are the exponentials over their sum, so that the row's scale is 1."""
        if [each.name for each in self.weights.scales] != ["div"] or self._has_sink:
            return False
        total = _maker(self._root(self.weights.scales[0].inputs[1]))
        terms = next((x for x in self.terms if x.end is total.inputs[0]), None)
        return bool(terms and terms.exponential is self.weights.exponential and not terms.scales)

    @property
    def work_on_each_score(self) -> list[Var]:
        """The values that a kernel must work out, beyond the softmax itself."""
        factors = (each for chain in (self.weights, *self.terms) for each in chain.factors)
        outside = (x for each in factors for x in each.inputs if x not in self._excerpt.wide)
        return [self.score, *self.maxima, *outside]

    @property
    def _has_sink(self) -> bool:
        return any(
            var.producer and var.producer.name == "concatenate" for var in self._excerpt.wide
        )

    def _main(self, equation: Equation) -> Var:
        """Its operand that follows from the scores."""
        wide = [var for var in equation.inputs if var in self._excerpt.wide]
        if len(wide) != 1:
            raise UnsupportedError(
                f"its softmax is not linear after the exponential: {equation.label}"
            )
        return wide[0]

    def _root(self, var: Var, ignores_gradient: bool = False) -> Var:
        while var.producer and (
            _keeps_value(var.producer)
            or (ignores_gradient and var.producer.name == "stop_gradient")
        ):
            is_join = var.producer.name == "concatenate"
            var = self._main(var.producer) if is_join else var.producer.inputs[0]
        return var

    def _chain(self, end: Var) -> Chain:
        factors: list[Equation] = []
        scales: list[Equation] = []
        var, masks_last = self._root(end), False
        while not var.producer or var.producer.name != "exp":
            if (step := var.producer) is None:
                raise UnsupportedError("it reduces its scores, and that is no softmax")
            main = self._main(step)
            others = [x for x in step.inputs if x is not main]
            is_mask = step.name == "select_n" and len(others) == 2 and pointwise.is_zero(others[1])
            if not (is_mask or step.name == "mul" or (step.name, step.inputs[0]) == ("div", main)):
                raise UnsupportedError(
                    f"its softmax is not linear after the exponential: {step.label}"
                )
            if self._excerpt.narrow.isdisjoint(others):
                factors.append(step)
                masks_last |= not scales and (is_mask or _is_truth(others[0]))
            else:
                scales.append(step)
            var = self._root(main)
        return Chain(end, var, factors, scales, masks_last)

    def _is_shifted(self, var: Var) -> bool:
        pending, seen = [var], set()
        while pending:
            if (each := pending.pop()) in self._excerpt.narrow:
                return True
            if each in self._excerpt.wide and each.producer and each not in seen:
                seen.add(each)
                pending += each.producer.inputs
        return False

    def _unshifted(self, reader: Equation) -> Var:
        """The score that an exponential or a maximum takes, without any shift of its row."""
        is_maximum = reader.name == "reduce_max"
        var = self._root(reader.inputs[0], is_maximum)
        while self._is_shifted(var):
            step = _maker(var)
            main = self._main(step)
            is_shift = step.name == "add" or (step.name, step.inputs[0]) == ("sub", main)
            if not is_shift or self._excerpt.narrow.isdisjoint(step.inputs):
                raise UnsupportedError(f"{step.label} lies between its shift and its exponential")
            var = self._root(main, is_maximum)
        return var

    def weigh(self, exponential: Array, leaf: Leaf) -> list[Array]:
        """The weight and the term of the sum, but for the row's scale."""

        def along(chain: Chain) -> Array:
            skipped = {x.outputs[0]: self._main(x) for x in chain.scales}
            return evaluator(self._excerpt, {chain.exponential: exponential}, leaf, skipped)(
                chain.end
            )

        return [along(self.weights), along(self.terms[0]) if self.terms else exponential]

    def rows(
        self, most: Array, total: Array, leaf: Leaf
    ) -> tuple[dict[Var, Array], Callable[[], Array]]:
        """The user's own reductions, from the kernel's. The function gives the row's scale."""
        excerpt, chains = self._excerpt, [self.weights, *self.terms]
        given: dict[Var, Any] = dict.fromkeys([self.score, *self.maxima], most)
        skipped = {x.outputs[0]: self._main(x) for chain in chains for x in chain.factors}
        joins = [x for x in excerpt.wide if x.producer and x.producer.name == "concatenate"]
        columns = {x: y for x in joins for y in _maker(x).inputs if y not in excerpt.wide}
        reduced: dict[Var, Array] = {}
        at_most = evaluator(excerpt, given, leaf, skipped, is_wide=True)
        at_sink = evaluator(excerpt, reduced, leaf, columns, is_wide=True)

        def times_total(chain: Chain) -> Array:
            y = total * at_most(chain.end)
            return jnp.where(total == 0, 0, y) if chain.masks_last else y

        terms = iter(self.terms)
        for var in excerpt.outputs:
            (operand,), is_sum = _maker(var).inputs, _maker(var).name == "reduce_sum"
            y = times_total(next(terms)) if is_sum else at_most(operand)
            if _is_joined(operand, excerpt):
                y = (jnp.add if is_sum else jnp.maximum)(y, at_sink(operand))
            given[var] = reduced[var] = y
        return reduced, functools.partial(times_total, self.weights)


def evaluator(
    excerpt: Excerpt,
    given: Mapping[Var, Any],
    leaf: Leaf,
    same: Mapping[Var, Var] | None = None,
    is_wide: bool = False,
) -> Callable[[Var], Array]:
    """A function that gives the excerpt's values. Each key of `same` stands for its value."""

    @functools.cache
    def value(var: Var) -> Any:
        maker = var.producer
        if var in given:
            return given[var]
        if same and var in same:
            return value(same[var])
        if var is excerpt.product or var in excerpt.outputs:
            raise UnsupportedError("its rows need more of its scores than their softmax")
        if maker is None or maker.name == "iota":
            return leaf(var) if var.value is None else var.value
        if maker.name in ("concatenate", "slice"):
            return value(next(x for x in maker.inputs if x in excerpt.wide))
        return pointwise.bind(maker.eqn, list(map(value, maker.inputs)), is_wide)[0]

    return lambda var: jnp.asarray(value(var), F32 if is_wide else var.aval.dtype)


def _maker(var: Var) -> Equation:
    if var.producer is None:
        raise UnsupportedError("it reduces its scores, and that is no softmax")
    return var.producer


def _keeps_value(equation: Equation) -> bool:
    """But for rounding, and for a sink's column."""
    if equation.eqn.primitive is lax.convert_element_type_p:
        return all(x.aval.dtype in FLOATS for x in equation.inputs + equation.outputs)
    return pointwise.is_identity(equation.eqn) or equation.name in ("concatenate", "slice")


def _is_truth(var: Var) -> bool:
    """XLA takes a product with converted booleans for a `where`."""
    while var.producer and _keeps_value(var.producer):
        var = var.producer.inputs[0]
    maker = var.producer
    return bool(
        maker and maker.name == "convert_element_type" and maker.inputs[0].aval.dtype == BOOL
    )


def _is_joined(var: Var, excerpt: Excerpt) -> bool:
    """Whether it has a sink's column."""
    while (maker := var.producer) and maker.name not in ("concatenate", "slice"):
        var = next(x for x in maker.inputs if x in excerpt.wide)
    return bool(maker and maker.name == "concatenate")

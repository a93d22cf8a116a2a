"""A span as a jaxpr of its own, whose values know their axes.

It takes in the cheap work that makes its masks and biases, so that those need not be stored. Each
use of such a value is a copy, since one array may lie along both the queries and the keys.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Sequence
from math import prod
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxops.attention import pointwise
from jaxops.ir.graph import UnsupportedError
from jaxops.ir.types import F16
from jaxops.jaxpr import compat
from jaxops.jaxpr.flat import Equation, Var
from jaxops.matching.search import REDUCTIONS, Function, Span
from jaxops.translate import limits
from jaxops.translate.axes import Placing, SubAxis, finest, fresh, unify
from jaxops.translate.inference import Inference, distinct
from jaxops.translate.primitives import Kind, is_a, rule_of
from jaxops.translate.translate import check_type, graph_of

DEEPEST = 24  # Of the work that it takes in.
CHEAP = 2  # Instructions. Dearer work is taken in only if it would otherwise store pairs.

Leaf = Callable[[Var], Any]  # The value of one of an excerpt's inputs, or of an iota.


class Use(NamedTuple):
    """A value of the function, and where its axes lie."""

    var: Var
    placing: Placing

    @property
    def own(self) -> list[SubAxis]:
        return finest(self.placing)


class Excerpt:
    """
    Attributes:
        product, weights: The first product's result, and the second one's operand.
        wide, narrow: The values that follow from the scores, for each score and for each row.
        leaves: The array that each of its inputs is.
        outputs: For each reduction's result, the function's own.
        iotas: The axis along which each counts.
        factors: The queries, the keys and the values, as the products take them.
        scales: The constants by which the first two were to be multiplied or divided.
        result: The second product's.
    """

    def __init__(self, span: Span, function: Function) -> None:
        self._function, self._inference = function, Inference()
        self._inside = sorted(span.wide + span.narrow, key=function.places.__getitem__)
        self._made = {var for each in (span.first, *self._inside) for var in each.outputs}
        self._plus: list[SubAxis] = []  # The keys and a sink.
        self.factors: tuple[Use, ...]
        self._relate(span)

        self.leaves: dict[Var, Use] = {}
        self.outputs: dict[Var, Use] = {}
        self.iotas: dict[Var, SubAxis] = {}
        self._copies: dict[Var, Var] = {}
        self._taken: dict[Var, list[tuple[Use, Var]]] = defaultdict(list)
        self._count = 0
        self._bytes = functools.cache(self._least_bytes)
        self._copy(span)
        self.scales: list[tuple[Callable[[Array, Array], Array], Var]] = []
        self.factors = (*map(self._unscaled, self.factors[:2]), self.factors[2])

    def _of(self, var: Var) -> Placing:
        return self._inference.of(var) if var in self._made else fresh(var.aval.shape)

    def _relate(self, span: Span) -> None:
        left, right, scores = self._relate_product(span.first)
        for equation in self._inside:
            if equation.eqn.primitive in (lax.concatenate_p, lax.slice_p):
                self._relate_sink(equation)
            else:
                self._inference.relate(equation, self._of)
        *operands, self.result = self._relate_product(span.second)

        side = int(operands[1].var in self._made)
        self._weights, values = operands[side], operands[1 - side]
        summed = span.second.params["dimension_numbers"][0][side]
        self._keys = [self._weights.placing[axis] for axis in summed]
        self._features = [left.placing[a] for a in span.first.params["dimension_numbers"][0][0]]
        queries, keys = (right, left) if set(self.keys) <= set(left.own) else (left, right)
        self.factors = queries, keys, values
        distinct(scores.placing)
        if not self.keys or not set(self.keys) <= set(keys.own) - set(queries.own):
            raise UnsupportedError("its second product does not sum over just its keys")
        for each in span.reductions:
            over = set(finest(self._inference.of(each.inputs[0])[a] for a in each.params["axes"]))
            if over not in (set(self.keys), set(finest(self._plus)) or None):
                raise UnsupportedError(f"{each.name} runs over other axes than its keys")
        if self._plus and finest(self._without_sink) != self.keys:
            raise UnsupportedError("it joins its scores along another axis than its keys")

    @property
    def keys(self) -> list[SubAxis]:
        return finest(self._keys)

    @property
    def features(self) -> list[SubAxis]:
        """What the first product sums over."""
        return finest(self._features)

    @property
    def weights_axes(self) -> list[SubAxis]:
        return self._weights.own

    def counted(self, iota: Var) -> list[SubAxis]:
        return finest([self.iotas[iota]])

    def leaf(self, of_array: Leaf, coordinate: Callable[[SubAxis], Array]) -> Leaf:
        def value(var: Var) -> Array:
            if var in self.leaves:
                return of_array(var)
            counted = self.counted(var)
            strides = (prod(x.extent for x in counted[k + 1 :]) for k in range(len(counted)))
            terms = [
                x * n if n > 1 else x
                for x, n in zip(map(coordinate, counted), strides, strict=True)
            ]
            return jnp.asarray(sum(terms[1:], terms[0]) if terms else 0).astype(var.aval.dtype)

        return value

    def _unscaled(self, factor: Use) -> Use:
        """A kernel scales the product for nothing, where XLA would take a pass over the factor. But
        in float16 that is there to keep the product finite."""
        use, function = factor, self._function
        while (maker := function.makers.get(use.var)) and len(function.readers[use.var]) == 1:
            is_scale = maker.name in ("mul", "div") and use.var.aval.dtype != F16
            if not (is_scale or is_a(maker, Kind.RESHAPE | Kind.TRANSPOSE)):
                break
            if (operands := self.operands_of(use)) is None:
                break
            use, *numbers = operands
            if is_scale:
                (number,) = numbers
                if number.placing or self._bytes(number.var, 1) or set(use.own) != set(factor.own):
                    break
                self.scales.append((getattr(lax, maker.name), self._taken_in(number)))
                return use
        return factor

    def keeps_rows(self, equation: Equation, placed: Container[Var]) -> bool:
        """Whether no element of its result mixes two rows of those operands that are `placed`."""
        if equation in self._inside or equation.outputs == [self.result.var]:
            return True
        if not (pointwise.is_identity(equation.eqn) or pointwise.is_elementwise(equation.eqn)):
            return False
        of = self._inference.of
        operands = (of(var) if var in placed else fresh(var.aval.shape) for var in equation.inputs)
        if not related(equation, [*operands, result := of(equation.outputs[0])]):
            return False
        return all(len(own) == len(set(own)) for own in map(finest, (result, self.result.placing)))

    def _relate_product(self, equation: Equation) -> list[Use]:
        uses = [Use(var, self._of(var)) for var in equation.inputs]
        result = Use(equation.outputs[0], self._inference.of(equation.outputs[0]))
        summed, batch = equation.params["dimension_numbers"]
        shared, (left, right) = ([*summed[k], *batch[k]] for k in (0, 1)), uses
        axes = list(shared)
        unify([left.placing[a] for a in axes[0]], [right.placing[a] for a in axes[1]])
        free = (
            x
            for use, own in zip(uses, axes, strict=True)
            for a, x in enumerate(use.placing)
            if a not in own
        )
        unify([*(left.placing[a] for a in batch[0]), *free], result.placing)
        return [left, right, result]

    def _relate_sink(self, equation: Equation) -> None:
        arrays = self._inference.arrays[equation] = [
            *map(self._of, equation.inputs + equation.outputs)
        ]
        if equation.eqn.primitive is lax.concatenate_p:
            axis, is_main = equation.params["dimension"], [x in self._made for x in equation.inputs]
            if self._plus or sorted(is_main) != [False, True]:
                raise UnsupportedError("it joins its scores with more than one column")
            self._start = is_main.index(True)
            if equation.inputs[1 - self._start].aval.shape[axis] != 1:
                raise UnsupportedError("it joins its scores with more than one column")
            self._plus, self._without_sink = [arrays[-1][axis]], [arrays[self._start][axis]]
        else:
            before, after = (var.aval.shape for var in equation.inputs + equation.outputs)
            cut = [a for a, n in enumerate(before) if n != after[a]]
            axis = cut[0] if len(cut) == 1 and self._plus else -1
            if axis < 0 or (
                finest(arrays[0][axis : axis + 1]),
                before[axis] - after[axis],
                equation.params["start_indices"][axis],
                max(equation.params["strides"] or [1]),
            ) != (finest(self._plus), 1, self._start, 1):
                raise UnsupportedError("it slices its scores or weights")
            unify(self._without_sink, [arrays[1][axis]])
        for each in arrays[:-1]:
            unify(*([x for a, x in enumerate(own) if a != axis] for own in (each, arrays[-1])))

    def _copy(self, span: Span) -> None:
        self.product = self._copies[span.first.outputs[0]] = Var(span.first.outputs[0].aval)
        self.wide, self.narrow = {self.product}, set[Var]()
        wide = set(span.wide)
        for each in self._inside:
            uses = map(Use, each.inputs, self._inference.arrays[each])
            inputs = [
                self._copies[x.var] if x.var in self._made else self._taken_in(x) for x in uses
            ]
            copy = self._copies[each.outputs[0]] = self._recorded(each, inputs)
            is_reduction = each.eqn.primitive in REDUCTIONS
            (self.wide if each in wide and not is_reduction else self.narrow).add(copy)
            if is_reduction:
                self.outputs[copy] = Use(each.outputs[0], self._of(each.outputs[0]))
        self.weights = self._copies[self._weights.var]

    def _recorded(self, equation: Equation, inputs: list[Var]) -> Var:
        self._count += 1
        if self._count > 4 * limits.OPERATIONS:
            raise UnsupportedError("the work on its scores would not fit in one kernel")
        copy = Equation(equation.eqn, inputs, self._count)
        copy.outputs = [Var(equation.outputs[0].aval, copy)]
        return copy.outputs[0]

    def _taken_in(self, use: Use, depth: int = 0) -> Var:
        earlier = self._taken[use.var]
        if copy := next((copy for other, copy in earlier if other.own == use.own), None):
            return copy
        earlier.append((use, copy := self._new_copy(use, depth)))
        return copy

    def _new_copy(self, use: Use, depth: int) -> Var:
        var, maker = use.var, self._function.makers.get(use.var)
        if pointwise.is_literal(var):
            return Var(var.aval, value=var.value)
        is_wanted = maker and depth < DEEPEST and self._is_worth_taking(use)
        if maker and is_wanted and (operands := self.operands_of(use)) is not None:
            copy = self._recorded(maker, [self._taken_in(x, depth + 1) for x in operands])
            if is_a(maker, Kind.IOTA):
                self.iotas[copy] = use.placing[maker.params["dimension"]]
            return copy
        check_type(var.aval)
        self.leaves[leaf := Var(var.aval)] = use
        return leaf

    def operands_of(self, use: Use) -> list[Use] | None:
        """Those of the equation that makes a value, if their axes can be told from its own."""
        maker = self._function.makers[use.var]
        operands = [Use(var, fresh(var.aval.shape)) for var in maker.inputs]
        return operands if related(maker, [*(x.placing for x in operands), use.placing]) else None

    def _is_worth_taking(self, use: Use) -> bool:
        maker = self._function.makers[use.var]
        if (cost := _cost(maker)) is None:
            return False
        read = sum(self._bytes(var, 1) for var in set(maker.inputs))
        own = set(use.own)
        is_of_pairs = own & set(self.keys) and own & set(self.factors[0].own)
        is_cheap = cost <= CHEAP or is_of_pairs or not (read or own)
        return cost == 0 or bool(is_cheap and read <= _bytes_of(use.var))

    def _least_bytes(self, var: Var, depth: int) -> int:
        """Those that a kernel must load, if it takes in all that it can."""
        maker = self._function.makers.get(var)
        if pointwise.is_literal(var):
            return 0
        if maker is None or depth > DEEPEST or _cost(maker) is None:
            return _bytes_of(var)
        return min(_bytes_of(var), sum(self._bytes(x, depth + 1) for x in set(maker.inputs)))


def related(equation: Equation, arrays: Sequence[Placing]) -> bool:
    """Unifies the axes of its operands and its result, if they nest."""
    try:
        rule_of(equation.eqn).axes(equation, arrays)
    except UnsupportedError:
        return False
    return True


def _bytes_of(var: Var) -> int:
    return var.elements * var.aval.dtype.itemsize


def _cost(equation: Equation) -> int | None:
    """Its instructions. None if no kernel has it."""
    eqn = equation.eqn
    try:
        for var in (*equation.inputs, *equation.outputs):
            check_type(var.aval)
        if pointwise.is_identity(eqn) or is_a(equation, Kind.IOTA):
            return 0
        if compat.rule_body(eqn) is not None or not pointwise.is_elementwise(eqn):
            return None
        return max(graph_of(equation, equation.outputs[0]).cost, 1)
    except UnsupportedError:
        return None


def without(parts: Iterable[SubAxis], others: Iterable[SubAxis]) -> list[SubAxis]:
    excluded = set(others)
    return [part for part in parts if part not in excluded]

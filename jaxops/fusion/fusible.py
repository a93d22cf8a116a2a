"""Which equations a region could hold, and how each reads its operands."""

from __future__ import annotations

import contextlib
import functools
from collections import Counter
from collections.abc import Hashable, Sequence, Set
from dataclasses import dataclass, field
from math import prod
from typing import Any, NamedTuple

import jax
from jax import lax

from jaxops.autodiff.jvp import replacing
from jaxops.fusion import contention
from jaxops.ir.domain import Axes, Shape, dims_of, shape_along
from jaxops.ir.graph import Graph, UnsupportedError
from jaxops.ir.types import DIFFERENTIABLE, F32, FLOATS, HALVES
from jaxops.jaxpr import compat, flat
from jaxops.jaxpr.fingerprint import IncomparableError, fingerprint
from jaxops.jaxpr.flat import Equation, Var
from jaxops.lowering.cost import ENTRY_BYTES
from jaxops.lowering.fusion import Implementation
from jaxops.lowering.space import partitions_of
from jaxops.translate import expansions, indexing, limits, slices
from jaxops.translate.axes import reduced_axes, widest
from jaxops.translate.expansions import contraction
from jaxops.translate.inference import Inference
from jaxops.translate.operator import OperatorFusion
from jaxops.translate.primitives import Kind, Rule, is_a, rule_of
from jaxops.translate.translate import check_type, graph_of, translate

# The largest expression of literals that each kernel using it is left to fold. XLA does the rest.
MOST_FOLDED = 32
PAIRS = 4  # How many times as large as the arrays that it is made from a value of pairs is.


class Broadcast(NamedTuple):
    """An operand as its source, reshaped to `shape` and then broadcast."""

    source: Var
    shape: Shape


@dataclass(eq=False)
class FusibleOp:
    equation: Equation
    rule: Rule
    reads: dict[Var, Broadcast]  # Its operands, but for constants and iotas, which need no memory.
    points: Var  # A value with an element for each point that it visits.
    reduced: Axes = ()
    cost: int = 1
    # The most elements of a stored array that its result follows from. Pairs have far more.
    fed_by: int = 0
    beats_xla: bool = False  # Even alone: it has a power, say, or a user's operator.
    has_statistics: bool = False  # Of a custom rule: it reduces, and uses the result again.
    gradients: Graph | None = None  # Of a custom rule: its inputs and cotangents are the operands.
    implementations: Set[Implementation] = frozenset()  # Those of the operators in it.
    # Of a slice that is not unrolled, by axis. Only an operand of a region can be sliced so.
    window: dict[int, slices.Span] = field(default_factory=dict)
    # A gather's or a scatter's table and index, which must be in memory, each with its source.
    fetches: dict[Var, Var] = field(default_factory=dict)
    contends: bool = False  # Whether it is a gather or a scatter that had better be sorted.
    is_gathered: bool = False  # Whether it follows from a gather that contends, by whole arrays.

    @functools.cached_property
    def footprint(self) -> tuple[Any, ...]:
        return footprint(self.points)

    @functools.cached_property
    def is_movement(self) -> bool:
        return self.rule.kind in Kind.MOVEMENT

    @functools.cached_property
    def is_of_pairs(self) -> bool:
        """Whether its result is a float that is far larger than all that it is made from."""
        result = self.equation.outputs[0]
        is_larger = isinstance(result.elements, int) and result.elements >= PAIRS * self.fed_by > 0
        return is_larger and result.aval.dtype in FLOATS

    @functools.cached_property
    def is_short_sum(self) -> bool:
        """Whether it reduces a few coordinates of each pair, which are then unrolled."""
        if self.rule.kind not in Kind.REDUCTION | Kind.PRODUCT or not self.is_of_pairs:
            return False
        return self.points.elements <= limits.UNROLLED * self.equation.outputs[0].elements

    @property
    def entries(self) -> int:
        """Of a gather or a scatter."""
        return prod(self.equation.inputs[indexing.INDEX].aval.shape[:-1])

    @property
    def stores_terms(self) -> bool:
        """Whether it is a scatter's maximum whose terms fit its allowance. It then reads XLA's
        own, which XLA can compare with the result."""
        if self.equation.eqn.primitive not in (lax.scatter_max_p, lax.scatter_min_p):
            return False
        return self.points.elements * self.points.aval.dtype.itemsize <= ENTRY_BYTES * self.entries

    @property
    def is_plain(self) -> bool:
        """Whether it is elementwise, and one of JAX's own operations that XLA does as well."""
        is_ours = self.implementations or self.beats_xla or compat.rule_body(self.equation.eqn)
        return not (is_ours or self.reduced or self.is_movement or self.fetches)

    @property
    def has_parameter(self) -> bool:
        return any(var.aval.dtype in FLOATS and not self.is_whole(var) for var in self.reads)

    @property
    def may_pay(self) -> bool:
        """Whether a kernel might do it better than XLA does."""
        sums = self.reduced or self.has_statistics or self.has_parameter
        return bool(sums or self.implementations or self.beats_xla or self.fetches)

    def footprint_read(self, var: Var) -> tuple[Any, ...]:
        """That of an operand which is not broadcast."""
        return footprint(var) if self.is_movement else self.footprint

    def is_whole(self, var: Var) -> bool:
        like = var if self.is_movement else self.points
        return self.reads[var].source.long_extents == like.long_extents


def footprint(var: Var) -> tuple[Any, ...]:
    """Values with one footprint lie alike in one space."""
    partitions = partitions_of(var.aval)
    return var.long_extents, tuple(partitions[a] for a in var.long_axes), var.aval.manual_axis_type


class FusibleOps(dict[Equation, FusibleOp]):
    """
    Attributes:
        refusals: Why each other equation cannot be one.
        constants: The values that are one number, repeated, that follows from literals alone, each
            with the size of that expression. Each region repeats their equations.
        casts: Those of tables, which their gathers do to the elements that they take.
    """

    def __init__(self, equations: Sequence[Equation], results: Sequence[Var] = ()) -> None:
        read = *(var for each in equations for var in each.inputs), *results
        self._reads = Counter(var.origin for var in read)
        self._contended = contention.contended(equations)
        self.casts: set[Equation] = set()
        self.refusals: dict[Equation, str] = {}
        self.constants: dict[Var, int] = {}
        self._graphs: dict[Hashable, list[Graph]] = {}  # A model does the same many times.
        for equation in equations:
            try:
                op = self._op(equation)
            except UnsupportedError as reason:
                self.refusals[equation] = str(reason)
                continue
            sizes = [self._constant(var) for var in equation.inputs]
            is_free = all(sizes) and sum(sizes) < MOST_FOLDED and not op.reduced
            is_free = is_free and op.rule.kind not in Kind.JOIN | Kind.INDEXING
            if is_free and "cuda" not in op.implementations:
                self.constants.update(dict.fromkeys(equation.outputs, sum(sizes) + 1))
            else:
                self[equation] = op

    def refuse(self, reasons: dict[Equation, str]) -> None:
        self.refusals |= reasons
        for equation in reasons:
            self.pop(equation, None)

    def is_constant(self, var: Var) -> bool:
        return bool(self._constant(var))

    def _constant(self, var: Var) -> int:
        origin = var.origin
        is_literal = origin.producer is None and origin.value is not None and not origin.aval.shape
        is_literal = is_literal and not isinstance(origin.value, jax.core.Tracer | jax.Array)
        return 1 if is_literal else self.constants.get(origin, 0)

    def _op(self, equation: Equation) -> FusibleOp:
        eqn, inputs, outputs = equation.eqn, equation.inputs, equation.outputs
        rule, is_custom = rule_of(eqn), compat.rule_body(eqn) is not None and not eqn.effects
        is_known = rule.emit and rule.kind not in Kind.OTHER | Kind.IOTA
        if not (is_known or is_custom or self._can_expand(equation)) or not outputs or not inputs:
            raise UnsupportedError(f"no kernel has {equation.name}")
        for var in (*inputs, *outputs):
            check_type(var.aval)

        fusions = [
            x
            for each in flat.nested(eqn)
            if isinstance(x := each.params.get("fusion"), OperatorFusion)
        ]
        op = FusibleOp(
            equation, rule, {}, outputs[0], implementations={x.implementation for x in fusions}
        )
        if rule.kind in Kind.REDUCTION | Kind.PICK | Kind.PRODUCT:
            if eqn.params.get("out_sharding") is not None:
                raise UnsupportedError(f"no kernel has such a {equation.name}")
            op.points = inputs[contraction.matrix_side(eqn) or 0]
            op.reduced = reduced_axes(equation)
        if is_custom:
            self._weigh_rule(op)
        elif rule.kind in Kind.INDEXING:
            self._place_indexing(op)
        elif op.is_movement:
            _place_movement(op)
        elif any(x.direction or len(x.wanted) > 1 or x.wanted[0].number for x in fusions):
            raise UnsupportedError(f"{equation.name} is part of a derivative")
        elif rule.emit:
            key = eqn.primitive, *eqn.params.values(), *(var.aval for var in inputs)
            if key not in self._graphs:
                self._graphs[key] = [graph_of(equation, op.points)]
            _weigh(op, *self._graphs[key])
        op.cost = op.cost if rule.cost is None else rule.cost

        for var in inputs:
            if not self._constant(var):
                if var.aval.manual_axis_type != op.points.aval.manual_axis_type:
                    raise UnsupportedError("its operands vary over different mesh axes")
                read = _broadcast_of(var)
                is_iota = is_a(read.source.producer, Kind.IOTA)
                if op.window and (is_iota or read.shape != var.aval.shape):
                    raise UnsupportedError("XLA slices a broadcast or an iota for nothing")
                if not is_iota and var not in op.fetches:
                    op.reads[var] = read
                    op.fed_by = max(op.fed_by, self._fed_by(read.source))
        makers = (self.get(x.source.producer) for var, x in op.reads.items() if op.is_whole(var))  # type: ignore[arg-type]
        follows = op.contends or any(maker and maker.is_gathered for maker in makers)
        op.is_gathered = follows and rule.kind is not Kind.SCATTER
        return op

    def _place_indexing(self, op: FusibleOp) -> None:
        equation, name = op.equation, op.equation.name
        arrays = *equation.inputs, *equation.outputs
        (table, index, op.points), places = arrays[:3], indexing.described(equation).of_table
        if any(any(partitions_of(x.aval)) for x in arrays):
            raise UnsupportedError(f"no kernel has a {name} whose types are sharded")
        order = [places[axis] for axis in table.long_axes if axis in places]
        is_given = op.rule.kind is Kind.GATHER or not self._constant(table)
        is_repeated = is_given and table.elements != table.origin.elements
        if order != sorted(order) or is_repeated or table is op.points:
            raise UnsupportedError(f"no kernel has such a {name}")
        op.contends = equation in self._contended
        op.fetches, op.fed_by = {index: index}, equation.outputs[0].elements
        if op.rule.kind is Kind.GATHER and (cast := self._narrowing(table)):
            op.fetches[table] = cast.inputs[0]
            self.casts.add(cast)
        elif is_given:
            op.fetches[table] = table

    def _narrowing(self, var: Var) -> Equation | None:
        """The cast to 16 bits that makes it for one reader alone."""
        cast = var.producer
        if not cast or cast.eqn.primitive is not lax.convert_element_type_p or self._reads[var] > 1:
            return None
        return cast if var.aval.dtype in HALVES and cast.inputs[0].aval.dtype == F32 else None

    def _can_expand(self, equation: Equation) -> bool:
        """XLA does the product of a stored matrix well. That of pairs it might store first."""
        if (side := contraction.matrix_side(equation.eqn)) is None:
            return expansions.expansion_of(equation.eqn) is not None
        matrix, vector = equation.inputs[side], equation.inputs[1 - side]
        maker = self.get(matrix.producer)  # type: ignore[arg-type]
        return bool(maker and maker.is_of_pairs) and vector.origin is not matrix

    def _fed_by(self, var: Var) -> int:
        maker = self.get(var.producer)  # type: ignore[arg-type]
        if maker and (maker.is_short_sum or not maker.reduced):
            return maker.fed_by
        return var.elements if isinstance(var.elements, int) else 2**62  # Or symbolic.

    def _weigh_rule(self, op: FusibleOp) -> None:
        """Both the function and its derivative must fit a kernel."""
        equation, name = op.equation, op.equation.label
        op.points, op.reduced = widest(equation), reduced_axes(equation)
        avals, shape = [var.aval for var in equation.inputs], op.points.aval.shape
        kept = shape_along(shape, ~dims_of(op.reduced))
        dropped = tuple(n for axis, n in enumerate(shape) if axis not in op.reduced)
        if any(var.aval.shape not in (kept, dropped) for var in equation.outputs) or not all(
            aval.ndim <= len(shape)
            and all(n in (1, m) for n, m in zip(aval.shape[::-1], shape[::-1], strict=False))
            for aval in avals
        ):
            raise UnsupportedError(f"the custom rule of {name} changes the shape")
        moving = [
            i
            for i, var in enumerate(equation.inputs)
            if var.aval.dtype in DIFFERENTIABLE and not self._constant(var)
        ]

        # On trial its arrays have the rank of the space, as those of any fusion do.
        def function(*xs: Any) -> list[Any]:
            args = (lax.reshape(x, aval.shape) for x, aval in zip(xs, avals, strict=True))
            return [lax.reshape(y, kept) for y in flat.bind(equation.eqn, list(args))]

        def with_rank(aval: Any) -> Any:
            missing = (len(shape) - aval.ndim) * bool(aval.ndim)
            return (
                jax.eval_shape(lambda x: lax.expand_dims(x, range(missing)), aval)
                if missing
                else aval
            )

        def gradients(xs: list[Any], cotangents: list[Any]) -> Any:
            def of_moving(*changed: Any) -> list[Any]:
                outputs = function(*replacing(xs, moving, changed))
                return [y for y in outputs if jax.typeof(y).dtype in DIFFERENTIABLE]

            results, pullback = jax.vjp(of_moving, *(xs[i] for i in moving))
            return results, pullback(cotangents)

        try:
            key: Hashable = equation
            value = jax.make_jaxpr(function)(*map(with_rank, avals))
            with contextlib.suppress(IncomparableError):
                key = fingerprint(value, source=lambda _: None), *moving
            if key not in self._graphs:
                floats = [y for y in value.out_avals if y.dtype in DIFFERENTIABLE]
                jaxprs = value, jax.make_jaxpr(gradients)(value.in_avals, floats)
                self._graphs[key] = [
                    translate(flat.flatten(x, flat.any_body), shape) for x in jaxprs
                ]
            forward, backward = self._graphs[key]
        except Exception as error:  # The user's rule may raise, which matters only if it is needed.
            reason = str(error).partition("\n")[0]
            raise UnsupportedError(f"in the custom rule of {name}, {reason}") from None
        _weigh(op, forward)
        op.cost = max(op.cost, backward.cost // limits.BACKWARD_COST)
        op.has_statistics, op.gradients = bool(forward.reductions), backward
        if op.cost > limits.COST:
            raise UnsupportedError(f"the custom rule of {name} would not fit in one kernel")


def _place_movement(op: FusibleOp) -> None:
    """Its space is the whole array that it slices or joins."""
    equation, arrays = op.equation, (*op.equation.inputs, *op.equation.outputs)
    slices.require_elements(equation)
    if op.rule.slices:
        first, *others = op.rule.slices(equation)
        spans = {axis: span for axis, span in enumerate(first.spans) if not span.is_whole}
        is_window = all(span.stride == 1 and span.taken > 1 for span in spans.values())
        is_window = is_window and op.rule.kind is Kind.SLICE and not others
        if is_window and not all(span.can_unroll for span in spans.values()):
            op.window = spans
            return
        op.points = arrays[first.whole]
    Inference().relate(equation)


def _weigh(op: FusibleOp, graph: Graph) -> None:
    op.cost = graph.cost
    op.beats_xla = any(op.beats_xla or op.snippet for op in graph.ops)


def _broadcast_of(var: Var) -> Broadcast:
    """Looks through broadcasts, and reshapes that only add or drop dimensions of size 1."""
    places, source = var.long_axes, var  # The axes of `var` that the source's long ones are.
    while source.producer and source.aliased:
        if (dimensions := source.producer.params.get("broadcast_dimensions")) is not None:
            place_of = dict(zip(source.long_axes, places, strict=True))
            places = [place_of[dimensions[axis]] for axis in source.aliased.long_axes]
        source = source.aliased
    shape = tuple(n if axis in places else 1 for axis, n in enumerate(var.aval.shape))
    return Broadcast(source, shape)

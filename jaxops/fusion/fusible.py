"""Which equations a region could hold, and how each reads its operands."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import JaxprEqn, jaxprs_in_params

from jaxops.ir import power
from jaxops.ir.domain import Axes, Shape
from jaxops.ir.graph import Builder, Graph, UnsupportedError
from jaxops.ir.types import DIFFERENTIABLE, FLOATS, DType
from jaxops.jaxpr import flat
from jaxops.jaxpr.flat import Equation, Var
from jaxops.lowering.fusion import Direction, Implementation
from jaxops.lowering.space import partitions_of
from jaxops.translate import elementwise, limits, picking, slices, subaxes
from jaxops.translate.operator import OperatorPass
from jaxops.translate.translate import (
    REDUCERS,
    check_operator,
    check_primitive,
    check_reduction,
    check_type,
    translate,
)

BACKWARD_COST = 3  # How many times its forward pass's cost a backward pass usually has.
# The largest expression of literals that each kernel using it is left to fold. XLA does the rest.
MOST_FOLDED = 32


class Broadcast(NamedTuple):
    """An operand as its source, reshaped to `shape` and then broadcast."""

    source: Var
    shape: Shape


@dataclass(eq=False)
class Member:
    equation: Equation
    views: dict[
        Var, Broadcast
    ]  # Of the operands, but for constants and iotas, which need no memory.
    space: Var  # A value with an element for each point that it visits.
    reduced: Axes = ()
    cost: int = 1
    beats_xla: bool = False  # Even alone: it has a power, or a user's operator.
    has_statistics: bool = False  # Of a custom rule: it reduces, and uses the result again.
    gradients: Graph | None = None  # Of a custom rule: its inputs and cotangents are the operands.
    implementations: frozenset[Implementation] = frozenset()  # Those of the operators in it.
    # Of a slice that is no set of pieces, by axis. Only an operand of a region can be sliced so.
    window: dict[int, slices.Span] = field(default_factory=dict)

    @functools.cached_property
    def kind(self) -> tuple[Any, ...]:
        return kind_of(self.space)

    @property
    def is_movement(self) -> bool:
        return self.equation.name in subaxes.MOVEMENTS

    @property
    def is_plain(self) -> bool:
        """Whether it is elementwise, and one of JAX's own operations that XLA does as well."""
        is_ours = self.implementations or self.beats_xla or flat.rule_body(self.equation.eqn)
        return not (is_ours or self.reduced or self.is_movement)

    @property
    def has_parameter(self) -> bool:
        return any(var.aval.dtype in FLOATS and not self.is_whole(var) for var in self.views)

    @property
    def may_pay(self) -> bool:
        """Whether a kernel might do it better than XLA does."""
        sums = self.reduced or self.has_statistics or self.has_parameter
        return bool(sums or self.implementations or self.beats_xla)

    def kind_read(self, var: Var) -> tuple[Any, ...]:
        """That of an operand which is not broadcast."""
        return kind_of(var) if self.is_movement else self.kind

    def is_whole(self, var: Var) -> bool:
        return self.views[var].source.long_extents == self.kind_read(var)[0]


def kind_of(var: Var) -> tuple[Any, ...]:
    """Values of one kind lie alike in one space."""
    partitions = partitions_of(var.aval)
    return var.long_extents, tuple(partitions[a] for a in var.long_axes), var.aval.manual_axis_type


class Members(dict[Equation, Member]):
    """
    Attributes:
        refusals: Why each other equation cannot be one.
        constants: The values that are one number, repeated, that follows from literals alone, each
            with the size of that expression. Their equations are no members: regions repeat them.
    """

    def __init__(self, equations: Iterable[Equation]) -> None:
        self.refusals: dict[Equation, str] = {}
        self.constants: dict[Var, int] = {}
        for equation in equations:
            try:
                member = self._member(equation)
            except UnsupportedError as reason:
                self.refusals[equation] = str(reason)
                continue
            sizes = [self._constant(var) for var in equation.inputs]
            is_free = all(sizes) and sum(sizes) < MOST_FOLDED and not member.reduced
            is_free = is_free and equation.name not in slices.JOINING
            if is_free and "cuda" not in member.implementations:
                self.constants.update(dict.fromkeys(equation.outputs, sum(sizes) + 1))
            else:
                self[equation] = member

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

    def _member(self, equation: Equation) -> Member:
        eqn, inputs, outputs = equation.eqn, equation.inputs, equation.outputs
        check_primitive(eqn)
        if not inputs or not outputs:
            raise UnsupportedError(f"no kernel has {equation.name}")
        for var in (*inputs, *outputs):
            check_type(var.aval)

        member = Member(equation, {}, outputs[0], implementations=frozenset(_implementations(eqn)))
        call, dtypes = eqn.params.get("call"), tuple(var.aval.dtype for var in inputs)
        if equation.name in REDUCERS:
            check_reduction(eqn)
            if eqn.params.get("out_sharding") is not None:
                raise UnsupportedError(f"no kernel has such a {equation.name}")
            member.space, member.reduced = inputs[0], tuple(eqn.params["axes"])
        elif member.is_movement:
            _place_movement(member)
        elif (axis := picking.axis_of(eqn)) is not None:
            member.space, member.reduced, member.cost = inputs[0], (axis,), picking.COST
        elif isinstance(call, OperatorPass):
            if call.direction is not Direction.FORWARD or call.function.position is not None:
                raise UnsupportedError(f"{equation.name} is a kernel of its own")
            if any(each.number for each in call.wanted):
                raise UnsupportedError(f"{equation.name} already writes a mask")
            check_operator(call)
            _weigh(member, call.graph([var.aval for var in inputs]))
        elif flat.rule_body(eqn) is not None:
            self._weigh_rule(member)
        else:
            _weigh(member, _scalar_graph(equation.name, _hashable(eqn.params), dtypes))

        for var in inputs:
            if not self._constant(var):
                if var.aval.manual_axis_type != member.space.aval.manual_axis_type:
                    raise UnsupportedError("its operands vary over different mesh axes")
                view = _view_of(var)
                is_iota = view.source.producer and view.source.producer.name == "iota"
                if member.window and (is_iota or view.shape != var.aval.shape):
                    raise UnsupportedError("XLA slices a broadcast or an iota for nothing")
                if not is_iota:
                    member.views[var] = view
        return member

    def _weigh_rule(self, member: Member) -> None:
        """Both the function and its derivative must fit a kernel."""
        equation, shape = member.equation, member.space.aval.shape
        name = equation.label
        avals = [var.aval for var in equation.inputs]
        if any(var.aval.shape != shape for var in equation.outputs) or not all(
            aval.ndim in (0, len(shape))
            and all(n in (1, m) for n, m in zip(aval.shape, shape, strict=False))
            for aval in avals
        ):
            raise UnsupportedError(f"the custom rule of {name} changes the shape")
        moving = [
            i
            for i, var in enumerate(equation.inputs)
            if var.aval.dtype in DIFFERENTIABLE and not self._constant(var)
        ]
        floats = [var.aval for var in equation.outputs if var.aval.dtype in DIFFERENTIABLE]

        def function(*xs: Any) -> list[Any]:
            return flat.bind(equation.eqn, xs)

        def gradients(xs: list[Any], cotangents: list[Any]) -> Any:
            def of_moving(changed: dict[int, Any]) -> list[Any]:
                outputs = function(*(changed.get(i, x) for i, x in enumerate(xs)))
                return [y for y in outputs if jax.typeof(y).dtype in DIFFERENTIABLE]

            results, pullback = jax.vjp(of_moving, {i: xs[i] for i in moving})
            return results, pullback(cotangents)

        try:
            forward, backward = (
                translate(flat.flatten(jaxpr, flat.any_body), shape)
                for jaxpr in (
                    jax.make_jaxpr(function)(*avals),
                    jax.make_jaxpr(gradients)(avals, floats),
                )
            )
        except Exception as error:  # The user's rule may raise, which matters only if it is needed.
            reason = str(error).partition("\n")[0]
            raise UnsupportedError(f"in the custom rule of {name}, {reason}") from None
        _weigh(member, forward)
        member.cost = max(member.cost, backward.cost // BACKWARD_COST)
        member.has_statistics, member.gradients = bool(forward.reductions), backward
        if member.cost > limits.COST:
            raise UnsupportedError(f"the custom rule of {name} would not fit in one kernel")


def _place_movement(member: Member) -> None:
    """Its space is the whole array that it cuts."""
    equation, member.cost = member.equation, 0
    arrays = (*equation.inputs, *equation.outputs)
    slices.check_extents(equation.eqn)
    if equation.name in slices.NAMES:
        first = slices.cuts_of(equation.eqn)[0]
        spans = {axis: span for axis, span in enumerate(first.spans) if not span.is_whole}
        is_window = all(span.step == 1 and span.taken > 1 for span in spans.values())
        if equation.name == "slice" and is_window and not all(x.has_pieces for x in spans.values()):
            member.window = spans
            return
        member.space = arrays[first.whole]
    subaxes.relate(equation, [subaxes.fresh(var.aval.shape) for var in arrays])


def _weigh(member: Member, graph: Graph) -> None:
    member.cost = graph.cost
    member.beats_xla = any(op.header == power.HEADER or op.snippet for op in graph.ops)


def _hashable(params: dict[str, Any]) -> tuple[Any, ...]:
    """Of the others, it matters only that they are given."""
    plain = int | str | np.dtype | None
    return tuple(
        (key, value if isinstance(value, plain) else True) for key, value in params.items()
    )


@functools.lru_cache(maxsize=4096)
def _scalar_graph(name: str, params: tuple[Any, ...], dtypes: tuple[DType, ...]) -> Graph:
    builder = Builder(())
    value = elementwise.apply(
        name, dict(params), [builder.load(*each, 0) for each in enumerate(dtypes)]
    )
    return builder.finish([(value, value.dtype, 0)])


def _implementations(eqn: JaxprEqn) -> Iterator[Implementation]:
    if isinstance(call := eqn.params.get("call"), OperatorPass):
        yield call.implementation
    body = flat.rule_body(eqn)
    for jaxpr in jaxprs_in_params(eqn.params) if body is None else [body.jaxpr]:
        for inner in jaxpr.eqns:
            yield from _implementations(inner)


def _view_of(var: Var) -> Broadcast:
    """Looks through broadcasts, and reshapes that only add or drop dimensions of size 1."""
    places, source = var.long_axes, var  # The axes of `var` that the source's long ones are.
    while source.producer and source.viewed:
        if (dimensions := source.producer.eqn.params.get("broadcast_dimensions")) is not None:
            place_of = dict(zip(source.long_axes, places, strict=True))
            places = [place_of[dimensions[axis]] for axis in source.viewed.long_axes]
        source = source.viewed
    shape = tuple(n if axis in places else 1 for axis, n in enumerate(var.aval.shape))
    return Broadcast(source, shape)

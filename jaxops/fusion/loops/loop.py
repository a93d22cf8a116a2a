"""A `scan` or a `while` equation as fusions, with what never changes worked out before them."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from math import prod
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from jaxops.autodiff.jvp import replacing
from jaxops.autodiff.loops import LOOP
from jaxops.fusion import bodies, notes
from jaxops.fusion.loops import equinox
from jaxops.fusion.loops.axes import BodyAxes
from jaxops.fusion.loops.body import OutermostBody
from jaxops.fusion.loops.elements import Elements
from jaxops.fusion.loops.obstacles import require_steps, saves_more_than_jax, to_threads
from jaxops.ir.graph import UnsupportedError
from jaxops.ir.loop import Role, Timeline, Yield
from jaxops.ir.types import DIFFERENTIABLE
from jaxops.jaxpr import flat, sources
from jaxops.jaxpr.flat import Equation, FirstReaders, Var
from jaxops.lowering.space import Space, partitions_of, varying_over
from jaxops.translate import limits
from jaxops.translate.axes import Placing, SubAxis, finest, looped, order_of, unrolled_shape
from jaxops.translate.loop import LoopFusion
from jaxops.translate.placed import reshaped
from jaxops.translate.primitives import Kind, is_a
from jaxops.translate.region import as_dead_code
from jaxops.translate.small import keys
from jaxops.translate.step import Step, cast


class FusedLoop:
    """It raises `UnsupportedError` unless a thread can hold its part of the body."""

    def __init__(self, equation: Equation) -> None:
        require_steps(equation, fewest=2)
        self._equation, self._body = equation, OutermostBody(equation)
        self._time, self._axes = SubAxis(equation.params.get("length", 1)), BodyAxes()
        self._axes.add_outermost(self._body)
        obstacles = self._axes.obstacles
        for reason, place in to_threads(self._body, self._axes):
            obstacles.add(reason, place)
        if equation.is_ordered:
            obstacles.add("its body has a side effect")
        if not self._body.roles:
            obstacles.add("it has no operands")
        if obstacles:
            raise UnsupportedError(str(obstacles))
        self._step = Elements(self._axes, not self._axes.to_derivatives).step(self._body)
        if (graph := self._step.graph()).cost > limits.STEP_COST:
            raise UnsupportedError("its body would not fit in one kernel")
        if saves_more_than_jax(self._step, graph):
            self._axes.to_derivatives.add("little of its state would be of use to that")
        changed = (j for j in range(len(equation.outputs)) if not self._body.is_unchanged(j))
        self._likes = {j: self._widest(j) for j in changed}

    def __call__(
        self, args: Sequence[Any], readers: FirstReaders, run: bodies.Run
    ) -> dict[Var, Any]:
        """The results that have a reader."""
        equation, obstacles = self._equation, self._axes.to_derivatives
        as_dead_code(lambda *xs: flat.bind(equation.eqn, xs))(*args)
        wanted = [j for j, var in enumerate(equation.outputs) if var in readers]

        def loop(*xs: Any) -> list[Array]:
            made = self._as_fusions(
                [j for j in wanted if j in self._likes], self._arrays(xs, run), readers
            )
            given = dict(zip(self._body.arguments, xs, strict=True))
            return [made[j] if j in made else given[self._body.results[j].value] for j in wanted]

        def step_by_step(primals: Any, tangents: Any) -> Any:
            """XLA's loop, around whatever fuses in its body."""
            moving = [i for i, t in enumerate(tangents) if not isinstance(t, SymbolicZero)]

            def of_moving(*xs: Array) -> list[Array]:
                outputs = bodies.bind(equation.eqn, replacing(primals, moving, xs), run)
                return [outputs[j] for j in wanted]

            return jax.jvp(of_moving, [primals[i] for i in moving], [tangents[i] for i in moving])

        if obstacles and any(var.aval.dtype in DIFFERENTIABLE for var in equation.inputs):
            if not equinox.is_its_loop(equation.eqn):  # That has a rule of its own.
                notes.of_loop(equation.eqn, f"no kernel has its derivative, since {obstacles}")
            (with_rule := jax.custom_jvp(loop)).defjvp(step_by_step, symbolic_zeros=True)
            outputs = with_rule(*args)
        else:
            outputs = loop(*args)
        return dict(zip((equation.outputs[j] for j in wanted), outputs, strict=True))

    def _arrays(self, args: Sequence[Any], run: bodies.Run) -> dict[Var, Any]:
        """For each argument, and each input of the step. A carry that starts as one number needs no
        array."""
        body = self._body
        values = dict(zip(body.arguments, args, strict=True))
        needed = [body.parts[var][0] if var in body.parts else var for var in body.roles]
        if hoisted := list(dict.fromkeys(var for var in needed if var not in values)):
            closed = jax.make_jaxpr(lambda: flat.compute(hoisted, dict(values)))()
            values.update(zip(hoisted, run(closed), strict=True))
        values |= {var: take(values[array]) for var, (array, take) in body.parts.items()}
        for var, outer in zip(body.arguments, self._equation.inputs, strict=True):
            is_number = outer.origin.value is not None and not outer.origin.aval.shape
            if var in body.nexts and is_number and not keys.is_key(var.aval):
                values[var] = cast(outer.origin.value, var.aval.dtype)
        return values

    def _as_fusions(
        self, numbers: Sequence[int], arrays: dict[Var, Any], readers: FirstReaders
    ) -> dict[int, Array]:
        """Results of each shape are a fusion."""
        groups, results = defaultdict(list), dict[int, Array]()
        for j in numbers:
            like = self._likes[j]
            groups[frozenset(self._partitions(like).items()), like.aval.manual_axis_type].append(j)
        with sources.in_place_of(self._equation.eqn):
            for each in groups.values():
                results.update(zip(each, self._run(each, arrays, readers), strict=True))
            for j, (array, put) in self._body.buffers.items():
                if j in results:
                    results[j] = put(arrays[array], results[j])
        return results

    def _widest(self, j: int) -> Var:
        """A value with an element for each thread that works out this result. Only in a loop of
        Equinox's may that be more than the result has, since its test spans the batch."""
        own, step = self._body.results[j].value, self._step
        if not equinox.is_its_loop(self._equation.eqn):
            return own
        needed = step.inputs_of([step.wanted[j].value])
        read = (var for var, x in zip(self._body.roles, step.roles, strict=True) if x in needed)
        spanned = {part for var in (own, *read) for part in self._axes.dimensions(var)}
        wide = (x for x in self._body.roles if spanned.issubset(self._axes.dimensions(x)))
        if (widest := max(wide, key=lambda x: len(self._axes.dimensions(x)), default=None)) is None:
            raise UnsupportedError("its test spans arrays of different shapes")
        return widest

    def _partitions(self, var: Var) -> dict[SubAxis, Any]:
        pairs = zip(self._axes.of(var), partitions_of(var.aval), strict=True)
        return {part: names for axis, names in pairs for part in looped([axis])}

    def _placing(self, var: Var, is_stack: bool) -> Placing:
        """Of its words in memory."""
        words = [SubAxis(2, is_unrolled=True)] * keys.is_key(var.aval)
        return [*[self._time] * is_stack, *self._axes.of(var), *words]

    def _run(
        self, numbers: Sequence[int], arrays: dict[Var, Any], readers: FirstReaders
    ) -> list[Array]:
        body, equation, like = self._body, self._equation, self._likes[numbers[0]]
        step = replace(self._step, wanted=[self._step.wanted[j] for j in numbers]).pruned()
        dimensions, partitions = self._in_memory(like, step, readers), self._partitions(like)
        if len(dimensions) == 1 and any(var.aval.shape for var in equation.outputs):
            dimensions.append(SubAxis(1))  # Only a loop over scalars alone must stay with XLA.
        space = Space(
            (*(each.extent for each in dimensions), 1),
            (*map(partitions.get, dimensions), None),
            like.aval.sharding.mesh if any(partitions.values()) else None,
        )
        fusion = LoopFusion(
            primitives=LOOP,
            implementation="cuda" if "cuda" in self._axes.implementations else None,
            space=space,
            step=step,
            time=Timeline(dimensions.index(self._time), equation.params.get("reverse", False)),
        )

        def operand(own: Var, var: Var) -> Array:
            x, is_scanned = arrays[var], step.roles[own] is Role.SCANNED
            if step.is_constant:  # Nothing reads it, and it may not fit the space.
                shape = fusion.time.along((1,) * len(dimensions), len(x) if is_scanned else 1)
                return lax.broadcast(cast(0, own.aval.dtype), (*shape, own.elements))
            if not np.ndim(x) and not keys.is_key(var.aval):
                return lax.broadcast(x, (*[1] * len(dimensions), own.elements))
            return _to_space(keys.as_words(x), self._placing(var, is_scanned), dimensions)

        def result(j: int, y: Array) -> Array:
            kind, var, *_ = body.results[j]
            shape = (*[y.shape[fusion.time.axis]] * (kind is Yield.STACKED), *var.aval.shape)
            y = _from_space(y, self._placing(var, kind is Yield.STACKED), dimensions)
            return keys.from_words(reshaped(y, (*shape, *[2] * keys.is_key(var.aval))), var.aval)

        inputs = zip(self._step.roles, body.roles, strict=True)
        varying = like.aval.manual_axis_type.varying
        operands = {
            x: varying_over(operand(x, var), varying) for x, var in inputs if x in step.roles
        }
        return list(map(result, numbers, fusion(operands)))

    def _in_memory(self, like: Var, step: Step, readers: FirstReaders) -> list[SubAxis]:
        """The dimensions, in the order that cancels the transposes around a scan. But time is not
        last if neighbouring threads must read neighbouring elements."""
        body, equation = self._body, self._equation
        own, orders = [self._time, *self._axes.dimensions(like)], list(body.orders.items())
        for outer, var in zip(equation.inputs, body.arguments, strict=True):
            maker = outer.producer
            if body.roles.get(var) is Role.SCANNED and maker and is_a(maker, Kind.TRANSPOSE):
                orders.append((var, np.argsort(order_of(maker)).tolist()))
        for outer, (kind, var, *_) in zip(equation.outputs, body.results, strict=True):
            reader = readers.get(outer)
            is_turned = reader and is_a(reader, Kind.TRANSPOSE) and reader.inputs == [outer]
            if reader and is_turned and kind is Yield.STACKED and var not in body.orders:
                orders.append((var, order_of(reader)))
        for var, order in orders:
            found = looped(self._placing(var, True)[axis] for axis in order)
            if set(found) == set(own) and (found[-1] is not self._time or step.may_have_time_last):
                return found
        return own


def _order(own: Sequence[SubAxis], dimensions: Sequence[SubAxis]) -> list[int]:
    """In which the space has an array's axes. The unrolled ones come last."""
    places = [len(dimensions) if x.is_unrolled else dimensions.index(x) for x in own]
    return np.argsort(places, kind="stable").tolist()


def _to_space(x: Array, placing: Placing, dimensions: Sequence[SubAxis]) -> Array:
    """Along time it may have margins."""
    own, long = finest(placing), [n for n in x.shape if n != 1]
    x = lax.transpose(reshaped(x, tuple(long)), _order(own, dimensions))
    extents, elements = dict(zip(own, long, strict=True)), prod(unrolled_shape(placing))
    return reshaped(x, (*(extents.get(each, 1) for each in dimensions), elements))


def _from_space(y: Array, placing: Placing, dimensions: Sequence[SubAxis]) -> Array:
    """Without its axes of extent 1. Only a loop of Equinox's has threads along other dimensions,
    and they differ only in their count of steps."""
    own, extents = finest(placing), dict(zip(dimensions, y.shape, strict=False))
    if others := [d for d, each in enumerate(dimensions) if each not in own and y.shape[d] != 1]:
        y = lax.reduce_max(y, others)
    order = _order(own, dimensions)
    y = reshaped(y, tuple(extents.get(own[k], own[k].extent) for k in order))
    return lax.transpose(y, np.argsort(order).tolist())

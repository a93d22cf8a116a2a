"""A `scan` or a `while` equation as fusions, with what never changes worked out before them."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax import Array, lax

from jaxops.autodiff.loops import LOOP
from jaxops.fusion.bodies import Run
from jaxops.fusion.loops.body import Body, BodyAxes
from jaxops.ir.graph import UnsupportedError
from jaxops.ir.loop import Role, Timeline, Yield
from jaxops.jaxpr import flat, sources
from jaxops.jaxpr.flat import Equation, Var
from jaxops.lowering.space import Space, partitions_of, varying_over
from jaxops.translate import limits
from jaxops.translate.axes import Placing, SubAxis, finest, order_of
from jaxops.translate.loop import LoopFusion
from jaxops.translate.placed import Placed
from jaxops.translate.primitives import Kind, is_a
from jaxops.translate.region import as_dead_code
from jaxops.translate.step import cast

FirstReaders = dict[Var, Equation | None]  # The first to read each value. None is the caller.


class FusedLoop:
    """It raises `UnsupportedError` unless the body is elementwise."""

    def __init__(self, equation: Equation) -> None:
        steps = equation.params.get("length", 1)
        if equation.name == "scan" and (jax.export.is_symbolic_dim(steps) or not 1 < steps < 2**31):
            raise UnsupportedError(f"it has {steps} steps")
        if equation.is_ordered:
            raise UnsupportedError("its body has a side effect")
        self._equation, self._time, self._body = equation, SubAxis(steps), Body(equation)
        self._axes, self._step = BodyAxes(self._body), self._body.step()
        if (
            self._step.graph(()).cost > limits.STEP_COST
            or len(self._step.roles) > limits.STEP_LOADS
        ):
            raise UnsupportedError("its body would not fit in one kernel")

    def __call__(self, args: Sequence[Any], readers: FirstReaders, run: Run) -> dict[Var, Any]:
        """The results that have a reader. Those of each shape are a fusion."""
        equation, results = self._equation, dict[Var, Any]()
        as_dead_code(lambda *xs: flat.bind(equation.eqn, xs))(*args)
        fusions, arrays = defaultdict(list), self._arrays(args, run)
        for j, (outer, (_, var, _)) in enumerate(
            zip(equation.outputs, self._body.results, strict=True)
        ):
            if outer in readers:
                sharding = frozenset(self._partitions(var).items()), var.aval.manual_axis_type
                fusions[sharding].append(j)
        for numbers in fusions.values():
            with sources.in_place_of(equation.eqn):
                outputs = self._run(numbers, arrays, readers)
            results.update(zip((equation.outputs[j] for j in numbers), outputs, strict=True))
        return results

    def _arrays(self, args: Sequence[Any], run: Run) -> dict[Var, Any]:
        """For each input of the step. A carry that starts as one number needs no array."""
        body = self._body
        values = dict(zip(body.arguments, args, strict=True))
        for var, outer in zip(body.arguments, self._equation.inputs, strict=True):
            if var in body.nexts and outer.origin.value is not None and not outer.origin.aval.shape:
                values[var] = cast(outer.origin.value, var.aval.dtype)
        if hoisted := [var for var in body.roles if var not in values]:
            closed = jax.make_jaxpr(lambda: flat.compute(hoisted, dict(values)))()
            values.update(zip(hoisted, run(closed), strict=True))
        return {var: values[var] for var in body.roles}

    def _partitions(self, var: Var) -> dict[SubAxis, Any]:
        pairs = zip(self._axes.of(var), partitions_of(var.aval), strict=True)
        return {part: names for axis, names in pairs for part in finest([axis])}

    def _placing(self, var: Var, is_stack: bool) -> Placing:
        return [self._time] * is_stack + list(self._axes.of(var))

    def _run(
        self, numbers: Sequence[int], arrays: dict[Var, Any], readers: FirstReaders
    ) -> list[Array]:
        body, equation = self._body, self._equation
        like = body.results[numbers[0]].value
        dimensions, partitions = self._in_memory(like, readers), self._partitions(like)
        if len(dimensions) == 1 and any(var.aval.shape for var in equation.outputs):
            dimensions.append(SubAxis(1))  # Only a loop over scalars alone must stay with XLA.
        space = Space(
            tuple(each.extent for each in dimensions),
            tuple(map(partitions.get, dimensions)),
            like.aval.sharding.mesh if any(partitions.values()) else None,
        )

        def placed(placing: Placing) -> Placed:
            own = finest(placing)
            return Placed.along(len(dimensions), [(dimensions.index(x), x.extent) for x in own])

        step = replace(self._step, wanted=[self._step.wanted[j] for j in numbers]).pruned()
        operands, is_constant = {}, step.is_constant
        for own, (var, x) in zip(self._step.roles, arrays.items(), strict=True):
            if own in step.roles:
                is_scanned = step.roles[own] is Role.SCANNED
                placing = self._placing(var, is_scanned) if np.ndim(x) else []
                if is_constant:  # Nothing reads it, and it may not fit the space.
                    placing = [self._time] * is_scanned
                    x = lax.broadcast(cast(0, var.aval.dtype), [each.extent for each in placing])
                operands[own] = varying_over(
                    placed(placing).to_space(x), like.aval.manual_axis_type.varying
                )
        fusion = LoopFusion(
            primitives=LOOP,
            implementation="cuda" if "cuda" in self._axes.implementations else None,
            space=space,
            step=step,
            time=Timeline(dimensions.index(self._time), equation.params.get("reverse", False)),
        )
        return [
            placed(self._placing(var, kind is Yield.STACKED)).from_space(
                y, equation.outputs[j].aval.shape
            )
            for j, y in zip(numbers, fusion(operands), strict=True)
            for kind, var, _ in [body.results[j]]
        ]

    def _in_memory(self, like: Var, readers: FirstReaders) -> list[SubAxis]:
        """The dimensions, in the order that cancels the transposes around a scan. But time is not
        last, since neighbouring threads must read neighbouring elements."""
        body, equation = self._body, self._equation
        own, orders = [self._time, *self._axes.dimensions(like)], []
        for outer, var in zip(equation.inputs, body.arguments, strict=True):
            maker = outer.producer
            if body.roles.get(var) is Role.SCANNED and maker and is_a(maker, Kind.TRANSPOSE):
                orders.append((var, np.argsort(order_of(maker)).tolist()))
        for outer, (kind, var, _) in zip(equation.outputs, body.results, strict=True):
            reader = readers.get(outer)
            if (
                kind is Yield.STACKED
                and reader
                and is_a(reader, Kind.TRANSPOSE)
                and reader.inputs == [outer]
            ):
                orders.append((var, order_of(reader)))
        for var, order in orders:
            found = finest(self._placing(var, True)[axis] for axis in order)
            if set(found) == set(own) and found[-1] is not self._time:
                return found
        return own

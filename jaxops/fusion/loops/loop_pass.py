"""A pass of a loop. Its space has one more dimension than an array in the body: time."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray
from jax.sharding import NamedSharding

from jaxops.core import xla
from jaxops.core.function import Type
from jaxops.core.passes import Pass, UnsupportedError
from jaxops.core.space import Space, mesh_of, varying_over
from jaxops.cuda.dims import long_dims
from jaxops.cuda.graph import Graph
from jaxops.cuda.loop import Kind, Loop, LoopOperand, LoopOutput, Role, Timeline
from jaxops.fusion.flat import Var
from jaxops.fusion.loops.step import Step, Wanted

MOST_BUFFERS = 500  # Their addresses must fit a kernel's 4 KiB of arguments.


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class LoopPass(Pass):
    """Operands may be broadcast, and no output is.

    Attributes:
        primal: The pass that this one is a derivative of.
    """

    step: Step
    time: Timeline
    primal: LoopPass | None = None

    def __call__(self, values: dict[Var, Array]) -> list[Array]:
        """From an array for each input that is needed, to one for each thing that is wanted."""
        call = self._pruned()
        operands = [values[var] for var in call.step.roles]
        call = replace(call, space=call.space.on_mesh_of(operands))
        return call.primitive.bind(*call.space.conform(operands), call=call)

    def filled(self, var: Var, value: int = 0) -> Array:
        """An operand that is one number."""
        return jnp.full((1,) * len(self.space.shape), value, var.aval.dtype)

    def _pruned(self) -> Self:
        step = self.step.pruned()
        saves = step.in_role(Role.RESUMED) or any(kind is Kind.SAVED for kind, _ in step.wanted)
        return replace(self, step=step, time=self.time if saves else self.time._replace(chunk=0))

    @property
    def steps(self) -> int:
        return self.space.shape[self.time.axis]

    @property
    def _has_streams(self) -> bool:
        return bool(self.step.stacked or self.step.in_role(Role.SCANNED) or self.time.chunk)

    @functools.cached_property
    def _graph(self) -> Graph:
        return self.step.graph(self.time.along(self.space.shape, 1))

    def graph(self, operands: Sequence[Any] = ()) -> Graph:
        if len(self.space.shape) == 1 and not self._has_streams:
            raise UnsupportedError("it has only scalars, so it might be part of a reducer")
        if len(self.step.roles) + len(self.step.wanted) > MOST_BUFFERS:
            raise UnsupportedError("it would not fit in one kernel")
        return self._graph

    def value_graph(self) -> Graph:
        return (self.primal or self)._graph

    def loop(self, operands: Sequence[Any]) -> Loop:
        step = self.step
        inputs, carries, yields = list(step.roles), list(step.nexts), step.yields
        described = (
            LoopOperand(
                role, x.dtype, long_dims(x.shape), carries.index(var) if var in carries else None
            )
            for (var, role), x in zip(step.roles.items(), operands, strict=True)
        )
        outputs = (
            LoopOutput(
                kind, var.aval.dtype, (yields if kind is Kind.STACKED else inputs).index(var)
            )
            for kind, var in step.wanted
        )
        goes_on = len(yields) - 1 if step.goes_on else None
        return Loop(self.space.shape, self.time, tuple(described), tuple(outputs), goes_on)

    def outputs(self, operands: Sequence[ShapedArray]) -> list[ShapedArray]:
        return [
            self.space.aval(of, (), operands).update(shape=self.time.shape(self.space.shape, kind))
            for kind, var in self.step.wanted
            for of in [Type.of((self.step.nexts[var] if kind is Kind.LAST else var).aval)]
        ]

    def keeping(self, used: Sequence[bool], operands: int) -> tuple[Self, list[bool]]:
        step = replace(self.step, wanted=list(compress(self.step.wanted, used)))
        call = replace(self, step=step)._pruned()
        return call, [var in call.step.roles for var in step.roles]

    def batched(self, axis: int, space: Space, operands: Sequence[Array]) -> list[Array]:
        """A batch outside a lone sequence goes inside it, so that threads read side by side."""
        time, last = self.time.axis, len(self.space.shape)
        if axis <= time and self._has_streams and long_dims(self.space.shape) >> time <= 1:
            space = self.space.insert(last, space.shape[axis], space.partitions[axis])
            outputs = self.batched(last, space, [jnp.moveaxis(x, axis, last) for x in operands])
            return [jnp.moveaxis(y, last, axis) for y in outputs]
        call = replace(self, space=space, time=self.time._replace(axis=time + (axis <= time)))
        return call(dict(zip(self.step.roles, operands, strict=True)))

    def without_chunks(self, *operands: Array) -> list[Array]:
        """The same from plain loops, which keep each saved or resumed carry at every step."""
        step, time, resumed = self.step, self.time, self.step.in_role(Role.RESUMED)
        values = dict(zip(step.roles, operands, strict=True))
        if resumed:
            for var in resumed:
                first = -1 if time.resumed_reverse else 0
                values[var] = lax.index_in_dim(values[var], first, time.axis)
            roles = step.roles | dict.fromkeys(resumed, Role.CARRIED)
            replay = replace(step, roles=roles, wanted=[Wanted(Kind.STACKED, x) for x in resumed])
            call = replace(self, step=replay, time=time._replace(reverse=time.resumed_reverse))
            values.update(zip(resumed, call(values), strict=True))

        def saved(y: Array) -> Array:
            parts = []
            if (first := (time.chunk - 1) * time.reverse) < self.steps:
                parts.append(lax.slice_in_dim(y, first, None, time.chunk, time.axis))
            if time.reverse and self.steps % time.chunk:
                parts.append(lax.index_in_dim(y, -1, time.axis))
            return lax.concatenate(parts, time.axis)

        plain = replace(
            step,
            roles=step.roles | dict.fromkeys(resumed, Role.SCANNED),
            nexts={var: value for var, value in step.nexts.items() if var not in resumed},
            wanted=[
                x._replace(kind=Kind.STACKED) if x.kind is Kind.SAVED else x for x in step.wanted
            ],
        )
        outputs = zip(replace(self, step=plain)(values), step.wanted, strict=True)
        return [saved(y) if kind is Kind.SAVED else y for y, (kind, _) in outputs]

    def by_xla(self, operands: Sequence[Array]) -> list[Array]:
        if self.time.chunk:
            return self.without_chunks(*operands)
        step, axis = self.step, self.time.axis
        space = self.space._replace(shape=self.time.along(self.space.shape, 1))
        graph = step.graph(space.shape, for_xla=True)
        values, like = dict(zip(step.roles, operands, strict=True)), jax.typeof(operands[0])
        mesh = space.mesh or mesh_of([like])
        sharding = NamedSharding(mesh, space.spec(space.shape)) if any(space.partitions) else None
        scanned, count = step.in_role(Role.SCANNED), len(step.nexts)

        def yields(carries: list[Array], xs: Sequence[Array] = ()) -> list[Array]:
            given = values | dict(zip([*step.nexts, *scanned], [*carries, *xs], strict=True))
            results = xla.evaluate(graph, space, list(given.values()))
            return [varying_over(y, like.manual_axis_type.varying) for y in results]

        def scanning(carries: list[Array], xs: list[Array]) -> tuple[list[Array], list[Array]]:
            results = yields(carries, [lax.expand_dims(x, [axis]) for x in xs])
            return results[:count], [lax.squeeze(y, [axis]) for y in results[count:]]

        def stopping(carries: list[Array]) -> list[Array]:
            *nexts, goes_on = yields(carries)
            return [lax.select(goes_on, *each) for each in zip(nexts, carries, strict=True)]

        first = [
            jnp.broadcast_to(values[var].astype(var.aval.dtype), space.shape, out_sharding=sharding)
            for var in step.nexts
        ]
        ys: list[Array] = []
        if step.goes_on:
            last = lax.while_loop(lambda x: yields(x)[-1].any(), stopping, first)
        else:
            xs = [jnp.moveaxis(values[var], axis, 0) for var in scanned]
            last, ys = lax.scan(scanning, first, xs, self.steps, self.time.reverse)
        lasts, stacks = dict(zip(step.nexts, last, strict=True)), iter(ys)
        return [
            lasts[var] if kind is Kind.LAST else jnp.moveaxis(next(stacks), 0, axis)
            for kind, var in step.wanted
        ]

"""A fusion of a loop. Its space has one more dimension than an array in the body: time."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray

from jaxops.ir.domain import Axes, Dims, long_dims
from jaxops.ir.graph import Builder, Graph, Load, UnsupportedError, Value
from jaxops.ir.loop import Loop, Result, Role, Timeline, Yield
from jaxops.ir.types import RECORD, Type, register
from jaxops.jaxpr.flat import Var
from jaxops.lowering import xla
from jaxops.lowering.fusion import Fusion
from jaxops.lowering.space import Space, varying_over
from jaxops.translate import limits
from jaxops.translate.step import Step, Wanted, cast


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class LoopFusion(Fusion):
    """Operands may be broadcast, and no output is.

    Attributes:
        primal: The fusion that this one is a derivative of.
    """

    step: Step
    time: Timeline
    primal: LoopFusion | None = None

    def __call__(self, values: dict[Var, Array]) -> list[Array]:
        """From an array for each input that is needed, to one for each thing that is wanted."""
        fusion = self._pruned()
        operands = [values[var] for var in fusion.step.roles]
        fusion = replace(fusion, space=fusion.space.on_mesh_of(operands))
        return fusion.primitive.bind(*fusion.space.conform(operands), fusion=fusion)

    def filled(self, var: Var, value: int = 0) -> Array:
        """An operand that is one number."""
        return lax.broadcast(cast(value, var.aval.dtype), (1,) * len(self.space.shape))

    def _pruned(self) -> Self:
        step = self.step.pruned()
        saves = step.in_role(Role.RESUMED) or any(kind is Yield.SAVED for kind, _, _ in step.wanted)
        return replace(self, step=step, time=self.time if saves else self.time._replace(chunk=0))

    @property
    def steps(self) -> int:
        return self.space.shape[self.time.axis]

    @property
    def _has_streams(self) -> bool:
        return bool(self.step.stacked or self.step.in_role(Role.SCANNED) or self.time.chunk)

    @functools.cached_property
    def _loop(self) -> Loop:
        step, carries = self.step, list(self.step.nexts)
        return Loop(
            step.graph(self.time.along(self.space.shape, 1)),
            self.time,
            tuple(step.roles.values()),
            tuple(carries.index(var) if var in carries else None for var in step.roles),
            len(step.yields) - 1 if step.goes_on else None,
        )

    @property
    def _results(self) -> list[Result]:
        inputs, yields = list(self.step.roles), self.step.yields
        return [
            Result(kind, (yields if kind is Yield.STACKED else inputs).index(var))
            for kind, var, _ in self.step.wanted
        ]

    def graph(self, operands: Sequence[Any]) -> Graph:
        if len(self.space.shape) == 1 and not self._has_streams:
            raise UnsupportedError("it has only scalars, so it might be part of a reducer")
        if len(self.step.roles) + len(self.step.wanted) > limits.BUFFERS:
            raise UnsupportedError("it would not fit in one kernel")
        if any(each.summed for each in self.step.wanted):
            raise UnsupportedError("it sums at each step what would be too large to store")
        builder = Builder(self.space.shape)
        loads = [builder.load(i, x.dtype, long_dims(x.shape)) for i, x in enumerate(operands)]
        loop, stores = builder.emit(self._loop, loads, RECORD, builder.every), []
        for result, (kind, var, _) in zip(self._results, self.step.wanted, strict=True):
            dims, dtype = long_dims(self.time.shape(self.space.shape, kind)), var.aval.dtype
            stores.append((builder.emit(result, [loop], dtype, dims), dtype, dims))
        return builder.finish(stores)

    @property
    def signature(self) -> Hashable:
        step = self.step
        types = (*(x.aval for x in step.nexts.values()), *((x.aval, n) for _, x, n in step.wanted))
        try:
            loop = self._loop, *self._results
            return self.primitive, self.implementation, self.space, loop, types
        except UnsupportedError:
            return self

    def without_rules(self, *operands: Array) -> list[Array]:
        fusion = replace(self, step=self.step.without_rules(), primal=None)
        return self.primitive.bind(*operands, fusion=fusion)

    def value_graph(self) -> Graph:
        return (self.primal or self)._loop.body

    def outputs(self, operands: Sequence[ShapedArray]) -> list[ShapedArray]:
        def aval(kind: Yield, var: Var, summed: Axes) -> ShapedArray:
            of = Type.of((self.step.nexts[var] if kind is Yield.LAST else var).aval)
            like = self.space.aval(of, summed, operands)
            return like.update(shape=self.time.shape(like.shape, kind))

        return [aval(*each) for each in self.step.wanted]

    def keeping(self, used: Sequence[bool], operands: int) -> tuple[Self, list[bool]]:
        step = replace(self.step, wanted=list(compress(self.step.wanted, used)))
        fusion = replace(self, step=step)._pruned()
        return fusion, [var in fusion.step.roles for var in step.roles]

    def batched(self, axis: int, space: Space, operands: Sequence[Array]) -> list[Array]:
        """A batch outside a lone sequence goes inside it, so that threads read side by side."""
        time, last = self.time.axis, len(self.space.shape)
        if axis <= time and self._has_streams and long_dims(self.space.shape) >> time <= 1:
            space = self.space.insert(last, space.shape[axis], space.partitions[axis])
            outputs = self.batched(last, space, [jnp.moveaxis(x, axis, last) for x in operands])
            return [jnp.moveaxis(y, last, axis) for y in outputs]
        wanted = [
            x._replace(summed=tuple(d + (axis <= d) for d in x.summed)) for x in self.step.wanted
        ]
        timeline = self.time._replace(axis=time + (axis <= time))
        fusion = replace(self, space=space, step=replace(self.step, wanted=wanted), time=timeline)
        return fusion(dict(zip(self.step.roles, operands, strict=True)))

    def without_chunks(self, *operands: Array) -> list[Array]:
        """The same from plain loops, which keep each saved or resumed carry at every step."""
        step, time, resumed = self.step, self.time, self.step.in_role(Role.RESUMED)
        values = dict(zip(step.roles, operands, strict=True))
        for var in resumed:
            values[var] = lax.index_in_dim(values[var], -time.resumed_reverse, time.axis)
        step = replace(step, roles=step.roles | dict.fromkeys(resumed, Role.CARRIED))
        if resumed and time.reverse != time.resumed_reverse:
            replay = replace(step, wanted=[Wanted(Yield.STACKED, var) for var in resumed])
            fusion = replace(self, step=replay, time=time._replace(reverse=time.resumed_reverse))
            values.update(zip(resumed, fusion(values), strict=True))
            nexts = {var: value for var, value in step.nexts.items() if var not in resumed}
            roles = step.roles | dict.fromkeys(resumed, Role.SCANNED)
            step = replace(step, roles=roles, nexts=nexts)

        def saved(y: Array) -> Array:
            parts = []
            if (first := (time.chunk - 1) * time.reverse) < self.steps:
                parts.append(lax.slice_in_dim(y, first, None, time.chunk, time.axis))
            if time.reverse and self.steps % time.chunk:
                parts.append(lax.index_in_dim(y, -1, time.axis))
            return lax.concatenate(parts, time.axis)

        wanted = [
            x._replace(kind=Yield.STACKED) if x.kind is Yield.SAVED else x for x in step.wanted
        ]
        plain = replace(self, step=replace(step, wanted=wanted))
        outputs = zip(plain(values), step.wanted, strict=True)
        return [saved(y) if kind is Yield.SAVED else y for y, (kind, _, _) in outputs]

    def by_xla(self, operands: Sequence[Array]) -> list[Array]:
        if self.time.chunk:
            return self.without_chunks(*operands)
        return run(self.step, self.space, self.time, operands)


def run(step: Step, whole: Space, time: Timeline, operands: Sequence[Array]) -> list[Array]:
    """Nothing is saved or resumed."""
    space, like = whole._replace(shape=time.along(whole.shape, 1)), jax.typeof(operands[0])
    graph = _narrowed(
        step, step.graph(space.shape, for_xla=True), [long_dims(x.shape) for x in operands]
    )
    values, scanned = dict(zip(step.roles, operands, strict=True)), step.in_role(Role.SCANNED)
    stacked, count = [x for x in step.wanted if x.kind is Yield.STACKED], len(step.nexts)

    def spread(x: Array, dims: Dims = -1) -> Array:
        x = jnp.broadcast_to(x.astype(x.dtype), **space.placed(dims, [like]))
        return varying_over(x, like.manual_axis_type.varying)

    def yields(carries: list[Array], xs: Sequence[Array] = ()) -> list[Array]:
        given = values | dict(zip([*step.nexts, *scanned], [*carries, *xs], strict=True))
        results = xla.evaluate(graph, space, list(given.values()))
        return [spread(y, store.dims) for y, store in zip(results, graph.stores, strict=True)]

    def scanning(carries: list[Array], xs: list[Array]) -> tuple[list[Array], list[Array]]:
        results, ys = yields(carries, [lax.expand_dims(x, [time.axis]) for x in xs]), []
        for y, (_, _, summed) in zip(map(spread, results[count:]), stacked, strict=True):
            total = y.sum(summed, register(y.dtype), keepdims=True).astype(y.dtype) if summed else y
            ys.append(lax.squeeze(total, [time.axis]))
        return results[:count], ys

    def stopping(carries: list[Array]) -> list[Array]:
        *nexts, goes_on = yields(carries)
        pairs = zip(nexts, carries, strict=True)
        return [jnp.where(goes_on, *each) for each in pairs] if graph.stores[-1].dims else nexts

    first = [spread(values[var], x.dims) for var, x in zip(step.nexts, graph.stores, strict=False)]
    ys: list[Array] = []
    if step.goes_on:
        last = lax.while_loop(lambda carries: yields(carries)[-1].any(), stopping, first)
    else:
        xs = [jnp.moveaxis(values[var], time.axis, 0) for var in scanned]
        last, ys = lax.scan(scanning, first, xs, whole.shape[time.axis], time.reverse)
    lasts, stacks = dict(zip(step.nexts, last, strict=True)), iter(ys)
    return [
        spread(lasts[var]) if kind is Yield.LAST else jnp.moveaxis(next(stacks), 0, time.axis)
        for kind, var, _ in step.wanted
    ]


def _narrowed(step: Step, graph: Graph, dims: Sequence[Dims]) -> Graph:
    """Each value varies only as it must. A counter, say, is not worked out for each element."""

    def rule(builder: Builder, n: int, _: Sequence[Value]) -> Value | None:
        op, _args, dtype, _dims = graph.nodes[n]
        return builder.load(op.operand, dtype, dims[op.operand]) if isinstance(op, Load) else None

    graph = graph.rewritten(rule)
    made, wider = [graph.nodes[store.node].dims for store in graph.stores], list(dims)
    for j, i in enumerate(map(list(step.roles).index, step.nexts)):
        wider[i] = made[j] = (dims[i] | made[j] | made[-1] * bool(step.goes_on)) & graph.every
    if wider != list(dims):
        return _narrowed(step, graph, wider)
    return replace(
        graph, stores=tuple(x._replace(dims=d) for x, d in zip(graph.stores, made, strict=True))
    )

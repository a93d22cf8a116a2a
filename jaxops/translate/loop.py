"""A fusion of a loop.

Its space has time, the body's parallel axes, and a last dimension of extent 1. Along that one an
array has a thread's own elements.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from math import prod
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray

from jaxops.cuda.loop.arrays import Sharing
from jaxops.ir import scalar
from jaxops.ir.domain import Axes, dims_of, long_dims
from jaxops.ir.graph import Builder, Graph, UnsupportedError
from jaxops.ir.loop import Loop, Result, Role, Timeline, Yield
from jaxops.ir.types import RECORD, Type
from jaxops.ir.views import NO_MARGINS, Margins
from jaxops.jaxpr.flat import Var
from jaxops.lowering.fusion import Fusion
from jaxops.lowering.space import Space
from jaxops.translate import limits, stepping
from jaxops.translate.emit import Unrolled, arranged
from jaxops.translate.step import Step, Wanted, cast, sizes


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

    def filled(self, var: Var, value: Any = 0) -> Array:
        """An operand that is the same for every thread."""
        shape = (1,) * (len(self.space.shape) - 1) + (var.elements,)
        return lax.broadcast_in_dim(
            cast(value, var.aval.dtype), shape, [len(shape) - 1] * np.ndim(value)
        )

    def _pruned(self) -> Self:
        step = self.step.pruned()
        saves = step.in_role(Role.RESUMED) or any(kind is Yield.SAVED for kind, *_ in step.wanted)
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
            step.graph(),
            self.time,
            self.steps,
            tuple(step.roles.values()),
            tuple(carries.index(var) if var in carries else None for var in step.roles),
            len(step.yields) - 1 if step.goes_on else None,
            sizes(step.roles),
            sizes(step.yields),
            tuple(step.margins.get(var, NO_MARGINS) for var in step.roles),
        )

    @property
    def _results(self) -> list[Result]:
        inputs, yields = list(self.step.roles), self.step.yields
        return [
            Result(kind, (yields if kind is Yield.STACKED else inputs).index(var), margins)
            for kind, var, _, margins in self.step.wanted
        ]

    def graph(self, operands: Sequence[Any]) -> Graph:
        if len(self.space.shape) == 2 and not self._has_streams:
            raise UnsupportedError("it has only scalars, so it might be part of a reducer")
        if len(self.step.roles) + len(self.step.wanted) > limits.BUFFERS:
            raise UnsupportedError("it would not fit in one kernel")
        if self._has_too_many_terms(operands):
            raise UnsupportedError("it sums at each step what would be too large to store")
        builder = Builder(self.space.shape)
        loads = [builder.load(i, x.dtype, long_dims(x.shape)) for i, x in enumerate(operands)]
        loop, stores = builder.emit(self._loop, loads, RECORD, builder.every), []
        for result, (kind, var, summed, _) in zip(self._results, self.step.wanted, strict=True):
            dims, dtype = long_dims(self.time.shape(self.space.shape, kind)), var.aval.dtype
            terms = builder.emit(result, [loop], dtype, dims)
            total = builder.reduce(scalar.SUM, dims_of(summed), terms)
            stores.append((total, dtype, total.dims))
        return builder.finish(stores)

    def _has_too_many_terms(self, operands: Sequence[Any]) -> bool:
        """What a kernel leaves of a sum for XLA to add must not be far more than its own arrays."""
        space, sums = self.space.shape, [dims_of(each.summed) for each in self.step.wanted]
        if any(map(jax.export.is_symbolic_dim, space)):
            return False
        sharing, terms, arrays = Sharing.of(space, self.time.axis, sums), [0], [0]
        for summed, (kind, var, *_) in zip(sums, self.step.wanted, strict=True):
            size = prod(self.time.shape(space, kind)) * var.elements * var.aval.dtype.itemsize
            (terms if summed else arrays).append(
                size // sharing.lanes if sharing.serves(summed) else size
            )
        arrays += [prod(x.shape) * x.dtype.itemsize for x in operands]
        return max(terms) > max(*arrays, limits.TERM_BYTES)

    def record(self, operands: Sequence[Unrolled]) -> list[Unrolled]:
        """Its outputs, as part of another loop's step."""
        args = [scalar.rounded(x) for each in operands for x in each.flat]
        builder = args[0].builder
        loop = builder.emit(self._loop, args, RECORD, 0)

        def output(result: Result, var: Var) -> Unrolled:
            elements = (replace(result, element=k) for k in range(var.elements))
            return arranged((builder.emit(x, [loop], var.aval.dtype, 0) for x in elements), (1, -1))

        return [output(x, y.value) for x, y in zip(self._results, self.step.wanted, strict=True)]

    @property
    def signature(self) -> Hashable:
        step = self.step
        types = (
            *(x.aval for x in step.nexts.values()),
            *((x.aval, n) for _, x, n, _ in step.wanted),
        )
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
        def aval(kind: Yield, var: Var, summed: Axes, margins: Margins) -> ShapedArray:
            of = Type.of((self.step.nexts[var] if kind is Yield.LAST else var).aval)
            like = self.space.aval(of, summed, operands)
            return like.update(
                shape=(*self.time.shape(like.shape, kind, margins)[:-1], var.elements)
            )

        return [aval(*each) for each in self.step.wanted]

    def keeping(self, used: Sequence[bool], operands: int) -> tuple[Self, list[bool]]:
        step = replace(self.step, wanted=list(compress(self.step.wanted, used)))
        fusion = replace(self, step=step)._pruned()
        return fusion, [var in fusion.step.roles for var in step.roles]

    def batched(self, axis: int, space: Space, operands: Sequence[Array]) -> list[Array]:
        """A batch goes before a thread's own elements. One outside a lone sequence goes inside it,
        if threads must read side by side."""
        step, time, last = self.step, self.time.axis, len(self.space.shape) - 1
        is_alone = axis <= time and long_dims(self.space.shape) >> time <= 1
        if axis > last or (is_alone and self._has_streams and not step.may_have_time_last):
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
        return [saved(y) if kind is Yield.SAVED else y for y, (kind, *_) in outputs]

    def without_margins(self, *operands: Array) -> list[Array]:
        step, axis = self.step, self.time.axis
        wanted = [each._replace(margins=NO_MARGINS) for each in step.wanted]
        plain = replace(self, step=replace(step, wanted=wanted, margins={}))
        values = {
            var: step.margins.get(var, NO_MARGINS).cropped(x, axis)
            for var, x in zip(step.roles, operands, strict=True)
        }
        return [x.margins.padded(y, axis) for x, y in zip(step.wanted, plain(values), strict=True)]

    def by_xla(self, operands: Sequence[Array]) -> list[Array]:
        if self.step.has_margins:
            return self.without_margins(*operands)
        if self.time.chunk:
            return self.without_chunks(*operands)
        return stepping.run(self.step, self.space.shape, self.time, operands)

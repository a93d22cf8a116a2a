"""An attention's three primitives, with their derivatives and their rule for `vmap`.

The forward and the backward one are kernels. Tangents and higher derivatives are XLA's, of the
definition.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray
from jax.interpreters import ad, batching, mlir

from jaxops.attention import cost, sharding
from jaxops.attention.definition import FACTORS, MOST, MOVED, REMAINDER, RESULT, Attention
from jaxops.attention.kernels import Kernels
from jaxops.autodiff.jvp import moving_among, replacing, zero_tangent
from jaxops.cuda.attention.kernel import Kernel
from jaxops.cuda.device import FIRST_WITH_MMA, Device
from jaxops.ir.domain import Axes
from jaxops.ir.types import DType
from jaxops.jaxpr import compat
from jaxops.lowering import lower
from jaxops.lowering.fusion import Computation, Direction
from jaxops.lowering.primitive import unfinished_family
from jaxops.translate.region import as_dead_code

ATTENTION = unfinished_family("attention")


@dataclass(frozen=True, repr=False, kw_only=True)
class Pass(Computation):
    """One direction of an attention. A derivative takes the inputs, then the outputs if there is a
    softmax, and then the tangents of the moving inputs or the cotangents of the moving outputs.

    Attributes:
        ratio: What the cost model made of it before its batch was known.
        saves: Whether a backward pass may follow this forward one.
        kept: The outputs that are wanted, if not all are.
    """

    primitives: tuple[Any, ...] = field(default=ATTENTION, compare=False)
    attention: Attention
    ratio: float
    saves: bool = False
    moving: tuple[int, ...] = ()
    moved: int = 0  # How many of those that can have a tangent or a cotangent do.
    kept: tuple[int, ...] | None = None

    def __repr__(self) -> str:
        return "<attention>"

    def __call__(self, *operands: Array) -> list[Array]:
        return self.primitive.bind(*operands, fusion=self)

    @functools.cached_property
    def show_to_checkify(self) -> Callable[..., None]:
        return as_dead_code(lambda *operands: self.by_xla(operands))

    @property
    def signature(self) -> Hashable:
        return self

    @property
    def count(self) -> int:
        """Of the inputs."""
        return len(self.attention.axes)

    @property
    def known(self) -> int:
        """How many of the operands are no tangents or cotangents."""
        is_saved = self.direction is not Direction.FORWARD and self.attention.has_softmax
        return self.count + is_saved * len(self.attention.outputs(saves=True))

    def _linear(self, of_inputs: bool, operands: Sequence[Any]) -> list[tuple[Axes, DType]]:
        if of_inputs:
            return [(self.attention.axes[i], operands[i].dtype) for i in self.moving]
        return [self.attention.outputs()[j] for j in MOVED[: self.moved]]

    def operand_axes(self, operands: Sequence[Any]) -> list[Axes]:
        saved = self.attention.outputs(saves=True)[: self.known - self.count]
        linear = self._linear(self.direction is Direction.TANGENT, operands)
        return [*self.attention.axes, *(axes for axes, _ in saved + linear)]

    def results(self, operands: Sequence[Any]) -> list[tuple[Axes, DType]]:
        if self.direction is Direction.FORWARD:
            return self._wanted(self.attention.outputs(self.saves))
        return self._wanted(self._linear(self.direction is Direction.BACKWARD, operands))

    def _wanted(self, outputs: list[Any]) -> list[Any]:
        return outputs if self.kept is None else [outputs[j] for j in self.kept]

    def outputs(self, operands: Sequence[ShapedArray]) -> list[ShapedArray]:
        if self.direction is Direction.BACKWARD:
            return [operands[i].update(weak_type=False) for i in self.moving]
        sizes, like = self.attention.sizes(operands), operands[0]
        partitions, mesh = sharding.of_types(self.attention.axes, operands)
        width = (sizes.value_width,)
        places = range(REMAINDER + 1) if self.kept is None else self.kept
        is_matrix = RESULT, REMAINDER
        return [
            like.update(
                shape=(*(sizes.extents[d] for d in axes), *width * (j in is_matrix)),
                dtype=dtype,
                weak_type=False,
                sharding=jax.NamedSharding(mesh, sharding.spec(partitions, axes)),
            )
            for j, (axes, dtype) in zip(places, self.results(operands), strict=False)
        ]

    def keeping(self, used: Sequence[bool], operands: int) -> tuple[Self, list[bool]]:
        if self.direction is Direction.BACKWARD:
            return replace(self, moving=tuple(compress(self.moving, used))), [True] * operands
        kept = tuple(compress(self.kept or range(len(used)), used))
        return replace(self, kept=kept, saves=REMAINDER in kept), [True] * operands

    def kernels(self, operands: Sequence[Any], device: Device) -> list[Kernel]:
        """There are none if it is XLA's on this card."""
        is_too_old = 0 < device.capability < FIRST_WITH_MMA
        pays = cost.has_rows_enough(self.attention.sizes(operands), self.ratio)  # A shard may not.
        if self.direction is Direction.TANGENT or is_too_old or not pays:
            return []
        made = Kernels(self.attention, operands, device)
        if self.direction is Direction.BACKWARD:
            kernels = made.backward(self.moving, self.moved)
            return kernels if made.fit(kernels) else []
        kernels = made.forward(self.saves)
        later = made.backward(range(FACTORS), 1) if self.saves else []
        return kernels if made.fit(kernels + later) else []

    def on_device(self, device: Device, prefetch: bool, *operands: Array) -> list[Array]:
        """On one device's share."""
        if not self.kernels(operands, device):
            return self._definition(*operands)
        kernels = Kernels(self.attention, operands, device)
        if self.direction is Direction.FORWARD:
            return self._wanted(kernels.run_forward(operands, self.saves, prefetch))
        return kernels.run_backward(operands, self.moving, prefetch)

    def by_xla(self, operands: Sequence[Array]) -> list[Array]:
        return sharding.explicit(self._definition, self.arrays(operands), operands)

    def arrays(self, operands: Sequence[Any]) -> sharding.Arrays:
        results = [axes for axes, _ in self.results(operands)]
        return sharding.Arrays(self.operand_axes(operands), results, self.attention.shardable)

    def _definition(self, *operands: Array) -> list[Array]:
        inputs, linear = operands[: self.count], list(operands[self.known :])
        if self.direction is Direction.FORWARD:
            outputs = self.attention.by_xla(*inputs)
            remainder = self.attention.outputs(self.saves)[REMAINDER:]
            return self._wanted(
                outputs + [jnp.zeros_like(outputs[RESULT], t) for _, t in remainder]
            )

        def function(*xs: Array) -> list[Array]:
            result, *rows = self.attention.by_xla(*replacing(inputs, self.moving, xs))
            if self.moved == 1:
                return [result]
            # XLA rounds its scores, so it may find another maximum than the kernel did.
            (most, total), saved = rows, lax.stop_gradient(operands[self.count + MOST])
            return [result, total * lax.exp(jnp.where(most == saved, 0, most - saved))]

        primals = [inputs[i] for i in self.moving]
        if self.direction is Direction.TANGENT:
            return self._wanted(jax.jvp(function, primals, linear)[1])
        return list(jax.vjp(function, *primals)[1](linear))


def jvp_by_xla(primals: Any, tangents: Any, *, fusion: Computation) -> tuple[Any, Any]:
    moving = moving_among(primals, tangents)

    def function(*xs: Array) -> list[Array]:
        return fusion.by_xla(replacing(primals, moving, xs))

    return jax.jvp(function, [primals[i] for i in moving], [tangents[i] for i in moving])


def _jvp(primals: Any, tangents: Any, *, fusion: Pass) -> tuple[Any, Any]:
    moving = moving_among(primals, tangents)
    if fusion.direction is not Direction.FORWARD or not moving:
        return jvp_by_xla(primals, tangents, fusion=fusion)
    given = [tangents[i] for i in moving]
    outputs = replace(fusion, saves=True, kept=None)(*primals)
    has_softmax = fusion.attention.has_softmax
    tangent = replace(fusion, direction=Direction.TANGENT, saves=False, kept=None)
    pushed = replace(tangent, moving=tuple(moving), moved=1 + has_softmax)(
        *primals, *outputs * has_softmax, *given
    )
    all_tangents = replacing(list(map(zero_tangent, outputs)), MOVED[: len(pushed)], pushed)
    count = len(fusion.attention.outputs(fusion.saves))
    return fusion._wanted(outputs[:count]), fusion._wanted(all_tangents[:count])


def _transpose(cotangents: Any, *operands: Any, fusion: Pass) -> list[Any]:
    known, linear = operands[: fusion.known], operands[fusion.known :]
    if all(isinstance(g, ad.Zero) for g in cotangents):
        return [None] * len(operands)
    other = replace(fusion, direction=fusion.direction.transposed, kept=None)
    if fusion.direction is Direction.TANGENT:
        avals = replace(fusion, kept=None).outputs(list(map(jax.typeof, known)))
        places = fusion.kept or range(fusion.moved)
        cotangents = replacing(list(map(ad.Zero, avals)), places, cotangents)
        if isinstance(cotangents[-1], ad.Zero):
            cotangents, other = cotangents[:1], replace(other, moved=1)
    results = other(*known, *map(ad.instantiate_zeros, cotangents))
    pairs = zip(linear, results, strict=True)
    return [None] * len(known) + [g if ad.is_undefined_primal(x) else None for x, g in pairs]


def _batch(axis: Any, operands: Any, places: Any, *, fusion: Pass) -> tuple[list[Array], list[Any]]:
    """The batch is one more dimension, which stays where each input has it, if a kernel allows."""
    if all(at is None for at in places):
        outputs = fusion(*operands)
        return outputs, [None] * len(outputs)
    attention = fusion.attention

    def place(i: int) -> int | None:
        at, axes = places[i], attention.axes[i]
        if at is None:  # Each example has its own tangent and its own gradient.
            return 0 if i in fusion.moving else None
        rows = attention.queries + attention.keys
        is_between = 0 < at < len(axes) and axes[at - 1] in rows and axes[at] in rows
        return 0 if is_between or at >= len(axes) + (i < FACTORS) else at

    chosen = list(map(place, range(fusion.count)))
    if not any(at is not None for at in chosen):
        chosen[0] = 0
    is_tangent = fusion.direction is Direction.TANGENT
    rest = [0] * (len(operands) - fusion.count - is_tangent * len(fusion.moving))
    wanted = [*chosen, *rest, *(chosen[i] for i in fusion.moving if is_tangent)]

    def moved(x: Array, at: int | None, to: int | None) -> Array:
        if to is None:
            return x
        if at is None:
            x, at = batching.broadcast(x, axis.size, 0, axis.explicit_mesh_axis), 0
        return jnp.moveaxis(x, at, to)

    outputs = replace(fusion, attention=attention.batched(chosen))(
        *map(moved, operands, places, wanted)
    )
    is_backward = fusion.direction is Direction.BACKWARD
    return outputs, [chosen[i] for i in fusion.moving] if is_backward else [0] * len(outputs)


def without_kernels(ctx: Any, *values: Any, fusion: Computation) -> Any:
    return mlir.lower_fun(lambda *xs: fusion.by_xla(xs), multiple_results=True)(ctx, *values)


def with_kernels(ctx: Any, *values: Any, fusion: Pass) -> Any:
    devices, device, arrays = lower.devices_of(ctx), lower.target(ctx), fusion.arrays(ctx.avals_in)
    if not fusion.kernels(ctx.avals_in, device) or (devices.obstacle and not devices.is_explicit):
        return without_kernels(ctx, *values, fusion=fusion)
    on_device = functools.partial(fusion.on_device, device, devices.soon)

    def run(*operands: Array) -> Sequence[Array]:
        if devices.number == 1:
            return on_device(*operands)
        if devices.is_explicit:
            return sharding.explicit(on_device, arrays, operands, even_if_replicated=True)
        return sharding.automatic(
            on_device, arrays, operands, fusion.by_xla(operands), devices.number
        )

    context = ctx if devices.is_explicit else compat.listing_devices(ctx)
    return mlir.lower_fun(run, multiple_results=True)(context, *values)


for _primitive in ATTENTION:
    mlir.register_lowering(_primitive, without_kernels)
    mlir.register_lowering(_primitive, with_kernels, platform="cuda")
    ad.primitive_jvps[_primitive] = _jvp
    batching.fancy_primitive_batchers[_primitive] = _batch
for _primitive in ATTENTION[1:]:
    ad.primitive_transposes[_primitive] = _transpose

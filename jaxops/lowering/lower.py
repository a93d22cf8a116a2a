"""Lowers a fusion to kernels, partitioned as the program is, or to its XLA definition."""

import functools
from collections.abc import Callable, Sequence
from math import prod
from typing import Any, NamedTuple

import jax
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jaxops.cuda.device import ANY_GPU, Device, common_to
from jaxops.ir.domain import Shape, long_dims
from jaxops.ir.graph import UnsupportedError
from jaxops.jaxpr import compat
from jaxops.lowering import masks, sharding
from jaxops.lowering.cost import WRITING_AFRESH
from jaxops.lowering.fusion import Direction, Fusion
from jaxops.lowering.launch import Launcher
from jaxops.lowering.space import mesh_of

_RENAMING = "stablehlo.reshape", "stablehlo.transpose"
# A sum is fresh too. Only its gradient is not, since both terms share that.
_OVERWRITTEN = {f"stablehlo.{x}" for x in (*WRITING_AFRESH.values(), "add")}

Runner = Callable[[Fusion, Sequence[Array]], Sequence[Array]]


def _lower(
    ctx: Any, values: Sequence[Any], fusion: Fusion, run: Runner, packs: bool = False
) -> Any:
    """Unless `run` packs masks itself, it sees a byte for each element, and XLA packs them."""

    def traced(*operands: Array) -> Sequence[Array]:
        with jax.enable_x64(True):  # Scratch space and coordinates may need it.
            if packs:
                return run(fusion, operands)
            unpacked = list(operands)
            for i, dtype in fusion.masks_read:
                unpacked[i] = masks.unpack(operands[i], dtype, fusion.space)
            outputs = list(run(fusion.with_byte_masks(), unpacked))
            for i, dtype in fusion.masks_written:
                outputs[i] = masks.pack(outputs[i], dtype, fusion.space)
            return outputs

    return mlir.lower_fun(traced, multiple_results=True)(ctx, *values)


def _to_xla(ctx: Any, values: Sequence[Any], fusion: Fusion, obstacle: str | None = None) -> Any:
    if obstacle and fusion.implementation == "cuda":
        raise ValueError(
            f'{fusion.public_name}: implementation="cuda" cannot serve {obstacle}. '
            'Pass implementation=None or "xla", which give the same result.'
        )
    return _lower(ctx, values, fusion, lambda fusion, operands: fusion.by_xla(operands))


def without_kernels(ctx: Any, *values: Any, fusion: Fusion, spent: frozenset[int]) -> Any:
    platforms = ", ".join(ctx.platforms or ctx.module_context.platforms)
    return _to_xla(ctx, values, fusion, f"the platform {platforms}: it needs an NVIDIA GPU")


def is_xlas(fusion: Fusion, operands: Sequence[Any]) -> bool:
    """Whether the fusion launches no kernel on any GPU.

    A fusion over scalars may be a reducer or a comparator, which XLA compiles into a kernel of its
    own, and where a custom call aborts it.
    """
    if not fusion.space.shape or 0 in fusion.space.shape or not fusion.pays:
        return True
    try:
        fusion.graph(operands)
    except UnsupportedError:
        return True
    return False


def _spent(fusion: Fusion, operands: Sequence[Any], values: Sequence[Any]) -> frozenset[int]:
    """Those that the fusion knows of, and the residuals of a loss, which has no large cotangent.

    Where one is still needed XLA copies it first, which is safe but slow. So it must have been made
    in this very function, by an operation whose own gradient does not need it.
    """

    def maker(value: Any) -> str | None:
        name = getattr(value.owner, "name", None)  # A block, for an argument.
        return maker(value.owner.operands[0]) if name in _RENAMING else name

    whole = [i for i, x in enumerate(operands) if _covers(x.shape, fusion.space.shape)]
    has_large_cotangent = len(operands) - 1 in whole  # Cotangents come last.
    is_loss = fusion.direction is Direction.BACKWARD and not has_large_cotangent
    if is_loss:
        return frozenset(i for i in set(whole) - fusion.shared if maker(values[i]) in _OVERWRITTEN)
    # The fusion knows what ends a call: one of those operations, or our own scatter.
    return frozenset(i for i in fusion.spent if maker(values[i]) in {*_OVERWRITTEN, "func.call"})


def _covers(shape: Shape, space: Shape) -> bool:
    """One that is seen through views is longer along some dimensions."""
    return len(shape) == len(space) and not long_dims(space) & ~long_dims(shape)


def target(ctx: Any) -> Device:
    """The GPU that a program is lowered for, which need not be in this machine.

    JAX names the backend, and shares one lowering among all of its devices. Only a mesh says more.
    """
    module = ctx.module_context
    if compat.is_for_export(ctx) or module.backend is None:
        return ANY_GPU
    devices = module.backend.devices()
    for aval in (*ctx.avals_in, *ctx.avals_out):
        if named := aval.sharding.mesh.abstract_device:
            devices = [each for each in devices if each.device_kind == named.device_kind]
    return common_to(devices)


class Devices(NamedTuple):
    """Those among which a computation is shared.

    Attributes:
        is_explicit: Whether the types say how, as they do for one device.
        obstacle: If not, why no kernel can follow the compiler's choice.
        soon: Whether the program is likely to run here, so that its kernels may start to compile.
    """

    number: int
    mesh: Any
    is_explicit: bool
    obstacle: str | None
    soon: bool


def devices_of(ctx: Any, mesh: Any = None) -> Devices:
    context, mesh = ctx.module_context.axis_context, mesh or mesh_of(ctx.avals_in)
    for_export, obstacle = compat.is_for_export(ctx), None
    if isinstance(context, mlir.SPMDAxisContext):
        number = context.mesh.size // prod(context.mesh.shape[x] for x in context.manual_axes)
        obstacle = "a shard_map that leaves some mesh axes automatic"
    else:
        number = context.num_devices
        if for_export:
            obstacle = "the export of a program with automatic mesh axes"
        elif not getattr(jax.config, "jax_use_shardy_partitioner", True):
            obstacle = "automatic mesh axes under the GSPMD partitioner"
    is_explicit = number in (1, prod(mesh.shape[name] for name in mesh.explicit_axes))
    soon = number == 1 and "cuda" in ctx.module_context.platforms and not for_export
    return Devices(number, mesh, is_explicit, obstacle, soon)


def with_kernels(ctx: Any, *values: Any, fusion: Fusion, spent: frozenset[int]) -> Any:
    space = fusion.space
    if fusion.implementation != "xla" and any(map(jax.export.is_symbolic_dim, space.shape)):
        return _to_xla(ctx, values, fusion, "symbolic shapes")
    if is_xlas(fusion, ctx.avals_in):
        return _to_xla(ctx, values, fusion)

    devices, mesh, is_explicit, obstacle, soon = devices_of(ctx, space.mesh)
    launch = Launcher(fusion.primitive.name, target(ctx), soon, spent, fusion.has_operator)
    if is_explicit:
        packed = [ctx.avals_in[i] for i, _ in fusion.masks_read]
        packed += [ctx.avals_out[i] for i, _ in fusion.masks_written]
        packs = all(space.has_no_gaps(mask.shape, mesh) for mask in packed)
        if devices == 1:
            return _lower(ctx, values, fusion, functools.partial(sharding.whole, launch), packs)
        return _lower(
            ctx, values, fusion, functools.partial(sharding.explicit, launch, mesh), packs
        )
    if not values:  # The partitioner takes no rule for a call without operands.
        return _to_xla(ctx, values, fusion)
    if any(space.partitions) and fusion.graph(ctx.avals_in).tables:
        obstacle = "a gather or a scatter over both explicit and automatic mesh axes"
    if obstacle:
        return _to_xla(ctx, values, fusion, obstacle)
    run = functools.partial(sharding.automatic, launch, devices)
    return _lower(compat.listing_devices(ctx), values, fusion, run)


# The rule that sees where operands come from cannot be cached. This one's can, and equal fusions
# share it.
LOWERED = Primitive("jaxops_lowered")
LOWERED.multiple_results = True
LOWERED.def_abstract_eval(
    lambda *operands, fusion, spent: fusion.primitive.abstract_eval(*operands, fusion=fusion)[0]
)
mlir.register_lowering(LOWERED, without_kernels)
mlir.register_lowering(LOWERED, with_kernels, platform="cuda")


def lower(ctx: Any, *values: Any, fusion: Fusion) -> Any:
    bind = functools.partial(
        LOWERED.bind, fusion=fusion, spent=_spent(fusion, ctx.avals_in, values)
    )
    return mlir.lower_fun(bind, multiple_results=True)(ctx, *values)

"""Lowers a pass to its kernel, partitioned as the program is, or to its XLA definition."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import jax
from jax import Array
from jax.interpreters import mlir

from jaxops.core import sharding, xla
from jaxops.core.passes import Pass
from jaxops.core.space import mesh_of
from jaxops.cuda import call


def _lower(ctx: Any, values: Sequence[Any], run: Callable[[Sequence[Array]], Any]) -> Any:
    def traced(*operands: Array) -> Any:
        with jax.enable_x64(True):  # Scratch space and positions may need it.
            return run(operands)

    return mlir.lower_fun(traced, multiple_results=True)(ctx, *values)


def _to_xla(ctx: Any, values: Sequence[Any], step: Pass, obstacle: str | None = None) -> Any:
    if obstacle and step.implementation == "cuda":
        raise ValueError(
            f'{step.public_name}: implementation="cuda" cannot serve {obstacle}. '
            'Pass implementation=None or "xla", which give the same result.'
        )
    kernel = step.kernel(ctx.avals_in)
    return _lower(ctx, values, lambda operands: xla.evaluate(kernel, step.space, operands))


def without_kernels(ctx: Any, *values: Any, step: Pass) -> Any:
    platforms = ", ".join(ctx.platforms or ctx.module_context.platforms)
    return _to_xla(ctx, values, step, f"the platform {platforms}: it needs an NVIDIA GPU")


def with_kernels(ctx: Any, *values: Any, step: Pass) -> Any:
    kernel, space = step.kernel(ctx.avals_in), step.space
    if step.implementation == "xla":
        return _to_xla(ctx, values, step)
    if any(map(jax.export.is_symbolic_dim, space.shape)):
        return _to_xla(ctx, values, step, "symbolic shapes")
    if 0 in space.shape:
        return _to_xla(ctx, values, step)

    context = ctx.module_context.axis_context
    in_shard_map = isinstance(context, mlir.SPMDAxisContext)
    for_export = ctx.module_context.lowering_parameters.for_export
    mesh = mesh_of(ctx.avals_in)
    devices = context.mesh.size if in_shard_map else context.num_devices
    if in_shard_map:
        devices //= prod(context.mesh.shape[name] for name in context.manual_axes)

    if devices == 1:
        soon = "cuda" in ctx.module_context.platforms and not for_export
        return _lower(ctx, values, lambda xs: call.launch(kernel, space.shape, xs, prefetch=soon))
    if devices == prod(mesh.shape[name] for name in mesh.explicit_axes):
        return _lower(ctx, values, lambda xs: sharding.explicit(kernel, space, mesh, xs))
    if in_shard_map:
        return _to_xla(ctx, values, step, "a shard_map that leaves some mesh axes automatic")
    if for_export:
        return _to_xla(ctx, values, step, "the export of a program with automatic mesh axes")
    if not getattr(jax.config, "jax_use_shardy_partitioner", True):
        return _to_xla(ctx, values, step, "automatic mesh axes under the GSPMD partitioner")
    ctx = sharding.listing_devices(ctx)
    return _lower(ctx, values, lambda xs: sharding.automatic(kernel, space, devices, xs))

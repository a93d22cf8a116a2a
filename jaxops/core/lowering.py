"""Lowers a pass to its kernel, partitioned as the program is, or to its XLA definition."""

from collections.abc import Callable, Sequence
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
            f'{step.primitive.name.replace("_", ".", 1)}: implementation="cuda" cannot serve '
            f'{obstacle}. Pass implementation=None or "xla", which give the same result.'
        )
    kernel = step.kernel(ctx.avals_in)
    return _lower(ctx, values, lambda operands: xla.evaluate(kernel, step.space, operands))


def without_kernels(ctx: Any, *values: Any, step: Pass, **_: Any) -> Any:
    platforms = ", ".join(ctx.platforms or ctx.module_context.platforms)
    return _to_xla(ctx, values, step, f"the platform {platforms}: it needs an NVIDIA GPU")


def with_kernels(ctx: Any, *values: Any, step: Pass, **_: Any) -> Any:
    kernel, space = step.kernel(ctx.avals_in), step.space
    if step.implementation == "xla":
        return _to_xla(ctx, values, step)
    if any(map(jax.export.is_symbolic_dim, space.shape)):
        return _to_xla(ctx, values, step, "symbolic shapes")
    if 0 in space.shape:
        return _to_xla(ctx, values, step)

    context, mesh = ctx.module_context.axis_context, mesh_of(ctx.avals_in)
    in_shard_map = isinstance(context, mlir.SPMDAxisContext)
    if in_shard_map:
        unmapped = {name: n for name, n in context.mesh.shape.items() if n > 1}.keys()
        unmapped -= context.manual_axes
    else:
        mesh = context.abstract_mesh or mesh
        unmapped = {name for name, n in mesh.shape.items() if n > 1}

    if not unmapped if in_shard_map else context.num_devices == 1:
        return _lower(ctx, values, lambda operands: call.launch(kernel, space.shape, operands))
    if unmapped and unmapped <= set(mesh.explicit_axes):
        return _lower(ctx, values, lambda xs: sharding.explicit(kernel, space, mesh, xs))
    if in_shard_map:
        return _to_xla(ctx, values, step, "a shard_map that leaves some mesh axes automatic")
    if ctx.module_context.lowering_parameters.for_export:
        return _to_xla(ctx, values, step, "the export of a program with automatic mesh axes")
    if mesh.size != context.num_devices:
        return _to_xla(ctx, values, step, "several devices whose shardings name no mesh")
    ctx = sharding.knowing_devices(ctx, mesh)
    return _lower(ctx, values, lambda operands: sharding.automatic(kernel, space, operands))

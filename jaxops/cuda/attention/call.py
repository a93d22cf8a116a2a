"""Launches one kernel of an attention."""

import functools
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops.cuda import record, runtime
from jaxops.cuda.attention import plan as planner
from jaxops.cuda.attention.kernel import PART, Buffer, Kernel, Role
from jaxops.cuda.attention.plan import Plan
from jaxops.cuda.attention.source import Emitter
from jaxops.cuda.device import Device
from jaxops.cuda.plan import Grid
from jaxops.ir.printer import show
from jaxops.ir.types import F32, I32

# XLA shares equal calls, such as each layer's causal mask, only if they have an operand.
_ANCHOR = Buffer("Anchor", I32, ())


class Call(NamedTuple):
    attributes: record.Attributes
    operands: list[jax.ShapeDtypeStruct]
    results: list[jax.ShapeDtypeStruct]


def name_of(kernel: Kernel) -> str:
    suffix = "" if kernel.role is Role.FORWARD else f"_{kernel.role.name.lower()}"
    return f"jaxops_attention{suffix}"


@functools.lru_cache(maxsize=1024)
def describe(kernel: Kernel, plan: Plan) -> Call:
    if plan.parts > 1:  # Parts of a sum are not rounded.
        results = (x._replace(dtype=F32) if PART in x.axes else x for x in kernel.results)
        kernel = kernel._replace(results=tuple(results))
    kernel = kernel._replace(operands=kernel.operands or (_ANCHOR,))
    emitter, name = Emitter(kernel, plan), name_of(kernel)
    buffers = [
        jax.ShapeDtypeStruct(emitter.shape(x), x.dtype) for x in kernel.operands + kernel.results
    ]
    attributes = record.attributes(
        name,
        emitter.source(name),
        [Grid(planner.grid(kernel, plan), plan.threads)],
        buffers,
        tensors=emitter.tensors(),
        shared_bytes=planner.shared_bytes(kernel, plan),
    )
    return Call(attributes, buffers[: len(kernel.operands)], buffers[len(kernel.operands) :])


def planned(kernel: Kernel, device: Device) -> Plan:
    """Of a kernel that is known to fit."""
    plan = planner.plan(kernel, device)
    assert plan is not None
    return plan


def launch(
    kernel: Kernel, device: Device, arrays: Mapping[str, Array], prefetch: bool = False
) -> dict[str, Array]:
    """Its operands are among the `arrays`. Both those and its results go by their names."""
    plan = planned(kernel, device)
    record.require_to_run((hole.general for _, hole in kernel.holes), device)
    attributes = describe(kernel, plan).attributes
    if prefetch:
        runtime.prefetch(attributes, device)
    record.dump(
        attributes, plan, lambda: "\n".join(f"{x} {show(y.general)}" for x, y in kernel.holes)
    )
    # Without the barriers, XLA could hand over slices of other arrays, at any address.
    whole = (lax.optimization_barrier(arrays[each.name]) for each in kernel.operands)
    results = map(lax.optimization_barrier, custom_call(kernel, plan, *whole))
    return {each.name: y for each, y in zip(kernel.results, results, strict=True)}


# As a function of the module, a kernel's source stands there once, however often it is launched.
@functools.partial(jax.jit, static_argnums=(0, 1))
def custom_call(kernel: Kernel, plan: Plan, *operands: Array) -> list[Array]:
    attributes, _, results = describe(kernel, plan)
    return list(record.call(attributes, operands or [jnp.zeros((), _ANCHOR.dtype)], results))

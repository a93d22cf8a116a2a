"""The primitives, and the rules that all share. Each kind of fusion adds its derivatives."""

import functools
import math
from collections.abc import Hashable, Sequence
from contextvars import ContextVar, copy_context
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import jet
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import batching, mlir, partial_eval

from jaxops.ir.types import DIFFERENTIABLE
from jaxops.lowering import lower
from jaxops.lowering.fusion import Computation, Fusion
from jaxops.lowering.space import partitions_of

PRIMITIVES: set[Primitive] = set()


def family(name: str) -> tuple[Primitive, ...]:
    """A new primitive for each direction of a `Fusion`."""
    for primitive in (primitives := unfinished_family(name)):
        batching.fancy_primitive_batchers[primitive] = _batch
        mlir.register_lowering(primitive, lower.lower, cacheable=False)
    return primitives


def unfinished_family(name: str) -> tuple[Primitive, ...]:
    """The same of any `Computation`. They lack their rules for `vmap` and for lowering."""
    return tuple(
        new_primitive(f"jaxops_{name}{suffix}") for suffix in ("", "_backward", "_tangent")
    )


def new_primitive(name: str) -> Primitive:
    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_impl(_run)
    primitive.def_abstract_eval(lambda *xs, fusion: fusion.as_stored(fusion.outputs(xs)))
    partial_eval.dce_rules[primitive] = _drop_unused
    jet.jet_rules[primitive] = _taylor_series  # type: ignore[assignment]
    PRIMITIVES.add(primitive)
    return primitive


# For `jit` to find when it traces. As an argument, it would be kept alive.
_CALL: ContextVar[Computation] = ContextVar("call")


@functools.partial(jax.jit, static_argnums=0)
def _compiled(signature: Hashable, *operands: Array) -> list[Array]:
    """Fusions that run alike share one executable, whatever their derivatives."""
    return _CALL.get().without_rules(*operands)


def _run(*operands: Array, fusion: Computation) -> list[Array]:
    checks = [("nan", jnp.isnan, jax.debug_nans.value), ("inf", jnp.isinf, jax.debug_infs.value)]
    # To find a NaN, `jit` runs its function again without compiling, which would lead back here.
    with jax.disable_jit(False), jax.debug_nans(False), jax.debug_infs(False):
        context = copy_context()
        context.run(_CALL.set, fusion)
        outputs = context.run(_compiled, fusion.signature, *operands)
        for name, test, enabled in checks:
            if enabled and any(test(x).any() for x in outputs if x.dtype in DIFFERENTIABLE):
                raise FloatingPointError(
                    f"invalid value ({name}) encountered in {fusion.primitive.name}"
                )
    return outputs


def _batch(_: Any, operands: Any, axes: Any, *, fusion: Fusion) -> tuple[list[Array], list[Any]]:
    """The batch is one more dimension of the space, along which other operands are broadcast."""
    count = len(fusion.outputs([jax.typeof(x) for x in operands]))
    reads = (fusion.keeping([k == j for k in range(count)], len(axes))[1] for j in range(count))
    varies = [any(axis is not None for axis in compress(axes, read)) for read in reads]
    if not any(varies):
        return fusion.primitive.bind(*operands, fusion=fusion), [None] * count
    if not all(varies):  # An output that no batched operand reaches is not batched.
        halves = {}
        for half in True, False:
            part, read = fusion.keeping([each == half for each in varies], len(axes))
            given = list(compress(operands, read)), list(compress(axes, read))
            halves[half] = zip(*_batch(None, *given, fusion=part), strict=True)
        pairs = [next(halves[each]) for each in varies]
        return [y for y, _ in pairs], [axis for _, axis in pairs]

    batched = [(x, axis) for x, axis in zip(operands, axes, strict=True) if axis is not None]
    # It goes where the largest operand has it, so that one is not transposed, but not inside the
    # dimensions that share a mask's bytes.
    largest, axis = max(batched, key=lambda pair: sum(n != 1 for n in pair[0].shape))
    at = min(axis, fusion.space.mask_axis) if fusion.masks_read or fusion.masks_written else axis
    outputs = fusion.batched(
        at,
        fusion.space.insert(at, largest.shape[axis], partitions_of(largest)[axis]),
        [
            lax.reshape(x, (*jnp.shape(x)[:at], 1, *jnp.shape(x)[at:]))
            if axis is None
            else jnp.moveaxis(x, axis, at)
            for x, axis in zip(operands, axes, strict=True)
        ],
    )
    return outputs, [at] * len(outputs)


def _drop_unused(used: list[bool], *rest: Any) -> tuple[list[bool], JaxprEqn | None]:
    """An unused gradient or mask is never computed."""
    eqn = rest[-1]  # What comes between depends on JAX's version.
    if not any(used):
        return [False] * len(eqn.invars), None
    if all(used):
        return [True] * len(eqn.invars), eqn
    fusion, read = eqn.params["fusion"].keeping(used, len(eqn.invars))
    invars = [var for var, kept in zip(eqn.invars, read, strict=True) if kept]
    outvars = [var for var, kept in zip(eqn.outvars, used, strict=True) if kept]
    return read, eqn.replace(invars=invars, outvars=outvars, params={"fusion": fusion})


def _taylor_series(
    primals: Sequence[Any], series: Sequence[Any], *, fusion: Computation
) -> tuple[Any, Any]:
    """For `jet`: the Taylor coefficients of the outputs, by repeated forward mode along the path
    whose coefficients are `series`."""

    def along_path(t: Array) -> list[Array]:
        def at(x: Any, terms: Sequence[Any]) -> Array:
            if jax.typeof(x).dtype not in DIFFERENTIABLE:
                return x
            step = t.astype(jax.typeof(x).dtype)
            return x + functools.reduce(lambda rest, c: (rest + c) * step, terms[::-1], 0)

        return fusion.primitive.bind(*map(at, primals, series), fusion=fusion)

    def derivative(function: Any) -> Any:
        return lambda t: [
            jnp.zeros_like(y) if dy.dtype == jax.dtypes.float0 else dy
            for y, dy in zip(*jax.jvp(function, (t,), (jnp.ones_like(t),)), strict=True)
        ]

    function, coefficients = along_path, []
    for order in range(1, len(series[0]) + 1):
        function = derivative(function)
        scaled = [(dy / math.factorial(order)).astype(dy.dtype) for dy in function(jnp.zeros(()))]
        coefficients.append(scaled)
    return fusion.primitive.bind(*primals, fusion=fusion), list(
        map(list, zip(*coefficients, strict=True))
    )

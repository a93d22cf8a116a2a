"""An operator's three primitives, and the rules that they share with every other operator's."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import ad, batching, mlir, partial_eval

from jaxops.core import derivatives, lowering
from jaxops.core.function import Function
from jaxops.core.passes import Implementation, Pass, Wanted
from jaxops.core.space import Space, partitions_of
from jaxops.cuda.dtypes import FLOATS
from jaxops.cuda.kernel import Axes

# Those of every operator.
PRIMITIVES: set[Primitive] = set()


class Operator:
    def __init__(self, name: str) -> None:
        self.name = name
        forward, backward, tangent = self.primitives = tuple(
            _primitive(f"jaxops_{name}{suffix}") for suffix in ("", "_backward", "_tangent")
        )
        ad.primitive_jvps[forward] = derivatives.forward_jvp
        ad.primitive_transposes[forward] = derivatives.forward_transpose
        for linear in (backward, tangent):
            ad.primitive_jvps[linear] = derivatives.linear_jvp
            ad.primitive_transposes[linear] = derivatives.linear_transpose

    def __call__(
        self,
        function: Function,
        operands: Sequence[Array],
        implementation: Implementation,
        *,
        space: Space | None = None,
        summed: Sequence[Axes] | None = None,
        position_axis: int | None = None,
    ) -> list[Array]:
        """Applies `function` to operands of one rank. A summed axis keeps extent 1."""
        sums = summed or [()] * len(function.results)
        return Pass(
            self.primitives,
            function,
            implementation,
            space or Space.spanned_by(operands),
            tuple(map(Wanted, range(len(sums)), function.results, sums)),
            position_axis=position_axis,
        ).bind(operands)


def _primitive(name: str) -> Primitive:
    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_impl(_run)
    primitive.def_abstract_eval(_abstract_eval)
    batching.primitive_batchers[primitive] = _batch
    partial_eval.dce_rules[primitive] = _drop_unused
    mlir.register_lowering(primitive, lowering.without_kernels)
    mlir.register_lowering(primitive, lowering.with_kernels, platform="cuda")
    PRIMITIVES.add(primitive)
    return primitive


def _abstract_eval(*operands: Any, step: Pass) -> list[Any]:
    return [step.space.aval(wanted.type, wanted.summed, operands) for wanted in step.wanted]


@functools.partial(jax.jit, static_argnums=0)
def _compiled(step: Pass, *operands: Array) -> list[Array]:
    return step.bind(operands)


def _run(*operands: Array, step: Pass) -> list[Array]:
    checks = [("nan", jnp.isnan, jax.debug_nans.value), ("inf", jnp.isinf, jax.debug_infs.value)]
    # To find a NaN, `jit` runs its function again without compiling, which would lead back here.
    with jax.disable_jit(False), jax.debug_nans(False), jax.debug_infs(False):
        outputs = _compiled(step, *operands)
        for name, test, enabled in checks:
            if enabled and any(test(x).any() for x in outputs if x.dtype in FLOATS):
                raise FloatingPointError(
                    f"invalid value ({name}) encountered in {step.primitive.name}"
                )
    return outputs


def _batch(operands: Any, axes: Any, *, step: Pass) -> tuple[list[Array], list[int]]:
    """The batch is one more dimension of the space, along which other operands are broadcast."""
    # It goes where the largest operand has it, so that one is not transposed.
    batched = [(x, axis) for x, axis in zip(operands, axes, strict=True) if axis is not None]
    largest, at = max(batched, key=lambda pair: sum(n != 1 for n in pair[0].shape))

    def shifted(axis: int) -> int:
        return axis + (axis >= at)

    outputs = replace(
        step,
        space=step.space.insert(at, largest.shape[at], partitions_of(largest)[at]),
        wanted=tuple(w._replace(summed=tuple(map(shifted, w.summed))) for w in step.wanted),
        position_axis=None if step.position_axis is None else shifted(step.position_axis),
    ).bind(
        [
            lax.reshape(x, (*jnp.shape(x)[:at], 1, *jnp.shape(x)[at:]))
            if axis is None
            else jnp.moveaxis(x, axis, at)
            for x, axis in zip(operands, axes, strict=True)
        ]
    )
    return outputs, [at] * len(outputs)


def _drop_unused(used: list[bool], *rest: Any) -> tuple[list[bool], JaxprEqn | None]:
    """An unused gradient or mask is never computed."""
    eqn = rest[-1]  # What comes between depends on JAX's version.
    if not any(used):
        return [False] * len(eqn.invars), None
    outvars = [var for var, kept in zip(eqn.outvars, used, strict=True) if kept]
    params = {**eqn.params, "step": eqn.params["step"].keeping(used)}
    return [True] * len(eqn.invars), eqn.replace(outvars=outvars, params=params)

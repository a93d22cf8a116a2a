"""elementwise."""

import functools
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxops.api.formulas import Formulas
from jaxops.cuda.snippet import Snippet
from jaxops.ir.graph import Op
from jaxops.ir.types import Type, register, spell
from jaxops.lowering.fusion import Implementation
from jaxops.ops import arguments, promotion
from jaxops.ops.operator import Operator
from jaxops.translate.operator import Function

COST = 16  # Instructions. It is a guess: a math function and some arithmetic.

# Primitives are never freed, and the function that one runs is in its parameter.
_operator = functools.cache(Operator)


class Elementwise(Protocol):
    def __call__(self, *xs: ArrayLike, implementation: Implementation = None) -> Array: ...


def elementwise(
    source: str,
    name: str,
    *,
    reference: Callable[..., ArrayLike] | None = None,
    partials: Callable[..., Sequence[ArrayLike]] | None = None,
) -> Elementwise:
    """Returns an operator, `op(*xs, implementation=None)`, that runs your own CUDA function.

    It broadcasts, works under every transformation, and joins the kernels that `fuse` makes. Its
    operands promote to a float type, as those of `jnp.hypot` do.

    Args:
        source: CUDA C++ that defines `template <class T> __device__ T name(T, ...)`. `T` is
            `double` for float64, and otherwise `float`. It runs with your process's rights.
        name: That of the function.
        reference: The same function in JAX, for wherever no kernel can run, such as the CPU.
        partials: From the operands to a tuple of the derivatives by each, in JAX. It may call any
            operator, this one too. By default it is JAX's derivative of `reference`.
    """
    snippet = _snippet(source, name)
    label = f"elementwise({name})"
    for role, given in ("reference", reference), ("partials", partials):
        if given is not None and not callable(given):
            raise TypeError(
                f"jaxops.{label}: {role} must be one function of all the operands, "
                f"not a {type(given).__name__}."
            )

    def op(*xs: ArrayLike, implementation: Implementation = None) -> Array:
        if not xs or len(xs) not in (snippet.arities or [len(xs)]):
            counts = " or ".join(map(str, sorted(snippet.arities or ["1 or more"])))
            raise TypeError(f"jaxops.{label}: the source takes {counts} operand(s), not {len(xs)}.")
        return jitted(implementation, *arguments.screen_for_floats(label, xs, implementation))

    @functools.partial(jax.jit, static_argnums=0)
    def jitted(implementation: Implementation, *xs: Array) -> Array:
        types = tuple(map(Type.of, xs)), promotion.as_in_hypot(label, xs), jax.enable_x64.value
        return _operator(name)(function(*types), promotion.align(label, xs), implementation)

    @functools.cache
    def function(inputs: tuple[Type, ...], result: Type, x64: bool) -> Function:
        formulas = Formulas(label, reference, partials, len(inputs), result.dtype, x64)
        cuda = f"{spell(register(result.dtype))}(::{snippet.namespace}::{name}({{args}}))"

        def itself(*xs: Array) -> Array:
            """XLA's part of a fused region launches this kernel, and needs no reference."""
            with jax.enable_x64(x64):
                return op(*map(jnp.asarray, xs))

        value = Op(name, cuda, itself, cost=COST, decides=True, snippet=snippet.text)
        in_jax = Function(inputs, result, replace(value, xla=formulas.value), formulas.gradients)
        in_kernel, check = formulas.gradients_in_kernel, formulas.traced_gradient
        return Function(inputs, result, value, in_kernel, in_jax=in_jax, check_gradient=check)

    op.__name__ = op.__qualname__ = name
    return op


def _snippet(source: Any, name: Any) -> Snippet:
    if not isinstance(source, str) or "\0" in source:
        raise TypeError(
            f"jaxops.elementwise: source must be CUDA C++ text in a str, not {source!r:.60}."
        )
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
        raise ValueError(
            f"jaxops.elementwise: name must be that of a function in the source, not {name!r:.60}. "
            "The source comes first, and then the name."
        )
    snippet = Snippet(source, name)
    if not snippet.might_define_it:
        raise ValueError(
            f"jaxops.elementwise: the source does not define {name}. It should be like "
            f'"template <class T> __device__ T {name}(T x) {{ return x; }}".'
        )
    return snippet

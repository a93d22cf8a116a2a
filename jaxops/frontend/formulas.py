"""The JAX half of a user's operator: its reference, and its derivatives."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxops.core import scalar
from jaxops.core.derivatives import replacing
from jaxops.core.passes import UnsupportedError
from jaxops.cuda.dtypes import RECORD, DType, register
from jaxops.cuda.graph import Builder, Graph, Load, Op, Value
from jaxops.fusion import flat, precision
from jaxops.fusion.translate import translate


@dataclass(frozen=True, eq=False)
class Formulas:
    """They take and give arrays in the register of the result's `dtype`."""

    label: str
    reference: Callable[..., Any] | None
    partials: Callable[..., Any] | None
    arity: int
    dtype: DType
    x64: bool  # The user's setting. Passes are lowered with it on.

    def value(self, *xs: Array) -> Array:
        if self.reference is None:
            raise NotImplementedError(
                f"jaxops.{self.label}: it has no reference, which it needs where no kernel runs: "
                'off an NVIDIA GPU, with implementation="xla", on symbolic shapes, and on scalars '
                "alone. Pass reference=, the same function in JAX. On a GPU, x[None] makes an "
                "array of a scalar."
            )
        with jax.enable_x64(self.x64):
            xs = tuple(jnp.broadcast_arrays(*xs))
            return self._like(xs[0], self._call("reference", self.reference, xs), "reference")

    def gradients(self, g: Value, *xs: Value) -> list[Value]:
        """For XLA alone. Higher derivatives are JAX's of these, so they keep every custom rule."""
        _ = self._traced  # What is wrong with them is raised while JAX differentiates.
        slopes = Op("", "", self._slopes)(*xs, dtype=RECORD)
        each = (Op("", "", itemgetter(i))(slopes, dtype=g.dtype) for i in range(self.arity))
        return [scalar.MUL(g, slope) for slope in each]

    def gradients_in_kernel(self, g: Value, *xs: Value) -> list[Value]:
        graph = self._graph

        def rule(_: Builder, n: int, __: Sequence[Value]) -> Value | None:
            op, _args, dtype, _dims = graph.nodes[n]
            return xs[op.operand]._replace(dtype=dtype) if isinstance(op, Load) else None

        values = g.builder.copy_all(graph, rule)
        return [scalar.MUL(g, values[store.node]) for store in graph.stores]

    @functools.cached_property
    def _traced(self) -> Any:
        point = jax.ShapeDtypeStruct((), register(self.dtype))
        return jax.make_jaxpr(self._slopes)(*[point] * self.arity)

    @functools.cached_property
    def _graph(self) -> Graph:
        try:
            graph = translate(flat.flatten(self._traced, flat.any_body), ())
        except UnsupportedError as reason:
            raise UnsupportedError(f"in the derivative of {self.label}, {reason}") from None
        stores = tuple(store._replace(dtype=self.dtype) for store in graph.stores)
        return precision.settle(replace(graph, stores=stores), (), has_statistics=False)

    def _slopes(self, *xs: Array) -> list[Array]:
        with jax.enable_x64(self.x64):
            xs = tuple(jnp.broadcast_arrays(*xs))
            if self.partials is None:
                return list(self._slopes_of_reference(xs))
            slopes = self._call("partials", self.partials, xs)
            if not isinstance(slopes, tuple | list) or len(slopes) != self.arity:
                found = f"{len(slopes)}" if isinstance(slopes, tuple | list) else "no tuple"
                raise TypeError(
                    f"jaxops.{self.label}: partials must return a tuple of {self.arity}, with the "
                    f"derivative by each operand, and returned {found}. Write one as (dx,)."
                )
            return [self._like(xs[0], slope, "partials") for slope in slopes]

    def _slopes_of_reference(self, xs: Sequence[Array]) -> Sequence[Array]:
        if self.reference is None:
            raise NotImplementedError(
                f"jaxops.{self.label}: it has no derivative. Pass partials=, which returns the "
                "derivative by each operand, or a reference= that JAX can differentiate."
            )

        def along(i: int) -> Array:
            def of_one(x: Array) -> Array:
                return self.value(*replacing(xs, [i], [x]))

            return jax.jvp(of_one, [xs[i]], [jnp.ones_like(xs[i])])[1]

        try:
            y, pullback = jax.vjp(self.value, *xs)
            return pullback(jnp.ones_like(y))
        except ValueError:  # A `while_loop` has only forward mode.
            return list(map(along, range(self.arity)))

    def _call(self, role: str, function: Callable[..., Any], xs: Sequence[Array]) -> Any:
        try:
            return function(*xs)
        except (TypeError, ValueError) as error:
            cause = str(error).partition("\n")[0]
            raise TypeError(
                f"jaxops.{self.label}: {role} failed on {self.arity} traced array"
                f"{'s' * (self.arity > 1)}. It must take each operand, and use jax.numpy, with "
                f"jnp.where for a branch. The error was: {cause}"
            ) from error

    def _like(self, x: Array, y: Any, role: str) -> Array:
        is_number = isinstance(y, jax.typing.ArrayLike) and not jnp.iscomplexobj(y)
        if not is_number or jnp.shape(y) not in ((), x.shape):
            found = jax.typeof(y).str_short() if isinstance(y, Array) else f"{y!r:.40}"
            raise TypeError(
                f"jaxops.{self.label}: {role} must give one real number for each element. For "
                f"operands of shape {x.shape} it gave {found}."
            )
        return jnp.astype(y, x.dtype) if jnp.shape(y) == x.shape else jnp.full_like(x, y)

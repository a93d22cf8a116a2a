"""The JAX half of a user's operator: its reference, and its derivatives."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.interpreters import partial_eval

from jaxops.autodiff.jvp import replacing
from jaxops.ir.graph import Builder, Graph, Load, Op, UnsupportedError, Value
from jaxops.ir.types import DType, register
from jaxops.jaxpr import flat
from jaxops.passes import pipeline
from jaxops.passes.facts import Facts
from jaxops.translate.translate import translate


@dataclass(frozen=True)
class _OnDemand(Sequence[Value]):
    """Gradients, so that one which is not wanted need not exist, nor fit a kernel."""

    gradient: Callable[[int], Value]
    length: int

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, i: Any) -> Any:
        return self.gradient(range(self.length)[i])


@dataclass(frozen=True, eq=False)
class Formulas:
    """They take and give arrays in the register of the result's `dtype`."""

    label: str
    reference: Callable[..., Any] | None
    partials: Callable[..., Any] | None
    arity: int
    dtype: DType
    x64: bool  # The user's setting. Fusions are lowered with it on.
    _traces: dict[int, Any] = field(default_factory=dict)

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
            reference = functools.partial(self._call, "reference", self.reference)
            return self._for_each_element(reference, xs, "reference")

    def gradients(self, g: Value, *xs: Value) -> list[Value]:
        """For XLA alone. Higher derivatives are JAX's of these, so they keep every custom rule."""
        return [Op("", "", functools.partial(self._gradient, i))(g, *xs) for i in range(len(xs))]

    def gradients_in_kernel(self, g: Value, *xs: Value) -> Sequence[Value]:
        def gradient(i: int) -> Value:
            graph = self._graph(i)

            def rule(_: Builder, n: int, __: Sequence[Value]) -> Value | None:
                op, _args, dtype, _dims = graph.nodes[n]
                return (g, *xs)[op.operand]._replace(dtype=dtype) if isinstance(op, Load) else None

            return g.builder.copy_all(graph, rule)[graph.stores[0].node]._replace(dtype=g.dtype)

        return _OnDemand(gradient, len(xs))

    def traced_gradient(self, i: int) -> Any:
        if i not in self._traces:
            points = [jax.ShapeDtypeStruct((), register(self.dtype))] * (1 + self.arity)
            self._traces[i] = jax.make_jaxpr(functools.partial(self._gradient, i))(*points)
        return self._traces[i]

    def _graph(self, i: int) -> Graph:
        try:
            graph = translate(flat.flatten(self.traced_gradient(i), flat.any_body), ())
        except UnsupportedError as reason:
            raise UnsupportedError(f"in the derivative of {self.label}, {reason}") from None
        stores = tuple(store._replace(dtype=self.dtype) for store in graph.stores)
        facts = Facts(linear=[0], is_formula=True)
        return pipeline.run(pipeline.Phase.ARITHMETIC, replace(graph, stores=stores), facts)

    def _gradient(self, i: int, *arrays: Array) -> Array:
        """Of operand `i`, from the cotangent and the operands."""
        with jax.enable_x64(self.x64):
            g, *xs = jnp.broadcast_arrays(*arrays)
            if self.partials is None:
                return self._gradient_of_reference(i, g, xs)
            return g * self._for_each_element(lambda xs: self._partials(xs)[i], xs, "partials")

    def _partials(self, xs: Sequence[Array]) -> Sequence[Any]:
        assert self.partials
        partials = self._call("partials", self.partials, xs)
        if not isinstance(partials, tuple | list) or len(partials) != self.arity:
            found = f"{len(partials)}" if isinstance(partials, tuple | list) else "no tuple"
            raise TypeError(
                f"jaxops.{self.label}: partials must return a tuple of {self.arity}, with the "
                f"derivative by each operand, and returned {found}. Write one as (dx,)."
            )
        return partials

    def _gradient_of_reference(self, i: int, g: Array, xs: Sequence[Array]) -> Array:
        remedy = "Pass partials=, which returns the derivative by each operand"
        if (reference := self.reference) is None:
            raise NotImplementedError(
                f"jaxops.{self.label}: it has no derivative. {remedy}, or a reference= that JAX "
                "can differentiate."
            )

        def of_one(x: Array) -> Array:
            y = reference(*replacing(xs, [i], [x]))
            return self._for_each_element(lambda _: y, xs, "reference")

        jax.eval_shape(self.value, *xs)  # What fails after this is the derivative's fault.
        try:
            with contextlib.suppress(ValueError):  # A `while_loop` has only forward mode.
                return jax.vjp(of_one, xs[i])[1](g)[0]
            return jax.jvp(of_one, [xs[i]], [g])[1]
        except (TypeError, ValueError, NotImplementedError) as error:
            raise NotImplementedError(
                f"jaxops.{self.label}: JAX cannot differentiate its reference by operand {i + 1}. "
                f"{remedy}. The error was: {_first_line(error)}"
            ) from error

    def _call(self, role: str, function: Callable[..., Any], xs: Sequence[Array]) -> Any:
        try:
            return function(*xs)
        except (TypeError, ValueError) as error:
            raise TypeError(
                f"jaxops.{self.label}: {role} failed on {self.arity} traced array"
                f"{'s' * (self.arity > 1)}. It must take each operand, and use jax.numpy, with "
                f"jnp.where for a branch. The error was: {_first_line(error)}"
            ) from error

    def _for_each_element(
        self, function: Callable[[Sequence[Array]], Any], xs: Sequence[Array], role: str
    ) -> Array:
        x, y = xs[0], function(xs)
        is_number = isinstance(
            y, Array | np.ndarray | np.generic | int | float
        ) and not jnp.iscomplexobj(y)
        if is_number and jnp.shape(y) == x.shape:
            return jnp.astype(y, x.dtype)
        if is_number and not jnp.shape(y) and _is_constant(function, xs):
            return jnp.full_like(x, y)
        found = jax.typeof(y).str_short() if isinstance(y, Array) else f"{y!r:.40}"
        raise TypeError(
            f"jaxops.{self.label}: {role} must give one real number for each element. For "
            f"operands of shape {x.shape} it gave {found}. If it is written for scalars, wrap it "
            "in jnp.vectorize."
        )


def _is_constant(function: Callable[[Sequence[Array]], Any], xs: Sequence[Array]) -> bool:
    return not any(partial_eval.dce_jaxpr(jax.make_jaxpr(function)(xs).jaxpr, [True])[1])


def _first_line(error: BaseException) -> str:
    return str(error).partition("\n")[0]

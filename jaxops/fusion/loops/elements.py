"""Runs a body's equations for one thread: on arrays with extent 1 along each parallel axis."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
from jax import Array, lax
from jax.core import ShapedArray
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import JaxprEqn

from jaxops.autodiff.jvp import replacing
from jaxops.autodiff.loops import LOOP
from jaxops.fusion.loops import equinox, rules
from jaxops.fusion.loops.axes import IDENTITIES, BodyAxes
from jaxops.fusion.loops.body import Body, is_choice
from jaxops.ir.loop import Timeline, Yield
from jaxops.ir.types import DIFFERENTIABLE, U32
from jaxops.jaxpr import compat, flat
from jaxops.jaxpr.flat import Equation, Flat, Var
from jaxops.lowering.space import Space
from jaxops.translate.axes import looped
from jaxops.translate.loop import LoopFusion
from jaxops.translate.region import bind_for_kernel
from jaxops.translate.small import keys
from jaxops.translate.step import Step, traced

_OF_RESULT, _OF_OPERAND = ("shape", "new_sizes"), ("limit_indices", "slice_sizes")


@dataclass(frozen=True)
class Elements:
    axes: BodyAxes
    keeps_rules: bool

    def aval(self, var: Var) -> ShapedArray:
        """Of its words in memory."""
        if keys.is_key(var.aval):
            return ShapedArray((*self.axes.shape(var), 2), U32)
        return ShapedArray(self.axes.shape(var), var.aval.dtype, var.aval.weak_type)

    def step(self, body: Body) -> Step:
        """Its inputs are in the order of the body's roles."""

        def function(xs: list[Array]) -> list[Array]:
            given = {
                var: keys.from_words(x, var.aval) for var, x in zip(body.roles, xs, strict=True)
            }
            yields = list(map(keys.as_words, self._compute(body.yields, given)))
            nexts = zip(yields, map(self.aval, body.nexts), strict=False)
            return [*(lax.reshape(y, like.shape) for y, like in nexts), *yields[len(body.nexts) :]]

        (inputs,), yields = traced(function, map(self.aval, body.roles))
        read, stacks = dict(zip(body.roles, inputs, strict=True)), iter(yields[len(body.nexts) :])
        return Step(
            {read[var]: role for var, role in body.roles.items()},
            dict(zip(map(read.__getitem__, body.nexts), yields, strict=False)),
            [
                x._replace(value=read[x.value] if x.kind is Yield.LAST else next(stacks))
                for x in body.results
            ],
            body.goes_on and yields[-1],
            margins={read[var]: each for var, each in body.margins.items()},
        )

    def _compute(self, targets: Sequence[Var], values: dict[Var, Any]) -> list[Any]:
        for equation in flat.needed(targets, values):
            args = [values.get(var, var.value) for var in equation.inputs]
            values.update(zip(equation.outputs, self._bind(equation, args), strict=True))
        return [values.get(var, var.value) for var in targets]

    def _call(self, called: Flat, *args: Any) -> list[Any]:
        return self._compute(called.outputs, dict(zip(called.inputs, args, strict=True)))

    def _bind(self, equation: Equation, args: list[Any]) -> Sequence[Any]:
        if equation.name in (*IDENTITIES, "psum_invariant"):
            return args
        if equation.name in equinox.OVER_THE_BATCH:
            return [equinox.OVER_THE_BATCH[equation.name](*args)]
        if flat.is_loop(equation.eqn):
            return self._loop(equation, args)
        if is_choice(equation.eqn):
            return self._choice(equation, *args)
        if compat.rule_body(equation.eqn) is not None:
            return self._with_rule(equation, args)
        return bind_for_kernel(self._shrunk(equation), args)

    def _shrunk(self, equation: Equation) -> JaxprEqn:
        params, shape = dict(equation.params), self.axes.shape(equation.outputs[0])
        for name, value in equation.params.items():
            if name in _OF_RESULT:
                params[name] = shape
            elif name in _OF_OPERAND:
                pairs = zip(value, self.axes.of(equation.inputs[0]), strict=True)
                params[name] = tuple(1 if looped([axis]) else n for n, axis in pairs)
            elif name == "precision":
                params[name] = (lax.Precision.HIGHEST,) * 2
            elif name == "sizes":
                params[name] = tuple(self.axes.shape(y)[params["axis"]] for y in equation.outputs)
            elif name in ("sharding", "out_sharding"):
                params[name] = None
            elif name == "fusion":
                params[name] = replace(value, space=Space(shape, (None,) * len(shape)))
        return equation.eqn.replace(params=params)

    def _choice(self, equation: Equation, index: Array, *args: Array) -> list[Array]:
        """Every branch runs. One that is not taken gives its operands no gradient, not even NaN."""
        chosen: list[Array] = []
        for k, branch in enumerate(self.axes.inner[equation]):
            is_taken = lax.eq(index, lax.full_like(index, k))
            guarded = (
                lax.select(is_taken, x, lax.stop_gradient(x))
                if jax.typeof(x).dtype in DIFFERENTIABLE
                else x
                for x in args
            )
            results = self._call(branch, *guarded)
            chosen = [
                lax.select(is_taken, *x) for x in zip(results, chosen, strict=False)
            ] or results
        return chosen

    def _loop(self, equation: Equation, args: Sequence[Any]) -> list[Array]:
        step, space = self.step(self.axes.inner[equation]), (equation.params.get("length", 1), 1)
        fusion = LoopFusion(
            primitives=LOOP,
            implementation=None,
            space=Space(space, (None, None)),
            step=step,
            time=Timeline(0),
        )
        words = zip(step.roles, map(keys.as_words, args), strict=True)
        outputs = fusion({var: lax.reshape(x, (1, var.elements)) for var, x in words})
        return [
            keys.from_words(lax.reshape(y, self.aval(var).shape), var.aval)
            for y, var in zip(outputs, equation.outputs, strict=True)
        ]

    def _with_rule(self, equation: Equation, args: Sequence[Any]) -> list[Any]:
        """A rule can be traced only on the user's shapes. Its equations then shrink as any do."""
        plain, count = replace(self, keeps_rules=False), len(equation.outputs)

        def function(*xs: Array) -> list[Array]:
            return plain._call(self.axes.inner[equation], *xs)

        def push(primals: Any, tangents: Any) -> Any:
            moving = [i for i, t in enumerate(tangents) if not isinstance(t, SymbolicZero)]
            own, (body, _, moved, _) = self._derivative(equation, moving)
            both = own._call(body, *primals, *(tangents[i] for i in moving))
            zeros = [SymbolicZero(jax.typeof(y).to_tangent_aval()) for y in both[:count]]
            return both[:count], replacing(zeros, moved, both[count:])

        def forward(*xs: Array) -> Any:
            own, ((inputs, outputs, _), *_) = pulling()
            return own._compute(outputs[:count], dict(zip(inputs, xs, strict=False))), xs

        def backward(xs: Any, cotangents: Any) -> Any:
            own, (body, _, moved, _) = pulling()
            both = own._call(body, *xs, *(cotangents[j] for j in moved))
            return tuple(replacing([None] * len(xs), rules.floats_of(equation), both[count:]))

        if not self.keeps_rules:
            return function(*args)
        function.__name__ = equation.label
        if rules.is_backward(equation.eqn):
            pulling = functools.cache(lambda: self._derivative(equation, rules.floats_of(equation)))
            (with_vjp := jax.custom_vjp(function)).defvjp(forward, backward)
            return with_vjp(*args)
        (with_jvp := jax.custom_jvp(function)).defjvp(push, symbolic_zeros=True)
        return with_jvp(*args)

    def _derivative(
        self, equation: Equation, moving: Sequence[int]
    ) -> tuple[Elements, rules.Derivative]:
        """With what runs it. Only the first was tried before the loop became a fusion."""
        derivative = rules.derivative(equation, moving)
        if (axes := self.axes.of_derivative(derivative)).obstacles:
            raise NotImplementedError(
                f"jaxops.fuse: a loop cannot hold this derivative of {equation.label}, since "
                f"{axes.obstacles}. Run that loop outside fuse."
            )
        return replace(self, axes=axes), derivative

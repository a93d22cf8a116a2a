"""Runs an equation that holds jaxprs, with each of those fused in its turn."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, jaxpr_as_fun, jaxprs_in_params
from jax.interpreters import ad

from jaxops.core.derivatives import replacing
from jaxops.fusion import flat, sources
from jaxops.fusion.exclusions import RULE_SCOPE
from jaxops.fusion.loops.loop_pass import LoopPass
from jaxops.fusion.region_pass import RegionPass

CONTROL_FLOW = {"jit", "closed_call", "scan", "while", "cond", "checkpoint", "remat2"}


class Run(Protocol):
    def __call__(self, closed: Any, *args: Any, tangents: int = 0) -> list[Any]: ...


def bind(eqn: JaxprEqn, args: Sequence[Any], run: Run) -> list[Any]:
    name, holder = eqn.primitive.name, eqn.params.get("_prim")
    if name in CONTROL_FLOW:
        eqn = eqn.replace(params=_with_fused_jaxprs(eqn.params, run))
    elif type(holder).__name__ == "RematTraced":  # Under jax_remat3.
        params = _with_fused_jaxprs(holder.params, run)  # type: ignore[union-attr]
        eqn = eqn.replace(params={**eqn.params, "_prim": type(holder)(**params)})
    elif name in _REBUILT and not any(isinstance(x.aval, jax.ref.AbstractRef) for x in eqn.invars):
        with sources.in_place_of(eqn):
            if function := _REBUILT[name](eqn, run):
                return list(function(*args))
    return flat.bind(eqn, args)


def _with_fused_jaxprs(params: dict[str, Any], run: Run) -> dict[str, Any]:
    def fused(param: Any) -> Any:
        if isinstance(param, ClosedJaxpr):
            return _retraced(param, run)
        if isinstance(param, Jaxpr):  # Before JAX 0.11 an open jaxpr is another class.
            closed = _retraced(flat.as_closed(param), run)
            return param if closed.consts else closed.jaxpr
        if type(param) is tuple and param and isinstance(param[0], ClosedJaxpr):
            return tuple(map(fused, param))
        return param

    return {key: fused(value) for key, value in params.items()}


def _retraced(closed: Any, run: Run) -> Any:
    def body(*args: Any) -> list[Any]:
        return run(closed, *args)

    return jax.make_jaxpr(body)(*closed.in_avals)


def _has_region(jaxpr: Any) -> bool:
    return any(
        isinstance(eqn.params.get("call"), RegionPass | LoopPass)
        or any(map(_has_region, jaxprs_in_params(eqn.params)))
        for eqn in jaxpr.eqns
    )


def _shard_map(eqn: Any, run: Run) -> Callable[..., Any] | None:
    params, body = eqn.params, flat.as_closed(eqn.params["jaxpr"])
    mapped = jax.shard_map(
        lambda *shards: tuple(run(body, *shards)),
        axis_names=params["newly_manual_axes"],
        **{key: params[key] for key in ("mesh", "in_specs", "out_specs", "check_vma")},
    )
    closed = jax.make_jaxpr(mapped)(*(x.aval for x in eqn.invars))
    return jaxpr_as_fun(closed) if _has_region(closed.jaxpr) else None


def _fused_call(run: Run, function: Callable[..., Any], *args: Any, tangents: int = 0) -> Any:
    closed, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
    outputs = run(closed, *jax.tree.leaves(args), tangents=tangents)
    return jax.tree.unflatten(jax.tree.structure(shapes), outputs)


def _of_moving(eqn: JaxprEqn, args: Sequence[Any], moving: Sequence[int], *xs: Any) -> list[Any]:
    with jax.named_scope(RULE_SCOPE):
        return flat.bind(eqn, replacing(args, moving, xs))


def _custom_jvp(eqn: JaxprEqn, run: Run) -> Callable[..., Any] | None:
    """Only what the rule does to primal values is fused. JAX must be able to split off the rest."""
    body = _retraced(flat.rule_body(eqn), run)
    function = jax.custom_jvp(lambda *args: jaxpr_as_fun(body)(*args))

    def rule(primals: Any, tangents: Any) -> Any:
        moving = [i for i, t in enumerate(tangents) if not isinstance(t, SymbolicZero)]

        def both(args: Any, ts: Any) -> Any:
            of_moving = functools.partial(_of_moving, eqn, args, moving)
            return jax.jvp(of_moving, [args[i] for i in moving], ts)

        return _fused_call(run, both, primals, [tangents[i] for i in moving], tangents=len(moving))

    function.defjvp(rule, symbolic_zeros=True)
    return function if _has_region(body.jaxpr) else None


def _custom_vjp(eqn: JaxprEqn, run: Run) -> Callable[..., Any] | None:
    body = _retraced(flat.rule_body(eqn), run)
    function = jax.custom_vjp(lambda *args: jaxpr_as_fun(body)(*args))

    def forward(*primals: Any) -> Any:
        moving = [i for i, primal in enumerate(primals) if primal.perturbed]

        def with_pullback(*args: Any) -> Any:
            of_moving = functools.partial(_of_moving, eqn, args, moving)
            return jax.vjp(of_moving, *(args[i] for i in moving))

        outputs, pullback = _fused_call(run, with_pullback, *(x.value for x in primals))
        return outputs, (pullback, dict.fromkeys(moving))

    def backward(residuals: Any, cotangents: Any) -> Any:
        pullback, moving = residuals
        given = [
            ad.zeros_like_aval(g.aval) if isinstance(g, SymbolicZero) else g for g in cotangents
        ]
        gradients = _fused_call(run, lambda pull, g: pull(g), pullback, given)
        return tuple(replacing([None] * len(eqn.invars), sorted(moving), gradients))

    function.defvjp(forward, backward, symbolic_zeros=True)
    return function if _has_region(body.jaxpr) else None


def _unless_symbolic(rebuild: Any) -> Any:
    """A rule that is told of zeros would see numbers in their place."""
    return lambda eqn, run: None if eqn.params["symbolic_zeros"] else rebuild(eqn, run)


# From an equation to a function that does the same, if fusing changes anything in it.
_REBUILT: dict[str, Callable[[JaxprEqn, Run], Callable[..., Any] | None]] = {
    "shard_map": _shard_map,
    "custom_jvp_call": _unless_symbolic(_custom_jvp),
    "custom_vjp_call": _unless_symbolic(_custom_vjp),
}

"""Runs an equation that holds jaxprs, with each of those fused in its turn."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, jaxpr_as_fun
from jax.interpreters import ad

from jaxops.attention.primitive import Pass
from jaxops.attention.trial import Trial
from jaxops.autodiff.jvp import replacing
from jaxops.fusion import notes
from jaxops.fusion.profit import RULE_SCOPE
from jaxops.jaxpr import compat, flat, sources
from jaxops.translate.loop import LoopFusion
from jaxops.translate.region import RegionFusion

CONTROL_FLOW = {"jit", "closed_call", "scan", "while", "cond", "checkpoint"}

# An equation's body when it is fused, and a function that does with that what the equation does.
Rebuilt = tuple[Any, Callable[..., Any]]


class Run(Protocol):
    def __call__(self, closed: Any, *args: Any, tangents: int = 0) -> list[Any]: ...


def is_open(eqn: JaxprEqn) -> bool:
    """Whether it holds jaxprs that may be fused in their turn, or a loop to report."""
    is_known = compat.name_of(eqn) in (*CONTROL_FLOW, *_REBUILT)
    return is_known or any(map(flat.is_loop, flat.nested(eqn)))


def bind(eqn: JaxprEqn, args: Sequence[Any], run: Run) -> list[Any]:
    if (plain := _with_bodies_run_by(eqn, run)) is not None:
        return flat.bind(plain, args)
    has_ref = any(isinstance(x.aval, jax.ref.AbstractRef) for x in eqn.invars)
    if eqn.primitive.name not in _REBUILT or has_ref:
        notes.of_loops_in(eqn, f"it lies in {flat.label_of(eqn)}, which fuse cannot look into")
        return flat.bind(eqn, args)
    if eqn.params.get("symbolic_zeros"):  # A rebuilt rule would see numbers in their place.
        has_loop = any(map(flat.is_loop, flat.nested(eqn)))
        fused = {"call_jaxpr": _retraced(compat.rule_body(eqn), run)} if has_loop else {}
        return flat.bind(eqn.replace(params=eqn.params | fused), args)
    with sources.in_place_of(eqn):
        closed, function = _REBUILT[eqn.primitive.name](eqn, run)
        if _has_region(closed.jaxpr):
            return list(function(*args))
        notes.repeat(closed.jaxpr)
    return flat.bind(eqn, args)


def without_rules(closed: Any) -> Any:
    """With each function in place of its custom derivative, which may refer to anything."""

    def run(closed: Any, *args: Any, tangents: int = 0) -> list[Any]:
        inputs, outputs, equations = flat.flatten(closed, flat.any_body)
        values = dict(zip(inputs, args, strict=True))
        for each in equations:
            eqn = _with_bodies_run_by(each.eqn, run) or each.eqn
            results = flat.bind(eqn, flat.compute(each.inputs, values))
            values.update(zip(each.outputs, results, strict=True))
        return flat.compute(outputs, values)

    return _retraced(closed, run)


def _with_bodies_run_by(eqn: JaxprEqn, run: Run) -> JaxprEqn | None:
    """None unless it is control flow, whose bodies can simply be replaced."""
    if compat.name_of(eqn) not in CONTROL_FLOW:
        return None
    return compat.with_inner_params(eqn, _with_fused_jaxprs(compat.inner_params(eqn), run))


def _with_fused_jaxprs(params: dict[str, Any], run: Run) -> dict[str, Any]:
    def fused(param: Any) -> Any:
        if isinstance(param, ClosedJaxpr):
            return _retraced(param, run)
        if isinstance(param, Jaxpr):  # Before JAX 0.11 an open jaxpr is another class.
            closed = _retraced(compat.as_closed(param), run)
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
    eqns = (inner for outer in jaxpr.eqns for inner in flat.nested(outer))
    return any(
        isinstance(eqn.params.get("fusion"), RegionFusion | LoopFusion | Pass | Trial)
        for eqn in eqns
    )


def _shard_map(eqn: Any, run: Run) -> Rebuilt:
    params, body = eqn.params, compat.as_closed(eqn.params["jaxpr"])
    mapped = jax.shard_map(
        lambda *shards: tuple(run(body, *shards)),
        axis_names=params["newly_manual_axes"],
        **{key: params[key] for key in ("mesh", "in_specs", "out_specs", "check_vma")},
    )
    closed = jax.make_jaxpr(mapped)(*(x.aval for x in eqn.invars))
    return closed, jaxpr_as_fun(closed)


def _fused_call(run: Run, function: Callable[..., Any], *args: Any, tangents: int = 0) -> Any:
    """A result that is also a residual is one array, so `run` sees it once."""
    trees, order = [], list[int]()

    def distinct(*args: Any) -> list[Any]:
        leaves, tree = jax.tree.flatten(function(*args))
        by_id = {id(x): x for x in leaves}
        trees.append(tree)
        order.extend(list(by_id).index(id(x)) for x in leaves)
        return list(by_id.values())

    outputs = run(jax.make_jaxpr(distinct)(*args), *jax.tree.leaves(args), tangents=tangents)
    return jax.tree.unflatten(trees[0], [outputs[j] for j in order])


def _of_moving(eqn: JaxprEqn, args: Sequence[Any], moving: Sequence[int], *xs: Any) -> list[Any]:
    with jax.named_scope(RULE_SCOPE):
        return flat.bind(eqn, replacing(args, moving, xs))


def _custom_jvp(eqn: JaxprEqn, run: Run) -> Rebuilt:
    """Only what the rule does to primal values is fused. JAX must be able to split off the rest."""
    body = _retraced(compat.rule_body(eqn), run)
    function = jax.custom_jvp(lambda *args: jaxpr_as_fun(body)(*args))

    def rule(primals: Any, tangents: Any) -> Any:
        moving = [i for i, t in enumerate(tangents) if not isinstance(t, SymbolicZero)]

        def both(args: Any, ts: Any) -> Any:
            of_moving = functools.partial(_of_moving, eqn, args, moving)
            return jax.jvp(of_moving, [args[i] for i in moving], ts)

        return _fused_call(run, both, primals, [tangents[i] for i in moving], tangents=len(moving))

    function.defjvp(rule, symbolic_zeros=True)
    return body, function


def _custom_vjp(eqn: JaxprEqn, run: Run) -> Rebuilt:
    body = _retraced(compat.rule_body(eqn), run)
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
    return body, function


_REBUILT = {
    "shard_map": _shard_map,
    "custom_jvp_call": _custom_jvp,
    "custom_vjp_call": _custom_vjp,
}

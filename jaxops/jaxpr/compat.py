"""All that leans on what JAX and Flax do not promise. tests/test_compat.py pins each use."""

import contextlib
import copy
import functools
import gc
import importlib
import re
import sys
import weakref
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from pathlib import Path
from types import FunctionType
from typing import Any, cast

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, find_top_trace, get_opaque_trace_state
from jax.interpreters import mlir, partial_eval

_MATHEMATICS = re.compile(
    re.escape(f"{Path(jax.__file__).parent}/_src/")
    + r"((cudnn|nn|numpy|ops|scipy|third_party)/|lax/(erf|lax|other)\.py)"
)
_SYNONYMS = {
    "CustomJVPTraced": "custom_jvp_call",
    "CustomVJPTraced": "custom_vjp_call",
    "RematTraced": "checkpoint",
    "remat2": "checkpoint",
}


def current_trace() -> Any:
    return find_top_trace(())


def _traces() -> Iterator[str]:
    """The kinds of those at work, from the innermost to the one that runs or records operations."""
    trace = current_trace()
    while trace is not None:
        yield (kind := type(trace).__name__)
        trace = None if kind == "DynamicJaxprTrace" else getattr(trace, "parent_trace", None)


def is_evaluating() -> bool:
    """Whether no transformation is at work, not even `jit`."""
    return next(_traces()) == "EvalTrace"


def is_staging() -> bool:
    """Whether operations end up in a jaxpr, as under `jit`, and do not run one by one."""
    return "DynamicJaxprTrace" in _traces()


def is_linearizing() -> bool:
    return "LinearizeTrace" in _traces()


def transformations_of(eqn: JaxprEqn, since: str) -> set[str]:
    """Those that made the equation, such as "jvp", within the last scope of that name."""
    found: set[str] = set()
    for entry in eqn.source_info.name_stack.stack:
        if type(entry).__name__ == "Transform":
            found.add(entry.name)
        elif entry.name == since:
            found.clear()
    return found


def custom_rule(eqn: JaxprEqn) -> tuple[list[Any], list[Any]]:
    """The functions that make a custom derivative, and the static arguments that they get."""
    thunk = eqn.params.get("jvp_jaxpr_fun") or eqn.params["fwd_jaxpr_thunk"]
    first = _closed_over(_closed_over(thunk.f, "fn"), "fwd" if "bwd" in eqn.params else "jvp")
    rules = [first or thunk, *filter(None, [eqn.params.get("bwd")])]
    static = (args[0] for step, args in rules[-1].transforms if "static" in step.__name__)
    functions = _closed_over(rules[0].f, "jvps") or [rule.f for rule in rules]  # Of `defjvps`.
    return list(filter(None, functions)), [getattr(x, "val", x) for each in static for x in each]


def is_jaxs_own(rule: Any) -> bool:
    """Whether it is the derivative of one of JAX's own functions, and so reads nothing else."""
    return isinstance(rule, FunctionType) and bool(_MATHEMATICS.match(rule.__code__.co_filename))


def _closed_over(function: Any, name: str) -> Any:
    if isinstance(function, FunctionType) and name in (names := function.__code__.co_freevars):
        return (function.__closure__ or ())[names.index(name)].cell_contents
    return None


def inner_params(eqn: JaxprEqn) -> dict[str, Any]:
    """Under jax_custom_vjp3, jax_remat3 and the like, a high primitive holds the true ones."""
    return getattr(eqn.params.get("_prim"), "params", eqn.params)


def with_inner_params(eqn: JaxprEqn, params: dict[str, Any]) -> JaxprEqn:
    high = eqn.params.get("_prim")
    return eqn.replace(params={**eqn.params, "_prim": type(high)(**params)} if high else params)


def name_of(eqn: JaxprEqn) -> str:
    """Its primitive's, the same in every version of JAX and under every setting."""
    name = type(eqn.params["_prim"]).__name__ if "_prim" in eqn.params else eqn.primitive.name
    return _SYNONYMS.get(name, name)


def rule_body(eqn: JaxprEqn) -> Any:
    """The jaxpr of a function with a custom derivative. None for any other equation."""
    if name_of(eqn) not in ("custom_jvp_call", "custom_vjp_call"):
        return None
    return eqn.params["_prim"].traced.jaxpr if "_prim" in eqn.params else eqn.params["call_jaxpr"]


def definition_of(eqn: JaxprEqn) -> Any:
    """The function of what is a high primitive from JAX 0.12 on, and has no derivative to keep."""
    return eqn.params["_prim"].expand if name_of(eqn) == "SearchSorted" else None


def residuals_of_tangent(eqn: JaxprEqn) -> int | None:
    """If it is the tangent of a `custom_vjp`, how many of its first operands are no tangents."""
    if eqn.primitive.name not in ("custom_lin", "call_hi_primitive_linearized"):
        return None
    return eqn.params.get("num_res", len(eqn.invars) - sum(eqn.params.get("nz_in_flat", ())))


def is_high_primitive(x: Any) -> bool:
    """Whether it is the `_prim` of an equation, which holds that one's true parameters."""
    return hasattr(x, "params") and hasattr(x, "expand")


def is_unspecified(x: Any) -> bool:
    """Whether it is what `jit` has in place of a sharding that was not given."""
    return type(x).__name__ == "UnspecifiedValue"


def as_closed(jaxpr: Any, consts: Sequence[Any] = ()) -> Any:
    """Before JAX 0.11 an open jaxpr is another class."""
    return jaxpr if isinstance(jaxpr, ClosedJaxpr) else ClosedJaxpr(jaxpr, consts)


def tiles(array: Any, devices: int) -> np.ndarray:
    """For each dimension and each device, which of the dimension's shards the device holds."""
    sharding = array.sharding._to_xla_hlo_sharding(array.ndim)
    if not sharding.is_tiled():
        return np.zeros((array.ndim, devices), int)
    places = np.argsort(sharding.tile_assignment_devices())
    return np.array(np.unravel_index(places, sharding.tile_assignment_dimensions())[: array.ndim])


def is_for_export(ctx: Any) -> bool:
    return ctx.module_context.lowering_parameters.for_export


def listing_devices(ctx: Any) -> Any:
    """`custom_partitioning` lowers only in a context that lists devices.

    JAX lists them only if it saw that primitive while tracing. Here they are merely counted, so any
    device will do.
    """
    module = ctx.module_context
    count = module.axis_context.num_devices
    context = mlir.ShardingContext(count, (jax.devices()[0],) * count)
    return ctx.replace(module_context=module.replace(axis_context=context))


def register_at_once(name: str, handlers: Any) -> None:
    """`jax.ffi` would put it off until a backend starts, and a refusal then stops that backend."""
    importlib.import_module("jaxlib._jax").register_custom_call_target(name, handlers, "Host", 1)


@functools.cache
def _copying(trace: Any) -> Any:
    """A kind of trace that reads a NumPy array when it is used, as an eager operation does."""

    def new_const(self: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(x, np.ndarray):
            copies = _COPIES.setdefault(self, {})
            if id(x) not in copies or copies[id(x)][1].tobytes() != x.tobytes():
                copies[id(x)] = x, copy.copy(x)
            x = copies[id(x)][1]
        return trace.new_const(self, x, *args, **kwargs)

    return type(trace.__name__, (trace,), {"__slots__": (), "new_const": new_const})


_COPIES = weakref.WeakKeyDictionary[Any, dict[int, Any]]()  # By trace, and by the original.


class _Mark(str):
    """Unlike a plain string, it can be referred to weakly."""


class Tracers:
    """Those that the running `make_jaxpr` makes from now on, and its inputs, with their names.

    Each tracer refers to its trace's description, and nothing else keeps that. So one weak
    reference to the description tells whether any of them is alive. The trace itself would not do,
    since the custom rules in its jaxpr refer to it.
    """

    def __init__(self, inputs: Sequence[Any], names: Sequence[str]) -> None:
        self._trace = current_trace()
        self._trace.__class__ = _copying(cast(Any, type(self._trace)))
        frame, mark = self._trace.frame, _Mark("jaxops.fuse")
        self._description, self._mark = frame.debug_info, weakref.ref(mark)
        frame.debug_info = self._description._replace(traced_for=mark, arg_names=tuple(names))
        for x in inputs:
            x._debug_info = frame.debug_info

    def close(self) -> None:
        """Call it last thing in the trace."""
        frame = self._trace.frame
        frame.debug_info = self._description
        _COPIES.pop(self._trace, None)
        self.constants = frame.constvar_to_val.copy()  # By variable. The jaxpr may lack some.

    def __contains__(self, x: Any) -> bool:
        return type(x) is partial_eval.DynamicJaxprTracer and x._trace is self._trace

    @property
    def are_gone(self) -> bool:
        return self._mark() is None

    def survivors(self) -> list[Any]:
        """It looks at every object of the process."""
        found = [x for x in gc.get_referrers(self._trace) if x in self]
        for x in found:
            x.parent = None  # It kept all that it was computed from.
        alive = list(map(weakref.ref, found))
        found = x = None  # type: ignore[assignment]
        return [x for ref in alive if (x := ref()) is not None]

    @staticmethod
    def atom_of(tracer: Any) -> Any:
        """The variable or the literal that stands for it in the jaxpr."""
        return tracer.val


def subclass_options(base: Any) -> dict[str, Any]:
    """NNX does not pass on to a subclass that a module is no pytree."""
    is_opaque = hasattr(base, "_pytree__is_pytree") and not jax.tree_util.is_tree_node(base)
    return {"pytree": False} if is_opaque else {}


# Pairs of trace states: one that NNX is not to see, and the one that it is to see instead.
_HIDDEN: ContextVar[tuple[tuple[Any, Any], ...]] = ContextVar("hidden", default=())


def _trace_state_for_nnx() -> Any:
    state = get_opaque_trace_state(convention="nnx")
    for hidden, shown in reversed(_HIDDEN.get()):
        state = shown if state == hidden else state
    return state


@contextlib.contextmanager
def hidden_from_nnx(outer: Any) -> Iterator[None]:
    """Has NNX take the running trace for the `outer` trace state.

    NNX lets a module change only in the trace that made it, lest a tracer be left in it. Whoever
    enters this context replaces those tracers. Outside it, NNX's check is as it always was.
    """
    if nnx := sys.modules.get("flax.nnx.tracers"):
        nnx.current_jax_trace = _trace_state_for_nnx  # type: ignore[attr-defined]
    token = _HIDDEN.set((*_HIDDEN.get(), (get_opaque_trace_state(), outer)))
    try:
        yield
    finally:
        _HIDDEN.reset(token)

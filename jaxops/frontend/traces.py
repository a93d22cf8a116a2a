"""The traces of a fused function: making them, and knowing when one can be used again."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.backend import register_backend_cache
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun

from jaxops.frontend import libraries
from jaxops.frontend.call import Call, Outcome, split_arguments, surroundings_of
from jaxops.frontend.retracing import Retracing
from jaxops.frontend.surroundings import Link, Surroundings
from jaxops.fusion import rewrite
from jaxops.fusion.region_pass import is_large

# The sets of static values for which a function keeps its traces.
CAPACITY = 256

# For `jit` to find if it traces. As an argument, it would be kept alive.
_CALL: ContextVar[Call] = ContextVar("call")


class _Unrepeatable(Exception):
    """Takes a jaxpr and its outcome out of `jit`, which must neither keep nor compile it."""


class _Variant:
    """The traces for one skeleton of arguments. They stand as long as their links hold."""

    def __init__(self, around: Surroundings) -> None:
        self.state = around.state
        links = self._links = around.links_to(around.state)
        # By the skeleton of the arguments and the state together.
        self.jitted = functools.lru_cache(CAPACITY)(lambda skeleton: _new_jit(links))

    def stands(self) -> bool:
        return all(map(Link.holds, self._links))


class Traces:
    def __init__(self, fn: Callable[..., Any]) -> None:
        self._fn, self._retracing = fn, Retracing(fn)
        # By the skeleton of the arguments, a list of at most one.
        self._variants = functools.lru_cache(CAPACITY)(lambda skeleton: list[_Variant]())
        register_backend_cache(self._variants, "jaxops.fuse")  # For jax.clear_caches.

    def call(self, args: Any, kwargs: Any) -> Any:
        arguments = split_arguments(args, kwargs)
        kept = [] if arguments.unhashable else self._variants(arguments.skeleton)
        variant = next(filter(_Variant.stands, kept), None)
        if variant is None:
            around = surroundings_of(self._fn, arguments.skeleton)
            if around.is_live or arguments.unhashable:
                if not around.is_live:
                    self._retracing.unhashable(arguments.unhashable[0])
                call = Call(self._fn, arguments, around.state)
                if (module := libraries.running_module()) is not None and module not in around:
                    around = call.surroundings()
                return _run(call, *_trace(call, around, call.arrays))
            if kept:
                self._retracing.replaced()
            kept[:] = [variant := _Variant(around)]

        call = Call(self._fn, arguments, variant.state)
        misses = variant.jitted.cache_info().misses
        jitted = variant.jitted(call.skeleton)
        if variant.jitted.cache_info().misses > misses:
            self._retracing.new_arguments(args, kwargs, variant.state)
        return self._through(jitted, call)

    def _through(self, jitted: Any, call: Call) -> Any:
        token = _CALL.set(call)
        try:
            outcome, arrays = _called(jitted, call.arrays)
        except _Unrepeatable as error:
            closed, outcome = error.args
        else:
            return call.finish(outcome, arrays)
        finally:
            _CALL.reset(token)
        results = _run(call, closed, outcome)
        if outcome.unrepeatable and libraries.running_module() is None:
            self._retracing.unrepeatable(outcome.unrepeatable)
        return results


def _new_jit(links: list[Link]) -> Callable[..., Any]:
    @jax.jit
    def fused(arrays: list[Any]) -> tuple[Outcome, list[Any]]:
        call = _CALL.get()
        around = call.surroundings()
        closed, outcome = _trace(call, around, arrays)
        if outcome.unrepeatable or any(isinstance(x, jax.core.Tracer) for x in closed.consts):
            raise _Unrepeatable(closed, outcome)
        links.extend(around.links_to(_constants(closed)))
        return outcome, rewrite.run(closed, *arrays)

    return fused


def _called(jitted: Any, arrays: list[Any]) -> Any:
    """A loss is written into its caller, where a lowering can see that its logits are spent.

    `jit`'s own inlining would give every equation the caller's source line.
    """
    if any(isinstance(x, jax.core.Tracer) and is_large(x.shape) for x in arrays):
        traced = jitted.trace(arrays)
        results, tree = jax.tree.flatten(traced.out_info)
        if not any(is_large(result.shape) for result in results):
            return jax.tree.unflatten(tree, jaxpr_as_fun(traced.jaxpr)(*map(_array, arrays)))
    return jitted(arrays)


def _constants(closed: Any) -> Iterator[Any]:
    """Its own, and those that a fused function inside it keeps to itself."""
    pending, seen = [closed], {id(closed)}
    while pending:
        closed = pending.pop()
        yield from closed.consts
        for param in (param for eqn in closed.jaxpr.eqns for param in eqn.params.values()):
            for body in param if type(param) is tuple else [param]:
                if isinstance(body, ClosedJaxpr) and id(body) not in seen:
                    seen.add(id(body))
                    pending.append(body)


def _trace(call: Call, around: Surroundings, arrays: Sequence[Any]) -> tuple[Any, Outcome]:
    closed, (outcome, _) = call.stage(functools.partial(call.trace, around), arrays)
    return closed, outcome


def _run(call: Call, closed: Any, outcome: Outcome) -> Any:
    """Operation by operation, so that JAX finds each of them compiled."""
    outputs = rewrite.run(closed, *map(_array, call.arrays))
    return call.finish(outcome, list(map(_array, outputs)))


def _array(x: Any) -> Any:
    return x if isinstance(x, (jax.Array, jax.Ref)) else jnp.asarray(x)

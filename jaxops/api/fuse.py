"""fuse."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, ParamSpec, TypeVar, cast

import jax

from jaxops.api import programs, wrappers
from jaxops.api.arguments import Arguments
from jaxops.api.recording import Recording
from jaxops.jaxpr import compat

P = ParamSpec("P")
R = TypeVar("R")

_TRACE: ContextVar[Any] = ContextVar("trace", default=None)  # Of the innermost fused call.


def fuse(fn: Callable[P, R]) -> Callable[P, R]:
    """Returns `fn` with its elementwise work and row reductions as one GPU kernel each way.

    A norm, a softmax or a loss becomes one kernel forward and one backward, with the operations
    around it, and attention becomes flash kernels. What XLA does as well stays with XLA, so `fn`
    may be any function that `jit` takes.
    Results and gradients are those of `fn`, except that 16-bit values inside a kernel need not be
    rounded. `jaxops.explain` shows what was fused, and why the rest was not.

    Like `grad`, and unlike `jit`, it runs the Python of `fn` at every call, so all that `fn` reads
    is current and all that it changes is changed. Calls that do the same operations share their
    compiled work. A Flax or Equinox module comes back as a module, with the same parameters.
    """
    if not callable(fn):
        raise TypeError(
            f"jaxops.fuse takes a function, and got {type(fn).__name__}. Call it as fuse(f)(x)."
        )
    return cast(Callable[P, R], wrappers.wrapped(fn, _call))


def _call(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if jax.config.jax_disable_jit:  # type: ignore[attr-defined, unused-ignore]
        return fn(*args, **kwargs)
    arguments = Arguments(fn, args, kwargs)
    if _TRACE.get() is compat.current_trace() and not arguments.inputs:
        return fn(*args, **kwargs)  # The call around this one fuses it.

    def call(tracers: list[Any]) -> Any:
        token = _TRACE.set(compat.current_trace())
        try:
            return arguments.call(tracers)
        finally:
            _TRACE.reset(token)

    recording = Recording(arguments, call)
    passed = set(map(id, arguments.leaves))
    constants = tuple(
        i
        for i, x in enumerate(recording.operands)
        if id(x) not in passed and not isinstance(x, jax.core.Tracer)
    )
    return recording.finish(programs.run(recording.jaxpr, recording.operands, constants))

"""fuse."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import jax

from jaxops.frontend.traces import Traces

P = ParamSpec("P")
R = TypeVar("R")


def fuse(fn: Callable[P, R]) -> Callable[P, R]:
    """Returns `fn` with its elementwise work and row reductions as one GPU kernel each way.

    A norm, a softmax or a loss becomes one kernel forward and one backward, with the operations
    around it. What XLA does as well stays with XLA, so `fn` may be any function that `jit` takes.
    Results and gradients are those of `fn`, except that 16-bit values inside a kernel need not be
    rounded. `jaxops.explain` shows what was fused, and why the rest was not.

    Like `jit`, it traces `fn` once for each set of shapes and types. Arguments that are not arrays,
    Python numbers among them, are static. Unlike `jit`, it carries out what `fn` does to its
    arguments, so Flax modules keep their state.
    """
    if not callable(fn):
        raise TypeError(
            f"jaxops.fuse takes a function, and got {type(fn).__name__}. Call it as fuse(f)(x)."
        )
    traces = Traces(fn)

    @functools.wraps(fn)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        if jax.config.jax_disable_jit:  # type: ignore[attr-defined, unused-ignore]
            return fn(*args, **kwargs)
        return traces.call(args, kwargs)

    return wrapper

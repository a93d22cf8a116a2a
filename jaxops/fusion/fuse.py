"""fuse."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np

from jaxops.fusion import rewrite

P = ParamSpec("P")
R = TypeVar("R")


class Call:
    """A call's arguments, apart from the arrays among them. Equal calls share a trace."""

    def __init__(self, args: Any, kwargs: Any) -> None:
        leaves, self._tree = jax.tree.flatten((args, kwargs))
        self._static = [_ARRAY if isinstance(leaf, _ARRAYS) else leaf for leaf in leaves]
        self._key = self._tree, tuple(map(_identity, self._static))

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Call) and self._key == other._key

    def apply(self, fn: Callable[..., Any], arrays: Any) -> Any:
        remaining = iter(arrays)
        leaves = [next(remaining) if leaf is _ARRAY else leaf for leaf in self._static]
        args, kwargs = jax.tree.unflatten(self._tree, leaves)
        return fn(*args, **kwargs)


_ARRAY = object()
_ARRAYS = jax.Array, np.ndarray, np.generic, jax.ShapeDtypeStruct, jax.Ref


def arrays_in(args: Any, kwargs: Any) -> list[Any]:
    return [leaf for leaf in jax.tree.leaves((args, kwargs)) if isinstance(leaf, _ARRAYS)]


def _identity(leaf: Any) -> Hashable:
    """1, 1.0 and True are different arguments, as are the two zeros."""
    if isinstance(leaf, float):
        return leaf.hex()
    try:
        hash(leaf)
    except TypeError:
        return object()  # It may have changed since the last call.
    return type(leaf), leaf


def fuse(fn: Callable[P, R]) -> Callable[P, R]:
    """Returns `fn` with its chains of elementwise operations as one GPU kernel each way.

    A chain that holds a jaxops operator or a power, and any sums that end it, becomes one kernel
    forward and one backward. Everything else stays with XLA, so `fn` may be any function that `jit`
    takes. Results and gradients are those of `fn`, except that 16-bit values inside a chain are not
    rounded. `jaxops.explain` shows what was fused.

    Like `jit`, it traces `fn` once for each set of shapes and types. Arguments that are not arrays,
    Python numbers among them, are static.
    """

    def fused(call: Call, *arrays: Any) -> Any:
        closed, results = jax.make_jaxpr(lambda *xs: call.apply(fn, xs), return_shape=True)(*arrays)
        return jax.tree.unflatten(jax.tree.structure(results), rewrite.run(closed, *arrays))

    compiled = jax.jit(fused, static_argnums=0)

    @functools.wraps(fn)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        return compiled(Call(args, kwargs), *arrays_in(args, kwargs))

    return wrapper

"""fuse."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np

from jaxops.fusion import rewrite

P = ParamSpec("P")
R = TypeVar("R")


_ARRAYS = jax.Array, np.ndarray, np.generic, jax.ShapeDtypeStruct, jax.Ref
_HOLE = object()


@jax.tree_util.register_static
class Skeleton:
    """A pytree with holes where its arrays were. Calls with equal skeletons share a trace."""

    def __init__(self, structure: Any, leaves: list[Any]) -> None:
        self._structure, self._leaves = structure, leaves
        self._key = structure, tuple(map(_identity, leaves))

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Skeleton) and self._key == other._key

    def filled(self, arrays: Iterable[Any]) -> Any:
        remaining = iter(arrays)
        leaves = [next(remaining) if leaf is _HOLE else leaf for leaf in self._leaves]
        return jax.tree.unflatten(self._structure, leaves)


def split_arguments(args: Any, kwargs: Any) -> tuple[Skeleton, list[Any]]:
    return _split((args, kwargs), lambda leaf: isinstance(leaf, _ARRAYS))


def call(fn: Callable[..., Any], arguments: Skeleton, arrays: Any) -> tuple[Skeleton, list[Any]]:
    """Splits the results too. Any other object might hide a tracer, so JAX is left to refuse it."""
    args, kwargs = arguments.filled(arrays)
    return _split(fn(*args, **kwargs), lambda leaf: type(leaf) not in (bool, int, float, str))


def _split(tree: Any, is_array: Callable[[Any], bool]) -> tuple[Skeleton, list[Any]]:
    leaves, structure = jax.tree.flatten(tree)
    skeleton = Skeleton(structure, [_HOLE if is_array(leaf) else leaf for leaf in leaves])
    return skeleton, list(filter(is_array, leaves))


def _identity(leaf: Any) -> object:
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

    @jax.jit
    def fused(arguments: Skeleton, arrays: list[Any]) -> tuple[Skeleton, list[Any]]:
        trace = jax.make_jaxpr(functools.partial(call, fn, arguments), return_shape=True)
        closed, (results, _) = trace(arrays)
        return results, rewrite.run(closed, *arrays)

    @functools.wraps(fn)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        results, arrays = fused(*split_arguments(args, kwargs))
        return results.filled(arrays)

    return wrapper

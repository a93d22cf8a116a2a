"""Tells the user, once, when a fused function is traced again and again."""

import inspect
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from jaxops.frontend import names
from jaxops.frontend.objects import contents

# A model's layers differ in a few ways, and a loop's steps in many.
_PATIENCE = 10
_PATIENCE_WITH_OBJECTS = 64


class Retracing:
    """Has a method to call for each cause of a trace."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        self._fn = fn
        self._numbers: defaultdict[str, set[Any]] = defaultdict(set)
        self._counts: Counter[str] = Counter()
        self._has_warned = False

    def unhashable(self, x: Any) -> None:
        name = type(x).__name__
        self._count(f"a {name} in its arguments has no hash. Make it hashable, or a pytree.")

    def replaced(self) -> None:
        self._count("an array or a module that it refers to is replaced. Pass that as an argument.")

    def unrepeatable(self, reason: str) -> None:
        self._count(f"{reason}. Keep what changes in a pytree, and pass that as an argument.")

    def new_arguments(self, args: Any, kwargs: Any, state: Sequence[Any]) -> None:
        if self._has_warned:
            return
        named = names.of_arguments(self._fn, args, kwargs)
        for name, tree in *named.items(), *((type(x).__name__, x) for x in state):
            for path, number in _numbers(name, tree, set()):
                self._numbers[path].add(number)
                if len(self._numbers[path]) >= _PATIENCE:
                    self._warn(
                        f"`{path}` is a Python number, so each new value compiles again. Make it "
                        "an array, with jnp.asarray."
                    )
        self._count(
            "its arguments keep differing in something other than arrays, such as a new lambda. "
            "Make each such object once, and pass what changes as an array.",
            _PATIENCE_WITH_OBJECTS,
        )

    def _count(self, reason: str, patience: int = _PATIENCE) -> None:
        self._counts[reason] += 1
        if self._counts[reason] >= patience:
            self._warn(reason)

    def _warn(self, reason: str) -> None:
        if self._has_warned:
            return
        self._has_warned = True
        level, frame = 1, inspect.currentframe()
        while frame and frame.f_globals.get("__package__") == __package__:
            level, frame = level + 1, frame.f_back
        name = names.of_function(self._fn)
        warnings.warn(f"jaxops.fuse traces {name} again and again: {reason}", stacklevel=level)


def _numbers(path: str, x: Any, seen: set[int]) -> Iterator[tuple[str, Any]]:
    is_searched = jax.tree_util.is_tree_node(type(x)) or type(x).__hash__ is None
    if type(x) in (int, float, complex):
        yield path, x
    elif (is_searched or isinstance(x, tuple)) and id(x) not in seen:
        seen.add(id(x))
        for key, value in contents(x).items():
            step = f"[{key!r}]" if isinstance(x, (dict, list, tuple)) else f".{key}"
            yield from _numbers(path + step, value, seen)

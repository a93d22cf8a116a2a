"""The few arguments that a fused function does not get as they are.

JAX records what is done to its own arrays wherever they come from. NumPy's must be traced, or it
would do the work itself. So must a lone integer, since JAX would build its value into the jaxpr.
"""

import contextlib
import inspect
import itertools
import threading
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops.api import objects

# Held while objects that other threads can reach have tracers in place of their NumPy arrays.
_LENDING = threading.RLock()
_FEW = 64  # Items. A longer container is judged by its first.


def leaves(*trees: Any) -> list[Any]:
    """Unlike JAX, it sorts no keys, follows no cycle, and takes a data set for one leaf."""
    found, seen, pending = [], dict[int, Any](), list(reversed(trees))
    while pending:
        if not _is_open(x := pending.pop()):
            found.append(x)
        elif id(x) not in seen or isinstance(x, tuple):
            seen[id(x)] = x
            pending += reversed(_children(x))
    return found


def _is_open(x: Any) -> bool:
    if type(x) in (tuple, list, dict) and len(x) > _FEW:
        first = next(iter(x.values() if type(x) is dict else x))
        has_arrays = first is not x and any(
            hasattr(type(y), "dtype") or type(y) is jax.ShapeDtypeStruct for y in leaves(first)
        )
        return has_arrays and len(x) <= objects.LONG
    return jax.tree_util.is_tree_node(type(x))


def _children(node: Any) -> Sequence[Any]:
    if isinstance(node, tuple) or type(node) is list:
        return node
    if type(node) in (dict, OrderedDict, defaultdict):
        return list(node.values())
    visits = itertools.count()  # Only the first is that of the node itself.
    return jax.tree.leaves(node, is_leaf=lambda _: next(visits) > 0)


def is_numpy(x: Any) -> bool:
    return issubclass(type(x), np.ndarray | np.generic) and x.dtype.kind not in "OSUMm"


def _is_integer(x: Any) -> bool:
    is_known = isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer)
    return is_known and not x.shape and jnp.issubdtype(x.dtype, jnp.integer)


class Arguments:
    """
    Attributes:
        parts: The function itself, which may be a module, and then its arguments.
        leaves: Theirs.
        inputs: The ones to trace.
        lock: To hold from `call` until the inputs are back in their places.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        args: Sequence[Any],
        kwargs: dict[str, Any],
        is_traced: Callable[[Any], bool] = is_numpy,
    ) -> None:
        self.parts, self._keywords = (fn, *args, *kwargs.values()), list(kwargs)
        with _LENDING:
            self.leaves = leaves(*self.parts)
        integers = (x for x in self.parts if _is_integer(x) and not is_traced(x))
        self.inputs = [*filter(is_traced, self.leaves), *integers]
        is_lent = not {*map(id, self.inputs)} <= {*map(id, self.parts)}
        self.lock: Any = _LENDING if is_lent else contextlib.nullcontext()

    def names(self) -> list[str]:
        """Of the argument that holds each input, for JAX's errors."""
        if not self.inputs:
            return []
        fn, *values = self.parts
        positional = ["self", *(f"args[{i}]" for i in range(len(values) - len(self._keywords)))]
        with contextlib.suppress(TypeError, ValueError):  # It has no signature.
            parameters = inspect.signature(fn).parameters.values()
            declared = [x.name for x in parameters if x.kind <= x.POSITIONAL_OR_KEYWORD]
            positional[1:] = [*declared, *positional[1 + len(declared) :]][: len(positional) - 1]
        named = zip([*positional, *self._keywords], self.parts, strict=True)
        holder = {id(leaf): name for name, part in named for leaf in leaves(part)}
        return [holder.get(id(x), "self") for x in self.inputs]

    def call(self, tracers: Sequence[Any], parts: Sequence[Any] = ()) -> Any:
        """Puts the tracers into the parts, or these copies of them, and calls the function."""
        turns = defaultdict[int, deque[Any]](deque)  # An array that stands twice is two inputs.
        for x, tracer in zip(self.inputs, tracers, strict=True):
            turns[id(x)].append(tracer)

        def traced(x: Any) -> Any:
            if id(x) not in turns:
                return x
            turns[id(x)].rotate(-1)
            return turns[id(x)][-1]

        given = list(parts or self.parts)
        pending, seen = [given] if tracers else [], set()
        while pending:
            seen.add(id(holder := pending.pop()))
            for key, value in objects.contents(holder).items():
                if (new := objects.mapped(traced, value)) is not value:
                    objects.put(holder, key, new)
                pending += (
                    x for x in objects.within_tuples([new]) if id(x) not in seen and _is_open(x)
                )
        fn, *values = given
        count = len(values) - len(self._keywords)
        return fn(*values[:count], **dict(zip(self._keywords, values[count:], strict=True)))

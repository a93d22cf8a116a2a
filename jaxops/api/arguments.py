"""The few arguments that a fused function does not get as they are.

JAX records what is done to its own arrays wherever they come from. NumPy's must be traced, or it
would do the work itself. So must a lone integer, since JAX would build its value into the jaxpr.
"""

import contextlib
import inspect
import itertools
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops.api import objects


def leaves(*trees: Any) -> list[Any]:
    """Unlike JAX, it sorts no keys, follows no cycle, and takes a data set for one leaf."""
    found, seen, pending = [], dict[int, Any](), list(reversed(trees))
    while pending:
        x = pending.pop()
        if not _is_node(x) or (isinstance(x, tuple | list | dict) and len(x) > objects.LONG):
            found.append(x)
        elif id(x) not in seen or isinstance(x, tuple):
            seen[id(x)] = x
            pending += reversed(_children(x))
    return found


def _is_node(x: Any) -> bool:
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


def _has_numpy(x: Any) -> bool:
    return _is_node(x) and any(map(is_numpy, leaves(x)))


def _is_integer(x: Any) -> bool:
    is_known = isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer)
    return is_known and not x.shape and jnp.issubdtype(x.dtype, jnp.integer)


class Arguments:
    """
    Attributes:
        parts: The function itself, which may be a module, and then its arguments.
        leaves: Theirs.
        inputs: The ones to trace.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        args: Sequence[Any],
        kwargs: dict[str, Any],
        is_traced: Callable[[Any], bool] = is_numpy,
    ) -> None:
        self.parts, self._keywords = (fn, *args, *kwargs.values()), list(kwargs)
        self.leaves = leaves(*self.parts)
        integers = (x for x in self.parts if _is_integer(x) and not is_traced(x))
        self.inputs = [*filter(is_traced, self.leaves), *integers]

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

    def apply(self, parts: Sequence[Any]) -> Any:
        """Calls the first with the others, in place of the function and its arguments."""
        fn, *values = parts
        count = len(values) - len(self._keywords)
        return fn(*values[:count], **dict(zip(self._keywords, values[count:], strict=True)))

    def call(self, tracers: Sequence[Any]) -> Any:
        """A pytree with a NumPy array is copied, so that no other thread meets a tracer in it. What
        the function does to the copy is then done to the original."""
        if not self.inputs:
            return self.apply(self.parts)
        copier = objects.Copier(_has_numpy, zip(self.inputs, tracers, strict=True))
        parts = copier(self.parts)
        copies = [(x, twin, objects.contents(twin)) for x, twin in copier.twins.values()]
        originals = {id(twin): x for x, twin, _ in copies}

        def back(value: Any) -> Any:
            return objects.mapped(lambda x: originals.get(id(x), x), value)

        try:
            return back(self.apply(parts))
        finally:
            for x, twin, before in copies:
                if not objects.are_same(now := objects.contents(twin), before):
                    old = objects.contents(x)
                    kept = {key: old[key] for key in before if now.get(key) is before[key]}
                    objects.overwrite(x, {key: kept.get(key, back(now[key])) for key in now})

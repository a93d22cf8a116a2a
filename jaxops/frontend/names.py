"""What the user calls a function's arguments, for warnings and errors."""

import contextlib
import inspect
import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

_OUR_PLACE = rf"at {re.escape(os.path.dirname(__file__))}\S+ for jit"


def of_function(fn: Callable[..., Any]) -> str:
    return getattr(fn, "__qualname__", type(fn).__name__)


def of_arguments(fn: Callable[..., Any], args: Any, kwargs: Any) -> dict[str, Any]:
    try:
        return dict(inspect.signature(fn).bind(*args, **kwargs).arguments)
    except (TypeError, ValueError):
        return {"args": args, **kwargs}


@contextlib.contextmanager
def in_errors(
    fn: Callable[..., Any], args: Any, kwargs: Any, tracers: Sequence[Any]
) -> Iterator[None]:
    """JAX's errors name the function that it traces: one of ours, which takes a list, `tracers`.

    That has the name of `fn`, so an error about an outer fused function passes through to it.
    """
    try:
        yield
    except Exception as error:
        message = error.args[0] if error.args else None
        ours = rf"function {re.escape(of_function(fn))} {_OUR_PLACE}"
        if isinstance(message, str) and re.search(ours, message):
            paths = {
                id(leaf): name + jax.tree_util.keystr(path)
                for name, tree in of_arguments(fn, args, kwargs).items()
                for path, leaf in jax.tree.leaves_with_path(tree)
            }
            named = {str(i): paths.get(id(x)) for i, x in enumerate(tracers)}

            def path_of(match: re.Match[str]) -> str:
                return named.get(match[1]) or "(an array in a module's state)"

            message = re.sub(_OUR_PLACE, "for jaxops", message)
            error.args = re.sub(r"\btracers\[(\d+)\]", path_of, message), *error.args[1:]
        raise

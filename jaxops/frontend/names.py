"""What the user calls a function's arguments, for warnings and errors."""

import contextlib
import inspect
import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

_OUR_FUNCTION = rf"function \w+ at {re.escape(os.path.dirname(__file__))}\S+ for jit"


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
    """JAX's errors name the function that it traces, which is ours and takes a list, `tracers`."""
    try:
        yield
    except Exception as error:
        message = error.args[0] if error.args else None
        if isinstance(message, str) and re.search(_OUR_FUNCTION, message):
            paths = {
                id(leaf): name + jax.tree_util.keystr(path)
                for name, tree in of_arguments(fn, args, kwargs).items()
                for path, leaf in jax.tree.leaves_with_path(tree)
            }

            def path_of(match: re.Match[str]) -> str:
                return paths.get(id(tracers[int(match[1])]), "(an array in a module's state)")

            message = re.sub(_OUR_FUNCTION, f"function {of_function(fn)} for jaxops", message)
            error.args = re.sub(r"\btracers\[(\d+)\]", path_of, message), *error.args[1:]
        raise

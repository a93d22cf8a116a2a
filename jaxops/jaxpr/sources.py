"""Where in the user's code an equation comes from."""

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn

_PACKAGE = Path(__file__).parents[1]
_LIBRARIES = (f"{Path(jax.__file__).parent}/", f"{_PACKAGE}/ops/")
_LAYER_LIBRARIES = re.compile("/site-packages/(flax|equinox|haiku|optax)/")
_OTHERS = (*_LIBRARIES, f"{_PACKAGE}/", contextlib.__file__)
source_info_util.register_exclusion(f"{_PACKAGE}/")


def with_callers_source(jaxpr: Any, caller: JaxprEqn | None) -> Iterator[JaxprEqn]:
    """A library function is traced once, so its equations remember only its first caller."""
    in_library = (jaxpr.debug_info.func_filename or "").startswith(_LIBRARIES)
    for eqn in jaxpr.eqns:
        if caller is not None:
            outer, inner = caller.source_info, eqn.source_info
            traceback = (
                outer if in_library and caller.primitive.name == "jit" else inner
            ).traceback
            source = inner.replace(
                traceback=traceback, name_stack=outer.name_stack + inner.name_stack
            )
            eqn = eqn.replace(source_info=source)
        yield eqn


@contextlib.contextmanager
def in_place_of(eqn: JaxprEqn) -> Iterator[None]:
    """Under the equation's source line, name stack and mesh."""
    source = eqn.source_info
    name_stack = source_info_util.current_name_stack() + source.name_stack
    with source_info_util.user_context(source.traceback, name_stack=name_stack), eqn.ctx.manager:
        yield


def traced_at(eqn: JaxprEqn, function: Callable[..., Any], avals: Sequence[Any]) -> Any:
    """The function's jaxpr, as if it stood on the equation's line."""

    def located(*args: Any) -> Any:
        with source_info_util.user_context(eqn.source_info.traceback):
            return function(*args)

    return jax.make_jaxpr(located)(*avals)


def source_line(eqn: JaxprEqn) -> str:
    """Inside a library of layers, the line that called the library."""
    line = source_info_util.summarize(eqn.source_info)
    if (traceback := eqn.source_info.traceback) and _LAYER_LIBRARIES.search(line):
        for frame in traceback.frames:
            name = frame.file_name
            if not _LAYER_LIBRARIES.search(name) and not name.startswith(_OTHERS):
                return f"{name}:{frame.line_num} ({frame.function_name})"
    return line

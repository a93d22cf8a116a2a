"""Reads and writes what any Python object holds, as a mapping from names or indices."""

import contextlib
import functools
import sys
from collections import deque
from collections.abc import Iterable, Mapping
from types import CellType, CodeType, FunctionType, MemberDescriptorType, ModuleType
from typing import Any

import jax
import numpy as np

_ARRAYS = jax.Array, jax.core.Tracer, np.ndarray, np.generic, jax.ShapeDtypeStruct, jax.Ref
ATOMS = {type(None), bool, int, float, complex, str, bytes}

# Their globals and classes hold nothing of the user's.
_LIBRARIES = {"jax", "jaxlib", "jaxops", "numpy", "flax", "equinox", "optax"}
# Their objects lead to the whole process, and change by themselves.
_SERVICES = {"asyncio", "concurrent", "logging", "multiprocessing", "queue", "threading", "weakref"}


@functools.lru_cache(1024)
def is_array(kind: type) -> bool:
    return issubclass(kind, _ARRAYS)


def contents(x: Any) -> dict[Any, Any]:
    """Its items or else its attributes, or what a function refers to. None of its code runs."""
    kind: Any = type(x)
    if issubclass(kind, dict):
        return dict(dict.items(x))
    if issubclass(kind, (list, tuple, deque, set, frozenset)):
        return dict(enumerate(x))
    if kind is FunctionType:
        names = _names(x.__code__) if _is_users(x.__globals__.get("__name__")) else ()
        found = {name: x.__globals__[name] for name in names if name in x.__globals__}
        found |= {"__defaults__": x.__defaults__, "__kwdefaults__": x.__kwdefaults__}
        return {**found, **dict(enumerate(x.__closure__ or ()))}
    if kind is CellType:
        with contextlib.suppress(ValueError):  # It is empty.
            return {"cell_contents": x.cell_contents}
    if issubclass(kind, type):
        return {**vars(x), "__bases__": x.__bases__} if _is_users(x.__module__) else {}
    if _is_closed(kind):
        return {}
    found = {}
    for name in _slots(kind):
        with contextlib.suppress(AttributeError):
            found[name] = object.__getattribute__(x, name)
    with contextlib.suppress(AttributeError):
        found.update(object.__getattribute__(x, "__dict__"))
    return found


def is_same(a: Any, b: Any) -> bool:
    """A number or a string may be made anew each time it is read."""
    return a is b or (type(a) is type(b) and type(a) in ATOMS and repr(a) == repr(b))


def update(x: Any, new: Mapping[Any, Any], gone: Iterable[Any] = (), force: bool = False) -> None:
    """Changes its contents. Without `force`, a class that guards its attributes may object."""
    for key in reversed(list(gone)):
        if isinstance(x, (dict, list, deque)):
            del x[key]
        elif isinstance(x, FunctionType):
            del x.__globals__[key]
        else:
            (object.__delattr__ if force else delattr)(x, key)
    for key, value in new.items():
        if isinstance(x, (list, deque)) and key == len(x):
            x.append(value)
        elif isinstance(x, (dict, list, deque)):
            x[key] = value
        elif isinstance(x, FunctionType):
            x.__globals__[key] = value
        else:
            try:
                (object.__setattr__ if force and not isinstance(x, type) else setattr)(
                    x, key, value
                )
            except AttributeError:  # It is frozen, and whoever changed it did so like this.
                object.__setattr__(x, key, value)


def overwrite(x: Any, wanted: Mapping[Any, Any]) -> None:
    """Gives it exactly these contents."""
    if isinstance(x, set):
        x.clear()
        x.update(wanted.values())
    else:
        update(x, wanted, [key for key in contents(x) if key not in wanted], force=True)


@functools.lru_cache(1024)
def _is_closed(kind: type) -> bool:
    package = _package(kind.__module__)
    if is_array(kind) or issubclass(kind, ModuleType) or package in _SERVICES:
        return True
    if hasattr(kind, "lower") and hasattr(kind, "trace"):  # What `jit` has seen is constant.
        return True
    holds_users_objects = "__call__" in dir(kind) or jax.tree_util.is_tree_node(kind)
    return package in ("jax", "jaxlib", "jaxops") and not holds_users_objects


@functools.lru_cache(1024)
def _slots(kind: type) -> list[str]:
    members = (item for base in kind.__mro__ for item in vars(base).items())
    names = (name for name, member in members if isinstance(member, MemberDescriptorType))
    return [
        name for name in names if name not in ("__dict__", "__weakref__", "__vectorcalloffset__")
    ]


@functools.lru_cache(1024)
def _names(code: CodeType) -> tuple[str, ...]:
    inner = (each for each in code.co_consts if isinstance(each, CodeType))
    return (*code.co_names, *(name for each in inner for name in _names(each)))


def _is_users(module: Any) -> bool:
    return _package(module) not in _LIBRARIES and _package(module) not in sys.stdlib_module_names


def _package(module: Any) -> str:
    return str(module).partition(".")[0]

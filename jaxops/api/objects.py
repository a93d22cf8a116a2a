"""Reads and writes what any Python object holds, without running the object's own code."""

import contextlib
import functools
import sys
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from types import (
    FunctionType,
    GetSetDescriptorType,
    MemberDescriptorType,
    ModuleType,
)
from typing import Any

import jax
import numpy as np

# The key of an attribute is its descriptor. Most objects have one: that of their `__dict__`.
Attribute = MemberDescriptorType | GetSetDescriptorType
Contents = dict[Any, Any]
Place = tuple[Any, Contents]  # An object, and some or all of what it holds.

ATOMS = {type(None), bool, int, float, complex, str, bytes}
CONTAINERS = dict, list, deque
LONG = 2**14  # Items. A longer container is taken to be a data set.

_ARRAYS = jax.Array, jax.core.Tracer, np.ndarray, np.generic
_LIBRARIES = {"jax", "jaxlib", "jaxops", "numpy", "flax", "equinox", *sys.stdlib_module_names}
_STORED = "__dict__", "__defaults__", "__kwdefaults__", "args", "cell_contents"  # Not computed.


def is_from_a_library(module: Any) -> bool:
    """Whether the module of this name is one that keeps nothing of the user's."""
    return str(module).partition(".")[0] in _LIBRARIES


def contents(x: Any, last: int | None = None) -> Contents:
    """Its attributes and its items, or so many of its `last` items."""
    kind: Any = type(x)
    if issubclass(kind, type):
        return {} if is_from_a_library(x.__module__) else dict(vars(x))
    if kind is ModuleType and is_from_a_library(vars(x).get("__name__")):
        return {}
    found: Contents = {}
    if issubclass(kind, dict):
        items = (OrderedDict if issubclass(kind, OrderedDict) else dict).items(x)
        found = dict(items if last is None else islice(reversed(items), last))
    elif issubclass(kind, list | deque):
        first = 0 if last is None else max(len(x) - last, 0)
        found = dict(
            enumerate(x if last is None else map(x.__getitem__, range(first, len(x))), first)
        )
    for attribute in _attributes(kind):
        with contextlib.suppress(AttributeError, ValueError):  # It is unset, or an empty cell.
            found[attribute] = attribute.__get__(x)
    if kind is FunctionType and is_from_a_library(x.__globals__.get("__name__")):
        del found[FunctionType.__globals__]
    return found


def _attributes(kind: type) -> list[Any]:
    if kind not in _PLACES:
        bases = () if issubclass(kind, _ARRAYS) else enumerate(kind.__mro__)
        _PLACES[kind] = [(i, x) for i, base in bases for x in vars(base) if _is_attribute(base, x)]
    return [vars(kind.__mro__[i])[name] for i, name in _PLACES[kind]]


# Which base defines each attribute. The descriptors themselves would keep their classes alive.
_PLACES = weakref.WeakKeyDictionary[type, list[tuple[int, str]]]()


def _is_attribute(kind: type, name: str) -> bool:
    if isinstance(member := vars(kind)[name], MemberDescriptorType):
        return name not in ("__builtins__", "__vectorcalloffset__", "__weakref__")
    return isinstance(member, Attribute) and name in _STORED


def put(x: Any, key: Any, value: Any) -> None:
    """It raises `AttributeError` if the attribute is read-only."""
    if isinstance(key, Attribute) and key.__objclass__ is functools.partial:
        fields = {name: getattr(x, name) for name in ("func", "args", "keywords", "__dict__")}
        x.__setstate__(tuple((fields | {key.__name__: value}).values()))
    elif isinstance(key, Attribute):
        key.__set__(x, value)
    elif isinstance(x, type):
        type.__setattr__(x, key, value)
    else:
        _base(x).__setitem__(x, key, value)


def overwrite(x: Any, wanted: Contents) -> None:
    """Gives it exactly these contents, in this order."""
    now, items = contents(x), {k: v for k, v in wanted.items() if not isinstance(k, Attribute)}
    if isinstance(x, CONTAINERS):
        x.clear()
        x.update(items) if isinstance(x, dict) else x.extend(items.values())
        now = contents(x)
    for key in now.keys() - wanted.keys():
        key.__delete__(x) if isinstance(key, Attribute) else delattr(x, key)
    for key, value in wanted.items():
        if key not in now or now[key] is not value:
            put(x, key, value)


def replace(x: Any, key: Any, old: Any, new: Any) -> None:
    """If a callback or another thread has moved the old value, this finds it."""
    with contextlib.suppress(LookupError):
        if (
            not isinstance(x, CONTAINERS)
            or isinstance(key, Attribute)
            or _base(x).__getitem__(x, key) is old
        ):
            return put(x, key, new)
    for key in (key for key, value in contents(x).items() if value is old):
        put(x, key, new)


def _base(x: Any) -> Any:
    return next(kind for kind in CONTAINERS if isinstance(x, kind))


def within_tuples(values: Iterable[Any], longest: float = LONG) -> Iterator[Any]:
    """A tuple cannot change, so its items count as those of whatever holds it."""
    for x in values:
        if not issubclass(type(x), tuple):
            yield x
        elif len(x) <= longest:
            yield from within_tuples(x, longest)


def mapped(function: Callable[[Any], Any], x: Any) -> Any:
    """Applies it within tuples. One in which nothing changes stays the same object."""
    if not issubclass(type(x), tuple):
        return function(x)
    items = [mapped(function, each) for each in x]
    if all(a is b for a, b in zip(items, x, strict=True)):
        return x
    twin: Any = tuple.__new__(type(x), items)
    overwrite(twin, contents(x))
    return twin

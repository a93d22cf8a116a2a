"""Reads, writes and copies what any Python object holds, without running the object's own code."""

import contextlib
import copy
import functools
import sys
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from types import (
    CellType,
    FunctionType,
    GetSetDescriptorType,
    MemberDescriptorType,
    MethodType,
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
_EXTRA = {CellType: ["cell_contents"], FunctionType: ["__defaults__", "__kwdefaults__"]}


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
        items = x.items() if kind is dict else dict.items(x)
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


@functools.lru_cache(1024)
def _attributes(kind: type) -> list[Any]:
    members = (
        []
        if issubclass(kind, _ARRAYS)
        else [x for base in kind.__mro__ for x in vars(base).items()]
    )
    return [
        member
        for name, member in members
        if isinstance(member, Attribute)
        and name not in ("__builtins__", "__vectorcalloffset__", "__weakref__")
        and (
            isinstance(member, MemberDescriptorType) or name in ("__dict__", *_EXTRA.get(kind, ()))
        )
    ]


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
        next(kind for kind in CONTAINERS if isinstance(x, kind)).__setitem__(x, key, value)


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


def are_same(first: Contents, second: Contents) -> bool:
    return list(first) == list(second) and all(first[key] is second[key] for key in first)


def within_tuples(values: Iterable[Any]) -> Iterator[Any]:
    """A tuple cannot change, so its items count as those of whatever holds it."""
    for x in values:
        if not issubclass(type(x), tuple):
            yield x
        elif len(x) <= LONG:
            yield from within_tuples(x)


def mapped(function: Callable[[Any], Any], x: Any) -> Any:
    """Applies it within tuples. One in which nothing changes stays the same object."""
    if not issubclass(type(x), tuple):
        return function(x)
    items = [mapped(function, each) for each in x]
    return (
        x if all(a is b for a, b in zip(items, x, strict=True)) else tuple.__new__(type(x), items)
    )


class Copier:
    """Copies the objects that are wanted, and shares the others.

    Attributes:
        twins: Each object that it has copied, and the copy, by the identity of the first.
    """

    def __init__(
        self, is_wanted: Callable[[Any], bool], replacements: Iterable[tuple[Any, Any]]
    ) -> None:
        """An object that is to be replaced several times gets each of its replacements in turn."""
        self._is_wanted, self.twins = is_wanted, dict[int, tuple[Any, Any]]()
        self._replacements = defaultdict[int, deque[Any]](deque)
        for x, replacement in replacements:
            self._replacements[id(x)].append(replacement)

    def __call__(self, x: Any) -> Any:
        return mapped(self._copy, x)

    def _copy(self, x: Any) -> Any:
        if replacements := self._replacements.get(id(x)):
            replacements.rotate(-1)
            return replacements[-1]
        if id(x) in self.twins:
            return self.twins[id(x)][1]
        if type(x) is MethodType:
            return MethodType(x.__func__, self(x.__self__))
        if type(x) in ATOMS or not self._is_wanted(x):
            return x
        try:
            twin = object.__new__(type(x))
        except TypeError:  # A part of it is written in C.
            twin = copy.copy(x)
        self.twins[id(x)] = x, twin
        if not isinstance(x, CONTAINERS) or len(x) <= LONG:
            overwrite(twin, {key: self(each) for key, each in contents(x).items()})
        return twin

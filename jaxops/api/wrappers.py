"""Puts something around the calls of a function, so that it stays the kind of thing that it was."""

import functools
import inspect
import sys
import types
from collections.abc import Callable
from typing import Any, cast

import jax

from jaxops.api import objects
from jaxops.jaxpr import compat

# It takes a function and then the arguments for it.
Around = Callable[..., Any]

# A library that nobody has imported has no modules to find.
_LIBRARIES = "flax.nnx", "flax.linen", "equinox"


def wrapped(fn: Callable[..., Any], around: Around) -> Any:
    modules = tuple(sys.modules[name].Module for name in _LIBRARIES if name in sys.modules)
    if isinstance(fn, type) and issubclass(fn, modules) and "__call__" in dir(fn):
        return _subclass(cast(Any, fn), around)
    if isinstance(fn, modules):
        twin = _blank(type(fn), around)
        objects.overwrite(twin, objects.contents(fn))  # The two have one `__dict__`.
        return twin
    if (inspect.isroutine(fn) and not inspect.ismethod(fn)) or isinstance(fn, type):
        return _function(fn, around)
    return (PytreeProxy if jax.tree_util.is_tree_node(type(fn)) else Proxy)(fn, around)


def _function(fn: Callable[..., Any], around: Around) -> Callable[..., Any]:
    @functools.wraps(fn, updated=() if isinstance(fn, type) else functools.WRAPPER_UPDATES)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(fn, *args, **kwargs)

    return wrapper


@functools.cache
def _subclass(base: Any, around: Around) -> Any:
    """It has the same name, by which Linen names a module's parameters."""
    names = {key: getattr(base, key) for key in ("__module__", "__qualname__", "__doc__")}

    def __hash__(self: Any) -> int:
        """`jit` takes only a function with a hash, and a module with arrays may have none."""
        try:
            return base.__hash__(self)
        except TypeError:
            return id(self)

    def __reduce_ex__(self: Any, protocol: int) -> Any:
        """`pickle` would look for the class by its name, and find the base."""
        return _blank, (base, around), *base.__reduce_ex__(self, protocol)[2:]

    members = {
        **names,
        "__reduce_ex__": __reduce_ex__,
        "__call__": _function(base.__call__, around),
    }
    options = compat.subclass_options(base)
    subclass = types.new_class(base.__name__, (base,), options, lambda body: body.update(members))
    subclass.__hash__ = __hash__  # type: ignore[assignment, method-assign]
    return subclass


def _blank(base: Any, around: Around) -> Any:
    return object.__new__(_subclass(base, around))


class Proxy:
    """Its attributes are those of the callable object."""

    __slots__ = "__weakref__", "__wrapped__", "_around"

    def __init__(self, fn: Callable[..., Any], around: Around) -> None:
        object.__setattr__(self, "__wrapped__", fn)
        object.__setattr__(self, "_around", around)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._around(self.__wrapped__, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "__wrapped__"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.__wrapped__, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self.__wrapped__, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.__wrapped__, self._around)


class PytreeProxy(Proxy):
    """And so are its leaves."""

    __slots__ = ()


jax.tree_util.register_pytree_node(
    PytreeProxy,
    lambda proxy: ([proxy.__wrapped__], proxy._around),
    lambda around, children: PytreeProxy(children[0], around),
)

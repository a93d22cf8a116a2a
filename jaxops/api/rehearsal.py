"""Traces a call for `explain`. No array gets a value, so the call must leave no mark."""

import contextlib
import copy
import enum
import functools
import sys
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Sequence
from types import MethodType, SimpleNamespace
from typing import Any

import jax

from jaxops.api import holders, objects, wrappers
from jaxops.api.arguments import Arguments, is_numpy, leaves
from jaxops.api.objects import Place
from jaxops.api.recording import NEARBY, Recording

SURROUNDINGS = 2**16  # The references around a function that are remembered: a large model's.

_RECORDS = *objects.CONTAINERS, set, SimpleNamespace, Namespace, functools.partial, wrappers.Proxy


def rehearse(
    fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Any, list[int]]:
    """The jaxpr of the call, and which of its inputs are arguments or a module's variables.

    The function gets copies of its arguments. An array that it stores elsewhere is taken back.
    """
    arguments = Arguments(fn, args, kwargs, is_traced=_is_array)
    arguments.lock = contextlib.nullcontext()  # Only copies get tracers.
    around = holders.nearby(arguments.parts, SURROUNDINGS)
    before = {id(x): (x, objects.contents(x)) for x, _ in around}

    def call(tracers: list[Any]) -> Any:
        copies = _copied({}, arguments.parts)
        return arguments.call(tracers, copies), copies

    recording = Recording(arguments, call)
    _take_back(recording.stored, before)
    if recording.error:
        raise recording.error
    variable = getattr(sys.modules.get("flax.nnx"), "Variable", ())
    variables = (x for x, _ in before.values() if issubclass(type(x), variable))
    wanted = {*map(id, arguments.inputs), *(id(leaf) for x in variables for leaf in leaves(x))}
    return recording.jaxpr, [i for i, x in enumerate(recording.operands) if id(x) in wanted]


def _is_array(x: Any) -> bool:
    return is_numpy(x) or isinstance(x, jax.Array | jax.ShapeDtypeStruct)


def _copied(twins: dict[int, Any], tree: Any) -> Any:
    """`twins` has the copies so far, by the identity of their originals."""

    def twin_of(x: Any) -> Any:
        if type(x) is MethodType:
            return MethodType(x.__func__, _copied(twins, x.__self__))
        if id(x) not in twins and _can_copy(x):
            try:
                twins[id(x)] = object.__new__(type(x))
            except TypeError:  # A part of it is written in C.
                twins[id(x)] = copy.copy(x)
            if not isinstance(x, objects.CONTAINERS) or len(x) <= objects.LONG:
                held = {key: _copied(twins, each) for key, each in objects.contents(x).items()}
                objects.overwrite(twins[id(x)], held)
        return twins.get(id(x), x)

    return objects.mapped(twin_of, tree)


def _can_copy(x: Any) -> bool:
    """Not a thing that is known by its identity alone, nor one that would close what it shares."""
    kind = type(x)
    if isinstance(x, _RECORDS) or (x is not None and jax.tree_util.is_tree_node(kind)):
        return True
    is_users = kind.__module__.startswith("flax") or not objects.is_from_a_library(kind.__module__)
    if not is_users or isinstance(x, type | enum.Enum) or hasattr(kind, "__del__"):
        return False
    return any(type(value) is not dict or value for value in objects.contents(x).values())


def _take_back(stored: Sequence[Place], before: dict[int, Place]) -> None:
    """Undoes only the changes that lead to one of those arrays, which no other thread has made."""
    keys = {(id(x), key) for x, held in stored for key in held}
    new = {number for number, _ in keys if number not in before}

    def is_spoiled(x: Any, key: Any, value: Any) -> bool:
        return (id(x), key) in keys or any(id(y) in new for y, _ in holders.nearby([value], NEARBY))

    for x, held in before.values():
        now = objects.contents(x)
        changed = (key for key, value in now.items() if key not in held or held[key] is not value)
        if spoiled := {key for key in changed if is_spoiled(x, key, now[key])}:
            others = {key: value for key, value in now.items() if key not in spoiled}
            restored = {key: held[key] for key in held if key in spoiled or key in others} | others
            objects.overwrite(x, held if isinstance(x, list | deque) else restored)

"""One call of a function, as a function from arrays to arrays."""

import contextlib
import inspect
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax.extend.core import find_top_trace

from jaxops.frontend import libraries, names
from jaxops.frontend.changes import Watch
from jaxops.frontend.objects import contents, overwrite, update
from jaxops.frontend.skeleton import Skeleton, Split
from jaxops.frontend.surroundings import Slot, Surroundings

# Held while state that other threads can reach holds tracers.
_LENDING = threading.RLock()


@jax.tree_util.register_static
@dataclass(frozen=True, eq=False)
class Outcome:
    """All that a call did, but for the values of its arrays."""

    skeleton: Skeleton  # Of its results, and its changes to pytrees.
    slots: Sequence[Slot]  # Where else it stored arrays.
    unrepeatable: str  # Why another call must run the function again, if it must.


def surroundings_of(fn: Callable[..., Any], arguments: Skeleton, *more: Any) -> Surroundings:
    inner = inspect.unwrap(fn, stop=lambda each: not inspect.isfunction(each))
    return Surroundings([fn, inner, *arguments.leaves, *arguments.metadata, *more])


class Call:
    """The function gets copies of pytrees, and any other object as it is.

    It can reach `state` without being passed it, so no copy would do. That is lent tracers instead.
    """

    def __init__(self, fn: Callable[..., Any], arguments: Split, state: Sequence[Any]) -> None:
        self._fn, self._state = fn, tuple(state)
        if state:
            with _LENDING:
                arguments = Split((self._state, *arguments.tree[1:]))
        self.skeleton, self.arrays = arguments.skeleton, arguments.arrays
        self._nodes = arguments.nodes

    @classmethod
    def of(cls, fn: Callable[..., Any], args: Any, kwargs: Any) -> "Call":
        arguments = split_arguments(args, kwargs)
        return cls(fn, arguments, surroundings_of(fn, arguments.skeleton).state)

    def stage(self, step: Callable[..., Any], arrays: Sequence[Any]) -> tuple[Any, Any]:
        """The jaxpr and the results of `trace` or `rehearse`, as `names.in_errors` expects it."""

        def named(tracers: Sequence[Any]) -> Any:
            return step(tracers)

        named.__name__ = names.of_function(self._fn)
        return jax.make_jaxpr(named, return_shape=True)(arrays)

    def surroundings(self) -> Surroundings:
        return surroundings_of(self._fn, self.skeleton, libraries.running_module())

    def trace(self, around: Surroundings, tracers: Sequence[Any]) -> tuple[Outcome, list[Any]]:
        """Runs the function. The slots of the outcome hold None until `finish`."""
        trace = find_top_trace(())

        def is_new(x: Any) -> bool:
            return issubclass(type(x), jax.core.Tracer) and x._trace is trace

        with self._arguments(tracers) as (args, kwargs, nodes):
            watch = Watch(nodes, around)
            with names.in_errors(self._fn, args, kwargs, tracers):
                results = self._fn(*args, **kwargs)
            outputs = Split((results, *watch.changes()), nodes)

        changed, slots, arrays = around.changed(), [], outputs.arrays
        for slot, stored in list(around.slots(changed, is_new)):
            slot.fill(itertools.repeat(None))
            slots.append(slot)
            arrays += stored

        made = [x for x in outputs.skeleton.leaves if x not in around]
        for x in *made, *outputs.skeleton.metadata:
            if any(around.slots([[x]], is_new)):
                name = (x[0] if type(x) is tuple else type(x)).__name__
                raise TypeError(
                    f"jaxops.fuse cannot hand back a {name} that hides an array. Return the array "
                    "itself, or register the class as a pytree."
                )

        reasons = [
            *(f"it changes a {type(x).__name__}" for x in changed if around.owns(x)),
            *(f"it stores an array in a {type(slot.holder).__name__}" for slot in slots),
            *(
                f"it returns a {type(x).__name__}"
                for x in outputs.skeleton.leaves
                if _is_mutable(x, around)
            ),
        ]
        return Outcome(outputs.skeleton, slots, reasons[0] if reasons else ""), arrays

    def finish(self, outcome: Outcome, arrays: Sequence[Any]) -> Any:
        """Carries out the changes, and returns the results."""
        remaining = iter(arrays)
        results, *changes = outcome.skeleton.filled(remaining, list(self._nodes))
        for slot in outcome.slots:
            slot.fill(remaining)
        for change in changes:
            update(*change)
        return results

    def rehearse(self, tracers: Sequence[Any]) -> list[Any]:
        """The arrays that the call makes. It leaves everything as it was."""
        around, slots = self.surroundings(), list[Slot]()
        try:
            outcome, arrays = self.trace(around, tracers)
            slots += outcome.slots
            return arrays
        finally:
            for x in around.changed():
                if around.owns(x) or any(x is slot.holder for slot in slots):
                    around.restore(x)

    @contextlib.contextmanager
    def _arguments(self, tracers: Sequence[Any]) -> Iterator[tuple[Any, Any, list[Any]]]:
        with contextlib.ExitStack() as loans:
            if self._state:
                loans.enter_context(_LENDING)
            lent = len(Split(self._state).nodes)  # They are numbered first.

            def place(number: int, copy: Any) -> Any:
                if number >= lent or not libraries.is_state(copy):
                    return copy
                original = self._nodes[number]
                loans.callback(overwrite, original, contents(original))
                overwrite(original, contents(copy))
                return original

            nodes: list[Any] = []
            _, args, keys, values = self.skeleton.filled(tracers, nodes, place)
            yield args, dict(zip(keys, values, strict=True)), nodes


def split_arguments(args: Any, kwargs: Any) -> Split:
    """With room for the state in front."""
    return Split(((), args, tuple(kwargs), tuple(kwargs.values())))


def _is_mutable(x: Any, around: Surroundings) -> bool:
    """Whether two calls may not return this one object."""
    is_unique = type(x).__hash__ is object.__hash__ and not callable(x) and x not in around
    return is_unique or type(x).__hash__ is None

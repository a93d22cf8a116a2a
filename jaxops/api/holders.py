"""Finds the objects that hold a finished trace's tracers."""

import functools
import gc
import heapq
import itertools
import sys
from collections.abc import Iterator, Sequence
from types import FunctionType, ModuleType
from typing import Any

from jaxops.api.objects import ATOMS, CONTAINERS, Place, contents, within_tuples
from jaxops.jaxpr.compat import Tracers

TAIL = 16  # The items of a longer container that are looked at first, since it grows at its end.
CODE = 2**12  # Globals and classes lead everywhere, so they count as containers of this length.
_CACHE = type(functools.lru_cache(len))


def nearby(roots: Sequence[Any], budget: int) -> Iterator[Place]:
    """The objects that these lead to, with their contents, for about `budget` references in all.

    The way through small containers comes first, so a data set beside a model costs nothing.
    """
    order, seen = itertools.count(), dict[int, Any]()
    queue: list[tuple[int, int, Any, int | None]] = []
    distance, found = 0, dict[Any, Any](enumerate(roots))
    while budget > 0:
        namespace = found.get(FunctionType.__globals__)
        for x in within_tuples(found.values()):
            if type(x) not in ATOMS and id(x) not in seen:
                seen[id(x)] = x
                size = len(x) if issubclass(type(x), CONTAINERS) else 0
                start = distance + CODE * (x is namespace or issubclass(type(x), type | ModuleType))
                if size > TAIL:
                    heapq.heappush(queue, (start + TAIL, next(order), x, TAIL))
                if size <= budget:
                    heapq.heappush(queue, (start + size + 1, next(order), x, None))
        if not queue:
            return
        distance, _, holder, last = heapq.heappop(queue)
        found = contents(holder, last)
        budget -= len(found)
        yield holder, found


def anywhere(tracers: Tracers, roots: Sequence[Any]) -> Iterator[Place]:
    """The last resort, whose time grows with all the objects of the process.

    What only garbage holds must not be computed, so that is collected first, the young before all.
    """
    for generation in 1, 2:
        gc.collect(generation)
        if tracers.are_gone:
            return
    if gc.get_freeze_count():  # The collector no longer lists the objects from before that.
        yield from nearby([*roots, *sys.modules.values()], sys.maxsize)
    held, holders = tuple(tracers.survivors()), []
    while held:
        referrers = [x for x in gc.get_referrers(*held) if x is not held]
        holders += [x for x in referrers if not _is_fixed(x)]
        held = tuple(filter(_is_fixed, referrers))
        referrers.clear()
    for x in holders:
        if type(x) is _CACHE:  # Nothing can be put into one, but it may forget.
            x.cache_clear()
        yield x, contents(x)


def _is_fixed(x: Any) -> bool:
    """Whether only its own holder can change it: a tuple, or the attributes of a class."""
    return issubclass(type(x), tuple) or (type(x) is dict and {"__module__", "__doc__"} <= x.keys())

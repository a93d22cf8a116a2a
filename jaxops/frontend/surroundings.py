"""The objects that a function can reach, other than through the pytrees of its arguments."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from types import FunctionType
from typing import Any, NamedTuple

import jax

from jaxops.frontend import libraries
from jaxops.frontend.objects import ATOMS, contents, is_same, overwrite, update
from jaxops.frontend.skeleton import Split


class Link(NamedTuple):
    """References that an object held."""

    holder: Any
    held: dict[Any, Any]

    def holds(self) -> bool:
        return _includes(contents(self.holder), self.held)

    def is_all(self) -> bool:
        now = contents(self.holder)
        return len(now) == len(self.held) and _includes(now, self.held)


def _includes(now: dict[Any, Any], held: dict[Any, Any]) -> bool:
    return all(key in now and is_same(now[key], value) for key, value in held.items())


class Slot(NamedTuple):
    """Where a function stored arrays: alone or in tuples, which cannot be changed in place."""

    holder: Any
    key: Any
    structure: Any
    leaves: dict[int, Any]  # Those that were not its arrays.

    def fill(self, arrays: Iterator[Any]) -> None:
        places = range(self.structure.num_leaves)
        leaves = [self.leaves[i] if i in self.leaves else next(arrays) for i in places]
        update(self.holder, {self.key: self.structure.unflatten(leaves)}, force=True)


class Surroundings:
    """A snapshot of all that is reachable from some objects, up to any state that is a pytree.

    An object is *owned* if no function or class lies on the way to it. It is then part of an
    argument, where a change matters. Any other may change as it does under `jit`: while tracing.
    """

    def __init__(self, roots: Iterable[Any]) -> None:
        self.state: list[Any] = []
        self.is_live = False
        self._seen: dict[int, Link] = {}
        self._owned: set[int] = set()
        self._state: set[int] = set()
        owned, others = list(roots), list[Any]()
        while owned or others:
            is_owned = bool(owned)
            x = (owned or others).pop()
            if type(x) in ATOMS or id(x) in self._seen:
                continue
            children = self._note(x)
            if is_owned and not issubclass(type(x), (FunctionType, type)):
                self._owned.add(id(x))
                owned += children
            else:
                others += children
            others.append(type(x))

    def _note(self, x: Any) -> Iterable[Any]:
        if libraries.is_state(x):
            self._seen[id(x)] = Link(x, {})
            self._state.add(id(x))
            self.state.append(x)
            skeleton = Split(x).skeleton
            return *skeleton.leaves, *skeleton.metadata
        self.is_live = self.is_live or libraries.is_live(x)
        link = self._seen[id(x)] = Link(x, contents(x))
        return link.held.values()

    def __contains__(self, x: Any) -> bool:
        return id(x) in self._seen

    def links_to(self, targets: Iterable[Any]) -> list[Link]:
        """The references that lead to any of these."""
        pending = [id(x) for x in targets if x in self]
        holders = defaultdict(list)
        for link in self._seen.values() if pending else ():
            for key, value in link.held.items():
                holders[id(value)].append((link, key))
        links: dict[int, Link] = {}
        while pending:
            for (holder, held), key in holders.pop(pending.pop(), ()):
                pending.append(id(holder))
                links.setdefault(id(holder), Link(holder, {})).held[key] = held[key]
        return list(links.values())

    def changed(self) -> list[Any]:
        return [
            link.holder
            for number, link in self._seen.items()
            if number not in self._state and not link.is_all()
        ]

    def owns(self, x: Any) -> bool:
        return id(x) in self._owned

    def restore(self, x: Any) -> None:
        overwrite(x, self._seen[id(x)].held)

    def slots(
        self, roots: Iterable[Any], is_new: Callable[[Any], bool]
    ) -> Iterator[tuple[Slot, list[Any]]]:
        """Where there are new arrays, in these objects or in new ones that they lead to."""
        pending = list(roots)
        visited = {id(x): x for x in pending}
        while pending:
            holder = pending.pop()
            for key, value in contents(holder).items():
                leaves, structure = jax.tree.flatten(value, lambda x: not isinstance(x, tuple))
                others = {i: leaf for i, leaf in enumerate(leaves) if not is_new(leaf)}
                if len(others) < len(leaves):
                    yield Slot(holder, key, structure, others), list(filter(is_new, leaves))
                for leaf in others.values():
                    if type(leaf) not in ATOMS and leaf not in self and id(leaf) not in visited:
                        visited[id(leaf)] = leaf
                        pending.append(leaf)

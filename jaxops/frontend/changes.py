"""What a function did to copies of its arguments, as data that can be done to the originals."""

from collections.abc import Container, Iterator, Sequence
from typing import Any

import jax

from jaxops.frontend.objects import contents, is_same

# A node, its new contents and the keys that it lost: the arguments of `objects.update`.
Change = tuple[Any, dict[Any, Any], tuple[Any, ...]]
Flat = tuple[list[Any], Any]


class Watch:
    """Remembers the nodes of a pytree.

    Each answers for all that it holds, up to the next node or to what it shares with its original.
    """

    def __init__(self, nodes: Sequence[Any], shared: Container[Any]) -> None:
        self._ids, self._shared = set(map(id, nodes)), shared
        self._before = [
            (node, self._whole(node), {key: self._flat(x) for key, x in contents(node).items()})
            for node in nodes
        ]

    def changes(self) -> Iterator[Change]:
        for node, whole, before in self._before:
            now = contents(node)
            new = {key: x for key, x in now.items() if not _same(before.get(key), self._flat(x))}
            gone = tuple(key for key in before if key not in now)
            if not new and not gone:
                continue
            try:
                is_hidden = _same(whole, self._whole(node))
            except ValueError:  # It is used up, like Equinox's State. The original is still good.
                continue
            # Outside the pytree, the copy's value was not the original's. Only a memo is safe.
            if is_hidden and (names := [key for key in new if key in before and before[key][0]]):
                raise TypeError(
                    f"jaxops.fuse cannot carry out a change to {type(node).__name__}.{names[0]}, "
                    "which is not part of the pytree. Make it a field, or return the new value."
                )
            yield node, new, gone

    def _whole(self, node: Any) -> Flat | None:
        """Lists and dicts hide nothing."""
        return None if type(node) in (list, dict) else self._flat(node, node)

    def _flat(self, tree: Any, root: Any = None) -> Flat:
        def is_leaf(x: Any) -> bool:
            return x is not root and (id(x) in self._ids or x in self._shared)

        return jax.tree.flatten(tree, is_leaf)


def _same(before: Flat | None, after: Flat | None) -> bool:
    if before is None or after is None:
        return False
    return before[1] == after[1] and all(map(is_same, before[0], after[0]))

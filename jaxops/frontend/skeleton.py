"""Splits a pytree into its arrays and the rest. Unlike JAX, it remembers which object is which."""

import dataclasses
from argparse import Namespace
from collections.abc import Callable, Iterable, Sequence
from types import SimpleNamespace
from typing import Any

import jax

from jaxops.frontend import libraries
from jaxops.frontend.objects import ATOMS, contents, is_array

_RECORDS = tuple, list, dict, set, SimpleNamespace, Namespace
_DEEPEST_RECORD = 8
_HOLE = None


class _Static:
    """A value that is compared by its key."""

    __slots__ = "key", "value"

    def __init__(self, value: Any, key: object) -> None:
        self.value, self.key = value, key

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Static) and self.key == other.key


class Skeleton:
    """A pytree with holes where its arrays were. Calls with equal skeletons can share a trace.

    The nodes that could change in place are numbered, children first. The form of an array is a
    hole, of any other leaf a `_Static`, of a node seen before its number, and of any other node a
    tuple: its kind, whether it has a number, and the forms of its children.
    """

    def __init__(self, form: Any, leaves: list[Any], metadata: list[Any]) -> None:
        self._form, self._hash = form, hash(form)
        self.leaves = leaves  # Those that are neither arrays, numbers nor strings.
        self.metadata = metadata  # The classes of its nodes, and their static fields.

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Skeleton) and self._form == other._form

    def filled(
        self,
        arrays: Iterable[Any],
        nodes: list[Any],
        place: Callable[[int, Any], Any] = lambda number, node: node,
    ) -> Any:
        """Appends the nodes that it makes, or what `place` puts in their place, to `nodes`."""
        return _build(self._form, iter(arrays), nodes, place)


def _build(form: Any, arrays: Any, nodes: list[Any], place: Callable[[int, Any], Any]) -> Any:
    if form is _HOLE:
        return next(arrays)
    if type(form) is not tuple:
        return nodes[form] if type(form) is int else form.value
    kind, is_numbered, *forms = form
    children = [_build(each, arrays, nodes, place) for each in forms]
    if type(kind) is _Static:
        node = kind.value.unflatten(children)
    else:
        node = dict(zip(kind, children, strict=True)) if type(kind) is tuple else kind(children)
    if is_numbered:
        nodes.append(node := place(len(nodes), node))
    return node


class Split:
    """A pytree's skeleton, arrays and numbered nodes, of which the `known` ones come first."""

    def __init__(self, tree: Any, known: Sequence[Any] = ()) -> None:
        self.tree = tree
        self.arrays: list[Any] = []
        self.nodes = list(known)
        self.unhashable: list[Any] = []  # The leaves that no later call can be compared with.
        self._numbers: dict[int, int | None] = {id(node): i for i, node in enumerate(known)}
        self._leaves: list[Any] = []
        self._metadata: list[Any] = []
        self.skeleton = Skeleton(self._form(tree), self._leaves, self._metadata)

    def _form(self, x: Any, is_numbered: bool = True) -> Any:
        kind: Any = type(x)
        if kind is tuple:
            return tuple, False, *map(self._form, x)
        if is_array(kind):
            self.arrays.append(x)
            return _HOLE
        if kind in ATOMS:
            return _Static(x, _key(x))
        if not jax.tree_util.is_tree_node(kind) and not isinstance(x, tuple):
            return self._leaf(x)
        if not is_numbered or isinstance(x, tuple):
            return self._node(x, False)
        if id(x) not in self._numbers:
            self._numbers[id(x)] = None
            form = self._node(x, True)
            self._numbers[id(x)] = len(self.nodes)
            self.nodes.append(x)
            return form
        if (number := self._numbers[id(x)]) is None:
            raise ValueError(
                f"jaxops.fuse: a {kind.__name__} contains itself. Remove the reference that leads "
                "back to it, and pass the object as an argument where it is needed."
            )
        return number

    def _node(self, x: Any, is_numbered: bool) -> Any:
        if type(x) is dict:
            return tuple(x), is_numbered, *map(self._form, x.values())
        if type(x) is list:
            return list, is_numbered, *map(self._form, x)
        structure: Any
        children, structure = jax.tree.flatten(x, is_leaf=lambda each: each is not x)
        if (metadata := structure.node_data()) is None:
            return self._leaf(x)
        self._metadata.append(metadata)
        # A list or a dict that the node does not hold was made for this flattening alone.
        forms = (
            self._form(child, type(child) not in (list, dict) or _holds(x, child))
            for child in children
        )
        return _Static(structure, _key(metadata) or structure), is_numbered, *forms

    def _leaf(self, x: Any) -> _Static:
        self._leaves.append(x)
        if (key := _key(x)) is None:
            self.unhashable.append(x)
        return _Static(x, key)


def _holds(node: Any, child: Any) -> bool:
    return any(each is child for each in contents(node).values())


def _key(x: Any, depth: int = 0) -> object:
    """What it is now, or None. 1, 1.0 and True are different, as are the two zeros."""
    if isinstance(x, float):
        return x.hex()
    try:
        hash(x)
    except TypeError:
        is_record = type(x) in _RECORDS or dataclasses.is_dataclass(x)
        if not is_record or depth == _DEEPEST_RECORD or libraries.is_live(x):
            return None
        keys = {name: _key(value, depth + 1) for name, value in contents(x).items()}
        return None if None in keys.values() else (type(x), *keys.items())
    return type(x), x

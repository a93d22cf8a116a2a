"""Gathers, scatters and dynamic slices of unrolled arrays.

No register can be chosen while a kernel runs, so each place that an index could name is a `where`.
"""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import product
from typing import Any

import numpy as np
from jax import lax

from jaxops.ir import scalar
from jaxops.ir.domain import Shape
from jaxops.ir.graph import UnsupportedError, Value
from jaxops.ir.types import BOOL
from jaxops.jaxpr.flat import Equation
from jaxops.translate.arithmetic import AT_LEAST
from jaxops.translate.axes import Placing, SubAxis, unify
from jaxops.translate.emit import Site, Unrolled, arranged, each_index
from jaxops.translate.indexing import is_outside
from jaxops.translate.small import keys

Starts = Mapping[int, Value | int]  # Of a window, by axis. Along any other it starts at 0.
Combine = Callable[[Value, Value], Value]  # From an element and its update.
_MODE = lax.GatherScatterMode


def _where(condition: Value, chosen: Unrolled, otherwise: Unrolled) -> Unrolled:
    def one(a: Value, b: Value) -> list[Value]:
        return [scalar.WHERE(condition, a, b, dtype=b.dtype)]

    return each_index(one, chosen, otherwise)[0]


def _places(start: Value | int, last: int, clamps: bool) -> Iterator[tuple[int, Value | None]]:
    """Where a window may start along one axis, each with the condition unless that is certain."""
    known = start if isinstance(start, int) else start.node.constant
    if known is not None or (clamps and not last):
        if clamps or 0 <= known <= last:
            yield min(max(int(known or 0), 0), last), None
        return
    assert isinstance(start, Value)
    for k in range(min(last, np.iinfo(start.dtype).max) + 1):
        place = start.constant(k)
        if clamps and k in (0, last):
            yield k, AT_LEAST(*((start, place) if k else (place, start)), dtype=BOOL)
        else:
            yield k, scalar.EQUAL(start, place, dtype=BOOL)


def _windows(
    shape: Shape, starts: Starts, sizes: Shape, clamps: bool
) -> Iterator[tuple[Any, Value | None]]:
    """The same along all axes, each as an index of NumPy's."""
    ends = enumerate(n - size for n, size in zip(shape, sizes, strict=True))
    for corner in product(*(_places(starts.get(axis, 0), last, clamps) for axis, last in ends)):
        conditions = [each for _, each in corner if each is not None]
        window = (slice(k, k + size) for (k, _), size in zip(corner, sizes, strict=True))
        yield (*window, ...), functools.reduce(scalar.AND, conditions) if conditions else None


def _read(x: Unrolled, starts: Starts, sizes: Shape) -> Unrolled:
    (first, _), *others = _windows(x.shape, starts, sizes, clamps=True)
    return functools.reduce(lambda y, each: _where(each[1], x[each[0]], y), others, x[first])  # type: ignore[arg-type]


def _write(x: Unrolled, starts: Starts, update: Unrolled, combine: Combine, clamps: bool) -> None:
    before = x.copy()
    for window, condition in _windows(x.shape, starts, update.shape, clamps):
        (new,) = each_index(lambda *xs: [combine(*xs)], before[window], update)
        x[window] = new if condition is None else _where(condition, new, x[window])


def replace(_: Value, update: Value) -> Value:
    return update


def dynamic_slice(site: Site, x: Unrolled, *starts: Unrolled) -> list[Unrolled]:
    return [_read(x, dict(enumerate(each.item() for each in starts)), site.shape(-1))]


def dynamic_update(_: Site, x: Unrolled, update: Unrolled, *starts: Unrolled) -> list[Unrolled]:
    _write(x := x.copy(), dict(enumerate(each.item() for each in starts)), update, replace, True)
    return [x]


def _entries(numbers: Any, indices: Unrolled) -> Iterator[tuple[Shape, Starts]]:
    _, _, started, batches, partners = numbers
    for at in np.ndindex(indices.shape[:-1]):
        starts = dict(zip(started, indices[at], strict=True))
        yield at, starts | {axis: at[other] for axis, other in zip(batches, partners, strict=True)}


def _window_of(numbers: Any, points: Unrolled, at: Any) -> Unrolled:
    axes, *_ = numbers
    return np.moveaxis(points, axes, range(-len(axes), 0))[*at, ...]


def gather(site: Site, x: Unrolled, indices: Unrolled) -> list[Unrolled]:
    params, result = site.equation.params, np.empty(site.shape(-1), object)
    numbers, sizes = params["dimension_numbers"], params["slice_sizes"]
    for at, starts in _entries(numbers, indices):
        taken = _read(x, starts, sizes)
        if params["mode"] == _MODE.FILL_OR_DROP:
            like, number = taken.flat[0], params["fill_value"]
            number = keys.of_word(number) if keys.is_key(site.equation.inputs[0].aval) else number
            fill = arranged([like.constant(np.asarray(number).astype(like.dtype))])
            for axis, start in zip(numbers.start_index_map, indices[at], strict=True):
                taken = _where(is_outside(start, x.shape[axis] - sizes[axis] + 1), fill, taken)
        window = _window_of(numbers, result, at)
        window[...] = taken.reshape(window.shape)
    return [result]


def scatter(
    combine: Combine, site: Site, x: Unrolled, indices: Unrolled, updates: Unrolled
) -> list[Unrolled]:
    numbers, x = site.equation.params["dimension_numbers"], x.copy()
    _, dropped, _, batches, _ = numbers
    for at, starts in _entries(numbers, indices):
        update = np.expand_dims(_window_of(numbers, updates, at), (*dropped, *batches))
        _write(x, starts, update, combine, site.equation.params["mode"] == _MODE.CLIP)
    return [x]


def mixed_by_window(equation: Equation, arrays: Sequence[Placing]) -> Iterator[SubAxis]:
    """Of a dynamic slice or its update."""
    is_update = equation.eqn.primitive is lax.dynamic_update_slice_p
    if is_update:
        unify(arrays[0], arrays[-1])
    for whole, part in zip(arrays[0], arrays[1 if is_update else -1], strict=True):
        yield from unless_whole(whole, part)


def mixed_by_index(equation: Equation, arrays: Sequence[Placing]) -> Iterator[SubAxis]:
    """Of a gather or a scatter."""
    (table, (*entries, components), points), params = arrays[:3], equation.params
    windows, dropped, _, batches, partners = params["dimension_numbers"]
    is_set = equation.eqn.primitive is lax.scatter_p
    if params["mode"] == _MODE.ONE_HOT or (is_set and params["update_jaxpr"]):
        raise UnsupportedError(f"no kernel has such a {equation.name}")
    unify(entries, [part for axis, part in enumerate(points) if axis not in windows])
    unify([table[axis] for axis in batches], [entries[axis] for axis in partners])
    sliced = (part for axis, part in enumerate(table) if axis not in (*dropped, *batches))
    for whole, axis in zip(sliced, windows, strict=True):
        yield from unless_whole(whole, points[axis])
    yield from (components, *(table[axis] for axis in dropped))
    if equation.eqn.primitive is not lax.gather_p:
        unify(table, arrays[-1])
        yield from (part for axis, part in enumerate(entries) if axis not in partners)


def unless_whole(whole: SubAxis, part: SubAxis) -> Sequence[SubAxis]:
    """Both, unless the part is all of the whole. They are then one axis."""
    if whole.extent != part.extent:
        return whole, part
    unify([whole], [part])
    return ()

"""Arrays that a scan indexes by its counter. `x[t]` is a scanned input, and a store is a stack."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jax import Array, lax

from jaxops.ir.domain import Shape
from jaxops.ir.views import NO_MARGINS, Margins
from jaxops.jaxpr.flat import Equation, Var
from jaxops.translate import limits
from jaxops.translate.placed import reshaped

# A small integer array's value at each step, along a last axis. That has extent 1 if it is fixed.
Series = np.ndarray
MOST_STEPS = 2**22

_ARITHMETIC: dict[str, Callable[..., Series]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "neg": np.negative,
    "lt": np.less,
    "select_n": lambda which, *cases: np.choose(which, cases),
    "convert_element_type": np.asarray,
}


class Track(NamedTuple):
    """A window that moves along one axis of an array, where it has extent 1.

    Attributes:
        corner: Where it starts along the others.
        places: Where it is along that one, in the order of the scan's stacks.
    """

    corner: Shape
    sizes: Shape
    axis: int
    places: range

    def _at(self, place: int) -> list[int]:
        return [place if axis == self.axis else k for axis, k in enumerate(self.corner)]

    @property
    def _frame(self) -> tuple[object, ...]:
        return self._at(0), self.sizes, self.axis

    def _end(self, place: int) -> list[int]:
        return np.add(self._at(place), self.sizes).tolist()

    def order(self, window: Var) -> list[int]:
        """In which the array has the long axes of a stack of these."""
        outside = sum(n != 1 for n in self.sizes[: self.axis])
        own = [axis + 1 for axis in window.long_axes]
        return [*own[:outside], 0, *own[outside:]]

    def read(self, array: Array, place: int, like: Var) -> Array:
        return reshaped(lax.slice(array, self._at(place), self._end(place)), like.aval.shape)

    def margins(self, array: Var) -> Margins:
        """Around its places, if a loop can take the array as it is."""
        shape = array.aval.shape
        is_whole = all(n == shape[a] for a, n in enumerate(self.sizes) if a != self.axis)
        if not is_whole or self.places.step != 1:
            return NO_MARGINS
        return Margins(self.places.start, shape[self.axis] - self.places.stop)

    def read_all(self, x: Array, like: Var, margins: Margins) -> Array:
        if not any(margins):
            first, last = sorted((self.places[0], self.places[-1]))
            strides = [abs(self.places.step) if a == self.axis else 1 for a in range(x.ndim)]
            x = lax.slice(x, self._at(first), self._end(last), strides)
            x = lax.rev(x, [self.axis]) if self.places.step < 0 else x
        order = self.axis, *(a for a in range(x.ndim) if a != self.axis)
        return reshaped(lax.transpose(x, order), (x.shape[self.axis], *like.aval.shape))

    def write_all(self, array: Array, stack: Array) -> Array:
        """Its places are consecutive. A stack with margins takes the array's, and is not copied."""
        others = [a for a in range(array.ndim) if a != self.axis]
        x = reshaped(stack, (len(stack), *(self.sizes[a] for a in others)))
        x = lax.transpose(x, np.argsort([self.axis, *others]).tolist())
        if len(stack) == len(self.places):
            x = lax.rev(x, [self.axis]) if self.places.step < 0 else x
            return lax.dynamic_update_slice(
                array, x, self._at(min(self.places[0], self.places[-1]))
            )
        margins = Margins(self.places.start, len(stack) - self.places.stop)
        return margins.filled(x, array, self.axis)

    def lag_behind(self, writes: Track, reverse: bool) -> int | None:
        """How many steps earlier what it reads was written: 0 if it never was."""
        own, written = (x.places[:: -1 if reverse else 1] for x in (self, writes))
        is_alike = self._frame == writes._frame and own.step == written.step
        lag = (written[0] - own[0]) * written.step
        return max(lag, 0) if is_alike and lag <= min(limits.UNROLLED, len(own)) else None


class Counters:
    """The integers of a scan's body that follow from its counters alone."""

    def __init__(self, scan: Equation, arguments: Sequence[Var], nexts: Mapping[Var, Var]) -> None:
        self._steps, self._way = scan.params["length"], -1 if scan.params["reverse"] else 1
        self._operands, self._nexts = dict(zip(arguments, scan.inputs, strict=True)), nexts
        self._known: dict[Var, Series | None] = {}

    def track(self, equation: Equation) -> Track | None:
        """If it reads or writes a window that moves evenly, and stays inside its array."""
        if self._steps > MOST_STEPS or not (window := self._window(equation)):
            return None
        (starts, sizes), shape = window, equation.inputs[0].aval.shape
        moving = [axis for axis, start in starts.items() if (start != start[0]).any()]
        if len(moving) != 1 or sizes[axis := moving[0]] != 1:
            return None
        if any(
            x.min() < 0 or (x.any() and x.max() + sizes[a] > shape[a]) for a, x in starts.items()
        ):
            return None
        first, second = starts[axis][:2].tolist()
        if (np.diff(starts[axis]) != second - first).any():
            return None
        places = range(first, first + (second - first) * self._steps, second - first)
        corner = tuple(int(starts[a][0]) if a in starts else 0 for a in range(len(shape)))
        return Track(corner, sizes, axis, places)

    def _window(self, equation: Equation) -> tuple[dict[int, Series], Shape] | None:
        """Where it starts along each axis that has an index, and its extents."""
        primitive, params, (array, *others) = (
            equation.eqn.primitive,
            equation.params,
            equation.inputs,
        )
        if primitive in (lax.dynamic_slice_p, lax.dynamic_update_slice_p):
            series = [self._series(var) for var in others[-array.aval.ndim :]]
            starts = {axis: x for axis, x in enumerate(series) if x is not None}
            sizes = params["slice_sizes"] if "slice_sizes" in params else others[0].aval.shape
            return (starts, sizes) if len(starts) == len(series) else None
        if others[0].aval.ndim != 1 or (indices := self._series(others[0])) is None:
            return None
        _, dropped, started, *_ = params["dimension_numbers"]
        if not (sizes := params.get("slice_sizes")):
            extents = iter(others[1].aval.shape)
            sizes = tuple(1 if a in dropped else next(extents) for a in range(array.aval.ndim))
        return dict(zip(map(int, started), indices.astype("int64"), strict=True)), sizes

    def _series(self, var: Var) -> Series | None:
        if var not in self._known:
            self._known[var] = None  # For a carry that depends on itself in any other way.
            if var.aval.dtype in ("bool", "int32", "int64", "uint32"):
                found = self._of_argument(var) if var in self._operands else self._worked_out(var)
                self._known[var] = None if found is None else found.astype(var.aval.dtype)
        return self._known[var]

    def _of_argument(self, var: Var) -> Series | None:
        operand = self._operands[var]
        if var.aval.shape or (given := self._series(operand)) is None:
            return None
        if var not in self._nexts:
            return given.ravel()
        maker = self._nexts[var].producer
        if not maker or maker.name not in ("add", "sub") or maker.inputs[0] is not var:
            return None
        if (change := self._series(maker.inputs[1])) is None or change.size != 1:
            return None
        return _ARITHMETIC[maker.name](given, change * np.arange(self._steps))[:: self._way]

    def _worked_out(self, var: Var) -> Series | None:
        maker, shape = var.producer, var.aval.shape
        if maker is None:
            is_known = isinstance(var.value, int | np.generic | np.ndarray)
            return np.asarray(var.value)[..., None] if is_known else None
        if maker.name == "iota" and len(shape) == 1 and shape[0] == self._steps:
            return np.arange(self._steps)[:, None]
        is_moved = maker.is_alias and var.elements == maker.inputs[0].elements
        if not (is_moved or maker.name in (*_ARITHMETIC, "concatenate")):
            return None
        args = [x for x in map(self._series, maker.inputs) if x is not None]
        if len(args) < len(maker.inputs):
            return None
        if is_moved:
            return args[0].reshape(*shape, -1)
        if maker.name in _ARITHMETIC:
            return _ARITHMETIC[maker.name](*args)
        steps = max(x.shape[-1] for x in args)
        whole = [np.broadcast_to(x, (*x.shape[:-1], steps)) for x in args]
        return np.concatenate(whole, maker.params["dimension"])


def is_read(equation: Equation) -> bool:
    return equation.eqn.primitive in (lax.dynamic_slice_p, lax.gather_p)


def update_of(equation: Equation | None) -> Var | None:
    """What it writes, if it only replaces part of an array."""
    primitive = equation and equation.eqn.primitive
    if equation and primitive is lax.scatter_p and not equation.params["update_jaxpr"]:
        return equation.inputs[2]
    return equation.inputs[1] if equation and primitive is lax.dynamic_update_slice_p else None

"""Slices, splits, concatenations, stacks and pads, all as one thing: parts of a whole array."""

from itertools import accumulate
from math import gcd
from typing import Any, NamedTuple

from jax.extend.core import JaxprEqn

from jaxops.ir.domain import Shape
from jaxops.ir.graph import UnsupportedError
from jaxops.translate import limits

TAKING, JOINING = {"slice", "split", "unstack"}, {"concatenate", "stack", "pad"}
NAMES = TAKING | JOINING


class Span(NamedTuple):
    """`taken` of an axis's `length` elements."""

    length: int
    taken: int
    start: int = 0
    step: int = 1

    @property
    def is_whole(self) -> bool:
        return self.taken == self.length

    @property
    def block(self) -> int:
        """The axis is blocks of this many elements, and the span lies over some of them."""
        return gcd(self.length, self.start - self.start % self.step, self.taken * self.step)

    @property
    def has_pieces(self) -> bool:
        """Whether the axis falls into a few equal pieces, of which the span is some."""
        ends_inside = (self.start // self.step + self.taken) * self.step <= self.length
        is_few = self.length // self.block * self.step <= limits.PIECES
        return ends_inside and self.block % self.step == 0 and is_few

    def among(self, pieces: int) -> slice:
        """Which of the axis's pieces it is. Other spans may have made them finer."""
        if self.is_whole:
            return slice(None)
        phase = self.start % self.step
        first, end = self.start - phase, self.start - phase + self.taken * self.step
        return slice(first * pieces // self.length + phase, end * pieces // self.length, self.step)


class Cut(NamedTuple):
    """`whole` and `part` count among an equation's operands and then its results."""

    whole: int
    part: int
    spans: tuple[Span, ...]
    dropped: int | None = None  # An axis of the whole that the part lacks.


def _shapes(eqn: Any) -> list[Shape]:
    return [atom.aval.shape for atom in (*eqn.invars, *eqn.outvars)]


def check_extents(eqn: JaxprEqn) -> None:
    if not all(isinstance(n, int) and n for shape in _shapes(eqn) for n in shape):
        raise UnsupportedError(
            f"no kernel has a {eqn.primitive.name} of an empty or symbolic shape"
        )


def cuts_of(eqn: JaxprEqn) -> list[Cut]:
    name, params = eqn.primitive.name, eqn.params
    check_extents(eqn)
    shapes = _shapes(eqn)
    whole = 0 if name in TAKING else len(shapes) - 1

    def cut(part: int, starts: Any, steps: Any) -> Cut:
        spans = zip(shapes[whole], shapes[part], starts, steps, strict=True)
        return Cut(
            whole, part, tuple(Span(n, m, int(a), int(s) if m > 1 else 1) for n, m, a, s in spans)
        )

    rank = len(shapes[whole])
    if name == "slice":
        return [cut(1, params["start_indices"], params["strides"] or [1] * rank)]
    if name == "pad":
        margins = params["padding_config"]
        if any(low < 0 or high < 0 for low, high, _ in margins):
            raise UnsupportedError("no kernel has a negative pad")
        return [cut(0, [low for low, _, _ in margins], [gap + 1 for _, _, gap in margins])]

    axis = params["dimension" if name == "concatenate" else "axis"]
    parts = [k for k in range(len(shapes)) if k != whole]
    dropped = axis if name in ("stack", "unstack") else None
    for k in parts if dropped is not None else ():
        shapes[k] = (*shapes[k][:axis], 1, *shapes[k][axis:])
    starts = accumulate((shapes[k][axis] for k in parts), initial=0)
    return [
        cut(k, [start * (a == axis) for a in range(rank)], [1] * rank)._replace(dropped=dropped)
        for k, start in zip(parts, starts, strict=False)
    ]

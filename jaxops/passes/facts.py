"""What a pass is told of a graph."""

from collections.abc import Collection
from typing import NamedTuple

from jaxops.ir.domain import Dims


class Facts(NamedTuple):
    linear: Collection[int] = ()  # The operands that are tangents or cotangents.
    sensitivities: Collection[int] = ()  # Those of them that go forwards through a loop.
    has_statistics: bool = False  # Whether its region uses the result of a reduction again.
    is_step: bool = False  # Whether it is the body of a loop.
    is_formula: bool = False  # Whether it is a user's derivative, which other graphs copy.
    row: Dims = 0  # The dimensions that its kernels keep on the chip.
    merged: Dims = 0  # The two innermost, if its kernels are to see them as one.

"""What one kernel of an attention is to do, before it has a plan."""

import enum
from collections.abc import Iterable
from math import prod
from typing import NamedTuple

from jaxops.ir.domain import Axes, Shape, ceil_div
from jaxops.ir.graph import Graph
from jaxops.ir.types import DType

CELL = 64  # As in lib/attention/visits.cuh.
PART = -1  # A dimension that counts the blocks among which one sum is shared.

# The first operands of every hole's graph. The coordinates follow, and then the extra arrays.
PARAMETERS = "x", "most", "log2_total", "mean", "g"


class Sizes(NamedTuple):
    """The scores lie in a space whose dimensions are the batch's, the queries' and the keys'."""

    extents: Shape
    queries: Axes
    keys: Axes
    dtype: DType  # Of the products' operands.
    key_width: int
    value_width: int

    @property
    def batch(self) -> Axes:
        return tuple(d for d in range(len(self.extents)) if d not in self.queries + self.keys)

    def count(self, dims: Axes) -> int:
        return prod(self.extents[d] for d in dims)

    def cells(self, dims: Axes) -> int:
        return ceil_div(self.count(dims), CELL)

    def extras_of(self, graphs: Iterable[Graph]) -> set[int]:
        """Those that the graphs of these holes read, by their numbers."""
        first = len(PARAMETERS) + len(self.queries + self.keys)
        return {i - first for graph in graphs for i in graph.loads if i >= first}


class Role(enum.IntEnum):
    """What a block keeps. The first three are `Keeps` in lib/attention/backward.cuh."""

    QUERIES = 0
    KEYS = 1
    PAIRS = 2
    FORWARD = 3
    MASK = 4


class Buffer(NamedTuple):
    """
    Attributes:
        name: Its member of the kernel's `Spec`.
        axes: The dimension that each of its first axes is.
        tail: Its other axes: a matrix's width, or two that are indexed by query and by key.
    """

    name: str
    dtype: DType
    axes: Axes
    tail: Shape = ()

    @property
    def is_matrix(self) -> bool:
        return len(self.tail) == 1


class Hole(NamedTuple):
    """A function of one score, in general and for a tile with nothing masked."""

    general: Graph
    plain: Graph


class Kernel(NamedTuple):
    """
    Attributes:
        batch: Its dimensions, the outermost first.
        copies: The last of those, over which a block sums.
        results: Those of the backward pass have `PART` as their first axis.
        numbers: Members of its `Spec`.
    """

    role: Role
    sizes: Sizes
    batch: Axes
    operands: tuple[Buffer, ...]
    results: tuple[Buffer, ...]
    holes: tuple[tuple[str, Hole], ...]
    numbers: tuple[tuple[str, bool | float], ...] = ()
    copies: Axes = ()

    def has(self, name: str) -> bool:
        return any(each.name == name for each in self.operands + self.results)

    @property
    def rows(self) -> Axes:
        return self.sizes.keys if self.role is Role.KEYS else self.sizes.queries

    @property
    def columns(self) -> Axes:
        return self.sizes.queries if self.role is Role.KEYS else self.sizes.keys

    @property
    def terms(self) -> list[Buffer]:
        """The gradients of extra arrays."""
        return [each for each in self.results if each.name.startswith("Term")]

    @property
    def has_gradient(self) -> bool:
        """Whether it needs that of the weights."""
        return self.has("DQ") or self.has("DK") or bool(self.terms)

    @property
    def loads_pairs(self) -> bool:
        """Whether it loads something for each score, even where nothing is masked."""
        read = {f"Extra{i}" for i in self.sizes.extras_of(hole.plain for _, hole in self.holes)}
        axes = (set(each.axes) for each in self.operands if each.name in read)
        return any(each & set(self.rows) and each & set(self.columns) for each in axes)

    @property
    def kept(self) -> list[str]:
        if self.role is Role.KEYS:
            return ["K", "V"][: 1 + self.has_gradient]
        return ["Q"] if self.role is Role.FORWARD else ["Q", "DO"]

    @property
    def streamed(self) -> list[str]:
        return ["Q", "DO"] if self.role is Role.KEYS else ["K", "V"]

    def width(self, name: str) -> int:
        """Of a matrix, as the products take it."""
        is_of_keys = name in ("Q", "K", "DQ", "DK")
        return 16 * ceil_div(self.sizes.key_width if is_of_keys else self.sizes.value_width, 16)

    @property
    def summed_widths(self) -> list[int]:
        """Of the matrices that it sums in registers."""
        return [self.width(x.name) for x in self.results if x.name in ("O", "DQ", "DK", "DV")]

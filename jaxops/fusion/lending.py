"""Whether a kernel had better not overwrite an operand, in a forward pass with no gradient.

XLA lends each result's memory to earlier arrays, and lets its own kernels overwrite what they read
only where that suits. Ours must choose beforehand, so this plays the lending through both ways.
"""

from collections.abc import Collection, Iterable, Sequence
from itertools import accumulate, product
from math import floor, inf
from typing import NamedTuple

from jaxops.fusion import profit
from jaxops.fusion.borders import Borders
from jaxops.fusion.region import Unit
from jaxops.fusion.storage import Storage, bytes_of, is_large_array
from jaxops.jaxpr.flat import Equation, Var
from jaxops.translate.primitives import Kind, Stores, is_a

MOST_CHOICES = 3  # Those of the last kernels, each tried both ways. Earlier ones overwrite.
PLACE_BYTES = 4  # A stable sort takes each element's place along.


class Life(NamedTuple):
    """Of some memory, in steps. It may end at the step where another starts."""

    size: int
    start: float
    end: float
    is_of_product: bool = False  # In temporary memory, XLA's kernels do not overwrite it.

    def meets(self, other: "Life") -> bool:
        return self.start < other.end and other.start < self.end


def spared(units: Sequence[Unit], results: Sequence[Var], borders: Borders) -> set[Var]:
    """The arrays that kernels could overwrite, at the price of more temporary memory."""
    arrays = [x for x in map(borders.storage.array, results) if is_large_array(x)]
    if not arrays:  # A loss has no memory to lend.
        return set()
    steps = _Steps(borders, units)
    choices = list(steps.heirs)[-MOST_CHOICES:]
    options = (
        {x for x, is_spared in zip(choices, each, strict=True) if is_spared}
        for each in product([False, True], repeat=len(choices))
    )
    return min(options, key=lambda option: _temporary(*steps.memories(arrays, option)))


class _Steps:
    """
    Attributes:
        heirs: For each array that a kernel could overwrite, the result that would take its place.
    """

    def __init__(self, borders: Borders, units: Iterable[Unit]) -> None:
        self._storage, self.heirs = borders.storage, dict[Var, Var]()
        self._lives: dict[Var, Life] = {}
        # The stored arrays that each value is made from, and whether element by element.
        self._sources: dict[Var, dict[Var, bool]] = {}
        self._scratch: list[Life] = []
        self._now = 0
        for unit, made in units:
            if isinstance(unit, Equation):
                self._by_xla(unit)
            elif profit.is_demanded(unit) or profit.saves_work(unit):
                self._run([x.source for x in unit.inputs], made, made, is_elementwise=False)
                self._bequeath(borders.private(unit), list(made))
            else:
                for op in unit.ops[unit.repeated :]:
                    self._by_xla(op.equation)

    def _by_xla(self, equation: Equation) -> None:
        if not self._storage.is_alias(equation):
            stored = self._storage.stored.intersection(equation.outputs)
            is_elementwise = _is_elementwise(equation, self._storage)
            self._run(equation.inputs, equation.outputs, stored, is_elementwise)
            if equation.name == "sort" and is_large_array(keys := equation.inputs[0]):
                size = PLACE_BYTES * bytes_of(keys) // keys.aval.dtype.itemsize
                self._scratch.append(Life(size, self._now, self._now + 0.5))

    def _run(
        self,
        read: Iterable[Var],
        made: Iterable[Var],
        stored: Collection[Var],
        is_elementwise: bool,
    ) -> None:
        self._now += 1
        sources: dict[Var, bool] = {}
        for array in map(self._storage.array, read):
            for source, is_aligned in self._sources.get(array, {}).items():
                sources[source] = sources.get(source, is_elementwise) and is_aligned
        for var in made:
            if var not in stored:
                self._sources[var] = sources
                continue
            for source, is_aligned in sources.items():
                may_overwrite = is_aligned and bytes_of(source) == bytes_of(var)
                end = self._now + 0.5 * (not may_overwrite)
                self._lives[source] = self._lives[source]._replace(end=end)
            if is_large_array(var) and self._storage.array(var) is var:
                is_of_product = is_a(var.producer, Kind.PRODUCT)
                self._lives[var] = Life(bytes_of(var), self._now, self._now + 0.5, is_of_product)
                self._sources[var] = {var: True}

    def _bequeath(self, operands: Iterable[Var], results: list[Var]) -> None:
        for array in (x for x in operands if x in self._lives):
            alike = (y for y in results if y in self._lives and bytes_of(y) == bytes_of(array))
            if heir := next(alike, None):
                self.heirs[array] = heir
                results.remove(heir)

    def memories(
        self, results: Sequence[Var], spared: Collection[Var]
    ) -> tuple[list[Life], list[Life]]:
        """Those of these results, and the rest. An argument or a repeat is copied at the end."""
        lives = dict(self._lives)
        for array, heir in self.heirs.items():
            if array not in spared:
                lives[heir] = lives[heir]._replace(start=lives.pop(array).start)
        own = [lives.pop(x, Life(bytes_of(x), self._now + 1, inf)) for x in results]
        return [x._replace(end=inf) for x in own], [*lives.values(), *self._scratch]


def _is_elementwise(equation: Equation, storage: Storage) -> bool:
    if is_a(equation, Kind.SLICE):  # `irfft` takes one of the whole.
        return equation.inputs[0].elements == equation.outputs[0].elements
    moves = (Kind.MOVEMENT | Kind.INDEXING | Kind.PICK | Kind.REDUCTION) & ~Kind.RESHAPE
    return not is_a(equation, moves) and Stores.OPERANDS not in storage.stores[equation]


def _temporary(results: Iterable[Life], others: Iterable[Life]) -> int:
    """The most bytes at any time that lie in no result's memory. XLA serves the largest and the
    earliest arrays first, from the smallest and the latest results."""

    def turn(life: Life) -> tuple[int, float]:
        return -life.size, life.start

    hosts = [[x] for x in sorted(results, key=turn)][::-1]
    changes: list[tuple[float, int]] = []
    for life in sorted(others, key=turn):
        free = (x for x in hosts if life.size <= x[0].size and not any(map(life.meets, x)))
        if host := next(free, None):
            host.append(life)
        else:
            end = floor(life.end) + 0.5 if life.is_of_product else life.end
            changes += (life.start, life.size), (end, -life.size)
    return max(accumulate(change for _, change in sorted(changes)), default=0)

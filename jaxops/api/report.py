"""What `explain` returns, and how it prints: in full for a layer, and on one screen for a model."""

import re
import textwrap
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import TypeVar

MOST_IN_FULL = 3  # Kinds of kernel, each way.
MOST_LISTED = 6
NOTHING = (
    "Nothing large is computed under jaxops.fuse. Pass a fused function, and arrays or "
    "jax.ShapeDtypeStructs of your real sizes."
)

T = TypeVar("T")


@dataclass(frozen=True)
class Launch:
    """One jaxops kernel. Arrays are written as in a jaxpr: `f32[8,128]`."""

    name: str
    derivative: str  # "gradient" or "tangent" if the kernel computes that of its operations.
    operations: tuple[str, ...]
    sums: tuple[tuple[int, ...], ...]  # The axes of each kind of sum that it ends in.
    reads: tuple[str, ...]
    writes: tuple[str, ...]
    bytes_moved: int
    repeats: int  # The product of the lengths of the scans around it.
    source: str
    notes: tuple[str, ...]  # What ended its region.

    def __str__(self) -> str:
        times = f", {self.repeats} times" * (self.repeats != 1)
        does = f"{self.derivative} of " * bool(self.derivative) + ", ".join(self.operations)
        lines = [
            f"{self.name}: {_size(self.bytes_moved)}{times}, from {self.source}",
            "; ".join([f"does   {does}", *(f"sum over {axes}" for axes in self.sums)]),
            f"reads  {' '.join(self.reads)}",
            f"writes {' '.join(self.writes)}",
            *self.notes,
        ]
        return "  " + "\n    ".join(lines)


@dataclass(frozen=True)
class LeftToXla:
    """A large computation under `fuse` that is no kernel."""

    operations: tuple[str, ...]
    array: str  # Its largest.
    source: str
    reason: str
    array_bytes: int

    def __str__(self) -> str:
        return f"  {_listed(self.operations)} on {self.array}, from {self.source}: {self.reason}"


@dataclass(frozen=True, repr=False)
class Report:
    """The jaxops kernels that a function and its gradient launch on a GPU."""

    forward: tuple[Launch, ...]
    backward: tuple[Launch, ...]
    residual_bytes: int  # All that is kept between the passes, XLA's arrays and arguments included.
    no_gradient: str | None = None  # JAX's reason, if it cannot differentiate the function.
    left_to_xla: tuple[LeftToXla, ...] = ()

    def __repr__(self) -> str:
        in_full = all(len(_kinds(each)) <= MOST_IN_FULL for each in (self.forward, self.backward))
        lines = [*_kernels("forward", self.forward, in_full)]
        if self.no_gradient:
            lines.append(f"no gradient: {self.no_gradient}")
        else:
            lines += _kernels("backward", self.backward, in_full)
            lines.append(f"residuals: {_size(self.residual_bytes)}")
        if self.left_to_xla:
            lines += ["left to XLA:", *_left(self.left_to_xla, in_full)]
        elif not self.forward and not self.backward:
            lines.append(NOTHING)
        return "\n".join(lines)


def _grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def _kinds(launches: Iterable[Launch]) -> list[Launch]:
    """Equal kernels as the first of them, repeated."""
    groups = _grouped(launches, lambda each: replace(each, repeats=1, source="", notes=()))
    return [replace(group[0], repeats=sum(each.repeats for each in group)) for group in groups]


def _moved(*launches: Launch) -> int:
    return sum(launch.bytes_moved * launch.repeats for launch in launches)


def _kernels(title: str, launches: Sequence[Launch], in_full: bool) -> Iterator[str]:
    count = f"{len(launches)} jaxops kernel{'s' * (len(launches) != 1)}"
    yield f"{title}: {count}, {_size(_moved(*launches))} moved"
    if in_full:
        yield from map(str, _kinds(launches))
        return
    kinds = sorted(_kinds(launches), key=_moved, reverse=True)
    for kind in kinds[:MOST_LISTED]:
        times = f"{kind.repeats:>4} x {_size(kind.bytes_moved):>8}"
        array = max([*kind.reads, *kind.writes], key=_elements)
        yield f"{times}  {_listed(kind.operations)} on {array}, from {_short(kind.source)}"
    if rest := kinds[MOST_LISTED:]:
        yield f"  and {len(rest)} more, which move {_size(_moved(*rest))}"


def _left(computations: Sequence[LeftToXla], in_full: bool) -> Iterator[str]:
    """What one line leaves for one reason is one thing. Of those that are alike, the largest stands
    for all."""
    lines = _grouped(computations, lambda each: (each.source, each.reason))
    alike = _grouped(lines, lambda line: (frozenset(_operations(line)), line[0].reason))
    groups = [[x for line in group for x in _as_one(line)] for group in alike]
    groups.sort(key=lambda group: sum(each.array_bytes for each in group), reverse=True)
    for group in groups[:MOST_LISTED]:
        largest = max(group, key=lambda each: each.array_bytes)
        line = str(largest if in_full else replace(largest, source=_short(largest.source)))
        yield line + f" ({len(group)} such)" * (len(group) > 1)
    if rest := groups[MOST_LISTED:]:
        yield f"  and {sum(map(len, rest))} more"


def _operations(computations: Sequence[LeftToXla]) -> tuple[str, ...]:
    return tuple(name for each in computations for name in each.operations)


def _as_one(line: Sequence[LeftToXla]) -> list[LeftToXla]:
    """With all of the line's operations, once for each time that it runs."""
    largest = replace(max(line, key=lambda each: each.array_bytes), operations=_operations(line))
    return [largest] * min(Counter(each.operations for each in line).values())


def _elements(array: str) -> int:
    return prod(map(int, re.findall(r"\d+", array.partition("[")[2])))


def _listed(operations: Iterable[str]) -> str:
    return textwrap.shorten(", ".join(dict.fromkeys(operations)), 44, placeholder=" ...")


def _short(source: str) -> str:
    """The file's name and the line."""
    return re.sub(r".*/([^/:]*:\d+).*", r"\1", source)


def _size(count: int) -> str:
    for unit, scale in ("GB", 1e9), ("MB", 1e6), ("kB", 1e3):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count} B"

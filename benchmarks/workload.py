"""A function with its operands, described without reference to any array library."""

from collections import namedtuple
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from math import prod
from typing import Any

# One library's functions, by the names that `runner.namespaces` gives them.
Ops = Any
# An array of whichever library supplies the `Ops`.
Array = Any

ITEM_BYTES = {"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8, "int32": 4}
ITEM_BYTES |= {"float8_e4m3fn": 1, "bool": 1}

# A few roundings in each type: enough for a peer that rounds after every operation.
TOLERANCES = {"float16": 4e-3, "bfloat16": 2e-2, "float32": 5e-5, "float64": 1e-11, "int32": 0.0}


def as_tuple(results: Array | tuple[Array, ...]) -> tuple[Array, ...]:
    return results if isinstance(results, tuple) else (results,)


def members(module: object, names: str) -> dict[str, Callable[..., Array]]:
    return {name: getattr(module, name) for name in names.split()}


def namespace(**functions: Callable[..., Array]) -> Ops:
    return namedtuple("Ops", functions)(**functions)


@dataclass(frozen=True)
class Operand:
    """An array of values uniform in [low, high)."""

    # Operands repeat one buffer of random numbers, which compiles far faster than a generator and
    # needs no large temporaries. Its length is prime, so that it lines up with no row or block.
    POOL_SIZE = 1_000_003
    # Each operand of a call starts this much further into the buffer.
    OFFSET = 123_457

    shape: tuple[int, ...]
    dtype: str
    low: float = 0.5
    high: float = 2.0
    whole: bool = False  # Whether the values are rounded down to whole numbers.
    normal: bool = False  # Whether they are about standard normal instead.
    skewed: bool = False  # Whether the nth is drawn about 1/n as often as the first, as words are.
    gradient: bool = True  # Whether a step differentiates with respect to it.

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * ITEM_BYTES[self.dtype]

    def values(self, uniform: Array) -> Array:
        """Maps samples of [0, 1) to this operand's distribution, in the samples' own type."""
        if self.normal:
            # Tukey's lambda distribution, at the parameter that brings it nearest to the normal.
            return (uniform**0.135 - (1 - uniform) ** 0.135) / 0.1975
        span = self.high - self.low
        values = self.low + (span**uniform - 1 if self.skewed else span * uniform)
        return values // 1 if self.whole else values

    def shrunk(self, extent: int, fixed: Container[int]) -> "Operand":
        def short(n: Any) -> Any:
            return n if n in fixed else min(n, extent)

        high = short(self.high) if self.whole else self.high  # Indices stay inside their tables.
        return replace(self, shape=tuple(map(short, self.shape)), high=high)


@dataclass
class Workload:
    """`function(ops, *operands)`, or `function(ops, result)` where there is no operand."""

    name: str
    function: Callable[..., Array] | str  # A string names one of the `ops`.
    operands: tuple[Operand, ...]
    results: tuple[Operand, ...] = ()  # If none is given, there is one like the first operand.
    rereads: bool = False  # Whether the backward pass needs the operands, where a mask will not do.
    passes: float | None = None  # The floor of its `mode`, in multiples of the first operand.
    composite: bool = False
    """Whether it has intermediates. Rounding one may turn a near-tie, which changes single
    elements entirely, so such a workload is checked by its mean error and not its largest."""
    allowed_error: float | None = None
    is_ill_conditioned: bool = False  # Whether XLA's float32 is too far off to check against.
    checked_every: int = 1  # The check takes one row in so many. Only for rows that never meet.
    fixed: tuple[int, ...] = ()  # Extents that the function relies on, and that do not shrink.
    takes_ops: bool = True  # If not, it is `function(*operands)` in plain JAX.
    peers: Mapping[str, Callable[..., Array]] = field(default_factory=dict)
    """By variant, a function of the operands alone that the variant runs instead."""

    def __post_init__(self) -> None:
        self.results = self.results or self.operands[:1]

    def written_for(self, variant: str) -> "Workload":
        if variant in self.peers:
            return replace(self, function=self.peers[variant], takes_ops=False)
        return self

    def bind(self, ops: Ops) -> Callable[..., Array]:
        """The function of the operands alone."""
        if isinstance(self.function, str):
            return getattr(ops, self.function)
        if not self.takes_ops:
            return self.function
        return partial(self.function, ops, *(() if self.operands else self.results))

    def shrunk(self, extent: int = 6) -> "Workload":
        """The same workload with no dimension longer than `extent`, but for the fixed ones."""
        operands, results = (
            tuple(array.shrunk(extent, self.fixed) for array in arrays)
            for arrays in (self.operands, self.results)
        )
        return replace(self, operands=operands, results=results)

    @property
    def wanted(self) -> tuple[int, ...]:
        """The positions of the operands whose gradients a step returns."""
        return tuple(k for k, operand in enumerate(self.operands) if operand.gradient)

    @property
    def dtype(self) -> str:
        return (self.operands or self.results)[0].dtype

    @property
    def modes(self) -> tuple[str, ...]:
        return ("forward", "step") if self.wanted else ("forward",)

    @property
    def mode(self) -> str:
        """The most that it can run."""
        return self.modes[-1]

    def verdict(self, error: float) -> dict[str, Any]:
        """What a record says of a check that found this error."""
        rounding = max(TOLERANCES.get(array.dtype, 0) for array in self.operands + self.results)
        allowed = self.allowed_error or (max(3 * rounding, 1e-3) if self.composite else rounding)
        return {"error": error, "correct": error <= allowed}

    def arguments(self, mode: str) -> tuple[Operand, ...]:
        """What the "forward" or the "step" program takes: a step's last are cotangents."""
        if mode == "forward":
            return self.operands
        # Unscaled, a sum of 2**26 cotangents would overflow float16.
        scale = 2.0**-12 if self.dtype == "float16" else 1.0
        return self.operands + tuple(
            replace(y, low=scale / 2, high=2 * scale) for y in self.results
        )

    def checked(self, array: Array) -> Array:
        """The part of an argument or a result that the check reads."""
        return array[:: self.checked_every] if self.checked_every > 1 else array

    def floor_bytes(self, mode: str) -> int:
        """The least traffic: each array that a pass needs, once. Masks count as nothing."""
        if self.passes is not None and mode == self.mode:
            return int(self.passes * self.operands[0].nbytes)
        inputs = sum(operand.nbytes for operand in self.operands)
        results = sum(result.nbytes for result in self.results)
        if mode == "forward":
            return inputs + results
        gradients = sum(self.operands[k].nbytes for k in self.wanted)
        return inputs * (1 + self.rereads) + 2 * results + gradients

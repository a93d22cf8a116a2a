"""A function with its operands, described without reference to any array library."""

from collections.abc import Callable, Container
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from typing import Any, NamedTuple

# An array of whichever library supplies the `Ops`.
Array = Any

ITEM_BYTES = {"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8, "int32": 4}
ITEM_BYTES |= {"float8_e4m3fn": 1, "bool": 1}

# A few roundings in each type: enough for a peer that rounds after every operation.
TOLERANCES = {"float16": 4e-3, "bfloat16": 2e-2, "float32": 5e-5, "float64": 1e-11, "int32": 0.0}

# Operands repeat one buffer of random numbers, which compiles far faster than a generator and needs
# no large temporaries. Its length is prime, so that the repetition lines up with no row or block.
POOL_SIZE = 1_000_003
OPERAND_OFFSET = 123_457


def as_tuple(results: Array | tuple[Array, ...]) -> tuple[Array, ...]:
    return results if isinstance(results, tuple) else (results,)


class Ops(NamedTuple):
    """The functions that a workload may call. Arithmetic uses Python's operators."""

    clip: Callable[..., Array]
    maximum: Callable[..., Array]
    minimum: Callable[..., Array]
    caffe2_maximum: Callable[..., Array]
    """For jaxops it has `ties="all"`. The other libraries have only their own rule."""
    add: Callable[..., Array]
    pow: Callable[..., Array]
    linspace: Callable[..., Array]
    log: Callable[..., Array]
    round: Callable[..., Array]
    sigmoid: Callable[..., Array]
    stop_gradient: Callable[..., Array]
    where: Callable[..., Array]
    cast: Callable[..., Array]
    """To a type, or to its name."""
    exp: Callable[..., Array]
    gelu: Callable[..., Array]
    relu: Callable[..., Array]
    rsqrt: Callable[..., Array]
    silu: Callable[..., Array]
    sin: Callable[..., Array]
    sqrt: Callable[..., Array]
    tanh: Callable[..., Array]
    # These take axes, and keep them.
    max: Callable[..., Array]
    mean: Callable[..., Array]
    # These work along the last axis.
    concatenate: Callable[..., Array]
    cross_entropy: Callable[..., Array]
    log_softmax: Callable[..., Array]
    logsumexp: Callable[..., Array]
    softmax: Callable[..., Array]
    softsign: Callable[..., Array] = lambda x: x / (1 + abs(x))
    """For jaxops it is a user's operator."""


@dataclass(frozen=True)
class Operand:
    """An array of values uniform in [low, high)."""

    shape: tuple[int, ...]
    dtype: str
    low: float = 0.5
    high: float = 2.0
    whole: bool = False
    """Whether the values are rounded down to whole numbers."""
    zeros: float = 0.0
    """The share of the elements that are zero instead."""
    normal: bool = False
    """Whether the values are about standard normal instead."""
    gradient: bool = True
    """Whether a step differentiates with respect to it."""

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
        rescaled = abs(uniform - self.zeros) / (1 - self.zeros)
        values = self.low + (self.high - self.low) * rescaled
        if self.whole:
            values = values // 1
        return values * (uniform >= self.zeros) if self.zeros else values

    def shrunk(self, extent: int, fixed: Container[int]) -> "Operand":
        return replace(self, shape=tuple(n if n in fixed else min(n, extent) for n in self.shape))


@dataclass(frozen=True)
class Workload:
    """`function(ops, *operands)`, or `function(ops, result)` where there is no operand."""

    name: str
    function: Callable[..., Array]
    operands: tuple[Operand, ...]
    result: Operand
    rereads: bool = False
    """Whether the backward pass needs the operands again, where a mask would not do."""
    composite: bool = False
    """Whether it has intermediates. Rounding one may turn a near-tie, which changes single
    elements entirely, so such a workload is checked by its mean error and not its largest."""
    allowed_error: float | None = None
    other_results: tuple[Operand, ...] = ()
    """If there are any, the function returns a tuple."""
    passes: float | None = None
    """Sets the floor, as a multiple of the first operand's bytes."""
    checked_every: int = 1
    """The check takes one row in so many, to save memory. Only for rows that never meet."""
    fixed_extents: tuple[int, ...] = ()
    """Extents that the function relies on, and that do not shrink."""

    def bind(self, ops: Ops) -> Callable[..., Array]:
        """The function of the operands alone."""
        if self.operands:
            return partial(self.function, ops)
        return partial(self.function, ops, self.result)

    def shrunk(self, extent: int = 6) -> "Workload":
        """The same workload with no dimension longer than `extent`, but for the fixed ones."""
        operands, results = (
            tuple(array.shrunk(extent, self.fixed_extents) for array in arrays)
            for arrays in (self.operands, self.results)
        )
        return replace(self, operands=operands, result=results[0], other_results=results[1:])

    @property
    def results(self) -> tuple[Operand, ...]:
        return (self.result, *self.other_results)

    @property
    def wanted(self) -> tuple[int, ...]:
        """The positions of the operands whose gradients a step returns."""
        return tuple(k for k, operand in enumerate(self.operands) if operand.gradient)

    @property
    def mode(self) -> str:
        """The most that it can run."""
        return "step" if self.wanted else "forward"

    @property
    def tolerance(self) -> float:
        if self.allowed_error is not None:
            return self.allowed_error
        rounding = max(TOLERANCES.get(array.dtype, 0) for array in self.operands + self.results)
        return max(3 * rounding, 1e-3) if self.composite else rounding

    def arguments(self, mode: str) -> tuple[Operand, ...]:
        """What the "forward" or the "step" program takes: a step's last are cotangents."""
        if mode == "forward":
            return self.operands
        # Unscaled, a sum of 2**26 cotangents would overflow float16.
        scale = 2.0**-12 if self.result.dtype == "float16" else 1.0
        return (
            *self.operands,
            *(replace(y, low=0.5 * scale, high=2 * scale) for y in self.results),
        )

    def checked(self, array: Array) -> Array:
        """The part of an argument or a result that the check reads."""
        return array[:: self.checked_every] if self.checked_every > 1 else array

    def floor_bytes(self, mode: str) -> int:
        """The least traffic: each array that a pass needs, once. Masks count as nothing."""
        if self.passes is not None:
            return int(self.passes * self.operands[0].nbytes)
        inputs = sum(operand.nbytes for operand in self.operands)
        forward = inputs + self.result.nbytes
        if mode == "forward":
            return forward
        gradients = sum(self.operands[k].nbytes for k in self.wanted)
        return forward + self.result.nbytes + gradients + (inputs if self.rereads else 0)

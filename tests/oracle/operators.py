"""The operators' definitions. Each takes its result type as `dtype` and returns a `Result`."""

import builtins
import math
from fractions import Fraction

import numpy as np

from tests.oracle.numbers import (
    WIDE,
    convert,
    integers,
    is_float,
    limits,
    round_to,
    ulp,
    widen,
    working_type,
)
from tests.oracle.results import Partial, Result

# pow's allowed errors, by the size of the type in bytes.
POW_ULPS = {2: 1, 4: 2.5, 8: 2}
POW_DERIVATIVE_ULPS = 8
POW_FLOAT64_DERIVATIVE_RELATIVE = 1e-12


def clip(x, min=None, max=None, *, dtype, at_bounds="zero"):
    x, low, high = convert(x, dtype), _bound(min, dtype), _bound(max, dtype)
    raised = x if low is None else _extremum([x, low], +1, dtype)
    value = raised if high is None else _extremum([raised, high], -1, dtype)
    if not is_float(dtype):
        return Result(value, dtype)

    # What passes each bound: all from strictly inside, and `share` from exactly on it.
    share = {"zero": 0.0, "pass": 1.0, "split": 0.5}[at_bounds]
    past_low = 1.0 if low is None else np.where(x == low, share, x > low)
    past_high = 1.0 if high is None else np.where(raised == high, share, raised < high)
    to_x = past_low * past_high
    if at_bounds == "split" or high is None:
        to_high = 1 - past_high
    else:
        to_high = (1 - to_x) * (raised >= high)
    weights = (x, to_x), (low, 1 - to_x - to_high), (high, to_high)
    partials = tuple(
        None if operand is None else Partial(operand, weight, (weight != 0) & ~np.isnan(value))
        for operand, weight in weights
    )
    return Result(value, dtype, partials)


def _bound(bound, dtype):
    if bound is None:
        return None
    if type(bound) is int and not is_float(dtype):
        bound = _saturate(bound, dtype)
    return convert(bound, dtype)


def _saturate(number, dtype):
    return min(max(number, limits(dtype).min), limits(dtype).max)


def maximum(*xs, dtype, ties="split"):
    return _contest(xs, +1, dtype, ties)


def minimum(*xs, dtype, ties="split"):
    return _contest(xs, -1, dtype, ties)


def _extremum(xs, sign, dtype):
    """The greatest of `xs` if `sign` is +1, else the least. NaN wins, and -0 is below +0."""
    stack = sign * np.stack(np.broadcast_arrays(*xs))
    best = stack.max(axis=0)
    if is_float(dtype):
        positive_zero = ((stack == 0) & ~np.signbit(stack)).any(axis=0)
        best = np.where(best == 0, np.where(positive_zero, 0.0, -0.0), best)
    return np.asarray(sign * best, stack.dtype)


def _contest(xs, sign, dtype, ties):
    xs = [convert(x, dtype) for x in xs]
    value = _extremum(xs, sign, dtype)
    if not is_float(dtype):
        return Result(value, dtype)
    winners = np.stack([x == value for x in xs])
    if ties == "first":
        winners &= winners.cumsum(axis=0) == 1
    sharers = np.maximum(winners.sum(axis=0), 1) if ties == "split" else np.int64(1)
    share = 1 / WIDE(sharers)
    # A share such as a third may be rounded before it meets the cotangent.
    slack = np.where(sharers & (sharers - 1), ulp(share, working_type(dtype)) / 2, 0)
    partials = tuple(Partial(x, share, won, slack) for x, won in zip(xs, winners, strict=True))
    return Result(value, dtype, partials)


def _lay(x, y, axis):
    """Both operands, shaped so that NumPy's broadcasting does what `axis` asks for."""
    if axis is None or axis == -1 or x.shape == y.shape:
        return x, y
    if x.ndim < y.ndim:
        return _lay(y, x, axis)[::-1]
    kept = list(y.shape)
    while kept and kept[-1] == 1:
        kept.pop()
    return x, y.reshape([1] * axis + kept + [1] * (x.ndim - axis - len(kept)))


@np.errstate(all="ignore")
def add(x, y, *, dtype, axis=None):
    x, y = _lay(convert(x, dtype), convert(y, dtype), axis)
    if not is_float(dtype):
        return Result(convert(np.asarray(x + y, object), dtype), dtype)
    # A long double sum rounded to float64 would be rounded twice. A float64 sum has over twice the
    # bits of any narrower type, which makes the second rounding harmless.
    value = round_to(x.astype(np.float64) + y.astype(np.float64), dtype)
    return Result(value, dtype, (Partial(x, WIDE(1)), Partial(y, WIDE(1))))


@np.errstate(all="ignore")
def pow(x, y, *, dtype, axis=None):
    if not is_float(dtype):
        x, y = _lay(convert(x, dtype), integers(y), axis)
        powers = np.frompyfunc(_integer_power, 2, 1)(x, y)
        return Result(convert(np.asarray(powers, object), dtype), dtype)

    y = round_to(y, working_type(dtype)) if is_float(np.asarray(y).dtype) else widen(y)
    x, y = _lay(convert(x, dtype), y, axis)
    ordinary = np.isfinite(x) & np.isfinite(y) & (x != 0)
    # glibc's powl(-inf, -2**63) is inf, so the C library is trusted with magnitudes only.
    size, unreal = np.power(np.abs(x), y), np.isfinite(x) & (x < 0) & (y != np.rint(y))
    value = np.where(unreal, np.nan, np.where(np.signbit(x) & (np.abs(y) % 2 == 1), -size, size))

    # `y - 1` may round even in long double, so its magnitude and its parity are taken apart.
    lowered = np.where(ordinary, size / np.abs(x), np.power(np.abs(x), y - 1))
    lowered = np.where(np.signbit(x) & (y % 2 == 0), -lowered, lowered)
    lowered = np.where(unreal, np.nan, lowered)
    dx = np.where(lowered == 0, 0, y * lowered)
    dy = np.where(value == 0, 0, np.log(x) * value)
    dy = np.where(x < 0, np.nan, np.where((x == 0) & (y < 0), -np.inf, dy))

    def partial(operand, derivative, live):
        if dtype == np.float64:
            slack = np.fmax(POW_FLOAT64_DERIVATIVE_RELATIVE * np.abs(derivative), ulp(0, dtype))
        else:
            # The second term takes over beyond float16's range, which float32 still holds.
            spacing = np.fmax(
                ulp(derivative, dtype), np.abs(derivative) * float(limits(dtype).eps) / 2
            )
            slack = POW_DERIVATIVE_ULPS * spacing
        return Partial(operand, derivative, live, np.where(ordinary, slack, 0))

    partials = partial(x, dx, y != 0), partial(y, dy, ~((x == 0) & (y >= 0)))
    special = ~ordinary | (y == 0) | (np.abs(x) == 1)
    return Result(value, dtype, partials, np.where(special, 0, POW_ULPS[dtype.itemsize]))


def _integer_power(base, exponent):
    """Modulo 2**64, which every narrower type's wrapping divides."""
    if exponent >= 0:
        return builtins.pow(base, exponent, 2**64)
    return base ** (exponent % 2) if base in (1, -1) else 0


@np.errstate(all="ignore")
def linspace(start, stop, *, num, dtype, endpoint=True):
    steps = max(num - 1 if endpoint else num, 1)
    rank = max(np.ndim(start), np.ndim(stop))
    index = np.arange(num).reshape((num,) + (1,) * rank)
    if not is_float(dtype):
        start, stop = _integer_end(start, dtype), _integer_end(stop, dtype)
        point = np.frompyfunc(lambda a, b, i: int(a + Fraction((b - a) * i, steps)), 3, 1)
        return Result(point(start, stop, integers(index)), dtype)

    start, stop = convert(start, dtype), convert(stop, dtype)
    finite = np.isfinite(start) & np.isfinite(stop)
    value = np.where(finite, (start * (steps - index) + stop * index) / steps, start + stop)
    value = np.where(index == 0, start, np.where(index == steps, stop, value))
    at_end = (index == 0) | (index == steps)
    ulps = 1 + 4 * ulp(np.maximum(np.abs(start), np.abs(stop)), np.float64) / ulp(value, dtype)
    along, slack = index / WIDE(steps), np.where(at_end, 0, np.finfo(working_type(dtype)).eps)
    partials = Partial(start, 1 - along, slack=slack), Partial(stop, along, slack=slack)
    return Result(value, dtype, partials, np.where(finite & ~at_end, ulps, 0), signed_zeros=at_end)


def _integer_end(end, dtype):
    def whole(number):
        return 0 if math.isnan(number) else int(_saturate(number, dtype))

    end = np.asarray(end)
    if is_float(end.dtype):
        end = end.astype(np.float64)
    return np.asarray(np.frompyfunc(whole, 1, 1)(end), object)

"""Number formats: conversion, correct rounding and distances in ulp."""

import ml_dtypes
import numpy as np

# Holds every float64 and every 64-bit integer exactly, with 11 bits and much range to spare.
WIDE = np.longdouble
if np.finfo(WIDE).nmant < 63:
    raise ImportError("The oracle needs a long double that is wider than float64, as on Linux.")


def is_float(dtype):
    return np.dtype(dtype).kind == "f" or dtype == ml_dtypes.bfloat16


def limits(dtype):
    return ml_dtypes.finfo(dtype) if is_float(dtype) else np.iinfo(dtype)


def working_type(dtype):
    """The type in which floats of this type are computed and summed."""
    return np.dtype(np.float64 if dtype == np.float64 else np.float32)


@np.errstate(all="ignore")
def widen(values):
    values = np.asarray(values)
    # bfloat16 has no long double cast of its own; object arrays hold integers beyond 64 bits.
    if values.dtype in (ml_dtypes.bfloat16, object):
        values = values.astype(np.float64)
    return values.astype(WIDE)


def ulp(values, dtype):
    """The spacing of `dtype` at each value: that of the subnormals at 0, of the largest at inf."""
    info = limits(dtype)
    size = np.fmin(np.fmax(np.abs(widen(values)), float(info.tiny)), float(info.max))
    return np.ldexp(WIDE(1), np.frexp(size)[1] - 1 - info.nmant)


@np.errstate(all="ignore")
def round_to(values, dtype):
    """Round once to the nearest `dtype`, ties to even, and stay in long double."""
    values = widen(values)
    step = ulp(values, dtype)
    rounded = np.rint(values / step) * step
    return np.where(np.abs(rounded) > float(limits(dtype).max), rounded * np.inf, rounded)


def convert(values, dtype):
    """An operand as `dtype` holds it: floats as long doubles, integers as Python's."""
    if is_float(dtype):
        return round_to(values, dtype)
    info = limits(dtype)
    wrapped = (integers(values) - info.min) % 2**info.bits + info.min
    return np.asarray(wrapped, object)


def integers(values):
    """An array of Python integers, whose arithmetic never overflows."""
    return np.asarray(np.frompyfunc(int, 1, 1)(np.asarray(values)), object)


@np.errstate(all="ignore")
def ulp_distance(actual, exact, dtype):
    """The error in ulp of `dtype`: 0 between two NaNs, and inf between a NaN and a number.

    Infinity counts as the number after the largest, so overflow is judged like any other rounding.
    """
    actual, exact = widen(actual), widen(exact)
    beyond = np.ldexp(WIDE(1), limits(dtype).maxexp)
    error = np.abs(np.clip(actual, -beyond, beyond) - np.clip(exact, -beyond, beyond))
    distance = np.where(np.isnan(error), np.inf, error / ulp(exact, dtype))
    return np.where(np.isnan(actual) & np.isnan(exact), 0, distance)


def is_subnormal(values, dtype):
    """Whether each value is below the normal range without rounding to 0 beyond doubt."""
    info, size = limits(dtype), np.abs(widen(values))
    return (size < float(info.tiny)) & (size > WIDE(float(info.smallest_subnormal)) / 4)

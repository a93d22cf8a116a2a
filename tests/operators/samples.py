"""Types and values to test with."""

import numpy as np
import pytest

from tests import oracle

FLOATS = ("float16", "bfloat16", "float32", "float64")
INTEGERS = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
INF, NAN = np.inf, np.nan


def emulated(*values, id=None):
    """A parameter set whose CUDA kernels run on the CPU where there is no GPU."""
    return pytest.param(*values, marks=pytest.mark.emulated, id=id)


def emulating(cases, *chosen):
    """The values of one parameter, of which those `chosen` are emulated."""
    return [emulated(case) if case in chosen else case for case in cases]


def array(values, dtype="float32"):
    with np.errstate(over="ignore"):
        return np.array(values, dtype)


def special_values(dtype):
    """The edges of a type, and the small numbers that have rules of their own."""
    info = oracle.limits(np.dtype(dtype))
    if not oracle.is_float(np.dtype(dtype)):
        near_edges = [info.min, info.min + 1, info.max // 2 + 1, info.max - 1, info.max]
        small = [number for number in (-3, -2, -1, 0, 1, 2, 3) if number >= info.min]
        return array(sorted({*near_edges, *small}), dtype)
    edges = [float(edge) for edge in (info.smallest_subnormal, info.tiny, info.max)]
    sizes = [0.0, 0.5, 1, 1 + float(info.eps), 2, 3, *edges, INF]
    return array([*sizes, *(-size for size in sizes), NAN], dtype)


def grid(*axes):
    """Every combination of the axes' values, as flat arrays in which the last varies fastest."""
    return [np.ravel(coordinates) for coordinates in np.meshgrid(*axes, indexing="ij")]


def whole_numbers(shape, dtype="float32", seed=0):
    """Numbers from -4 to 4: they tie often, and every type adds them exactly."""
    return array(np.random.default_rng(seed).integers(-4, 5, shape), "int8").astype(dtype)


def uniform(low, high, shape, dtype="float32", seed=0):
    return array(np.random.default_rng(seed).uniform(low, high, shape), dtype)


def random_bits(size, dtype, seed=0):
    """Values from the whole range of a type, every bit pattern as likely as another."""
    dtype = np.dtype(dtype)
    return np.frombuffer(np.random.default_rng(seed).bytes(size * dtype.itemsize), dtype)

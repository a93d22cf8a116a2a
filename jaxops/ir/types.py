"""The element types that kernels know."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

DType = np.dtype[Any]

BOOL, I32, U8, U32, U64 = map(np.dtype, ("bool", "int32", "uint8", "uint32", "uint64"))
F16, F32, F64 = map(np.dtype, ("float16", "float32", "float64"))
BF16, U2, U4 = map(np.dtype, (jnp.bfloat16, jnp.uint2, jnp.uint4))
E4M3, E5M2 = map(np.dtype, (jnp.float8_e4m3fn, jnp.float8_e5m2))
RECORD = np.dtype(object)  # What several operations share, and no array can hold.

MASKS = (U2, U4)  # JAX sees an array of these as the bytes that they are packed into.
HALVES = (F16, BF16)
FLOATS = (*HALVES, F32, F64)
FLOAT8S = (E4M3, E5M2)  # Kernels load, store and cast these, and do no arithmetic in them.
DIFFERENTIABLE = (*FLOATS, *FLOAT8S)
INTEGERS = tuple(np.dtype(f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64))


class Spelling(NamedTuple):
    cuda: str  # In lib/kernels/types.cuh.
    ffi: int  # In XLA_FFI_DataType.
    bits: int


SPELLINGS: dict[DType, Spelling] = {
    BOOL: Spelling("bool", 1, 8),
    **{
        t: Spelling(f"{t.kind}{8 * t.itemsize}", 2 + i, 8 * t.itemsize)
        for i, t in enumerate(INTEGERS)
    },
    F16: Spelling("f16", 10, 16),
    F32: Spelling("f32", 11, 32),
    F64: Spelling("f64", 12, 64),
    BF16: Spelling("bf16", 16, 16),
    E5M2: Spelling("f8e5m2", 19, 8),
    E4M3: Spelling("f8e4m3fn", 20, 8),
    U4: Spelling("u4", 6, 4),
    U2: Spelling("u2", 6, 2),
}


def spell(dtype: DType) -> str:
    return SPELLINGS[dtype].cuda


def bits(dtype: DType) -> int:
    return SPELLINGS[dtype].bits


def size_in_bytes(count: int, dtype: DType) -> int:
    return -(-count * bits(dtype) // 8)


def register(dtype: DType) -> DType:
    """The type in which a graph holds, and a sum accumulates, values of `dtype`."""
    return F32 if dtype in (*HALVES, *FLOAT8S) else U32 if dtype in MASKS else dtype


class Type(NamedTuple):
    dtype: DType
    weak: bool = False

    @classmethod
    def of(cls, x: Any) -> "Type":
        aval = x if isinstance(x, jax.core.ShapedArray) else jax.typeof(x)
        return cls(aval.dtype, aval.weak_type)

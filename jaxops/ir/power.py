"""The float power, which serves both `jaxops.pow` and JAX's own in a fused region."""

import functools
from collections.abc import Callable

from jax import Array

from jaxops.ir.graph import Op, Value
from jaxops.ir.types import F32, F64, RECORD, DType, spell

HEADER = "ops/pow.cuh"

Definition = Callable[[DType, tuple[Array, Array]], Array]


def analyse(dtype: DType, x: Value, y: Value) -> Value:
    """The work that a power and its derivatives share. To XLA it is just the pair of operands."""
    return _analysis(dtype)(x, y, dtype=RECORD)


@functools.cache
def _analysis(dtype: DType) -> Op:
    hints = "{exact[0]}, {constant[1]}, {positive[0]}"
    cuda = f"pow::analyse<{spell(dtype)}, {hints}, Fast>({{args}})"
    cost = {F32: 36, F64: 100}.get(dtype, 8)
    return Op(
        "", cuda, lambda x, y: (x, y), HEADER, cost, has_fast_path=dtype != F64, beats_xla=True
    )


def value(dtype: DType, xla: Definition, x: Value, y: Value) -> Value:
    """`x ** y` to the accuracy of `dtype`."""
    return _value(dtype, xla)(analyse(dtype, x, y), dtype=dtype)


@functools.cache
def _value(dtype: DType, xla: Definition) -> Op:
    return Op("pow", "{0}.value(fast)", functools.partial(xla, dtype), HEADER, 8)

"""The float power, which serves both `jaxops.pow` and JAX's own in a fused region."""

import functools
from collections.abc import Callable

from jax import Array

from jaxops.cuda.dtypes import F32, F64, DType, spell
from jaxops.cuda.program import Op, Value

HEADER = "ops/pow.cuh"


def analyse(dtype: DType) -> Op:
    """The work that a power and its derivatives share. To XLA it is just the pair of operands."""
    hints = "{exact[0]}, {constant[1]}, {positive[0]}"
    cuda = f"pow::analyse<{spell(dtype)}, {hints}, Hasty>({{args}})"
    return Op(
        "",
        cuda,
        lambda x, y: (x, y),
        HEADER,
        cost={F32: 36, F64: 100}.get(dtype, 8),
        hasty=dtype != F64,
    )


def value(
    dtype: DType, xla: Callable[[DType, tuple[Array, Array]], Array]
) -> Callable[[Value, Value], Value]:
    """`x ** y` to the accuracy of `dtype`."""
    op = Op("pow", "{0}.value(haste)", functools.partial(xla, dtype), HEADER, 8, key=(dtype, xla))
    return lambda x, y: op(analyse(dtype)(x, y))

"""What each operator must compute, in NumPy's long double and Python's integers.

The oracle imports neither jaxops nor JAX, so it cannot share a fault with them.
"""

from tests.oracle.numbers import WIDE, is_float, is_subnormal, limits, round_to, ulp, ulp_distance
from tests.oracle.operators import add, clip, linspace, maximum, minimum, pow
from tests.oracle.results import Result, gradient_range, unspecified_without_subnormals

__all__ = [
    "WIDE",
    "Result",
    "add",
    "clip",
    "gradient_range",
    "is_float",
    "is_subnormal",
    "limits",
    "linspace",
    "maximum",
    "minimum",
    "pow",
    "round_to",
    "ulp",
    "ulp_distance",
    "unspecified_without_subnormals",
]

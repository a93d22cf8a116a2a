"""Where jaxops departs from a peer on purpose. Everything else that was recorded must match."""

import dataclasses

from tests.operators.samples import INF, NAN

PADDLE, CAFFE2, PYTORCH, PYTORCH_2_14 = "paddle", "caffe2", "pytorch", "pytorch-2.14"
FLOAT32_MAX = 3.4028235e38


@dataclasses.dataclass(frozen=True)
class Difference:
    """`results` maps "value", or the index of a gradient, to the peer's numbers and then ours."""

    peers: tuple
    case: str
    reason: str
    results: dict


@dataclasses.dataclass(frozen=True)
class Refusal:
    """A call that the peer refuses with `message`, and that jaxops carries out."""

    peer: str
    case: str
    message: str


DIFFERENCES = [
    Difference(
        (PADDLE, CAFFE2),
        "clip infinity with no bound",
        "a missing bound is no bound, not the largest float",
        {"value": ([0, 1, FLOAT32_MAX], [0, 1, INF]), 0: ([0, 2, 0], [0, 2, 3])},
    ),
    Difference(
        (PADDLE,),
        "clip int64 above 2**53",
        "a missing bound is no bound, not a number short of the largest integer",
        {"value": ([2**53 + 1, 2**63 - 1 - 2**39], [2**53 + 1, 2**63 - 1])},
    ),
    Difference(
        (CAFFE2,),
        "clip to a NaN bound",
        "a NaN bound is not ignored",
        {"value": ([0, 1], [NAN, NAN])},
    ),
    Difference(
        (PYTORCH,),
        "clip to equal array bounds",
        "the cotangent of an element below equal bounds goes to max, and is not lost",
        {2: ([0, 0, 3], [1, 0, 3])},
    ),
    Difference(
        (PYTORCH_2_14,),
        "clip to equal array bounds",
        "equal bounds share the cotangent as in jnp.clip",
        {0: ([0, 2, 0], [0, 0.5, 0]), 1: ([1, 0, 0], [0.5, 0.5, 0]), 2: ([0, 0, 3], [0.5, 1, 3])},
    ),
    Difference(
        (PADDLE,),
        "maximum with ties",
        "tied inputs share the cotangent, which does not all go to the second",
        {0: ([0, 0, 0, 4], [0.5, 0, 1.5, 4]), 1: ([1, 2, 3, 0], [0.5, 2, 1.5, 0])},
    ),
    Difference(
        (PADDLE,),
        "minimum with ties",
        "tied inputs share the cotangent, which does not all go to the second",
        {0: ([0, 2, 0, 0], [0.5, 2, 1.5, 0]), 1: ([1, 0, 3, 4], [0.5, 0, 1.5, 4])},
    ),
    *(
        difference
        for operator, zero in (("maximum", 0.0), ("minimum", -0.0))
        for difference in (
            Difference(
                (CAFFE2, PYTORCH),
                f"{operator} of signed zeros",
                "the sign of a zero does not depend on the order of the inputs",
                {"value": ([0.0, -0.0], [zero, zero])},
            ),
            Difference(
                (PADDLE,),
                f"{operator} of signed zeros",
                "neither the sign of a zero nor a tie depends on the order of the inputs",
                {
                    "value": ([-0.0, 0.0], [zero, zero]),
                    0: ([0, 0], [0.5, 1]),
                    1: ([1, 2], [0.5, 1]),
                },
            ),
            Difference(
                (PADDLE,),
                f"{operator} of NaN",
                "NaN in the first input is not dropped",
                {"value": ([1, NAN, NAN], [NAN] * 3)},
            ),
            Difference(
                (CAFFE2,),
                f"{operator} of NaN",
                "NaN in the second input is not dropped",
                {"value": ([NAN, 1, NAN], [NAN] * 3), 0: ([0, 2, 0], [0, 0, 0])},
            ),
            Difference(
                (PYTORCH,),
                f"{operator} of NaN",
                "a NaN result passes no gradient",
                {0: ([1, 2, 3], [0, 0, 0]), 1: ([1, 2, 3], [0, 0, 0])},
            ),
        )
    ),
    Difference(
        (PADDLE, CAFFE2),
        "pow to the Python 0",
        "dx is 0 where y is 0, not 0 * inf",
        {0: ([0, NAN, 0], [0, 0, 0])},
    ),
    Difference(
        (PADDLE, CAFFE2),
        "pow of zero to zero",
        "both gradients of 0**0 are 0",
        {0: ([NAN], [0]), 1: ([-INF], [0])},
    ),
    Difference(
        (PADDLE, CAFFE2),
        "pow of zero to a positive",
        "dy is 0 at a base of 0, not -inf * 0",
        {1: ([NAN] * 3, [0, 0, 0])},
    ),
    Difference(
        (PADDLE, CAFFE2),
        "pow of NaN",
        "dx is 0 where y is 0, whatever x is",
        {0: ([NAN] * 3, [0, NAN, NAN])},
    ),
    Difference(
        (PADDLE, CAFFE2, PYTORCH),
        "pow that is exactly zero",
        "a derivative whose power is exactly 0 is 0, not inf * 0",
        {0: ([NAN, 0], [0, 0]), 1: ([0, NAN], [0, 0])},
    ),
    Difference(
        (PADDLE, CAFFE2, PYTORCH),
        "pow of -1 to an even 2**25",
        "y - 1 is odd although float32 cannot hold it",
        {0: ([2**25], [-(2**25)])},
    ),
    Difference(
        (PADDLE,),
        "pow of int32 that overflows",
        "integer powers wrap, and do not pass through a double",
        {"value": ([-(2**31)] * 2, [0, 3**21 % 2**32])},
    ),
    Difference(
        (PADDLE,),
        "pow of int64 above 2**53",
        "integer powers are exact, and do not pass through a double",
        {"value": ([int(3.0**39)], [3**39])},
    ),
    Difference(
        (PADDLE, PYTORCH),
        "linspace across the whole range",
        "finite ends give finite points, even if their difference overflows",
        {"value": ([NAN, INF, -INF, -INF, NAN], [-3e38, -1.5e38, 0, 1.5e38, 3e38])},
    ),
    Difference(
        (PADDLE, PYTORCH),
        "linspace to infinity",
        "the ends are exact, and the interior is their sum",
        {"value": ([NAN] * 3, [0, INF, INF])},
    ),
    Difference(
        (PADDLE, PYTORCH),
        "linspace of int64 above 2**53",
        "integer points are exact, and do not pass through a double",
        {"value": ([0, 2**53], [0, 2**53 + 1])},
    ),
]

REFUSALS = [
    Refusal(PADDLE, "clip to crossed bounds", "max should be greater than or equal to min"),
    Refusal(PADDLE, "clip to a NaN bound", "max should be greater than or equal to min"),
    Refusal(PADDLE, "add a column of equal rank", "axis should be -1 or 0"),
    # Paddle 2.6.2's elementwise_pow takes `axis`, and then broadcasts as NumPy does.
    Refusal(PADDLE, "pow at axis 1", "Broadcast dimension mismatch"),
    Refusal(CAFFE2, "maximum of int64", "expects elements to be float"),
    Refusal(CAFFE2, "minimum of int64", "expects elements to be float"),
    Refusal(CAFFE2, "add a column at the last axis", "axis should be in the range"),
    Refusal(CAFFE2, "add a column of equal rank", "axis should be in the range"),
    Refusal(CAFFE2, "add equal shapes at axis 1", "axis should be in the range"),
    Refusal(CAFFE2, "add to the lower rank", "smaller or equal number of dimensions"),
    Refusal(CAFFE2, "add and stretch the higher rank", "Broadcast dimension mismatch"),
]

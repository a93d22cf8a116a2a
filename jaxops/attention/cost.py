"""Whether an attention's kernels would be faster than XLA's, which store the scores, and smaller.

It estimates the time of a step in which nothing is masked. The rates are round figures from the
benchmark's attentions on an H200, and only their ratios matter. Doubt counts for XLA.
"""

from math import hypot, prod
from typing import NamedTuple

from jaxops.attention.definition import Attention
from jaxops.cuda.attention.kernel import CELL, Sizes
from jaxops.cuda.device import H200
from jaxops.ir.domain import LARGE, ceil_div
from jaxops.ir.graph import UnsupportedError
from jaxops.ir.types import F32

WIDEST = 256  # A wider head's sums do not fit a thread's registers.
NARROWEST = 48  # Below this width, the work on the scores takes longer than the products.


class Way(NamedTuple):
    """Of taking a step.

    Attributes:
        operations: A second, by the size of an element.
        passes: Over the queries, and over the keys, or arrays of their size.
    """

    products: int
    operations: dict[int, float]
    bytes_a_second: float
    passes: tuple[int, int]


OURS = Way(9, {2: 550e12, 4: 130e12}, 2.5e12, (10, 7))
XLAS = Way(6, {2: 700e12, 4: 350e12}, 4e12, (8, 8))
# XLA's other passes over the scores, and ours over an operand that is transposed or padded.
SOFTMAX_PASSES, ELEMENTWISE_PASSES, COPY_PASSES = 12, 5, 4


class Bytes(NamedTuple):
    queries: int
    keys: int  # Or the values, if those are larger.
    copied: int  # Of the inputs that XLA must transpose, pad or cast for the kernels.


def ratio(attention: Attention, sizes: Sizes, inputs: Bytes) -> float:
    """Our time over XLA's, if there are blocks enough to fill the GPU. It raises why XLA's way is
    the better one, if it is."""
    if max(sizes.key_width, sizes.value_width) > WIDEST:
        raise UnsupportedError(f"its heads are wider than {WIDEST}")
    if sizes.dtype == F32 and min(sizes.key_width, sizes.value_width) < 16:
        raise UnsupportedError("XLA may do a product of under 16 columns in full float32")
    result = sizes.count(attention.result_axes) * sizes.value_width * attention.dtype.itemsize
    arrays, scoring = inputs._replace(queries=max(inputs.queries, result)), attention.scoring
    passes = SOFTMAX_PASSES if scoring.weigh else ELEMENTWISE_PASSES * bool(scoring.score_graph.ops)
    size, width = sizes.dtype.itemsize, (sizes.key_width + sizes.value_width) / 2
    queries, keys = sizes.count(sizes.queries), sizes.count(sizes.keys)
    scores, a_score = (
        sizes.count(sizes.batch) * queries * keys,
        max(size, scoring.score.inputs[0].aval.dtype.itemsize),
    )

    def traffic(way: Way) -> float:
        return (way.passes[0] * arrays.queries + way.passes[1] * arrays.keys) / way.bytes_a_second

    product = max(2 * width / XLAS.operations[size], size / XLAS.bytes_a_second)
    xlas = scores * (XLAS.products * product + passes * a_score / XLAS.bytes_a_second)
    padded = (
        sizes.count(sizes.batch) * sizes.cells(sizes.queries) * sizes.cells(sizes.keys) * CELL**2
    )
    product = 2 * max(16 * ceil_div(int(width), 16), NARROWEST) / OURS.operations[size]
    ours = padded * OURS.products * product + COPY_PASSES * arrays.copied / XLAS.bytes_a_second
    # A kernel's arithmetic partly hides its traffic.
    times = hypot(ours, traffic(OURS)) / (xlas + traffic(XLAS))
    if times >= 1:
        raise UnsupportedError(
            f"on {queries} by {keys} scores it would take {times:.1f} times as long"
        )
    # XLA could free each operand after its product, and would not keep the result.
    if arrays.copied + max(arrays.queries, arrays.keys) > scores * a_score:
        raise UnsupportedError("its scores take less memory than its operands, or their copies")
    return times


def has_rows_enough(sizes: Sizes, ratio: float) -> bool:
    """A forward block takes a whole row of tiles, so few rows leave much of the GPU idle."""
    blocks = sizes.count(sizes.batch) * sizes.cells(sizes.queries)
    return ratio * max(H200.multiprocessors / blocks, 1) < 1


def pays(sizes: Sizes, ratio: float) -> bool:
    """Once its batch is known."""
    return prod(sizes.extents) >= LARGE and has_rows_enough(sizes, ratio)

"""Whether an attention's kernels would be faster than XLA's, which store the scores.

It estimates a step's time for each score. The rates are an H200's, and only their ratios matter.
Nothing is taken to be masked.
"""

from jaxops.cuda.attention.kernel import CELL, Sizes
from jaxops.cuda.device import H200
from jaxops.ir.domain import LARGE, ceil_div

WIDEST = 256  # A wider head's sums do not fit a thread's registers.

BYTES = 4.0e12  # A second, as are the next two, which go by the size of an element.
XLAS_OPERATIONS = {2: 700e12, 4: 350e12}
OUR_OPERATIONS = {2: 550e12, 4: 130e12}
NARROWEST = 48  # Below this width, the work on the scores takes longer than the products.

# Of a step: its products, and XLA's other passes over the scores.
OUR_PRODUCTS, XLAS_PRODUCTS = 9, 6
SOFTMAX_PASSES, ELEMENTWISE_PASSES = 12, 5


def ratio(sizes: Sizes, passes: int, score_bytes: int) -> float:
    """Our time over XLA's, if there are blocks enough to fill the GPU."""
    size, width = sizes.dtype.itemsize, (sizes.key_width + sizes.value_width) / 2
    product = max(2 * width / XLAS_OPERATIONS[size], size / BYTES)
    xlas = XLAS_PRODUCTS * product + passes * max(size, score_bytes) / BYTES
    lengths = sizes.count(sizes.queries) * sizes.count(sizes.keys)
    padding = sizes.cells(sizes.queries) * sizes.cells(sizes.keys) * CELL**2 / lengths
    padded = max(16 * ceil_div(int(width), 16), NARROWEST)
    return padding * OUR_PRODUCTS * 2 * padded / OUR_OPERATIONS[size] / xlas


def pays(sizes: Sizes, ratio: float) -> bool:
    """Once its batch is known. A forward block takes a whole row, so they may be too few."""
    blocks = sizes.count(sizes.batch) * sizes.cells(sizes.queries)
    is_large = sizes.count(tuple(range(len(sizes.extents)))) >= LARGE
    return is_large and ratio * max(H200.multiprocessors / blocks, 1) < 1

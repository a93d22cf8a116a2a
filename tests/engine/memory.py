"""A case's buffers as bytes, each of its exact size, for a launch that does not go through XLA."""

from math import prod

import numpy as np

from jaxops.cuda.dtypes import bits

POISON = b"\xff"  # NaN in every float type.


class Memory:
    def __init__(self, case, launch, aligned):
        self.case, self.outputs = case, launch.results[: len(case.kernel.outputs)]
        self.operands = list(map(_packed, case.data()))
        sizes = [-(-prod(result.shape) * bits(result.dtype) // 8) for result in launch.results]
        self.buffers = self.operands + [POISON * size for size in sizes]
        # A slice may start at any byte, whatever its type. Scratch space is never a slice.
        arrays = range(len(self.operands) + len(self.outputs))
        skews = [1 + (sum(case.space) + i) % 4 for i in arrays]
        skews += [scratch.dtype.itemsize for scratch in launch.results[len(self.outputs) :]]
        self.skews = [0 if aligned else skew for skew in skews]

    def check(self, after):
        """`after` holds the bytes of the operands, and then of the outputs."""
        count = len(self.operands)
        assert [x.tobytes() for x in after[:count]] == self.operands, (
            f"{self.case} wrote an operand"
        )
        self.case.check(list(map(_unpacked, after[count:], self.outputs)))


def _packed(array):
    """Masks fill each byte from its low bits up."""
    if (width := bits(array.dtype)) >= 8:
        return array.tobytes()
    each = np.unpackbits(array.astype(np.uint8).reshape(-1, 1), 1, width, "little")
    return np.packbits(each, bitorder="little").tobytes()


def _unpacked(memory, like):
    if (width := bits(like.dtype)) >= 8:
        return np.frombuffer(memory.tobytes(), like.dtype).reshape(like.shape)
    each = np.unpackbits(memory, count=prod(like.shape) * width, bitorder="little")
    return np.packbits(each.reshape(-1, width), 1, "little").reshape(like.shape)

"""A case's buffers as bytes, each of its exact size, for a launch that does not go through XLA."""

import numpy as np

POISON = b"\xff"  # NaN in every float type.


class Memory:
    def __init__(self, case, launch, aligned):
        self.case, self.outputs = case, launch.results[: len(launch.written)]
        self.operands = [x.tobytes() for x in case.data()]
        sizes = [result.size * result.dtype.itemsize for result in launch.results]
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
        pairs = zip(after[count:], self.outputs, strict=False)
        self.case.check([np.frombuffer(x.tobytes(), y.dtype).reshape(y.shape) for x, y in pairs])

"""Row kernels under plans of every kind, whether or not the planner would choose them today.

The probe has two stages, and its results are small whole numbers that NumPy gets exactly.
"""

import functools
from dataclasses import dataclass

import numpy as np

from jaxops.cuda import call
from jaxops.cuda.device import H200, Device
from jaxops.cuda.layout import Layout
from jaxops.cuda.rows import RowGroup, RowPlanner, RowProgram
from jaxops.ir import scalar
from jaxops.ir.domain import Axes, Shape, dims_of, shape_along
from jaxops.ir.graph import Builder, Op
from jaxops.ir.types import BF16, F16, F32, F64, I32, DType, register

# Wrong for one value, so its vector must run again.
WITH_FAST_PATH = Op(
    "", "(fast.require({0} != 3), Fast && {0} == 3 ? 99 : {0})", None, has_fast_path=True
)
REMAINDER = Op("", "{0} % 7", None)


@dataclass(frozen=True)
class RowCase:
    space: Shape
    dtype: DType
    group: RowGroup | None = None  # None leaves it to the planner.
    row: Axes = (-1,)
    weight: Axes = (-1,)  # The axes that it varies along.
    summed: Axes = ()  # Those of a sum of columns, if there is one.
    device: Device = H200

    def dims(self, axes):
        return dims_of(axis % len(self.space) for axis in axes)

    @functools.cached_property
    def graph(self):
        builder, row, wide = Builder(self.space), self.dims(self.row), register(self.dtype)
        x, weight, shift = (
            scalar.convert(builder.load(i, dtype, dims), wide)
            for i, (dims, dtype) in enumerate(self.operands)
        )
        column = scalar.convert(REMAINDER(builder.iota(self.dims([-1]), I32)), wide)
        largest = builder.reduce(scalar.MAX, row, scalar.ADD(WITH_FAST_PATH(x), column))
        terms = scalar.ADD(scalar.SUB(x, largest), weight)
        total = builder.reduce(scalar.SUM, row, terms)
        least = scalar.ADD(builder.reduce(scalar.MIN, row, terms), shift)
        stores = [
            (scalar.ADD(terms, least), self.dtype, -1),
            (total, wide, ~row),
            (least, wide, ~row),
        ]
        if over := self.dims(self.summed):
            stores.append((builder.reduce(scalar.SUM, over, terms), wide, ~over))
            stores.append(
                (builder.reduce(scalar.MAX, over, scalar.ADD(x, least)), self.dtype, ~over)
            )
        return builder.finish(stores)

    @functools.cached_property
    def plan(self):
        rows = self.dims(self.row)
        planner = RowPlanner(self.graph, Layout.of(self.graph), rows, self.device)
        return planner.plan(self.group or planner.choose())

    @functools.cached_property
    def launch(self):
        program = RowProgram(self.graph, Layout.of(self.graph), self.dims(self.row))
        return call.describe_plan("jaxops_probe", program, self.plan)

    @property
    def operands(self):
        """The dimensions and the type of each."""
        return (-1, self.dtype), (self.dims(self.weight), F32), (~self.dims(self.row), self.dtype)

    def data(self):
        rng = np.random.default_rng(0)
        return [
            rng.integers(-9, 10, shape_along(self.space, d)).astype(t) for d, t in self.operands
        ]

    def check(self, outputs):
        x, weight, shift = (each.astype(np.int64) for each in self.data())
        terms = x - (x + np.arange(self.space[-1]) % 7).max(self.row, keepdims=True) + weight
        least = terms.min(self.row, keepdims=True) + shift
        expected = [terms + least, terms.sum(self.row, keepdims=True), least]
        if self.summed:
            expected += [
                terms.sum(self.summed, keepdims=True),
                (x + least).max(self.summed, keepdims=True),
            ]
        for i, (got, exact) in enumerate(zip(outputs, expected, strict=True)):
            got = np.asarray(got).astype(np.float64)
            np.testing.assert_array_equal(
                got, np.float64(exact), f"output {i} of {self}", strict=True
            )


def _persistent(width, vectors, threads, **more):
    """So few blocks that each group takes several rows."""
    return RowGroup(width, vectors, threads, **{"occupancy": 1, "jobs": 2} | more)


KINDS = [
    # Row groups within a warp, of one warp, and of several; the last block has rows to spare.
    RowCase((70, 2), F32, RowGroup(2, 1, 1, groups=32)),
    RowCase((19, 17), BF16, RowGroup(1, 5, 4, groups=8)),
    RowCase((5, 760), F16, RowGroup(8, 3, 32, groups=2)),
    RowCase((3, 1100), F64, RowGroup(2, 3, 192, keeps=True)),
    RowCase((1, 40), I32, RowGroup(4, 2, 8, groups=4)),
    # Rows that start anywhere in a vector.
    RowCase((75, 19), BF16, RowGroup(1, 10, 2, groups=16, tiled=True, staged=True)),
    RowCase((99, 42), F32, _persistent(2, 6, 4, groups=8, tiled=True, staged=True), summed=(0,)),
    RowCase((99, 43), BF16, _persistent(1, 22, 2, groups=16, tiled=True, holds=True, staged=True)),
    RowCase((150, 20), BF16, _persistent(4, 5, 1, groups=32, tiled=True, staged=True), summed=(0,)),
    RowCase((11, 131), BF16, RowGroup(8, 1, 16, groups=2)),
    RowCase((41, 1001), F32, _persistent(4, 4, 64, holds=True, staged=True)),
    RowCase((67, 203), BF16, _persistent(8, 2, 16, groups=4, holds=True, staged=True), summed=(0,)),
    # Sums of columns: in one launch and in two, and along a middle and an outer dimension.
    RowCase((9, 256), BF16, _persistent(8, 1, 32, jobs=1), summed=(0,)),
    RowCase((37, 96), F32, _persistent(4, 3, 8, groups=8, staged=True), summed=(0,)),
    RowCase((3, 21, 64), BF16, _persistent(8, 2, 4, groups=8, jobs=6), weight=(0, 2), summed=(1,)),
    RowCase((10, 3, 48), F32, _persistent(4, 3, 4, groups=8), weight=(1, 2), summed=(0,)),
    # A row of two dimensions, along one of which the weight is broadcast.
    RowCase((4, 3, 5, 8), F32, RowGroup(4, 2, 8, groups=4), row=(2, 3), weight=(1, 2)),
    RowCase((6, 7, 9), BF16, RowGroup(1, 8, 8, groups=4), row=(1, 2), weight=(2,)),
    # Rows that are read at each pass.
    RowCase((3, 2056), BF16, RowGroup(8, 2, 64, chunks=3)),
    RowCase((9, 1499), F32, RowGroup(4, 2, 32, chunks=6)),
]
IN_CLUSTERS = [
    RowCase((3, 2056), BF16, RowGroup(8, 3, 32, blocks=3)),
    RowCase(
        (35, 1003), BF16, _persistent(8, 1, 64, blocks=2, holds=True, staged=True), summed=(0,)
    ),
    RowCase((2, 4999), F32, RowGroup(4, 2, 160, blocks=2, chunks=2)),
    RowCase((2, 5120), F32, RowGroup(4, 1, 160, blocks=8)),
]
EVERY = KINDS + IN_CLUSTERS

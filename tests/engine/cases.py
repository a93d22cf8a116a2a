"""Launches of a probe program, whose results are small whole numbers that NumPy gets exactly.

The engine knows no operator, so one program that depends on every operand tests all of it.
"""

import contextlib
import functools
import hashlib
from dataclasses import dataclass
from math import prod
from unittest import mock

import jax
import numpy as np

from jaxops.cuda import call, layout, reduce, runtime
from jaxops.cuda.device import H200
from jaxops.cuda.layout import Layout
from jaxops.ir import scalar
from jaxops.ir.domain import Axes, Shape, dims_of, long_dims, shape_along
from jaxops.ir.graph import Builder, Op
from jaxops.ir.types import F32, F64, FLOATS, U32, U64, DType, bits, spell

REDUCERS = {"sum": scalar.SUM, "max": scalar.MAX, "min": scalar.MIN}

# A GPU so small that a few thousand elements get the plans of a large array.
TINY_GPU = H200._replace(multiprocessors=1, threads=1)


@dataclass(frozen=True)
class Case:
    space: Shape
    dtype: DType
    inputs: tuple[Axes, ...]  # The axes along which each is broadcast.
    outputs: tuple[Axes, ...]  # The axes over which each is summed.
    reads_mask: DType | None = None
    writes_mask: DType | None = None
    position_axis: int | None = None
    reducer: str = "sum"
    cost: int = 1
    has_fast_path: bool = False
    tiny_gpu: bool = False
    wide_index: bool = False
    large: bool = False  # Whether it is compiled for its extents, however small they are.

    @property
    def operands(self):
        """The shape and type of each."""
        arrays = [(shape_along(self.space, ~dims_of(axes)), self.dtype) for axes in self.inputs]
        return arrays + ([(self.space, self.reads_mask)] if self.reads_mask is not None else [])

    @property
    def is_exact(self):
        """Whether float32 holds every partial sum, of terms that are below 2**7."""
        return all(prod(self.space[axis] for axis in axes) <= 2**17 for axes in self.outputs)

    @functools.cached_property
    def graph(self):
        builder = Builder(self.space)
        wide = F64 if bits(self.dtype) == 64 else F32

        def apply(cuda, *args, dtype=wide, cost=0, **traits):
            op = Op("", cuda.replace("T", spell(dtype)), None, cost=cost, **traits)
            return op(*args, dtype=dtype)

        terms = [builder.load(i, t, long_dims(shape)) for i, (shape, t) in enumerate(self.operands)]
        if self.position_axis is not None:
            position = builder.iota(1 << self.position_axis, U64)
            terms.append(apply("T({0} % 7)", position))
        total = apply(" + ".join(f"T({{{i}}})" for i in range(len(terms))), *terms, cost=self.cost)
        if self.has_fast_path:  # Wrong for one value, so its vector must run again.
            wrong = "(fast.require({0} != 3), Fast && {0} == 3 ? T(99) : {0})"
            total = apply(wrong, total, has_fast_path=True)

        values = [apply(f"{{0}} + {i}", total) for i in range(len(self.outputs))]
        # The first sum is never rounded to 16 bits, which could hide a missing term.
        sum_types = iter([wide, *[self.dtype if self.dtype in FLOATS else wide] * len(values)])
        stores = [
            (
                builder.reduce(REDUCERS[self.reducer], dims_of(axes), value),
                next(sum_types) if axes else self.dtype,
                ~dims_of(axes),
            )
            for value, axes in zip(values, self.outputs, strict=True)
        ]
        if self.writes_mask is not None:
            ones = 2 ** bits(self.writes_mask) - 1
            stores.append(
                (apply(f"u32(i32({{0}}) & {ones})", total, dtype=U32), self.writes_mask, -1)
            )
        return builder.finish(stores)

    @property
    def device(self):
        return TINY_GPU if self.tiny_gpu else H200

    @contextlib.contextmanager
    def planning(self):
        with contextlib.ExitStack() as stack:
            if self.tiny_gpu:
                stack.enter_context(mock.patch.object(reduce, "SECOND_LAUNCH", 0))
            if self.large:
                stack.enter_context(mock.patch.object(layout, "SPECIALISED", 0))
            if self.wide_index:
                stack.enter_context(mock.patch.object(Layout, "index_bits", 64))
            for cached in reduce.plan_reduce, call.describe:
                cached.cache_clear()
                stack.callback(cached.cache_clear)
            yield

    @functools.cached_property
    def launch(self):
        with self.planning():
            return call.describe("jaxops_probe", self.graph, self.device, self.graph.domain)

    @functools.cached_property
    def planned(self):
        """The layout, the plan and the width of the index."""
        with self.planning():
            layout = Layout.of(self.graph)
            return layout, call.plan(self.graph, layout, self.device), layout.index_bits

    def data(self):
        """The operands. A mask fills each byte from its low bits up."""
        *arrays, last = self._values()
        if (width := bits(last.dtype)) < 8:
            each = np.unpackbits(last.astype(np.uint8).reshape(-1, 1), 1, width, "little")
            last = np.packbits(each, bitorder="little")
        return [*arrays, last]

    def _values(self):
        """The inputs' sum and a byte of mask are small enough that every result fits an int8."""
        rng = np.random.default_rng(0)
        largest = 32 // max(len(self.inputs), 4)
        ranges = [(-largest, largest + 1)] * len(self.inputs)
        if self.reads_mask is not None:
            ranges.append((0, min(2 ** bits(self.reads_mask), 64)))
        return [
            rng.integers(*limits, shape, np.int8).astype(dtype)
            for (shape, dtype), limits in zip(self.operands, ranges, strict=True)
        ]

    def check(self, outputs):
        """Compares what a launch on `data()` wrote with NumPy's results."""
        total = sum((x.astype(np.int64) for x in self._values()), np.zeros(self.space, np.int64))
        if self.position_axis is not None:
            total += np.indices(self.space, sparse=True)[self.position_axis] % 7
        expected = [
            getattr(total + i, self.reducer)(axes, keepdims=True)
            for i, axes in enumerate(self.outputs)
        ]
        if self.writes_mask is not None:
            expected.append(total % 2 ** bits(self.writes_mask))
            width, packed = bits(self.writes_mask), np.asarray(outputs[-1])
            each = np.unpackbits(packed, count=total.size * width, bitorder="little")
            mask = np.packbits(each.reshape(-1, width), 1, "little").reshape(self.space)
            outputs = [*outputs[:-1], mask]

        for i, (got, exact) in enumerate(zip(outputs, expected, strict=True)):
            with np.errstate(over="ignore"):  # A float16 sum may be infinite.
                rounded = exact.astype(self.graph.stores[i].dtype)
            got, rounded = (np.asarray(x).astype(np.float64) for x in (got, rounded))
            np.testing.assert_array_equal(got, rounded, f"output {i} of {self}", strict=True)


def edited(launch, **attributes):
    """The launch with other attributes. It has the digest and the checksum that go with them."""
    attributes = {**launch.attributes, **attributes}
    attributes["digest"] = hashlib.sha256(attributes["source"].encode()).hexdigest()
    attributes["checksum"] = np.int64(runtime.checksum(attributes))
    return launch._replace(attributes=attributes)


def execute(launches, operands):
    """Runs the custom calls as one program, in which they compile side by side.

    It needs no kernel of XLA's, and scratch space is among its results, so that every buffer is
    an allocation of its own.
    """

    def program(operands):
        return [
            jax.ffi.ffi_call(runtime.TARGET, launch.results)(*xs, **launch.attributes)
            for launch, xs in zip(launches, operands, strict=True)
        ]

    with jax.enable_x64(True):
        return jax.block_until_ready(jax.jit(program)(operands))


def check_through_the_handler(cases):
    results = execute([case.launch for case in cases], [case.data() for case in cases])
    for case, buffers in zip(cases, results, strict=True):
        case.check(buffers[: len(case.graph.stores)])

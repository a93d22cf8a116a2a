"""The workloads that call one operator."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from benchmarks.workload import ITEM_BYTES, Array, Operand, Ops, Workload

FLAT = (2**26,)
NCHW = (256, 256, 32, 32)
CHANNELS = (256, 1, 1)

Function = Callable[..., Array] | str


def clip_constant(ops: Ops, x: Array) -> Array:
    return ops.clip(x, 0.75, 1.5)


def power_constant(ops: Ops, x: Array) -> Array:
    return ops.pow(x, 2.4)


def linspace(ops: Ops, result: Operand) -> Array:
    return ops.linspace(result.low, result.high, result.shape[0], dtype=result.dtype)


def elementwise(name: str, function: Function, *operands: Operand) -> Workload:
    dtype = max((x.dtype for x in operands), key=ITEM_BYTES.__getitem__)
    result = Operand(np.broadcast_shapes(*(x.shape for x in operands)), dtype)
    if function == "add":
        # Such an operand's gradient is the cotangent itself. Returning it would time a copy that
        # no model makes.
        operands = tuple(
            replace(x, gradient=(x.shape, x.dtype) != (result.shape, result.dtype))
            for x in operands
        )
    rereads = function in ("pow", power_constant)
    return Workload(name, function, operands, (result,), rereads)


def copy(size: int) -> Workload:
    """A plain copy, which sets the floor. It flips the sign so that it is a kernel, not a DMA."""
    return elementwise(f"copy {size}", "negative", Operand((size,), "float32"))


def table(dtype: str) -> list[Workload]:
    """The rows of `max` follow Caffe2's rule for ties, unless they say "split"."""

    def row(name: str, function: Function, *shapes: tuple[int, ...]) -> Workload:
        return elementwise(name, function, *(Operand(shape, dtype) for shape in shapes))

    bounds = Operand(CHANNELS, dtype, 0.5, 1.0), Operand(CHANNELS, dtype, 1.5, 2.0)
    return [
        row("clip scalar", clip_constant, FLAT),
        elementwise("clip per-channel", "clip", Operand(NCHW, dtype), *bounds),
        row("max 2", "caffe2_maximum", FLAT, FLAT),
        row("max 4", "caffe2_maximum", FLAT, FLAT, FLAT, FLAT),
        row("max 2 split", "maximum", FLAT, FLAT),
        row("max 4 split", "maximum", FLAT, FLAT, FLAT, FLAT),
        row("add rows 1024", "add", (65536, 1024), (1024,)),
        row("add rows 1001", "add", (65537, 1001), (1001,)),
        row("add rows 3", "add", (22369621, 3), (3,)),
        row("add nchw 32x32", "add", NCHW, CHANNELS),
        row("add nchw 7x7", "add", (640, 2048, 7, 7), (2048, 1, 1)),
        row("pow full", "pow", FLAT, FLAT),
        row("pow const", power_constant, FLAT),
        row("pow scalar", "pow", FLAT, ()),
        row("pow nchw", "pow", NCHW, CHANNELS),
        row("pow rows 64", "pow", (2**20, 64), (64,)),
    ]


def other_types() -> list[Workload]:
    base = Operand(FLAT, "int32", 1, 10, whole=True, gradient=False)
    floats = "float32", "bfloat16", "float64"
    return [
        elementwise("pow float64", "pow", *[Operand((2**25,), "float64")] * 2),
        elementwise("pow int32", "pow", base, replace(base, low=0, high=9)),
        *(Workload("linspace", linspace, (), (Operand(FLAT, dtype),)) for dtype in floats),
        # The peers compute integer points in float32.
        Workload("linspace", linspace, (), (replace(base, low=0, high=10**9),), allowed_error=1e-6),
    ]


def both_broadcast() -> Iterator[Workload]:
    """Of 100 random patterns, those in which neither operand has the result's shape."""
    patterns = [
        ("clip", (1, 7, 7, 13976), (49, 1, 1, 1), "float32"),
        ("clip", (16, 32, 1, 4096), (1, 1, 17, 4096), "bfloat16"),
        ("clip", (49, 1, 342393), (49, 2, 1), "bfloat16"),
        ("maximum", (1, 5), (6710887, 1), "bfloat16"),
        ("maximum", (1, 1001, 5), (6705, 1, 1), "bfloat16"),
        ("add", (1, 7, 32, 49, 32), (96, 1, 1, 1, 1), "bfloat16"),
        ("pow", (2, 100, 1, 255, 13), (2, 100, 51, 255, 1), "bfloat16"),
    ]
    for op, x, y, dtype in patterns:
        yield elementwise(f"{op} {x} {y}", op, Operand(x, "bfloat16"), Operand(y, dtype))

"""The workloads that call one operator."""

import json
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from benchmarks.workload import ITEM_BYTES, Array, Operand, Ops, Workload

FLAT = (2**26,)
NCHW = (256, 256, 32, 32)
CHANNELS = (256, 1, 1)


def negate(ops: Ops, x: Array) -> Array:
    return -x


def clip(ops: Ops, x: Array, low: Array, high: Array = None) -> Array:
    return ops.clip(x, low, high)


def clip_constant(ops: Ops, x: Array) -> Array:
    return ops.clip(x, 0.75, 1.5)


def maximum(ops: Ops, *xs: Array) -> Array:
    return ops.maximum(*xs)


def caffe2_maximum(ops: Ops, *xs: Array) -> Array:
    return ops.caffe2_maximum(*xs)


def minimum(ops: Ops, *xs: Array) -> Array:
    return ops.minimum(*xs)


def add(ops: Ops, x: Array, y: Array) -> Array:
    return ops.add(x, y)


def power(ops: Ops, x: Array, y: Array) -> Array:
    return ops.pow(x, y)


def power_constant(ops: Ops, x: Array) -> Array:
    return ops.pow(x, 2.4)


def linspace(ops: Ops, result: Operand) -> Array:
    return ops.linspace(result.low, result.high, result.shape[0], dtype=result.dtype)


def _broadcast_result(operands: tuple[Operand, ...]) -> Operand:
    rank = max(len(operand.shape) for operand in operands)
    aligned = [(1,) * (rank - len(operand.shape)) + operand.shape for operand in operands]
    dtype = max((operand.dtype for operand in operands), key=ITEM_BYTES.__getitem__)
    return Operand(tuple(max(extents) for extents in zip(*aligned, strict=True)), dtype)


def elementwise(name: str, function: Callable[..., Array], *operands: Operand) -> Workload:
    """The workload of one of this module's functions."""
    result = _broadcast_result(operands)
    if function is add:
        # Such an operand's gradient is the cotangent itself. Returning it would time a copy that
        # no model makes.
        operands = tuple(
            replace(x, gradient=(x.shape, x.dtype) != (result.shape, result.dtype))
            for x in operands
        )
    return Workload(name, function, operands, result, rereads=function in (power, power_constant))


def copy() -> Workload:
    """The plain copy that sets the floor. It flips the sign so that it is a kernel, not a DMA."""
    return elementwise("copy", negate, Operand(FLAT, "float32"))


def table(dtype: str) -> list[Workload]:
    """The sixteen headline rows."""

    def row(name: str, function: Callable[..., Array], *shapes: tuple[int, ...]) -> Workload:
        return elementwise(name, function, *(Operand(shape, dtype) for shape in shapes))

    bounds = Operand(CHANNELS, dtype, 0.5, 1.0), Operand(CHANNELS, dtype, 1.5, 2.0)
    return [
        row("clip scalar", clip_constant, FLAT),
        elementwise("clip per-channel", clip, Operand(NCHW, dtype), *bounds),
        row("max 2", caffe2_maximum, FLAT, FLAT),
        row("max 4", caffe2_maximum, FLAT, FLAT, FLAT, FLAT),
        row("max 2 split", maximum, FLAT, FLAT),
        row("max 4 split", maximum, FLAT, FLAT, FLAT, FLAT),
        row("add rows 1024", add, (65536, 1024), (1024,)),
        row("add rows 1001", add, (65537, 1001), (1001,)),
        row("add rows 3", add, (22369621, 3), (3,)),
        row("add nchw 32x32", add, NCHW, CHANNELS),
        row("add nchw 7x7", add, (640, 2048, 7, 7), (2048, 1, 1)),
        row("pow full", power, FLAT, FLAT),
        row("pow const", power_constant, FLAT),
        row("pow scalar", power, FLAT, ()),
        row("pow nchw", power, NCHW, CHANNELS),
        row("pow rows 64", power, (2**20, 64), (64,)),
    ]


def float64_pow() -> Workload:
    return elementwise("pow float64", power, *[Operand((2**25,), "float64")] * 2)


def integer_pow() -> Workload:
    base = Operand(FLAT, "int32", 1, 10, whole=True)
    return elementwise("pow int32", power, base, replace(base, low=0, high=9))


def points(dtype: str) -> Workload:
    if dtype == "int32":
        # The peers compute integer points in float32.
        return Workload(
            "linspace", linspace, (), Operand(FLAT, dtype, 0, 10**9), allowed_error=1e-6
        )
    return Workload("linspace", linspace, (), Operand(FLAT, dtype))


def awkward_data(dtype: str) -> list[Workload]:
    """`pow` on ordinary data, then on data that would take a special-case path."""
    usual = Operand(FLAT, dtype)
    negative, whole = Operand(FLAT, dtype, -2, -0.5), Operand(FLAT, dtype, 1, 5, whole=True)
    return [
        elementwise("pow ordinary", power, usual, usual),
        elementwise("pow half zeros", power, replace(usual, zeros=0.5), usual),
        elementwise("pow negative bases", power, negative, whole),
    ]


def patterns() -> list[Workload]:
    """100 randomly drawn broadcast patterns. The second operand of `clip` is its lower bound."""
    functions: dict[str, Callable[..., Array]]
    functions = {"add": add, "pow": power, "maximum": maximum, "clip": clip}
    lines = Path(__file__).with_name("patterns.jsonl").read_text().splitlines()
    workloads = []
    for index, pattern in enumerate(map(json.loads, lines)):
        operands = list(map(Operand, map(tuple, pattern["shapes"]), pattern["dtypes"]))
        shapes = " ".join("x".join(map(str, operand.shape)) for operand in operands)
        name = f"{index:02} {pattern['op']} {shapes}"
        workloads.append(elementwise(name, functions[pattern["op"]], *operands))
    return workloads


def sized(exponent: int, dtype: str) -> list[Workload]:
    """Four operators on 2**exponent elements."""
    x = Operand((2**exponent // 256, 256), dtype)
    row = Operand((256,), dtype)
    return [
        elementwise(f"clip 2**{exponent}", clip_constant, x),
        elementwise(f"max 2**{exponent}", maximum, x, x),
        elementwise(f"add 2**{exponent}", add, x, row),
        elementwise(f"pow 2**{exponent}", power, x, row),
    ]


def one_of_each(size: int) -> list[Workload]:
    """Each public operator, in float32."""
    x = Operand((size,), "float32")
    return [
        elementwise("clip", clip_constant, x),
        elementwise("maximum", maximum, x, x),
        elementwise("minimum", minimum, x, x),
        elementwise("add", add, x, x),
        elementwise("pow", power, x, x),
        Workload("linspace", linspace, (), x),
    ]

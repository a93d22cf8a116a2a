"""The custom call that launches a kernel."""

import functools
import hashlib
from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxops.cuda import runtime
from jaxops.cuda.dtypes import SPELLINGS, register
from jaxops.cuda.kernel import Kernel, Shape
from jaxops.cuda.layout import Layout
from jaxops.cuda.plan import plan
from jaxops.cuda.source import source

# The version of the attributes below. lib/runtime/record.h reads this one and all before it.
FORMAT_VERSION = 1


class Launch(NamedTuple):
    attributes: dict[str, Any]
    results: list[jax.ShapeDtypeStruct]  # The kernel's outputs, and then its scratch space.


@functools.lru_cache(maxsize=1024)
def describe(kernel: Kernel, space: Shape, operands: tuple[Shape, ...]) -> Launch:
    program = kernel.program
    layout = Layout.of(kernel, space, operands)
    chosen = plan(layout, program.cost)

    results = [jax.ShapeDtypeStruct(output.shape(space), output.dtype) for output in kernel.outputs]
    accumulators = [
        register(program.dtypes[value])
        for value, output in zip(program.outputs, layout.outputs, strict=True)
        if value is not None and output.along != layout.every
    ]
    for size, dtype in zip(chosen.scratch, accumulators, strict=True):
        results.append(jax.ShapeDtypeStruct((size,), dtype))

    buffers = [*map(jax.ShapeDtypeStruct, operands, program.inputs), *results]
    text = source(kernel, layout, chosen)
    attributes = {
        "version": np.int64(FORMAT_VERSION),
        "name": kernel.name,
        "source": text,
        "digest": hashlib.sha256(text.encode()).hexdigest(),
        "stages": _words(chosen.stages),
        "geometry": _words(chosen.geometry),
        "buffers": _words([(SPELLINGS[b.dtype].ffi, prod(b.shape)) for b in buffers]),
    }
    attributes["checksum"] = np.int64(runtime.checksum(attributes))
    return Launch(attributes, results)


def _words(numbers: Sequence[Any]) -> np.ndarray:
    return np.array(numbers, np.uint64).ravel().view(np.int64)


def launch(
    kernel: Kernel, space: Shape, operands: Sequence[jax.Array], prefetch: bool = False
) -> list[jax.Array]:
    """Runs `kernel` on one device, over a space that is not empty.

    With `prefetch` it starts to compile at once, while JAX and XLA work on the rest of the program.
    """
    forwarded = kernel.forwarded(space, tuple(x.shape for x in operands))
    outputs = {i: operands[operand] for i, operand in forwarded.items()}
    if computed := [i for i in range(len(kernel.outputs)) if i not in forwarded]:
        runtime.require_handlers()
        kernel, used = kernel.only(computed)
        operands = [operands[i] for i in used]
        attributes, results = describe(kernel, space, tuple(x.shape for x in operands))
        if prefetch:
            runtime.prefetch(attributes["digest"], attributes["source"])
        # Inside shard_map, the results vary over the same mesh axes as the operands.
        if operands and (like := jax.typeof(operands[0])).manual_axis_type.varying:
            results = [like.update(shape=r.shape, dtype=r.dtype, weak_type=False) for r in results]
        values = jax.ffi.ffi_call(runtime.TARGET, results)(*operands, **attributes)
        # XLA would have `x.at[1:].set(f(x[:-1]))` write into x while the kernel still reads it.
        read = {x.dtype for x in operands}
        for i, value in zip(computed, values, strict=False):
            outputs[i] = jax.lax.optimization_barrier(value) if value.dtype in read else value
    return [outputs[i] for i in range(len(outputs))]

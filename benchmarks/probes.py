"""Costs other than kernel time: compilation, tracing, dispatch and residuals."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from math import ceil, prod
from statistics import median

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import jax_runner, namespaces
from benchmarks.job import Job, Measure, Record
from benchmarks.workload import TOLERANCES, Array, Ops
from jaxops.cuda.layout import LARGE


def _seconds(call: Callable[[], Array]) -> tuple[float, Array]:
    start = time.perf_counter()
    results = jax.block_until_ready(call())
    return time.perf_counter() - start, results


def _first(job: Job, mode: str) -> Measure:
    workload = job.workload
    assert workload is not None
    arguments = jax_runner.make_arrays(workload.arguments(mode))

    def measure() -> Record:
        jitted = jax_runner.jitted(workload, job.variant, mode)
        seconds, results = _seconds(lambda: jitted(*arguments))
        # The check comes second here, since it would warm the caches.
        error = jax_runner.check(workload, namespaces.reference(job.variant), arguments, results)
        return {"seconds": seconds, "error": error, "correct": error <= workload.tolerance}

    return measure


def first_call(job: Job) -> Measure:
    """From tracing a forward pass to its first result."""
    return _first(job, "forward")


def first_step(job: Job) -> Measure:
    """From tracing a step to its first gradients."""
    return _first(job, "step")


def first_block(job: Job) -> Measure:
    """The same, unchecked: every other worker would wait, and the blocks' own suite checks it."""
    workload = job.workload
    assert workload is not None
    arguments = jax_runner.make_arrays(workload.arguments(workload.mode))
    jitted = jax_runner.jitted(workload, job.variant, workload.mode)
    return lambda: {"seconds": _seconds(lambda: jitted(*arguments))[0]}


def _at_each_shape(ops: Ops, pairs: Sequence[tuple[Array, Array]]) -> Array:
    total = 0.0
    for x, row in pairs:
        clipped = ops.clip(ops.add(x, row), 1.25, 3.5)
        total += ops.pow(ops.minimum(ops.maximum(clipped, 2 * row), 4 * x), row).sum()
    return total


def _gradient_by_hand(x: np.ndarray, row: np.ndarray) -> np.ndarray:
    """The derivative of `_at_each_shape` with respect to one `x`."""
    total = x + row
    clipped = np.clip(total, 1.25, 3.5)
    larger = np.maximum(clipped, 2 * row)
    slope = np.where(4 * x < larger, 4, (clipped == total) & (clipped > 2 * row))
    return slope * row * np.minimum(larger, 4 * x) ** (row - 1)


def many_shapes(job: Job, least: int = 1) -> Measure:
    """The first call of the gradient of a function that uses five operators at each shape.

    An array's rows are repeated until it has at `least` so many elements.
    """
    rng = np.random.default_rng(0)
    shapes = [(64 + 8 * k, 24 + 5 * k) for k in range(job.size)]
    on_host = [
        tuple(rng.uniform(0.5, 2, part).astype(np.float32) for part in (shape, shape[1:]))
        for shape in shapes
    ]
    repeated = [(np.tile(x, (ceil(least / x.size), 1)), row) for x, row in on_host]
    pairs = jax.block_until_ready(jax.device_put(repeated))

    def measure() -> Record:
        function = namespaces.build(job.variant, lambda ops: partial(_at_each_shape, ops))
        seconds, gradients = _seconds(lambda: jax.jit(jax.grad(function))(pairs))
        actual = np.concatenate(
            [
                np.asarray(dx).ravel()[: prod(shape)]
                for (dx, _), shape in zip(gradients, shapes, strict=True)
            ]
        )
        expected = np.concatenate([_gradient_by_hand(*pair).ravel() for pair in on_host])
        error = float(np.abs(actual - expected).sum() / np.abs(expected).sum())
        return {"seconds": seconds, "error": error, "correct": error <= TOLERANCES["float32"]}

    return measure


def many_large_shapes(job: Job) -> Measure:
    """The same with arrays so large that jaxops compiles a kernel for each."""
    return many_shapes(job, LARGE)


def _chain(operations: int, ops: Ops, x: Array, row: Array) -> Array:
    links = (
        lambda x: ops.add(x, row),
        lambda x: ops.clip(x, 0.5, 2.0),
        lambda x: ops.pow(x, row),
        lambda x: x * row,
        jnp.tanh,
    )
    for k in range(operations):
        x = links[k % len(links)](x)
    return x.sum()


def tracing(job: Job) -> Measure:
    """The time to trace the gradient of a chain of elementwise operations."""
    x, row = (jax.ShapeDtypeStruct(shape, "float32") for shape in ((4096, 1024), (1024,)))

    def trace(operations: int) -> float:
        function = namespaces.build(job.variant, lambda ops: partial(_chain, operations, ops))
        start = time.perf_counter()
        jax.jit(jax.grad(function, (0, 1))).trace(x, row)
        return time.perf_counter() - start

    # A short chain takes the once-a-process costs, which would flatter the ratio of two lengths.
    trace(5)
    return lambda: {"seconds": trace(job.size)}


def eager_call(job: Job, batches: int = 9, calls: int = 100) -> Measure:
    """The host's time for one call outside `jit`, on arrays so small that the GPU keeps up."""
    workload = job.workload
    assert workload is not None
    function = namespaces.build(job.variant, workload.bind)
    operands = jax_runner.make_arrays(workload.operands)
    reference = namespaces.reference(job.variant)
    error = jax_runner.check(workload, reference, operands, [function(*operands)])

    def batch() -> float:
        start = time.perf_counter()
        for _ in range(calls):
            result = function(*operands)
        seconds = time.perf_counter() - start
        result.block_until_ready()
        return seconds / calls

    return lambda: {
        "seconds": median(batch() for _ in range(batches)),
        "error": error,
        "correct": error <= workload.tolerance,
    }


def residuals(job: Job) -> Measure:
    """The bytes that `jax.vjp` keeps for the backward pass, with masks packed as on a GPU."""
    workload = job.workload
    assert workload is not None
    function = namespaces.build(job.variant, workload.bind)
    kept = jax.eval_shape(
        lambda *xs: jax.tree.leaves(jax_runner.linearise(function, workload.wanted, *xs)[1]),
        *(jax.ShapeDtypeStruct(operand.shape, operand.dtype) for operand in workload.operands),
    )
    total = sum(-(-leaf.size * jax.dtypes.itemsize_bits(leaf.dtype) // 8) for leaf in kept)
    return lambda: {"residual_bytes": total}

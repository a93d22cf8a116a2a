"""Times elementwise loops with and without `fuse`: python -m benchmarks.loop_times

These are wall times, with XLA's own settings and no profiler, since XLA's loops wait on the host.
"""

import argparse
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from tqdm import tqdm

import jaxops
from benchmarks import jax_runner, timing
from benchmarks.loops import ASSOCIATIVE, LOOPS, Loop, associative_recurrence, of_every_size
from benchmarks.tables import table
from benchmarks.workload import Operand

TOLERANCE = 2e-2  # Of the mean error. A spike or an escape that comes a step later is a whole one.
NEGLIGIBLE = 1e-30  # A gradient that dies away ends as noise near float32's smallest number.


class Measured(NamedTuple):
    microseconds: float
    first_seconds: float
    results: Any


def measure(function: Callable[..., Array], arrays: list[Array], mode: str) -> Measured:
    wanted = range(len(arrays))
    if mode == "step":
        like = jax.eval_shape(function, *arrays)
        arrays = [*arrays, *jax_runner.make_arrays([Operand(like.shape, like.dtype.name)])]
    jitted = jax.jit(jax_runner.program(function, wanted, mode))
    start = time.perf_counter()
    results = jax.block_until_ready(jitted(*arrays))
    first = time.perf_counter() - start

    def queued(calls: int) -> float:
        return timing.queued_time(jitted, arrays, calls, 3 if calls > 1 else 1)

    once = queued(1)
    once = queued(1) if once < 1e6 else once  # The first may wait for memory.
    return Measured(queued(min(int(2e4 / once), 200)) if once < 1e4 else once, first, results)


@jax.jit
def _error(*pair: Array) -> Array:
    return jax_runner.relative_error(*(x.astype("float32") + NEGLIGIBLE for x in pair), mean=True)


def rows(loop: Loop, bytes_a_microsecond: float, plain: Any = None) -> Iterator[list[str]]:
    """`plain` is what runs without `fuse`, if that is another function."""
    arrays = jax_runner.make_arrays(loop.operands)
    for k, mode in enumerate(loop.modes):
        functions = jaxops.fuse(loop.function), plain or loop.function
        ours, xla = (measure(function, arrays, mode) for function in functions)
        is_right = all(x <= TOLERANCE for x in map(_error, ours.results, xla.results))
        floor = loop.passes and loop.passes[k] * arrays[0].nbytes / bytes_a_microsecond
        yield [
            f"{loop.name}, {mode}" + " (DIFFERS)" * (not is_right),
            f"{ours.microseconds:.0f}",
            f"{xla.microseconds:.0f}",
            f"{xla.microseconds / ours.microseconds:.2f}",
            f"{ours.microseconds / floor:.2f}" if floor else "-",
            f"{ours.first_seconds:.2f}",
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", action="store_true", help="from 1 to 2**22 elements instead")
    options = parser.parse_args()
    (x,) = arrays = jax_runner.make_arrays([Operand((2**28,), "float32")])
    speed = 2 * x.nbytes / measure(jnp.negative, arrays, "forward").microseconds
    chosen = tqdm(list(of_every_size()) if options.sizes else LOOPS, unit="loop")
    found = [row for loop in chosen for row in rows(loop, speed)]
    found += [] if options.sizes else rows(ASSOCIATIVE, speed, associative_recurrence)
    print(f"{jax.devices()[0].device_kind}, at {speed / 1e6:.2f} TB/s\n")
    headings = ["Loop", "fuse (µs)", "XLA (µs)", "Times as fast", "Over floor", "First call (s)"]
    print(table(headings, found))


if __name__ == "__main__":
    main()

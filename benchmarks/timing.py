"""Kernel time and wall time of a function on the GPU.

`measure(jax.jit(f), x, y)` is all that a script needs.
"""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import ceil
from statistics import median
from typing import Any

REPEATS = 15


@dataclass(frozen=True)
class Timing:
    """Medians over the repeats of one call, in microseconds."""

    kernel_us: float
    """The sum of the call's kernel times, which leaves out copies and memsets."""
    wall_us: float
    """The time to a call, with no profiler recording. JAX's calls are queued back to back."""
    kernels: dict[str, float]
    """Each kernel's time, summed over its launches in the call."""
    launches: int


def wall_time(call: Callable[[], object], repeats: int) -> float:
    """The median time of a call that waits for its own results, in microseconds."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        call()
        times.append((time.perf_counter() - start) * 1e6)
    return median(times)


def queued_time(
    function: Callable[..., Any], args: Sequence[Any], calls: int, repeats: int = 3
) -> float:
    """Of one of so many JAX calls in a row. Waking the host after each would take longer than most
    of the kernels do."""
    import jax

    def queued() -> None:
        for _ in range(calls - 1):
            function(*args)
        jax.block_until_ready(function(*args))

    return wall_time(queued, repeats) / calls


def summarise(launches: Sequence[tuple[str, float]], repeats: int, wall_us: float) -> Timing:
    """The timing of `repeats` equal calls, from the name and microseconds of every launch."""
    # What most calls do not launch is the profiler's own work, or happens only once.
    counts = Counter(name for name, _ in launches)
    usual = {name: count for name, count in counts.items() if 2 * count >= repeats}
    if not usual:
        raise RuntimeError(f"the profiler saw no kernel recur in {repeats} calls: {dict(counts)}")
    launches = [launch for launch in launches if launch[0] in usual]
    # A profiler can lose records at either end of its trace. The launches are periodic, so any
    # run of one period still holds each of a call's launches once.
    period = sum(ceil(count / repeats) for count in usual.values())
    calls = []
    for start in range(0, len(launches) - period + 1, period):
        call: dict[str, float] = {}
        for name, duration in launches[start : start + period]:
            call[name] = call.get(name, 0.0) + duration
        calls.append(call)
    kernels = {name: median(call.get(name, 0.0) for call in calls) for name in usual}
    return Timing(median(sum(call.values()) for call in calls), wall_us, kernels, period)


def host_timing(call: Callable[[], object], repeats: int) -> Timing:
    """What stands in for a timing on the CPU, which has no kernels to trace."""
    wall_us = wall_time(call, repeats)
    return Timing(wall_us, wall_us, {}, 0)


class _Repeats:
    """All the repeats as one call, in the guise of a jitted function (`jax.stages.Wrapped`).

    `Cupti.measure` would jit anything else, and its own `iterations` keeps every repeat's results
    alive, which takes tens of gigabytes here.
    """

    lower = trace = NotImplemented

    def __init__(self, call: Callable[[], object], repeats: int) -> None:
        self._call, self._repeats = call, repeats

    def __call__(self) -> None:
        for _ in range(self._repeats):
            self._call()


def measure(function: Callable[..., Any], *args: Any, repeats: int = REPEATS) -> Timing:
    """Times a jitted or compiled JAX function. Nothing else may be running on the GPU."""
    # Imported here so that PyTorch's workers can use the rest of this module without JAX.
    import jax

    def call() -> None:
        jax.block_until_ready(function(*args))

    call()
    if jax.default_backend() == "cpu":
        return host_timing(call, repeats)

    from jax.experimental.mosaic.gpu.profiler import Cupti

    # Detaching CUPTI after each trace is slow, and attaching it again can crash CUDA graphs.
    profiler = Cupti(finalize=False)
    wall_us = queued_time(function, args, repeats)
    _, launches = profiler.measure(_Repeats(call, repeats), aggregate=False)()
    microseconds = [(name, milliseconds * 1e3) for name, milliseconds in launches or []]
    return summarise(microseconds, repeats, wall_us)

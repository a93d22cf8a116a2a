"""Kernel time and wall time of a function on the GPU.

`measure(jax.jit(f), x, y)` is all that a script needs.
"""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from math import ceil
from statistics import median
from typing import Any

from benchmarks.runner.job import Record

REPEATS = 15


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


def steady_time(function: Callable[..., Any], args: Sequence[Any]) -> float:
    """The wall time of a JAX call that has run before, and may take microseconds or seconds."""
    once = queued_time(function, args, 1, repeats=1)
    if once < 1e6:
        # The first may have waited for memory, which a longer call would hide.
        once = queued_time(function, args, 1, repeats=1)
    # A short call is queued for 20 ms at a time.
    return queued_time(function, args, min(int(2e4 / once), 200)) if once < 1e4 else once


def summarise(launches: Sequence[tuple[str, float]], repeats: int, wall_us: float) -> Record:
    """The timing of `repeats` equal calls, from the name and microseconds of every launch.

    Each figure is a median over the calls. `kernels` has each kernel's part of `kernel_us`.
    """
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
    kernel_us = median(sum(call.values()) for call in calls)
    return {"kernel_us": kernel_us, "wall_us": wall_us, "kernels": kernels, "launches": period}


def host_timing(call: Callable[[], object], repeats: int) -> Record:
    """What stands in for a timing on the CPU, which has no kernels to trace."""
    wall_us = wall_time(call, repeats)
    return summarise([("host", wall_us)], 1, wall_us)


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


def measure(function: Callable[..., Any], *args: Any, repeats: int = REPEATS) -> Record:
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

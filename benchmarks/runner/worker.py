"""The worker process: prepares jobs when asked, and measures them when asked again."""

import os
import signal
import traceback
from importlib import import_module
from multiprocessing.connection import Connection
from pkgutil import resolve_name
from types import ModuleType

from benchmarks.runner.job import Measure, Process, Record


def _configure(process: Process, memory_share: float) -> None:
    # Without CUDA graphs, every kernel is a launch of its own that the profiler is sure to see,
    # and no two overlap, so their times add up. Models and loops keep them, as their users do.
    no_graphs = " --xla_gpu_enable_command_buffer=" * process.is_profiled
    flags = os.environ.get("XLA_FLAGS", "") + no_graphs
    # JAX refuses to start with both this older name and the newer one set.
    os.environ.pop("XLA_PYTHON_CLIENT_MEM_FRACTION", None)
    os.environ.update(
        XLA_FLAGS=flags.strip(),
        # A share that grows piece by piece may have no piece large enough for a later job.
        XLA_PYTHON_CLIENT_PREALLOCATE="false" if process.is_cold else "true",
        XLA_CLIENT_MEM_FRACTION=f"{memory_share:.4f}",
        TORCHINDUCTOR_COMPILE_THREADS="1",
        TEARDOWN_CUPTI="0",
    )
    os.environ.setdefault("KINETO_LOG_LEVEL", "5")
    if process.is_cold:
        os.environ.update(CUDA_CACHE_DISABLE="1", JAX_ENABLE_COMPILATION_CACHE="false")


def _failure(error: Exception) -> Record:
    return {"failure": f"{type(error).__name__}: {error}", "traceback": traceback.format_exc()}


def _is_usable(runner: ModuleType) -> bool:
    try:
        runner.ping()
    except Exception:
        return False
    return True


def serve(connection: Connection, process: Process, memory_share: float, on_gpu: bool) -> None:
    """Replies once on starting and once to each request, always with the GPU left idle.

    A reply with "fatal" is the last.
    """
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    _configure(process, memory_share)
    try:
        runner = import_module(f"benchmarks.runner.{process.runner}")
        runner.start(on_gpu=on_gpu, profiled=process.is_profiled, memory_share=memory_share)
    except Exception as error:
        connection.send(_failure(error) | {"fatal": True})
        return
    connection.send({})

    prepared: list[Measure] = []
    while True:
        try:
            job = connection.recv()
        except EOFError:
            return
        try:
            # A job asks for its preparation; None asks for the oldest prepared measurement.
            if job is None:
                reply = prepared.pop(0)()
            else:
                prepared.append(resolve_name(f"benchmarks.runner.{job.method.task}")(job))
                reply = {}
        except Exception as error:
            reply = _failure(error)
            if not _is_usable(runner):
                reply["fatal"] = True
        connection.send(reply)

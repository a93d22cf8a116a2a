"""Runs jobs in worker processes: compilation all at once, measurement one at a time.

A round has two halves. In the first, every worker takes jobs from a queue, and compiles and checks
them. In the second, all stand idle while each in turn measures what it prepared.
"""

import math
import multiprocessing
import time
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace

from benchmarks.runner.job import Job, Process, Record
from benchmarks.runner.worker import serve

# Longer rounds wait less for stragglers; shorter ones lose less when a run is stopped.
ROUND_SECONDS = 20.0
START_SECONDS = 120.0
# What a worker's CUDA context takes, beside what it allocates.
CONTEXT_BYTES = 2**30

Outcome = tuple[Job, Record]


@dataclass(frozen=True)
class Limits:
    workers: int
    gpu_bytes: int  # The GPU's memory, or 0 where there is no GPU.
    seconds: float  # How long preparing or measuring one job may take.

    def share(self, process: Process) -> tuple[int, float]:
        """How many such workers run at once, and the share of the GPU's memory for each."""
        if math.isinf(process.gpu_bytes):
            return 1, 0.9
        fitting = int(0.95 * self.gpu_bytes / (process.gpu_bytes + CONTEXT_BYTES))
        most = max(fitting, 1) if self.gpu_bytes else self.workers
        if process.is_cold:
            # Each mostly waits for its turn, grows only as it measures, and then ends.
            return min(2 * self.workers, most), 0.9
        workers = min(self.workers, most)
        return workers, max(0.9 / workers - CONTEXT_BYTES / max(self.gpu_bytes, 2**36), 0.01)


class _Worker:
    def __init__(self, process: Process, memory_share: float, limits: Limits) -> None:
        context = multiprocessing.get_context("spawn")
        self._connection, theirs = context.Pipe()
        arguments = theirs, process, memory_share, limits.gpu_bytes > 0
        self._process = context.Process(target=serve, args=arguments, daemon=True)
        self._process.start()
        theirs.close()
        self._seconds = limits.seconds
        self.greeting: Record | None = None  # Its reply on starting, which is empty if it could.
        self.is_usable = True
        self.prepared: deque[Job] = deque()

    def _reply(self, seconds: float) -> Record:
        reply = {"failure": "no answer within the time limit", "fatal": True}
        try:
            if self._connection.poll(seconds):
                reply = self._connection.recv()
        except (EOFError, OSError):
            self._process.join(5)
            reply["failure"] = f"the worker died with exit code {self._process.exitcode}"
        self.is_usable = not reply.pop("fatal", False)
        return reply

    def _ask(self, request: Job | None, patience: float) -> Record:
        with suppress(OSError):  # The worker has died, which the reply reports.
            self._connection.send(request)
        return self._reply(self._seconds * patience)

    def prepare(self, queue: deque[Job], closing: float) -> list[Outcome]:
        """Takes a job, and more until the closing time. Returns those that failed."""
        if self.greeting is None:
            self.greeting = self._reply(START_SECONDS)
        failed = []
        while self.is_usable:
            try:
                job = queue.popleft()
            except IndexError:
                break
            if reply := self._ask(job, job.method.patience):
                failed.append((job, reply))
            else:
                self.prepared.append(job)
            if time.monotonic() > closing:
                break
        if not self.is_usable:
            self.kill()
        return failed

    def measure(self) -> Iterator[Outcome]:
        while self.prepared and self.is_usable:
            job = self.prepared.popleft()
            yield job, self._ask(None, job.method.patience)

    def kill(self) -> None:
        """Returns once the process has ended, and so has left the GPU."""
        self._process.kill()
        self._process.join(30)


def _run_alike(process: Process, queue: deque[Job], limits: Limits) -> Iterator[Outcome]:
    slots, memory_share = limits.share(process)
    workers: list[_Worker] = []
    threads = ThreadPoolExecutor(slots)
    try:
        while queue:
            closing = time.monotonic() + (0 if process.is_cold else ROUND_SECONDS)
            for _ in range(min(slots - len(workers), len(queue))):
                workers.append(_Worker(process, memory_share, limits))
            for future in [threads.submit(each.prepare, queue, closing) for each in workers]:
                yield from future.result()
            # XLA's own programs need the most memory, which the others free as they end.
            for worker in sorted(
                workers, key=lambda x: any(y.variant == "xla" for y in x.prepared)
            ):
                yield from worker.measure()
                if process.is_cold or not worker.is_usable:
                    worker.kill()
                    workers.remove(worker)
                    # Whatever else it had prepared is not to blame, and gets another try.
                    queue.extend(worker.prepared)
                # A worker that cannot start is not replaced, so a broken set-up fails quickly.
                if worker.greeting and not (slots := slots - 1):
                    yield from ((job, worker.greeting) for job in queue)
                    return
    finally:
        queue.clear()
        list(ThreadPoolExecutor().map(_Worker.kill, workers))
        threads.shutdown()


def run(jobs: Sequence[Job], limits: Limits) -> Iterator[Outcome]:
    """Yields each job once, with its figures or its failure."""
    for process in dict.fromkeys(job.method.process for job in jobs):
        alike = deque(job for job in jobs if job.method.process == process)
        too_large: deque[Job] = deque()
        for job, reply in _run_alike(process, alike, limits):
            if "out of memory" in reply.get("failure", "").lower():
                too_large.append(job)
            else:
                yield job, reply
        # These get another try, with the whole GPU.
        yield from _run_alike(replace(process, gpu_bytes=math.inf), too_large, limits)

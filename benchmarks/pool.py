"""Runs jobs in worker processes: compilation all at once, measurement one at a time.

A round has two halves. In the first, every worker takes jobs from a queue, and compiles and checks
them. In the second, all stand idle while each in turn measures what it prepared.
"""

import multiprocessing
import time
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from multiprocessing.connection import wait

from benchmarks.job import Job, Kind, Record
from benchmarks.worker import serve

# Longer rounds wait less for stragglers; shorter ones lose less when a run is stopped.
ROUND_SECONDS = 20.0
START_SECONDS = 120.0

# What a worker that shares the GPU may allocate, and what its CUDA context takes besides.
WORKER_BYTES = 9 * 2**30
CONTEXT_BYTES = 2**30

_WITH_WHOLE_GPU = {Kind.JAX: Kind.LARGE, Kind.TORCH: Kind.LARGE_TORCH}

Outcomes = Iterator[tuple[Job, Record]]


@dataclass(frozen=True)
class Limits:
    workers: int
    gpu_bytes: int
    """The GPU's memory, or 0 where there is no GPU."""
    seconds: float
    """How long preparing or measuring one job may take."""

    def share(self, kind: Kind) -> tuple[int, float]:
        """How many workers of a kind run at once, and the share of the GPU's memory for each."""
        if kind in _WITH_WHOLE_GPU.values():
            return 1, 0.9
        fitting = int(0.95 * self.gpu_bytes / (WORKER_BYTES + CONTEXT_BYTES))
        workers = max(1, min(self.workers, fitting)) if self.gpu_bytes else self.workers
        if kind is Kind.LARGE_COLD:  # Each grows only as it measures, and then ends.
            return workers, 0.9
        return workers, max(0.9 / workers - CONTEXT_BYTES / max(self.gpu_bytes, 2**36), 0.01)


class _Worker:
    def __init__(self, kind: Kind, memory_share: float, on_gpu: bool) -> None:
        context = multiprocessing.get_context("spawn")
        self.connection, theirs = context.Pipe()
        self._process = context.Process(
            target=serve, args=(theirs, kind, memory_share, on_gpu), daemon=True
        )
        self._process.start()
        theirs.close()
        self.deadline: float | None = time.monotonic() + START_SECONDS
        """When its reply is due, or None if it is idle."""
        self.preparing: Job | None = None
        self.prepared: deque[Job] = deque()

    def ask(self, request: Job | None, seconds: float) -> None:
        self.preparing, self.deadline = request, time.monotonic() + seconds
        try:
            self.connection.send(request)
        except OSError:
            # The worker has died, which `reply` reports.
            self.deadline = time.monotonic()

    def has_news(self) -> bool:
        return self.deadline is not None and (
            self.connection.poll() or time.monotonic() > self.deadline
        )

    def reply(self) -> Record:
        assert self.deadline is not None
        remaining, self.deadline = max(self.deadline - time.monotonic(), 0), None
        try:
            if self.connection.poll(remaining):
                return self.connection.recv()
            failure = "no answer within the time limit"
        except (EOFError, OSError):
            self._process.join(5)
            failure = f"the worker died with exit code {self._process.exitcode}"
        return {"failure": failure, "fatal": True}

    def kill(self) -> None:
        self._process.kill()

    def join(self) -> None:
        self._process.join(30)
        self.connection.close()


class _Pool:
    """The workers of one kind."""

    def __init__(self, kind: Kind, jobs: Iterable[Job], limits: Limits) -> None:
        self._kind, self._queue, self._limits = kind, deque(jobs), limits
        self._slots, self._memory_share = limits.share(kind)
        self._workers: list[_Worker] = []

    def run(self) -> Outcomes:
        try:
            while self._queue:
                yield from self._prepare()
                yield from self._measure()
                if self._kind.is_cold:
                    self._retire(*self._workers)
        finally:
            self._retire(*self._workers)

    def _retire(self, *workers: _Worker) -> None:
        for worker in workers:
            worker.kill()
        for worker in workers:
            worker.join()
            self._workers.remove(worker)
            # Whatever else it had prepared is not to blame, and gets another try.
            self._queue.extend(worker.prepared)

    def _prepare(self) -> Outcomes:
        closing = time.monotonic() + (0 if self._kind.is_cold else ROUND_SECONDS)
        for _ in range(min(self._slots - len(self._workers), len(self._queue))):
            self._workers.append(
                _Worker(self._kind, self._memory_share, self._limits.gpu_bytes > 0)
            )
        served: set[_Worker] = set()
        while True:
            for worker in self._workers:
                has_time = worker not in served or time.monotonic() < closing
                if self._queue and worker.deadline is None and has_time:
                    job = self._queue.popleft()
                    worker.ask(job, self._limits.seconds * job.patience)
                    served.add(worker)
            busy = [worker for worker in self._workers if worker.deadline is not None]
            if not busy:
                return
            wait([worker.connection for worker in busy], timeout=1)
            for worker in filter(_Worker.has_news, busy):
                yield from self._receive(worker)

    def _receive(self, worker: _Worker) -> Outcomes:
        job, reply = worker.preparing, worker.reply()
        if reply.pop("fatal", False):
            self._retire(worker)
        if job is None:
            # A worker that cannot start is not replaced, so a broken set-up fails once, quickly.
            self._slots -= "failure" in reply
            while not self._slots and self._queue:
                yield self._queue.popleft(), reply
        elif "failure" in reply:
            yield job, reply
        else:
            worker.prepared.append(job)

    def _measure(self) -> Outcomes:
        for worker in list(self._workers):
            while worker.prepared and worker in self._workers:
                job = worker.prepared.popleft()
                worker.ask(None, self._limits.seconds * job.patience)
                reply = worker.reply()
                if reply.pop("fatal", False) or self._kind is Kind.LARGE_COLD:
                    self._retire(worker)
                yield job, reply


def run(jobs: Iterable[Job], limits: Limits) -> Outcomes:
    """Yields each job once, with its figures or its failure."""
    queue = list(jobs)
    for kind in Kind:
        for job, reply in _Pool(kind, [job for job in queue if job.kind is kind], limits).run():
            if kind in _WITH_WHOLE_GPU and "out of memory" in reply.get("failure", "").lower():
                queue.append(replace(job, kind=_WITH_WHOLE_GPU[kind]))
            else:
                yield job, reply

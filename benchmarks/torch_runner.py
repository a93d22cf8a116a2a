"""Compiles, checks and times a workload with torch.compile."""

import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import reduce

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from benchmarks import timing
from benchmarks.job import Job, Measure, Record
from benchmarks.workload import Array, Operand, Ops, Workload

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
Tensors = Sequence[torch.Tensor]


def _clip(x: torch.Tensor, low: Array, high: Array) -> torch.Tensor:
    if high is None or isinstance(low, torch.Tensor) == isinstance(high, torch.Tensor):
        return torch.clamp(x, low, high)
    # One call takes two tensors or two numbers.
    return torch.clamp(torch.clamp(x, min=low), max=high)


def _linspace(start: float, stop: float, num: int, dtype: str) -> torch.Tensor:
    return torch.linspace(start, stop, num, dtype=getattr(torch, dtype), device=DEVICE)


TORCH = Ops(
    clip=_clip,
    maximum=lambda *xs: reduce(torch.maximum, xs),
    minimum=lambda *xs: reduce(torch.minimum, xs),
    add=torch.add,
    pow=torch.pow,
    linspace=_linspace,
    log=torch.log,
    round=torch.round,
    sigmoid=torch.sigmoid,
    stop_gradient=lambda x: x.detach(),
    where=torch.where,
)
REFERENCE = TORCH._replace(linspace=lambda a, b, num, dtype: _linspace(a, b, num, "float64"))


def make_tensors(operands: Sequence[Operand]) -> list[torch.Tensor]:
    generator = torch.Generator(DEVICE).manual_seed(0)
    samples = (torch.rand(x.shape, generator=generator, device=DEVICE) for x in operands)
    return [
        operand.values(uniform).to(getattr(torch, operand.dtype))
        for operand, uniform in zip(operands, samples, strict=True)
    ]


def run(function: Callable[..., Array], workload: Workload, arguments: Tensors) -> Tensors:
    """The result, then the gradients if a cotangent follows the operands.

    Autograd runs the two passes as separate programs, so they need no barrier.
    """
    if len(arguments) == len(workload.operands):
        return [function(*arguments)]
    wanted = [arguments[k].requires_grad_() for k in workload.wanted]
    result = function(*arguments[:-1])
    return [result.detach(), *torch.autograd.grad(result, wanted, arguments[-1])]


def check(workload: Workload, arguments: Tensors, results: Tensors) -> float:
    """The worst relative error, against eager PyTorch in at least 32 bits."""
    wide = [x.detach().float() if x.element_size() == 2 else x.detach() for x in arguments]
    norm = torch.sum if workload.composite else torch.max
    errors = [
        norm((actual - expected).abs()) / norm(expected.abs()).double().clamp(min=1e-30)
        for actual, expected in zip(
            results, run(workload.bind(REFERENCE), workload, wide), strict=True
        )
    ]
    return torch.stack(errors).max().item()


def _synchronise() -> None:
    if DEVICE == "cuda":
        torch.cuda.synchronize()


def _trace(call: Callable[[], None], repeats: int) -> list[tuple[str, float]]:
    """The name and microseconds of everything that the calls run on the GPU, in order."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*Profiler clears events")
        with profile(activities=[ProfilerActivity.CUDA]) as profiler:
            # The profiler drops what its clock puts outside the trace, so keep off the edges.
            time.sleep(0.002)
            for _ in range(repeats):
                call()
            time.sleep(0.002)
    events = [
        event
        for event in profiler.events()
        if event.device_type == DeviceType.CUDA and not event.is_user_annotation
    ]
    events.sort(key=lambda event: event.time_range.start)
    return [(event.name, event.time_range.elapsed_us()) for event in events]


def _time(function: Callable[[], object], repeats: int = timing.REPEATS) -> Record:
    def call() -> None:
        function()
        _synchronise()

    call()
    if DEVICE == "cpu":
        return asdict(timing.host_timing(call, repeats))
    wall_us = timing.wall_time(call, repeats)
    kernels, copy_us = [], 0.0
    for name, duration in _trace(call, repeats):
        if name.startswith(("Memcpy", "Memset")):
            copy_us += duration / repeats
        else:
            kernels.append((name, duration))
    # PyTorch's own overhead swamps its wall time, so its copies are taken from the trace instead.
    return asdict(timing.summarise(kernels, repeats, wall_us)) | {"copy_us": copy_us}


def _compile(workload: Workload) -> Callable[..., Array]:
    bound = workload.bind(TORCH)

    def function(*operands: torch.Tensor) -> torch.Tensor:
        # Dynamo skips a frame that has no tensor and does not name torch, as linspace's would.
        return torch.as_tensor(bound(*operands))

    return torch.compile(function, fullgraph=True, dynamic=False)


def timed(job: Job) -> Measure:
    workload = job.workload
    assert workload is not None
    compiled = _compile(workload)
    arguments = make_tensors(workload.arguments(job.mode))
    error = check(workload, arguments, run(compiled, workload, arguments))

    def measure() -> Record:
        arguments = make_tensors(workload.arguments(job.mode))
        return _time(lambda: run(compiled, workload, arguments)) | {
            "floor_bytes": workload.floor_bytes(job.mode),
            "error": error,
            "correct": error <= workload.tolerance,
        }

    return measure


def ping() -> None:
    """Runs a kernel and waits for it, which raises if a fault has ruined the CUDA context."""
    torch.ones(8, device=DEVICE).neg()
    _synchronise()


def start(*, on_gpu: bool, profiled: bool, memory_share: float) -> None:
    """Pays the once-a-process costs, while the other workers are paying theirs."""
    if on_gpu and DEVICE == "cpu":
        raise RuntimeError("PyTorch finds no GPU: install a CUDA build, or leave it out")
    # Every workload is compiled through one code object, which Dynamo counts as recompilation.
    torch._dynamo.config.recompile_limit = 4096
    torch._dynamo.config.accumulated_recompile_limit = 4096
    if DEVICE == "cuda":
        torch.cuda.set_per_process_memory_fraction(memory_share)
        ping()
        if profiled:
            _trace(ping, 1)

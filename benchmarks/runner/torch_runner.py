"""Compiles, checks and times a workload with torch.compile."""

import time
import warnings
from collections.abc import Callable, Sequence
from functools import reduce
from math import ceil

import torch
from torch.autograd import DeviceType
from torch.nn import functional
from torch.profiler import ProfilerActivity, profile

from benchmarks.runner import timing
from benchmarks.runner.job import Job, Measure, Record
from benchmarks.workload import Array, Operand, Workload, as_tuple, members, namespace

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
Tensors = Sequence[torch.Tensor]


def _clip(x: torch.Tensor, low: Array, high: Array) -> torch.Tensor:
    if high is None or isinstance(low, torch.Tensor) == isinstance(high, torch.Tensor):
        return torch.clamp(x, low, high)
    # One call takes two tensors or two numbers.
    return torch.clamp(torch.clamp(x, min=low), max=high)


def _linspace(start: float, stop: float, num: int, dtype: str) -> torch.Tensor:
    return torch.linspace(start, stop, num, dtype=getattr(torch, dtype), device=DEVICE)


TORCH = namespace(
    **members(torch, "add exp log pow relu round rsqrt sigmoid sin sqrt tanh where"),
    clip=_clip,
    maximum=lambda *xs: reduce(torch.maximum, xs),
    caffe2_maximum=lambda *xs: reduce(torch.maximum, xs),
    linspace=_linspace,
    stop_gradient=lambda x: x.detach(),
    cast=lambda x, dtype: x.to(getattr(torch, dtype) if isinstance(dtype, str) else dtype),
    gelu=lambda x: functional.gelu(x, approximate="tanh"),
    silu=functional.silu,
    max=lambda x, axes: x.amax(axes, keepdim=True),
    mean=lambda x, axes: x.mean(axes, keepdim=True),
    concatenate=lambda xs: torch.cat(xs, -1),
    cross_entropy=lambda x, labels: functional.cross_entropy(x, labels.long(), reduction="none"),
    log_softmax=lambda x: torch.log_softmax(x, -1),
    logsumexp=lambda x: torch.logsumexp(x, -1),
    softmax=lambda x: torch.softmax(x, -1),
)
REFERENCE = TORCH._replace(linspace=lambda a, b, num, dtype: _linspace(a, b, num, "float64"))


def make_tensors(operands: Sequence[Operand]) -> list[torch.Tensor]:
    generator = torch.Generator(DEVICE).manual_seed(0)
    pool = torch.rand(Operand.POOL_SIZE, generator=generator, device=DEVICE)
    tensors = []
    for k, operand in enumerate(operands):
        period = operand.values(pool.roll(-k * Operand.OFFSET)).to(getattr(torch, operand.dtype))
        repeated = period.repeat(ceil(operand.size / Operand.POOL_SIZE))
        tensors.append(repeated[: operand.size].reshape(operand.shape).clone())
    return tensors


def run(function: Callable[..., Array], workload: Workload, arguments: Tensors) -> Tensors:
    """The results, then the gradients if cotangents follow the operands.

    Autograd runs the two passes as separate programs, so they need no barrier.
    """
    operands, cotangents = arguments[: len(workload.operands)], arguments[len(workload.operands) :]
    if not cotangents:
        return as_tuple(function(*operands))
    wanted = [operands[k].requires_grad_() for k in workload.wanted]
    results = as_tuple(function(*operands))
    return [*(y.detach() for y in results), *torch.autograd.grad(results, wanted, cotangents)]


def _widen(x: torch.Tensor) -> torch.Tensor:
    return x.float() if x.is_floating_point() and x.element_size() < 4 else x


def check(workload: Workload, arguments: Tensors, results: Tensors) -> float:
    """The worst relative error, against eager PyTorch in at least 32 bits."""
    wide = [_widen(workload.checked(x.detach())) for x in arguments]
    references = run(workload.bind(REFERENCE), workload, wide)
    norm = torch.sum if workload.composite else torch.max
    errors = [
        norm((_widen(workload.checked(actual)) - expected).abs())
        / norm(expected.abs()).double().clamp(min=1e-30)
        for actual, expected in zip(results, map(_widen, references), strict=True)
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


def timed(function: Callable[[], object], repeats: int = timing.REPEATS) -> Record:
    def call() -> None:
        function()
        _synchronise()

    call()
    if DEVICE == "cpu":
        return timing.host_timing(call, repeats)
    wall_us = timing.wall_time(call, repeats)
    kernels, copy_us = [], 0.0
    for name, duration in _trace(call, repeats):
        if name.startswith(("Memcpy", "Memset")):
            copy_us += duration / repeats
        else:
            kernels.append((name, duration))
    # PyTorch's own overhead swamps its wall time, so its copies are taken from the trace instead.
    return timing.summarise(kernels, repeats, wall_us) | {"copy_us": copy_us}


def kernel_time(job: Job) -> Measure:
    workload, bound = job.workload, job.workload.bind(TORCH)

    @torch.compile(fullgraph=True, dynamic=False)
    def compiled(*operands: torch.Tensor) -> Tensors:
        # Dynamo skips a frame that has no tensor and does not name torch, as linspace's would.
        return tuple([torch.as_tensor(y) for y in as_tuple(bound(*operands))])

    arguments = make_tensors(workload.arguments(job.mode))
    error = check(workload, arguments, run(compiled, workload, arguments))

    def measure() -> Record:
        arguments = make_tensors(workload.arguments(job.mode))
        return timed(lambda: run(compiled, workload, arguments)) | workload.verdict(error)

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

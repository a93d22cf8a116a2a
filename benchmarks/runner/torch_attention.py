"""Times PyTorch's attention kernels, each told from its own menu what a workload does.

They give zeros for a row with no key, and run without the dropout. Their results are not checked.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from benchmarks.runner import torch_runner
from benchmarks.runner.job import Job, Measure, Record
from benchmarks.traits import CAP, WINDOW, Attention

_BACKENDS = {"cudnn": SDPBackend.CUDNN_ATTENTION, "flash": SDPBackend.FLASH_ATTENTION}
Function = Callable[..., torch.Tensor]


def _fixed_menu(backend: SDPBackend, workload: Attention, *_: torch.Tensor) -> Function:
    def attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        options = {"is_causal": "causal" in workload.traits, "enable_gqa": q.shape[1] > k.shape[1]}
        with sdpa_kernel(backend if q.is_cuda else SDPBackend.MATH):
            return functional.scaled_dot_product_attention(q, k, v, **options)

    return attend


def _flex(workload: Attention, *extras: torch.Tensor) -> Function:
    """Its block mask is made beforehand, and not timed."""
    traits, (batch, queries, heads, _) = workload.traits, workload.operands[0].shape
    last = extras[-1] if extras else torch.empty(0)
    documents = (last == 0).cumsum(-1)
    masks: dict[str, Any] = {
        "causal": lambda b, h, i, j: i >= j,
        "window": lambda b, h, i, j: (i >= j) & (i - j < WINDOW),
        "documents": lambda b, h, i, j: (i >= j) & (documents[b, i] == documents[b, j]),
        "padding": lambda b, h, i, j: (i < last[b]) & (j < last[b]),
        "bias": lambda b, h, i, j: j < last[b],
    }
    sizes = batch if extras and "sinks" not in traits else None, None, queries, queries
    tiles = next(
        (create_block_mask(masks[x], *sizes, torch_runner.DEVICE) for x in traits & set(masks)),
        None,
    )

    @torch.compile(dynamic=False)
    def attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *others: torch.Tensor) -> Any:
        scores: dict[str, Any] = {
            "cap": lambda s, b, h, i, j: CAP * torch.tanh(s / CAP),
            "alibi": lambda s, b, h, i, j: s - torch.exp2(-8 * (h + 1) / heads) * (i - j),
            "bias": lambda s, b, h, i, j: s + others[0][h, i, j],
        }
        score = next((x for name, x in scores.items() if name in traits), None)
        call = partial(flex_attention, q, k, v, score, tiles, enable_gqa=q.shape[1] > k.shape[1])
        if "sinks" not in traits:
            return call()
        result, total = call(return_lse=True)
        return (result * torch.sigmoid(total - others[0][:, None])[..., None]).to(q.dtype)

    return attend


def kernel_time(job: Job) -> Measure:
    workload = job.workload
    torch.set_float32_matmul_precision("high")  # TF32, as XLA and jaxops use.
    build = partial(_fixed_menu, _BACKENDS[job.variant]) if job.variant in _BACKENDS else _flex
    arguments = torch_runner.make_tensors(workload.arguments("step"))
    attend = build(workload, *arguments[3:-1])

    def function(*operands: torch.Tensor) -> torch.Tensor:
        return attend(*(x.transpose(1, 2) for x in operands[:3]), *operands[3:]).transpose(1, 2)

    def step() -> object:
        return torch_runner.run(function, workload, arguments)

    def measure() -> Record:
        return torch_runner.timed(step)

    step()
    return measure

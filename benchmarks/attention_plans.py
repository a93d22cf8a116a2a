"""Times every plan of attention's kernels, and says how near the planner's choices are to the best.

`python -m benchmarks.attention_plans --time` needs a GPU, and replaces the stored timings.
"""

import argparse
import json
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import jax
from jax.extend.core import jaxpr_as_fun

from benchmarks.runner import jax_runner, timing
from benchmarks.workload import Workload
from benchmarks.workloads.attention import ATTENTIONS
from jaxops.attention.kernels import Kernels
from jaxops.attention.primitive import ATTENTION
from jaxops.cuda import runtime
from jaxops.cuda.attention import call
from jaxops.cuda.attention import plan as planner
from jaxops.cuda.attention.kernel import Kernel, Role
from jaxops.cuda.attention.plan import Plan
from jaxops.cuda.device import H200, Device

STORED = Path(__file__).with_suffix(".jsonl")
# The second is an H200 that is planned for as if it had no more than an A100's instructions.
DEVICES = {"Hopper": H200, "mma.sync": H200._replace(capability=80)}
PLAIN = ATTENTIONS[:3]  # Only these are timed in both ways.


def _kernels(workload: Workload, device: Device) -> Iterator[Kernel]:
    operands = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in workload.arguments("step")]
    for eqn in jax_runner.jitted(workload, "fuse-jnp", "step").trace(*operands).jaxpr.eqns:
        if eqn.primitive in ATTENTION:
            kernels = eqn.params["fusion"].kernels([x.aval for x in eqn.invars], device)
            yield from (each for each in kernels if each.role is not Role.MASK)


def _cases() -> Iterator[tuple[Any, Device, dict[str, Kernel]]]:
    """Each workload on each device, with its kernels by their labels."""
    for workload, (way, device) in product(ATTENTIONS, DEVICES.items()):
        if device is H200 or workload in PLAIN:
            head = f"{workload.name}, {workload.dtype}, {way}: "
            kernels = _kernels(workload, device)
            yield workload, device, {head + " ".join(x.name for x in k.results): k for k in kernels}


def _shape(plan: Plan) -> str:
    return f"{plan.threads} {plan.slabs} {plan.tile} {plan.stages} {plan.blocks}"


def _plans(kernel: Kernel, device: Device) -> list[Plan]:
    """Each with every number of blocks that leaves a thread about the registers that it needs."""
    plans = []
    for each in planner.every_plan(kernel, device):
        fitted = (planner.fit(kernel, each, device, spare) for spare in (16, 32, 56))
        plans += dict.fromkeys(filter(None, fitted))
    return plans


def _arrays(workload: Workload, device: Device) -> dict[str, jax.Array]:
    """All that its kernels read, from a real step."""
    arguments = jax_runner.make_arrays(workload.arguments("step"))
    closed = jax_runner.jitted(workload, "fuse-jnp", "step").trace(*arguments).jaxpr
    (last,) = (eqn for eqn in closed.eqns if eqn.primitive is ATTENTION[1])
    operands = jax.jit(
        jaxpr_as_fun(closed.replace(jaxpr=closed.jaxpr.replace(outvars=last.invars)))
    )(*arguments)
    fusion = last.params["fusion"]
    return Kernels(fusion.attention, operands, device).backward_arrays(operands, fusion.moving)


def measure() -> None:
    cases, pool = list(_cases()), ThreadPoolExecutor(8)
    for _, device, kernels in cases:
        for kernel in kernels.values():
            for plan in _plans(kernel, device):
                runtime.prefetch(call.describe(kernel, plan).attributes, H200)
    with STORED.open("w", buffering=1) as file:
        for workload, device, kernels in cases:
            arrays = _arrays(workload, device)
            for label, kernel in kernels.items():
                operands, plans = [arrays[x.name] for x in kernel.operands], _plans(kernel, device)
                lowered = (call.custom_call.lower(kernel, plan, *operands) for plan in plans)
                times = {}
                for plan, compiled in zip(
                    plans, list(pool.map(jax.stages.Lowered.compile, lowered)), strict=True
                ):
                    jax.block_until_ready(compiled(*operands))
                    times[_shape(plan)] = round(timing.queued_time(compiled, operands, 8, 2))
                print(json.dumps({"kernel": label, "us": times}), file=file)


def judge() -> None:
    stored = {x["kernel"]: x["us"] for x in map(json.loads, STORED.read_text().splitlines())}
    ratios = []
    for _, device, kernels in _cases():
        for label, kernel in kernels.items():
            times, chosen = stored.get(label, {}), planner.plan(kernel, device)
            if chosen and _shape(chosen) in times:
                ratios.append(times[_shape(chosen)] / min(times.values()))
                print(
                    f"{ratios[-1]:.2f}  {label}: {_shape(chosen)}, best {min(times, key=times.get)}"
                )
    print(f"On {len(ratios)} kernels the choice takes {geometric_mean(ratios):.2f} times the best.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--time", action="store_true", help="time the plans first")
    if parser.parse_args().time:
        measure()
    judge()

"""Times the plans of attention's kernels, and says how near the planner's choices are to the best.

`--build` compiles them all, on any machine. `--time` then needs an H100 or an H200, and replaces
the stored timings.
"""

import argparse
import json
import zlib
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from multiprocessing import get_context
from pathlib import Path
from statistics import geometric_mean
from typing import Any, NamedTuple

import jax
import numpy as np

from benchmarks.runner import jax_runner
from benchmarks.stopwatch import Stopwatch
from benchmarks.traits import Attention
from benchmarks.workload import Operand
from benchmarks.workloads.attention import ATTENTIONS
from jaxops import _native
from jaxops.attention.primitive import ATTENTION
from jaxops.cuda import runtime
from jaxops.cuda.attention import call
from jaxops.cuda.attention import plan as planner
from jaxops.cuda.attention.kernel import Kernel, Role
from jaxops.cuda.attention.plan import Plan
from jaxops.cuda.device import H200, Device
from jaxops.jaxpr import flat

STORED = Path(__file__).with_suffix(".jsonl")
CUBINS = Path(__file__).parents[1] / "build/cubins"
# The second is an H200 that is planned for as if it had no more than an A100's instructions.
DEVICES = {"Hopper": H200, "mma.sync": H200._replace(capability=80)}
IN_BOTH_WAYS = ATTENTIONS[:4]


class Case(NamedTuple):
    workload: Attention
    device: Device
    step: flat.Flat
    kernels: dict[str, Kernel]  # By their labels, in their order.


def cases() -> Iterator[Case]:
    for workload, (way, device) in product(ATTENTIONS, DEVICES.items()):
        if device is H200 or workload in IN_BOTH_WAYS:
            operands = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in workload.arguments("step")]
            traced = jax_runner.jitted(workload, "fuse-jnp", "step").trace(*operands)
            step, kernels = flat.flatten(traced.jaxpr), {}
            for each in (x for x in step.equations if x.eqn.primitive in ATTENTION):
                for kernel in each.params["fusion"].kernels([x.aval for x in each.inputs], device):
                    results = " ".join(x.name for x in kernel.results)
                    kernels[f"{workload.name}, {workload.dtype}, {way}: {results}"] = kernel
            yield Case(workload, device, step, kernels)


def plans(kernel: Kernel, device: Device) -> dict[str, Plan]:
    """Each with every number of blocks that leaves a thread about the registers that it needs."""
    others = () if kernel.role is Role.MASK else planner.every_plan(kernel, device)
    fitted = (planner.fit(kernel, x, device, spare) for x in others for spare in (24, 48))
    every = filter(None, [planner.plan(kernel, device), *fitted])
    return {f"{x.threads} {x.slabs} {x.tile} {x.blocks}": x for x in every}


def _cubin(attributes: Any) -> bytes:
    if not (path := CUBINS / attributes["digest"]).exists():
        runtime.locate_nvrtc()
        CUBINS.mkdir(parents=True, exist_ok=True)
        path.write_bytes(zlib.compress(_native.compile(attributes["source"], 90, True)))
    return zlib.decompress(path.read_bytes())


def build() -> None:
    every = ((kernel, case.device) for case in cases() for kernel in case.kernels.values())
    calls = [
        call.describe(kernel, x) for kernel, device in every for x in plans(kernel, device).values()
    ]
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
        print(len(list(pool.map(_cubin, (x.attributes for x in calls)))), "kernels are built.")


def _inputs(case: Case) -> dict[str, jax.Array]:
    (forward,) = (x for x in case.step.equations if x.eqn.primitive is ATTENTION[0])
    run = jax.jit(lambda *xs: flat.Flat(case.step.inputs, forward.inputs, []).run(xs))
    *operands, cotangent = jax_runner.make_arrays(case.workload.arguments("step"))
    q, k, v, *extras = jax.block_until_ready(run(*operands, cotangent))
    return {"Q": q, "K": k, "V": v, "DO": cotangent} | {
        f"Extra{i}": x for i, x in enumerate(extras)
    }


def measure() -> None:
    """Each kernel reads what the one before it wrote."""
    stopwatch = Stopwatch()
    (arena,) = jax_runner.make_arrays([Operand((2**30,), "float32")])
    with STORED.open("w", buffering=1) as file:
        for case in cases():
            arrays, free = _inputs(case), arena.unsafe_buffer_pointer()
            addresses = {name: x.unsafe_buffer_pointer() for name, x in arrays.items()}
            for label, kernel in case.kernels.items():
                calls = {x: call.describe(kernel, y) for x, y in plans(kernel, case.device).items()}
                for j, result in enumerate(kernel.results):
                    addresses[result.name] = free
                    most = max(
                        x.results[j].size * x.results[j].dtype.itemsize for x in calls.values()
                    )
                    free += -(-most // 1024) * 1024
                assert free <= arena.unsafe_buffer_pointer() + arena.nbytes
                operands = [addresses.get(x.name, free) for x in kernel.operands] or [free]
                table = np.uint64(operands + [addresses[x.name] for x in kernel.results])
                times = {
                    name: round(stopwatch.time(attributes, _cubin(attributes), table))
                    for name, (attributes, *_) in calls.items()
                }
                print(json.dumps({"kernel": label, "us": times}), file=file)


def judge() -> float:
    stored = {x["kernel"]: x["us"] for x in map(json.loads, STORED.read_text().splitlines())}
    ratios = []
    for case in cases():
        for label, kernel in case.kernels.items():
            times, (chosen, *_) = stored.get(label, {}), plans(kernel, case.device)
            if chosen in times and kernel.role is not Role.MASK:
                ratios.append(times[chosen] / times[best := min(times, key=times.get)])
                print(f"{ratios[-1]:.2f}  {label}: {chosen}, best {best}")
    print(f"On {len(ratios)} kernels the choice takes {geometric_mean(ratios):.2f} times the best.")
    return geometric_mean(ratios)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", action="store_true", help="only compile the plans")
    parser.add_argument("--time", action="store_true", help="time the plans first")
    options = parser.parse_args()
    if options.time:
        measure()
    build() if options.build else judge()

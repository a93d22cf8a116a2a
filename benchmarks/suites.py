"""Which workloads each suite measures, how, and in which variants."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from importlib import import_module
from itertools import product

from benchmarks.runner import job
from benchmarks.runner.job import Job, Method
from benchmarks.workload import Workload
from benchmarks.workloads import (
    blocks,
    held_out_simulations,
    indexing,
    layers,
    loops,
    operators,
    programs,
    simulations,
)

# Nothing in jaxops was tuned on the widths that this draws.
SEED = 11

FUSED = ("fuse-jnp", "xla")  # Plain `jax.numpy`, under `fuse` and without it.
UNFUSED = ("jaxops", "jaxops-xla")  # The operators, in each of their implementations.
PEERS = ("xla", "torch")

Jobs = Iterator[Job]


def _jobs(
    workloads: Iterable[Workload],
    variants: Sequence[str],
    method: Method = job.KERNEL_TIME,
    mode: str | None = None,
) -> Jobs:
    """Unless `mode` is given, each workload runs the most that it can."""
    for workload, variant in product(workloads, variants):
        library = job.VARIANTS[variant][0]
        if library != "torch" or workload.takes_ops or variant in workload.peers:
            how = job.TORCH_KERNEL_TIME if library == "torch" else method
            yield Job(workload.written_for(variant), mode or workload.mode, variant, how)


def _both(workloads: Callable[[str], list[Workload]]) -> list[Workload]:
    """In both of the types that models train in."""
    return workloads("float32") + workloads("bfloat16")


def _operators() -> Jobs:
    table = _both(operators.table) + operators.table("float16")
    yield from _jobs(table + operators.other_types(), ("jaxops", *PEERS))
    yield from _jobs(table, ["jaxops"], mode="forward")


def _loops(workloads: Iterable[Workload]) -> Jobs:
    for workload in workloads:
        for mode in workload.modes:
            yield from _jobs([workload], FUSED, job.WALL_TIME, mode)


def _indexing() -> Jobs:
    for workload in indexing.INDEXINGS:
        variants = FUSED[:1] if workload.name == indexing.TOO_SLOW_IN_XLA else FUSED
        yield from _jobs([workload], variants, job.WALL_TIME)


def _attention(module: str) -> Jobs:
    for workload in import_module(f"benchmarks.workloads.{module}").ATTENTIONS:
        peers = workload.kernels_of_peers
        yield from _jobs([workload], [*FUSED, *["mma"] * ("flash" in peers)], job.ATTENTION_TIME)
        yield from (Job(workload, "step", peer, job.TORCH_ATTENTION_TIME) for peer in peers)


def _models(module: str, variants: Sequence[str], method: Method) -> Jobs:
    # Only those who measure a model need its library.
    setups = import_module(f"benchmarks.workloads.{module}").SETUPS
    jobs = (Job(setup.written_for(x), "step", x, method) for setup in setups for x in variants)
    return (each for each in jobs if each.workload)


# Each takes the seed. The slowest come last, so that a run that is stopped has the rest.
SUITES: dict[str, Callable[[int], Jobs]] = {
    "blocks": lambda _: _jobs(_both(blocks.blocks), ("fuse-jnp", *PEERS)),
    "widths": lambda seed: _jobs(blocks.at_many_widths(seed), FUSED),
    "operators": lambda _: _operators(),
    "residuals": lambda _: _jobs(operators.table("float32"), ("jaxops", "xla"), job.RESIDUALS),
    "layers": lambda _: _jobs(_both(layers.layers), ("fuse", "fuse-jnp", *PEERS)),
    "elementwise": lambda _: _jobs(_both(blocks.with_a_users_operator), ("fuse", "fuse-jnp")),
    "barrier": lambda _: _jobs(_both(layers.lone_operators), (*UNFUSED, "fuse", "xla")),
    "broadcast": lambda _: _jobs(operators.both_broadcast(), ("jaxops", "xla")),
    "programs": lambda _: _jobs(programs.PROGRAMS, FUSED, job.WALL_TIME),
    "launches": lambda _: _jobs(programs.of_every_size(), FUSED, job.WALL_TIME),
    "indexing": lambda _: _indexing(),
    "index-sizes": lambda _: _jobs(indexing.of_every_size(), FUSED[:1], job.WALL_TIME),
    "loops": lambda _: _loops([*loops.LOOPS, loops.ASSOCIATIVE]),
    "simulations": lambda _: _jobs(simulations.SIMULATIONS, FUSED, job.WALL_TIME),
    "held-out-simulations": lambda _: _jobs(held_out_simulations.SIMULATIONS, FUSED, job.WALL_TIME),
    "simulation-sizes": lambda _: _jobs(simulations.of_every_size(), FUSED, job.WALL_TIME),
    "loop-sizes": lambda _: _loops(loops.of_every_size()),
    "attention": lambda _: _attention("attention"),
    "held-out-attention": lambda _: _attention("held_out_attention"),
    "models": lambda _: _models("models", [*FUSED, "fuse-cudnn"], job.TRAINING_TIME),
    "held-out": lambda _: _models("held_out", FUSED, job.TRAINING_TIME),
    "first-steps": lambda _: _models("models", FUSED, job.FIRST_STEP_TIME),
    "model-accuracy": lambda _: _models("models", ["fuse-jnp"], job.TRAINING_ACCURACY),
}


def catalogue(suites: Iterable[str], seed: int = SEED) -> list[Job]:
    return [
        replace(each, suite=suite, order=k)
        for suite in suites
        for k, each in enumerate(SUITES[suite](seed))
    ]


def copies(jobs: Sequence[Job]) -> list[Job]:
    """The plain copies that set these jobs' floors, each timed as its jobs are."""
    methods = {each.method for each in jobs}
    if job.TORCH_KERNEL_TIME in methods:
        methods.add(job.KERNEL_TIME)
    sizes = {job.KERNEL_TIME: 2**26, job.WALL_TIME: 2**28}
    return [
        Job(operators.copy(size), "forward", "xla", method, "copy")
        for method, size in sizes.items()
        if method in methods
    ]
